"""Whole processes, from the interpreter's start to its exit."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from agreement import attach_converter
from data import generate_pairs, generate_panel_keys, scale_size

from workloads.backtests import MODELS, Backtest
from workloads.base import Workload
from workloads.table_files import TableFile

SCRIPTS = Path(__file__).parent.parent / "scripts"


def run_python(*arguments, **variables):
    """Return the standard output of Python, run with additional environment `variables`."""
    # Without bytecode files, the time would mostly be that of Python's own compiler.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def parse_numbers(output):
    return [float(word) for word in output.split()]


class Process(Workload):
    """Runs the files in `scripts` on `paths`. Each prints its scores."""

    paths = ()
    is_cached = True

    def prepare_script(self, name, has_empty_cache=False):
        def run_script():
            variables = {}
            if has_empty_cache:
                variables["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=self.directory)
            return run_python(SCRIPTS / f"{name}.py", *self.paths, **variables)

        return attach_converter(run_script, parse_numbers)

    def prepare_command(self, flags, convert):
        arguments = ["-m", "errfold", "score", *self.paths, *flags.split(), "--format=csv"]
        call = functools.partial(run_python, *arguments)
        return attach_converter(call, lambda output: convert(pl.read_csv(output)))

    def prepare_numba_script(self):
        return self.prepare_script("trivial_numba", not self.is_cached)


class MappedPairsProcess(Process):
    """The default metrics on two .npy files."""

    def __init__(self, size, is_cached=True, uses_command=False):
        self.paths = [self.directory / "y.npy", self.directory / "p.npy"]
        for path, array in zip(self.paths, generate_pairs(scale_size(size)), strict=True):
            np.save(path, array)
        os.sync()
        self.is_cached, self.uses_command = is_cached, uses_command

    def prepare_errfold(self, **options):
        if self.uses_command:
            return self.prepare_command("", lambda frame: frame)
        return self.prepare_script("errfold_arrays", not self.is_cached)

    def prepare_numpy_script(self):
        return self.prepare_script("numpy_arrays")


class BacktestProcess(Process):
    """MASE, RMSE and SMAPE of three models, from a Parquet file and that of its history."""

    def __init__(self, series_count, day_count, is_cached=True):
        backtest = Backtest(series_count, day_count)
        self.paths = [self.directory / "forecasts.parquet", self.directory / "history.parquet"]
        backtest.forecasts.write_parquet(self.paths[0])
        backtest.history.write_parquet(self.paths[1])
        os.sync()
        self.is_cached = is_cached

    def prepare_errfold(self, **options):
        return self.prepare_script("errfold_backtest", not self.is_cached)

    def prepare_polars_script(self):
        return self.prepare_script("polars_backtest")


class GateProcess(Process):
    """`errfold score` with a paired test on a Parquet file. The peer computes only the scores."""

    def __init__(self, series_count, day_count):
        rng = np.random.default_rng(0)
        keys = generate_panel_keys(scale_size(series_count, minimum=20), day_count)
        truth = rng.poisson(20, len(keys)) * 1.0
        predictions = {model: truth + rng.normal(size=len(keys)) for model in MODELS[:2]}
        self.paths = [self.directory / "forecasts.parquet"]
        keys.with_columns(y=truth, **predictions).write_parquet(self.paths[0])
        os.sync()

    def prepare_errfold(self, **options):
        flags = "--true y --pred ets --pred lgbm --metrics mae --series unique_id --baseline ets"
        return self.prepare_command(flags, lambda frame: frame["mae"].to_list())

    def prepare_polars_script(self):
        return self.prepare_script("polars_gate")


class Command(TableFile):
    """`errfold score` on a CSV file, by `id`."""

    def __init__(self, row_count):
        super().__init__(row_count, "csv")

    def prepare_errfold(self, **options):
        flags = "--true y --pred p --by id --format csv".split()
        flags += [f"--{name}={value}" for name, value in options.items()]
        call = functools.partial(run_python, "-m", "errfold", "score", self.path, *flags)
        return attach_converter(call, pl.read_csv)

    def prepare_pandas(self):
        call = functools.partial(run_python, SCRIPTS / "pandas_groups.py", self.path)
        return attach_converter(call, pl.read_csv)
