"""The cases: each has a title, a workload, contenders and optionally a goal."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from data import DEFAULT_METRICS, FIVE_METRICS
from workloads.arrays import (
    AccumulatorUpdate,
    Arrays,
    CustomMetric,
    Lists,
    MetricFunction,
    SeveralModels,
    SklearnFunction,
)
from workloads.backtests import Backtest, JoinedActuals, LongTable
from workloads.base import Workload
from workloads.bins import BinnedArrays
from workloads.distributions import EnsembleForecasts, QuantileForecasts
from workloads.grids import EnsembleGrid, ValidTimeGrid
from workloads.groups import GroupedArrays, GroupedFrame, PandasFrame
from workloads.hierarchies import M5Hierarchy
from workloads.panels import ByHorizon, Panel
from workloads.processes import BacktestProcess, Command, GateProcess, MappedPairsProcess
from workloads.reports import MappedReport
from workloads.stored_arrays import (
    ChunkedStore,
    DaskArrays,
    FilePaths,
    MappedChunks,
    MappedFiles,
    MappedSlices,
)
from workloads.table_files import TableFile
from workloads.uncertainty import PooledIntervals, SeriesIntervals
from workloads.verification import EnsembleEvents, StoredForecast
from workloads.worst_pairs import WorstPairs

M = 1_000_000
NUMPY = ("numpy", "chunked_numpy", "threaded_numpy")
JAX = ("jax", "fused_jax")
POLARS = ("polars", "polars_in_memory")
ENGINES = (*POLARS, "duckdb")
FILE_ENGINES = ("polars", "duckdb")
ARRAY_CONTENDERS = ("read_floor", "numba_loop", *NUMPY, *JAX, *ENGINES)
MAPPED_CONTENDERS = ("in_memory", "numba_loop", "chunked_numpy", "threaded_numpy")


@dataclass(frozen=True)
class Goal:
    """errfold's maximum time: a multiple of the fastest of `contenders`, or else in seconds."""

    limit: float
    contenders: tuple[str, ...] = ()

    def compute_max_seconds(self, seconds):
        return self.limit * min((seconds[name] for name in self.contenders), default=1)


@dataclass(frozen=True)
class Case:
    title: str
    create_workload: Callable[[], Workload]
    contenders: tuple[str, ...]
    goal: Goal | None = None


TWICE_AS_FAST_AS_NUMPY = Goal(0.5, ("numpy",))
SMALL_CALL = Goal(150e-6)

CHARTED_CASE = Case(
    "Arrays: five metrics, 30M", partial(Arrays, FIVE_METRICS, 30 * M), ARRAY_CONTENDERS
)

CASES = [
    Case("Arrays: five metrics, 100,000", partial(Arrays, FIVE_METRICS, 100_000), ARRAY_CONTENDERS),
    Case("Arrays: five metrics, 1M", partial(Arrays, FIVE_METRICS, M), ARRAY_CONTENDERS),
    Case(
        "Arrays: five metrics, 100M",
        partial(Arrays, FIVE_METRICS, 100 * M),
        ("read_floor", *NUMPY, *JAX, *POLARS),
    ),
    CHARTED_CASE,
    Case(
        "Arrays: five metrics, 30M float32",
        partial(Arrays, FIVE_METRICS, 30 * M, dtype="float32"),
        ("numba_loop",),
    ),
    Case(
        "Arrays: rmse, 30M",
        partial(MetricFunction, "rmse", 30 * M),
        ("read_floor", "numba_loop", *NUMPY, "sklearn"),
    ),
    Case(
        "Arrays: rmse, 10M, NaN omitted",
        partial(MetricFunction, "rmse", 10 * M, omit_nan=True),
        ("read_floor", *NUMPY, *JAX, *POLARS),
    ),
    Case("Arrays: rmsle, 20M", partial(Arrays, ("rmsle",), 20 * M), ("read_floor", "jax")),
    Case(
        "Arrays: custom metric with a logarithm, 20M",
        partial(CustomMetric, 20 * M),
        ("read_floor", "jax"),
    ),
    Case(
        "Arrays: medae, 20M",
        partial(MetricFunction, "medae", 20 * M),
        ("numpy", "sklearn", *POLARS),
    ),
    Case(
        "Arrays: worst 100 of 30M",
        partial(WorstPairs, 100, 30 * M),
        ("scores_only", "chunked_numpy"),
        Goal(1.15, ("scores_only",)),
    ),
    Case(
        "Arrays: worst 100 of 30M, rising errors",
        partial(WorstPairs, 100, 30 * M, errors_rise=True),
        ("scores_only", "chunked_numpy"),
        Goal(2.0, ("scores_only",)),
    ),
    Case(
        "Arrays: a report on 50M mapped pairs, two keys",
        partial(MappedReport, 50 * M),
        ("chunked_numpy",),
        Goal(0.5, ("chunked_numpy",)),
    ),
    Case("Arrays: Python lists, 700,000", partial(Lists, 700_000), ("numpy",)),
    Case(
        "Small calls: rmse, 20",
        partial(MetricFunction, "rmse", 20),
        ("numpy", "numba_loop"),
        TWICE_AS_FAST_AS_NUMPY,
    ),
    Case(
        "Small calls: update, 256",
        partial(AccumulatorUpdate, 256),
        ("numpy",),
        TWICE_AS_FAST_AS_NUMPY,
    ),
    Case("Small calls: r2_score, 100", partial(SklearnFunction, "r2", 100), ("sklearn",)),
    Case(
        "Small calls: 300 x 10, axis 1",
        partial(Arrays, DEFAULT_METRICS, 300, 10, axis=1),
        ("numpy",),
        SMALL_CALL,
    ),
    Case("Small calls: 5 models, 3,000", partial(SeveralModels, 3000, 5), ("numpy",), SMALL_CALL),
    Case(
        "Small calls: quantiles, 28 x 9 levels",
        partial(QuantileForecasts, 28, 9, axis=1),
        ("numpy",),
        SMALL_CALL,
    ),
    Case(
        "Small calls: CRPS, 15 x 51 members",
        partial(EnsembleForecasts, 15, 51),
        ("chunked_numpy",),
        SMALL_CALL,
    ),
    Case("Small calls: pandas frame, 3,000", partial(PandasFrame, 3000), ("pandas",)),
    Case("Axes: 1M x 18, axis 0", partial(Arrays, DEFAULT_METRICS, M, 18, axis=0), NUMPY),
    Case("Axes: 1M x 18, axis 1", partial(Arrays, DEFAULT_METRICS, M, 18, axis=1), NUMPY),
    Case(
        "Axes: 10M x 2, axis 1",
        partial(Arrays, DEFAULT_METRICS, 10 * M, 2, axis=1),
        ("read_floor", *NUMPY, *JAX),
    ),
    Case(
        "Axes: rmse, 200 x 250 x 200, axis 1",
        partial(MetricFunction, "rmse", 200, 250, 200, axis=1),
        ("read_floor", *NUMPY, *JAX),
    ),
    Case(
        "Axes: medae, 500,000 x 18, axis 1",
        partial(Arrays, ("medae",), 500_000, 18, axis=1),
        ("read_floor", "numpy"),
    ),
    Case("Groups: 20M in 100, shuffled", partial(GroupedArrays, 20 * M, 100), ENGINES),
    Case(
        "Groups: 20M in 100, shuffled strings",
        partial(GroupedArrays, 20 * M, 100, "strings"),
        ENGINES,
    ),
    Case(
        "Groups: 20M in 100,000, sorted", partial(GroupedArrays, 20 * M, 100_000, "sorted"), ENGINES
    ),
    Case(
        "Groups: 20M in 4 bins",
        partial(BinnedArrays, 20 * M, 3),
        ("integer_labels", "numpy"),
        Goal(1.5, ("integer_labels",)),
    ),
    Case(
        "Groups: 20M in 100 bins",
        partial(BinnedArrays, 20 * M, 99),
        ("integer_labels", "numpy"),
        Goal(1.5, ("integer_labels",)),
    ),
    Case("Groups: 20M in 100,000, shuffled", partial(GroupedArrays, 20 * M, 100_000), ENGINES),
    Case(
        "Groups: 6M in 4M of one or two rows",
        partial(GroupedArrays, 6 * M, 4 * M, "short runs"),
        ENGINES,
    ),
    Case(
        "Groups: 10M in 1,000, 3 models, Polars frame",
        partial(GroupedFrame, 10 * M, 1000, models=("p", "q", "r")),
        (*ENGINES, "utilsforecast"),
    ),
    Case("Panels: by integer id", partial(Panel, by=["id"], integer_ids=True), ENGINES),
    Case("Panels: by string id", partial(Panel, by=["id"]), ENGINES),
    Case(
        "Panels: by string id, rows shuffled", partial(Panel, by=["id"], order="shuffled"), ENGINES
    ),
    Case(
        "Panels: by string id, Parquet", partial(Panel, by=["id"], source="Parquet"), FILE_ENGINES
    ),
    Case("Panels: by store and item", partial(Panel, by=["store", "item"]), ENGINES),
    Case(
        "Panels: mean over unordered series, pandas",
        partial(Panel, series=["id"], order="unordered", source="pandas"),
        ENGINES,
    ),
    Case(
        "Backtests: MASE and RMSSE, 21M rows of history",
        partial(Backtest, 30_000, 700),
        (*POLARS, "utilsforecast"),
        Goal(0.2, POLARS),
    ),
    Case(
        "Backtests: MASE and RMSSE, 365,000 rows, pandas",
        partial(Backtest, 1000, 365, use_pandas=True),
        POLARS,
    ),
    Case(
        "Backtests: RMSSE at M5's twelve levels, a tenth of its items",
        partial(M5Hierarchy, 305, 1941),
        ("polars",),
        Goal(0.5, ("polars",)),
    ),
    Case("Backtests: by horizon, 168,000 rows in date order", partial(ByHorizon, 2000, 3), POLARS),
    Case("Backtests: join with actuals, 20M, Parquet", partial(JoinedActuals, 20 * M), ("polars",)),
    Case("Backtests: long form, 20M, Parquet", partial(LongTable, 20 * M), ("polars",)),
    Case("Files: five metrics, 30M, memory maps", partial(MappedFiles, 30 * M), MAPPED_CONTENDERS),
    Case(
        "Files: five metrics, 30M, .npy paths",
        partial(FilePaths, 30 * M),
        MAPPED_CONTENDERS,
        Goal(1.8, ("in_memory",)),
    ),
    Case(
        "Files: update, 50M in mapped slices of 10,000",
        partial(MappedSlices, 50 * M, 10_000),
        ("one_thread",),
    ),
    Case(
        "Files: evaluate_chunks, 50M in mapped slices of 1M",
        partial(MappedChunks, 50 * M, M),
        ("in_memory",),
    ),
    Case(
        "Files: Zarr, 30M", partial(ChunkedStore, 30 * M, "zarr"), ("serial_read", "threaded_read")
    ),
    Case(
        "Files: HDF5, 30M", partial(ChunkedStore, 30 * M, "hdf5"), ("serial_read", "threaded_read")
    ),
    Case("Files: Parquet (Snappy), 20M", partial(TableFile, 20 * M, "snappy"), FILE_ENGINES),
    Case(
        "Files: Parquet (Zstandard), 20M in 1,000 groups",
        partial(TableFile, 20 * M, "zstd", by=["id"]),
        FILE_ENGINES,
    ),
    Case("Files: CSV, 5M", partial(TableFile, 5 * M, "csv"), FILE_ENGINES, Goal(1.5, ("polars",))),
    Case("Dask: arrays, 100M", partial(DaskArrays, 100 * M), ("dask_array", "dask_blocks")),
    Case(
        "Quantiles: pinball, WQL and coverages, 5M x 9 levels",
        partial(QuantileForecasts, 5 * M, 9, axis=1),
        ("read_floor", "jax"),
    ),
    Case(
        "Quantiles: pinball, 99 levels x 1M",
        partial(QuantileForecasts, M, 99, axis=0, metrics=["pinball"]),
        ("scoringrules",),
    ),
    Case(
        "Ensembles: CRPS, 1M x 50 members",
        partial(EnsembleForecasts, M, 50),
        ("chunked_numpy", "threaded_numpy", "properscoring", "scoringrules"),
    ),
    Case(
        "Grids: weighted RMSE by lead, 125M",
        partial(EnsembleGrid, ["lead"]),
        ("scores", "xskillscore"),
    ),
    Case("Grids: weighted RMSE as a map, 125M", partial(EnsembleGrid, ["lat", "lon"]), ("scores",)),
    Case(
        "Grids: weighted RMSE by lead, 58M, paired by valid_time",
        partial(ValidTimeGrid, 200),
        ("paired_arrays", "scores"),
        Goal(1.5, ("paired_arrays",)),
    ),
    Case(
        "Verification: RMSE, ACC and two thresholds by lead, 1 GB of Zarr",
        partial(StoredForecast, 430),
        ("scores",),
        Goal(0.2, ("scores",)),
    ),
    Case(
        "Verification: Brier score and rank histogram, 1M x 50 members",
        partial(EnsembleEvents, M, 50),
        ("scores", "xskillscore"),
        Goal(0.25, ("scores", "xskillscore")),
    ),
    Case(
        "Confidence: 2 models, 20M",
        partial(PooledIntervals, 20 * M),
        ("scores_only",),
        Goal(1.25, ("scores_only",)),
    ),
    Case("Confidence: 3 models over series, 1M", partial(SeriesIntervals, M), ("pandas", *POLARS)),
    Case(
        "Processes: script, 5M mapped",
        partial(MappedPairsProcess, 5 * M),
        ("numpy_script",),
        Goal(1.3, ("numpy_script",)),
    ),
    Case(
        "Processes: errfold score, 5M in .npy files",
        partial(MappedPairsProcess, 5 * M, uses_command=True),
        ("numpy_script",),
        Goal(1.3, ("numpy_script",)),
    ),
    Case(
        "Processes: script, 100M mapped",
        partial(MappedPairsProcess, 100 * M),
        ("numpy_script",),
        Goal(0.25, ("numpy_script",)),
    ),
    Case(
        "Processes: MASE from Parquet, 2,000 x 700 days",
        partial(BacktestProcess, 2000, 700),
        ("polars_script",),
        Goal(1.6, ("polars_script",)),
    ),
    Case(
        "Processes: errfold score with a p-value, Parquet, 126,000",
        partial(GateProcess, 4500, 28),
        ("polars_script",),
        Goal(1.6, ("polars_script",)),
    ),
    Case(
        "Processes: script, 5M mapped, empty cache",
        partial(MappedPairsProcess, 5 * M, is_cached=False),
        ("numpy_script", "numba_script"),
        Goal(2, ("numba_script",)),
    ),
    Case(
        "Processes: MASE from Parquet, empty cache",
        partial(BacktestProcess, 2000, 700, is_cached=False),
        ("polars_script", "numba_script"),
        Goal(5, ("numba_script",)),
    ),
    Case("Processes: errfold score, CSV, 5M in 1,000 groups", partial(Command, 5 * M), ("pandas",)),
]


def select_cases(pattern):
    return [case for case in CASES if re.search(pattern, case.title)]
