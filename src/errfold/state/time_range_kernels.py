"""The kernel that tracks the first and last time of each group."""

from math import inf

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import kernel
from errfold.kernels.signatures import FLOATS, GROUP_INDICES, array_type, uint64

FIRST, LAST = range(2)

Floats = NDArray[np.float64]


def _check_arguments(
    starts: Floats, ends: Floats, groups: NDArray[np.int32], ranges: Floats
) -> bool:
    return starts.size == ends.size == groups.size and are_in_bounds(groups, len(ranges))


@kernel(FLOATS, FLOATS, GROUP_INDICES, array_type(np.float64, 2), argument_check=_check_arguments)
def extend_ranges(starts: Floats, ends: Floats, groups: NDArray[np.int32], ranges: Floats) -> bool:
    """Extend `ranges[groups[i]]` to cover `starts[i]` to `ends[i]`, unless `starts[i]` is infinite.

    Return whether each interval was outside its group's range, which proves that no time repeats.
    """
    is_disjoint = True
    index = uint64(0)
    size = uint64(groups.size)
    while index < size:
        group = uint64(groups[index])
        first = ranges[group, FIRST]  # held in registers for a run of one group
        last = ranges[group, LAST]
        while index < size and uint64(groups[index]) == group:
            start = starts[index]
            end = ends[index]
            if start < inf:
                is_disjoint &= (start > last) | (end < first)
                first = min(first, start)
                last = max(last, end)
            index += uint64(1)
        ranges[group, FIRST] = first
        ranges[group, LAST] = last
    return is_disjoint
