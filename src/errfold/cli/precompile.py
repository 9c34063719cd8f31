"""`errfold precompile`."""

import argparse
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from errfold.cli.metric_names import parse_metrics
from errfold.grouping import key_kernels, string_kernels
from errfold.grouping.packed_strings import WORD_COUNTS
from errfold.history.history_kernels import get_scan_kernel
from errfold.kernels import cache, compiler
from errfold.kernels.columns import get_columns_kernel
from errfold.kernels.parallel_runs import get_parallel_kernel
from errfold.kernels.rows import get_merge_kernel
from errfold.kernels.runs import get_run_sums_kernel, get_runs_kernel
from errfold.kernels.scatter import get_scatter_kernel
from errfold.kernels.spec import Spec, build_spec
from errfold.metrics.plan import NanPolicy, Plan, build_plan
from errfold.metrics.registry import DEFAULT_METRICS
from errfold.metrics.terms import WIS_PARTS, EventFraction, Summary
from errfold.runtime.arguments import validate_integer
from errfold.runtime.progress import open_progress_bar
from errfold.runtime.threads import resolve_thread_count
from errfold.sources import arrow_kernels, summary_kernels
from errfold.sources.segmented_column import SegmentedColumn, build_kernel_operands

type Task = Callable[[], object]  # compiles one kernel

_DEFAULT_METRIC_LISTS = (",".join(DEFAULT_METRICS), "mase")


def run(options: argparse.Namespace) -> int:
    metric_lists = tuple(options.metrics or _DEFAULT_METRIC_LISTS)
    dtype_names = tuple(options.dtype or ("float32", "float64"))
    arguments = metric_lists, dtype_names, options.nan_policy
    task_count = len(_list_tasks(*arguments))
    process_count = resolve_thread_count(None)
    if options.processes is not None:
        process_count = validate_integer("processes", options.processes, minimum=1)
    directory = cache.create_directory()
    with (
        ProcessPoolExecutor(process_count) as pool,
        open_progress_bar(sys.stderr.isatty(), task_count, "kernels") as advance,
    ):
        for _ in pool.map(functools.partial(_run_task, arguments), range(task_count)):
            if advance:
                advance(1)
    print(directory)
    return 0


def _run_task(arguments: tuple[tuple[str, ...], tuple[str, ...], NanPolicy], index: int) -> None:
    """A task cannot be pickled, so each process lists them all."""
    compiler.is_precompiling = True
    _list_tasks(*arguments)[index]()


@functools.cache
def _list_tasks(
    metric_lists: tuple[str, ...], dtype_names: tuple[str, ...], nan_policy: NanPolicy
) -> list[Task]:
    dtypes = [np.dtype(name) for name in dtype_names]
    tasks: list[Task] = []
    for metric_list in metric_lists:
        plan = build_plan(parse_metrics([metric_list]), nan_policy=nan_policy)
        tasks += _iter_metric_tasks(plan, dtypes)
    for dtype in dtypes:
        tasks.append(functools.partial(arrow_kernels.get_concatenate_kernel, dtype))
        tasks.append(functools.partial(arrow_kernels.get_marking_kernel, dtype))
    tasks += _iter_key_tasks()
    for path in cache.list_sources():
        if path.parent.name != "cuda" and path.stem.endswith("_kernels"):
            importlib.import_module(f"errfold.{path.parent.name}.{path.stem}")
    return tasks + [task for _, task in sorted(compiler.DECLARED_KERNELS.items())]


def _iter_metric_tasks(plan: Plan, dtypes: list[np.dtype[np.generic]]) -> Iterator[Task]:
    for spec in dict.fromkeys(_iter_specs(plan, dtypes)):
        for get_kernel in get_runs_kernel, get_parallel_kernel, get_run_sums_kernel:
            yield functools.partial(get_kernel, spec)
        yield functools.partial(get_scatter_kernel, spec)
        if not spec.segmented:
            yield functools.partial(get_columns_kernel, spec)
    yield functools.partial(get_merge_kernel, plan.layout.slots)
    for dtype in dtypes if plan.needs_distributions else ():
        yield functools.partial(summary_kernels.get_quantiles_kernel, dtype)
        yield functools.partial(summary_kernels.get_members_kernel, dtype)
        if any(source in WIS_PARTS for source in plan.layout.others):
            yield functools.partial(summary_kernels.get_wis_parts_kernel, dtype)


def _iter_specs(plan: Plan, dtypes: list[np.dtype[np.generic]]) -> Iterator[Spec]:
    """Yield each combination of operands that arrays and columns of `dtypes` lead to."""
    errors = np.empty(1) if plan.percentiles else None
    samples = [np.empty(1, dtype) for dtype in dtypes]
    computed = np.empty(1)  # what errfold derives from the input is float64
    predictions = [computed, *samples] if plan.needs_distributions else samples
    for truth, prediction, weights, given in itertools.product(
        samples, predictions, [None, computed, *samples], [computed, *samples]
    ):
        # A quantile or an argument such as the climatology may be read in place.
        others = tuple(
            computed if isinstance(source, Summary | EventFraction) else given
            for source in plan.layout.others
        )
        operands = truth, prediction, weights, None, errors, others
        yield build_spec(plan.layout.program, plan.omissions, operands)
        if others:  # such operands are never read in segments
            continue
        for has_nulls in {False, any(plan.omissions)}:
            spec, _ = build_kernel_operands(
                plan,
                SegmentedColumn.from_array(truth)._replace(has_nulls=has_nulls),
                SegmentedColumn.from_array(prediction),
                None if weights is None else SegmentedColumn.from_array(weights),
                errors=errors,
            )
            yield spec


def _iter_key_tasks() -> Iterator[Task]:
    """Yield the kernels for labels and times of any type. They serve all metrics."""
    for kind, size in itertools.product("iu", (1, 2, 4, 8)):
        dtype = np.dtype(f"{kind}{size}")
        yield functools.partial(key_kernels.get_hash_encode_kernel, dtype, 1)
        yield functools.partial(key_kernels.get_direct_encode_kernel, dtype)
        if kind == "u":
            yield functools.partial(key_kernels.get_changes_kernel, dtype, 1)
    for word_count in WORD_COUNTS[1:]:
        yield functools.partial(key_kernels.get_hash_encode_kernel, np.dtype("i8"), word_count)
        yield functools.partial(key_kernels.get_changes_kernel, np.dtype("u8"), word_count)
    for dtype in np.dtype(np.int32), np.dtype(np.int64), np.dtype(string_kernels.VIEWS):
        yield functools.partial(string_kernels.get_string_runs_kernel, dtype)
        for word_count in WORD_COUNTS:
            yield functools.partial(string_kernels.get_pack_kernel, dtype, word_count)
    for name in "int32", "int64", "float64":
        yield functools.partial(get_scan_kernel, np.dtype(name))
