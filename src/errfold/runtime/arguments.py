"""Validation that many options share."""

import math
import operator
from typing import SupportsIndex

from errfold.errors import InputError
from errfold.messages import Parameter


def validate_integer(name: str, value: object, minimum: float = -math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if operator.index(value) < minimum:
        raise InputError(
            "{name} must be at least {minimum}, not {value}",
            name=Parameter(name),
            minimum=minimum,
            value=value,
        )
    return operator.index(value)
