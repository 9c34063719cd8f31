"""`plan_partitions`, the only place where a strategy is chosen."""

import dataclasses
import functools
import itertools
import logging
import math

import numpy as np

from errfold.cuda.placement import has_device_array
from errfold.cuda.views import MOVE_TO_HOST
from errfold.engine.axes import get_kept_axes, get_kept_shape, split_output_blocks
from errfold.engine.chunking import (
    Regions,
    choose_chunk_size,
    get_chunk_rows,
    limit_for_parallelism,
)
from errfold.engine.job import Job
from errfold.engine.key_pass import Indices, KeyRuns, KeySample, find_key_runs
from errfold.engine.source import ArraySource, Partition, Source, join_partitions, partition_regions
from errfold.errors import InputError
from errfold.grouping.string_kernels import MIN_RUN_LENGTH
from errfold.percentiles.sketch import validate_sketch_size
from errfold.runtime.options import OPTIONS, Strategy
from errfold.runtime.regions import Region, RegionGrid, get_full_region, get_region_shape
from errfold.sources.batch import Batch
from errfold.sources.dask_columns import is_dask_collection

logger = logging.getLogger("errfold")

_SKETCH_COST = 64  # a group's histogram takes as much memory as this many groups' sums


@dataclasses.dataclass(frozen=True, slots=True)
class OutputBlock:
    """Partitions whose states merge into one. With `axis`, it has the groups of `region`."""

    partitions: list[Partition]
    region: Region = ()
    group_count: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Partitioning:
    strategy: Strategy
    blocks: list[OutputBlock]  # empty for Dask and CUDA, whose arrays have blocks of their own
    key_runs: KeyRuns | None = None
    row_indices: Indices | None = None  # the input row of each row, if they are read in key order


def plan_partitions(job: Job, source: Source) -> Partitioning:
    """Choose a strategy from the source's kind, shape and keys, without reading any value."""
    batch, sample = source.batch, KeySample(source)
    kept_shape = () if batch is None else get_kept_shape(job.plan, batch.shape)  # checks its size
    if job.plan.approximate:
        validate_sketch_size(math.prod(kept_shape))
    if batch is not None and has_device_array(batch):
        if job.collectors:
            raise InputError(
                "individual pairs, as for {worst}, cannot be collected on a GPU: {advice}",
                advice=MOVE_TO_HOST,
            )
        partitioning = Partitioning(Strategy.CUDA, [])
    elif _has_dask_data(source):
        partitioning = Partitioning(Strategy.DASK_BLOCKS, [])
    elif batch is not None and kept_shape:
        partitioning = _split_axis_blocks(job, batch)
    elif not _can_finalize_runs(job, source):
        partitioning = _split_row_ranges(job, source, sample)
    elif key_runs := _find_runs(job, source, sample):
        columns = source.grouping.by if source.grouping.series else ()
        values = source.select_labels(columns, with_values=True)
        partitioning = Partitioning(Strategy.KEY_RUNS, _split_runs(job, values, key_runs), key_runs)
    elif batch is not None and _has_small_groups(source, batch, sample):
        from errfold.engine.key_sort import sort_by_series

        permuted, key_runs, row_indices = sort_by_series(batch, job.threads)
        blocks = _split_runs(job, ArraySource(permuted), key_runs)
        partitioning = Partitioning(Strategy.SORTED_KEYS, blocks, key_runs, row_indices)
    else:
        partitioning = _split_row_ranges(job, source, sample)
    if logger.isEnabledFor(logging.DEBUG):
        count = sum(len(block.partitions) for block in partitioning.blocks)
        logger.debug("strategy: %s, %d partitions", partitioning.strategy.value, count)
    return partitioning


def _has_dask_data(source: Source) -> bool:
    if source.batch is None:
        return source.is_dask_frame
    return any(is_dask_collection(operand.data) for operand in source.batch)


def _can_finalize_runs(job: Job, source: Source) -> bool:
    """Say whether a group's scores need only its own sums, and its keys can be read first."""
    plan, grouping, batch = job.plan, source.grouping, source.batch
    if not grouping.column_count or grouping.cutoff or grouping.cluster or job.keeps_state:
        return False
    if plan.scaled or plan.percentiles or not plan.can_average_in_parts(grouping):
        return False
    if job.comparison and job.comparison.needs_clusters and grouping.by:
        return False
    if batch is not None:
        are_vectors = all(labels.shape == (batch.size,) for labels in batch.labels)
        if not are_vectors or batch.get_min_region_shape() != (1,):
            return False
    if OPTIONS.strategy is Strategy.ROW_RANGES or not (
        source.supports_key_pass and source.row_count
    ):
        return False
    return OPTIONS.strategy is not None or source.row_count >= OPTIONS.min_rows_for_runs


def _find_runs(job: Job, source: Source, sample: KeySample) -> KeyRuns | None:
    if OPTIONS.strategy is Strategy.SORTED_KEYS:
        return None
    series, by = source.grouping.series, source.grouping.by
    scan_keys = functools.partial(find_key_runs, source, series or by, not series, job.threads)
    if key_runs := scan_keys(MIN_RUN_LENGTH):
        return key_runs
    # Shorter runs are slower to find, so they are sought only if a sample has no repeated key.
    is_large = (source.row_count or 0) > OPTIONS.chunk_rows
    if is_large and not (series and by) and not sample.has_repeats():
        return scan_keys(1)
    return None


def _has_small_groups(source: Source, batch: Batch, sample: KeySample) -> bool:
    """Say whether `by` splits the series so finely that a state would exceed the input."""
    grouping = source.grouping
    if OPTIONS.strategy is not None:
        return OPTIONS.strategy is Strategy.SORTED_KEYS and bool(grouping.series)
    if not (grouping.series and set(grouping.by) - set(grouping.series)):
        return False
    if batch.size * len(batch.unstack().numbers) > OPTIONS.max_sorted_values:
        return False
    return sample.estimate_group_count() * OPTIONS.max_sorted_group_rows >= batch.size


def _limit_partitions(job: Job, row_count: int, group_count: int) -> int:
    """Return how many states may each hold every group, before merging outweighs aggregating."""
    state_cost = group_count * OPTIONS.rows_per_partition_group
    if job.plan.approximate:
        state_cost *= _SKETCH_COST
    return min(max(row_count // state_cost, 2), OPTIONS.max_shared_partitions)


def _split_row_ranges(job: Job, source: Source, sample: KeySample) -> Partitioning:
    batch = source.batch
    if batch is None:
        partitions = source.split()
    else:
        needs_buffers = job.needs_errors or (bool(batch.labels) and not batch.has_only_runs)
        chunk_size = choose_chunk_size(batch, False, needs_buffers, bool(job.collectors))
        regions = _split_block(batch, get_full_region(batch.shape), chunk_size)
        partitions = partition_regions(batch, regions, OPTIONS.max_partitions)
    if len(partitions) > 2 and source.row_count:
        group_count = sample.estimate_group_count() if source.grouping.column_count else 1
        partitions = join_partitions(
            partitions, _limit_partitions(job, source.row_count, group_count)
        )
    return Partitioning(Strategy.ROW_RANGES, [OutputBlock(partitions)])


def _split_block(batch: Batch, block: Region, chunk_size: int) -> Regions:
    if batch.size <= chunk_size:
        return [block] if batch.size else []
    return RegionGrid.from_size(block, chunk_size, batch.order, batch.get_min_region_shape())


def _split_axis_blocks(job: Job, batch: Batch) -> Partitioning:
    kept_axes = get_kept_axes(job.plan, len(batch.shape))
    chunk_size = choose_chunk_size(batch, True, job.needs_errors)
    regions = split_output_blocks(
        batch.shape, kept_axes, batch.order, batch.get_min_region_shape(), OPTIONS.max_chunk_rows
    )
    # Blocks are split further only if they are too few to keep the threads busy.
    max_count = -(-OPTIONS.min_parallel_chunks // len(regions))
    blocks = []
    for region in regions:
        shape = get_region_shape(region)
        group_count = math.prod([shape[axis] for axis in kept_axes])
        count = min(max_count, _limit_partitions(job, math.prod(shape), group_count))
        partitions = partition_regions(batch, _split_block(batch, region, chunk_size), count)
        blocks.append(OutputBlock(partitions, region, group_count))
    return Partitioning(Strategy.AXIS_BLOCKS, blocks)


def _split_runs(job: Job, values: Source, key_runs: KeyRuns) -> list[OutputBlock]:
    """Size the chunks so that their groups' sums stay in cache, and end them where runs end."""
    starts, batch = key_runs.starts, values.batch
    row_count = int(starts[-1])
    # Within a series, each row may belong to another `by` group.
    max_group_count = row_count if values.grouping.by else starts.size - 1
    sum_count = max_group_count * job.plan.layout.slots.width * values.model_count
    size = max(row_count * OPTIONS.max_run_chunk_sums // sum_count, OPTIONS.min_run_chunk_rows)
    size = min(size, limit_for_parallelism(row_count, OPTIONS.chunk_rows, OPTIONS.max_chunk_rows))
    if batch is None:
        return [OutputBlock(values.split(size))]
    if not ((batch.is_direct() and not batch.forecasts) or batch.segmented):
        size = min(size, get_chunk_rows(len(batch.numbers)))
    targets = np.append(np.arange(0, row_count, size), row_count)
    next_starts = starts[np.searchsorted(starts, targets)]
    edges = np.unique(np.where(next_starts - targets <= size // 2, next_starts, targets))
    regions: Regions = [(slice(start, stop),) for start, stop in itertools.pairwise(edges.tolist())]
    return [OutputBlock(partition_regions(batch, regions, OPTIONS.max_partitions))]
