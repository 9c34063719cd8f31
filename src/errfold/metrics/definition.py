"""A metric as data."""

import copy
import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from errfold.kernels.composition import build_tuple_function
from errfold.metrics.terms import (
    SCALE_MAE,
    SCALE_RMSE,
    Numeric,
    Reader,
    SlotGetter,
    Statistic,
    Term,
)

# The definitions of the symbols in `Metadata.formula`, keyed by a regex that matches the symbol.
NOTATIONS = {
    "": "y is the true value, p the prediction, and e = y - p.",
    r"\bscale\b": "The scale is the error of the seasonal-naive forecast on the history.",
    r"\blow\b": "An interval runs from low to high.",
    r"\bx\b": "In an ensemble, x and x' are members.",
    r"\bH\b": "An event is a value at or above the number in the name. H, M and F count the "
    "hits, misses and false alarms.",
    r"\bclimatology\b": "The climatology is the argument of that name.",
    r"\b[Nn]\b": "Of N lags, i is one's number from 1, and n its number of point pairs.",
}
NOTATION = " ".join(NOTATIONS.values())


class Metadata(NamedTuple):
    """A metric's documentation: its one-line formula, range, interpretation and unit."""

    formula: str
    minimum: float = 0
    maximum: float = math.inf
    sign: str = "lower is better"
    example: float | None = None  # the result of its docstring's example, checked by doctest
    unit: Literal["", "%", "data", "data^2"] = ""  # "data" is the unit of y_true

    @property
    def range(self) -> str:
        return f"{self.minimum:g} to {self.maximum:g}"


class SeriesStatistic(enum.Enum):
    """What replaces the mean of the series' scores."""

    MEDIAN = enum.auto()
    RANK = enum.auto()
    WIN_RATE = enum.auto()


class Definition:
    """A metric that is a function of sums.

    `finish` takes the values of `statistics`, as floats or as arrays, and divides by zero where the
    metric is undefined. It is optional for a single statistic. `best` is the perfect score, or None
    if neither direction is better.
    """

    # Prefixes change these.
    base: "Definition | None" = None  # the metric without any prefix
    is_weighted = True
    series_statistic: SeriesStatistic | None = None

    def __init__(
        self,
        name: str,
        *statistics: Statistic,
        finish: Callable[..., Numeric] | None = None,
        best: float | None = 0.0,
        summary: str = "",
        metadata: Metadata | None = None,
        undefined_if: str = "",
    ) -> None:
        self.name = name
        self.statistics = statistics
        self.finish = finish
        self.best = best
        self.summary = summary
        self.metadata = metadata
        self.undefined_if = undefined_if
        self.is_scaled = SCALE_MAE in statistics or SCALE_RMSE in statistics
        self.unpooled: Definition | None = None

    @functools.cached_property
    def pooled(self) -> Self:
        """The same metric, with the prefix `pooled_`, which ignores `series`.

        >>> import errfold as ef
        >>> cost = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
        >>> cost.pooled
        <Metric 'pooled_cost'>
        """
        if self.unpooled:
            return self
        pooled = self.derive(f"pooled_{self.name}")
        pooled.unpooled = self
        return pooled

    def derive(self, name: str) -> Self:
        """Return a copy, for a prefix to change."""
        derived = copy.copy(self)
        vars(derived).pop("pooled", None)
        derived.name = name
        derived.base = self.base or self
        return derived

    @property
    def terms(self) -> list[Term]:
        """The terms of `statistics`, and their dependencies."""
        terms = {}
        for statistic in self.statistics:
            terms.update({term.name: term for term in statistic.terms})
        for _ in range(2):  # a covariance depends on its variables, and those on their variances
            for term in list(terms.values()):
                terms.update({dependency.name: dependency for dependency in term.dependencies})
        return list(terms.values())

    @property
    def identity(self) -> dict[str, Any] | None:
        """What distinguishes metrics of one name. A built-in metric is identified by its name."""
        return None

    def build_formula(self, get_slot: SlotGetter) -> Reader:
        """Return a plain function of the sums, which compiles if `finish` does."""
        finish = self.finish
        readers = [statistic.build_reader(get_slot) for statistic in self.statistics]
        read_first = readers[0]
        read_last = readers[-1]
        # These special cases save a tenth of the time of a small call.
        if finish is None:
            return read_first
        if len(readers) == 1:
            return lambda sums: finish(read_first(sums))
        if len(readers) == 2:
            return lambda sums: finish(read_first(sums), read_last(sums))
        namespace = {f"read_{index}": reader for index, reader in enumerate(readers)}
        arguments = ", ".join(f"{name}(sums)" for name in namespace)
        compute_tuple = build_tuple_function(
            "sums", [f"finish({arguments})"], namespace | {"finish": finish}
        )
        return lambda sums: compute_tuple(sums)[0]


class Family(NamedTuple):
    """Metrics whose name ends in a numeric parameter, such as huber_2."""

    name: str
    build_definition: Callable[[str, float], Definition]  # takes the full name and the parameter
    is_valid: Callable[[float], bool]  # takes the parameter
    constraint: str  # describes the valid parameters, for the error message
    examples: tuple[float, ...]
    metadata: Metadata  # for the parameter `examples[0]`

    @property
    def example_name(self) -> str:
        return f"{self.name}_{self.examples[0]}"


@dataclasses.dataclass(frozen=True)
class Percentile:
    """A metric that is an order statistic of the absolute errors."""

    name: str
    fraction: float
    is_median: bool
    exact: bool
    best: float | None = 0.0
    base: "Percentile | None" = None
    series_statistic: SeriesStatistic | None = None

    is_weighted = True
    summary = "exact median absolute error"
    is_scaled = False
    unpooled = None
    identity = None
    undefined_if = ""

    @property
    def metadata(self) -> Metadata:
        formula = "median(abs(e))" if self.is_median else f"quantile(abs(e), {self.fraction:g})"
        if not self.exact:
            formula += ", within 0.5%"
        return Metadata(formula, example=1.0 if self.is_median else None, unit="data")

    def compute_ranks(self, count: Numeric) -> tuple[Any, Any]:
        """Return the zero-based ranks below and above the percentile, for `count` >= 1 errors.

        They are floats or arrays, as `count` is.
        """
        fractional_rank = (count - 1) * self.fraction
        lower = fractional_rank // 1
        return lower, lower + (lower < fractional_rank)

    def interpolate(self, lower: Numeric, upper: Numeric, count: Numeric) -> Any:
        """Interpolate between the errors at those ranks, rounding as NumPy does."""
        if self.is_median:
            return (lower + upper) / 2
        weight = (count - 1) * self.fraction % 1
        difference = upper - lower
        value = np.where(
            weight < 0.5, lower + difference * weight, upper - difference * (1 - weight)
        )
        return np.where(lower == upper, lower, np.where(upper == np.inf, upper, value))
