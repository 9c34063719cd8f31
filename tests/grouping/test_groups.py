import datetime

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import InputError
from errfold.grouping.key_table import KeyTable

ERRORS = np.arange(1.0, 121)
CODES = np.random.default_rng(0).integers(0, 4, 120)
DAYS = [datetime.date(2024, month, 1) for month in (3, 1, 12, 2)]
LABELS = {
    "integers": [5, -3, 2**62, 0],
    "floats": [0.5, -1.0, 2.0, 1e300],
    "short text": ["7", "007", "", "é"],
    "longer text": ["store number one", "store number two", "s", "store number one "],
    "very long text": ["x" * 200, "x" * 201, "y", "x"],
    "dates": DAYS,
}
CONTAINERS = {
    "list": list,
    "objects": lambda a: np.array(a, object),
    "pandas": pd.Series,
    "pandas nullable": lambda a: pd.Series(pd.array(a)),
    "pandas categorical": lambda a: pd.Series(a, dtype="category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunked": lambda a: pa.chunked_array([pa.array(a)[:31], pa.array(a)[31:]]),
    "arrow dictionaries": lambda a: pa.chunked_array(
        [part.dictionary_encode() for part in (pa.array(a)[:31], pa.array(a)[31:])]
    ),
}


def assert_grouped(labels, label_list):
    result = ef.evaluate(ERRORS, 0, "mae", by=labels)
    expected_groups = sorted(set(label_list) - {None})
    if None in label_list:
        expected_groups.append(None)
    groups = [None if group != group else group for group in result.groups.tolist()]
    assert groups == expected_groups
    expected_means = []
    for group in expected_groups:
        expected_means.append(ERRORS[[label == group for label in label_list]].mean())
    assert result["mae"].tolist() == expected_means


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("with_nulls", [False, True])
def test_kinds_of_label(kind, container, with_nulls, either_path):
    label_list = [LABELS[kind][code] for code in CODES]
    if with_nulls:
        label_list[::7] = [None] * len(label_list[::7])
    assert_grouped(CONTAINERS[container](label_list), label_list)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", ["U", "S", ">U9", np.dtypes.StringDType(), "i1", ">i4", "u8", "f4"]
)
def test_numpy_labels(dtype, either_path):
    labels = CODES.astype(dtype)
    assert_grouped(labels, (labels.astype(str) if dtype == "S" else labels).tolist())


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType(na_object=None)])
def test_equal_labels_at_shared_and_distinct_addresses_are_one_group(dtype, rng):
    texts = ["a", "é", "longer than a short string", None]
    codes = rng.integers(0, len(texts), 40_000)
    labels = np.array(texts, object)[codes]
    labels[::9] = [text and text.encode().decode() for text in labels[::9]]
    result = ef.evaluate(codes[::-2], 0, "mae", by=labels.astype(dtype)[::-2])
    assert result.groups.tolist() == ["a", "longer than a short string", "é", None]
    assert result["mae"].tolist() == [0, 2, 1, 3]
    assert result.count.tolist() == np.bincount(codes[::-2])[[0, 2, 1, 3]].tolist()


def test_a_categorical_in_several_chunks(tiny_chunks):
    texts = np.array(["b", "a", "d", "c"])[CODES].tolist()
    parts = [pl.Series(part, dtype=pl.Categorical) for part in (texts[:50], texts[50:])]
    assert_grouped(pl.concat(parts, rechunk=False), texts)


def test_labels_that_grow_longer_from_chunk_to_chunk():
    labels = ["b", "a" * 9, "b", "c" * 40, "z" * 500, "a" * 9, "z" * 500]
    result = ef.evaluate_chunks({"y_true": [1], "y_pred": 0, "by": [label]} for label in labels)
    assert result.groups.tolist() == sorted(set(labels))
    assert result.count.tolist() == [2, 2, 1, 2]


def test_other_labels(tmp_path):
    texts = np.array(["b", "a", "d", "c"])[CODES].tolist()
    assert_grouped(pl.Series(texts, dtype=pl.Categorical), texts)
    assert_grouped(pl.Series(texts, dtype=pl.Enum(["z", *"abcd"])), texts)
    for frame in (pd.DataFrame, pl.DataFrame, pa.table):
        assert_grouped(frame({"label": texts}), texts)
    assert_grouped(CODES > 1, (CODES > 1).tolist())
    assert_grouped(np.ma.masked_equal(CODES, 2), [None if code == 2 else code for code in CODES])
    np.save(tmp_path / "labels.npy", texts)
    assert_grouped(tmp_path / "labels.npy", texts)
    assert ef.mae([1, 3], 0, by=[0.0, -0.0]).tolist() == [2]
    assert ef.mae([1, 3], 0, by=[None, None]).tolist() == [2]


@given(st.lists(st.one_of(st.none(), st.text("a\0é", max_size=20)), min_size=120, max_size=120))
def test_any_strings(label_list):
    assert_grouped(pa.array(label_list, pa.string()), label_list)
    assert_grouped(pl.Series(label_list, dtype=pl.String), label_list)


@pytest.mark.parametrize("spacing", [1, 2**20, 2**32, 2**47, 0x9E3779B97F4A])
def test_many_groups(rng, spacing):
    codes, y = rng.integers(0, 50_000, 400_000), rng.random(400_000)
    result = ef.evaluate(y, 0, "mae", by=codes * spacing)
    used = np.unique(codes)
    np.testing.assert_array_equal(result.groups, used * spacing)
    np.testing.assert_allclose(
        result["mae"], np.bincount(codes, y)[used] / np.bincount(codes)[used], 1e-13
    )


def test_every_summed_metric_with_weights_and_omission(rng, either_path):
    y, p, w = 1e9 + rng.random((3, 120))
    p[::5] = np.nan
    result = ef.evaluate(y, p, oracle.SUMMED, by=CODES, sample_weight=w, nan_policy="omit")
    for group in range(4):
        is_included = np.equal(CODES, group) & ~np.isnan(p)
        oracle.assert_accurate(
            result, oracle.metrics(y[is_included], p[is_included], w[is_included]), 1e-12, group
        )
        assert result.count[group] == is_included.sum()


def test_series_are_averaged_and_not_pooled():
    assert ef.mae([1, 3, 3, 3], 0, series=["a", "b", "b", "b"]) == 2
    assert ef.mae([1, 3, 3, 3], 0) == 2.5
    result = ef.evaluate([1, 3, 3, 3, 8], 0, "mae", series=[*"abbba"], by=[2, 2, 2, 2, 1])
    assert (result["mae"].tolist(), result.count.tolist()) == ([8, 2], [1, 4])


def test_an_undefined_series_is_excluded_with_a_warning():
    with pytest.warns(ef.UndefinedMetricWarning, match="wape.* 1 series"):
        result = ef.evaluate([0, 10], [1, 12], ["wape", "mae"], series=["a", "b"])
    assert dict(result) == {"wape": 20, "mae": 1.5}
    assert np.isnan(ef.mae([np.nan, 1], 0, series=[1, 2], nan_policy="propagate"))


def test_new_labels_in_any_chunk_align_by_value():
    first = ef.Accumulator("mae").update([1, 2], 0, by=np.int8([7, 3])).update([4], 0, by=[None])
    later = ef.Accumulator("mae").update([3, 9, 6], 0, by=[7.0, 0.5, np.nan])
    result = first.merge(later).result()
    np.testing.assert_array_equal(result.groups, [0.5, 3, 7, np.nan])
    assert result["mae"].tolist() == [9, 2, 2, 5]
    days = (
        ef.Accumulator("mae")
        .update([1], 0, by=DAYS[:1])
        .update([3], 0, by=pd.to_datetime(DAYS[:1]))
    )
    assert days.result()["mae"].tolist() == [2]


def test_invalid_labels():
    with pytest.raises(ValueError, match=r"by.*\(2,\).*\(3,\)"):
        ef.mae([1, 2, 3], 0, by=[1, 2])
    with pytest.raises(InputError, match="1 and '1'") as caught:
        ef.mae([1, 2], 0, series=[1, "1"])
    assert caught.value.parameters == ("series",)
    with pytest.raises(InputError, match="1 and '1'"):
        ef.Accumulator().update([1], 1, by=[1]).update([1], 1, by=["1"])
    with pytest.raises(InputError, match=f"{2**53 + 1} and 0.5"):
        ef.Accumulator().update([1], 1, by=[2**53 + 1]).update([1], 1, by=[0.5])


@pytest.mark.parametrize("low", [0, -40, 2**63 - 90_000, -(2**63)])
def test_codes_are_stable_as_keys_become_sparse(rng, low):
    """The table is direct-indexed while the keys are dense, and then hashed."""
    table, expected_codes = KeyTable(), {}
    parts = [rng.integers(0, key_range, 40_000) + low for key_range in (50, 3000, 80_000)]
    for keys in (*parts, parts[0] ^ 2**62, parts[2][:9], parts[1]):
        codes = np.empty(keys.size, np.int32)
        previous_count = len(expected_codes)
        first_rows = table.encode(keys, codes)
        assert codes.tolist() == [
            expected_codes.setdefault(key, len(expected_codes) + 1) for key in keys.tolist()
        ]
        assert keys[first_rows].tolist() == [*expected_codes][previous_count:]


def test_a_warning_counts_distinct_series_and_nan_averages():
    pattern = "1 series.*'a'.*NaN.* 2 of 4"
    with pytest.warns(ef.UndefinedMetricWarning, match=pattern):
        ef.r2([1, 1, 1, 2], {"m": 0, "n": 2}, by=[1, 1, 2, 2], series=["a"] * 4)
