"""The first and last time that is forecast in each group."""

import dataclasses

import numpy as np

from errfold.grouping.key_table import Codes
from errfold.grouping.times import Times, get_common_kind
from errfold.state.time_range_kernels import FIRST, LAST, Floats, extend_ranges

_EMPTY_RANGE = (np.inf, -np.inf)


@dataclasses.dataclass
class TimeRanges:
    """A history ends before the first time, and the last time shows whether cutoffs overlap."""

    ranges: Floats = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    kind: str | None = None
    may_repeat: bool = False  # False proves that no group has two rows at one time

    def get_first(self, groups: Codes) -> Floats:
        return self.ranges[groups, FIRST]

    def get_last(self, groups: Codes) -> Floats:
        return self.ranges[groups, LAST]

    def ensure_capacity(self, group_count: int) -> None:
        if group_count > len(self.ranges):
            added_count = max(group_count - len(self.ranges), len(self.ranges))
            self.ranges = np.vstack([self.ranges, np.tile(_EMPTY_RANGE, (added_count, 1))])

    def update(self, groups: Codes, times: Times) -> None:
        """Add the time of each row. Rows with an infinite time are skipped."""
        self._extend_ranges(groups, times.ticks, times.ticks, times.kind)

    def merge(self, other: "TimeRanges", sources: Codes, targets: Codes) -> None:
        """Add the groups `sources` of `other` to the groups `targets`."""
        self._extend_ranges(targets, other.get_first(sources), other.get_last(sources), other.kind)
        self.may_repeat |= other.may_repeat

    def _extend_ranges(self, groups: Codes, starts: Floats, ends: Floats, kind: str | None) -> None:
        self.kind = get_common_kind(self.kind, kind)
        # Some engines unpickle into shared, read-only memory.
        self.ranges = np.require(self.ranges, requirements=["W", "A"])
        groups = np.ascontiguousarray(groups, np.int32)
        self.may_repeat |= not extend_ranges(starts, ends, groups, self.ranges)
