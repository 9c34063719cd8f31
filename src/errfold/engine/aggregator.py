"""Aggregating the chunks of one partition into a state, on one thread."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from errfold.engine.axes import (
    SINGLE_GROUP,
    GroupMap,
    build_group_map,
    build_runs_map,
    count_unlabelled_axes,
)
from errfold.engine.collectors import Collectors
from errfold.engine.job import Job
from errfold.errors import create_overflow_error
from errfold.grouping.key_table import Codes
from errfold.kernels.columns import get_columns_kernel, get_unroll_factor
from errfold.kernels.pairs import BLOCK_SIZE, list_arrays
from errfold.kernels.ranking import BlockSummaries, allocate_block_summaries
from errfold.kernels.runs import get_run_sums_kernel, get_runs_kernel
from errfold.kernels.scatter import get_scatter_kernel
from errfold.kernels.spec import ROW_COUNT
from errfold.kernels.transpose import RowLayout, get_row_layout
from errfold.runtime.buffers import ensure_capacity, get_scratch_buffer, reuse_freed_memory
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, Shape
from errfold.sources.batch import Batch
from errfold.sources.broadcast_cache import BroadcastCache
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.sources.region_parts import iter_region_parts
from errfold.sources.segmented_chunk import SegmentedChunk
from errfold.sources.validation import find_invalid_value
from errfold.state.aggregation import AggregationState, BufferedErrors
from errfold.state.collector import AggregatedChunk

Floats = NDArray[np.float64]
# A row for each kind of undefined pair: the number found, their indices, and one spare item.
IndexBuffer = NDArray[np.int64]
# A kernel's last argument: that buffer, and if the plan ranks pairs, the chunk's block summaries.
Outputs = IndexBuffer | tuple[IndexBuffer, NDArray[np.int64], Floats]
# Runs a kernel for one model, given a buffer for its errors. Returns False if a sum is not finite.
ModelKernel = Callable[[int, Floats | None, Outputs], bool]


class Aggregator:
    """Adds each pair to the group of its labels, or of its index along `kept_axes` in `block`."""

    def __init__(
        self,
        job: Job,
        collectors: Collectors,
        state: AggregationState,
        block: Region = (),
        kept_axes: Shape = (),
    ) -> None:
        reuse_freed_memory()
        self._job, self._collectors, self._state = job, collectors, state
        self._block, self._kept_axes = block, kept_axes
        # For each model, the uncompensated sums that the scatter kernel has not merged yet.
        self._partial_sums: dict[tuple[int, RowLayout], Floats] = {}
        self._broadcast_cache = BroadcastCache()

    def add_chunk(self, batch: Batch, region: Region) -> None:
        for part_batch, part in iter_region_parts(batch, region):
            self._add_region(part_batch, part)

    def close(self) -> AggregationState:
        """Return the state. No more chunks can be added."""
        state = self._state
        merge_partial_sums(state, self._partial_sums)
        if state.sketch is not None:
            state.sketch.flush_dense_counts()
        for index in state.groups.indexes if state.groups is not None else ():
            index.release_input()
        return state

    def _add_region(self, batch: Batch, region: Region) -> None:
        state = self._state
        axis_groups = build_group_map(self._block, region, self._kept_axes, batch.order)
        chunk = self._load_chunk(batch, region, as_vectors=axis_groups.columns is None)
        groups: GroupMap | Codes = axis_groups
        if state.groups is not None:
            if batch.has_only_runs:  # the region lies within one cluster
                cluster = state.groups.indexes[0].factorize(batch.labels[0].read(region).heads)
                groups = GroupMap(cluster, cluster)
            elif axis_count := count_unlabelled_axes(batch):
                groups = build_runs_map(chunk.get_group_grid(state.groups), chunk.shape, axis_count)
            else:
                groups = chunk.encode_groups(state.groups)
            state.ensure_group_capacity()
        if len(batch.labels) > batch.grouping.column_count:  # the last column is the time
            self._update_time_ranges(chunk, groups)

        def aggregate_model(model: int, errors: Floats | None, outputs: Outputs) -> bool:
            if isinstance(groups, GroupMap):
                is_finite = self._sum_mapped_groups(chunk, model, groups, errors, outputs)
            else:
                is_finite = scatter_rows(
                    chunk, model, groups, state, self._partial_sums, errors, outputs
                )
            if errors is not None:
                self._store_errors(chunk, model, groups, errors)
            return is_finite

        self._run_kernels(chunk, aggregate_model)

    def _load_chunk(self, batch: Batch, region: Region, as_vectors: bool = True) -> LoadedChunk:
        chunk_class = SegmentedChunk if as_vectors and batch.segmented else LoadedChunk
        return chunk_class(self._job.plan, batch, region, batch.order, self._broadcast_cache)

    def _run_kernels(self, chunk: LoadedChunk, run_kernel: ModelKernel) -> None:
        """Run a kernel for each model, collect the undefined indices, and validate the input."""
        plan, state, batch, region = self._job.plan, self._state, chunk.batch, chunk.region
        is_finite, incomplete_models = True, []
        for model in range(state.layout.model_count):
            indices, errors = self._allocate_indices(chunk), self._allocate_errors(chunk.size)
            outputs, summaries = self._allocate_outputs(chunk, indices)
            try:
                is_finite &= run_kernel(model, errors, outputs)
            except Exception as error:  # a custom term may raise anything
                if not plan.custom:
                    raise
                error.add_note(f"It came from a term of {' or '.join(map(repr, plan.custom))}.")
                raise find_invalid_value(plan, batch, [region]) or error from None
            if self._collectors.pair_collectors:
                self._collectors.add_chunk(
                    self._build_aggregated_chunk(chunk, model, errors, summaries)
                )
            if not self._collect_indices(chunk, indices):
                incomplete_models.append(model)
        # These load the region again into the same buffers, so they follow the last model.
        if not is_finite:
            if invalid_value := find_invalid_value(plan, batch, [region]):
                raise invalid_value
            if not state.layout.allows_non_finite:
                raise create_overflow_error()
        for model in incomplete_models:
            self._collect_indices_in_c_order(batch, region, model)
        state.size += chunk.size
        if self._job.advance:
            self._job.advance(chunk.size)

    def _sum_mapped_groups(
        self,
        chunk: LoadedChunk,
        model: int,
        groups: GroupMap,
        errors: Floats | None,
        outputs: Outputs,
    ) -> bool:
        state, runs = self._state, groups.runs
        totals = state.sums[model : state.row_count : state.layout.model_count]
        if groups.columns is not None:
            width = groups.columns.size
            spec, operands = chunk.build_operands(model, errors, width)
            unroll_factor = 1
            if all(array.flags.c_contiguous for array in list_arrays(operands)):
                unroll_factor = get_unroll_factor(len(operands[0]) // runs.size, width)
            kernel = get_columns_kernel(spec)
            return bool(kernel(*operands, runs, groups.columns, unroll_factor, totals, outputs))
        spec, operands = chunk.build_operands(model, errors)
        run_length = chunk.size // runs.size
        is_whole_block = runs.size == len(totals) > 1 and not state.size
        if is_whole_block and run_length <= BLOCK_SIZE and (runs[1:] > runs[:-1]).all():
            # Each group has one short run, so its sums are written without a merge.
            starts, sums = runs * np.int32(run_length), totals[:, : spec.program.slots.width].T
            return bool(get_run_sums_kernel(spec)(*operands, starts, sums, outputs))
        return bool(get_runs_kernel(spec)(*operands, runs, totals, outputs))

    def _update_time_ranges(self, chunk: LoadedChunk, groups: GroupMap | Codes) -> None:
        times = chunk.read_times(-1)
        # A row that is omitted for one missing value is still a part of the future.
        if (is_history := chunk.mark_unpredicted_rows()) is not None:
            times.ticks[is_history] = np.inf
        codes = np.zeros(chunk.size, np.int32) if isinstance(groups, GroupMap) else groups
        self._state.update_time_ranges(codes, times)

    def _allocate_indices(self, chunk: LoadedChunk) -> IndexBuffer:
        is_needed = self._collectors.needs_indices_from(chunk.batch.get_first_index(chunk.region))
        capacity = int(min(self._collectors.max_index_count, chunk.size))
        return allocate_index_buffer(is_needed, capacity)

    def _allocate_outputs(
        self, chunk: LoadedChunk, indices: IndexBuffer
    ) -> tuple[Outputs, BlockSummaries | None]:
        if self._job.plan.worst is None:
            return indices, None
        summaries = allocate_block_summaries(chunk.size)
        return (indices, *summaries), summaries

    def _build_aggregated_chunk(
        self,
        chunk: LoadedChunk,
        model: int,
        errors: Floats | None,
        summaries: BlockSummaries | None,
    ) -> AggregatedChunk:
        return AggregatedChunk(
            model,
            errors,
            summaries,
            functools.partial(chunk.build_operands, model, None),
            functools.partial(self._get_input_indices, chunk),
            *self._get_input_order(chunk),
        )

    def _get_input_order(self, chunk: LoadedChunk) -> tuple[int, bool]:
        """Return a lower bound of the chunk's input indices, and whether they ascend."""
        return chunk.batch.get_first_index(chunk.region), chunk.batch.in_c_order

    def _collect_indices(self, chunk: LoadedChunk, indices: IndexBuffer) -> bool:
        """Keep what the kernel found. Return False if it may have missed smaller indices."""
        capacity, counts = indices.shape[1] - 2, indices[:, 0].tolist()
        if (
            capacity in counts
            and capacity < chunk.size
            and list(chunk.order) != sorted(chunk.order)
        ):
            return False
        for kind, count, items in zip(self._collectors.undefined, counts, indices, strict=True):
            if 0 < count <= capacity:
                self._collectors.add_indices(
                    kind, self._get_input_indices(chunk, items[1 : count + 1])
                )
        return True

    def _get_input_indices(self, chunk: LoadedChunk, items: NDArray[np.int64]) -> NDArray[np.int64]:
        return chunk.batch.to_input_indices(chunk.region, chunk.order, items)

    def _collect_indices_in_c_order(self, batch: Batch, region: Region, model: int) -> None:
        plan, order = self._job.plan, tuple(range(len(region)))
        for part in RegionGrid.from_size(
            region, OPTIONS.search_chunk_rows, order, (1,) * len(order)
        ):
            if not any(self._collectors.needs_indices_from(batch.get_first_index(part))):
                break
            chunk = LoadedChunk(plan, batch, part, order)
            indices, unused_sums = (
                self._allocate_indices(chunk),
                AggregationState(plan.build_state_layout()).sums,
            )
            spec, operands = chunk.build_operands(model, None)
            outputs, _ = self._allocate_outputs(chunk, indices)
            get_runs_kernel(spec)(*operands, SINGLE_GROUP.runs, unused_sums, outputs)
            self._collect_indices(chunk, indices)

    def _allocate_errors(self, size: int) -> Floats | None:
        if self._job.buffers_errors:
            return np.empty(size)
        return get_scratch_buffer("errors", (size,), np.float64) if self._job.needs_errors else None

    def _store_errors(
        self, chunk: LoadedChunk, model: int, groups: GroupMap | Codes, errors: Floats
    ) -> None:
        """Give the errors to the sketch, or hold them for exact percentiles."""
        state, model_count = self._state, self._state.layout.model_count
        if state.sketch is None and not self._job.buffers_errors:
            return
        if isinstance(groups, GroupMap):
            grid = groups.grid
            groups = grid.ravel() if grid.size == 1 else chunk.broadcast_flat("groups", grid)
        rows = groups if model_count == 1 else groups * model_count + model
        if state.sketch is not None:
            state.sketch.add(errors, rows, state.row_count)
        if self._job.buffers_errors:
            state.buffered_errors.append(BufferedErrors(errors, chunk.copy_weights(), rows.copy()))


def allocate_index_buffer(is_needed: list[bool], capacity: int) -> IndexBuffer:
    """Return a buffer in which kernels collect up to `capacity` indices of each needed kind."""
    capacity = capacity if any(is_needed) else 0
    indices = get_scratch_buffer("undefined indices", (len(is_needed), capacity + 2), np.int64)
    indices[:, 0] = [0 if needed else capacity + 1 for needed in is_needed]  # over-full is skipped
    return indices


def scatter_rows(
    chunk: LoadedChunk,
    model: int,
    codes: Codes,
    state: AggregationState,
    partial_sums: dict[tuple[int, RowLayout], Floats],
    errors: Floats | None,
    outputs: Outputs,
) -> bool:
    """Add pair i to the group `codes[i]`. Some sums stay in `partial_sums` until a merge."""
    totals = state.sums[model : state.row_count : state.layout.model_count]
    spec, operands = chunk.build_operands(model, errors)
    layout = get_row_layout(spec)
    partials = partial_sums.get((model, layout), np.zeros((0, layout.width)))
    partials = partial_sums[model, layout] = ensure_capacity(partials, len(totals))
    return bool(get_scatter_kernel(spec)(*operands, codes, partials, totals, outputs))


def merge_partial_sums(
    state: AggregationState, partial_sums: dict[tuple[int, RowLayout], Floats]
) -> None:
    model_count = state.layout.model_count
    while partial_sums:
        (model, layout), partials = partial_sums.popitem()
        rows = partials[: state.row_count // model_count, : len(layout.slots)]
        groups = (rows[:, ROW_COUNT] != 0).nonzero()[0].astype(np.int32)
        state.merge_rows(groups * model_count + model, rows, groups)
