"""Ranking pairs by their weighted squared error, through integer keys.

A key is the int64 view of `weight * (error * error)`, so keys order as those products do. Where
the square or the product would underflow, the key's exponent field continues below zero.

The aggregation loops record an upper bound of the keys in each block of a chunk. The selection
kernel then reads only the blocks whose bound can still reach the largest keys.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from errfold.kernels.compiler import inline_function
from errfold.kernels.spec import ABS_ERROR, WEIGHT, Spec

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Dispatcher, FloatArray, Int64Array, Sums

RANKING_BLOCK_SIZE = 256  # the pairs that share a bound

MANTISSA_BITS = 52
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
EXPONENT_BIAS = 1023
ONE_KEY = EXPONENT_BIAS << MANTISSA_BITS
NAN_KEY = (2047 << MANTISSA_BITS) + 1  # above the key of infinity
OMITTED_KEY = -(2047 << MANTISSA_BITS)
ZERO_KEY = OMITTED_KEY + 1

MIN_NORMAL = sys.float_info.min
_MIN_EXPONENT = -2046 - EXPONENT_BIAS  # the smallest whose keys are above ZERO_KEY
_SUBNORMAL_SHIFT = 64
_SUBNORMAL_FACTOR = 2.0**_SUBNORMAL_SHIFT


class BlockSummaries(NamedTuple):
    """What an aggregation loop records about each block of one chunk."""

    bounds: Int64Array  # no key in the block is larger
    squared_errors: FloatArray  # weighted; these add up to the chunk's total


def allocate_block_summaries(pair_count: int) -> BlockSummaries:
    block_count = -(-pair_count // RANKING_BLOCK_SIZE)
    return BlockSummaries(np.full(block_count, OMITTED_KEY, np.int64), np.zeros(block_count))


@inline_function
def to_bits(value: float) -> int:
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@inline_function
def _split_float(value: float) -> tuple[float, int]:
    """Return the significand in [1, 2) and the exponent of a positive `value`."""
    exponent = -EXPONENT_BIAS
    if value < MIN_NORMAL:
        value *= _SUBNORMAL_FACTOR
        exponent -= _SUBNORMAL_SHIFT
    bits = to_bits(value)
    significand = np.int64(bits & MANTISSA_MASK | ONE_KEY).view(np.float64)
    return significand, exponent + (bits >> MANTISSA_BITS)


@inline_function
def compute_underflowed_key(error: float, weight: float) -> int:
    """Return the key of a non-zero `error` and a positive `weight`, without any underflow."""
    error_significand, error_exponent = _split_float(abs(error))
    weight_significand, weight_exponent = _split_float(weight)
    exponent = weight_exponent + 2 * error_exponent
    if exponent < _MIN_EXPONENT:
        exponent = _MIN_EXPONENT
    product = weight_significand * (error_significand * error_significand)
    return to_bits(product) - ONE_KEY + ((exponent + EXPONENT_BIAS) << MANTISSA_BITS)


@functools.cache
def build_summary_recorder(spec: Spec) -> Dispatcher:
    """Return `record_summary(start, stop, outputs, sums)`, given the `sums` of those pairs."""
    total_slot, maximum_slot = spec.program.ranking_slots or (0, 0)
    has_unit_weights = spec.has_unit_weights

    @inline_function
    def record_summary(
        start: int, stop: int, outputs: tuple[Int64Array, Int64Array, FloatArray], sums: Sums
    ) -> None:
        _, bounds, squared_errors = outputs
        # The maximum misses a pair whose square underflows, and a NaN with its sign bit set.
        weight = 0.0 if has_unit_weights else sums[WEIGHT]
        underflow_bound = (weight + 1.0) * (2.0 * MIN_NORMAL)
        maximum = sums[maximum_slot]
        bound = to_bits(maximum if maximum > underflow_bound else underflow_bound)
        if sums[total_slot] != sums[total_slot]:
            bound = NAN_KEY
        elif sums[ABS_ERROR] == 0.0:
            bound = ZERO_KEY
        block = np.uint64(start) // np.uint64(RANKING_BLOCK_SIZE)
        squared_errors[block] += sums[total_slot]
        while np.int64(block) * RANKING_BLOCK_SIZE < stop:
            if bound > bounds[block]:
                bounds[block] = bound
            block += np.uint64(1)

    return record_summary
