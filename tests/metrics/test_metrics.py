"""Reference values, and small inputs that are easy to get wrong."""

import inspect
import math
import pickle

import numpy as np
import pytest

import errfold as ef

pytestmark = pytest.mark.usefixtures("either_path")

Y, P, POINTS = [1, 2, 3, 4, 5], [1, 2, 2, 5, 6], [2, 4, 8, 16, 32]
EXPECTED = {
    "bias": -0.2,
    "mae": 0.6,
    "rmse": 0.7745966692414834,
    "smape": 8.040404040404042,
    "wrmse_closest": 0.3464101615137755,
    "wrmse_distant": 0.6928203230275509,
    "wrmse_dense": 0.4250237185032414,
}


def approx(expected):
    return pytest.approx(expected, rel=1e-15, abs=0)


def test_reference_values():
    assert dict(ef.evaluate(Y, P, EXPECTED, lag_points=POINTS)) == approx(EXPECTED)
    expected = {"r2": 0.9486081370449679, "mae": 0.5, "medae": 0.5, "mse": 0.375}
    assert dict(ef.evaluate([3, -0.5, 2, 7], [2.5, 0, 2, 8], expected)) == approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_one_metric_functions(name):
    function, _, weighting = name.partition("_")
    options = {"lag_points": POINTS} if weighting == "dense" else {}
    value = getattr(ef, function)(Y, P, *filter(None, [weighting]), **options)
    assert type(value) is float
    assert value == approx(EXPECTED[name])


def score_with_function(y, p, name, **options):
    return getattr(ef, name)(y, p, **options)


def score_with_evaluate(y, p, name, **options):
    return ef.evaluate(y, p, ["mae", name], **options)[name]


def score_with_accumulator(y, p, name, sample_weight=None, **options):
    accumulator = ef.Accumulator(name, **options)
    for _ in range(2):  # the first update and later ones take different paths
        accumulator.update(y, p, sample_weight=sample_weight)
    return accumulator.result()[name]


def score_as_group(y, p, name, **options):
    return ef.evaluate(y, p, name, by=np.zeros(np.shape(y), int), **options)[name][0]


ONES = np.ones((1001, 2), np.float32)
ONES[0] = 4096
CASES = [
    (np.uint8([10, 200]), np.uint8([30, 100]), "mse", {}, 5200),
    (np.uint8([10, 200]), np.uint8([30, 100]), "bias", {}, 40),
    (np.uint8([10, 200]), np.uint8([30, 100]), "medae", {}, 60),
    (ONES, 0, "mse", {}, (4096**2 + 1000) / 1001),
    (np.float16([300, 0]), np.float16([0, 0]), "mse", {}, 45000),
    (1e9 + np.arange(3), 1e9 + np.arange(3) + 0.5, "r2", {}, 0.625),
    ([[1], [2], [3]], [1, 2, 3], "mse", {}, 0),
    ([1, 2, 3], [[1], [2], [3]], "mse", {}, 0),
    (np.ma.masked_equal([1, -999, 3], -999), [2, 2, 4], "mae", {}, 1),
    ([1, np.nan, 3], 0, "mae", {"sample_weight": [1, 100, 3], "nan_policy": "omit"}, 2.5),
    ([-10], [-12], "mape", {}, 20),
    ([1, 2, 3, 10], 0, "medae", {"sample_weight": [1, 1, 1, 1]}, 2.5),
    (np.arange(100), 0, "medae", {"sample_weight": [0.1] * 100}, 49.5),
    ([1, 50], 0, "max_error", {"sample_weight": [1, 0]}, 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "interface", [score_with_function, score_with_evaluate, score_with_accumulator, score_as_group]
)
@pytest.mark.parametrize(("y", "p", "name", "options", "expected"), CASES)
def test_edge_cases(interface, y, p, name, options, expected):
    if interface is score_with_accumulator and name == "medae":
        with pytest.raises(ValueError, match="medae_approx"):
            interface(y, p, name, **options)
    else:
        assert interface(y, p, name, **options) == approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "interface", [score_with_function, score_with_evaluate, score_with_accumulator, score_as_group]
)
@pytest.mark.parametrize(
    ("y", "name", "options"),
    [
        ([0.1] * 3, "r2", {}),
        ([0.1] * 700, "r2", {"sample_weight": np.linspace(0, 0.7, 700)}),
        ([5.0], "r2", {}),
        ([0.0, 0.0], "wape", {}),
        ([1.0, 2.0], "mae", {"sample_weight": [0.0, 0.0]}),
        ([1.0, 2.0], "max_error", {"sample_weight": [0.0, 0.0]}),
    ],
)
def test_zero_denominators_give_nan_and_a_warning(interface, y, name, options):
    with pytest.warns(ef.UndefinedMetricWarning, match=name) as caught:
        assert math.isnan(interface(y, 0.2, name, **options))
    assert len(caught) == 1


def test_result_is_a_read_only_mapping_that_pickles():
    result = ef.evaluate(Y, P)
    assert list(result) == ["bias", "mae", "rmse", "smape"]
    assert (result.count, result.omitted, result.undefined["smape"].count) == (5, 0, 0)
    assert pickle.loads(pickle.dumps(result)) == result == dict(result)
    assert result != ef.evaluate(P, Y)
    with pytest.raises(TypeError):
        result["mae"] = 0
    assert "rmse 0.774597" in " ".join(str(result).split())


def test_functions_have_a_signature_and_pickle():
    assert "sample_weight" in inspect.signature(ef.rmse).parameters
    assert pickle.loads(pickle.dumps(ef.rmse)) is ef.rmse
