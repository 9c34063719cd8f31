"""A forecast is paired with the truth at the time that it is for."""

import json
import pickle
import tracemalloc

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import errfold as ef
from errfold.cli import main
from errfold.errors import BadValueError

DAYS = pd.date_range("2024-01-29", periods=9)
STEPS = pd.to_timedelta([1, 2, 4], "D")
RANDOM = np.random.default_rng(0)
TRUTH = xr.DataArray(RANDOM.integers(0, 99, (9, 4)), {"time": DAYS, "lat": [0, 10, 20, 30]})
UNDATED = xr.DataArray(
    RANDOM.integers(0, 99, (5, 3, 4)).astype(float),
    {"time": DAYS[:5], "step": STEPS, "lat": TRUTH.lat},
)
FORECAST = UNDATED.assign_coords(valid_time=UNDATED.time + UNDATED.step)
MARKED = UNDATED.rename(time="init_time")


def select_valid_times(array):
    """Pair by index, with NumPy alone."""
    indices = np.arange(5)[:, None] + STEPS.days.to_numpy()
    dims = ("time", "step", *array.dims[1:])
    return xr.DataArray(np.asarray(array)[indices], dims=dims)


ERRORS = abs(UNDATED - select_valid_times(TRUTH))
EXPECTED = ERRORS.mean(["time", "lat"]).values


def store_array(array, storage, path):
    if storage == "memory":
        return array
    if storage == "dask":
        return array.chunk(2)
    dataset = array.to_dataset(name="v")
    if storage == "netcdf":
        dataset.to_netcdf(path)
        return xr.open_dataset(path).v
    dataset.to_zarr(path, encoding={"v": {"chunks": (2,) * array.ndim}}, consolidated=False)
    return xr.open_dataset(path, engine="zarr", consolidated=False).v


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


def test_a_perfect_forecast_has_no_error():
    truth = xr.DataArray([0, 10, 20, 30, 40], {"time": DAYS[:5]})
    forecast = FORECAST[:3, :2, 0].copy(data=[[10, 20], [20, 30], [30, 40]])
    assert ef.rmse(truth, forecast, axis="time").tolist() == [0, 0]
    with pytest.raises(BadValueError, match="2024-02-01") as raised:
        ef.rmse(truth[:3], forecast, axis="time")
    assert raised.value.position == 3


@pytest.mark.slow
@pytest.mark.parametrize("truth_storage", ["memory", "netcdf", "zarr", "dask"])
@pytest.mark.parametrize("forecast_storage", ["memory", "netcdf", "dask"])
def test_any_storage_and_missing_times(truth_storage, forecast_storage, tmp_path, either_path):
    forecast = store_array(
        FORECAST.transpose("step", "lat", "time"), forecast_storage, tmp_path / "p"
    )
    truth = store_array(TRUTH[::-1].T, truth_storage, tmp_path / "y")
    assert_close(ef.mae(truth, forecast, axis=["time", "lat"]), EXPECTED)

    kept = [0, 1, 2, 4, 7]
    truth = store_array(TRUTH[kept], truth_storage, tmp_path / "gaps")
    errors = ERRORS.where(select_valid_times(TRUTH.time.isin(DAYS[kept])))
    scores = ef.evaluate(truth, forecast, ["mae", "medae"], by="step", nan_policy="omit_true")
    assert_close(scores["mae"], errors.mean(["time", "lat"]))
    assert_close(scores["medae"], errors.median(["time", "lat"]))
    assert_close(scores.omitted, errors.isnull().sum(["time", "lat"]))
    assert np.isnan(ef.mae(truth, forecast, nan_policy="propagate"))
    with pytest.raises(BadValueError, match="omit_true"):
        ef.mae(truth, forecast)


def test_sparse_times_of_a_large_file(tmp_path):
    truth = TRUTH.isel(lat=[0] * 70_000).drop_vars("lat").astype("f4")
    forecast = truth.isel(time=[7, 1, 4]).rename(time="valid_time") + 1
    assert ef.mae(store_array(truth, "netcdf", tmp_path / "y"), forecast) == 1


STANDARD_NAME = {"standard_name": "forecast_reference_time"}
FORECASTS = {
    "valid_time": FORECAST,
    "init_time": MARKED,
    "name": UNDATED.rename(time="forecast_reference_time"),
    "standard_name": UNDATED.assign_coords(time=UNDATED.time.assign_attrs(STANDARD_NAME)),
    "hours": MARKED.assign_coords(step=("step", [24, 48, 96], {"units": "hours"})),
    "days": MARKED.assign_coords(step=("step", np.float32([1, 2, 4]), {"units": "d"})),
}


@pytest.mark.parametrize("kind", FORECASTS)
def test_valid_times_of_whole_and_selected_forecasts(kind):
    forecast = FORECASTS[kind]
    start = forecast.dims[0]
    assert_close(ef.mae(TRUTH, forecast, axis=[start, "lat"]), EXPECTED)
    assert_close(ef.mae(TRUTH.rename(time="valid_time"), forecast, by="step"), EXPECTED)
    for index in [np.s_[1], np.s_[:, 2], np.s_[1, 2], np.s_[1, 2, 3], np.s_[1:2, 2:]]:
        truth = TRUTH.sel(lat=forecast[index].lat.values)
        assert_close(ef.mae(truth, forecast[index]), ERRORS[index].mean())


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1], np.s_[:, 2], np.s_[1, 2]])
@pytest.mark.parametrize("start", ["time", "init_time"])
def test_a_truth_that_is_already_selected(index, start):
    forecast = FORECAST.rename(time=start)[index]
    truth = TRUTH.sel(time=forecast.valid_time)
    assert_close(ef.mae(truth, forecast), ERRORS[index].mean())
    assert_close(ef.mae(truth, forecast, sample_weight=truth * 0 + 1), ERRORS[index].mean())


def test_a_truth_that_was_selected_for_other_times():
    with pytest.raises(ValueError, match="valid_time"):
        ef.mae(TRUTH.sel(time=MARKED.init_time + 0 * MARKED.step), MARKED)


def test_a_truth_from_grib_and_a_truth_of_one_date():
    grib = TRUTH.assign_coords(valid_time=TRUTH.time, step=pd.Timedelta(0))
    grib = grib.assign_coords(time=grib.time.assign_attrs(STANDARD_NAME))
    assert_close(ef.mae(grib, FORECAST, by="step"), EXPECTED)
    assert ef.evaluate(grib, FORECAST[:, 0], "mae", by="step").groups.tolist() == [STEPS[0]]
    is_that_date = select_valid_times(TRUTH.time == DAYS[4])
    assert_close(ef.mae(TRUTH[4], FORECAST, nan_policy="omit"), ERRORS.where(is_that_date).mean())


def test_other_calendars_and_time_zones():
    days = xr.date_range("2001-02-27", periods=9, calendar="360_day", use_cftime=True)
    zoned = DAYS.tz_localize("Asia/Tokyo")
    for times in (days, zoned):
        forecast = MARKED.assign_coords(init_time=times[:5])
        assert_close(ef.mae(TRUTH.assign_coords(time=times), forecast, by="step"), EXPECTED)
        with pytest.raises(ValueError, match=r"calendar|zone"):
            ef.mae(TRUTH, forecast, nan_policy="omit")


def test_dates_that_may_be_start_or_valid_times():
    hours = UNDATED.assign_coords(step=("step", [24, 48, 96], {"units": "h"}))
    for forecast in (UNDATED, hours, UNDATED[0], UNDATED[:, 0]):
        with pytest.raises(ValueError, match=r"assign_coords.*assign_coords"):
            ef.mae(TRUTH.sel(time=forecast.time.values), forecast)
    as_valid = UNDATED.assign_coords(valid_time=UNDATED.time)
    assert_close(ef.mae(TRUTH, as_valid), abs(TRUTH - UNDATED).mean())
    assert_close(ef.mae(UNDATED + 2, UNDATED), 2)  # the truth has the leads too
    assert_close(ef.mae(TRUTH[0].drop_vars("time") * 0, UNDATED), UNDATED.mean())


@pytest.mark.parametrize(
    ("truth", "forecast", "keyword"),
    [
        (TRUTH[[0, 1, 1]], FORECAST, "more than once"),
        (TRUTH[:0], FORECAST, "empty"),
        (TRUTH, FORECAST[:0], "empty"),
        (TRUTH[:5].drop_vars("time"), FORECAST, "dates"),
        (TRUTH[:, ::-1], FORECAST, "lat"),
        (TRUTH, ef.Ensemble(FORECAST, "step"), "members"),
        (
            TRUTH,
            {"a": FORECAST, "b": FORECAST.assign_coords(valid_time=UNDATED.time)},
            "valid_time",
        ),
        (TRUTH, MARKED.assign_coords(step=("step", [1, 2, 3], {"units": "months"})), "valid_time"),
        (TRUTH[:5], FORECASTS["standard_name"].assign_coords(step=[1, 2, 4]), "units"),
    ],
)
def test_invalid_pairings(truth, forecast, keyword):
    with pytest.raises(ValueError, match=keyword):
        ef.mae(truth, forecast)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["memory", "netcdf", "dask"])
def test_ensembles_and_quantiles(storage, tmp_path):
    offsets = xr.DataArray([-3.0, 0, 5], {"quantile": [0.1, 0.5, 0.9]})
    forecast = store_array(MARKED + offsets, storage, tmp_path / "p")
    truth, plain = select_valid_times(TRUTH).values, (UNDATED + offsets).values
    actual = ef.crps(TRUTH, ef.Ensemble(forecast, "quantile"), by="step")
    assert_close(actual, ef.crps(truth, ef.Ensemble(plain), axis=(0, 2)))
    actual = ef.wis(TRUTH, ef.Quantiles(forecast), by="step")
    assert_close(actual, ef.wis(truth, ef.Quantiles(plain, [0.1, 0.5, 0.9]), axis=(0, 2)))


def test_several_models():
    truth, climatology = select_valid_times(TRUTH), TRUTH.mean("time")
    models = {
        "climatology": climatology,
        "forecast": FORECAST,
        "persistence": TRUTH[:5],
        "analysis": TRUTH + 1,
    }
    expected = [abs(truth - climatology).mean(), ERRORS.mean(), abs(truth - TRUTH[:5]).mean(), 1]
    assert_close(ef.mae(TRUTH, models), expected)


@pytest.mark.parametrize("start", ["time", "init_time"])
@pytest.mark.parametrize("storage", ["memory", "dask"])
def test_weights_and_labels_along_the_time_of_the_truth(start, storage, either_path):
    forecast = store_array(FORECAST.rename(time=start), storage, None)
    weights, regime = TRUTH + 1, xr.DataArray([*"abaabbaba"], {"time": DAYS})
    truth = TRUTH.assign_coords(weight=weights, regime=regime)
    expected = ERRORS.weighted(select_valid_times(weights)).mean()
    for argument in (weights, weights.chunk(2), weights.drop_vars("time"), "weight"):
        assert_close(ef.mae(truth, forecast, sample_weight=argument), expected)
    expected = [ERRORS.where(select_valid_times(regime == label)).mean() for label in "ab"]
    categories = xr.DataArray(pd.Categorical(regime.values), {"time": DAYS})
    for argument in (regime, categories, "regime"):
        assert_close(ef.mae(truth, forecast, by=argument), expected)
    months = select_valid_times(TRUTH.time.dt.month)
    expected = [ERRORS.where(months == month).mean() for month in (1, 2)]
    assert_close(ef.mae(TRUTH, forecast, by="valid_time.month"), expected)
    if start == "init_time":
        assert_close(ef.mae(TRUTH, forecast, by="time.month"), expected)
    by_start = ERRORS.groupby("time.month").mean(...)
    assert_close(ef.mae(TRUTH, forecast, by=forecast[start].dt.month), by_start)


def test_labels_whose_dates_are_both_start_times_and_times_of_the_truth():
    truth, labels = TRUTH[:5], TRUTH.time[:5].dt.month
    errors = ERRORS.where(select_valid_times(TRUTH.time <= DAYS[4]))
    with pytest.raises(ValueError, match="forecast_reference_time"):
        ef.mae(truth, FORECAST, by=labels, nan_policy="omit")
    starts = labels.assign_coords(time=labels.time.assign_attrs(STANDARD_NAME))
    actual = ef.mae(truth, FORECAST, by=starts, nan_policy="omit")
    assert_close(actual, errors.groupby("time.month").mean(...))
    weights = labels.rename(time="valid_time")
    expected = errors.weighted(select_valid_times(TRUTH.time.dt.month)).mean()
    assert_close(ef.mae(truth, FORECAST, sample_weight=weights, nan_policy="omit"), expected)


@pytest.mark.parametrize("forecast", [FORECAST, MARKED])
def test_accumulating_one_start_at_a_time(forecast, tmp_path):
    axis = [forecast.dims[0], "lat"]
    chunks = [(TRUTH, run) for run in forecast]
    assert_close(ef.evaluate_chunks(chunks, "mae", axis=axis)["mae"], EXPECTED)
    ef.Accumulator("mae", axis=axis).update(TRUTH, forecast[:2]).save(tmp_path / "saved")
    accumulator = ef.Accumulator.load(tmp_path / "saved").update(TRUTH, forecast[2])
    scores = accumulator.update(TRUTH, forecast[3:]).result().to_xarray()
    assert_close(scores.mae, EXPECTED)
    assert [*scores.coords] == ["step"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [np.s_[:], np.s_[::-1]])
def test_large_fields_score_as_a_selected_truth(order):
    random = np.random.default_rng(1)
    truth = xr.DataArray(random.random((9, 40, 50)), {"time": DAYS}, ["time", "y", "x"])[order]
    truth[3, 0, 0] = np.nan
    selected = truth.sel(time=FORECAST.valid_time)
    forecast = selected.copy(data=random.random(selected.shape)).drop_vars("time")
    for models, options in [
        (forecast, {}),
        (forecast, {"axis": "x"}),
        (forecast, {"axis": "time"}),
        (forecast, {"by": "step", "sample_weight": forecast.y + 1}),
        (forecast, {"by": "x"}),
        ({"a": forecast, "b": forecast.where(forecast.x > 0)}, {}),
    ]:
        actual, expected = (
            ef.evaluate(y, models, ["rmse", "medae"], nan_policy="omit", **options)
            for y in (truth, selected)
        )
        for name in ("rmse", "medae"):
            assert_close(actual[name], expected[name])
    with pytest.raises(BadValueError, match="y_true"):
        ef.mae(truth, forecast)


def test_dask_tasks_can_be_pickled():
    def run_pickled(graph, keys, **options):
        return dask.get(pickle.loads(cloudpickle.dumps(dict(graph.__dask_graph__()))), keys)

    with dask.config.set(scheduler=run_pickled):
        for truth in (TRUTH, TRUTH[[1, 0, *range(2, 9)]], TRUTH.chunk(2)):
            assert_close(ef.mae(truth, FORECAST.chunk(2), by="step"), EXPECTED)


def test_intervals_and_series_equal_those_of_a_selected_truth():
    selected = TRUTH.sel(time=FORECAST.valid_time)
    for options in ({"by": "step"}, {"series": "lat"}):
        actual, expected = (
            ef.evaluate(truth, FORECAST, "mae", confidence=0.9, **options)
            for truth in (TRUTH, selected)
        )
        assert_close(actual["mae_low"], expected["mae_low"])


def test_scalar_dates_must_agree():
    for truth, prediction in [
        (TRUTH[0], TRUTH[1]),
        (TRUTH[0, 0], TRUTH[1, 0]),
        (TRUTH, TRUTH[1]),
        (TRUTH[0], FORECAST[0, 0]),
    ]:
        with pytest.raises(ValueError, match="drop_vars"):
            ef.mae(truth, prediction)
    assert ef.mae(TRUTH[0], TRUTH[1].drop_vars("time")) == abs(TRUTH[0] - TRUTH[1]).mean()
    assert ef.mae(TRUTH[1], FORECAST[0, 0]) == ERRORS[0, 0].mean()


@pytest.mark.parametrize("storage", ["memory", "netcdf"])
def test_the_truth_is_not_copied_to_the_size_of_the_forecast(storage, tmp_path):
    times = pd.date_range("2024", periods=80)
    truth = xr.DataArray(np.ones((80, 20_000), "f4"), {"time": times}, ["time", "x"])
    forecast = (
        truth[0].drop_vars("time").expand_dims(init_time=times[:40], step=times[:40] - times[0])
    )
    truth = store_array(truth, storage, tmp_path / "y")
    ef.mae(truth, forecast[:1], threads=2)
    tracemalloc.start()
    score = ef.mae(truth, forecast, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score == 0
    assert peak < forecast.nbytes / 8


def test_equal_leads_in_different_units():
    hours, hrs, days = (
        xr.DataArray([1, 2], {"lead": ("lead", [1, 2], {"units": units})})
        for units in ("hours", "h", "days")
    )
    assert ef.mae(hours, hrs) == 0
    unstated = hours.drop_attrs()
    for call in (
        lambda: ef.mae(hours, days),
        lambda: ef.mae(unstated, {"a": hours, "b": days}),
        lambda: ef.mae(hours, 0, sample_weight=days),
        lambda: ef.evaluate_chunks([(y.expand_dims("n"), 0) for y in (hours, days)], axis="n"),
        lambda: ef.Accumulator("mae").update(hours, 0, by="lead").update(days, 0, by="lead"),
        lambda: ef.evaluate_chunks(dict(y_true=y, y_pred=0, by=y.lead) for y in (hours, days)),
    ):
        with pytest.raises(ValueError, match="units"):
            call()
    north, degrees = (
        xr.DataArray([1], {"lat": ("lat", [5], {"units": units})})
        for units in ("degrees_north", "degree_N")
    )
    assert ef.mae(north, degrees) == 0


def test_the_variables_of_a_dataset_are_not_models():
    dataset = xr.Dataset({"u10": TRUTH, "v10": TRUTH + 8})
    for score in (ef.rmse, ef.evaluate, ef.Accumulator().update):
        with pytest.raises(ValueError, match="Dataset"):
            score(TRUTH, dataset)
    assert ef.rmse(TRUTH, dict(dataset)).tolist() == [0, 8]


class TestCommand:
    @pytest.fixture
    def score(self, tmp_path, monkeypatch, capsys):
        """Score a truth and a forecast. Return the MAE of each row, or the error message."""
        monkeypatch.chdir(tmp_path)

        def run_command(truth, forecast, *flags):
            truth.rename("t").to_netcdf("y.nc")
            forecast.rename("t").to_netcdf("p.nc")
            status = main(["score", "y.nc", "p.nc", "--metrics", "mae", "--format", "json", *flags])
            output, errors = capsys.readouterr()
            return errors if status else [row["mae"] for row in json.loads(output)]

        return run_command

    @pytest.mark.parametrize("kind", FORECASTS)
    def test_files_are_paired_by_valid_time(self, score, kind):
        assert_close(score(TRUTH, FORECASTS[kind], "--by", "step"), EXPECTED)

    def test_time_is(self, score):
        message = score(TRUTH[:5], UNDATED)
        assert "--time-is init" in message and "assign_coords" not in message
        assert_close(score(TRUTH, UNDATED, "--time-is", "init", "--by", "step"), EXPECTED)
        assert_close(score(TRUTH, UNDATED, "--time-is", "valid"), abs(TRUTH - UNDATED).mean())
        unitless = UNDATED.assign_coords(step=[1, 2, 4])
        assert "units" in score(TRUTH[:5], unitless, "--time-is", "init")
        members = UNDATED.expand_dims(member=2)
        assert_close(score(TRUTH, members, "--time-is", "init", "--ensemble"), ERRORS.mean())

    def test_missing_times(self, score):
        assert "--nan-policy omit_true" in score(TRUTH[:5], FORECAST)

    def test_any_date(self, score):
        for truth, forecast in [
            (TRUTH[0], TRUTH[1]),
            (TRUTH, TRUTH[1]),
            (TRUTH[0], FORECAST[1, 1]),
        ]:
            assert "--any-date" in score(truth, forecast)
            assert_close(score(truth, forecast, "--any-date"), abs(truth - forecast).mean())


@pytest.mark.parametrize(
    "forecast",
    [
        UNDATED.assign_coords(step=[1, 2, 4]),
        UNDATED.assign_coords(step=[1, 2, 4]).isel(step=1),
        UNDATED.drop_vars("step").rename(step="forecastMonth"),
        UNDATED.rename(step="L").assign_coords(
            L=("L", [1, 2, 4], {"standard_name": "forecast_period"})
        ),
        MARKED.assign_coords(step=[1, 2, 4]).isel(init_time=0),
    ],
)
def test_leads_without_units_are_not_broadcast(forecast):
    truth = TRUTH[:5] if "time" in forecast.dims else TRUTH[0]
    with pytest.raises(ValueError, match="valid_time"):
        ef.mae(truth, forecast)


def test_leads_without_units_are_scored_once_the_dates_are_settled(tmp_path, capsys):
    forecast = UNDATED.assign_coords(step=[1, 2, 4])
    expected = abs(forecast - TRUTH).mean().item()
    assert_close(ef.mae(TRUTH, forecast.assign_coords(valid_time=forecast.time)), expected)
    paths = [str(tmp_path / name) for name in ("truth.nc", "forecast.nc")]
    TRUTH[:5].to_netcdf(paths[0])
    forecast.to_netcdf(paths[1])
    assert main(["score", *paths]) == 2
    assert "--time-is" in capsys.readouterr().err
    assert main(["score", *paths, "--time-is", "valid", "--format", "json"]) == 0
    assert_close(json.loads(capsys.readouterr().out)[0]["mae"], expected)


@pytest.mark.parametrize("attributes", [{}, {"units": "months"}])
def test_leads_that_the_truth_has_too_need_no_fixed_length(attributes):
    forecast = MARKED.assign_coords(step=("step", [1, 2, 4], attributes))
    assert ef.mae(forecast + 2, forecast) == 2


def test_times_of_the_truth_that_are_not_written_yet():
    truth = TRUTH.assign_coords(time=[pd.NaT, *DAYS[1:7], pd.NaT, pd.NaT])
    expected = ERRORS.where(FORECAST.valid_time < DAYS[7]).mean(["time", "lat"])
    assert_close(ef.mae(truth, FORECAST, by="step", nan_policy="omit_true"), expected)


def test_a_stacked_truth_over_starts_and_leads():
    starts_and_leads = {"time": DAYS[::3], "step": pd.to_timedelta([0, 1, 2], "D")}
    truth = xr.DataArray(TRUTH.values.reshape(3, 3, 4), starts_and_leads | {"lat": TRUTH.lat})
    truth = truth.assign_coords(valid_time=truth.time + truth.step).stack(sample=["time", "step"])
    assert_close(ef.mae(truth, FORECAST, by="step"), EXPECTED)


@pytest.mark.parametrize("storage", ["memory", "netcdf", "dask"])
def test_weights_and_labels_of_one_date_hold_for_all_dates(storage, tmp_path):
    is_land = store_array(TRUTH[:1].copy(data=[[1, 1, 0, 0]]), storage, tmp_path / "mask")
    land_error, sea_error = ERRORS[..., :2].mean().item(), ERRORS[..., 2:].mean().item()
    assert_close(ef.mae(TRUTH, FORECAST, sample_weight=is_land), land_error)
    assert_close(ef.mae(TRUTH, FORECAST, by=is_land), [sea_error, land_error])
    assert_close(ef.mae(TRUTH, 0, sample_weight=is_land), TRUTH[:, :2].mean())


def test_one_level_is_not_paired_with_other_levels():
    levels = TRUTH + xr.DataArray([0, 10], {"level": [500, 850]})
    for pair in [(levels.sel(level=500), levels), (levels, levels.sel(level=500))]:
        with pytest.raises(ValueError, match="level"):
            ef.mae(*pair)
    assert ef.mae(levels.sel(level=500), levels.sel(level=[500])) == 0
    assert ef.mae(levels.sel(level=500, drop=True), levels) == 5
    members = levels.rename(level="number")
    assert ef.mae(members.sel(number=500), members) == 5
