"""Percentiles of errors that are all in memory: of one vector, per group, and weighted."""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from errfold.metrics.definition import Percentile
from errfold.percentiles import selection_kernels as selection
from errfold.percentiles.windows import Window, WindowCount, estimate_bounds
from errfold.runtime.options import OPTIONS
from errfold.runtime.threads import parallel_map
from errfold.state.aggregation import AggregationState, BufferedErrors


def select_buffered_errors(
    threads: int, state: AggregationState, ranks: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the errors at each state row's `ranks`, or its lower and upper weighted median."""
    errors, weights, offsets = _sort_by_state_row(state.buffered_errors, state.row_count, threads)
    values = np.zeros(ranks.shape, np.int64)
    first_rows = np.searchsorted(
        offsets, np.arange(0, offsets[-1], OPTIONS.errors_per_selection_task)
    ).tolist()
    row_ranges = list(itertools.pairwise(sorted({*first_rows, state.row_count})))

    def select_range(index: int, _: Callable[[], bool]) -> None:
        start, stop = row_ranges[index]
        bounds = offsets[start : stop + 1]
        if not weights.size:
            selection.select_ranks(errors, bounds, ranks[start:stop], values[start:stop])
        else:
            limbs = np.empty(selection.LIMB_COUNT, np.int64)
            selection.select_weighted_medians(errors, weights, bounds, limbs, values[start:stop])

    parallel_map(select_range, len(row_ranges), threads)
    return values.view(np.float64)


def compute_vector_percentiles(
    metrics: list[Percentile], errors: NDArray[np.float64], omitted_count: int
) -> dict[str, float]:
    """Return the percentiles of `errors`, which it reorders. Omitted pairs' errors sort first."""
    count = len(errors) - omitted_count
    values = {}
    for metric in metrics:
        lower, upper = map(int, metric.compute_ranks(count))
        selected = None
        if count >= OPTIONS.min_errors_to_sample:
            selected = _select_in_window(errors, metric.fraction, lower, upper)
        if selected is None:
            lower += omitted_count
            upper += omitted_count
            errors.partition(lower)
            if upper > lower:
                errors[upper:].partition(0)
            selected = [errors.item(lower), errors.item(upper)]
        values[metric.name] = float(metric.interpolate(selected[0], selected[1], count))
    return values


def _select_in_window(
    errors: NDArray[np.float64], fraction: float, *ranks: int
) -> list[float] | None:
    """Select `ranks` within a window estimated from a sample. Return None if it misses one."""
    sample = np.sort(errors[:: errors.size // OPTIONS.selection_sample_errors | 1].view(np.int64))
    sample = sample[sample.searchsorted(0) :]  # omitted pairs have negative errors
    window = Window(0, *estimate_bounds(sample, fraction), errors.size, 0)
    counts = WindowCount.from_errors(window, errors)
    bounds = [counts.get_bounds(rank) for rank in ranks]
    if any(low < high for low, high in bounds):
        return None
    return np.array([low for low, _ in bounds]).view(np.float64).tolist()


def _sort_by_state_row(
    chunks: list[BufferedErrors], row_count: int, threads: int
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
    """Counting sort. Return the errors, the weights and the offset of each state row."""
    partition_count = min(threads, len(chunks), OPTIONS.max_sort_partitions)
    counts = np.zeros((partition_count, row_count), np.int64)

    def count_partition(index: int, _: Callable[[], bool]) -> None:
        for chunk in chunks[index::partition_count]:
            selection.count_by_group(chunk.errors, chunk.rows, counts[index])

    parallel_map(count_partition, partition_count, threads)
    offsets = np.concatenate([[0], counts.sum(axis=0).cumsum()])
    cursors = offsets[:-1] + counts.cumsum(axis=0) - counts
    errors = np.empty(offsets[-1])
    weights = np.empty(offsets[-1] if chunks[0].weights.size else 0)

    def scatter_partition(index: int, should_continue: Callable[[], bool]) -> None:
        for chunk in chunks[index::partition_count]:
            if not should_continue():
                return
            selection.scatter_by_group(
                chunk.errors, chunk.weights, chunk.rows, cursors[index], errors, weights
            )

    parallel_map(scatter_partition, partition_count, threads)
    return errors, weights, offsets
