import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import errfold as ef
from errfold.errors import InputError

NOON = dt.datetime(2024, 1, 1, 12)


def build_times(zone, times=(NOON,)):
    return pa.array(times, pa.timestamp("us", zone))


def write_parts(directory, columns):
    for index, column in enumerate(columns):
        frame = pl.DataFrame({"t": column}).with_columns(y=1.0, p=0.0)
        frame.write_parquet(directory / f"{index}.parquet")


@pytest.mark.parametrize("zones", [(None, "UTC"), ("Asia/Tokyo", None)])
@pytest.mark.parametrize("row_count", [1, 40_000])
@pytest.mark.parametrize("role", ["by", "series"])
def test_naive_and_zoned_parquet_files(tmp_path, zones, row_count, role):
    write_parts(tmp_path, [build_times(zone, [NOON] * row_count) for zone in zones])
    with pytest.raises(ValueError, match="zone"):
        ef.evaluate_table(tmp_path, "y", "p", "mae", **{role: "t"})


def test_naive_and_zoned_parts_of_a_history(tmp_path):
    write_parts(tmp_path, [build_times(None), build_times("UTC", [NOON.replace(day=2)])])
    forecasts = pl.DataFrame({"t": [NOON.replace(day=3)], "y": [1], "p": [0]})
    with pytest.raises(ValueError, match="zone"):
        ef.evaluate_table(forecasts, "y", "p", "mase", train=tmp_path, time="t")


@pytest.mark.parametrize("zones", [(None, "UTC"), ("Asia/Tokyo", None)])
def test_naive_and_zoned_chunks(tmp_path, zones):
    first, later = (ef.Accumulator("mae").update([1], [0], by=build_times(zone)) for zone in zones)
    before = first.result()
    first.save(tmp_path / "state")
    for accumulator in (first, ef.Accumulator.load(tmp_path / "state")):
        with pytest.raises(InputError, match="zone"):
            accumulator.merge(later)
        with pytest.raises(InputError, match="zone"):
            accumulator.update([1, 1], [0, 0], by=build_times(zones[1], [NOON, None]))
        assert accumulator.result() == before


def test_naive_and_zoned_objects_in_one_list():
    for zoned in (NOON.replace(tzinfo=dt.UTC), pd.Timestamp(NOON, tz="Asia/Tokyo")):
        with pytest.raises(InputError, match="zone"):
            ef.evaluate([1, 1], [0, 0], by=[NOON, zoned])


def test_two_zones_match_by_instant():
    chunks = [{"y_true": [1], "y_pred": 0, "by": build_times(z)} for z in ("UTC", "Asia/Tokyo")]
    assert ef.evaluate_chunks(chunks, "mae").count.tolist() == [2]


def test_null_times_match_naive_and_zoned_times():
    labels = [build_times("UTC", [None]), build_times(None), build_times("UTC", [None])]
    result = ef.evaluate_chunks([{"y_true": [1], "y_pred": 0, "by": by} for by in labels], "mae")
    np.testing.assert_array_equal(result.groups, np.array([NOON, "NaT"], "M8[us]"))


def test_without_a_time_zone_database(tmp_path, python):
    write_parts(tmp_path, [build_times("Asia/Tokyo")])
    script = """
        import sys, zoneinfo
        zoneinfo.reset_tzpath([])
        sys.modules["tzdata"] = None
        import errfold as ef
        from errfold.cli import main

        table = ef.evaluate_table(sys.argv[1], "y", "p", "mae", by="t")
        assert (table["t"].dtype.time_zone, table["mae"][0]) == ("Asia/Tokyo", 1)
        assert ef.evaluate([1], [0], by=table["t"]).groups[0].timestamp() == 1704110400
        main(["score", sys.argv[1], *"--true y --pred p --by t --metrics mae --format csv".split()])
        """
    assert python(script, tmp_path / "0.parquet").endswith("2024-01-01T12:00:00+00:00,p,1,0,1.0")
