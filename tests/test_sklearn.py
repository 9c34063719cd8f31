import inspect

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import linear_model, metrics, model_selection

import errfold as ef
import errfold.sklearn as drop_in

MULTIOUTPUT = [
    name
    for name in drop_in.__all__
    if "multioutput" in inspect.signature(getattr(drop_in, name)).parameters
]


def test_every_regression_metric_is_exported():
    modules = {name: getattr(getattr(metrics, name), "__module__", "") for name in metrics.__all__}
    assert drop_in.__all__ == sorted(n for n, module in modules.items() if "_regression" in module)


@pytest.mark.parametrize("name", drop_in.__all__)
def test_signatures_match(name):
    def describe_signature(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert describe_signature(getattr(drop_in, name)) == describe_signature(getattr(metrics, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", MULTIOUTPUT)
@pytest.mark.parametrize("shape", [(51,), (50, 1), (50, 3)])
@pytest.mark.parametrize("weighted", [False, True])
def test_same_values(rng, name, shape, weighted, either_path):
    y, p = rng.normal(size=(2, *shape))
    y, p = (abs(y), abs(p)) if "log" in name else (y, p)
    y[0] = 0
    modes = ["uniform_average", "raw_values"]
    if name in ("r2_score", "explained_variance_score"):
        modes.append("variance_weighted")
    if shape[-1] == 3:
        modes.append([1, 2, 0.5])
    for multioutput in modes:
        options = {
            "sample_weight": rng.random(len(y)) if weighted else None,
            "multioutput": multioutput,
        }
        actual = getattr(drop_in, name)(y, p, **options)
        expected = getattr(metrics, name)(y, p, **options)
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mean_poisson_deviance", {}),
        ("mean_gamma_deviance", {}),
        *(
            (name, {"power": power})
            for name in ("mean_tweedie_deviance", "d2_tweedie_score")
            for power in (-1.5, 0, 1, 1.3, 2, 3)
        ),
        *(
            (name, {"alpha": alpha})
            for name in ("mean_pinball_loss", "d2_pinball_score")
            for alpha in (0, 1e-5, 0.3, 1)
        ),
    ],
)
def test_parameters(rng, name, options, weighted):
    y, p, w = rng.gamma(2, size=(3, 80))
    options = {**options, "sample_weight": w if weighted else None}
    expected = pytest.approx(getattr(metrics, name)(y, p, **options), rel=1e-12)
    assert getattr(drop_in, name)(y, p, **options) == expected
    assert getattr(drop_in, name)(pd.Series(y), p.tolist(), **options) == expected


@pytest.mark.parametrize("name", ["d2_tweedie_score", "d2_absolute_error_score"])
def test_the_baseline_excludes_masked_pairs(name):
    y, p = np.ma.array([1.0, 2, 4, 90, 95], mask=[0, 0, 0, 1, 1]), np.array([2.0, 2, 3, 0, 0])
    assert getattr(drop_in, name)(y, p) == pytest.approx(getattr(metrics, name)(y.data[:3], p[:3]))
    with pytest.warns(ef.UndefinedMetricWarning, match="less than two samples"):
        assert np.isnan(getattr(drop_in, name)([1], [2]))


def test_max_error_and_pairing_by_position():
    y = pd.Series([1, 2, 5])
    assert drop_in.max_error(y, y[::-1]) == metrics.max_error(y, y[::-1]) == 4
    assert drop_in.mean_absolute_error(y.to_frame(), y[::-1], sample_weight=y[::-1]) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("force_finite", [True, False])
@pytest.mark.parametrize("multioutput", ["raw_values", "uniform_average", "variance_weighted"])
def test_r2_of_a_constant_truth(force_finite, multioutput):
    y, p = np.array([[2.0, 2, 1], [2, 2, 3]]), np.array([[2.0, 2, 1], [2, 3, 2]])
    for columns in (0, 1, slice(2), slice(3)):
        arguments = y[:, columns], p[:, columns]
        options = {"multioutput": multioutput, "force_finite": force_finite}
        np.testing.assert_array_equal(
            drop_in.r2_score(*arguments, **options), metrics.r2_score(*arguments, **options)
        )


def test_where_scikit_learn_is_wrong():
    assert drop_in.r2_score([0.1] * 3, [0.2] * 3) == 0
    assert drop_in.median_absolute_error(np.uint8([10, 200]), np.uint8([30, 100])) == 60
    assert drop_in.mean_squared_error(np.float16([300, 0]), np.float16([0, 0])) == 45000
    assert (
        drop_in.median_absolute_error(np.arange(100), np.zeros(100), sample_weight=[0.1] * 100)
        == 49.5
    )
    assert drop_in.mean_absolute_error(np.ma.masked_equal([1, -999, 3], -999), [2, 2, 4]) == 1
    with pytest.warns(ef.UndefinedMetricWarning):
        assert np.isnan(drop_in.r2_score([1], [2]))


@pytest.mark.parametrize(
    ("name", "y", "p", "options"),
    [
        ("max_error", np.ones((3, 2)), np.ones((3, 2)), {}),
        ("r2_score", np.ones((3, 2, 2)), np.ones((3, 2, 2)), {}),
        ("r2_score", [1, np.nan], [1, 2], {}),
        ("mean_squared_error", np.ones(3), np.ones(2), {}),
        ("mean_squared_error", np.ones(3), np.ones(3), {"sample_weight": [1]}),
        ("mean_squared_error", np.ones(2), np.ones(2), {"sample_weight": [0, 0]}),
        ("mean_squared_error", np.ones(3), np.ones(3), {"multioutput": [1]}),
        ("mean_squared_error", np.ones((3, 2)), np.ones((3, 2)), {"multioutput": [1, 2, 3]}),
        ("mean_squared_error", np.ones(3), np.ones(3), {"multioutput": "variance_weighted"}),
    ],
)
def test_both_libraries_raise(name, y, p, options):
    for module in (metrics, drop_in):
        with pytest.raises(ValueError):
            getattr(module, name)(y, p, **options)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("sample_weight", [1]),
        ("sample_weight", [0, 0]),
        ("multioutput", [1]),
        ("multioutput", "x"),
    ],
)
def test_an_error_names_its_parameter(parameter, value):
    with pytest.raises(ef.InputError) as caught:
        drop_in.mean_squared_error(np.ones(2), np.ones(2), **{parameter: value})
    assert caught.value.parameters == (parameter,)


@pytest.mark.parametrize("routed", [False, True])
def test_a_weighted_grid_search(rng, routed):
    x, weights = rng.normal(size=(90, 3)), rng.lognormal(size=90)
    y = x.sum(axis=1) + rng.normal(size=90)

    def get_search_scores(function):
        model, scorer = linear_model.Ridge(), metrics.make_scorer(function, greater_is_better=False)
        with sklearn.config_context(enable_metadata_routing=routed):
            if routed:
                model.set_fit_request(sample_weight=True)
                scorer.set_score_request(sample_weight=True)
            search = model_selection.GridSearchCV(model, {"alpha": [0.1, 10]}, scoring=scorer, cv=3)
            return search.fit(x, y, sample_weight=weights).cv_results_["mean_test_score"]

    expected = get_search_scores(metrics.root_mean_squared_error)
    np.testing.assert_allclose(
        [get_search_scores(drop_in.root_mean_squared_error), get_search_scores(ef.rmse)],
        [expected] * 2,
        1e-12,
    )
