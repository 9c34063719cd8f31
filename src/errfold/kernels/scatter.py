"""The kernel for pairs that each have a group index, in any order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.composition import build_centring
from errfold.kernels.loading import prefetch
from errfold.kernels.merge import build_merge_function
from errfold.kernels.pairs import (
    BLOCK_SIZE,
    are_common_arguments_valid,
    build_pair_steps,
    get_operand_types,
    get_outputs_type,
    get_row_count,
    prefetch_pair,
)
from errfold.kernels.ranking import build_summary_recorder
from errfold.kernels.registers import (
    build_registers,
    build_stack_allocator,
    build_tuple_loader,
    flag_non_finite,
    store_tuple,
)
from errfold.kernels.runs import build_aggregate_step
from errfold.kernels.segments import build_segment_getter
from errfold.kernels.signatures import GROUP_INDICES, STATE, array_type, int32, uint64
from errfold.kernels.spec import ABS_ERROR, OMITTED, OPERAND_COUNT, ROW_COUNT, TRUTH, WEIGHT, Spec
from errfold.kernels.transpose import build_row_adder, get_row_layout

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import (
        Dispatcher,
        FloatArray,
        Int32Array,
        OperandArray,
        Operands,
        Outputs,
        Sums,
    )

_PARTIALS = array_type(np.float64, 2)

_PITCH = BLOCK_SIZE + 8  # the stride between the slots of a block's terms
_PREFETCH_DISTANCE = 32  # pairs
_MAX_CACHED_SUMS = 1 << 14  # partial sums up to this size stay in cache, and need no prefetch
# This many uncompensated additions, plus one block, have a relative error of at most 3e-13.
_MAX_UNCOMPENSATED_ROWS = 2048
_MIN_MEAN_RUN_LENGTH = 24  # in a block; shorter runs are faster to scatter than to merge


@functools.cache
def get_scatter_kernel(spec: Spec) -> Kernel:
    """Return a kernel that aggregates pair i into the group `groups[i]`.

    Long runs of one group are merged directly into `state`. Other pairs are added to the
    uncompensated sums in `partials`, which are flushed to `state` before their rounding error
    exceeds the bound. The caller merges what remains in `partials`.
    """
    slots = spec.program.slots
    aggregate_run = build_aggregate_step(spec, is_short=True)
    get_segment = build_segment_getter(spec)
    scatter_block = _build_scalar_step(spec) if slots.variables else _build_vectorised_step(spec)
    record_undefined = build_pair_steps(spec).record_undefined
    has_undefined = bool(slots.counters)
    ranks_pairs = spec.program.ranking_slots is not None
    record_summary = build_summary_recorder(spec)

    def aggregate_scattered(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        errors: FloatArray | None,
        others: tuple[OperandArray, ...],
        parameters: tuple[float, ...],
        groups: Int32Array,
        partials: FloatArray,
        state: FloatArray,
        outputs: Outputs,
    ) -> bool:
        operands = (truth, prediction, weights, mask, errors, others, parameters)
        non_finite_flag = 0.0
        start = 0
        segment = get_segment(operands, 0)
        while start < groups.size:
            if start == segment[TRUTH].size:
                segment = get_segment(operands, start)
            stop = min(start + BLOCK_SIZE, segment[TRUTH].size)
            change_count = int32(0)  # a vector has twice as many lanes of int32 as of int64
            for index in range(start + 1, stop):
                has_changed = groups[uint64(index)] != groups[uint64(index - 1)]
                change_count = int32(change_count + has_changed)
            if change_count * _MIN_MEAN_RUN_LENGTH > BLOCK_SIZE:
                sums, flush_flag = scatter_block(segment, start, stop, groups, partials, state)
                non_finite_flag += flush_flag + flag_non_finite(sums)
                if ranks_pairs:
                    record_summary(start, stop, outputs, sums)
                if has_undefined:
                    record_undefined(segment, 0, start, stop, 0, outputs, sums)
                start = stop
            while start < stop:
                run_stop = start + 1 if change_count else stop
                while run_stop < stop and groups[uint64(run_stop)] == groups[uint64(start)]:
                    run_stop += 1
                non_finite_flag += aggregate_run(
                    segment, start, run_stop - start, state, groups[start], outputs
                )
                start = run_stop
                change_count = int32(change_count - 1)
        return non_finite_flag == 0.0

    def are_arguments_valid(*arguments: Any) -> bool:
        operands = arguments[:OPERAND_COUNT]
        groups, partials, state, outputs = arguments[OPERAND_COUNT:]
        return (
            are_common_arguments_valid(spec, operands, groups, state, outputs)
            and groups.size == get_row_count(spec, operands)
            and len(partials) >= len(state)
            and partials.shape[1] == get_row_layout(spec).width
        )

    argument_types = [
        *get_operand_types(spec),
        GROUP_INDICES,
        _PARTIALS,
        STATE,
        get_outputs_type(spec),
    ]
    return compile_kernel(aggregate_scattered, argument_types, are_arguments_valid, spec)


def _build_vectorised_step(spec: Spec) -> Dispatcher:
    """Compute a block's terms with SIMD across pairs, then add each pair's row as one vector."""
    slots = spec.program.slots
    zeros, add, _ = build_registers(slots)
    compute_sums = build_pair_steps(spec).compute_sums
    merge = build_merge_function(slots, inline_function)
    layout = get_row_layout(spec)
    stored_slots, width, is_reduced = layout
    add_rows = build_row_adder(layout, slots.first_maximum, _PITCH)
    load_row = build_tuple_loader(len(stored_slots))
    zero_row = zeros[: len(stored_slots)]
    allocate_columns = build_stack_allocator(len(stored_slots) * _PITCH)
    allocate_offsets = build_stack_allocator(_PITCH, "int64")
    second_slot = ABS_ERROR if is_reduced else OMITTED  # the one stored after ROW_COUNT

    def scatter_block(
        operands: Operands,
        start: int,
        stop: int,
        groups: Int32Array,
        partials: FloatArray,
        state: FloatArray,
    ) -> tuple[Sums, float]:
        columns = allocate_columns()
        row_offsets = allocate_offsets()
        sums = zeros
        non_finite_flag = 0.0
        needs_flush = False
        size = stop - start
        for step in range(size):
            pair = compute_sums(operands, 0, start + step, ())
            store_tuple(columns, step, _PITCH, pair[:OMITTED] + pair[second_slot:])
            sums = add(sums, zeros[:second_slot] + pair[second_slot:])
            row_offsets[uint64(step)] = groups[uint64(start + step)] * width
        for step in range(size, (size + 7) & -8):
            store_tuple(columns, step, _PITCH, zero_row)
            row_offsets[uint64(step)] = row_offsets[0]
        prefetches_partials = (
            partials.size > _MAX_CACHED_SUMS and stop + _PREFETCH_DISTANCE + 8 < groups.size
        )
        for step in range(0, size, 8):
            prefetch_pair(operands, 0, stop + BLOCK_SIZE + step)
            if prefetches_partials:
                for lane in range(8):
                    group = groups[uint64(start + step + _PREFETCH_DISTANCE + lane)]
                    prefetch(partials, 0, group * width)
            needs_flush |= add_rows(columns, row_offsets, step, partials) >= _MAX_UNCOMPENSATED_ROWS
        for index in range(start, stop if needs_flush else start):
            group = groups[uint64(index)]
            # Flushing every group that is half full leaves most later blocks with none to flush.
            if partials[uint64(group), ROW_COUNT] >= _MAX_UNCOMPENSATED_ROWS // 2:
                row = load_row(partials, group * width, 1)
                full_row = (row[ROW_COUNT], 0.0, *row) if is_reduced else row
                non_finite_flag += merge(state, group, full_row + zeros)
                store_tuple(partials, group * width, 1, zero_row)
        return sums, non_finite_flag

    return inline_function(scatter_block)


def _build_scalar_step(spec: Spec) -> Dispatcher:
    """Process one pair at a time: deviations depend on the group's centre, which any may move."""
    slots = spec.program.slots
    zeros, add, load = build_registers(slots)
    compute_sums, estimate_centres, *_ = build_pair_steps(spec)
    merge = build_merge_function(slots, inline_function)
    refine_centres = build_centring(spec.program, inline_function).refine
    width = slots.width
    first_centre = slots.first_centre
    has_unweighted_centres = bool(slots.unweighted_centres)

    def scatter_block(
        operands: Operands,
        start: int,
        stop: int,
        groups: Int32Array,
        partials: FloatArray,
        state: FloatArray,
    ) -> tuple[Sums, float]:
        sums = zeros
        non_finite_flag = 0.0
        prefetch_distance = _PREFETCH_DISTANCE if stop + _PREFETCH_DISTANCE < groups.size else 0
        for index in range(start, stop):
            prefetch(partials, 0, groups[uint64(index + prefetch_distance)] * width)
            group = groups[uint64(index)]
            row = load(partials, group * width, 1)
            row_weight = row[ROW_COUNT] - row[OMITTED] if has_unweighted_centres else row[WEIGHT]
            centres = row[first_centre:] if row_weight else estimate_centres(operands, 0, index)
            pair = compute_sums(operands, 0, index, centres)
            updated = add(row, pair)
            if row[ROW_COUNT] >= BLOCK_SIZE or refine_centres(updated, 0.0) != centres:
                non_finite_flag += merge(state, group, load(partials, group * width, 1) + zeros)
                updated = compute_sums(operands, 0, index, estimate_centres(operands, 0, index))
            store_tuple(partials, group * width, 1, updated)
            sums = add(sums, pair)
        return sums, non_finite_flag

    return inline_function(scatter_block)
