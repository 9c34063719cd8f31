"""Resolving the items of `by` to columns or derived keys. A column of the same name wins."""

from collections.abc import Hashable

from errfold.errors import InputError, create_unknown_name_error
from errfold.grouping.time_parts import TIME_PARTS
from errfold.sources.bins import Binner, Bins
from errfold.tables.column_names import ColumnNames, Tables
from errfold.tables.derived_keys import BinnedKey, Horizon, TimePart
from errfold.tables.time_columns import find_forecast_time, is_in_scored_tables

_HORIZON = "horizon"


def may_be_derived(key: Hashable) -> bool:
    """Return whether `key` can be valid although no table has a column of that name."""
    return isinstance(key, Bins) or (isinstance(key, str) and (key == _HORIZON or "." in key))


def resolve_keys(tables: Tables, names: ColumnNames) -> list[Hashable]:
    """Return `names.by`, with a `DerivedKey` for each item that is not a column."""
    plain_names = names._replace(by=[key for key in names.by if not may_be_derived(key)])
    return [
        _resolve_key(key, tables, plain_names) if may_be_derived(key) else key for key in names.by
    ]


def _resolve_key(key: Hashable, tables: Tables, names: ColumnNames) -> Hashable:
    if isinstance(key, Bins):
        return _resolve_bins(key, tables, names)
    for table in (tables.forecasts, tables.actuals):
        if table and table.has_column(key):
            table.validate_columns([key])
            return key
    if key == _HORIZON:
        return _resolve_horizon(tables, names)
    source, _, part = str(key).rpartition(".")
    if source != _HORIZON and not is_in_scored_tables(tables, source or None):
        tables.forecasts.validate_columns([key])  # raises, and suggests similar names
    if part not in TIME_PARTS:
        error = create_unknown_name_error("part of a time", part, TIME_PARTS)
        raise InputError("{by} names {key!r}, which is no column: {error}", key=key, error=error)
    return TimePart(key, _resolve_key(source, tables, names), part)


def _resolve_bins(bins: Bins, tables: Tables, names: ColumnNames) -> BinnedKey:
    column = bins.values
    if not isinstance(column, Hashable) or hasattr(column, "shape"):
        raise TypeError(f"in a table, Bins takes a column's name, got {type(column).__name__}")
    if names.is_long and column in names.predictions and column != names.truth:
        raise InputError(
            "cannot bin {column!r}: in a long table it differs between models, which share groups",
            column=column,
        )
    return BinnedKey(column, _resolve_key(column, tables, names), Binner(bins.edges))


def _resolve_horizon(tables: Tables, names: ColumnNames) -> Horizon:
    time = None if names.cutoff is None else find_forecast_time(tables, names, is_required=True)
    if time is None:
        raise InputError(
            "the table has no column 'horizon', and computing it as the time less the cutoff "
            "needs both columns: name them with {time=} and {cutoff=}"
        )
    return Horizon(_HORIZON, time, names.cutoff)
