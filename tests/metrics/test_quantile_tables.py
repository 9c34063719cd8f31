"""How the columns and rows of a table are assigned to quantile levels."""

import json
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest

import errfold as ef
from errfold.cli import main
from errfold.errors import DifferentLevelsWarning

LEVELS_BY_TARGET = pl.DataFrame(
    {
        "target": ["cases"] * 3 + ["deaths"] * 5,
        "week": 1,
        "level": [0.25, 0.5, 0.75, 0.1, 0.25, 0.5, 0.75, 0.9],
        "p": [8.0, 10, 12, 1, 2, 3, 4, 5],
        "y": [11] * 3 + [6] * 5,
    }
)
WITH_POINT_ROW = pl.DataFrame(
    {"week": 1, "level": [None, 0.25, 0.5, 0.75], "p": [7.0, 8, 10, 12], "y": 11}
)


def build_wide_table(point_name, *quantile_names):
    return pl.DataFrame({"y": [10, 3], point_name: 6, **dict.fromkeys(quantile_names, 8)})


def score_long_table(table, metrics, **options):
    return ef.evaluate_table(table, "y", "p", metrics, quantile="level", on="week", **options)


@pytest.mark.parametrize("suffix", ["_ql0.9", "-ql0.9", "-hi-80", "-q-90", "_q0.9_d1.0"])
def test_nixtla_suffixes_are_quantiles(suffix):
    scores = ef.evaluate_table(build_wide_table("M", f"M{suffix}"), "y", "M", "pinball_0.9")
    assert scores["pinball_0.9"][0] == pytest.approx(1.15)


def test_csv_quantile_columns_match_in_any_case(tmp_path):
    build_wide_table("Auto ETS", "Auto ETS-hi-80").write_csv(tmp_path / "t.csv")
    scores = ef.evaluate_table(tmp_path / "t.csv", "y", "auto_ets", "pinball_0.9")
    assert scores["pinball_0.9"][0] == pytest.approx(1.15)


@pytest.mark.parametrize(
    ("point", "quantile"),
    [("yhat", "yhat_upper"), ("mean", "0.9"), ("mean", "p90"), ("Forecast", "forecast.hi")],
)
def test_a_point_column_beside_a_possible_quantile_raises(point, quantile):
    table = build_wide_table(point, quantile)
    with pytest.raises(ValueError, match=quantile):
        ef.evaluate_table(table, "y", point, "pinball_0.9")
    for column, expected in [(quantile, 1.15), (point, 1.95)]:
        scores = ef.evaluate_table(table, "y", {point: {0.9: column}}, "pinball_0.9")
        assert scores["pinball_0.9"][0] == pytest.approx(expected)
    assert ef.evaluate_table(table, "y", point, "mae")["mae"][0] == 3.5


@pytest.mark.parametrize(
    ("columns", "y_pred"),
    [
        (["M", "price", "M2", "lag_7"], "M"),
        (["M", "M_tuned"], ["M", "M_tuned"]),
        (["M", "other_ql0.9", "M_2-hi-80"], "M"),
        (["p90", "p10", "p90_raw"], "p90"),
    ],
)
def test_a_plain_point_forecast_has_a_pinball_loss(columns, y_pred):
    scores = ef.evaluate_table(build_wide_table(*columns), "y", y_pred, "pinball_0.9")
    assert scores["pinball_0.9"][0] == pytest.approx(1.95)


def test_the_command_resolves_quantile_columns(tmp_path, capsys):
    path = tmp_path / "t.csv"
    build_wide_table("M", "M_ql0.9").with_columns(yhat=6, yhat_upper=8).write_csv(path)
    command = ["score", str(path), "--true", "y", "--metrics", "pinball_0.9", "--format", "json"]
    assert main([*command, "--pred", "yhat"]) == 2
    assert "--levels" in capsys.readouterr().err
    for flags in (["--pred", "M*"], ["--pred", "yhat_upper", "--levels", "0.9"]):
        assert main([*command, *flags]) == 0
        (row,) = json.loads(capsys.readouterr().out)
        assert row["pinball_0.9"] == pytest.approx(1.15)


@pytest.mark.parametrize(
    "medians", [{"M-median": 10, "M-lo-0": 9, "M-hi-0": 11}, {"M-lo-0": 10, "M-hi-0": 10}]
)
def test_the_zero_percent_interval_counts_once(medians):
    table = pl.DataFrame({"y": [11], "M-lo-50": 8, "M-hi-50": 12, **medians})
    assert ef.evaluate_table(table, "y", "M", "wis")["wis"][0] == pytest.approx(1)


def test_resolving_models_takes_linear_time():
    columns = [f"m{index}{suffix}" for index in range(8000) for suffix in ("-lo-80", "-hi-80")]
    table = pl.DataFrame(np.zeros((1, len(columns) + 1)), ["y", *columns])
    start = time.process_time()
    with pytest.raises(ValueError, match="absent"):
        ef.evaluate_table(table, "y", [*(f"m{index}" for index in range(8000)), "absent"], "wql")
    assert time.process_time() - start < 5


@pytest.mark.parametrize("nan_policy", ["raise", "omit", "propagate"])
def test_each_group_has_its_own_levels(nan_policy):
    with pytest.warns(DifferentLevelsWarning, match="deaths"):
        scores = score_long_table(LEVELS_BY_TARGET, "wis", by="target", nan_policy=nan_policy)
    assert scores["wis"].to_list() == pytest.approx([1, 2.16])
    scores = score_long_table(LEVELS_BY_TARGET, ["width_50", "medae"], by="target")
    assert scores.select("width_50", "medae").rows() == [(4, 1), (2, 3)]
    with pytest.raises(ValueError, match="cases"):
        score_long_table(LEVELS_BY_TARGET, "coverage_80", by="target")


def test_groups_with_different_levels_score_as_separate_tables(rng):
    parts = []
    for target, levels in enumerate([[0.5], [0.1, 0.5, 0.9], [0.2, 0.5, 0.8], [0.1, 0.5, 0.9]]):
        weeks = pl.DataFrame({"target": target, "week": range(300), "y": rng.normal(size=300)})
        part = weeks.join(pl.DataFrame({"model": ["a", "b"]}), how="cross")
        part = part.join(pl.DataFrame({"level": levels}), how="cross")
        parts.append(part.with_columns(p=pl.col("level") * 20 + rng.random(len(part)))[1:])
    options = {"by": "target", "model": "model", "nan_policy": "omit"}
    expected = pl.concat(score_long_table(part, ["wis", "mae"], **options) for part in parts)
    table = pl.concat(parts).sample(fraction=1, shuffle=True, seed=0)
    with pytest.warns(DifferentLevelsWarning):
        scores = score_long_table(table, ["wis", "mae"], **options)
    np.testing.assert_allclose(scores.drop("model"), expected.drop("model"))
    with pytest.raises(ValueError, match="nan_policy"):
        score_long_table(table, "wis", by="target", model="model")


@pytest.mark.parametrize("null_value", [None, "", "NA"])
def test_a_row_without_a_level_is_the_point_prediction(tmp_path, null_value):
    table = WITH_POINT_ROW
    if null_value is not None:
        table = tmp_path / "t.csv"
        WITH_POINT_ROW.write_csv(table, null_value=null_value)
    assert score_long_table(table, ["wis", "mae"]).row(0)[3:] == pytest.approx((1, 4))


def test_point_rows_are_required_only_by_point_metrics():
    table = pl.concat([WITH_POINT_ROW, WITH_POINT_ROW[1:].with_columns(pl.col("week") + 1)])
    assert score_long_table(table, "wis").row(0)[1:] == pytest.approx((2, 0, 1))
    with pytest.raises(ValueError, match="nan_policy"):
        score_long_table(table, "mae")
    assert score_long_table(table, "mae", by="week")["mae"].to_list() == [4, 1]
    table = pl.concat([WITH_POINT_ROW, WITH_POINT_ROW[:1].with_columns(pl.col("week") + 1)])
    assert score_long_table(table, "mae", by="week")["mae"].to_list() == [4, 4]
    with pytest.raises(ValueError, match="wis"):
        score_long_table(table, "wis", by="week")


def test_on_may_name_a_column_that_only_the_forecasts_have():
    first_round = WITH_POINT_ROW[1:].drop("y").with_columns(round=1)
    table = pl.concat([first_round, first_round.with_columns(pl.col("p") + 1, round=2)])
    options = {"quantile": "level", "actuals": pl.DataFrame({"week": [1], "y": [11]})}
    scores = ef.evaluate_table(table, "y", "p", "wis", on=["week", "round"], **options)
    assert scores.row(0)[1:] == pytest.approx((2, 0, 5 / 6))
    with pytest.raises(ValueError, match="round"):
        ef.evaluate_table(table, "y", "p", "wis", on="round", **options)


@pytest.mark.parametrize(
    ("labels", "axis"),
    [
        ([("v", 0.025), ("v", 0.975)], 1),
        ([(0, "v", "0.025"), (1, "v", "0.975")], 1),
        ([("v", 0.025), ("v", 0.975)], 0),
        ([0.025, 0.975], 0),
    ],
)
def test_pandas_labels_must_agree_with_levels(labels, axis):
    frame = pd.DataFrame([[4.0, 8.0]], columns=pd.Index(labels))
    frame = frame if axis else frame.T
    with pytest.raises(ValueError, match="levels"):
        ef.evaluate([6], ef.Quantiles(frame, [0.05, 0.95], axis=axis), "width_90")
    result = ef.evaluate([6], ef.Quantiles(frame, [0.025, 0.975], axis=axis), "width_95")
    assert result["width_95"] == 4


LONG_TABLE = pl.DataFrame({"week": 1, "y": 10, "level": [0.1, 0.5, 0.9], "p": [4, 6, 8]})


@pytest.mark.parametrize("suffix", ["csv", "parquet", None])
def test_a_long_table_is_not_scored_as_points(tmp_path, suffix):
    source = table = LONG_TABLE.with_columns(shop=pl.lit("a"), discount=pl.Series([0.0, 0.5, 0.9]))
    if suffix:
        getattr(table, f"write_{suffix}")(source := tmp_path / f"t.{suffix}")
    with pytest.raises(ValueError, match="quantile="):
        ef.evaluate_table(source, "y", "p", "pinball_0.9")
    points = table.drop("level").with_columns(tags=[1, 2])
    assert ef.evaluate_table(points, "y", "p", "pinball_0.9").row(0)[-1] == pytest.approx(3.6)


def test_levels_in_text():
    def compute_width(levels):
        table = LONG_TABLE.with_columns(level=pl.Series(levels))
        return ef.evaluate_table(table, "y", "p", "width_95", quantile="level", on="week").row(0)[
            -1
        ]

    assert compute_width(["2,5%", "50 %", "97.5%"]) == 4
    with pytest.raises(ValueError, match="'high'"):
        compute_width(["0.025", "0.5", "high"])
