"""The aggregation state of an evaluation, and how two states merge."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import create_overflow_error
from errfold.grouping.groups import UNGROUPED, GroupIndex, Grouping
from errfold.grouping.key_table import Codes
from errfold.grouping.times import Times
from errfold.kernels.rows import get_merge_kernel
from errfold.kernels.spec import OMITTED, ROW_COUNT, WEIGHT, Slots
from errfold.percentiles.sketch import Sketch, validate_sketch_size
from errfold.runtime.buffers import ensure_capacity
from errfold.state.collector import Collector
from errfold.state.time_ranges import TimeRanges
from errfold.state.undefined_indices import UndefinedIndices

UndoLog = list[Callable[[], object]]


class StateLayout(NamedTuple):
    """The properties that must be equal for two states to merge."""

    slots: Slots
    allows_non_finite: bool  # sums may be NaN or infinite
    has_sketch: bool
    model_count: int = 1
    grouping: Grouping = UNGROUPED


class BufferedErrors(NamedTuple):
    """A chunk's individual errors, buffered for exact percentiles."""

    errors: NDArray[np.float64]
    weights: NDArray[np.float64]  # empty if the errors are unweighted
    rows: Codes  # of the state


class AggregationState:
    """The sums of each group and model, in row `group * models + model`, and the collectors."""

    def __init__(self, layout: StateLayout, group_count: int = 1) -> None:
        self.layout = layout
        self.size = 0  # the number of input elements aggregated
        self.groups = (
            GroupIndex(layout.grouping.column_count) if layout.grouping.column_count else None
        )
        # A fixed set of groups is finalized by column; labelled groups are updated by row.
        shape = (group_count * layout.model_count, 2 * layout.slots.width)
        self.sums: NDArray[np.float64] = np.zeros(shape, order="F" if group_count > 1 else "C")
        self.undefined_indices: dict[str, UndefinedIndices] = {}
        self.sketch = Sketch() if layout.has_sketch else None
        self.collectors: list[Collector] = []
        self.buffered_errors: list[BufferedErrors] = []
        self.time_ranges: TimeRanges | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "sums": self.sums[: self.row_count]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Some engines unpickle into shared, read-only memory, and kernels would write to it.
        self.__dict__.update(state, sums=np.require(state["sums"], requirements=["W", "A"]))

    @property
    def row_count(self) -> int:
        """The number of used rows of `sums`."""
        if self.groups is None:
            return len(self.sums)
        return len(self.groups) * self.layout.model_count

    def get_used_groups(self) -> Codes:
        row_counts = self.sums[: self.row_count : self.layout.model_count, ROW_COUNT]
        return (row_counts != 0).nonzero()[0].astype(np.int32)

    def count_kept_pairs(self, groups: Codes) -> NDArray[np.float64]:
        rows = groups * self.layout.model_count
        return self.sums[rows, ROW_COUNT] - self.sums[rows, OMITTED]

    def get_weights(self) -> NDArray[np.float64]:
        """Return the total weight of each group."""
        return self.sums[: self.row_count : self.layout.model_count, WEIGHT]

    def update_time_ranges(self, groups: Codes, times: Times) -> None:
        self._reserve_time_ranges().update(groups, times)

    def _reserve_time_ranges(self) -> TimeRanges:
        """Return `time_ranges`, created if necessary, with capacity for every group."""
        if self.time_ranges is None:
            self.time_ranges = TimeRanges()
        self.time_ranges.ensure_capacity(self.row_count // self.layout.model_count)
        return self.time_ranges

    def coarsen(self, groups: Codes, targets: Codes) -> "AggregationState":
        """Return a state without labels, in which `groups[i]` is merged into `targets[i]`."""
        layout = self.layout._replace(grouping=UNGROUPED)
        coarse = AggregationState(layout, int(targets.max()) + 1)
        group_map = np.zeros(self.row_count, np.int32)
        group_map[groups] = targets
        return coarse.merge(self, group_map=group_map)

    def _regroup_by(self, grouping: Grouping) -> "AggregationState":
        """Return a state with only the leading label columns that `grouping` uses."""
        grouping = grouping._replace(names=grouping.names[: grouping.column_count])
        if grouping == self.layout.grouping:
            return self
        assert self.groups is not None
        coarse = AggregationState(self.layout._replace(grouping=grouping))
        group_map = np.zeros(self.row_count, np.int32)
        if coarse.groups is not None:
            used_groups = self.get_used_groups()
            labels = self.groups.get_packed_labels(used_groups)[: grouping.column_count]
            group_map[used_groups] = coarse.groups.encode(labels)
            coarse.ensure_group_capacity()
        return self.move_groups(coarse, group_map)

    def move_groups(self, empty: "AggregationState", group_map: Codes) -> "AggregationState":
        """Fill `empty` with this state's groups, as `group_map` maps them, and its collectors."""
        empty.merge(self, group_map=group_map)
        empty.collectors = [*map(copy.copy, self.collectors)]
        return empty

    def without_clusters(self) -> "AggregationState":
        """Return a state in which the jackknife's clusters, valid for one call, are merged."""
        return self._regroup_by(self.layout.grouping._replace(cluster=()))

    def without_cutoffs(self) -> "AggregationState":
        """Return a state in which each series' cutoffs are merged."""
        return self._regroup_by(self.layout.grouping._replace(cutoff=()))

    def ensure_group_capacity(self) -> None:
        """Grow `sums` to cover all the groups in `groups`."""
        row_count = self.row_count
        if self.sketch is not None:
            validate_sketch_size(row_count - self.layout.model_count)  # group 0 is for null
        if row_count > len(self.sums):
            # A block of this size is memory-mapped, so its pages cost nothing until they are used.
            byte_count = row_count * self.sums.shape[1] * 8
            capacity = 8 * row_count if 4 << 20 < byte_count < 64 << 20 else row_count
            self.sums = ensure_capacity(self.sums, capacity)

    def merge_rows(self, targets: Codes, sums: NDArray[np.float64], sources: Codes) -> None:
        """Add the rows `sources` of `sums` to the rows `targets` of this state."""
        merge_sums = get_merge_kernel(self.layout.slots)
        is_finite = merge_sums(self.sums, targets, sums, sources)
        if not is_finite and not self.layout.allows_non_finite:
            raise create_overflow_error()

    def merge(
        self,
        later: "AggregationState",
        *,
        group_map: Codes | None = None,
        models: Sequence[int] = (),
        index_offset: int = 0,
        undo_log: UndoLog | None = None,
    ) -> "AggregationState":
        """Add `later`, whose input follows this state's, in time proportional to its size.

        Its group g is added to group `group_map[g]`. Without that, groups are matched by label, or
        else by index. `models` maps its models likewise. `index_offset` is added to its indices.
        Before each change to the sums, labels, sketch or collectors, its inverse joins `undo_log`.
        """
        source_groups = later.get_used_groups()
        if group_map is not None:
            target_groups = group_map[source_groups]
        elif self.groups is not None and later.groups is not None:
            if undo_log is not None:
                undo_log.append(self.groups.create_savepoint())
            target_groups = self.groups.map_groups(later.groups, source_groups)
            self.ensure_group_capacity()
        else:
            target_groups = source_groups

        if self.time_ranges or later.time_ranges:
            if undo_log is not None:
                saved_ranges = copy.deepcopy(self.time_ranges)
                undo_log.append(lambda: setattr(self, "time_ranges", saved_ranges))
            time_ranges = self._reserve_time_ranges()
            if later.time_ranges:
                time_ranges.merge(later.time_ranges, source_groups, target_groups)

        source_rows = get_state_rows(source_groups, self.layout.model_count)
        target_rows = get_state_rows(target_groups, self.layout.model_count, models)
        _log_rows(undo_log, self.sums, target_rows)
        self.merge_rows(target_rows, later.sums, source_rows)

        if later.buffered_errors or later.sketch is not None:
            self._merge_errors(later, source_rows, target_rows, undo_log)
        if undo_log is not None and self.collectors:
            saved_collectors = [*map(copy.copy, self.collectors)]
            undo_log.append(lambda: setattr(self, "collectors", saved_collectors))
        for collector, later_collector in zip(self.collectors, later.collectors, strict=False):
            collector.merge(later_collector, index_offset)

        undefined = dict(self.undefined_indices)
        for kind, later_indices in later.undefined_indices.items():
            if kind not in undefined:
                undefined[kind] = UndefinedIndices.with_limit(later_indices.limit)
            undefined[kind] = undefined[kind].merge(later_indices, index_offset)
        # These two have no undo step, so they change last, with no call between them.
        self.undefined_indices = undefined
        self.size += later.size
        return self

    def _merge_errors(
        self,
        later: "AggregationState",
        source_rows: Codes,
        target_rows: Codes,
        undo_log: UndoLog | None,
    ) -> None:
        """Add the buffered errors and the sketch of `later`."""
        row_map = np.zeros(later.row_count, np.int32)
        row_map[source_rows] = target_rows
        if np.array_equal(source_rows, target_rows):
            self.buffered_errors += later.buffered_errors
        else:
            self.buffered_errors += [
                chunk._replace(rows=row_map[chunk.rows]) for chunk in later.buffered_errors
            ]
        if self.sketch is not None and later.sketch is not None:
            keys, counts = later.sketch.get_pages(row_map)
            distinct_keys, indices = np.unique(keys, return_inverse=True)  # groups may have merged
            page_indices = self.sketch.reserve_pages(distinct_keys)[indices]
            _log_rows(undo_log, self.sketch.pages, page_indices)
            np.add.at(self.sketch.pages, page_indices, counts)


def get_state_rows(
    groups: NDArray[Any], model_count: int, model_order: Sequence[int] = ()
) -> NDArray[Any]:
    """Return the rows of `groups`, with the models in `model_order` if that is given."""
    if model_count == 1:
        return groups
    models = model_order or range(model_count)
    if groups.size < 64 * model_count:
        return np.ravel(groups[:, None] * model_count + np.array(models, groups.dtype))
    rows = np.empty((groups.size, model_count), groups.dtype)
    first_rows = groups * model_count
    for column, model in enumerate(models):  # NumPy broadcasts slowly along a short axis
        np.add(first_rows, model, out=rows[:, column])
    return rows.ravel()


def _log_rows(undo_log: UndoLog | None, array: NDArray[np.number], rows: Codes) -> None:
    """Append a step to `undo_log` that restores the current values of `array[rows]`."""
    if undo_log is not None:
        saved = array[rows]
        undo_log.append(lambda: array.__setitem__(rows, saved))
