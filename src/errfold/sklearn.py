"""Drop-in replacements for the regression metrics of `sklearn.metrics`, with its conventions.

Values pair by position, weights belong to rows, and outputs are averaged rather than pooled.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.api import evaluate
from errfold.engine.fast_path import FastPath, get_fast_path
from errfold.errors import (
    InputError,
    UndefinedMetricWarning,
    create_unknown_name_error,
    warn_caller,
)
from errfold.messages import Parameter
from errfold.metrics.docstrings import add_docstring
from errfold.metrics.plan import Metrics, build_plan
from errfold.output.result import Result
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import import_optional
from errfold.runtime.regions import Shape, get_full_region
from errfold.sources.arrays import open_column
from errfold.sources.dask_columns import DaskColumn, open_dask_columns
from errfold.sources.named_arrays import NamedArray

__all__ = [
    "d2_absolute_error_score",
    "d2_pinball_score",
    "d2_tweedie_score",
    "explained_variance_score",
    "max_error",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_gamma_deviance",
    "mean_pinball_loss",
    "mean_poisson_deviance",
    "mean_squared_error",
    "mean_squared_log_error",
    "mean_tweedie_deviance",
    "median_absolute_error",
    "r2_score",
    "root_mean_squared_error",
    "root_mean_squared_log_error",
]

# The name of a mode, or a weight for each output. With "raw_values", the result is an array.
Multioutput = str | ArrayLike | None
# Dask and device arrays are handled as NumPy arrays, except in `_load_array`.
_Column = NDArray[np.generic] | LazyArray | DaskColumn
_OutputScores = float | NDArray[np.float64]

_UNIFORM = "uniform_average"
_MULTIOUTPUT_MODES = ("raw_values", _UNIFORM)
_DEVIANCE_BY_POWER: dict[float, str] = {0: "mse", 1: "poisson_deviance", 2: "gamma_deviance"}

_ARGUMENT_DOCS = {
    "y_true": "The true values, with a row for each sample and a column for each output.",
    "y_pred": "The predictions, in the same shape.",
    "sample_weight": "A weight for each row. By default, all are equal.",
    "multioutput": 'How to combine the outputs\' scores: "uniform_average" takes their mean, '
    '"raw_values" returns them all, and an array gives each a weight.',
    "alpha": "The level of the quantile that is predicted, from 0 to 1.",
    "power": "The Tweedie power, at most 0 or at least 1. The powers 0, 1 and 2 give the squared "
    "error, the Poisson deviance and the gamma deviance.",
    "force_finite": "Whether a constant truth gives 1 in place of NaN, and 0 in place of -inf.",
}
_SINGLE_OUTPUT_DOCS = _ARGUMENT_DOCS | {"y_true": "The true values, one for each sample."}
_VARIANCE_WEIGHTED_DOCS = _ARGUMENT_DOCS | {
    "multioutput": _ARGUMENT_DOCS["multioutput"]
    + ' "variance_weighted" weights each by the variance of its truth.'
}
_PINBALL_DOCS = {"notation": "`alpha` replaces 0.9."}
_TWEEDIE_DOCS = {"notation": "`power` replaces 1.5."}


@add_docstring(_ARGUMENT_DOCS, "mae")
def mean_absolute_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the mean absolute error.

    >>> from errfold.sklearn import mean_absolute_error
    >>> round(mean_absolute_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    1.5
    """
    return _score_outputs("mae", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "mse")
def mean_squared_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the mean squared error.

    >>> from errfold.sklearn import mean_squared_error
    >>> round(mean_squared_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    4.5
    """
    return _score_outputs("mse", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "rmse")
def root_mean_squared_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the root mean squared error.

    >>> from errfold.sklearn import root_mean_squared_error
    >>> round(root_mean_squared_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    2.121
    """
    return _score_outputs("rmse", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "score = mean(abs(e) / max(abs(y), 2^-52))")
def mean_absolute_percentage_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return MAPE as a fraction, dividing by machine epsilon where the truth is smaller.

    >>> from errfold.sklearn import mean_absolute_percentage_error
    >>> round(mean_absolute_percentage_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.292
    """
    return _score_outputs("_clamped_mape", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "medae")
def median_absolute_error(
    y_true: object,
    y_pred: object,
    *,
    multioutput: Multioutput = _UNIFORM,
    sample_weight: object = None,
) -> Any:
    """Return the exact median absolute error.

    >>> from errfold.sklearn import median_absolute_error
    >>> round(median_absolute_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    1.0
    """
    return _score_outputs("medae", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "msle")
def mean_squared_log_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the mean squared error of ln(1 + value).

    >>> from errfold.sklearn import mean_squared_log_error
    >>> round(mean_squared_log_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.113
    """
    return _score_outputs("msle", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "rmsle")
def root_mean_squared_log_error(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the root mean squared error of ln(1 + value).

    >>> from errfold.sklearn import root_mean_squared_log_error
    >>> round(root_mean_squared_log_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.336
    """
    return _score_outputs("rmsle", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_ARGUMENT_DOCS, "pinball_0.9", **_PINBALL_DOCS)
def mean_pinball_loss(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    alpha: float = 0.5,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the pinball loss at the level `alpha`.

    >>> from errfold.sklearn import mean_pinball_loss
    >>> round(mean_pinball_loss([2, 4, 6, 8], [3, 4, 5, 4], alpha=0.9), 3)
    1.15
    """
    return _score_outputs(f"pinball_{float(alpha)}", y_true, y_pred, sample_weight, multioutput)


@add_docstring(_SINGLE_OUTPUT_DOCS, "max_error")
def max_error(y_true: object, y_pred: object) -> float:
    """Return the largest absolute error of a single output.

    >>> from errfold.sklearn import max_error
    >>> round(max_error([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    4.0
    """
    return _score_single_output("max_error", y_true, y_pred, None)


@add_docstring(_SINGLE_OUTPUT_DOCS, "tweedie_1.5", **_TWEEDIE_DOCS)
def mean_tweedie_deviance(
    y_true: object, y_pred: object, *, sample_weight: object = None, power: float = 0
) -> float:
    """Return the mean Tweedie deviance of a single output.

    >>> from errfold.sklearn import mean_tweedie_deviance
    >>> round(mean_tweedie_deviance([2, 4, 6, 8], [3, 4, 5, 4], power=1.5), 3)
    0.422
    """
    return _score_single_output(_get_deviance_name(power), y_true, y_pred, sample_weight)


@add_docstring(_SINGLE_OUTPUT_DOCS, "poisson_deviance")
def mean_poisson_deviance(y_true: object, y_pred: object, *, sample_weight: object = None) -> float:
    """Return the mean Poisson deviance of a single output.

    >>> from errfold.sklearn import mean_poisson_deviance
    >>> round(mean_poisson_deviance([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.914
    """
    return _score_single_output("poisson_deviance", y_true, y_pred, sample_weight)


@add_docstring(_SINGLE_OUTPUT_DOCS, "gamma_deviance")
def mean_gamma_deviance(y_true: object, y_pred: object, *, sample_weight: object = None) -> float:
    """Return the mean gamma deviance of a single output.

    >>> from errfold.sklearn import mean_gamma_deviance
    >>> round(mean_gamma_deviance([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.198
    """
    return _score_single_output("gamma_deviance", y_true, y_pred, sample_weight)


@add_docstring(_VARIANCE_WEIGHTED_DOCS, "r2")
def r2_score(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
    force_finite: bool = True,
) -> Any:
    """Return R², the coefficient of determination.

    >>> from errfold.sklearn import r2_score
    >>> round(r2_score([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.1
    """
    if (value := _score_vectors("r2", y_true, y_pred, sample_weight, multioutput)) is not None:
        return value
    result = _evaluate_by_output(("mse", "_variance"), y_true, y_pred, sample_weight)
    if _warn_if_too_few_samples("R^2", result):
        return math.nan
    return _compute_explained_fraction(
        result["mse"], result["_variance"], multioutput, force_finite
    )


@add_docstring(_VARIANCE_WEIGHTED_DOCS, "explained_variance")
def explained_variance_score(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
    force_finite: bool = True,
) -> Any:
    """Return the fraction of the truth's variance that the prediction explains.

    >>> from errfold.sklearn import explained_variance_score
    >>> round(explained_variance_score([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.3
    """
    value = _score_vectors("explained_variance", y_true, y_pred, sample_weight, multioutput)
    if value is not None:
        return value
    result = _evaluate_by_output(("_error_variance", "_variance"), y_true, y_pred, sample_weight)
    return _compute_explained_fraction(
        result["_error_variance"], result["_variance"], multioutput, force_finite
    )


@add_docstring(
    _SINGLE_OUTPUT_DOCS,
    "d2 = 1 - tweedie_1.5 / (tweedie_1.5 of predicting mean(y))",
    **_TWEEDIE_DOCS,
)
def d2_tweedie_score(
    y_true: object, y_pred: object, *, sample_weight: object = None, power: float = 0
) -> float:
    """Return the fraction of the mean's Tweedie deviance that the prediction removes.

    >>> from errfold.sklearn import d2_tweedie_score
    >>> round(d2_tweedie_score([2, 4, 6, 8], [3, 4, 5, 4], power=1), 3)
    0.141
    """
    name = _get_deviance_name(power)
    truth, prediction = _open_single_output("d2_tweedie_score", y_true, y_pred)
    result = _evaluate_by_output((name, "_mean"), truth, prediction, sample_weight)
    if _warn_if_too_few_samples("D^2", result):
        return math.nan
    if power and result["_mean"] <= 0:  # the mean is outside the domain of the deviance
        return math.nan
    null_prediction = np.broadcast_to(result["_mean"], truth.shape)
    null_loss = _evaluate_by_output(name, truth, null_prediction, sample_weight)[name]
    return float(_compute_explained_fraction(result[name], null_loss, _UNIFORM, force_finite=False))


@add_docstring(
    _ARGUMENT_DOCS,
    "d2 = 1 - pinball_0.9 / (pinball_0.9 of predicting y's 0.9 quantile)",
    **_PINBALL_DOCS,
)
def d2_pinball_score(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    alpha: float = 0.5,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the fraction of the best constant's pinball loss that the prediction removes.

    >>> from errfold.sklearn import d2_pinball_score
    >>> round(d2_pinball_score([2, 4, 6, 8], [3, 4, 5, 4], alpha=0.5), 3)
    0.25
    """
    name = f"pinball_{float(alpha)}"
    true_column, predicted_column, weight_column = _open_columns(y_true, y_pred, sample_weight)
    truth = _load_array(true_column)
    prediction = _load_array(predicted_column)
    weights = None if weight_column is None else _load_array(weight_column)
    result = _evaluate_by_output(name, truth, prediction, weights)
    if _warn_if_too_few_samples("D^2", result):
        return math.nan
    outputs = np.ma.array(truth, float).reshape(len(truth), -1)
    is_unmasked = ~np.ma.getmaskarray(outputs)
    quantile_weights = None if is_unmasked.all() else is_unmasked.astype(float)
    if weights is not None:
        quantile_weights = is_unmasked * np.ma.filled(weights, 0).astype(float).reshape(-1, 1)
    quantiles = np.quantile(
        outputs.filled(0), alpha, axis=0, weights=quantile_weights, method="inverted_cdf"
    )
    null_loss = _evaluate_by_output(name, truth, np.broadcast_to(quantiles, truth.shape), weights)[
        name
    ]
    return _compute_explained_fraction(result[name], null_loss, multioutput, force_finite=True)


@add_docstring(_ARGUMENT_DOCS, "d2 = 1 - mae / (mae of predicting median(y))")
def d2_absolute_error_score(
    y_true: object,
    y_pred: object,
    *,
    sample_weight: object = None,
    multioutput: Multioutput = _UNIFORM,
) -> Any:
    """Return the fraction of the median's absolute error that the prediction removes.

    >>> from errfold.sklearn import d2_absolute_error_score
    >>> round(d2_absolute_error_score([2, 4, 6, 8], [3, 4, 5, 4]), 3)
    0.25
    """
    return d2_pinball_score(y_true, y_pred, sample_weight=sample_weight, multioutput=multioutput)


def _get_deviance_name(power: float) -> str:
    return _DEVIANCE_BY_POWER.get(power) or f"tweedie_{float(power)}"


def _load_array(column: _Column) -> NDArray[np.generic]:
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, DaskColumn):
        return np.concatenate(import_optional("dask", "dask").compute(*column.parts))
    return np.asanyarray(column[get_full_region(column.shape)]).copy()


def _warn_if_too_few_samples(score_name: str, result: Result) -> bool:
    """Return whether it warned."""
    if np.min(result.count) >= 2:
        return False
    message = f"{score_name} score is not well-defined with less than two samples."
    warn_caller(UndefinedMetricWarning(message))
    return True


@np.errstate(all="ignore")
def _compute_explained_fraction(
    loss: _OutputScores, null_loss: _OutputScores, multioutput: Multioutput, force_finite: bool
) -> _OutputScores:
    """Return `1 - loss / null_loss`, where `null_loss` is that of the best constant prediction."""
    losses, null_losses = np.atleast_1d(loss, null_loss)
    if isinstance(multioutput, str) and multioutput == "variance_weighted":
        multioutput = null_losses if null_losses.size > 1 and null_losses.any() else _UNIFORM
    scores = 1 - losses / null_losses
    if force_finite:
        scores = np.where((null_losses == 0) & ~np.isnan(losses), losses == 0, scores)
    return _combine_outputs(scores, multioutput)


def _open_single_output(name: str, y_true: object, y_pred: object) -> tuple[_Column, _Column]:
    truth, prediction, _ = _open_columns(y_true, y_pred, None)
    if math.prod(truth.shape[1:]) > 1:
        raise InputError(
            "Multioutput not supported in {name}: {y_true} has the shape {shape}",
            name=name,
            shape=truth.shape,
        )
    return truth, prediction


def _score_single_output(name: str, y_true: object, y_pred: object, weights: object) -> float:
    if type(y_true) is not np.ndarray or y_true.ndim != 1:
        y_true, y_pred = _open_single_output(name, y_true, y_pred)
    return float(_score_outputs(name, y_true, y_pred, weights, _UNIFORM))


@functools.lru_cache(maxsize=128)
def _get_fast_path(name: str) -> FastPath:
    return get_fast_path(build_plan(name))


def _score_outputs(
    name: str, y_true: object, y_pred: object, weights: object, multioutput: Multioutput
) -> _OutputScores:
    if (value := _score_vectors(name, y_true, y_pred, weights, multioutput)) is not None:
        return value
    scores = _evaluate_by_output(name, y_true, y_pred, weights)[name]
    return _combine_outputs(np.atleast_1d(scores), multioutput)


def _score_vectors(
    name: str, y_true: object, y_pred: object, weights: object, multioutput: Multioutput
) -> float | None:
    """Score NumPy vectors under the default averaging, or return None."""
    if type(y_true) is not np.ndarray or type(y_pred) is not np.ndarray:
        return None
    if multioutput is not _UNIFORM or y_true.ndim != 1 or y_pred.ndim != 1:
        return None
    if weights is not None and (type(weights) is not np.ndarray or weights.shape != y_true.shape):
        return None
    # scikit-learn returns other values than NaN for undefined scores.
    return _get_fast_path(name).compute_value(y_true, y_pred, weights, only_if_defined=True)


def _open_columns(
    y_true: object, y_pred: object, weights: object
) -> tuple[_Column, _Column, _Column | None]:
    """Open the values without their indexes or coordinates: scikit-learn pairs by position."""
    arguments = {"y_true": y_true, "y_pred": y_pred, "sample_weight": weights}
    for name, argument in arguments.items():
        if type(argument) is NamedArray:
            arguments[name] = argument.data
    arguments = open_dask_columns(arguments, by_position=True)
    truth = open_column("y_true", arguments["y_true"])
    prediction = open_column("y_pred", arguments["y_pred"])
    if weights is None:
        return truth, prediction, None
    return truth, prediction, open_column("sample_weight", arguments["sample_weight"])


def _evaluate_by_output(
    metrics: Metrics, y_true: object, y_pred: object, sample_weight: object
) -> Result:
    truth, prediction, weights = _open_columns(y_true, y_pred, sample_weight)
    if len(truth.shape) not in (1, 2) or not prediction.shape:
        raise InputError(
            "{y_true} and {y_pred} must have one or two dimensions, not the shapes {true_shape} "
            "and {predicted_shape}",
            true_shape=truth.shape,
            predicted_shape=prediction.shape,
        )
    if weights is not None:
        weights = _align_row_weights(weights, truth.shape)
    axis = 0 if math.prod(truth.shape[1:]) > 1 else None
    return evaluate(truth, prediction, metrics, sample_weight=weights, axis=axis)


def _align_row_weights(weights: _Column, shape: Shape) -> _Column:
    """Validate the weights of the rows, and make them broadcast against data of `shape`."""
    if weights.shape not in ((), shape[:1]):
        raise InputError(
            "{sample_weight} must have one weight for each of {row_count} rows, not the shape "
            "{shape}",
            row_count=shape[0],
            shape=weights.shape,
        )
    if isinstance(weights, DaskColumn):
        output_chunks = ((1,),) * (len(shape) - 1)
        return dataclasses.replace(weights, chunks=weights.chunks + output_chunks)
    array = weights[(slice(0, shape[0]),)] if isinstance(weights, LazyArray) else weights
    if not array.any():
        raise InputError("{sample_weight} must contain at least one non-zero number")
    return array[:, None] if len(shape) == 2 and array.shape else array


def _combine_outputs(scores: NDArray[np.float64], multioutput: Multioutput) -> _OutputScores:
    if multioutput is None or isinstance(multioutput, str):
        if multioutput not in (None, *_MULTIOUTPUT_MODES):
            parameter = Parameter("multioutput")
            raise create_unknown_name_error(parameter, multioutput, _MULTIOUTPUT_MODES)
        return scores if multioutput == "raw_values" else sum(scores.tolist()) / scores.size
    weights = np.asarray(multioutput, np.float64)
    if scores.size == 1:
        raise InputError("{multioutput} weights require more than one output")
    if weights.shape != scores.shape or not np.isfinite(weights).all():
        raise InputError(
            "{multioutput} must be {output_count} finite weights, not {value!r:.80}",
            output_count=scores.size,
            value=multioutput,
        )
    return float(np.average(scores, weights=weights))
