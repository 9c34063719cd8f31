"""The kernels for runs: consecutive pairs that belong to one group."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.composition import MAX_CENTRINGS, build_centring
from errfold.kernels.functions import has_polynomial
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
from errfold.kernels.processor import VECTOR_FLOATS
from errfold.kernels.ranking import build_summary_recorder
from errfold.kernels.registers import (
    build_registers,
    build_stack_allocator,
    flag_non_finite,
    store_tuple,
)
from errfold.kernels.segments import PAST_THE_END, build_segment_getter
from errfold.kernels.signatures import GROUP_INDICES, STATE, uint64
from errfold.kernels.spec import ABS_ERROR, OMITTED, OPERAND_COUNT, ROW_COUNT, TRUTH, WEIGHT, Spec
from errfold.kernels.sum_loop import build_sum_loop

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

# The pairs between two compensated merges, each of which takes a fifth of the time of a block.
MAX_STEP_SIZE = 8 * BLOCK_SIZE

# A short run is padded to a multiple of this, so that the vector loop has no scalar remainder.
_PADDING = VECTOR_FLOATS

# The hardware prefetcher stalls at the end of each short run, so each run prefetches some pairs.
_PREFETCH_DISTANCE = 512
_PREFETCH_COUNT = 64


def _choose_interleave_count(spec: Spec, is_short: bool) -> int | None:
    """Return how many vectors the innermost loop processes per iteration. None lets LLVM choose."""
    if is_short:
        return 1  # with more, most pairs would fall into the scalar remainder
    if any(has_polynomial(function, inline_function) for function in spec.program.functions):
        return 2  # LLVM would choose 1, and the CPU would stall on the long dependency chain
    return None


@functools.cache
def build_aggregate_step(spec: Spec, is_short: bool, merges: bool = True) -> Dispatcher:
    """Return `aggregate_step(operands, start, size, state, group, outputs)`.

    `size` is at most BLOCK_SIZE if `is_short`, and otherwise MAX_STEP_SIZE. If `merges`, the step
    merges the sums into `state[group]` and returns the non-finite flag. Otherwise it returns them.
    """
    slots = spec.program.slots
    merge = build_merge_function(slots, inline_function)
    zeros, add, _ = build_registers(slots)
    _, estimate_centres, record_undefined, zero_centres, compute_run_sums = build_pair_steps(spec)
    _, load_centres, refine_centres = build_centring(spec.program, inline_function)
    has_centres = bool(slots.variables)
    has_undefined = bool(slots.counters)
    ranks_pairs = spec.program.ranking_slots is not None
    record_summary = build_summary_recorder(spec)
    has_unit_weights = spec.has_unit_weights
    is_padded = is_short and spec.errors is None
    sum_block = build_sum_loop(compute_run_sums, add, _choose_interleave_count(spec, is_short))

    def aggregate_step(
        operands: Operands,
        start: int,
        size: int,
        state: FloatArray,
        group: int,
        outputs: Outputs,
    ) -> float | Sums:
        centres = zero_centres
        prior_weight = 0.0
        retry_count = 0
        padded_size = size
        if is_padded and size > 2 and start + size + _PADDING <= operands[TRUTH].size:
            padded_size = (size + _PADDING - 1) & -_PADDING
        if has_centres:
            prior_weight = state[group, WEIGHT]
            if prior_weight:
                centres = load_centres(state, group)
            else:
                centres = estimate_centres(operands, 0, start)
        while True:
            sums = zeros
            for first in range(0, 1 if is_short else padded_size, BLOCK_SIZE):
                # Here and in `aggregate_runs`, `min` would be one more function to compile.
                if is_short or padded_size < first + BLOCK_SIZE:
                    stop = padded_size
                else:
                    stop = first + BLOCK_SIZE
                arguments = (operands, 0, start, size, centres, is_padded)
                block_sums = sum_block(zeros, first, stop, arguments)
                end = size if is_short else stop
                if ranks_pairs and not retry_count:
                    record_summary(start + first, start + end, outputs, block_sums)
                if has_undefined and not retry_count:
                    record_undefined(
                        operands, 0, start + first, start + end, 0, outputs, block_sums
                    )
                sums = add(sums, block_sums)
            # Using `size` for these slots lets LLVM eliminate their additions from the loop.
            weight = size * 1.0 if has_unit_weights else sums[WEIGHT]
            sums = (size * 1.0, sums[OMITTED], weight) + sums[ABS_ERROR:]  # noqa: RUF005
            if has_centres:
                refined = refine_centres(sums, prior_weight)
                if refined != centres and retry_count < MAX_CENTRINGS:
                    centres = refined
                    retry_count += 1
                    continue
            break
        return merge(state, group, sums + zeros) if merges else sums

    return inline_function(aggregate_step)


@functools.cache
def get_runs_kernel(spec: Spec) -> Kernel:
    """Return a kernel that splits its operands into equal runs, and adds run r to `groups[r]`.

    Like every aggregation kernel, it records in `outputs`, and returns whether all the
    sums that it updated are finite.
    """
    aggregate_step = build_aggregate_step(spec, is_short=False)
    get_segment = build_segment_getter(spec)

    def aggregate_runs(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        errors: FloatArray | None,
        others: tuple[OperandArray, ...],
        parameters: tuple[float, ...],
        groups: Int32Array,
        state: FloatArray,
        outputs: Outputs,
    ) -> bool:
        operands = (truth, prediction, weights, mask, errors, others, parameters)
        row_count = get_segment(operands, PAST_THE_END)[TRUTH].size
        run_length = row_count // groups.size
        non_finite_flag = 0.0
        run = start = 0
        while start < row_count:
            segment = get_segment(operands, start)
            run_stop = (run + 1) * run_length
            stop = run_stop if run_stop < segment[TRUTH].size else segment[TRUTH].size
            size = MAX_STEP_SIZE if start + MAX_STEP_SIZE < stop else stop - start
            non_finite_flag += aggregate_step(segment, start, size, state, groups[run], outputs)
            start += size
            run += start == run_stop
        return non_finite_flag == 0.0

    def are_arguments_valid(*arguments: Any) -> bool:
        operands = arguments[:OPERAND_COUNT]
        groups, state, outputs = arguments[OPERAND_COUNT:]
        return (
            are_common_arguments_valid(spec, operands, groups, state, outputs)
            and get_row_count(spec, operands) % groups.size == 0
        )

    argument_types = [*get_operand_types(spec), GROUP_INDICES, STATE, get_outputs_type(spec)]
    return compile_kernel(aggregate_runs, argument_types, are_arguments_valid, spec)


@functools.cache
def get_run_sums_kernel(spec: Spec) -> Kernel:
    """Return a kernel that writes the sums of the run that begins at `starts[r]` to `sums[:, r]`.

    The sums have no compensation terms: most runs are too short to need them.
    """
    slots = spec.program.slots
    sum_pairs = build_aggregate_step(spec, is_short=True, merges=False)
    merge = build_merge_function(slots, inline_function)
    zeros, _, load = build_registers(slots)
    allocate_state = build_stack_allocator((1, 2 * slots.width))
    get_segment = build_segment_getter(spec)

    def sum_runs(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        errors: FloatArray | None,
        others: tuple[OperandArray, ...],
        parameters: tuple[float, ...],
        starts: Int32Array,
        sums: FloatArray,
        outputs: Outputs,
    ) -> bool:
        operands = (truth, prediction, weights, mask, errors, others, parameters)
        run_state = allocate_state()
        non_finite_flag = 0.0
        start = 0
        slot_stride = sums.strides[0] // 8
        run_stride = sums.strides[1] // 8
        row_count = get_segment(operands, PAST_THE_END)[TRUTH].size
        segment = get_segment(operands, 0)
        for run in range(starts.size):
            stop = starts[uint64(run + 1)] if run + 1 < starts.size else row_count
            run_sums = zeros
            needs_merge = stop - start > BLOCK_SIZE or stop > segment[TRUTH].size
            run_state[0, ROW_COUNT] = run_state[0, WEIGHT] = 0.0
            while start < stop:
                if start == segment[TRUTH].size:
                    segment = get_segment(operands, start)
                size = min(BLOCK_SIZE, min(stop, segment[TRUTH].size) - start)
                if size > _PADDING:
                    for cache_line in range(_PREFETCH_COUNT // 8):
                        prefetch_pair(segment, 0, start + _PREFETCH_DISTANCE + 8 * cache_line)
                run_sums = sum_pairs(segment, start, size, run_state, 0, outputs)
                if needs_merge:
                    merge(run_state, 0, run_sums + zeros)
                    run_sums = load(run_state, 0, 1)
                start += size
            store_tuple(sums, run * run_stride, slot_stride, run_sums)
            non_finite_flag += flag_non_finite(run_sums)
        return non_finite_flag == 0.0

    def are_arguments_valid(*arguments: Any) -> bool:
        operands = arguments[:OPERAND_COUNT]
        starts, sums, outputs = arguments[OPERAND_COUNT:]
        empty_state = np.zeros((0, 2 * slots.width))
        return (
            are_common_arguments_valid(spec, operands, starts[:0], empty_state, outputs)
            and sums.shape == (slots.width, starts.size)
            and starts[0] == 0
            and bool((np.diff(starts, append=get_row_count(spec, operands)) > 0).all())
        )

    argument_types = [*get_operand_types(spec), GROUP_INDICES, STATE, get_outputs_type(spec)]
    return compile_kernel(sum_runs, argument_types, are_arguments_valid, spec)
