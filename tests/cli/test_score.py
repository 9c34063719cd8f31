import csv
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl
import pytest

TABLE = ["table.parquet", "--true", "y", "--pred", "a"]


def test_npy_files(run_cli):
    status, out, err = run_cli(
        "score", "true.npy", "pred.npy", "--metrics", "mae,smape", "--format", "json"
    )
    row = {"model": "pred", "count": 4, "omitted": 0, "mae": 5, "smape": 12.5, "smape_undefined": 1}
    assert (status, json.loads(out)) == (0, [row])
    assert err.startswith("errfold: warning: SMAPE is undefined for 1 pair")
    assert err.count("\n") == 1


def test_npy_options(run_cli):
    np.save("history.npy", [0, 5, 1, 8])
    options = ["--metrics", "mase,r2", "--axis", "1", "--train", "history.npy", "--season", "2"]
    rows = json.loads(run_cli("score", "true.npy", "pred.npy", *options, "--format", "json")[1])
    assert [(row["mase"], row["r2"]) for row in rows] == [(5, -7), (0, None)]


def test_tables_in_each_format(run_cli):
    command = ["score", *TABLE, "--pred", "b", "--by", "shop", "--metrics", "bias"]
    assert (
        run_cli(*command)[1].split()[:10] == "shop model count omitted bias =1+1 a 1 0 -1".split()
    )
    rows = list(csv.DictReader(io.StringIO(run_cli(*command, "--format", "csv")[1])))
    assert [(row["shop"], row["bias"]) for row in rows[::3]] == [("'=1+1", "-1.0"), ("b", "-2.5")]


def test_require(run_cli):
    assert run_cli("score", *TABLE, "--require", "wape<=35", "--require", "count >= 3")[0] == 0
    status, out, err = run_cli("score", *TABLE, "--pred", "b", "--require", "wape<=35")
    assert (status, "wape" in out) == (1, True)
    assert "wape<=35 fails for 1 of 2 rows, first for model='b'" in err
    assert run_cli("score", *TABLE, "--by", "shop", "--require", "r2>-100")[0] == 1  # NaN


def test_require_bounds_an_absolute_value(run_cli):
    command = ["score", *TABLE, "--metrics", "mae", "--require"]  # the bias is -1/3
    assert [
        run_cli(*command, condition)[0] for condition in ("bias<0.3", "abs( bias ) < 0.34")
    ] == [0, 0]
    status, _, err = run_cli(*command, "abs(bias)<0.3")
    assert status == 1
    assert "abs(bias)<0.3 fails for 1 of 1 rows" in err
    assert "bias=-0.33" in err
    assert [
        run_cli(*command, condition)[0] for condition in ("abs(bias<1", "bias)<1", "abs(model)<1")
    ] == [2] * 3


def test_patterns_select_models_and_skip_columns_with_another_role(run_cli, get_rows):
    columns = {
        "m_y": [1, 2],
        "m_b": [2, 4],
        "m_w": [1, 3],
        "m_a": [1, 3],
        "m[1]": [0, 0],
        "m1": [9, 9],
    }
    columns |= {"m_a-lo-80": [0, 0], "m_a-hi-80": [1.5, 1.5]}
    pl.DataFrame(columns).write_csv("wide.csv")
    command = ["score", "wide.csv", "--true", "m_y", "--sample-weight", "m_w", "--pred"]
    assert get_rows(*command, "m_*", "--pred", "m_a", only="model mae") == [
        ("m_b", 1.75),
        ("m_a", 0.75),
    ]
    assert get_rows(*command, "m[1]", only="model") == [("m[1]",)]
    assert get_rows(*command, "M_B*", only="model") == [("m_b",)]
    assert get_rows(*command, "m_a*", "--metrics", "coverage_80", only="coverage_80") == [(0.25,)]
    assert get_rows(*command, "m_?", "--ensemble", only="model mae") == [("ensemble", 1.25)]
    assert "nothing matches the pattern 'x*' (choose from m_b, m_a" in run_cli(*command, "x*")[2]


def test_plot(run_cli):
    assert run_cli("score", *TABLE, "--by", "shop", "--plot", "out.png")[0] == 0
    with open("out.png", "rb") as image:
        assert image.read(4) == b"\x89PNG"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.npy", "pred.npy"], "missing.npy"),
        (["true.npy"], "two .npy files"),
        (["true.npy", "pred.npy", "--metrics", "rsme"], "nearest is 'rmse'"),
        (["true.npy", "pred.npy", "--threads", "many"], "--threads"),
        (["table.parquet"], "--true"),
        (["nothing-*.csv", *TABLE[1:]], "no such file"),
        (["table.parquet", "true.txt", *TABLE[1:]], "Parquet files with CSV"),
        ([*TABLE, "--by", "shops"], "nearest is 'shop'"),
        ([*TABLE, "--require", "mae"], "not a condition"),
        ([*TABLE, "--axis", "0"], "only for files of arrays"),
        ([*TABLE, "--plot", "nowhere/out.png"], "nowhere/out.png"),
        (["empty.parquet", *TABLE[1:]], "empty.parquet is empty"),
        (["cut.parquet", *TABLE[1:]], "cut.parquet is empty, truncated"),
        (["corrupt.parquet", *TABLE[1:], "--by", "shop"], "corrupt.parquet"),
    ],
)
def test_bad_input_is_one_line_and_no_result(run_cli, tmp_path, arguments, cause):
    (tmp_path / "true.txt").write_text("y,a\n1,2\n")
    parquet_bytes = (tmp_path / "table.parquet").read_bytes()
    broken = {
        "empty": b"",
        "cut": parquet_bytes[:-20],
        "corrupt": parquet_bytes[:4] + b"\xff" * 200 + parquet_bytes[204:],
    }
    for name, content in broken.items():
        (tmp_path / f"{name}.parquet").write_bytes(content)
    status, out, err = run_cli("score", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_missing_extra_names_its_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert 'pip install "errfold[tables]"' in run_cli("score", *TABLE)[2]


def test_the_demo_removes_its_temporary_files(run_cli, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    status, out, err = run_cli("demo", "--pairs", "200000")
    assert status == 0
    assert "rmse" in out
    assert "weighted RMSE" in out
    assert "error_share" in out
    assert "NumPy" in out
    assert "SMAPE is undefined" in err
    assert not os.listdir(tmp_path / "scratch")


def test_progress_shows_on_a_terminal(run_cli):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "errfold", "score", *TABLE]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    assert b"100%" in os.read(reader, 10_000)
    assert b"%" not in process.stdout
    os.close(reader)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["--pred", "gaps"],
            "pass --nan-policy omit to drop such pairs, or --nan-policy propagate to",
        ),
        (["--sample-weight", "gaps"], "--sample-weight column 'gaps' is nan"),
        (["--metrics", "mase"], "mase needs --train, a table"),
        (["--by", "nan_policy='omit'"], "unknown column \"nan_policy='omit'\""),
        (["--true", "b"], "--true is given more than once"),
        (["--pred", "y"], "--pred names the column of true values, 'y'"),
        (["--season", "7"], "--season describes the history, so it needs --train or --actuals"),
        (["--confidence", "95"], "--confidence must lie between"),
        (["--horizon", "2"], "--horizon says how errors are related"),
        (["--baseline", "c"], "it must be in --pred, or in a long table's --model column"),
        (["--threads", "0"], "--threads must be at least 1"),
        (["--on", "shop"], "--on names the join keys"),
        (["--nan-policy", "drop"], "unknown --nan-policy 'drop'"),
        (["--metrics", "crps"], "crps needs --ensemble"),
        (["--metrics", "wis"], "needs quantiles (--levels, columns"),
        (["--metrics", "wrmse_closest", "--by", "shop"], "takes no --by ['shop']"),
        (
            ["--metrics", "medae", "--save", "run"],
            "--save does not allow: ask for medae_approx\n",
        ),
    ],
)
def test_messages_name_flags(run_cli, arguments, expected):
    frame = pl.read_parquet("table.parquet").with_columns(gaps=pl.Series([1, None, 1]))
    frame.write_parquet("table.parquet")
    status, _, err = run_cli("score", *TABLE, *arguments)
    assert (status, expected in err) == (2, True), err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gaps.npy"], "gaps.npy is missing (NaN or null) at position 3"),
        (["pred.npy", "gaps.npy"], "gaps.npy is missing (NaN or null) at position 3"),
        (["row.npy"], "true.npy has the shape (2, 2) but row.npy has (4,)"),
        (["pred.npy", "--metrics", "mase"], "mase needs --train, a file of the history"),
        (
            ["pred.npy", "--metrics", "mase", "--train", "true.npy"],
            "--train has the shape (2, 2), so it needs --train-series",
        ),
        (
            ["pred.npy", "--baseline", "pred"],
            "--baseline names one of several models: give several",
        ),
        (["pred.npy", "--by", "true.npy", "--axis", "0"], "--axis cannot be combined with --by"),
        (["pred.npy", "--by", "row.npy"], "--by has the shape (4,) but true.npy has (2, 2)"),
        (["pred.npy", "--axis", "2"], "--axis: axis 2 is out of bounds"),
        (["pred.npy", "--axis", "time"], "--axis must be an integer, not 'time': these files"),
        (
            ["pred.npy", "--axis", "1", "--save", "run"],
            "saved runs join along axis 0, so --axis",
        ),
        (["pred.npy", "--axis", "0", "--confidence", ".9"], "with --axis, there is only the skill"),
    ],
)
def test_array_messages_name_files_and_flags(run_cli, arguments, message):
    np.save("gaps.npy", [[1, 1], [1, np.nan]])
    np.save("row.npy", np.ones(4))
    status, _, err = run_cli("score", "true.npy", *arguments)
    assert (status, err.startswith(f"errfold: error: {message}")) == (2, True), err


def test_a_crash_has_another_status_than_a_failed_requirement(run_cli, monkeypatch):
    monkeypatch.setattr("errfold.tables.table_call.prepare_tables", lambda *_, **__: {}["surprise"])
    assert run_cli("score", *TABLE) == (2, "", "errfold: error: KeyError: 'surprise'\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a shell and /dev/full")
@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_an_unusable_stdout(run_cli, redirection):
    command = f"{shlex.quote(sys.executable)} -m errfold score true.npy pred.npy --metrics mae"
    process = subprocess.run(
        f"{command} {redirection}", shell=True, stderr=subprocess.PIPE, text=True
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("files", ["ab", "ba"])
@pytest.mark.parametrize(
    ("extra", "options"), [("m_b", ["m_*"]), ("m_a-q-90", ["m_a", "--metrics", "pinball"])]
)
def test_a_column_that_only_one_file_has(get_error, kind, files, extra, options):
    frame = pl.DataFrame({"y": [1], "m_a": [2], "m_a-q-10": [1], extra: [3]})
    for name, table in {"a": frame.drop(extra), "b": frame}.items():
        getattr(table, f"write_{kind}")(name)
    assert f"a: unknown column {extra!r}" in get_error(
        "score", *files, "--true", "y", "--pred", *options
    )


def test_patterns_match_csv_headers_with_any_word_separator(get_rows):
    pl.DataFrame({"y": [1], "M A": [2], "m-b": [3], "month": [1], "m-lo-80": [0]}).write_csv("a")
    pl.DataFrame({"y": [1], "m_a": [4], "m_b": [5]}).write_csv("b")
    rows = get_rows("score", "a", "b", "--true", "y", "--pred", "m_*", only="model mae")
    assert rows == [("M A", 2), ("m-b", 3)]


def test_an_extra_positional_argument_is_explained(get_error):
    assert "for another value write --pred b" in get_error("score", *TABLE, "b")
    message = get_error("score", "true.npy", "--format", "csv", "pred.npy")
    assert (
        "'pred.npy' follows --format, which takes no further value: list all the files" in message
    )
    assert "unrecognized arguments: --nope" in get_error("score", *TABLE, "--nope", "b")


@pytest.mark.parametrize(("heading", "column"), [("skill", "mae_skill"), ("p", "mae_p")])
def test_a_requirement_on_a_heading_suggests_the_column(get_error, heading, column):
    options = "--true y --pred a --pred b --metrics mae --baseline a --require".split()
    assert column in get_error("score", "table.parquet", *options, f"{heading}>0")
