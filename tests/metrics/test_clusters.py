"""Intervals and tests on backtests, whose rows are clustered by series and by cutoff."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import errfold as ef
from errfold.cli import main

MODELS = ["old", "new"]
INFERENCE = {"baseline": "old", "confidence": 0.9}


def make_backtest(rng, series_count=7, cutoff_count=4, horizon=3):
    """Return a history, and forecasts from disjoint cutoffs with a fifth of the rows missing."""
    ids, times = np.divmod(np.arange(series_count * 60), 60)
    history = pd.DataFrame({"id": ids, "ds": times, "y": rng.normal(10, 3, ids.size) * (1 + ids)})
    forecasts = history[(times >= 20) & (times < 20 + cutoff_count * horizon)]
    forecasts = forecasts.assign(cutoff=19 + (forecasts.ds - 20) // horizon * horizon)
    forecasts = forecasts.sample(frac=0.8, random_state=1)
    shocks = rng.normal(0, 4, 60)[forecasts.cutoff]
    return history, forecasts.assign(
        old=forecasts.y + rng.normal(size=len(forecasts)) + shocks,
        new=forecasts.y + rng.normal(size=len(forecasts)),
        w=rng.uniform(0.5, 2, len(forecasts)),
        region=forecasts.id % 3,
        weekday=forecasts.ds % 5,
        half=forecasts.id % 2,
    )


def jackknife_by_rescoring(forecasts, cluster, metric, **options):
    """Return the new model's interval margin and p-value, from one call without each cluster."""

    def compute_statistics(rows):
        old, new = ef.evaluate_table(rows, "y", MODELS, metric, **options)[metric]
        return new, new - old

    labels = forecasts[cluster].unique()
    replicates = [compute_statistics(forecasts[forecasts[cluster] != label]) for label in labels]
    errors = np.sqrt((len(labels) - 1) * np.var(replicates, axis=0))
    t_value = abs(compute_statistics(forecasts)[1]) / errors[1]
    return stats.t.ppf(0.95, len(labels) - 1) * errors[0], 2 * stats.t.sf(t_value, len(labels) - 1)


def get_margin_and_p(scores, metric, row=1):
    return scores[f"{metric}_high"][row] - scores[metric][row], scores[f"{metric}_p"][row]


@pytest.mark.parametrize("metric", ["rmse", "mase", "rmsse", "pooled_wape", "r2"])
@pytest.mark.parametrize(
    ("series", "cluster", "expected_clusters"),
    [
        ("id", None, ["id", "cutoff"]),
        ("id", "id", ["id"]),
        ("id", "cutoff", ["cutoff"]),
        ("id", "region", ["region"]),
        ("id", "weekday", ["weekday"]),
        (None, None, ["cutoff"]),
        (None, "weekday", ["weekday"]),
    ],
)
def test_the_widest_jackknife_counts(rng, metric, series, cluster, expected_clusters):
    history, forecasts = make_backtest(rng, 7 if series else 1, horizon=3 if series else 9)
    options = {"series": series, "train": history, "sample_weight": "w"}
    scores = ef.evaluate_table(
        forecasts, "y", MODELS, metric, cluster=cluster, **options, **INFERENCE
    )
    expected = [
        jackknife_by_rescoring(forecasts, name, metric, **options) for name in expected_clusters
    ]
    assert get_margin_and_p(scores, metric) == pytest.approx(np.max(expected, axis=0), rel=1e-8)


@pytest.mark.parametrize("metric", ["mae", "mase", "medae"])
def test_each_group_is_clustered_by_itself(rng, metric, either_path):
    history, forecasts = make_backtest(rng, 8)
    forecasts = forecasts[(forecasts.half == 0) | (forecasts.cutoff < 25)]
    options = {"series": "id", "train": history, **INFERENCE}
    grouped = ef.evaluate_table(forecasts, "y", MODELS, metric, by="half", **options)
    # The second group has two cutoffs, which are too few to cluster by.
    for half, cluster in enumerate([None, "id"]):
        rows = forecasts[forecasts.half == half]
        alone = ef.evaluate_table(rows, "y", MODELS, metric, cluster=cluster, **options)
        assert get_margin_and_p(grouped, metric, 2 * half + 1) == pytest.approx(
            get_margin_and_p(alone, metric)
        )


def test_a_horizon_gives_the_diebold_mariano_test_of_a_scaled_metric(rng):
    history, forecasts = make_backtest(rng, 1, horizon=9)
    scores = ef.evaluate_table(
        forecasts, "y", MODELS, "mase", train=history, horizon=1, **INFERENCE
    )
    expected = jackknife_by_rescoring(forecasts, "ds", "mase", train=history)
    assert get_margin_and_p(scores, "mase") == pytest.approx(expected, rel=1e-8)


def test_one_cutoff_gives_no_test_unless_a_cluster_is_named(rng):
    _, forecasts = make_backtest(rng, 1, cutoff_count=1, horizon=30)
    with pytest.warns(ef.UndefinedMetricWarning, match="too few"):
        assert np.isnan(ef.evaluate_table(forecasts, "y", MODELS, "mae", **INFERENCE).mae_p[1])
    scores = ef.evaluate_table(forecasts, "y", MODELS, "mae", cluster="ds", **INFERENCE)
    errors = abs(forecasts[MODELS].sub(forecasts.y, axis=0))
    assert scores.mae_p[1] == pytest.approx(stats.ttest_rel(errors.old, errors.new).pvalue)


@pytest.mark.parametrize(
    ("options", "keyword"),
    [
        ({"cluster": "id"}, "baseline="),
        ({"cluster": "id", "horizon": 2, **INFERENCE}, "horizon="),
        ({"cluster": "shop", **INFERENCE}, "shop"),
        ({"cutoff": "fold", **INFERENCE}, "cluster="),
    ],
)
def test_invalid_clusters(rng, options, keyword):
    forecasts = make_backtest(rng)[1].assign(fold="first")
    with pytest.raises(ValueError, match=keyword):
        ef.evaluate_table(forecasts, "y", MODELS, "mae", **options)


def test_the_command_takes_a_cluster(rng, tmp_path, capsys):
    _, forecasts = make_backtest(rng)
    forecasts.to_csv(tmp_path / "cv.csv", index=False)
    flags = "--true y --pred old --pred new --series id --metrics mae --baseline old --format json"
    assert main(["score", str(tmp_path / "cv.csv"), *flags.split(), "--cluster", "region"]) == 0
    expected = jackknife_by_rescoring(forecasts, "region", "mae", series="id")[1]
    assert json.loads(capsys.readouterr().out)[1]["mae_p"] == pytest.approx(expected)


def simulate_errors(rng, scenario, shape):
    """Return one model's errors, as [trial, series, cutoff, step]."""
    trial_count, series_count, cutoff_count, horizon = shape
    noise = rng.normal(size=shape)
    if scenario == "overlap":  # those of a random walk, which later cutoffs share
        steps = rng.normal(size=(trial_count, series_count, cutoff_count + horizon - 1))
        return np.lib.stride_tricks.sliding_window_view(steps, horizon, axis=2).cumsum(axis=3)
    if scenario == "shock":
        return noise + rng.normal(size=(trial_count, 1, cutoff_count, 1))
    return noise


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "shape", "series", "metrics"),
    [
        ("shock", (1500, 1, 3, 60), None, ["mae", "rmse", "mase"]),
        ("shock", (1000, 1, 11, 60), None, ["mae", "rmse", "mase"]),
        ("shock", (1000, 1, 11, 60), "id", ["mae", "mase", "medae"]),
        ("overlap", (800, 1, 200, 14), None, ["mae", "rmse", "mase"]),
        ("shock", (500, 300, 6, 2), "id", ["mae", "mase", "pooled_rmse", "medae"]),
        ("independent", (500, 300, 6, 2), "id", ["mae", "mase", "pooled_rmse"]),
    ],
    ids=str,
)
def test_false_alarm_rates(scenario, shape, series, metrics):
    """Each group is one simulated backtest of two equally good models."""
    rng = np.random.default_rng(26)
    trials, ids, cutoffs, steps = np.indices(shape, np.int32).reshape(4, -1)
    cutoffs *= 1 if scenario == "overlap" else shape[-1]
    errors = {name: simulate_errors(rng, scenario, shape).ravel() for name in MODELS}
    table = pd.DataFrame(
        {"trial": trials, "id": ids, "cutoff": cutoffs, "ds": cutoffs + steps + 1, "y": 0, **errors}
    )
    options = {"by": "trial", "series": series, "scale": ef.naive_scale([0, 1]), "baseline": "old"}
    scores = ef.evaluate_table(table, "y", MODELS, metrics, **options).query("model == 'new'")
    for metric in metrics:
        assert scores[f"{metric}_p"].notna().all()
        assert 0.01 <= (scores[f"{metric}_p"] < 0.05).mean() <= 0.08, metric


def test_a_long_horizon_equals_the_direct_autocovariances(rng):
    old, new = rng.normal(size=(2, 40_000))
    differences, horizon = abs(new) - abs(old), 2000
    centred, count = differences - differences.mean(), differences.size
    variance = centred @ centred + 2 * sum(
        centred[lag:] @ centred[:-lag] for lag in range(1, horizon)
    )
    correction = (count + 1 - 2 * horizon + horizon * (horizon - 1) / count) / count
    t_value = differences.sum() * np.sqrt(correction / variance)
    result = ef.evaluate(0 * old, {"old": old, "new": new}, "mae", baseline="old", horizon=horizon)
    assert result["mae_p"][1] == pytest.approx(2 * stats.t.sf(abs(t_value), count - 1), rel=1e-9)


def test_merged_runs_are_clustered_as_one_table_is(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, forecasts = make_backtest(rng, cutoff_count=9)
    forecasts = forecasts.assign(cutoff=forecasts.cutoff - 2)  # so that the horizons overlap
    parts = {
        "early": forecasts[forecasts.ds < 30],
        "late": forecasts[forecasts.ds >= 30],
        "uncut": forecasts[forecasts.ds >= 30].drop(columns="cutoff"),
    }
    for name, part in parts.items():
        part.to_parquet(f"{name}.parquet")
        flags = f"--true y --pred old --pred new --series id --metrics mae --save {name}"
        assert main(["score", f"{name}.parquet", *flags.split()]) == 0
    for names, cluster in (("early late", None), ("early uncut", "id"), ("uncut early", "id")):
        capsys.readouterr()
        assert main(f"merge {names} --baseline old --format json".split()) == 0
        options = {"series": "id", "cluster": cluster, "baseline": "old"}
        expected = pytest.approx(
            ef.evaluate_table(forecasts, "y", MODELS, "mae", **options).mae_p[1]
        )
        assert json.loads(capsys.readouterr().out)[1]["mae_p"] == expected
        first, second = map(ef.Accumulator.load, names.split())
        assert (first + second).result(baseline="old")["mae_p"][1] == expected


@pytest.mark.parametrize("metric", ["mae", "mase", "median_mase", "win_rate_mae"])
def test_a_propagated_nan_leaves_the_other_models_unchanged(metric):
    history, forecasts = make_backtest(np.random.default_rng(0))
    forecasts["other"] = forecasts.new.mask((forecasts.id < 4) & (forecasts.cutoff == 19))
    options = {"series": "id", "train": history, "nan_policy": "propagate", **INFERENCE}
    expected = ef.evaluate_table(forecasts, "y", MODELS, metric, **options)
    actual = ef.evaluate_table(forecasts, "y", [*MODELS, "other"], metric, **options)
    assert get_margin_and_p(actual, metric) == pytest.approx(get_margin_and_p(expected, metric))
    assert np.isnan(actual[f"{metric}_p"][2])


@pytest.mark.parametrize("name", ["cutoff_day", "origin"])
@pytest.mark.parametrize("metric", ["mae", "mase"])
def test_cutoffs_under_another_name_give_a_warning(name, metric):
    history, forecasts = make_backtest(np.random.default_rng(0))
    forecasts = forecasts.rename(columns={"cutoff": name})
    if name == "origin":
        for table, column in [(history, "ds"), (forecasts, "ds"), (forecasts, name)]:
            table[column] = pd.to_datetime(table[column], unit="D")
    options = {"series": "id", **({"train": history} if metric == "mase" else INFERENCE)}
    with pytest.warns(UserWarning, match=name):
        ef.evaluate_table(forecasts, "y", MODELS, metric, **options)
    ef.evaluate_table(forecasts, "y", MODELS, metric, cutoff=name, **options)
