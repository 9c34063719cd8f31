"""Distinguishing gaps in an axis's positions from uneven spacing."""

import numpy as np
from numpy.typing import NDArray

_MAX_REGULAR_RATIO = 1.15  # steps within this ratio count as equal, such as the lengths of months
# A step is a gap if it exceeds the neighbouring steps by this ratio, where those are equal or not.
_REGULAR_GAP_RATIO = 1.5
_IRREGULAR_GAP_RATIO = 5


def compute_steps_without_gaps(
    positions: NDArray[np.float64], is_regular: bool
) -> NDArray[np.float64]:
    """Return the steps between sorted `positions`, with each gap replaced by a neighbouring step.

    A gap is a long step between shorter ones, so lead times with growing steps have none. The first
    or last step can be a gap only if `is_regular`, which means that the sampling was regular.
    """
    steps = np.diff(positions).astype(float)
    padded = np.pad(steps, 2, constant_values=np.nan)
    # A window of two steps finds the gaps on both sides of an isolated position.
    before = np.fmin(padded[:-4], padded[1:-3])
    after = np.fmin(padded[3:-1], padded[4:])
    longer = np.fmax(before, after) if is_regular else np.maximum(before, after)
    has_equal_neighbours = longer <= _MAX_REGULAR_RATIO * np.fmin(before, after)
    gap_ratios = np.where(has_equal_neighbours, _REGULAR_GAP_RATIO, _IRREGULAR_GAP_RATIO)
    return np.where(steps > longer * gap_ratios, longer, steps)


def find_gaps(positions: NDArray[np.float64], is_regular: bool) -> NDArray[np.intp]:
    """Return the index of the first position after each gap."""
    is_gap = compute_steps_without_gaps(positions, is_regular) < np.diff(positions)
    return np.flatnonzero(is_gap) + 1
