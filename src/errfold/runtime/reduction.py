"""Merging partial results in a fixed binary tree, whatever the order in which they arrive."""

import threading
from collections.abc import Callable


class ReductionTree[T]:
    """The thread that completes a pair of siblings merges them, so few values wait at a time."""

    def __init__(self, leaf_count: int, merge: Callable[[T, T], T]) -> None:
        self._leaf_count, self._merge = leaf_count, merge
        self._waiting: dict[tuple[int, int], T] = {}  # by level and index
        self._lock = threading.Lock()

    def add_leaf(self, index: int, value: T) -> T | None:
        """Return the root if this leaf was the last to arrive, and otherwise None."""
        level = 0
        while 1 << level < self._leaf_count:
            sibling_index = index ^ 1
            if sibling_index << level < self._leaf_count:
                with self._lock:
                    if (level, sibling_index) not in self._waiting:
                        self._waiting[level, index] = value
                        return None
                    sibling = self._waiting.pop((level, sibling_index))
                first, second = (value, sibling) if index < sibling_index else (sibling, value)
                value = self._merge(first, second)
                del first, second, sibling
            index >>= 1
            level += 1
        return value
