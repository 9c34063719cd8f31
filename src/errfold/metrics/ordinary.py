"""Finalizing one group whose scores need no warning. It imports nothing that groups need."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.spec import ABS_ERROR, OMITTED, ROW_COUNT, WEIGHT
from errfold.metrics.plan import Plan

# Nothing has underflowed while the weighted errors sum to more than this, times 1 + their weight.
UNDERFLOW_THRESHOLD = 1e-100


def finalize_ordinary(plan: Plan, sums: list[float]) -> dict[str, float] | None:
    """Return the summed metrics of one group, or None if any needs `finalize_sums` to warn."""
    values = {}
    for name, formula in plan.formulas.items():
        if (value := compute_ordinary_value(formula, sums)) is None:
            return None
        values[name] = value
    return values


def compute_ordinary_value(
    formula: Callable[[list[float]], float], sums: list[float]
) -> float | None:
    try:
        value = formula(sums)
    except (ArithmeticError, ValueError):
        return None
    may_have_underflowed = 0.0 < sums[ABS_ERROR] < UNDERFLOW_THRESHOLD * (1.0 + sums[WEIGHT])
    return value if -1e100 < value < 1e100 and not may_have_underflowed else None


def extract_counts[Count: (int, NDArray[np.float64])](
    plan: Plan, sums: list[float] | NDArray[np.float64], convert: Callable[..., Count]
) -> dict[str, Count]:
    """Return "count", "omitted", and the undefined pairs of each kind, in the type of `convert`."""
    omitted = convert(sums[OMITTED])
    counts = {"count": convert(sums[ROW_COUNT]) - omitted, "omitted": omitted}
    for kind, slot in plan.layout.counters.items():
        counts[kind] = convert(sums[slot])
    return counts
