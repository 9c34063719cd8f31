import numpy as np
import polars as pl
import pytest
import xarray as xr

TABLE = ("score", "cv.csv", "--true", "y", "--pred", "p")


@pytest.fixture(autouse=True)
def write_backtest(run_cli):
    columns = {
        "shop": [*"aabbccdd"],
        "ds": ["2024-01-31", "2024-02-09"] * 4,
        "cutoff": ["2024-01-30"] * 8,
        "y": [1, 3, 10, 20, 100, 104, 5, 5],
        "p": [0, 2, 15, 25, 98, 102, 5, 5],
        "old": [1, 3, 0, 0, 0, 0, 0, 0],
    }
    pl.DataFrame(columns).write_csv("cv.csv")


def test_bins_of_tables_and_their_merge(get_rows):
    flags = ("--bins", "y=-1,5,100", "--by", "ds.month", "--metrics", "mae", "--save", "run")
    expected = [("[-1, 5)", 1, 1), ("[-1, 5)", 2, 1), ("[5, 100)", 1, 2.5), ("[5, 100)", 2, 2.5)]
    expected += [(">= 100", 1, 2), (">= 100", 2, 2)]
    assert get_rows(*TABLE, *flags, only="y month mae") == expected
    assert get_rows("merge", "run", only="y month mae") == expected


def test_horizon_and_its_merge(get_rows):
    flags = ("--by", "horizon", "--metrics", "mae", "--save", "run", "--plot", "plot.svg")
    assert get_rows(*TABLE, *flags, only="horizon") == [("1 day",), ("10 days",)]
    assert get_rows("merge", "run", only="horizon") == [("1 day",), ("10 days",)]


def test_bins_of_arrays(get_rows):
    flags = ("--metrics", "mae", "--bins")
    rows = get_rows("score", "true.npy", "pred.npy", *flags, "true.npy=5", only="group mae")
    assert rows == [("< 5", 0), (">= 5", 20)]
    arrays = {name: (("lat", "lon"), np.load(f"{name}.npy")) for name in ("true", "pred")}
    xr.Dataset(arrays, {"lat": [-10.0, 10.0]}).to_netcdf("grid.nc")
    command = ("score", "grid.nc", "--true", "true", "--pred", "pred", *flags)
    assert get_rows(*command, "lat=0", only="lat mae") == [("< 0", 10), (">= 0", 0)]
    assert get_rows(*command, "true=5", only="true mae") == [("< 5", 0), (">= 5", 20)]


@pytest.mark.parametrize("text", ["y", "y=", "=1", "y=a", "y=2,1"])
def test_invalid_bins(get_error, text):
    assert "bins" in get_error(*TABLE, "--bins", text)


@pytest.mark.parametrize(
    ("column", "expected"),
    [("mae", "bcad"), ("bias", "bcad"), ("r2", "abcd"), ("count", "abcd"), ("smape", "abcd")],
)
def test_the_worst_rows_come_first_and_nan_last(get_rows, column, expected):
    rows = get_rows(*TABLE, "--by", "shop", "--metrics", "mae", "--sort", column, only="shop")
    assert "".join(shop for (shop,) in rows) == expected


def test_skill_and_prefixes(get_rows):
    command = (*TABLE, "--pred", "old", "--series", "shop", "--baseline", "old", "--confidence")
    command += ("0.9", "--metrics", "mae,median_mae,rank_mae,win_rate_mae", "--sort")
    for column in ("mae_skill", "median_mae", "rank_mae", "win_rate_mae", "mae_high"):
        assert get_rows(*command, column, only="model") == [("old",), ("p",)]
    assert get_rows(*command, "win_rate_mae_low", only="model") == [("p",), ("old",)]


def test_top_limits_only_the_printed_rows(run_cli, get_rows):
    flags = ("--by", "shop", "--metrics", "mae", "--top", "1")
    assert get_rows(*TABLE, *flags, "--save", "run", only="shop") == [("a",)]
    assert get_rows("merge", "run", "--sort", "mae", "--top", "2", only="shop") == [("b",), ("c",)]
    assert len(get_rows("merge", "run", "--top", "99")) == 4
    assert run_cli(*TABLE, *flags, "--require", "mae<2")[0] == 1


@pytest.mark.parametrize("flags", ["--sort shop", "--sort absent", "--sort mae_p", "--top 0"])
def test_invalid_sorting(get_error, flags):
    assert flags.split()[0] in get_error(*TABLE, "--by", "shop", "--metrics", "mae", *flags.split())


def test_prefixes_of_a_custom_metric(get_rows):
    command = (*TABLE, "--pred", "old", "--series", "shop", "--sort", "rank_cost")
    rows = get_rows(*command, "--metrics", "rank_every_metric:COST", only="model rank_cost")
    assert rows == [("old", 1.75), ("p", 1.25)]


def test_prefixes_are_listed(get_rows):
    names = {name for (name,) in get_rows("metrics", only="metric")}
    assert {"smape_nonzero", "unweighted_mae", "median_mae", "rank_mae", "win_rate_mae"} <= names
