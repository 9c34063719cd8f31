"""Tables backed by another library's frames, queries and streams."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from errfold.engine.chunking import get_chunk_rows
from errfold.runtime.lazy_array import reader_lock
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.runtime.options import OPTIONS
from errfold.tables.table import (
    Chunk,
    ColumnRequest,
    Table,
    TablePartition,
    rechunk_batches,
    slice_rows,
)

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from dask.delayed import Delayed


class InMemoryFrame(Table):
    """A pandas, Polars or Arrow frame in memory."""

    has_cheap_keys = True

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.library = get_library_name(frame)
        self.rows = len(frame)
        self.names = list(frame.column_names if self.library == "pyarrow" else frame.columns)
        self._index_levels = _list_index_levels(frame) if self.library == "pandas" else []
        self.names += self._index_levels
        if self.library == "pandas" and frame.index.name is None:
            self.has_dated_index = type(frame.index).__name__ in ("DatetimeIndex", "PeriodIndex")

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk:
        return {name: self._get_column(name) for name in request.columns}

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return split_in_memory_columns(self.get_in_memory_columns(request), len(self._frame))

    def get_type(self, name: Hashable) -> object:
        column = self._get_column(name)
        return column.type if self.library == "pyarrow" else column.dtype

    def _get_column(self, name: Hashable) -> Any:
        if name in self._index_levels:
            return self._frame.index.get_level_values(name)
        return self._frame[name]


def split_in_memory_columns(columns: Chunk, row_count: int) -> list[TablePartition]:
    chunk_rows = get_chunk_rows(len(columns))

    def iter_chunks(start: int, stop: int) -> Iterator[Chunk]:
        for first_row in range(start, stop, chunk_rows):
            rows = slice(first_row, min(first_row + chunk_rows, stop))
            with reader_lock:  # pandas does not guarantee thread safety
                chunk = {name: slice_rows(column, rows) for name, column in columns.items()}
            yield chunk

    partition_rows = max(-(-row_count // OPTIONS.max_table_partitions), chunk_rows)
    partitions = []
    for start in range(0, row_count, partition_rows):
        stop = min(start + partition_rows, row_count)
        partitions.append(TablePartition(start, functools.partial(iter_chunks, start, stop)))
    return partitions


def _list_index_levels(frame: "pd.DataFrame") -> list[Hashable]:
    return [name for name in frame.index.names if name is not None and name not in frame.columns]


class DaskFrame(Table):
    is_dask_frame = True

    library = "pandas"

    def __init__(self, frame: "dd.DataFrame") -> None:
        self._frame = frame
        self._meta = InMemoryFrame(frame._meta)
        self.names = self._meta.names

    def list_dask_partitions(self, request: ColumnRequest) -> Sequence["Delayed"]:
        columns = [name for name in request.columns if name in self._frame.columns]
        to_chunk = import_optional("dask", "dask").delayed(
            lambda frame: InMemoryFrame(frame).get_in_memory_columns(request)
        )
        return [to_chunk(partition) for partition in self._frame[columns].to_delayed()]

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        delayed_chunks = self.list_dask_partitions(request)

        def iter_chunks() -> Iterator[Chunk]:
            for tasks in itertools.batched(delayed_chunks, OPTIONS.dask_partitions_per_compute):
                for columns in import_optional("dask", "dask").compute(*tasks):
                    row_count = len(next(iter(columns.values())))
                    for partition in split_in_memory_columns(columns, row_count):
                        yield from partition.iter_chunks()

        return [TablePartition(0, iter_chunks)]

    def get_type(self, name: Hashable) -> object:
        dtype = self._meta.get_type(name)
        # Dask may not know a column's categories until it has been computed.
        if str(dtype) == "category" and not getattr(dtype, "ordered", False):
            return "category"
        return dtype


class PolarsQuery(Table):
    """A Polars LazyFrame."""

    def __init__(self, query: "pl.LazyFrame") -> None:
        self._query = query
        self._schema = query.collect_schema()
        self.names = self._schema.names()

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        # Select by index: Polars reads some names, such as "*", as patterns.
        indices_by_name = {name: index for index, name in enumerate(self.names)}
        indices = [indices_by_name[name] for name in request.columns]
        query = self._query.select(import_optional("polars", "tables").nth(indices))

        def iter_chunks() -> Iterator[Chunk]:
            frames = query.collect_batches(chunk_size=get_chunk_rows(len(indices)))
            return ({column.name: column for column in frame} for frame in frames)

        return [TablePartition(0, iter_chunks)]

    def head(self, names: list[Any]) -> Chunk:
        return next(PolarsQuery(self._query.head(1000)).iter_chunks(ColumnRequest([], names)), {})

    def get_type(self, name: Hashable) -> object:
        return self._schema[str(name)]


class ArrowStream(Table):
    """An Arrow dataset or scanner, or any object with the Arrow C stream interface."""

    library = "pyarrow"

    def __init__(self, source: Any) -> None:
        self._arrow = import_optional("pyarrow", "tables")
        # A DuckDB connection serves one stream at a time, so a relation's is opened for each read.
        self._is_relation = type(source).__name__ == "DuckDBPyRelation"
        self.is_rereadable = self._is_relation or hasattr(source, "scanner")
        if hasattr(source, "projected_schema"):
            source = source.to_reader()
        elif not self.is_rereadable:
            source = self._arrow.RecordBatchReader.from_stream(source)
        self._source = source
        self._schema = (self._open_batches([]) if self._is_relation else source).schema
        self.names = self._schema.names

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return [TablePartition(0, lambda: self._iter_chunks(request.columns))]

    def get_type(self, name: Hashable) -> object:
        return self._schema.field(name).type

    def head(self, names: list[Any]) -> Chunk:
        if self.is_rereadable:
            return super().head(names)
        batch = next(filter(len, self._source), None)
        if batch is None:
            self._source = ()
            return {}
        self._source = itertools.chain([batch], self._source)
        return {name: batch[name] for name in names}

    def _iter_chunks(self, names: list[Any]) -> Iterator[Chunk]:
        batches = (batch.select(names) for batch in self._open_batches(names))
        for table in rechunk_batches(get_chunk_rows(len(names)), batches):
            yield dict(zip(names, table.columns, strict=True))

    def _open_batches(self, names: list[Any]) -> "pa.RecordBatchReader":
        if self._is_relation:
            return self._arrow.RecordBatchReader.from_stream(self._source)
        if self.is_rereadable:
            return self._source.to_batches(columns=names, batch_readahead=2, fragment_readahead=1)
        return self._source


class CachedTable(Table):
    """An in-memory cache of the requested columns of a table that can be read only once."""

    def __init__(self, table: Table, request: ColumnRequest) -> None:
        self._table = table
        self.library = table.library
        self.names = table.names
        self._date_columns = table.list_date_columns()  # before the stream is consumed
        self._chunks = list(table.iter_chunks(request))

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return [TablePartition(0, lambda: iter(self._chunks))]

    def list_date_columns(self) -> list[Any]:
        return self._date_columns

    def has_column(self, name: Hashable) -> bool:
        return self._table.has_column(name)

    def validate_columns(self, names: Iterable[Any]) -> None:
        self._table.validate_columns(names)

    def are_same_column(self, first: Hashable, second: Hashable) -> bool:
        return self._table.are_same_column(first, second)

    def get_type(self, name: Hashable) -> object:
        return self._table.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return self._table.is_text(name)
