"""The counts of errors below, inside and above a range, from one pass in bounded memory."""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from errfold.percentiles.counting_kernels import count_bins, filter_range
from errfold.runtime.buffers import get_scratch_buffer

# Errors are handled as the int64 view of their float64 values, which has the same order.
FULL_RANGE = (0, 2**63 - 1)
_MARGIN_DEVIATIONS = 4  # the estimated bounds exclude the percentile once in 16,000 calls
_INSIDE_COUNT = 3  # its index in the result of `filter_range`


def estimate_bounds(sample: NDArray[np.int64], fraction: float) -> tuple[int, int]:
    """Estimate a range that contains the quantile `fraction`, from a sorted `sample` of errors."""
    rank = fraction * len(sample)
    margin = _MARGIN_DEVIATIONS * math.sqrt(rank * (1 - fraction)) + 2
    low_rank = math.floor(rank - margin)
    high_rank = math.ceil(rank + margin)
    low = int(sample[low_rank]) if low_rank >= 0 else FULL_RANGE[0]
    high = int(sample[high_rank]) if high_rank < len(sample) else FULL_RANGE[1]
    return low, high


class Window(NamedTuple):
    model: int
    low: int
    high: int
    capacity: int  # the maximum number of stored errors, strictly between `low` and `high`
    bin_bits: int  # above the capacity, they are counted in 2**bin_bits bins


class _Chunk(Protocol):
    model: int
    errors: NDArray[np.float64] | None


class WindowCount:
    """The errors in a window. Those equal to `low` or `high` are counted, and use no capacity."""

    needs_errors = True

    def __init__(self, window: Window) -> None:
        self.window = window
        self._counts = np.zeros(4, np.int64)  # in the order that `filter_range` returns them
        self._stored_errors: list[NDArray[np.int64]] = []
        self._bins: NDArray[np.int64] | None = None
        self._min_binned = window.high
        self._max_binned = window.low

    @classmethod
    def from_errors(cls, window: Window, errors: NDArray[np.float64]) -> "WindowCount":
        """Count one chunk's `errors`. The result refers to a scratch buffer until it is merged."""
        count = cls(window)
        inside = get_scratch_buffer("inside", errors.shape, np.int64)
        count._counts[:] = filter_range(errors.view(np.int64), window.low, window.high, inside)
        count._stored_errors = [inside[: count._counts[_INSIDE_COUNT]]]
        return count

    def collect(self, chunk: _Chunk) -> "WindowCount | None":
        assert chunk.errors is not None
        if chunk.model != self.window.model:
            return None
        return self.from_errors(self.window, chunk.errors)

    def merge(self, other: "WindowCount", index_offset: int = 0) -> None:
        self._counts += other._counts
        if self._counts[_INSIDE_COUNT] <= self.window.capacity:
            self._stored_errors += [errors.copy() for errors in other._stored_errors]
            return
        if self._bins is None:
            self._bins = np.zeros(1 << self.window.bin_bits, np.int64)
        self._min_binned = min(self._min_binned, other._min_binned)
        self._max_binned = max(self._max_binned, other._max_binned)
        for errors in (*self._stored_errors, *other._stored_errors):
            if errors.size:
                count_bins(errors, self.window.low, self._bin_shift, self._bins)
                self._min_binned = min(self._min_binned, int(errors.min()))
                self._max_binned = max(self._max_binned, int(errors.max()))
        if other._bins is not None:
            self._bins += other._bins
        self._stored_errors = []

    def get_bounds(self, rank: int) -> tuple[int, int]:
        """Return the narrowest range known to contain the error of the zero-based `rank`."""
        low = self.window.low
        high = self.window.high
        below_count, through_low, through_high, inside_count = self._counts.tolist()
        if rank < below_count:
            return FULL_RANGE[0], low - 1
        if rank >= through_high:
            return high + 1, FULL_RANGE[1]
        if rank < through_low:
            return low, low
        rank -= through_low
        if rank >= inside_count:
            return high, high
        if self._bins is None:
            if len(self._stored_errors) > 1:
                self._stored_errors = [np.concatenate(self._stored_errors)]
            errors = self._stored_errors[0]
            errors.partition(rank)
            return int(errors[rank]), int(errors[rank])
        bin_index = int(np.searchsorted(self._bins.cumsum(), rank, "right"))
        bin_low = low + (bin_index << self._bin_shift)
        bin_high = bin_low + (1 << self._bin_shift) - 1
        return max(bin_low, self._min_binned), min(bin_high, self._max_binned)

    @property
    def _bin_shift(self) -> int:
        return max((self.window.high - self.window.low).bit_length() - self.window.bin_bits, 0)
