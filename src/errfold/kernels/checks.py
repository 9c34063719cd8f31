"""A debug mode that validates the arguments of every kernel call. The test suite enables it.

Kernel calls check neither types nor bounds, so an invalid argument would
silently read or write unrelated memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.kernels.signatures import ArgumentType, ArrayType

if TYPE_CHECKING:
    from numpy.typing import NDArray

ENABLED = os.environ.get("ERRFOLD_CHECK_KERNELS") == "1"
CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"  # of each index inside a kernel

# Takes a kernel's arguments, and returns a true value if their shapes and indices are consistent.
ArgumentCheck = Callable[..., object]


def add_argument_check[Result](
    kernel: Callable[..., Result],
    name: str,
    argument_types: Sequence[ArgumentType],
    argument_check: ArgumentCheck,
) -> Callable[..., Result]:
    def check_and_call(*values: object) -> Result:
        for index, (value, expected) in enumerate(zip(values, argument_types, strict=True)):
            if not _has_type(value, expected):
                raise AssertionError(f"{name}: argument {index} is not {expected}: {value!r:.200}")
        if not argument_check(*values):
            shapes = [getattr(value, "shape", value) for value in values]
            raise AssertionError(f"{name}: inconsistent argument shapes or indices: {shapes}")
        return kernel(*values)

    return check_and_call


def are_in_bounds(indices: NDArray[Any], size: int) -> bool:
    """Return whether all `indices` are in `range(size)`."""
    return not indices.size or bool(indices.min() >= 0 and indices.max() < size)


def _has_type(value: object, expected: ArgumentType) -> bool:
    if isinstance(expected, ArrayType):
        return isinstance(value, np.ndarray) and _has_array_type(value, expected)
    if isinstance(expected, tuple):
        if type(value) is not tuple or len(value) != len(expected):
            return False
        return all(map(_has_type, value, expected))
    if expected is None:
        return value is None
    return isinstance(value, float if expected is float else int | np.integer)


def _has_array_type(array: NDArray[np.generic], expected: ArrayType) -> bool:
    # An unsigned item type means raw bits, which the kernel decodes. Errors are passed as int64.
    dtype = expected.dtype
    takes_raw_bits = dtype.kind == "u" or dtype == np.int64
    has_same_size = array.itemsize == dtype.itemsize and array.dtype.kind in "biuf"
    has_valid_dtype = array.dtype == dtype or (takes_raw_bits and has_same_size)
    has_valid_layout = expected.layout == "A" or array.flags.c_contiguous
    return array.ndim == expected.ndim and has_valid_dtype and has_valid_layout
