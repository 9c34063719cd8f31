"""Kernels that reduce each forecast's quantiles or members to the operands of terms.

The kernels read a table with the address and the stride of each column, and work on LANES
forecasts at a time. The last such vector may overlap the one before it.
"""

from __future__ import annotations

import functools
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.loading import build_loader, build_operand_factory, prefetch_address
from errfold.kernels.registers import build_stack_allocator
from errfold.kernels.signatures import FLOATS, INTEGERS, ArgumentType, array_type, int64
from errfold.kernels.sorting_networks import get_tile_size, merge_quads, sort_quads
from errfold.kernels.transpose import transpose_8_by_8
from errfold.kernels.vectors import (
    LANES,
    VECTOR_BYTES,
    are_finite,
    broadcast_scalar,
    build_vector_loaders,
    load_vector,
    store_vector,
    vector_equal,
    vector_greater_equal,
    vector_max,
)

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Dispatcher, FloatArray, Int64Array
    from errfold.kernels.vectors import Vector

# The rows of a summary. POINT is NaN if any column is, and infinite if any is, so that the loops
# omit or reject the forecast. CROSSING is the maximum decrease from one quantile to the next.
POINT, LOSS, CROSSING, FIRST_COPY = range(4)
# RANK is below + ties * (members + 1), from the counts of members below and equal to the truth.
FAIR_LOSS, VARIANCE, RANK, FIRST_EVENT = range(2, 6)

_ADDRESS, _STRIDE = range(2)
_LEVEL_PREFETCH_ROWS = 16 * LANES
_MEMBER_PREFETCH_ROWS = 4 * LANES
_STRIP_ROWS = 4096
_MAX_COLUMNS_PER_PASS = 5
_TABLE = array_type(np.int64, 2)
_ROWS = array_type(np.float64, 2)


@inline_function
def _compute_pinball(error: Vector, level: float) -> Vector:
    return vector_max(error * broadcast_scalar(level), error * broadcast_scalar(level - 1.0))


@inline_function
def _get_address(out: FloatArray, row: int, start: int) -> int:
    return int64(out.ctypes.data) + 8 * (row * out.shape[1] + start)  # type: ignore[no-any-return]


@functools.cache
def _build_column_functions(
    dtype: np.dtype[np.generic],
) -> tuple[Dispatcher, Dispatcher, Dispatcher]:
    item_size = dtype.itemsize
    load_contiguous, load_strided = build_vector_loaders(dtype)
    load = build_loader(dtype)
    view_items = build_operand_factory(dtype)

    @inline_function
    def load_column(columns: Int64Array, column: int, start: int) -> Vector:
        stride = columns[column, _STRIDE]
        address = columns[column, _ADDRESS] + start * stride
        return load_contiguous(address) if stride == item_size else load_strided(address, stride)

    @inline_function
    def prefetch_column(columns: Int64Array, column: int, start: int) -> None:
        """Prefetch a vector. Interleaved columns each prefetch a part of their shared rows."""
        stride = columns[column, _STRIDE]
        address = columns[column, _ADDRESS] + start * stride
        address += 0 if stride == item_size else column * (LANES - 1) * item_size
        for line in range(0, LANES * item_size, 64):
            prefetch_address(address + line)

    @inline_function
    def mark_non_finite(columns: Int64Array, start: int, out: FloatArray) -> None:
        for row in range(start, start + LANES):
            if (out[LOSS, row] - out[LOSS, row]) + (out[POINT, row] - out[POINT, row]) != 0.0:
                for address, stride in columns:
                    value = load(view_items(address + row * stride, 1), 0, 0)
                    if abs(value) == inf or (value != value and abs(out[POINT, row]) != inf):
                        out[POINT, row] = value

    return load_column, prefetch_column, mark_non_finite


@functools.cache
def get_quantiles_kernel(dtype: np.dtype[np.generic]) -> Kernel:
    """Return a kernel that summarises the first columns, one for each of the `levels`.

    It copies the column `point` to POINT, and `copied_columns` to the last rows.
    """
    load_column, prefetch_column, mark_non_finite = _build_column_functions(dtype)
    item_size = dtype.itemsize
    allocate_strip = build_stack_allocator((1, 2 * _STRIP_ROWS))

    @inline_function
    def store_summary(
        columns: Int64Array,
        point: int,
        copied_columns: Int64Array,
        start: int,
        loss: Vector,
        crossing: Vector,
        out: FloatArray,
    ) -> None:
        value = load_column(columns, point, start)
        store_vector(_get_address(out, POINT, start), value)
        store_vector(_get_address(out, LOSS, start), loss)
        store_vector(_get_address(out, CROSSING, start), crossing)
        for index in range(copied_columns.size):
            store_vector(
                _get_address(out, FIRST_COPY + index, start),
                load_column(columns, copied_columns[index], start),
            )
        if not are_finite(loss + value):
            mark_non_finite(columns, start, out)

    def summarise_quantiles(
        columns: Int64Array,
        levels: FloatArray,
        point: int,
        copied_columns: Int64Array,
        y: FloatArray,
        out: FloatArray,
    ) -> None:
        zero = broadcast_scalar(0.0)
        level_weight = broadcast_scalar(1.0 / levels.size)
        strip = allocate_strip()
        # Many concurrent memory streams are slow, so each pass reads a few columns of a strip.
        columns_per_pass = (
            _MAX_COLUMNS_PER_PASS if columns[0, _STRIDE] == item_size else levels.size
        )
        for strip_start in range(0, y.size, _STRIP_ROWS):
            for first_column in range(0, levels.size, columns_per_pass):
                end_column = min(first_column + columns_per_pass, levels.size)
                for row in range(strip_start, min(strip_start + _STRIP_ROWS, y.size), LANES):
                    start = min(row, y.size - LANES)
                    partial_sums = _get_address(strip, 0, 2 * (row - strip_start))
                    truth = load_vector(int64(y.ctypes.data) + 8 * start)
                    prefetch_address(int64(y.ctypes.data) + 8 * (start + _LEVEL_PREFETCH_ROWS))
                    loss, crossing, previous = zero, zero, broadcast_scalar(-inf)
                    if first_column:
                        loss, crossing = (
                            load_vector(partial_sums),
                            load_vector(partial_sums + VECTOR_BYTES),
                        )
                        previous = load_column(columns, first_column - 1, start)
                    for column in range(first_column, end_column):
                        prefetch_column(columns, column, start + _LEVEL_PREFETCH_ROWS)
                        value = load_column(columns, column, start)
                        loss = loss + _compute_pinball(truth - value, levels[column])
                        crossing = vector_max(previous - value, crossing)
                        previous = value
                    if end_column < levels.size:
                        store_vector(partial_sums, loss)
                        store_vector(partial_sums + VECTOR_BYTES, crossing)
                    else:
                        store_summary(
                            columns,
                            point,
                            copied_columns,
                            start,
                            loss * level_weight,
                            crossing,
                            out,
                        )

    def are_arguments_valid(
        columns: Int64Array,
        levels: FloatArray,
        point: int,
        copied_columns: Int64Array,
        y: FloatArray,
        out: FloatArray,
    ) -> bool:
        return bool(
            0 < levels.size <= len(columns)
            and are_in_bounds(np.append(copied_columns, point), len(columns))
            and out.shape == (FIRST_COPY + copied_columns.size, y.size)
            and y.size >= LANES
        )

    arguments: list[ArgumentType] = [_TABLE, FLOATS, int, INTEGERS, FLOATS, _ROWS]
    return compile_kernel(summarise_quantiles, arguments, are_arguments_valid, dtype)


@functools.cache
def get_wis_parts_kernel(dtype: np.dtype[np.generic]) -> Kernel:
    """Return a kernel that writes the dispersion, overprediction and underprediction to `out`."""
    load_column, _, _ = _build_column_functions(dtype)

    def split_wis(columns: Int64Array, levels: FloatArray, y: FloatArray, out: FloatArray) -> None:
        zero = broadcast_scalar(0.0)
        half = broadcast_scalar(0.5)
        level_weight = broadcast_scalar(2.0 / levels.size)
        interval_count = levels.size // 2
        for row in range(0, y.size, LANES):
            start = min(row, y.size - LANES)
            truth = load_vector(int64(y.ctypes.data) + 8 * start)
            median = load_column(columns, interval_count, start)
            dispersion = zero
            over = vector_max(median - truth, zero) * half
            under = vector_max(truth - median, zero) * half
            for interval in range(interval_count):
                low = load_column(columns, interval, start)
                high = load_column(columns, levels.size - 1 - interval, start)
                dispersion = dispersion + (high - low) * broadcast_scalar(levels[interval])
                over = over + vector_max(low - truth, zero)
                under = under + vector_max(truth - high, zero)
            store_vector(_get_address(out, 0, start), dispersion * level_weight)
            store_vector(_get_address(out, 1, start), over * level_weight)
            store_vector(_get_address(out, 2, start), under * level_weight)

    def are_arguments_valid(
        columns: Int64Array, levels: FloatArray, y: FloatArray, out: FloatArray
    ) -> bool:
        return 0 < levels.size <= len(columns) and out.shape == (3, y.size) and y.size >= LANES

    return compile_kernel(split_wis, [_TABLE, FLOATS, FLOATS, _ROWS], are_arguments_valid, dtype)


@functools.cache
def get_members_kernel(dtype: np.dtype[np.generic]) -> Kernel:
    """Return a kernel that summarises an ensemble, whose point prediction is its mean.

    CRPS is twice the mean pinball loss of the sorted members, a sum in which nothing cancels.
    Each row of `thresholds` holds the fields of an `EventFraction`, whose members are counted.
    """
    load_column, prefetch_column, mark_non_finite = _build_column_functions(dtype)
    is_double = dtype.itemsize == 8
    view_floats = build_operand_factory(np.dtype(np.float64))

    @inline_function
    def is_row_major(columns: Int64Array) -> bool:
        are_adjacent = is_double and len(columns) >= 8 and not columns[0, _STRIDE] & 7
        for column in range(1, len(columns)):
            are_adjacent &= columns[column, _ADDRESS] == columns[0, _ADDRESS] + 8 * column
            are_adjacent &= columns[column, _STRIDE] == columns[0, _STRIDE]
        return are_adjacent

    @inline_function
    def transpose_rows(columns: Int64Array, start: int, tile: FloatArray) -> None:
        rows = view_floats(columns[0, _ADDRESS], 0)
        row_stride = columns[0, _STRIDE] >> 3
        for column in range(0, len(columns), 8):
            first_column = min(column, len(columns) - 8)
            for lane in range(0, LANES, 8):
                offset = (start + lane) * row_stride + first_column
                transpose_8_by_8(rows, offset, row_stride, tile, first_column * LANES + lane, LANES)

    @inline_function
    def count_events(members: int, member_count: int, threshold: float, rounded: float) -> Vector:
        count = broadcast_scalar(0.0)
        for column in range(member_count):
            value = load_vector(members + column * VECTOR_BYTES)
            count = count + vector_max(
                vector_greater_equal(value, broadcast_scalar(threshold)),
                vector_equal(value, broadcast_scalar(rounded)),
            )
        return count

    @inline_function
    def encode_rank(members: int, member_count: int, truth: Vector) -> Vector:
        at_or_below = ties = broadcast_scalar(0.0)
        for column in range(member_count):
            value = load_vector(members + column * VECTOR_BYTES)
            at_or_below = at_or_below + vector_greater_equal(truth, value)
            ties = ties + vector_equal(truth, value)
        return at_or_below + ties * broadcast_scalar(float(member_count))

    def summarise_members(
        columns: Int64Array,
        network: Int64Array,
        thresholds: FloatArray,
        needs_losses: int,
        needs_rank: int,
        y: FloatArray,
        tile: FloatArray,
        out: FloatArray,
    ) -> None:
        member_count = len(columns)
        members = int64(tile.ctypes.data)
        zero = broadcast_scalar(0.0)
        step = 1.0 / member_count
        fair_step = 1.0 / max(member_count - 1, 1)
        needs_transpose = is_row_major(columns)
        for row in range(0, y.size, LANES):
            start = min(row, y.size - LANES)
            if needs_transpose:
                transpose_rows(columns, start, tile)
            else:
                for column in range(member_count):
                    store_vector(
                        members + column * VECTOR_BYTES, load_column(columns, column, start)
                    )
            # Subtracting the first member keeps a large offset from costing the mean precision.
            first = load_vector(members)
            deviations = zero
            for column in range(member_count):
                if not needs_losses:
                    prefetch_column(columns, column, start + _MEMBER_PREFETCH_ROWS)
                deviations = deviations + (load_vector(members + column * VECTOR_BYTES) - first)
            mean = first + deviations * broadcast_scalar(step)
            store_vector(_get_address(out, POINT, start), mean)
            store_vector(_get_address(out, LOSS, start), zero)
            if not are_finite(mean):
                mark_non_finite(columns, start, out)
            truth = load_vector(int64(y.ctypes.data) + 8 * start)
            for event in range(len(thresholds)):
                count = count_events(
                    members, member_count, thresholds[event, 0], thresholds[event, 1]
                )
                store_vector(_get_address(out, FIRST_EVENT + event, start), count)
            if needs_rank:
                rank = encode_rank(members, member_count, truth)
                store_vector(_get_address(out, RANK, start), rank)
            if not needs_losses:
                continue
            sort_quads(members, member_count)
            for pair in range(len(network)):
                # Prefetching between the merges overlaps memory access with sorting.
                if pair < member_count:
                    prefetch_column(columns, pair, start + _MEMBER_PREFETCH_ROWS)
                merge_quads(members + network[pair, 0], members + network[pair, 1])
            loss = fair_loss = deviations = squares = zero
            count_below = zero  # of the members on each side of the current one
            count_above = broadcast_scalar(member_count - 1.0)
            half = broadcast_scalar(0.5)
            for column in range(member_count):
                if column >= len(network):
                    prefetch_column(columns, column, start + _MEMBER_PREFETCH_ROWS)
                value = load_vector(members + column * VECTOR_BYTES)
                over = value - truth
                under = truth - value
                deviation = value - mean
                fair = vector_max(under * count_below, over * count_above)
                loss = loss + (fair + vector_max(over, under) * half)
                fair_loss = fair_loss + fair
                count_below = count_below + broadcast_scalar(1.0)
                count_above = count_above - broadcast_scalar(1.0)
                deviations = deviations + deviation
                squares = squares + deviation * deviation
            squared_deviations = vector_max(
                zero, squares - deviations * deviations * broadcast_scalar(step)
            )
            store_vector(_get_address(out, LOSS, start), loss * broadcast_scalar(step * step))
            store_vector(
                _get_address(out, FAIR_LOSS, start), fair_loss * broadcast_scalar(step * fair_step)
            )
            store_vector(
                _get_address(out, VARIANCE, start), squared_deviations * broadcast_scalar(fair_step)
            )

    def are_arguments_valid(
        columns: Int64Array,
        network: Int64Array,
        thresholds: FloatArray,
        needs_losses: int,
        needs_rank: int,
        y: FloatArray,
        tile: FloatArray,
        out: FloatArray,
    ) -> bool:
        return bool(
            tile.size >= get_tile_size(len(columns))
            and out.shape == (FIRST_EVENT + len(thresholds), y.size)
            and thresholds.shape[1] == 2
            and y.size >= LANES
            and are_in_bounds(network, VECTOR_BYTES * len(columns))
        )

    arguments: list[ArgumentType] = [_TABLE, _TABLE, _ROWS, int, int, FLOATS, FLOATS, _ROWS]
    return compile_kernel(summarise_members, arguments, are_arguments_valid, dtype)
