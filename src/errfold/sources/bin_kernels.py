"""The kernels that find each value's bin.

Both write to `counts` the number of `bounds` that are at most each value, which is 0 for NaN.
`bounds` ascend, and are padded with NaN.
"""

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.compiler import inline_function, kernel
from errfold.kernels.loading import prefetch
from errfold.kernels.signatures import FLOATS, GROUP_INDICES, INTEGERS, uint64

Floats = NDArray[np.float64]
Counts = NDArray[np.int32]

UNROLL_FACTOR = 4
MAX_SCANNED_BUCKET_SIZE = 3  # an edge has three bounds if a lower float32 prints as it
MAGNITUDE_MASK = 0x7FFF_FFFF
_BLOCK_SIZE = 128
_PREFETCH_DISTANCE = 4 * _BLOCK_SIZE  # rows


@inline_function
def _prefetch_block(values: Floats, start: int) -> None:
    for row in range(start, start + _BLOCK_SIZE, 8):
        prefetch(values, 0, row + _PREFETCH_DISTANCE)


@kernel(
    FLOATS,
    GROUP_INDICES,
    FLOATS,
    argument_check=lambda values, counts, bounds: (
        values.size == counts.size and bounds.size % UNROLL_FACTOR == 0
    ),
)
def count_bounds_by_scan(values: Floats, counts: Counts, bounds: Floats) -> None:
    """Compare each value with all `bounds`, whose size is a multiple of `UNROLL_FACTOR`."""
    for start in range(0, values.size, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, values.size)
        _prefetch_block(values, start)
        for row in range(start, stop):
            counts[uint64(row)] = 0
        for index in range(0, bounds.size, UNROLL_FACTOR):
            first = bounds[index]
            second = bounds[index + 1]
            third = bounds[index + 2]
            fourth = bounds[index + 3]
            for row in range(start, stop):
                value = values[uint64(row)]
                counts[uint64(row)] += (
                    (value >= first) + (value >= second) + (value >= third) + (value >= fourth)
                )


@inline_function
def _scan_buckets(
    values: Floats,
    counts: Counts,
    bounds: Floats,
    offsets: Counts,
    start: int,
    stop: int,
    size: int,
) -> None:
    """Replace each bucket in `counts[start:stop]` by its count, comparing with `size` bounds."""
    for row in range(start, stop):
        offset = np.uint32(offsets[np.uint32(counts[uint64(row)])])
        count = np.int64(offset)
        for index in range(size):
            count += values[uint64(row)] >= bounds[uint64(offset + index)]
        counts[uint64(row)] = count


@inline_function
def _bisect_buckets(
    values: Floats,
    counts: Counts,
    bounds: Floats,
    offsets: Counts,
    start: int,
    stop: int,
    size: int,
) -> None:
    """Like `_scan_buckets`. Each step runs over the whole block, so its loads are independent."""
    for row in range(start, stop):
        counts[uint64(row)] = offsets[np.uint32(counts[uint64(row)])]
    remaining = size + 1
    while remaining > 1:
        step = remaining // 2
        for row in range(start, stop):
            count = counts[uint64(row)]
            is_above = values[uint64(row)] >= bounds[uint64(count + step - 1)]
            counts[uint64(row)] = count + step * is_above
        remaining -= step


@kernel(
    FLOATS,
    GROUP_INDICES,
    FLOATS,
    INTEGERS,
    GROUP_INDICES,
    int,
    float,
    float,
    bool,
    argument_check=lambda values, counts, bounds, bits, offsets, bucket_size, *_: (
        values.size == counts.size == bits.size
        and offsets.max() + max(bucket_size, MAX_SCANNED_BUCKET_SIZE) <= bounds.size
    ),
)
def count_bounds_by_bucket(
    values: Floats,
    counts: Counts,
    bounds: Floats,
    bits: NDArray[np.int64],
    offsets: Counts,
    bucket_size: int,
    origin: float,
    scale: float,
    is_logarithmic: bool,
) -> None:
    """Search only the bounds in each value's bucket, of which there are at most `bucket_size`.

    The bucket of x is `(x - origin) * scale + 1`, truncated and clipped to the indices of
    `offsets`, which holds the number of bounds in all lower buckets. x is the value, or if
    `is_logarithmic`, the high half of its `bits` as a sign and a magnitude.
    """
    last_bucket = offsets.size - 1.0
    for start in range(0, values.size, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, values.size)
        _prefetch_block(values, start)
        for row in range(start, stop):
            value = values[uint64(row)]
            position = value
            if is_logarithmic:
                magnitude = float(np.int32((bits[uint64(row)] >> 32) & MAGNITUDE_MASK))
                position = magnitude if value >= 0.0 else -magnitude  # the lowest for NaN
            bucket = (position - origin) * scale + 1.0
            bucket = bucket if bucket > 0.0 else 0.0
            counts[uint64(row)] = np.int32(bucket if bucket < last_bucket else last_bucket)
        # With a constant `size`, a row's comparisons are independent, and each adds a carry flag.
        if bucket_size == 1:
            _scan_buckets(values, counts, bounds, offsets, start, stop, 1)
        elif bucket_size <= MAX_SCANNED_BUCKET_SIZE:
            _scan_buckets(values, counts, bounds, offsets, start, stop, MAX_SCANNED_BUCKET_SIZE)
        else:
            _bisect_buckets(values, counts, bounds, offsets, start, stop, bucket_size)
