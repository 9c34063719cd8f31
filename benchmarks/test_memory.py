"""Peak memory, with each figure measured in a new process."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from data import scale_size
from workloads.processes import run_python
from workloads.reports import MappedReport
from workloads.stored_arrays import ChunkedStore
from workloads.table_files import TableFile
from workloads.verification import StoredForecast

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

M = 1_000_000
PRELUDE = """
import re, tracemalloc, warnings
import numpy as np
import errfold as ef

warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
FIVE = ["bias", "mae", "rmse", "smape", "wrmse_closest"]

def get_peak_rss():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""


def run_script(*lines):
    """Return the megabytes that the script prints on its second run: the first may compile."""
    script = PRELUDE + "\n".join(lines)
    run_python("-c", script)
    return float(run_python("-c", script))


def measure_allocation(size, call):
    return run_script(
        f"y, p = rng.random((2, {scale_size(size)}))",
        f"{call}; tracemalloc.start(); {call}",
        "print(tracemalloc.get_traced_memory()[1] / 2**20)",
    )


def measure_rss_growth(setup, call):
    return run_script(setup, "before = get_peak_rss()", call, "print(get_peak_rss() - before)")


def measure_groups(size, threads=None):
    setup = (
        f"y, p = rng.random((2, {scale_size(size)}))\n"
        f"by = rng.integers(0, {scale_size(M)}, y.size)\n"
        "ef.evaluate(y[:9], p[:9], by=by[:9])"
    )
    return measure_rss_growth(setup, f"ef.evaluate(y, p, by=by, threads={threads})")


def measure_paths(size, call, trailing_shape=()):
    """Warm up with `call` on files of 10 rows, then measure it on files of `size` rows."""
    with tempfile.TemporaryDirectory() as directory:
        calls = []
        for row_count in (10, scale_size(size)):
            y_path, p_path = f"{directory}/y{row_count}.npy", f"{directory}/p{row_count}.npy"
            # The files are sparse, so they use no disk space.
            np.lib.format.open_memmap(y_path, "w+", float, (row_count,))
            np.lib.format.open_memmap(p_path, "w+", float, (row_count, *trailing_shape))
            calls.append(call.format(y=repr(y_path), p=repr(p_path)))
        return measure_rss_growth(*calls)


def measure_peak_rss(size, file_format):
    if file_format == "dask":
        array = f"da.random.default_rng(0).random({scale_size(size)}, chunks={2 * M})"
        script = f"import dask.array as da; y = {array}; ef.evaluate(y, y + 1)"
    elif file_format == "forecast":  # `size` is the number of starts
        workload = StoredForecast(size)
        script = (
            f"y, p, c = {[str(path) for path in workload.paths]}\n"
            "ef.evaluate(y, p, ['rmse', 'acc', 'csi_0.5'], climatology=c, by='lead')"
        )
    elif file_format in ("zarr", "hdf5"):
        workload = ChunkedStore(size, file_format)
        module, function = ("zarr", "open_group") if file_format == "zarr" else ("h5py", "File")
        group = f"{module}.{function}({str(workload.path)!r}, mode='r')"
        script = f"import {module}; group = {group}; ef.evaluate(group['y'], group['p'])"
    else:
        workload = TableFile(size, file_format)
        script = f"ef.evaluate_table({str(workload.path)!r}, 'y', 'p', by='id')"
    return run_script(script, "print(get_peak_rss())")


def measure_report(size):
    """The maps are read beforehand, so that their pages do not count. Imports do."""
    workload = MappedReport(size)
    paths = [str(path) for path in workload.paths]
    setup = (
        f"y, p, segment, day = arrays = [np.load(path, 'r') for path in {paths}]\n"
        "[array.max() for array in arrays]"
    )
    call = "ef.build_report(y, p, by={'segment': segment, 'day': day})"
    megabytes = measure_rss_growth(setup, f"{call}.save({str(workload.report_path)!r})")
    assert workload.report_path.stat().st_size < 2e6
    return megabytes


def measure_rss_ratio(size, file_format):
    return measure_peak_rss(size, file_format) / measure_peak_rss(size // 10, file_format)


@dataclass(frozen=True)
class MemoryCase:
    title: str
    measure: Callable[[], float]
    unit: str
    limit: float | None = None


ALLOCATED, RSS_GROWTH = "MB allocated", "MB added to peak RSS"
RSS_RATIO = "times the peak RSS for a tenth of the input"
QUANTILES_CALL = (
    "ef.evaluate({y}, ef.Quantiles({p}, np.arange(1, 10) / 10), ['wis', 'coverage_80'])"
)

MEMORY_CASES = [
    MemoryCase(
        "five metrics, 200M",
        partial(measure_allocation, 200 * M, "ef.evaluate(y, p, FIVE)"),
        ALLOCATED,
        64,
    ),
    MemoryCase(
        "five metrics, 100M, strided",
        partial(measure_allocation, 200 * M, "ef.evaluate(y[::2], p[::2], FIVE)"),
        ALLOCATED,
        64,
    ),
    MemoryCase("medae, 20M", partial(measure_allocation, 20 * M, "ef.medae(y, p)"), ALLOCATED, 128),
    MemoryCase(
        "medae, 200M", partial(measure_allocation, 200 * M, "ef.medae(y, p)"), ALLOCATED, 128
    ),
    MemoryCase("20M in 1M groups", partial(measure_groups, 20 * M), RSS_GROWTH),
    MemoryCase("20M in 1M groups, threads=16", partial(measure_groups, 20 * M, 16), RSS_GROWTH),
    MemoryCase("80M in 1M groups", partial(measure_groups, 80 * M), RSS_GROWTH),
    MemoryCase(
        "five metrics, 500M, .npy paths",
        partial(measure_paths, 500 * M, "ef.evaluate({y}, {p}, FIVE)"),
        RSS_GROWTH,
        64,
    ),
    MemoryCase(
        "quantiles, 5M x 9, .npy paths",
        partial(measure_paths, 5 * M, QUANTILES_CALL, (9,)),
        RSS_GROWTH,
        64,
    ),
    MemoryCase(
        "quantiles, 50M x 9, .npy paths",
        partial(measure_paths, 50 * M, QUANTILES_CALL, (9,)),
        RSS_GROWTH,
        64,
    ),
    MemoryCase("a report on 50M mapped pairs", partial(measure_report, 50 * M), RSS_GROWTH, 400),
    MemoryCase("Parquet, 20M", partial(measure_rss_ratio, 20 * M, "snappy"), RSS_RATIO, 1.3),
    MemoryCase("CSV, 20M", partial(measure_rss_ratio, 20 * M, "csv"), RSS_RATIO, 1.3),
    MemoryCase("Zarr, 100M", partial(measure_rss_ratio, 100 * M, "zarr"), RSS_RATIO, 1.3),
    MemoryCase("ACC, 1 GB of Zarr", partial(measure_rss_ratio, 430, "forecast"), RSS_RATIO, 1.3),
    MemoryCase("HDF5, 100M", partial(measure_rss_ratio, 100 * M, "hdf5"), RSS_RATIO, 1.3),
    MemoryCase("Dask, 500M", partial(measure_rss_ratio, 500 * M, "dask"), RSS_RATIO, 1.3),
]


@pytest.mark.parametrize("case", MEMORY_CASES, ids=lambda case: f"Memory: {case.title}")
def test_memory(benchmark, case):
    value = benchmark.pedantic(case.measure)
    benchmark.extra_info.update(section="memory", title=case.title, values={"errfold": value})
    assert case.limit is None or value <= case.limit
