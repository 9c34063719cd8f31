"""NumPy on chunks that fit in the CPU cache, on one thread or on several."""

import functools
import math

import numpy as np

from peers.partial_sums import compute_factors, finalize_metrics, get_reduced_axes, merge_sums
from peers.threads import map_on_threads, split_range

CHUNK_SIZE = 1 << 16  # Smaller chunks lose more to call overhead than they gain from the cache.


def compute_in_chunks(metrics, y, p, axis=None, omit_nan=False, thread_count=1):
    reduced_axes = get_reduced_axes(axis, y.ndim)
    all_axes = list(range(y.ndim))
    kept_axes = [index for index in all_axes if index not in reduced_axes]
    chunk_length = max(1, CHUNK_SIZE * len(y) // y.size)
    lags = -np.arange(chunk_length, dtype=float) if "wrmse_closest" in metrics else None

    def sum_product(factors):
        if len(factors) == 1 and not kept_axes:
            return factors[0].sum()
        if len(factors) == 1 and y.ndim == 2:  # `sum` is slow along a short axis.
            ones = np.ones(factors[0].shape[axis])
            return ones @ factors[0] if axis == 0 else factors[0] @ ones
        operands = []
        for factor in factors:
            operands += factor, all_axes
        return np.einsum(*operands, kept_axes)

    def sum_chunk(start, stop):
        """Return the sum of each metric's term, followed by the number of pairs in a sum."""
        y_chunk, p_chunk = y[start:stop], p[start:stop]
        if omit_nan:
            is_valid = y_chunk == y_chunk
            y_chunk, p_chunk = y_chunk[is_valid], p_chunk[is_valid]
        terms = compute_factors(
            np, metrics, y_chunk, p_chunk, lambda: lags[: len(y_chunk)] + (len(y) - 1 - start)
        )
        count = math.prod(y_chunk.shape[index] for index in reduced_axes)
        return [*map(sum_product, terms), count]

    def sum_partition(start, stop):
        offsets = range(start, stop, chunk_length)
        chunks = (sum_chunk(offset, min(offset + chunk_length, stop)) for offset in offsets)
        if 0 in reduced_axes:
            return [functools.reduce(lambda left, right: [*map(np.add, left, right)], chunks)]
        return list(chunks)

    partial_sums, counts = [], []
    for partition in map_on_threads(sum_partition, split_range(len(y), thread_count)):
        for *sums, count in partition:
            partial_sums.append(sums)
            counts.append(count)
    count = sum(counts) if 0 in reduced_axes else counts[0]
    return finalize_metrics(metrics, merge_sums(partial_sums, reduced_axes), count)
