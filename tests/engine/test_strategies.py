"""Every strategy gives the exact result, on any number of threads and on any host."""

import dataclasses
import itertools
import math
import os
import threading
import warnings
from functools import partial

import dask.array as da
import numpy as np
import oracle
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.engine import job
from errfold.engine.aggregator import Aggregator
from errfold.errors import BadValueError
from errfold.metrics.plan import build_plan
from errfold.runtime.options import Strategy, override_options
from errfold.tables.table_call import TableArguments, score_table

NAMES = ["bias", "rmse", "smape", "r2", "max_error"]
ON_THREADS = [Strategy.ROW_RANGES, Strategy.AXIS_BLOCKS, Strategy.KEY_RUNS, Strategy.SORTED_KEYS]


def score_rows(strategy, y, p, weights, **options):
    """Score each row of the matrices as a group, with arguments that `strategy` can serve."""
    options |= {"metrics": NAMES}
    if strategy is Strategy.AXIS_BLOCKS:
        arrays, options = (y, p, weights), options | {"axis": 1}
    else:
        rows = np.arange(y.size) // y.shape[1]
        arrays, options = [array.ravel() for array in (y, p, weights)], options | {"by": rows}
    if strategy is Strategy.SORTED_KEYS:
        options["series"] = rows  # a group of one series has that series' scores
    if strategy is Strategy.DASK_BLOCKS:
        arrays = [da.from_array(array, 53) for array in arrays]
    with override_options(strategy=strategy), warnings.catch_warnings(action="ignore"):
        return ef.evaluate(*arrays[:2], sample_weight=arrays[2], **options)


@pytest.mark.parametrize("strategy", [*ON_THREADS, Strategy.DASK_BLOCKS])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(8, 60)),
    threads=st.integers(1, 5),
    seed=st.integers(0, 999),
)
def test_a_strategy_equals_the_oracle(tiny_chunks, pop_strategies, strategy, shape, threads, seed):
    rng = np.random.default_rng(seed)
    y, p = rng.integers(0, 3, (2, *shape)) * rng.normal(size=(2, *shape))
    y[:, :2], weights = [1, 2], rng.random(shape) + 0.1
    y[:, 2:][rng.random(y[:, 2:].shape) < 0.1] = np.nan
    result = score_rows(strategy, y, p, weights, nan_policy="omit", threads=threads, max_indices=9)
    assert pop_strategies()[0] == strategy.value
    for row, is_kept in enumerate(~np.isnan(y)):
        expected = oracle.metrics(y[row, is_kept], p[row, is_kept], weights[row, is_kept])
        assert result.count[row] == is_kept.sum()
        for name in NAMES:
            assert result[name][row] == pytest.approx(expected[name], rel=1e-12, abs=1e-14)
    undefined = np.flatnonzero((y == 0) & (p == 0))
    assert result.undefined["smape"].count == undefined.size
    assert result.undefined["smape"].indices.tolist() == undefined[:9].tolist()


@pytest.mark.parametrize("strategy", [*ON_THREADS, Strategy.DASK_BLOCKS])
def test_a_strategy_reports_the_first_invalid_value(tiny_chunks, rng, strategy):
    y, p, weights = rng.random((3, 20, 50))
    y.flat[[977, 431, 432]] = np.inf
    with pytest.raises(BadValueError) as caught:
        score_rows(strategy, y, p, weights, threads=4)
    assert caught.value.position == 431


@pytest.mark.parametrize("strategy", ON_THREADS)
def test_bits_depend_on_neither_threads_nor_host(tiny_chunks, monkeypatch, rng, strategy):
    arrays = rng.lognormal(0, 5, (3, 7, 900))
    expected = score_rows(strategy, *arrays, threads=1)
    for processor_count, threads in itertools.product((1, 96), (2, 16)):
        monkeypatch.setattr(os, "cpu_count", lambda count=processor_count: count)
        assert score_rows(strategy, *arrays, threads=threads) == expected


@dataclasses.dataclass
class LargestError:
    error: float = 0.0
    index: int = -1
    needs_errors = True

    def collect(self, chunk):
        item = chunk.errors.argmax()
        return LargestError(chunk.errors[item], chunk.map_indices(np.array([item]))[0])

    def merge(self, other, index_offset=0):
        if other.error > self.error:
            self.error, self.index = other.error, other.index + index_offset


@pytest.mark.parametrize("strategy", [*ON_THREADS, Strategy.DASK_BLOCKS])
def test_a_collector_sees_every_error_at_its_index(tiny_chunks, monkeypatch, rng, strategy):
    collector = LargestError()
    monkeypatch.setattr(job, "CallOptions", partial(job.CallOptions, collectors=(collector,)))
    y, p, weights = rng.random((3, 20, 50))
    score_rows(strategy, y, p, weights, threads=3)
    assert collector == LargestError(abs(y - p).max(), abs(y - p).argmax())


def test_a_collector_sees_a_table_once_beside_other_collectors(tiny_chunks, rng):
    y, p = rng.random((2, 1000))
    options = job.CallOptions(threads=2, collectors=(LargestError(),))
    arguments = TableArguments(pl.DataFrame({"y": y, "p": p}), "y", "p")
    score_table(build_plan(["mae", "medae"], worst=3), options, arguments)
    assert options.collectors == (LargestError(abs(y - p).max(), abs(y - p).argmax()),)


@pytest.fixture
def require_16_threads(monkeypatch):
    """Block each thread's first partition until 16 threads have one."""
    barrier, threads, close = threading.Barrier(16, timeout=60), set(), Aggregator.close

    def wait_and_close(aggregator):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            barrier.wait()
        return close(aggregator)

    monkeypatch.setattr(Aggregator, "close", wait_and_close)
    return threads


@pytest.mark.parametrize("strategy", ON_THREADS)
def test_16_threads_all_work(tiny_chunks, require_16_threads, rng, strategy):
    score_rows(strategy, *rng.random((3, 20, 400)), threads=16)
    assert len(require_16_threads) == 16


def test_16_threads_all_read_a_parquet_file(tiny_chunks, require_16_threads, tmp_path):
    frame = pl.DataFrame({"y": np.arange(6400.0), "p": 0.0})
    frame.write_parquet(path := tmp_path / "pairs.parquet", row_group_size=100)
    assert math.isclose(ef.evaluate_table(path, "y", "p", "mae", threads=16)["mae"][0], 3199.5)
    assert len(require_16_threads) == 16
