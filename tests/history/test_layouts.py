"""A history gives the same scales and errors in every layout."""

import logging
import math
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import BadValueError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")

ORDERS = {
    "runs": lambda history: history.sort("id", "ds"),
    "interleaved": lambda history: history.sort("ds", "id"),
    "appended": lambda history: history.sort(pl.col("ds") > pl.col("ds").median(), "id", "ds"),
    "shuffled": lambda history: history.sample(fraction=1, shuffle=True, seed=0),
    "reversed": lambda history: history.sort("id", "ds", descending=[False, True]),
}
TIME_TYPES = {
    "int64": lambda steps: steps,
    "int32": lambda steps: steps.cast(pl.Int32),
    "float": lambda steps: steps / 4,
    "date": lambda steps: steps.cast(pl.Date),
    "milliseconds": lambda steps: (steps * 3_600_000).cast(pl.Datetime("ms")),
    "nanoseconds": lambda steps: (steps * 10**9).cast(pl.Datetime("ns", "UTC")),
}


def create_history(series_values):
    frames = []
    for series, values in enumerate(series_values):
        frames.append(pl.DataFrame({"id": series, "ds": np.arange(len(values)), "y": values}))
    return pl.concat(frames)


def evaluate_scales(history, cutoffs, time_type="int64", **options):
    """Return [mae, rmse] for each (series, cutoff), in ascending order, from an error of 1."""
    forecasts = pl.DataFrame(cutoffs, ["id", "cutoff"], orient="row").with_columns(y=1, p=0)
    forecasts = forecasts.with_columns(TIME_TYPES[time_type](pl.col("cutoff")))
    scores = ef.evaluate_table(
        forecasts, "y", "p", ["mase", "rmsse"], by=["id", "cutoff"], train=history, **options
    )
    return 1 / scores.select("mase", "rmsse").to_numpy().astype(float)


def compute_exact_scales(values, season):
    differences = []
    for earlier, later in zip(values, values[season:], strict=False):
        if not math.isnan(later - earlier):
            differences.append(abs(Fraction(later) - Fraction(earlier)))
    if not differences:
        return [math.nan, math.nan]
    square_sum = sum(difference**2 for difference in differences)
    return [float(sum(differences) / len(differences)), math.sqrt(square_sum / len(differences))]


def list_layouts(caplog):
    return re.findall(r"history layout: (\w+)", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@seed(0)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shapes=st.lists(
        st.tuples(st.integers(1, 160), st.sampled_from([1, 2, 7, 50])), min_size=1, max_size=6
    ),
    time_type=st.sampled_from(list(TIME_TYPES)),
    source=st.sampled_from(["polars", "pandas", "arrow", "parquet", "lazy"]),
    data_seed=st.integers(0, 1000),
)
def test_scales_equal_exact_arithmetic(
    either_path, tmp_path, order, shapes, time_type, source, data_seed
):
    rng = np.random.default_rng(data_seed)
    series_values = []
    for row_count, _ in shapes:
        values = rng.choice([0, 1e9]) + rng.normal(size=row_count) * 10.0 ** rng.integers(-3, 30)
        values[rng.random(row_count) < rng.choice([0, 0.2])] = np.nan
        series_values.append(values)
    seasons = {series: season for series, (_, season) in enumerate(shapes)}
    cutoffs = []
    expected = []
    for series, values in enumerate(series_values):
        if series == 0 or rng.random() < 0.8:  # the others are not scored
            for cutoff in np.unique(rng.integers(-1, values.size + 2, 3)).tolist():
                cutoffs.append((series, cutoff))
                expected.append(compute_exact_scales(values[: cutoff + 1], seasons[series]))
    history = ORDERS[order](create_history(series_values))

    if order in ("runs", "interleaved", "appended"):
        scale = ef.naive_scale(history["y"], series=history["id"], season=seasons)
        totals = list(map(compute_exact_scales, series_values, seasons.values()))
        np.testing.assert_allclose(np.c_[scale.mae, scale.rmse], totals, rtol=1e-14)

    history = history.with_columns(TIME_TYPES[time_type](pl.col("ds")))
    history.write_parquet(tmp_path / "history.parquet", row_group_size=45)
    train = {
        "polars": history,
        "pandas": history.to_pandas(),
        "arrow": history.to_arrow(),
        "parquet": tmp_path / "history.parquet",
        "lazy": history.lazy(),
    }[source]
    scales = evaluate_scales(train, cutoffs, time_type, season=seasons, threads=3)
    np.testing.assert_allclose(scales, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("order", "layout"),
    [("runs", "partitioned"), ("interleaved", "ordered"), ("shuffled", "sorted")],
)
@pytest.mark.parametrize("is_parquet", [False, True])
def test_layout_and_bits_do_not_depend_on_threads(
    tiny_chunks, caplog, tmp_path, rng, order, layout, is_parquet
):
    """Blocks begin inside a series, and the series of 900 rows fills several."""
    row_counts = [*rng.integers(30, 60, 20), 900, *rng.integers(30, 60, 20)]
    series_values = [rng.normal(size=row_count) for row_count in row_counts]
    history = ORDERS[order](create_history(series_values))
    if is_parquet:
        history.write_parquet(tmp_path / "history.parquet", row_group_size=100)
        history = tmp_path / "history.parquet"
    cutoffs = [(series, 800) for series in range(len(row_counts))]
    with caplog.at_level(logging.DEBUG, "errfold"):
        results = [evaluate_scales(history, cutoffs, season=7, threads=n) for n in (1, 2, 16)]
    assert list_layouts(caplog) == [layout] * 3
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    expected = [compute_exact_scales(values[:801], 7) for values in series_values]
    np.testing.assert_allclose(results[0], expected, rtol=1e-14)


def test_a_large_history_in_runs_has_a_partition_for_each_of_16_threads(caplog):
    series, times = np.divmod(np.arange(4_200_000, dtype=np.int32), 2100)
    history = pl.DataFrame({"id": series, "ds": times, "y": times * 0.5})
    with caplog.at_level(logging.DEBUG, "errfold"):
        scales = evaluate_scales(history, [(index, 2000) for index in range(2000)], threads=16)
    assert "partitioned (16 partitions)" in caplog.text
    assert (scales == 0.5).all()


def test_times_that_are_unordered_after_the_sample_cause_one_restart(caplog):
    values = np.arange(10_000.0) ** 2
    history = create_history([values])
    with caplog.at_level(logging.DEBUG, "errfold"):
        scales = evaluate_scales(pl.concat([history[:9000], history[9000:][::-1]]), [(0, 9500)])
    assert list_layouts(caplog) == ["ordered", "sorted"]
    np.testing.assert_allclose(scales, [compute_exact_scales(values[:9501], 1)], rtol=1e-14)


@pytest.mark.parametrize("order", ORDERS)
class TestInvalidRows:
    """The invalid rows lie beyond the sample, and series 2 is not scored."""

    HISTORY = create_history([np.arange(2200) % 5] * 3)
    CUTOFFS = ((0, 2150), (1, 2150))

    def replace_row(self, order, series, column, value, time_type="int64"):
        history = ORDERS[order](self.HISTORY)
        is_replaced = (pl.col("id") == series) & (pl.col("ds") == 2100)
        row = history.select(is_replaced.arg_max()).item()
        replaced = pl.when(is_replaced).then(value).otherwise(column).alias(column)
        return history.with_columns(replaced).with_columns(TIME_TYPES[time_type](pl.col("ds"))), row

    @pytest.mark.parametrize("series", [1, 2])
    @pytest.mark.parametrize("value", [-np.inf, 2**53 + 1])
    def test_infinity_and_rounded_integers(self, order, series, value):
        history, row = self.replace_row(order, series, "y", value)
        with pytest.raises(InputError, match=f"{value} at position {row} ") as caught:
            evaluate_scales(history, self.CUTOFFS)
        assert "train" in caught.value.parameters

    @pytest.mark.parametrize("series", [1, 2])
    @pytest.mark.parametrize("time_type", ["int64", "float", "date", "milliseconds"])
    def test_a_null_time(self, order, series, time_type):
        history, row = self.replace_row(order, series, "ds", None, time_type)
        for train in (history, history.to_pandas()):
            with pytest.raises(InputError, match=f"row {row + 1}$"):
                evaluate_scales(train, self.CUTOFFS, time_type)

    def test_a_duplicate_time(self, order, either_path):
        history, row = self.replace_row(order, 1, "ds", 2099)
        with pytest.raises(InputError, match=rf"\b{row + 1}\b.*2099") as caught:
            evaluate_scales(history, self.CUTOFFS)
        assert caught.value.parameters == ("train", "series")

    def test_a_gap(self, order, either_path):
        history = ORDERS[order](self.HISTORY.filter((pl.col("id") != 1) | (pl.col("ds") != 2100)))
        with pytest.raises(InputError, match="2099 and 2101") as caught:
            evaluate_scales(history, self.CUTOFFS, season=7)
        assert caught.value.parameters == ("train", "gaps")


@pytest.mark.parametrize("order", ORDERS)
def test_opening_hours_across_a_clock_change_are_no_gap(order, either_path):
    hours = pd.date_range("2024-03-25", "2024-04-06", freq="h", tz="Europe/Paris")
    hours = hours[(hours.hour >= 9) & (hours.hour < 17)]
    frames = []
    for series in range(3):
        frames.append(pl.from_pandas(pd.DataFrame({"id": series, "ds": hours, "y": range(96)})))
    history = ORDERS[order](pl.concat(frames))
    forecasts = pl.DataFrame({"id": range(3), "y": 8, "p": 0})
    options = {"series": "id", "train": history, "season": 8, "time": False}
    assert ef.evaluate_table(forecasts, "y", "p", "mase", **options)["mase"].item() == 1


def test_a_long_series_keeps_14_digits():
    values = np.resize([0.0, 0.1], 3_000_001)
    scale = ef.naive_scale(values)
    assert [scale.mae, scale.rmse] == pytest.approx([0.1, 0.1], rel=1e-14, abs=0)
    scale = ef.naive_scale(np.repeat(values[:200_001], 2), series=np.resize([0, 1], 400_002))
    np.testing.assert_allclose([scale.mae, scale.rmse], 0.1, rtol=1e-14)


def test_extreme_values():
    assert ef.naive_scale([2**60, 2**61]).mae == 2.0**60
    with pytest.raises(BadValueError) as caught:
        ef.naive_scale([0, 1, 2**53 + 1])
    assert caught.value.position == 2
    with pytest.raises(ValueError, match="overflows"):
        ef.naive_scale([0, 1e200])
    for tiny in (1e-160, 1e-200):
        scale = ef.naive_scale([0, tiny, 0])
        assert scale.mae == tiny
        assert math.isnan(scale.rmse)
    assert ef.naive_scale([3, 3]).rmse == 0
