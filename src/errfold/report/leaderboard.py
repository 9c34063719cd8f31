"""The scores of all the pairs together, with intervals and win rates where the input allows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.engine.job import CallOptions
from errfold.errors import BadValueError, InputError
from errfold.metrics.plan import Plan, build_plan
from errfold.metrics.prefixes import split_prefixes
from errfold.output.frames import Columns, get_metric_names
from errfold.plots.values import Values
from errfold.report.captured_warnings import capture_warnings
from errfold.runtime.libraries import is_installed

DEFAULT_CONFIDENCE = 0.95


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One way to make the leaderboard's call."""

    plan: Plan
    options: CallOptions
    has_default_confidence: bool = False
    is_minimal: bool = False  # it has nothing beyond the caller's arguments


@dataclasses.dataclass
class Leaderboard:
    columns: Columns  # a row for each model
    options: CallOptions
    warnings: list[Warning]
    averages_series: bool = False  # whereas the breakdowns always pool their pairs

    @property
    def models(self) -> list[str]:
        return self.columns["model"].to_plain() if "model" in self.columns else [""]

    @property
    def baseline(self) -> int | None:
        baseline = self.options.baseline
        return None if baseline is None else self.models.index(str(baseline))

    @property
    def main_metric(self) -> Values | None:
        """The first metric that has a better and a worse direction."""
        for name in get_metric_names(self.columns):
            values = Values(self.columns, name, None)
            if values.best is not None and not values.is_signed:
                return values
        return None

    def is_averaged(self, metric: str) -> bool:
        """Return whether `metric` is a mean of the series' scores."""
        prefixes, _ = split_prefixes(metric)
        return self.averages_series and "pooled_" not in prefixes and "median_" not in prefixes

    def rank_models(self) -> NDArray[np.intp]:
        """Return the models' indices from the best to the worst."""
        models = np.arange(len(self.models))
        values = self.main_metric
        return models if values is None else values.rank_labels(models, len(models))

    def get_value(self, column: str, model: int) -> float:
        """Return NaN if the column is absent."""
        return float(self.columns[column].values[model]) if column in self.columns else np.nan


def build_leaderboard(
    score: Callable[[Attempt], Columns],
    plan: Plan,
    options: CallOptions,
    has_series: bool,
    is_rereadable: bool,
) -> Leaderboard:
    """Return the first attempt that the input supports, or raise the last one's error."""
    *optional_attempts, last_attempt = _list_attempts(plan, options, has_series, is_rereadable)
    for attempt in optional_attempts:
        try:
            leaderboard = _run_attempt(score, attempt, has_series)
        except BadValueError:
            raise
        except InputError:
            continue
        if not attempt.has_default_confidence or _has_all_intervals(leaderboard.columns):
            return leaderboard
    return _run_attempt(score, last_attempt, has_series)


def _run_attempt(
    score: Callable[[Attempt], Columns], attempt: Attempt, has_series: bool
) -> Leaderboard:
    with capture_warnings() as warnings:
        return Leaderboard(score(attempt), attempt.options, warnings, has_series)


def _list_attempts(
    plan: Plan, options: CallOptions, has_series: bool, is_rereadable: bool
) -> Iterator[Attempt]:
    plan = build_plan(plan.options["metrics"], None, plan.nan_policy, plan.max_indices)
    extended_plan = _add_win_rate(plan) if has_series and options.baseline is not None else plan
    if is_rereadable and options.confidence is None and is_installed("scipy"):
        with_intervals = options._replace(confidence=DEFAULT_CONFIDENCE)
        yield Attempt(extended_plan, with_intervals, has_default_confidence=True)
    yield Attempt(extended_plan, options)
    if is_rereadable:
        yield Attempt(plan, options, is_minimal=True)


def _add_win_rate(plan: Plan) -> Plan:
    """Add the win rate of the first metric that can have one."""
    for metric in plan.metrics:
        if metric.best is None:
            continue
        metrics = [*plan.options["metrics"], f"win_rate_{metric.name}"]
        try:
            return build_plan(metrics, None, plan.nan_policy, plan.max_indices)
        except InputError:
            continue
    return plan


def _has_all_intervals(columns: Columns) -> bool:
    if not columns["count"].values.all():
        return False
    for name in get_metric_names(columns):
        bound = columns.get(f"{name}_low")
        if bound is not None and (np.isnan(bound.values) > np.isnan(columns[name].values)).any():
            return False
    return True
