"""The kernel that accumulates seasonal differences over runs of one series' rows."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
from llvmlite import ir

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.deferred import intrinsic, types
from errfold.kernels.signatures import (
    FLOATS,
    GROUP_INDICES,
    ArgumentType,
    array_type,
    int64,
    uint64,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numba.core.base import BaseContext
    from numba.core.typing import Signature
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]
    TimeValues = NDArray[np.int32] | NDArray[np.int64] | NDArray[np.float64]
    Records = NDArray[np.void]
    Intrinsic = tuple[Signature, Callable[..., ir.Value]]

# A span is a series' history up to one time limit. Its totals are those of the series at that time.
SPAN_TOTALS = np.dtype(
    [("absolute_sum", "f8"), ("square_sum", "f8"), ("difference_count", "i8"), ("row_count", "i8")]
)

# All but `last_time` and `is_seen` cover only the rows up to the series' last limit.
SERIES_STATE = np.dtype(
    [
        *SPAN_TOTALS.descr,
        ("absolute_residual", "f8"),  # the rounding errors of the two sums
        ("square_residual", "f8"),
        ("season", "i8"),
        ("span", "i8"),  # the first span whose limit no row has passed
        ("span_stop", "i8"),
        ("is_seen", "i8"),
        ("last_time", "f8"),
        # The spacing, in ticks. A step is the time to the next row, and a lag to the next season.
        ("last_clock", "f8"),
        ("min_step", "f8"),
        ("max_step", "f8"),
        ("min_lag", "f8"),
        ("max_lag", "f8"),
        # The ring buffer of the last season: `ring_capacity` values, then any clock times.
        ("ring_offset", "i8"),
        ("ring_capacity", "i8"),
        ("ring_cursor", "i8"),
    ]
)

UNORDERED = -1  # in place of a run's index

_BLOCK_ROWS = 512  # are summed in vector registers before they join a compensated total
_MAX_EXACT_INTEGER = 2.0**53
_NOT_A_TIME = np.iinfo(np.int64).min


@intrinsic
def _add_reordered(_context: object, _total: types.Type, _term: types.Type) -> Intrinsic:
    """Add floats in a sum that LLVM may reorder, and so vectorise."""

    def generate(
        _: BaseContext, builder: ir.IRBuilder, __: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.fadd(*arguments, flags=("reassoc", "nsz", "contract"))

    return types.float64(types.float64, types.float64), generate


@intrinsic
def _replace_nan_with_zero(_context: object, _value: types.Type) -> Intrinsic:
    """Mask the bits of a NaN. A branch would stop vectorisation."""

    def generate(
        _: BaseContext, builder: ir.IRBuilder, __: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (value,) = arguments
        mask = builder.sext(builder.fcmp_ordered("ord", value, value), ir.IntType(64))
        return builder.bitcast(builder.and_(builder.bitcast(value, mask.type), mask), value.type)

    return types.float64(types.float64), generate


@inline_function
def _add_compensated(total: float, residual: float, term: float) -> tuple[float, float]:
    """Knuth's two-sum. The exact sum is that of the two results."""
    rounded = total + term
    added = rounded - total
    return rounded, residual + ((total - (rounded - added)) + (term - added))


@inline_function
def _add_differences(
    state: np.record, values: Floats, row: int, earlier: Floats, earlier_row: int, row_count: int
) -> None:
    absolute_sum = 0.0
    square_sum = 0.0
    difference_count = 0
    for offset in range(row_count):
        difference = values[uint64(row + offset)] - earlier[uint64(earlier_row + offset)]
        difference_count += difference == difference
        magnitude = _replace_nan_with_zero(abs(difference))
        absolute_sum = _add_reordered(absolute_sum, magnitude)
        square_sum = _add_reordered(square_sum, magnitude * magnitude)
    state.difference_count += difference_count
    state.absolute_sum, state.absolute_residual = _add_compensated(
        state.absolute_sum, state.absolute_residual, absolute_sum
    )
    state.square_sum, state.square_residual = _add_compensated(
        state.square_sum, state.square_residual, square_sum
    )


@inline_function
def _has_suspect_rows(values: Floats, times: TimeValues, start: int, stop: int) -> bool:
    """Say whether a value may be infinite or a rounded integer, or a time may be NaT."""
    suspect_count = 0
    for row in range(start, stop):
        suspect_count += abs(values[uint64(row)]) >= _MAX_EXACT_INTEGER
    for row in range(start, stop if times.size else start):
        suspect_count += times[uint64(row)] == _NOT_A_TIME
    return suspect_count > 0


@inline_function
def _find_interval_range(
    clock: TimeValues, start: int, stop: int, distance: int
) -> tuple[float, float]:
    """Return the min and max of `clock[row] - clock[row - distance]`, for `start < stop`."""
    shortest = clock[uint64(start)] - clock[uint64(start - distance)]
    longest = shortest
    for row in range(start, stop):
        interval = clock[uint64(row)] - clock[uint64(row - distance)]
        shortest = interval if interval < shortest else shortest
        longest = interval if interval > longest else longest
    return shortest, longest


@inline_function
def _find_first_after(
    times: TimeValues, tick_length: float, low: int, high: int, limit: float
) -> int:
    """Bisect rising times, of which the one at `high` is known to be after `limit`."""
    while low < high:
        middle = (low + high) >> 1
        if times[uint64(middle)] * tick_length > limit:
            high = middle
        else:
            low = middle + 1
    return high


@inline_function
def _include_step(state: np.record, step: float) -> None:
    state.min_step = step if step < state.min_step else state.min_step
    state.max_step = step if step > state.max_step else state.max_step


@inline_function
def _include_lag(state: np.record, lag: float) -> None:
    state.min_lag = lag if lag < state.min_lag else state.min_lag
    state.max_lag = lag if lag > state.max_lag else state.max_lag


def _scan_runs(
    values: Floats,
    times: TimeValues,
    clock: TimeValues,
    tick_length: float,
    run_starts: NDArray[np.int32],
    run_series: NDArray[np.int32],
    first_run: int,
    states: Records,
    limits: Floats,
    span_totals: Records,
    rings: Floats,
    rings_used: int,
) -> tuple[int, int, bool]:
    """Add the runs from `first_run` on to the states of their series. Series -1 is skipped.

    `times` orders the rows and cuts them at `limits`, and `clock` gives their spacing. Both count
    in `tick_length`, and either may be empty.

    Return the index of the first run that was not added, the new `rings_used`, and whether the
    chunk needs validation. The index is `UNORDERED` if a series' times do not rise. Otherwise, if
    runs remain, `rings` is full.
    """
    ring_width = 2 if clock.size else 1
    is_suspect = False
    checked_stop = 0
    for run in range(first_run, run_starts.size):
        start = int64(run_starts[uint64(run)])
        stop = run_starts[uint64(run + 1)] if run + 1 < run_starts.size else values.size
        if checked_stop < stop:  # at least a block at a time, since a run may be a single row
            checked_start = max(checked_stop, start)
            checked_stop = min(max(stop, start + _BLOCK_ROWS), values.size)
            is_suspect |= _has_suspect_rows(values, times, checked_start, checked_stop)
        if run_series[uint64(run)] < 0:
            continue
        state = states[uint64(run_series[uint64(run)])]
        season = state.season
        head_stop = start + season if start + season < stop else stop

        # A ring grows with its series' rows, since a season may be much longer than those.
        if state.ring_capacity < season and state.ring_capacity < state.row_count + stop - start:
            capacity = min(2 * (state.row_count + stop - start), season)
            if rings_used + ring_width * capacity > rings.size:
                return run, rings_used, is_suspect
            for slot in range(state.ring_cursor):
                source = state.ring_offset + slot
                target = rings_used + slot
                rings[uint64(target)] = rings[uint64(source)]
                if clock.size:
                    rings[uint64(target + capacity)] = rings[uint64(source + state.ring_capacity)]
            state.ring_offset = rings_used
            state.ring_capacity = capacity
            rings_used += ring_width * capacity

        state.is_seen = 1
        if times.size:
            are_rising = times[uint64(start)] * tick_length > state.last_time
            for row in range(start + 1, stop):
                are_rising &= times[uint64(row)] > times[uint64(row - 1)]
            if not are_rising:
                return UNORDERED, rings_used, is_suspect
            state.last_time = times[uint64(stop - 1)] * tick_length

        # Each block lies within one span, and its rows of a season earlier are contiguous: in the
        # ring for the rows before `head_stop`, and in the run itself for the others.
        block = start
        while block < stop and state.span < state.span_stop:
            is_head = block < head_stop
            block_stop = min(block + _BLOCK_ROWS, stop)
            cursor = state.ring_cursor + block - start
            if is_head:
                cursor -= season if cursor >= season else 0
                block_stop = min(min(block_stop, head_stop), block + season - cursor)

            limit = limits[uint64(state.span)]
            if times.size and times[uint64(block_stop - 1)] * tick_length > limit:
                block_stop = _find_first_after(times, tick_length, block, block_stop - 1, limit)
            if block_stop == block:
                totals = span_totals[uint64(state.span)]
                totals.absolute_sum = state.absolute_sum + state.absolute_residual
                totals.square_sum = state.square_sum + state.square_residual
                totals.difference_count = state.difference_count
                totals.row_count = state.row_count
                state.span += 1
                continue

            has_earlier = state.row_count >= season
            if has_earlier:
                earlier = rings if is_head else values
                earlier_row = state.ring_offset + cursor if is_head else block - season
                _add_differences(state, values, block, earlier, earlier_row, block_stop - block)
            if clock.size:
                _include_step(state, clock[uint64(block)] * tick_length - state.last_clock)
                state.last_clock = clock[uint64(block_stop - 1)] * tick_length
                if block + 1 < block_stop:
                    shortest, longest = _find_interval_range(clock, block + 1, block_stop, 1)
                    _include_step(state, shortest * tick_length)
                    _include_step(state, longest * tick_length)
                if has_earlier and state.min_step == state.max_step:
                    _include_lag(state, season * state.min_step)
                elif has_earlier and is_head:
                    ring_shift = state.ring_offset + state.ring_capacity + cursor - block
                    for row in range(block, block_stop):
                        earlier_clock = rings[uint64(row + ring_shift)]
                        _include_lag(state, clock[uint64(row)] * tick_length - earlier_clock)
                elif has_earlier:
                    shortest, longest = _find_interval_range(clock, block, block_stop, season)
                    _include_lag(state, shortest * tick_length)
                    _include_lag(state, longest * tick_length)
            state.row_count += block_stop - block
            block = block_stop

        if state.span < state.span_stop:
            cursor = state.ring_cursor
            for row in range(stop - (head_stop - start), stop):
                slot = state.ring_offset + cursor
                rings[uint64(slot)] = values[uint64(row)]
                if clock.size:
                    rings[uint64(slot + state.ring_capacity)] = clock[uint64(row)] * tick_length
                cursor = 0 if cursor + 1 == season else cursor + 1
            state.ring_cursor = cursor
    return run_starts.size, rings_used, is_suspect


def _check_scan_arguments(
    values: Floats,
    times: TimeValues,
    clock: TimeValues,
    _tick_length: float,
    run_starts: NDArray[np.int32],
    run_series: NDArray[np.int32],
    first_run: int,
    states: Records,
    limits: Floats,
    span_totals: Records,
    rings: Floats,
    rings_used: int,
) -> bool:
    if not are_in_bounds(run_series + 1, states.size + 1):
        return False
    scanned = run_series[run_series >= 0]
    ring_width = 2 if clock.size else 1
    ring_stops = states["ring_offset"][scanned] + ring_width * states["ring_capacity"][scanned]
    return bool(
        {times.size, clock.size} <= {0, values.size}
        and 0 <= first_run <= run_starts.size == run_series.size
        and are_in_bounds(run_starts, values.size)
        and (np.diff(run_starts) > 0).all()
        and (states["season"][scanned] > 0).all()
        and are_in_bounds(states["span_stop"][scanned], min(limits.size, span_totals.size) + 1)
        and are_in_bounds(ring_stops, rings_used + 1)
        and rings_used <= rings.size
    )


@functools.cache
def get_scan_kernel(time_dtype: np.dtype[np.generic]) -> Kernel:
    """Return `_scan_runs`, compiled for `times` and `clock` of one type."""
    times = array_type(time_dtype)
    arguments: list[ArgumentType] = [
        FLOATS,
        times,
        times,
        float,
        GROUP_INDICES,
        GROUP_INDICES,
        int,
        array_type(SERIES_STATE),
        FLOATS,
        array_type(SPAN_TOTALS),
        FLOATS,
        int,
    ]
    return compile_kernel(_scan_runs, arguments, _check_scan_arguments)
