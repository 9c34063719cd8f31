import json

import numpy as np
import polars as pl
import pytest

from errfold.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run the command in a temporary directory. Return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    np.save("true.npy", [[0.0, 10], [4, 4]])
    np.save("pred.npy", [[0.0, 30], [4, 4]])
    columns = {"shop": ["=1+1", "b", "b"], "y": [1, 2, 4], "a": [2, 2, 4], "b": [1, 3, 8]}
    pl.DataFrame(columns).write_parquet("table.parquet")

    def call_command(*arguments):
        try:
            status = main(arguments)
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return call_command


@pytest.fixture
def get_rows(run_cli):
    """Run a command that must succeed. Return its rows, or `only` some columns of each."""

    def call_command(*arguments, only=""):
        status, out, err = run_cli(*arguments, "--format", "json")
        assert status == 0, err
        records = json.loads(out)
        return [tuple(row[name] for name in only.split()) for row in records] if only else records

    return call_command


@pytest.fixture
def get_error(run_cli):
    """Run a command that must fail with one error line and no result. Return that line."""

    def call_command(*arguments):
        status, out, err = run_cli(*arguments)
        assert (status, out, err.count("errfold: error: ")) == (2, "", 1), err
        return err

    return call_command
