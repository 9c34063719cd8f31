"""The groups of an aggregation state, sorted by label, and their shared label prefixes."""

import functools

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.key_table import Codes
from errfold.grouping.times import Times, convert_to_times
from errfold.grouping.values import Labels
from errfold.state.aggregation import AggregationState


class SortedGroups:
    """The used groups, sorted by their `by`, series, cutoff and cluster columns.

    A prefix is a group's labels in the first `depth` of those columns.
    """

    def __init__(self, state: AggregationState) -> None:
        assert state.groups is not None
        self.state = state
        self._group_index = state.groups
        self._grouping = grouping = state.layout.grouping
        columns = [*grouping.by, *grouping.series, *grouping.cutoff, *grouping.cluster]
        self._columns = list(dict.fromkeys(columns))
        self.group_depth = len(grouping.by)
        self.series_depth = len({*grouping.by, *grouping.series})
        self.cutoff_depth = len({*grouping.by, *grouping.series, *grouping.cutoff})
        self.groups, self._codes = state.groups.sort(state.get_used_groups(), self._columns)
        self._get_start_mask = functools.cache(functools.partial(_find_prefix_starts, self._codes))

    def get_first_groups(self, depth: int) -> Codes:
        """Return the first group of each prefix."""
        if depth == len(self._columns):
            return self.groups
        return self.groups[self._get_start_mask(depth)]

    def get_prefix_indices(self, depth: int, child_depth: int | None = None) -> Codes:
        """Return the prefix index of each group, or of each longer prefix of `child_depth`."""
        is_start = self._get_start_mask(depth)
        if child_depth is not None:
            is_start = is_start[self._get_start_mask(child_depth)]
        return is_start.cumsum(dtype=np.int32) - np.int32(1)

    def aggregate_by_prefix(self, depth: int) -> tuple[AggregationState, Codes]:
        """Return a state that is aggregated by prefix, and its group for each prefix."""
        if depth == len(self._columns):
            return self.state, self.groups
        prefixes = self.get_prefix_indices(depth)
        return self.state.coarsen(self.groups, prefixes), np.arange(
            prefixes[-1] + 1, dtype=np.int32
        )

    def get_codes(self, column: int) -> Codes:
        """Return each group's code in a label column."""
        return self._codes[self._columns.index(column)]

    def get_times(self, column: int, role: str) -> Times:
        """Return each group's time in a label column. Error messages call the column `role`."""
        name = f"the {role} column {self._grouping.get_names([column])[0]!r}"
        times = convert_to_times(name, self._group_index.indexes[column].get_labels())
        ticks = times.ticks[self.get_codes(column)]
        if np.isnan(ticks).any():
            raise InputError("{name} is empty in some rows", name=name)
        return Times(ticks, times.kind)

    def get_series_labels(self, depth: int, indices: NDArray[np.intp]) -> list[Labels]:
        """Return the labels that identify the series of the prefixes with these `indices`."""
        grouping = self._grouping
        labels = self._group_index.get_packed_labels(self.get_first_groups(depth)[indices])
        return [labels[column] for column in grouping.series or grouping.by or grouping.cutoff]


def _find_prefix_starts(codes: list[Codes], depth: int) -> NDArray[np.bool_]:
    """Return a mask of the groups whose prefix differs from the previous group's."""
    if depth == len(codes):
        return np.ones(codes[0].size, bool)
    is_start = np.zeros(codes[0].size, bool)
    is_start[0] = True
    for column in codes[:depth]:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start
