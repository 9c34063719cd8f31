"""The kernel for 2-D operands whose columns belong to different groups."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.composition import MAX_CENTRINGS, build_centring
from errfold.kernels.merge import build_merge_function
from errfold.kernels.pairs import (
    BLOCK_SIZE,
    are_common_arguments_valid,
    build_pair_steps,
    get_operand_types,
    get_outputs_type,
    list_arrays,
)
from errfold.kernels.ranking import build_summary_recorder
from errfold.kernels.registers import (
    build_registers,
    build_stack_allocator,
    build_tuple_loader,
    store_tuple,
)
from errfold.kernels.signatures import GROUP_INDICES, STATE, uint64
from errfold.kernels.spec import OPERAND_COUNT, TRUTH, Spec

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import FloatArray, Int32Array, OperandArray, Outputs

# A lane accumulates one column of one row. The sums of this many fit in the L1 cache.
_MAX_LANES = 512
# Non-contiguous rows are read this many at a time, to overlap the memory latency of their starts.
_STRIDED_ROW_COUNT = 4
# The stride between slots. With a power of two, a lane's sums would compete for one cache set.
_PITCH = _MAX_LANES + 8


def get_unroll_factor(depth: int, width: int) -> int:
    """Return how many contiguous rows to read per iteration from a (depth, width) run."""
    max_rows = max(min(_MAX_LANES // width, 32, depth // 3), 1)
    return 1 << (max_rows.bit_length() - 1)


@functools.cache
def get_columns_kernel(spec: Spec) -> Kernel:
    """Return a kernel that splits the rows of its 2-D operands into runs of equal length.

    It aggregates column c of run r into the group `run_groups[r] + column_groups[c]`. To fill the
    vector registers, narrow contiguous operands can be read `unroll_factor` rows at a time.
    """
    slots = spec.program.slots
    zeros, add, load = build_registers(slots)
    steps = build_pair_steps(spec)
    compute_sums = steps.compute_sums
    estimate_centres = steps.estimate_centres
    record_undefined = steps.record_undefined
    merge = build_merge_function(slots, inline_function)
    refine_centres = build_centring(spec.program, inline_function).refine
    centre_count = len(slots.variables)
    has_centres = bool(centre_count)
    has_undefined = bool(slots.counters)
    ranks_pairs = spec.program.ranking_slots is not None
    record_summary = build_summary_recorder(spec)
    allocate_sums = build_stack_allocator(slots.width * _PITCH)
    allocate_centres = build_stack_allocator(centre_count * _PITCH + 1)
    load_centres = build_tuple_loader(centre_count)

    def aggregate_columns(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        errors: FloatArray | None,
        others: tuple[OperandArray, ...],
        parameters: tuple[float, ...],
        run_groups: Int32Array,
        column_groups: Int32Array,
        unroll_factor: int,
        state: FloatArray,
        outputs: Outputs,
    ) -> bool:
        operands = (truth, prediction, weights, mask, errors, others, parameters)
        lane_sums = allocate_sums()
        lane_centres = allocate_centres()
        width = column_groups.size
        run_length = truth.shape[0] // run_groups.size
        max_columns = min(width, _MAX_LANES)
        is_strided = unroll_factor == 1 and truth.strides[0] > truth.itemsize * max_columns
        non_finite_flag = 0.0
        run = top = 0
        while top < truth.shape[0]:
            bottom = min(top + BLOCK_SIZE * unroll_factor, (run + 1) * run_length)
            block_sums = zeros
            for left in range(0, width, max_columns):
                column_count = min(max_columns, width - left)
                lane_count = column_count * min(unroll_factor, bottom - top)
                if has_centres:
                    for column in range(column_count):
                        centres = estimate_centres(operands, top, left + column)
                        store_tuple(lane_centres, column, _PITCH, centres)
                for _ in range(MAX_CENTRINGS):
                    for lane in range(lane_count):
                        store_tuple(lane_sums, lane, _PITCH, zeros)
                    if has_centres:
                        for lane in range(column_count, lane_count):
                            centres = load_centres(lane_centres, lane - column_count, _PITCH)
                            store_tuple(lane_centres, lane, _PITCH, centres)
                    row = top
                    while is_strided and row + _STRIDED_ROW_COUNT <= bottom:
                        for lane in range(lane_count):
                            centres = (
                                load_centres(lane_centres, lane, _PITCH) if has_centres else ()
                            )
                            sums = load(lane_sums, lane, _PITCH)
                            for offset in range(_STRIDED_ROW_COUNT):
                                pair = compute_sums(operands, row + offset, left + lane, centres)
                                sums = add(sums, pair)
                            store_tuple(lane_sums, lane, _PITCH, sums)
                        row += _STRIDED_ROW_COUNT
                    while row < bottom:
                        for lane in range(min(lane_count, (bottom - row) * column_count)):
                            centres = (
                                load_centres(lane_centres, lane, _PITCH) if has_centres else ()
                            )
                            pair = compute_sums(operands, row, left + lane, centres)
                            store_tuple(
                                lane_sums, lane, _PITCH, add(load(lane_sums, lane, _PITCH), pair)
                            )
                        row += unroll_factor
                    # Add the lanes of each column to its first, and test its centres.
                    has_converged = True
                    for column in range(
                        column_count if has_centres or lane_count > column_count else 0
                    ):
                        sums = load(lane_sums, column, _PITCH)
                        lane = column + column_count
                        while lane < lane_count:
                            sums = add(sums, load(lane_sums, lane, _PITCH))
                            lane += column_count
                        store_tuple(lane_sums, column, _PITCH, sums)
                        if has_centres:
                            refined = refine_centres(sums, 0.0)
                            has_converged &= refined == load_centres(lane_centres, column, _PITCH)
                            store_tuple(lane_centres, column, _PITCH, refined)
                    if has_converged:
                        break
                for column in range(column_count):
                    sums = load(lane_sums, column, _PITCH)
                    group = run_groups[run] + column_groups[uint64(left + column)]
                    non_finite_flag += merge(state, group, sums + zeros)
                    block_sums = add(block_sums, sums)
            if ranks_pairs:
                record_summary(top * width, bottom * width, outputs, block_sums)
            if has_undefined:
                for row in range(top, bottom):
                    record_undefined(operands, row, 0, width, row * width, outputs, block_sums)
            top = bottom
            run += top == (run + 1) * run_length
        return non_finite_flag == 0.0

    def are_arguments_valid(*arguments: Any) -> bool:
        operands = arguments[:OPERAND_COUNT]
        run_groups, column_groups, unroll_factor, state, outputs = arguments[OPERAND_COUNT:]
        min_group = run_groups.min() + column_groups.min()
        max_group = run_groups.max() + column_groups.max()
        is_contiguous = all(array.flags.c_contiguous for array in list_arrays(operands))
        can_unroll = is_contiguous and 0 < unroll_factor * column_groups.size <= _MAX_LANES
        return (
            are_common_arguments_valid(
                spec, operands, np.array([min_group, max_group]), state, outputs
            )
            and operands[TRUTH].shape[1] == column_groups.size
            and len(operands[TRUTH]) % run_groups.size == 0
            and (unroll_factor == 1 or can_unroll)
        )

    argument_types = [
        *get_operand_types(spec, ndim=2),
        GROUP_INDICES,
        GROUP_INDICES,
        int,
        STATE,
        get_outputs_type(spec),
    ]
    return compile_kernel(aggregate_columns, argument_types, are_arguments_valid, spec)
