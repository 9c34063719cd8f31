"""From the arguments of `evaluate_table` to its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from errfold.engine.job import CallOptions
from errfold.engine.pipeline import report_scores
from errfold.engine.snapshots import get_levels, reduce_for_checkpoint, validate_resumable
from errfold.engine.worst_results import finalize_worst
from errfold.errors import InputError, create_unknown_name_error
from errfold.history.seasons import Season
from errfold.metrics.averaging import Masks
from errfold.metrics.finalize import ErrorSelector, finalize
from errfold.metrics.plan import Plan
from errfold.metrics.scale import GroupScale, Scale, validate_scale
from errfold.metrics.scale_merging import label_scale
from errfold.metrics.scores import Scores
from errfold.runtime.patterns import Pattern
from errfold.sources.bins import Bins
from errfold.sources.summaries import validate_forecasts
from errfold.state.aggregation import AggregationState
from errfold.tables.cluster_column import add_table_clusters
from errfold.tables.column_names import ColumnNames
from errfold.tables.model_columns import build_forecasts, parse_models
from errfold.tables.models import score_models
from errfold.tables.observer import TableObserver
from errfold.tables.preparation import Clustering, prepare_tables
from errfold.tables.repeated_forecasts import validate_unique_forecasts
from errfold.tables.result_table import ResultTable, build_result_table
from errfold.tables.similar_labels import warn_of_similar_labels
from errfold.tables.table import ReadOptions

if TYPE_CHECKING:
    from errfold.engine.checkpoint import Snapshot

_COLUMN_FIELDS = (
    *("y_true", "y_pred", "sample_weight", "lag_points", "climatology", "by", "series"),
    *("on", "model", "quantile", "member", "time", "cutoff", "cluster"),
)


@dataclasses.dataclass(frozen=True)
class TableArguments:
    """The tables, their columns and how to read them, as `evaluate_table` documents."""

    source: object
    y_true: Hashable
    y_pred: object
    sample_weight: Hashable = None
    lag_points: Hashable = None
    climatology: Hashable = None
    by: object = None
    series: object = None
    actuals: object = None
    on: object = None
    model: Hashable = None
    quantile: Hashable = None
    member: Hashable = None
    train: object = None
    time: Hashable = None
    cutoff: Hashable = None
    cluster: Hashable = None
    season: Season = 1
    gaps: Literal["raise", "ignore", "zero"] = "raise"
    scale: Scale | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    time_format: str | None = None
    observer: TableObserver | None = None


def score_table(
    plan: Plan, options: CallOptions, arguments: TableArguments
) -> tuple[ResultTable, Snapshot | None]:
    """Return the result, and with `options.keeps_state`, the state."""
    names, threads = build_column_names(arguments), options.threads
    validate_arguments(names, arguments)

    # 1. Read and match the tables.
    reading = ReadOptions(arguments.encoding, arguments.decimal, threads, arguments.time_format)
    needs_history = bool(plan.scaled) and arguments.scale is None
    keeps_cutoffs = bool(names.series) and options.keeps_state  # for tests after a merge
    prepared = prepare_tables(
        arguments.source,
        arguments.actuals,
        arguments.train,
        names,
        plan,
        reading,
        needs_history,
        _choose_clustering(names, options),
        keeps_cutoffs,
        observer=arguments.observer,
    )
    table, roles, history = prepared[:3]
    by = {roles.grouping.names[index]: roles.labels[index] for index in roles.grouping.by}
    has_patterns = any(isinstance(model.name, Pattern) for model in names.models)
    plan.validate_key_names(by, len(names.models) > 1 or names.model is not None or has_patterns)
    plan = plan.with_quantiles(any(model.levels for model in roles.models))
    if forecasts := build_forecasts(roles.models, is_needed=plan.needs_distributions):
        validate_forecasts(plan, forecasts)
    roles = roles._replace(has_forecasts=plan.needs_distributions)
    plan.validate_arguments(
        "sample_weight" in names.weights,
        "lag_points" in names.weights,
        "climatology" in names.weights,
        roles.grouping,
    )
    if history is None:
        validate_scale(plan, arguments.scale, roles.grouping)
    models = [model.name for model in roles.models]
    comparison = options.build_comparison(plan, models, roles.grouping)
    if comparison and names.cluster is not None:
        comparison = comparison._replace(has_chosen_clusters=True)
    if comparison and comparison.needs_cluster_labels(roles.grouping):
        table, roles, comparison = add_table_clusters(
            table, roles, prepared.time, comparison, threads
        )
    if options.keeps_state:
        validate_resumable(plan)

    # 2. Build the scale, once the first state has shown which series and cutoffs are scored.
    scale: Scale | GroupScale | None = arguments.scale
    is_first_state = True

    def finalize_state(
        state: AggregationState, select_errors: ErrorSelector | None, excluded: Masks
    ) -> Scores:
        nonlocal scale, is_first_state
        if is_first_state:
            is_first_state = False
            indexes = state.groups.indexes if state.groups else ()
            warn_of_similar_labels(table, zip(roles.labels, indexes, strict=False))
            if plan.scaled:
                validate_unique_forecasts(table, roles, state, threads)
            if history:
                rejects_gaps = arguments.gaps == "raise"
                from errfold.tables.history_scale import compute_group_scales

                scale = compute_group_scales(
                    history, roles, state, arguments.season, rejects_gaps, threads
                )
        return finalize(plan, state, scale, select_errors, comparison, excluded)

    # 3. Score.
    with options.start_job(plan, comparison, table.rows) as job:
        scored = score_models(job, table, roles, finalize_state)
    options.fill_collectors(scored.collectors)
    reading.decimal_marks.validate()
    if prepared.joined_table:
        prepared.joined_table.warn_unscored_actuals()
    scores, _ = report_scores(job, scored, len(models))
    result = build_result_table(scores, table, by, models)
    result = result._replace(worst=finalize_worst(scored.collectors, models))
    if not options.keeps_state:
        return result, None
    assert scored.state is not None
    saved_scale = label_scale(scale, scored.state) if isinstance(scale, GroupScale) else scale
    from errfold.engine.checkpoint import Snapshot

    return result, Snapshot(
        plan=plan,
        scale=saved_scale if plan.scaled else None,
        state=reduce_for_checkpoint(plan, scored.state),
        row_shape=(),
        models=tuple(models),
        warned_counts={},
        untyped_columns=tuple(name for name, column in by.items() if table.is_text(column)),
        levels=get_levels(forecasts),
    )


def build_column_names(arguments: TableArguments) -> ColumnNames:
    for field in _COLUMN_FIELDS:
        value = getattr(arguments, field)
        if any(
            type(item).__name__ == "Expr" for item in (value if type(value) is list else [value])
        ):
            raise TypeError(
                "columns are given by name, and not as expressions: add the column first, as in "
                "table.with_columns(h=pl.col('ds') - pl.col('cutoff')), and pass 'h'"
            )
    weights = {
        role: getattr(arguments, role) for role in ("sample_weight", "lag_points", "climatology")
    }
    return ColumnNames(
        arguments.y_true,
        parse_models(arguments.y_pred),
        {role: name for role, name in weights.items() if name is not None},
        _to_name_list(arguments.by),
        _to_name_list(arguments.series),
        None if arguments.time is False else arguments.time,
        arguments.cutoff,
        _to_name_list(arguments.on),
        arguments.model,
        arguments.quantile,
        arguments.cluster,
        ignores_time=arguments.time is False,
        member=arguments.member,
    )


def _to_name_list(names: Any) -> list[Hashable]:
    if names is None:
        return []
    return list(dict.fromkeys(names)) if np.ndim(names) else [names]


def _choose_clustering(names: ColumnNames, options: CallOptions) -> Clustering | None:
    """Return what the jackknife needs from the table, beyond a column that `cluster` names."""
    needs_inference = options.confidence is not None or options.baseline is not None
    if names.cluster is None:
        if not needs_inference:
            return None
        return "default" if options.horizon is None else "time"
    if not needs_inference:
        raise InputError(
            "{cluster=} applies to intervals and tests, so it needs {confidence=} or {baseline=}"
        )
    if options.horizon is not None:
        raise InputError("{cluster=} and {horizon=} choose different clusters: give one of them")
    if not isinstance(names.cluster, Hashable):
        raise TypeError(f"cluster= names one column, but is {names.cluster!r}")
    return None


def validate_arguments(names: ColumnNames, arguments: TableArguments) -> None:
    _validate_names(names)
    _validate_history(arguments)


def _validate_names(names: ColumnNames) -> None:
    if not names.predictions:
        raise InputError("{y_pred} is empty: name at least one column of predictions")
    if names.is_long and len(names.predictions) > 1:
        raise InputError(
            "with {model=}, {quantile=} or {member=}, {y_pred} names the one column of predictions"
        )
    if names.member is not None and names.quantile is not None:
        raise InputError("give {quantile=} or {member=}, not both")
    if names.member in [*names.labels, *names.on]:
        raise InputError("{name!r} is both the member column and a label or key", name=names.member)
    if names.quantile in names.labels:
        raise InputError(
            "{name!r} is both the quantile column and a label: for one level, ask for a metric "
            "such as pinball_0.9",
            name=names.quantile,
        )
    if names.model in names.labels:
        raise InputError(
            "{name!r} is both the model column and a label: use {model=} for the models to "
            "compete on the same rows, or {by=} to score each on its own",
            name=names.model,
        )
    if any(isinstance(name, Bins) for name in names.series):
        raise InputError("{series} takes the names of columns: pass Bins as {by}")


def _validate_history(arguments: TableArguments) -> None:
    if arguments.gaps == "zero":
        raise InputError("{gaps='zero'} applies only to a hierarchy: add the absent rows, with 0")
    if arguments.gaps not in ("raise", "ignore"):
        raise create_unknown_name_error("gaps", arguments.gaps, ("raise", "ignore"))
    if arguments.train is not None and arguments.scale is not None:
        raise InputError("give {train} or {scale}, not both")
    has_history = arguments.train is not None or arguments.actuals is not None
    has_season = not (isinstance(arguments.season, int) and arguments.season == 1)
    if has_season and (not has_history or arguments.scale is not None):
        raise InputError("{season} describes the history, so it needs {train=} or {actuals=}")
