"""Opening the tables of a call, assigning roles to their columns, and joining their rows."""

import contextlib
from collections.abc import Hashable, Iterator
from itertools import filterfalse
from typing import Literal, NamedTuple

from errfold.errors import InputError
from errfold.grouping.groups import Grouping
from errfold.messages import Message
from errfold.metrics.plan import Plan
from errfold.tables.column_names import ColumnNames, Tables, deduplicate_names
from errfold.tables.derived_keys import TableWithDerivedKeys, collect_sources, get_key_names
from errfold.tables.frame_tables import CachedTable
from errfold.tables.joined_table import JoinedTable
from errfold.tables.key_resolution import may_be_derived, resolve_keys
from errfold.tables.model_resolution import resolve_models
from errfold.tables.observer import TableObserver
from errfold.tables.omitted_labels import validate_repeated_labels
from errfold.tables.opening import open_table
from errfold.tables.roles import Roles
from errfold.tables.table import ColumnRequest, ReadOptions, Table
from errfold.tables.text_dates import convert_text_dates
from errfold.tables.time_columns import (
    find_call_time,
    find_forecast_time,
    is_in_scored_tables,
    list_date_columns,
    validate_history_has_rows,
    validate_uncut_history,
    warn_of_unused_cutoffs,
)

# What the jackknife leaves out: the times, or by default the series, the cutoffs or both.
Clustering = Literal["time", "default"]


class History(NamedTuple):
    table: Table
    truth: Hashable
    keys: list[Hashable]  # the columns that name a series; the cutoff too, if the history has it
    time: Hashable
    ends_before_forecasts: bool  # otherwise it is cut, without cutoffs, at the first scored time


class PreparedTables(NamedTuple):
    table: Table  # with the truth, and a column for each model
    roles: Roles
    history: History | None
    time: Hashable  # the column that orders the jackknife's clusters, if there is one
    joined_table: JoinedTable | None


def prepare_tables(
    source: object,
    actuals: object,
    train: object,
    names: ColumnNames,
    plan: Plan,
    options: ReadOptions,
    needs_history: bool,
    clustering: Clustering | None,
    keeps_cutoffs: bool,
    needs_times: bool = False,
    observer: TableObserver | None = None,
) -> PreparedTables:
    tables, names = _open_tables(
        source, actuals, train if needs_history else None, names, plan, options
    )
    is_time_given = names.time is not None
    needs_keys = (actuals is not None or names.is_long) and not names.on
    names = names._replace(by=resolve_keys(tables, names))
    if observer:
        names = names._replace(by=[*names.by, *observer.list_extra_keys(tables, names)])
    sources = collect_sources(names.by)
    names = names._replace(time=find_call_time(tables, names, needs_history, needs_keys))
    would_use_cutoffs = needs_history or (clustering == "default" and names.cluster is None)
    if would_use_cutoffs and names.cutoff is None:
        warn_of_unused_cutoffs(tables.forecasts, names, find_forecast_time(tables, names, False))
    if clustering == "default" and names.cutoff is None:
        clustering = None if names.series else "time"
    # Scales end at the cutoffs, and the jackknife's blocks of cutoffs depend on the horizon.
    keeps_cutoffs = keeps_cutoffs and names.cutoff is not None
    needs_cutoff = bool(plan.scaled) or clustering == "default" or keeps_cutoffs or needs_times
    time = None
    if needs_cutoff or clustering == "time":
        time_names = names._replace(ignores_time=False) if needs_times else names
        time = find_forecast_time(tables, time_names, clustering is not None or needs_times)
    cluster_time = None
    if clustering == "time":
        cluster_time = names.cutoff if time is None else time
        if cluster_time in names.labels:
            cluster_time = None
    times = [
        time,
        names.time if needs_history else None,
        names.cutoff if needs_cutoff or clustering == "time" else None,
        *sources.labels,
    ]
    keys = [*names.on, names.time, names.cutoff] if actuals is not None or names.is_long else []
    tables = convert_text_dates(tables, times, keys, options.time_format)
    if tables.actuals and not tables.actuals.is_rereadable:
        tables = tables._replace(actuals=_cache_stream(tables.actuals, names, time))

    history = None
    if needs_history:
        history = _build_history(tables, names, plan, is_time_given, options.threads)
    if plan.scaled and time is not None and not (tables.forecasts.is_rereadable or names.is_long):
        # The search for repeated forecasts may read them again.
        tables = tables._replace(forecasts=_cache_stream(tables.forecasts, names, time))
    cutoff = names.cutoff if needs_cutoff else None
    labels = deduplicate_names(*names.by, *names.series, cutoff, names.cluster)

    def get_label_indices(columns: list[Hashable]) -> tuple[int, ...]:
        return tuple(map(labels.index, columns))

    grouping = Grouping(
        get_label_indices(names.by),
        get_label_indices(names.series),
        get_label_indices(deduplicate_names(cutoff)),
        get_key_names(labels),
        get_label_indices(deduplicate_names(names.cluster)),
    )
    roles = Roles(
        names.truth, names.models, names.weights, labels, grouping, time if needs_cutoff else None
    )
    # The time and the sources of derived keys are carried through a join or a pivot too.
    carried = ColumnRequest(
        deduplicate_names(names.truth, *names.weights.values(), *sources.numbers),
        deduplicate_names(
            *names.labels, cutoff, names.cluster, cluster_time, *sources.labels, roles.time
        ),
    )
    table, roles = _pivot_and_join(
        tables.forecasts, tables.actuals, roles, carried, names, plan, options.threads
    )
    joined_table = table if isinstance(table, JoinedTable) else None
    if sources.columns:
        table = TableWithDerivedKeys(table, {names.truth: roles.truth})
    if observer:
        table, roles, cluster_time = observer.attach(table, roles, cluster_time)
    return PreparedTables(table, roles, history, cluster_time, joined_table)


def _open_tables(
    source: object,
    actuals: object,
    train: object,
    names: ColumnNames,
    plan: Plan,
    options: ReadOptions,
) -> tuple[Tables, ColumnNames]:
    """Open the tables, and find the cutoff column."""
    required = deduplicate_names(*names.on, names.model, names.quantile, names.member, names.cutoff)
    if actuals is None:
        labels = [*filterfalse(may_be_derived, names.by), *names.series, names.cluster]
        required = deduplicate_names(names.truth, *names.weights.values(), *labels, *required)
    forecasts = open_table(source, required, options, optional_columns=names.predictions)
    if not names.is_long:
        reserved = deduplicate_names(
            *required, names.truth, *names.weights.values(), *names.labels, names.time
        )
        names = names._replace(models=resolve_models(forecasts, names.models, reserved, plan))
    forecasts.validate_columns(names.predictions)
    validate_repeated_labels(forecasts, names.series)
    if actuals is None and any(
        forecasts.are_same_column(names.truth, name) for name in names.predictions
    ):
        raise InputError(
            "{y_pred} names the column of true values, {truth!r}: if the truth is in another "
            "table, pass that as {actuals=}",
            truth=names.truth,
        )
    if names.cutoff is None:
        names = names._replace(cutoff=_find_default_cutoff(forecasts, names))
    actuals_table = None
    if actuals is not None:
        required = [names.truth] if names.is_long else [names.truth, *names.on]
        with prefix_errors("{actuals}"):
            actuals_table = open_table(actuals, required, options)
    train_table = None
    if train is not None:
        keys = [name for name in names.keys if names.series or not may_be_derived(name)]
        with prefix_errors("{train}"):
            train_table = open_table(train, [names.truth, *keys], options)
    return Tables(forecasts, actuals_table, train_table), names


def _find_default_cutoff(forecasts: Table, names: ColumnNames) -> Hashable:
    """Return the column named cutoff, in any case. A name in `by` or `series` has priority."""
    for name in [*names.labels, "cutoff", *forecasts.names]:
        if str(name).casefold() == "cutoff" and forecasts.has_column(name):
            return name
    return None


def _cache_stream(table: Table, names: ColumnNames, time: Hashable) -> Table:
    """Cache the columns of a stream that the call uses, since it reads them twice."""
    sources = collect_sources(names.by)
    numbers = deduplicate_names(
        names.truth, *names.predictions, *names.weights.values(), *sources.numbers
    )
    labels = deduplicate_names(
        *names.on, *names.labels, *sources.labels, names.time, time, names.cutoff, names.cluster
    )
    return CachedTable(
        table,
        ColumnRequest([*filter(table.has_column, numbers)], [*filter(table.has_column, labels)]),
    )


def _pivot_and_join(
    table: Table,
    actuals: Table | None,
    roles: Roles,
    request: ColumnRequest,
    names: ColumnNames,
    plan: Plan,
    threads: int,
) -> tuple[Table, Roles]:
    """Pivot a long table to a column for each model, and join the forecasts to their actuals.

    `request` has the columns that all models share, starting with the truth.
    """
    if actuals is None and not names.is_long:
        if names.on:
            raise InputError(
                "{on} names the join keys, so it needs {actuals=}, {model=}, {quantile=} or "
                "{member=}"
            )
        return table, roles
    on = names.on or _get_default_join_keys(table, actuals, names)
    # The actuals supply the truth, and any other column that the forecasts lack.
    numbers = request.numbers if actuals is None else request.numbers[1:]
    labels = request.labels
    forecast_columns = ColumnRequest(
        [*filter(table.has_column, numbers)],
        deduplicate_names(*filter(table.has_column, labels), *on),
    )
    table.validate_columns(forecast_columns.columns)
    if names.is_long:
        from errfold.tables.long_tables import LongColumns, PivotedTable, select_join_keys

        keys = deduplicate_names(
            *on, *filter(table.has_column, deduplicate_names(names.cutoff, *names.labels))
        )
        long_columns = LongColumns(
            names.predictions[0], names.model, names.quantile, names.member, names.by
        )
        table = PivotedTable(
            table, long_columns, keys, forecast_columns, plan, threads, has_truth=actuals is None
        )
        roles = roles._replace(models=table.models)
        if actuals is not None and names.on:
            on = select_join_keys(on, actuals, names.time)
    if actuals is not None:
        actual_columns = ColumnRequest(
            [names.truth, *(name for name in numbers if name not in forecast_columns.numbers)],
            [name for name in labels if name not in forecast_columns.labels],
        )
        with prefix_errors("{actuals}"):
            actuals.validate_columns([*actual_columns.columns, *on])
        table = JoinedTable(table, actuals, actual_columns, on, names.time, plan, threads)
        roles = roles._replace(truth=table.truth)
    return table, roles


def _get_default_join_keys(
    table: Table, actuals: Table | None, names: ColumnNames
) -> list[Hashable]:
    on = deduplicate_names(*(name for name in names.series if name != names.cutoff), names.time)
    if actuals is None:
        return [*filter(table.has_column, on)]
    if not on:
        raise InputError("{actuals} needs {on=}, or {series=} and {time=}, as the join keys")
    if names.cutoff is not None and actuals.has_column(names.cutoff):
        return deduplicate_names(*on, names.cutoff)
    return on


def _build_history(
    tables: Tables, names: ColumnNames, plan: Plan, is_time_given: bool, threads: int
) -> History:
    table = tables.train or tables.actuals
    cutoff = names.cutoff
    time = names.time if table and names.time is not None and table.has_column(names.time) else None
    if table is None or (tables.train is None and (time is None or names.ignores_time)):
        if table is None:
            alternative = Message("{actuals=} with a time")
        else:
            alternative = Message("{time=}, to cut the actuals at")
        raise InputError(
            "{metric} needs {train=}, a table of the history, or {alternative}",
            metric=plan.scaled[0],
            alternative=alternative,
        )
    has_cutoff = cutoff is not None and table.has_column(cutoff)
    with prefix_errors("{train}" if tables.train else "{actuals}, as the history"):
        table.validate_columns(names.keys)
        if time is None and is_time_given and list_date_columns(table, names):
            table.validate_columns([names.time])
        if cutoff is not None and time is None and not has_cutoff and not names.ignores_time:
            validate_history_has_rows(table, names.truth)
            raise InputError(
                "the forecasts have cutoffs in column {cutoff!r}, but the history has neither that "
                "column nor a time to cut it at: name its time column with {time=}",
                cutoff=cutoff,
            )
    has_shared_time = is_in_scored_tables(tables, time) and not names.ignores_time
    if cutoff is None and not has_shared_time and not names.ignores_time:
        validate_uncut_history(table, tables, names, is_time_given, threads)
    keys = [*names.keys, cutoff] if has_cutoff else names.keys
    if not table.is_rereadable:  # it may have to be sorted, or searched for a gap
        table = CachedTable(
            table, ColumnRequest([names.truth], deduplicate_names(*keys, time), allows_missing=True)
        )
    return History(table, names.truth, keys, time, not has_shared_time)


@contextlib.contextmanager
def prefix_errors(template: str, **values: object) -> Iterator[None]:
    """Prefix errors with a `Message` template that names the table."""
    try:
        yield
    except ValueError as error:
        prefix = Message(template, **values)
        raise InputError("{prefix}: {error}", prefix=prefix, error=error) from None
