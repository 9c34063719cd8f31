"""Labels each row with its jackknife cluster, where the clusters are not series."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.cuda import driver
from errfold.cuda.views import create_view
from errfold.engine.factorize import factorize_rows
from errfold.grouping.groups import Grouping
from errfold.grouping.index import LabelRuns, decode_labels
from errfold.grouping.key_kernels import count_groups, split_into_blocks
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.metrics.clustering import count_blocks
from errfold.metrics.uncertainty import Comparison
from errfold.runtime.buffers import allocate_aligned
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, Shape
from errfold.runtime.threads import parallel_map
from errfold.sources.arrays import is_on_device, open_column
from errfold.sources.batch import Batch, Operand
from errfold.sources.dask_columns import DaskColumn
from errfold.sources.label_columns import read_labels

CLUSTER_COLUMN = "confidence or baseline"  # the column's name in messages


def add_cluster_column(grouping: Grouping, name: Hashable = None) -> Grouping:
    is_named = grouping.names or (name is not None and not grouping.column_count)
    names = (*grouping.names, name) if is_named else grouping.names
    return grouping._replace(cluster=(grouping.column_count,), names=names)


def add_cluster_labels(
    batch: Batch, comparison: Comparison, threads: int
) -> tuple[Batch, Comparison]:
    """Add a label column: each row's time index, its block of rows if possible, or its index."""
    row_count = batch.shape[0]
    shape = (row_count,) + (1,) * (len(batch.shape) - 1)
    clusters: LazyArray | NDArray[np.integer]
    if batch.grid and (time_axis := batch.grid.find_time_axis()):
        shape = tuple(size if axis == time_axis else 1 for axis, size in enumerate(batch.shape))
        clusters = np.arange(batch.shape[time_axis]).reshape(shape)
    elif comparison.horizon is None and (not batch.labels or batch.size == row_count):
        if batch.labels or len(shape) > 1:
            clusters = _label_blocks_by_group(batch, threads).reshape(shape)
        else:
            clusters = label_row_blocks(row_count)
        comparison = comparison._replace(has_row_blocks=True)
    else:
        clusters = _label_row_indices(shape)
    labels = [*batch.labels, Operand(CLUSTER_COLUMN, clusters, shape)]
    grouping = add_cluster_column(batch.grouping)
    return dataclasses.replace(batch, labels=labels, grouping=grouping), comparison


def _label_row_indices(shape: Shape) -> LazyArray:
    def read_region(region: Region) -> NDArray[np.int64]:
        return np.arange(region[0].start, region[0].stop).reshape(-1, *shape[1:])

    return LazyArray(shape, read_region, thread_safe=True)


def label_row_blocks(row_count: int, first_row: int = 0, size: int | None = None) -> LazyArray:
    """Split `row_count` rows into blocks, and label `size` rows from `first_row` on with theirs."""
    if size is None:
        size = row_count
    block_count = int(count_blocks(row_count))
    edges = [-(-block * row_count // block_count) - first_row for block in range(block_count)]
    block_starts = np.array(edges)

    def read_region(region: Region) -> LabelRuns:
        start, stop = region[0].start, region[0].stop
        first_block = np.searchsorted(block_starts, start, "right") - 1
        blocks = np.arange(first_block, np.searchsorted(block_starts, stop))
        run_starts = np.maximum(block_starts[blocks] - start, 0).astype(np.int32)
        return LabelRuns(run_starts, Labels(blocks), stop - start)

    return LazyArray((size,), read_region, thread_safe=True, edges=edges)


def split_groups_into_blocks(
    partitions: Sequence[tuple[Codes, Codes]], group_count: int, threads: int
) -> NDArray[np.uint8]:
    """Split each group's rows into blocks, and return each row's block index.

    Each partition is a pair: the local code of each row, and the group of each local code.
    """
    counts = np.zeros((len(partitions), group_count), np.int64)

    def count_partition(index: int, _: object) -> None:
        codes, groups = partitions[index]
        count_groups(codes, groups, counts[index])

    parallel_map(count_partition, len(partitions), threads)
    group_sizes = counts.sum(axis=0)
    block_counts = count_blocks(group_sizes)
    group_sizes = np.maximum(group_sizes, 1)
    preceding_counts = counts.cumsum(axis=0) - counts
    offsets = np.cumsum([0, *(codes.size for codes, _ in partitions)])
    clusters = allocate_aligned((int(offsets[-1]),), np.uint8)

    def label_partition(index: int, _: object) -> None:
        codes, groups = partitions[index]
        blocks, remainders = np.divmod(preceding_counts[index] * block_counts, group_sizes)
        state = np.column_stack([blocks, remainders, block_counts, group_sizes])[groups]
        split_into_blocks(codes, state, clusters[offsets[index] : offsets[index + 1]])

    parallel_map(label_partition, len(partitions), threads)
    return clusters


def _label_blocks_by_group(batch: Batch, threads: int) -> NDArray[np.uint8]:
    row_count = batch.shape[0]
    if not batch.labels:
        return (np.arange(row_count) * count_blocks(row_count) // row_count).astype(np.uint8)
    labels = [_load_into_memory(operand) for operand in batch.labels]
    codes, group_index = factorize_rows(labels, batch.shape, threads)
    groups = np.arange(len(group_index), dtype=np.int32)
    partition_count = min(threads, row_count // OPTIONS.chunk_rows + 1)
    partitions = [(part, groups) for part in np.array_split(codes, partition_count)]
    return split_groups_into_blocks(partitions, len(group_index), threads)


def _load_into_memory(operand: Operand) -> Operand:
    """Copy a GPU or Dask label operand to host memory. Return any other unchanged."""
    data = operand.data
    if is_on_device(data):
        with driver.get_gpu(driver.get_device_index(operand.name, data)) as gpu:
            from errfold.cuda.host_copies import copy_to_host

            return copy_to_host(gpu, operand, create_view(operand.name, data, operand.shape))
    if isinstance(data, DaskColumn):
        partitions = import_optional("dask", "dask").compute(*data.parts)
        if operand.binner:
            series = import_optional("pandas", None).concat(partitions)
            return operand._replace(data=open_column(operand.name, series))
        labels = decode_labels([read_labels(operand.name, partition) for partition in partitions])
        return operand._replace(
            data=LazyArray(data.shape, lambda region: labels.take(region[0]), thread_safe=True)
        )
    if get_library_name(data) == "dask":
        return operand._replace(data=data.compute())
    return operand
