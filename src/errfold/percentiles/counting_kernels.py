"""Kernels that count absolute errors for the percentile metrics.

Errors are passed as the int64 view of their float64 values, which has the same order.
"""

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import kernel
from errfold.kernels.registers import find_lowest_set_bit
from errfold.kernels.signatures import GROUP_INDICES, INTEGERS, array_type, uint64

Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]

# A sketch bucket is a float's exponent and its leading mantissa bits, rounded to the nearest.
PAGE_BITS = 7
BUCKET_SHIFT = 52 - PAGE_BITS
EXPONENT_COUNT = 2049  # rounding a NaN can carry past the largest exponent

_MASK_WIDTH = 64


@kernel(
    INTEGERS,
    int,
    int,
    INTEGERS,
    argument_check=lambda errors, _low, _high, inside: inside.size >= errors.size,
)
def filter_range(
    errors: Int64Array, low: int, high: int, inside: Int64Array
) -> tuple[int, int, int, int]:
    """Copy the errors strictly between `low` and `high` to `inside`.

    Return the counts of errors `< low`, `<= low` and `<= high`, and the number copied.
    """
    below_count = 0
    low_count = 0
    high_count = 0
    inside_count = 0
    unsigned_low = uint64(low)
    width = uint64(high - low)
    for start in range(0, errors.size, _MASK_WIDTH):
        # Few errors are in range: build a bit mask in vector registers, then visit its set bits.
        mask = uint64(0)
        for step in range(min(_MASK_WIDTH, errors.size - start)):
            bits = uint64(errors[uint64(start + step)])  # unsigned, ABSENT is the largest value
            below_count += bits < unsigned_low
            mask |= uint64(1) << uint64(step) if bits - unsigned_low <= width else uint64(0)
        while mask:
            error = errors[uint64(start) + find_lowest_set_bit(mask)]
            mask &= mask - uint64(1)
            inside[uint64(inside_count)] = error
            low_count += error == low
            high_count += (error == high) & (error != low)
            inside_count += (error != low) & (error != high)
    through_low = below_count + low_count
    return below_count, through_low, through_low + inside_count + high_count, inside_count


@kernel(
    INTEGERS,
    int,
    int,
    INTEGERS,
    argument_check=lambda _, __, ___, bins: bins.size > 0,
)
def count_bins(errors: Int64Array, low: int, shift: int, bins: Int64Array) -> None:
    """Count errors in bins of width `1 << shift` from `low`. The last bin counts all others."""
    last = uint64(bins.size - 1)
    for index in range(errors.size):
        bins[min(uint64(errors[index] - low) >> uint64(shift & 63), last)] += 1


def _check_bucket_arguments(
    errors: Int64Array,
    groups: Int32Array,
    _index: int,
    page_table: Int32Array,
    page_keys: Int64Array,
    pages: Int64Array,
) -> bool:
    return (
        groups.size == errors.size
        and are_in_bounds(groups, page_table.size // EXPONENT_COUNT)
        and pages.shape == (page_keys.size, 1 << PAGE_BITS)
        and page_keys[0] < page_keys.size
    )


@kernel(
    INTEGERS,
    GROUP_INDICES,
    int,
    GROUP_INDICES,
    INTEGERS,
    array_type(np.int64, 2),
    argument_check=_check_bucket_arguments,
)
def count_buckets(
    errors: Int64Array,
    groups: Int32Array,
    index: int,
    page_table: Int32Array,
    page_keys: Int64Array,
    pages: Int64Array,
) -> int:
    """Count errors from `index` on. Return `errors.size`, or the index at which `pages` was full.

    `page_table[group * EXPONENT_COUNT + exponent]` is the page index for that key, or 0.
    `page_keys` is its inverse, with the number of used pages in item 0.
    """
    while index < errors.size:
        bits = errors[uint64(index)]
        if bits >= 0:
            bucket = (uint64(bits) + uint64(1 << (BUCKET_SHIFT - 1))) >> uint64(BUCKET_SHIFT)
            key = uint64(groups[uint64(index)] * EXPONENT_COUNT) + (bucket >> uint64(PAGE_BITS))
            page = page_table[key]
            if page == 0:
                if page_keys[0] + 1 == page_keys.size:
                    break
                page = page_keys[0] + 1
                page_table[key] = page
                page_keys[0] = page
                page_keys[page] = key
            pages[uint64(page), bucket & uint64((1 << PAGE_BITS) - 1)] += 1
        index += 1
    return index
