"""A table as a source of the pipeline."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from errfold.engine.chunking import split_regions
from errfold.engine.source import ArraySource, Chunk, Partition, Source
from errfold.grouping.groups import Grouping
from errfold.metrics.plan import Plan
from errfold.runtime.libraries import import_optional
from errfold.tables import table as tables
from errfold.tables.roles import Roles
from errfold.tables.table import Alias, ColumnRequest, Table, TablePartition

if TYPE_CHECKING:
    from dask.delayed import Delayed

_NO_TRUTH = Alias("no truth")  # gives a batch of labels its length


def open_table_source(plan: Plan, table: Table, roles: Roles) -> Source:
    request = roles.build_request(allows_missing=any(plan.omissions))
    if table.rows and (columns := table.get_in_memory_columns(request)) is not None:
        source = ArraySource(roles.build_batch(columns))
        source.supports_key_pass = table.has_cheap_keys
        return source
    return TableSource(table, roles, request.allows_missing)


class TableSource(Source):
    """Rows that are read in order, from files, a stream or a Dask frame."""

    def __init__(self, table: Table, roles: Roles, allows_missing: bool) -> None:
        self._table, self._roles, self._request = table, roles, roles.build_request(allows_missing)
        if roles.truth is _NO_TRUTH:
            self._request = ColumnRequest([], roles.labels)
        self.grouping, self.model_count, self.row_count = (
            roles.grouping,
            len(roles.models),
            table.rows,
        )
        self.is_dask_frame = table.is_dask_frame
        self.has_weights = "sample_weight" in roles.weights
        self.is_rereadable, self.supports_key_pass = table.is_rereadable, table.has_cheap_keys

    def split(self, max_chunk_rows: int | None = None) -> list[Partition]:
        partitions = self._table.split_partitions(self._request)
        return [
            functools.partial(self._iter_chunks, partition, max_chunk_rows)
            for partition in partitions
        ]

    def select_labels(self, columns: Sequence[int], with_values: bool) -> "TableSource":
        roles = self._roles if with_values else Roles(_NO_TRUTH, [])
        labels = [self._roles.labels[column] for column in columns]
        roles = roles._replace(labels=labels, grouping=Grouping(by=tuple(range(len(labels)))))
        return TableSource(self._table, roles, self._request.allows_missing)

    def list_dask_sources(self) -> "list[Delayed]":
        partitions = self._table.list_dask_partitions(self._request)
        build_opener = import_optional("dask", "dask").delayed(
            functools.partial(_build_opener, self._roles)
        )
        return [*map(build_opener, partitions)]

    def _iter_chunks(
        self, partition: TablePartition, max_chunk_rows: int | None
    ) -> Iterator[Chunk]:
        if self._roles.truth is _NO_TRUTH:
            chunks = partition.iter_chunks
            partition = partition._replace(iter_chunks=lambda: map(_add_empty_truth, chunks()))
        for batch in self._roles.iter_batches(partition):
            for region in split_regions(batch, max_chunk_rows):
                yield batch, region


def _add_empty_truth(columns: tables.Chunk) -> tables.Chunk:
    row_count = len(next(iter(columns.values())))
    return {**columns, _NO_TRUTH: np.broadcast_to(0.0, row_count)}


def _build_opener(roles: Roles, columns: tables.Chunk) -> Callable[[], Source]:
    """The task that aggregates a partition opens it, so that an error can name that partition."""
    return functools.partial(_open_columns, roles, columns)


def _open_columns(roles: Roles, columns: tables.Chunk) -> Source:
    return ArraySource(roles.build_batch(columns))
