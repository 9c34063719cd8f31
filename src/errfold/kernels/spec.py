"""What a kernel is specialised on: the slots of a state, and the dtypes of its operands."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.functions import get_fingerprint

# The first slots of every state. Invalid input makes the ABS_ERROR sum non-finite; callers test
# it after each chunk.
ROW_COUNT, OMITTED, WEIGHT, ABS_ERROR = range(4)
BASE_SLOT_NAMES = ("span", "omitted", "weight", "abs_error")  # as stored in checkpoints

# The indices of `operands`, the tuple of an aggregation kernel's first arguments.
TRUTH: Final = 0
PREDICTION: Final = 1
WEIGHTS: Final = 2
MASK: Final = 3
ERRORS: Final = 4
OTHERS: Final = 5  # a tuple of arrays
PARAMETERS: Final = 6  # a tuple of floats
OPERAND_COUNT: Final = 7

# The sentinel in the ERRORS output for a pair that is omitted or has weight 0.
# Viewed as integers, errors keep their order, this is negative, and NaN sorts above infinity.
ERROR_SENTINEL = -1.0

# A bool mask omits pairs. A uint8 mask holds these flags, so that nulls need no conversion to NaN.
NULL_TRUTH = 1
NULL_PREDICTION = 2

# Whether each `nan_policy` drops a pair whose (truth, prediction) is NaN.
OMISSIONS = {
    "raise": (False, False),
    "omit": (True, True),
    "omit_true": (True, False),
    "propagate": (False, False),
}


class Slots(NamedTuple):
    """The columns of a state. In order, they are sums, counters, maxima and centres.

    A state is a float64 array of shape (groups, 2 * width): the slots, then the compensation term
    (the accumulated rounding error) of each.
    """

    first_counter: int
    first_maximum: int
    first_centre: int
    width: int
    # The slots of each variable's centre, deviations and squared deviations.
    variables: tuple[tuple[int, int, int], ...] = ()
    # The slot of each product of deviations, then the centre and deviations of each factor.
    products: tuple[tuple[int, int, int, int, int], ...] = ()
    # The slots of each position-weighted sum and of its slope, its increase per shifted row.
    to_end: tuple[tuple[int, int], ...] = ()
    from_start: tuple[tuple[int, int], ...] = ()
    # The centres of the variables whose total weight is the count of kept pairs, not WEIGHT.
    unweighted_centres: tuple[int, ...] = ()

    @property
    def counters(self) -> range:
        return range(self.first_counter, self.first_maximum)


class Program:
    """A pair's contribution to each slot, as source code that calls `functions` as f0, f1, ...

    It holds no parameter values, so metrics that differ only in those share their kernels.
    """

    def __init__(
        self,
        slots: Slots,
        functions: Sequence[Callable[..., Any]],
        terms: Sequence[str],  # for the slots between the first four and the centres
        variables: Sequence[str],  # the expression of each centred variable
        parameter_count: int,
        # The slots of the sum and the maximum of the weighted squared errors, to rank the pairs.
        ranking_slots: tuple[int, int] | None = None,
    ) -> None:
        self.slots = slots
        self.functions = functions
        self.terms = terms
        self.variables = variables
        self.parameter_count = parameter_count
        self.ranking_slots = ranking_slots
        fingerprints = [*map(get_fingerprint, functions)]
        identity = repr((slots, terms, variables, fingerprints, ranking_slots))
        self._digest = hashlib.sha256(identity.encode()).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._digest == other._digest


class Spec(NamedTuple):
    """Everything that determines a kernel's machine code. An absent operand has the dtype None."""

    program: Program
    omissions: tuple[bool, bool]
    truth: np.dtype[Any]
    prediction: np.dtype[Any]
    weights: np.dtype[Any] | None
    mask: np.dtype[Any] | None
    errors: np.dtype[Any] | None  # an output: each pair's absolute error
    others: tuple[np.dtype[Any], ...]  # further values of each pair, which some terms take
    steps: tuple[int, int] = (1, 1)  # the last strides of the truth and the prediction, in items
    segmented: bool = False  # the truth, the prediction and the weights are segment tables

    @property
    def has_unit_weights(self) -> bool:
        """Whether every pair is kept and has weight 1, so that WEIGHT equals ROW_COUNT."""
        return self.weights is None and self.mask is None and not any(self.omissions)


def get_step(array: NDArray[Any]) -> int:
    """Return the stride of the last axis, in items."""
    return 1 if array.shape[-1] == 1 else int(array.strides[-1] // array.itemsize)


def build_spec(program: Program, omissions: tuple[bool, bool], operands: Sequence[Any]) -> Spec:
    truth, prediction, weights, mask, errors, others = operands[:PARAMETERS]
    return Spec(
        program,
        omissions,
        truth.dtype,
        prediction.dtype,
        None if weights is None else weights.dtype,
        None if mask is None else mask.dtype,
        None if errors is None else errors.dtype,
        others and tuple([operand.dtype for operand in others]),
        (get_step(truth), get_step(prediction)),
    )
