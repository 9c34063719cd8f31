"""`rank_histogram`, which groups the pairs by the rank of the truth among the members."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.engine.axes import get_kept_axes, get_kept_shape, resolve_axis_names
from errfold.engine.job import CallOptions
from errfold.engine.pipeline import aggregate_source
from errfold.engine.source import ArraySource
from errfold.engine.variables import map_variables
from errfold.errors import InputError, UndefinedMetricWarning, warn_caller
from errfold.grouping.groups import GroupIndex, Grouping
from errfold.grouping.values import Labels
from errfold.metrics.finalize import finalize
from errfold.metrics.plan import Axis, NanPolicy, Plan, build_plan
from errfold.metrics.scores import NO_WEIGHT, Scores
from errfold.output.histograms import RankHistogram, build_rank_histogram
from errfold.output.reporting import build_result
from errfold.output.result import Result
from errfold.output.variables import stack_results
from errfold.runtime.threads import resolve_thread_count
from errfold.sources.batch import Operand, open_arrays
from errfold.sources.datasets import Arguments, split_datasets
from errfold.sources.distributions import Ensemble
from errfold.sources.loaded_chunk import RANK_LABELS
from errfold.sources.named_arrays import is_dataset

_METRIC = "_rank_histogram"  # the total weight of a group


def rank_histogram(
    y_true: object,
    ensemble: object,
    *,
    sample_weight: object = None,
    by: object = None,
    axis: Axis = None,
    nan_policy: NanPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> RankHistogram:
    """Return how often the truth has each rank among the m members of an ensemble.

    Item i is the weighted fraction of the pairs in which i members lie below the truth. A truth
    that equals k members is shared evenly among its k + 1 possible ranks. `plot` draws the result.

    Args:
        y_true: The true values.
        ensemble: An `Ensemble`, or the values from which to make one.
        sample_weight, by, axis, nan_policy, threads, progress: As in `evaluate`.

    Returns:
        An array in the shape of a metric's scores, with a further last axis of length m + 1.
        Its `groups` and `to_xarray()` give the labels, as those of a `Result` do.

    >>> import errfold as ef
    >>> ef.rank_histogram([0, 3], ef.Ensemble([[1, 3, 6], [1, 3, 6]]))
    array([0.5 , 0.25, 0.25, 0.  ])
    """
    if isinstance(ensemble, dict):
        raise TypeError("ensemble must be one Ensemble: call rank_histogram for each model")
    plan = build_plan(_METRIC, axis, nan_policy)
    options = CallOptions(resolve_thread_count(threads), progress)
    y_pred = ensemble if isinstance(ensemble, Ensemble) else Ensemble(ensemble)
    arguments = {"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight, "by": by}
    if is_dataset(y_true):
        results = map_variables(
            plan, split_datasets(arguments), lambda plan, part: _count_ranks(plan, options, part)
        )
        if len(set(map(len, results.values()))) > 1:
            raise InputError("the variables of {ensemble} differ in their number of members")
        result = stack_results(results, 0)
    else:
        result = _count_ranks(plan, options, arguments)
    return build_rank_histogram(result)


def _count_ranks(plan: Plan, options: CallOptions, arguments: Arguments) -> Result:
    """Return a result that has the fraction of each rank as a metric."""
    batch = open_arrays(plan, **arguments)  # type: ignore[arg-type]
    if not batch.size:
        raise InputError("the input is empty: {y_true} has the shape {shape}", shape=batch.shape)
    plan, coordinates = resolve_axis_names(plan, batch)
    shape = get_kept_shape(plan, batch.shape)
    names = batch.grouping.get_names(batch.grouping.by)

    # Kept axes cannot be combined with labels, so their indices become labels too.
    labels = list(batch.labels)
    for axis in get_kept_axes(plan, len(batch.shape)):
        indices = np.indices(batch.shape, sparse=True)[axis]
        labels.append(Operand(f"the index along axis {axis}", indices, indices.shape))
    labels.append(Operand(RANK_LABELS, np.broadcast_to(0, batch.shape), batch.shape))
    grouping = Grouping(by=tuple(range(len(labels))))
    batch = dataclasses.replace(batch, labels=labels, grouping=grouping)
    pooled_plan = build_plan(_METRIC, None, plan.nan_policy)
    with options.start_job(pooled_plan, None, batch.size) as job:
        scores = finalize(pooled_plan, aggregate_source(job, ArraySource(batch)))

    assert scores.groups and batch.forecasts
    *keys, rank_codes = scores.groups
    starts = _find_group_starts(keys)
    counts = {name: np.add.reduceat(values, starts) for name, values in scores.counts.items()}
    weights = scores.values[_METRIC]
    fractions = _share_weights(weights, rank_codes.values, starts, batch.forecasts[0].size + 1)
    is_weightless = np.add.reduceat(weights, starts) == 0
    if (is_weightless & ((counts["count"] > 0) | (not keys))).any():
        warn_caller(UndefinedMetricWarning(f"rank_histogram is undefined and is NaN ({NO_WEIGHT})"))
    scores = Scores({str(rank): values for rank, values in enumerate(fractions)}, counts)
    if names:
        scores.groups = [key.take(starts) for key in keys]
    return build_result(scores, {}, shape, None, names, coordinates)


def _find_group_starts(keys: Sequence[Labels]) -> NDArray[np.intp]:
    """Return the first row of each combination of the sorted `keys`."""
    if not keys:
        return np.zeros(1, np.intp)
    return np.flatnonzero(np.diff(GroupIndex(len(keys)).encode(keys), prepend=-1))


@np.errstate(invalid="ignore")
def _share_weights(
    weights: NDArray[np.float64],
    rank_codes: NDArray[np.int64],
    starts: NDArray[np.intp],
    rank_count: int,
) -> NDArray[np.float64]:
    """Divide each row's weight among its tied ranks, and return fractions as [rank, group]."""
    tie_counts, lowest = np.divmod(rank_codes, rank_count)
    shares = weights / (tie_counts + 1)
    totals = np.empty((rank_count, starts.size))
    for rank in range(rank_count):
        has_rank = (lowest <= rank) & (rank <= lowest + tie_counts)
        totals[rank] = np.add.reduceat(np.where(has_rank, shares, 0.0), starts)
    fractions: NDArray[np.float64] = totals / np.add.reduceat(weights, starts)
    return fractions
