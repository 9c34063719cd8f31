"""Composing a program's terms into one function of a pair, which compiles for the CPU and CUDA.

Weights, masks and omission are applied here, and never by a term.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from math import inf, nan
from typing import TYPE_CHECKING, Any, NamedTuple

from errfold.kernels.functions import COPY_MODULE, Inliner, compile_function
from errfold.kernels.spec import OMITTED, ROW_COUNT, WEIGHT, Program

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Centres, Dispatcher, Sums

_MIN_SUBNORMAL = 5e-324

# A centre is accepted while the correction for the mean cancels at most four bits of the squares.
_MAX_CANCELLED_FRACTION = 15 / 16
# Each iteration gains about 16 digits. Without a limit, a centre could alternate between 2 floats.
MAX_CENTRINGS = 48

# Python builds a longer tuple literal through a list, which Numba cannot type.
_MAX_TUPLE_LITERAL = 24


def build_tuple_function(
    arguments: str, items: Iterable[str], names: Mapping[str, object]
) -> Callable[..., Any]:
    """Return `lambda arguments: (items)`, with the globals `names`.

    Numba has no other way to build a tuple of arbitrary length.
    """
    elements = [f"{item}, " for item in items]
    literals = []
    for start in range(0, len(elements), _MAX_TUPLE_LITERAL):
        literals.append(f"({''.join(elements[start : start + _MAX_TUPLE_LITERAL])})")
    source = f"lambda {arguments}: {' + '.join(literals) or '()'}"
    return eval(source, {"__name__": __name__, "nan": nan, **names})  # type: ignore[no-any-return]


def _compile_callees(program: Program, inliner: Inliner) -> dict[str, Dispatcher]:
    return {
        f"f{index}": compile_function(function, inliner)
        for index, function in enumerate(program.functions)
    }


@functools.cache
def build_pair_function(
    program: Program,
    omissions: tuple[bool, bool],
    is_weighted: bool,
    inliner: Inliner,
    select: Callable[[bool, Sums, Sums], Sums],
) -> Dispatcher:
    """Return the function that computes one pair's contribution to each slot.

    `position` counts from 1, and `remaining` is the number of pairs after this one.
    `select(condition, if_true, if_false)` is the target's fastest choice between two tuples.
    """
    arguments = "y, p, weight, others, parameters, centres, position, remaining"
    callees = _compile_callees(program, inliner)
    compute_terms = inliner(build_tuple_function(arguments, program.terms, callees))
    omits_truth, omits_prediction = omissions
    zero_terms = (0.0,) * len(program.terms)
    # A custom term could raise, or loop forever, on the values of a dropped pair.
    has_custom_term = any(function.__module__ == COPY_MODULE for function in program.functions)

    def compute_pair_sums(
        y: float,
        p: float,
        weight: float,
        is_masked: bool,
        others: tuple[float, ...],
        parameters: tuple[float, ...],
        centres: Centres,
        position: float,
        remaining: float,
    ) -> Sums:
        is_dropped = is_masked | (omits_truth & (y != y)) | (omits_prediction & (p != p))
        abs_error = weight * abs(y - p)
        if is_weighted and (abs_error == 0.0) & (weight > 0.0) & (y != p):
            abs_error = _MIN_SUBNORMAL  # so that finalization detects the underflow
        terms = zero_terms
        if not (has_custom_term and is_dropped):
            terms = compute_terms(y, p, weight, others, parameters, centres, position, remaining)
        # An infinity is valid under a mask, but not in a pair that is omitted for its NaN.
        other_value = 0.0 if is_masked else p if y != y else y
        # Both tuples start with ROW_COUNT, OMITTED, WEIGHT and ABS_ERROR.
        dropped = (1.0, 1.0, 0.0, nan if abs(other_value) == inf else 0.0) + zero_terms  # noqa: RUF005
        kept = (1.0, 0.0, weight, nan if weight < 0.0 else abs_error) + terms  # noqa: RUF005
        return select(is_dropped, dropped, kept) + centres

    return inliner(compute_pair_sums)


class Centring(NamedTuple):
    """Deviations are measured from centres, which must be close to the means for accuracy."""

    estimate: Dispatcher  # (y, p) -> the initial centres, from one pair
    load: Dispatcher  # (state, group) -> the group's current centres
    refine: Dispatcher  # (sums, prior_weight) -> centres to sum again from; unchanged if accurate


@functools.cache
def build_centring(program: Program, inliner: Inliner) -> Centring:
    names = {"zero_non_finite": inliner(_zero_non_finite), "refine": inliner(_refine_centre)}
    # A pair with one NaN may be dropped, so its other value must not become a centre.
    estimates = [f"zero_non_finite({value} + (y - p) * 0.0)" for value in program.variables]
    loads = []
    refinements = []
    for centre, deviation, square in program.slots.variables:
        loads.append(f"state[group, {centre}]")
        weights = f"sums[{WEIGHT}], prior_weight"
        if centre in program.slots.unweighted_centres:  # a prior weight of 0 is the strictest
            weights = f"sums[{ROW_COUNT}] - sums[{OMITTED}], 0.0"
        refinements.append(f"refine({weights}, sums[{centre}], sums[{deviation}], sums[{square}])")
    callees = _compile_callees(program, inliner)
    return Centring(
        estimate=inliner(build_tuple_function("y, p", estimates, names | callees)),
        load=inliner(build_tuple_function("state, group", loads, {})),
        refine=inliner(build_tuple_function("sums, prior_weight", refinements, names)),
    )


def _zero_non_finite(value: float) -> float:
    return value if value - value == 0.0 else 0.0


def _refine_centre(
    weight: float, prior_weight: float, centre: float, deviation: float, square: float
) -> float:
    total_weight = weight + prior_weight  # already aggregated weight makes cancellation harmless
    if weight > 0.0 and deviation * (deviation / total_weight) > _MAX_CANCELLED_FRACTION * square:
        return centre + deviation / weight
    return centre
