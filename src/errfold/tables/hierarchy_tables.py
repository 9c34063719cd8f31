"""Reading the forecasts and the history of a hierarchy's bottom series."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from errfold.engine.chunking import split_regions
from errfold.errors import InputError
from errfold.history.chunks import Integers
from errfold.messages import Message
from errfold.metrics.plan import Plan, build_plan
from errfold.sources.validation import find_invalid_value
from errfold.tables.column_names import deduplicate_names
from errfold.tables.derived_keys import DerivedKey, TableWithDerivedKeys
from errfold.tables.keys import LoadedColumns, load_columns
from errfold.tables.node_totals import (
    Totals,
    arrange_bottom_series,
    factorize_rows,
    map_items,
    sum_levels,
)
from errfold.tables.preparation import History
from errfold.tables.roles import Roles
from errfold.tables.table import Table


def load_forecasts(table: Table, roles: Roles, plan: Plan, threads: int) -> LoadedColumns:
    """Load the scored rows, and validate them before a sum can hide a negative weight."""
    request = roles.build_request(allows_missing=False)
    for name in request.numbers:
        if name in request.labels:
            raise InputError("column {name!r} is added up, so it cannot be a label too", name=name)
    loaded = load_columns(
        table,
        deduplicate_names(*request.numbers),
        deduplicate_names(*request.labels),
        build_plan("mae", nan_policy="propagate"),
        threads,
    )
    number_roles = Roles.from_columns([roles.truth, *roles.predictions], [])
    weights = {role: name for role, name in roles.weights.items() if role == "sample_weight"}
    batch = number_roles._replace(weights=weights).build_batch(loaded.numbers)
    value_plan = build_plan("mae", nan_policy=plan.nan_policy)
    if error := find_invalid_value(value_plan, batch, split_regions(batch)):
        raise error
    _validate_times(loaded, roles.time, roles.cutoff)
    return loaded


def load_history(
    history: History, by: Sequence[Hashable], cutoff: Hashable, threads: int
) -> LoadedColumns:
    """Load the history, with those keys of `by` that it has and that may describe series."""
    if history.time is None:
        raise InputError("a history is added up by time: name its time column with {time=}")
    labels = deduplicate_names(*history.keys, history.time)
    for key in by:
        sources = list_source_columns(key)
        if all(map(history.table.has_column, sources)) and {*sources} - {history.time, cutoff}:
            labels = deduplicate_names(*labels, key)
    table = history.table
    if any(isinstance(key, DerivedKey) for key in labels):
        table = TableWithDerivedKeys(table, {})
    plan = build_plan("mae", nan_policy="omit")
    loaded = load_columns(table, [history.truth], labels, plan, threads)
    _validate_times(loaded, history.time)
    return loaded


def list_source_columns(key: Hashable) -> list[Hashable]:
    return [*key.get_sources().columns] if isinstance(key, DerivedKey) else [key]


def _validate_times(loaded: LoadedColumns, *names: Hashable) -> None:
    for name in deduplicate_names(*names):
        codes = loaded.labels[name].codes
        if not codes.all():
            raise InputError(
                "column {name!r} is empty in data row {row}", name=name, row=codes.argmin() + 1
            )


def divides_series(
    name: Hashable, keys: list[Hashable], times: list[Hashable], tables: list[LoadedColumns]
) -> bool:
    """Return whether the `by` column `name` divides the series, and with them their history.

    Otherwise it only divides each series' forecasts, as a horizon or a model's name does.
    """
    if name in keys:
        return True
    if all(_is_determined(name, times, loaded) for loaded in tables if name in loaded.labels):
        return False
    forecasts = tables[0]
    if _is_determined(name, keys, forecasts):
        return True
    others = [label for label in forecasts.labels if label != name]
    if not _is_determined(name, others, forecasts):  # it is needed to identify the rows
        return name in tables[-1].labels
    if _is_determined(name, [label for label in others if label not in keys], forecasts):
        return False
    raise InputError(
        "the {by} key {name!r} varies both within a series and between the series of one time, so "
        "a total has no single value of it: group by a property of the series or of the time, or "
        "score the bottom series without a hierarchy",
        name=name,
    )


def _is_determined(name: Hashable, keys: list[Hashable], loaded: LoadedColumns) -> bool:
    codes = loaded.labels[name].codes
    columns = {key: loaded.labels[key] for key in keys if key in loaded.labels}
    return map_items(factorize_rows(columns, codes.size), codes) is not None


def sum_forecasts(
    loaded: LoadedColumns,
    keys: list[Hashable],
    levels: list[list[Hashable]],
    cutoff: Hashable,
    member: Hashable,
    fills_gaps: bool,
    threads: int,
) -> list[Totals]:
    """Return the bottom series and then each level. All the labels but `keys` form the steps."""
    step_columns = {name: column for name, column in loaded.labels.items() if name not in keys}
    steps = factorize_rows(step_columns, next(iter(loaded.numbers.values())).size)
    bottom = arrange_bottom_series(loaded, keys, steps, threads)
    validate = functools.partial(_validate_children, cutoff, member, fills_gaps)
    return [bottom, *sum_levels(bottom, levels, threads, validate)]


def _validate_children(
    cutoff: Hashable,
    member: Hashable,
    fills_gaps: bool,
    children: Totals,
    totals: Totals,
    parents: Integers,
) -> None:
    """Raise if a child lacks a row of its parent. With `fills_gaps`, it may lack whole cutoffs."""
    is_incomplete = children.count_rows() < totals.count_rows().take(parents)
    if not is_incomplete.any():
        return
    steps = children.steps
    cutoffs = np.zeros(steps.size, np.int64) if cutoff is None else steps.labels[cutoff].codes
    cutoff_count = int(cutoffs.max()) + 1

    def count_rows_by_cutoff(level: Totals) -> tuple[Integers, Integers]:
        nodes, row_steps = np.divmod(level.slots, steps.size)
        return np.unique(nodes * cutoff_count + cutoffs.take(row_steps), return_counts=True)

    child_keys, child_counts = count_rows_by_cutoff(children)
    parent_keys, parent_counts = count_rows_by_cutoff(totals)
    nodes, node_cutoffs = np.divmod(child_keys, cutoff_count)
    parent_indices = parent_keys.searchsorted(parents.take(nodes) * cutoff_count + node_cutoffs)
    is_partial = child_counts < parent_counts.take(parent_indices)
    if fills_gaps and not is_partial.any():
        return

    child = nodes[is_partial.argmax()] if is_partial.any() else is_incomplete.argmax()
    child_steps = children.list_node_steps(child)
    absent_steps = np.setdiff1d(totals.list_node_steps(parents[child]), child_steps)
    advice = Message("if it was not yet or no longer active at that cutoff, pass {gaps='zero'}")
    if is_partial.any():
        absent_steps = absent_steps[np.isin(cutoffs[absent_steps], cutoffs[child_steps])]
        advice = Message("all the series of a total must be forecast for the same times")
        other_labels = {name: column for name, column in steps.labels.items() if name != member}
        ensembles = factorize_rows(other_labels, steps.size).indices
        if ensembles[absent_steps[0]] in ensembles[child_steps]:
            advice = Message(
                "ensembles are added up member by member, so each series needs the same sample "
                "ids in the {member} column"
            )
    raise InputError(
        "the series with {child} has no row for {step}, unlike others in the total of "
        "{parent}, which would be too small: {advice}",
        child=children.nodes.format_item(child),
        step=steps.format_item(absent_steps[0]),
        parent=totals.nodes.format_item(parents[child]) or "all series",
        advice=advice,
    )
