"""Operands stored as segments, like Arrow's chunked arrays. Kernels read them without a copy."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.compiler import inline_function
from errfold.kernels.deferred import intrinsic, types
from errfold.kernels.loading import build_operand_factory
from errfold.kernels.signatures import array_type
from errfold.kernels.spec import MASK, PREDICTION, TRUTH, WEIGHTS, Spec

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from errfold.kernels.type_aliases import (
        Dispatcher,
        Int64Array,
        Intrinsic,
        Lowering,
        Operands,
        TypingContext,
    )

# The columns of a segment table. A segment without nulls has the validity address 0. In the table
# of a region, the first segment may start before row 0, and the last ends where the region ends.
FIRST_ROW, LENGTH, VALUES_ADDRESS, VALIDITY_ADDRESS, OFFSET = range(5)
SEGMENTS = array_type(np.int64, 2)

PAST_THE_END = 1 << 62  # a row index beyond any table


def count_rows(segments: NDArray[Any]) -> int:
    return int(segments.item(-1, FIRST_ROW) + segments.item(-1, LENGTH))


def has_rows(segments: NDArray[Any], row_count: int) -> bool:
    """Return whether a region's segments cover `range(row_count)` without gaps or overlaps."""
    starts = segments[:, FIRST_ROW]
    stops = starts + segments[:, LENGTH]
    return bool(
        starts[0] <= 0 < stops[0]
        and (stops[:-1] == starts[1:]).all()
        and stops[-1] == row_count
        and segments.shape[1] == OFFSET + 1
    )


@inline_function
def _find_segment(segments: Int64Array, row: int) -> tuple[int, int, int, int, int]:
    """Return the table entry of the segment that contains `row`, by binary search."""
    low = 0
    high = len(segments)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if segments[middle, FIRST_ROW] <= row else (low, middle)
    return (
        segments[low, FIRST_ROW],
        segments[low, LENGTH],
        segments[low, VALUES_ADDRESS],
        segments[low, VALIDITY_ADDRESS],
        segments[low, OFFSET],
    )


@functools.cache
def build_operand_getter(dtype: np.dtype[Any] | None) -> Dispatcher:
    """Return `get_operand(segment, stop)`: a segment's values, indexed by the region's rows."""
    if dtype is None:
        return inline_function(lambda segment, stop: None)
    create_operand = build_operand_factory(dtype)
    item_size = dtype.itemsize
    return inline_function(
        lambda segment, stop: create_operand(
            segment[VALUES_ADDRESS] + item_size * (segment[OFFSET] - segment[FIRST_ROW]), stop
        )
    )


@intrinsic
def _get_unsegmented(_: TypingContext, operands: types.BaseTuple, row: types.Integer) -> Lowering:
    return operands(operands, types.int64), lambda _, __, ___, arguments: arguments[0]


@functools.cache
def build_segment_getter(spec: Spec) -> Intrinsic | Dispatcher:
    """Return `get_segment(operands, row)`, which converts segment tables to plain arrays.

    The result is valid from `row` up to `result[TRUTH].size`. If `row` is beyond the last row,
    that size is the row count.
    """
    if not spec.segmented:
        return _get_unsegmented
    get_truth = build_operand_getter(spec.truth)
    get_prediction = build_operand_getter(spec.prediction)
    get_weights = build_operand_getter(spec.weights)
    weights_index = TRUTH if spec.weights is None else WEIGHTS

    @inline_function
    def get_segment(operands: Operands, row: int) -> tuple[object, ...]:
        y = _find_segment(operands[TRUTH], row)
        p = _find_segment(operands[PREDICTION], row)
        w = _find_segment(operands[weights_index], row)
        stop = min(y[FIRST_ROW] + y[LENGTH], p[FIRST_ROW] + p[LENGTH], w[FIRST_ROW] + w[LENGTH])
        arrays = (get_truth(y, stop), get_prediction(p, stop), get_weights(w, stop))
        return arrays + operands[MASK:]

    return get_segment
