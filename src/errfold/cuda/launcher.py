"""The kernel launches that aggregate or search one model's pairs on a GPU."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.cuda.aggregation_kernels import (
    MAX_UNCOMPENSATED_PAIRS,
    choose_thread_count,
    get_aggregate_kernel,
    get_partition_merge_kernel,
)
from errfold.cuda.cubins import THREADS_PER_BLOCK, KernelSource
from errfold.cuda.driver import Gpu
from errfold.cuda.load_kernels import Variant, get_search_kernel
from errfold.cuda.views import CONSTANT, View, collapse_axes, get_memory_order
from errfold.grouping.key_table import Codes
from errfold.metrics.plan import Plan
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, Shape, get_region_shape

if TYPE_CHECKING:
    from errfold.cuda.type_aliases import Layout

StateRows = NDArray[
    np.float64
]  # state rows in the pinned buffer, valid until the thread's next launch

_WARP_SIZE = 32  # threads, whose loads coalesce if their items are contiguous
_MIN_PAIRS_PER_LANE = 16
_MAX_HOST_MERGED_ROWS = 2048  # the host merges this many rows faster than a second kernel does
_WAVE_COUNT = 4  # waves of blocks, so that few multiprocessors are idle during the last
_NO_INDEX_LIST = (0, 0)  # null pointers for `order` and `bounds`


class _OperandSpec(NamedTuple):
    """Everything about a model's operands except their addresses."""

    plan: Plan
    shape: Shape
    kinds: tuple[str, ...]
    strides: tuple[Shape, ...]
    is_weighted: bool
    other_model_count: int

    def build_layout(self, kept_axes: Shape, reduced_axes: Shape) -> tuple[Variant, Layout]:
        """Return the kernel variant and layout for one group per index along `kept_axes`."""
        group_shape, group_strides = collapse_axes(self.shape, [*self.strides], kept_axes)
        pair_shape, pair_strides = collapse_axes(self.shape, [*self.strides], reduced_axes)
        array_strides = {
            strides
            for strides, kind in zip(pair_strides, self.kinds, strict=True)
            if kind != CONSTANT
        }
        variant = Variant(
            self.plan.layout.program,
            self.plan.omissions,
            self.kinds,
            self.is_weighted,
            self.other_model_count,
            ndims=(len(group_shape), len(pair_shape)),
            is_contiguous=array_strides == {(1,)},
        )
        return variant, (group_shape, tuple(group_strides), pair_shape, tuple(pair_strides))


class _LaunchPlan(NamedTuple):
    kernel: KernelSource
    layout: Layout
    grid: tuple[int, ...]
    block_count: int
    partition_count: int
    groups: Codes  # the group of each row that reaches the host
    merges_on_device: bool


class ModelLauncher:
    """`views` are the truth, the prediction, any weights, the other operands, and other models.

    The last `other_model_count` of them are the models whose missing values this one also omits.
    """

    def __init__(
        self,
        gpu: Gpu,
        plan: Plan,
        shape: Shape,
        views: list[View],
        is_weighted: bool,
        other_model_count: int,
    ) -> None:
        self._gpu = gpu
        self._views = views
        self._sources, kinds, strides, _, _ = zip(*views, strict=True)
        self._spec = _OperandSpec(plan, shape, kinds, strides, is_weighted, other_model_count)
        self._parameters = (*plan.layout.parameters, 0.0)

    def slice_region(self, region: Region) -> ModelLauncher:
        spec = self._spec
        views = [view.slice_region(region) for view in self._views]
        shape = get_region_shape(region)
        return ModelLauncher(
            self._gpu, spec.plan, shape, views, spec.is_weighted, spec.other_model_count
        )

    def aggregate(self, kept_axes: Shape = ()) -> tuple[StateRows, Codes]:
        """Return state rows, and the group along `kept_axes` to merge each into, in that order."""
        gpu = self._gpu
        launch = _plan_launch(gpu, self._spec, kept_axes)
        rows, rows_address = self._allocate_rows(launch.groups.size)
        size = rows.nbytes * launch.partition_count
        output = (
            gpu.get_device_buffer("partitions", size) if launch.merges_on_device else rows_address
        )
        if launch.merges_on_device and self._spec.plan.custom:
            gpu.fill_zeros(output, size)
        arguments = self._sources, launch.layout, self._parameters, launch.grid
        gpu.launch(launch.kernel, launch.block_count, *arguments, _NO_INDEX_LIST, output)
        if launch.merges_on_device:
            merge_kernel = get_partition_merge_kernel(self._spec.plan.layout.slots)
            gpu.launch(merge_kernel, len(rows), output, launch.partition_count, rows_address)
        gpu.synchronize()
        return rows, launch.groups

    def aggregate_ranges(
        self, axes: Shape, order: int, bounds: Codes, lane_count: int
    ) -> StateRows:
        """Return a state row for each (start, stop) in `bounds`.

        They are ranges in the list at the device address `order`, of flat indices along `axes`.
        """
        gpu = self._gpu
        variant, layout = self._spec.build_layout((), axes)
        kernel = get_aggregate_kernel(variant, True)
        lane_count = min(lane_count, kernel.thread_count)
        groups_per_block = kernel.thread_count // lane_count
        index_list = order, gpu.upload("bounds", bounds)
        size = math.prod(self._spec.shape)
        grid = len(bounds), size, 0, groups_per_block, lane_count, lane_count, 1
        rows, address = self._allocate_rows(len(bounds))
        arguments = self._sources, layout, self._parameters, grid, index_list, address
        gpu.launch(kernel, -(-len(bounds) // groups_per_block), *arguments)
        gpu.synchronize()
        return rows

    def find_indices(self, slot: int, count: int, limit: float) -> NDArray[np.int64]:
        """Return the first `limit` flat indices of the `count` pairs that `slot` counts."""
        gpu = self._gpu
        size = math.prod(self._spec.shape)
        variant, layout = self._spec.build_layout((), tuple(range(len(self._spec.shape))))
        kernel = get_search_kernel(variant)
        capacity = min(count, OPTIONS.max_cuda_search_indices)
        output = gpu.get_device_buffer("matches", 8 * (capacity + 1))
        indices = [np.empty(0, np.int64)]
        start = 0
        remaining = int(min(count, limit))
        # One search of this size is enough if the matches are distributed uniformly.
        search_size = max(2 * remaining * size // count, OPTIONS.min_cuda_search_pairs)
        while start < size and remaining > 0:
            stop = min(start + search_size, size)
            block_count = -(-(stop - start) // THREADS_PER_BLOCK)
            block_count = min(block_count, gpu.count_resident_blocks(kernel))
            gpu.fill_zeros(output, 8)
            search = slot, start, stop, capacity
            gpu.launch(kernel, block_count, self._sources, layout, self._parameters, search, output)
            match_count = int(gpu.download(output, 1, np.int64)[0])
            if match_count > capacity:
                search_size = max((stop - start) * capacity // (2 * match_count), 1)
                continue
            matches = gpu.download(output, match_count + 1, np.int64)[1:]
            indices.append(np.sort(matches)[:remaining])
            start = stop
            remaining -= match_count
            if 4 * match_count < capacity:
                search_size *= 4
        return np.concatenate(indices)

    def _allocate_rows(self, row_count: int) -> tuple[StateRows, int]:
        plan = self._spec.plan
        shape = row_count, 2 * plan.layout.slots.width
        rows, address = self._gpu.get_pinned_buffer(shape, np.float64)
        if plan.custom:  # a term that raises ends its thread, which only a lower row count reveals
            rows[...] = 0.0
        return rows, address


def choose_lane_count(pair_count: int) -> int:
    """Return the number of threads for a group of `pair_count` pairs: a power of two."""
    max_lanes = max(pair_count // _MIN_PAIRS_PER_LANE, 1)
    return min(1 << (max_lanes.bit_length() - 1), THREADS_PER_BLOCK)


def get_max_range_length(lane_count: int) -> int:
    return lane_count * MAX_UNCOMPENSATED_PAIRS


@functools.lru_cache(maxsize=64)
def _plan_launch(gpu: Gpu, spec: _OperandSpec, kept_axes: Shape) -> _LaunchPlan:
    memory_order = get_memory_order(spec.strides)
    group_axes = tuple(axis for axis in memory_order if axis in kept_axes)
    reduced_axes = tuple(axis for axis in memory_order if axis not in kept_axes)
    variant, layout = spec.build_layout(group_axes, reduced_axes)
    group_shape, _, pair_shape, _ = layout
    group_count = math.prod(group_shape)
    group_size = math.prod(pair_shape)
    thread_count = choose_thread_count(variant.program.slots)

    run_length = 1  # the number of a group's pairs that are contiguous in memory
    for axis in reversed(memory_order):
        if axis in kept_axes and spec.shape[axis] > 1:
            break
        run_length *= spec.shape[axis]
    lane_count = (
        thread_count if group_count == 1 else min(choose_lane_count(group_size), thread_count)
    )
    if run_length >= min(group_size, _WARP_SIZE // 2):
        groups_per_block = thread_count // lane_count
        thread_strides = lane_count, 1
    else:  # adjacent threads take adjacent groups
        min_groups = _WARP_SIZE if group_count > thread_count else group_count
        groups_per_block = max(thread_count // lane_count, min_groups)
        groups_per_block = min(groups_per_block, group_count, thread_count)
        lane_count = thread_count // groups_per_block
        thread_strides = 1, groups_per_block
    kernel = get_aggregate_kernel(variant, False, lane_count == thread_count)

    blocks_per_partition = -(-group_count // groups_per_block)
    wave_count = _WAVE_COUNT if blocks_per_partition > 1 else 1
    max_partitions = max(gpu.count_resident_blocks(kernel) * wave_count // blocks_per_partition, 1)
    granularity = lane_count * _MIN_PAIRS_PER_LANE
    partition_size = -(-group_size // (max_partitions * granularity)) * granularity
    partition_count = -(-group_size // partition_size)
    merges_on_device = (
        min(group_count, partition_count) > 1
        and partition_count * group_count > _MAX_HOST_MERGED_ROWS
    )

    kept_shape = [spec.shape[axis] for axis in kept_axes]
    groups = np.arange(group_count, dtype=np.int32).reshape(kept_shape)
    groups = groups.transpose([*map(kept_axes.index, group_axes)]).ravel()
    groups = np.tile(groups, 1 if merges_on_device else partition_count)
    grid = group_count, group_size, partition_size, groups_per_block, lane_count, *thread_strides
    block_count = blocks_per_partition * partition_count
    return _LaunchPlan(kernel, layout, grid, block_count, partition_count, groups, merges_on_device)
