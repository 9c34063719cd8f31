"""Kernels that scan one column of a chunk, which is given as a table of its segments."""

from __future__ import annotations

import functools
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function, kernel
from errfold.kernels.loading import build_loader, build_operand_factory, load_bits, set_nan_if
from errfold.kernels.segments import (
    FIRST_ROW,
    LENGTH,
    OFFSET,
    SEGMENTS,
    VALIDITY_ADDRESS,
    build_operand_getter,
    has_rows,
)
from errfold.kernels.signatures import FLOATS, array_type, int64, uint8, uint64

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from errfold.kernels.type_aliases import FloatArray, Int64Array

# The flag bits of a row. NULL refers to the current column, and is cleared after use.
MISSING, INFINITE, NULL = 1, 2, 4

_FLAGS = array_type(np.uint8)
_ONES = np.uint64(0x0101010101010101)
_BITS = np.uint64(0x8040201008040201)  # bit i of byte i
_view_bytes = build_operand_factory(np.dtype(np.uint8))
_view_words = build_operand_factory(np.dtype(np.uint64))


@inline_function
def _get_row_range(segment: Int64Array) -> tuple[int, int]:
    return max(segment[FIRST_ROW], 0), segment[FIRST_ROW] + segment[LENGTH]


def _have_same_rows(segments: Int64Array, *arguments: object) -> bool:
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    return all(has_rows(segments, array.size) for array in arrays)


def _are_flags_valid(segments: Int64Array, flags: NDArray[np.uint8], flag: int) -> bool:
    return _have_same_rows(segments, flags) and not flags.ctypes.data % 8


@kernel(SEGMENTS, _FLAGS, int, argument_check=_are_flags_valid)
def mark_nulls(segments: Int64Array, flags: NDArray[np.uint8], flag: int) -> None:
    """Set the bit `flag` for each row that is null."""
    words = _view_words(int64(flags.ctypes.data), flags.size >> 3)
    for segment in segments:
        if not segment[VALIDITY_ADDRESS]:
            continue
        first_bit = segment[OFFSET] - segment[FIRST_ROW]
        start, stop = _get_row_range(segment)
        validity = _view_bytes(segment[VALIDITY_ADDRESS] + (first_bit >> 3), 0)
        shift = first_bit & 7
        first_word = (start + 7) >> 3
        end_word = stop >> 3
        for unaligned_rows in (
            range(start, min(8 * first_word, stop)),
            range(max(8 * end_word, start), stop),
        ):
            for row in unaligned_rows:
                is_valid = load_bits(validity, 0, (row + shift) >> 3) >> ((row + shift) & 7) & 1
                flags[row] |= flag * (1 - is_valid)
        spans_two_bytes = shift > 0  # otherwise the byte after the last may not exist
        for word in range(first_word, end_word):
            bits = (
                load_bits(validity, 0, word) | load_bits(validity, 0, word + spans_two_bytes) << 8
            )
            nulls = ~(uint64(bits >> shift & 0xFF) * _ONES) & _BITS
            as_bytes = (nulls + _ONES * uint64(0x7F)) >> uint64(7) & _ONES
            words[uint64(word)] |= as_bytes * uint64(flag)


@functools.cache
def get_concatenate_kernel(dtype: np.dtype[np.generic]) -> Kernel:
    """Return a kernel that fills `values`, with NaN where a flag is set.

    The kernel returns whether any value is +inf.
    """
    load = build_loader(dtype)
    get_items = build_operand_getter(dtype)

    def concatenate_segments(
        segments: Int64Array, flags: NDArray[np.uint8], values: FloatArray
    ) -> bool:
        has_infinity = False
        for segment in segments:
            start, stop = _get_row_range(segment)
            items = get_items(segment, stop)
            for row in range(start, stop):
                value = set_nan_if(load(items, 0, row), load_bits(flags, 0, row))
                values[uint64(row)] = value
                has_infinity |= value == inf
        return has_infinity

    return compile_kernel(concatenate_segments, [SEGMENTS, _FLAGS, FLOATS], _have_same_rows, dtype)


@functools.cache
def get_marking_kernel(dtype: np.dtype[np.generic]) -> Kernel:
    """Return a kernel that sets MISSING for NaN or NULL, and INFINITE for an infinity."""
    load = build_loader(dtype)
    get_items = build_operand_getter(dtype)

    def mark_values(segments: Int64Array, flags: NDArray[np.uint8]) -> None:
        for segment in segments:
            start, stop = _get_row_range(segment)
            items = get_items(segment, stop)
            for row in range(start, stop):
                old_flags = flags[uint64(row)]
                value = set_nan_if(load(items, 0, row), old_flags & NULL)
                new_flags = MISSING * (value != value) | INFINITE * (abs(value) == inf)
                flags[uint64(row)] = uint8(old_flags & ~NULL | new_flags)

    return compile_kernel(mark_values, [SEGMENTS, _FLAGS], _have_same_rows, dtype)
