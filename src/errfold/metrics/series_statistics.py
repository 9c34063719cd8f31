"""Medians, mean ranks and win rates over series.

Each is written as the plain mean of one contribution for each series, so the averaging and the
jackknife of other metrics serve it too.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.key_table import Codes
from errfold.metrics import jackknife_kernels as kernels
from errfold.metrics.definition import Definition, Percentile, SeriesStatistic
from errfold.metrics.scores import Variances
from errfold.runtime.libraries import import_optional

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]

_NORMAL_QUANTILE = 1.96  # sets the range of ranks over which the density at a median is estimated


@dataclasses.dataclass(frozen=True)
class Contributions:
    """One metric's statistic over the series of each group."""

    # Maps scores as [row, model], and each row's series index, to their contributions.
    compute: Callable[[Floats, Indices], Floats]
    # [group, model]: the change in the statistic if one series crosses its rival or the median.
    resolutions: Floats
    exact_values: Floats | None = None  # [group, model], if averaging would round them


@np.errstate(all="ignore")
def build_contributions(
    metric: Definition | Percentile,
    values: Floats,
    is_included: NDArray[np.bool_],
    groups: Codes,
    baseline: int | None,
) -> Contributions:
    """`values` has the scores as [series, model], and `groups` each series' group, ascending."""
    counts = np.bincount(groups[is_included], minlength=groups[-1] + 1)
    if metric.series_statistic is SeriesStatistic.MEDIAN:
        return _linearize_medians(values[is_included], groups, is_included, counts)
    best = (metric.base or metric).best
    assert best is not None
    resolutions = np.ones(values.shape[1]) / counts[:, None]
    if metric.series_statistic is SeriesStatistic.RANK:
        return Contributions(lambda scores, _: _rank_rows(abs(scores - best)), resolutions)
    assert baseline is not None
    return Contributions(lambda scores, _: _count_wins(abs(scores - best), baseline), resolutions)


def clip_interval(metric: Definition | Percentile, columns_by_suffix: dict[str, Floats]) -> None:
    """Clip the symmetric interval of a win rate or a rank, as [group, model], to its range."""
    model_count = columns_by_suffix[""].shape[1]
    if metric.series_statistic is SeriesStatistic.WIN_RATE:
        limits = 0, 1
    elif metric.series_statistic is SeriesStatistic.RANK:
        limits = 1, model_count
    else:
        return
    for suffix in columns_by_suffix.keys() & {"_low", "_high"}:
        columns_by_suffix[suffix] = np.clip(columns_by_suffix[suffix], *limits)


def _count_wins(losses: Floats, baseline: int) -> Floats:
    reference = losses[:, [baseline]]
    wins = (losses < reference) + 0.5 * (losses == reference)
    return np.where(np.isnan(losses + reference), np.nan, wins)


def _rank_rows(losses: Floats) -> Floats:
    """Rank the items of each row from 1. Ties share their mean rank, and a NaN fills its row."""
    order = losses.argsort(axis=1)
    ordered = np.take_along_axis(losses, order, 1)
    is_first = np.ones(losses.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_first)
    tie_counts = np.diff(starts, append=losses.size)
    mean_ranks = starts % losses.shape[1] + (tie_counts + 1) / 2
    ranks = np.empty(losses.shape)
    np.put_along_axis(ranks, order, np.repeat(mean_ranks, tie_counts).reshape(losses.shape), 1)
    ranks[np.isnan(ordered[:, -1])] = np.nan
    return ranks


def _linearize_medians(
    values: Floats, groups: Codes, is_included: NDArray[np.bool_], counts: NDArray[np.intp]
) -> Contributions:
    """Use the median's influence function, since the jackknife of a median is inconsistent.

    A series contributes the median, plus or minus half the reciprocal of the scores' density there.
    """
    included_groups = groups[is_included]
    ordered = np.full((len(values) + 1, values.shape[1]), np.nan)  # empty groups read the last row
    for model, column in enumerate(values.T):
        is_one_group = counts.size == 1
        ordered[:-1, model] = (
            np.sort(column) if is_one_group else column[np.lexsort((column, included_groups))]
        )
    starts = counts.cumsum() - counts

    def take_ranks(ranks: NDArray[np.intp]) -> Floats:
        return ordered[np.where(counts > 0, starts + ranks, -1)]

    medians = take_ranks((counts - 1) // 2) / 2 + take_ranks(counts // 2) / 2
    medians[np.isnan(take_ranks(counts - 1))] = np.nan
    low_ranks = np.rint((counts - 1 - _NORMAL_QUANTILE * np.sqrt(counts)) / 2).astype(np.intp)
    low_ranks = np.maximum(low_ranks, 0)
    high_ranks = counts - 1 - low_ranks
    rank_spans = np.maximum(high_ranks - low_ranks, 1)[:, None]
    spacings = (take_ranks(high_ranks) - take_ranks(low_ranks)) / rank_spans
    amplitudes = spacings * (counts[:, None] + 1) / 2

    signs = np.sign(values - medians[included_groups])
    sign_totals = [np.bincount(included_groups, column, counts.size) for column in signs.T]
    centres = medians - amplitudes * np.column_stack(sign_totals) / counts[:, None]

    def compute(scores: Floats, series: Indices) -> Floats:
        rows = groups[series]
        return centres[rows] + amplitudes[rows] * np.sign(scores - medians[rows])

    return Contributions(compute, spacings, medians)


@np.errstate(all="ignore")
def apply_variance_floor(
    metric: Definition | Percentile,
    contributions: Contributions,
    estimate: Variances,
    baseline: int | None,
) -> None:
    """Raise the variances to that of one series crossing over.

    The jackknife would otherwise find none for a model that wins on every series.
    """
    has_floor = (estimate.cluster_counts > 1) & (contributions.resolutions > 0)
    floors = np.full(estimate.values.shape, np.nan)
    floors[:] = np.where(has_floor, contributions.resolutions**2, np.nan)
    if baseline is not None:
        if contributions.exact_values is not None and metric.best is not None:
            floors[kernels.SKILL] /= (contributions.exact_values[:, [baseline]] - metric.best) ** 2
        floors[[kernels.DIFFERENCE, kernels.SKILL], :, baseline] = np.nan
        if metric.series_statistic is SeriesStatistic.WIN_RATE:
            floors[kernels.VALUE, :, baseline] = 0  # it always ties with itself
    np.fmax(estimate.values, floors, out=estimate.values)


@np.errstate(all="ignore")
def correct_for_saturation(
    metric: Definition | Percentile,
    contributions: Contributions,
    estimate: Variances,
    values: Floats,
    baseline: int | None,
) -> None:
    """Scale the variances of ranks and win rates so that their tests are on the probit scale.

    A shock that all series share drives them towards their limits, where they hardly vary any more.
    `values` has the metric as [group, model].
    """
    if metric.series_statistic is SeriesStatistic.MEDIAN:
        return
    fractions = {kernels.VALUE: values, kernels.DIFFERENCE: values}
    if metric.series_statistic is SeriesStatistic.RANK:
        rank_range = values.shape[1] - 1
        fractions[kernels.VALUE] = (values - 1) / rank_range
        fractions[kernels.DIFFERENCE] = 0.5 + (values - values[:, [baseline or 0]]) / rank_range / 2
    margins = contributions.resolutions / 2
    for statistic, fraction in fractions.items():
        clipped = np.clip(fraction, margins, 1 - margins)
        probits = import_optional("scipy.special", "stats").ndtri(clipped)
        densities = np.exp(-(probits**2) / 2) / np.sqrt(2 * np.pi)
        estimate.values[statistic] *= np.fmax((clipped - 0.5) / (probits * densities), 1) ** 2
