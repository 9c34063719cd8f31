"""Scanning the table that a call has opened, joined and pivoted."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

import numpy as np

from errfold.engine.chunking import split_regions
from errfold.engine.job import CallOptions
from errfold.grouping.groups import UNGROUPED, Grouping
from errfold.grouping.index import AnyLabels, decode_labels
from errfold.metrics.plan import Plan
from errfold.report.analysis import Analysis, analyze_scan
from errfold.report.captured_warnings import capture_warnings
from errfold.report.pairs import KeyReader, KeyRole, build_series_keys
from errfold.report.scan import Scan
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region
from errfold.sources.batch import Batch
from errfold.sources.label_columns import open_label_column, read_array_labels, read_labels
from errfold.tables.column_names import ColumnNames, Tables
from errfold.tables.derived_keys import DerivedKey, Horizon
from errfold.tables.roles import Roles
from errfold.tables.table import Chunk, ColumnRequest, Table, TablePartition
from errfold.tables.time_columns import find_forecast_time

# A time column with more distinct values than this in its first chunk is truncated to a unit.
_MAX_EXACT_TIMES = 10_000
_MAX_TRUNCATED_TIMES = 1000
_TIME_UNITS = {"s": "second", "m": "minute", "h": "hour", "D": "day"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _TimeKey(DerivedKey):
    """The time column as a key. Being derived, it does not name a series of the history."""

    source: Hashable
    unit: str | None

    def get_sources(self) -> ColumnRequest:
        return ColumnRequest([], [self.source])

    def open_labels(self, chunk: Chunk) -> LazyArray:
        name = f"column {self.source!r}"
        column = open_label_column(name, chunk[self.source])

        def read(region: Region) -> AnyLabels:
            labels: AnyLabels = column[region]
            if isinstance(labels, np.ndarray):
                labels = read_array_labels(name, labels)
            if self.unit is None:
                return labels
            times = decode_labels(labels)
            return times._replace(values=times.values.astype(f"M8[{self.unit}]").astype("M8[s]"))

        return LazyArray(column.shape, read, thread_safe=True)


class TableScanner:
    """A `TableObserver` that scans by the keys of `by`, and removes them from the scored call."""

    scan: Scan
    roles: Roles
    library: str
    averages_series: bool  # in the scored call

    def __init__(
        self,
        plan: Plan,
        options: CallOptions,
        adds_keys: bool = True,  # the time and the horizon
        limits_clusters: bool = False,  # use blocks of rows if nearly every row has its own time
        keeps_groups: bool = False,
    ) -> None:
        self._plan = plan
        self._options = options
        self._adds_keys = adds_keys
        self._limits_clusters = limits_clusters
        self._keeps_groups = keeps_groups
        self._added_keys: dict[Hashable, KeyRole] = {}
        self._time: Hashable = None
        self._has_fine_times = False

    def list_extra_keys(self, tables: Tables, names: ColumnNames) -> list[Hashable]:
        if not self._adds_keys:
            return []
        # A column of dates in `by` is still the time.
        self._time = find_forecast_time(tables, names._replace(by=[]), is_required=False)
        if self._time is None:
            return []
        unit = None
        if tables.forecasts.has_column(self._time):
            column = tables.forecasts.head([self._time]).get(self._time, [])
            times = np.unique(decode_labels(read_labels("", column)).values)
            self._has_fine_times = times.size > _MAX_EXACT_TIMES
            if self._has_fine_times and times.dtype.kind == "M":
                unit = _choose_time_unit(times)
        if self._time not in names.by:
            name = self._time if unit is None else f"{self._time} ({_TIME_UNITS[unit]})"
            self._added_keys[_TimeKey(name, self._time, unit)] = "time"
        has_horizon = any(getattr(key, "short_name", key) == "horizon" for key in names.by)
        if names.cutoff is not None and not has_horizon:
            self._added_keys[Horizon("horizon", self._time, names.cutoff)] = "horizon"
        return list(self._added_keys)

    def attach(self, table: Table, roles: Roles, time: Hashable) -> tuple[Table, Roles, Hashable]:
        self._table = table
        self.roles = roles._replace(time=None, has_forecasts=False)
        self.library = table.library
        self.scan = Scan(self._build_keys(), self._plan, self._options.threads)
        if not table.is_rereadable:
            table = _ObservedTable(table, self.roles, self.scan)

        grouping = roles.grouping
        by = [column for column in grouping.by if roles.labels[column] not in self._added_keys]
        if self._keeps_groups:
            grouping = grouping._replace(by=tuple(by))
        else:
            # Without `series`, the history is matched by the columns of `by`.
            if self._plan.scaled and not grouping.series:
                series = [
                    column
                    for column in by
                    if column not in grouping.cutoff
                    and not isinstance(roles.labels[column], DerivedKey)
                ]
                grouping = grouping._replace(series=tuple(series))
            grouping = grouping._replace(by=())
            if time is None and self._time in roles.labels and not grouping.series:
                time = self._time
            if self._limits_clusters and self._has_fine_times:
                time = None
        self.averages_series = bool(grouping.series)
        return table, _select_labels(roles, grouping), time

    def analyze(self) -> Analysis | None:
        """Scan the table, unless the call has consumed it."""
        if not self._table.is_rereadable:
            return analyze_scan(self.scan, None)
        unlabelled = self.roles._replace(labels=[], grouping=UNGROUPED)
        with capture_warnings():
            for batch, region in self._iter_regions(self.roles):
                self.scan.add_region(batch, region)
            return analyze_scan(self.scan, lambda: self._iter_regions(unlabelled))

    def _iter_regions(self, roles: Roles) -> Iterator[tuple[Batch, Region]]:
        chunks = self._table.iter_chunks(
            roles.build_request(allows_missing=any(self._plan.omissions))
        )
        for batch in roles.iter_batches(TablePartition(0, lambda: chunks)):
            for region in split_regions(batch):
                yield batch, region

    def _build_keys(self) -> list[KeyReader]:
        grouping, labels = self.roles.grouping, self.roles.labels
        untyped = [column for column, name in enumerate(labels) if self._table.is_text(name)]
        keys = []
        for column in grouping.by:
            label = labels[column]
            role = self._added_keys.get(label, "time" if label == self._time else "by")
            if isinstance(label, _TimeKey) and self._table.is_text(label.source):
                untyped.append(column)
            if (column,) != grouping.series:
                keys.append(KeyReader([str(grouping.names[column])], [column], role, untyped))
        if grouping.series:
            names = [str(name) for name in grouping.get_names(grouping.series)]
            keys += build_series_keys(names, grouping.series, keys, untyped)
        return keys


def _choose_time_unit(times: np.ndarray) -> str:
    for unit in _TIME_UNITS:
        if np.unique(times.astype(f"M8[{unit}]")).size <= _MAX_TRUNCATED_TIMES:
            return unit
    return "D"


def _select_labels(roles: Roles, grouping: Grouping) -> Roles:
    """Return `roles` with only the label columns that `grouping` uses."""
    used = list(
        dict.fromkeys([*grouping.by, *grouping.series, *grouping.cutoff, *grouping.cluster])
    )

    def renumber(columns: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(used.index, columns))

    selected = Grouping(
        by=renumber(grouping.by),
        series=renumber(grouping.series),
        cutoff=renumber(grouping.cutoff),
        names=tuple(grouping.get_names(used)),
        cluster=renumber(grouping.cluster),
    )
    return roles._replace(labels=[roles.labels[column] for column in used], grouping=selected)


class _ObservedTable(Table):
    """A table that can be read only once, and that passes each chunk to a scan as well."""

    is_rereadable = False

    def __init__(self, table: Table, roles: Roles, scan: Scan) -> None:
        self._table = table
        self._roles = roles
        self._scan = scan
        self.names: list[Hashable] = []
        self.library = table.library

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        labels = list(dict.fromkeys([*request.labels, *self._roles.labels]))
        return [TablePartition(0, lambda: self._iter_chunks(request._replace(labels=labels)))]

    def get_type(self, name: Hashable) -> object:
        return self._table.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return self._table.is_text(name)

    def _iter_chunks(self, request: ColumnRequest) -> Iterator[Chunk]:
        first_row = 0
        for chunk in self._table.iter_chunks(request):
            yield chunk  # first, so that an invalid value gets the call's own error
            batch = self._roles.build_batch(chunk, first_row)
            for region in split_regions(batch) if batch.size else ():
                self._scan.add_region(batch, region)
            first_row += batch.size
