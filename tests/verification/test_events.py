"""Scores of events, and the other metrics that need nothing but the pairs."""

import numpy as np
import oracle
import pandas as pd
import pytest

import errfold as ef
from errfold.cli import main
from errfold.metrics.plan import build_plan

FAMILIES = ["pod", "far", "csi", "frequency_bias", "ets"]


def list_names(threshold):
    return [f"{family}_{threshold}" for family in FAMILIES]


@pytest.mark.parametrize("threshold", [0, 1, -0.5, 0.1, 1e-3])
def test_event_scores_are_exact(threshold, rng):
    y = rng.normal(size=300).round(1)
    p = (y + rng.normal(size=300)).round(1)
    weights = rng.random(300)
    result = ef.evaluate(y, p, list_names(threshold), sample_weight=weights)
    oracle.assert_accurate(result, oracle.of_events(y, p, threshold, weights))


def test_thresholds_share_a_program():
    programs = set()
    for first, second in [(1, 2), (-0.7, 10), (30, 0.7)]:
        names = [*list_names(first), f"pod_{second}", f"brier_{first}", f"brier_{second}"]
        programs.add(build_plan(names).layout.program)
    assert len(programs) == 1


@pytest.mark.parametrize("threshold", [0.1, 0.7, -0.1, 273.15])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_value_that_prints_as_the_threshold_is_an_event(threshold, dtype):
    value = dtype(threshold)
    values = np.array([value, np.nextafter(value, dtype(-np.inf))])
    assert ef.evaluate(values[[0, 0]], values, f"pod_{threshold}") == {f"pod_{threshold}": 0.5}
    brier = ef.evaluate(values[:1], ef.Ensemble(values[None]), f"brier_{threshold}")
    assert brier[f"brier_{threshold}"] == 0.25


@pytest.mark.parametrize(("threshold", "below"), [(1.00000001, 1.0), (33554450, 33554448.0)])
def test_a_threshold_is_not_rounded_onto_another_number(threshold, below):
    name = f"pod_{threshold}"
    assert ef.evaluate([1e9], [below], name)[name] == 0


def test_scores_without_events_are_undefined():
    weights = np.array([0.1, 0.7, 0.3])
    with pytest.warns(ef.UndefinedMetricWarning, match="pod_5"):
        result = ef.evaluate([1.0, 2, 3], [1.0, 1, 1], list_names(5), sample_weight=weights)
    assert np.isnan(list(result.values())).all()
    with pytest.warns(ef.UndefinedMetricWarning, match="ets_0"):
        result = ef.evaluate([1.0, 2, 3], [1.0, 1, 1], list_names(0), sample_weight=weights)
    np.testing.assert_array_equal(list(result.values()), [1, 0, 1, 1, np.nan])


@pytest.mark.parametrize("name", ["brier_1", "spread_skill", "wis_dispersion"])
def test_a_point_prediction_is_no_distribution(name):
    with pytest.raises(ef.InputError, match=name):
        ef.evaluate([1.0], [0.5], name)


def test_wis_parts_need_symmetric_levels():
    with pytest.raises(ef.InputError, match="symmetric"):
        ef.wis_overprediction([1.0], ef.Quantiles([[1.0, 2, 3]], [0.1, 0.5, 0.8]))


def test_wis_parts_add_up_even_if_quantiles_cross(rng):
    quantiles = ef.Quantiles(rng.normal(size=(50, 5)), [0.9, 0.25, 0.5, 0.75, 0.1])
    names = ["wis", "wis_dispersion", "wis_overprediction", "wis_underprediction"]
    with pytest.warns(ef.CrossedQuantilesWarning):
        wis, *parts = ef.evaluate(rng.normal(size=50), quantiles, names).values()
    assert sum(parts) == pytest.approx(wis, rel=1e-14)


def test_spread_skill_is_not_the_skill_of_spread(rng, tmp_path, capsys):
    y, members = rng.normal(size=40), rng.normal(size=(2, 40, 4))
    models = {"a": ef.Ensemble(members[0]), "b": ef.Ensemble(members[1])}
    names = ["spread", "spread_skill"]
    result = ef.evaluate(y, models, names)
    assert repr(result).split()[:5] == ["model", "count", "omitted", *names]
    assert len(ef.plot(result).axes) == 2
    compared = ef.evaluate(y, models, names, baseline="a")
    assert compared["spread_skill"] == pytest.approx(result["spread_skill"])
    assert "spread_skill_skill" in compared

    pd.DataFrame({"y": y, "m0": members[0, :, 0], "m1": members[0, :, 1]}).to_csv(
        tmp_path / "t.csv"
    )
    flags = "--true y --pred m* --ensemble --metrics spread --require spread_skill<100"
    assert main(["score", str(tmp_path / "t.csv"), *flags.split()]) == 0
    assert "spread_skill" in capsys.readouterr().out
