"""Reading the history of the scored series from a table."""

import bisect
import dataclasses
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from errfold.engine.chunking import split_regions
from errfold.grouping.index import LabelIndex, decode_labels
from errfold.grouping.key_table import Codes
from errfold.grouping.matching import Lookup, Matcher
from errfold.grouping.times import get_common_kind
from errfold.grouping.values import Labels
from errfold.history.chunks import (
    Floats,
    HistoryChunk,
    Integers,
    RunFinder,
    Runs,
    read_chunk,
    read_times,
    view_times,
)
from errfold.history.layouts import Partition, split_blocks, split_reads
from errfold.runtime.libraries import get_library_name
from errfold.runtime.threads import prefetch_results
from errfold.sources.arrow_buffers import view_arrow_values
from errfold.sources.batch import Batch
from errfold.sources.chunk_labels import ChunkLabels
from errfold.sources.label_columns import open_label_column
from errfold.tables.preparation import History
from errfold.tables.roles import Roles
from errfold.tables.table import Chunk, ColumnRequest

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

_DAYS = np.dtype("M8[D]")


class _TableBatch(NamedTuple):
    batch: Batch
    days: NDArray[np.int32] | None  # the time column's buffer, if it holds 32-bit dates

    def select_rows(self, start: int, stop: int) -> ChunkLabels:
        return ChunkLabels(self.batch, (slice(start, stop),), (0,))


class SeriesRows(NamedTuple):
    """The rows of one series, for an error message."""

    numbers: Integers  # from 1
    ticks: Floats
    times: list[object]  # as the table has them


class TableHistoryReader:
    """A `HistoryReader` whose blocks are ranges of a frame, or the table's own partitions."""

    def __init__(
        self, history: History, keys: list[Labels], time_kind: str | None, threads: int
    ) -> None:
        """Series `s` has the labels in row `s` of `keys`. `time_kind` is that of the forecasts."""
        self.time_kind = time_kind
        self._history = history
        self._threads = threads
        self._lookup = Lookup(keys)
        self._run_finders: dict[int, RunFinder] = {}  # by thread
        self._lock = threading.Lock()

        # The keys are the first labels, and the time is the last, even if it is a key too.
        table = history.table
        times = [] if history.time is None else [history.time]
        self._roles = Roles(history.truth, [], labels=history.keys, time=history.time)
        self._value_roles = Roles(history.truth, [], time=history.time)
        self._label_names = list(dict.fromkeys([*history.keys, *times]))

        self._whole: _TableBatch | None = None
        self.block_offsets: Sequence[int] = ()
        if table.rows:
            request = self._roles.build_request(allows_missing=True)
            columns = table.get_in_memory_columns(request)
            if columns is None:
                starts = [block.first_row for block in table.split_partitions(request)]
                self.block_offsets = [*starts, table.rows]
            else:
                self._whole = _open_batch(self._roles, columns, 0)
                self.block_offsets = split_blocks(table.rows)

    def read_sample(self, row_count: int) -> tuple[Codes, Floats]:
        if not self._label_names:
            return np.zeros(1, np.int32), np.zeros(0)
        source = self._whole
        if source is None:
            source = self._open_labels(self._roles, self._history.table.head(self._label_names), 0)
        chunk = source.select_rows(0, min(source.batch.size, row_count))
        series = self._find_runs(chunk).expand_series(chunk.size)
        return series, np.zeros(0) if self._history.time is None else chunk.read_times(-1).ticks

    def read_runs(self, block: int) -> Iterator[tuple[int, Runs]]:
        first_row = self.block_offsets[block]
        if self._whole is not None:
            chunk = self._whole.select_rows(first_row, self.block_offsets[block + 1])
            yield first_row, self._find_runs(chunk)
            return
        keys = self._history.keys
        for columns in self._history.table.split_partitions(ColumnRequest([], keys))[
            block
        ].iter_chunks():
            source = self._open_labels(self._roles._replace(time=None), columns, first_row)
            if source.batch.size:
                yield first_row, self._find_runs(source.select_rows(0, source.batch.size))
            first_row += source.batch.size

    def read_partition(self, partition: Partition, is_local: bool) -> Iterator[HistoryChunk]:
        first_block = bisect.bisect_right(self.block_offsets, partition.start) - 1
        for source in self._open_batches(self._value_roles, first_block):
            (offset,) = source.batch.origin_offset
            start = max(partition.start, offset)
            stop = min(partition.stop, offset + source.batch.size)
            if start >= stop:
                continue
            for first, end in itertools.pairwise(split_reads(start, stop)):
                chunk = source.select_rows(first - offset, end - offset)
                yield self._read_chunk(source, chunk, partition.slice_runs(first, end), is_local)
            if stop == partition.stop:
                return

    def read_chunks(self, is_local: bool) -> Iterator[HistoryChunk]:
        def read_with_keys(item: tuple[_TableBatch, ChunkLabels]) -> HistoryChunk:
            source, chunk = item
            return self._read_chunk(source, chunk, self._find_runs(chunk), is_local)

        return prefetch_results(read_with_keys, self._iter_chunks(), self._threads)

    def read_series_rows(self, series: int) -> SeriesRows:
        numbers, ticks, times = [], [], []
        for _, chunk in self._iter_chunks():
            rows = np.flatnonzero(self._find_runs(chunk).expand_series(chunk.size) == series)
            if rows.size:
                numbers.append(rows + chunk.batch.get_first_index(chunk.region) + 1)
                ticks.append(chunk.read_times(-1).ticks[rows])
                times += decode_labels(chunk.read_labels(-1)).take(rows).to_plain()
        return SeriesRows(np.concatenate(numbers), np.concatenate(ticks), times)

    def list_key_indexes(self) -> Iterator[tuple[Hashable, LabelIndex]]:
        """Yield the labels that each thread has read in each key column."""
        for run_finder in self._run_finders.values():
            yield from zip(self._history.keys, run_finder.groups.indexes, strict=True)

    def _iter_chunks(self) -> Iterator[tuple[_TableBatch, ChunkLabels]]:
        for source in self._open_batches(self._roles):
            for region in split_regions(source.batch):
                yield source, ChunkLabels(source.batch, region, (0,))

    def _open_batches(self, roles: Roles, first_block: int = 0) -> Iterator[_TableBatch]:
        """Yield batches with the columns of `roles`, from the start of `first_block` or earlier."""
        if self._whole is not None:
            yield self._whole
            return
        for block in self._history.table.split_partitions(roles.build_request(allows_missing=True))[
            first_block:
        ]:
            first_row = block.first_row
            for columns in block.iter_chunks():
                source = _open_batch(roles, columns, first_row)
                if source.batch.size:
                    yield source
                first_row += source.batch.size

    def _open_labels(self, roles: Roles, columns: Chunk, first_row: int) -> _TableBatch:
        """Return a batch of label columns, with zeros for the values that were not read."""
        name = self._label_names[0]
        shape = open_label_column(f"column {name!r}", columns[name]).shape
        placeholder = object()
        columns = {**columns, placeholder: np.broadcast_to(0.0, shape)}
        return _open_batch(roles._replace(truth=placeholder), columns, first_row)

    def _find_runs(self, chunk: ChunkLabels) -> Runs:
        thread = threading.get_ident()
        if thread not in self._run_finders:
            matcher = Matcher(self._lookup)
            self._run_finders[thread] = RunFinder(matcher.groups, matcher.find_rows)
        return self._run_finders[thread].find_runs(chunk)

    def _read_chunk(
        self, source: _TableBatch, chunk: ChunkLabels, runs: Runs, is_local: bool
    ) -> HistoryChunk:
        if self._history.time is None:
            return read_chunk(chunk, runs)
        if is_local:
            return dataclasses.replace(
                read_chunk(chunk, runs),
                times=chunk.read_times(-1).ticks,
                clock=chunk.read_times(-1, local=True).ticks,
            )
        if source.days is None:
            times = read_times(chunk)
        else:
            times = view_times(source.days[chunk.region], _DAYS, None)
        where = f"the forecasts' times and the history's, in column {self._history.time!r}"
        with self._lock:
            self.time_kind = get_common_kind(self.time_kind, times.kind, where)
        return read_chunk(chunk, runs, times)


def _open_batch(roles: Roles, columns: Chunk, first_row: int) -> _TableBatch:
    days = None if roles.time is None else _view_days(columns[roles.time])
    return _TableBatch(roles.build_batch(columns, first_row), days)


def _view_days(column: object) -> NDArray[np.int32] | None:
    """View contiguous 32-bit dates without nulls. As labels, they would be copied to 64 bits."""
    library = get_library_name(column)
    if library == "polars":
        series = cast("pl.Series", column)
        if str(series.dtype) == "Date" and series.n_chunks() == 1 and not series.has_nulls():
            return series.to_physical().to_numpy()
    if library == "pyarrow":
        array = cast("pa.ChunkedArray", column)
        first, *others = getattr(array, "chunks", None) or [array]
        if str(array.type) == "date32[day]" and len(array) and not others and not array.null_count:
            return view_arrow_values(first.view("int32"))
    return None
