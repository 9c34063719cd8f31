"""Compiling and running one term alone, to find whether and at which pair it fails."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from errfold.kernels.compiler import Kernel, compile_kernel, inline_function
from errfold.kernels.functions import compile_function, get_fingerprint
from errfold.kernels.signatures import FLOATS

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import FloatArray


@functools.lru_cache(maxsize=64)
def get_values_kernel(function: Callable[..., object]) -> Kernel:
    """Return a kernel that sets `values[i] = function(y[i], p[i])`.

    It raises Numba's error if `function` does not compile.
    """
    term = compile_function(function, inline_function)

    def compute_term_values(y: FloatArray, p: FloatArray, values: FloatArray) -> None:
        for index in range(values.size):
            values[index] = term(y[index], p[index])

    def are_arguments_valid(y: FloatArray, p: FloatArray, values: FloatArray) -> bool:
        return y.size == p.size == values.size

    fingerprint = get_fingerprint(function)
    return compile_kernel(compute_term_values, [FLOATS] * 3, are_arguments_valid, fingerprint)
