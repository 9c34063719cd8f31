"""Inferring the time column, and validating that a history precedes the forecasts."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from errfold.errors import (
    InputError,
    UncutHistoryWarning,
    UnusedCutoffWarning,
    create_unknown_name_error,
    warn_caller,
)
from errfold.grouping.groups import GroupIndex
from errfold.grouping.index import decode_labels
from errfold.metrics.plan import build_plan
from errfold.sources.label_columns import read_labels
from errfold.tables.column_names import ColumnNames, Tables, deduplicate_names
from errfold.tables.derived_keys import collect_sources
from errfold.tables.keys import load_columns
from errfold.tables.table import ColumnRequest, Table, slice_rows

_SAMPLE_ROWS = 200
_DECIMAL_FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")


def find_call_time(
    tables: Tables, names: ColumnNames, needs_history: bool, needs_keys: bool
) -> Hashable:
    """Return the time column that orders the history, or else the one on which rows match."""
    forecasts, actuals, train = tables
    if names.time is not None:
        if not any(table and table.has_column(names.time) for table in tables):
            raise create_unknown_name_error(
                "column", names.time, (train or actuals or forecasts).names
            )
        return names.time
    history = (train or actuals) if needs_history else None
    time = _find_default_time(history, names, forecasts) if history else None
    if time is None and needs_keys:
        return _find_default_time(actuals or forecasts, names, forecasts)
    return time


def find_forecast_time(tables: Tables, names: ColumnNames, is_required: bool) -> Hashable:
    """Return the scored rows' time column. Unless it `is_required`, an ambiguous one is None."""
    if names.ignores_time:
        return None
    if is_in_scored_tables(tables, names.time):
        return names.time
    candidates = _list_time_candidates(tables.forecasts, names, tables.forecasts)
    if len(candidates) > 1 and not is_required:
        return None
    return _select_time(candidates)


def is_in_scored_tables(tables: Tables, name: Hashable) -> bool:
    scored = (tables.forecasts, tables.actuals)
    return name is not None and any(table and table.has_column(name) for table in scored)


def validate_uncut_history(
    history: Table, tables: Tables, names: ColumnNames, is_time_given: bool, threads: int
) -> None:
    """Raise unless a history that cannot be cut by time may be taken to precede the forecasts."""
    forecast_times = _list_time_candidates(tables.forecasts, names, tables.forecasts)
    if names.time is not None and history.has_column(names.time):
        problem = f"the history has the time column {names.time!r}, but the forecasts do not"
        if is_time_given:  # the caller has named a column of the history alone
            if forecast_times:
                message = f"{problem} (they have {forecast_times[0]!r}), so all of it is used"
                warn_caller(UncutHistoryWarning(message))
            return
    elif history.has_dated_index or (tables.forecasts.has_dated_index and not forecast_times):
        problem = "a frame's index holds times, but has no name"
    elif names.time is not None or forecast_times:
        time = forecast_times[0] if names.time is None else names.time
        problem = f"the forecasts have the time column {time!r}, but the history does not"
    elif (name := _find_shared_column(history, tables, names, threads)) is not None:
        problem = f"the history and the forecasts share the column {name!r}, which may be the time"
    else:
        return
    validate_history_has_rows(history, names.truth)
    raise InputError(
        "{problem}, so the history may include the scored rows: give both tables the same time "
        "column and name it with {time=}, or pass {time=False} if the history ends before the "
        "forecasts begin",
        problem=problem,
    )


def warn_of_unused_cutoffs(forecasts: Table, names: ColumnNames, time: Hashable) -> None:
    """Warn of an unused column that has "cutoff" in its name, or holds dates beside `time`."""
    named = [name for name in forecasts.names if "cutoff" in str(name).casefold()]
    used = [time, *names.labels, *names.on, *names.predictions, *names.weights.values()]
    used += [names.truth, names.cluster, *collect_sources(names.by).labels]
    candidates = named if time is None else [*named, *list_date_columns(forecasts, names)]
    if unused := _exclude_columns(forecasts, candidates, deduplicate_names(*used)):
        message = (
            f"the column {unused[0]!r} is not used: if it holds the forecasts' cutoffs, on which "
            "scales and tests depend, name it as the cutoff; otherwise drop it"
        )
        warn_caller(UnusedCutoffWarning(message))


def validate_history_has_rows(history: Table, truth: Hashable) -> None:
    """Raise if `history` is empty, so that no time column can be detected. It consumes a stream."""
    for chunk in history.iter_chunks(ColumnRequest([truth], allows_missing=True)):
        if len(chunk[truth]):
            return
    raise InputError("the history has no rows")


def list_date_columns(table: Table, names: ColumnNames) -> list[Hashable]:
    """Return the columns of dates that do not name a series, a cutoff or a model."""
    used = deduplicate_names(
        names.truth, *(names.series or names.labels), names.cutoff, names.model
    )
    return _exclude_columns(table, table.list_date_columns(), used)


def _find_default_time(table: Table, names: ColumnNames, forecasts: Table) -> Hashable:
    return _select_time(_list_time_candidates(table, names, forecasts))


def _select_time(candidates: Sequence[Hashable]) -> Hashable:
    if len(candidates) > 1:
        column_list = ", ".join(map(repr, candidates))
        raise InputError(
            "several columns could be the time ({column_list}): name one with {time=}",
            column_list=column_list,
        )
    return candidates[0] if candidates else None


def _list_time_candidates(table: Table, names: ColumnNames, forecasts: Table) -> list[Hashable]:
    """Return the table's one column of dates, or else `ds`, or else all its columns of dates."""
    dates = list_date_columns(table, names)
    if not table.has_column("ds") or "ds" in names.series:
        return dates
    # A date that the forecasts lack, such as that of a product's launch, ranks below a shared ds.
    if len(dates) == 1 and (forecasts.has_column(dates[0]) or not forecasts.has_column("ds")):
        return dates
    return ["ds"]


def _exclude_columns(
    table: Table, columns: Sequence[Hashable], excluded: Sequence[Hashable]
) -> list[Hashable]:
    present = [name for name in excluded if table.has_column(name)]
    return [
        name for name in columns if not any(table.are_same_column(name, other) for other in present)
    ]


def _find_shared_column(
    history: Table, tables: Tables, names: ColumnNames, threads: int
) -> Hashable:
    """Return a column of integers, dates or text in both tables that could be their time."""
    shared = [name for name in dict.fromkeys(history.names) if is_in_scored_tables(tables, name)]
    used = [names.truth, *names.predictions, *names.weights.values(), *names.keys]
    candidates = _exclude_columns(
        history, shared, deduplicate_names(*used, names.model, names.quantile, names.member)
    )
    labels = deduplicate_names(*names.labels, *names.on, names.cluster)
    unused = _exclude_columns(history, candidates, labels)
    for name in candidates:
        if not _holds_discrete_values(history, name):
            continue
        # A label that the call uses, as in by="week", is still a time if it varies within a series.
        if name in unused or _varies_within_series(history, names, name, threads):
            return name
    return None


def _holds_discrete_values(table: Table, name: Hashable) -> bool:
    column = table.head([name]).get(name, [])
    try:
        labels = decode_labels(read_labels("", slice_rows(column, slice(0, _SAMPLE_ROWS))))
    except ValueError:  # such as a column of lists
        return False
    if table.is_text(name):
        return not any(_DECIMAL_FRACTION.fullmatch(str(text)) for text in labels.to_plain())
    return labels.values.dtype.kind not in "bf"


def _varies_within_series(history: Table, names: ColumnNames, name: Hashable, threads: int) -> bool:
    if not history.is_rereadable:
        return True
    lenient_plan = build_plan("mae", nan_policy="propagate")
    columns = load_columns(
        history, [names.truth], [*names.keys, name], lenient_plan, threads
    ).labels
    codes = [column.codes for column in columns.values()]
    series_count = 1
    if names.keys:
        series_count = np.unique(GroupIndex(len(codes) - 1).combine(codes[:-1])).size
    return bool(np.unique(GroupIndex(len(codes)).combine(codes)).size > series_count)
