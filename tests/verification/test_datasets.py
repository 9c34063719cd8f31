"""Datasets, weights with a dimension of their own, and the command that uses both."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from weather_data import AREA, CLIMATOLOGY, FORECAST, PAIRED_TRUTH, POOLED, REGIONS, TRUTH

import errfold as ef
from errfold.cli import main

LEVELS = xr.DataArray([1.0, 3.0], {"level": [500, 850]})


def build_dataset(field):
    variables = {"z": (field * LEVELS).assign_attrs(units="m"), "t": field.assign_attrs(units="K")}
    return xr.Dataset(variables)


TRUTHS, FORECASTS, CLIMATOLOGIES = map(build_dataset, (TRUTH, FORECAST, CLIMATOLOGY))
OPTIONS = [{}, {"by": "lead"}, {"by": ["variable", "lead"]}, {"axis": [*POOLED, "level"]}]


def compute_mae(weights=AREA, kept=("lead",)):
    errors = abs(build_dataset(PAIRED_TRUTH) - FORECASTS)
    means = errors.map(lambda array: array.weighted(weights).mean({*array.dims} - {*kept}))
    return means.to_dataarray()


def assert_scores(result, expected):
    actual = result.to_xarray()["mae"]
    assert {*actual.dims} == {*expected.dims}
    expected = expected.reindex_like(actual).transpose(*actual.dims)
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("weights", [AREA, REGIONS * AREA])
def test_each_variable_and_region_is_scored(options, weights, either_path):
    result = ef.evaluate(TRUTHS, FORECASTS, "mae", sample_weight=weights, **options)
    assert_scores(result, compute_mae(weights, ["lead"] if options else []))
    assert result.to_pandas().columns[0] == "variable"


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("weights", [AREA, REGIONS * AREA])
def test_chunks_of_datasets_accumulate(options, weights, tmp_path):
    accumulator = ef.Accumulator("mae", axis=options.get("axis"))
    for starts in (slice(4), slice(4, None)):
        forecasts = FORECASTS.isel(init_time=starts)
        accumulator.update(TRUTHS, forecasts, sample_weight=weights, by=options.get("by"))
        accumulator.save(tmp_path / "saved")
        accumulator = ef.Accumulator.load(tmp_path / "saved")
    assert_scores(accumulator.result(), compute_mae(weights, ["lead"] if options else []))
    with pytest.raises((ef.InputError, TypeError)):
        accumulator.update([1.0], [2.0])
    with pytest.raises(ef.InputError, match="units"):
        relabelled = [
            data.assign(t=data.t.assign_attrs(units="degC")) for data in (TRUTHS, FORECASTS)
        ]
        accumulator.update(*relabelled, sample_weight=weights, by=options.get("by"))


def test_models_ensembles_and_intervals_equal_those_of_each_variable():
    members = FORECASTS + xr.DataArray([-1.0, 0.5], dims="member")
    options = {"metrics": "mae", "by": "lead", "confidence": 0.9, "baseline": "point"}
    models = {"point": FORECASTS, "members": ef.Ensemble(members)}
    joint = ef.evaluate(TRUTHS, models, **options).to_pandas()
    models = {"point": FORECASTS.z, "members": ef.Ensemble(members.z)}
    pd.testing.assert_frame_equal(
        joint.query("variable == 'z'").drop(columns="variable").reset_index(drop=True),
        ef.evaluate(TRUTHS.z, models, **options).to_pandas(),
    )


def test_bins_combine_with_variables_and_regions():
    options = {"metrics": "mae", "by": {"band": ef.Bins(TRUTH.lon, [5, 100])}}
    joint = ef.evaluate(TRUTHS, FORECASTS, sample_weight=REGIONS, **options).to_pandas()
    weights = REGIONS.sel(region="north")
    single = ef.evaluate(TRUTH, FORECAST, sample_weight=weights, **options).to_pandas()
    selected = joint.query("variable == 't' and region == 'north'").reset_index()
    pd.testing.assert_frame_equal(selected[single.columns], single)


def test_quantiles_may_be_a_dataset():
    offsets = xr.DataArray([-1.0, 0, 1], {"quantile": [0.1, 0.5, 0.9]})
    result = ef.evaluate(TRUTHS, ef.Quantiles(FORECASTS + offsets), "mae", sample_weight=AREA)
    assert_scores(result, compute_mae(kept=[]))


def test_undefined_pairs_count_through_the_variables():
    data = xr.Dataset({"a": ("x", [1.0, 2]), "b": ("x", [1.0, 0])})
    with pytest.warns(ef.UndefinedSMAPEWarning, match="'b'"):
        result = ef.evaluate(data, data, "smape")
    assert result.undefined["smape"].indices.tolist() == [3]


def test_the_truth_may_have_further_variables():
    assert ef.evaluate(TRUTHS, FORECASTS[["t"]], "mae").groups["variable"].tolist() == ["t"]


@pytest.mark.parametrize(
    ("arguments", "keyword"),
    [
        ({"y_true": TRUTHS[["t"]]}, "'z'"),
        ({"y_pred": FORECAST}, "Dataset"),
        ({"y_true": TRUTH}, "Dataset"),
        ({"y_true": TRUTH, "y_pred": ef.Ensemble(FORECASTS)}, "Dataset"),
        ({"axis": POOLED}, "level"),
        ({"by": "level"}, "'t'"),
        ({"worst": 3}, "worst"),
        ({"metrics": "acc", "climatology": CLIMATOLOGY}, "climatology"),
        ({"metrics": "mase", "scale": ef.naive_scale([1, 2])}, "scale"),
        ({"sample_weight": AREA.rename(lat="latitude")}, "latitude"),
    ],
)
def test_mismatched_arguments_raise(arguments, keyword):
    with pytest.raises(ef.InputError, match=keyword):
        ef.evaluate(**{"y_true": TRUTHS, "y_pred": FORECASTS, "metrics": "mae"} | arguments)


@pytest.mark.parametrize("forecast", [FORECAST, FORECAST.chunk(init_time=4)])
def test_regions_keep_their_order(forecast):
    expected = compute_mae(REGIONS, kept=[]).sel(variable="t")
    np.testing.assert_allclose(ef.mae(TRUTH, forecast, sample_weight=REGIONS), expected)


@pytest.mark.parametrize("options", [{"by": "lead"}, {"axis": ["init_time", "lead"]}])
def test_large_chunks_of_files_are_scored_in_parts(options, tiny_chunks, tmp_path):
    paths = tmp_path / "truth.zarr", tmp_path / "forecast.zarr"
    TRUTH.rename("t").to_zarr(paths[0], zarr_format=2)
    FORECAST.rename("t").chunk(init_time=6).to_zarr(paths[1], zarr_format=2)
    result = ef.evaluate(*paths, "mae", sample_weight=REGIONS + 1, **options)
    kept = ["lead"] if "by" in options else ["lat", "lon"]
    assert_scores(result, compute_mae(REGIONS + 1, kept).sel(variable="t"))

    invalid = FORECAST.copy()
    invalid.values.flat[300] = np.inf
    invalid.rename("t").chunk(init_time=6).to_zarr(paths[1], mode="w", zarr_format=2)
    with pytest.raises(ef.BadValueError) as caught:
        ef.evaluate(*paths, "mae", sample_weight=REGIONS, **options)
    assert caught.value.position == 300


def test_weights_along_the_members_raise():
    members = xr.DataArray([1.0, 2.0], dims="member")
    with pytest.raises(ef.InputError, match="member"):
        ef.crps(TRUTH, ef.Ensemble(FORECAST + members), sample_weight=AREA * members)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRUTHS.to_netcdf("obs.nc")
    FORECASTS.to_zarr("model.zarr", zarr_format=2)
    CLIMATOLOGIES.to_netcdf("normals.nc")
    REGIONS.to_netcdf("regions.nc")

    def run(text):
        status = main([*text.split(), "--format", "json"])
        output, error = capsys.readouterr()
        return error if status else pd.DataFrame(json.loads(output))

    return run


@pytest.mark.parametrize("has_regions", [False, True])
def test_one_command_verifies_several_variables(has_regions, run_command):
    flags = "--true z --true t --by lead --metrics mae,acc --climatology normals.nc --area-weights"
    flags += " --sample-weight regions.nc" * has_regions
    options = {"sample_weight": REGIONS * AREA if has_regions else AREA, "by": "lead"}
    result = ef.evaluate(TRUTHS, FORECASTS, ["mae", "acc"], climatology=CLIMATOLOGIES, **options)
    expected = result.to_pandas().drop(columns="lead")
    for command in (
        f"score obs.nc model.zarr {flags} --save run.checkpoint",
        "merge run.checkpoint",
    ):
        pd.testing.assert_frame_equal(run_command(command)[expected.columns], expected)


def test_predictions_pair_with_the_variables_in_turn(run_command):
    np.savez("data.npz", a=[[1.0, 2]], b=[[5.0, 5]], a_hat=[[2.0, 4]], b_hat=[[5.0, 8]])
    flags = "--true a --true b --pred a_hat --pred b_hat --metrics mae --axis 0"
    for command in (f"score data.npz {flags} --save run.checkpoint", "merge run.checkpoint"):
        assert run_command(command)["mae"].tolist() == [1, 2, 0, 3]


def test_the_command_names_the_cause(run_command):
    FORECASTS[["t"]].to_netcdf("one.nc")
    np.savez("data.npz", y=[1.0], p=[2.0])
    pd.DataFrame({"a": [1], "b": [2], "p": [3]}).to_csv("table.csv")
    assert "'z'" in run_command("score obs.nc one.nc --true t --true z")
    assert "'z'" in run_command("score obs.nc model.zarr --true t --true z --climatology one.nc")
    assert "--pred" in run_command("score obs.nc model.zarr --true t --true z --pred t")
    assert "--climatology" in run_command("score obs.nc one.nc --true t --metrics acc")
    assert "latitude" in run_command("score data.npz --true y --pred p --area-weights")
    assert "--true" in run_command("score table.csv --true a --true b --pred p")


def test_runs_merge_only_with_the_same_weight_flags(run_command):
    AREA.rename("w").to_netcdf("weights.nc")
    flags = ["--area-weights", "--area-weights", "", "--sample-weight weights.nc"]
    for index, flag in enumerate(flags):
        FORECASTS[["t"]].isel(init_time=[index]).to_netcdf(f"{index}.nc")
        run_command(f"score obs.nc {index}.nc --true t --metrics mae {flag} --save {index}.run")
    assert len(run_command("merge 0.run 1.run --save total.run")) == 1
    assert "--area-weights" in run_command("merge total.run 2.run")
    assert "--sample-weight" in run_command("merge 2.run 3.run")
    assert "--sample-weight" in run_command("merge 0.run 3.run")
    ef.Accumulator.load("2.run").save("unknown.run")
    assert len(run_command("merge unknown.run 0.run")) == 1
    assert "--area-weights" in run_command("merge unknown.run 0.run 3.run")


@pytest.mark.parametrize("options", [{"by": "lead"}, {"axis": [*POOLED, "level"]}])
def test_each_variable_has_a_panel_with_lines_over_lead(options):
    result = ef.evaluate(TRUTHS, FORECASTS, "mae", sample_weight=REGIONS, **options)
    figure = ef.plot(result)
    assert [panel.get_title() for panel in figure.axes] == ["mae of t", "mae of z"]
    assert [panel.get_ylabel() for panel in figure.axes] == ["mae (K)", "mae (m)"]
    assert figure.axes[0].get_ylim() != figure.axes[1].get_ylim()
    (legend,) = figure.legends
    regions = [text.get_text() for text in legend.get_texts()]
    expected = result.to_xarray()["mae"].sel(region=regions).transpose("variable", "region", "lead")
    actual = [[line.get_ydata() for line in panel.lines] for panel in figure.axes]
    np.testing.assert_array_equal(actual, expected)


def test_variables_share_no_axis_in_any_chart():
    models = {"a": FORECASTS, "b": FORECASTS + 1}
    assert len(ef.plot(ef.evaluate(TRUTHS, models, "mae").to_pandas()).axes) == 2
    maps = ef.plot(ef.evaluate(TRUTHS, models, "mae", axis=["init_time", "lead", "level"])).axes
    assert [panel.get_title() for panel in maps[1:3]] == ["mae of t: b", "mae of z: a"]
    assert maps[0].collections[0].get_clim() != maps[2].collections[0].get_clim()
