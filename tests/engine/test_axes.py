import itertools

import numpy as np
import oracle
import pytest

import errfold as ef

AXES = [axes for size in range(4) for axes in itertools.combinations(range(3), size)]


def compute_reference(y, p, w, axis):
    error = np.abs(y - p)
    mean = np.average(y, axis, w, keepdims=True)
    return {
        "mae": np.average(error, axis, w),
        "max_error": error.max(axis),
        "r2": 1 - (w * error**2).sum(axis) / (w * (y - mean) ** 2).sum(axis),
    }


@pytest.mark.slow
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("axis", AXES[1:])
def test_every_axis_in_every_memory_order(rng, axis, order, either_path):
    y, p = (
        values.transpose(np.argsort(order))
        for values in rng.normal(size=(2, *np.take([7, 19, 5], order)))
    )
    weights = rng.random((7, 1, 5))
    result = ef.evaluate(y, p, ["mae", "max_error", "r2"], axis=axis, sample_weight=weights)
    for name, expected in compute_reference(y, p, np.broadcast_to(weights, y.shape), axis).items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-12, atol=1e-12, strict=True)
    assert np.shape(result.count) == np.shape(result.omitted) == np.shape(expected)
    assert np.sum(result.count) == y.size


@pytest.mark.parametrize(
    "shape",
    [
        (300_000, 2),
        (3, 200_000),
        (700, 600),
        (40, 3000, 3),
        (9000, 33),
        (1, 200_000, 1),
        (20, 30, 20, 15),
    ],
)
def test_large_shapes(rng, shape):
    y, p = rng.normal(size=(2, *shape))
    for axis in [*range(len(shape)), (0, -1), ()]:
        np.testing.assert_allclose(ef.mae(y, p, axis=axis), np.abs(y - p).mean(axis), rtol=1e-11)


def test_every_summed_metric_with_omission(rng, either_path):
    y, p, w = 1e9 + rng.random((3, 30, 4))
    y[rng.random(y.shape) < 0.2] = np.nan
    result = ef.evaluate(y, p, oracle.SUMMED, axis=0, sample_weight=w, nan_policy="omit_true")
    for column, is_valid in enumerate(~np.isnan(y.T)):
        expected = oracle.metrics(y[is_valid, column], p[is_valid, column], w[is_valid, column])
        oracle.assert_accurate(result, expected, 1e-12, column)
        assert (result.count[column], result.omitted[column]) == (
            is_valid.sum(),
            30 - is_valid.sum(),
        )


def test_an_empty_group_is_nan_without_a_warning(either_path):
    names = ["mae", "r2", "medae", "p90ae_approx"]
    result = ef.evaluate([[1, np.nan], [3, np.nan]], 0, names, axis=0, nan_policy="omit")
    assert np.isnan([*result.values()]).tolist() == [[False, True]] * 4
    assert result.count.tolist() == [2, 0]


@pytest.mark.parametrize("axis", [0, (0, 2), (0, 1, 2)])
def test_an_accumulator_concatenates_chunks(rng, axis, either_path):
    y, p = rng.normal(size=(2, 50, 6, 7))
    result = ef.evaluate_chunks(
        zip(np.split(y, [1, 20]), np.split(p, [1, 20]), strict=True), ["mae", "r2"], axis=axis
    )
    for name in result:
        np.testing.assert_allclose(
            result[name], compute_reference(y, p, np.ones(y.shape), axis)[name], 1e-12, 1e-12
        )
