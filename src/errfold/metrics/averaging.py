"""Averaging the scores of series. The averages of parts can be averaged again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.kernels.rows import sum_by_group
from errfold.metrics.scores import NO_WEIGHT, Scores
from errfold.state.aggregation import get_state_rows

# Keys that `Scores.counts` holds until `finalize_averages`.
WEIGHT_SUM = "weight sum"
_ZERO_WEIGHT_SERIES = "zero-weight series"

Floats = NDArray[np.float64]
Masks = dict[str, NDArray[np.bool_]]


def weight_series(
    scores: Scores,
    undefined: Masks,
    weights: Floats,
    model_count: int,
    get_labels: Callable[[NDArray[np.intp]], list[Labels]],
    excluded: Masks | None = None,
) -> Scores:
    """Weight each series by its pairs' mean weight, or by 0 if any model's score is undefined.

    `excluded` marks the series that are undefined for other models, and is updated in place.
    """
    counts = scores.counts["count"]
    mean_weights = weights / (counts if counts.all() else np.maximum(counts, 1))
    if not mean_weights.all():
        scores.counts[_ZERO_WEIGHT_SERIES] = (mean_weights == 0) & (counts > 0)
    if excluded is None:
        excluded = {}
    for name, is_undefined in undefined.items():
        if model_count > 1:
            is_undefined = is_undefined.reshape(-1, model_count).any(axis=1)
        excluded[name] = is_undefined | excluded.get(name, False)
    for name, values in scores.values.items():
        scores.weights[name] = mean_weights
        if name not in excluded:
            continue
        is_excluded = np.repeat(excluded[name], model_count)
        values[is_excluded] = 0
        excluded_series = np.flatnonzero(excluded[name] & (mean_weights[::model_count] > 0))
        if excluded_series.size:
            scores.weights[name] = np.where(is_excluded, 0, mean_weights)
            scores.excluded[name] = [get_labels(excluded_series)]
    return scores


def average_cutoffs(cutoffs: Scores, series: Codes, model_count: int) -> Scores:
    """Average each series over its cutoffs, and weight it by the mean weight of all its pairs."""
    scores = average_scores(cutoffs, series, int(series[-1]) + 1, model_count)
    mean_weights = scores.counts[WEIGHT_SUM] / np.maximum(scores.counts["count"], 1)
    scores.weights = {
        name: np.where(totals > 0, mean_weights, 0) for name, totals in scores.weights.items()
    }
    return scores


class _Weighting(NamedTuple):
    """What a weighted average needs of one array of weights."""

    totals: Floats  # by output group
    factors: Floats | None  # the rescaled weights, or None if all are 1
    denominators: Floats  # the totals of `factors`, with 1 in place of 0


@np.errstate(all="ignore")
def average_scores(
    scores: Scores, groups: Codes | None, group_count: int, model_count: int
) -> Scores:
    """Average the items of each output group. `groups` is None if there is only one."""
    rows = None if groups is None else get_state_rows(groups, model_count)

    def sum_groups(array: NDArray[Any]) -> Floats:
        if array.strides == (0,) and not array[:1].any():
            return np.zeros(group_count * model_count)
        if rows is None:  # summing along a contiguous axis is pairwise, and so accurate
            return np.ascontiguousarray(array.reshape(-1, model_count).T, np.float64).sum(axis=1)
        totals = np.zeros((group_count * model_count, 2))  # each sum and its compensation
        sum_by_group(np.ascontiguousarray(array, np.float64), rows, totals)
        sums, compensations = totals.T
        return np.where(np.isfinite(sums), sums + compensations, sums)

    def build_weighting(weights: Floats) -> _Weighting:
        totals = sum_groups(weights)
        is_one = weights == 1
        if is_one.all():
            return _Weighting(totals, None, np.where(totals > 0, totals, 1))
        if (is_one | (weights == 0)).all():
            return _Weighting(totals, weights, np.where(totals > 0, totals, 1))
        # Scaling by a power of two is exact, and weights below 1 make no product overflow.
        _, exponents = np.frexp(totals)
        scales = np.ldexp(1.0, np.clip(-exponents, -1000, 1000))
        row_scales = np.tile(scales, weights.size // model_count) if rows is None else scales[rows]
        return _Weighting(totals, weights * row_scales, np.where(totals > 0, totals * scales, 1))

    averages = {}
    total_weights = {}
    weightings: dict[int, _Weighting] = {}  # by id, since most metrics share one array
    for name, weights in scores.weights.items():
        if id(weights) not in weightings:
            weightings[id(weights)] = build_weighting(weights)
        weighting = weightings[id(weights)]
        values = scores.values[name]
        if weighting.factors is not None:
            values = values * weighting.factors
        averages[name] = sum_groups(values) / weighting.denominators
        total_weights[name] = weighting.totals
    counts = {name: sum_groups(array) for name, array in scores.counts.items()}
    return dataclasses.replace(scores, values=averages, counts=counts, weights=total_weights)


def finalize_averages(scores: Scores, over: str) -> Scores:
    """Drop the temporary counts and weights. `over` names what was averaged, for warnings."""
    scores.counts.pop(WEIGHT_SUM, None)
    zero_weight_counts = scores.counts.pop(_ZERO_WEIGHT_SERIES, None)
    for name, total_weights in scores.weights.items():
        is_empty = total_weights == 0
        scores.values[name][is_empty] = np.nan
        # A weight of 0 is deliberate, so it causes a warning only if the whole average is empty.
        if zero_weight_counts is not None:
            scores.undefined[name, NO_WEIGHT] = int(np.count_nonzero(zero_weight_counts[is_empty]))
    return dataclasses.replace(
        scores, undefined=+scores.undefined, weights={}, averaged=dict.fromkeys(scores.values, over)
    )
