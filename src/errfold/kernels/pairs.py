"""The per-pair functions that all aggregation kernels use, specialised for one `Spec`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import inline_function
from errfold.kernels.composition import build_centring, build_pair_function, build_tuple_function
from errfold.kernels.loading import (
    build_loader,
    get_operand_type,
    load_bits,
    prefetch,
    set_nan_if,
    store_output,
)
from errfold.kernels.ranking import RANKING_BLOCK_SIZE
from errfold.kernels.registers import select_branchless
from errfold.kernels.segments import SEGMENTS, count_rows, has_rows
from errfold.kernels.signatures import FLOATS, INTEGERS, ArgumentType, array_type
from errfold.kernels.spec import (
    ERROR_SENTINEL,
    ERRORS,
    MASK,
    NULL_PREDICTION,
    NULL_TRUTH,
    OTHERS,
    PARAMETERS,
    PREDICTION,
    TRUTH,
    WEIGHT,
    WEIGHTS,
    Spec,
    build_spec,
    get_step,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from errfold.kernels.type_aliases import (
        Centres,
        Dispatcher,
        FloatArray,
        Int64Array,
        Operands,
        Outputs,
        Sums,
    )

# The pairs that are summed without compensation. Longer blocks would exceed the error bound.
BLOCK_SIZE = 256

# One row for each counter slot: the number of recorded indices, those indices, and one spare item.
UNDEFINED_INDICES = array_type(np.int64, 2)


class PairSteps(NamedTuple):
    """Inline functions of `operands`, the tuple of a kernel's first seven arguments."""

    compute_sums: Dispatcher  # (operands, row, index, centres) -> the sums of one pair
    estimate_centres: Dispatcher  # (operands, row, index) -> the initial centres, from that pair
    # (operands, row, start, stop, offset, outputs, the sums of those pairs)
    record_undefined: Dispatcher
    zero_centres: Centres
    # (step, operands, row, start, size, centres, is_padded) -> the sums of pair `step` of a run.
    # If `is_padded`, they are zero for `step >= size`.
    compute_run_sums: Dispatcher


def get_operand_types(spec: Spec, ndim: int = 1) -> list[ArgumentType]:
    """Return the types of a kernel's first seven arguments."""
    dtypes = spec.truth, spec.prediction, spec.weights, spec.mask, spec.errors
    array_types = [get_operand_type(dtype, ndim) for dtype in dtypes]
    if spec.segmented:
        array_types[TRUTH] = SEGMENTS
        array_types[PREDICTION] = SEGMENTS
        array_types[WEIGHTS] = None if spec.weights is None else SEGMENTS
    others = tuple(get_operand_type(dtype, ndim) for dtype in spec.others)
    parameters = (float,) * spec.program.parameter_count
    return [*array_types, others, parameters]


def get_outputs_type(spec: Spec) -> ArgumentType:
    """Return the type of a kernel's last argument."""
    if spec.program.ranking_slots is None:
        return UNDEFINED_INDICES
    return UNDEFINED_INDICES, INTEGERS, FLOATS


def list_arrays(operands: Sequence[Any]) -> list[NDArray[Any]]:
    return [array for array in (*operands[:OTHERS], *operands[OTHERS]) if array is not None]


def get_row_count(spec: Spec, operands: Sequence[Any]) -> int:
    return count_rows(operands[TRUTH]) if spec.segmented else operands[TRUTH].size


def are_common_arguments_valid(
    spec: Spec,
    operands: Sequence[Any],
    groups: NDArray[Any],
    state: FloatArray,
    outputs: Outputs,
) -> bool:
    """Return whether the arguments common to all kernels are consistent with `spec`."""
    slots = spec.program.slots
    undefined_indices, *summaries = outputs if isinstance(outputs, tuple) else (outputs,)
    block_count = -(-get_row_count(spec, operands) // RANKING_BLOCK_SIZE)
    return (
        _are_operands_valid(spec, operands)
        and all(array.size == block_count for array in summaries)
        and are_in_bounds(groups, len(state))
        and state.shape[1] == 2 * slots.width
        and state.flags.writeable
        and len(undefined_indices) >= len(slots.counters)
        and undefined_indices.shape[1] >= 2
    )


def _are_operands_valid(spec: Spec, operands: Sequence[Any]) -> bool:
    arrays = list_arrays(operands)
    if spec.segmented:
        row_count = get_row_count(spec, operands)
        return all(
            has_rows(array, row_count) if array.ndim == 2 else array.size == row_count
            for array in arrays
        )
    return (
        build_spec(spec.program, spec.omissions, operands) == spec
        and all(array.shape == operands[TRUTH].shape and array.size for array in arrays)
        and all(get_step(array) == 1 for array in arrays[WEIGHTS:])
        and not any(array.strides[-1] % array.itemsize for array in arrays if array.shape[-1] > 1)
    )


@inline_function
def prefetch_pair(operands: Operands, row: int, index: int) -> None:
    """For kernels that read in bursts, which the hardware prefetcher cannot predict."""
    prefetch(operands[TRUTH], row, index)
    prefetch(operands[PREDICTION], row, index)
    prefetch(operands[WEIGHTS], row, index)


def _build_others_loader(spec: Spec) -> Dispatcher:
    """Return `load_others(others, row, index)`, which loads one item of each operand."""
    loaders = {}
    loads = []
    for operand_index, dtype in enumerate(spec.others):
        loaders[f"load_{operand_index}"] = build_loader(dtype)
        loads.append(f"load_{operand_index}(others[{operand_index}], row, index)")
    return inline_function(build_tuple_function("others, row, index", loads, loaders))


@functools.cache
def build_pair_loader(spec: Spec) -> Dispatcher:
    """Return `load_pair(operands, row, index) -> (y, p, weight, is_masked)`. A null is NaN."""
    truth_step, prediction_step = spec.steps
    load_truth = build_loader(spec.truth, 0.0, truth_step)
    load_prediction = build_loader(spec.prediction, 0.0, prediction_step)
    load_weight = build_loader(spec.weights, 1.0)
    load_mask = build_loader(spec.mask)
    has_null_flags = spec.mask is not None and spec.mask.kind == "u"

    @inline_function
    def load_pair(operands: Operands, row: int, index: int) -> tuple[float, float, float, bool]:
        y = load_truth(operands[TRUTH], row, index)
        p = load_prediction(operands[PREDICTION], row, index)
        weight = load_weight(operands[WEIGHTS], row, index)
        is_masked = load_mask(operands[MASK], row, index) != 0.0
        if has_null_flags:
            null_flags = load_bits(operands[MASK], row, index)
            y = set_nan_if(y, null_flags & NULL_TRUTH)
            p = set_nan_if(p, null_flags & NULL_PREDICTION)
            is_masked = False
        return y, p, weight, is_masked

    return load_pair


@functools.cache
def build_pair_steps(spec: Spec) -> PairSteps:
    program = spec.program
    slots = program.slots
    truth_step, prediction_step = spec.steps
    load_truth = build_loader(spec.truth, 0.0, truth_step)
    load_prediction = build_loader(spec.prediction, 0.0, prediction_step)
    load_mask = build_loader(spec.mask)
    load_pair = build_pair_loader(spec)
    load_others = _build_others_loader(spec)
    compute_pair_sums = build_pair_function(
        program, spec.omissions, spec.weights is not None, inline_function, select_branchless
    )
    estimate_pair_centres = build_centring(program, inline_function).estimate
    first_counter = slots.first_counter
    first_maximum = slots.first_maximum
    first_centre = slots.first_centre
    zero_sums = (0.0,) * first_centre
    zero_centres = (0.0,) * len(slots.variables)
    has_others = bool(spec.others)
    ranks_pairs = program.ranking_slots is not None
    writes_errors = spec.errors is not None

    @inline_function
    def compute_run_sums(
        step: int,
        operands: Operands,
        row: int,
        start: int,
        size: int,
        centres: Centres,
        is_padded: bool,
    ) -> Sums:
        index = start + step
        step_int32 = np.int32(step)  # AVX2 converts wider integers to floats lane by lane
        position = step_int32 + 1.0
        remaining = size - 1.0 - step_int32
        y, p, weight, is_masked = load_pair(operands, row, index)
        others = load_others(operands[OTHERS], row, index) if has_others else ()
        sums = compute_pair_sums(
            y, p, weight, is_masked, others, operands[PARAMETERS], centres, position, remaining
        )
        if writes_errors:
            store_output(
                operands[ERRORS], row, index, abs(y - p) if sums[WEIGHT] > 0.0 else ERROR_SENTINEL
            )
        if is_padded:
            return select_branchless(step < size, sums[:first_centre], zero_sums) + centres
        return sums

    compute_sums = inline_function(
        lambda operands, row, index, centres: compute_run_sums(
            0, operands, row, index, 1, centres, False
        )
    )

    @inline_function
    def estimate_centres(operands: Operands, row: int, index: int) -> Centres:
        if load_mask(operands[MASK], row, index) != 0.0:
            return zero_centres
        y = load_truth(operands[TRUTH], row, index)
        p = load_prediction(operands[PREDICTION], row, index)
        return estimate_pair_centres(y, p)

    @inline_function
    def record_undefined(
        operands: Operands,
        row: int,
        start: int,
        stop: int,
        offset: int,
        outputs: Outputs,
        sums: Sums,
    ) -> None:
        undefined_indices: Int64Array = outputs[0] if ranks_pairs else outputs  # type: ignore[assignment]
        capacity = undefined_indices.shape[1] - 2
        for counter, total in enumerate(sums[first_counter:first_maximum]):
            if total > 0.0:  # in the `while` condition, this test can prevent vectorising the sums
                count = undefined_indices[counter, 0]
                index = start
                while (index < stop) & (count < capacity):
                    pair = compute_sums(operands, row, index, zero_centres)
                    # The next iteration overwrites this index unless `count` is incremented.
                    undefined_indices[counter, count + 1] = offset + index
                    count += pair[first_counter:first_maximum][counter] > 0.0
                    index += 1
                undefined_indices[counter, 0] = count

    return PairSteps(
        compute_sums, estimate_centres, record_undefined, zero_centres, compute_run_sums
    )
