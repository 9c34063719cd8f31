"""The kernel that selects the pairs of a chunk that have the largest keys."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.pairs import build_pair_loader, get_operand_types, get_row_count
from errfold.kernels.ranking import (
    MIN_NORMAL,
    NAN_KEY,
    OMITTED_KEY,
    RANKING_BLOCK_SIZE,
    ZERO_KEY,
    compute_underflowed_key,
    to_bits,
)
from errfold.kernels.registers import build_stack_allocator
from errfold.kernels.segments import PAST_THE_END, build_segment_getter
from errfold.kernels.signatures import INTEGERS, array_type, uint64
from errfold.kernels.spec import ERRORS, TRUTH, Program, Slots, Spec

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Dispatcher, Int64Array, OperandArray, Operands

# The columns of an array of selected pairs. The last two hold the bits of float64 values.
KEY, INDEX, TRUTH_BITS, PREDICTION_BITS = range(4)
COLUMN_COUNT = 4

_NO_PROGRAM = Program(Slots(0, 0, 0, 0), (), (), (), 0)
_UNDERFLOW_FLAG = NAN_KEY + 1  # in place of a key that must be computed again


@inline_function
def _keep_largest(keys: Int64Array, size: int, limit: int) -> tuple[int, int]:
    """Return the key of rank `limit` in `keys[:size]`, and how many larger ones it moves first.

    Bisecting the range of the keys needs only vectorised counts, and has no quadratic case.
    """
    low = high = keys[0]
    for index in range(size):
        low = keys[uint64(index)] if keys[uint64(index)] < low else low
        high = keys[uint64(index)] if keys[uint64(index)] > high else high
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # rounds up, and cannot overflow
        count = 0
        for index in range(size):
            count += keys[uint64(index)] >= middle
        if count < limit:
            high = middle - 1
        elif count > limit:
            low = middle
        else:
            for index in range(size):
                key = keys[uint64(index)]
                high = key if (key >= middle) & (key < high) else high
            low = high
    larger_count = 0
    for index in range(size):
        key = keys[uint64(index)]
        keys[uint64(larger_count)] = key
        larger_count += key > low
    return low, larger_count


def _build_key_writer(spec: Spec) -> Dispatcher:
    """Return `write_keys(operands, start, stop, keys)`, which returns the largest of the keys."""
    load_pair = build_pair_loader(spec)
    get_segment = build_segment_getter(spec)
    omits_truth, omits_prediction = spec.omissions

    @inline_function
    def write_keys(operands: Operands, start: int, stop: int, keys: Int64Array) -> int:
        max_key = OMITTED_KEY
        first = start
        while first < stop:
            segment = get_segment(operands, first)
            end = stop if stop < segment[TRUTH].size else segment[TRUTH].size
            for index in range(first, end):
                y, p, weight, is_masked = load_pair(segment, 0, index)
                square = (y - p) * (y - p)
                product = weight * square
                key = to_bits(abs(product))
                tiny_key = _UNDERFLOW_FLAG if (y != p) & (weight > 0.0) else ZERO_KEY
                key = tiny_key if (square < MIN_NORMAL) | (product < MIN_NORMAL) else key
                key = NAN_KEY if product != product else key
                is_dropped = is_masked | (omits_truth & (y != y)) | (omits_prediction & (p != p))
                key = OMITTED_KEY if is_dropped else key
                keys[uint64(index - start)] = key
                max_key = key if key > max_key else max_key
            first = end
        if max_key == _UNDERFLOW_FLAG:
            max_key = OMITTED_KEY
            for index in range(start, stop):
                key = keys[uint64(index - start)]
                if key == _UNDERFLOW_FLAG:
                    y, p, weight, _ = load_pair(get_segment(operands, index), 0, index)
                    key = keys[uint64(index - start)] = compute_underflowed_key(y - p, weight)
                max_key = key if key > max_key else max_key
        return max_key

    return write_keys


def get_selection_kernel(spec: Spec) -> Kernel:
    """Return a kernel that writes the pairs with the largest keys to `pairs`, and counts them.

    It selects `limit` keys of at least `min_key`, from the ascending `blocks`. `ranked_blocks`
    are the same in descending order of `bounds`, which the kernel tightens. Of the pairs that tie
    for the last rank, it selects all if `keeps_ties`, and otherwise the first. `candidates` is
    scratch space.
    """
    return _compile_selection(spec._replace(program=_NO_PROGRAM, errors=None, others=()))


@functools.cache
def _compile_selection(spec: Spec) -> Kernel:
    load_pair = build_pair_loader(spec)
    get_segment = build_segment_getter(spec)
    write_keys = _build_key_writer(spec)
    allocate_keys = build_stack_allocator(RANKING_BLOCK_SIZE, "int64")

    def select_pairs(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        bounds: Int64Array,
        blocks: Int64Array,
        ranked_blocks: Int64Array,
        min_key: int,
        keeps_ties: bool,
        limit: int,
        candidates: Int64Array,
        pairs: Int64Array,
    ) -> int:
        operands = (truth, prediction, weights, mask)
        row_count = get_segment(operands, PAST_THE_END)[TRUTH].size
        keys = allocate_keys()

        # 1. Find the smallest selected key. Best first, so that rising errors cost no more.
        last_key = min_key - 1
        larger_count = 0  # of the `candidates`, which are all the keys seen above `last_key`
        for block in ranked_blocks:
            if bounds[block] <= last_key:
                break
            start = block * RANKING_BLOCK_SIZE
            size = min(RANKING_BLOCK_SIZE, row_count - start)
            bounds[block] = write_keys(operands, start, start + size, keys)
            for step in range(size if bounds[block] > last_key else 0):
                candidates[uint64(larger_count)] = keys[step]
                larger_count += keys[step] > last_key
            if larger_count >= 2 * limit:
                last_key, larger_count = _keep_largest(candidates, larger_count, limit)
        if larger_count >= limit:
            last_key, larger_count = _keep_largest(candidates, larger_count, limit)
        tie_count = 0
        if last_key >= min_key:
            tie_count = row_count if keeps_ties else limit - larger_count

        # 2. Copy the pairs, in the order of their indices.
        count = 0
        for block in blocks:
            if bounds[block] < last_key + (tie_count == 0):
                continue
            start = block * RANKING_BLOCK_SIZE
            size = min(RANKING_BLOCK_SIZE, row_count - start)
            write_keys(operands, start, start + size, keys)
            for step in range(size):
                # The capacity is reached only if another thread changes the input.
                if keys[step] >= last_key + (tie_count == 0) and count < len(pairs):
                    tie_count -= keys[step] == last_key
                    y, p, _, _ = load_pair(get_segment(operands, start + step), 0, start + step)
                    pairs[count, KEY] = keys[step]
                    pairs[count, INDEX] = start + step
                    pairs[count, TRUTH_BITS] = to_bits(y)
                    pairs[count, PREDICTION_BITS] = to_bits(p)
                    count += 1
        return count

    def are_arguments_valid(*arguments: np.ndarray) -> bool:
        *operands, bounds, blocks, ranked_blocks, min_key, _, limit, candidates, pairs = arguments
        return bool(
            bounds.size == -(-get_row_count(spec, operands) // RANKING_BLOCK_SIZE)
            and are_in_bounds(blocks, bounds.size)
            and are_in_bounds(ranked_blocks, bounds.size)
            and min_key > OMITTED_KEY
            and 0 < 2 * limit <= candidates.size - RANKING_BLOCK_SIZE
            and pairs.shape[1] == COLUMN_COUNT
        )

    argument_types = [
        *get_operand_types(spec)[:ERRORS],
        INTEGERS,  # bounds
        INTEGERS,  # blocks
        INTEGERS,  # ranked_blocks
        int,  # min_key
        bool,  # keeps_ties
        int,  # limit
        INTEGERS,  # candidates
        array_type(np.int64, 2),  # pairs
    ]
    return compile_kernel(select_pairs, argument_types, are_arguments_valid, spec)
