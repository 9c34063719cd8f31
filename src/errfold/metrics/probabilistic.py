"""Metrics of quantiles, intervals and ensembles."""

from collections.abc import Callable
from math import inf

from errfold.errors import CrossedQuantilesWarning
from errfold.metrics.definition import Definition, Family, Metadata
from errfold.metrics.errors import ABS_TRUTH, ALL_ZERO, NO_SCALE, SQUARED_ERROR
from errfold.metrics.terms import (
    SCALE_MAE,
    Level,
    Numeric,
    Summary,
    Term,
    TermFunction,
    Total,
    Undefined,
    sqrt,
)

# Every plan with `has_quantiles` includes this term.
CROSSED = Undefined(
    "crossed", lambda summary: summary != 0.0, CrossedQuantilesWarning, summary=Summary.CROSSED
)


def _get_summary(summary: float) -> float:
    return summary


def _compute_winkler_score(y: float, low: float, high: float, penalty: float) -> float:
    distance = (low - y if y < low else 0.0) + (y - high if y > high else 0.0)
    return (high - low) + penalty * distance


def _build_interval_term(name: str, function: TermFunction, percent: float, **given: float) -> Term:
    low = Level((100 - percent) / 200)
    high = Level((100 + percent) / 200)
    return Term(name, function, low=low, high=high, **given)  # type: ignore[arg-type]


def _build_winkler_term(percent: float) -> Term:
    return _build_interval_term(
        "winkler", _compute_winkler_score, percent, penalty=200 / (100 - percent)
    )


def _build_interval_family(
    family: str, build_definition: Callable[[str, float], Definition], metadata: Metadata
) -> Family:
    constraint = "the interval's level is a percentage, at least 1 and below 100"
    return Family(
        family,
        build_definition,
        lambda percent: 1 <= percent < 100,
        constraint,
        examples=(80,),
        metadata=metadata,
    )


def _double_loss(loss: Numeric) -> Numeric:
    return 2 * loss


_PINBALL = Term("mean_pinball", _get_summary, summary=Summary.PINBALL)

METRICS: list[Definition | Family] = [
    Definition(
        "pinball",
        _PINBALL,
        summary="mean pinball loss over all the levels",
        metadata=Metadata(
            "the mean of pinball_0.9 and its like, over all the levels", example=1.217, unit="data"
        ),
    ),
    Definition(
        "wis",
        Term("wis", _get_summary, summary=Summary.SYMMETRIC_PINBALL),
        finish=_double_loss,
        summary="weighted interval score",
        metadata=Metadata(
            "2 * pinball, over symmetric levels with a median", example=2.433, unit="data"
        ),
    ),
    Definition(
        "wis_dispersion",
        Term("wis_dispersion", _get_summary, summary=Summary.DISPERSION),
        summary="part of the weighted interval score that is due to the intervals' widths",
        metadata=Metadata(
            "2 / levels * mean(sum over intervals of low's level * (high - low))",
            example=0.267,
            unit="data",
        ),
    ),
    Definition(
        "wis_overprediction",
        Term("wis_overprediction", _get_summary, summary=Summary.OVERPREDICTION),
        summary="part of the weighted interval score that is due to predictions above the truth",
        metadata=Metadata(
            "2 / levels * mean(max(-e, 0) / 2 + sum over intervals of max(low - y, 0))",
            example=0.833,
            unit="data",
        ),
    ),
    Definition(
        "wis_underprediction",
        Term("wis_underprediction", _get_summary, summary=Summary.UNDERPREDICTION),
        summary="part of the weighted interval score that is due to predictions below the truth",
        metadata=Metadata(
            "2 / levels * mean(max(e, 0) / 2 + sum over intervals of max(y - high, 0))",
            example=1.333,
            unit="data",
        ),
    ),
    Definition(
        "wql",
        Total(_PINBALL),
        Total(ABS_TRUTH),
        finish=lambda loss, mean_abs_truth: 2 * loss / mean_abs_truth,
        summary="weighted quantile loss: twice the pinball loss, over the mean absolute truth",
        undefined_if=ALL_ZERO,
        metadata=Metadata("2 * pinball / mean(abs(y))", example=0.374),
    ),
    Definition(
        "spl",
        _PINBALL,
        SCALE_MAE,
        finish=lambda loss, scale: loss / scale,
        summary="pinball loss divided by the mean absolute error of `scale`",
        undefined_if=NO_SCALE,
        metadata=Metadata("pinball / scale.mae", example=0.608),
    ),
    Family(
        "calibration",
        lambda name, level: Definition(
            name,
            Term("calibration", lambda y, quantile: y <= quantile, quantile=Level(level)),
            best=None,
        ),
        lambda level: 0 <= level <= 1,
        "the level must be between 0 and 1",
        examples=(0.9,),
        metadata=Metadata("mean(y <= the 0.9 quantile)", 0, 1, "best near 0.9"),
    ),
    _build_interval_family(
        "coverage",
        lambda name, percent: Definition(
            name,
            _build_interval_term(
                "coverage", lambda y, low, high: (low <= y) & (y <= high), percent
            ),
            best=None,
        ),
        metadata=Metadata(
            "mean(low <= y <= high), for the central 80% interval", 0, 1, "best near 0.8"
        ),
    ),
    _build_interval_family(
        "width",
        lambda name, percent: Definition(
            name, _build_interval_term("width", lambda low, high: high - low, percent), best=None
        ),
        metadata=Metadata(
            "mean(high - low), for the central 80% interval",
            -inf,
            inf,
            "negative if quantiles cross",
            unit="data",
        ),
    ),
    _build_interval_family(
        "winkler",
        lambda name, percent: Definition(name, _build_winkler_term(percent)),
        metadata=Metadata(
            "width_80 + 2 / (1 - 0.8) * mean(max(low - y, 0) + max(y - high, 0))", unit="data"
        ),
    ),
    _build_interval_family(
        "msis",
        lambda name, percent: Definition(
            name,
            _build_winkler_term(percent),
            SCALE_MAE,
            finish=lambda score, scale: score / scale,
            undefined_if=NO_SCALE,
        ),
        metadata=Metadata("winkler_80 / scale.mae"),
    ),
    Definition(
        "crps",
        Term("crps", _get_summary, summary=Summary.MEMBERS_PINBALL),
        finish=_double_loss,
        summary="continuous ranked probability score of an ensemble",
        metadata=Metadata(
            "mean(abs(x - y)) - mean(abs(x - x')) / 2, over all x and x'",
            example=0.889,
            unit="data",
        ),
    ),
    Definition(
        "crps_fair",
        Term("crps_fair", _get_summary, summary=Summary.FAIR_PINBALL),
        finish=_double_loss,
        summary="fair CRPS, which does not favour ensembles with more members",
        metadata=Metadata(
            "mean(abs(x - y)) - mean(abs(x - x')) / 2, where x' is not x",
            example=0.333,
            unit="data",
        ),
    ),
    Definition(
        "spread",
        Term("spread", _get_summary, summary=Summary.VARIANCE),
        finish=sqrt,
        best=None,
        summary="root of the mean variance of an ensemble's members",
        metadata=Metadata(
            "sqrt(mean(var(x))), with the unbiased variance",
            sign="best near rmse",
            example=2.517,
            unit="data",
        ),
    ),
    Definition(
        "spread_skill",
        Term("inflated_variance", _get_summary, summary=Summary.INFLATED_VARIANCE),
        SQUARED_ERROR,
        finish=lambda variance, mse: sqrt(variance) / sqrt(mse),
        best=1,
        summary="ratio of an ensemble's spread to the error of its mean",
        undefined_if="the ensemble's mean has no error",
        metadata=Metadata(
            "spread * sqrt((m + 1) / m) / rmse, for m members", sign="best at 1", example=2.179
        ),
    ),
    # The term takes the rank only so that each chunk computes it, as a label for `rank_histogram`.
    Definition("_rank_histogram", Total(Term("rank_weight", lambda rank: 1.0, rank=Summary.RANK))),
]
