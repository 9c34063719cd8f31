"""The parts of a metric: terms, which are functions of one pair, and statistics of their sums."""

from __future__ import annotations

import copy
import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.spec import OMITTED, ROW_COUNT, WEIGHT

# A float for a single group, or an array with an item for each group.
Numeric = float | NDArray[np.float64]
# Takes a state's sums by slot, followed by the two scales. It returns a float if they are floats,
# and an array if they are arrays.
Reader = Callable[[Any], Any]
SlotGetter = Callable[[str], int]
TermFunction = Callable[..., float]

_UNWEIGHTED = "unweighted "  # the prefix of a slot's name, as stored in checkpoints


class Statistic(Protocol):
    """One of the arguments of a metric's `finish`."""

    @property
    def terms(self) -> Sequence[Term]: ...

    def build_reader(self, get_slot: SlotGetter) -> Reader: ...


class Bound(NamedTuple):
    """The lower bound of a term's domain in one argument."""

    argument: str
    minimum: float
    is_inclusive: bool = False

    @property
    def min_float(self) -> float:
        """The smallest float in the domain."""
        return float(self.minimum) if self.is_inclusive else math.nextafter(self.minimum, math.inf)

    def __str__(self) -> str:
        return f"{'at least' if self.is_inclusive else 'above'} {self.minimum:g}"


@dataclasses.dataclass(frozen=True)
class Level:
    """As a term's argument, the predicted quantile at this level."""

    level: float
    or_point: bool = False  # a model without quantiles supplies its point prediction instead

    def __str__(self) -> str:
        return f"{self.level:.10g}"


class EventFraction(NamedTuple):
    """As a term's argument, the fraction of members at or above `threshold`, or at `rounded`."""

    threshold: float
    rounded: float


class Summary(enum.Enum):
    """As a term's argument, a reduction over all the quantiles, or members, of a forecast."""

    PINBALL = enum.auto()  # the mean loss over the levels
    SYMMETRIC_PINBALL = enum.auto()  # the same, for levels that must be symmetric
    CROSSED = enum.auto()
    MEMBERS_PINBALL = enum.auto()  # of the sorted members, at the levels (i - 1/2) / M
    FAIR_PINBALL = enum.auto()  # likewise, at (i - 1) / (M - 1)
    VARIANCE = enum.auto()
    INFLATED_VARIANCE = enum.auto()  # times (M + 1) / M
    RANK = enum.auto()  # of the truth among the members
    DISPERSION = enum.auto()  # this and the next two add up to the weighted interval score
    OVERPREDICTION = enum.auto()
    UNDERPREDICTION = enum.auto()


VARIANCES = (Summary.VARIANCE, Summary.INFLATED_VARIANCE)
ENSEMBLE_SUMMARIES = (Summary.MEMBERS_PINBALL, Summary.FAIR_PINBALL, *VARIANCES, Summary.RANK)
WIS_PARTS = (Summary.DISPERSION, Summary.OVERPREDICTION, Summary.UNDERPREDICTION)


class SlotKind(enum.IntEnum):
    """How a term's slot is aggregated. A state holds its slots in this order."""

    SUM = 0
    COUNTER = 1
    MAXIMUM = 2


class Term:
    """A plain function whose weighted values are summed. As a statistic, it is their mean.

    Each argument of `function` is bound by its name: `y`, `p`, the pair's one-based `position`, the
    number of positions `remaining` after it, or a key of `given`. A float in `given` is a kernel
    parameter, and any other value, such as a `Level`, identifies a further operand.
    """

    slot_kind = SlotKind.SUM
    is_weighted = True

    def __init__(
        self,
        name: str,
        function: TermFunction,
        *,
        domain: Sequence[Bound] = (),
        undefined: Undefined | None = None,
        slope: Term | None = None,  # if it takes a position: its change for a step of 1
        underflows: Literal["never", "when tiny", "as a square"] = "when tiny",
        **given: Hashable,
    ) -> None:
        suffixes = [str(value) for value in given.values() if isinstance(value, float | Level)]
        self.name = "_".join([name, *suffixes])
        self.family = name
        self.function = function
        self.arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        self.given = given
        self.domain = domain
        self.slope = slope
        self.underflows = underflows
        self.dependencies: list[Term] = [term for term in (undefined, slope) if term is not None]

    @property
    def terms(self) -> Sequence[Term]:
        return [self]

    @property
    def sort_key(self) -> tuple[int | str, ...]:
        """A state's slots are in this order, whatever the order of its metrics."""
        return self.slot_kind, self.family, self.name

    def get_source(self, argument: str, has_quantiles: bool) -> Hashable:
        """Return what `argument` is bound to: an operand's identifier, or a parameter's value."""
        source = self.given.get(argument, argument)
        if isinstance(source, Level) and source.or_point and not has_quantiles:
            return "p"
        return source

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        slot = get_slot(self.name)
        if self.is_weighted:
            return lambda sums: sums[slot] / sums[WEIGHT]
        return lambda sums: sums[slot] / _count_kept_pairs(sums)

    def build_weight_reader(self) -> Reader:
        """Return a reader of the total weight with which the term is summed."""
        return operator.itemgetter(WEIGHT) if self.is_weighted else _count_kept_pairs

    def format_expression(self, value_code: str) -> str:
        """Return source code for a kept pair's contribution, given that of the function's value."""
        return f"weight * {value_code}" if self.is_weighted else f"1.0 * {value_code}"

    def copy_without_weights(self) -> Self:
        """Return a term for which every kept pair has the weight 1."""
        term = copy.copy(self)
        term.name = _UNWEIGHTED + self.name
        term.is_weighted = False
        return term


def _count_kept_pairs(sums: Sequence[Numeric]) -> Numeric:
    return sums[ROW_COUNT] - sums[OMITTED]


class Undefined(Term):
    """Counts the pairs for which `condition` holds. Kernels also collect their indices."""

    slot_kind = SlotKind.COUNTER
    _creation_indices = itertools.count()

    def __init__(
        self, kind: str, condition: TermFunction, warning_class: type[Warning], **given: Hashable
    ) -> None:
        super().__init__(kind, condition, underflows="never", **given)  # type: ignore[arg-type]
        self.name = f"{kind}_undefined"
        self.kind = kind
        self.warning_class = warning_class
        self._creation_index = next(self._creation_indices)

    @property
    def sort_key(self) -> tuple[int | str, ...]:
        return self.slot_kind, self._creation_index

    def format_expression(self, value_code: str) -> str:
        return f"(1.0 if {value_code} else 0.0)"


class Maximum(Term):
    """The maximum over the pairs with a non-zero weight. The function must not be negative."""

    slot_kind = SlotKind.MAXIMUM

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        slot = get_slot(self.name)
        read_weight = self.build_weight_reader()
        # The quotient makes the result undefined if the total weight is 0.
        return lambda sums: sums[slot] * (read_weight(sums) / read_weight(sums))

    def format_expression(self, value_code: str) -> str:
        return f"0.0 if weight == 0.0 else {value_code}" if self.is_weighted else value_code


class Variable(Term):
    """A value of each pair, summed as its deviation from a centre. As a statistic, its mean.

    `function` takes `y`, `p` and the `centre`, and returns the deviation.
    """

    def __init__(self, prefix: str, function: TermFunction) -> None:
        super().__init__(f"{prefix}deviation", function, underflows="never")
        self.prefix = prefix
        self.centre_name = f"{prefix}centre"
        self.variance = Covariance(self, self)  # detects a centre that is too far from the mean
        self.dependencies = [self.variance]

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        centre_slot = get_slot(self.centre_name)
        slot = get_slot(self.name)
        read_weight = self.build_weight_reader()
        return lambda sums: sums[centre_slot] + sums[slot] / read_weight(sums)

    def copy_without_weights(self) -> Self:
        variable = super().copy_without_weights()
        variable.centre_name = _UNWEIGHTED + self.centre_name
        variable.variance = Covariance(variable, variable)
        variable.dependencies = [variable.variance]
        return variable


class Covariance(Term):
    """The product of two variables' deviations. As a statistic, their covariance."""

    def __init__(self, first: Variable, second: Variable) -> None:
        name = "squared_deviation" if first.name == second.name else f"{second.prefix}codeviation"
        weighting = "" if first.is_weighted else _UNWEIGHTED
        super().__init__(f"{weighting}{first.prefix}{name}", first.function)
        self.is_weighted = first.is_weighted
        self.factors = first, second
        self.dependencies = [first, second]

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        slot = get_slot(self.name)
        first_slot, second_slot = (get_slot(factor.name) for factor in self.factors)
        read_weight = self.build_weight_reader()

        def read_covariance(sums: Sequence[Numeric]) -> Numeric:
            weight = read_weight(sums)
            return (sums[slot] - sums[first_slot] * (sums[second_slot] / weight)) / weight

        return read_covariance

    def copy_without_weights(self) -> Self:
        return type(self)(*[factor.copy_without_weights() for factor in self.factors])


class Total(NamedTuple):
    """A term's weighted sum. A ratio of totals is rounded once, and one of means three times."""

    term: Term

    @property
    def terms(self) -> Sequence[Term]:
        return [self.term]

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        slot = get_slot(self.term.name)
        return lambda sums: sums[slot]


class FixedSlot(NamedTuple):
    """A statistic that every group has at the index `slot`, and that needs no term."""

    slot: int
    terms: Sequence[Term] = ()

    def build_reader(self, get_slot: SlotGetter) -> Reader:
        slot = self.slot
        return lambda sums: sums[slot]


TOTAL_ROW_COUNT = FixedSlot(ROW_COUNT)  # includes omitted rows
SCALE_MAE = FixedSlot(-2)
SCALE_RMSE = FixedSlot(-1)


def sqrt(value: Numeric) -> Numeric:
    return math.sqrt(value) if type(value) is float else value**0.5
