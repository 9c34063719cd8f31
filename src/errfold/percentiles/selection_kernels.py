"""Kernels that select the order statistics of each group's errors, in memory."""

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import inline_function, kernel
from errfold.kernels.loading import prefetch
from errfold.kernels.signatures import FLOATS, GROUP_INDICES, INTEGERS, array_type, uint64
from errfold.kernels.spec import ERROR_SENTINEL

FloatArray = NDArray[np.float64]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]

_INTEGER_MATRIX = array_type(np.int64, 2)
_PREFETCH_DISTANCE = 32
_MAX_HARDWARE_STREAMS = 32  # the write streams that the hardware prefetcher tracks

# The length of an exact sum of float64 weights: 32 bits per limb, with spare bits for carries.
LIMB_COUNT = 68


def _check_count_arguments(errors: FloatArray, groups: Int32Array, counts: Int64Array) -> bool:
    return groups.size in (1, errors.size) and are_in_bounds(groups, counts.size)


def _check_scatter_arguments(
    errors: FloatArray,
    weights: FloatArray,
    groups: Int32Array,
    cursors: Int64Array,
    output_errors: FloatArray,
    output_weights: FloatArray,
) -> bool:
    present_groups = np.broadcast_to(groups, errors.shape)[errors != ERROR_SENTINEL]
    output_size = output_errors.size
    return (
        _check_count_arguments(errors, groups, cursors)
        and (weights.size, output_weights.size) in ((0, 0), (errors.size, output_size))
        and are_in_bounds(
            cursors + np.bincount(present_groups, minlength=cursors.size), output_size + 1
        )
    )


def _check_offsets(errors: Int64Array, offsets: Int64Array, values: Int64Array) -> bool:
    return are_in_bounds(offsets, errors.size + 1) and len(values) == offsets.size - 1


def _check_rank_arguments(
    errors: Int64Array, offsets: Int64Array, ranks: Int64Array, values: Int64Array
) -> bool:
    sizes = np.diff(offsets)[:, None]
    return (
        _check_offsets(errors, offsets, values)
        and ranks.shape == values.shape
        and bool(((sizes == 0) | ((ranks >= 0) & (ranks < sizes))).all())
    )


def _check_weighted_arguments(
    errors: Int64Array,
    weights: Int64Array,
    offsets: Int64Array,
    limbs: Int64Array,
    values: Int64Array,
) -> bool:
    return (
        _check_offsets(errors, offsets, values)
        and weights.size == errors.size
        and limbs.size == LIMB_COUNT
        and values.shape[1] >= 2
    )


@kernel(FLOATS, GROUP_INDICES, INTEGERS, argument_check=_check_count_arguments)
def count_by_group(errors: FloatArray, groups: Int32Array, counts: Int64Array) -> None:
    """Count each group's errors that are not `ERROR_SENTINEL`. `groups` of size 1 is broadcast."""
    step = 1 if groups.size > 1 else 0
    for index in range(errors.size):
        counts[uint64(groups[uint64(index * step)])] += errors[index] != ERROR_SENTINEL


@kernel(
    FLOATS, FLOATS, GROUP_INDICES, INTEGERS, FLOATS, FLOATS, argument_check=_check_scatter_arguments
)
def scatter_by_group(
    errors: FloatArray,
    weights: FloatArray,
    groups: Int32Array,
    cursors: Int64Array,
    output_errors: FloatArray,
    output_weights: FloatArray,
) -> None:
    """Append each error that is not `ERROR_SENTINEL`, and its weight, at its group's cursor.

    `groups` of size 1 is broadcast, and `weights` may be empty.
    """
    step = 1 if groups.size > 1 else 0
    for index in range(errors.size):
        if index + _PREFETCH_DISTANCE < groups.size and cursors.size > _MAX_HARDWARE_STREAMS:
            prefetch(output_errors, 0, cursors[uint64(groups[uint64(index + _PREFETCH_DISTANCE)])])
        if errors[index] != ERROR_SENTINEL:
            group = uint64(groups[uint64(index * step)])
            cursor = uint64(cursors[group])
            cursors[group] = cursor + uint64(1)
            output_errors[cursor] = errors[index]
            if weights.size:
                output_weights[cursor] = weights[index]


@inline_function
def _choose_pivot(
    errors: Int64Array, start: int, stop: int, seed: np.uint64
) -> tuple[int, np.uint64]:
    """Return the median of three samples, and the next seed.

    Two of the samples are pseudo-random, so that no common input order takes quadratic time.
    """
    seed = seed * uint64(6364136223846793005) + uint64(1442695040888963407)
    size = uint64(stop - start)
    low_mask = uint64(0xFFFFF)
    first = errors[uint64(start) + (((seed >> uint64(44)) * size) >> uint64(20))]
    second = errors[uint64(start) + ((((seed >> uint64(24)) & low_mask) * size) >> uint64(20))]
    third = errors[uint64(start) + (size >> uint64(1))]
    return max(min(first, second), min(max(first, second), third)), seed


@inline_function
def _partition_errors(
    errors: Int64Array, weights: Int64Array | None, start: int, stop: int, bound: int
) -> int:
    """Move the errors below `bound` to the front, without a branch, and return their end index."""
    split = start
    for index in range(start, stop):
        source = uint64(index)
        target = uint64(split)
        error = errors[source]
        errors[source] = errors[target]
        errors[target] = error
        if weights is not None:
            weights[source], weights[target] = weights[target], weights[source]
        split += error < bound
    return split


@kernel(INTEGERS, INTEGERS, _INTEGER_MATRIX, _INTEGER_MATRIX, argument_check=_check_rank_arguments)
def select_ranks(
    errors: Int64Array, offsets: Int64Array, ranks: Int64Array, values: Int64Array
) -> None:
    """Quickselect the ascending `ranks[g]` of `errors[offsets[g]:offsets[g + 1]]` into `values[g]`.

    Errors and values are int64 views of floats. `errors` is reordered. Empty groups are skipped.
    """
    seed = uint64(1)
    for group in range(offsets.size - 1):
        group_start = offsets[group]
        if group_start == offsets[group + 1]:
            continue
        resolved_end = group_start  # a target before this index needs no more partitioning
        for column in range(ranks.shape[1]):
            target = group_start + ranks[group, column]
            start = resolved_end
            stop = offsets[group + 1]
            while target >= resolved_end:
                if target == start:  # the minimum, as for the upper rank of an interpolation
                    pivot = errors[start]
                    for index in range(start, stop):
                        pivot = min(pivot, errors[uint64(index)])
                    split = start
                else:
                    pivot, seed = _choose_pivot(errors, start, stop, seed)
                    split = _partition_errors(errors, None, start, stop, pivot)
                if target < split:
                    stop = split
                elif split > start:
                    start = split
                else:  # the pivot is the minimum: resolve all its ties at once
                    resolved_end = _partition_errors(errors, None, start, stop, pivot + 1)
                    start = resolved_end
            values[group, column] = errors[target]


@inline_function
def _add_weights(limbs: Int64Array, weights: Int64Array, start: int, stop: int, factor: int) -> int:
    """Add `factor * weights[start:stop]` to `limbs` exactly, and return the sign of the total."""
    for index in range(start, stop):
        bits = weights[uint64(index)]
        exponent = max(bits >> 52, 1)
        mantissa = bits - ((exponent - 1) << 52)
        limb = uint64(exponent >> 5)
        shift = exponent & 31
        low = (mantissa & 0xFFFFFFFF) << shift
        high = (mantissa >> 32) << shift
        limbs[limb] += factor * (low & 0xFFFFFFFF)
        limbs[limb + uint64(1)] += factor * ((low >> 32) + (high & 0xFFFFFFFF))
        limbs[limb + uint64(2)] += factor * (high >> 32)
        if index & 0xFFFFFF == 0xFFFFFF:
            _propagate_carries(limbs)
    return _propagate_carries(limbs)


@inline_function
def _propagate_carries(limbs: Int64Array) -> int:
    """Reduce each limb but the last to 32 bits, and return the sign of the total."""
    carry = 0
    seen_bits = 0
    for limb in range(LIMB_COUNT - 1):
        total = limbs[limb] + carry
        limbs[limb] = total & 0xFFFFFFFF
        carry = total >> 32
        seen_bits |= total & 0xFFFFFFFF
    limbs[LIMB_COUNT - 1] += carry
    return -1 if limbs[LIMB_COUNT - 1] < 0 else int((seen_bits | limbs[LIMB_COUNT - 1]) != 0)


@kernel(
    INTEGERS,
    INTEGERS,
    INTEGERS,
    INTEGERS,
    _INTEGER_MATRIX,
    argument_check=_check_weighted_arguments,
)
def select_weighted_medians(
    errors: Int64Array,
    weights: Int64Array,
    offsets: Int64Array,
    limbs: Int64Array,
    values: Int64Array,
) -> None:
    """Write each group's lower and upper weighted median to `values[group]`.

    They are the smallest errors whose cumulative weight reaches half, and exceeds half. Errors,
    weights and values are int64 views of floats. The weights are summed exactly, so rounding cannot
    move the median.
    """
    seed = uint64(1)
    for group in range(offsets.size - 1):
        start = offsets[group]
        stop = offsets[group + 1]
        for limb in range(LIMB_COUNT):
            limbs[limb] = 0
        # `limbs` holds the weight before `start` minus the weight from `start` on.
        _add_weights(limbs, weights, start, stop, -1)
        while start < stop:
            pivot, seed = _choose_pivot(errors, start, stop, seed)
            split = _partition_errors(errors, weights, start, stop, pivot)
            is_minimum = split == start
            if is_minimum:
                split = _partition_errors(errors, weights, start, stop, pivot + 1)
            sign = _add_weights(limbs, weights, start, split, 2)
            if sign < 0:
                start = split
            elif is_minimum:
                upper_median = pivot
                if sign == 0:
                    upper_median = errors[split]
                    for index in range(split, offsets[group + 1]):
                        upper_median = min(upper_median, errors[index])
                values[group, 0] = pivot
                values[group, 1] = upper_median
                break
            else:
                _add_weights(limbs, weights, start, split, -2)
                stop = split
