"""Metrics of events, which are values at or above a threshold."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from errfold.metrics.definition import Definition, Family, Metadata
from errfold.metrics.terms import EventFraction, Numeric, Term, Total


def round_threshold(threshold: float) -> float:
    """Return the float32 that prints as a fractional `threshold`, if any, or else `threshold`.

    A reading of 0.7 is stored as 0.69999999 in float32, and must still reach the threshold 0.7.
    """
    with np.errstate(over="ignore"):
        rounded = np.float32(threshold)
    prints_as_threshold = float(str(rounded)) == threshold
    return float(rounded) if prints_as_threshold and not threshold.is_integer() else threshold


def _is_event(value: float, threshold: float, rounded: float) -> bool:
    return (value >= threshold) | (value == rounded)


def _is_hit(y: float, p: float, threshold: float, rounded: float) -> bool:
    return _is_event(y, threshold, rounded) & _is_event(p, threshold, rounded)


def _is_miss(y: float, p: float, threshold: float, rounded: float) -> bool:
    return _is_event(y, threshold, rounded) & (not _is_event(p, threshold, rounded))


def _is_false_alarm(y: float, p: float, threshold: float, rounded: float) -> bool:
    return _is_miss(p, y, threshold, rounded)


def _is_correct_negative(y: float, p: float, threshold: float, rounded: float) -> bool:
    return not (_is_event(y, threshold, rounded) | _is_event(p, threshold, rounded))


def _compute_brier_score(y: float, fraction: float, threshold: float, rounded: float) -> float:
    error = fraction - (1.0 if _is_event(y, threshold, rounded) else 0.0)
    return error * error


def _compute_ets(
    hits: Numeric, misses: Numeric, false_alarms: Numeric, negatives: Numeric
) -> Numeric:
    """In this form, the hits above chance are exactly 0 if the events are all or none."""
    total = hits + misses + false_alarms + negatives
    hits_above_chance = hits * (negatives / total) - misses * (false_alarms / total)
    return hits_above_chance / (hits_above_chance + (misses + false_alarms))


_OUTCOMES = {
    "hits": _is_hit,
    "misses": _is_miss,
    "false_alarms": _is_false_alarm,
    "correct_negatives": _is_correct_negative,
}


def _build_threshold_family(
    family: str,
    build_definition: Callable[[str, float, float], Definition],
    example: float,
    metadata: Metadata,
) -> Family:
    """`build_definition` takes the metric's name, the threshold, and its rounded value."""
    return Family(
        family,
        lambda name, threshold: build_definition(name, threshold, round_threshold(threshold)),
        lambda _: True,
        "the threshold must be finite",
        examples=(example,),
        metadata=metadata,
    )


def _build_contingency_family(
    family: str,
    outcomes: Sequence[str],
    finish: Callable[..., Numeric],
    best: float,
    undefined_if: str,
    metadata: Metadata,
) -> Family:
    """`finish` takes the total weight of each of the `outcomes`."""

    def build_definition(name: str, threshold: float, rounded: float) -> Definition:
        totals = [
            Total(
                Term(
                    outcome,
                    _OUTCOMES[outcome],
                    underflows="never",
                    threshold=threshold,
                    rounded=rounded,
                )
            )
            for outcome in outcomes
        ]
        return Definition(name, *totals, finish=finish, best=best, undefined_if=undefined_if)

    return _build_threshold_family(family, build_definition, 5, metadata)


def _define_brier_score(name: str, threshold: float, rounded: float) -> Definition:
    fraction = EventFraction(threshold, rounded)
    term = Term(
        "brier", _compute_brier_score, fraction=fraction, threshold=threshold, rounded=rounded
    )
    return Definition(name, term)


METRICS: list[Definition | Family] = [
    _build_contingency_family(
        "pod",
        ["hits", "misses"],
        lambda hits, misses: hits / (hits + misses),
        best=1,
        undefined_if="no event is observed",
        metadata=Metadata("H / (H + M)", 0, 1, "higher is better"),
    ),
    _build_contingency_family(
        "far",
        ["hits", "false_alarms"],
        lambda hits, false_alarms: false_alarms / (hits + false_alarms),
        best=0,
        undefined_if="no event is predicted",
        metadata=Metadata("F / (H + F)", 0, 1),
    ),
    _build_contingency_family(
        "csi",
        ["hits", "misses", "false_alarms"],
        lambda hits, misses, false_alarms: hits / (hits + misses + false_alarms),
        best=1,
        undefined_if="no event is observed or predicted",
        metadata=Metadata("H / (H + M + F)", 0, 1, "higher is better"),
    ),
    _build_contingency_family(
        "frequency_bias",
        ["hits", "misses", "false_alarms"],
        lambda hits, misses, false_alarms: (hits + false_alarms) / (hits + misses),
        best=1,
        undefined_if="no event is observed",
        metadata=Metadata("(H + F) / (H + M)", 0, inf, "best at 1"),
    ),
    _build_contingency_family(
        "ets",
        list(_OUTCOMES),
        _compute_ets,
        best=1,
        undefined_if="every value is an event, or none is",
        metadata=Metadata(
            "(H - R) / (H + M + F - R), with R = (H + M) * (H + F) / count",
            -1 / 3,
            1,
            "higher is better",
        ),
    ),
    _build_threshold_family(
        "brier", _define_brier_score, 0.5, Metadata("mean((mean(x >= 0.5) - (y >= 0.5))^2)", 0, 1)
    ),
]
