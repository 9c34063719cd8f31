"""Aggregating arrays that are on a GPU. Only sums and undefined indices are copied to the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from errfold.cuda.driver import Gpu
from errfold.cuda.host_copies import copy_to_host
from errfold.cuda.launcher import ModelLauncher, StateRows
from errfold.cuda.placement import create_views
from errfold.cuda.sorting import Digit, create_digit, sort_by_digits
from errfold.cuda.views import CONSTANT, View, get_contiguous_strides, get_memory_order
from errfold.engine.axes import get_kept_axes, split_output_blocks
from errfold.engine.collectors import Collectors
from errfold.engine.executor import BlockConsumer
from errfold.engine.job import Job
from errfold.errors import InputError, create_overflow_error
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.kernels.rows import get_merge_kernel
from errfold.kernels.spec import ROW_COUNT
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, Shape, get_full_region, get_region_shape
from errfold.runtime.threads import ShouldContinue, parallel_map
from errfold.sources.batch import Batch
from errfold.sources.chunk_labels import ChunkLabels
from errfold.sources.validation import find_invalid_value
from errfold.state.aggregation import AggregationState


class _PartialSums(NamedTuple):
    """The result of one launch. The thread's next launch overwrites `rows`."""

    model_index: int
    rows: StateRows
    groups: Codes  # the group that each row is merged into


class CudaExecutor:
    def __init__(self, job: Job, batch: Batch, collectors: Collectors, gpu: Gpu) -> None:
        self._job = job
        self._batch = batch
        self._collectors = collectors
        self._gpu = gpu
        self._layout = job.plan.build_state_layout(batch.model_count, batch.grouping)
        self._kept_axes = get_kept_axes(job.plan, len(batch.shape))
        with gpu:
            self._views = create_views(batch)
        strides = [self._views[operand.name].strides for operand in batch.numbers]
        self._memory_order = get_memory_order(strides)
        self._launchers = [self._create_launcher(index) for index in range(batch.model_count)]
        self._allows_non_finite = False  # set once the input is known to be valid

    def run(self, consume: BlockConsumer) -> None:
        batch = self._batch
        counters = self._job.plan.layout.counters
        blocks: list[Region] | RegionGrid = [get_full_region(batch.shape)]
        if self._kept_axes:
            min_shape = (1,) * len(batch.shape)
            blocks = split_output_blocks(
                batch.shape, self._kept_axes, self._memory_order, min_shape, batch.size
            )
        undefined_counts = np.zeros((len(blocks), batch.model_count, len(counters)), np.int64)

        def run_task(block_index: int, _: ShouldContinue) -> None:
            with self._gpu:
                state = self._aggregate_block(blocks[block_index])
            for counter_index, slot in enumerate(counters.values()):
                group_counts = state.sums[: state.row_count, slot].reshape(-1, batch.model_count)
                undefined_counts[block_index, :, counter_index] = group_counts.sum(axis=0)
            consume(blocks[block_index], state)

        parallel_map(run_task, len(blocks), min(self._job.threads, OPTIONS.max_cuda_threads))
        self._collect_undefined_indices(undefined_counts.sum(axis=0).tolist())

    def _create_launcher(self, model_index: int) -> ModelLauncher:
        plan = self._job.plan
        batch = self._batch
        other_models = list(batch.predictions)
        if plan.needs_climatology:  # where it is missing, a pair is omitted as for another model
            other_models += batch.others
        prediction = other_models.pop(model_index)
        _, omits_predictions = plan.omissions
        if not omits_predictions:
            other_models = []
        operands = [batch.truth, prediction, batch.weights, *batch.others, *other_models]
        views = [self._views[operand.name] for operand in operands if operand is not None]
        is_weighted = batch.weights is not None
        return ModelLauncher(self._gpu, plan, batch.shape, views, is_weighted, len(other_models))

    def _collect_undefined_indices(self, counts_by_model: list[list[int]]) -> None:
        counters = self._job.plan.layout.counters
        limit = self._collectors.max_index_count
        for launcher, counts in zip(self._launchers, counts_by_model, strict=True):
            for (kind, slot), count in zip(counters.items(), counts, strict=True):
                if count and limit:
                    with self._gpu:
                        indices = launcher.find_indices(slot, count, limit)
                    self._collectors.add_indices(kind, indices)

    def _aggregate_block(self, block: Region) -> AggregationState:
        layout = self._layout
        shape = get_region_shape(block)
        state = AggregationState(layout, math.prod(shape[axis] for axis in self._kept_axes))
        state.size = math.prod(shape)
        merge_rows = get_merge_kernel(layout.slots)
        is_finite = True
        for model_index, rows, groups in self._iter_partial_sums(block, state.groups):
            state.ensure_group_capacity()
            target_rows = groups * np.int32(layout.model_count) + np.int32(model_index)
            source_rows = np.arange(len(rows), dtype=np.int32)
            is_finite &= merge_rows(state.sums, target_rows, rows, source_rows)

        has_all_pairs = (
            state.sums[: state.row_count, ROW_COUNT].sum() == state.size * layout.model_count
        )
        if not has_all_pairs or not (is_finite or self._allows_non_finite):
            self._validate_input(has_all_pairs)
        if state.groups is not None:
            for label_index in state.groups.indexes:
                label_index.release_input()
        if self._job.advance:
            self._job.advance(state.size)
        return state

    def _iter_partial_sums(
        self, block: Region, group_index: GroupIndex | None
    ) -> Iterator[_PartialSums]:
        if group_index is None:
            for model_index, launcher in enumerate(self._launchers):
                block_launcher = launcher.slice_region(block) if self._kept_axes else launcher
                yield _PartialSums(model_index, *block_launcher.aggregate(self._kept_axes))
            return

        batch = self._batch
        label_shape = np.max([label.shape for label in batch.labels], axis=0).tolist()
        max_host_labels = max(
            batch.size // OPTIONS.cuda_pairs_per_host_label, OPTIONS.min_cuda_sorted_labels
        )
        if math.prod(label_shape) > min(max_host_labels, OPTIONS.max_cuda_host_labels):
            yield from self._iter_sorted_sums(group_index)
            return
        # The GPU reduces the axes along which the labels are broadcast, and the host does the rest.
        label_axes = tuple(axis for axis, length in enumerate(label_shape) if length > 1)
        label_groups = self._factorize_on_host(block, group_index).ravel()
        for model_index, launcher in enumerate(self._launchers):
            rows, label_indices = launcher.aggregate(label_axes)
            yield _PartialSums(model_index, rows, label_groups[label_indices])

    def _iter_sorted_sums(self, group_index: GroupIndex) -> Iterator[_PartialSums]:
        """Sort the indices of each region's pairs by group on the GPU, and sum each group."""
        axes = self._memory_order
        digits = self._create_digits()
        size = OPTIONS.max_cuda_sorted_pairs if digits else OPTIONS.max_cuda_factorized_pairs
        for region in self._split_regions(size, axes):
            shape = get_region_shape(region)
            if digits:
                region_digits = [digit.slice_region(region) for digit in digits]
                sorted_rows = sort_by_digits(self._gpu, region_digits, shape, axes)
                groups = _decode_groups(sorted_rows.codes, digits, group_index)
            else:
                code_groups, digit = self._upload_codes(region, group_index)
                sorted_rows = sort_by_digits(self._gpu, [digit], shape, axes)
                groups = code_groups[sorted_rows.codes]
            for bounds, code_indices in sorted_rows.iter_ranges():
                for model_index, launcher in enumerate(self._launchers):
                    rows = launcher.slice_region(region).aggregate_ranges(
                        axes, sorted_rows.order, bounds, sorted_rows.lane_count
                    )
                    yield _PartialSums(model_index, rows, groups[code_indices])

    def _split_regions(self, size: int, axes: Shape) -> RegionGrid:
        full_region = get_full_region(self._batch.shape)
        return RegionGrid.from_size(full_region, size, axes, (1,) * len(axes))

    def _create_digits(self) -> list[Digit]:
        """Return a digit for each label column if all are dense integers on the GPU, else []."""
        labels = self._batch.labels
        for label in labels:
            view = self._views.get(label.name)
            if view is None or view.dtype.kind not in "biu" or label.binner:
                return []
        digits = [create_digit(self._gpu, self._views[label.name], label.shape) for label in labels]
        max_codes = min(OPTIONS.max_cuda_codes, OPTIONS.max_cuda_codes_per_pair * self._batch.size)
        return digits if math.prod(digit.radix for digit in digits) <= max_codes else []

    def _upload_codes(self, region: Region, group_index: GroupIndex) -> tuple[Codes, Digit]:
        """Factorize the labels of `region`. Return each code's group, and the codes on the GPU."""
        codes = self._factorize_on_host(region, group_index)
        if len(group_index) > codes.size:  # the sort needs a counter for each possible code
            code_groups, inverse = np.unique(codes, return_inverse=True)
            codes = inverse.astype(np.int32).reshape(codes.shape)
        else:
            code_groups = np.arange(len(group_index), dtype=np.int32)
        address = self._gpu.upload("codes", codes)
        view = View(address, "int32", get_contiguous_strides(codes.shape), codes.dtype)
        return code_groups, Digit(view, minimum=0, radix=code_groups.size)

    def _factorize_on_host(self, region: Region, group_index: GroupIndex) -> Codes:
        labels = ChunkLabels(self._create_host_batch(), region, tuple(range(len(region))))
        return labels.get_group_grid(group_index)

    def _create_host_batch(self) -> Batch:
        """Return a batch whose operands copy a region to the host when it is read."""
        operands = []
        for operand in self._batch:
            view = self._views.get(operand.name)
            if view is None or view.kind == CONSTANT:
                operands.append(operand)
            else:
                operands.append(copy_to_host(self._gpu, operand, view))
        return self._batch.with_operands(operands)

    def _validate_input(self, has_all_pairs: bool) -> None:
        """Raise the first cause of a low row count or a non-finite sum, unless it may propagate."""
        plan = self._job.plan
        batch = self._batch
        propagates = self._layout.allows_non_finite
        # Invalid weights and integers that float64 would round raise under every `nan_policy`.
        may_round = any(view.kind in ("int64", CONSTANT) for view in self._views.values())
        if not propagates or batch.weights or batch.others or may_round:
            c_order = tuple(range(len(batch.shape)))
            for region in self._split_regions(OPTIONS.max_chunk_rows, c_order):
                if not self._has_invalid_sums(region):
                    continue
                if error := find_invalid_value(plan, self._create_host_batch(), [region]):
                    raise error
        if not has_all_pairs:
            raise InputError(
                "the term of custom metric {names} raised an exception on the GPU",
                names=" or ".join(map(repr, plan.custom)),
            )
        if not propagates:
            raise create_overflow_error()
        self._allows_non_finite = True

    def _has_invalid_sums(self, region: Region) -> bool:
        size = math.prod(get_region_shape(region))
        for launcher in self._launchers:
            rows, _ = launcher.slice_region(region).aggregate()
            if rows[:, ROW_COUNT].sum() < size or not np.isfinite(rows).all():
                return True
        return False


def _decode_groups(codes: Codes, digits: list[Digit], group_index: GroupIndex) -> Codes:
    """Return the group of each mixed-radix code in `codes`."""
    columns = []
    digit_values = np.unravel_index(codes, [digit.radix for digit in digits])
    for values, digit in zip(digit_values, digits, strict=True):
        columns.append(Labels((values + digit.minimum).astype(digit.view.dtype)))
    return group_index.encode(columns)
