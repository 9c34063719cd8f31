"""The findings give planted faults away, and stay quiet on clean data."""

import re

import numpy as np
import pandas as pd
import pytest

import errfold as ef

PAIR_COUNT = 120_000
OUTLIER_INDICES = [17, 30_001, 55_555, 90_000, 119_999]


def generate_data(seed=0):
    rng = np.random.default_rng(seed)
    y = rng.gamma(4, 25, PAIR_COUNT)
    by = {"segment": rng.integers(0, 2000, PAIR_COUNT), "day": np.arange(PAIR_COUNT) // 400}
    return y, y + rng.normal(0, 5, PAIR_COUNT), by


@pytest.mark.parametrize("outlier", [-9999, 9.97e36])
def test_outliers_hide_neither_a_bad_segment_nor_a_drift(outlier):
    y, p, by = generate_data()
    p[by["segment"] == 1234] += 20
    p -= by["day"] / 100
    p[OUTLIER_INDICES] = outlier
    report = ef.build_report(y, p, by=by)
    outliers, segment, drift = report.findings
    assert outliers.startswith("5 of 120,000 pairs")
    assert "segment" in segment and "1234" in segment
    assert "drifts with day" in drift and "too low" in drift
    worst = report.tables["worst"]
    assert sorted(worst["index"][worst["is_outlier"]]) == OUTLIER_INDICES
    segments = report.tables["by_segment"].set_index("segment")
    assert segments["error_share_without_outliers"].idxmax() == 1234


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("noise", ["normal", "heavy tail", "proportional", "daily shocks"])
def test_clean_data_has_no_findings(noise, seed):
    y, p, by = generate_data(seed)
    rng = np.random.default_rng(seed + 10)
    if noise == "heavy tail":
        p = y + rng.standard_t(4, y.size)
    elif noise == "proportional":
        y *= rng.lognormal(0, 0.7, 2000)[by["segment"]]
        p = y * rng.normal(1, 0.1, y.size)
    elif noise == "daily shocks":
        p += rng.normal(0, 2, 300)[by["day"]]
    assert ef.build_report(y, p, by=by).findings == ()


def test_a_segment_of_huge_errors_is_a_bad_group_and_not_outliers():
    y, p, by = generate_data()
    p[by["segment"] == 7] += 200
    p[OUTLIER_INDICES] = 1e6
    outliers, segment = ef.build_report(y, p, by=by).findings
    assert outliers.startswith("5 of") and "bad: 7." in segment


def test_a_small_group_is_bad_although_large_ones_have_larger_errors(rng):
    y, _, by = generate_data()
    sizes = rng.lognormal(0, 0.7, 2000)
    y *= sizes[by["segment"]]
    deviations = np.where(by["segment"] == sizes.argmin(), 0.5, 0.1)
    (finding,) = ef.build_report(y, y * rng.normal(1, deviations), by=by).findings
    assert f"bad: {sizes.argmin()}." in finding


def test_a_drift_needs_no_key():
    y, p, _ = generate_data()
    (finding,) = ef.build_report(y, y + (p - y) * np.linspace(1, 2, y.size)).findings
    assert "grows with the order of the rows" in finding


def test_a_constant_bias():
    y, p, by = generate_data()
    (finding,) = ef.build_report(y, p + 3, by=by).findings
    assert "too high" in finding


def test_a_finding_names_its_models():
    y, p, by = generate_data()
    y[OUTLIER_INDICES] = 1e5
    models = {"old": p + 20 * (by["segment"] == 3), "new": p}
    best, outliers, segment = ef.build_report(y, models, by=by, baseline="old").findings
    assert best.startswith("new has the best mae")
    assert outliers.startswith("new: 5 of") and outliers.endswith("old.")
    assert segment.startswith("old: One segment")


def test_miscalibrated_quantiles_without_a_median(rng):
    y = rng.normal(size=5000)

    def build_report(bound):
        quantiles = ef.Quantiles({0.1: np.full(y.size, -bound), 0.9: np.full(y.size, bound)})
        return ef.build_report(y, quantiles, "pinball")

    assert build_report(1.2816).findings == ()
    report = build_report(0.5)
    assert "too narrow" in report.findings[0]
    assert report.tables["calibration"]["calibration"].tolist() == pytest.approx(
        [np.mean(y <= -0.5), np.mean(y <= 0.5)]
    )
    assert report._repr_html_().count("<svg") == 1


def generate_backtest(rng, cutoff_step=14):
    series, cutoffs, steps = np.indices((100, 4, 14)).reshape(3, -1)
    table = pd.DataFrame({"id": series, "cutoff": cutoff_step * cutoffs})
    return table.assign(ds=table.cutoff + steps + 1, y=rng.normal(50, 5, len(table)))


@pytest.mark.parametrize("by", [None, ["horizon", "ds"]])
@pytest.mark.parametrize("cutoff_step", [14, 2])
def test_the_horizon_is_not_a_drift_over_time(rng, cutoff_step, by):
    table = generate_backtest(rng, cutoff_step)
    horizons = table.ds - table.cutoff

    def build_report(predictions):
        return ef.build_table_report(
            table.assign(p=predictions), "y", "p", "mae", series="id", by=by
        )

    assert build_report(50.0).findings == ()
    (finding,) = build_report(table.y + rng.normal(0, horizons + 10)).findings
    assert "grows with horizon" in finding
    report = build_report(50 + 0.3 * horizons)
    (finding,) = report.findings
    assert "drifts with horizon" in finding
    assert report.tables["by_horizon"].horizon.tolist() == list(range(1, 15))
    findings = build_report(50 + 0.3 * horizons + 2 * table.cutoff / cutoff_step).findings
    assert any("drifts with ds" in finding for finding in findings)


@pytest.mark.parametrize("shape", ["ramp", "step", "line", "plateau"])
def test_the_onset_of_a_drift(shape):
    y, p, by = generate_data()
    day = by["day"]
    biases = {
        "ramp": np.maximum(day - 180, 0) / 30,
        "step": 3 * (day >= 180),
        "line": day / 100,
        "plateau": np.minimum(day, 100) / 30,
    }
    (finding,) = ef.build_report(y, p + biases[shape], by=by).findings
    onsets = [int(text) for text in re.findall(r"until about (\d+)", finding)]
    assert onsets == pytest.approx([180] if shape in ("ramp", "step") else [], abs=10)


def test_outliers_that_change_the_ranking():
    y, p, _ = generate_data()
    new = (y + p) / 2
    new[OUTLIER_INDICES] = 1e6
    report = ef.build_report(y, {"old": p, "new": new}, "mae")
    expected = [np.delete(abs(y - values), OUTLIER_INDICES).mean() for values in (p, new)]
    assert report.tables["without_outliers"].mae.tolist() == pytest.approx(expected)
    assert "ranking" in report.findings[1] and f"{expected[1]:.4g} for new" in report.findings[1]
    lengths = [float(text) for text in re.findall(r"width: ([\d.]+)%\"", report._repr_html_())]
    assert lengths == pytest.approx([0] * 5 + [100] * 5, abs=0.1)  # one scale for both models


def test_pooled_and_averaged_scores_are_labelled():
    y, p, by = generate_data()
    y[OUTLIER_INDICES] = 1e5
    report = ef.build_report(y, {"old": p + 0.5, "new": p}, "mae", series=by["segment"])
    assert "averaged" in report.findings[0] and "pooled" in report.findings[1]


@pytest.mark.parametrize("is_table", [False, True])
def test_a_series_key_of_several_columns(rng, is_table):
    store, sku, _ = np.indices((20, 30, 40)).reshape(3, -1)
    y = rng.normal(50, 5, store.size)

    def list_findings(bias):
        series = {"store": store, "sku": sku}
        if is_table:
            table = pd.DataFrame({**series, "y": y, "p": 50.0 + bias})
            return ef.build_table_report(table, "y", "p", "mae", series=list(series)).findings
        return ef.build_report(y, 50.0 + bias, "mae", series=series).findings

    assert list_findings(0 * y) == ()
    (finding,) = list_findings(7 * (store == 7))
    assert "store among 20 is bad: 7." in finding
    (finding,) = list_findings(60 * ((store == 3) & (sku == 4)))
    assert "bad: 3 / 4." in finding


@pytest.mark.parametrize("label", ["", " "])
def test_a_blank_label_is_quoted(label):
    y, p, by = generate_data()
    shops = np.array([label, *"abcdefghi"])[by["segment"] % 10]
    (finding,) = ef.build_report(y, p + 8 * (shops == label), by={"shop": shops}).findings[:1]
    assert f"bad: {label!r}." in finding


def test_opposite_drifts_are_separate_findings():
    y, p, by = generate_data()
    drift = by["day"] / 50
    report = ef.build_report(y, {"up": p + drift, "down": p - drift}, by={"day": by["day"]})
    findings = {finding.partition(":")[0]: finding for finding in report.findings}
    assert "too high" in findings["up"] and "too low" in findings["down"]


def test_a_group_that_is_bad_for_its_bias_has_the_bias_stated():
    y, p, by = generate_data()
    stores = by["segment"] % 20
    (finding,) = ef.build_report(y, p + 1.75 * (stores == 3), by={"store": stores}).findings
    assert "too high" in finding


def test_a_pooled_metric_is_not_described_as_averaged(tmp_path):
    y, p, by = generate_data()
    report = ef.build_report(y, {"a": p, "b": p + 1}, "pooled_mae", series=by["segment"])
    report.save(tmp_path / "report.md")
    assert "averaged" not in (tmp_path / "report.md").read_text("utf-8")


def test_errors_whose_squares_underflow_have_no_findings():
    y, p, by = generate_data()
    assert not ef.build_report(y * 1e-170, p * 1e-170, "mae", by=by).findings
