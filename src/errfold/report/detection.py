"""Tests for groups that stand out, and for trends. Each needs a large and a significant effect."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from errfold.report.pairs import Floats
from errfold.report.sums import Breakdown, Sums, divide

_FALSE_ALARM_RATE = 1e-3  # for one key and model, over all its groups
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_MEDIAN_INEFFICIENCY = 1.25  # the standard error of a median, over that of a mean
_MIN_GROUP_PAIRS = 5
_MIN_GROUPS_FOR_SPREAD = 8
_MIN_OWN_Z_SCORE = 3  # by a group's own variance, so that one large error does not flag it
_MIN_GROUP_DEVIATION_RATIO = 1.15
# The excess of a group's MAE as a fraction of the typical one, or its bias as one of the RMSE.
_MIN_GROUP_EFFECT = 0.25
_MIN_EFFECT_AMONG_FEW_GROUPS = 0.5  # whose usual spread is unknown
_MIN_TREND_BLOCKS = 6
_MAX_TREND_BLOCKS = 40
_MIN_TREND_WINDOW = 3  # blocks, whose median ignores one bad block
_MIN_TREND_PAIRS = 20  # at each end
_MIN_TREND_Z_SCORE = 5
_MIN_TREND_EFFECT = 0.1  # the change of the bias over the RMSE, or the relative one of the MAE
_MIN_ONSET_Z_SCORE = 4
_MAX_CHANGE_BEFORE_ONSET = 0.25  # as a fraction of the whole change


@dataclasses.dataclass
class BadGroups:
    groups: NDArray[np.intp]  # the worst first
    typical_maes: Floats  # for each of them

    def select(self, mask: NDArray[np.bool_]) -> BadGroups:
        return BadGroups(self.groups[mask], self.typical_maes[mask])


@dataclasses.dataclass
class Trend:
    """The pooled sums of the first and the last groups."""

    first: Sums
    last: Sums
    first_stop: int  # a group index, as is `last_start`
    last_start: int
    has_bias_changed: bool
    onset: int | None  # the first group that has changed, if those before it are flat


def find_bad_groups(sums: Sums, efficiency: float) -> BadGroups:
    """Find the groups of one model whose MAE or bias lies far from that of the others.

    `efficiency` is the effective sample size for each pair, which is below 1 for unequal weights.
    """
    groups = np.flatnonzero((sums.count * efficiency >= _MIN_GROUP_PAIRS) & (sums.weight > 0))
    sums = sums.take(groups)
    pooled = sums.pool()
    if len(groups) < 2 or not pooled.mse > 0:
        return BadGroups(groups[:0], np.zeros(0))
    threshold = math.sqrt(2 * math.log(len(groups) / _FALSE_ALARM_RATE))
    root_counts = np.sqrt(sums.count * efficiency)
    has_few_groups = len(groups) < _MIN_GROUPS_FOR_SPREAD
    min_effect = _MIN_EFFECT_AMONG_FEW_GROUPS if has_few_groups else _MIN_GROUP_EFFECT

    typical_maes, spread = _estimate_typical_maes(sums)
    log_ratios = _compute_logs(sums.mae / typical_maes)
    variation = np.nanmedian(divide(_compute_deviations(sums.mse, sums.mae), sums.mae))
    own_errors = _compute_deviations(sums.mse, sums.mae) / root_counts
    has_high_mae = (
        (log_ratios >= math.log1p(min_effect))
        & (log_ratios >= threshold * np.maximum(spread, variation / root_counts))
        & (sums.mae - typical_maes >= _MIN_OWN_Z_SCORE * own_errors)
    )

    # Errors are measured in each group's typical size, which may follow that of its truth.
    typical_rmses = typical_maes * np.nanmedian(divide(sums.rmse, sums.mae))
    deviations = _compute_deviations(sums.mse, sums.bias) / typical_rmses
    # A high MAE that is only a bias is judged against the other groups' biases instead.
    has_high_mae &= deviations >= _MIN_GROUP_DEVIATION_RATIO * _find_lower_median(deviations)
    biases = sums.bias / typical_rmses
    # Of two middle values, the one nearer to 0 is the typical one.
    middle = [np.quantile(biases, 0.5, method=method) for method in ("lower", "higher")]
    offsets = abs(biases - min(middle, key=abs))
    noise = np.maximum(_estimate_spread(biases), np.maximum(deviations, 1) / root_counts)
    has_bias = (np.minimum(offsets, abs(biases)) >= min_effect) & (offsets >= threshold * noise)

    flagged = np.flatnonzero(has_high_mae | has_bias)
    flagged = flagged[np.argsort(-log_ratios[flagged], kind="stable")]
    return BadGroups(groups[flagged], typical_maes[flagged])


def _estimate_typical_maes(sums: Sums) -> tuple[Floats, float]:
    """Return the MAE to expect of each group, and the spread of the logarithms around it.

    Where errors grow with the truth, a large group is not bad for being large.
    """
    typical_mae = _find_lower_median(sums.mae) or float(sums.pool().mae)
    flat = np.full(len(sums), typical_mae)
    flat_spread = _estimate_spread(_compute_logs(sums.mae / flat))
    if not (sums.abs_truth > 0).all():
        return flat, flat_spread
    typical_wape = _find_lower_median(sums.abs_error / sums.abs_truth)
    if not typical_wape:
        return flat, flat_spread
    proportional = typical_wape * sums.abs_truth / sums.weight
    if len(sums) < _MIN_GROUPS_FOR_SPREAD:  # too few to tell which holds
        return np.maximum(flat, proportional), 0
    spread = _estimate_spread(_compute_logs(sums.mae / proportional))
    return (proportional, spread) if spread < flat_spread / 2 else (flat, flat_spread)


def find_trend(breakdown: Breakdown, model: int, efficiency: float) -> Trend | None:
    """Compare the two ends of an ordered key, against the noise between neighbouring blocks."""
    if breakdown.ordered_key is None:
        return None
    starts = breakdown.split_blocks(_MAX_TREND_BLOCKS)
    blocks = breakdown.add_blocks(starts).select_model(model)
    starts = starts[blocks.weight > 0]
    blocks = blocks.take(blocks.weight > 0)
    if len(blocks) < _MIN_TREND_BLOCKS:
        return None
    root_counts = np.sqrt(blocks.count * efficiency)
    bias_errors = _compute_deviations(blocks.mse, blocks.bias) / root_counts
    mae_errors = _compute_deviations(blocks.mse, blocks.mae) / root_counts
    for window in sorted({_MIN_TREND_WINDOW, max(len(blocks) // 4, _MIN_TREND_WINDOW)}):
        first = blocks.take(slice(window)).pool()
        last = blocks.take(slice(-window, None)).pool()
        if min(first.count, last.count) * efficiency < _MIN_TREND_PAIRS:
            continue
        bias_change = _measure_change(blocks.bias, bias_errors, window)
        mae_change = _measure_change(blocks.mae, mae_errors, window)
        has_bias_changed = bias_change > _MIN_TREND_EFFECT * min(first.rmse, last.rmse)
        has_mae_changed = mae_change > _MIN_TREND_EFFECT * min(first.mae, last.mae)
        if has_bias_changed or has_mae_changed:
            edges = int(starts[window]), int(starts[-window])
            block = _find_onset(blocks.bias if has_bias_changed else blocks.mae)
            onset = None if block is None else int(starts[block])
            return Trend(first, last, *edges, bool(has_bias_changed), onset)
    return None


def _find_onset(values: Floats) -> int | None:
    """Return the index at which a step or a ramp starts, if that fits better than a line."""
    indices = np.arange(len(values))
    values = values / abs(values).max()
    values -= values.mean()
    onsets = indices[_MIN_TREND_WINDOW:-1]
    ramps = np.maximum(indices - onsets[:, None] + 1, 0)
    shapes = np.vstack([ramps, ramps > 0, indices]).astype(float)
    shapes -= shapes.mean(axis=1, keepdims=True)
    fits = shapes * (shapes @ values / np.square(shapes).sum(axis=1))[:, None]
    residuals = np.square(values - fits).sum(axis=1)
    best = int(residuals[:-1].argmin())
    onset = int(onsets[best % len(onsets)])
    noise_variance = residuals[best] / (len(values) - 3)
    is_significant = residuals[-1] - residuals[best] > _MIN_ONSET_Z_SCORE**2 * noise_variance
    earlier_change = abs(np.polyfit(indices[:onset], values[:onset], 1)[0]) * onset
    is_flat = earlier_change < _MAX_CHANGE_BEFORE_ONSET * np.ptp(fits[best])
    return onset if is_significant and is_flat else None


def _measure_change(values: Floats, standard_errors: Floats, window: int) -> float:
    """Return the distance between the medians of the two ends, or 0 if it may be noise."""
    change = abs(np.median(values[-window:]) - np.median(values[:window]))
    steps = np.diff(values)
    block_noise = _MAD_TO_DEVIATION * np.median(abs(steps - np.median(steps))) / math.sqrt(2)
    end_errors = np.median(standard_errors[:window]), np.median(standard_errors[-window:])
    noise = math.hypot(*[max(block_noise, error) for error in end_errors]) / math.sqrt(window)
    return float(change) if change > _MIN_TREND_Z_SCORE * _MEDIAN_INEFFICIENCY * noise else 0


def _compute_deviations(mean_squares: Floats, means: Floats) -> Floats:
    return np.sqrt(np.maximum(mean_squares - np.square(means), 0))


def _compute_logs(ratios: Floats) -> Floats:
    return np.log(np.maximum(ratios, np.finfo(float).eps))


def _find_lower_median(values: Floats) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def _estimate_spread(values: Floats) -> float:
    """Return a standard deviation that ignores extreme values, or 0 for too few values."""
    if len(values) < _MIN_GROUPS_FOR_SPREAD:
        return 0
    return float(_MAD_TO_DEVIATION * np.median(abs(values - np.median(values))))
