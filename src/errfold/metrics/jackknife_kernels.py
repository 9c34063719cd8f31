"""The jackknife's kernels.

Arrays are indexed [cluster, model], and the clusters of group g begin at `starts[g]`. A replicate
is the score computed without one cluster.
"""

from math import nan

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import inline_function, kernel
from errfold.kernels.signatures import INTEGERS, array_type, uint64

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

# The statistics whose variance `compute_variances` can estimate.
VALUE, DIFFERENCE, SKILL = range(3)

_MATRIX = array_type(np.float64, 2)
_RELATIVE_TOLERANCE = 4 * 2.0**-52  # replicates that differ by less count as constant


@inline_function
def _add_compensated(total: float, compensation: float, value: float) -> tuple[float, float]:
    """Return `total + value`, and `compensation` plus the rounding error of that sum."""
    rounded = total + value
    added = rounded - total
    return rounded, compensation + ((total - (rounded - added)) + (value - added))


def _check_average_arguments(
    values: Floats, weights: Floats, starts: Indices, replicates: Floats
) -> bool:
    shapes_match = values.shape == weights.shape == replicates.shape
    return shapes_match and are_in_bounds(starts, len(values) + 1)


@kernel(_MATRIX, _MATRIX, INTEGERS, _MATRIX, argument_check=_check_average_arguments)
def compute_average_replicates(
    values: Floats, weights: Floats, starts: Indices, replicates: Floats
) -> None:
    """Fill `replicates` with each group's weighted average of `values` without each cluster.

    The totals are compensated, so subtracting even a dominant cluster loses no precision.
    """
    for group in range(starts.size - 1):
        for model in range(values.shape[1]):
            total = total_compensation = 0.0
            total_weight = weight_compensation = 0.0
            for cluster in range(starts[group], starts[group + 1]):
                weight = weights[uint64(cluster), model]
                total, total_compensation = _add_compensated(
                    total, total_compensation, weight * values[uint64(cluster), model]
                )
                total_weight, weight_compensation = _add_compensated(
                    total_weight, weight_compensation, weight
                )
            for cluster in range(starts[group], starts[group + 1]):
                weight = weights[uint64(cluster), model]
                remainder = (total - weight * values[uint64(cluster), model]) + total_compensation
                remaining_weight = (total_weight - weight) + weight_compensation
                replicates[uint64(cluster), model] = remainder / remaining_weight


@inline_function
def _compute_statistic(kind: int, scores: Floats, model: int, baseline: int, best: float) -> float:
    if kind == VALUE:
        return scores[model]
    if kind == DIFFERENCE:
        return scores[model] - scores[baseline]
    return abs(scores[model] - best) / abs(scores[baseline] - best)


def _check_variance_arguments(
    replicates: Floats,
    full_scores: Floats,
    starts: Indices,
    kind: int,
    baseline: int,
    horizon: int,
    best: float,
    variances: Floats,
) -> bool:
    return (
        full_scores.shape == variances.shape == (starts.size - 1, replicates.shape[1])
        and are_in_bounds(starts, len(replicates) + 1)
        and 0 <= baseline < full_scores.shape[1]
    )


@kernel(
    _MATRIX, _MATRIX, INTEGERS, int, int, int, float, _MATRIX,
    argument_check=_check_variance_arguments,
)  # fmt: skip
def compute_variances(
    replicates: Floats,
    full_scores: Floats,
    starts: Indices,
    kind: int,
    baseline: int,
    horizon: int,
    best: float,
    variances: Floats,
) -> None:
    """Fill `variances[group, model]` for the statistic `kind`, with NaN where it is not above 0."""
    for group in range(starts.size - 1):
        start = starts[group]
        stop = starts[group + 1]
        count = stop - start
        for model in range(replicates.shape[1]):
            variances[group, model] = nan
            if count <= horizon or (kind != VALUE and model == baseline):
                continue
            # The full statistic is so close to the replicates' mean that one pass loses no digits.
            centre = _compute_statistic(kind, full_scores[group], model, baseline, best)
            total = squares = 0.0
            for cluster in range(start, stop):
                scores = replicates[uint64(cluster)]
                offset = _compute_statistic(kind, scores, model, baseline, best) - centre
                total += offset
                squares += offset * offset
            mean = total / count
            dispersion = squares - total * mean

            magnitude = abs(centre)
            if kind == DIFFERENCE:
                magnitude = max(magnitude, abs(full_scores[group, model]))
            noise = count * (_RELATIVE_TOLERANCE * magnitude) ** 2 + _RELATIVE_TOLERANCE * squares
            exceeds_noise = dispersion > noise

            if horizon > 1:  # add the autocovariances up to the lag horizon - 1
                window = 0.0  # the sum of the deviations of the horizon - 1 preceding clusters
                for cluster in range(start, stop):
                    scores = replicates[uint64(cluster)]
                    offset = _compute_statistic(kind, scores, model, baseline, best) - centre
                    dispersion += 2 * (offset - mean) * window
                    window += offset - mean
                    oldest = cluster + 1 - horizon
                    if oldest >= start:
                        scores = replicates[uint64(oldest)]
                        offset = _compute_statistic(kind, scores, model, baseline, best) - centre
                        window -= offset - mean

            # Harvey, Leybourne and Newbold's correction, which is n / (n - 1) at a horizon of 1.
            correction = count / (count + 1 - 2 * horizon + horizon * (horizon - 1) / count)
            if exceeds_noise and dispersion > 0.0:
                variances[group, model] = dispersion * ((count - 1) / count) ** 2 * correction
