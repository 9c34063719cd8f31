"""Applying a custom `finish`, which is a function of floats, to the means of many groups."""

import math
from collections.abc import Callable
from typing import NoReturn, SupportsFloat

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from errfold.metrics.terms import Numeric
from errfold.runtime.options import OPTIONS

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Finish = Callable[..., SupportsFloat]


def call_on_floats(function: Finish, *arguments: float) -> float:
    """Call a user's function. Return NaN for an arithmetic or domain error, or a complex result."""
    try:
        value = function(*arguments)
    except (ArithmeticError, ValueError):
        return math.nan
    if value is None:
        raise TypeError("the finish of a Metric must return a number, got None")
    return math.nan if isinstance(value, complex) else float(value)


def apply_finish(finish: Finish, *means: Numeric) -> Numeric:
    """Apply `finish` to `means`, which are all floats, or elementwise if they are all arrays."""
    if type(means[0]) is float:
        return call_on_floats(finish, *means)  # type: ignore[arg-type]
    columns = [np.ravel(mean) for mean in means]
    values, needs_scalar_call = _apply_vectorized(finish, columns)
    is_missing = np.logical_or.reduce([np.isnan(column) for column in columns])
    rows = np.flatnonzero(needs_scalar_call & ~is_missing)
    arguments_by_row = zip(*(column[rows].tolist() for column in columns), strict=True)
    values[rows] = [call_on_floats(finish, *arguments) for arguments in arguments_by_row]
    values[is_missing] = np.nan
    return values.reshape(np.shape(means[0]))


def _apply_vectorized(finish: Finish, columns: list[Floats]) -> tuple[Floats, Mask]:
    """Call `finish` once on proxies. Also mark the rows where floats might give another value."""
    size = columns[0].size
    if size > OPTIONS.max_unvectorized_groups:
        needs_scalar_call = np.zeros(size, bool)
        try:
            result = finish(*(_FloatProxy(column, needs_scalar_call) for column in columns))
        except Exception:  # an error that floats cause too is raised by the scalar calls
            result = None
        if isinstance(result, _FloatProxy):
            return result.values.copy(), needs_scalar_call
    return np.empty(size), np.ones(size, bool)


class _FloatProxy(NDArrayOperatorsMixin):
    """An array in the role of a float. It supports only operations that behave alike for both.

    Comparisons do not, since NumPy's True + True is True. Where an operation gives a non-finite
    value, a float may raise instead, so those rows are marked in `needs_scalar_call`.
    """

    def __init__(self, values: Floats, needs_scalar_call: Mask) -> None:
        self.values = values
        self._needs_scalar_call = needs_scalar_call

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: object, **options: object
    ) -> "_FloatProxy":
        options.pop("out", None)  # as for a float, += creates a new value
        if options or method != "__call__" or ufunc.signature:
            self._raise_unsupported()
        values = ufunc(*map(self._unwrap_operand, operands))
        if getattr(values, "dtype", "") != np.float64:
            self._raise_unsupported()
        self._needs_scalar_call |= ~np.isfinite(values)
        return _FloatProxy(values, self._needs_scalar_call)

    def _unwrap_operand(self, operand: object) -> Numeric:
        if isinstance(operand, _FloatProxy):
            return operand.values
        if isinstance(operand, int | float):
            return operand
        self._raise_unsupported()

    def _raise_unsupported(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this operation requires a float")

    __bool__ = __array__ = __array_function__ = _raise_unsupported
