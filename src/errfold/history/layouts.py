"""Choosing how to scan a history, and scanning it."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from errfold.engine.chunking import get_chunk_rows
from errfold.grouping.index import LabelIndex, rank_labels
from errfold.grouping.key_table import Codes
from errfold.grouping.runs import find_changes
from errfold.grouping.values import Labels
from errfold.history.chunks import Floats, HistoryChunk, Integers, Runs
from errfold.history.state import HistoryState, UnorderedTimesError
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import split_offsets
from errfold.runtime.threads import parallel_map

_LOGGER = logging.getLogger("errfold")


class Partition(NamedTuple):
    """A range of rows that holds all the rows of its series."""

    run_starts: Integers  # as rows of the whole history
    run_series: Codes
    stop: int

    @property
    def start(self) -> int:
        return int(self.run_starts[0])

    def slice_runs(self, start: int, stop: int) -> Runs:
        """Return the runs of the rows from `start` to `stop`, counted from `start`."""
        first_run, run_stop = self.run_starts.searchsorted([start + 1, stop])
        runs = slice(first_run - 1, run_stop)
        starts = (self.run_starts[runs] - start).astype(np.int32)
        starts[0] = 0
        return Runs(starts, self.run_series[runs])


class HistoryReader(Protocol):
    """The rows of a history, in blocks at which a thread can start to read."""

    @property
    def block_offsets(self) -> Sequence[int]:
        """The first row of each block and then the row count, or nothing if that is unknown."""

    def read_sample(self, row_count: int) -> tuple[Codes, Floats]:
        """Return the series of the first rows, and their ticks if they have times."""

    def read_runs(self, block: int) -> Iterator[tuple[int, Runs]]:
        """Yield the first row and the runs of each chunk, from the keys alone."""

    def read_partition(self, partition: Partition, is_local: bool) -> Iterator[HistoryChunk]:
        """Yield a partition's chunks without reading the keys. `is_local` selects the clock."""

    def read_chunks(self, is_local: bool) -> Iterator[HistoryChunk]:
        """Yield all the chunks in order."""


@dataclasses.dataclass(frozen=True)
class Layout:
    name: Literal["partitioned", "ordered", "sorted"]
    partitions: Sequence[Partition] = ()


class DuplicateTimeError(Exception):
    """Two rows of one series have the same time."""

    def __init__(self, series: int, tick: float) -> None:
        self.series = series
        self.tick = tick


def split_blocks(row_count: int) -> list[int]:
    """Return the offsets that cut a history in memory into blocks, by its size alone."""
    chunk_rows = get_chunk_rows(1)
    block_count = -(-row_count // (OPTIONS.max_history_block_chunks * chunk_rows))
    block_count += -block_count % OPTIONS.history_block_multiple
    return split_offsets(0, row_count, max(min(block_count, row_count // chunk_rows), 1))


def split_reads(start: int, stop: int) -> list[int]:
    """Return the offsets that cut rows of a partition into the chunks that the kernel takes."""
    return split_offsets(
        start, stop, -(-(stop - start) // (OPTIONS.max_history_read_chunks * get_chunk_rows(1)))
    )


def choose_layout(reader: HistoryReader, series_count: int, threads: int) -> Layout:
    """Choose how to scan a history, from its keys and a sample of its times, and log the choice.

    A history of unknown length is a stream, whose sample would cost as much as a restart does.
    """
    layout = Layout("ordered")
    if reader.block_offsets:
        series, ticks = reader.read_sample(OPTIONS.history_sample_rows)
        has_long_runs = find_changes(series).size * OPTIONS.min_history_run_rows <= series.size
        if ticks.size and not _are_times_rising(series, ticks):
            layout = Layout("sorted")
        elif has_long_runs and series_count > 1 and len(reader.block_offsets) > 2:
            history = _read_all_runs(reader, threads)
            if history is not None:
                partitions = _split_partitions(history, reader.block_offsets, series_count)
                layout = Layout("partitioned", partitions)
    _LOGGER.debug("history layout: %s (%d partitions)", layout.name, len(layout.partitions) or 1)
    return layout


def scan_history(
    reader: HistoryReader,
    layout: Layout,
    create_state: Callable[[], HistoryState],
    threads: int,
    is_local: bool = False,
) -> tuple[HistoryState, Layout]:
    """Return the state of a history, and its layout: "sorted", if its times proved unordered."""
    state = create_state()
    if layout.name == "sorted":
        state.accumulate(_sort_chunks(reader.read_chunks(is_local)))
        return state, layout

    def scan_partition(index: int, is_active: Callable[[], bool]) -> None:
        chunks = reader.read_partition(layout.partitions[index], is_local)
        state.accumulate(itertools.takewhile(lambda _: is_active(), chunks))

    try:
        if layout.name == "partitioned":
            parallel_map(scan_partition, len(layout.partitions), threads)
        else:
            state.accumulate(reader.read_chunks(is_local))
        return state, layout
    except UnorderedTimesError:
        _LOGGER.debug("history layout: sorted (a restart, since times do not rise)")
    return scan_history(reader, Layout("sorted"), create_state, threads, is_local)


def _are_times_rising(series: Codes, ticks: Floats) -> bool:
    order = np.argsort(series, kind="stable")
    series = series[order]
    is_same_series = (series[1:] == series[:-1]) & (series[1:] >= 0)
    return not (is_same_series & (np.diff(ticks[order]) <= 0)).any()


def _read_all_runs(reader: HistoryReader, threads: int) -> Partition | None:
    """The key pass. Return the whole history as one partition, or None if it has short runs."""
    offsets = reader.block_offsets
    has_short_runs = False

    def read_block(block: int, is_active: Callable[[], bool]) -> list[tuple[Integers, Codes]]:
        nonlocal has_short_runs
        block_runs: list[tuple[Integers, Codes]] = []
        if has_short_runs:
            return block_runs
        max_run_count = (offsets[block + 1] - offsets[block]) // OPTIONS.min_history_run_rows
        run_count = 0
        for first_row, runs in reader.read_runs(block):
            run_count += runs.starts.size - 1
            if run_count > max_run_count:
                has_short_runs = True
            if has_short_runs or not is_active():
                break
            block_runs.append((runs.starts + np.int64(first_row), runs.series))
        return block_runs

    blocks = parallel_map(read_block, len(offsets) - 1, threads)
    if has_short_runs:
        return None
    starts, series = zip(*itertools.chain.from_iterable(blocks), strict=True)
    return Partition(np.concatenate(starts), np.concatenate(series), offsets[-1])


def _split_partitions(
    history: Partition, block_offsets: Sequence[int], series_count: int
) -> list[Partition]:
    """Start a partition at the first row of each block that divides no series."""
    runs = np.arange(history.run_series.size)
    last_runs = np.zeros(series_count + 1, np.int64)
    np.maximum.at(last_runs, history.run_series, runs)
    last_runs[-1] = 0  # the rows of series -1 may be divided
    is_boundary = np.maximum.accumulate(last_runs[history.run_series]) <= runs
    boundaries = np.append(0, np.flatnonzero(is_boundary) + 1)
    rows = np.append(history.run_starts, history.stop)
    chosen = sorted({*boundaries[rows[boundaries].searchsorted(block_offsets)].tolist()})
    return [
        Partition(rows[start:stop], history.run_series[start:stop], int(rows[stop]))
        for start, stop in itertools.pairwise(chosen)
    ]


def _sort_chunks(chunks: Iterable[HistoryChunk]) -> Iterator[HistoryChunk]:
    """Sort the rows of the scored series by series and time, in memory."""
    values, series, ticks, clock = _concatenate_scored_rows(chunks)
    order = _argsort_rows(series, ticks)
    chunk_rows = get_chunk_rows(1)
    for start in range(0, order.size, chunk_rows):
        # The row after the chunk is taken too, for a duplicate across two chunks.
        rows = order[start : start + chunk_rows + 1]
        chunk_series = series.take(rows)
        chunk_ticks = ticks.take(rows)
        is_same_series = chunk_series[1:] == chunk_series[:-1]
        is_duplicate = is_same_series & (chunk_ticks[1:] == chunk_ticks[:-1])
        if is_duplicate.any():
            row = is_duplicate.argmax()
            raise DuplicateTimeError(chunk_series.item(row), chunk_ticks.item(row))
        rows = rows[:chunk_rows]
        starts = find_changes(chunk_series[:chunk_rows])
        times = chunk_ticks[:chunk_rows]
        runs = Runs(starts, chunk_series[starts])
        yield HistoryChunk(
            values.take(rows), runs, times, times if clock is ticks else clock.take(rows)
        )


def _concatenate_scored_rows(
    chunks: Iterable[HistoryChunk],
) -> tuple[Floats, Codes, Floats, Floats]:
    """Return the values, series, ticks and clock. The clock is the ticks unless it is local."""
    values = []
    series = []
    ticks = []
    local_ticks = []
    for chunk in chunks:
        chunk.validate()
        chunk_series = chunk.runs.expand_series(chunk.values.size)
        rows = slice(None) if chunk.runs.series.min() >= 0 else chunk_series >= 0
        values.append(chunk.values[rows])
        series.append(chunk_series[rows])
        ticks.append(chunk.times[rows] * chunk.tick_length)
        if chunk.clock is not chunk.times:
            local_ticks.append(chunk.clock[rows] * chunk.tick_length)
    all_ticks = np.concatenate(ticks, dtype=np.float64)
    del ticks
    clock = np.concatenate(local_ticks, dtype=np.float64) if local_ticks else all_ticks
    return np.concatenate(values), np.concatenate(series), all_ticks, clock


def _argsort_rows(series: Codes, ticks: Floats) -> Integers:
    """Sort plain integers that hold the series, the time's rank and the row, if those fit."""
    index = LabelIndex()
    codes = index.factorize(Labels(ticks))
    keys = rank_labels(index.get_labels()).take(codes)
    keys += series * np.int64(len(index))
    row_bits = ticks.size.bit_length()
    if int(keys.max(initial=0)).bit_length() + row_bits > 63:
        return np.argsort(keys)
    keys <<= row_bits
    keys |= np.arange(ticks.size)
    keys.sort()
    keys &= (1 << row_bits) - 1
    return keys
