"""Reads Parquet files with PyArrow. Each thread reads a different range of row groups."""

import contextlib
import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from errfold.engine.chunking import get_chunk_rows
from errfold.errors import InputError
from errfold.runtime.libraries import import_optional, is_installed
from errfold.runtime.options import OPTIONS
from errfold.tables.files import PARQUET_EXTENSIONS, PARQUET_MAGIC, DataFile
from errfold.tables.table import (
    Chunk,
    ColumnRequest,
    Table,
    TablePartition,
    rechunk_batches,
    validate_column_names,
)

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_TEXT_TYPES = ("string", "large_string", "string_view")
_MIN_PLAIN_STRING_BYTES = 4  # the length prefix of each value in PLAIN encoding


class _RowGroup(NamedTuple):
    file_index: int
    index_in_file: int
    first_row: int


def is_parquet(path: str) -> bool:
    if path.lower().endswith(PARQUET_EXTENSIONS):
        return True
    if not os.path.isfile(path):  # reading from a pipe would consume it
        return False
    with open(path, "rb") as file:
        return file.read(4) == PARQUET_MAGIC


class ParquetFiles(Table):
    rows: int

    def __init__(self, files: list[DataFile]) -> None:
        self._files = files
        self.rows = 0
        self._row_groups: list[_RowGroup] = []
        self._schemas: dict[int, pa.Schema] = {}  # by file index, for the files that have rows
        max_group_rows = 1
        for file_index, file in enumerate(files):
            with _open_reader(file) as reader:
                schema, metadata = reader.schema_arrow, reader.metadata
                for index in range(metadata.num_row_groups):
                    if row_count := metadata.row_group(index).num_rows:
                        self._row_groups.append(_RowGroup(file_index, index, self.rows))
                        self.rows += row_count
                        max_group_rows = max(max_group_rows, row_count)
            if metadata.num_rows:
                previous = next(reversed(self._schemas.values()), schema)
                self._schemas[file_index] = previous if previous == schema else schema
        if not self._schemas:
            self._schemas[file_index] = schema
        self.has_cheap_keys = not any(file.partition for file in files)
        self.names = self._list_file_columns(next(iter(self._schemas)))
        self._name_set = set(self.names)
        # Each pass parses the metadata of all columns, so a fixed width would take quadratic time.
        max_width = OPTIONS.max_parquet_pass_values // max_group_rows
        width = min(len(self.names) // OPTIONS.target_parquet_passes, max_width)
        self.max_columns = max(width, OPTIONS.min_parquet_pass_columns)
        if any(map(_is_unregistered_pandas_type, schema)) and is_installed("pandas"):
            # pandas registers its period and interval types with Arrow on the first conversion.
            import_optional("pyarrow", "tables").array(
                import_optional("pandas", None).array([], "period[D]")
            )

    def has_column(self, name: Hashable) -> bool:
        return name in self._name_set

    def list_all_columns(self) -> list[Any]:
        names = itertools.chain.from_iterable(map(self._list_file_columns, self._schemas))
        return list(dict.fromkeys(names))

    def validate_columns(self, names: Iterable[Any]) -> None:
        names = list(names)
        for file_index in self._schemas:
            prefix = f"{self._files[file_index].path}: "
            validate_column_names(names, self._list_file_columns(file_index), prefix)

    def get_type(self, name: Hashable) -> object:
        if self.is_text(name):
            return None
        first, *others = (schema.field(name).type for schema in self._schemas.values())
        return first if all(first == other for other in others) else None

    def is_text(self, name: Hashable) -> bool:
        return any(not schema.get_all_field_indices(name) for schema in self._schemas.values())

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        partition_count = min(OPTIONS.max_table_partitions, -(-self.rows // OPTIONS.chunk_rows))

        def get_partition_index(row_group: _RowGroup) -> int:
            return row_group.first_row * partition_count // self.rows

        partitions = []
        for _, members in itertools.groupby(self._row_groups, get_partition_index):
            row_groups = list(members)
            iter_chunks = functools.partial(self._iter_chunks, row_groups, request.columns)
            partitions.append(TablePartition(row_groups[0].first_row, iter_chunks))
        return partitions

    def _list_file_columns(self, file_index: int) -> list[str]:
        """Return the columns that a file stores, then the partition keys in its path."""
        names = self._schemas[file_index].names
        return [*names, *(key for key in self._files[file_index].partition if key not in names)]

    def _iter_chunks(self, row_groups: list[_RowGroup], names: list[Any]) -> Iterator[Chunk]:
        for file_index, members in itertools.groupby(row_groups, lambda group: group.file_index):
            file, schema = self._files[file_index], self._schemas[file_index]
            schema_names = set(schema.names)
            stored_names = [name for name in names if name in schema_names]
            path_names = set(names) - schema_names
            text_names = [
                name for name in stored_names if str(schema.field(name).type) in _TEXT_TYPES
            ]
            indices = [row_group.index_in_file for row_group in members]
            dictionary_names = _find_dictionary_columns(file, indices, text_names)
            for row_count, chunk in _read_chunks(file, indices, stored_names, dictionary_names):
                yield (
                    chunk | file.build_partition_columns(path_names, row_count)
                    if path_names
                    else chunk
                )


def _read_chunks(
    file: DataFile, row_groups: list[int], names: list[str], dictionary_names: list[str]
) -> Iterator[tuple[int, dict[Any, Any]]]:
    """Yield the row count and the columns of each chunk."""
    chunk_rows = get_chunk_rows(max(len(names), 1))

    def iter_tables(reader: "pq.ParquetFile", columns: list[str]) -> Iterator["pa.Table"]:
        batches = reader.iter_batches(chunk_rows, row_groups, columns, use_threads=False)
        return rechunk_batches(chunk_rows, batches)

    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(_open_reader(file, dictionary_names=dictionary_names))
        # A dictionary ends with its row group, and would split the other columns there too.
        plain_names = [name for name in names if name not in dictionary_names]
        streams = [
            iter_tables(reader, columns) for columns in (plain_names, dictionary_names) if columns
        ]
        if not streams:  # only the row counts are needed
            streams.append(iter_tables(reader, []))
        int96_names = _find_int96_columns(reader, names)
        if int96_names:
            nanosecond_reader = stack.enter_context(_open_reader(file, "ns"))
            nanosecond_tables = iter_tables(nanosecond_reader, int96_names)
        # As lists, or `zip` would keep an earlier chunk, whose memory the next could have reused.
        for tables in map(list, zip(*streams, strict=True)):
            chunk = {name: table[name] for table in tables for name in table.column_names}
            if int96_names:
                for name, column in zip(int96_names, next(nanosecond_tables).columns, strict=True):
                    chunk[name] = _select_exact_unit(name, chunk[name], column)
            yield len(tables[0]), chunk


def _find_int96_columns(reader: "pq.ParquetFile", names: list[str]) -> list[str]:
    schema = reader.schema_arrow  # each access converts every column
    time_names = {name for name in names if str(schema.field(name).type) == "timestamp[us]"}
    if not time_names:
        return []
    return [
        column.path
        for column in reader.schema
        if column.physical_type == "INT96" and column.path in time_names
    ]


def _find_dictionary_columns(file: DataFile, row_groups: list[int], names: list[str]) -> list[str]:
    """Return the dictionary-encoded text columns in `names`, which are faster to read encoded."""
    if not names:
        return []
    dictionary_names = []
    with _open_reader(file) as reader:
        metadata = reader.metadata
        paths = [column.path for column in reader.schema]
        sample = [metadata.row_group(index) for index in row_groups[:: len(row_groups) // 8 + 1]]
        for name in names:
            column_index = paths.index(name)
            if all(
                chunk.total_uncompressed_size < _MIN_PLAIN_STRING_BYTES * chunk.num_values
                for chunk in (row_group.column(column_index) for row_group in sample)
            ):
                dictionary_names.append(name)
    return dictionary_names


def _select_exact_unit(
    name: str, microseconds: "pa.ChunkedArray", nanoseconds: "pa.ChunkedArray"
) -> "pa.ChunkedArray":
    """Choose an INT96 reading: microseconds drop digits, nanoseconds wrap outside 1677 to 2262."""
    microsecond_ticks = microseconds.drop_null().to_numpy().view(np.int64)
    nanosecond_ticks = nanoseconds.drop_null().to_numpy().view(np.int64)
    if np.array_equal(microsecond_ticks * 1000, nanosecond_ticks):
        return microseconds
    if np.array_equal(microsecond_ticks, nanosecond_ticks // 1000):
        return nanoseconds
    raise InputError(
        "column {name!r} has both nanoseconds and years outside 1677 to 2262", name=name
    )


def _is_unregistered_pandas_type(field: "pa.Field") -> bool:
    return bool((field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas."))


@contextlib.contextmanager
def _open_reader(
    file: DataFile, int96_unit: str = "us", dictionary_names: Sequence[str] = ()
) -> Iterator["pq.ParquetFile"]:
    arrow = import_optional("pyarrow", "tables")
    parquet = import_optional("pyarrow.parquet", "tables")
    with file.detect_changes():
        try:
            with parquet.ParquetFile(
                file.path,
                # A buffer bounds the memory of a huge row group. Larger pages bypass a small one.
                buffer_size=1 << 16,
                pre_buffer=False,
                read_dictionary=dictionary_names or None,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
                arrow_extensions_enabled=True,  # for UUIDs
            ) as reader:
                yield reader
        except PermissionError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise InputError(
                "{path} is empty, truncated, corrupt or not Parquet ({error})",
                path=file.path,
                error=error,
            ) from None
