"""Drop-in replacements for `pyinterpolate.evaluate.metrics`.

As in that module, the prediction comes first, either argument may be a scalar, and NaN and
infinity propagate.
"""

import importlib
import math
import sys

import numpy as np
from numpy.typing import ArrayLike

from errfold.api import evaluate
from errfold.engine.fast_path import get_fast_path
from errfold.errors import UndefinedSMAPEWarning, create_unknown_name_error, withheld_warnings
from errfold.messages import Parameter
from errfold.metrics.docstrings import add_docstring
from errfold.metrics.plan import build_plan

__all__ = [
    "UndefinedSMAPEWarning",
    "forecast_bias",
    "mean_absolute_error",
    "patch",
    "root_mean_squared_error",
    "symmetric_mean_absolute_percentage_error",
    "weighted_root_mean_squared_error",
]

_METRIC_BY_WEIGHTING = {
    "closest": "wrmse_closest",
    "distant": "wrmse_distant",
    "dense": "wrmse_dense",
    "equal": "rmse",
}
_MASKED_ARRAY = np.ma.MaskedArray
_FAST_PATHS = {
    name: get_fast_path(build_plan(name, nan_policy="propagate")).compute_value
    for name in ("bias", "mae", "smape", *_METRIC_BY_WEIGHTING.values())
}
_ARGUMENT_DOCS = {
    "predicted_array": "The predictions, or one number for all.",
    "real_array": "The true values, or one number for all.",
    "check_undefined": "Whether a pair of two zeros adds 0 and warns. If not, the score is NaN.",
    "weighting_method": '"closest", "distant" or "dense", or "equal" for the plain RMSE.',
    "lag_points_distribution": 'The number of point pairs in each lag, which "dense" needs.',
}


@add_docstring(_ARGUMENT_DOCS, "bias")
def forecast_bias(predicted_array: ArrayLike, real_array: ArrayLike) -> float:
    """Return the mean error, which is positive if the predictions are too low.

    >>> from errfold.pyinterpolate import forecast_bias
    >>> round(forecast_bias([3, 4, 5, 4], [2, 4, 6, 8]), 3)
    1.0
    """
    return _compute_score("bias", real_array, predicted_array, None)


@add_docstring(_ARGUMENT_DOCS, "mae")
def mean_absolute_error(predicted_array: ArrayLike, real_array: ArrayLike) -> float:
    """Return the mean absolute error.

    >>> from errfold.pyinterpolate import mean_absolute_error
    >>> round(mean_absolute_error([3, 4, 5, 4], [2, 4, 6, 8]), 3)
    1.5
    """
    return _compute_score("mae", real_array, predicted_array, None)


@add_docstring(_ARGUMENT_DOCS, "rmse")
def root_mean_squared_error(predicted_array: ArrayLike, real_array: ArrayLike) -> float:
    """Return the root mean squared error.

    >>> from errfold.pyinterpolate import root_mean_squared_error
    >>> round(root_mean_squared_error([3, 4, 5, 4], [2, 4, 6, 8]), 3)
    2.121
    """
    return _compute_score("rmse", real_array, predicted_array, None)


@add_docstring(_ARGUMENT_DOCS, "smape")
def symmetric_mean_absolute_percentage_error(
    predicted_array: ArrayLike, real_array: ArrayLike, check_undefined: bool = True
) -> float:
    """Return SMAPE, from 0 to 100.

    >>> from errfold.pyinterpolate import symmetric_mean_absolute_percentage_error
    >>> round(symmetric_mean_absolute_percentage_error([3, 4, 5, 4], [2, 4, 6, 8]), 3)
    15.606
    """
    if check_undefined:
        return _compute_score("smape", real_array, predicted_array, None)
    caught_warnings: list[Warning] = []
    token = withheld_warnings.set(caught_warnings)
    try:
        value = _compute_score("smape", real_array, predicted_array, None)
    finally:
        withheld_warnings.reset(token)
    return math.nan if caught_warnings else value


@add_docstring(_ARGUMENT_DOCS, *_METRIC_BY_WEIGHTING.values())
def weighted_root_mean_squared_error(
    predicted_array: ArrayLike,
    real_array: ArrayLike,
    weighting_method: str,
    lag_points_distribution: ArrayLike | None = None,
) -> float:
    """Return the RMSE of a variogram model, weighted by lag.

    >>> from errfold.pyinterpolate import weighted_root_mean_squared_error
    >>> round(weighted_root_mean_squared_error([3, 4, 5, 4], [2, 4, 6, 8], "closest"), 3)
    0.5
    """
    if not isinstance(weighting_method, str) or weighting_method not in _METRIC_BY_WEIGHTING:
        parameter = Parameter("weighting_method")
        raise create_unknown_name_error(parameter, weighting_method, _METRIC_BY_WEIGHTING)
    name = _METRIC_BY_WEIGHTING[weighting_method]
    if name != "wrmse_dense":
        return _compute_score(name, real_array, predicted_array, None)
    if lag_points_distribution is None:
        raise AttributeError("'dense' needs lag_points_distribution, the point pairs in each lag")
    return _compute_score(name, real_array, predicted_array, lag_points_distribution)


def patch() -> None:
    """Make the installed pyinterpolate use these functions, wherever it has bound the originals.

    The change lasts until the process ends.

    >>> import errfold.pyinterpolate
    >>> errfold.pyinterpolate.patch()  # doctest: +SKIP
    """
    originals = vars(importlib.import_module("pyinterpolate.evaluate.metrics"))
    replacements = {id(originals[name]): globals()[name] for name in __all__ if name != "patch"}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "pyinterpolate" and module is not None:
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])


def _compute_score(
    name: str, real: ArrayLike, predicted: ArrayLike, lag_points: ArrayLike | None
) -> float:
    if type(predicted) is _MASKED_ARRAY:  # the original skips a masked prediction
        real = np.ma.masked_where(np.ma.getmaskarray(predicted), real)
    value: float | None = _FAST_PATHS[name](real, predicted, None, lag_points)
    if value is None:
        if np.ndim(real) == 0 and not isinstance(real, str):
            real = np.broadcast_to(real, np.shape(predicted))
        if lag_points is not None and not np.isfinite(np.asarray(lag_points, float)).all():
            # `evaluate` rejects such weights. The original divides them by their sum, to get NaN.
            _compute_score(
                name, real, predicted, np.ones(np.shape(lag_points))
            )  # validates the shapes
            return math.nan
        value = evaluate(real, predicted, name, lag_points=lag_points, nan_policy="propagate")[name]
    return value
