"""Groups that are finalized as their runs are read must agree with a state of all groups."""

import logging
import tracemalloc
import warnings

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import BadValueError
from errfold.grouping.sorting import argsort_byte_rows
from errfold.runtime.options import Strategy, override_options

NAMES = ["bias", "rmse", "smape", "r2", "max_error"]


@pytest.fixture
def small_runs(set_options):
    """Seek runs in small inputs too, and read them in tiny chunks."""
    set_options(min_rows_for_runs=40, min_run_chunk_rows=23, max_run_chunk_sums=150)


def record_outcome(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        frame = call()
    frame = frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()
    return frame, [sorted(str(warning.message).split(". ")) for warning in caught]


def assert_same(call):
    """Compare a call's scores and warnings with those from a state of every group."""
    frame, messages = record_outcome(call)
    logging.disable()
    try:
        with override_options(strategy=Strategy.ROW_RANGES):
            expected, expected_messages = record_outcome(call)
    finally:
        logging.disable(logging.NOTSET)
    pd.testing.assert_frame_equal(frame, expected, rtol=1e-11, atol=1e-13)
    assert messages == expected_messages


def format_ids(codes):
    return [
        None if code < 0 else f"é{code % 3}" + "_store" * (code % 5) + str(code) for code in codes
    ]


def split_in_two(array):
    return pa.chunked_array([array[:31], array[31:]])


KINDS = {
    "int64": lambda codes: codes * 10**17 // 7 - 5,
    "uint8": lambda codes: codes.astype("u1"),
    "nullable": lambda codes: pd.array(np.where(codes < 0, None, codes), "Int32"),
    "dates": lambda codes: np.where(
        codes < 0, np.datetime64("NaT", "D"), (codes - 9).astype("M8[D]")
    ),
    "zoned": lambda codes: pd.to_datetime(codes, unit="h", utc=True).tz_convert("Asia/Tokyo"),
    "objects": lambda codes: np.array(format_ids(codes), object),
    "numpy text": lambda codes: np.array(format_ids(abs(codes))),
    "arrow": lambda codes: pa.array(format_ids(codes), "string"),
    "polars": lambda codes: pl.Series(format_ids(codes), dtype=pl.String),
    "categorical": lambda codes: pd.Categorical(format_ids(codes)),
    "polars categorical": lambda codes: pl.Series(format_ids(codes), dtype=pl.Categorical),
    "dictionaries": lambda codes: split_in_two(
        pa.array(format_ids(codes), "string").dictionary_encode()
    ),
    "floats": lambda codes: np.where(codes < 0, np.nan, codes * 0.5),
    "ordered": lambda codes: pd.Categorical(codes, np.arange(199, -2, -1), ordered=True),
}


def build_panel(rng, order):
    codes = np.repeat(order, rng.integers(1, 14, len(order)))
    y, p = rng.integers(0, 3, (2, codes.size)) * rng.random((2, codes.size))
    y[rng.random(y.size) < 0.1] = np.nan
    return codes, y, p


@pytest.mark.slow
@pytest.mark.parametrize("role", ["by", "series"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_label(small_runs, pop_strategies, rng, kind, role):
    for order in (np.arange(60), np.r_[rng.permutation(30), -1, 30:60]):
        codes, y, p = build_panel(rng, order + 2 * (order >= 0))
        options = {role: KINDS[kind](codes), "nan_policy": "omit"}
        assert_same(lambda: ef.evaluate(y, p, NAMES, **options))  # noqa: B023
    assert pop_strategies() == ["row_ranges" if kind in ("floats", "ordered") else "key_runs"] * 2


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(-1, 90), min_size=12, max_size=40, unique=True),
    st.lists(st.integers(-1, 90), max_size=2),
    st.sampled_from(["by", "series", "two keys", "horizon", "weekday", "region"]),
    st.integers(0, 99),
)
def test_any_panel(small_runs, order, again, split, seed):
    rng = np.random.default_rng(seed)
    codes, y, p = build_panel(rng, np.r_[order, again].astype(int))
    steps = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    ids = pl.Series(format_ids(codes), dtype=pl.String)
    options = {
        "by": {"by": ids},
        "series": {"series": ids},
        "two keys": {"by": {"region": KINDS["nullable"](codes // 10), "id": ids}},
        "horizon": {"series": ids, "by": steps},
        "weekday": {"series": ids, "by": {"day": format_ids(steps % 3 - 1), "odd": codes % 2}},
        "region": {"series": {"a": codes % 7, "b": codes // 7}, "by": codes % 4},
    }[split]
    options |= {"sample_weight": rng.random(y.size) * (codes % 5 > 0), "nan_policy": "omit"}
    assert_same(lambda: ef.evaluate(y, {"a": p, "b": 1.0}, NAMES, max_indices=5, **options))


@pytest.mark.parametrize("role", ["by", "series"])
@pytest.mark.parametrize("again", [0, 1, 17, 30, 59])
def test_a_series_that_recurs_is_one_series(small_runs, pop_strategies, role, again):
    ids = np.repeat(np.r_[:60, again, 60], 5)
    y = np.where(ids == again, np.arange(ids.size) >= 300, 0) * 122.0
    assert np.sum(ef.mae(y, 0, **{role: ids})) == pytest.approx(61 if role == "by" else 1)
    assert pop_strategies() == ["key_runs"]


@pytest.mark.parametrize("role", ["by", "series"])
@pytest.mark.parametrize(
    ("series", "length", "strategy"),
    [(3, 5, "row_ranges"), (200, 5, "row_ranges"), (3, 40, "key_runs")],
)
def test_series_that_all_recur(
    small_runs, pop_strategies, set_options, rng, role, series, length, strategy
):
    set_options(long_run_rows=11)
    ids = np.repeat(np.arange(600) % series, length)
    y, p = rng.random((2, ids.size))
    assert_same(lambda: ef.evaluate(y, p, NAMES, **{role: ids}))
    assert pop_strategies() == [strategy]


@pytest.mark.parametrize("repeated_rows", [0, 3])
@pytest.mark.parametrize("kind", ["int64", "polars"])
def test_groups_of_one_or_two_rows(pop_strategies, rng, kind, repeated_rows):
    codes = np.repeat(rng.permutation(400_000), rng.integers(1, 3, 400_000))
    codes = np.r_[codes, codes[:repeated_rows]]
    labels = codes if kind == "int64" else pl.Series(codes).cast(pl.String).str.zfill(6)
    y = rng.integers(0, 99, codes.size).astype(float)
    scores = ef.mae(y, 0, by=labels)
    np.testing.assert_allclose(scores, np.bincount(codes, y) / np.bincount(codes), rtol=1e-15)
    assert pop_strategies() == ["key_runs"]


def build_backtest(rng, order):
    """Return the series and the steps ahead of ragged rows from two cutoffs, in some order."""
    ids, cutoffs, steps = (grid.ravel() for grid in np.indices((150, 2, 6)))
    keys = {"cutoff": (ids * 7 % 150, cutoffs), "date": (steps, cutoffs)}
    rows = np.lexsort(keys[order]) if order in keys else rng.permutation(ids.size)
    rows = rows[rng.random(rows.size) < 0.9]
    return ids[rows] - 1, steps[rows] - 1


@pytest.mark.slow
@pytest.mark.parametrize("order", ["cutoff", "date", "shuffled"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_backtest_in_any_order_is_read_by_series(small_runs, pop_strategies, rng, order, kind):
    ids, steps = build_backtest(rng, order)
    y, p, weights = rng.integers(0, 3, (3, ids.size)) * rng.random((3, ids.size))
    y[rng.random(y.size) < 0.1] = np.nan
    models = {"a": pl.Series(p).scatter([5, 900], None), "b": np.ma.array(p + 1, mask=p > 1.9)}
    options = {"series": KINDS[kind](ids), "by": KINDS[kind](steps), "sample_weight": weights}
    options |= {"nan_policy": "omit", "max_indices": 7}
    assert_same(lambda: ef.evaluate(y, models | {"c": 0.0}, NAMES, **options))
    assert pop_strategies() == ["sorted_keys"]


def test_a_sorted_backtest_keeps_its_indices_and_keys(small_runs, pop_strategies, rng):
    ids, steps = build_backtest(rng, "date")
    y, quantiles = rng.random(ids.size) + 1, rng.random((ids.size, 3)).cumsum(axis=1)
    y[[3, 1200]] = quantiles[[3, 1200]] = 0
    frame = pl.DataFrame({"shop": ids // 9, "item": format_ids(ids % 9), "h": steps, "y": y})
    frame = frame.with_columns(p=quantiles[:, 1])
    keys = {"series": ["shop", "item"], "by": ["h", "shop"]}
    assert_same(lambda: ef.evaluate_table(frame, "y", "p", **keys))
    given = ef.Quantiles(quantiles, [0.1, 0.5, 0.9])
    assert_same(lambda: ef.evaluate(y, given, ["pinball", "mae"], series=ids, by=steps))
    assert pop_strategies() == ["sorted_keys"] * 2
    with pytest.warns(ef.UndefinedSMAPEWarning):
        result = ef.evaluate(y, quantiles[:, 1], series=ids, by=steps)
    assert result.undefined["smape"].indices.tolist() == [3, 1200]
    y[[1000, 1001]] = np.inf
    with pytest.raises(BadValueError) as caught:
        ef.mae(y, 0, series=ids, by=steps)
    assert caught.value.position == 1000


def test_long_runs_keep_the_bound_and_their_bits(small_runs, pop_strategies, rng, set_options):
    set_options(min_run_chunk_rows=3000)
    ids = np.repeat(np.arange(5), [3, 700, 5000, 257, 40])
    y = 1e12 + rng.random(ids.size)
    p = y + rng.normal(size=ids.size)
    result = ef.evaluate(y, p, NAMES, by=ids, threads=3)
    for group in range(5):
        expected = oracle.metrics(y[ids == group], p[ids == group])
        for name in NAMES:
            assert result[name][group] == pytest.approx(expected[name], rel=1e-12, abs=1e-14)
    assert result == ef.evaluate(y, p, NAMES, by=ids, threads=1)
    assert pop_strategies() == ["key_runs"] * 2


def test_a_bad_value_is_rejected_and_affects_no_neighbour(small_runs):
    ids, y = np.arange(200) // 5, np.ones(200)
    y[[101, 180]] = np.nan
    with pytest.raises(BadValueError) as caught:
        ef.mae(y, 0, by=ids)
    assert caught.value.position == 101
    assert np.flatnonzero(np.isnan(ef.mae(y, 0, by=ids, nan_policy="propagate"))).tolist() == [
        20,
        36,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["polars", "pandas", "arrow", "parquet"])
def test_tables(small_runs, pop_strategies, rng, tmp_path, library):
    codes, y, p = build_panel(rng, np.r_[rng.permutation(300), -1])
    frame = pl.DataFrame({"id": format_ids(codes), "y": y, "a": p, "b": p + 1})
    frame.write_parquet(tmp_path / "t.parquet", row_group_size=400)
    source = {"pandas": frame.to_pandas(), "arrow": frame.to_arrow(), "polars": frame}.get(
        library, tmp_path / "t.parquet"
    )
    for models in ("a", ["a", "b"]):
        assert_same(lambda: ef.evaluate_table(source, "y", models, by="id", nan_policy="omit"))  # noqa: B023
    scores = pl.DataFrame(ef.evaluate_table(source, "y", "a", "mae", by="id", nan_policy="omit"))
    assert scores["id"].to_list() == [*sorted(format_ids(range(300))), None]
    assert (scores["model"].unique().to_list(), pop_strategies()) == (["a"], ["key_runs"] * 3)


@given(st.lists(st.binary(min_size=24, max_size=24), min_size=1, max_size=8), st.integers(0, 9))
def test_sorting_rows_of_bytes(stems, seed):
    rng = np.random.default_rng(seed)
    keys = np.frombuffer(b"".join(stems), np.uint8).reshape(-1, 24)[
        rng.integers(0, len(stems), 200)
    ]
    keys[rng.random(keys.shape) < seed / 40] = rng.integers(0, 256)
    order, are_distinct = argsort_byte_rows(keys)
    listed = [*map(bytes, keys)]
    assert [listed[index] for index in order] == sorted(listed)
    assert are_distinct == (len(set(listed)) == 200)


def test_a_panel_by_date_takes_less_memory_than_a_sum_for_each_group(rng):
    y, p = rng.random((2, 4_000_000))
    steps, ids = np.divmod(np.arange(y.size), y.size // 25)
    tracemalloc.start()
    found = ef.mae(y, p, by=steps, series=ids, threads=2)
    assert tracemalloc.get_traced_memory()[1] < 6 * y.nbytes
    tracemalloc.stop()
    np.testing.assert_allclose(found, abs(y - p).reshape(25, -1).mean(axis=1), rtol=1e-12)


def test_one_pair_to_a_group_takes_less_memory_than_the_input(rng):
    y, p = rng.random((2, 4_000_000))
    ids, steps = np.divmod(np.arange(y.size), 25)
    expected = abs(y - p).reshape(-1, 25).mean(axis=0)
    tracemalloc.start()
    np.testing.assert_allclose(ef.mae(y, p, by=steps, series=ids, threads=2), expected, rtol=1e-12)
    assert tracemalloc.get_traced_memory()[1] < 4 * y.nbytes
    tracemalloc.stop()
