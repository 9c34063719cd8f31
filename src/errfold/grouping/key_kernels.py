"""Kernels that factorize integer keys into small consecutive codes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function, kernel
from errfold.kernels.loading import prefetch
from errfold.kernels.registers import build_stack_allocator, find_lowest_set_bit
from errfold.kernels.signatures import (
    GROUP_INDICES,
    INTEGERS,
    ArgumentType,
    array_type,
    int64,
    uint64,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    IntegerArray = NDArray[np.integer]
    Int32Array = NDArray[np.int32]
    Int64Array = NDArray[np.int64]

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_TOP_BIT = np.uint64(1 << 63)
_BLOCK_SIZE = 128
_PREFETCH_DISTANCE = 4 * _BLOCK_SIZE  # rows
_MAX_CACHED_CODES = 1 << 17
_MAX_CACHED_SLOTS = 1 << 15
_MIN_RUN_LENGTH = 16  # the mean in a block, from which only the first key of each run is probed

# The columns of the state of `split_into_blocks`.
_QUOTIENT, _REMAINDER, _BLOCK_COUNT, _ROW_COUNT = range(4)


@inline_function
def mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> uint64(32))) * _HASH_MULTIPLIER
    return value ^ (value >> uint64(29))


@functools.cache
def get_hash_encode_kernel(dtype: np.dtype[np.integer], word_count: int) -> Kernel:
    """Return a kernel that looks up keys of `word_count` integers each, and inserts new ones.

    `slots` is an open-addressing table of (code, key), with code 0 in an empty slot.
    `stored_keys[0]` is the key count, and the key of code c starts at `c * word_count`. The kernel
    begins at row `start` and writes the first row of each new key to `first_rows`. It returns the
    row count, or the row to resume from once `stored_keys` has more capacity.
    """
    stride = word_count + 1
    allocate_block = build_stack_allocator(_BLOCK_SIZE + 1, "int64")

    @inline_function
    def hash_key(keys: IntegerArray, row: int) -> np.uint64:
        value = uint64(keys[uint64(row * word_count)])
        for word in range(1, word_count):
            value = mix_bits(value) + uint64(keys[uint64(row * word_count + word)])
        return mix_bits(value) if word_count > 1 else value

    @inline_function
    def get_home_slot(key_hash: np.uint64, mask: np.uint64) -> np.uint64:
        # Adjacent integers get adjacent slots, so dense ids never collide and stay in cache. Pairs
        # of codes would cause primary clustering, so a table that fits in cache mixes all bits.
        mixes_all_bits = (mask < uint64(_MAX_CACHED_SLOTS)) & (key_hash >> uint64(32) != 0)
        mixed = (key_hash if mixes_all_bits else key_hash & ~mask) * _HASH_MULTIPLIER
        return (key_hash + (mixed >> uint64(33)) + (key_hash >> uint64(47))) & mask

    @inline_function
    def is_equal_key(keys: IntegerArray, row: int, other: IntegerArray, offset: int) -> bool:
        is_equal = True
        for word in range(word_count):
            other_word = int64(other[uint64(offset + word)])
            is_equal &= other_word == int64(keys[uint64(row * word_count + word)])
        return is_equal

    def encode_by_hash(
        keys: IntegerArray,
        start: int,
        slots: Int64Array,
        stored_keys: Int64Array,
        codes: Int32Array,
        first_rows: Int32Array,
    ) -> int:
        mask = uint64(slots.size // stride - 1)
        home_offsets = allocate_block()
        missed_rows = allocate_block()
        initial_count = stored_keys[0]
        while start < codes.size:
            size = min(_BLOCK_SIZE, codes.size - start)
            change_count = 0
            miss_count = 0
            if (stored_keys[0] + size + 1) * word_count > stored_keys.size:
                break
            for step in range(size):
                home_slot = get_home_slot(hash_key(keys, start + step), mask)
                home_offsets[step] = home_slot * uint64(stride)
            for step in range(1, size):
                change_count += home_offsets[uint64(step)] != home_offsets[uint64(step - 1)]
            has_long_runs = change_count * _MIN_RUN_LENGTH < size

            # Most rows are resolved here without a branch, which would be mispredicted too often.
            if has_long_runs:
                missed_rows[0] = start
                miss_count = 1
                for row in range(start + 1, start + size):
                    missed_rows[uint64(miss_count)] = row
                    miss_count += not is_equal_key(keys, row, keys, (row - 1) * word_count)
                    prefetch(keys, 0, (row + _PREFETCH_DISTANCE) * word_count)
            else:
                if mask >= _MAX_CACHED_SLOTS:
                    for step in range(size):
                        prefetch(slots, 0, home_offsets[step])
                        if word_count > 1:  # a wide slot and the next one span two cache lines
                            prefetch(slots, 0, home_offsets[step] + 8)
                for step in range(size):
                    row = start + step
                    offset = home_offsets[step]
                    code = slots[uint64(offset)] * is_equal_key(keys, row, slots, offset + 1)
                    codes[uint64(row)] = code
                    missed_rows[uint64(miss_count)] = row
                    miss_count += code == 0
                    prefetch(keys, 0, (row + _PREFETCH_DISTANCE) * word_count)

            for miss in range(miss_count):
                row = missed_rows[miss]
                key_hash = hash_key(keys, row)
                slot = get_home_slot(key_hash, mask)
                probe_count = 0
                while slots[slot * uint64(stride)] and not is_equal_key(
                    keys, row, slots, int64(slot) * stride + 1
                ):
                    # Linear probes are probably cached; every third probe jumps, to leave a range
                    # of occupied slots. Three probes add up to an odd step, so all are reached.
                    probe_count += 1
                    jump = mix_bits(key_hash) << uint64(2) if probe_count % 3 == 0 else uint64(0)
                    slot = (slot + jump + uint64(1)) & mask
                offset = int64(slot) * stride
                if slots[offset] == 0:
                    first_rows[stored_keys[0] - initial_count] = row
                    new_code = stored_keys[0] + 1
                    slots[offset] = new_code
                    stored_keys[0] = new_code
                    for word in range(word_count):
                        key_word = keys[row * word_count + word]
                        slots[offset + 1 + word] = key_word
                        stored_keys[new_code * word_count + word] = key_word
                run_stop = row + 1
                if has_long_runs:
                    run_stop = missed_rows[miss + 1] if miss + 1 < miss_count else start + size
                code = slots[offset]
                for run_row in range(row, run_stop):
                    codes[uint64(run_row)] = code
            start += size
        return start

    def check_arguments(
        keys: IntegerArray,
        start: int,
        slots: Int64Array,
        stored_keys: Int64Array,
        codes: Int32Array,
        first_rows: Int32Array,
    ) -> bool:
        slot_count = slots.size // stride
        return (
            keys.size == codes.size * word_count
            and first_rows.size >= codes.size - start
            and slot_count.bit_count() == 1
            and stored_keys.size // word_count <= slot_count  # so that a slot is always empty
        )

    key_type = array_type(dtype)
    arguments: list[ArgumentType] = [
        key_type,
        int,
        INTEGERS,
        INTEGERS,
        GROUP_INDICES,
        GROUP_INDICES,
    ]
    return compile_kernel(encode_by_hash, arguments, check_arguments, word_count)


def _check_run_arguments(starts: Int32Array, run_codes: Int32Array, codes: Int32Array) -> bool:
    return starts.size == run_codes.size and are_in_bounds(starts, codes.size)


@kernel(GROUP_INDICES, GROUP_INDICES, GROUP_INDICES, argument_check=_check_run_arguments)
def repeat_over_runs(starts: Int32Array, run_codes: Int32Array, codes: Int32Array) -> None:
    """Fill `codes` with `run_codes[i]` from `starts[i]` up to the next start."""
    for run in range(starts.size):
        stop = starts[uint64(run + 1)] if run + 1 < starts.size else codes.size
        for row in range(starts[run], stop):
            codes[uint64(row)] = run_codes[run]


@kernel(
    GROUP_INDICES,
    GROUP_INDICES,
    GROUP_INDICES,
    argument_check=lambda starts, rows, run_indices: starts.size <= rows.size == run_indices.size,
)
def find_run_indices(starts: Int32Array, rows: Int32Array, run_indices: Int32Array) -> None:
    """Write the run index of each of the ascending `rows`, which must include all `starts`."""
    run_count = 0
    for index in range(rows.size):
        run_count += run_count < starts.size and starts[uint64(run_count)] == rows[index]
        run_indices[index] = run_count - 1


@kernel(
    GROUP_INDICES,
    GROUP_INDICES,
    argument_check=lambda codes, replacements: are_in_bounds(codes, replacements.size),
)
def remap_codes(codes: Int32Array, replacements: Int32Array) -> None:
    """Replace each code c with `replacements[c]`, in place."""
    for row in range(codes.size):
        codes[row] = replacements[uint64(codes[row])]


@functools.cache
def get_direct_encode_kernel(dtype: np.dtype[np.integer]) -> Kernel:
    """Return a kernel like `get_hash_encode_kernel`'s, with each code at `table[key - min_key]`.

    It also stops at a key outside the table. Such keys read the last item, which is always 0.
    """

    def encode_by_index(
        keys: IntegerArray,
        start: int,
        table: Int32Array,
        stored_keys: Int64Array,
        codes: Int32Array,
        first_rows: Int32Array,
        min_key: int,
    ) -> int:
        last = uint64(table.size - 1)
        initial_count = stored_keys[0]
        while start < keys.size:
            stop = min(start + _BLOCK_SIZE, keys.size)
            min_code = 1
            if last > _MAX_CACHED_CODES:
                for row in range(stop, min(stop + _BLOCK_SIZE, keys.size)):
                    prefetch(table, 0, min(uint64(int64(keys[uint64(row)]) - min_key), last))
            for row in range(start, stop):
                code = table[min(uint64(int64(keys[uint64(row)]) - min_key), last)]
                codes[uint64(row)] = code
                min_code = min(min_code, code)
                prefetch(keys, 0, row + _PREFETCH_DISTANCE)
            if min_code == 0:  # the block has new keys
                for row in range(start, stop):
                    if codes[uint64(row)]:
                        continue
                    key = int64(keys[uint64(row)])
                    if uint64(key - min_key) >= last or stored_keys[0] + 1 == stored_keys.size:
                        return row
                    if not table[key - min_key]:
                        first_rows[stored_keys[0] - initial_count] = row
                        new_code = stored_keys[0] + 1
                        table[key - min_key] = new_code
                        stored_keys[0] = new_code
                        stored_keys[new_code] = key
                    codes[uint64(row)] = table[key - min_key]
            start = stop
        return start

    def check_arguments(
        keys: IntegerArray,
        start: int,
        table: Int32Array,
        _stored_keys: Int64Array,
        codes: Int32Array,
        first_rows: Int32Array,
        _min_key: int,
    ) -> bool:
        return bool(keys.size == codes.size <= first_rows.size + start and not table[-1])

    arguments: list[ArgumentType] = [
        array_type(dtype),
        int,
        GROUP_INDICES,
        INTEGERS,
        GROUP_INDICES,
        GROUP_INDICES,
        int,
    ]
    return compile_kernel(encode_by_index, arguments, check_arguments, dtype)


def _check_pair_arguments(
    left_codes: Int32Array,
    right_codes: Int32Array,
    matrix: Int32Array,
    _pair_count: int,
    new_keys: Int64Array,
) -> bool:
    return (
        left_codes.size == right_codes.size == new_keys.size
        and are_in_bounds(left_codes, len(matrix))
        and are_in_bounds(right_codes, matrix.shape[1])
    )


@kernel(
    GROUP_INDICES,
    GROUP_INDICES,
    array_type(np.int32, 2),
    int,
    INTEGERS,
    argument_check=_check_pair_arguments,
)
def encode_dense_pairs(
    left_codes: Int32Array,
    right_codes: Int32Array,
    matrix: Int32Array,
    pair_count: int,
    new_keys: Int64Array,
) -> int:
    """Overwrite `left_codes` with `matrix[left, right]`. New pairs get codes after `pair_count`.

    Return the number of new pairs, and write each to `new_keys` as `left << 32 | right`.
    """
    new_count = 0
    for row in range(left_codes.size):
        left = uint64(left_codes[row])
        right = uint64(right_codes[row])
        if not matrix[left, right]:
            new_keys[new_count] = left << uint64(32) | right
            new_count += 1
            matrix[left, right] = pair_count + new_count
        left_codes[row] = matrix[left, right]
    return new_count


@functools.cache
def get_changes_kernel(dtype: np.dtype[np.integer], word_count: int) -> Kernel:
    """Return a kernel that writes to `starts` the rows whose key differs from the previous row's.

    It returns their number, or 0 if `starts` is too short.
    """

    def find_changes(keys: IntegerArray, starts: Int32Array) -> int:
        starts[0] = 0
        run_count = 1
        row_count = keys.size // word_count
        for block_start in range(1, row_count, 64):
            # Build a bit mask in vector registers, and then visit only its set bits.
            change_mask = uint64(0)
            for step in range(min(64, row_count - block_start)):
                offset = (block_start + step) * word_count
                differs = False
                for word in range(word_count):
                    index = offset + word
                    differs |= keys[uint64(index)] != keys[uint64(index - word_count)]
                change_mask |= uint64(1) << uint64(step) if differs else uint64(0)
            if run_count + 64 > starts.size:
                return 0
            while change_mask:
                # Unrolled by four, without a branch per bit: surplus writes are overwritten.
                for _ in range(4):
                    bit = int64(find_lowest_set_bit(change_mask | _TOP_BIT))
                    starts[uint64(run_count)] = block_start + bit
                    run_count += change_mask != 0
                    change_mask &= change_mask - uint64(1)
        return run_count

    def check_arguments(keys: IntegerArray, starts: Int32Array) -> bool:
        return bool(keys.size and starts.size and not keys.size % word_count)

    arguments = [array_type(dtype), GROUP_INDICES]
    return compile_kernel(find_changes, arguments, check_arguments, word_count)


def _check_factorize_arguments(
    codes: Int32Array, run_starts: Int32Array, last_groups: Int32Array, *outputs: Int32Array
) -> bool:
    return (
        all(output.size >= codes.size for output in outputs)
        and are_in_bounds(codes, last_groups.size)
        and are_in_bounds(run_starts, codes.size)
    )


@kernel(*[GROUP_INDICES] * 7, argument_check=_check_factorize_arguments)
def factorize_within_runs(
    codes: Int32Array,
    run_starts: Int32Array,
    last_groups: Int32Array,
    subrun_starts: Int32Array,
    subrun_groups: Int32Array,
    group_runs: Int32Array,
    group_codes: Int32Array,
) -> tuple[int, int]:
    """Give each (run, code) pair a group, and split the runs into subruns of one code.

    Subrun i starts at `subrun_starts[i]` and belongs to the group `subrun_groups[i]`. Group g is
    the pair `(group_runs[g], group_codes[g])`. `last_groups` is uninitialised scratch space for
    each code's latest group. Return the subrun count and the group count.
    """
    subrun_count = 0
    group_count = 0
    for run in range(run_starts.size):
        first_group = group_count
        previous_code = -1
        stop = run_starts[run + 1] if run + 1 < run_starts.size else codes.size
        for row in range(run_starts[run], stop):
            code = codes[uint64(row)]
            if code != previous_code:
                group = last_groups[uint64(code)]
                if not (first_group <= group < group_count and group_codes[uint64(group)] == code):
                    group = group_count
                    last_groups[uint64(code)] = group
                    group_runs[uint64(group)] = run
                    group_codes[uint64(group)] = code
                    group_count += 1
                subrun_starts[uint64(subrun_count)] = row
                subrun_groups[uint64(subrun_count)] = group
                subrun_count += 1
                previous_code = code
    return subrun_count, group_count


def _check_sort_arguments(codes: Int32Array, ends: Int64Array, rows: Int64Array) -> bool:
    return are_in_bounds(codes, ends.size) and rows.size == codes.size and not ends.any()


@kernel(GROUP_INDICES, INTEGERS, INTEGERS, argument_check=_check_sort_arguments)
def counting_sort(codes: Int32Array, ends: Int64Array, rows: Int64Array) -> None:
    """Write the row indices, sorted by code, to `rows`, and each code's end offset to `ends`.

    `ends` must be all zeros.
    """
    for is_counting in (True, False):
        # Within a run the cursor stays in a register, which avoids a store-to-load dependency.
        code = 0
        cursor = ends[0]
        for row in range(codes.size):
            if codes[row] != code:
                ends[uint64(code)] = cursor
                code = int64(codes[row])
                cursor = ends[uint64(code)]
            if not is_counting:
                rows[uint64(cursor)] = row
            cursor += 1
        ends[uint64(code)] = cursor
        if is_counting:  # replace the counts with their exclusive prefix sum
            start = 0
            for index in range(ends.size):
                count = ends[index]
                ends[index] = start
                start += count


def _check_count_arguments(codes: Int32Array, groups: Int32Array, counts: Int64Array) -> bool:
    return are_in_bounds(codes, groups.size) and are_in_bounds(groups, counts.size)


@kernel(GROUP_INDICES, GROUP_INDICES, INTEGERS, argument_check=_check_count_arguments)
def count_groups(codes: Int32Array, groups: Int32Array, counts: Int64Array) -> None:
    """Count the rows of each group. A row with code c belongs to `groups[c]`."""
    for row in range(codes.size):
        counts[uint64(groups[uint64(codes[row])])] += 1


def _check_split_arguments(
    codes: Int32Array, states: Int64Array, blocks: NDArray[np.uint8]
) -> bool:
    return are_in_bounds(codes, len(states)) and states.shape[1] == 4 and blocks.size == codes.size


@kernel(
    GROUP_INDICES,
    array_type(np.int64, 2),
    array_type(np.uint8),
    argument_check=_check_split_arguments,
)
def split_into_blocks(codes: Int32Array, states: Int64Array, blocks: NDArray[np.uint8]) -> None:
    """Assign the i-th of a code's n rows to block `i * k // n`, without a division.

    `states[code]` holds that quotient and its remainder for the code's next row, then k and n.
    """
    for row in range(codes.size):
        state = states[uint64(codes[row])]
        remainder = state[_REMAINDER] + state[_BLOCK_COUNT]
        blocks[row] = state[_QUOTIENT]
        carry = remainder >= state[_ROW_COUNT]
        state[_QUOTIENT] += carry
        state[_REMAINDER] = remainder - state[_ROW_COUNT] * carry  # branchless
