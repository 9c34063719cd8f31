"""Kernels that gather and merge the rows of aggregation states."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import Kernel, compile_kernel, inline_function, kernel
from errfold.kernels.loading import prefetch
from errfold.kernels.merge import build_merge_function
from errfold.kernels.registers import build_registers, build_tuple_loader
from errfold.kernels.signatures import FLOATS, GROUP_INDICES, STATE, array_type, uint64
from errfold.kernels.spec import WEIGHT, Slots

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import FloatArray, Int32Array

_PREFETCH_DISTANCE = 16  # rows


@inline_function
def _prefetch_row(state: FloatArray, row: int) -> None:
    for slot in range(0, state.shape[1] + 7, 8):
        prefetch(state, row, slot)


def _are_gather_arguments_valid(state: FloatArray, rows: Int32Array, columns: FloatArray) -> bool:
    has_valid_shape = len(columns) <= state.shape[1] and columns.shape[1] == rows.size
    return has_valid_shape and are_in_bounds(rows, len(state))


@kernel(STATE, GROUP_INDICES, array_type(np.float64, 2), argument_check=_are_gather_arguments_valid)
def gather_rows(state: FloatArray, rows: Int32Array, columns: FloatArray) -> None:
    """Set `columns[:] = state[rows, : len(columns)].T`."""
    for index in range(rows.size):
        if index + _PREFETCH_DISTANCE < rows.size:
            _prefetch_row(state, rows[index + _PREFETCH_DISTANCE])
        for slot in range(len(columns)):
            columns[slot, index] = state[uint64(rows[index]), slot]


@functools.cache
def get_merge_kernel(slots: Slots) -> Kernel:
    """Return a kernel that merges `parts[sources[i]]` into `state[targets[i]]`.

    The rows of `parts` may lack the compensation terms. Rows that are shorter still start at the
    WEIGHT slot, which is also their row count. The kernel returns whether the sums are finite.
    """
    merge = build_merge_function(slots, inline_function)
    zeros, _, load = build_registers(slots)
    width = slots.width
    load_reduced = build_tuple_loader(width - WEIGHT)

    def merge_rows(
        state: FloatArray, targets: Int32Array, parts: FloatArray, sources: Int32Array
    ) -> bool:
        non_finite_flag = 0.0
        row_stride = parts.strides[0] // 8
        slot_stride = parts.strides[1] // 8
        for index in range(targets.size):
            if index + _PREFETCH_DISTANCE < targets.size:
                _prefetch_row(state, targets[uint64(index + _PREFETCH_DISTANCE)])
            start = sources[uint64(index)] * row_stride
            compensations = zeros
            if parts.shape[1] < width:
                reduced = load_reduced(parts, start, slot_stride)
                sums = (reduced[0], 0.0) + reduced  # noqa: RUF005
            else:
                sums = load(parts, start, slot_stride)
                if parts.shape[1] > width:
                    compensations = load(parts, start + width * slot_stride, slot_stride)
            non_finite_flag += merge(state, targets[uint64(index)], sums + compensations)
        return non_finite_flag == 0.0

    def are_arguments_valid(
        state: FloatArray, targets: Int32Array, parts: FloatArray, sources: Int32Array
    ) -> bool:
        return (
            targets.size == sources.size
            and are_in_bounds(targets, len(state))
            and are_in_bounds(sources, len(parts))
            and state.shape[1] == 2 * width
            and parts.shape[1] in (width - WEIGHT, width, 2 * width)
            and not any(stride % 8 for stride in parts.strides)
            and state.flags.writeable
        )

    argument_types = [STATE, GROUP_INDICES, STATE, GROUP_INDICES]
    return compile_kernel(merge_rows, argument_types, are_arguments_valid, slots)


def _are_sum_arguments_valid(values: FloatArray, groups: Int32Array, totals: FloatArray) -> bool:
    has_valid_shape = values.size == groups.size and totals.shape[1] == 2
    return has_valid_shape and are_in_bounds(groups, len(totals))


@kernel(FLOATS, GROUP_INDICES, array_type(np.float64, 2), argument_check=_are_sum_arguments_valid)
def sum_by_group(values: FloatArray, groups: Int32Array, totals: FloatArray) -> None:
    """Add `values[i]` to `totals[groups[i], 0]`, and the rounding error to column 1."""
    for index in range(values.size):
        group = uint64(groups[index])
        value = values[index]
        previous = totals[group, 0]
        rounded = previous + value
        added = rounded - previous
        totals[group, 0] = rounded
        totals[group, 1] += (previous - (rounded - added)) + (value - added)
