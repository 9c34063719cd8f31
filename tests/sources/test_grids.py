"""xarray objects, paired by the names of their dimensions."""

import itertools
import pickle
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.cli import main
from errfold.errors import BadValueError, InputError
from errfold.grouping.data_units import are_same_units

COORDS = {
    "time": pd.date_range("2024-01-30", periods=5),
    "lead": pd.to_timedelta([6, 12, 48], "h"),
    "member": [7, 8, 9],
    "lat": np.float32([60.1, 30, 0, -30]),
    "lon": [0, 90, 180, 270],
}
SPACE = ("time", "lat", "lon")


def create_field(dims, seed=0):
    """Whole numbers, so that sums are exact in any order."""
    shape = [len(COORDS[dim]) for dim in dims]
    values = np.random.default_rng(seed).integers(1, 50, shape).astype(float)
    array = xr.DataArray(values, {dim: COORDS[dim] for dim in dims}, dims, attrs={"units": "K"})
    return array.assign_coords(valid_time=array.time) if {"time", "lead"} <= {*dims} else array


OBS, RUNS, AREA = create_field(SPACE), create_field([*COORDS], 1), create_field(["lat"], 2)
FORECAST = RUNS.isel(member=0, drop=True)


def assert_allclose(actual, expected):
    xr.testing.assert_allclose(actual, expected.transpose(*actual.dims), rtol=1e-14, atol=0)


def write_and_open(array, path, **options):
    chunks = {"v": {"chunks": (2,) * array.ndim}}
    if path.suffix == ".nc":
        array.to_dataset(name="v").to_netcdf(path)
        return xr.open_dataset(path, **options).v
    array.to_dataset(name="v").to_zarr(path, encoding=chunks, consolidated=False)
    return xr.open_dataset(path, engine="zarr", consolidated=False, **options).v


def test_a_worked_example():
    obs = xr.DataArray([1, 2], {"lat": [0, 60]})
    forecast = xr.DataArray([[2, 3], [2, 6]], {"lat": [0, 60], "lead": [6, 24]})
    weights = xr.DataArray([2, 1], {"lat": [0, 60]})
    scores = ef.evaluate(obs, forecast, "mse", sample_weight=weights, axis="lat")
    assert scores.to_pandas().to_dict("list") == {
        "lead": [6, 24],
        "count": [2, 2],
        "omitted": [0, 0],
        "mse": [float(Fraction(2, 3)), 8],
    }


@st.composite
def generate_calls(draw):
    dims = draw(st.permutations([*COORDS]))[: draw(st.integers(1, 4))]

    def draw_dims(min_count=0):
        return draw(st.permutations(dims))[: draw(st.integers(min_count, len(dims)))]

    y, a, b = (
        create_field(array_dims, seed)
        for seed, array_dims in enumerate(draw(st.permutations([dims, draw_dims(), draw_dims()])))
    )
    return y, {"a": a, "b": b}, create_field(draw_dims(), 3), draw_dims(1)


@pytest.mark.parametrize("lazy", [False, True])
@settings(max_examples=25)
@given(generate_calls())
def test_any_dimensions_in_any_order(lazy, call):
    y, models, weights, pooled = call
    errors = abs(y - xr.concat(xr.broadcast(*models.values()), pd.Index([*models], name="model")))
    if lazy:
        y, models["b"] = y.chunk(3), models["b"].chunk(4)
    actual = ef.evaluate(y, models, "mae", sample_weight=weights, axis=pooled).to_xarray()
    assert_allclose(actual.mae, errors.weighted(weights).mean(pooled))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["memory", "v.nc", "v.zarr", "dask"])
def test_weighted_rmse_by_lead(store, tmp_path, either_path):
    obs, runs, area = OBS.transpose("lon", "time", "lat"), RUNS, AREA
    if store == "dask":
        obs, runs = obs.chunk(time=2), runs.chunk(lead=2, member=2)
    elif store != "memory":
        obs, runs, area = (
            write_and_open(item, tmp_path / f"{index}{store}")
            for index, item in enumerate([obs, runs, area])
        )
    actual = ef.evaluate(obs, runs, "rmse", sample_weight=area, axis=(*SPACE, "member")).to_xarray()
    assert_allclose(actual.rmse, ((OBS - RUNS) ** 2).weighted(AREA).mean([*SPACE, "member"]) ** 0.5)
    assert actual.rmse.attrs == {"units": "K"}
    assert actual["count"].values.tolist() == [240] * 3

    actual = ef.evaluate(obs, ef.Ensemble(runs, "member"), "crps", sample_weight=area, axis=SPACE)
    member_distances = abs(RUNS - RUNS.rename(member="other")).mean(["member", "other"])
    crps = abs(RUNS - OBS).mean("member") - member_distances / 2
    assert_allclose(actual.to_xarray().crps, crps.weighted(AREA).mean(SPACE))
    assert store == "memory" or not runs.variable._in_memory


def test_quantiles_take_their_levels_from_the_coordinate():
    quantiles = RUNS.quantile([0.75, 0.25, 0.5], "member")
    actual = ef.evaluate(OBS, ef.Quantiles(quantiles, axis="quantile"), "pinball", axis=SPACE)
    errors, levels = OBS - quantiles, quantiles["quantile"]
    expected = np.maximum(levels * errors, (levels - 1) * errors).mean(["quantile", *SPACE])
    assert_allclose(actual.to_xarray().pinball, expected)
    by_level = {0.25: quantiles[1].T, 0.5: quantiles[2], 0.75: quantiles[0]}
    assert ef.evaluate(OBS, ef.Quantiles(by_level), "pinball", axis=SPACE) == actual
    with pytest.raises(TypeError, match="levels as the coordinate"):
        ef.Quantiles(RUNS, axis="member")


def test_a_land_mask_and_exact_percentiles(either_path):
    sea = OBS.where((OBS.lon != 90) | (OBS.lat > 0))
    with pytest.raises(BadValueError, match=r"^y_true"):
        ef.mae(sea, FORECAST)
    errors, options = abs(sea - FORECAST), {"nan_policy": "omit_true"}
    actual = ef.evaluate(sea, FORECAST, ["mae", "medae"], axis=SPACE, **options).to_xarray()
    assert_allclose(actual.mae, errors.mean(SPACE))
    assert_allclose(actual.medae, errors.median(SPACE))
    assert actual.omitted.values.tolist() == [10] * 3
    assert ef.medae(sea, FORECAST, **options) == errors.median()


def test_an_invalid_value_beside_a_broadcast_model():
    runs = RUNS.copy()
    runs[1, 2, 0, 3, 0] = np.inf
    with pytest.raises(ValueError, match=r"member 0 of y_pred\['b'\] is inf.*\(1, 2, 3, 0\)"):
        ef.mae(OBS, {"a": OBS.mean("time"), "b": ef.Ensemble(runs, "member")})


@pytest.mark.parametrize("by", [{"month": "time.month", "lead": "lead"}, ["time.month", "lead"]])
@pytest.mark.parametrize("lazy", [False, True])
def test_by_month_and_lead(by, lazy, either_path):
    forecast = FORECAST.chunk(time=3) if lazy else FORECAST
    actual = ef.evaluate(OBS, forecast, "mae", by=by)
    assert_allclose(actual.to_xarray().mae, abs(OBS - FORECAST).groupby("time.month").mean(SPACE))
    assert actual.groups["month"].tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("dims", [[*COORDS], ["lat", "time", "lon", "member", "lead"]])
def test_groups_in_long_runs(dims):
    runs = RUNS.isel(lon=[0, 1, 2, 3] * 16).drop_vars("lon").transpose(*dims).copy()
    runs = runs.copy(data=np.ascontiguousarray(runs))
    actual = ef.evaluate(runs, 0, ["mae", "medae"], by=["time.month", "lat"]).to_xarray()
    months = runs.sortby("lat").groupby("time.month")
    assert_allclose(actual.mae, months.mean(["time", "lead", "member", "lon"]))
    assert_allclose(actual.medae, months.median(["time", "lead", "member", "lon"]))


def test_by_one_name():
    obs = OBS.assign_coords(basin=("lon", ["b", "a", "b", "a"]), area=AREA)
    actual = ef.evaluate(obs, FORECAST, "mae", by="basin", sample_weight="area")
    assert actual.groups.tolist() == actual.to_polars()["basin"].to_list() == ["a", "b"]
    assert actual["mae"][0] == abs(OBS - FORECAST)[:, :, 1::2].weighted(AREA).mean()
    scale = ef.naive_scale(OBS[:, 0], series="lon")
    expected = abs(OBS - FORECAST)[:, 0].mean(["time", "lead"]) / abs(OBS[:, 0].diff("time")).mean(
        "time"
    )
    actual = ef.mase(OBS[:, 0], FORECAST.isel(lat=0), series="lon", scale=scale)
    assert actual == pytest.approx(expected.mean().item(), rel=1e-14)


def test_intervals_resample_time_on_any_axis():
    def compute_interval(y, p, **options):
        actual = ef.evaluate(y, p, "mae", confidence=0.9, **options)
        return np.array([actual["mae_low"], actual["mae_high"]])

    forecast = FORECAST.transpose("lead", "lat", "time", "lon")
    expected = compute_interval(*np.broadcast_arrays(OBS.values[:, None], FORECAST.values))
    np.testing.assert_allclose(compute_interval(OBS, forecast), expected, rtol=1e-12)
    np.testing.assert_allclose(
        compute_interval(OBS, forecast, by="lead"),
        compute_interval(OBS, FORECAST, by="lead"),
        rtol=1e-12,
    )


def test_absent_label_combinations():
    actual = ef.evaluate([1, 2, 3], 0, "mae", by={"a": [1, 1, 2], "b": ["y", "x", "y"]}).to_xarray()
    assert (actual.a.values.tolist(), actual.b.values.tolist()) == ([1, 2], ["x", "y"])
    np.testing.assert_array_equal(actual.mae, [[2, 1], [np.nan, 3]])
    assert actual["count"].values.tolist() == [[1, 1], [0, 1]]
    assert ef.evaluate([[1, 2]], 0, "mae", axis=0).to_xarray().mae.dims == ("index_0",)
    assert ef.evaluate([1], 3, "mae").to_xarray().mae.item() == 2


def test_the_coordinates_of_the_result():
    obs = OBS.assign_coords(
        height=2, run="obs", depth=create_field(["lon", "lat"]), day=OBS.time.dt.day
    )
    obs.lat.attrs["units"] = "degrees_north"
    scores = ef.evaluate(obs, FORECAST.assign_coords(run="a"), "mse", axis=["time", "lead"])
    actual = pickle.loads(pickle.dumps(scores)).to_xarray()
    assert {*actual.coords} == {"lat", "lon", "height", "depth"}
    xr.testing.assert_equal(actual.depth.variable, obs.depth.variable.T)
    assert (actual.lat.attrs, actual.mse.attrs) == ({"units": "degrees_north"}, {"units": "K^2"})
    frame = scores.to_pandas()
    assert frame.loc[6, ["lat", "lon", "mse"]].tolist() == [30, 180, actual.mse[1, 2]]


INDEXES = {
    "text": pd.Index(["b", "a", "c"]),
    "zoned": pd.date_range("2024-03-30", periods=3, tz="Europe/Oslo"),
    "calendar": xr.date_range("2001-02-28", periods=3, calendar="360_day", use_cftime=True),
    "intervals": pd.interval_range(0, 3),
    "ordered": pd.CategoricalIndex(["hi", "lo", "mid"], ["lo", "mid", "hi"], ordered=True),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_coordinates_of_other_types(kind, tmp_path):
    y = xr.DataArray([[1, 2, 3], [3, 4, 7]], {"x": INDEXES[kind]}, ["row", "x"])
    for options in ({"axis": "row"}, {}):
        by = None if options else "x"
        ef.Accumulator("mae", **options).update(y[:1], 0, by=by).save(tmp_path / "saved")
        scores = ef.Accumulator.load(tmp_path / "saved").update(y[1:].T, 0, by=by).result()
        actual = scores.to_xarray().mae
        assert dict(zip(actual.indexes["x"], actual.values, strict=True)) == dict(
            zip(INDEXES[kind], [2, 3, 5], strict=True)
        )
        assert len(scores.to_polars()) == len(repr(scores).splitlines()) - 1 == 3


def test_a_stacked_dimension():
    obs, forecast = (item.stack(point=["lat", "lon"]) for item in (OBS, FORECAST))
    scores = ef.evaluate(obs, forecast, "mae", axis=["time", "lead"])
    assert_allclose(scores.to_xarray().mae, abs(obs - forecast).mean(["time", "lead"]))
    assert [*scores.to_pandas()][:3] == ["lat", "lon", "count"]


@pytest.mark.parametrize(
    ("y", "p", "options", "cause"),
    [
        (OBS, FORECAST.sortby("lat"), {}, "another order, along 'lat'"),
        (OBS[1:], FORECAST, {}, "y_true is missing"),
        (OBS[:, 1:], FORECAST, {}, "4 values along 'lat', but y_true has 3"),
        (OBS.assign_coords(lat=[60.1001, 30, 0, -30]), FORECAST, {}, "slightly.*assign_coords"),
        (OBS.assign_coords(lat=[61.0, 30, 0, -30]), FORECAST, {}, "align.*float64 and float32"),
        (OBS, FORECAST.assign_attrs(units="degC"), {}, "'K' but y_pred has 'degC'.*assign_attrs"),
        (OBS, FORECAST, {"by": [AREA, "lead"]}, "needs a name of its own"),
        (OBS, FORECAST, {"by": "time.month", "axis": SPACE}, "leave out axis, and add"),
        (OBS, FORECAST, {"sample_weight": AREA * -1e-9}, r"use \.clip\(0\)"),
        (OBS, FORECAST, {"sample_weight": -AREA}, "not negative, NaN or null$"),
        (OBS.where(OBS.lon < 200), 0, {}, r"index \(0, 0, 3\) along \('time', 'lat', 'lon'\)"),
        (OBS.where(OBS.lon < 200).chunk(2), 0, {}, r"\(0, 0, 3\) along \('time', "),
        (OBS, ef.Ensemble(RUNS.rename(member="m")), {}, r"any of \('lead', 'm'\): name the"),
        (OBS, ef.Quantiles(RUNS), {}, r"any of \('lead', 'member'\): name the"),
        (OBS, {"a": FORECAST, "b": FORECAST[:, ::-1]}, {}, r"y_pred\['b'\].*along 'lead'"),
        (OBS, FORECAST, {"sample_weight": AREA[:1]}, "sample_weight have different labels"),
        (OBS[:1].drop_vars("time"), FORECAST, {}, "5 values along 'time', but y_true has 1"),
        (OBS.assign_coords(z=AREA), FORECAST.assign_coords(z=-AREA), {}, "the coordinate 'z'"),
        (OBS.rename(lat="latitude"), FORECAST, {}, "neither has all of the other's"),
        (OBS, FORECAST, {"by": RUNS}, "'member', which the data lacks"),
        (OBS, ef.Ensemble(FORECAST, -1), {}, "taken along 'lon'.*axis of the members"),
        (OBS, ef.Ensemble(RUNS, "number"), {}, "no dimension 'number'"),
        (OBS, FORECAST, {"axis": 1}, "a number in axis could mean either"),
        (OBS, FORECAST, {"axis": "latt"}, "unknown dimension 'latt'; the nearest is 'lat'"),
        (OBS, OBS.T, {"sample_weight": np.ones((1, 4, 1))}, "make it a DataArray"),
        (OBS.values, FORECAST, {}, "they must match"),
        (OBS, FORECAST, {"by": "lat.month"}, "'lat' has no 'month'"),
        (OBS.rename(lat="count"), 0, {"axis": "time"}, "name of a result column"),
        (OBS[:0], FORECAST[:0], {}, "empty"),
        (OBS, FORECAST[:, :0], {}, "empty"),
        (OBS.values, 0, {"axis": "time"}, "only if y_true or y_pred is an xarray"),
        (OBS, 0, {"axis": ("time", 1)}, "names alone or numbers alone"),
        (OBS, ef.Ensemble(RUNS.to_dataset(name="t"), "member"), {}, "pass one of its variables"),
    ],
)
def test_invalid_arguments(y, p, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ef.mae(y, p, **options)


def test_an_accumulator_follows_names(tmp_path):
    def create_accumulator():
        return ef.Accumulator("mae", axis=("lon", "time"))

    first = create_accumulator().update(OBS[:2], FORECAST[:2]).update(OBS[2], FORECAST[2].T)
    first.save(tmp_path / "saved")
    second = create_accumulator().update(OBS[3:, :, :1], FORECAST[3:, ..., :1])
    second.update(OBS[3:, :, 1:].T, FORECAST[3:, ..., 1:].T.chunk(2))
    both = ef.Accumulator.load(tmp_path / "saved") + pickle.loads(pickle.dumps(second))
    for change, cause in [
        (lambda item: item.sortby("lat"), "differ in the coordinate 'lat'"),
        (lambda item: item.rename(lat="y"), "earlier chunks keep the dimensions"),
    ]:
        with pytest.raises(ValueError, match=cause):
            both.update(change(OBS), change(FORECAST))
    assert_allclose(both.result().to_xarray().mae, abs(OBS - FORECAST).mean(["lon", "time"]))

    steps = (
        {"y_true": y, "y_pred": p, "by": "time.month"} for y, p in zip(OBS, FORECAST, strict=True)
    )
    expected = abs(OBS - FORECAST).groupby("time.month").mean(...)
    assert_allclose(ef.evaluate_chunks(steps, "mae").to_xarray().mae, expected)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["memory", "netcdf", "dask"])
def test_nothing_is_expanded(store, tmp_path):
    obs = xr.DataArray(np.ones((8, 100, 200), np.float32), dims=SPACE)
    forecast = obs.expand_dims(lead=100, axis=1)  # 64 MB, if it were materialized
    if store == "netcdf":
        obs, forecast = (
            write_and_open(obs, tmp_path / "y.nc"),
            write_and_open(forecast, tmp_path / "p.nc"),
        )
    elif store == "dask":
        forecast = 1 + 0 * obs.chunk(time=1).expand_dims(lead=100).chunk(lead=25)
    area = xr.DataArray(np.ones(100), dims="lat")
    ef.mae(obs[:1], forecast.isel(time=[0]), sample_weight=area, axis=SPACE, threads=2)
    tracemalloc.start()
    scores = ef.mae(obs, forecast, sample_weight=area, axis=SPACE, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (scores.tolist(), peak < 32e6) == ([0] * 100, True)


@pytest.mark.parametrize("last", ["lead", "member", "lon"])
def test_members_and_levels_are_found_in_any_order(last):
    runs = RUNS.transpose(..., last)
    expected = ef.crps(OBS, ef.Ensemble(RUNS, "member"))
    for name in ("member", "number", "realization"):
        assert ef.crps(OBS, ef.Ensemble(runs.rename(member=name))) == pytest.approx(expected)
    one = runs.isel(lead=0).rename(member="run")
    assert ef.crps(OBS, ef.Ensemble(one)) == ef.crps(OBS, ef.Ensemble(one, "run"))

    levels = np.sort(RUNS, axis=2)
    levels = RUNS.copy(data=levels).assign_coords(member=[0.1, 0.5, 0.9]).transpose(..., last)
    for name, values in [("quantile", levels), ("p", levels.isel(lead=0))]:
        values = values.rename(member=name)
        actual, named = (
            ef.evaluate(OBS, ef.Quantiles(values, axis=axis), "pinball") for axis in (None, name)
        )
        assert actual == named


def test_a_point_prediction_beside_an_ensemble():
    with pytest.raises(ValueError, match=r"ensemble of one: Ensemble\(\[p\], axis=0\)"):
        ef.crps(OBS, {"a": ef.Ensemble(RUNS), "b": FORECAST})
    actual = ef.crps(OBS, {"a": ef.Ensemble(RUNS), "b": ef.Ensemble([FORECAST], axis=0)})
    assert actual[1] == pytest.approx(abs(OBS - FORECAST).mean().item())


def test_coordinates_rounded_to_float32():
    fine = OBS.assign_coords(lat=[60.1, 30, 0, -30], z=(("lat", "lon"), np.full((4, 4), 0.1)))
    coarse = OBS.assign_coords(z=(("lon", "lat"), np.full((4, 4), 0.1, np.float32)))
    for other in (coarse, coarse.assign_coords(lat=coarse.lat.astype(float))):
        assert ef.mae(fine, other + 1) == ef.mae(other + 1, fine) == 1
    both = ef.Accumulator("mae", axis="time").update(fine, 0).update(coarse, 0)
    assert both.result().count.sum() == 2 * OBS.size
    seconds = xr.DataArray([1, 2], {"t": 86400.0 * np.array([20000, 20001])})
    with pytest.raises(InputError, match="labels"):
        ef.mae(seconds, seconds.assign_coords(t=seconds.t + 60))


def test_equivalent_unit_strings():
    kinds = [
        ["K", "kelvin", "Kelvin", "degrees_K"],
        ["degC", "celsius", "°C", "degrees_Celsius", "deg C"],
        ["m/s", "m s-1", "m s**-1", "m.s^-1", "metres per second", "m s⁻¹"],
        ["kg m-2 s-1", "kg/m2/s", "kg/(m^2 s)"],
        ["m3 s-1", "m³/s"],
        ["mm/day", "mm d-1"],
        ["1", "dimensionless", "kg kg-1"],
        *([item] for item in ["ms", "m", "mm", "Pa", "hPa", "%", "1e-3", "0.1 K"]),
    ]
    units = [(unit, kind) for kind in kinds for unit in kind]
    for (one, kind), (other, other_kind) in itertools.combinations(units, 2):
        assert are_same_units(one, other) == (kind is other_kind), (one, other)
    actual = ef.evaluate(OBS, {"a": OBS.assign_attrs(units="kelvin"), "b": OBS.drop_attrs()}, "mae")
    assert actual.to_xarray().mae.attrs == {"units": "K"}
    with pytest.raises(ValueError, match="units 'K', but these have 'degF'"):
        ef.Accumulator("mae").update(OBS, 0).update(OBS.assign_attrs(units="degF"), 0)


def test_units_of_files(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("y.nc", "p.nc")]
    for path, unit in zip(paths, ["degC", "K"], strict=True):
        OBS.assign_attrs(units=unit).rename("t").to_netcdf(path)
    assert main(["score", *paths]) == 2
    assert re.search("units 'degC' but .* has 'K'.*its attribute$", capsys.readouterr().err)


def test_a_list_of_arrays_and_names():
    region = xr.where(OBS.lat > 10, "north", "south").rename("region")
    actual = ef.evaluate(OBS, FORECAST, "mae", by=[region, "lead"])
    assert actual == ef.evaluate(OBS, FORECAST, "mae", by={"region": region, "lead": "lead"})


def test_intervals_with_axis_point_to_by():
    with pytest.raises(ValueError, match="by='lead'"):
        ef.evaluate(OBS, FORECAST, "mae", axis=SPACE, confidence=0.9)


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_durations_are_printed_plainly(unit):
    leads = np.array([90, 360, 1440, 14400], "m8[m]").astype(f"m8[{unit}]")
    lines = repr(ef.evaluate([1, 2, 3, 4], 0, "mae", by=leads)).splitlines()[1:]
    assert [" ".join(item.split()[:2]) for item in lines] == [
        "90 minutes",
        "6 hours",
        "1 day",
        "10 days",
    ]
