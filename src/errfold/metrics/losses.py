"""The losses that models are trained on: logarithmic, deviance, Huber and pinball."""

from math import inf
from math import sqrt as scalar_sqrt

from errfold.kernels.elementary import SUBNORMAL_SCALE, evaluate_polynomial, exp, expm1, log_ratio
from errfold.metrics.definition import Definition, Family, Metadata
from errfold.metrics.terms import Bound, Level, Term, sqrt

# A deviance is a difference that cancels as p approaches y. Below this relative difference, its
# Taylor series is summed instead.
_SERIES_THRESHOLD = 0.01
_POISSON_COEFFICIENTS = (1 / 420, 1 / 72, 1 / 15, 1 / 4, 2 / 3, 1.0)


def _compute_squared_log_error(y: float, p: float) -> float:
    error = log_ratio(1.0 + y, 1.0 + p, y - p)
    return error * error


def _compute_log_ratio(y: float, p: float) -> float:
    return log_ratio(y * SUBNORMAL_SCALE, p * SUBNORMAL_SCALE, (y - p) * SUBNORMAL_SCALE)


def _sum_deviance_series(u: float, power: float) -> float:
    """Return the deviance of 1 + u from 1, for a small u."""
    first = power * (-1 / 3)
    second = first * (power + 1.0) * (-1 / 4)
    third = second * (power + 2.0) * (-1 / 5)
    fourth = third * (power + 3.0) * (-1 / 6)
    fifth = fourth * (power + 4.0) * (-1 / 7)
    sixth = fifth * (power + 5.0) * (-1 / 8)
    return u * u * evaluate_polynomial(u, (0.0, sixth, fifth, fourth, third, second, first, 1.0))


def _compute_poisson_deviance(y: float, p: float) -> float:
    x = _compute_log_ratio(y, p)
    # A series in (y - p) / p would cost a second division.
    series = p * (x * x) * evaluate_polynomial(x, _POISSON_COEFFICIENTS)
    closed_form = 2.0 * ((0.0 if y == 0.0 else y * x) - (y - p))
    return series if abs(x) < _SERIES_THRESHOLD else closed_form


def _compute_gamma_deviance(y: float, p: float) -> float:
    u = (y - p) / p
    series = _sum_deviance_series(u, 2.0)
    closed_form = 2.0 * (u - _compute_log_ratio(y, p))
    return series if abs(u) < _SERIES_THRESHOLD else closed_form


def _compute_tweedie_deviance(y: float, p: float, power: float) -> float:
    """`power` is a kernel parameter, so a new value needs no compilation."""
    if power == 1.5:  # the default of gradient boosters has a short form without cancellation
        sqrt_p = scalar_sqrt(abs(p))
        sqrt_difference = (y - p) / (scalar_sqrt(abs(y)) + sqrt_p)
        return 4.0 * sqrt_difference * (sqrt_difference / sqrt_p)
    exponent = 2.0 - power
    u = (y - p) / p
    x = _compute_log_ratio(y, p)
    power_minus_one = expm1(exponent * x if y > 0.0 else -inf)  # (y / p)^exponent - 1
    factor = exp(exponent * _compute_log_ratio(p, 1.0))  # p^exponent
    # The powers 1 and 2 are limits of the general form.
    box_cox = x if exponent == 0.0 else power_minus_one * (1.0 / exponent)
    poisson_limit = (0.0 if y == 0.0 else (1.0 + u) * x) - u
    closed_form = 2.0 * abs(
        poisson_limit if exponent == 1.0 else (box_cox - u) * (1.0 / (exponent - 1.0))
    )
    uses_series = abs(u) * max(abs(power), 1.0) < _SERIES_THRESHOLD
    value = factor * (_sum_deviance_series(u, power) if uses_series else closed_form)
    return (y - p) * (y - p) if (power == 0.0) & (y == y) else value


def _get_tweedie_domain(power: float) -> list[Bound]:
    if power <= 0:
        truth_bound = Bound("y", -inf, is_inclusive=True)
    else:
        truth_bound = Bound("y", 0, is_inclusive=power < 2)
    prediction_bound = Bound("p", -inf, is_inclusive=True) if power == 0 else Bound("p", 0)
    return [truth_bound, prediction_bound]


def _compute_huber_loss(y: float, p: float, delta: float) -> float:
    abs_error = abs(y - p)
    clipped = abs_error if abs_error < delta else delta
    return clipped * (abs_error - 0.5 * clipped)


def _compute_pinball_loss(y: float, p: float, level: float) -> float:
    return (y - p) * (level if y > p else level - 1.0)


_SQUARED_LOG_ERROR = Term(
    "squared_log_error",
    _compute_squared_log_error,
    domain=[Bound("y", -1), Bound("p", -1)],
    underflows="as a square",
)

METRICS: list[Definition | Family] = [
    Definition(
        "msle",
        _SQUARED_LOG_ERROR,
        summary="mean squared error of ln(1 + value)",
        metadata=Metadata("mean((ln(1 + y) - ln(1 + p))^2)", example=0.113),
    ),
    Definition(
        "rmsle",
        _SQUARED_LOG_ERROR,
        finish=sqrt,
        summary="root mean squared error of ln(1 + value)",
        metadata=Metadata("sqrt(mean((ln(1 + y) - ln(1 + p))^2))", example=0.336),
    ),
    Definition(
        "poisson_deviance",
        Term("poisson_deviance", _compute_poisson_deviance, domain=_get_tweedie_domain(1)),
        summary="mean Poisson deviance",
        metadata=Metadata("2 * mean(y * ln(y / p) - y + p)", example=0.914),
    ),
    Definition(
        "gamma_deviance",
        Term("gamma_deviance", _compute_gamma_deviance, domain=_get_tweedie_domain(2)),
        summary="mean gamma deviance",
        metadata=Metadata("2 * mean(ln(p / y) + y / p - 1)", example=0.198),
    ),
    Family(
        "tweedie",
        lambda name, power: Definition(
            name,
            Term(
                "tweedie",
                _compute_tweedie_deviance,
                domain=_get_tweedie_domain(power),
                power=power,
                underflows="as a square",
            ),
        ),
        lambda power: not 0 < power < 1,
        "the power must be at most 0, or at least 1",
        examples=(1.5, -1, 0, 1, 1.3, 2, 3),
        metadata=Metadata("2 * mean(integral of (y - t) / t^1.5, for t from p to y)"),
    ),
    Family(
        "huber",
        lambda name, delta: Definition(
            name, Term("huber", _compute_huber_loss, underflows="as a square", delta=delta)
        ),
        lambda delta: delta > 0,
        "the threshold must be above 0",
        examples=(2, 0.25),
        metadata=Metadata("mean(e^2 / 2 if abs(e) <= 2, else 2 * (abs(e) - 2 / 2))"),
    ),
    Family(
        "pinball",
        lambda name, level: Definition(
            name, Term("pinball", _compute_pinball_loss, p=Level(level, or_point=True), level=level)
        ),
        lambda level: 0 <= level <= 1,
        "the level must be between 0 and 1",
        examples=(0.9, 0.1),
        metadata=Metadata("mean(max(0.9 * e, (0.9 - 1) * e))", unit="data"),
    ),
]
