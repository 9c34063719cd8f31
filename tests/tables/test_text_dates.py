"""Dates that are written as text, in CSV files, frames and workbooks."""

import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter

import errfold as ef
from errfold.errors import InputError

VALUES = [float(day * day % 7) for day in range(16)]


def build_backtest(time_format, step=datetime.timedelta(days=1), length=16):
    """Return forecasts from two cutoffs, and their history."""
    times = [datetime.datetime(2024, 1, 1) + index * step for index in range(length)]
    texts = [time.strftime(time_format) for time in times] if time_format else times
    history = pl.DataFrame({"id": "a", "day": texts, "y": VALUES[:length]})
    cutoffs = [texts[4], texts[4], texts[6], texts[6]]
    return history[5:9].with_columns(cutoff=pl.Series(cutoffs), p=1.0), history


def compute_mase(forecasts, history, **options):
    scores = ef.evaluate_table(forecasts, "y", "p", "mase", series="id", train=history, **options)
    return pl.DataFrame(scores)["mase"][0]


def write_file(frame, path):
    getattr(frame, f"write_{path.suffix[1:]}")(path)
    return path


@pytest.fixture(scope="module")
def expected():
    return compute_mase(*build_backtest(None))


@pytest.mark.parametrize("suffix", ["csv", "parquet", None])
@pytest.mark.parametrize(
    "time_format",
    [
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%Y%m%d 1:00",
        "%d/%m/%Y",
        "%m/%d/%Y 1:00 PM",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y",
        "%Y/%m/%d 10:00+01:00",
    ],
)
def test_unambiguous_dates_are_parsed(tmp_path, expected, suffix, time_format):
    forecasts, history = build_backtest(time_format)
    history = history.reverse()
    if suffix:
        forecasts = write_file(forecasts, tmp_path / f"forecasts.{suffix}")
        history = write_file(history, tmp_path / f"history.{suffix}")
    assert compute_mase(forecasts, history) == expected


def test_months(expected):
    step = datetime.timedelta(days=31)
    for time_format in ("%b %Y", "%m/%Y"):
        assert compute_mase(*build_backtest(time_format, step)) == expected


def test_iso_weeks(expected):
    assert compute_mase(*build_backtest("%G-W%V", datetime.timedelta(weeks=9))) == expected


def test_ambiguous_dates_need_a_format(expected):
    forecasts, history = build_backtest("%d/%m/%Y", length=12)
    with pytest.raises(InputError, match="time_format='%d/%m/%Y'"):
        compute_mase(forecasts, history)
    assert compute_mase(forecasts, history, time_format="%d/%m/%Y") == expected


def test_a_format_names_what_cannot_be_inferred(expected):
    tables = build_backtest("%j of %Y")
    with pytest.raises(InputError, match="time_format"):
        compute_mase(*tables, time="day")
    assert compute_mase(*tables, time="day", time_format="%j of %Y") == expected


@pytest.mark.parametrize("time_format", ["%m/%d/%Y", "dd/mm/yyyy", "%Q %Y"])
def test_a_format_that_does_not_match_is_an_error(time_format):
    with pytest.raises(InputError, match="time_format"):
        compute_mase(*build_backtest("%d/%m/%Y"), time_format=time_format)


def test_the_order_is_decided_for_the_whole_column(tmp_path):
    forecasts = pl.DataFrame({"id": "a", "day": ["2024-03-01"], "y": 1.0, "p": 0.0})
    early = [f"01/02/{year}" for year in range(1700, 2000)]
    history = pl.DataFrame(
        {"id": "a", "day": [*early, "01/12/2024", "13/12/2024"], "y": [*range(300), 999, 5]}
    )
    assert compute_mase(forecasts, write_file(history, tmp_path / "history.csv")) == 1
    mixed = pl.concat([history, pl.DataFrame({"id": "a", "day": ["12/14/2024"], "y": [1]})])
    with pytest.raises(InputError, match="12/14/2024"):
        compute_mase(forecasts, mixed)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_pandas().astype({"day": "category"}),
        lambda frame: frame.lazy(),
        lambda frame: pa.table(frame).to_reader(),
    ],
    ids=["categorical", "lazy", "stream"],
)
def test_keys_match_across_formats(convert):
    forecasts = pl.DataFrame({"day": ["13/01/2024", "01/02/2024"], "p": [1.0, 2.0]})
    actuals = pd.DataFrame({"day": pd.to_datetime(["2024-02-01", "2024-01-13"]), "y": [2.0, 4.0]})
    options = {"actuals": actuals, "on": "day", "by": "day"}
    scores = pl.DataFrame(ef.evaluate_table(convert(forecasts), "y", "p", "mae", **options))
    assert scores.select("day", "mae").rows() == [("2024-01-13", 3), ("2024-02-01", 0)]


def test_ambiguous_keys_and_labels_stay_text():
    frame = pl.DataFrame({"day": ["01/02/2024", "03/02/2024"], "y": [1.0, 2.0], "p": 0.0})
    options = {"actuals": frame.drop("p"), "on": "day", "by": "day"}
    scores = ef.evaluate_table(frame.drop("y"), "y", "p", "mae", **options)
    assert scores.select("day", "mae").rows() == [("01/02/2024", 1), ("03/02/2024", 2)]


def write_workbook(path, rows):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index + 1, 1, row)
        workbook.add_worksheet().write_row(0, 0, ["y", "p"])
    return path


def test_a_backtest_in_workbooks(tmp_path, expected):
    paths = [
        write_workbook(tmp_path / f"{index}.xlsx", [["Title"], frame.columns, *frame.rows()])
        for index, frame in enumerate(build_backtest(None, datetime.timedelta(hours=6)))
    ]
    assert compute_mase(*paths) == expected


def test_a_workbook_keeps_its_numbers_exactly(tmp_path):
    rows = [["shop", "y", "p"], [10, 1.253, 0], [2, 1.23456789012345e-12, 0], [3, 1.2345e17, 0]]
    path = write_workbook(tmp_path / "t.XLSX", rows)
    scores = ef.evaluate_table(path, "y", "p", "bias", by="shop", decimal=",")
    assert scores.select("shop", "bias").rows() == sorted((row[0], row[1]) for row in rows[1:])


@pytest.mark.parametrize("last_row", [["Total", 30, 35], ["c", "1,250", 3]])
def test_a_workbook_error_names_the_row(tmp_path, last_row):
    rows = [["shop", "y", "p"], ["a", 10, 12], ["b", 20, 23], last_row]
    with pytest.raises(InputError, match="line 5"):
        ef.evaluate_table(write_workbook(tmp_path / "t.xlsx", rows), "y", "p")


def test_a_corrupt_workbook(tmp_path):
    (path := tmp_path / "t.xlsx").write_text("y,p\n1,2\n")
    with pytest.raises(InputError, match=r"t\.xlsx"):
        ef.evaluate_table(path, "y", "p")
