"""A histogram of absolute errors on a logarithmic scale, which merges exactly.

Its counts are stored in pages. A page's key is `group * EXPONENT_COUNT + exponent`.
"""

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.key_table import Codes
from errfold.percentiles.counting_kernels import (
    BUCKET_SHIFT,
    EXPONENT_COUNT,
    PAGE_BITS,
    count_bins,
    count_buckets,
)
from errfold.runtime.buffers import ensure_capacity
from errfold.runtime.options import OPTIONS

_MAX_GROUPS = 10_000
_PAGE_SIZE = 1 << PAGE_BITS


def validate_sketch_size(group_count: int) -> None:
    if group_count > _MAX_GROUPS:
        raise InputError(
            "approximate percentiles support at most {max_groups:,} groups (output groups, series "
            "or elements of the kept axes, times models), and this input has more: use fewer "
            "groups, or the exact percentile",
            max_groups=_MAX_GROUPS,
        )


def remap_page_keys(keys: NDArray[np.int64], group_map: Codes) -> NDArray[np.int64]:
    """Return the page `keys` with each group g replaced by `group_map[g]`."""
    groups, exponents = np.divmod(keys, EXPONENT_COUNT)
    return group_map[groups].astype(np.int64) * EXPONENT_COUNT + exponents


class Sketch:
    """Counts errors in buckets that are at most 0.8% wide, with one page per binary exponent."""

    def __init__(self) -> None:
        self._page_table = np.zeros(0, np.int32)
        self._page_keys = np.zeros(32, np.int64)
        self.pages = np.zeros((32, _PAGE_SIZE), np.int64)
        # One group's counts, indexed directly by bucket, which is twice as fast to update.
        self._dense_counts = np.zeros(0, np.int64)
        self._dense_group = -1

    @classmethod
    def from_pages(cls, keys: NDArray[np.int64], pages: NDArray[np.int64]) -> "Sketch":
        """Return a sketch that has these `pages`, under their distinct `keys`."""
        sketch = cls()
        page_indices = sketch.reserve_pages(keys)
        sketch.pages[page_indices] = pages
        return sketch

    def __reduce__(self) -> tuple[object, ...]:
        return Sketch.from_pages, self.get_pages()

    def add(self, errors: NDArray[np.float64], groups: Codes, group_count: int) -> None:
        """Count `errors` in their `groups`. `groups` of size 1 is broadcast."""
        bits = errors.view(np.int64)
        if groups.size < errors.size and errors.size >= OPTIONS.min_dense_sketch_errors:
            if groups.item() != self._dense_group:
                self.flush_dense_counts()
                self._dense_counts = np.zeros(EXPONENT_COUNT * _PAGE_SIZE + 1, np.int64)
                self._dense_group = groups.item()
            count_bins(bits, -(1 << (BUCKET_SHIFT - 1)), BUCKET_SHIFT, self._dense_counts)
            return
        groups = np.ascontiguousarray(np.broadcast_to(groups, errors.shape))
        self._page_table = ensure_capacity(self._page_table, group_count * EXPONENT_COUNT)
        index = 0
        while True:
            index = count_buckets(
                bits, groups, index, self._page_table, self._page_keys, self.pages
            )
            if index == errors.size:
                return
            self._ensure_page_capacity(len(self._page_keys) + 1)

    def get_pages(
        self, group_map: Codes | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the keys and counts of the non-empty pages, with `group_map` applied if given."""
        end = self._page_keys[0] + 1
        used_pages = 1 + np.flatnonzero(self.pages[1:end].any(axis=1))
        keys = self._page_keys[used_pages]
        if group_map is not None:
            keys = remap_page_keys(keys, group_map)
        return keys, self.pages[used_pages]

    def reserve_pages(self, keys: NDArray[np.int64]) -> Codes:
        """Return the page index of each of the distinct `keys`, adding empty pages for new ones."""
        self._page_table = ensure_capacity(self._page_table, int(keys.max(initial=0)) + 1)
        new_keys = keys[self._page_table[keys] == 0]
        start = int(self._page_keys[0]) + 1
        stop = start + new_keys.size
        self._ensure_page_capacity(stop)
        self._page_keys[start:stop] = new_keys
        self._page_keys[0] += new_keys.size
        self._page_table[new_keys] = np.arange(start, stop)
        return self._page_table[keys]

    def select_errors(self, ranks: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the bucket value at each of the zero-based `ranks[group]`, for every group."""
        keys, pages = self.get_pages()
        if not keys.size:
            return np.full(ranks.shape, np.nan)
        order = np.argsort(keys)
        keys = keys[order]
        cumulative_counts = np.cumsum(pages[order])
        first_pages = np.searchsorted(keys, np.arange(len(ranks)) * EXPONENT_COUNT)
        offsets = np.where(first_pages > 0, cumulative_counts[first_pages * _PAGE_SIZE - 1], 0)
        indices = np.searchsorted(cumulative_counts, offsets[:, None] + ranks, "right")
        indices = indices.clip(max=cumulative_counts.size - 1)
        exponents = keys[indices // _PAGE_SIZE] % EXPONENT_COUNT
        buckets = exponents * _PAGE_SIZE + indices % _PAGE_SIZE
        return (buckets << BUCKET_SHIFT).view(np.float64)

    def flush_dense_counts(self) -> None:
        """Flush the dense counts to pages. Call it after the last `add`."""
        if not self._dense_counts.size:
            return
        dense_pages = self._dense_counts[:-1].reshape(EXPONENT_COUNT, _PAGE_SIZE)
        exponents = np.flatnonzero(dense_pages.max(axis=1))
        page_indices = self.reserve_pages(self._dense_group * EXPONENT_COUNT + exponents)
        self.pages[page_indices] += dense_pages[exponents]
        self._dense_counts = np.zeros(0, np.int64)
        self._dense_group = -1

    def _ensure_page_capacity(self, page_count: int) -> None:
        # Assigned together, so that a failed allocation leaves the two with equal lengths.
        self._page_keys, self.pages = (
            ensure_capacity(self._page_keys, page_count),
            ensure_capacity(self.pages, page_count),
        )
