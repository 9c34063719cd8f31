"""The anomaly correlation, and how its climatology is paired."""

import tracemalloc

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from weather_data import (
    AREA,
    CALENDAR,
    CLIMATOLOGY,
    FORECAST,
    PAIRED_TRUTH,
    POOLED,
    TIMES,
    TRUTH,
    VALID_TIME,
    generate_field,
)

import errfold as ef

Y, P, C, W = np.random.default_rng(0).random((4, 200))
EXPECTED = oracle.anomaly_correlation(Y, P, C, W)


def select_calendar(climatology):
    fields = {"dayofyear", "month", "hour"} & {*climatology.dims}
    return climatology.sel({field: getattr(VALID_TIME.dt, field) for field in fields})


def compute_expected_by_lead(paired_climatology):
    arrays = xr.broadcast(PAIRED_TRUTH, FORECAST, paired_climatology, AREA)
    arrays = [array.transpose("lead", *POOLED).values for array in arrays]
    return [oracle.anomaly_correlation(*by_lead) for by_lead in zip(*arrays, strict=True)]


def score_by_lead(climatology, truth=TRUTH, forecast=FORECAST, **options):
    return ef.acc(
        truth, forecast, climatology=climatology, sample_weight=AREA, by="lead", **options
    )


def test_arrays_chunks_and_tables_are_exact(either_path, tmp_path):
    np.save(tmp_path / "c.npy", C)
    chunks = [
        {"y_true": Y[rows], "y_pred": P[rows], "climatology": C[rows], "sample_weight": W[rows]}
        for rows in (np.s_[:70], np.s_[70:])
    ]
    frame = pl.DataFrame({"id": range(200), "y": Y, "p": P, "c": C, "w": W})
    columns = {"climatology": "c", "sample_weight": "w"}
    actual = [
        ef.acc(Y, P, climatology=C, sample_weight=W),
        ef.acc(Y, P, climatology=tmp_path / "c.npy", sample_weight=W),
        ef.evaluate_chunks(chunks, "acc")["acc"],
        ef.evaluate_table(frame, "y", "p", "acc", **columns)["acc"].item(),
        ef.evaluate_table(
            frame["id", "p"], "y", "p", "acc", actuals=frame.drop("p").reverse(), on="id", **columns
        )["acc"].item(),
    ]
    assert actual == pytest.approx([EXPECTED] * 5, rel=1e-14)


def test_a_hierarchy_adds_up_the_climatology():
    keys = {"item": np.arange(200) % 2, "ds": np.arange(200) // 2}
    frame = pl.DataFrame(keys | {"y": Y, "p": P, "c": -C})
    result = ef.evaluate_hierarchy(frame, "y", "p", "acc", levels=[[], ["item"]], climatology="c")
    totals = (values.reshape(100, 2).sum(axis=1) for values in (Y, P, -C))
    assert result["acc"][0] == pytest.approx(oracle.anomaly_correlation(*totals), rel=1e-13)


def test_distributions_are_scored_by_their_point_prediction():
    members = np.stack([P - 0.25, P, P + 0.25], axis=1)
    models = {"members": ef.Ensemble(members), "quantiles": ef.Quantiles(members, [0.1, 0.5, 0.9])}
    actual = ef.acc(Y, models | {"point": P}, climatology=C, sample_weight=W)
    assert actual == pytest.approx([EXPECTED] * 3, rel=1e-13)


@pytest.mark.parametrize("storage", ["memory", "transposed", "zarr", "dask"])
def test_calendar_dimensions_match_the_valid_time(storage, either_path, tmp_path):
    climatology = CLIMATOLOGY
    if storage == "transposed":
        climatology = climatology.transpose("lon", "dayofyear", "lat", "hour").copy(deep=True)
        climatology = climatology.isel(dayofyear=slice(None, None, -1))
    elif storage == "zarr":
        climatology.chunk(dayofyear=100).rename("c").to_zarr(tmp_path / "c.zarr", zarr_format=2)
        climatology = tmp_path / "c.zarr"
    elif storage == "dask":
        climatology = climatology.chunk(dayofyear=100)
    expected = compute_expected_by_lead(select_calendar(CLIMATOLOGY))
    assert score_by_lead(climatology) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize(
    "coords", [{}, {"month": [12, 1]}, {"month": [1, 12], "hour": [12, 6, 0]}, CALENDAR]
)
def test_any_calendar_serves_any_form_of_the_truth(coords):
    climatology = generate_field(coords, 3)
    expected = pytest.approx(compute_expected_by_lead(select_calendar(climatology)), rel=1e-13)
    assert score_by_lead(climatology) == expected
    assert score_by_lead(climatology, PAIRED_TRUTH) == expected
    assert score_by_lead(select_calendar(climatology)) == expected
    accumulator = ef.Accumulator("acc")
    for start in FORECAST.init_time:
        forecast = FORECAST.sel(init_time=start)
        accumulator.update(TRUTH, forecast, climatology=climatology, sample_weight=AREA, by="lead")
    assert accumulator.result()["acc"] == expected


def test_dates_without_leads_are_the_valid_times():
    forecast = generate_field({"time": TIMES}, 4)
    selected = CLIMATOLOGY.sel(dayofyear=TRUTH.time.dt.dayofyear, hour=TRUTH.time.dt.hour)
    for steps in (np.s_[:], 3):
        arrays = TRUTH[steps], forecast[steps]
        expected = oracle.anomaly_correlation(*arrays, selected[steps])
        assert ef.acc(*arrays, climatology=CLIMATOLOGY) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("times", [TIMES, TIMES[1:]])
def test_a_climatology_along_time_is_looked_up_as_the_truth_is(times):
    climatology = generate_field({"time": times}, 5)
    expected = compute_expected_by_lead(climatology.sel(time=VALID_TIME))
    forecast = FORECAST.assign_coords(valid_time=VALID_TIME).rename(init_time="time")
    assert score_by_lead(climatology) == pytest.approx(expected, rel=1e-13)
    assert score_by_lead(climatology, forecast=forecast) == pytest.approx(expected, rel=1e-13)


def test_the_lookup_does_not_copy_the_forecast_size(set_options):
    set_options(chunk_rows=1 << 12)
    times = pd.date_range("2000-01-01", periods=40_000, freq="12h")
    truth = generate_field({"time": times}, 0).isel(lon=[0] * 16).drop_vars("lon")
    climatology = CLIMATOLOGY.isel(lon=[0] * 16).drop_vars("lon")
    ef.acc(truth[:9], truth[:9], climatology=climatology)
    tracemalloc.start()
    assert ef.acc(truth, truth, climatology=climatology, threads=1) == 1
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < truth.nbytes / 4


@pytest.mark.parametrize(
    ("climatology", "keyword"),
    [
        (None, "climatology"),
        (CLIMATOLOGY.sel(dayofyear=slice(1, 365)), "dayofyear=366"),
        (CLIMATOLOGY.sel(hour=[0]), "hour=12"),
        (CLIMATOLOGY.sel(hour=0), "hour=12"),
        (CLIMATOLOGY.sel(hour=0, drop=True).sel(dayofyear=364), "dayofyear=365"),
        (generate_field({"month": [12, 1]}, 0).sel(month=12), "month=1"),
        (CLIMATOLOGY.pad(dayofyear=(1, 0)).assign_coords(dayofyear=range(367)), "dayofyear=0"),
        (generate_field({"month": range(13)}, 0), "month=0"),
        (CLIMATOLOGY.assign_coords(hour=["00", "12"]), "dtype"),
        (CLIMATOLOGY.drop_vars("hour"), "hour"),
        (CLIMATOLOGY.rename(dayofyear="day"), "day"),
        (CLIMATOLOGY.isel(lat=[2, 1, 0]), "lat"),
        (CLIMATOLOGY.assign_attrs(units="degC"), "units"),
    ],
)
def test_an_unsuitable_climatology_raises(climatology, keyword):
    with pytest.raises(ef.InputError, match=keyword):
        score_by_lead(climatology, TRUTH.assign_attrs(units="K"), nan_policy="omit")


def test_a_scalar_label_serves_its_valid_times():
    truth, forecast = TRUTH[1::2], generate_field({"time": TIMES[1::2]}, 4)
    expected = ef.acc(truth, forecast, climatology=CLIMATOLOGY)
    assert ef.acc(truth, forecast, climatology=CLIMATOLOGY.sel(hour=12)) == expected
    field = CLIMATOLOGY.sel(hour=12, dayofyear=1)
    undated = truth.drop_vars("time"), forecast.drop_vars("time")
    expected = ef.acc(truth, forecast, climatology=field.reset_coords(drop=True))
    assert ef.acc(*undated, climatology=field) == expected


def test_hours_may_be_timedeltas():
    climatology = CLIMATOLOGY.assign_coords(hour=pd.to_timedelta([0, 12], "h"))
    np.testing.assert_array_equal(score_by_lead(climatology), score_by_lead(CLIMATOLOGY))


def test_calendar_dimensions_need_dates():
    with pytest.raises(ef.InputError, match="dates"):
        ef.acc(TRUTH.drop_vars("time"), 0, climatology=CLIMATOLOGY)


def test_an_unused_climatology_raises():
    with pytest.raises(ef.InputError, match="acc"):
        ef.mae(Y, P, climatology=C)


def test_missing_and_infinite_values():
    first_row = np.arange(200) == 0
    missing = np.where(first_row, np.nan, C)
    expected = pytest.approx(oracle.anomaly_correlation(Y[1:], P[1:], C[1:]), rel=1e-14)
    assert ef.acc(Y, P, climatology=missing, nan_policy="omit") == expected
    assert ef.acc(Y + missing * 0, P, climatology=missing, nan_policy="omit_true") == expected
    assert np.isnan(ef.acc(Y, P, climatology=missing, nan_policy="propagate"))
    infinite = np.where(first_row, np.inf, C)
    for climatology, policy in [(missing, "raise"), (missing, "omit_true"), (infinite, "omit")]:
        with pytest.raises(ef.BadValueError, match="climatology"):
            ef.acc(Y, P, climatology=climatology, nan_policy=policy)


def test_a_prediction_without_anomalies_is_undefined():
    with pytest.warns(ef.UndefinedMetricWarning, match="acc"):
        assert np.isnan(ef.acc(Y, C, climatology=C))
