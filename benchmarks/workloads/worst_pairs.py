"""The default metrics and the worst pairs, from one call."""

import functools

import numpy as np
from agreement import attach_converter
from data import DEFAULT_METRICS, generate_pairs, scale_size
from peers.chunked_numpy import compute_in_chunks

import errfold as ef
from workloads.base import Workload

CHUNK_SIZE = 1 << 15  # fits in cache, where NumPy is fastest


def find_worst_indices(y, p, count):
    """Keep a running threshold, so that most chunks need no partition."""
    indices, squares = np.empty(0, np.int64), np.empty(0)
    threshold = -1.0
    for start in range(0, y.size, CHUNK_SIZE):
        chunk = np.square(y[start : start + CHUNK_SIZE] - p[start : start + CHUNK_SIZE])
        candidates = np.flatnonzero(chunk > threshold)
        if not candidates.size:
            continue
        indices = np.append(indices, candidates + start)
        squares = np.append(squares, chunk[candidates])
        if squares.size > count:
            threshold = np.partition(squares, -count)[-count]
            is_kept = squares >= threshold
            indices, squares = indices[is_kept], squares[is_kept]
    return indices[np.lexsort((indices, -squares))[:count]]


class WorstPairs(Workload):
    """With `errors_rise`, each pair is worse than all those before it."""

    def __init__(self, count, size, errors_rise=False):
        self.count = count
        self.y, self.p = generate_pairs(scale_size(size, minimum=2000))
        if errors_rise:
            self.p = self.y + np.linspace(1.0, 2.0, self.y.size)

    def prepare_errfold(self):
        call = functools.partial(ef.evaluate, self.y, self.p, DEFAULT_METRICS, worst=self.count)
        return attach_converter(call, lambda result: [*result.values(), result.worst.indices])

    def prepare_scores_only(self):
        indices = find_worst_indices(self.y, self.p, self.count)
        call = functools.partial(ef.evaluate, self.y, self.p, DEFAULT_METRICS)
        return attach_converter(call, lambda result: [*result.values(), indices])

    def prepare_chunked_numpy(self):
        def compute():
            scores = compute_in_chunks(DEFAULT_METRICS, self.y, self.p)
            return [*scores, find_worst_indices(self.y, self.p, self.count)]

        return compute
