"""Comparing coordinates that differ only by float32 rounding."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def are_equal_as_float32(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether either array of coordinates equals the other, rounded to float32."""
    if not are_comparable_numbers(first, second):
        return False
    for precise, expected in ((first, second), (second, first)):
        if np.array_equal(round_fractions(precise, np.float32), expected, equal_nan=True):
            return True
    return False


def round_fractions(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Round `values` to the precision of `dtype`, except integers, which may be identifiers."""
    with np.errstate(all="ignore"):
        return np.where(values % 1, values.astype(dtype), values)


def are_comparable_numbers(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether both are numeric NumPy arrays, of the same shape."""
    return first.shape == second.shape and all(
        isinstance(array, np.ndarray) and array.dtype.kind in "iuf" for array in (first, second)
    )
