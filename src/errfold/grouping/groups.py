"""Mapping combinations of labels to group indices, and back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.index import LabelIndex, rank_labels
from errfold.grouping.key_table import Codes
from errfold.grouping.pair_table import PairTable
from errfold.grouping.values import Labels
from errfold.messages import Message, Parameter


class Grouping(NamedTuple):
    """The indices of the label columns in each role. A column may have several roles."""

    by: tuple[int, ...] = ()  # splits the result into output groups
    series: tuple[int, ...] = ()
    cutoff: tuple[int, ...] = ()  # splits each series further, for the scaled metrics only
    names: tuple[Any, ...] = ()  # of the columns, with None for an unnamed column
    cluster: tuple[int, ...] = ()  # the jackknife's cluster column: a time, or a block of rows

    @property
    def column_count(self) -> int:
        """The number of distinct label columns."""
        return len({*self.by, *self.series, *self.cutoff, *self.cluster})

    def get_names(self, columns: Sequence[int]) -> list[Any]:
        return [self.names[column] if self.names else None for column in columns]

    def to_message(self) -> Message:
        """Describe the columns for an error message, as in "by ['store'] and series"."""
        message = None
        for role, columns in (("by", self.by), ("series", self.series), ("cutoff", self.cutoff)):
            if not columns:
                continue
            names = self.get_names(columns)
            template = "{role}" if names == [None] else "{role} {names}"
            if message is not None:
                template = "{previous} and " + template
            message = Message(template, previous=message, role=Parameter(role), names=names)
        return message or Message("neither {by} nor {series}")

    def __str__(self) -> str:
        return str(self.to_message())


UNGROUPED = Grouping()


class GroupIndex:
    """Assigns a group index to each combination of labels. Some groups may have no rows."""

    def __init__(self, column_count: int) -> None:
        self.indexes = [LabelIndex() for _ in range(column_count)]
        # Each table combines the group of the preceding columns with the next column's code.
        self._pair_tables = [PairTable() for _ in range(column_count - 1)]
        self._reported_count = 0
        self._has_reported_null = False

    def __len__(self) -> int:
        if self._pair_tables:
            return len(self._pair_tables[-1]) + 1
        return len(self.indexes[0]) if self.indexes else 1

    def get_new_groups(self, groups: Codes) -> Codes:
        """Return the groups first used since the last call. `groups` has all that were used."""
        new_groups = np.arange(max(self._reported_count, 1), len(self), dtype=np.int32)
        self._reported_count = len(self)
        # Group 0, for null, exists before it is used.
        if not self._has_reported_null and groups.min(initial=1) == 0:
            new_groups = np.append(new_groups, np.int32(0))
            self._has_reported_null = True
        return new_groups

    def combine(self, codes: Sequence[Codes]) -> Codes:
        """Return the groups for each column's `codes`. They overwrite `codes[0]`."""
        groups = codes[0]
        for table, column_codes in zip(self._pair_tables, codes[1:], strict=True):
            table.encode(groups, column_codes)
        return groups

    def encode(self, columns: Sequence[Labels]) -> Codes:
        pairs = zip(self.indexes, columns, strict=True)
        return self.combine([index.factorize(labels) for index, labels in pairs])

    def map_groups(self, other: "GroupIndex", groups: Codes) -> Codes:
        """Return the groups that have the labels of the `groups` of `other`, adding new ones."""
        mapped_codes = []
        columns = zip(self.indexes, other.indexes, other.get_codes(groups), strict=True)
        for index, other_index, codes in columns:
            if codes.size > 2 * len(other_index):  # look up each distinct label only once
                mapped_codes.append(index.factorize(other_index.get_labels()).take(codes))
            else:
                mapped_codes.append(index.factorize(other_index.get_labels(codes)))
            index.validate_precision(other_index)
        return self.combine(mapped_codes)

    def get_codes(self, groups: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each column's codes for `groups`."""
        if not self.indexes:
            return []
        codes = []
        for table in reversed(self._pair_tables):
            keys = table.keys[groups - 1]
            groups = keys >> 32
            codes.append(keys & 0xFFFFFFFF)
        return [groups, *reversed(codes)]

    def get_labels(self, groups: NDArray[np.integer]) -> list[Labels]:
        return [labels.unpack_strings() for labels in self.get_packed_labels(groups)]

    def get_packed_labels(self, groups: NDArray[np.integer]) -> list[Labels]:
        pairs = zip(self.indexes, self.get_codes(groups), strict=True)
        return [index.get_labels(codes) for index, codes in pairs]

    def sort(self, groups: Codes, columns: Sequence[int]) -> tuple[Codes, list[Codes]]:
        """Sort `groups` by the labels in `columns`, nulls last, and return those columns' codes."""
        codes = self.get_codes(groups)
        keys = np.zeros(groups.size, np.int64)
        for column in columns:
            self.indexes[column].validate_precision()
            ranks = rank_labels(self.indexes[column].get_labels())
            keys = keys * len(ranks) + ranks[codes[column]]
            if column != columns[0] and keys.max() > 4 * groups.size:
                keys = np.unique(keys, return_inverse=True)[1]
        # The keys are small and distinct, so a scatter sorts them.
        indices_by_key = np.full(keys.max() + 1, -1)
        indices_by_key[keys] = np.arange(groups.size)
        order = indices_by_key[indices_by_key >= 0]
        return groups[order], [codes[column][order] for column in columns]

    def create_savepoint(self) -> Callable[[], None]:
        """Return a function that removes the groups added after this call."""
        index_savepoints = [index.create_savepoint() for index in self.indexes]
        saved_keys = [table.keys for table in self._pair_tables]

        def restore_groups() -> None:
            for restore_index in index_savepoints:
                restore_index()
            self._pair_tables = [PairTable(keys) for keys in saved_keys]

        return restore_groups
