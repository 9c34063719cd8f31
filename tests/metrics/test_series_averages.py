"""Averages over series treat every series and every model alike."""

import numpy as np
import polars as pl
import pytest

import errfold as ef


@pytest.mark.slow
def test_a_constant_prediction_has_a_kge():
    y = [1, 2, 3, 10, 20, 30]
    models = {"dry": [0, 0, 0, 11, 22, 33], "fair": [0.7, 1.4, 2.1, 11, 22, 33]}
    second_gauge = 1 - 0.1 * 2**0.5
    expected = [(1 - 3**0.5 + second_gauge) / 2, (1 - 0.3 * 2**0.5 + second_gauge) / 2]
    assert ef.kge(y, models, series=[*"aaabbb"]) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_mean_flow_benchmark(rng, is_weighted, either_path):
    y, weights = rng.uniform(1, 9, (2, 500))
    weights = weights if is_weighted else None
    mean_flow = np.average(y, weights=weights)
    assert ef.kge(y, mean_flow, sample_weight=weights) == pytest.approx(1 - 2**0.5, rel=1e-14)


def test_cutoffs_are_averaged_before_series():
    history = pl.DataFrame(
        {"id": [*"aaaaabbbbb"], "ds": [*range(5)] * 2, "y": [0, 1, 2, 3, 4, 0, 0, 0, 1, 9]}
    )
    forecasts = history.filter(pl.col("ds") > 2).with_columns(
        cutoff=pl.col("ds") - 1, p=pl.Series([2, 3, 0, 1])
    )

    def compute_mase(**options):
        with pytest.warns(ef.UndefinedMetricWarning, match="those cutoffs") as caught:
            scores = ef.evaluate_table(forecasts, "y", "p", "mase", train=history, **options)
        assert caught[0].message.labels.tolist() == ["b"]
        return scores["mase"].to_list()

    assert compute_mase(by="id") == [1, 24]
    assert compute_mase(series="id") == [12.5]


@pytest.mark.slow
@pytest.mark.parametrize("series_count", [12, 6000])  # the larger panel is scored run by run
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_series_that_one_model_leaves_undefined_counts_for_none(rng, series_count, is_grouped):
    ids = np.repeat([f"s{index:04}" for index in range(series_count)], 10)
    y, first, second = rng.normal(size=(3, ids.size))
    undefined = ids[[0, 50, 70, 90, -1]]
    first[np.isin(ids, undefined[:3])] = second[np.isin(ids, undefined[2:])] = 1
    groups = np.arange(ids.size) % 2 if is_grouped else None
    with pytest.warns(ef.UndefinedMetricWarning, match=r"5 series \('s0000'; 's0005'") as caught:
        result = ef.evaluate(
            y, {"a": first, "b": second}, ["pearson", "mae"], series=ids, by=groups
        )
    assert caught[0].message.labels.tolist() == undefined.tolist()
    kept = ~np.isin(ids, undefined)
    for index, p in enumerate((first, second)):
        kept_groups = groups[kept] if is_grouped else None
        expected = ef.pearson(y[kept], p[kept], series=ids[kept], by=kept_groups)
        assert result["pearson"][..., index] == pytest.approx(expected, rel=1e-10)
        assert result["mae"][..., index] == pytest.approx(ef.mae(y, p, series=ids, by=groups))


def test_models_that_are_read_in_several_passes_share_their_series(rng, tmp_path):
    models = {f"m{index}": rng.normal(size=30) for index in range(70)}
    models["m40"][:10] = 0
    table = pl.DataFrame({"id": np.arange(30) // 10, "y": rng.normal(size=30), **models})
    table.write_parquet(tmp_path / "wide.parquet")
    with pytest.warns(ef.UndefinedMetricWarning, match="1 series"):
        scores = ef.evaluate_table(
            tmp_path / "wide.parquet", "y", [*models], "pearson", series="id"
        )
    expected = ef.evaluate_table(table[10:], "y", [*models], "pearson", series="id")
    assert scores["pearson"].to_list() == pytest.approx(expected["pearson"].to_list())


def test_the_labels_of_several_columns_are_tuples():
    series = {"store": [1, 1, 2, 2], "item": [*"aabb"]}
    with pytest.warns(ef.UndefinedMetricWarning) as caught:
        assert ef.wape([0, 0, 1, 3], 2, series=series) == 50
    assert caught[0].message.labels.tolist() == [(1, "a")]
