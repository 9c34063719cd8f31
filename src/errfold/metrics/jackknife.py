"""The delete-one-cluster jackknife, in time that is linear in the number of groups."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.groups import UNGROUPED
from errfold.grouping.key_table import Codes
from errfold.metrics import jackknife_kernels as kernels
from errfold.metrics.averaging import WEIGHT_SUM
from errfold.metrics.clustering import Clustering
from errfold.metrics.plan import Plan
from errfold.metrics.scores import Scores, Variances
from errfold.metrics.series_statistics import Contributions
from errfold.metrics.uncertainty import Comparison
from errfold.runtime.buffers import get_scratch_buffer
from errfold.state.aggregation import AggregationState, get_state_rows
from errfold.state.sorted_groups import SortedGroups

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]


@dataclasses.dataclass(frozen=True)
class AveragingStage:
    """The scores for each value of the first `depth` label columns."""

    depth: int
    scores: Scores
    is_weighted: bool = True
    # If set, `scores` holds these contributions of the previous stage's series, by metric.
    contributions: dict[str, Contributions] | None = None


@dataclasses.dataclass(frozen=True)
class _Replicates:
    """Row i is the score of `groups[i]` without `clusters[i]`. Unlisted clusters have no effect."""

    groups: Indices
    clusters: Indices
    values: Floats  # [row, model]
    weights: Floats  # the total weight of the remaining pairs
    counts: Floats  # the number of remaining pairs


def estimate_series_variances(
    plan: Plan,
    comparison: Comparison,
    series: Scores,
    groups: Codes | None,
    full: Scores,
    model_count: int,
) -> dict[str, list[Variances]]:
    """Delete each series from its group's average. `groups` is sorted, or None for one group."""
    variances = {}
    group_count = full.counts["count"].size // model_count
    for name, flat_values in series.values.items():
        weights = series.weights[name].reshape(-1, model_count)
        included = slice(None) if weights.all() else weights.any(axis=1)
        values = flat_values.reshape(-1, model_count)[included]
        if groups is None:
            starts = np.array([0, len(values)])
        else:
            starts = np.searchsorted(groups[included], np.arange(group_count + 1))
        replicates = get_scratch_buffer("jackknife replicates", values.shape, np.float64)
        kernels.compute_average_replicates(values, weights[included], starts, replicates)
        variances[name] = [_compute_variances(plan, comparison, name, replicates, starts, full)]
    return variances


@np.errstate(all="ignore")
def estimate_variances(
    plan: Plan,
    comparison: Comparison,
    sorted_groups: SortedGroups,
    clustering: Clustering,
    levels: Sequence[AveragingStage],
    scales: Sequence[Floats | float],
    compute_percentiles: Callable[[AggregationState], dict[str, Floats]],
) -> dict[str, list[Variances]]:
    """Delete each cluster from the scores of `levels[0]`, and from the averages in later levels."""
    model_count = sorted_groups.state.layout.model_count
    full = levels[-1].scores
    # A leaf is the intersection of a group of `levels[0]` with one cluster.
    leaves, leaf_groups, leaf_clusters = _factorize_pairs(
        sorted_groups.get_prefix_indices(levels[0].depth), clustering.clusters
    )
    leaf_state = sorted_groups.state.coarsen(sorted_groups.groups, leaves.astype(np.int32))
    is_weighted = levels[0].is_weighted
    leaf_weights = leaf_state.get_weights()
    if not is_weighted:
        leaf_weights = leaf_state.count_kept_pairs(np.arange(leaf_groups.size, dtype=np.int32))
    kept_leaves = np.flatnonzero(leaf_weights).astype(np.int32)
    leaf_groups = leaf_groups[kept_leaves]
    leaf_clusters = leaf_clusters[kept_leaves]

    remainder = _merge_other_leaves(leaf_state, kept_leaves, leaf_groups)
    operands: list[Floats | float] = [*remainder.sums[:, : remainder.layout.slots.width].T]
    for scale in scales:
        if isinstance(scale, np.ndarray):
            operands.append(np.take(scale, get_state_rows(leaf_groups, model_count)))
        else:
            operands.append(scale)
    counts = remainder.count_kept_pairs(np.arange(kept_leaves.size, dtype=np.int32))
    weights = remainder.get_weights() if is_weighted else counts
    percentiles = compute_percentiles(leaf_state)

    variances = {}
    for name in full.values:
        if name in percentiles:
            leaf_values = percentiles[name].reshape(-1, model_count)[kept_leaves]
            leaf_counts = leaf_state.count_kept_pairs(kept_leaves)
            values = _compute_percentile_shifts(leaf_values, leaf_counts, leaf_groups)
            values += levels[0].scores.values[name].reshape(-1, model_count)[leaf_groups]
        else:
            values = plan.formulas[name](operands).reshape(-1, model_count)
        replicates = _Replicates(leaf_groups, leaf_clusters, values, weights, counts)
        for child, parent in itertools.pairwise(levels):
            if parent.contributions:
                values = parent.contributions[name].compute(replicates.values, replicates.groups)
                replicates = dataclasses.replace(
                    replicates, values=values, weights=replicates.counts
                )
                continue
            parents = sorted_groups.get_prefix_indices(parent.depth, child.depth)
            replicates = _average_replicates(replicates, name, child.scores, parent.scores, parents)
        group_count = full.counts["count"].size // model_count
        starts = np.searchsorted(replicates.groups, np.arange(group_count + 1))
        estimate = _compute_variances(plan, comparison, name, replicates.values, starts, full)
        if clustering.is_ignored is not None:
            estimate.values[:, clustering.is_ignored] = np.nan
            estimate.cluster_counts[clustering.is_ignored] = 0
        variances[name] = [estimate]
    return variances


def _factorize_pairs(groups: Indices, clusters: Indices) -> tuple[Indices, Indices, Indices]:
    """Return each row's code among the sorted distinct pairs, and each pair's group and cluster."""
    radix = np.int64(clusters.max(initial=0)) + 1
    keys, codes = np.unique(groups * radix + clusters, return_inverse=True)
    return codes, keys // radix, keys % radix


def _merge_other_leaves(
    leaf_state: AggregationState, leaves: Codes, groups: Indices
) -> AggregationState:
    """Return for each of `leaves` the sums of the other leaves of its group. `groups` is sorted.

    Prefix and suffix sums avoid subtraction, which would cancel if one leaf held most of the error.
    """
    layout = leaf_state.layout._replace(grouping=UNGROUPED, has_sketch=False)
    indices = np.arange(leaves.size, dtype=np.int32)
    successors = indices[1:][groups[1:] == groups[:-1]]
    forward = successors, successors - 1
    backward = successors[::-1] - 1, successors[::-1]
    remainder = AggregationState(layout, leaves.size)
    for targets, sources in (forward, backward):
        target_rows = np.ascontiguousarray(get_state_rows(targets, layout.model_count))
        source_rows = np.ascontiguousarray(get_state_rows(sources, layout.model_count))
        cumulative = AggregationState(layout, leaves.size)
        cumulative.merge_rows(
            get_state_rows(indices, layout.model_count),
            leaf_state.sums,
            get_state_rows(leaves, layout.model_count),
        )
        cumulative.merge_rows(target_rows, cumulative.sums, source_rows)
        remainder.merge_rows(target_rows, cumulative.sums, source_rows)
    return remainder


def _compute_percentile_shifts(values: Floats, counts: Floats, groups: Indices) -> Floats:
    """Return the change in the mean of a group's leaf percentiles when each leaf is deleted.

    The exact percentile of each remainder would take one selection for each cluster.
    """
    total_counts = np.bincount(groups, counts)[groups, None]
    means = _sum_rows(groups, values * counts[:, None])[groups] / total_counts
    shifts: Floats = (means - values) * counts[:, None] / (total_counts - counts[:, None])
    return shifts


def _sum_rows(targets: Indices, values: Floats) -> Floats:
    return np.column_stack([np.bincount(targets, column) for column in values.T])


def _average_replicates(
    replicates: _Replicates, name: str, child: Scores, parent: Scores, parents: Codes
) -> _Replicates:
    """Return the replicates of the averages in `parent`. Child i belongs to `parents[i]`."""
    model_count = replicates.values.shape[1]
    child_weights = child.weights[name][::model_count]
    rows = np.flatnonzero(child_weights[replicates.groups])  # an excluded child is in no average
    children = replicates.groups[rows]
    targets, groups, clusters = _factorize_pairs(parents[children], replicates.clusters[rows])

    old_values = child.values[name].reshape(-1, model_count)[children]
    new_values = replicates.values[rows]
    # A model with a propagated NaN has no average, and must not remove the child for the others.
    is_usable = np.isfinite(new_values) | ~np.isfinite(old_values)
    is_defined = is_usable.all(axis=1) & (replicates.counts[rows] > 0)
    new_values = np.where(is_defined[:, None], new_values, old_values)
    old_weights = child_weights[children]
    new_weights = np.where(is_defined, replicates.weights[rows] / replicates.counts[rows], 0)

    averages = parent.values[name].reshape(-1, model_count)[groups]
    changes = new_weights[:, None] * (new_values - averages[targets])
    changes -= old_weights[:, None] * (old_values - averages[targets])
    weight_changes = np.bincount(targets, new_weights - old_weights)
    total_weights = np.bincount(parents, child_weights)[groups] + weight_changes
    values = averages + _sum_rows(targets, changes) / total_weights[:, None]
    is_empty = np.bincount(parents, child_weights > 0)[groups] == np.bincount(targets, ~is_defined)
    values[is_empty] = np.nan

    def subtract_removed(key: str, remaining: Floats) -> Floats:
        totals = child.counts[key][::model_count]
        removed = np.bincount(targets, totals[children] - remaining[rows])
        return np.bincount(parents, totals)[groups] - removed.astype(np.float64)

    weights = subtract_removed(WEIGHT_SUM, replicates.weights)
    counts = subtract_removed("count", replicates.counts)
    return _Replicates(groups, clusters, values, weights, counts)


def _compute_variances(
    plan: Plan, comparison: Comparison, name: str, replicates: Floats, starts: Indices, full: Scores
) -> Variances:
    """Group g has the rows of `replicates` from `starts[g]` to `starts[g + 1]`."""
    best = plan.metrics[plan.names.index(name)].best
    model_count = replicates.shape[1]
    has_baseline = comparison.baseline is not None
    has_confidence = comparison.confidence is not None
    is_needed = {
        kernels.VALUE: has_confidence,
        kernels.DIFFERENCE: has_baseline,
        kernels.SKILL: has_confidence and has_baseline and best is not None,
    }
    variances = np.full((len(is_needed), starts.size - 1, model_count), np.nan)
    for statistic in is_needed:
        if not is_needed[statistic]:
            continue
        kernels.compute_variances(
            np.ascontiguousarray(replicates),
            full.values[name].reshape(-1, model_count),
            starts,
            statistic,
            comparison.baseline or 0,
            comparison.horizon or 1,
            float(best or 0),
            variances[statistic],
        )
    return Variances(variances, np.diff(starts)[:, None])
