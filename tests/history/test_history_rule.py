"""A history is cut by time, or the caller says that it need not be."""

import datetime

import numpy as np
import polars as pl
import pytest

import errfold as ef
from errfold.cli import main
from errfold.errors import SimilarLabelsWarning, UncutHistoryWarning

VALUES = [0, 1, 2, 3, 100, 200]
DATES = [datetime.date(2024, 1, day) for day in range(1, 7)]
CUT_MASE, WHOLE_MASE = 147, 3.675


@pytest.fixture(params=["frame", "stream", "parquet", "csv"])
def compute_mase(request, tmp_path):
    def convert(frame, name):
        if request.param in ("frame", "stream"):
            return frame if request.param == "frame" else frame.to_arrow().to_reader(2)
        getattr(frame, f"write_{request.param}")(path := tmp_path / f"{name}.{request.param}")
        return path

    def compute(forecasts, history, **options):
        source, train = convert(forecasts, "forecasts"), convert(history, "history")
        scores = ef.evaluate_table(source, "y", "p", "mase", train=train, **options)
        return pl.DataFrame(scores)["mase"].mean()

    return compute


def make_tables(**columns):
    history = pl.DataFrame({"id": "a", "y": VALUES, **columns})
    return history[4:].with_columns(p=3), history


@pytest.mark.parametrize("times", [range(6), [f"d_{day}" for day in range(6)]], ids=["int", "text"])
def test_a_shared_column_of_any_name_may_be_the_time(compute_mase, times):
    with pytest.raises(ValueError, match=r"'time_idx'.*time=.*time=False"):
        compute_mase(*make_tables(time_idx=times), series="id")


def test_naming_the_time_cuts_the_history(compute_mase):
    tables = make_tables(time_idx=range(6))
    assert compute_mase(*tables, series="id", time="time_idx") == CUT_MASE
    assert compute_mase(*tables, series="id", time=False) == WHOLE_MASE


def test_a_time_that_also_splits_the_result(compute_mase):
    with pytest.raises(ValueError, match=r"'step'.*time=False"):
        compute_mase(*make_tables(step=range(6)), series="id", by="step")


def test_shared_columns_that_cannot_be_the_time():
    forecasts, history = make_tables(price=np.linspace(1, 2, 6), is_open=True, store=7)
    scores = ef.evaluate_table(forecasts, "y", "p", "mase", train=history, series="id", by="store")
    assert scores["mase"].to_list() == [WHOLE_MASE]


def test_prices_are_not_a_time(compute_mase):
    assert compute_mase(*make_tables(price=np.linspace(1, 2, 6)), series="id") == WHOLE_MASE


@pytest.mark.parametrize("columns", [{"day": DATES}, {"ds": range(6)}], ids=["dates", "ds"])
def test_a_time_in_one_table_only(compute_mase, columns):
    (name,), (forecasts, history) = columns, make_tables(**columns)
    shuffled = history[[3, 0, 5, 1, 4, 2]]
    for tables in ((forecasts.drop(name), shuffled), (forecasts, history.drop(name))):
        with pytest.raises(ValueError, match=rf"'{name}'.*time=.*time=False"):
            compute_mase(*tables, series="id")
        assert compute_mase(*tables, series="id", time=False) == WHOLE_MASE
    assert compute_mase(forecasts.drop(name), shuffled, series="id", time=name) == WHOLE_MASE
    with pytest.raises(ValueError, match="time=False"):
        compute_mase(forecasts, history.drop(name), series="id", time=name)


def test_times_under_two_names(compute_mase):
    forecasts, history = make_tables(day=DATES)
    forecasts = forecasts.rename({"day": "target"})
    with pytest.raises(ValueError, match="time=False"):
        compute_mase(forecasts, history, series="id")
    with pytest.warns(UncutHistoryWarning):
        assert compute_mase(forecasts, history, series="id", time="day") == WHOLE_MASE


def test_actuals_never_end_before_the_forecasts():
    forecasts, history = make_tables(ds=range(6))
    with pytest.raises(ValueError, match="train="):
        ef.evaluate_table(
            forecasts.drop("y"), "y", "p", "mase", actuals=history, series="id", time=False
        )


def test_the_command_says_which_flags_to_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for frame, name in zip(make_tables(week=range(6)), ("cv.csv", "sales.csv"), strict=True):
        frame.write_csv(name)
    command = "score cv.csv --true y --pred p --series id --train sales.csv --metrics mase".split()
    assert main(command) == 2
    assert {"--time,", "--no-time"} <= set(capsys.readouterr().err.split())
    for flags, expected in (("--time=week", CUT_MASE), ("--no-time", WHOLE_MASE)):
        assert main([*command, flags, "--format", "csv"]) == 0
        assert float(capsys.readouterr().out.rpartition(",")[2]) == expected


@pytest.mark.parametrize("rows", [[0, 1, 1], [1, 0, 1], [0, 1, 0]], ids=str)
def test_a_repeated_forecast(compute_mase, rows, either_path):
    forecasts, history = make_tables(ds=range(6))
    with pytest.raises(ValueError, match="cutoff="):
        compute_mase(forecasts[rows], history, series="id")
    assert compute_mase(forecasts[::-1], history, series="id") == CUT_MASE


def test_one_time_may_be_forecast_from_several_cutoffs_or_in_several_groups(compute_mase):
    forecasts, history = make_tables(ds=range(6))
    repeated = forecasts[[1, 0, 1]].with_columns(origin=pl.Series([3, 3, 2]))
    assert compute_mase(repeated, history, series="id", cutoff="origin") == (CUT_MASE + 197) / 2
    assert compute_mase(repeated, history, series="id", by="origin") == (CUT_MASE + 197) / 2


@pytest.mark.parametrize("options", [{}, {"cluster": "batch", "confidence": 0.9}], ids=str)
def test_a_repeated_forecast_with_a_given_scale(options):
    forecasts = make_tables(ds=range(6))[0][[0, 1, 1]].with_columns(batch=pl.Series([1, 2, 3]))
    with pytest.raises(ValueError, match="cutoff="):
        ef.evaluate_table(forecasts, "y", "p", "mase", scale=ef.naive_scale([0, 1]), **options)


def test_unordered_rows_without_a_prediction_are_not_repeats():
    forecasts, history = make_tables(ds=range(6))
    forecasts = pl.concat([forecasts, forecasts.with_columns(ds=pl.col("ds") + 2)])[[0, 3, 1, 2]]
    table = pl.concat([history, forecasts], how="diagonal")
    scores = ef.evaluate_table(
        table, "y", "p", "mase", train=history, series="id", nan_policy="omit"
    )
    assert scores["mase"].to_list() == [CUT_MASE]


def test_a_label_that_is_mistyped_in_the_history(tmp_path):
    (tmp_path / "sales.csv").write_text("id,ds,y\nTEA,1,0\ntea,2,9\ntea,3,10\n")
    forecasts = pl.DataFrame({"id": ["tea"], "ds": 4, "y": 12, "p": 10})
    with pytest.warns(SimilarLabelsWarning, match="'TEA' and 'tea'"):
        ef.evaluate_table(forecasts, "y", "p", "mase", series="id", train=tmp_path / "sales.csv")


@pytest.mark.parametrize(
    ("later_times", "nan_policy", "expected_status"),
    [([4, 5], "raise", 2), ([5], "raise", 2), ([6], "raise", 0), ([4, 5], "omit_true", 0)],
)
def test_a_merge_repeats_no_forecast(
    tmp_path, monkeypatch, capsys, later_times, nan_policy, expected_status
):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"id": "a", "ds": range(6), "y": VALUES}).write_csv("sales.csv")
    # Under omit_true, the first run had no true value yet for one of its forecasts.
    is_partial = nan_policy == "omit_true"
    runs = {
        "first": {"ds": [4, 5], "y": [9, None if is_partial else 9], "p": 1},
        "second": {"ds": later_times, "y": [None, 9] if is_partial else 9, "p": 2},
    }
    for name, columns in runs.items():
        pl.DataFrame({"id": "a", "cutoff": 3, **columns}).write_csv(f"{name}.csv")
        flags = f"--true y --pred p --series id --train sales.csv --metrics mase --save {name}"
        assert main(["score", f"{name}.csv", *flags.split(), "--nan-policy", nan_policy]) == 0
    assert main(["merge", "first", "second"]) == expected_status
    assert ("twice" in capsys.readouterr().err) == bool(expected_status)


def test_the_command_names_the_flags_for_a_repeated_forecast(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    forecasts, history = make_tables(ds=range(6))
    forecasts[[0, 1, 1]].write_csv("cv.csv")
    history.write_csv("sales.csv")
    command = "score cv.csv --true y --pred p --series id --train sales.csv --metrics mase"
    assert main(command.split()) == 2
    assert "--cutoff" in capsys.readouterr().err


@pytest.mark.parametrize("columns", [{}, {"cutoff": DATES[3]}], ids=["no cutoff", "cutoff"])
def test_a_history_with_only_a_header_has_no_rows(tmp_path, columns):
    forecasts, history = make_tables(date=DATES)
    history.clear().write_csv(path := tmp_path / "sales.csv")
    forecasts = forecasts.with_columns(**columns)
    with pytest.raises(ValueError, match="no rows"):
        ef.evaluate_table(forecasts, "y", "p", "mase", series="id", train=path)
