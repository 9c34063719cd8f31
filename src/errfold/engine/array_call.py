"""From the arguments of `evaluate` to its result, for any input."""

from __future__ import annotations

from typing import TYPE_CHECKING

from errfold.engine.axes import get_kept_shape, resolve_axis_names
from errfold.engine.cluster_labels import add_cluster_labels
from errfold.engine.job import CallOptions
from errfold.engine.pipeline import report_scores, score_source
from errfold.engine.snapshots import (
    get_levels,
    get_row_shape,
    reduce_for_checkpoint,
    validate_resumable,
)
from errfold.engine.source import ArraySource
from errfold.engine.worst_results import finalize_worst
from errfold.errors import InputError
from errfold.metrics.finalize import ErrorSelector, finalize
from errfold.metrics.plan import Plan
from errfold.metrics.scale import Scale, validate_scale
from errfold.metrics.scores import Scores
from errfold.output.reporting import build_result
from errfold.output.result import Result
from errfold.sources.batch import open_arrays
from errfold.sources.distributions import has_quantiles
from errfold.state.aggregation import AggregationState

if TYPE_CHECKING:
    from errfold.engine.checkpoint import Snapshot


def score_arrays(
    plan: Plan,
    options: CallOptions,
    y_true: object,
    y_pred: object,
    sample_weight: object = None,
    lag_points: object = None,
    by: object = None,
    series: object = None,
    scale: Scale | None = None,
    climatology: object = None,
) -> tuple[Result, Snapshot | None]:
    """Return the result, and with `options.keeps_state`, the state."""
    named_plan = plan.with_quantiles(has_quantiles(y_pred))  # its axes may still be names
    batch = open_arrays(
        named_plan, y_true, y_pred, sample_weight, lag_points, by, series, climatology=climatology
    )
    validate_scale(named_plan, scale, batch.grouping)
    if not batch.size:
        raise InputError("the input is empty: {y_true} has the shape {shape}", shape=batch.shape)
    plan, coordinates = resolve_axis_names(named_plan, batch)
    comparison = options.build_comparison(plan, batch.models, batch.grouping)
    if options.keeps_state:
        validate_resumable(named_plan)
        row_shape = get_row_shape(named_plan, batch.shape)
    names = batch.grouping.get_names(batch.grouping.by)
    if comparison and comparison.needs_cluster_labels(batch.grouping):
        batch, comparison = add_cluster_labels(batch, comparison, options.threads)

    def finalize_state(state: AggregationState, select_errors: ErrorSelector | None) -> Scores:
        return finalize(plan, state, scale, select_errors, comparison)

    with options.start_job(plan, comparison, batch.size) as job:
        scored = score_source(job, ArraySource(batch), finalize_state)
    options.fill_collectors(scored.collectors)
    scores, undefined = report_scores(job, scored, batch.model_count)
    shape = get_kept_shape(plan, batch.shape)
    worst = finalize_worst(scored.collectors, batch.models)
    result = build_result(scores, undefined, shape, batch.models, names, coordinates, worst)
    if not options.keeps_state:
        return result, None
    assert scored.state is not None
    from errfold.engine.checkpoint import Snapshot

    return result, Snapshot(
        plan=named_plan,
        scale=scale if plan.scaled else None,
        state=reduce_for_checkpoint(plan, scored.state),
        row_shape=row_shape,
        models=batch.models,
        warned_counts={},
        coordinates=coordinates,
        levels=get_levels(batch.forecasts),
    )
