import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import InputError


def test_each_metric_has_its_own_scale():
    result = ef.evaluate([7], [5], ["mase", "rmsse"], scale=ef.naive_scale([1, 2, 5]))
    assert dict(result) == pytest.approx({"mase": 1, "rmsse": 2 / math.sqrt(5)}, rel=1e-15)
    assert ef.rmsse([7], [5], scale=ef.naive_scale([1, 2, 5])) == result["rmsse"]


def test_interleaved_series_with_seasons_and_gaps(rng):
    y, series = rng.normal(size=300_000), rng.choice(["b", "a", "c"], 300_000)
    y[::11], seasons = np.nan, {"a": 1, "b": 12, "c": 4}
    scale = ef.naive_scale(y, season=seasons, series=series)
    assert scale.series.tolist() == ["a", "b", "c"]
    for index, (label, season) in enumerate(seasons.items()):
        values = y[series == label]
        differences = values[season:] - values[:-season]
        assert scale.mae[index] == pytest.approx(np.nanmean(abs(differences)), rel=1e-12)
        assert scale.rmse[index] == pytest.approx(np.nanmean(differences**2) ** 0.5, rel=1e-12)


def test_a_masked_value_is_a_gap():
    assert ef.naive_scale(np.ma.masked_equal([1, 2, -999, 50, 53], -999)).mae == 2


def test_the_scale_is_matched_by_series_and_else_by_group():
    scale = ef.naive_scale([0, 1, 0, 10], series=[*"aabb"])
    assert ef.mase([10, 2], 0, by=["b", "a"], scale=scale).tolist() == [2, 1]
    assert ef.mase([10, 2], 0, by=[1, 1], series=["b", "a"], scale=scale).tolist() == [1.5]
    with pytest.raises(ValueError, match="'z'"):
        ef.mase([1, 2], 0, series=["a", "z"], scale=scale)
    with pytest.raises(ValueError, match="series or by"):
        ef.mase([1, 2], 0, scale=scale)
    accumulator = ef.Accumulator("mase", scale=scale).update([3], 0, series=["a"])
    with pytest.raises(ValueError, match="'z'"):
        accumulator.update([1], 0, series=["z"])
    assert accumulator.result()["mase"] == 3


def test_a_flat_or_short_history_is_undefined():
    scale = ef.naive_scale([1, 1, 5, 0, 2], series=[*"aabcc"])
    with pytest.warns(ef.UndefinedMetricWarning, match="mase is undefined for 2 series"):
        assert ef.mase([1, 1, 6], 0, series=[*"abc"], scale=scale) == 3


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        ([1, np.inf], {}, "inf at position 1"),
        ([], {}, "empty"),
        ([[1, 2]], {}, "shape"),
        ([1, 2], {"season": 0}, "season"),
        ([1, 2], {"season": {"a": 1}}, "season.*series"),
        ([1, 2], {"season": {"a": 1}, "series": ["a", "b"]}, "season.*'b'"),
        ([1, 2], {"season": {"a": 1}, "series": ["a", None]}, "season.*None"),
    ],
)
def test_bad_histories(y, options, cause):
    with pytest.raises(InputError, match=cause):
        ef.naive_scale(y, **options)


@pytest.mark.parametrize("order", "CF")
def test_a_grid_with_a_series_to_a_row(order):
    grid = np.array([[np.nan, 1, 2, 5], [10, 30, np.nan, np.nan]], order=order)
    scale = ef.naive_scale(grid, series=[["b"], ["a"]])
    assert (scale.series.tolist(), scale.mae.tolist()) == (["a", "b"], [20, 2])
    assert ef.naive_scale(grid.T, series=[["b", "a"]]) == scale


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 5))
def test_any_interleaving_and_season(runs, season, run_length):
    series = np.repeat(runs, run_length)
    y = np.random.default_rng(season).random(series.size)
    scale = ef.naive_scale(y, season=season, series=series)
    for label, mae in zip(scale.series, scale.mae, strict=True):
        values = y[series == label]
        expected = (
            abs(values[season:] - values[:-season]).mean() if values.size > season else np.nan
        )
        assert mae == pytest.approx(expected, nan_ok=True)


def test_memory_follows_the_data_and_not_the_season():
    y, series = np.ones(900_000), np.arange(900_000) % 30_000
    ef.naive_scale(y[:9], series=series[:9])
    tracemalloc.start()
    assert np.isnan(ef.naive_scale(y, season=8760, series=series).mae).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
