"""`evaluate_hierarchy`: the totals of each level, scored as `evaluate_table` scores series."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, Literal

import numpy as np

from errfold.engine.job import CallOptions
from errfold.errors import InputError, call_with_prefix, create_unknown_name_error
from errfold.grouping.index import decode_labels
from errfold.grouping.values import Labels, to_object_array
from errfold.history.seasons import Seasons
from errfold.messages import Hint, Parameter
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Metrics, NanPolicy, Plan, build_plan
from errfold.output.frames import get_key_names
from errfold.runtime.threads import resolve_thread_count
from errfold.sources.bins import Bins
from errfold.tables import hierarchy_tables as tables
from errfold.tables.column_names import ColumnNames, deduplicate_names
from errfold.tables.derived_keys import DerivedKey
from errfold.tables.derived_table import DerivedTable
from errfold.tables.keys import LoadedColumns
from errfold.tables.node_histories import sum_history
from errfold.tables.node_totals import Totals
from errfold.tables.preparation import PreparedTables, prefix_errors, prepare_tables
from errfold.tables.result_table import ResultTable
from errfold.tables.table import Alias, ReadOptions, Table
from errfold.tables.table_call import (
    TableArguments,
    build_column_names,
    score_table,
    validate_arguments,
)

TOTAL = "total"
_LEVEL = "level"
_ROOT = Alias(_LEVEL)  # the series column of the grand total
_LEVELS = Hint(python="levels", command="--hierarchy")
_QUANTILES_MESSAGE = (
    "{source} gives quantiles, and a sum of quantiles is not a quantile of the total: score point "
    "predictions or ensembles, or score forecasts of the totals as a plain table"
)


def evaluate_hierarchy(
    source: object,
    y_true: Hashable,
    y_pred: object,
    metrics: Metrics = None,
    *,
    levels: Iterable[Hashable | Iterable[Hashable]],
    trim_leading_zeros: bool = False,
    gaps: Literal["raise", "zero"] = "raise",
    nan_policy: NanPolicy = "raise",
    max_indices: int | None = DEFAULT_MAX_INDICES,
    threads: int | None = None,
    progress: bool = False,
    confidence: float | None = None,
    baseline: object = None,
    **options: object,
) -> Any:
    """Score the totals at each level of a hierarchy, with a row for each level, group and model.

    Args:
        source, y_true, y_pred, metrics: As in `evaluate_table`, with rows of the bottom series.
        levels: For each level, the columns that name its nodes. `[]` is the grand total.
        trim_leading_zeros: Start each node's history at its first non-zero value, as M5 does.
        gaps: "zero" states that absent rows of the history are 0 at every level, and that a series
            may be absent from whole cutoffs or have no history.
        nan_policy, max_indices, threads, progress: As in `evaluate_table`.
        confidence, baseline: As in `evaluate_table`.
        options: The other options of `evaluate_table`, except `quantile`, `scale`, `horizon` and
            `lag_points`. `series` is needed only if `levels` do not identify the bottom series.

    >>> import polars as pl
    >>> import errfold as ef
    >>> table = pl.DataFrame({"item": ["tea", "jam"], "y": [5, 1], "lgbm": [3, 3]})
    >>> ef.evaluate_hierarchy(table, "y", "lgbm", "mae", levels=[[], ["item"]]).rows()
    [('total', 'lgbm', 1, 0, 0.0), ('item', 'lgbm', 2, 0, 2.0)]
    """
    plan = build_plan(metrics, None, nan_policy, max_indices)
    call = CallOptions(resolve_thread_count(threads), progress, confidence, baseline)
    arguments = TableArguments(source, y_true, y_pred, gaps=gaps, **options)  # type: ignore[arg-type]
    return score_hierarchy(plan, call, arguments, levels, trim_leading_zeros).to_frame()


def score_hierarchy(
    plan: Plan,
    options: CallOptions,
    arguments: TableArguments,
    levels: Iterable[Hashable | Iterable[Hashable]],
    trims_leading_zeros: bool,
) -> ResultTable:
    names, threads = build_column_names(arguments), options.threads
    _validate_options(names, arguments)
    fills_gaps = arguments.gaps == "zero"
    arguments = dataclasses.replace(arguments, gaps="ignore")  # the totals have no gaps
    validate_arguments(names, arguments)
    keys_by_level = _parse_levels(levels)

    # 1. Read the bottom series.
    bottom_keys = deduplicate_names(*names.series, *itertools.chain(*keys_by_level.values()))
    reading = ReadOptions(arguments.encoding, arguments.decimal, threads, arguments.time_format)
    prepared = _prepare_bottom_series(plan, arguments, names, bottom_keys, reading)
    table, roles, history = prepared.table, prepared.roles, prepared.history
    by = {roles.labels[index]: roles.grouping.names[index] for index in roles.grouping.by}
    by = {key: name for key, name in by.items() if key not in (names.model, names.member)}
    plan.validate_key_names([by[key] for key in by if isinstance(key, DerivedKey)], True)
    loaded = [tables.load_forecasts(table, roles, plan, threads)]
    if prepared.joined_table:
        prepared.joined_table.warn_unscored_actuals()
    if history:
        with prefix_errors("{train}"):
            loaded.append(tables.load_history(history, [*by], roles.cutoff, threads))
    reading.decimal_marks.validate()

    # 2. Add them up, within each `by` group of series.
    times = deduplicate_names(roles.time, roles.cutoff, history and history.time)
    series_by = [key for key in by if tables.divides_series(key, bottom_keys, times, loaded)]
    aliases = {key: Alias(name) if isinstance(key, DerivedKey) else key for key, name in by.items()}
    loaded = [_rename_labels(columns, aliases) for columns in loaded]
    bottom_keys = deduplicate_names(*bottom_keys, *map(aliases.get, series_by))
    node_keys = [
        deduplicate_names(*keys, *map(aliases.get, series_by)) for keys in keys_by_level.values()
    ]
    forecasts = tables.sum_forecasts(
        loaded[0], bottom_keys, node_keys, roles.cutoff, names.member, fills_gaps, threads
    )
    if history:
        season = int(Seasons(arguments.season, 0).get_lengths([], 1)[0])
        with prefix_errors("{train}"):
            for key in series_by:
                history.table.validate_columns(tables.list_source_columns(key))
            history_totals = sum_history(
                loaded.pop(), history, roles, forecasts, season, fills_gaps, threads
            )

    # 3. Score each level's nodes as series.
    time = history.time if history else roles.time
    truth = roles.truth if names.truth in roles.predictions else names.truth
    columns = iter(aliases.values())
    arguments = dataclasses.replace(
        arguments,
        by=[key if _bins_totals(key, names) else next(columns) for key in names.by],
        y_true=truth,
        y_pred={model.name: [*model.distribution_columns] or model.point for model in roles.models},
        actuals=None,
        train=None,
        on=None,
        time=False if names.ignores_time else time,
        cutoff=roles.cutoff,
        season=arguments.season if history else 1,
        time_format=None,
    )
    results = {}
    for index, (level, keys) in enumerate(zip(keys_by_level, node_keys, strict=True), 1):
        source = _open_totals(table, forecasts[index], truth)
        arguments = dataclasses.replace(arguments, source=source, series=keys or _ROOT)
        if history:
            totals = next(history_totals)
            if trims_leading_zeros:
                totals = totals.mask_leading_zeros(history.truth)
            train = _open_totals(history.table, totals, truth)
            arguments = dataclasses.replace(arguments, train=train)
        score = functools.partial(score_table, plan, options, arguments)
        results[level], _ = call_with_prefix(f"the totals of level {level!r}: ", score)
    return _concatenate_results(results)


def _validate_options(names: ColumnNames, arguments: TableArguments) -> None:
    if arguments.gaps == "ignore":
        raise InputError(
            "{gaps='ignore'} does not apply to a hierarchy, since a total cannot skip a row: if "
            "absent rows are 0, pass {gaps='zero'}"
        )
    if arguments.gaps not in ("raise", "zero"):
        raise create_unknown_name_error("gaps", arguments.gaps, ("raise", "zero"))
    for name in ("scale", "lag_points"):
        if getattr(arguments, name) is not None:
            raise InputError("{option} does not apply to a hierarchy", option=Parameter(name))
    if hasattr(arguments.season, "items"):
        raise InputError("{season} must be one length for all the series of a hierarchy")
    if _LEVEL in names.by:
        raise InputError("the {by} column 'level' has the name of a result column: rename it")


def _parse_levels(
    levels: Iterable[Hashable | Iterable[Hashable]],
) -> dict[str, list[Hashable]]:
    """Map the name of each level to its columns."""
    keys_by_level: dict[str, list[Hashable]] = {}
    for level in [levels] if isinstance(levels, str) else levels:
        if isinstance(level, str) or not isinstance(level, Iterable):
            level = [level]
        keys = deduplicate_names(*level)
        name = "/".join(map(str, keys)) or TOTAL
        if name in keys_by_level or {*keys} in map(set, keys_by_level.values()):
            raise InputError("{levels} has the level {name!r} twice", levels=_LEVELS, name=name)
        keys_by_level[name] = keys
    if not keys_by_level:
        raise InputError("{levels} is empty: name at least one, such as [] for the grand total")
    return keys_by_level


def _prepare_bottom_series(
    plan: Plan,
    arguments: TableArguments,
    names: ColumnNames,
    keys: list[Hashable],
    reading: ReadOptions,
) -> PreparedTables:
    """Open and join the tables. A long table stays long, and is pivoted once it is added up."""
    if names.quantile is not None:
        raise InputError(_QUANTILES_MESSAGE, source=Parameter("quantile"))
    by = [key for key in names.by if not _bins_totals(key, names)]
    bottom_names = names._replace(
        series=keys,
        by=deduplicate_names(*by, names.model, names.member),
        on=[] if names.is_long and arguments.actuals is None else names.on,
        model=None,
        member=None,
    )
    prepared = prepare_tables(
        arguments.source,
        arguments.actuals,
        arguments.train,
        bottom_names,
        plan,
        reading,
        needs_history=bool(plan.scaled),
        clustering=None,
        keeps_cutoffs=False,
        needs_times=True,
    )
    roles = prepared.roles
    for model in roles.models:
        if model.levels:
            raise InputError(_QUANTILES_MESSAGE, source=f"the model {model.name!r}")
    for name in deduplicate_names(roles.time, roles.cutoff, names.model, names.member):
        if name in keys:
            raise InputError(
                "{levels} and {series} cannot name {name!r}, which is the time, cutoff, model or "
                "member column: to split the scores by time or cutoff, use {by=}",
                levels=_LEVELS,
                name=name,
            )
    return prepared


def _bins_totals(key: Hashable, names: ColumnNames) -> bool:
    """Return whether `key` bins a column that is added up. Other keys label the bottom rows."""
    summed = [names.truth, *names.predictions, *names.weights.values()]
    return isinstance(key, Bins) and isinstance(key.values, Hashable) and key.values in summed


def _rename_labels(loaded: LoadedColumns, names: dict[Hashable, Hashable]) -> LoadedColumns:
    labels = {names.get(name, name): column for name, column in loaded.labels.items()}
    return loaded._replace(labels=labels)


class _TotalsTable(DerivedTable):
    """An `Alias` in it names computed labels, which have no type in the source."""

    def get_type(self, name: Hashable) -> object:
        return None if isinstance(name, Alias) else super().get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return not isinstance(name, Alias) and super().is_text(name)


def _open_totals(source: Table, totals: Totals, truth: Hashable) -> Table:
    """Return the totals as a table, with their first values in the column `truth`."""
    columns: dict[Hashable, object] = {**totals.values, **totals.build_labels()}
    columns[truth] = columns.pop(next(iter(totals.values)))
    columns[_ROOT] = np.broadcast_to(TOTAL, totals.slots.size)
    return _TotalsTable(source, columns, totals.slots.size)


def _concatenate_results(results: dict[str, ResultTable]) -> ResultTable:
    first = next(iter(results.values()))
    row_counts = [len(result.columns["count"].values) for result in results.values()]
    columns = {_LEVEL: Labels(to_object_array(list(results)).repeat(row_counts))}
    key_names = get_key_names(first.columns)
    for name in first.columns:
        parts = [result.columns[name].unpack_strings() for result in results.values()]
        if name in key_names:
            columns[_get_result_name(name)] = decode_labels(parts).unpack_strings()
        else:
            columns[name] = Labels(np.concatenate([part.values for part in parts]))
    types = {_get_result_name(name): dtype for name, dtype in first.types.items()}
    return first._replace(columns=columns, types=types)


def _get_result_name[Name](name: Name) -> Name | str:
    return str(name) if isinstance(name, Alias) else name
