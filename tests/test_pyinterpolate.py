import importlib.util
import math

import numpy as np
import pandas as pd
import pytest

import errfold as ef
from errfold import pyinterpolate as drop_in

REAL, PREDICTED = np.array([1, 2, 3, 4, 5]), np.array([1, 2, 2, 5, 6])


def test_the_prediction_comes_first(either_path):
    assert drop_in.forecast_bias(PREDICTED, REAL) == -0.2
    assert drop_in.mean_absolute_error(predicted_array=PREDICTED, real_array=REAL) == 0.6
    weighted = [
        drop_in.weighted_root_mean_squared_error(PREDICTED, REAL, method, [2, 4, 8, 16, 32])
        for method in ("closest", "distant", "dense", "equal")
    ]
    assert weighted == pytest.approx(
        [0.3464101615137755, 0.6928203230275509, 0.4250237185032414, 0.6**0.5]
    )


def test_scalars_and_nan(either_path):
    assert (
        drop_in.forecast_bias(1, REAL),
        drop_in.forecast_bias(REAL, 1),
        drop_in.forecast_bias(1, 4),
    ) == (
        2,
        -2,
        3,
    )
    assert math.isnan(drop_in.root_mean_squared_error(pd.Series([1, np.nan]), [1, 2]))
    assert drop_in.mean_absolute_error([np.inf], [1]) == math.inf


def test_undefined_pairs(either_path):
    smape = drop_in.symmetric_mean_absolute_percentage_error
    with pytest.warns(drop_in.UndefinedSMAPEWarning) as caught:
        assert smape([0, 30], [0, 10]) == 25
    assert caught[0].filename == __file__
    assert math.isnan(smape([0, 30], [0, 10], check_undefined=False))
    assert smape([30], [10], check_undefined=False) == 50
    assert drop_in.UndefinedSMAPEWarning is ef.UndefinedSMAPEWarning
    assert "position 3" in drop_in.UndefinedSMAPEWarning(3).message


def test_invalid_weighting_methods():
    with pytest.raises(AttributeError, match="lag_points_distribution"):
        drop_in.weighted_root_mean_squared_error(PREDICTED, REAL, "dense")
    with pytest.raises(ef.InputError, match="'closest'") as caught:
        drop_in.weighted_root_mean_squared_error(PREDICTED, REAL, "closet")
    assert caught.value.parameters == ("weighting_method",)
    assert "nearest" in str(caught.value)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pyinterpolate"), reason="needs pyinterpolate")
def test_the_patched_library_fits_the_same_variogram(python):
    python(
        """
        import doctest
        import sys

        import numpy as np
        from pyinterpolate import ExperimentalVariogram, TheoreticalVariogram

        import errfold.pyinterpolate as drop_in

        rng = np.random.default_rng(0)
        coordinates = rng.random((200, 2)) * 100
        values = np.sin(coordinates / 15).sum(axis=1) + rng.normal(0, 0.2, 200)
        measured = ExperimentalVariogram(ds=np.c_[coordinates, values], step_size=4, max_range=60)

        def fit_models():
            for weighting in ("equal", "closest", "distant", "dense"):
                model = TheoreticalVariogram()
                model.autofit(measured, "spherical", deviation_weighting=weighting)
                yield model.rang, model.sill, model.nugget, model.rmse

        before = list(fit_models())
        # The docstring's example runs only here, where it cannot affect other tests.
        exec(doctest.script_from_examples(drop_in.patch.__doc__))
        assert sys.modules[TheoreticalVariogram.__module__].forecast_bias is drop_in.forecast_bias
        drop_in.patch()
        assert sys.modules[TheoreticalVariogram.__module__].forecast_bias is drop_in.forecast_bias
        np.testing.assert_allclose(list(fit_models()), before, rtol=1e-12)
        """
    )


@pytest.mark.parametrize("lag_point_count", [np.nan, np.inf])
def test_non_finite_lag_points_give_nan(lag_point_count):
    lag_points = np.array([4, lag_point_count, 4])
    score = drop_in.weighted_root_mean_squared_error
    assert math.isnan(score(PREDICTED[:3], REAL[:3], "dense", lag_points))
    with pytest.raises(ValueError, match="lag_points"):
        score(PREDICTED, REAL, "dense", lag_points)


def test_weights_in_place_of_a_weighting_raise():
    with pytest.raises(TypeError, match="sample_weight"):
        ef.wrmse(REAL, PREDICTED, np.ones(5))
    with pytest.raises(ValueError, match="weighting_method"):
        drop_in.weighted_root_mean_squared_error(PREDICTED, REAL, np.ones(5))


def test_a_masked_prediction_is_skipped(either_path):
    predicted = np.ma.array(PREDICTED, mask=[0, 0, 0, 0, 1])
    assert drop_in.mean_absolute_error(predicted, REAL) == 0.5
