"""What the pipeline reads: arrays in any layout, or rows that come from files or streams."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from errfold.engine.chunking import Regions, split_regions
from errfold.grouping.groups import Grouping
from errfold.runtime.regions import Region, split_offsets
from errfold.sources.batch import Batch

if TYPE_CHECKING:
    from dask.delayed import Delayed

Chunk = tuple[Batch, Region]

# Consecutive chunks that one thread aggregates. Each call starts them again.
Partition = Callable[[], Iterator[Chunk]]


class Source(abc.ABC):
    grouping: Grouping
    model_count: int
    row_count: int | None  # of pairs, if it is known before they are read
    has_weights: bool
    is_rereadable = True
    supports_key_pass = True  # its labels can be read without its values, and cheaply
    is_dask_frame = False
    batch: Batch | None = None  # all the rows, if any region can be read at any time

    @abc.abstractmethod
    def split(self, max_chunk_rows: int | None = None) -> list[Partition]:
        """Return the finest partitions of the rows, in order."""

    @abc.abstractmethod
    def select_labels(self, columns: Sequence[int], with_values: bool) -> "Source":
        """Return the same rows with only these label columns, which become its `by` columns."""

    def list_dask_sources(self) -> "list[Delayed]":
        """If `is_dask_frame`, return each partition as a delayed function that opens it."""
        return []


class ArraySource(Source):
    batch: Batch
    row_count: int

    def __init__(self, batch: Batch) -> None:
        self.batch, self.grouping, self.row_count = batch, batch.grouping, batch.size
        self.model_count, self.has_weights = batch.model_count, batch.weights is not None

    def split(self, max_chunk_rows: int | None = None) -> list[Partition]:
        regions = split_regions(self.batch, max_chunk_rows)
        return partition_regions(self.batch, regions, len(regions))

    def select_labels(self, columns: Sequence[int], with_values: bool) -> "ArraySource":
        labels = [self.batch.labels[column] for column in columns]
        grouping = Grouping(by=tuple(range(len(labels))))
        return ArraySource(dataclasses.replace(self.batch, labels=labels, grouping=grouping))


def split_evenly(count: int, part_count: int) -> list[range]:
    """Split `range(count)` into at most `part_count` consecutive ranges of similar length."""
    part_count = min(part_count, count)
    if part_count < 2:
        return [range(count)] * part_count
    edges = split_offsets(0, count, part_count)
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def partition_regions(batch: Batch, regions: Regions, max_count: int) -> list[Partition]:
    def iter_chunks(indices: range) -> Iterator[Chunk]:
        for index in indices:
            yield batch, regions[index]

    ranges = split_evenly(len(regions), max_count)
    return [functools.partial(iter_chunks, indices) for indices in ranges]


def join_partitions(partitions: Sequence[Partition], max_count: int) -> list[Partition]:
    """Join consecutive partitions until there are at most `max_count`."""

    def iter_chunks(indices: range) -> Iterator[Chunk]:
        for index in indices:
            yield from partitions[index]()

    ranges = split_evenly(len(partitions), max_count)
    return [functools.partial(iter_chunks, indices) for indices in ranges]
