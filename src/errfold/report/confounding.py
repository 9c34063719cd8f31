"""Separating the effects of keys that depend on each other."""

import dataclasses

import numpy as np

from errfold.output.frames import factorize_sorted
from errfold.report.analysis import Analysis
from errfold.report.detection import BadGroups, find_bad_groups
from errfold.report.pairs import Floats
from errfold.report.sums import Breakdown, divide


def adjust_for_horizon(analysis: Analysis, breakdown: Breakdown) -> Breakdown:
    """Return a breakdown by time as if each time had the same horizons. Others are unchanged.

    In a backtest, the first times have only short horizons, and the last only long ones. The sample
    gives each time's distribution of horizons.
    """
    horizon = next((item for item in analysis.breakdowns if item.is_horizon), None)
    if breakdown.role != "time" or horizon is None or len(horizon.sums) < 2:
        return breakdown
    sums, total = breakdown.regular_sums, analysis.regular_total
    times, horizons = breakdown.sample_groups, horizon.sample_groups
    assert times is not None and horizons is not None
    weights = np.ones(len(times)) if analysis.sample.weights is None else analysis.sample.weights
    time_weights = np.bincount(times, weights, len(sums))[:, None]

    def compute_expected(by_horizon: Floats, overall: Floats) -> Floats:
        totals = []
        for values in np.nan_to_num(by_horizon).T:
            totals.append(np.bincount(times, weights * values[horizons], len(sums)))
        return np.where(time_weights > 0, divide(np.column_stack(totals), time_weights), overall)

    def compute_factors(by_horizon: Floats, overall: Floats) -> Floats:
        expected = compute_expected(by_horizon, overall)
        return np.where(expected > 0, divide(overall, expected), 1)

    bias_offsets = compute_expected(horizon.regular_sums.bias, total.bias) - total.bias
    adjusted = dataclasses.replace(
        sums,
        error=sums.error - sums.weight * bias_offsets,
        abs_error=sums.abs_error * compute_factors(horizon.regular_sums.mae, total.mae),
        squared_error=sums.squared_error * compute_factors(horizon.regular_sums.mse, total.mse),
    )
    return dataclasses.replace(breakdown, regular_sums=adjusted)


def find_distinct_bad_groups(
    analysis: Analysis, model: int, efficiency: float
) -> dict[Breakdown, BadGroups]:
    """Return each key's bad groups, except those that the horizon or another key explains."""

    def find_in_key(breakdown: Breakdown) -> BadGroups:
        return find_bad_groups(breakdown.regular_sums.select_model(model), efficiency)

    bad = {breakdown: find_in_key(breakdown) for breakdown in analysis.key_breakdowns}
    for time in analysis.list_breakdowns("time"):
        if len(bad[time].groups):
            confirmed = find_in_key(adjust_for_horizon(analysis, time))
            bad[time] = bad[time].select(np.isin(bad[time].groups, confirmed.groups))

    for series in analysis.list_breakdowns("series"):
        bad_series = bad[series].groups
        if not len(bad_series):
            continue
        series_sums = series.regular_sums.select_model(model)
        is_regular = ~np.isin(np.arange(len(series_sums)), bad_series)
        is_explained = np.zeros(len(bad_series), bool)
        for column in bad:
            if column is series or column.name not in series.labels:
                continue
            parents = factorize_sorted(series.labels[column.name])[1]
            group_count = len(column.sums)
            if parents.max() + 1 != group_count:  # it has the bins of that column
                continue
            # A group is bad itself if most of its series are, or if it stays bad without those.
            remainder = series_sums.take(is_regular).add_groups(parents[is_regular], group_count)
            is_bad = np.bincount(parents, is_regular) < np.bincount(parents) / 2
            is_bad[find_bad_groups(remainder, efficiency).groups] = True
            is_bad[np.bincount(parents, ~is_regular) == 0] = True  # no series explains it
            bad[column] = bad[column].select(is_bad[bad[column].groups])
            is_explained |= np.isin(parents[bad_series], bad[column].groups)
        bad[series] = bad[series].select(~is_explained)
    return bad
