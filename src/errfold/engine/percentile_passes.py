"""Exact percentiles in bounded memory, by passes that narrow the range around each rank."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from errfold.engine.axes import get_kept_axes
from errfold.engine.job import Job
from errfold.engine.percentile_selection import select_buffered_errors
from errfold.engine.source import Source
from errfold.errors import InputError
from errfold.kernels.loading import is_loadable
from errfold.kernels.spec import ABS_ERROR, OMITTED, ROW_COUNT
from errfold.metrics.finalize import ErrorSelector
from errfold.metrics.plan import Plan
from errfold.percentiles.windows import FULL_RANGE, Window, WindowCount, estimate_bounds
from errfold.runtime.options import OPTIONS
from errfold.sources.batch import Batch
from errfold.state.aggregation import AggregationState

ErrorRange = tuple[int, int, int]  # a model, and the bits of the minimum and the maximum error
Aggregate = Callable[[Job], AggregationState]

_SAMPLED_SIZES = range(1 << 15, 1 << 29)  # above these, the errors in a range would not be held


def aggregate_with_percentiles(
    job: Job, source: Source, aggregate: Aggregate
) -> tuple[AggregationState, ErrorSelector | None]:
    """Make the first pass. Also return a function that finds exact ranks by further passes.

    Weights, several groups and a source that can be read only once need all errors in memory.
    """
    if not job.plan.exact:
        return aggregate(job), None
    batch, model_count = source.batch, source.model_count
    has_groups = source.grouping.column_count or (
        batch and get_kept_axes(job.plan, len(batch.shape))
    )
    if has_groups or source.has_weights or not source.is_rereadable:
        state = aggregate(job._replace(buffers_errors=True))
        return state, functools.partial(select_buffered_errors, job.threads)
    ranges = [] if batch is None or batch.forecasts else _estimate_ranges(job.plan, batch)
    capacity = OPTIONS.max_buffered_errors
    if not ranges and (source.row_count or 0) * model_count > capacity:
        capacity = 0
    ranges = ranges or [(model, *FULL_RANGE) for model in range(model_count)]
    state = aggregate(job._replace(collectors=(*job.collectors, *_build_windows(ranges, capacity))))
    return state, functools.partial(_narrow_ranks, job, aggregate)


def _build_windows(ranges: Iterable[ErrorRange], capacity: int) -> tuple[WindowCount, ...]:
    distinct = sorted(set(ranges))
    bin_bits = max(min(16, 20 - len(distinct).bit_length()), 8)
    return tuple(
        WindowCount(Window(*bounds, capacity // len(distinct), bin_bits)) for bounds in distinct
    )


def _pop_windows(state: AggregationState) -> list[WindowCount]:
    windows = [collector for collector in state.collectors if isinstance(collector, WindowCount)]
    state.collectors = state.collectors[: len(state.collectors) - len(windows)]
    return windows


def _narrow_ranks(
    job: Job, aggregate: Aggregate, state: AggregationState, ranks: NDArray[np.int64]
) -> NDArray[np.float64]:
    pair_counts = state.sums[:, ROW_COUNT] - state.sums[:, OMITTED]
    bounds = np.empty((*ranks.shape, 2), np.int64)
    bounds[:] = FULL_RANGE
    bounds[pair_counts == 0] = 0
    counts = _pop_windows(state)
    while True:
        while counts:
            count = counts.pop()
            model = count.window.model
            for rank, known in zip(ranks[model].tolist(), bounds[model], strict=True):
                if known[0] < known[1]:
                    low, high = count.get_bounds(rank)
                    known[:] = max(known[0], low), min(known[1], high)
        unresolved = np.argwhere(bounds[..., 0] < bounds[..., 1]).tolist()
        if not unresolved:
            return bounds[..., 0].copy().view(np.float64)
        ranges = [
            (model, bounds.item(model, index, 0), bounds.item(model, index, 1))
            for model, index in unresolved
        ]
        repeated = aggregate(
            job._replace(collectors=_build_windows(ranges, OPTIONS.max_buffered_errors))
        )
        before, after = state.sums[:, : ABS_ERROR + 1], repeated.sums[:, : ABS_ERROR + 1]
        if not np.allclose(before, after, rtol=1e-13, atol=0, equal_nan=True):
            raise InputError("the input changed between two passes of an exact percentile")
        counts = _pop_windows(repeated)


def _estimate_ranges(plan: Plan, batch: Batch) -> list[ErrorRange]:
    """Estimate a range around each percentile from a random sample. A miss costs two passes."""
    arrays = [operand.data for operand in (batch.truth, *batch.predictions)]
    are_in_memory = all(
        isinstance(array, np.ndarray) and is_loadable(array.dtype) for array in arrays
    )
    if batch.size not in _SAMPLED_SIZES or not are_in_memory:
        return []
    size = min(int(batch.size ** (2 / 3) / 3), OPTIONS.max_percentile_pass_sample)
    indices = np.unravel_index(np.random.default_rng(0).integers(0, batch.size, size), batch.shape)
    truth, *predictions = (
        np.ma.resize(array, size) if array.size == 1 else array.reshape(batch.shape)[indices]
        for array in arrays
    )
    ranges: list[ErrorRange] = []
    for model, prediction in enumerate(predictions):
        with np.errstate(all="ignore"):
            errors = np.ma.filled(abs(np.subtract(truth, prediction, dtype=np.float64)), np.nan)
        sample = np.sort(errors[~np.isnan(errors)]).view(np.int64)
        for fraction in sorted(metric.fraction for metric in plan.exact):
            low, high = estimate_bounds(sample, fraction)
            if ranges and ranges[-1][0] == model and ranges[-1][2] >= low:
                _, previous_low, previous_high = ranges.pop()
                low, high = min(low, previous_low), max(high, previous_high)
            ranges.append((model, low, high))
    return ranges
