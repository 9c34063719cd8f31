"""The plain statements that lead a report."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.report.analysis import Analysis, Calibration
from errfold.report.confounding import adjust_for_horizon, find_distinct_bad_groups
from errfold.report.detection import BadGroups, find_trend
from errfold.report.leaderboard import Leaderboard
from errfold.report.outliers import find_commonest_group
from errfold.report.scan import MIN_WORST_COUNT
from errfold.report.sums import Breakdown, Sums
from errfold.report.text import (
    count_nouns,
    format_key_labels,
    format_number,
    format_p_value,
    format_percent,
    join_words,
    shorten_text,
)

_MAX_NAMED_GROUPS = 4
_SQUARED_METRICS = {"mse", "rmse", "rmsse", "r2", "nse"}
_SIGNIFICANCE_LEVEL = 0.05
_MIN_Z_SCORE = 5
_MIN_BIAS = 0.2  # as a fraction of the RMSE
_MIN_CALIBRATION_ERROR = 0.03
_MAX_RARE_FRACTION = 0.1  # of the pairs, in a group that is named for holding the outliers
_MIN_CONCENTRATED_SHARE = 0.25
_PAIRS_PER_CONCENTRATED_PAIR = 1000


@dataclasses.dataclass
class Finding:
    headline: str
    detail: str
    # What the report shows about it: a section's name, or the breakdown of a key.
    subject: str | Breakdown
    topic: str  # models that share a subject and a topic share one finding
    model: int | None = None
    groups: NDArray[np.intp] | None = None  # of the breakdown, which its table highlights

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}".strip()


def list_findings(
    leaderboard: Leaderboard, analysis: Analysis | None, calibrations: list[Calibration]
) -> list[Finding]:
    """Return each model's findings, from the best model on."""
    findings = [*_compare_models(leaderboard)]
    if analysis is not None:
        findings += _compare_without_outliers(leaderboard, analysis)
    for model in leaderboard.rank_models().tolist():
        model_findings: list[Finding] = []
        if analysis is not None:
            model_findings += _describe_errors(analysis, model, leaderboard.averages_series)
            model_findings += _compare_series(analysis, leaderboard, model)
        for calibration in calibrations:
            if calibration.model == model:
                model_findings += _describe_calibration(calibration)
        findings += [dataclasses.replace(finding, model=model) for finding in model_findings]
    return findings


def merge_findings(findings: list[Finding], models: list[str]) -> list[Finding]:
    """Name the model in each finding, and state a finding that several models share once."""
    if len(models) == 1:
        return findings
    similar: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        subject = finding.subject if isinstance(finding.subject, str) else finding.subject.name
        similar.setdefault((subject, finding.topic), []).append(finding)
    merged = []
    for first, *others in similar.values():
        if first.model is not None:
            headline = f"{_name_model(models, first.model)}: {first.headline}"
            first = dataclasses.replace(first, headline=headline)
        if others:
            names = _abbreviate([_name_model(models, other.model or 0) for other in others])
            first = dataclasses.replace(first, detail=f"{first.detail} Likewise for {names}.")
        merged.append(first)
    return merged


def _name_model(models: list[str], model: int) -> str:
    return shorten_text(models[model])


def _abbreviate(names: list[str], total_count: int | None = None) -> str:
    shown = names[:_MAX_NAMED_GROUPS]
    hidden_count = (total_count or len(names)) - len(shown)
    return join_words([*shown, f"{hidden_count:,} more"] if hidden_count else shown)


def _compare_models(leaderboard: Leaderboard) -> Iterator[Finding]:
    values, models = leaderboard.main_metric, leaderboard.models
    if values is None or len(models) < 2:
        return
    best, second = leaderboard.rank_models()[:2].tolist()
    baseline = leaderboard.baseline
    other = second if baseline in (None, best) else baseline
    assert other is not None
    if not np.isfinite(values.raw[[best, other]]).all():
        return
    best_name, other_name = _name_model(models, best), _name_model(models, other)
    best_score, other_score = (format_number(values.raw[model], 4) for model in (best, other))
    metric = values.name
    if leaderboard.is_averaged(metric):
        metric += ", averaged over series"
    headline = f"{best_name} has the best {metric}: {best_score}, "
    headline += f"against {other_score} for {other_name}."
    if values.raw[best] == values.raw[other]:
        headline = f"{best_name} and {other_name} have the same {metric}: {best_score}."
    detail = ""
    p_value = leaderboard.get_value(f"{values.name}_p", other if baseline == best else best)
    if math.isfinite(p_value):
        verdict = "is more than chance" if p_value < _SIGNIFICANCE_LEVEL else "could be chance"
        detail = f"The difference {verdict} ({format_p_value(p_value)})."
    yield Finding(headline, detail, "leaderboard", "best")


def _name_pooled_metric(metric: str, averages_series: bool) -> str:
    return f"{metric} pooled over all pairs" if averages_series else metric


def _compare_without_outliers(leaderboard: Leaderboard, analysis: Analysis) -> Iterator[Finding]:
    """Report a change of the ranking by the RMSE if the main metric is squared, else by the MAE."""
    main_metric = leaderboard.main_metric
    is_squared = main_metric is not None and bool(_SQUARED_METRICS & {*main_metric.name.split("_")})
    before, after = (
        (sums.rmse if is_squared else sums.mae)[0]
        for sums in (analysis.total, analysis.regular_total)
    )
    if not ((before[:, None] < before) & (after[:, None] > after)).any():
        return
    scores = []
    for model in np.argsort(after, kind="stable").tolist():
        name = _name_model(leaderboard.models, model)
        scores.append(f"{format_number(after[model], 4)} for {name}")
    metric = _name_pooled_metric("RMSE" if is_squared else "MAE", leaderboard.averages_series)
    headline = f"The ranking changes without the {count_nouns(analysis.outlier_count, 'outlier')}."
    yield Finding(
        headline, f"The {metric} is then {_abbreviate(scores)}.", "leaderboard", "ranking"
    )


def _describe_errors(analysis: Analysis, model: int, averages_series: bool) -> Iterator[Finding]:
    yield from _describe_outliers(analysis, model, averages_series)
    efficiency = 1.0
    weights = analysis.sample.weights
    if weights is not None and weights.any():
        weights = weights / weights.max()
        efficiency = float(np.square(weights.mean()) / np.square(weights).mean())

    trends = []
    for breakdown, bad in find_distinct_bad_groups(analysis, model, efficiency).items():
        trend = [*_describe_trend(analysis, breakdown, model, efficiency)]
        if len(bad.groups) and not (trend and len(bad.groups) > _MAX_NAMED_GROUPS):
            yield _describe_bad_groups(breakdown, model, bad)
        trends += trend
    if not trends:  # otherwise the rows are probably in the order of that key
        for breakdown in analysis.list_breakdowns("row"):
            trends += _describe_trend(analysis, breakdown, model, efficiency)
    yield from trends
    if not any(trend.topic.startswith("bias") for trend in trends):
        yield from _describe_bias(analysis, model, efficiency)


def _describe_outliers(analysis: Analysis, model: int, averages_series: bool) -> Iterator[Finding]:
    ranked = analysis.worst[model]
    count = ranked.outlier_count
    if not count:  # a heavy tail has no gap, but may still hold much of the error
        count = min(MIN_WORST_COUNT, analysis.pair_count // _PAIRS_PER_CONCENTRATED_PAIR)
        if not ranked.error_shares[:count].sum() >= _MIN_CONCENTRATED_SHARE:
            return
    share = format_percent(min(ranked.error_shares[:count].sum(), np.nextafter(1, 0)))
    verb = "holds" if count == 1 else "hold"
    headline = f"{count:,} of {analysis.pair_count:,} pairs {verb} {share} of the squared error."
    pairs = ranked.pairs
    truth, prediction = (
        format_number(values[0], 6) for values in (pairs.truth, pairs.predictions[model])
    )
    detail = f"{'It' if count == 1 else 'The worst'} is at index {pairs.indices[0]}, "
    detail += f"where {truth} was predicted as {prediction}."
    for index, key in enumerate(analysis.keys):
        group, group_count = find_commonest_group(pairs.groups[index][:count])
        sampled_count = np.count_nonzero(analysis.sample.groups[index] == group)
        is_rare = sampled_count < _MAX_RARE_FRACTION * len(analysis.sample)
        if count > 2 and group_count > count / 2 and is_rare and not key.is_dropped:
            (label,) = format_key_labels(key.decode(np.array([group])))
            amount = "All" if group_count == count else f"{group_count:,} of them"
            detail += f" {amount} have the {shorten_text(key.name)} {label}."
    if ranked.outlier_count == analysis.outlier_count > 1:
        before, after = analysis.total.rmse[0, model], analysis.regular_total.rmse[0, model]
        detail += f" Without them, the {_name_pooled_metric('RMSE', averages_series)} is "
        detail += f"{format_number(after)}, not {format_number(before)}."
    yield Finding(headline, detail, "worst", str(np.sort(pairs.indices[:count]).tolist()))


def _describe_bad_groups(breakdown: Breakdown, model: int, bad: BadGroups) -> Finding:
    sums = breakdown.regular_sums.select_model(model)
    labels = breakdown.format_labels(bad.groups[:_MAX_NAMED_GROUPS])
    name = shorten_text(breakdown.name)
    worst = sums.take(bad.groups[:1]).pool()
    typical_mae = bad.typical_maes[0]
    ratio = format_number(worst.mae / typical_mae, 2)
    description = f"MAE is {format_number(float(worst.mae))}, {ratio} times the typical "
    description += format_number(typical_mae)
    if abs(worst.bias) > worst.mae / 4:  # a bias of this size can be what makes the group bad
        description += f", and its predictions are {_describe_direction(worst)}"
    error_share = format_percent(sums.error_share[bad.groups].sum())
    row_share = format_percent(sums.row_share[bad.groups].sum())
    has_outliers = breakdown.sums.count.sum() > breakdown.regular_sums.count.sum()
    shares = f"{row_share} of the pairs and {error_share} of the "
    shares += "remaining squared error" if has_outliers else "squared error"
    if len(bad.groups) == 1:
        headline = f"One {name} among {len(sums):,} is bad: {labels[0]}."
        detail = f"Its {description}. It has {shares}."
    else:
        headline = f"{len(bad.groups):,} of the {len(sums):,} groups of {name} are bad: "
        headline += f"{_abbreviate(labels, len(bad.groups))}."
        detail = f"The first one's {description}. Together they have {shares}."
    return Finding(
        headline, detail, breakdown, str(np.sort(bad.groups).tolist()), groups=bad.groups
    )


def _describe_trend(
    analysis: Analysis, breakdown: Breakdown, model: int, efficiency: float
) -> Iterator[Finding]:
    adjusted = adjust_for_horizon(analysis, breakdown)
    trend = find_trend(adjusted, model, efficiency)
    if trend is None:
        return
    if breakdown.role == "row":
        first_stop, last_start = breakdown.labels["row"].values[
            [trend.first_stop, trend.last_start]
        ]
        start, end = f"(before row {first_stop:,})", f"(from row {last_start:,})"
        name = "the order of the rows"
    else:
        labels = breakdown.format_labels([trend.first_stop - 1, trend.last_start])
        name = shorten_text(breakdown.name)
        start, end = f"(up to {labels[0]})", f"(from {labels[1]})"
    if adjusted is not breakdown:
        name += ", at equal horizon"
    onset = ""
    if trend.onset is not None:
        (label,) = breakdown.format_labels([trend.onset])
        onset = f" It is flat until about {'row ' if breakdown.role == 'row' else ''}{label}."
    biases = [format_number(float(sums.bias)) for sums in (trend.first, trend.last)]
    maes = [format_number(float(sums.mae)) for sums in (trend.first, trend.last)]
    if trend.has_bias_changed:
        detail = f"It goes from {biases[0]} {start} to {biases[1]} {end}"
        outcome = ""
        if abs(trend.last.bias) > abs(trend.first.bias):
            outcome = f", so predictions end up too {'low' if trend.last.bias > 0 else 'high'}"
        detail += f"{outcome}.{onset} The MAE goes from {maes[0]} to {maes[1]}."
        topic = f"bias {'rises' if trend.last.bias > trend.first.bias else 'falls'}{outcome}"
        yield Finding(f"The bias drifts with {name}.", detail, breakdown, topic)
    else:
        verb = "grows" if trend.last.mae > trend.first.mae else "shrinks"
        detail = f"The MAE drifts from {maes[0]} {start} to {maes[1]} {end}.{onset}"
        yield Finding(f"The error {verb} with {name}.", detail, breakdown, verb)


def _describe_bias(analysis: Analysis, model: int, efficiency: float) -> Iterator[Finding]:
    sums = analysis.regular_total.select_model(model).pool()
    fraction = abs(sums.bias / sums.rmse) if sums.rmse > 0 else 0.0
    if fraction >= _MIN_BIAS and fraction * math.sqrt(sums.count * efficiency) >= _MIN_Z_SCORE:
        headline = f"Predictions are {_describe_direction(sums)} on average."
        error = "remaining squared error" if analysis.outlier_count else "squared error"
        detail = f"That bias makes {format_percent(float(fraction**2))} of the {error}."
        yield Finding(headline, detail, "distribution", str(sums.bias > 0))


def _describe_direction(sums: Sums) -> str:
    return f"{format_number(float(abs(sums.bias)))} too {'low' if sums.bias > 0 else 'high'}"


def rank_regressions(series: Breakdown, model: int, baseline: int) -> NDArray[np.intp]:
    """Return the series whose MAE exceeds the baseline's, from the most added error down."""
    increases = series.sums.abs_error[:, model] - series.sums.abs_error[:, baseline]
    order = np.argsort(-increases, kind="stable")
    return order[increases[order] > 0]


def _compare_series(analysis: Analysis, leaderboard: Leaderboard, model: int) -> Iterator[Finding]:
    baseline = leaderboard.baseline
    if baseline is None or baseline == model:
        return
    for series in analysis.list_breakdowns("series"):
        worse = rank_regressions(series, model, baseline)
        if not len(worse):
            continue
        baseline_name = _name_model(leaderboard.models, baseline)
        headline = f"{len(worse):,} of {len(series.sums):,} series "
        headline += (
            f"{'has' if len(worse) == 1 else 'have'} a higher MAE than with {baseline_name}."
        )
        (label,) = series.format_labels(worse[:1])
        before, after = map(format_number, series.sums.mae[worse[0], [baseline, model]])
        detail = f"Series {label} adds the most error: its MAE goes from {before} to {after}."
        yield Finding(headline, detail, "regressions", str(model))


def _describe_calibration(calibration: Calibration) -> Iterator[Finding]:
    levels = calibration.levels
    offsets = calibration.fractions - levels
    errors = abs(offsets)
    noise = np.sqrt(levels * (1 - levels) / max(calibration.count, 1))
    is_off = errors >= np.maximum(_MIN_CALIBRATION_ERROR, _MIN_Z_SCORE * noise)
    if not is_off.any():
        return
    headline = "The quantiles are miscalibrated."
    if len(levels) > 1 and is_off[0] and is_off[-1]:
        directions = {
            (True, False): "too narrow",
            (False, True): "too wide",
            (True, True): "too high",
            (False, False): "too low",
        }
        headline = f"The quantiles are {directions[bool(offsets[0] > 0), bool(offsets[-1] > 0)]}."
    index = int(np.where(is_off, errors, 0).argmax())
    detail = f"{format_percent(calibration.fractions[index])} of the true values lie at or below "
    detail += f"the {levels[index]:g} quantile."
    yield Finding(headline, detail, "calibration", headline)
