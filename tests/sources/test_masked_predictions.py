"""A masked prediction is a missing prediction, unless its truth is masked too."""

import dask.array as da
import numpy as np
import pytest

import errfold as ef
from errfold import sklearn
from errfold.errors import BadValueError

SCORERS = {
    "function": lambda y, p, **options: ef.mae(y, p, **options),
    "percentile": lambda y, p, **options: ef.medae(y, p, **options),
    "axis": lambda y, p, **options: ef.mae(y[None], p[None], axis=1, **options)[0],
    "groups": lambda y, p, **options: ef.mae(y, p, by=np.zeros(len(y)), **options)[0],
    "weights": lambda y, p, **options: ef.mae(y, p, sample_weight=np.ones(len(y)), **options),
    "models": lambda y, p, **options: ef.mae(y, {"a": y, "b": p}, **options)[1],
    "ensemble": lambda y, p, **options: ef.crps(y, ef.Ensemble(np.ma.stack([p, p], 1)), **options),
    "quantiles": lambda y, p, **options: ef.mae(y, ef.Quantiles({0.5: p}), **options),
    "dask": lambda y, p, **options: ef.mae(y, da.from_array(p, len(p) // 2), **options),
    "accumulator": lambda y, p, **options: ef.evaluate_chunks([(y, p)], "mae", **options)["mae"],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCORERS)
@pytest.mark.parametrize("dtype", [float, int])
def test_nan_policy_applies(kind, dtype, either_path):
    score = SCORERS[kind]
    y, p = np.array([1.0, 100, 3]), np.ma.array([2, 7, 4], dtype, mask=[0, 1, 0])
    for policy in ("raise", "omit_true"):
        with pytest.raises(BadValueError, match="masked") as raised:
            score(y, p, nan_policy=policy)
        assert raised.value.position == 1
    assert score(y, p, nan_policy="omit") == 1
    assert np.isnan(score(y, p, nan_policy="propagate"))
    assert score(np.ma.array(y, mask=p.mask), p) == 1
    assert p.data.tolist() == [2, 7, 4]


def test_a_masked_scalar_and_a_long_vector():
    with pytest.raises(BadValueError):
        ef.mae([1, 100], np.ma.masked)
    p = np.ma.masked_equal(np.arange(600_000.0), 599_000)
    with pytest.raises(BadValueError) as raised:
        ef.mae(p.data, p)
    assert raised.value.position == 599_000


def test_large_integers_beside_a_mask_are_not_rounded():
    p = np.ma.array([2**53 + 1, 0], mask=[0, 1])
    with pytest.raises(BadValueError, match="round"):
        ef.mae([1, 1], p, nan_policy="omit")
    assert ef.mae([1, 1], np.ma.array(p.data, mask=[1, 0]), nan_policy="omit") == 1


@pytest.mark.parametrize("name", ["mean_absolute_error", "r2_score", "d2_absolute_error_score"])
def test_the_functions_for_scikit_learn(name):
    with pytest.raises(ValueError, match="masked"):
        getattr(sklearn, name)([1, 100, 3], np.ma.array([2, 7, 4], mask=[0, 1, 0]))
