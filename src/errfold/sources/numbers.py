"""What counts as a real number, and converting those that kernels cannot read."""

from __future__ import annotations

import decimal
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.kernels.loading import is_loadable

MAX_EXACT_INTEGER = 2**53

_KIND_DESCRIPTIONS = {
    "U": "text",
    "S": "text",
    "T": "text",
    "c": "complex numbers",
    "M": "dates",
    "m": "durations",
}


def create_not_real_error(name: str, description: str, example: object = None) -> InputError:
    such_as = "" if example is None else f", such as {example!r:.80}"
    return InputError(
        "{name:argument} must hold real numbers, but holds {description}{such_as}",
        name=name,
        description=description,
        such_as=such_as,
    )


def convert_to_loadable(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Return the array in a type that kernels read, where null is NaN."""
    dtype = array.dtype
    if is_loadable(dtype):
        return array
    if dtype.kind == "O":
        return _convert_objects(name, array)
    if dtype.kind == "f" or (dtype.kind == "V" and np.can_cast(dtype, np.float64)):
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    example = str(array.flat[0]) if array.size else None
    raise create_not_real_error(
        name, _KIND_DESCRIPTIONS.get(dtype.kind, f"items of type {dtype}"), example
    )


def mark_inexact_integers(array: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the integers that float64 cannot hold exactly."""
    is_rounded: NDArray[np.bool_] = np.zeros(array.shape, bool)
    if array.dtype.kind == "O":
        is_rounded.flat[:] = [_is_rounded(item) for item in array.flat]
    elif array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        floats = array.astype(np.float64)
        with np.errstate(invalid="ignore"):
            is_rounded = (floats.astype(array.dtype) != array) | (
                floats >= np.iinfo(array.dtype).max + 1.0
            )
    return is_rounded


def may_have_rounded(floats: NDArray[Any]) -> bool:
    """Return whether any value is large enough to be an integer that a cast has rounded."""
    return floats.dtype.kind == "f" and has_huge_values(floats)


def has_huge_values(values: NDArray[Any]) -> bool:
    if not values.size:
        return False
    largest, smallest = values.max(), values.min()
    if largest != largest:  # these skip NaN, but are several times slower
        largest, smallest = np.fmax.reduce(values, None), np.fmin.reduce(values, None)
    return max(float(largest), -float(smallest)) >= MAX_EXACT_INTEGER


def _is_rounded(item: Any) -> bool:
    if isinstance(item, decimal.Decimal):
        # With an exponent, as in 1E+30, it claims only the digits that it shows.
        is_integer = item.is_finite() and item.as_tuple().exponent <= 0 and item == int(item)  # type: ignore[operator]
    else:
        is_integer = isinstance(item, numbers.Rational) and not isinstance(item, np.timedelta64)
        is_integer = is_integer and item.denominator == 1
    if not is_integer or -MAX_EXACT_INTEGER <= item <= MAX_EXACT_INTEGER:
        return False
    return int(item).bit_length() > 1023 or float(item) != int(item)


def _convert_objects(name: str, array: NDArray[Any]) -> NDArray[np.float64]:
    from errfold.grouping.objects import is_missing

    items = array.ravel().tolist()
    examples = dict(zip(map(type, items), items, strict=True))
    for kind, item in examples.items():
        is_real = issubclass(kind, numbers.Real | decimal.Decimal | np.bool_)
        if (not is_real or kind is np.timedelta64) and not is_missing(item):
            description = _KIND_DESCRIPTIONS.get(
                np.dtype(kind).kind, f"objects of type {kind.__name__}"
            )
            raise create_not_real_error(name, description, item)
    if examples.keys() - {float, type(None)}:
        # As in the kernels, infinity marks a rounded integer, which validation then reports.
        for index, item in enumerate(items):
            if _is_rounded(item):
                items[index] = math.inf
            elif is_missing(item):
                items[index] = None
    return np.array(items, np.float64).reshape(array.shape)
