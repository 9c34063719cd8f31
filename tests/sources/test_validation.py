"""Invalid input raises an error that names the cause."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import errfold as ef
from errfold.cli import main
from errfold.errors import BadValueError, InputError

NAN, INF, BIG = np.nan, np.inf, 2**53 + 1
GRID = np.ones((3, 3))

# y_true, y_pred, the options, the parameter that the error names first, its position, a key value.
INVALID_DATA = [
    ([1, 2, 100], [1, 2, NAN], {}, "y_pred", 2, "nan_policy='omit'"),
    ([1, NAN, 3], [1, 2, NAN], {}, "y_true", 1, "missing"),
    ([NAN, 2, 3], [NAN, 2, NAN], {"nan_policy": "omit_true"}, "y_pred", 2, "missing"),
    ([1, INF], [1, INF], {}, "y_true", 1, " inf"),
    ([1, NAN], [1, -INF], {"nan_policy": "omit"}, "y_pred", 1, "-inf"),
    ([1, NAN], [1, INF], {"nan_policy": "omit_true"}, "y_pred", 1, " inf"),
    ([1, NAN], [1, 1], {"sample_weight": [1, 0]}, "y_true", 1, "missing"),
    ([1, 2], [1, 2], {"sample_weight": [1, -1]}, "sample_weight", 1, "-1"),
    (
        [1, 2],
        [1, 2],
        {"sample_weight": [1, NAN], "nan_policy": "propagate"},
        "sample_weight",
        1,
        "nan",
    ),
    (
        [1, NAN],
        [1, 2],
        {"sample_weight": [NAN, 1], "nan_policy": "omit"},
        "sample_weight",
        0,
        "nan",
    ),
    ([1, 2], [1, 2], {"sample_weight": [1, INF]}, "sample_weight", 1, " inf"),
    ([1e200, 1.0], [0.0, 1.0], {}, None, None, "overflows"),
    ([1.7e308, 1.0], [1.7e308, 1.0], {}, None, None, "overflows"),
    ([1, BIG], [1, 1], {}, "y_true", 1, str(BIG)),
    ([1, 1], [1, -BIG], {"nan_policy": "propagate"}, "y_pred", 1, str(-BIG)),
    ([0.5, BIG], [1, 1], {}, "y_true", 1, str(BIG)),
    ([1, 10**400], [1, 1], {}, "y_true", 1, "round"),
    (np.uint64([1, 2**64 - 1]), [1, 1], {}, "y_true", 1, "round"),
    (pa.array([None, BIG]), [1, 1], {"nan_policy": "omit"}, "y_true", 1, str(BIG)),
    (pl.Series([None, BIG]), [1, 1], {"nan_policy": "omit"}, "y_true", 1, str(BIG)),
    (pd.Series([None, BIG], dtype="Int64"), [1, 1], {"nan_policy": "omit"}, "y_true", 1, str(BIG)),
    (pd.DataFrame({"a": [0.5], "b": [BIG]}), [[1, 1]], {}, "y_true", 1, str(BIG)),
    (["1", "2"], [1, 2], {}, "y_true", None, "text.*'1'"),
    ([1, 2], pd.Series(["1", "2"]), {}, "y_pred", None, "text"),
    ([1, 2], pl.Series(["1", "2"]), {}, "y_pred", None, "text"),
    (np.array([1, "2"], object), [1, 2], {}, "y_true", None, "text"),
    ([1j, 2], [1, 2], {}, "y_true", None, "complex"),
    (np.array(["2024-01-01"], "M8[D]"), [1], {}, "y_true", None, "dates"),
    ({1, 2}, [1], {}, "y_true", None, "set"),
    (None, [1], {}, "y_true", 0, "missing"),
    ([[1, 2], [3]], [1, 2], {}, "y_true", None, "rectangular"),
    ([1, 2, 3], [1, 2], {}, "y_true", None, r"\(3,\).*y_pred.*\(2,\)"),
    ([1, 2, 3], [1], {}, "y_true", None, "shape"),
    (1, [1, 2], {}, "y_true", None, "shape"),
    (GRID, GRID[0], {}, "y_true", None, "shape"),
    (GRID, GRID, {"sample_weight": [1, 2, 3]}, "sample_weight", None, r"\(3,\)"),
    ([1, 2, 3], [1, 2, 3], {"sample_weight": [1, 2]}, "sample_weight", None, "shape"),
    (pd.Series([1, 2, 3]), pd.Series([1, 2, 3])[::-1], {}, "y_true", None, "labels"),
    (
        pd.Series([1, 2]),
        [1, 2],
        {"sample_weight": pd.Series([1, 2], ["a", "b"])},
        "y_true",
        None,
        "labels",
    ),
    ([1, 2], [1, 2], {"lag_points": [1, 2]}, "lag_points", None, "wrmse_dense"),
]
FIELDS = ("y", "p", "options", "parameter", "position", "keyword")


@pytest.mark.slow
@pytest.mark.parametrize(FIELDS, INVALID_DATA)
def test_invalid_data(y, p, options, parameter, position, keyword, either_path):
    for by in (None, 0):
        with pytest.raises(InputError, match=keyword) as raised:
            ef.evaluate(y, p, by=by, **options)
        error = pickle.loads(pickle.dumps(raised.value))
        assert next(iter(error.parameters), None) == parameter
        assert getattr(error, "position", None) == position
        assert position is None or f"position {position}" in str(error)


@pytest.mark.parametrize(FIELDS, INVALID_DATA)
def test_invalid_data_leaves_an_accumulator_unchanged(y, p, options, parameter, position, keyword):
    options = dict(options)
    accumulator = ef.Accumulator(nan_policy=options.pop("nan_policy", "raise"))
    before = accumulator.update([1, 2], [2, 4]).result()
    with pytest.raises(InputError, match=keyword) as raised:
        accumulator.update(y, p, **options)
    assert next(iter(raised.value.parameters), None) == parameter
    assert position is None or raised.value.position == before.count + position
    assert accumulator.result() == before
    assert accumulator.result().count == 2


@pytest.mark.parametrize(
    ("metrics", "options", "cause"),
    [
        ("rsme", {}, "unknown metric 'rsme'; the nearest is 'rmse'"),
        ("p101ae", {}, "between 0 and 100"),
        ([], {}, "metrics is empty"),
        (None, {"nan_policy": "ommit"}, "nearest is 'omit'"),
        (None, {"threads": 0}, "threads must be at least 1"),
        (None, {"max_indices": -1}, "max_indices must be at least 0"),
        (None, {"axis": 1}, "axis 1 is out of bounds"),
        (None, {"axis": (0, -1)}, "repeated axis"),
        (None, {"axis": 0, "by": [1, 2]}, "axis cannot be combined with by"),
        ("wrmse_dense", {}, "needs lag_points"),
        ("wrmse_dense", {"lag_points": [1, -2]}, "lag_points is -2"),
        ("wrmse_closest", {"sample_weight": [1, 2]}, "takes no sample_weight"),
        ("wrmse_closest", {"axis": 0}, "takes no axis"),
        ("wrmse_closest", {"series": [1, 2]}, "takes no series"),
        ("p90ae", {"sample_weight": [1, 2]}, "only weighted percentile is medae"),
        ("medae_approx", {"sample_weight": [1, 2]}, "only weighted percentile is medae"),
        ("mase", {}, "needs scale"),
    ],
)
def test_invalid_options(metrics, options, cause):
    with pytest.raises(ValueError, match=cause):
        ef.evaluate([1, 2], [2, 3], metrics, **options)


def test_empty_input_and_invalid_arguments():
    for call in (
        lambda: ef.mae([], []),
        lambda: ef.mae(np.ones((3, 0)), 0),
        lambda: ef.evaluate_chunks([]),
    ):
        with pytest.raises(ValueError, match="empty"):
            call()
    with pytest.raises(ValueError, match=r"shape \(n,\) or \(n, 1\)"):
        ef.wrmse(GRID, GRID, "closest")
    with pytest.raises(ValueError, match="nearest is 'closest'"):
        ef.wrmse([1], [1], "closet")
    with pytest.raises(TypeError, match="axis must be an integer"):
        ef.mae([1], [1], axis=0.5)


def test_large_integers_that_are_exact_in_float64():
    assert ef.max_error([2**60, -(2**63), 0], [2**60 + 2**8, -(2**63), 0]) == 256


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_first_position_is_in_c_order(order, axis, either_path):
    y = np.ones((30, 40), order=order)
    y[29, 0] = y[2, 39] = y[3, 1] = NAN
    with pytest.raises(BadValueError, match=r"\(2, 39\)") as raised:
        ef.mae(y, 0, axis=axis)
    assert raised.value.position == 119


@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_propagate_matches_numpy(special, either_path):
    y, p = np.r_[np.arange(1.0, 600), special, 0, 4], np.ones(602)
    names = ["bias", "rmse", "max_error", "medae", "wrmse_distant", "r2", "smape"]
    result = ef.evaluate(y, p, names, nan_policy="propagate")
    size = abs(special)
    expected = [special, size, size, np.median(abs(y - p)), size, NAN, NAN]
    np.testing.assert_array_equal([*result.values()], expected)


def test_invalid_npy_files(tmp_path):
    path = tmp_path / "y.npy"
    np.save(path, np.ones(100))
    valid_content = path.read_bytes()
    np.savez(tmp_path / "archive.npz", y=np.ones(3))
    np.save(tmp_path / "objects.npy", np.array([1, None]))
    for content, cause in [
        (valid_content[:-1], "truncated"),
        (valid_content + valid_content, "appended"),
        (valid_content[:20], "not a .npy file"),
        (b"", "not a .npy file"),
        (b"1,2,3\n4,5,6\n", "not a .npy file"),
        ((tmp_path / "archive.npz").read_bytes(), r"\.npz archive"),
        ((tmp_path / "objects.npy").read_bytes(), "pickled objects"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause) as raised:
            ef.mae(np.ones(100), path)
        assert raised.value.parameters == ("y_pred",)
    with pytest.raises(FileNotFoundError, match="y_true"):
        ef.mae(tmp_path / "missing.npy", 0)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [NAN, -1, INF])
@pytest.mark.parametrize("policy", ["omit", "omit_true"])
def test_the_weight_of_an_omitted_pair_is_not_validated(weight, policy, either_path):
    assert ef.mae([1, NAN], [3, 3], sample_weight=[1, weight], nan_policy=policy) == 2
    assert ef.wrmse([1, NAN], [3, 3], "dense", lag_points=[1, weight], nan_policy=policy) == 2
    with pytest.raises(BadValueError, match=" inf") as raised:
        ef.mae([1, NAN, 1], [3, 3, INF], sample_weight=[1, weight, 1], nan_policy=policy)
    assert (raised.value.parameters[0], raised.value.position) == ("y_pred", 2)
    table = pl.DataFrame({"y": [1, 1], "a": [3, 3], "b": [3, None], "w": [1.0, weight]})
    scores = ef.evaluate_table(table, "y", ["a", "b"], "mae", sample_weight="w", nan_policy="omit")
    assert scores["mae"].to_list() == [2, 2]


@pytest.mark.parametrize("history", [[1, INF, 3], [1, BIG, 3], ["a", "b"]])
def test_an_invalid_history_is_named_in_each_interface(history, tmp_path, capsys):
    with pytest.raises(InputError) as raised:
        ef.naive_scale(history)
    assert raised.value.parameters == ("y",)
    paths = [str(tmp_path / name) for name in ("truth.npy", "prediction.npy", "history.npy")]
    for path, values in zip(paths, [[1.0, 2], [2.0, 2], history], strict=True):
        np.save(path, values)
    assert main(["score", *paths[:2], "--metrics", "mase", "--train", paths[2]]) == 2
    assert "error: --train " in capsys.readouterr().err


def test_only_similar_names_are_suggested():
    with pytest.raises(ValueError, match=r"unknown metric 'accuracy' \(choose"):
        ef.evaluate([1], [1], "accuracy")
    with pytest.raises(ValueError, match=r"unknown column 'store' \(choose"):
        ef.evaluate_table(pl.DataFrame({"y": [1], "ets": [1]}), "y", "ets", by="store")


def test_too_many_groups_raise_before_allocation():
    y = np.broadcast_to(1.0, (2, 2**31))
    for call in (lambda: ef.evaluate(y, 0, axis=0), lambda: ef.Accumulator(axis=0).update(y, 0)):
        with pytest.raises(ValueError, match="2,147,483,648"):
            call()
