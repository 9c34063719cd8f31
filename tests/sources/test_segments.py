"""The segments and nulls of Arrow columns, which are read without a copy."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import BadValueError

SIZE = 5000
BOUNDARIES = st.lists(st.integers(0, SIZE), max_size=6).map(sorted)


def build_chunked_array(values, nulls, boundaries, offset):
    padded = pa.array(np.r_[[0] * offset, values], mask=np.r_[[True] * offset, nulls].astype(bool))
    edges = itertools.pairwise([0, *boundaries, len(values)])
    return pa.chunked_array([padded[offset + start : offset + stop] for start, stop in edges])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(BOUNDARIES, BOUNDARIES, BOUNDARIES, st.integers(0, 9), st.integers(0, 2**32))
def test_any_segments_give_the_exact_sums(
    monkeypatch, set_options, y_boundaries, p_boundaries, w_boundaries, offset, seed
):
    set_options(max_fast_path_copy=0)
    set_options(min_segmented_rows=1)
    monkeypatch.setattr(
        "errfold.sources.segmented_column.get_concatenate_kernel", None
    )  # nothing may be concatenated
    rng = np.random.default_rng(seed)
    y, p, w = rng.integers(0, 4, (3, SIZE)).astype(float)
    y_nulls, p_nulls = rng.random((2, SIZE)) < 0.2
    kept = ~(y_nulls | p_nulls)
    with warnings.catch_warnings(action="ignore"):
        result = ef.evaluate(
            build_chunked_array(np.where(y_nulls, np.inf, y), y_nulls, y_boundaries, offset),
            build_chunked_array(p, p_nulls, p_boundaries, 9 - offset),
            ["mae", "smape"],
            sample_weight=build_chunked_array(w, np.zeros(SIZE, bool), w_boundaries, 0),
            nan_policy="omit",
        )
    assert result["mae"] == (w * abs(y - p))[kept].sum() / w[kept].sum()
    assert result.count == kept.sum()
    assert result.undefined["smape"].indices.tolist() == [*np.flatnonzero(kept & (y + p == 0))]


def test_a_null_that_is_not_omitted_raises_with_its_position(tiny_chunks):
    y, nulls = np.ones(SIZE), np.arange(SIZE) == 4001
    models = {"a": y, "b": build_chunked_array(y, nulls, [70, 4000], 3)}
    with pytest.raises(BadValueError, match=r"y_pred\['b'\]") as raised:
        ef.evaluate(
            build_chunked_array(y, np.arange(SIZE) == 9, [5], 0), models, nan_policy="omit_true"
        )
    assert raised.value.position == 4001


LABELS = {
    "ragged runs": np.repeat(np.arange(SIZE), np.arange(SIZE) % 49 + 12)[:SIZE],
    "long runs": np.arange(SIZE) // 900,
    "shuffled": np.arange(SIZE) * 7919 % 41,
}


@pytest.mark.slow
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("metrics", [["mae", "r2"], ["mae", "medae"]])
@pytest.mark.parametrize("models", [1, 2])
def test_groups_are_read_in_place_too(monkeypatch, set_options, labels, metrics, models):
    set_options(min_segmented_rows=1)
    set_options(min_rows_for_runs=1)
    rng = np.random.default_rng(1)
    values, nulls = rng.integers(0, 99, (3, SIZE)).astype(float), rng.random((3, SIZE)) < 0.05

    def evaluate_models(y, *predictions):
        y_pred = dict(enumerate(predictions[:models]))
        return ef.evaluate(y, y_pred, metrics, by=LABELS[labels], nan_policy="omit")

    expected = evaluate_models(*np.where(nulls, np.nan, values))
    monkeypatch.setattr("errfold.sources.segmented_column.get_concatenate_kernel", None)
    boundaries = [1, 13, 14, 2222], [], [700, 4999]
    actual = evaluate_models(
        *map(build_chunked_array, np.where(nulls, np.inf, values), nulls, boundaries, (3, 0, 8))
    )
    np.testing.assert_array_equal(actual.count, expected.count)
    for name in metrics:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12)


@pytest.mark.parametrize("dtype", ["Float64", "Float32", "Int64", "UInt8", "boolean"])
def test_nullable_pandas_columns_are_read_in_place(
    monkeypatch, set_options, tiny_chunks, rng, dtype
):
    set_options(min_segmented_rows=1)
    monkeypatch.setattr("errfold.sources.segmented_column.get_concatenate_kernel", None)
    y = pd.Series(rng.integers(0, 2, 401)).astype(dtype).mask(rng.random(401) < 0.3)[::-1][3:]
    assert ef.mae(y, np.zeros(len(y)), nan_policy="omit") == y.sum() / y.count()
