"""Several models, and several columns of labels, in the calls on arrays."""

import pickle

import dask.array as da
import numpy as np
import pytest

import errfold as ef

NAMES = ["bias", "r2", "medae", "smape"]


@pytest.fixture
def data(rng):
    y = rng.random((40, 6)) + 1
    return y, {"old": y + rng.normal(size=y.shape), "new": y + rng.random(y.shape), 3: 1.5}


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 0}, {"axis": 1}, {"by": np.arange(6)[None] % 4}, {"series": np.c_[:40] % 3}],
)
def test_models_are_a_last_axis(data, options, lazy, either_path):
    y, models = data
    result = ef.evaluate(da.from_array(y, 13) if lazy else y, models, NAMES, **options)
    assert result.models == ("old", "new", 3)
    for model_index, p in enumerate(models.values()):
        expected = ef.evaluate(y, p, NAMES, **options)
        assert expected.models is None
        np.testing.assert_array_equal(result.count[..., model_index], expected.count)
        for name in NAMES:
            np.testing.assert_allclose(
                result[name][..., model_index], expected[name], rtol=1e-12, atol=1e-14
            )


def test_a_pair_omitted_for_one_model_is_omitted_for_all(either_path):
    y, models = [1, 2, 100], {"a": [1, 2, 90], "b": [2, 3, np.nan]}
    with pytest.raises(ValueError, match=r"y_pred\['b'\]") as caught:
        ef.mae(y, models)
    assert caught.value.position == 2
    result = ef.evaluate(y, models, "mae", nan_policy="omit")
    assert (result["mae"].tolist(), result.omitted.tolist()) == ([0, 1], [1, 1])
    masked = np.ma.masked_invalid(models["b"])
    assert ef.mae(y, {"a": y, "b": masked}, nan_policy="omit").tolist() == [0, 1]


def test_collecting_undefined_indices_does_not_affect_the_next_model(tmp_path, rng, tiny_chunks):
    y = np.asfortranarray(rng.integers(0, 2, (30, 9)) * 1.0)
    np.save(tmp_path / "y.npy", y)
    with pytest.warns(ef.UndefinedSMAPEWarning):
        result = ef.evaluate(tmp_path / "y.npy", {"a": 0, "b": y + 2}, max_indices=3)
    assert result["bias"].tolist() == pytest.approx([y.mean(), -2])
    assert result.undefined["smape"].indices.tolist() == np.flatnonzero(y == 0)[:3].tolist()


def test_several_columns_of_labels():
    by = {"store": ["b", "a", "b", "b"], "week": [2, 1, 1, 2]}
    result = ef.evaluate([1, 2, 3, 5], {"zero": 0, "one": 1}, "mae", by=by)
    assert {name: labels.tolist() for name, labels in result.groups.items()} == {
        "store": ["a", "b", "b"],
        "week": [1, 1, 2],
    }
    assert result["mae"].tolist() == [[2, 1], [3, 2], [3, 2]]
    assert result.to_polars().rows()[-2:] == [("b", 2, "zero", 2, 0, 3), ("b", 2, "one", 2, 0, 2)]
    assert pickle.loads(pickle.dumps(result)) == result
    assert ef.mae([1, 2, 3, 5], 0, series=by) == pytest.approx(8 / 3)
    assert [axes.get_title() for axes in ef.plot(result).axes] == ["mae: zero", "mae: one"]


def test_a_scale_is_matched_by_the_names_of_its_columns():
    scale = ef.naive_scale([0, 1, 0, 4], series={"a": [1, 1, 2, 2], "b": [2, 2, 1, 1]})
    assert scale.series["b"].tolist() == [2, 1]
    assert ef.mase([8], 0, series={"b": [1], "a": [2]}, scale=scale) == 2


def test_accumulators_match_models_and_columns_by_name(tmp_path):
    def build_chunk(y, order):
        models, by = {"a": 0, "b": 1}, {"k": [1], "j": ["x"]}
        return {
            "y_true": [y],
            "y_pred": dict([*models.items()][::order]),
            "by": dict([*by.items()][::order]),
        }

    accumulator = (
        ef.Accumulator(["mae", "medae_approx"])
        .update(**build_chunk(2, 1))
        .update(**build_chunk(4, -1))
    )
    accumulator.save(tmp_path / "saved")
    result = ef.Accumulator.load(tmp_path / "saved").update(**build_chunk(9, -1)).result()
    assert (result.models, [*result.groups]) == (("a", "b"), ["k", "j"])
    assert (result["mae"].tolist(), result["medae_approx"].tolist()) == ([[5, 4]], [[4, 3]])
    for y_pred, by, pattern in [
        (0, {"k": [1], "j": ["x"]}, r"\['a', 'b'\]"),
        ({"a": 0, "c": 1}, {"k": [1], "j": ["x"]}, r"\['a', 'c'\]"),
        ({"a": 0, "b": 1}, {"k": [1], "i": ["x"]}, r"by \['k', 'i'\]"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            accumulator.update([1], y_pred, by=by)
    with pytest.raises(ValueError, match="array"):
        ef.Accumulator().update([1], {"a": 0}).update([1], [0])


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"y_pred": {}}, "y_pred.*empty"),
        ({"y_pred": {"a": [1, 2]}}, r"y_pred\['a'\].*\(2,\)"),
        ({"y_pred": {(1, 2): [1]}}, "string"),
        ({"y_pred": 0, "by": {"count": [1]}}, "count"),
    ],
)
def test_invalid_mappings(options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        ef.evaluate([1], **options)


def test_two_keys_with_new_pairs_in_later_chunks(rng):
    size = 700_000
    store, week = rng.integers(0, 30, size), np.arange(size) // 50_000 % 9
    errors = rng.integers(0, 9, size).astype(float)
    result = ef.evaluate(errors, 0, "mae", by={"store": store, "week": week})
    groups = store * 9 + week
    assert result["mae"].tolist() == (np.bincount(groups, errors) / np.bincount(groups)).tolist()
