"""Sorting rows of bytes, through integer keys that hold their leading digits and row index."""

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.sorting_kernels import add_digits, are_strictly_ascending, mark_varying_bits

_BYTE_VALUES = np.arange(256)


def argsort_byte_rows(keys: NDArray[np.generic]) -> tuple[NDArray[np.int64] | None, bool]:
    """Return the indices that sort rows of bytes, and whether all rows are distinct.

    The indices are None if the rows are strictly ascending. A row is a multiple of 8 bytes wide.
    NumPy sorts integers many times faster than it sorts strings or computes an `argsort`, and ids
    differ in only some of their bits.
    """
    words = np.ascontiguousarray(keys).view(np.uint64).reshape(len(keys), -1)
    if are_strictly_ascending(words):
        return None, True
    varying_bits = np.zeros(words.shape[1] * 8, np.uint8)
    mark_varying_bits(words, varying_bits.view(np.uint64))
    columns = np.flatnonzero(varying_bits)  # the byte columns that remain to be sorted by
    order = np.arange(len(keys))
    tied_indices = order  # the indices into `order` whose rows are tied so far
    tied_bytes = words.view(np.uint8)
    ranks = np.zeros(len(keys), np.int64)  # equal among the rows that tie with each other
    while tied_indices.size and columns.size:
        row_bits = tied_indices.size.bit_length()
        max_radix = (1 << (63 - row_bits)) // (int(ranks[-1]) + 1)
        if max_radix < 256:  # only with hundreds of millions of ties
            tied_order = np.lexsort([*tied_bytes[:, columns[::-1]].T, ranks])
            order[tied_indices] = order[tied_indices][tied_order]
            return order, are_strictly_ascending(words[order])

        # A sort key is the rank, then the next digits, then the index among the tied rows.
        digit_values, radix = _compute_digit_values(varying_bits[columns], max_radix)
        digit_count = len(digit_values)
        sort_keys = np.arange(tied_indices.size)
        if ranks[-1]:
            sort_keys |= (ranks * radix) << row_bits
        add_digits(tied_bytes, columns[:digit_count], digit_values << row_bits, sort_keys)
        sort_keys.sort()
        tied_order = sort_keys & ((1 << row_bits) - 1)
        ranks = sort_keys >> row_bits
        if order is tied_indices:
            order = tied_order
        else:
            order[tied_indices] = order[tied_indices][tied_order]

        is_first = np.append(True, ranks[1:] != ranks[:-1])
        if is_first.all():
            return order, True
        still_tied = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
        tied_indices = tied_indices[still_tied]
        tied_bytes = tied_bytes.take(tied_order[still_tied], axis=0)
        ranks = is_first[still_tied].cumsum() - 1
        columns = columns[digit_count:]
    return order, not tied_indices.size


def _compute_digit_values(
    varying_bits: NDArray[np.uint8], max_radix: int
) -> tuple[NDArray[np.int64], int]:
    """Return a lookup table that concatenates the varying bits of leading columns, and its radix.

    It has a row for as many columns as have at most `max_radix` combinations of those bits.
    """
    bit_ends = np.bitwise_count(varying_bits).cumsum(dtype=np.int64)
    bit_ends = bit_ends[bit_ends < max_radix.bit_length()]
    masked_bytes = _BYTE_VALUES & varying_bits[: bit_ends.size, None]
    ranks = (masked_bytes == _BYTE_VALUES).cumsum(axis=1) - 1
    shifts = (bit_ends[-1] - bit_ends)[:, None]
    return np.take_along_axis(ranks, masked_bytes, axis=1) << shifts, 1 << int(bit_ends[-1])
