"""The breakdowns whose groups depend on a first pass: by the size of the truth, and by row."""

import bisect
import collections
import functools
import math

import numpy as np

from errfold.engine.source import split_evenly
from errfold.grouping.values import Labels
from errfold.report.pairs import Floats, Pairs
from errfold.report.sums import Breakdown, SumAccumulator, concatenate_sums
from errfold.runtime.threads import parallel_map
from errfold.sources.bins import Bins

_SIZE_BIN_COUNT = 10
_PARTITION_COUNT = 4  # of a chunk; it is fixed, so that the thread count changes no sum
_MAX_ROW_BLOCKS = 120
_MIN_ROW_BLOCKS = 8
_MIN_ROWS_PER_BLOCK = 10


class Binning:
    """With a `row_count` other than 0, the pairs must arrive in the order of their indices."""

    def __init__(self, sample: Pairs, row_count: int, threads: int) -> None:
        self._edges = _choose_edges(sample.truth)
        self._threads = threads
        self._by_size = [SumAccumulator() for _ in range(_PARTITION_COUNT)]
        self._by_first_row: dict[int, SumAccumulator] = collections.defaultdict(SumAccumulator)
        self._block_size = 0
        if row_count >= _MIN_ROW_BLOCKS * _MIN_ROWS_PER_BLOCK:
            self._block_size = _round_up(max(row_count / _MAX_ROW_BLOCKS, _MIN_ROWS_PER_BLOCK))

    def add(self, pairs: Pairs) -> None:
        tasks = []
        partitions = split_evenly(len(pairs), _PARTITION_COUNT)
        for accumulator, rows in zip(self._by_size, partitions, strict=False):
            part = pairs.take(slice(rows.start, rows.stop))
            tasks.append(functools.partial(accumulator.add, part, Bins(part.truth, self._edges)))
        if self._block_size:
            tasks.append(functools.partial(self._add_rows, pairs))
        parallel_map(lambda index, _: tasks[index](), len(tasks), self._threads)

    def build_breakdowns(self) -> list[Breakdown]:
        total = SumAccumulator()
        for accumulator in self._by_size:
            total.merge(accumulator)
        sums, labels = total.read()
        assert labels is not None
        is_used = sums.count[:, 0] > 0
        sums = sums.take(is_used)
        breakdowns = [Breakdown("y_true", "size", {"y_true": labels.take(is_used)}, sums, sums)]
        if self._block_size:
            sums = concatenate_sums([block.read()[0] for block in self._by_first_row.values()])
            first_rows = Labels(np.array(list(self._by_first_row)))
            breakdowns.append(Breakdown("row", "row", {"row": first_rows}, sums, sums))
        return breakdowns

    def _add_rows(self, pairs: Pairs) -> None:
        start = 0
        while start < len(pairs):
            first_row = int(pairs.row_indices[start]) // self._block_size * self._block_size
            stop = bisect.bisect_left(pairs.row_indices, first_row + self._block_size)
            self._by_first_row[first_row].add(pairs.take(slice(start, stop)), by=None)
            start = stop


def _round_up(size: float) -> int:
    """Round `size`, which is at least 1, up to one significant digit."""
    unit: int = 10 ** math.floor(math.log10(size))
    return math.ceil(size / unit) * unit


def _choose_edges(values: Floats) -> list[float]:
    """Return the deciles of `values`, each rounded to the precision of its distance to the next."""
    quantiles = np.unique(
        np.quantile(values, np.linspace(0, 1, _SIZE_BIN_COUNT + 1), method="lower")
    )
    steps = np.diff(quantiles)
    edges = set()
    for index in range(1, len(quantiles) - 1):
        digits = -math.floor(math.log10(min(steps[index - 1], steps[index])))
        edges.add(round(float(quantiles[index]), digits) + 0.0)
    return sorted(edges) or [float(quantiles[-1])]
