"""The scale of each scored series at each cutoff, from a table of its history."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.index import LabelIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.matching import format_label
from errfold.grouping.times import Times, convert_to_times, get_common_kind
from errfold.grouping.values import Labels
from errfold.history.chunks import Floats, Integers
from errfold.history.gaps import find_first_gap, mark_series_with_gaps
from errfold.history.layouts import DuplicateTimeError, choose_layout, scan_history
from errfold.history.seasons import Season, Seasons
from errfold.history.state import HistoryState
from errfold.metrics.scale import GroupScale, create_no_history_error
from errfold.state.aggregation import AggregationState
from errfold.tables.history_reader import TableHistoryReader
from errfold.tables.preparation import History
from errfold.tables.roles import Roles
from errfold.tables.similar_labels import warn_of_similar_labels


@dataclasses.dataclass(frozen=True)
class _Spans:
    """The scored series, and the inclusive time limits up to which their history is summed."""

    keys: list[Labels]  # of each series
    offsets: Integers  # series s has the ascending `limits.ticks[offsets[s]:offsets[s + 1]]`
    limits: Times
    series_by_group: Integers
    span_by_group: Integers
    description: str  # of the limits, for a warning

    @property
    def series_count(self) -> int:
        return self.offsets.size - 1

    def format_series(self, series: int) -> str:
        return f"the series {format_label(self.keys, series)}" if self.keys else "the history"


def compute_group_scales(
    history: History,
    roles: Roles,
    state: AggregationState,
    season: Season,
    checks_gaps: bool,
    threads: int,
) -> GroupScale:
    """Scale each group by its series' history up to its cutoff, or before its first time."""
    groups = state.get_used_groups()
    spans = _build_spans(history, roles, state, groups)
    season_keys = [
        labels
        for name, labels in zip(history.keys, spans.keys, strict=True)
        if name != roles.cutoff
    ]
    seasons = Seasons(season, len(season_keys)).get_lengths(season_keys, spans.series_count)
    checks_gaps = checks_gaps and history.time is not None and bool(seasons.max() > 1)
    try:
        reader = TableHistoryReader(history, spans.keys, spans.limits.kind, threads)
        history_state = _scan_table(reader, history.time, spans, seasons, checks_gaps, threads)
        scales = history_state.finalize()
    except ValueError as error:
        raise InputError("{train}: {error}", error=error) from None
    warn_of_similar_labels(history.table, reader.list_key_indexes())

    cause = ""
    has_rows = scales.has_rows.take(spans.span_by_group)
    if not has_rows.all():
        is_scored = state.count_kept_pairs(groups) > 0
        empty_series = np.unique(spans.series_by_group[is_scored & ~has_rows])
        absent_series = empty_series[~history_state.mark_seen_series()[empty_series]]
        if absent_series.size and spans.keys:
            raise create_no_history_error(spans.keys, absent_series, "train")
        if absent_series.size:
            raise InputError("{train}: the history is empty")
        if empty_series.size:
            cause = f"{empty_series.size:,} series have no history {spans.description}"
    mae = scales.mae.take(spans.span_by_group)
    return GroupScale(groups, mae, scales.rmse.take(spans.span_by_group), cause)


def _build_spans(history: History, roles: Roles, state: AggregationState, groups: Codes) -> _Spans:
    group_index = state.groups or GroupIndex(0)
    indexes = dict(zip(roles.labels, group_index.indexes, strict=False))
    codes = dict(zip(roles.labels, group_index.get_codes(groups), strict=False))
    series, series_groups = _factorize_rows([codes[name] for name in history.keys], groups.size)
    keys = [indexes[name].get_labels(codes[name][series_groups]) for name in history.keys]

    if roles.cutoff is not None and history.time is not None:
        cutoff_index = indexes[roles.cutoff]
        cutoffs, ranks = _rank_cutoffs(cutoff_index, codes[roles.cutoff], roles, state, groups)
        spans, span_groups = _factorize_rows([series, ranks], groups.size)
        offsets = np.append(0, np.bincount(series[span_groups]).cumsum())
        limits = Times(cutoffs.ticks[ranks[span_groups]], cutoffs.kind)
        return _Spans(keys, offsets, limits, series, spans, "up to their cutoff")

    offsets = np.arange(series_groups.size + 1)
    first_times = np.full(series_groups.size, np.inf)
    if state.time_ranges is None or history.ends_before_forecasts:
        return _Spans(keys, offsets, Times(first_times, None), series, series, "")
    np.minimum.at(first_times, series, state.time_ranges.get_first(groups))
    limits = Times(np.nextafter(first_times, -np.inf), state.time_ranges.kind)
    return _Spans(keys, offsets, limits, series, series, "before their first scored time")


def _rank_cutoffs(
    index: LabelIndex, codes: Integers, roles: Roles, state: AggregationState, groups: Codes
) -> tuple[Times, Integers]:
    """Return the distinct cutoffs in ascending order, and the index in those of each group's."""
    label_by_group, label_groups = _factorize_rows([codes], groups.size)
    ticks, kind = convert_to_times(
        f"column {roles.cutoff!r}", index.get_labels(codes[label_groups])
    )
    if np.isnan(ticks).any():
        raise InputError("the cutoff column {name!r} is empty in some rows", name=roles.cutoff)
    if state.time_ranges is not None:
        get_common_kind(
            kind, state.time_ranges.kind, f"columns {roles.cutoff!r} and {roles.time!r}"
        )
        # A cutoff that is not before its forecasts would put their true values into the scale.
        is_late = state.time_ranges.get_first(groups) <= ticks.take(label_by_group)
        if is_late.any():
            raise InputError(
                "the cutoff {label} is not before all the times that are forecast from it: "
                "column {name!r} must hold the last time that the model saw",
                label=format_label([index.get_labels(codes)], is_late.argmax()),
                name=roles.cutoff,
            )
    distinct_ticks, ranks = np.unique(ticks, return_inverse=True)
    return Times(distinct_ticks, kind), ranks.take(label_by_group)


def _factorize_rows(columns: Sequence[Integers], row_count: int) -> tuple[Integers, Integers]:
    """Return the rank of each row of codes among the distinct rows, and a row of each rank."""
    ranks = np.zeros(row_count, np.int64)
    rank_count = 1
    for column in columns:
        keys = ranks * (column.max() + np.int64(1)) + column
        if keys.max() < 8 * row_count:  # a table of all keys is several times faster than a sort
            is_present = np.bincount(keys) > 0
            ranks = (is_present.cumsum() - 1).take(keys)
        else:
            ranks = np.unique(keys, return_inverse=True)[1]
        rank_count = int(ranks.max()) + 1
    rows = np.empty(rank_count, np.int64)
    rows[ranks] = np.arange(row_count)
    return ranks, rows


def _scan_table(
    reader: TableHistoryReader,
    time: Hashable,
    spans: _Spans,
    seasons: Integers,
    checks_gaps: bool,
    threads: int,
) -> HistoryState:
    """Return the state of the history, or raise for two rows at one time or for a gap."""
    limits: Floats = spans.limits.ticks
    create_state = functools.partial(HistoryState, seasons, spans.offsets, limits, checks_gaps)
    layout = choose_layout(reader, spans.series_count, threads)
    try:
        state, layout = scan_history(reader, layout, create_state, threads)
    except DuplicateTimeError as duplicate:
        raise _create_duplicate_error(reader, time, spans, duplicate) from None
    if not checks_gaps:
        return state

    times = Times(limits, reader.time_kind)
    has_gaps = mark_series_with_gaps(state, times.is_calendar)
    if has_gaps.any() and times.has_zone:  # opening hours follow the local clock
        local_state, _ = scan_history(reader, layout, create_state, threads, is_local=True)
        has_gaps &= mark_series_with_gaps(local_state, times.is_calendar)
    if has_gaps.any():
        raise _create_gap_error(reader, time, spans, seasons, np.flatnonzero(has_gaps))
    return state


def _create_duplicate_error(
    reader: TableHistoryReader, time: Hashable, spans: _Spans, duplicate: DuplicateTimeError
) -> InputError:
    rows = reader.read_series_rows(duplicate.series)
    first, second = np.flatnonzero(rows.ticks == duplicate.tick)[:2]
    return InputError(
        "data rows {first} and {second} are both of {owner} at {column} {value}: {series=} must "
        "name the columns that tell them apart",
        first=rows.numbers[first],
        second=rows.numbers[second],
        owner=spans.format_series(duplicate.series),
        column=time,
        value=rows.times[first],
    )


def _create_gap_error(
    reader: TableHistoryReader,
    time: Hashable,
    spans: _Spans,
    seasons: Integers,
    series_with_gaps: Integers,
) -> InputError:
    series = int(series_with_gaps[0])
    other_count = series_with_gaps.size - 1
    rows = reader.read_series_rows(series)
    last_limit = spans.limits.ticks[spans.offsets[series + 1] - 1]
    order = np.argsort(rows.ticks)[: np.count_nonzero(rows.ticks <= last_limit)]
    gap = find_first_gap(rows.ticks[order], seasons[series])
    return InputError(
        "{owner} lacks rows between {column} {before} and {after}{others}, which would shift its "
        "season of {length}: add the absent rows, with 0 if nothing happened or with NaN if the "
        "value is unknown, or pass {gaps='ignore'} to count the rows as they are",
        owner=spans.format_series(series),
        column=time,
        before=rows.times[order[gap]],
        after=rows.times[order[gap + 1]],
        others=f" (so do {other_count:,} more series)" if other_count else "",
        length=seasons[series],
    )
