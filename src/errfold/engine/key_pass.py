"""Reading the keys before any value: how many groups there are, and whether they lie in runs."""

import dataclasses
import functools
import random
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.engine.chunking import limit_for_parallelism
from errfold.engine.source import Partition, Source, partition_regions
from errfold.grouping import runs
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import RegionGrid, get_full_region
from errfold.runtime.threads import ShouldContinue, parallel_map
from errfold.sources.batch import Batch
from errfold.sources.chunk_labels import ChunkLabels

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

_HASH_SAMPLING = 256  # one key in this many is tracked across all chunks
_LEADING_RUNS = 2048  # of a chunk, which show at once whether a few keys alternate


@dataclasses.dataclass(frozen=True)
class KeyRuns:
    """Run i has the rows from `starts[i]` to `starts[i + 1]`, which share one key."""

    starts: Indices
    labels: list[Labels]  # of each group
    groups: Indices | None = None  # of each run; None if run i is group i
    is_repeated: NDArray[np.bool_] | None = None  # whether another run has the same key

    def get_groups(self, run_indices: Indices) -> Indices:
        return run_indices if self.groups is None else self.groups[run_indices]

    def take_labels(self, groups: Indices) -> list[Labels]:
        return [column.take(groups) for column in self.labels]


class KeySample:
    """The combinations of labels in a few windows of rows, which are read on first use."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def has_repeats(self) -> bool:
        """Return whether more groups recur than the runs that span adjacent windows explain."""
        counts = self._window_counts
        return bool(counts.sum() - np.count_nonzero(counts) >= OPTIONS.sample_windows)

    def estimate_group_count(self) -> int:
        """Return the Chao2 estimate for the whole source."""
        counts = self._window_counts
        observed, once, twice = (
            int(np.count_nonzero(mask)) for mask in (counts, counts == 1, counts == 2)
        )
        return observed + once * (once - 1) // (2 * (twice + 1))

    @functools.cached_property
    def _window_counts(self) -> Indices:
        """For each group, the number of windows in which it occurs."""
        source, batch = self._source, self._source.batch
        column_count = source.grouping.column_count
        if batch is None:
            if source.supports_key_pass:
                source = source.select_labels(range(column_count), with_values=False)
            batch, _ = next(source.split()[0]())
        windows = _split_keys(batch, OPTIONS.sample_window_rows)
        groups, seen = GroupIndex(column_count), []
        # A fixed seed keeps the sample reproducible. Even spacing would alias a panel's period.
        count = min(OPTIONS.sample_windows, len(windows))
        for index in random.Random(0).sample(range(len(windows)), count):
            chunk = ChunkLabels(batch, windows[index], batch.order)
            seen.append(np.flatnonzero(np.bincount(chunk.get_group_grid(groups).ravel())))
        return np.bincount(np.concatenate(seen))


def _split_keys(batch: Batch, size: int) -> RegionGrid:
    full_region, min_shape = get_full_region(batch.shape), (1,) * len(batch.shape)
    return RegionGrid.from_size(full_region, size, batch.order, min_shape)


@dataclasses.dataclass(frozen=True)
class _ChunkRuns:
    row_count: int
    starts: Codes
    labels: list[Labels]
    hashes: Hashes


class _RepeatSample:
    """Ends a key pass early if many keys recur. The order of the chunks does not affect that."""

    def __init__(self) -> None:
        self._distinct: set[int] = set()
        self._count, self._lock = 0, threading.Lock()

    def add_hashes(self, hashes: Hashes) -> None:
        leading = hashes[:_LEADING_RUNS]
        if _find_repeated_hashes(leading).size > max(
            leading.size // 2, OPTIONS.max_sampled_repeats
        ):
            raise runs.NoRunsError
        sampled = hashes[hashes < 2**64 // _HASH_SAMPLING].tolist()
        with self._lock:
            self._distinct.update(sampled)
            self._count += len(sampled)
            if self._count - len(self._distinct) > OPTIONS.max_sampled_repeats:
                raise runs.NoRunsError


def find_key_runs(
    source: Source, columns: Sequence[int], sorts_groups: bool, threads: int, min_run_length: int
) -> KeyRuns | None:
    """Return the runs of some label columns, or None if they are short or many keys recur.

    With `sorts_groups`, groups are numbered in the order of their labels.
    """
    partitions = _split_key_source(source.select_labels(columns, with_values=False))
    sample = _RepeatSample()

    def scan_partition(index: int, should_continue: ShouldContinue) -> list[_ChunkRuns]:
        chunks = []
        for batch, region in partitions[index]():
            if not should_continue():
                break
            chunk = ChunkLabels(batch, region, (0,))
            keys = map(chunk.read_labels, range(len(columns)))
            starts, labels = runs.find_runs(keys, min_run_length)
            hashes = runs.hash_labels(labels)
            if chunk.size < OPTIONS.long_run_rows * starts.size:
                sample.add_hashes(hashes[1:-1])  # the outer runs may continue in other chunks
            chunks.append(_ChunkRuns(chunk.size, starts, labels, hashes))
        return chunks

    try:
        scans = parallel_map(scan_partition, len(partitions), threads)
        return _join_chunks([chunk for scan in scans for chunk in scan], sorts_groups)
    except runs.NoRunsError:
        return None


def _split_key_source(keys: Source) -> list[Partition]:
    if keys.batch is None:
        return keys.split()
    size = limit_for_parallelism(keys.batch.size, OPTIONS.chunk_rows, OPTIONS.max_chunk_rows)
    return partition_regions(keys.batch, _split_keys(keys.batch, size), OPTIONS.max_partitions)


def _join_chunks(chunks: list[_ChunkRuns], sorts_groups: bool) -> KeyRuns:
    new_runs = [slice(first, None) for first in _count_continued_runs(chunks)]
    parts = list(zip(chunks, new_runs, strict=True))
    offsets = np.cumsum([0, *(chunk.row_count for chunk in chunks)])
    chunk_starts = [chunk.starts[new] + offsets[index] for index, (chunk, new) in enumerate(parts)]
    starts = np.concatenate([*chunk_starts, offsets[-1:]])
    run_count, labels = starts.size - 1, []
    for column in range(len(chunks[0].labels)):
        labels.append(
            runs.concatenate_labels([chunk.labels[column].take(new) for chunk, new in parts])
        )
    order, are_distinct = runs.argsort_labels(labels) if sorts_groups else (None, False)
    groups, is_repeated = None, None
    if not are_distinct:
        hashes = np.concatenate([chunk.hashes[new] for chunk, new in parts])
        repeated = _find_repeated_hashes(hashes)
        max_count = max(
            run_count // OPTIONS.runs_per_repeated_key, int(starts[-1]) // OPTIONS.long_run_rows
        )
        if repeated.size > max_count and OPTIONS.strategy is None:
            raise runs.NoRunsError
        if repeated.size:
            groups, is_repeated = _match_repeated_keys(labels, np.isin(hashes, repeated))
    if not sorts_groups or (order is None and groups is None):
        return KeyRuns(starts, labels, groups, is_repeated)
    order = np.arange(run_count) if order is None else order
    if groups is not None:
        order = order[groups[order] == order]
    ranks = np.empty(run_count, np.int64)
    ranks[order] = np.arange(order.size)
    labels = [column.take(order) for column in labels]
    return KeyRuns(starts, labels, ranks if groups is None else ranks[groups], is_repeated)


def _count_continued_runs(chunks: list[_ChunkRuns]) -> list[int]:
    """Return 1 for each chunk whose first run continues the previous chunk's last, or else 0."""
    if len(chunks) == 1:
        return [0]
    ends = np.array([0, -1])
    columns = zip(
        *([column.take(ends) for column in chunk.labels] for chunk in chunks), strict=True
    )
    keys = GroupIndex(len(chunks[0].labels)).encode([*map(runs.concatenate_labels, columns)])
    return [0, *map(int, keys[1:-1:2] == keys[2::2])]


def _find_repeated_hashes(hashes: Hashes) -> Hashes:
    ascending = np.sort(hashes)
    return ascending[1:][ascending[1:] == ascending[:-1]]


def _match_repeated_keys(
    labels: list[Labels], is_candidate: NDArray[np.bool_]
) -> tuple[Indices, NDArray[np.bool_]]:
    """Return the first run that has each run's key, and whether several runs have it."""
    candidates = np.flatnonzero(is_candidate)
    keys = GroupIndex(len(labels)).encode([column.take(candidates) for column in labels])
    _, firsts, inverse, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    groups, is_repeated = np.arange(is_candidate.size), np.zeros(is_candidate.size, bool)
    groups[candidates] = candidates[firsts][inverse]
    is_repeated[candidates] = counts[inverse] > 1
    return groups, is_repeated
