"""Loads a table into memory as numbers and label codes, and indexes its rows by key."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.engine.chunking import split_regions
from errfold.errors import InputError
from errfold.grouping.index import EncodedLabels, LabelIndex
from errfold.grouping.key_kernels import remap_codes
from errfold.grouping.key_table import Codes
from errfold.grouping.matching import format_label
from errfold.grouping.values import Labels
from errfold.metrics.plan import Plan, build_plan
from errfold.runtime.options import OPTIONS
from errfold.runtime.threads import parallel_map
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.sources.validation import load_validated_chunk
from errfold.tables.roles import Roles
from errfold.tables.table import Table

_ChunkColumns = list[NDArray[Any]]  # the codes of each label column, then the numeric columns


class LoadedColumns(NamedTuple):
    """The numeric columns and the factorized label columns of a table, by name."""

    numbers: dict[Hashable, NDArray[np.float64]]
    labels: dict[Hashable, EncodedLabels]

    def format_row_key(self, names: Sequence[Hashable], row: int | np.integer) -> str:
        """Format the labels of `row` in the columns `names`, for a message."""
        columns = [self.labels[name].take([int(row)]).decode() for name in names]
        return format_key(names, columns, 0)


def format_key(names: Sequence[Hashable], columns: Sequence[Labels], row: int) -> str:
    return ", ".join(
        f"{name} {format_label([column], row)}" for name, column in zip(names, columns, strict=True)
    )


def load_columns(
    table: Table, numbers: list[Any], labels: list[Any], plan: Plan, threads: int
) -> LoadedColumns:
    """Read the columns `numbers` and `labels` into memory, validating the values under `plan`."""
    roles = Roles.from_columns(numbers, labels)
    partitions = table.split_partitions(roles.build_request(allows_missing=False))

    def read_partition(
        index: int, should_continue: Callable[[], bool]
    ) -> tuple[list[LabelIndex], list[_ChunkColumns]]:
        indexes = [LabelIndex() for _ in labels]
        chunks: list[_ChunkColumns] = []
        for batch in roles.iter_batches(partitions[index]):
            if not should_continue():
                continue
            for region in split_regions(batch):
                chunk = load_validated_chunk(plan, batch, region)
                if plan.nan_policy == "omit" and batch.model_count > 1:
                    # That policy masks whole rows, but each column must keep its other values.
                    lenient_plan = build_plan("mae", nan_policy="propagate")
                    chunk = LoadedChunk(lenient_plan, batch, region, chunk.order)
                columns: _ChunkColumns = []
                for column, label_index in enumerate(indexes):
                    columns.append(chunk.encode_column(column, label_index).copy())
                columns.extend(map(chunk.copy_floats, range(len(numbers))))
                chunks.append(columns)
        return indexes, chunks

    indexes = [LabelIndex() for _ in labels]
    chunks: list[_ChunkColumns] = []
    for local_indexes, partition_chunks in parallel_map(read_partition, len(partitions), threads):
        for column, local_index in enumerate(local_indexes):
            merged_codes = indexes[column].factorize(local_index.get_labels())
            for chunk in partition_chunks:
                remap_codes(chunk[column], merged_codes)
        chunks += partition_chunks
    if not chunks:
        raise InputError("the input is empty: the table has no rows")

    def concatenate_column(column: int, _: object) -> NDArray[Any]:
        return np.concatenate([chunk[column] for chunk in chunks])

    columns = parallel_map(concatenate_column, len(chunks[0]), threads)
    encoded_labels = map(EncodedLabels, columns[: len(labels)], indexes)
    return LoadedColumns(
        dict(zip(numbers, columns[len(labels) :], strict=True)),
        dict(zip(labels, encoded_labels, strict=True)),
    )


class _KeyColumn(NamedTuple):
    code_count: int
    distinct_keys: NDArray[np.int64] | None  # sorted, of the columns up to this one, if sparse


class KeyIndex:
    """Maps each combination of label codes to a distinct slot below `size`.

    A panel nearly fills the grid of its series and times, so its slots are the flat indices in
    that grid. Sparse keys are sorted and searched, since a hash join takes many times as long.
    """

    def __init__(self, columns: Sequence[EncodedLabels], row_count: int) -> None:
        self._columns: list[_KeyColumn] = []
        self.size = 1
        self.slots = np.zeros(row_count, np.int64)  # the slot of each row
        for codes, index in columns:
            self.slots *= len(index)
            self.slots += codes
            self.size *= len(index)
            distinct_keys = None
            if self.size > OPTIONS.max_join_slots_per_row * row_count:
                distinct_keys, self.slots = np.unique(self.slots, return_inverse=True)
                self.size = len(distinct_keys)
            self._columns.append(_KeyColumn(len(index), distinct_keys))

    def find(self, columns: Sequence[Codes]) -> NDArray[np.int64]:
        """Return the slots of other rows' codes, with -1 where a key or a code is unknown."""
        slots = np.zeros(len(columns[0]), np.int64)
        is_unknown = np.zeros(len(columns[0]), bool)
        for codes, (code_count, distinct_keys) in zip(columns, self._columns, strict=True):
            slots *= code_count
            slots += codes
            is_unknown |= codes < 0
            if distinct_keys is not None:
                keys = slots
                order = np.argsort(keys)  # searching in sorted order avoids cache misses
                slots = np.empty_like(keys)
                slots[order] = distinct_keys.searchsorted(keys[order])
                is_unknown |= distinct_keys.take(slots, mode="clip") != keys
        slots[is_unknown] = -1
        return slots


def index_rows_by_slot(
    slots: NDArray[np.int64], slot_count: int
) -> tuple[NDArray[Any], tuple[int, int] | None]:
    """Return the row in each slot, and two rows that have the same slot if there are any.

    An empty slot has the row -1. So has one extra slot at the end, which the slot -1 selects.
    """
    rows = np.arange(slots.size, dtype=np.int32 if slots.size < 2**31 else np.int64)
    rows_by_slot: NDArray[Any] = np.full(slot_count + 1, -1, rows.dtype)
    rows_by_slot[slots] = rows
    if np.count_nonzero(rows_by_slot >= 0) == slots.size:
        return rows_by_slot, None
    overwritten_row = (rows_by_slot[slots] != rows).argmax()
    first, second = np.flatnonzero(slots == slots[overwritten_row])[:2]
    return rows_by_slot, (int(first), int(second))
