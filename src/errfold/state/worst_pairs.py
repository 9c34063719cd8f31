"""The collector of the pairs with the largest weighted squared errors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.ranking import RANKING_BLOCK_SIZE, ZERO_KEY
from errfold.kernels.selection import COLUMN_COUNT, INDEX, KEY, get_selection_kernel
from errfold.kernels.spec import ERRORS
from errfold.runtime.options import OPTIONS
from errfold.state.collector import AggregatedChunk, Collector

# A row for each pair, with the columns that `kernels.selection` names.
Pairs = NDArray[np.int64]

_NO_PAIRS = np.empty((0, COLUMN_COUNT), np.int64)


class Candidates(NamedTuple):
    """An immutable superset of one model's worst pairs, with fewer than twice as many."""

    parts: tuple[Pairs, ...] = ()
    # The sum of all weighted squared errors. Being exact, it does not depend on the chunks' order.
    # It is a float only if it is not finite.
    total: Fraction | float = Fraction(0)
    # The key and the index of a pair that every further candidate must precede.
    last_key: int = ZERO_KEY
    last_index: float = math.inf

    def merge(self, later: "Candidates", index_offset: int, limit: int) -> "Candidates":
        """Take amortised time in proportion to the size of `later`."""
        total = self.total + later.total
        if not later.parts:
            return Candidates(self.parts, total, self.last_key, self.last_index)
        parts = list(self.parts)
        for part in later.parts:
            if index_offset:
                part = part[part[:, KEY] >= self.last_key]
                part[:, INDEX] += index_offset
            parts.append(part)
        has_threshold = self.last_index < math.inf
        if sum(map(len, parts)) >= (2 * limit if has_threshold else limit):
            pairs, last_key, last_index = _select_worst(np.concatenate(parts), limit)
            return Candidates((pairs,), total, last_key, last_index)
        if len(parts) > OPTIONS.max_worst_pair_parts:
            while len(parts) > 1 and len(parts[-2]) <= 2 * len(parts[-1]):
                parts[-2:] = [np.concatenate(parts[-2:])]
        return Candidates(tuple(parts), total, self.last_key, self.last_index)


class WorstCollector:
    """Each model's `limit` pairs with the largest keys, and among equal keys the lowest indices."""

    needs_errors = False

    def __init__(self, limit: int, by_model: Mapping[int, Candidates] | None = None) -> None:
        self.limit = limit
        self._by_model = dict(by_model or {})

    def collect(self, chunk: AggregatedChunk) -> "WorstCollector":
        assert chunk.summaries is not None
        bounds, squared_errors = chunk.summaries
        kept = self.get_candidates(chunk.model)
        min_key = kept.last_key + (chunk.min_index > kept.last_index)
        blocks = (bounds >= min_key).nonzero()[0]
        parts = (self._select_pairs(chunk, bounds, blocks, min_key),) if blocks.size else ()
        with np.errstate(over="ignore"):
            total = float(squared_errors.sum())
        candidates = Candidates(parts, Fraction(total) if math.isfinite(total) else total)
        return WorstCollector(self.limit, {chunk.model: candidates})

    def merge(self, other: "WorstCollector", index_offset: int = 0) -> None:
        by_model = dict(self._by_model)
        for model, later in other._by_model.items():
            by_model[model] = self.get_candidates(model).merge(later, index_offset, self.limit)
        self._by_model = by_model

    def get_candidates(self, model: int) -> Candidates:
        return self._by_model.get(model, _NO_CANDIDATES)

    def map_models(self, targets: Sequence[int]) -> "WorstCollector":
        """Return a collector in which model i has the index `targets[i]`."""
        by_model = {targets[model]: candidates for model, candidates in self._by_model.items()}
        return WorstCollector(self.limit, by_model)

    def sort_pairs(self, model: int) -> Pairs:
        """Return a new array of a model's worst pairs, the worst first."""
        pairs = np.concatenate([_NO_PAIRS, *self.get_candidates(model).parts])
        if len(pairs) > self.limit:
            pairs, _, _ = _select_worst(pairs, self.limit)
        return pairs.take(np.lexsort((pairs[:, INDEX], -pairs[:, KEY])), axis=0)

    def _select_pairs(
        self,
        chunk: AggregatedChunk,
        bounds: NDArray[np.int64],
        blocks: NDArray[np.int64],
        min_key: int,
    ) -> Pairs:
        spec, operands = chunk.build_operands()
        ranked_blocks = blocks[(-bounds[blocks]).argsort()]
        max_count = blocks.size * RANKING_BLOCK_SIZE
        limit = min(self.limit, max_count)
        candidates = np.empty(2 * limit + RANKING_BLOCK_SIZE, np.int64)
        # In any other order, only the mapped indices can decide between equal keys.
        keeps_ties = not chunk.is_in_input_order
        pairs = np.empty((max_count if keeps_ties else limit, COLUMN_COUNT), np.int64)
        arguments = bounds, blocks, ranked_blocks, min_key, keeps_ties, limit, candidates, pairs
        count = get_selection_kernel(spec)(*operands[:ERRORS], *arguments)
        pairs = pairs[:count].copy()
        pairs[:, INDEX] = chunk.map_indices(pairs[:, INDEX])
        return pairs


_NO_CANDIDATES = Candidates()


def create_collectors(worst: int | None) -> tuple[Collector, ...]:
    """Return the empty collectors for the option `worst`."""
    return () if worst is None else (WorstCollector(worst),)


def find_worst_collector(collectors: Iterable[Collector]) -> WorstCollector | None:
    for collector in collectors:
        if isinstance(collector, WorstCollector):
            return collector
    return None


def join_model_passes(
    passes: Sequence[Sequence[Collector]], model_counts: Sequence[int]
) -> list[Collector]:
    """Join the collectors of passes over the same rows, each for the next few models."""
    joined = None
    first_model = 0
    for collectors, model_count in zip(passes, model_counts, strict=True):
        if collector := find_worst_collector(collectors):
            joined = joined or WorstCollector(collector.limit)
            joined.merge(collector.map_models(range(first_model, first_model + model_count)))
        first_model += model_count
    return [joined] if joined else []


def _select_worst(pairs: Pairs, limit: int) -> tuple[Pairs, int, int]:
    """Return the `limit` worst pairs in their given order, and the key and index of the last."""
    keys, indices = pairs[:, KEY], pairs[:, INDEX]
    last_key = int(np.partition(keys, -limit)[-limit])
    is_selected = keys > last_key
    is_tied = keys == last_key
    tie_rank = limit - int(np.count_nonzero(is_selected)) - 1
    last_index = int(np.partition(indices[is_tied], tie_rank)[tie_rank])
    is_selected |= is_tied & (indices <= last_index)
    return pairs.compress(is_selected, axis=0), last_key, last_index
