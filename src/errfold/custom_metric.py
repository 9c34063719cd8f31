"""`Metric`, the public class for custom metrics."""

import functools
import inspect
import itertools
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from errfold.api import MetricFunction, Options, build_metric_function
from errfold.errors import InputError
from errfold.kernels.functions import freeze_python_function, get_fingerprint
from errfold.metrics.custom_finish import Finish, apply_finish, call_on_floats
from errfold.metrics.custom_terms import CustomTerm
from errfold.metrics.definition import Definition
from errfold.metrics.registry import CUSTOM_BESTS

_RESERVED_NAME_PATTERN = re.compile(r"count|omitted|model|group|pooled_.*|.*_undefined|")
_PROBE_VALUES = (-1e6, -20.5, -0.75, 0.0, 0.125, 0.875, 1.0, 3.0, 7.5, 42.0, 1234.5, 1e9)


class Metric(Definition):
    """A custom metric, compiled into the same single pass as the built-in ones.

    Its value is finish(mean(term(y, p)), ...), with one mean for each term, where y is a true value
    and p its prediction. Call it, or pass it in place of a metric's name.

    Args:
        name: Its name in results.
        terms: Plain functions of two floats, the true and the predicted value.
        finish: A function of the terms' weighted means. It is optional for a single term.
        best: The perfect score, or None if neither direction is better.

    >>> import errfold as ef
    >>> cost = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
    >>> cost([10, 4], [8, 5])
    3.5
    """

    def __init__(
        self,
        name: str,
        *terms: Callable[[float, float], Any],
        finish: Finish | None = None,
        best: float | None = 0.0,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Metric's first argument is its name, not {name!r:.60}")
        if _RESERVED_NAME_PATTERN.fullmatch(name):
            raise InputError(
                "a metric cannot be named {name!r}, which is reserved in results", name=name
            )
        _check_finish(name, finish, len(terms))
        self.__name__ = name
        self._frozen_finish = freeze_python_function(finish)
        super().__init__(
            name,
            *(CustomTerm(name, number, term) for number, term in enumerate(terms, 1)),
            finish=functools.partial(apply_finish, self._frozen_finish) if finish else None,
            best=best,
            undefined_if="its finish gives no finite number" if finish else "",
        )
        CUSTOM_BESTS[name] = best

    def __call__(
        self,
        y_true: object,
        y_pred: object,
        *,
        sample_weight: object = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return this metric alone: a float, or with `by`, `axis` or several models, an array.

        Args:
            y_true, y_pred, sample_weight, options: As in `evaluate`.

        >>> import errfold as ef
        >>> cost = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
        >>> cost([10, 4], [8, 5])
        3.5
        """
        return self._function(y_true, y_pred, sample_weight=sample_weight, **options)

    def __repr__(self) -> str:
        return f"<Metric {self.name!r}>"

    def __copy__(self) -> "Metric":
        duplicate = object.__new__(Metric)
        vars(duplicate).update(vars(self))
        vars(duplicate).pop("_function", None)
        return duplicate

    def __deepcopy__(self, _: object) -> "Metric":
        return self  # it is immutable

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle  # plain pickle cannot store a lambda

        cached_properties = ("_function", "pooled")
        state = {key: value for key, value in vars(self).items() if key not in cached_properties}
        return _unpickle_metric, (cloudpickle.dumps(state),)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:  # type: ignore[override]
        """A hash of its bytecode, which depends on the Python version, and some probed values."""
        functions = [term.function for term in self.terms]
        values = []
        for function in functions:
            for pair in itertools.product(_PROBE_VALUES, repeat=2):
                values.append(_probe_function(function, pair))
        if self._frozen_finish:
            for probe in _PROBE_VALUES:
                means = [probe + index for index in range(len(functions))]
                values.append(_probe_function(self._frozen_finish, means))
        return {
            "python": platform.python_version(),
            "code": get_fingerprint([*functions, self._frozen_finish]),
            "values": values,
        }

    @functools.cached_property
    def _function(self) -> MetricFunction:
        return build_metric_function(self)


@functools.lru_cache(maxsize=64)  # a Dask worker receives the metric with every task
def _unpickle_metric(state: bytes) -> Metric:
    import cloudpickle

    metric = object.__new__(Metric)
    vars(metric).update(cloudpickle.loads(state))
    return metric


def _check_finish(name: str, finish: Finish | None, term_count: int) -> None:
    if not term_count:
        raise InputError("the metric {name!r} needs a term: a function of (y, p)", name=name)
    if finish is None:
        if term_count > 1:
            raise InputError(
                "the metric {name!r} has {count} terms, so it needs finish= to combine them",
                name=name,
                count=term_count,
            )
    elif inspect.isfunction(finish) or not callable(finish):
        try:
            inspect.signature(finish).bind(*range(term_count))
        except TypeError as error:
            raise TypeError(
                f"finish of the metric {name!r} must take the means of its {term_count} term(s): "
                f"{error}"
            ) from None


@np.errstate(all="ignore")
def _probe_function(function: Finish, arguments: Sequence[float]) -> float | None:
    try:
        value = call_on_floats(function, *arguments)
    except Exception:  # a probe value may be out of range for the user's lookup table
        return None
    return value if np.isfinite(value) else None
