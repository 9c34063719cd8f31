"""Metrics of how predictions vary with the truth, from centred moments."""

from math import inf

import numpy as np

from errfold.metrics.definition import Definition, Metadata
from errfold.metrics.errors import ERROR, SQUARED_ERROR
from errfold.metrics.terms import Covariance, Numeric, Statistic, Term, Variable, sqrt

_HIGHER_IS_BETTER = "higher is better"
_CONSTANT_TRUTH = "constant truth, or fewer than two pairs"


def _compute_error_deviation(y: float, p: float, centre: float) -> float:
    """Compensate the rounding of y - p, which matters if the errors have a large common offset."""
    error = y - p
    added = error - y
    return (error - centre) + ((y - (error - added)) - (p + added))


_TRUTH = Variable("", lambda y, centre: y - centre)
_PREDICTION = Variable("prediction_", lambda p, centre: p - centre)
_ERROR = Variable("error_", _compute_error_deviation)
_MOMENTS = _TRUTH.variance, _PREDICTION.variance, Covariance(_TRUTH, _PREDICTION)


def _clip_correlation(value: Numeric) -> Numeric:
    """Clip to [-1, 1], which rounding may exceed. Infinity, from dividing by zero, becomes NaN."""
    magnitude: Numeric = abs(value)  # type: ignore[assignment]
    return value / (max(magnitude, 1.0) if type(magnitude) is float else np.maximum(magnitude, 1.0))


def _compute_pearson(var_y: Numeric, var_p: Numeric, covariance: Numeric) -> Numeric:
    # In this order nothing overflows, and a perfect prediction gives exactly 1.
    return _clip_correlation(covariance / var_y * (sqrt(var_y) / sqrt(var_p)))


def _compute_kge(
    var_y: Numeric,
    var_p: Numeric,
    covariance: Numeric,
    mean_y: Numeric,
    mean_p: Numeric,
    uses_variation: bool = False,
) -> Numeric:
    """With `uses_variation`, compare coefficients of variation instead of standard deviations."""
    # Replacing a variance of 0 by 1 gives a constant prediction the correlation 0.
    correlation = _compute_pearson(var_y, var_p + (var_p == 0), covariance)
    mean_ratio = mean_p / mean_y
    variability = sqrt(var_p) / sqrt(var_y)
    if uses_variation:
        variability = variability / mean_ratio
    # The complex modulus is hypot for floats and arrays alike. Squares could overflow.
    return 1 - abs(abs(correlation - 1 + 1j * (variability - 1)) + 1j * (mean_ratio - 1))  # type: ignore[operator]


def _define_explained_fraction(
    name: str, residual: Statistic, residual_formula: str, example: float, summary: str
) -> Definition:
    """Define the metric 1 - residual / var(y)."""
    return Definition(
        name,
        residual,
        _TRUTH.variance,
        finish=lambda residual, variance: 1.0 - residual / variance,
        best=1,
        summary=summary,
        metadata=Metadata(f"1 - {residual_formula} / var(y)", -inf, 1, _HIGHER_IS_BETTER, example),
        undefined_if=_CONSTANT_TRUTH,
    )


METRICS = [
    _define_explained_fraction("r2", SQUARED_ERROR, "mse", 0.1, "coefficient of determination"),
    _define_explained_fraction(
        "nse", SQUARED_ERROR, "mse", 0.1, "Nash-Sutcliffe efficiency, which is R²"
    ),
    _define_explained_fraction(
        "explained_variance",
        _ERROR.variance,
        "var(e)",
        0.3,
        "fraction of the truth's variance that the predictions explain",
    ),
    Definition(
        "pearson",
        *_MOMENTS,
        finish=_compute_pearson,
        best=1,
        summary="Pearson correlation of the truth and the prediction",
        undefined_if="constant truth or prediction",
        metadata=Metadata("cov(y, p) / (std(y) * std(p))", -1, 1, _HIGHER_IS_BETTER, example=0.632),
    ),
    Definition(
        "concordance",
        *_MOMENTS,
        ERROR,
        finish=lambda var_y, var_p, covariance, bias: _clip_correlation(
            2 * covariance / (var_y + var_p + bias * bias)
        ),
        best=1,
        summary="concordance correlation of Lin, which also counts shifts and scales as errors",
        undefined_if="truth and prediction are one constant",
        metadata=Metadata(
            "2 * cov(y, p) / (var(y) + var(p) + bias^2)", -1, 1, _HIGHER_IS_BETTER, example=0.308
        ),
    ),
    Definition(
        "kge",
        *_MOMENTS,
        _TRUTH,
        _PREDICTION,
        finish=_compute_kge,
        best=1,
        summary="Kling-Gupta efficiency",
        undefined_if="constant truth, or a mean truth of 0",
        metadata=Metadata(
            "1 - hypot(pearson - 1, std(p) / std(y) - 1, mean(p) / mean(y) - 1)",
            -inf,
            1,
            _HIGHER_IS_BETTER,
            example=0.198,
        ),
    ),
    Definition(
        "kge2012",
        *_MOMENTS,
        _TRUTH,
        _PREDICTION,
        finish=lambda var_y, var_p, covariance, mean_y, mean_p: _compute_kge(
            var_y, var_p, covariance, mean_y, mean_p, True
        ),
        best=1,
        summary="Kling-Gupta efficiency of 2012, which compares coefficients of variation",
        undefined_if="constant truth, or a mean truth or prediction of 0",
        metadata=Metadata(
            "kge, with std(p) / mean(p) over std(y) / mean(y) for std(p) / std(y)",
            -inf,
            1,
            _HIGHER_IS_BETTER,
            example=0.265,
        ),
    ),
    Definition(
        "acc",
        Term("squared_anomaly", lambda y, climatology: (y - climatology) * (y - climatology)),
        Term(
            "squared_predicted_anomaly",
            lambda p, climatology: (p - climatology) * (p - climatology),
        ),
        Term("anomaly_product", lambda y, p, climatology: (y - climatology) * (p - climatology)),
        finish=_compute_pearson,
        best=1,
        summary="anomaly correlation coefficient, without centring the anomalies",
        undefined_if="the truth or the prediction equals the climatology",
        metadata=Metadata(
            "mean(a * b) / sqrt(mean(a^2) * mean(b^2)), with a, b = y, p - climatology",
            -1,
            1,
            _HIGHER_IS_BETTER,
            example=0.577,
        ),
    ),
    # For the scikit-learn drop-in.
    Definition("_mean", _TRUTH),
    Definition("_variance", _TRUTH.variance),
    Definition("_error_variance", _ERROR.variance),
]
