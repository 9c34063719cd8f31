"""The types of kernels' arguments as plain data, and the integer casts that kernels use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


@dataclass(frozen=True)
class ArrayType:
    dtype: np.dtype[np.generic]
    ndim: int
    layout: str  # "C" if it is contiguous, and "A" for any strides


# An array, a scalar (`int`, `float` or `bool`), None, or a tuple of those.
type ArgumentType = ArrayType | type[int | float | bool] | tuple[ArgumentType, ...] | None


def array_type(dtype: DTypeLike, ndim: int = 1, layout: str = "C") -> ArrayType:
    return ArrayType(np.dtype(dtype), ndim, layout)


FLOATS = array_type(np.float64)
INTEGERS = array_type(np.int64)
GROUP_INDICES = array_type(np.int32)
STATE = array_type(np.float64, 2, "A")

# Inside a kernel, their results are used as Python's `int` is.
int32: Callable[..., Any] = np.int32
int64: Callable[..., Any] = np.int64
uint8: Callable[..., Any] = np.uint8
uint64: Callable[..., Any] = np.uint64
