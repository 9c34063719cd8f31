"""A merge counts no file twice, and mistakes no two files for one."""

import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xarray as xr

import errfold as ef

COLUMNS = ["--true", "y", "--pred", "p"]


@pytest.fixture
def save_run(get_rows):
    def score_and_save(name, *arguments, metrics="mae"):
        get_rows("score", *arguments, "--metrics", metrics, "--save", name)
        return name

    return score_and_save


@pytest.fixture
def days(run_cli):
    for error, day in enumerate(["monday", "tuesday", "wednesday"], 1):
        Path(f"{day}.csv").write_text(f"y,p,other\n{error},0,5\n")


def test_runs_that_share_a_file(save_run, get_rows, get_error, days):
    save_run("both", "monday.csv", "tuesday.csv", *COLUMNS)
    save_run("tuesday", "tuesday.csv", *COLUMNS)
    save_run("wednesday", "wednesday.csv", *COLUMNS)
    assert "already in both" in get_error("merge", "wednesday", "both", "tuesday")
    assert get_rows("merge", "both", "wednesday", only="count mae") == [(3, 2)]


def test_metrics_paths_and_header_case_do_not_matter(save_run, get_error, days):
    save_run("first", "monday.csv", *COLUMNS)
    os.mkdir("backup=1")
    others = [
        save_run("metrics", "monday.csv", *COLUMNS, metrics="mae,rmse"),
        save_run("copy", shutil.copy("monday.csv", "backup=1/copy.csv"), *COLUMNS),
        save_run("case", "monday.csv", "--true", "Y", "--pred", "p"),
    ]
    for other in others:
        assert "twice" in get_error("merge", "first", other, "--metrics", "mae")


def test_two_models_against_one_truth(save_run, get_error):
    np.save("lgbm.npy", np.ones((2, 2)))
    save_run("first", "true.npy", "pred.npy")
    assert "twice" in get_error("merge", "first", save_run("second", "true.npy", "lgbm.npy"))


def test_one_prediction_and_one_history_may_serve_many_runs(save_run, get_rows):
    np.save("next.npy", np.ones((2, 2)))
    np.save("history.npy", np.arange(5.0))
    for name in ("true", "next"):
        save_run(name, f"{name}.npy", "pred.npy", "--train", "history.npy", metrics="mase")
    assert get_rows("merge", "true", "next", only="count") == [(8,)]


def test_other_columns_and_arrays_of_one_file_are_other_runs(save_run, get_rows, days):
    save_run("y", "monday.csv", *COLUMNS)
    save_run("other", "monday.csv", "--true", "other", "--pred", "p")
    assert get_rows("merge", "y", "other", only="mae") == [(3,)]
    np.savez("truth.npz", monday=np.zeros((2, 2)), tuesday=np.zeros((2, 2)))
    for day in ("monday", "tuesday"):
        save_run(day, "truth.npz", "pred.npy", "--true", day)
    assert get_rows("merge", "monday", "tuesday", only="count") == [(8,)]


def test_naming_a_files_only_array_changes_nothing(save_run, get_error):
    np.savez("truth.npz", y=np.zeros((2, 2)))
    save_run("named", "truth.npz", "pred.npy", "--true", "y")
    assert "twice" in get_error("merge", "named", save_run("implied", "truth.npz", "pred.npy"))


@pytest.mark.parametrize("dense_fraction", [0, 0.5, 1])
def test_large_files(save_run, get_rows, get_error, rng, dense_fraction):
    truth = rng.random(1_200_000)
    truth[int(dense_fraction * truth.size) :] = 0
    np.save("pred.npy", np.zeros(truth.size))
    for day, index in enumerate([1_000_003, 1_002_003]):
        values = rng.permutation(truth) if dense_fraction == 1 else truth.copy()
        values[index] = 7
        np.save(f"{day}.npy", values)
        save_run(str(day), f"{day}.npy", "pred.npy")
    assert get_rows("merge", "0", "1", only="count") == [(2_400_000,)]
    assert "twice" in get_error(
        "merge", "0", save_run("copy", shutil.copy("0.npy", "c.npy"), "pred.npy")
    )


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_stores_of_equal_values_differ_by_their_coordinates(save_run, get_rows, get_error):
    for day in (0, 1):
        values = xr.DataArray([1.0], {"step": [day + 1]})
        xr.Dataset({"y": values, "p": values}).to_zarr(f"{day}.zarr")
        save_run(str(day), f"{day}.zarr", *COLUMNS)
    assert get_rows("merge", "0", "1", only="count") == [(2,)]
    save_run("copy", shutil.copytree("0.zarr", "copy.zarr"), *COLUMNS)
    assert "twice" in get_error("merge", "0", "copy")


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_equal_files_without_rows_or_in_other_partitions(save_run, get_rows, extension):
    frame = pl.DataFrame({"y": [1], "p": [0]})
    for shop in "ab":
        os.mkdir(f"shop={shop}")
        for part in (frame, frame[:0]):
            getattr(part, f"write_{extension}")(f"shop={shop}/{len(part)}.{extension}")
        save_run(shop, f"shop={shop}", *COLUMNS, "--by", "shop")
    assert get_rows("merge", "a", "b", only="shop count") == [("a", 1), ("b", 1)]
    for day, truth in enumerate([3, 5]):
        getattr(frame.with_columns(y=truth), f"write_{extension}")(f"shop=a/1.{extension}")
        save_run(str(day), "shop=a", *COLUMNS)
    assert get_rows("merge", "0", "1", only="mae") == [(4,)]


def test_python_keeps_the_identities(save_run, get_rows, get_error, days):
    for day in ("monday", "tuesday", "wednesday"):
        save_run(day, f"{day}.csv", *COLUMNS)
    total = ef.Accumulator.load("monday") + ef.Accumulator.load("tuesday")
    with pytest.raises(ValueError, match="twice"):
        total.merge(ef.Accumulator.load("tuesday"))
    assert total.result().count.tolist() == [2]
    total.save("total")
    assert "twice" in get_error("merge", "total", "monday")
    get_rows("merge", "monday", "tuesday", "wednesday", "--save", "total")  # no run is lost
    ef.Accumulator.load("total").update([9], {"p": [0]}).save("total")
    assert "twice" in get_error("merge", "total", "monday")
    assert "lose 1" in get_error("merge", "monday", "tuesday", "wednesday", "--save", "total")


def test_a_run_of_several_files_may_be_scored_again(save_run, get_rows, days):
    save_run("run", "monday.csv", "tuesday.csv", *COLUMNS)
    assert get_rows("merge", save_run("run", "*day.csv", *COLUMNS), only="count") == [(3,)]


def test_forecasts_may_share_a_truth_that_is_looked_up_by_valid_time(save_run, get_rows, get_error):
    days = np.datetime64("2024-01-01", "ns") + np.arange(6) * np.timedelta64(1, "D")
    xr.DataArray(np.arange(6.0), {"time": days}, name="t").to_netcdf("truth.nc")
    for error in (1, 3):
        coordinates = {"init_time": days[error : error + 1], "lead": days[1:3] - days[0]}
        forecast = xr.DataArray(np.array([[1.0, 2.0]]) + 2 * error, coordinates, name="t")
        forecast.to_netcdf(f"forecast{error}.nc")
        save_run(f"run{error}", "truth.nc", f"forecast{error}.nc")
    assert get_rows("merge", "run1", "run3", only="count mae") == [(4, 2)]
    assert "twice" in get_error("merge", "run1", save_run("again", "truth.nc", "forecast1.nc"))
