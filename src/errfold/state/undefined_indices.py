"""The first indices at which a metric was undefined."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.options import OPTIONS


class UndefinedIndices(NamedTuple):
    """An immutable set of the `limit` smallest indices, which may be added in any order."""

    limit: float  # infinite to keep all
    parts: tuple[NDArray[np.int64], ...] = ()
    bound: float = math.inf  # indices from this one on are discarded

    @classmethod
    def with_limit(cls, limit: float) -> "UndefinedIndices":
        return cls(limit, (), math.inf if limit else 0)

    def with_indices(self, indices: NDArray[np.int64]) -> "UndefinedIndices":
        if not indices.size or not self.limit:
            return self
        parts = [*self.parts, indices]
        if sum(part.size for part in parts) >= self.limit:
            smallest = _sort_unique(parts)[: int(self.limit)]
            bound = int(smallest[-1]) if smallest.size == self.limit else math.inf
            return UndefinedIndices(self.limit, (smallest,), bound)
        # Concatenating small parts of similar size keeps them few, and the copying near linear.
        while len(parts) > 1 and parts[-2].size <= min(
            2 * parts[-1].size, OPTIONS.max_concatenated_indices
        ):
            parts[-2:] = [np.concatenate(parts[-2:])]
        return UndefinedIndices(self.limit, tuple(parts))

    def merge(self, later: "UndefinedIndices", index_offset: int) -> "UndefinedIndices":
        if not later.parts or index_offset > self.bound:
            return self
        return self.with_indices(np.concatenate(later.parts) + index_offset)

    def to_array(self) -> NDArray[np.int64]:
        if not self.parts:
            return np.empty(0, np.int64)
        return _sort_unique(self.parts)


def _sort_unique(parts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Sort and drop the duplicates from several models. `np.unique` is many times slower."""
    indices: NDArray[np.int64] = np.concatenate(sorted(parts, key=lambda part: part[0]))
    if (indices[1:] > indices[:-1]).all():  # as when each part is from a different chunk
        return indices
    indices.sort()
    is_first = np.ones(indices.size, bool)
    is_first[1:] = indices[1:] != indices[:-1]
    return indices[is_first]
