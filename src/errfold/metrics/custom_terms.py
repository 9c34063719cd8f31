"""Compiling a user's functions as terms."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.kernels.elementary import FLOAT_SUBSTITUTES, INTEGER_SUBSTITUTES
from errfold.kernels.functions import freeze_function
from errfold.kernels.single_term import get_values_kernel
from errfold.metrics.terms import Term, TermFunction

# Numba's messages are pages long. The first line that does not match this names the cause.
_BOILERPLATE_PATTERN = re.compile(r"Failed in|Internal error|\W*$")


class CustomTerm(Term):
    """A function of two floats, frozen with the current values of everything that it refers to."""

    def __init__(
        self, metric_name: str, number: int, function: Callable[[float, float], Any]
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"a term of {metric_name} must be a function of (y, p), not {function!r:.60}"
            )
        if inspect.isfunction(type(function).__call__) and not hasattr(function, "py_func"):
            function = function.__call__  # type: ignore[operator]
        try:
            with warnings.catch_warnings(action="ignore"):
                # The bytecode of this lambda is part of the identity that checkpoints store.
                super().__init__(
                    f"{metric_name}:{number}", _freeze_compilable(lambda y, p: function(y, p) * 1.0)
                )
        except Exception as error:  # the user's code can make Numba raise anything
            raise InputError(
                "term {number} of the metric {name!r} cannot be compiled: {cause}. A term takes "
                "two floats, and may use math, NumPy's scalar functions, constants and other such "
                "functions",
                number=number,
                name=metric_name,
                cause=_summarize_compile_error(error),
            ) from None

    def find_first_failure(self, y: NDArray[Any], p: NDArray[Any]) -> tuple[int, str] | None:
        """Return the index of the first pair without a finite value, and a description of that."""
        kernel = get_values_kernel(self.function)
        values = np.full(y.size, np.inf)
        exception_text = ""
        try:
            kernel(y.astype(np.float64), p.astype(np.float64), values)
        except Exception as error:
            exception_text = f"raises {type(error).__name__} ({error})"
            exception_text = exception_text.replace("{", "{{").replace("}", "}}")
        failures = np.flatnonzero(~np.isfinite(values))
        if not failures.size:
            return None
        index = int(failures[0])
        if exception_text and np.isinf(values[index:]).all():  # the kernel stopped at `index`
            return index, exception_text
        return index, f"is {values[index]}"


def _freeze_compilable(function: TermFunction) -> TermFunction:
    with contextlib.suppress(Exception):
        frozen = freeze_function(function, FLOAT_SUBSTITUTES)
        get_values_kernel(frozen)
        return frozen
    frozen = freeze_function(function, INTEGER_SUBSTITUTES)
    get_values_kernel(frozen)
    return frozen


def _summarize_compile_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it calls itself, or deep into another library"
    message = re.sub(r"\x1b\[\d+m", "", str(error))
    if "Record(" in message or "Field " in message:
        return "a dictionary may be read only with a fixed text key, whose value is a number"
    if "yield" in message:
        return "write a loop in place of the generator expression"
    lines = [line.strip() for line in message.splitlines() if not _BOILERPLATE_PATTERN.match(line)]
    summary = lines[0] if lines else type(error).__name__
    if summary.startswith("No implementation") and len(lines) > 1:
        summary = f"there is no {lines[1].removeprefix('>>> ')}"
    return re.sub(r"Module\(<module '<(\w+)>'>\)", r"\1", summary)[:200].rstrip(".:")
