"""The prefix `unweighted_` on centred metrics, whose centres differ from the weighted ones."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest

import errfold as ef
from errfold.runtime.options import Strategy, override_options

CENTRED = ["nse", "explained_variance", "pearson", "concordance", "kge", "kge2012"]
METRICS = ["nse", "pearson", *(f"unweighted_{name}" for name in CENTRED)]
GROUP_COUNT = 4
GROUP_SIZE = 700


def generate_pairs(offset):
    """Return a row for each group. Pairs with weight 0 lie far from the others."""
    rng = np.random.default_rng(1)
    shape = GROUP_COUNT, GROUP_SIZE
    weights = rng.random(shape) * (rng.random(shape) > 0.3)
    weights[0, :300] = weights[1, 400:] = weights[2, 0] = 0
    y = offset + rng.normal(size=shape) + np.linspace(0, 50, GROUP_SIZE)
    y[:2] += 1e4 * (weights[:2] == 0)
    p = y + rng.normal(3, 9, shape)
    y[:, 5::31] = p[:, 7::41] = y[3, :290] = np.nan
    return y, p, weights


def assert_equals_oracle(result, group, y, p, weights):
    is_kept = ~np.isnan(y + p)
    weighted = oracle.agreement(y[is_kept], p[is_kept], weights[is_kept])
    unweighted = oracle.agreement(y[is_kept], p[is_kept])
    expected = weighted | {f"unweighted_{name}": unweighted[name] for name in CENTRED}
    for name in METRICS:
        assert np.asarray(result[name])[group] == pytest.approx(expected[name], rel=1e-12), name


def score(y, p, weights, **options):
    return ef.evaluate(y, p, METRICS, sample_weight=weights, nan_policy="omit", **options)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1e12])
def test_every_strategy_equals_the_oracle(either_path, offset):
    arrays = generate_pairs(offset)
    groups = np.indices(arrays[0].shape)[0]
    runs = [array.ravel() for array in arrays]
    interleaved = [array.T.ravel() for array in arrays]
    results = [
        score(*arrays, axis=1),
        score(*(array.T.copy() for array in arrays), axis=0),
        score(*runs, by=groups.ravel()),
        score(*interleaved, by=groups.T.ravel()),
        score(*(da.from_array(array, 530) for array in runs), by=groups.ravel()),
    ]
    with override_options(strategy=Strategy.KEY_RUNS):
        results.append(score(*runs, by=groups.ravel()))
    with override_options(strategy=Strategy.SORTED_KEYS):
        results.append(score(*interleaved, by=groups.T.ravel(), series=groups.T.ravel()))
    for group, rows in enumerate(zip(*arrays, strict=True)):
        assert_equals_oracle(score(*rows), (), *rows)
        for result in results:
            assert_equals_oracle(result, group, *rows)


@pytest.mark.slow
def test_checkpoints_merge_parts_without_weight_or_without_pairs(tmp_path):
    for y, p, weights in zip(*generate_pairs(1e12), strict=True):
        parts = []
        for rows in np.split(np.arange(GROUP_SIZE), [100, 280, 450]):
            accumulator = ef.Accumulator(METRICS, nan_policy="omit")
            accumulator.update(y[rows], p[rows], sample_weight=weights[rows])
            accumulator.save(tmp_path / "checkpoint")
            parts.append(pickle.loads(pickle.dumps(ef.Accumulator.load(tmp_path / "checkpoint"))))
        total = (parts[0] + parts[1]) + (parts[3] + parts[2])
        assert_equals_oracle(total.result(), (), y, p, weights)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"series": "id"}, {"series": "id", "cluster": "week"}])
def test_jackknife_equals_a_call_without_weights(options):
    y, p, weights = (array.ravel() for array in generate_pairs(1e9))
    series, times = np.divmod(np.arange(y.size), GROUP_SIZE)
    table = pd.DataFrame({"y": y, "a": p, "b": p + np.sin(times), "w": weights})
    table = table.assign(id=series, week=times // 70)
    options = options | {"baseline": "a", "confidence": 0.9, "nan_policy": "omit"}
    expected = ef.evaluate_table(table, "y", ["a", "b"], METRICS, **options)
    actual = ef.evaluate_table(table, "y", ["a", "b"], METRICS, sample_weight="w", **options)
    for suffix in ("", "_low", "_p"):
        for name in ("nse", "pearson"):
            column = name + suffix
            np.testing.assert_allclose(actual[f"unweighted_{column}"], expected[column], 1e-7)


def test_the_warning_names_a_constant_truth_if_all_weights_are_zero():
    options = {"sample_weight": [0.0, 0.0]}
    assert ef.evaluate([1.0, 3.0], [1.0, 2.0], "unweighted_r2", **options)["unweighted_r2"] == 0.5
    with pytest.warns(ef.UndefinedMetricWarning, match="constant"):
        ef.evaluate([1.0, 1.0], [1.0, 2.0], "unweighted_r2", **options)
