"""Logarithms and exponentials in plain arithmetic, which vectorises, unlike calls to libm.

The error of each is at most about 2 ULP.
"""

import math
from collections.abc import Callable
from math import inf, nan

import numpy as np

_LN_2 = math.log(2)
# The high part has so few bits that its product with an exponent is exact.
_LN_2_HIGH = 0.693359375
_LN_2_LOW = -2.1219444005469058e-4
_EXPONENT_MASK = -1 << 52
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_ROUNDING_BIAS = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low mantissa bits
_ROUNDING_BIAS_BITS = int(np.float64(_ROUNDING_BIAS).view(np.int64))
_MIN_NORMAL = 2.0**-1022
SUBNORMAL_SCALE = 2.0**54  # a factor that makes every subnormal float normal

# Taylor series, economised with Chebyshev polynomials over the range of each reduced argument.
# ln(a / b) / r in powers of r², where r = 2 (a - b) / (a + b):
_LOG_RATIO_COEFFICIENTS = (
    4.700401040059351e-06, 1.8610045707977767e-05, 8.880190338963062e-05, 0.0004340259893264552,
    0.0022321429308607777, 0.012499999998510288, 0.08333333333334479, 1.0,
)  # fmt: skip
# (exp(x) - 1 - x) / x²:
_EXP_COEFFICIENTS = (
    2.5105337938760716e-08, 2.7620231608750013e-07, 2.7557255109098465e-06,
    2.4801520994318236e-05, 0.00019841269875050602, 0.0013888888917408333, 0.00833333333332607,
    0.04166666666662374, 0.1666666666666667, 0.5000000000000001,
)  # fmt: skip


def evaluate_polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    """Evaluate an even number of `coefficients`, highest first, as two parallel Horner chains."""
    square = x * x
    odd = coefficients[0]
    even = coefficients[1]
    for index in range(2, len(coefficients), 2):
        odd = odd * square + coefficients[index]
        even = even * square + coefficients[index + 1]
    return odd * x + even


def _extract_exponent(bits: np.int64) -> float:
    """Return the top 12 `bits` as a signed number. AVX2 would convert an int64 lane by lane."""
    biased = ((bits >> 52) + 2048) & 0xFFF
    return np.int64(biased | _ROUNDING_BIAS_BITS).view(np.float64) - (_ROUNDING_BIAS + 2048)


def log_ratio(numerator: float, denominator: float, difference: float) -> float:
    """Return ln(numerator / denominator) of positive normal floats, given their exact difference.

    It keeps full precision where the two are nearly equal, and two logarithms would cancel.
    """
    bits = np.float64(denominator).view(np.int64)
    # A float's bits approximate its logarithm, so this scales the ratio to between 2/3 and 3/2.
    shift = (np.float64(numerator).view(np.int64) - bits + (1 << 51)) & _EXPONENT_MASK
    scaled: float = np.int64(bits + shift).view(np.float64)
    ratio = (difference if shift == 0 else numerator - scaled) / (0.5 * numerator + 0.5 * scaled)
    return (
        ratio * evaluate_polynomial(ratio * ratio, _LOG_RATIO_COEFFICIENTS)
        + _extract_exponent(shift) * _LN_2
    )


def _log(x: float, excess: float) -> float:
    """Return the logarithm of any `x`, given `excess`, the exact value of x - 1."""
    is_subnormal = x < _MIN_NORMAL
    bits = np.float64(x * SUBNORMAL_SCALE if is_subnormal else x).view(np.int64)
    shift = (bits - _SQRT_HALF_BITS) & _EXPONENT_MASK
    scaled: float = np.int64(bits - shift).view(np.float64)
    reduced = excess if shift == 0 else scaled - 1.0
    ratio = reduced / (1.0 + 0.5 * reduced)
    value = ratio * evaluate_polynomial(ratio * ratio, _LOG_RATIO_COEFFICIENTS)
    value += _extract_exponent(shift) * _LN_2 - (54 * _LN_2 if is_subnormal else 0.0)
    if (x > 0.0) & (x < inf):
        return value
    if x == 0.0:
        return -inf
    return x if x > 0.0 else nan


def log(x: float, base: float | None = None) -> float:
    if base is None:
        return _log(1.0 * x, x - 1.0)
    return _log(1.0 * x, x - 1.0) / _log(1.0 * base, base - 1.0)


def log1p(x: float) -> float:
    return _log(1.0 + x, 1.0 * x)


def _exp_and_expm1(x: float) -> tuple[float, float]:
    # An `if` statement would compile to more instructions.
    x = -750.0 if x < -750.0 else 710.0 if x > 710.0 else x
    rounded = x * (1 / _LN_2) + _ROUNDING_BIAS
    exponent = rounded - _ROUNDING_BIAS
    reduced = x - exponent * _LN_2_HIGH - exponent * _LN_2_LOW
    excess = reduced + reduced * reduced * evaluate_polynomial(reduced, _EXP_COEFFICIENTS)
    # 2**exponent is applied as two factors, to reach the largest and the subnormal floats.
    biased = (np.float64(rounded).view(np.int64) + 2046) & 0xFFF
    first_factor = np.int64(biased >> 1 << 52).view(np.float64)
    second_factor = np.int64((biased + 1) >> 1 << 52).view(np.float64)
    value: float = (1.0 + excess) * first_factor * second_factor
    return value, excess if exponent == 0.0 else value - 1.0


def exp(x: float) -> float:
    return _exp_and_expm1(1.0 * x)[0]


def expm1(x: float) -> float:
    return _exp_and_expm1(1.0 * x)[1]


def _where(condition: bool | float, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


def _clip(x: float, minimum: float, maximum: float) -> float:
    if x < minimum:
        return minimum
    return maximum if x > maximum else x


# Do not rename the next five functions: their names are hashed into the fingerprints of custom
# metrics, which checkpoints store.
def _rounded(x: float, digits: int = 0) -> float:
    factor = 10.0**digits
    value = x * factor
    is_integral = not abs(value) < 2.0**51
    return 1.0 * x if is_integral else ((value + _ROUNDING_BIAS) - _ROUNDING_BIAS) / factor


def _floor(x: float) -> float:
    return x // 1.0 if abs(x) < inf else 1.0 * x


def _ceiling(x: float) -> float:
    return -_floor(-x)


def _truncated(x: float) -> float:
    return _floor(x) if x >= 0 else _ceiling(x)


def _integer(x: float) -> int:
    if not abs(x) < 2.0**63:
        raise OverflowError("cannot convert to an integer")
    return int(x)


# Compiled integers wrap around and cannot hold infinity. So rounding functions return floats,
# unless a term compiles only with integers, as for an index.
FLOAT_SUBSTITUTES: dict[object, Callable[..., float]] = {
    int: _truncated,
    round: _rounded,
    math.floor: _floor,
    math.ceil: _ceiling,
    math.trunc: _truncated,
}
INTEGER_SUBSTITUTES = FLOAT_SUBSTITUTES | {int: _integer}

# Replacements, in terms, for functions that are slow, allocate an array, or are missing in CUDA.
SUBSTITUTES: dict[object, Callable[..., object]] = {
    np.where: _where,
    np.clip: _clip,
    np.abs: abs,
    np.floor: _floor,
    np.ceil: _ceiling,
    np.fabs: abs,
    np.power: math.pow,
    np.square: lambda x: x * x,
    np.sign: lambda x: 1.0 if x > 0.0 else -1.0 if x < 0.0 else 1.0 * x,
    np.sqrt: math.sqrt,
    np.isnan: math.isnan,
    np.isfinite: math.isfinite,
}
for _function in (log, log1p, exp, expm1):
    SUBSTITUTES[getattr(math, _function.__name__)] = _function
    SUBSTITUTES[getattr(np, _function.__name__)] = _function
