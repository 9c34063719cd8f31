"""Warnings, exceptions, and the messages that several modules share."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FrameType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.messages import Argument, Message, Parameter

_DATA_PARAMETER = re.compile(
    r"\b(y_true|y_pred|sample_weight|lag_points|climatology|by|series|^y$)\b"
)
_PACKAGE = os.path.dirname(__file__) + os.sep
_MAX_SHOWN_INDICES = 5
_MAX_NAME_LENGTH = 80
_MIN_SIMILARITY = 0.6  # difflib's ratio, from which a name is suggested for a misspelled one
_MAX_SHOWN_CHOICES = 60

# While this holds a list, warnings go there. Unlike a warning filter, it is thread-safe.
withheld_warnings: ContextVar[list[Warning] | None] = ContextVar("withheld_warnings", default=None)


class _MessageException(Message, Exception):
    """An error or warning whose text is a `Message`, so that the command can name its flags."""

    def __init__(self, template: str, /, **values: object) -> None:
        super().__init__(template, **values)
        self.args = (str(self),)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_exception, (type(self), self.args), vars(self)


def _restore_exception(
    exception_class: type[Exception], arguments: tuple[object, ...]
) -> Exception:
    return Exception.__new__(exception_class, *arguments)


class UndefinedMetricWarning(UserWarning):
    """A metric has no value for some data, as when its denominator is 0.

    Attributes:
        labels: The sorted labels of the series that an average leaves out, as tuples if `series`
            has several columns. It is empty if no series is left out.

    >>> import warnings
    >>> import errfold as ef
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     score = ef.r2([5, 5], [4, 6])
    >>> score, caught[0].category.__name__
    (nan, 'UndefinedMetricWarning')
    """

    labels: NDArray[np.generic] = np.zeros(0, object)


class _PairsWarning(UserWarning):
    """Carries the exact `count` of some pairs, and the first of their `indices`."""

    _template: str

    def __init__(self, indices: ArrayLike, count: int | None = None) -> None:
        self.indices = np.array(indices, np.int64, ndmin=1)
        self.count = self.indices.size if count is None else count
        super().__init__(self.indices, self.count)

    @property
    def message(self) -> str:
        shown = [str(index) for index in self.indices[:_MAX_SHOWN_INDICES].tolist()]
        plural = "" if self.count == 1 else "s"
        more = ", ..." if self.count > len(shown) else ""
        where = f", at position{plural} {', '.join(shown)}{more}" if shown else ""
        return self._template.format(pairs=f"{self.count:,} pair{plural}", where=where)

    def __str__(self) -> str:
        return self.message


class UndefinedSMAPEWarning(_PairsWarning, UndefinedMetricWarning):
    """Some pairs have a truth and a prediction of 0. Each counts as no error.

    Args:
        indices: The first of their positions, counted from 0 in C order.
        count: The exact number of them. Both are also attributes.

    >>> import warnings
    >>> import errfold as ef
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     score = ef.smape([10, 0], [30, 0])
    >>> score, caught[0].message.count, caught[0].message.indices
    (25.0, 1, array([1]))
    """

    _template = "SMAPE is undefined for {pairs} with both values 0{where} (counted as no error)"


class UndefinedMAPEWarning(_PairsWarning, UndefinedMetricWarning):
    """Some pairs have a truth of 0. They are left out of MAPE's mean.

    Args:
        indices: The first of their positions, counted from 0 in C order.
        count: The exact number of them. Both are also attributes.

    >>> import warnings
    >>> import errfold as ef
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     score = ef.mape([10, 0], [15, 3])
    >>> score, caught[0].message.count, caught[0].message.indices
    (50.0, 1, array([1]))
    """

    _template = "MAPE is undefined for {pairs} with a true value of 0{where} (left out of the mean)"


class CrossedQuantilesWarning(_PairsWarning):
    """In some forecasts, a quantile lies below that of a lower level. They are scored as given.

    Args:
        indices: The first of their positions, counted from 0 in C order.
        count: The exact number of them. Both are also attributes.

    >>> import warnings
    >>> import errfold as ef
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     score = ef.pinball([5, 5], ef.Quantiles([[4, 6], [6, 4]], [0.25, 0.75]))
    >>> score, caught[0].message.count, caught[0].message.indices
    (0.5, 1, array([1]))
    """

    _template = "quantiles cross for {pairs}{where} (scored as they are)"


class DifferentLevelsWarning(_MessageException, UserWarning):
    """A metric averages over levels that are not the same for every model."""


class SimilarLabelsWarning(UserWarning):
    """Two labels of a CSV file differ only in case."""


class UnscoredActualsWarning(UserWarning):
    """Some actuals have no forecast."""


class UnusedCutoffWarning(UserWarning):
    """A table without cutoffs has an unused column that may hold them."""


class UncutHistoryWarning(UserWarning):
    """The history may reach into the times that are scored."""


class InputError(_MessageException, ValueError):
    """The arguments of a call are invalid. `parameters` names those that the message refers to.

    >>> import errfold as ef
    >>> ef.evaluate_chunks([])
    Traceback (most recent call last):
    errfold.errors.InputError: the input is empty: chunks has no pairs
    """

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters that the message refers to.

        >>> import errfold as ef
        >>> try:
        ...     ef.wrmse([1, 2], [1, 3], "nearest")
        ... except ef.InputError as error:
        ...     print(error.parameters)
        ('weighting',)
        """
        names = []
        for part in self.parts:
            if isinstance(part, Parameter):
                names.append(part.name)
            elif isinstance(part, Argument) and (match := _DATA_PARAMETER.search(str(part))):
                names.append(match[0])
        return tuple(dict.fromkeys(names))


class InputTypeError(_MessageException, TypeError):
    """An argument has an invalid type."""


class BadValueError(InputError):
    """One value is invalid. `position` is its flat index in the whole input.

    >>> import errfold as ef
    >>> try:
    ...     ef.mae([1, 2, 3], [1, 2, None])
    ... except ef.BadValueError as error:
    ...     print(error.position)
    2
    """

    def __init__(self, message: object, position: int) -> None:
        super().__init__("{message}", message=message)
        self.position = position


def create_overflow_error() -> InputError:
    return InputError("a sum overflows float64 (above 1.8e308): rescale the values or the weights")


def warn_caller(warning: Warning) -> None:
    """Emit a warning that points at the first line outside this package."""
    if (withheld := withheld_warnings.get()) is not None:
        withheld.append(warning)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(warning, stacklevel=level)


def call_with_prefix[Output](prefix: str, call: Callable[[], Output]) -> Output:
    """Return `call()`. Prefix the text of an `InputError`, and of the warnings."""
    withheld: list[Warning] = []
    token = withheld_warnings.set(withheld)
    try:
        output = call()
    except InputError as error:
        error.parts = (prefix, *error.parts)
        error.args = (str(error),)
        raise
    finally:
        withheld_warnings.reset(token)
    for warning in withheld:
        if type(warning) is UndefinedMetricWarning:
            warning.args = (prefix + str(warning),)
        elif template := getattr(warning, "_template", None):  # it lists positions
            vars(warning)["_template"] = prefix.replace("{", "{{").replace("}", "}}") + template
        warn_caller(warning)
    return output


def create_unknown_name_error(
    what: str | Parameter, name: object, known: Iterable[object]
) -> InputError:
    """Return an error for a misspelled name. `what` is a noun, or the `Parameter` that took it."""
    import difflib  # slow to import, and rarely needed

    names = {}
    for candidate in known:
        text = str(candidate)[:_MAX_NAME_LENGTH]
        names[text.casefold()] = text
    nearest = difflib.get_close_matches(
        str(name)[:_MAX_NAME_LENGTH].casefold(), names, n=1, cutoff=_MIN_SIMILARITY
    )
    hint = f"; the nearest is {names[nearest[0]]!r}" if nearest else ""
    choices = format_choices(names.values())
    return InputError(
        "unknown {what} {name!r}{hint}{choices}", what=what, name=name, hint=hint, choices=choices
    )


def format_choices(known: Iterable[object]) -> str:
    """Return the end of a message that lists some names, unless there are too many."""
    names = [str(name)[:_MAX_NAME_LENGTH] for name in known]
    return f" (choose from {', '.join(names)})" if 0 < len(names) <= _MAX_SHOWN_CHOICES else ""
