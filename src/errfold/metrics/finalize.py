"""From sums to the values of metrics, for each group and model."""

import collections
import dataclasses
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.key_table import Codes
from errfold.kernels.rows import gather_rows
from errfold.kernels.spec import ABS_ERROR, OMITTED, ROW_COUNT, WEIGHT
from errfold.metrics import averaging, jackknife, series_statistics
from errfold.metrics.clustering import build_clusterings
from errfold.metrics.definition import Definition, Percentile
from errfold.metrics.jackknife import AveragingStage
from errfold.metrics.ordinary import UNDERFLOW_THRESHOLD, extract_counts
from errfold.metrics.plan import Plan
from errfold.metrics.scale import GroupScale, Scale, get_group_scales
from errfold.metrics.scores import NO_WEIGHT, SERIES_WITH_CUTOFFS, Scores
from errfold.metrics.uncertainty import Comparison
from errfold.state.aggregation import AggregationState, get_state_rows
from errfold.state.sorted_groups import SortedGroups

_UNDERFLOW_CAUSE = "its sums underflow float64: rescale the values or the weights"

# Takes a state and ascending zero-based ranks for each row, and returns the errors at those ranks.
ErrorSelector = Callable[[AggregationState, NDArray[np.int64]], NDArray[np.float64]]
RowScale = float | NDArray[np.float64]


class _Level(NamedTuple):
    """What the metrics that are finalized together have in common."""

    depth: int  # the number of leading label columns for whose values they are computed
    is_averaged: bool
    is_weighted: bool
    has_series_statistic: bool


def finalize(
    plan: Plan,
    state: AggregationState,
    scale: Scale | GroupScale | None = None,
    select_errors: ErrorSelector | None = None,
    comparison: Comparison | None = None,
    excluded: averaging.Masks | None = None,
) -> Scores:
    """Finalize a state. Labelled groups come out sorted, with their series averaged.

    `excluded` is shared by the states of a table whose models are scored in several passes.
    """
    grouping, scale = state.layout.grouping, scale if plan.scaled else None
    if state.groups is None:
        scales = _get_row_scales(scale, state, np.zeros(1, np.int32))
        return _finalize_groups(plan, plan.metrics, state, None, scales, scale, select_errors)[0]

    # A metric is computed for each value of the leading columns, and averaged within each group.
    sorted_groups, levels = SortedGroups(state), collections.defaultdict(list)
    for metric in plan.metrics:
        depth = sorted_groups.cutoff_depth if metric.is_scaled else sorted_groups.series_depth
        is_averaged = (
            depth > sorted_groups.group_depth or bool(grouping.series)
        ) and not metric.unpooled
        level = _Level(
            depth if is_averaged else sorted_groups.group_depth,
            is_averaged,
            metric.is_weighted,
            metric.series_statistic is not None,
        )
        levels[level].append(metric)
    baseline = comparison.baseline if comparison else None
    needs_clusters = comparison is not None and comparison.needs_clusters
    clusterings = (
        build_clusterings(comparison, sorted_groups) if comparison and needs_clusters else []
    )
    model_count, parts = state.layout.model_count, []
    for (depth, is_averaged, is_weighted, has_series_statistic), metrics in levels.items():
        level_scale = scale if any(metric.is_scaled for metric in metrics) else None
        scales = _get_row_scales(level_scale, state, sorted_groups.get_first_groups(depth))
        part, undefined, weights = _finalize_groups(
            plan,
            metrics,
            *sorted_groups.aggregate_by_prefix(depth),
            scales,
            level_scale,
            select_errors,
        )
        stages = [AveragingStage(depth, part, is_weighted)]
        if is_averaged:
            if not is_weighted:
                weights = part.counts["count"]
            get_labels = functools.partial(sorted_groups.get_series_labels, depth)
            averaging.weight_series(part, undefined, weights, model_count, get_labels, excluded)
            part.counts[averaging.WEIGHT_SUM] = weights
            stages += _average_cutoffs(sorted_groups, stages[0])
            if has_series_statistic:
                stages.append(_compute_contributions(sorted_groups, stages[-1], metrics, baseline))
            stages.append(_average_groups(sorted_groups, stages[-1], depth))
            part = stages[-1].scores
        part.variances = {metric.name: [] for metric in metrics}
        for clustering in clusterings:
            assert comparison is not None
            if is_averaged and clustering.is_by_series:
                variances = jackknife.estimate_series_variances(
                    plan, comparison, stages[-2].scores, clustering.groups, part, model_count
                )
            else:
                get_percentiles = functools.partial(
                    _compute_percentiles, plan, metrics, select_errors
                )
                variances = jackknife.estimate_variances(
                    plan, comparison, sorted_groups, clustering, stages, scales, get_percentiles
                )
            for metric in metrics:
                (estimate,) = variances[metric.name]
                if has_series_statistic and (by_name := stages[-2].contributions):
                    arguments = metric, by_name[metric.name], estimate
                    series_statistics.apply_variance_floor(*arguments, baseline)
                    if not clustering.is_by_series:
                        values = part.values[metric.name].reshape(-1, model_count)
                        series_statistics.correct_for_saturation(*arguments, values, baseline)
                part.variances[metric.name].append(estimate)
        parts.append(part)

    scores = parts[0]
    for part in parts[1:]:
        scores.values |= part.values
        scores.undefined += part.undefined
        scores.averaged |= part.averaged
        scores.variances |= part.variances
        scores.excluded |= part.excluded
    scores.values = {name: scores.values[name] for name in plan.names}
    if grouping.by:
        labels = state.groups.get_packed_labels(
            sorted_groups.get_first_groups(sorted_groups.group_depth)
        )
        scores.groups = [labels[column] for column in grouping.by]
    return scores


def _average_cutoffs(sorted_groups: SortedGroups, finest: AveragingStage) -> list[AveragingStage]:
    """Average each series over its cutoffs. Return no stage unless there are both."""
    layout = sorted_groups.state.layout
    if finest.depth == sorted_groups.series_depth or not layout.grouping.series:
        return []
    series = sorted_groups.get_prefix_indices(sorted_groups.series_depth, finest.depth)
    scores = averaging.average_cutoffs(finest.scores, series, layout.model_count)
    return [AveragingStage(sorted_groups.series_depth, scores)]


@np.errstate(all="ignore")
def _compute_contributions(
    sorted_groups: SortedGroups,
    series: AveragingStage,
    metrics: Sequence[Definition | Percentile],
    baseline: int | None,
) -> AveragingStage:
    """Replace the scores of series by their contributions to each metric, with equal weights."""
    groups = sorted_groups.get_prefix_indices(sorted_groups.group_depth, series.depth)
    scores = dataclasses.replace(series.scores, values={}, weights={})
    contributions_by_name = {}
    for metric in metrics:
        values = series.scores.values[metric.name].reshape(groups.size, -1)
        is_included = series.scores.weights[metric.name].reshape(values.shape).all(axis=1)
        contributions = series_statistics.build_contributions(
            metric, values, is_included, groups, baseline
        )
        values = contributions.compute(values, np.arange(groups.size))
        scores.values[metric.name] = np.where(is_included[:, None], values, 0).ravel()
        scores.weights[metric.name] = np.repeat(is_included, values.shape[1]).astype(np.float64)
        contributions_by_name[metric.name] = contributions
    return AveragingStage(series.depth, scores, contributions=contributions_by_name)


def _average_groups(
    sorted_groups: SortedGroups, stage: AveragingStage, finest_depth: int
) -> AveragingStage:
    """Average the series, or else the cutoffs, of each output group."""
    groups = sorted_groups.get_prefix_indices(sorted_groups.group_depth, stage.depth)
    scores = averaging.average_scores(
        stage.scores,
        groups if sorted_groups.group_depth else None,
        int(groups[-1]) + 1,
        sorted_groups.state.layout.model_count,
    )
    for name, contributions in (stage.contributions or {}).items():
        if contributions.exact_values is not None:
            scores.values[name] = contributions.exact_values.flatten()
    over = "series"
    if finest_depth > sorted_groups.series_depth:
        over = SERIES_WITH_CUTOFFS if sorted_groups.series_depth else "cutoffs"
    return AveragingStage(sorted_groups.group_depth, averaging.finalize_averages(scores, over))


def _get_row_scales(
    scale: Scale | GroupScale | None, state: AggregationState, groups: Codes
) -> list[RowScale]:
    scales = get_group_scales(scale, state.groups, state.layout.grouping, groups) if scale else ()
    return [
        np.repeat(values, state.layout.model_count) if np.ndim(values) else values
        for values in scales
    ]


def gather_sums(state: AggregationState, groups: Codes) -> NDArray[np.float64]:
    """Return the sums of some groups as [slot, row], with a row for each group and model."""
    rows = get_state_rows(groups, state.layout.model_count)
    sums = np.empty((state.layout.slots.width, rows.size))
    gather_rows(state.sums, rows, sums)
    return sums


def _finalize_groups(
    plan: Plan,
    metrics: Sequence[Definition | Percentile],
    state: AggregationState,
    groups: Codes | None,
    scales: list[RowScale],
    scale: Scale | GroupScale | None,
    select_errors: ErrorSelector | None,
) -> tuple[Scores, dict[str, NDArray[np.bool_]], NDArray[np.float64]]:
    """Return the scores of some groups, or of all, where they are undefined, and their weights."""
    rows: Codes | slice = slice(None)
    layout = state.layout
    sums = state.sums[:, : layout.slots.width].T
    if groups is not None:
        rows = get_state_rows(groups, layout.model_count)
        sums = gather_sums(state, groups)
    percentiles = _compute_percentiles(plan, metrics, select_errors, state, rows)
    is_single_group = plan.axis is None and groups is None
    return finalize_sums(
        plan, metrics, sums, scales, scale.cause if scale else "", percentiles, is_single_group
    )


@np.errstate(all="ignore")
def _compute_percentiles(
    plan: Plan,
    metrics: Sequence[Definition | Percentile],
    select_errors: ErrorSelector | None,
    state: AggregationState,
    rows: Codes | slice = slice(None),
) -> dict[str, NDArray[np.float64]]:
    exact = [metric for metric in plan.exact if metric in metrics]
    approximate = [metric for metric in plan.approximate if metric in metrics]
    values = {}
    if exact and select_errors is not None:
        values.update(
            _select_percentiles(exact, state, functools.partial(select_errors, state), rows)
        )
    if approximate and state.sketch is not None:
        values.update(_select_percentiles(approximate, state, state.sketch.select_errors, rows))
    return values


@np.errstate(all="ignore")
def finalize_sums(
    plan: Plan,
    metrics: Sequence[Definition | Percentile],
    sums: NDArray[np.float64],
    scales: Sequence[RowScale] = (),
    scale_cause: str = "",
    percentiles: dict[str, NDArray[np.float64]] | None = None,
    is_single_group: bool = False,
) -> tuple[Scores, dict[str, NDArray[np.bool_]], NDArray[np.float64]]:
    """Given sums as [slot, row], return their scores, where those are undefined, and weights."""
    summed = [metric for metric in metrics if isinstance(metric, Definition)]
    by_slot = [*sums, *scales]
    values = {metric.name: plan.formulas[metric.name](by_slot) for metric in summed}
    values |= percentiles or {}
    counts = extract_counts(plan, sums, np.asarray)
    scores = Scores({metric.name: values[metric.name] for metric in metrics}, counts)
    if plan.nan_policy == "propagate":  # a term may swallow NaN, as y > p does
        for scores_array in values.values():
            scores_array[np.isnan(sums[ABS_ERROR])] = np.nan
    undefined = _mark_undefined(plan, metrics, scores, sums, is_single_group, scale_cause)
    _mark_underflow(plan, summed, scores, sums, undefined)
    return scores, undefined, sums[WEIGHT]


def _select_percentiles(
    metrics: list[Percentile],
    state: AggregationState,
    select_errors: Callable[[NDArray[np.int64]], NDArray[np.float64]],
    rows: Codes | slice,
) -> dict[str, NDArray[np.float64]]:
    sums = state.sums[: state.row_count]
    count = np.maximum(sums[:, ROW_COUNT] - sums[:, OMITTED], 1)
    ranks = np.stack(
        [rank for metric in metrics for rank in metric.compute_ranks(count)], 1
    ).astype(np.int64)
    if len(metrics) == 1:
        errors = select_errors(ranks)
    else:
        order, errors = ranks.argsort(axis=1), np.empty(ranks.shape)
        np.put_along_axis(errors, order, select_errors(np.take_along_axis(ranks, order, 1)), 1)
    errors[(sums[:, WEIGHT] == 0) | np.isnan(sums[:, ABS_ERROR])] = np.nan
    return {
        metric.name: metric.interpolate(errors[:, 2 * index], errors[:, 2 * index + 1], count)[rows]
        for index, metric in enumerate(metrics)
    }


def _mark_undefined(
    plan: Plan,
    metrics: Sequence[Definition | Percentile],
    scores: Scores,
    sums: NDArray[np.float64],
    is_single_group: bool,
    scale_cause: str,
) -> dict[str, NDArray[np.bool_]]:
    """Set to NaN, and return, the rows where finite sums gave no finite value."""
    undefined = {}
    for metric in metrics:
        values = scores.values[metric.name]
        if not math.isfinite(values.sum()):
            names = [term.name for term in getattr(metric, "terms", ())]
            slots = [ABS_ERROR, *map(plan.layout.names.index, names)]
            candidates = np.flatnonzero(~np.isfinite(values))
            candidates = candidates[np.isfinite(sums[:, candidates][slots]).all(axis=0)]
            values[candidates] = np.nan
            undefined[metric.name] = np.zeros(values.size, bool)
            undefined[metric.name][candidates] = True
            # An empty group among others is ordinary, and its count of 0 already says so.
            counted = (
                candidates
                if is_single_group
                else candidates[scores.counts["count"][candidates] > 0]
            )
            cause = "; or ".join(
                filter(None, [scale_cause if metric.is_scaled else "", metric.undefined_if])
            )
            weights = sums[WEIGHT] if metric.is_weighted else scores.counts["count"]
            weighted_count = int(np.count_nonzero(weights[counted]))
            scores.undefined += Counter(
                {
                    (metric.name, cause or "it overflows"): weighted_count,
                    (metric.name, NO_WEIGHT): counted.size - weighted_count,
                }
            )
    return undefined


def _mark_underflow(
    plan: Plan,
    metrics: list[Definition],
    scores: Scores,
    sums: NDArray[np.float64],
    undefined: dict[str, NDArray[np.bool_]],
) -> None:
    """Set to NaN, and add to `undefined`, the rows whose sums are too small to have all digits."""
    error_sums, weight = sums[ABS_ERROR], sums[WEIGHT]
    threshold = UNDERFLOW_THRESHOLD * (1 + np.fmax.reduce(weight, initial=0))
    candidates = (error_sums, *(sums[square] for _, _, square in plan.layout.slots.variables))
    if all(
        slot_sums.min(initial=np.inf) >= threshold
        or not ((slot_sums > 0) & (slot_sums < threshold)).any()
        for slot_sums in candidates
    ):
        return
    # Each term may lose half of the smallest float, so a sum holds while its mean term is normal.
    min_sum = sys.float_info.min * np.maximum(sums[ROW_COUNT], weight)
    is_weighted = weight != scores.counts["count"]  # otherwise tiny errors add up exactly
    is_error_lost = is_weighted & (error_sums > 0) & (np.minimum(error_sums, weight) < min_sum)
    has_tiny_squares = (error_sums > 0) & (error_sums / weight * error_sums < min_sum)
    for metric in metrics:
        is_maximum = (metric.base or metric).name == "max_error"
        is_lost = is_error_lost & (metric.is_weighted and not is_maximum)
        for term in metric.terms:
            term_sums = sums[plan.layout.names.index(term.name)]
            if term.underflows != "never":
                is_nonzero = (term_sums > 0) | (
                    has_tiny_squares & (term.underflows == "as a square")
                )
                is_lost |= is_nonzero & (term_sums < min_sum)
        is_lost &= ~undefined.get(metric.name, np.False_)
        if is_lost.any():
            scores.values[metric.name][is_lost] = np.nan
            scores.undefined[metric.name, _UNDERFLOW_CAUSE] = int(is_lost.sum())
            undefined[metric.name] = is_lost | undefined.get(metric.name, False)
