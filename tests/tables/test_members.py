"""Ensembles in long tables."""

import warnings

import numpy as np
import oracle
import polars as pl
import pytest

import errfold as ef
from errfold.cli import main

TRUTH = {"north": 4.0, "south": 7.5, "west": 1.0}
OPTIONS = {"model": "model", "member": "sample", "on": "location"}


def build_hub(rng, member_counts):
    """Return shuffled rows. No two forecasts share a sample's name."""
    rows = []
    for model, counts in member_counts.items():
        for (location, truth), count in zip(TRUTH.items(), counts, strict=True):
            for index in range(count):
                rows.append((model, location, f"{model}{location}{index}", truth, rng.normal(4, 3)))
    table = pl.DataFrame(rows, ["model", "location", "sample", "y", "value"], orient="row")
    return table[rng.permutation(len(table))]


def compute_expected(table):
    forecasts = table.group_by("location").agg(pl.first("y"), "value")
    return oracle.of_members(forecasts["y"].to_list(), np.array(forecasts["value"].to_list()))


def score_hub(table, **options):
    return ef.evaluate_table(table, "y", "value", "crps", **OPTIONS | options)


def test_models_may_differ_in_the_number_and_names_of_samples(rng):
    hub = build_hub(rng, {"a": [5, 5, 5], "b": [2, 2, 2]})
    expected = [compute_expected(hub.filter(model=model))["crps"] for model in "ab"]
    assert score_hub(hub)["crps"].to_list() == pytest.approx(expected, rel=1e-14)
    actuals = pl.DataFrame({"location": list(TRUTH), "y": list(TRUTH.values())})
    assert score_hub(hub.drop("y"), actuals=actuals).equals(score_hub(hub))
    alone = score_hub(hub.filter(model="a").to_pandas(), model=None)
    assert alone["crps"].tolist() == pytest.approx(expected[:1], rel=1e-14)


def test_groups_may_differ_in_the_number_of_samples(rng):
    hub = build_hub(rng, {"a": [5, 2, 3]})
    expected = [compute_expected(hub.filter(location=location))["crps"] for location in TRUTH]
    assert score_hub(hub, by="location")["crps"].to_list() == pytest.approx(expected, rel=1e-14)


def test_a_forecast_that_lacks_a_sample_is_missing(rng):
    hub = build_hub(rng, {"a": [4, 3, 4], "b": [2, 2, 2]})
    with pytest.raises(ef.InputError, match=r"3 of 4 members.*south"):
        score_hub(hub)
    result = score_hub(hub, nan_policy="omit")
    complete = hub.filter(pl.col("location") != "south")
    assert result["omitted"].to_list() == [1, 1]
    assert result["crps"].to_list() == pytest.approx(score_hub(complete)["crps"].to_list())


def test_actuals_at_other_times_cause_no_warning():
    samples = pl.DataFrame({"date": "2024-01-06", "sample": [1, 2, 3], "value": [1, 3, 6]})
    actuals = pl.DataFrame({"date": ["2024-01-06", "2024-01-13"], "y": 2})
    with warnings.catch_warnings(action="error"):
        result = score_hub(samples, actuals=actuals, on="date", model=None)
    assert result["crps"][0] == pytest.approx(8 / 9)


def test_point_metrics_score_the_mean_of_the_samples():
    table = pl.DataFrame({"y": 2, "sample": [7, 8, 9], "value": [1, 3, 6]})
    result = ef.evaluate_table(table, "y", "value", ["crps", "mae"], member="sample")
    assert result["crps", "mae"].row(0) == pytest.approx((8 / 9, 4 / 3))


@pytest.mark.parametrize("samples", [[1, None], ["s1", "NA"], ["1", "0.25"], [1.0, 0.5]])
def test_a_row_that_is_not_a_sample_is_an_error(samples):
    table = pl.DataFrame({"y": 2, "sample": samples, "value": [1, 3]})
    with pytest.raises(ef.InputError, match="row 2"):
        ef.evaluate_table(table, "y", "value", "crps", member="sample")


def test_a_repeated_sample_is_named(rng):
    hub = build_hub(rng, {"a": [3, 3, 3]})
    repeated = hub.filter(sample="asouth1").with_columns(value=0.0)
    with pytest.raises(ef.InputError, match="asouth1"):
        score_hub(pl.concat([hub, repeated]))


@pytest.mark.parametrize(
    ("options", "keyword"),
    [
        ({"quantile": "level"}, "quantile"),
        ({"by": "sample"}, "member"),
        ({"on": ["location", "sample"]}, "member"),
        ({"member": "draw"}, "draw"),
    ],
)
def test_invalid_member_columns(rng, options, keyword):
    with pytest.raises(ef.InputError, match=keyword):
        score_hub(build_hub(rng, {"a": [2, 2, 2]}).with_columns(level=0.25), **options)


def test_the_command_scores_samples(rng, tmp_path, capsys):
    hub = build_hub(rng, {"a": [5, 5, 5], "b": [2, 2, 2]})
    hub.write_csv(tmp_path / "hub.csv")
    flags = "--true y --pred value --model model --member sample --on location --metrics crps"
    assert main(["score", str(tmp_path / "hub.csv"), *flags.split(), "--format", "csv"]) == 0
    result = pl.read_csv(capsys.readouterr().out.encode())
    assert result["crps"].to_list() == pytest.approx(score_hub(hub)["crps"].to_list())
