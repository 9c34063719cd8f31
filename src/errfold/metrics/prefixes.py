"""The prefixes that derive one metric from another, such as `pooled_` and `median_`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from errfold.errors import InputError
from errfold.metrics.definition import Definition, Metadata, Percentile, SeriesStatistic
from errfold.metrics.terms import FixedSlot, Statistic, Term, Total

type AnyMetric = Definition | Percentile


class Prefix(NamedTuple):
    derive: Callable[[str, AnyMetric], AnyMetric]  # takes the full name and the rest's metric
    metadata: Metadata  # for the prefix before mae
    keeps_unit: bool = True  # the scores have the unit, range and direction of the rest


def _create_error(name: str, cause: str) -> InputError:
    return InputError("invalid metric {name!r}: {cause}", name=name, cause=cause)


def _derive_pooled(name: str, metric: AnyMetric) -> Definition:
    if isinstance(metric, Percentile):
        raise _create_error(name, "only summed metrics can be pooled")
    _validate_is_averaged(name, metric)
    return metric.pooled


def _validate_is_averaged(name: str, metric: AnyMetric) -> None:
    if metric.unpooled or metric.series_statistic:
        raise _create_error(
            name, "pooled_, median_, rank_ and win_rate_ each replace the mean over series: use one"
        )


def _derive_unweighted(name: str, metric: AnyMetric) -> Definition:
    if isinstance(metric, Percentile):
        raise _create_error(name, "only summed metrics take the prefix unweighted_")
    if not metric.is_weighted:
        raise _create_error(name, f"{metric.name} is already unweighted")
    derived = metric.derive(name)
    derived.statistics = tuple(_remove_weights(name, item) for item in metric.statistics)
    derived.is_weighted = False
    return derived


def _remove_weights(name: str, statistic: Statistic) -> Statistic:
    if isinstance(statistic, FixedSlot):
        return statistic
    term = statistic.term if isinstance(statistic, Total) else statistic
    assert isinstance(term, Term)
    if term.slope or "lag_points" in term.arguments:
        raise _create_error(name, "the wrmse metrics are defined by their weights: use rmse")
    unweighted = term.copy_without_weights()
    return Total(unweighted) if isinstance(statistic, Total) else unweighted


def _derive_over_series(statistic: SeriesStatistic, name: str, metric: AnyMetric) -> AnyMetric:
    _validate_is_averaged(name, metric)
    best = metric.best
    if statistic is not SeriesStatistic.MEDIAN:
        if best is None:
            raise _create_error(
                name, f"{metric.name} has no best value, so its scores cannot be ranked"
            )
        best = 1.0
    if isinstance(metric, Percentile):
        return dataclasses.replace(
            metric, name=name, best=best, series_statistic=statistic, base=metric
        )
    derived = metric.derive(name)
    derived.best = best
    derived.series_statistic = statistic
    return derived


PREFIXES = {
    "pooled_": Prefix(_derive_pooled, Metadata("mae of all pairs, ignoring series")),
    "unweighted_": Prefix(_derive_unweighted, Metadata("mae, ignoring the weights")),
    "median_": Prefix(
        functools.partial(_derive_over_series, SeriesStatistic.MEDIAN),
        Metadata("the median of the series' mae"),
    ),
    "rank_": Prefix(
        functools.partial(_derive_over_series, SeriesStatistic.RANK),
        Metadata("the model's mean rank by mae, over series", minimum=1),
        keeps_unit=False,
    ),
    "win_rate_": Prefix(
        functools.partial(_derive_over_series, SeriesStatistic.WIN_RATE),
        Metadata("the fraction of series whose mae beats the baseline's", 0, 1, "higher is better"),
        keeps_unit=False,
    ),
}


def split_prefixes(name: str) -> tuple[list[str], str]:
    """Return the prefixes that `name` starts with, in order, and the rest of it."""
    for prefix in PREFIXES:
        if name.startswith(prefix):
            prefixes, rest = split_prefixes(name.removeprefix(prefix))
            return [prefix, *prefixes], rest
    return [], name


def strip_unit_preserving_prefixes(name: str) -> str:
    """Return the name of the metric whose unit and direction the scores of `name` have."""
    prefixes, rest = split_prefixes(name)
    return rest if all(PREFIXES[prefix].keeps_unit for prefix in prefixes) else name
