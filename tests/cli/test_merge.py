import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xarray as xr
from polars.testing import assert_frame_equal

import errfold as ef

ARRAYS = ["score", "true.npy", "pred.npy"]
DAYS = ["day0", "day1", "day2"]
COLUMNS = ["--true", "y", "--pred", "a", "--pred", "b"]


@pytest.fixture
def daily_files(run_cli, rng):
    """Three days of forecasts, with different sets of shops, and the history of all shops."""
    sales = pl.DataFrame({"shop": np.repeat([2, 10, 7, 30], 12), "ds": np.tile(np.arange(12), 4)})
    sales = sales.with_columns(y=rng.integers(0, 9, 48), region=pl.col("shop") % 2)
    sales.write_csv("sales.csv")
    sales.filter(pl.col("ds") < 6).write_csv("past.csv")
    for day, name in enumerate(DAYS):
        forecasts = sales.filter(pl.col("ds") // 2 == 3 + day, pl.col("shop") != [10, 2, 0][day])
        a, b = rng.integers(0, 9, (2, len(forecasts)))
        forecasts = forecasts.with_columns(a=a, b=b, origin=5 + 2 * day)
        forecasts.write_csv(f"{name}.csv")
        forecasts.write_parquet(f"{name}.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("options", "comparison_flags"),
    [
        ("--metrics mae,r2,max_error,medae_approx", ""),
        ("--by shop --metrics rmse,smape", ""),
        ("--by region --series shop --metrics mae,pooled_wape", ""),
        ("--series shop --train past.csv --metrics mase,mae", "--baseline a --confidence .9"),
        ("--by shop --train past.csv --metrics rmsse", ""),
        ("--series shop --train sales.csv --cutoff origin --metrics mase,mae", ""),
        ("--by origin --series shop --train sales.csv --cutoff origin --metrics mase", ""),
    ],
)
def test_merged_days_equal_one_run(get_rows, daily_files, extension, options, comparison_flags):
    options, comparison_flags = [*COLUMNS, *options.split()], comparison_flags.split()
    expected = get_rows("score", f"day?.{extension}", *options, *comparison_flags)
    for day in DAYS:
        daily_rows = get_rows("score", f"{day}.{extension}", *options, "--save", day)
        assert (
            get_rows("merge", day)
            == daily_rows
            == get_rows("score", f"{day}.{extension}", *options)
        )
        os.remove(f"{day}.{extension}")
    get_rows("merge", "day0", "day1", "--save", "total")
    get_rows("merge", "total", "day2", "--save", "total")
    for paths in (DAYS, ["total"]):
        merged = pl.DataFrame(get_rows("merge", *paths, *comparison_flags))
        assert_frame_equal(merged, pl.DataFrame(expected), rel_tol=1e-12, abs_tol=1e-15)


def test_mase_of_two_cutoffs(get_rows):
    pl.DataFrame({"ds": range(6), "y": [0, 1, 2, 3, 10, 20]}).write_csv("sales.csv")
    for day, forecast in {"a": (4, 3, 3), "b": (5, 4, 10)}.items():
        pl.DataFrame([forecast], ["ds", "cutoff", "p"], orient="row").write_csv("f.csv")
        options = ["--actuals", "sales.csv", "--metrics", "mase", "--save", day]
        get_rows("score", "f.csv", "--true", "y", "--pred", "p", *options)
    assert get_rows("merge", "a", "b", only="count mase") == [(2, 5.5)]


@pytest.mark.parametrize("by", [[], ["--by", "region"]])
def test_a_run_with_intervals_saves_its_plain_sums(get_rows, daily_files, by):
    command = ["score", "day?.csv", *COLUMNS, *by, "--metrics", "bias"]
    get_rows(*command, "--confidence", "0.9", "--time", "ds", "--save", "with")
    plain = get_rows(*command, "--save", "without", only="count bias")
    assert get_rows("merge", "with", only="count bias") == plain
    pl.read_csv("day0.csv").reverse().write_csv("next.csv")
    get_rows("score", "next.csv", *command[2:], "--save", "next")
    assert get_rows("merge", "with", "next") == get_rows("merge", "without", "next")


def test_array_runs_merge_with_accumulators(run_cli, get_rows, either_path):
    run_cli(*ARRAYS, "--axis", "0", "--metrics", "mae,smape", "--save", "a")
    ef.Accumulator(["smape", "mae"], axis=0).update([[3, 0]], [[0, 0]]).save("b")
    outputs = "--undefined u --plot p.png --save c".split()
    status, out, _ = run_cli("merge", "a", "b", "--metrics", "mae", "--require", "mae<2", *outputs)
    assert (status, "smape " in out) == (1, False)
    assert Path("u").read_text() == "metric,position\nsmape,0\nsmape,5\n"
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    with pytest.warns(ef.UndefinedSMAPEWarning):
        assert ef.Accumulator.load("c").result()["mae"].tolist() == [1, 20 / 3]


def test_a_panel_of_arrays(get_rows):
    np.save("true.npy", np.arange(40_000.0) // 10_000)
    np.save("pred.npy", np.zeros(40_000))
    get_rows(*ARRAYS, "--by", "true.npy", "--metrics", "mae", "--save", "a")
    assert get_rows("merge", "a", only="group mae") == [(group, group) for group in range(4)]


def test_truncated_undefined_indices_raise(run_cli, get_error):
    np.save("true.npy", np.zeros(1001))
    np.save("pred.npy", np.zeros(1001))
    run_cli(*ARRAYS, "--save", "some")
    run_cli(*ARRAYS, "--save", "all", "--max-indices", "all")
    assert "--max-indices all" in get_error("merge", "some", "--undefined", "u")
    assert run_cli("merge", "all", "--undefined", "u")[0] == 0
    assert Path("u").read_text().split()[1:] == [f"smape,{index}" for index in range(1001)]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_a_file_given_twice(run_cli, get_error, link):
    run_cli(*ARRAYS, "--save", "a")
    if link:
        link("a", "b")
    assert "is given twice" in get_error("merge", "a", "b" if link else os.path.abspath("a"))


@pytest.mark.parametrize(
    ("options", "expected_values"),
    [
        (["--metrics", "mae"], ["--metrics", "['mae']"]),
        (["--nan-policy", "omit"], ["--nan-policy", "'raise'", "'omit'"]),
        (["--by", "true.npy"], ["--by", "--series"]),
        (["--max-indices", "all"], ["--max-indices", "1000 and all"]),
        (["--names", "ets"], ["['ets']"]),
    ],
)
def test_incompatible_runs_raise_and_the_total_is_unchanged(
    run_cli, get_error, options, expected_values
):
    run_cli(*ARRAYS, "--save", "a")
    run_cli(*ARRAYS, *options, "--save", "b")
    before = Path("a").read_bytes()
    message = get_error("merge", "a", "b", "--save", "a")
    assert "error: b " in message
    for value in expected_values:
        assert value in message
    assert "chunk" not in message
    assert "accumulator" not in message
    assert Path("a").read_bytes() == before


def test_other_merge_errors(run_cli, get_error, daily_files):
    options = [*COLUMNS, "--series", "shop", "--train", "sales.csv", "--metrics", "mase"]
    for day in DAYS:  # without cutoffs, each day has a longer history
        run_cli("score", f"{day}.csv", *options, "--save", day)
    assert "--train: the series" in get_error("merge", *DAYS)
    assert "r2 was not among the --metrics" in get_error("merge", "day0", "--require", "r2>0")
    assert "not a checkpoint" in get_error("merge", "true.npy")
    assert "would overwrite" in get_error("merge", "day0", "--undefined", "day0")


def test_a_custom_metric_must_be_passed_to_merge(get_rows, get_error, monkeypatch):
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    Path("merged_losses.py").write_text(
        "import errfold\nover = errfold.Metric('over', lambda y, p: max(p - y, 0.0))"
    )
    options = ["--metrics", "merged_losses:over"]
    get_rows(*ARRAYS, *options, "--save", "a")
    assert "--metrics" in get_error("merge", "a")
    assert get_rows("merge", "a", *options, only="over") == [(5,)]


@pytest.fixture
def daily_checkpoints(get_rows, daily_files):
    for day in DAYS:
        get_rows("score", f"{day}.csv", *COLUMNS, "--metrics", "bias", "--save", day)


def test_a_checkpoint_is_replaced_only_if_nothing_is_lost(get_rows, get_error, daily_checkpoints):
    before = Path("day0").read_bytes()
    assert "lose 1 of the runs" in get_error("merge", "--save", *DAYS)
    assert Path("day0").read_bytes() == before
    get_rows("merge", "day0", "day1", "--save", "total")
    expected = get_rows("merge", *DAYS, "--save", "total")
    assert "lose 1 of the runs" in get_error("merge", "day1", "day2", "--save", "total")
    assert "lose 3 of the runs" in get_error(*ARRAYS, "--save", "total")
    assert get_rows("merge", "total") == expected
    window = get_rows("merge", "day1", "day2", "--save", "total", "--overwrite")
    assert get_rows("merge", "total") == window != expected


def test_no_run_is_counted_twice(get_rows, get_error, daily_checkpoints):
    get_rows("merge", "day0", "day1", "--save", "total")
    assert "day1 holds a run that is already in total" in get_error("merge", "total", "day1")
    get_rows("score", "day1.csv", *COLUMNS, "--metrics", "bias", "--save", "again")
    assert "counted twice" in get_error("merge", "total", "again", "--save", "total")
    ef.Accumulator("mae").update([1], [2]).save("python")
    for path in ("day0", "python"):
        assert "counted twice" in get_error("merge", path, shutil.copy(path, "copy"))


def test_runs_without_an_identity_are_identified_by_their_bytes(get_rows, get_error):
    for name, truth in {"a": 1, "b": 3}.items():
        ef.Accumulator("mae").update([truth], [0]).save("new")
        with zipfile.ZipFile("new") as new, zipfile.ZipFile(name, "w") as old:
            for member in new.namelist():
                old.writestr(member, new.read(member).replace(b'"runs"', b'"none"'))
    assert get_rows("merge", "a", "b", "--save", "total", only="mae") == [(2,)]
    assert "counted twice" in get_error("merge", "total", shutil.copy("a", "copy"))


def test_days_with_equal_sums_are_two_runs(get_rows):
    get_rows(*ARRAYS, "--save", "a")
    for name in ("true.npy", "pred.npy"):
        np.save(name, np.load(name)[::-1])
    get_rows(*ARRAYS, "--save", "b")
    assert get_rows("merge", "a", "b", only="count") == [(8,)]


def test_runs_must_have_the_same_levels(get_rows, get_error, daily_files):
    for day, levels in zip(DAYS, [".1,.9", ".1,.9", ".2,.8"], strict=True):
        options = ["--levels", levels, "--metrics", "pinball", "--save"]
        get_rows("score", f"{day}.csv", *COLUMNS, *options, day)
        frame = pl.read_csv(f"{day}.csv")
        np.savez(f"{day}.npz", y=frame["y"], p=frame["a", "b"].to_numpy())
        get_rows("score", f"{day}.npz", "--true", "y", "--pred", "p", *options, f"{day}-arrays")
    for suffix in ("", "-arrays"):
        get_rows("merge", f"day0{suffix}", f"day1{suffix}", "--save", f"total{suffix}")
        assert "levels" in get_error("merge", f"total{suffix}", f"day2{suffix}")


def test_the_metrics_that_all_runs_have(get_rows, get_error, daily_checkpoints):
    get_rows("score", "day1.csv", *COLUMNS, "--metrics", "r2,smape,bias", "--save", "more")
    assert get_rows("merge", "more", "day0", "--metrics", "bias") == get_rows(
        "merge", "day1", "day0"
    )
    assert "r2 was not among the --metrics of day0" in get_error(
        "merge", "more", "day0", "--metrics", "r2"
    )
    assert "without --save" in get_error(
        "merge", "more", "day0", "--metrics", "bias", "--save", "more"
    )


def test_labels_of_csv_and_parquet(get_rows, get_error, daily_files):
    for path in ("day0.csv", "day1.parquet"):
        get_rows("score", path, *COLUMNS, "--by", "shop", "--save", path[:4])
    message = get_error("merge", "day0", "day1")
    assert "in --by shop, labels of different kinds" in message
    assert "from CSV are text" in message


def save_grid(get_rows, name, truth, *options):
    xr.Dataset({"t": truth, "p": truth.copy(data=np.zeros(truth.shape))}).to_netcdf(f"{name}.nc")
    get_rows("score", f"{name}.nc", "--true", "t", "--pred", "p", *options, "--save", name)


def test_units_must_agree(get_rows, get_error):
    for name in ("mm", "m", "none"):
        attrs = {} if name == "none" else {"units": name}
        save_grid(get_rows, name, xr.DataArray([1.0], dims="x", attrs=attrs))
    get_rows("merge", "mm", "none", "--save", "total")
    for paths in (["mm"], ["none", "mm"], ["total"]):
        message = get_error("merge", *paths, "m")
        assert "'m'" in message
        assert "'mm'" in message


def test_groups_are_matched_by_dimension_name(get_rows, rng):
    truth = xr.DataArray(rng.integers(1, 99, (2, 2, 3, 4)), dims=["time", "z", "lat", "lon"])
    truth = truth.assign_coords(lat=[5, 6, 7], area=truth[0, 0], height=2)
    save_grid(get_rows, "a", truth[:1], "--axis", "time")
    save_grid(get_rows, "b", truth[1:].transpose("lon", "time", "z", "lat"), "--axis", "time")
    assert get_rows("merge", "a", "b", only="mae") == [
        (mean,) for mean in truth.values.mean(0).flat
    ]
