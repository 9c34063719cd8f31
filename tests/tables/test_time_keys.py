import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import errfold as ef

PARTS = """
    year season quarter month date day dayofweek weekday dayofyear days_in_month is_leap_year
    is_month_start is_month_end is_quarter_start is_quarter_end is_year_start is_year_end hour
    minute second microsecond time
""".split()


def build_frame(times):
    return pd.DataFrame({"ds": times, "y": np.sqrt(np.arange(len(times))), "p": 0.0})


def build_backtest():
    ids, cutoffs, steps = np.indices((3, 4, 12)).reshape(3, -1)
    cutoff = pd.Timestamp("2024-01-20") + pd.to_timedelta(7 * cutoffs, "D")
    frame = build_frame(cutoff + pd.to_timedelta(steps + 1, "D"))
    return frame.assign(id=ids, cutoff=cutoff, y=frame.y.round(3))


def assert_grouped_by(result, frame, keys):
    groups = frame.groupby(np.asarray(keys), dropna=False)
    expected = [oracle.metrics(group.y, group.p)["mae"] for _, group in groups]
    assert np.asarray(result["mae"]) == pytest.approx(expected)


@pytest.mark.parametrize("part", PARTS)
def test_parts_equal_those_of_xarray(part):
    frame = build_frame(pd.date_range("1967-12-01", periods=1200, freq="86000123456us"))
    result = ef.evaluate_table(frame, "y", "p", "mae", by=f"ds.{part}")
    keys = getattr(xr.DataArray(frame.ds.to_numpy()).dt, part).values
    assert_grouped_by(result, frame, keys)
    if part != "date":
        assert result[part].tolist() == sorted(set(keys.tolist()))


def test_weeks_are_iso_weeks_and_null_times_form_a_group(either_path):
    frame = build_frame(pd.date_range("2019-12-20", periods=400))
    frame.loc[5, "ds"] = pd.NaT
    result = ef.evaluate_table(frame, "y", "p", "mae", by="ds.week")
    assert result["week"].tolist() == [*range(1, 54), pd.NA]
    assert_grouped_by(result, frame, frame.ds.dt.isocalendar().week.astype(float))


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table, "csv"])
def test_zones_mean_local_time(zone, convert, tmp_path):
    frame = build_frame(pd.date_range("2024-03-08", "2024-04-09", freq="97min", tz=zone))
    frame.to_csv(tmp_path / "cv.csv", index=False)
    source = tmp_path / "cv.csv" if convert == "csv" else convert(frame)
    result = ef.evaluate_table(source, "y", "p", "mae", by=["ds.dayofyear", "ds.hour"])
    assert_grouped_by(result, frame, frame.ds.dt.day_of_year * 24 + frame.ds.dt.hour)


def test_periods_and_dates_in_text():
    frame = build_frame(pd.date_range("2024-01-01", periods=90))
    for times in (frame.ds.dt.to_period("D"), frame.ds.dt.strftime("%d/%m/%Y"), frame.ds.dt.date):
        result = ef.evaluate_table(frame.assign(ds=times), "y", "p", "mae", by="ds.month")
        assert_grouped_by(result, frame, frame.ds.dt.month)


@pytest.mark.parametrize("kind", ["pandas", "lazy", "stream", "dask", "parquet", "csv"])
def test_horizon_in_each_kind_of_table(kind, tmp_path, either_path):
    cv = build_backtest()
    cv.to_parquet(tmp_path / "parquet")
    cv.to_csv(tmp_path / "csv", index=False)
    frames = {
        "pandas": cv,
        "lazy": pl.from_pandas(cv).lazy(),
        "stream": pa.table(cv).to_reader(),
        "dask": dd.from_pandas(cv, 3),
    }
    result = ef.evaluate_table(frames.get(kind, tmp_path / kind), "y", "p", "mae", by="horizon")
    assert [length.days for length in pa.table(result)["horizon"].to_pylist()] == [*range(1, 13)]
    assert_grouped_by(result, cv, cv.ds - cv.cutoff)


def test_numeric_horizons():
    frame = build_frame([0.3, 0.4, 0.5]).assign(cutoff=[0.1, 0.2, 0.2])
    assert ef.evaluate_table(frame, "y", "p", "mae", by="horizon").horizon.tolist() == [0.2, 0.3]
    frame = frame.assign(ds=[12, 3, 4], cutoff=2)
    assert ef.evaluate_table(frame, "y", "p", "mae", by="horizon").horizon.tolist() == [1, 2, 10]


def build_history():
    history = build_frame(np.tile(pd.date_range("2024-01-01", periods=60), 3)).drop(columns="p")
    return history.assign(id=np.repeat(range(3), 60))


@pytest.mark.parametrize("confidence", [None, 0.9])
@pytest.mark.parametrize("layout", ["wide", "joined", "long"])
def test_derived_keys_equal_stored_columns(layout, confidence):
    cv = build_backtest()
    options = {"series": "id", "train": build_history(), "confidence": confidence}
    if layout == "joined":
        options["actuals"] = build_history()
    elif layout == "long":
        cv = pd.concat([cv.assign(name="a"), cv.assign(name="b", p=1.0)])
        options["model"] = "name"
    stored = cv.assign(horizon=cv.ds - cv.cutoff, year=cv.ds.dt.year.astype(int))
    pd.testing.assert_frame_equal(
        ef.evaluate_table(cv, "y", "p", "mase", by=["horizon", "ds.year"], **options),
        ef.evaluate_table(stored, "y", "p", "mase", by=["horizon", "year"], **options),
    )


def test_a_derived_key_does_not_select_the_history():
    arguments = build_backtest(), "y", "p", "mase"
    by_id = ef.evaluate_table(*arguments, by=["id", "horizon"], train=build_history())
    averaged = ef.evaluate_table(*arguments, by="horizon", series="id", train=build_history())
    assert by_id.groupby("horizon").mase.mean().tolist() == pytest.approx(averaged.mase.tolist())


def test_keys_compose():
    cv = build_backtest()
    result = ef.evaluate_table(cv, "y", "p", "mae", by=ef.Bins("horizon.days", [2, 8]))
    assert result["horizon.days"].tolist() == ["< 2", "[2, 8)", ">= 8"]
    assert_grouped_by(result, cv, np.digitize((cv.ds - cv.cutoff).dt.days, [2, 8]))


def test_names():
    cv = build_backtest()
    result = ef.evaluate_table(cv, "y", "p", "mae", by=["ds.month", "cutoff.month", "ds.day"])
    assert list(result)[:3] == ["ds.month", "cutoff.month", "day"]
    stored = cv.assign(**{"horizon": "h", "ds.month": "m"})
    result = ef.evaluate_table(stored, "y", "p", "mae", by=["horizon", "ds.month"])
    assert result[["horizon", "ds.month"]].values.tolist() == [["h", "m"]]


@pytest.mark.parametrize(
    "lengths",
    [
        ["-1 days +23:00:00", "0 days 06:00:00", "2 days 00:00:00", "10 days 00:00:00"],
        ["6:00:00", "12:00:00", "1 day, 6:00:00", "10 days, 0:00:00"],
        ["30m", "6h", "1d 6h", "1w"],
        ["PT6H", "P2D", "P10DT1H", "P2W"],
    ],
)
def test_durations_in_text_sort_by_length(lengths, tmp_path):
    build_frame(lengths[::-1]).to_csv(tmp_path / "cv.csv", index=False)
    result = ef.evaluate_table(tmp_path / "cv.csv", "y", "p", "mae", by="ds")
    assert result["ds"].to_list() == lengths


@pytest.mark.parametrize(
    ("by", "word"),
    [("ds.mnth", "month"), ("id.month", "id"), ("ds.days", "days"), ("absent.month", "absent")],
)
def test_invalid_parts(by, word):
    with pytest.raises(ValueError, match=word):
        ef.evaluate_table(build_backtest(), "y", "p", "mae", by=by)


def test_horizon_needs_comparable_times_and_cutoffs():
    cv = build_backtest()
    for frame in (cv.drop(columns="cutoff"), cv.drop(columns="ds"), cv.assign(cutoff=1)):
        with pytest.raises(ValueError, match="cutoff"):
            ef.evaluate_table(frame, "y", "p", "mae", by="horizon")


def test_a_missing_prediction_in_a_weighted_long_table():
    frame = pd.DataFrame({"ds": [1, 2, 1, 2], "name": [*"aabb"], "y": 5.0, "w": 2.0})
    options = {"model": "name", "sample_weight": "w", "nan_policy": "omit"}
    result = ef.evaluate_table(frame.assign(p=[4, 0, 3, None]), "y", "p", "mae", **options)
    assert result["mae"].tolist() == [1, 2]
