"""The logarithmic and deviance losses, and the moments, on ill-conditioned input."""

import math
from decimal import Decimal, localcontext

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import BadValueError, InputError
from errfold.kernels import compiler

DEVIANCES = ["poisson_deviance", "gamma_deviance"]
DEVIANCES += [f"tweedie_{power}" for power in (-1, 0, 1, 1.1, 1.5, 1.999999, 2, 3)]

positive = st.floats(1e-20, 1e20)
relative_differences = st.builds(
    lambda power, sign: sign * 10.0**power, st.floats(-15, 0), st.sampled_from([1, -0.9])
)


def score_separately(y, p, names):
    return {name: ef.evaluate([y], [p], name)[name] for name in names}


@given(positive, st.one_of(relative_differences, positive))
def test_deviances_of_one_pair(y, difference):
    p = y * (1 + difference)
    for name, value in score_separately(y, p, DEVIANCES).items():
        assert value == pytest.approx(oracle.loss(name, [y], [p]), rel=1e-12, abs=0), name


@given(st.one_of(positive, st.floats(-0.999999, -1e-20)), st.one_of(relative_differences, positive))
def test_msle_of_one_pair(y, difference):
    p = y + abs(difference)
    assert ef.msle([y], [p]) == pytest.approx(oracle.loss("msle", [y], [p]), rel=1e-13, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "y", "p"),
    [
        ("poisson_deviance", 0, 3),
        ("poisson_deviance", 2, 1e-320),
        ("gamma_deviance", 1e-315, 2),
        ("tweedie_1", 0, 3),
        ("tweedie_1.5", 0, 3),
        ("tweedie_-2", -4, 3),
        ("tweedie_0", -4, -3),
        ("msle", 1e300, 0),
    ],
)
def test_the_boundaries_of_the_domains(name, y, p):
    assert score_separately(y, p, [name])[name] == pytest.approx(
        oracle.loss(name, [y], [p]), rel=1e-13
    )


@pytest.mark.parametrize(
    ("name", "argument", "value", "bound"),
    [
        ("rmsle", "y_true", -1.0, "above -1"),
        ("msle", "y_pred", -2.5, "above -1"),
        ("poisson_deviance", "y_true", -1e-9, "at least 0"),
        ("poisson_deviance", "y_pred", 0.0, "above 0"),
        ("gamma_deviance", "y_true", 0.0, "above 0"),
        ("tweedie_-1", "y_pred", 0.0, "above 0"),
        ("tweedie_3", "y_true", 0.0, "above 0"),
    ],
)
def test_a_value_outside_the_domain(name, argument, value, bound, either_path):
    data = {"y_true": np.ones(200), "y_pred": np.full(200, 2.0)}
    data[argument][[133, 190]] = value
    with pytest.raises(BadValueError, match=f"{argument} .*{value}.*{name}.*{bound}") as caught:
        ef.evaluate(**data, metrics=name)
    assert caught.value.position == 133
    assert math.isnan(ef.evaluate(**data, metrics=name, nan_policy="propagate")[name])


def test_an_omitted_pair_may_lie_outside_the_domain():
    assert ef.msle([0, np.nan, -5], [0, -5, np.nan], nan_policy="omit") == 0


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("tweedie_0.5", "at least 1"),
        ("huber_0", "above 0"),
        ("huber_1e999", "above 0"),
        ("pinball_90", "between 0 and 1"),
        ("huber", "huber_2"),
    ],
)
def test_invalid_parameters(name, keyword):
    with pytest.raises(InputError, match=keyword):
        ef.evaluate([1], [1], name)


def test_a_new_parameter_compiles_nothing():
    ef.evaluate([1.0], [4.0], ["huber_1", "huber_2", "tweedie_1.5"])
    before = len(compiler.LOADED_KERNELS)
    result = ef.evaluate([1.0], [4.0], ["huber_5", "tweedie_0", "huber_0.5"])
    assert (dict(result), len(compiler.LOADED_KERNELS)) == (
        {"huber_5": 4.5, "tweedie_0": 9, "huber_0.5": 1.375},
        before,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset_y", "scale_y", "offset_p", "scale_p"),
    [(1e12, 1, 1e12, 1), (1e10, 1, 0, 1e-3), (5, 1, 1e9, 1), (3e-40, 1e-40, 3e60, 1e60)],
)
def test_moments_at_any_offset_and_scale(rng, offset_y, scale_y, offset_p, scale_p, either_path):
    common, independent = rng.normal(size=(2, 700))
    y, p, w = (
        offset_y + scale_y * common,
        offset_p + scale_p * (common + independent),
        rng.random(700),
    )
    y[0], w[0] = y[0] * 1e6, 1e-40  # an initial centre far from the mean
    expected = oracle.agreement(y, p, w)
    oracle.assert_accurate(ef.evaluate(y, p, [*expected], sample_weight=w), expected, 1e-12)
    y, p, w = (np.repeat(array, 2) for array in (y, p, w))
    grouped = ef.evaluate(y, p, [*expected], sample_weight=w, by=np.arange(1400) % 2)
    oracle.assert_accurate(grouped, expected, 1e-12, 1)


def test_correlation_stays_within_one_and_is_undefined_for_a_constant(rng):
    assert [ef.pearson(y, y) for y in rng.random((20, 5))] == [1] * 20
    assert all(-1 <= ef.pearson(y, -3 * y) < -0.999 for y in rng.random((200, 5)))
    with pytest.warns(ef.UndefinedMetricWarning, match="pearson .*constant"):
        assert math.isnan(ef.pearson([1, 2, 3], 0.1))


EXACT = {
    "log": Decimal.ln,
    "log1p": lambda x: (1 + x).ln(),
    "exp": Decimal.exp,
    "expm1": lambda x: x.exp() - 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_the_replacements_for_libm(rng, name):
    function = getattr(math, name)
    metric = ef.Metric(name, lambda y, p: function(y))
    small = rng.normal(size=100) * 10 ** rng.uniform(-20, -0.7, 100)
    wide = 10 ** rng.uniform(-320, 308, 200) if "log" in name else rng.uniform(-700, 709.7, 200)
    points = np.r_[small + (name == "log"), wide, rng.uniform(0.3, 3, 200)]
    special_values = np.array([np.nan, np.inf, -np.inf, 0, -1, -2, 800, -800, -740])
    inputs = np.r_[points, special_values][:, None]
    values = metric(inputs, 0.0, axis=1, nan_policy="propagate")
    with localcontext(prec=400):
        exact = [float(EXACT[name](Decimal(point))) for point in points]
    np.testing.assert_allclose(values[: len(points)], exact, rtol=9e-16)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            values[len(points) :], getattr(np, name)(special_values), rtol=9e-16
        )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 40)])
def test_a_dropped_first_pair_gives_no_centre(shape):
    y, p = (
        np.resize(array, shape[::-1]).T.copy() for array in ([1e200, 1, 2, 4], [np.nan, 1, 2, 3])
    )
    assert ef.r2(y, p, axis=0, nan_policy="omit") == pytest.approx(11 / 14)
    assert ef.pearson(p, y, axis=0, nan_policy="omit") == pytest.approx(3 / (28 / 3) ** 0.5)
