"""Kernels that read Arrow string buffers in place, to find runs and pack strings into integers.

A column is given as `index`, its offsets or its views, and `buffers`, the address and the size of
each data buffer. A kernel returns -1 if `index` points outside the buffers.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
from llvmlite import ir

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function, kernel
from errfold.kernels.deferred import intrinsic, types
from errfold.kernels.loading import build_operand_factory, load_bits, prefetch, prefetch_address
from errfold.kernels.registers import count_set_bits, find_lowest_set_bit
from errfold.kernels.signatures import (
    GROUP_INDICES,
    INTEGERS,
    ArgumentType,
    array_type,
    int64,
    uint64,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numba.core.typing import Signature
    from numpy.typing import NDArray

    IntegerArray = NDArray[np.integer]
    Int32Array = NDArray[np.int32]
    Int64Array = NDArray[np.int64]
    IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value | None]]

VIEWS = np.dtype(np.uint32)  # four per string: its length, prefix, buffer index and offset
MIN_RUN_LENGTH = 3  # the mean run length from which run-length encoding is faster

_MAX_INLINE_LENGTH = 12  # bytes that a view stores inline, after the length
_LOW_BITS = np.uint64(0x0101010101010101)  # of each byte
_HIGH_BITS = _LOW_BITS << np.uint64(7)
_ALL_BITS = ~np.uint64(0)
_BUFFERS = array_type(np.int64, 2)
_ADDRESS, _SIZE = range(2)  # the columns of `buffers`
_PREFETCH_DISTANCE = 4096  # bytes; the hardware prefetcher lags after a branch misprediction

_view_as_words = build_operand_factory(np.dtype(np.uint64))


def _build_loader(bit_width: int) -> Callable[[int], np.uint64]:
    """Return an intrinsic that loads an unaligned integer of `bit_width` bits from an address."""

    def generate(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.inttoptr(arguments[0], ir.IntType(bit_width).as_pointer())
        return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

    return intrinsic(lambda _, address: (types.uint64(types.int64), generate))


_load_byte = _build_loader(8)
_load_half_word = _build_loader(32)
_load_word = _build_loader(64)


@intrinsic
def _store_word(_: object, address: types.Integer, word: types.Integer) -> IntrinsicDefinition:
    def generate(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        builder.store(arguments[1], pointer, align=1)

    return types.void(types.int64, types.uint64), generate


@inline_function
def _load_padded_word(address: int, length: int, start: int) -> np.uint64:
    """Return 8 bytes of a string from `start`, zero-padded, without reading outside the string."""
    if start >= length:
        return uint64(0)
    if length >= 8:
        offset = min(start, length - 8)
        return _load_word(address + offset) >> uint64(8 * (start - offset))
    if length >= 4:
        word = _load_half_word(address)
        word |= _load_half_word(address + length - 4) << uint64(8 * (length - 4))
    else:
        middle = length >> 1
        last = length - 1
        word = _load_byte(address) | _load_byte(address + middle) << uint64(8 * middle)
        word |= _load_byte(address + last) << uint64(8 * last)
    return word >> uint64(8 * start)


@intrinsic
def _compare_bytes(_: object, first: types.Integer, second: types.Integer) -> IntrinsicDefinition:
    """Return a bit mask of the differences between the 64 bytes at two addresses."""

    def generate(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer_type = ir.VectorType(ir.IntType(8), 64).as_pointer()
        left = builder.load(builder.inttoptr(arguments[0], pointer_type), align=1)
        right = builder.load(builder.inttoptr(arguments[1], pointer_type), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", left, right), ir.IntType(64))

    return types.uint64(types.int64, types.int64), generate


@inline_function
def _locate_by_offset(offsets: IntegerArray, buffers: Int64Array, row: int) -> tuple[int, int, int]:
    """Return a string's address, its length (-1 if out of bounds) and the readable byte count."""
    start = int64(offsets[uint64(row)])
    end = int64(offsets[uint64(row + 1)])
    is_in_bounds = (start >= 0) & (start <= end) & (end <= buffers[0, _SIZE])
    address = buffers[0, _ADDRESS] + start
    return address, end - start if is_in_bounds else -1, buffers[0, _SIZE] - start


@inline_function
def _locate_by_view(views: IntegerArray, buffers: Int64Array, row: int) -> tuple[int, int, int]:
    """Return the same as `_locate_by_offset`, for the view layout."""
    length = int64(views[uint64(4 * row)])
    if length <= _MAX_INLINE_LENGTH:
        return int64(views.ctypes.data) + 16 * row + 4, length, 4 * views.size - 16 * row - 4
    buffer = views[uint64(4 * row + 2)]
    offset = int64(views[uint64(4 * row + 3)])
    if buffer >= len(buffers):
        return 0, -1, 0
    readable_size = buffers[uint64(buffer), _SIZE] - offset
    address = buffers[uint64(buffer), _ADDRESS] + offset
    return address, length if length <= readable_size else -1, readable_size


@inline_function
def _are_equal_strings(first: int, second: int, length: int) -> bool:
    if length < 8:
        return _load_padded_word(first, length, 0) == _load_padded_word(second, length, 0)
    last = length - 8
    differences = _load_word(first + last) ^ _load_word(second + last)
    for offset in range(0, last, 8):
        differences |= _load_word(first + offset) ^ _load_word(second + offset)
    return differences == 0


@inline_function
def _compare_offsets(offsets: IntegerArray, row: int) -> tuple[bool, bool]:
    """Return whether a row's string is identical to the previous one, and whether it is adjacent.

    An identical string has the same view. An adjacent one has the same length, and follows the
    previous one in memory.
    """
    start = offsets[uint64(row)]
    return False, offsets[uint64(row + 1)] - start == start - offsets[uint64(row - 1)]


@inline_function
def _compare_views(views: IntegerArray, row: int) -> tuple[bool, bool]:
    """Return the same as `_compare_offsets`, for the view layout."""
    words = _view_as_words(int64(views.ctypes.data), 0)
    header = load_bits(words, 0, 2 * row)  # the length and the prefix
    location = load_bits(words, 0, 2 * row + 1)  # the buffer index and the offset
    header_difference = header ^ load_bits(words, 0, 2 * row - 2)
    step = location - load_bits(words, 0, 2 * row - 1)
    length = header << uint64(32)  # aligned with the offset in `location`
    # The conditions are combined as integers, since AVX2 has no mask registers for booleans.
    is_inline = (length - uint64((_MAX_INLINE_LENGTH + 1) << 32)) >> uint64(63)
    is_identical = (header_difference | step) == uint64(0)
    is_adjacent = (header_difference | (step ^ length) | is_inline) == uint64(0)
    return is_identical, is_adjacent


@inline_function
def _get_low_mask(width: int) -> np.uint64:
    """Return a word whose lowest `width` bits are set, for a width from 1 to 64."""
    return _ALL_BITS >> uint64(64 - width)


@inline_function
def _find_adjacent_changes(address: int, length: int, count: int) -> np.uint64:
    """Return a bit mask of changes among the `count` strings that follow the one at `address`."""
    change_mask = uint64(0)
    size = count * length
    for offset in range(0, size, 64):
        prefetch_address(address + offset + _PREFETCH_DISTANCE)
        byte_mask = _compare_bytes(address + offset, address + offset + length)
        byte_mask &= _get_low_mask(min(size - offset, 64))
        while byte_mask:
            row = uint64(offset + int64(find_lowest_set_bit(byte_mask))) // uint64(length)
            change_mask |= uint64(1) << row
            byte_mask &= ~_get_low_mask(min((int64(row) + 1) * length - offset, 64))
    return change_mask


def count_strings(index: IntegerArray) -> int:
    return int(index.size // 4 if index.dtype == VIEWS else index.size - 1)


@functools.cache
def get_string_runs_kernel(dtype: np.dtype[np.integer]) -> Kernel:
    """Return a kernel that writes to `starts` the rows whose string differs from the previous one.

    It returns their number, or 0 as soon as the mean run length is below `MIN_RUN_LENGTH`. The
    strings of a run are usually adjacent, so the buffer is compared with itself, 64 bytes at a
    time.
    """
    if dtype == VIEWS:
        locate_string = _locate_by_view
        compare_with_previous = _compare_views
        bytes_per_row = 16
    else:
        locate_string = _locate_by_offset
        compare_with_previous = _compare_offsets
        bytes_per_row = dtype.itemsize

    def find_runs(
        index: IntegerArray, buffers: Int64Array, row_count: int, starts: Int32Array
    ) -> int:
        starts[0] = 0
        run_count = 1
        for block_start in range(1, row_count, 64):
            if run_count + 64 > starts.size or (run_count - 320) * MIN_RUN_LENGTH > block_start:
                return 0
            block_address = int64(index.ctypes.data) + block_start * bytes_per_row
            for offset in range(0, 64 * bytes_per_row, 64):
                prefetch_address(block_address + offset + _PREFETCH_DISTANCE)

            # Each mask has one bit per row of the block.
            block_size = min(64, row_count - block_start)
            identical_mask = uint64(0)
            adjacent_mask = uint64(0)
            change_mask = uint64(0)
            for step in range(block_size):
                is_identical, is_adjacent = compare_with_previous(index, block_start + step)
                identical_mask |= uint64(1) << uint64(step) if is_identical else uint64(0)
                adjacent_mask |= uint64(1) << uint64(step) if is_adjacent else uint64(0)
            unresolved_mask = _get_low_mask(block_size) & ~(identical_mask | adjacent_mask)

            while adjacent_mask:
                step = int64(find_lowest_set_bit(adjacent_mask))
                # The lowest range of consecutive set bits.
                range_mask = adjacent_mask & ~(adjacent_mask + (uint64(1) << uint64(step)))
                size = int64(count_set_bits(range_mask))
                row = block_start + step
                address, length, readable_size = locate_string(index, buffers, row - 1)
                if length >= 0 and readable_size >= (size + 1) * length + 64:
                    change_mask |= _find_adjacent_changes(address, length, size) << uint64(step)
                else:
                    unresolved_mask |= range_mask
                adjacent_mask ^= range_mask

            candidate_mask = change_mask | unresolved_mask
            while candidate_mask:
                step = int64(find_lowest_set_bit(candidate_mask))
                row = block_start + step
                starts[uint64(run_count)] = row
                differs = True
                if unresolved_mask >> uint64(step) & uint64(1):
                    address, length, _ = locate_string(index, buffers, row)
                    previous_address, previous_length, _ = locate_string(index, buffers, row - 1)
                    if length < 0 or previous_length < 0:
                        return -1
                    if length == previous_length:
                        differs = not _are_equal_strings(address, previous_address, length)
                run_count += differs
                candidate_mask &= candidate_mask - uint64(1)
        return run_count

    def check_arguments(
        index: IntegerArray, _buffers: Int64Array, row_count: int, starts: Int32Array
    ) -> bool:
        return bool(0 < row_count == count_strings(index) and starts.size)

    arguments: list[ArgumentType] = [array_type(dtype), _BUFFERS, int, GROUP_INDICES]
    return compile_kernel(find_runs, arguments, check_arguments, dtype)


@functools.cache
def get_pack_kernel(dtype: np.dtype[np.integer], word_count: int) -> Kernel:
    """Return a kernel that packs UTF-8 strings into `word_count` integers each.

    Each byte is incremented, which cannot overflow in UTF-8, and the padding is zeros. So packed
    strings compare and sort as the strings do. Longer strings are truncated, and the kernel returns
    the maximum length. If `rows` is not empty, only those rows are packed.
    """
    locate_string = _locate_by_view if dtype == VIEWS else _locate_by_offset
    items_per_row = 4 if dtype == VIEWS else 1

    def pack_strings(
        index: IntegerArray, buffers: Int64Array, rows: Int32Array, keys: Int64Array
    ) -> int:
        max_length = 0
        for key_index in range(keys.size // word_count):
            if key_index + 32 < rows.size:  # the first rows of runs are far apart in memory
                prefetch(index, 0, rows[uint64(key_index + 32)] * items_per_row)
                address, length, _ = locate_string(index, buffers, rows[uint64(key_index + 16)])
                prefetch_address(address)
                prefetch_address(address + length - 1)
            row = rows[uint64(key_index)] if rows.size else key_index
            address, length, _ = locate_string(index, buffers, row)
            if length < 0:
                return -1
            max_length = max(max_length, length)
            for word in range(word_count):
                half_width = uint64(4 * min(max(length - 8 * word, 0), 8))
                used_mask = ((uint64(1) << half_width) << half_width) - uint64(1)
                padded = _load_padded_word(address, length, 8 * word)
                keys[uint64(key_index * word_count + word)] = padded + (_LOW_BITS & used_mask)
        return max_length

    def check_arguments(
        index: IntegerArray, _buffers: Int64Array, rows: Int32Array, keys: Int64Array
    ) -> bool:
        row_count = count_strings(index)
        return keys.size == (rows.size or row_count) * word_count and are_in_bounds(rows, row_count)

    arguments = [array_type(dtype), _BUFFERS, GROUP_INDICES, INTEGERS]
    return compile_kernel(pack_strings, arguments, check_arguments, (dtype, word_count))


def _check_unpack_arguments(
    packed: NDArray[np.uint64], data: NDArray[np.uint64], offsets: Int64Array
) -> bool:
    return data.size >= packed.size and offsets.size == len(packed) + 1


@kernel(
    array_type(np.uint64, 2),
    array_type(np.uint64),
    INTEGERS,
    argument_check=_check_unpack_arguments,
)
def unpack_strings(
    packed: NDArray[np.uint64], data: NDArray[np.uint64], offsets: Int64Array
) -> bool:
    """Write `packed` as Arrow's `data` and byte `offsets`. Return whether it is all ASCII."""
    end = 0
    offsets[0] = 0
    seen_bits = uint64(0)
    for row in range(len(packed)):
        for column in range(packed.shape[1]):
            word = packed[row, column]
            # 1 in each byte of `word` that is not zero.
            used_bytes = (((word & ~_HIGH_BITS) + ~_HIGH_BITS | word) & _HIGH_BITS) >> uint64(7)
            _store_word(int64(data.ctypes.data) + end, word - used_bytes)
            end += int64(used_bytes * _LOW_BITS >> uint64(56))
            seen_bits |= word - used_bytes
        offsets[row + 1] = end
    return not seen_bits & _HIGH_BITS
