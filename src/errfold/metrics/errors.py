"""Metrics of the errors' magnitude: plain, relative, scaled, and weighted by lag."""

from math import inf

from errfold.errors import UndefinedMAPEWarning, UndefinedSMAPEWarning
from errfold.metrics.definition import Definition, Metadata
from errfold.metrics.terms import (
    SCALE_MAE,
    SCALE_RMSE,
    TOTAL_ROW_COUNT,
    Bound,
    Maximum,
    Numeric,
    Term,
    Total,
    Undefined,
    sqrt,
)

_EPSILON = 2.0**-52
ALL_ZERO = "every true value is 0"
NO_SCALE = "a constant or too short history"


def _compute_symmetric_ratio(y: float, p: float) -> float:
    total = abs(y) + abs(p)
    overflow = total * 0.0  # NaN if `total` is infinite, where the quotient would be 0
    return abs(y - p) / (1.0 if total == 0.0 else total) + overflow


ERROR = Term("error", lambda y, p: y - p, underflows="never")
ABS_ERROR = Term("abs_error", lambda y, p: abs(y - p), underflows="never")
ABS_TRUTH = Term("abs_truth", lambda y: abs(y), underflows="never")
SQUARED_ERROR = Term("squared_error", lambda y, p: (y - p) * (y - p), underflows="as a square")
_SYMMETRIC_RATIO = Term(
    "symmetric_ratio",
    _compute_symmetric_ratio,
    undefined=Undefined("smape", lambda y, p: abs(y) + abs(p) == 0.0, UndefinedSMAPEWarning),
)
_RATIO = Term(
    "ratio",
    lambda y, p: abs(y - p) / (inf if y == 0.0 else abs(y)),
    undefined=Undefined("mape", lambda y: y == 0.0, UndefinedMAPEWarning),
)


def _compute_percentage(numerator: Numeric, denominator: Numeric) -> Numeric:
    return 100.0 * (numerator / denominator)


def _define_wrmse(
    weighting: str, term: Term, total: Total | None = None, *, metadata: Metadata
) -> Definition:
    return Definition(
        f"wrmse_{weighting}",
        term,
        total or TOTAL_ROW_COUNT,
        finish=lambda squares, total: sqrt(squares / total),
        metadata=metadata,
        undefined_if="lag_points sum to 0" if total else "",
    )


METRICS = [
    Definition(
        "bias",
        ERROR,
        best=None,
        summary="mean of y_true - y_pred: positive if predictions are too low",
        metadata=Metadata(
            "mean(e)", -inf, inf, "positive if predictions are too low", example=1.0, unit="data"
        ),
    ),
    Definition(
        "mae",
        ABS_ERROR,
        summary="mean absolute error",
        metadata=Metadata("mean(abs(e))", example=1.5, unit="data"),
    ),
    Definition(
        "mse",
        SQUARED_ERROR,
        summary="mean squared error",
        metadata=Metadata("mean(e^2)", example=4.5, unit="data^2"),
    ),
    Definition(
        "rmse",
        SQUARED_ERROR,
        finish=sqrt,
        summary="root mean squared error",
        metadata=Metadata("sqrt(mean(e^2))", example=2.121, unit="data"),
    ),
    Definition(
        "max_error",
        Maximum("max_error", lambda y, p: abs(y - p), underflows="never"),
        summary="largest absolute error",
        metadata=Metadata("max(abs(e))", example=4.0, unit="data"),
    ),
    Definition(
        "smape",
        _SYMMETRIC_RATIO,
        finish=lambda ratio: 100 * ratio,
        summary="symmetric mean absolute percentage error, from 0 to 100",
        metadata=Metadata(
            "100 * mean(abs(e) / (abs(y) + abs(p)))", 0, 100, example=15.606, unit="%"
        ),
    ),
    Definition(
        "smape200",
        _SYMMETRIC_RATIO,
        finish=lambda ratio: 200 * ratio,
        summary="SMAPE on the M3 and M4 competitions' scale, 0 to 200",
        metadata=Metadata(
            "200 * mean(abs(e) / (abs(y) + abs(p)))", 0, 200, example=31.212, unit="%"
        ),
    ),
    Definition(
        "smape_nonzero",
        Total(_SYMMETRIC_RATIO),
        Total(Term("symmetric_weight", lambda y, p: abs(y) + abs(p) != 0.0, underflows="never")),
        finish=_compute_percentage,
        summary="SMAPE of the pairs whose values are not both 0, from 0 to 100",
        undefined_if="every true and predicted value is 0",
        metadata=Metadata("smape, where y or p is not 0", 0, 100, example=15.606, unit="%"),
    ),
    Definition(
        "mape",
        Total(_RATIO),
        Total(Term("ratio_weight", lambda y: y != 0.0, underflows="never")),
        finish=_compute_percentage,
        summary="mean absolute percentage error, over the non-zero truths",
        undefined_if=ALL_ZERO,
        metadata=Metadata(
            "100 * mean(abs(e) / abs(y)), where y is not 0", example=29.167, unit="%"
        ),
    ),
    Definition(
        "wape",
        Total(ABS_ERROR),
        Total(ABS_TRUTH),
        finish=_compute_percentage,
        summary="total absolute error as a percentage of the total absolute truth",
        undefined_if=ALL_ZERO,
        metadata=Metadata("100 * sum(abs(e)) / sum(abs(y))", example=30.0, unit="%"),
    ),
    Definition(
        "percent_bias",
        Total(ERROR),
        Total(Term("truth", lambda y: y, underflows="never")),
        finish=_compute_percentage,
        best=None,
        summary="total of y_true - y_pred as a percentage of the total truth",
        undefined_if="the true values sum to 0",
        metadata=Metadata(
            "100 * sum(e) / sum(y)",
            -inf,
            inf,
            "that of bias, if sum(y) is positive",
            example=20.0,
            unit="%",
        ),
    ),
    Definition(
        "nrmse",
        SQUARED_ERROR,
        ABS_TRUTH,
        finish=lambda mse, mean_abs_truth: sqrt(mse) / mean_abs_truth,
        summary="root mean squared error divided by the mean absolute truth",
        undefined_if=ALL_ZERO,
        metadata=Metadata("rmse / mean(abs(y))", example=0.424),
    ),
    Definition(
        "mase",
        ABS_ERROR,
        SCALE_MAE,
        finish=lambda mae, scale: mae / scale,
        summary="mean absolute error divided by that of `scale`",
        undefined_if=NO_SCALE,
        metadata=Metadata("mae / scale.mae", example=0.75),
    ),
    Definition(
        "rmsse",
        SQUARED_ERROR,
        SCALE_RMSE,
        finish=lambda mse, scale: sqrt(mse) / scale,
        summary="root mean squared error divided by that of `scale`",
        undefined_if=NO_SCALE,
        metadata=Metadata("rmse / scale.rmse", example=1.061),
    ),
    _define_wrmse(
        "closest",
        Term(
            "squares_to_end",
            lambda y, p, remaining: remaining * ((y - p) * (y - p)),
            slope=SQUARED_ERROR,
            underflows="as a square",
        ),
        metadata=Metadata("sqrt(mean(e^2 * (N - i) / N))", unit="data"),
    ),
    _define_wrmse(
        "distant",
        Term(
            "squares_from_start",
            lambda y, p, position: position * ((y - p) * (y - p)),
            slope=SQUARED_ERROR,
            underflows="as a square",
        ),
        metadata=Metadata("sqrt(mean(e^2 * i / N))", unit="data"),
    ),
    _define_wrmse(
        "dense",
        Term(
            "dense_squares",
            lambda y, p, lag_points: lag_points * ((y - p) * (y - p)),
            underflows="as a square",
        ),
        Total(
            Term(
                "lag_points",
                lambda lag_points: lag_points,
                domain=[Bound("lag_points", 0, is_inclusive=True)],
                underflows="never",
            )
        ),
        metadata=Metadata("sqrt(mean(e^2 * n / sum(n)))", unit="data"),
    ),
    # scikit-learn's MAPE, for the drop-in.
    Definition(
        "_clamped_mape",
        Term(
            "clamped_ratio", lambda y, p: abs(y - p) / (_EPSILON if abs(y) < _EPSILON else abs(y))
        ),
    ),
]
