"""The kernel for one long run, whose partitions any thread can claim without entering Python."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.merge import build_merge_function
from errfold.kernels.pairs import (
    UNDEFINED_INDICES,
    are_common_arguments_valid,
    get_operand_types,
    get_row_count,
)
from errfold.kernels.registers import build_stack_allocator
from errfold.kernels.runs import MAX_STEP_SIZE, build_aggregate_step
from errfold.kernels.segments import build_segment_getter
from errfold.kernels.signatures import INTEGERS, STATE, array_type
from errfold.kernels.spec import OPERAND_COUNT, ROW_COUNT, TRUTH, WEIGHT, Spec
from errfold.kernels.work_queue import (
    DONE,
    FAILED,
    QUEUE_WORDS,
    UNCLAIMED,
    atomic_add,
    atomic_load,
    compare_and_swap,
    publish_job,
    read_job,
)

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import FloatArray, Int64Array, OperandArray

# The caller's `role`: to publish a job, to resume the job that it published, or to work on any job.
PUBLISH, RESUME, WORK = range(3)
# The kernel's return values.
FINITE, NOT_FINITE, UNFINISHED = range(3)

_MAX_SPIN_ITERATIONS = 200_000  # polls of an empty work queue, which take about 100 µs in all


@inline_function
def _skip_indices_if_full(
    undefined_indices: Int64Array, partition_indices: Int64Array, partition: int
) -> None:
    """Mark `partition`'s index buffer as full if earlier rows already fill the output.

    Another thread may still be writing `earlier_count`. That is safe: a stale count is too low.
    """
    for counter in range(len(undefined_indices)):
        earlier_count = partition_indices[partition - 2, counter, 0] if partition >= 2 else 0
        if undefined_indices[counter, 0] + earlier_count >= undefined_indices.shape[1] - 2:
            partition_indices[partition, counter, 0] = undefined_indices.shape[1]


@inline_function
def _concatenate_indices(undefined_indices: Int64Array, partition_indices: Int64Array) -> None:
    for partition in range(len(partition_indices)):
        for counter in range(len(undefined_indices)):
            count = undefined_indices[counter, 0]
            new_count = min(
                partition_indices[partition, counter, 0], undefined_indices.shape[1] - 2 - count
            )
            for item in range(1, new_count + 1):
                index = partition_indices[partition, counter, item]
                undefined_indices[counter, count + item] = index
            undefined_indices[counter, 0] = count + new_count


@functools.cache
def get_parallel_kernel(spec: Spec) -> Kernel:
    """Return a kernel that aggregates the pairs from `start` to `stop` into `state[0]`.

    Each partition has a row of `partition_states` and of `partition_indices`. They are merged in
    order, so the result does not depend on which thread claimed which partition. A worker thread
    processes the published job and not its arguments. Any thread returns UNFINISHED after
    `_MAX_SPIN_ITERATIONS` without work.
    """
    aggregate_step = build_aggregate_step(spec, is_short=False)
    get_segment = build_segment_getter(spec)
    merge = build_merge_function(spec.program.slots, inline_function)
    allocate_state = build_stack_allocator((1, 2 * spec.program.slots.width))

    def aggregate_partitions(
        truth: OperandArray,
        prediction: OperandArray,
        weights: OperandArray | None,
        mask: OperandArray | None,
        errors: FloatArray | None,
        others: tuple[OperandArray, ...],
        parameters: tuple[float, ...],
        state: FloatArray,
        undefined_indices: Int64Array,
        start: int,
        stop: int,
        partition_states: FloatArray,
        partition_indices: Int64Array,
        queue: Int64Array,
        role: int,
        has_raised: bool,
    ) -> int:
        operands = (truth, prediction, weights, mask, errors, others, parameters)
        job = (operands, undefined_indices, start, stop, partition_states, partition_indices)
        partition_count = len(partition_states)
        if has_raised:  # in the partition that this thread claimed in its previous call
            atomic_add(queue, FAILED, 1)
            atomic_add(queue, DONE, 1)
            if role == WORK:
                return UNFINISHED
        if role == PUBLISH:
            for partition in range(partition_count):
                for counter in range(len(undefined_indices)):
                    partition_indices[partition, counter, 0] = 0
            queue[DONE] = queue[FAILED] = 0
            publish_job(queue, job)
            atomic_add(queue, UNCLAIMED, partition_count)
        spin_count = 0
        local_state = allocate_state()
        while role == WORK or atomic_load(queue, DONE) < partition_count:
            unclaimed = atomic_load(queue, UNCLAIMED)
            if not (unclaimed and compare_and_swap(queue, UNCLAIMED, unclaimed, unclaimed - 1)):
                spin_count += 1
                if spin_count > _MAX_SPIN_ITERATIONS:
                    return UNFINISHED
                continue
            # The published job is guaranteed not to change only while a partition is claimed.
            operands, job_output, job_start, job_stop, job_states, job_indices = read_job(
                queue, job
            )
            partition = len(job_states) - unclaimed
            row_count = job_stop - job_start
            _skip_indices_if_full(job_output, job_indices, partition)
            end = job_start + row_count * (partition + 1) // len(job_states)
            if atomic_load(queue, FAILED):
                row = end
            else:
                row = job_start + row_count * partition // len(job_states)
            local_state[0, ROW_COUNT] = local_state[0, WEIGHT] = 0.0
            while row < end:
                segment = get_segment(operands, row)
                size = min(MAX_STEP_SIZE, min(end, segment[TRUTH].size) - row)
                aggregate_step(segment, row, size, local_state, 0, job_indices[partition])
                row += size
            for slot in range(local_state.size):
                job_states[partition, slot] = local_state[0, slot]
            atomic_add(queue, DONE, 1)
            spin_count = 0
        non_finite_flag = 0.0
        for partition in range(partition_count):
            non_finite_flag += merge(state, 0, partition_states[partition])
        if non_finite_flag != 0.0 or atomic_load(queue, FAILED):
            return NOT_FINITE
        _concatenate_indices(undefined_indices, partition_indices)
        return FINITE

    def are_arguments_valid(*arguments: Any) -> bool:
        operands = arguments[:OPERAND_COUNT]
        state, undefined, start, stop, states, indices, queue, role, _ = arguments[OPERAND_COUNT:]
        if role == WORK:
            return bool(queue.size == QUEUE_WORDS)
        capacity = undefined.shape[1] - 2
        partition_size = -(-(stop - start) // len(states))
        return bool(
            are_common_arguments_valid(spec, operands, np.zeros(1), state, undefined)
            and 0 <= start <= stop <= get_row_count(spec, operands)
            and states.shape[1] == state.shape[1]
            and indices.shape[:2] == (len(states), len(undefined))
            and min(capacity, partition_size) <= indices.shape[2] - 2 <= capacity
            and queue.size == QUEUE_WORDS
        )

    argument_types = [
        *get_operand_types(spec),
        STATE,
        UNDEFINED_INDICES,
        int,  # start
        int,  # stop
        array_type(np.float64, 2),  # partition_states
        array_type(np.int64, 3),  # partition_indices
        INTEGERS,  # queue
        int,  # role
        bool,  # has_raised
    ]
    return compile_kernel(aggregate_partitions, argument_types, are_arguments_valid, spec)
