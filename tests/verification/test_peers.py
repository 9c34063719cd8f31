"""Agreement with `scores` and xskillscore, which the extra `bench` installs."""

import numpy as np
import pytest
import xarray as xr
from weather_data import AREA, FORECAST, PAIRED_TRUTH, POOLED, TRUTH

import errfold as ef


def test_event_scores_equal_those_of_xskillscore():
    xskillscore = pytest.importorskip("xskillscore")
    edges = np.array([-np.inf, 0.5, np.inf])
    table = xskillscore.Contingency(PAIRED_TRUTH, FORECAST, edges, edges, dim=POOLED)
    expected = {
        "pod_0.5": table.hit_rate(),
        "far_0.5": table.false_alarm_ratio(),
        "csi_0.5": table.threat_score(),
        "frequency_bias_0.5": table.bias_score(),
        "ets_0.5": table.equit_threat_score(),
    }
    for name, values in ef.evaluate(TRUTH, FORECAST, list(expected), axis=POOLED).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-12)


def test_ensemble_scores_equal_those_of_scores(rng):
    probability = pytest.importorskip("scores.probability")
    noise = xr.DataArray(rng.normal(size=(4, 5)), dims=["lon", "member"])
    members, truth = (FORECAST + noise).round(), PAIRED_TRUTH.round()  # with ties
    arguments, options = (members, truth, "member"), {"reduce_dims": POOLED, "weights": AREA}
    brier = probability.brier_score_for_ensemble(*arguments, 1, fair_correction=False, **options)
    result = ef.evaluate(truth, ef.Ensemble(members), "brier_1", sample_weight=AREA, axis=POOLED)
    np.testing.assert_allclose(result["brier_1"], brier.squeeze(), rtol=1e-12)
    np.testing.assert_allclose(
        ef.rank_histogram(truth, members, sample_weight=AREA, axis=POOLED),
        probability.rank_histogram(*arguments, **options).transpose("lead", ...),
        rtol=1e-12,
    )


def test_kge2012_equals_that_of_scores():
    continuous = pytest.importorskip("scores.continuous")
    expected = continuous.kge(FORECAST + 3, PAIRED_TRUTH + 2, method="2012")
    assert ef.kge2012(TRUTH + 2, FORECAST + 3) == pytest.approx(expected.item(), rel=1e-12)
