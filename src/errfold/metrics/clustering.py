"""The clusters that the jackknife deletes: series, blocks of cutoffs or times, or a column."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.errors import InputError
from errfold.grouping.key_table import Codes
from errfold.grouping.times import get_common_kind
from errfold.metrics.uncertainty import Comparison
from errfold.state.sorted_groups import SortedGroups

MAX_BLOCKS = 32
MAX_UNMERGED_CUTOFFS = 12
MIN_CUTOFFS_BESIDE_SERIES = 3

# A block of overlapping cutoffs spans this many overlaps. The variance is then about a ninth too
# small, since neighbouring blocks still share their edges.
OVERLAPS_PER_BLOCK = 3

Counts = NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class Clustering:
    """Clusters are numbered by output group, and then in time order if they have one."""

    clusters: Codes  # the cluster of each item of `SortedGroups`
    groups: Codes  # the output group of each cluster
    is_by_series: bool = False
    is_ignored: NDArray[np.bool_] | None = None  # for each output group


def count_blocks(time_count: ArrayLike) -> Counts:
    """Return the number of blocks into which this many consecutive times or rows are split."""
    return np.clip(np.sqrt(time_count).astype(np.int64), 1, MAX_BLOCKS)


def build_clusterings(comparison: Comparison, sorted_groups: SortedGroups) -> list[Clustering]:
    """Return every clustering that `comparison` must account for."""
    grouping = sorted_groups.state.layout.grouping
    if comparison.has_chosen_clusters:
        return [_cluster_by_key(sorted_groups, sorted_groups.get_codes(*grouping.cluster))[0]]
    if grouping.cluster:
        return [_cluster_by_time(comparison, sorted_groups)]
    clusterings = []
    if grouping.series:
        series = sorted_groups.get_prefix_indices(sorted_groups.series_depth)
        groups = sorted_groups.get_prefix_indices(
            sorted_groups.group_depth, sorted_groups.series_depth
        )
        clusterings.append(Clustering(series, groups, is_by_series=True))
    if grouping.cutoff:
        clusterings.append(_cluster_by_cutoff(sorted_groups))
    return clusterings


def _cluster_by_key(
    sorted_groups: SortedGroups, keys: NDArray[np.number]
) -> tuple[Clustering, Codes]:
    """Return a cluster for each key of each output group, and the index of one member of each."""
    groups = sorted_groups.get_prefix_indices(sorted_groups.group_depth)
    order = np.lexsort((keys, groups))
    sorted_keys = keys[order]
    is_first = np.ones(order.size, bool)
    is_first[1:] = (sorted_keys[1:] != sorted_keys[:-1]) | (groups[1:] != groups[:-1])
    clusters = np.empty(order.size, np.int32)
    clusters[order] = is_first.cumsum() - 1
    return Clustering(clusters, groups[is_first]), order[is_first].astype(np.int32)


def _cluster_by_time(comparison: Comparison, sorted_groups: SortedGroups) -> Clustering:
    (column,) = sorted_groups.state.layout.grouping.cluster
    times, _ = _cluster_by_key(sorted_groups, sorted_groups.get_times(column, "time").ticks)
    if comparison.horizon is not None or comparison.has_row_blocks:
        return times
    return _merge_into_blocks(times, count_blocks(np.bincount(times.groups)))


def _cluster_by_cutoff(sorted_groups: SortedGroups) -> Clustering:
    grouping = sorted_groups.state.layout.grouping
    time_ranges = sorted_groups.state.time_ranges
    (column,) = grouping.cutoff
    try:
        times = sorted_groups.get_times(column, "cutoff")
        if time_ranges is not None:
            get_common_kind(times.kind, time_ranges.kind, "the cutoffs and the times")
    except ValueError as error:
        raise InputError(
            "{error}, or name the column of independent clusters with {cluster=}", error=error
        ) from None
    cutoffs, representatives = _cluster_by_key(sorted_groups, times.ticks)
    cutoff_counts = np.bincount(cutoffs.groups)
    block_counts = np.clip(count_blocks(cutoff_counts), MAX_UNMERGED_CUTOFFS, cutoff_counts)
    if time_ranges is not None:
        last_times = np.full(cutoffs.groups.size, -np.inf)
        np.maximum.at(last_times, cutoffs.clusters, time_ranges.get_last(sorted_groups.groups))
        overlaps = _measure_overlaps(cutoffs.groups, times.ticks[representatives], last_times)
        long_block_counts = cutoff_counts // np.maximum(OVERLAPS_PER_BLOCK * overlaps, 1)
        block_counts = np.minimum(block_counts, np.maximum(long_block_counts, 2).astype(np.int64))
    blocks = _merge_into_blocks(cutoffs, block_counts)
    if not grouping.series:
        return blocks
    return dataclasses.replace(blocks, is_ignored=cutoff_counts < MIN_CUTOFFS_BESIDE_SERIES)


def _measure_overlaps(
    groups: Codes, cutoffs: NDArray[np.float64], last_times: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return how far each group's forecasts reach past the next cutoff, in cutoff steps."""
    group_count = int(groups[-1]) + 1
    has_next = np.flatnonzero(groups[1:] == groups[:-1])
    next_cutoffs = cutoffs[has_next + 1]
    overlaps = np.maximum(last_times[has_next] - next_cutoffs, 0)
    total_overlaps = np.bincount(groups[has_next], overlaps, group_count)
    total_steps = np.bincount(groups[has_next], next_cutoffs - cutoffs[has_next], group_count)
    return total_overlaps / np.where(total_steps > 0, total_steps, 1.0)


def _merge_into_blocks(clustering: Clustering, block_counts: Counts) -> Clustering:
    """Merge the consecutive clusters of group g into `block_counts[g]` blocks of similar size."""
    groups = clustering.groups
    cluster_counts = np.bincount(groups)
    indices = np.arange(groups.size) - (cluster_counts.cumsum() - cluster_counts)[groups]
    blocks = indices * block_counts[groups] // cluster_counts[groups]
    blocks += (block_counts.cumsum() - block_counts)[groups]
    block_groups = np.repeat(np.arange(block_counts.size, dtype=np.int32), block_counts)
    return Clustering(blocks.astype(np.int32)[clustering.clusters], block_groups)
