"""The aggregation kernel for GPU arrays: the CPU's terms and merge function, compiled for CUDA.

A thread block aggregates a few groups. The n threads of one group are its lanes: each sums every
n-th pair, and then their states are merged.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

import numpy as np
from numba import cuda, int64, types

from errfold.cuda.cubins import THREADS_PER_BLOCK, KernelSource, device_function
from errfold.cuda.load_kernels import (
    FLOAT64_POINTER,
    INDEX,
    INT32_POINTER,
    Variant,
    build_pair_steps,
    get_index_tuple_type,
)
from errfold.kernels.composition import MAX_CENTRINGS, build_centring, build_tuple_function
from errfold.kernels.merge import build_merge_function, max_or_nan
from errfold.kernels.spec import WEIGHT, Slots

if TYPE_CHECKING:
    from errfold.cuda.type_aliases import Layout, PairValues, Pointer, Sources
    from errfold.kernels.type_aliases import Centres, Dispatcher, FloatArray, Sums

    # What locates a group's pairs: sources, layout, each operand's start, `order`, and the size.
    type GroupInput = tuple[Sources, Layout, tuple[int, ...], Pointer[int], int]
    # What terms need beside a pair: parameters, centres, and the start and stop of the partition.
    type TermContext = tuple[tuple[float, ...], Centres, int, int]

MAX_UNCOMPENSATED_PAIRS = 256  # that a lane sums between two compensated merges
_SHARED_MEMORY_FLOATS = 48 * 1024 // 8
_UNROLL_FACTOR = 8  # pairs that a lane loads before it uses any, to hide the memory latency
_BASE_REGISTER_COUNT = 80  # the minimum with which the default metrics' kernel has no spills

_max_or_nan = device_function(max_or_nan)


def choose_thread_count(slots: Slots) -> int:
    """Return the number of threads in a block, whose states must fit in its shared memory."""
    max_threads = _SHARED_MEMORY_FLOATS // (2 * slots.width + 1)
    return min(THREADS_PER_BLOCK, 1 << (max_threads.bit_length() - 1))


def _build_adder(slots: Slots) -> Dispatcher:
    """Return `add(sums, pair)` for tuples, which constant indices keep in registers."""
    items = []
    for slot in range(slots.first_maximum):
        items.append(f"sums[{slot}] + pair[{slot}]")
    for slot in range(slots.first_maximum, slots.first_centre):
        items.append(f"maximum(sums[{slot}], pair[{slot}])")
    for slot in range(slots.first_centre, slots.width):
        items.append(f"pair[{slot}]")
    return device_function(build_tuple_function("sums, pair", items, {"maximum": _max_or_nan}))


@functools.cache
def _build_lane_merger(slots: Slots) -> Dispatcher:
    """Return a tree reduction that merges the states of each group's lanes into its first lane."""
    merge = build_merge_function(slots, device_function, is_ordered=False)

    def merge_lanes(
        states: FloatArray, thread: int, lane: int, lane_count: int, lane_stride: int
    ) -> None:
        while lane_count > 1:
            half = (lane_count + 1) // 2
            cuda.syncthreads()
            if lane + half < lane_count:
                merge(states, thread, states[thread + half * lane_stride])
            lane_count = half
        cuda.syncthreads()

    return device_function(merge_lanes)


@functools.cache
def get_aggregate_kernel(
    variant: Variant, is_indexed: bool, is_one_group: bool = False
) -> KernelSource:
    """Return a kernel that writes one state row for each (partition, group), in C order.

    If `is_indexed`, group g has the pair indices `order[bounds[2 * g] : bounds[2 * g + 1]]`.
    If `is_one_group`, all the threads of a block are the lanes of one group.
    """
    slots = variant.program.slots
    compute_starts, load_values, compute_sums = build_pair_steps(variant)
    add = _build_adder(slots)
    merge = build_merge_function(slots, device_function, is_ordered=False)
    estimate_centres, load_centres, refine_centres = build_centring(
        variant.program, device_function
    )
    merge_lanes = _build_lane_merger(slots)
    thread_count = choose_thread_count(slots)
    has_centres = bool(slots.variables)
    zeros = (0.0,) * slots.width
    row_width = 2 * slots.width
    pitch = row_width + 1  # odd, to avoid shared memory bank conflicts between the threads' rows
    stores = [f"setitem(row, {slot}, sums[{slot}])" for slot in range(row_width)]
    store_row = device_function(
        build_tuple_function("row, sums", stores, {"setitem": operator.setitem})
    )

    @device_function
    def load_pair(group_input: GroupInput, index: int) -> PairValues:
        sources, layout, starts, order, size = group_input
        if is_indexed:  # clamped, since another stream may have changed the labels
            index = min(int64(np.uint32(order[index])), size - 1)
        return load_values(sources, layout, starts, index)

    loads = [f"load(group_input, index + {step} * lane_count)" for step in range(_UNROLL_FACTOR)]
    load_unrolled = device_function(
        build_tuple_function("group_input, index, lane_count", loads, {"load": load_pair})
    )

    @device_function
    def sum_pair(values: PairValues, context: TermContext, index: int) -> Sums:
        parameters, centres, start, stop = context
        return compute_sums(
            values, parameters, centres, float(index - start + 1), float(stop - 1 - index)
        )

    # Adding the unrolled pairs to each other first makes their row counts compile-time constants.
    addends = [
        f"sum_pair(values[{step}], context, index + {step} * lane_count)"
        for step in range(_UNROLL_FACTOR)
    ]
    expression = functools.reduce("add({}, {})".format, addends)
    names = {"add": add, "sum_pair": sum_pair}
    sum_unrolled = device_function(
        build_tuple_function("values, context, index, lane_count", [expression], names)
    )

    @device_function
    def sum_uncompensated(
        group_input: GroupInput, context: TermContext, index: int, end: int, lane_count: int
    ) -> Sums:
        sums = zeros
        while index + (_UNROLL_FACTOR - 1) * lane_count < end:
            values = load_unrolled(group_input, index, lane_count)
            sums = add(sums, sum_unrolled(values, context, index, lane_count)[0])
            index += _UNROLL_FACTOR * lane_count
        while index < end:
            sums = add(sums, sum_pair(load_pair(group_input, index), context, index))
            index += lane_count
        return sums

    def aggregate_groups(
        sources: Sources,
        layout: Layout,
        parameters: tuple[float, ...],
        grid: tuple[int, ...],
        index_list: tuple[Pointer[int], Pointer[int]],
        rows: Pointer[float],
    ) -> None:
        # The strides are between the thread indices of adjacent groups, and of adjacent lanes.
        group_count, size, partition_size, block_groups, lane_count, group_stride, lane_stride = (
            grid
        )
        order, bounds = index_list
        if is_one_group:  # a constant stride between a lane's pairs needs no registers
            block_groups = 1
            lane_count = thread_count
            lane_stride = 1
        states = cuda.shared.array((thread_count, pitch), np.float64)
        row = cuda.local.array(row_width, np.float64)
        thread = int64(cuda.threadIdx.x)
        block = int64(cuda.blockIdx.x)
        partition, first_group = divmod(
            block * block_groups, (group_count + block_groups - 1) // block_groups * block_groups
        )
        group = first_group + thread // group_stride % block_groups
        lane = thread // lane_stride % lane_count
        start = stop = partition * partition_size
        if thread >= block_groups * lane_count or group >= group_count:
            lane = lane_count  # an idle thread, which only takes part in the barriers
        elif is_indexed:
            start = bounds[2 * group]
            stop = bounds[2 * group + 1]
        else:
            stop = min(start + partition_size, size)
        group_input = sources, layout, compute_starts(layout, group), order, size
        for slot in range(row_width):
            states[thread, slot] = 0.0

        first = start + lane
        while first < stop:
            centres = load_centres(states, thread)
            prior_weight = states[thread, WEIGHT]
            if has_centres and not prior_weight:
                values = load_pair(group_input, first)
                centres = estimate_centres(values[0], values[1])
            end = min(first + lane_count * MAX_UNCOMPENSATED_PAIRS, stop)
            sums = zeros
            for _ in range(MAX_CENTRINGS):
                context = parameters, centres, start, stop
                sums = sum_uncompensated(group_input, context, first, end, lane_count)
                refined = refine_centres(sums, prior_weight)
                if not has_centres or refined == centres:
                    break
                centres = refined
            store_row(row, sums + zeros)
            merge(states, thread, row)
            first = end

        merge_lanes(states, thread, lane, lane_count, lane_stride)
        # Adjacent threads write adjacent floats, so that the stores to host memory coalesce.
        for item in range(
            thread, min(block_groups, group_count - first_group) * row_width, thread_count
        ):
            value = states[item // row_width * group_stride, item % row_width]
            rows[(partition * group_count + first_group) * row_width + item] = value

    argument_types = (
        *variant.leading_types,
        get_index_tuple_type(7),
        types.UniTuple(INT32_POINTER, 2),
        FLOAT64_POINTER,
    )
    # More resident blocks hide more memory latency, but each thread gets fewer registers.
    register_count = (
        _BASE_REGISTER_COUNT + 6 * max(slots.width - 8, 0) + 16 * (len(variant.kinds) - 2)
    )
    min_resident_blocks = max((1 << 16) // (register_count * THREADS_PER_BLOCK), 2)
    cache_variant = variant, is_indexed, is_one_group
    return KernelSource(
        aggregate_groups, argument_types, cache_variant, thread_count, min_resident_blocks
    )


@functools.cache
def get_partition_merge_kernel(slots: Slots) -> KernelSource:
    """Return a kernel whose block g merges the state rows of all partitions of group g."""
    merge = build_merge_function(slots, device_function, is_ordered=False)
    merge_lanes = _build_lane_merger(slots)
    thread_count = choose_thread_count(slots)
    row_width = 2 * slots.width
    pitch = row_width + 1

    def merge_partitions(parts: Pointer[float], partition_count: int, rows: Pointer[float]) -> None:
        states = cuda.shared.array((thread_count, pitch), np.float64)
        row = cuda.local.array(row_width, np.float64)
        thread = int64(cuda.threadIdx.x)
        group = int64(cuda.blockIdx.x)
        for slot in range(row_width):
            states[thread, slot] = 0.0
        for partition in range(thread, partition_count, thread_count):
            for slot in range(row_width):
                row[slot] = parts[(partition * cuda.gridDim.x + group) * row_width + slot]
            merge(states, thread, row)
        merge_lanes(states, thread, thread, min(partition_count, thread_count), 1)
        for slot in range(thread, row_width, thread_count):
            rows[group * row_width + slot] = states[0, slot]

    argument_types = FLOAT64_POINTER, INDEX, FLOAT64_POINTER
    return KernelSource(merge_partitions, argument_types, slots, thread_count)
