"""`worst=k` gives the exact pairs in the exact order, through every strategy and interface."""

import copy
import math
import pickle
from fractions import Fraction

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.runtime.options import Strategy, override_options

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")

STRATEGIES = [strategy for strategy in Strategy if strategy is not Strategy.CUDA]


def assert_worst(worst, count, y, p, weights=1.0):
    """Compare with rational arithmetic. A pair with a NaN counts as omitted."""
    y, p, weights = (array.ravel() for array in np.broadcast_arrays(y, p, weights))
    squares = {}
    for index in np.flatnonzero(~np.isnan(y - p)).tolist():
        squares[index] = Fraction(weights[index]) * Fraction(y[index] - p[index]) ** 2
    expected = sorted(squares, key=lambda index: (-squares[index], index))[:count]
    assert worst.indices.tolist() == expected
    assert worst.y_true.tolist() == y[expected].tolist()
    assert worst.y_pred.tolist() == p[expected].tolist()
    total = sum(squares.values())
    shares = [float(squares[index] / total) if total > 1e-292 else math.nan for index in expected]
    assert worst.error_share == pytest.approx(shares, rel=1e-12, abs=1e-320, nan_ok=True)


def generate_pairs(rng, shape, kind):
    """Return values with so few significant bits that each weighted square is exact."""
    y, p, weights = rng.integers(0, 3 if kind == "ties" else 999, (3, *shape)).astype(float)
    if kind == "rising":
        p, weights = y + np.arange(y.size).reshape(shape), np.ones(shape)
    elif kind == "wide range":
        scale = 2.0 ** rng.choice([-1074, -900, -600, -530, -515, 0], shape)
        y, p, weights = y * scale, p * scale, weights * 2.0 ** rng.choice([-500, 0, 600], shape)
    y[rng.random(shape) < 0.1] = np.nan
    return y, p, weights


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    shape=st.tuples(st.integers(2, 12), st.integers(8, 300)),
    kind=st.sampled_from(["ties", "random", "rising", "wide range"]),
    count=st.sampled_from([1, 2, 7, 100, 1000, 10**30]),
    chunk_rows=st.sampled_from([150, 700, 5000]),
    variant=st.integers(0, 3),
    threads=st.integers(1, 4),
    seed=st.integers(0, 999),
)
def test_a_strategy_equals_exact_arithmetic(
    pop_strategies, strategy, shape, kind, count, chunk_rows, variant, threads, seed
):
    rng = np.random.default_rng(seed)
    pairs = generate_pairs(rng, shape, kind)
    arrays = [np.asarray(array, order="CF"[variant % 2]) for array in pairs]
    options = {"nan_policy": "omit", "worst": count, "threads": threads}
    if strategy is Strategy.AXIS_BLOCKS:
        options["axis"] = variant // 2
    elif strategy is Strategy.DASK_BLOCKS:
        arrays = [da.from_array(array, (5, 130)) for array in arrays]
        options["axis"] = None if variant < 2 else 0
    elif strategy is Strategy.ROW_RANGES:
        options["by"] = None if variant < 2 else rng.integers(0, 4, shape)
    else:
        arrays = [array.ravel() for array in pairs]
        runs = np.arange(arrays[0].size) // 5
        options["series"] = runs if strategy is Strategy.KEY_RUNS else rng.permutation(runs)
        options["by"] = None if variant < 2 else rng.integers(0, 2, runs.size)
    with override_options(strategy=strategy, chunk_rows=chunk_rows, max_chunk_rows=chunk_rows):
        result = ef.evaluate(*arrays[:2], "rmse", sample_weight=arrays[2], **options)
    assert pop_strategies()[0] == strategy.value
    assert_worst(result.worst, count, *pairs)


def test_the_pairs_print_and_pickle():
    result = ef.evaluate([1.0, 5, 2], [0.0, 2, 2], "rmse", worst=2)
    assert isinstance(result.worst, ef.WorstPairs)
    assert repr(result.worst).split()[4:] == "1 5 2 0.9 0 1 0 0.1".split()
    assert "<td>0.9</td>" in result.worst._repr_html_()
    assert pickle.loads(pickle.dumps(result)).worst == result.worst
    assert ef.evaluate([1.0], [0.0], "rmse").worst is None


def test_threads_change_no_bit(tiny_chunks, rng):
    y, p = rng.lognormal(0, 3, (2, 5000))
    expected = ef.evaluate(y, p, "rmse", worst=50, threads=1).worst
    assert ef.evaluate(y, p, "rmse", worst=50, threads=7).worst == expected


def test_a_large_count_is_sorted(rng):
    y = rng.integers(0, 50_000, 1_500_000).astype(float)
    worst = ef.evaluate(y, 0.0, "rmse", worst=600_000).worst
    assert np.array_equal(worst.indices, np.argsort(-y, kind="stable")[:600_000])


@pytest.mark.parametrize("worst", [0, -1, 1.5, "3", True])
def test_an_invalid_count_is_rejected(worst):
    with pytest.raises((TypeError, ValueError), match="worst"):
        ef.evaluate([1.0], [0.0], worst=worst)


def test_a_function_for_one_metric_rejects_it():
    with pytest.raises(TypeError, match="worst"):
        ef.rmse([1.0], [0.0], worst=1)


def test_an_overflowing_square_is_an_error():
    with pytest.raises(ValueError, match="overflow"):
        ef.evaluate([1e200, 2e200], [0.0, 0.0], "mae", worst=1)


def test_an_invalid_value_is_still_reported():
    with pytest.raises(ef.BadValueError) as caught:
        ef.evaluate([1.0, np.nan], [0.0, 0.0], "rmse", worst=1)
    assert caught.value.position == 1


def test_propagated_nans_come_first(either_path):
    y = np.arange(1000.0)
    y[[900, 600, 300]] = np.nan, -np.nan, np.inf
    worst = ef.evaluate(y, 0.0, "rmse", nan_policy="propagate", worst=4).worst
    assert worst.indices.tolist() == [600, 900, 300, 999]
    assert np.isnan(worst.error_share).all()


def test_masked_pairs_are_not_listed():
    y = np.ma.array([9.0, 1, 2], mask=[True, False, False])
    assert ef.evaluate(y, 0.0, "rmse", worst=5).worst.indices.tolist() == [2, 1]
    assert not len(ef.evaluate(y[:1], 0.0, "rmse", worst=5).worst)


def test_a_pair_that_one_model_lacks_is_omitted_for_all():
    models = {"a": [0.0, 0, 0], "b": [0.0, 5, np.nan]}
    worst = ef.evaluate([1.0, 2, 3], models, "rmse", nan_policy="omit", worst=5).worst
    assert {name: pairs.indices.tolist() for name, pairs in worst.items()} == {
        "a": [1, 0],
        "b": [1, 0],
    }
    assert repr(worst).split()[0] == "model"


def test_it_combines_with_percentiles_intervals_and_undefined_pairs(tiny_chunks, rng):
    y, p = rng.integers(0, 4, (2, 30, 20)).astype(float).transpose(0, 2, 1)
    result = ef.evaluate(y, p, ["medae", "smape", "r2"], worst=9, max_indices=2)
    assert result["medae"] == np.median(abs(y - p))
    assert_worst(result.worst, 9, y, p)
    y, p = y.ravel(), p.ravel()
    assert_worst(ef.evaluate(y, p, "rmse", worst=9, confidence=0.9).worst, 9, y, p)


def test_xarray_indices_follow_the_truths_dimensions(rng):
    y, p = rng.integers(0, 9, (2, 4, 6)).astype(float)
    truth, prediction = xr.DataArray(y, dims=["t", "x"]), xr.DataArray(p.T.copy(), dims=["x", "t"])
    assert_worst(ef.evaluate(truth, prediction, "rmse", axis="x", worst=5).worst, 5, y, p)


def test_forecasts_are_ranked_by_their_point_prediction():
    y, values = np.array([1.0, 9.0]), np.array([[0.0, 3, 9], [0, 1, 2]])
    quantiles = ef.Quantiles(values, [0.1, 0.5, 0.9])
    assert_worst(ef.evaluate(y, quantiles, "pinball", worst=2).worst, 2, y, values[:, 1])
    assert_worst(ef.evaluate(y, ef.Ensemble(values), "crps", worst=2).worst, 2, y, values.mean(1))
    with pytest.raises(ef.InputError, match="worst"):
        ef.evaluate(y, ef.Quantiles(values, [0.1, 0.6, 0.9]), "pinball", worst=2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=30),
    count=st.sampled_from([1, 5, 60, 5000]),
    seed=st.integers(0, 999),
)
def test_streams_merges_and_checkpoints_equal_exact_arithmetic(tmp_path, sizes, count, seed):
    y, a, b = np.random.default_rng(seed).integers(0, 6, (3, sum(sizes))).astype(float)
    chunks = []
    for index, rows in enumerate(np.split(np.arange(y.size), np.cumsum(sizes)[:-1])):
        models = [("a", a[rows]), ("b", b[rows])]
        chunks.append((y[rows], dict(models[::-1] if index % 2 else models)))
    expected = ef.evaluate_chunks(chunks, "rmse", worst=count).worst
    assert_worst(expected["a"], count, y, a)
    assert_worst(expected["b"], count, y, b)

    parts = [ef.Accumulator("rmse", worst=count).update(*chunk) for chunk in chunks]
    assert sum(pickle.loads(pickle.dumps(parts))).result().worst == expected
    parts[0].save(tmp_path / "run")
    resumed = ef.Accumulator.load(tmp_path / "run")
    for chunk in chunks[1:]:
        resumed.update(*chunk)
    assert resumed.result().worst == expected


def test_adding_accumulators_changes_neither():
    parts = [ef.Accumulator("rmse", worst=2).update([error], [0.0]) for error in (1.0, 2.0, 3.0)]
    first_two = parts[0] + parts[1]
    total = first_two + parts[2]
    assert total.result().worst.indices.tolist() == [2, 1]
    assert_worst(first_two.result().worst, 2, np.array([1.0, 2.0]), 0.0)
    assert_worst(copy.copy(parts[0]).result().worst, 2, np.array([1.0]), 0.0)


def test_a_reset_accumulator_counts_from_zero():
    accumulator = ef.Accumulator("rmse", worst=2).update([9.0], [0.0])
    accumulator.reset()
    assert_worst(accumulator.update([1.0], [0.0]).result().worst, 2, np.array([1.0]), 0.0)


def test_accumulators_with_different_counts_do_not_merge():
    with pytest.raises(ef.InputError, match="worst"):
        ef.Accumulator("rmse", worst=2).merge(ef.Accumulator("rmse"))


def test_a_checkpoint_holds_a_nan_total(tmp_path):
    accumulator = ef.Accumulator("rmse", nan_policy="propagate", worst=2)
    accumulator.update([1.0, np.nan], [0.0, 0.0]).save(tmp_path / "run")
    assert ef.Accumulator.load(tmp_path / "run").result().worst == accumulator.result().worst


def select_model(frame, name):
    rows = pl.DataFrame(frame).filter(model=name)
    return ef.WorstPairs(*(column.to_numpy() for column in rows.drop("model")))


@pytest.mark.parametrize("kind", ["pandas", "arrow", "dask", "parquet", "csv"])
def test_a_table_gives_row_numbers(tiny_chunks, tmp_path, rng, kind):
    y, p, weights = generate_pairs(rng, (700,), "ties")
    frame = pd.DataFrame({"y": y, "p": p, "w": weights, "id": rng.integers(0, 5, 700)})
    table = pa.concat_tables(pa.table(frame[start : start + 70]) for start in range(0, 700, 70))
    pl.DataFrame(table).write_parquet(tmp_path / "t.parquet", row_group_size=100)
    pl.DataFrame(table).write_csv(tmp_path / "t.csv")
    sources = {"pandas": frame, "arrow": table, "dask": dd.from_pandas(frame, npartitions=3)}
    source = sources.get(kind, tmp_path / f"t.{kind}")
    scores, worst = ef.evaluate_table(
        source, "y", "p", "rmse", sample_weight="w", by="id", nan_policy="omit", worst=90
    )
    assert type(scores) is type(worst)
    assert_worst(select_model(worst, "p"), 90, y, p, weights)


def test_a_table_too_wide_for_one_pass_has_every_model(tmp_path, rng):
    y, *predictions = rng.integers(0, 99, (71, 50)).astype(float)
    models = {f"m{index}": values for index, values in enumerate(predictions)}
    pl.DataFrame({"y": y, **models}).write_parquet(tmp_path / "t.parquet")
    _, worst = ef.evaluate_table(tmp_path / "t.parquet", "y", [*models], "rmse", worst=3)
    for name, values in models.items():
        assert_worst(select_model(worst, name), 3, y, values)


def test_a_tables_point_column_is_ranked_beside_its_quantiles():
    table = pl.DataFrame({"y": [1.0, 9], "m": [4.0, 8], "m-lo-80": [0.0, 0], "m-hi-80": [9.0, 9]})
    _, worst = ef.evaluate_table(table, "y", "m", "pinball", worst=2)
    assert_worst(select_model(worst, "m"), 2, table["y"].to_numpy(), table["m"].to_numpy())
