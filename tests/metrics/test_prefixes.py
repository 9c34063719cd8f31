import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import stats

import errfold as ef
from errfold.runtime.options import Strategy

STATISTICS = ("median", "rank", "win_rate")
OF_MAE = [f"{statistic}_mae" for statistic in STATISTICS]
RNG = np.random.default_rng(5)
SERIES = np.arange(168) // 8
Y = RNG.integers(1, 9, 168).astype(float)
MODELS = {name: Y + RNG.integers(-2, 3, 168) for name in "abc"}  # integer errors give ties
W = RNG.random(168) * (SERIES + 1)


def score_series(metric, y=Y, weights=None, rows=np.True_):
    scores = []
    for series in np.unique(SERIES[np.broadcast_to(rows, 168)]):
        part = (series == SERIES) & rows
        w = None if weights is None else weights[part]
        scores.append([oracle.metrics(y[part], p[part], w)[metric] for p in MODELS.values()])
    return scores


def assert_summaries(result, metric, scores, best=0, group=()):
    for statistic, expected in oracle.summarize_series(scores, best).items():
        assert np.asarray(result[f"{statistic}_{metric}"])[group] == pytest.approx(expected)


@pytest.mark.parametrize("strategy", [None, Strategy.KEY_RUNS, Strategy.SORTED_KEYS])
@pytest.mark.parametrize("weights", [None, W], ids=["unweighted", "weighted"])
def test_each_series_counts_once(weights, strategy, set_options, either_path):
    set_options(strategy=strategy)
    by = np.arange(168) % 2
    options = {"series": SERIES, "by": by, "sample_weight": weights, "baseline": "a"}
    result = ef.evaluate(Y, MODELS, ["mae", *OF_MAE], **options)
    for group in (0, 1):
        assert_summaries(result, "mae", score_series("mae", Y, weights, by == group), group=group)


def test_higher_is_better_and_undefined_series_are_excluded():
    y = np.where(SERIES == 3, 4.0, Y)
    with pytest.warns(ef.UndefinedMetricWarning) as caught:
        result = ef.evaluate(
            y, MODELS, [f"{name}_r2" for name in STATISTICS], series=SERIES, baseline="a"
        )
    assert caught[0].message.labels.tolist() == [3]
    assert_summaries(result, "r2", np.round(score_series("r2", y), 12).tolist(), best=1)


def test_a_series_that_is_undefined_for_one_model_is_excluded_for_all():
    y = [0, 0, 1, 1, 2, 2, 4, 4]
    models = {"a": [0, 0, 3, 3, 2, 2, 4, 4], "b": [1, 1, 1, 1, 6, 6, 12, 12]}
    metrics = [f"{name}_smape_nonzero" for name in STATISTICS]
    with pytest.warns(ef.UndefinedMetricWarning):
        result = ef.evaluate(y, models, metrics, series=y, baseline="a")
    assert_summaries(result, "smape_nonzero", [[np.nan, 100], [50, 0], [0, 50], [0, 50]])


def test_a_missing_value_propagates():
    models = MODELS | {"c": np.where(np.arange(168) == 9, np.nan, Y)}
    result = ef.evaluate(Y, models, OF_MAE, series=SERIES, baseline="a", nan_policy="propagate")
    is_nan = [np.isnan(result[name]).tolist() for name in OF_MAE]
    assert is_nan == [[False, False, True], [True] * 3, [False, False, True]]


def test_accumulators_checkpoints_and_dask(tmp_path):
    first, second = (
        ef.Accumulator(OF_MAE).update(
            da.from_array(Y[rows], 30),
            {name: p[rows] for name, p in MODELS.items()},
            series=SERIES[rows],
        )
        for rows in (np.s_[::2], np.s_[1::2])
    )
    first.save(tmp_path / "saved")
    total = ef.Accumulator.load(tmp_path / "saved") + pickle.loads(pickle.dumps(second))
    assert_summaries(total.result(baseline="a"), "mae", score_series("mae"))


def test_percentiles():
    scores = [[np.median(abs(Y - p)[i == SERIES]) for p in MODELS.values()] for i in range(21)]
    metrics = [f"{name}_medae" for name in STATISTICS]
    result = ef.evaluate(Y, MODELS, metrics, series=SERIES, baseline="a")
    assert_summaries(result, "medae", scores)


def test_custom_metrics(tmp_path):
    gain = ef.Metric("median_gain", lambda y, p: 1 - abs(y - p), best=1)
    metrics = [gain, "rank_median_gain", "unweighted_median_gain"]
    accumulator = ef.Accumulator(metrics).update(Y, MODELS, series=SERIES, sample_weight=W)
    pickle.loads(pickle.dumps(accumulator)).save(tmp_path / "saved")
    result = ef.Accumulator.load(tmp_path / "saved", metrics=[gain]).result()
    expected = oracle.summarize_series(score_series("mae", weights=W))["rank"]
    assert result["rank_median_gain"] == pytest.approx(expected)
    assert 1 - result["unweighted_median_gain"] == pytest.approx(np.mean(score_series("mae"), 0))


def build_backtest():
    rows = np.arange(168) % 8
    cv = pd.DataFrame({"id": SERIES, "ds": rows + 10, "cutoff": rows // 2 * 2 + 9, "y": Y} | MODELS)
    history = pd.DataFrame({"id": np.repeat(range(21), 20), "ds": np.tile(range(20), 21)})
    return cv.assign(w=W), history.assign(y=RNG.normal(size=420))


def test_scaled_metrics_average_over_cutoffs_first():
    cv, history = build_backtest()
    by_series = ef.evaluate_table(cv, "y", [*MODELS], "mase", by="id", train=history)
    metrics = [f"{name}_mase" for name in STATISTICS]
    options = {"series": "id", "train": history, "baseline": "a", "confidence": 0.9}
    result = ef.evaluate_table(cv, "y", [*MODELS], metrics, **options)
    assert_summaries(result, "mase", by_series["mase"].to_numpy().reshape(-1, 3).tolist())
    for name in metrics:
        assert (result[f"{name}_low"] < result[name])[1:].all()
        assert result[f"{name}_p"][1:].between(0, 1).all()
    assert "median_mase_skill" in result
    assert "rank_mase_skill" not in result
    assert len(ef.plot(result).axes) >= 3


def test_ranks_span_the_models_of_a_wide_file(tmp_path):
    models = {f"m{index}": Y + index for index in range(300)}
    pd.DataFrame({"id": SERIES, "y": Y} | models).to_parquet(tmp_path / "wide.parquet")
    result = ef.evaluate_table(tmp_path / "wide.parquet", "y", [*models], "rank_mae", series="id")
    assert result["rank_mae"].to_list() == [*range(1, 301)]


@pytest.mark.parametrize("series_count", [3, 5, 10])
def test_winning_on_every_series_has_about_the_p_value_of_a_sign_test(series_count):
    y = np.arange(series_count, dtype=float)
    result = ef.evaluate(y, {"a": y + 2, "b": y + 1}, "win_rate_mae", series=y, baseline="a")
    assert result["win_rate_mae"].tolist() == [0.5, 1]
    expected = stats.binomtest(series_count, series_count).pvalue
    assert result["win_rate_mae_p"][1] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("noise", [0.001, 0.1, 1])
@pytest.mark.parametrize("series_count", [12, 100])
def test_intervals_and_tests_are_calibrated(series_count, noise, rng):
    trials, series = np.divmod(np.arange(1000 * series_count), series_count)
    shared = rng.normal(size=series.size)
    models = {name: np.exp(shared + noise * rng.normal(size=series.size)) for name in "ab"}
    options = {"by": trials, "series": series, "baseline": "a", "confidence": 0.95}
    result = ef.evaluate(np.zeros(series.size), models, OF_MAE, **options)
    for name, expected in zip(OF_MAE, (1, 1.5, 0.5), strict=True):
        assert np.mean(result[f"{name}_p"][:, 1] < 0.05) < 0.08
        is_covered = (result[f"{name}_low"] <= expected) & (expected <= result[f"{name}_high"])
        assert 0.91 < is_covered[:, 1].mean() < 0.995


@pytest.mark.parametrize("shock", [0, 0.5])
def test_tests_allow_for_a_shock_that_series_share(shock, rng):
    trials, series, cutoffs = np.indices((400, 60, 6))
    keys = {"trial": trials.ravel(), "id": series.ravel(), "cutoff": cutoffs.ravel()}
    cv = pd.DataFrame(keys).assign(ds=cutoffs.ravel() + 1, y=0.0)
    levels = rng.normal(size=(400, 60, 1))
    for name in "ab":
        noise = rng.normal(0, 0.5, trials.shape) + rng.normal(0, shock, (400, 1, 6))
        cv[name] = np.exp(levels + noise).ravel()
    result = ef.evaluate_table(cv, "y", [*"ab"], OF_MAE, by="trial", series="id", baseline="a")
    for name in OF_MAE:
        assert 0 < (result[f"{name}_p"][1::2] < 0.05).mean() < 0.08


@pytest.mark.parametrize("options", [{}, {"series": "id"}, {"series": "id", "cluster": "ds"}])
def test_unweighted_equals_a_call_without_weights(options):
    cv, _ = build_backtest()
    cv.loc[(cv.id == 2) | (cv.cutoff == 9), "w"] = 0
    options |= {"baseline": "a", "confidence": 0.9}
    expected = ef.evaluate_table(cv, "y", [*MODELS], "mae", **options)
    metrics = ["mae", "unweighted_mae"]
    actual = ef.evaluate_table(cv, "y", [*MODELS], metrics, sample_weight="w", **options)
    for suffix in ("", "_low", "_skill", "_p"):
        np.testing.assert_allclose(actual[f"unweighted_mae{suffix}"], expected[f"mae{suffix}"])


def test_unweighted_with_broadcast_and_zero_weights(either_path):
    y, p = Y.reshape(21, 8), MODELS["a"].reshape(21, 8)
    weights = np.arange(21.0)[:, None]
    for axis in (None, 0, 1):
        result = ef.evaluate(y, p, "unweighted_mae", sample_weight=weights, axis=axis)
        assert result["unweighted_mae"] == pytest.approx(abs(y - p).mean(axis))


def test_smape_nonzero():
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        assert ef.smape_nonzero([0, 1, 0], [0, 3, 2]) == 75
    assert caught[0].message.indices.tolist() == [0]


@pytest.mark.parametrize(
    "name",
    [
        *("rank_bias", "win_rate_coverage_80", "median_rank_mae", "pooled_median_mae"),
        *("rank_pooled_mae", "unweighted_medae", "unweighted_wrmse_dense"),
        *("unweighted_unweighted_mae", "median_", "median_absent"),
    ],
)
def test_invalid_names(name):
    with pytest.raises(ValueError, match=name):
        ef.Accumulator(name)


def test_missing_arguments():
    for name in OF_MAE:
        with pytest.raises(ValueError, match="series"):
            ef.evaluate(Y, Y, name)
        with pytest.raises(ValueError, match="series"):
            ef.Accumulator(name).update(Y, Y)
    with pytest.raises(ValueError, match="baseline"):
        ef.evaluate(Y, MODELS, "win_rate_mae", series=SERIES)
    with pytest.raises(ValueError, match="y_pred"):
        ef.evaluate(Y, Y, "rank_mae", series=SERIES)
