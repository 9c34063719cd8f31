"""A table's clusters for the jackknife: its times, or else single rows or blocks of rows."""

import functools
from collections.abc import Callable, Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.engine import cluster_labels
from errfold.grouping.groups import GroupIndex
from errfold.metrics.plan import build_plan
from errfold.metrics.uncertainty import Comparison
from errfold.tables.frame_tables import CachedTable
from errfold.tables.keys import load_columns
from errfold.tables.roles import Roles
from errfold.tables.table import Alias, Chunk, ColumnRequest, Table, TablePartition

# Maps a chunk's first row and row count to a column of cluster labels.
_Labeller = Callable[[int, int], object]


def add_table_clusters(
    table: Table, roles: Roles, time: Hashable, comparison: Comparison, threads: int
) -> tuple[Table, Roles, Comparison]:
    if time is None:
        if comparison.horizon is None:
            if not table.is_rereadable:  # its rows must be counted first
                table = CachedTable(table, roles.build_request(allows_missing=False))
            labeller = _build_block_labeller(table, roles, threads)
            comparison = comparison._replace(has_row_blocks=True)
        else:
            labeller = _label_single_rows
        time = Alias(cluster_labels.CLUSTER_COLUMN)
        table = _TableWithClusters(table, time, labeller, roles.truth)
    if time in roles.labels:  # the cutoff
        grouping = roles.grouping._replace(cluster=(roles.labels.index(time),))
        return table, roles._replace(grouping=grouping), comparison
    grouping = cluster_labels.add_cluster_column(roles.grouping, time)
    return table, roles._replace(labels=[*roles.labels, time], grouping=grouping), comparison


def _label_single_rows(first_row: int, row_count: int) -> NDArray[np.integer]:
    return np.arange(first_row, first_row + row_count)


def _build_block_labeller(table: Table, roles: Roles, threads: int) -> _Labeller:
    if not roles.labels:
        batches = Roles(roles.truth, []).iter_batches(
            *table.split_partitions(ColumnRequest([roles.truth]))
        )
        total_rows = table.rows or sum(batch.size for batch in batches) or 1
        return functools.partial(cluster_labels.label_row_blocks, total_rows)
    lenient_plan = build_plan("mae", nan_policy="propagate")
    columns = load_columns(
        table, [roles.truth], roles.labels, lenient_plan, threads
    ).labels.values()
    codes = GroupIndex(len(columns)).combine([column.codes for column in columns])
    groups = np.arange(codes.max() + 1, dtype=np.int32)
    parts = [(part, groups) for part in np.array_split(codes, threads)]
    block_labels = cluster_labels.split_groups_into_blocks(parts, groups.size, threads)
    return lambda first_row, row_count: block_labels[first_row : first_row + row_count]


class _TableWithClusters(Table):
    def __init__(self, table: Table, name: Alias, labeller: _Labeller, truth: Hashable) -> None:
        self._table = table
        self._name = name
        self._labeller = labeller
        self._truth = truth  # gives each chunk's row count
        self.library = table.library
        self.rows = table.rows
        self.is_rereadable = table.is_rereadable

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk | None:
        chunk = self._table.get_in_memory_columns(self._remove_cluster_column(request))
        return chunk and {**chunk, self._name: self._labeller(0, self.rows or 0)}

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return [
            partition._replace(iter_chunks=functools.partial(self._iter_chunks, partition))
            for partition in self._table.split_partitions(self._remove_cluster_column(request))
        ]

    def get_type(self, name: Hashable) -> object:
        return self._table.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return name is not self._name and self._table.is_text(name)

    def _remove_cluster_column(self, request: ColumnRequest) -> ColumnRequest:
        return request._replace(labels=[name for name in request.labels if name is not self._name])

    def _iter_chunks(self, partition: TablePartition) -> Iterator[Chunk]:
        first_row = partition.first_row
        for chunk in partition.iter_chunks():
            row_count = len(chunk[self._truth])
            yield {**chunk, self._name: self._labeller(first_row, row_count)}
            first_row += row_count
