"""The history of each node of a hierarchy, in which an absent row means the same at every level."""

import dataclasses
from collections.abc import Hashable, Iterator

import numpy as np

from errfold.errors import InputError, UnscoredActualsWarning, warn_caller
from errfold.grouping.index import EncodedLabels
from errfold.grouping.matching import Lookup
from errfold.grouping.times import convert_to_times
from errfold.history.chunks import Floats, Integers
from errfold.history.gaps import find_irregular_step
from errfold.tables.keys import LoadedColumns
from errfold.tables.node_totals import (
    Factorization,
    Totals,
    arrange_bottom_series,
    factorize_rows,
    sum_levels,
)
from errfold.tables.preparation import History
from errfold.tables.roles import Roles


@dataclasses.dataclass(frozen=True)
class _ScoredNodes:
    """The nodes that a level scores. If the history has cutoffs, each is a node and a cutoff."""

    nodes: Factorization
    limits: Floats  # the last time, in ticks, that each one's scale may use
    history_nodes: Integers  # each one's index among the nodes of the history, or -1


def sum_history(
    loaded: LoadedColumns,
    history: History,
    roles: Roles,
    forecasts: list[Totals],
    season: int,
    fills_gaps: bool,
    threads: int,
) -> Iterator[Totals]:
    """Validate the history, and return an iterator over that of each level.

    `forecasts` has the bottom series and then each level. The steps are the distinct times of the
    whole history, and a node has each of them from its first row to its limit.
    """
    cutoffs = [name for name in history.keys if name == roles.cutoff]
    bottom_keys, *level_keys = ([*totals.nodes.labels, *cutoffs] for totals in forecasts)
    codes, index = times = loaded.labels[history.time]
    ticks, step_codes, ranks = np.unique(
        _convert_to_ticks(history.time, times), return_index=True, return_inverse=True
    )
    step_labels = {history.time: EncodedLabels(step_codes.astype(np.int32), index)}
    steps = Factorization(step_labels, ticks.size, ranks.astype(np.int32).take(codes))
    bottom = arrange_bottom_series(loaded, bottom_keys, steps, threads)
    levels = [bottom, *sum_levels(bottom, level_keys, threads)]

    scored = []
    limits = np.full(bottom.nodes.size, -np.inf)  # of each bottom series, over all its nodes
    for level, level_forecasts in zip(levels, forecasts, strict=True):
        scored.append(_find_scored_nodes(history, roles, level, level_forecasts))
        node_limits = np.full(level.nodes.size + 1, -np.inf)  # the index -1 sets the last
        node_limits[scored[-1].history_nodes] = scored[-1].limits
        limits = np.maximum(limits, node_limits.take(level.nodes.indices))
    _validate_times(bottom, ticks, limits, season)
    _validate_series(bottom, scored[0], ticks.searchsorted(limits, "right"), fills_gaps)
    return (_fill_gaps(*pair, ticks) for pair in zip(levels[1:], scored[1:], strict=True))


def _convert_to_ticks(name: Hashable, column: EncodedLabels) -> Floats:
    """Return the ticks of each code."""
    return convert_to_times(f"column {name!r}", column.index.get_labels()).ticks


def _find_scored_nodes(
    history: History, roles: Roles, past: Totals, forecasts: Totals
) -> _ScoredNodes:
    columns = forecasts.build_labels()
    nodes = factorize_rows(
        {name: columns[name] for name in past.nodes.labels}, forecasts.slots.size
    )
    limits = np.full(nodes.size, np.inf)
    if roles.cutoff is not None:
        cutoffs = columns[roles.cutoff]
        limits[:] = -np.inf
        np.maximum.at(
            limits, nodes.indices, _convert_to_ticks(roles.cutoff, cutoffs)[cutoffs.codes]
        )
    elif not history.ends_before_forecasts:
        times = columns[roles.time]
        is_predicted = ~np.isnan([forecasts.values[name] for name in roles.predictions]).all(axis=0)
        ticks = _convert_to_ticks(roles.time, times).take(times.codes[is_predicted])
        np.minimum.at(limits, nodes.indices[is_predicted], ticks)
        limits = np.where(limits == np.inf, -np.inf, np.nextafter(limits, -np.inf))

    history_nodes = np.zeros(nodes.size, np.int64)
    if nodes.labels:
        lookup = Lookup([column.decode() for column in nodes.labels.values()])
        matches = lookup.find_rows([column.decode() for column in past.nodes.labels.values()])
        matched = np.flatnonzero(matches >= 0)
        match_counts = np.bincount(matches[matched], minlength=nodes.size)
        if match_counts.max() > 1:
            raise InputError(
                "several labels match the forecasts' {key}: use one type for them in both tables",
                key=nodes.format_item(match_counts.argmax()),
            )
        history_nodes[:] = -1
        history_nodes[matches[matched]] = matched
    return _ScoredNodes(nodes, limits, history_nodes)


def _validate_times(bottom: Totals, ticks: Floats, limits: Floats, season: int) -> None:
    """Raise for a time that is absent from every series, and so is not among the steps."""
    starts = bottom.get_steps(bottom.find_rows(np.arange(bottom.nodes.size), 0))
    stops = np.maximum(starts, ticks.searchsorted(limits))
    changes = np.bincount(starts, minlength=ticks.size + 1)
    changes -= np.bincount(stops, minlength=ticks.size + 1)
    used_steps = np.flatnonzero((changes.cumsum()[: ticks.size - 1] > 0) & ~np.isnan(ticks[1:]))
    index = find_irregular_step(np.diff(ticks).take(used_steps), season)
    if index is not None:
        raise InputError(
            "no series has a row between {before} and {after}, unlike at other times: add each "
            "absent time, with 0 if nothing happened or with NaN if the value is unknown (with "
            "{gaps='zero'}, a row of one series is enough)",
            before=bottom.steps.format_item(used_steps[index]),
            after=bottom.steps.format_item(used_steps[index] + 1),
        )


def _validate_series(
    bottom: Totals, scored: _ScoredNodes, stops: Integers, fills_gaps: bool
) -> None:
    """Raise for an absent series or row. Only the steps before each series' `stops` are used."""
    series = np.arange(bottom.nodes.size)
    first_rows = bottom.find_rows(series, 0)
    starts = bottom.get_steps(first_rows)
    ends = bottom.get_steps(first_rows + bottom.count_rows() - 1) + 1
    is_forecast = np.isin(series, scored.history_nodes)
    is_absent = scored.history_nodes < 0
    if is_absent.all():
        raise InputError(
            "no series of the forecasts has a row; the first has {key}",
            key=scored.nodes.format_item(0),
        )
    if is_absent.any() and not fills_gaps:
        raise InputError(
            "the series with {key} has no rows (series without rows: {count:,}): add them, or if "
            "it is new, pass {gaps='zero'} to leave its scale undefined",
            key=scored.nodes.format_item(is_absent.argmax()),
            count=is_absent.sum(),
        )
    required_stops = np.where(is_forecast, stops, np.minimum(ends, stops))
    stop_rows = bottom.find_rows(series, required_stops)
    has_gap = stop_rows - first_rows < required_stops - starts
    if has_gap.any() and not fills_gaps:
        index = has_gap.argmax()
        absent_steps = np.setdiff1d(
            np.arange(starts[index], required_stops[index]),
            bottom.get_steps(slice(first_rows[index], stop_rows[index])),
        )
        raise InputError(
            "the series with {key} has no row for {step}, unlike other series: pass "
            "{gaps='zero'} if absent rows are 0, or add them, with NaN if the value is unknown",
            key=bottom.nodes.format_item(index),
            step=bottom.steps.format_item(absent_steps[0]),
        )
    is_skipped = ~is_forecast & (starts < stops) & (ends >= stops)
    if is_skipped.any():
        message = (
            f"no forecast covers {is_skipped.sum():,} series whose history has not ended, so they "
            "count in the scales of their nodes but not in the scored totals; the first has "
            f"{bottom.nodes.format_item(is_skipped.argmax())}"
        )
        warn_caller(UnscoredActualsWarning(message))


def _fill_gaps(past: Totals, scored: _ScoredNodes, ticks: Floats) -> Totals:
    """Put 0 in the absent rows of each scored node. A node without a history gets one NaN."""
    has_history = scored.history_nodes >= 0
    history_nodes = np.maximum(scored.history_nodes, 0)
    first_rows = past.find_rows(history_nodes, 0)
    starts = past.get_steps(first_rows)
    stops = np.maximum(ticks.searchsorted(scored.limits, "right"), starts + 1)
    stops = np.where(has_history, stops, starts + 1)
    row_counts = past.find_rows(history_nodes, stops) - first_rows
    if has_history.all() and (row_counts == stops - starts).all():
        return past

    ((name, sums),) = past.values.items()
    offsets = np.append(0, (stops - starts).cumsum())
    rows = _concatenate_ranges(first_rows, row_counts)
    filled_rows = past.get_steps(rows)
    filled_rows += (offsets[:-1] - starts).repeat(row_counts)
    values = np.zeros(offsets[-1])
    values[filled_rows] = sums.take(rows)
    values[offsets[:-1][~has_history]] = np.nan
    del rows, filled_rows
    first_slots = np.arange(scored.nodes.size) * past.steps.size + starts
    slots = _concatenate_ranges(first_slots, stops - starts)
    return Totals(scored.nodes, past.steps, slots, {name: values})


def _concatenate_ranges(starts: Integers, lengths: Integers) -> Integers:
    indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    indices += np.arange(indices.size)
    return indices
