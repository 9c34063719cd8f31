"""From the collected worst pairs to those of a result."""

import math
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.ranking import EXPONENT_BIAS, MANTISSA_BITS, MANTISSA_MASK, MIN_NORMAL, ONE_KEY
from errfold.kernels.selection import INDEX, KEY, PREDICTION_BITS, TRUTH_BITS
from errfold.output.worst_pairs import Worst, WorstPairs, WorstPairsByModel
from errfold.state.collector import Collector
from errfold.state.worst_pairs import WorstCollector, find_worst_collector

# Squares that underflowed are absent from a total. Above this, they would not have changed it.
_MIN_ACCURATE_TOTAL = MIN_NORMAL * 2.0**MANTISSA_BITS


def finalize_worst(
    collectors: Iterable[Collector], models: Sequence[Hashable] | None
) -> Worst | None:
    """Return the worst pairs, by name if there are `models`, or None if none were requested."""
    collector = find_worst_collector(collectors)
    if collector is None:
        return None
    if models is None:
        return _finalize_model(collector, 0)
    return WorstPairsByModel(
        {name: _finalize_model(collector, model) for model, name in enumerate(models)}
    )


def _finalize_model(collector: WorstCollector, model: int) -> WorstPairs:
    columns = collector.sort_pairs(model).T
    return WorstPairs(
        columns[INDEX].copy(),
        columns[TRUTH_BITS].copy().view(np.float64),
        columns[PREDICTION_BITS].copy().view(np.float64),
        _compute_shares(columns[KEY], collector.get_candidates(model).total),
    )


def _compute_shares(keys: NDArray[np.int64], total: Fraction | float) -> NDArray[np.float64]:
    """Divide significands and subtract exponents, since a key may lie below float64's range."""
    if not isinstance(total, Fraction) or total < _MIN_ACCURATE_TOTAL:
        return np.full(keys.size, math.nan)
    total_exponent = total.numerator.bit_length() - total.denominator.bit_length()
    significands = (keys & MANTISSA_MASK | ONE_KEY).view(np.float64)
    significands /= float(total / Fraction(2) ** total_exponent)
    exponents = (keys >> MANTISSA_BITS) - (EXPONENT_BIAS + total_exponent)
    with np.errstate(under="ignore"):
        shares: NDArray[np.float64] = np.ldexp(significands, exponents)
    return shares
