"""`evaluate_hierarchy` and `--hierarchy`."""

import collections
import datetime
import itertools
from fractions import Fraction

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import errfold as ef
from errfold.cli import main

LEVELS = [[], ["store"], ["item"], ["store", "item"]]
MODELS = ["ets", "lgbm"]
METRICS = ["mase", "rmsse"]
CUTOFFS = [11, 13]
DAY = pl.col("ds")
IS_TEA_IN_A = (pl.col("store") == "a") & (pl.col("item") == "tea")


@pytest.fixture
def sales(rng):
    """Days up to 16. The series start on different days, and with two zeros."""
    rows = []
    for index, (store, item) in enumerate(itertools.product("ab", ["jam", "pie", "tea"])):
        for day in range(index % 4, 17):
            value = rng.uniform(1, 9) if day >= index % 4 + 2 else 0.0
            rows.append((store, item, "drink" if item == "tea" else "food", day, value, index + 1))
    return pl.DataFrame(rows, ["store", "item", "kind", "ds", "y", "revenue"], orient="row")


@pytest.fixture
def backtest(sales, rng):
    windows = []
    for cutoff in CUTOFFS:
        window = sales.filter(DAY.is_between(cutoff + 1, cutoff + 3))
        windows.append(window.with_columns(cutoff=cutoff, ahead=DAY - cutoff))
    table = pl.concat(windows)
    return table.with_columns(**{model: rng.uniform(1, 9, len(table)) for model in MODELS})


@pytest.fixture
def holdout(backtest):
    return backtest.filter(cutoff=CUTOFFS[-1]).drop("cutoff")


def score_levels(table, **options):
    return ef.evaluate_hierarchy(table, "y", MODELS, METRICS, **{"levels": LEVELS} | options)


def sum_exactly(table, keys, times, column):
    """Return {node: {time: sum}}. A sum with a missing value is None."""
    totals = collections.defaultdict(dict)
    for row in table.iter_rows(named=True):
        node = totals[tuple(row[key] for key in keys)]
        time = tuple(row[name] for name in times)
        total = node.get(time, 0)
        node[time] = None if None in (total, row[column]) else total + Fraction(row[column])
    return totals


def compute_rmsse(table, history, keys, model, season=1, trims=False, weight=None):
    """Return the mean of the nodes' RMSSE over their cutoffs, averaged by weight."""
    table = table.with_columns(one=1)
    if "cutoff" not in table:
        table = table.with_columns(cutoff=DAY.min() - 1)
    truth, prediction, weights = (
        sum_exactly(table, keys, ["cutoff", "ds"], name) for name in ("y", model, weight or "one")
    )
    past = sum_exactly(history, keys, ["ds"], "y")
    scores = []
    for node in truth:
        cutoff_scores = []
        for cutoff in {cutoff for cutoff, _ in truth[node]}:
            values = [value for (day,), value in sorted(past[node].items()) if day <= cutoff]
            if trims:
                values = list(itertools.dropwhile(lambda value: not value, values))
            pairs = zip(values, values[season:], strict=False)
            squares = [(a - b) ** 2 for a, b in pairs if None not in (a, b)]
            times = [time for time in truth[node] if time[0] == cutoff]
            errors = [(truth[node][time] - prediction[node][time]) ** 2 for time in times]
            cutoff_scores.append(oracle.sqrt(np.mean(errors) / np.mean(squares)))
        scores.append(np.mean(cutoff_scores))
    node_weights = [float(np.mean([*weights[node].values()])) if weight else 1 for node in truth]
    return np.average(scores, weights=node_weights)


def assert_exact(result, table, history, levels=LEVELS, **options):
    expected = []
    for keys, model in itertools.product(levels, MODELS):
        expected.append(compute_rmsse(table, history, keys, model, **options))
    assert result["rmsse"].to_list() == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_weighted_backtest_is_exact(backtest, sales, trims, is_shuffled, either_path):
    if is_shuffled:
        backtest = backtest.sample(fraction=1, shuffle=True, seed=1)
        sales = sales.sample(fraction=1, shuffle=True, seed=1)
    result = score_levels(
        backtest, train=sales, sample_weight="revenue", season=2, trim_leading_zeros=trims
    )
    assert result.columns == ["level", "model", "count", "omitted", *METRICS]
    assert result["level"][::2].to_list() == ["total", "store", "item", "store/item"]
    assert result["count"][::2].to_list() == [6, 12, 18, 36]
    assert_exact(result, backtest, sales, season=2, trims=trims, weight="revenue")


def test_the_history_ends_before_the_forecasts(holdout, sales):
    assert_exact(score_levels(holdout, train=sales), holdout, sales)


def test_a_history_may_have_its_own_cutoffs(backtest, sales):
    history = pl.concat(sales.filter(day >= DAY).with_columns(cutoff=day) for day in CUTOFFS)
    assert_exact(score_levels(backtest, train=history), backtest, sales)


def test_actuals_supply_the_truth_weights_and_history(backtest, sales):
    forecasts = backtest.drop("y", "revenue")
    result = score_levels(forecasts, actuals=sales, sample_weight="revenue")
    assert_exact(result, backtest, sales, weight="revenue")


def test_the_truth_and_a_prediction_may_share_a_name(holdout, sales):
    forecasts = holdout.with_columns(y="ets")
    models = {"ets": "y", "lgbm": "lgbm"}
    result = ef.evaluate_hierarchy(forecasts, "y", models, METRICS, levels=LEVELS, actuals=sales)
    assert_exact(result, holdout, sales)


def test_series_names_the_bottom_series_below_the_levels(holdout, sales):
    levels = [[], ["kind"]]
    with pytest.raises(ef.InputError, match="series="):
        score_levels(holdout, train=sales, levels=levels)
    result = score_levels(holdout, train=sales, levels=levels, series=["store", "item"])
    assert_exact(result, holdout, sales, levels)


@pytest.mark.parametrize(
    ("by", "levels"), [("kind", LEVELS), ("store", LEVELS), ("store", [[], ["item"]])]
)
def test_by_a_property_of_series_divides_totals_and_history(backtest, sales, by, levels):
    result = score_levels(backtest, train=sales, by=by, levels=levels)
    for label in sales[by].unique():
        is_in_group = pl.col(by) == label
        tables = (table.filter(is_in_group) for table in (result, backtest, sales))
        assert_exact(*tables, levels)


@pytest.mark.parametrize("by", ["ahead", "cutoff", "ds", "parity"])
def test_by_a_property_of_times_keeps_the_whole_history(backtest, sales, by):
    backtest, sales = (table.with_columns(parity=DAY % 2) for table in (backtest, sales))
    result = score_levels(backtest, train=sales, by=by)
    for label in backtest[by].unique():
        is_in_group = pl.col(by) == label
        assert_exact(result.filter(is_in_group), backtest.filter(is_in_group), sales)


@pytest.mark.parametrize("by", ["horizon", "ds.month", ef.Bins("y", [15]), ef.Bins("horizon", [2])])
def test_derived_keys_are_computed_from_the_totals(backtest, sales, by):
    if by == "ds.month":
        backtest = backtest.cast({"ds": pl.Date, "cutoff": pl.Date})
        sales = sales.cast({"ds": pl.Date})
    options = {"levels": [["store"]], "series": LEVELS[-1], "by": by}
    result = score_levels(backtest.drop("y"), actuals=sales, **options)
    totals = backtest.group_by("store", "cutoff", "ds").agg(pl.sum("y", *MODELS))
    history = sales.group_by("store", "ds").agg(pl.sum("y"))
    expected = ef.evaluate_table(totals, "y", MODELS, METRICS, series="store", train=history, by=by)
    assert_frame_equal(result.drop("level"), expected)


@pytest.mark.parametrize("column", ["price", "ahead"])
def test_bins_of_a_column_equal_a_column_of_bins(backtest, sales, column):
    backtest, sales = (
        table.with_columns(price=pl.col("revenue") / 2) for table in (backtest, sales)
    )
    result = score_levels(backtest, train=sales, by=ef.Bins(column, [2, 3]))
    assert result[column].unique(maintain_order=True).to_list() == ["< 2", "[2, 3)", ">= 3"]
    bins = pl.selectors.by_name(column, require_all=False).floor().clip(1, 3)
    expected = score_levels(backtest.with_columns(bins), train=sales.with_columns(bins), by=column)
    assert_frame_equal(result.drop(column), expected.drop(column))


def test_bins_of_the_weights_apply_to_their_sums(holdout, sales):
    options = {"sample_weight": "revenue", "by": ef.Bins("revenue", [10])}
    result = score_levels(holdout, train=sales, levels=[[], LEVELS[-1]], **options)
    assert result["revenue"][::2].to_list() == [">= 10", "< 10"]


@pytest.mark.parametrize("gaps", ["raise", "zero"])
def test_by_a_property_of_neither_series_nor_times_is_an_error(backtest, sales, gaps):
    table = backtest.with_columns(promo=IS_TEA_IN_A & (pl.col("cutoff") == 13))
    with pytest.raises(ef.InputError, match="'promo' varies"):
        score_levels(table, train=sales, by="promo", gaps=gaps)


def test_a_long_table_equals_a_wide_one(backtest, sales):
    long = backtest.unpivot(MODELS, index=["store", "item", "cutoff", "ds", "y"])
    long = long.sample(fraction=1, shuffle=True, seed=1)
    options = {"levels": LEVELS, "train": sales}
    result = ef.evaluate_hierarchy(long, "y", "value", METRICS, model="variable", **options)
    assert_exact(result, backtest, sales)
    result = ef.evaluate_hierarchy(long, "y", "value", METRICS, by="variable", **options)
    assert_exact(result, backtest, sales)


def test_ensembles_add_up_member_by_member():
    table = pl.DataFrame({"item": ["jam", "tea"], "y": 1, "a": [0, 1], "b": [3, 0], "c": [2, 4]})
    wide = ef.evaluate_hierarchy(table, "y", {"value": [*"abc"]}, "crps", levels=[[], ["item"]])
    assert wide["crps"][0] == pytest.approx(oracle.of_members([2], np.array([[1, 3, 6]]))["crps"])
    long = table.unpivot([*"abc"], index=["item", "y"])
    options = {"levels": [[], ["item"]], "member": "variable"}
    assert_frame_equal(ef.evaluate_hierarchy(long, "y", "value", "crps", **options), wide)
    unpaired = long.with_columns(variable=pl.col("variable") + pl.col("item"))
    with pytest.raises(ef.InputError, match="sample ids"):
        ef.evaluate_hierarchy(unpaired, "y", "value", "crps", **options)


@pytest.mark.parametrize(("keys", "cluster"), [(["item"], None), ([], "ds"), ([], "cutoff")])
def test_intervals_and_tests_are_those_of_the_summed_table(backtest, sales, keys, cluster):
    options = {"baseline": "ets", "confidence": 0.9, "cluster": cluster}
    result = score_levels(backtest, train=sales, levels=[keys], series=LEVELS[-1], **options)
    totals = backtest.group_by(*keys, "cutoff", "ds").agg(pl.sum("y", *MODELS))
    history = sales.group_by(*keys, "ds").agg(pl.sum("y"))
    expected = ef.evaluate_table(
        totals, "y", MODELS, METRICS, series=keys, train=history, **options
    )
    assert_frame_equal(result.drop("level"), expected)


@pytest.mark.parametrize("kind", ["pandas", "arrow", "stream", "lazy", "parquet", "csv"])
def test_every_kind_of_table(backtest, sales, kind, tmp_path):
    def convert_table(table, name):
        days = pl.selectors.by_name("ds", "cutoff", require_all=False)
        table = table.with_columns(days.cast(pl.Date))
        if kind == "parquet":
            table.write_parquet(tmp_path / name)
        elif kind == "csv":
            table.write_csv(tmp_path / name, date_format="%d.%m.%Y")
        converters = {
            "pandas": table.to_pandas,
            "arrow": table.to_arrow,
            "stream": lambda: table.to_arrow().to_reader(7),
            "lazy": table.lazy,
        }
        return converters[kind]() if kind in converters else tmp_path / name

    train = convert_table(sales, f"sales.{kind}")
    result = score_levels(convert_table(backtest, f"cv.{kind}"), train=train, by="cutoff")
    types = {"pandas": pd.DataFrame, "arrow": pa.Table, "stream": pa.Table}
    assert isinstance(result, types.get(kind, pl.DataFrame))
    expected = score_levels(backtest, train=sales, by="cutoff")
    assert_frame_equal(pl.DataFrame(result).drop("cutoff"), expected.drop("cutoff"))
    assert str(pl.DataFrame(result)["cutoff"][0]).startswith(str(datetime.date(1970, 1, 12)))


@pytest.mark.parametrize("column", ["y", "ets"])
def test_a_missing_value_makes_its_totals_missing(holdout, sales, column):
    is_missing = IS_TEA_IN_A & (DAY == 15)
    table = holdout.with_columns(pl.when(~is_missing).then(column))
    with pytest.raises(ef.BadValueError) as caught:
        score_levels(table, train=sales)
    assert caught.value.position == table[column].is_null().arg_max()
    result = score_levels(table, train=sales, nan_policy="omit")
    assert result["omitted"].to_list() == [1] * 8
    assert_exact(result.filter(level="total"), holdout.filter(DAY != 15), sales, [[]])
    result = score_levels(table, train=sales, nan_policy="propagate")
    assert result.filter(model="ets")["rmsse"].is_nan().all()


def test_a_forecast_without_an_actual_makes_its_totals_missing(holdout, sales):
    actuals = sales.filter(~(IS_TEA_IN_A & (DAY == 15)))
    options = {"actuals": actuals, "sample_weight": "revenue", "nan_policy": "omit_true"}
    result = score_levels(holdout.drop("y", "revenue"), **options)
    assert result["omitted"].to_list() == [1] * 8
    assert_exact(result.filter(level="total"), holdout.filter(DAY != 15), sales, [[]])


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("day", [2, 8])
def test_a_missing_value_in_the_history_is_left_out_of_the_scale(holdout, sales, day, trims):
    history = sales.with_columns(pl.when(~(IS_TEA_IN_A & (day == DAY))).then("y"))
    result = score_levels(holdout, train=history, trim_leading_zeros=trims)
    assert_exact(result, holdout, history, trims=trims)


@pytest.mark.parametrize("levels", [LEVELS, LEVELS[:1], LEVELS[-1:]])
@pytest.mark.parametrize("days", [[4, 8, 9], [12, 13]])
def test_an_absent_row_of_the_history_is_an_error_or_zero(backtest, sales, days, levels):
    is_present = ~(IS_TEA_IN_A & DAY.is_in(days))
    sparse = sales.filter(is_present & (DAY <= 13))
    options = {"train": sparse, "levels": levels, "series": LEVELS[-1]}
    with pytest.raises(ef.InputError, match=f"'tea'.* {days[0]}.*gaps='zero'"):
        score_levels(backtest, **options)
    dense = sales.with_columns(pl.col("y") * is_present)
    for season in (1, 2):
        result = score_levels(backtest, gaps="zero", season=season, **options)
        assert_exact(result, backtest, dense, levels, season=season)


@pytest.mark.parametrize("gaps", ["raise", "zero"])
def test_a_time_that_every_series_lacks_is_an_error_unless_periodic(holdout, sales, gaps):
    for days in ([8], [13], [5, 7, 12]):
        with pytest.raises(ef.InputError, match="no series"):
            score_levels(holdout, train=sales.filter(~DAY.is_in(days)), gaps=gaps)
    history = sales.filter(DAY % 4 != 3)
    for season in (1, 3):
        result = score_levels(holdout, train=history, gaps=gaps, season=season)
        assert_exact(result, holdout, history, season=season)
    with pytest.raises(ef.InputError, match="no series"):
        score_levels(holdout, train=history, gaps=gaps, season=4)


def test_a_node_is_zero_between_its_discontinued_and_its_new_series(holdout, sales):
    is_jam = pl.col("item") == "jam"
    is_active = (pl.col("store") == "b") | pl.when(is_jam).then(DAY > 9).otherwise(DAY < 7)
    sales = sales.filter(DAY > 0)
    table, levels = holdout.filter(is_active), [["store"]]
    result = score_levels(table, train=sales.filter(is_active), levels=levels, series=LEVELS[-1])
    assert_exact(result, table, sales.with_columns(pl.col("y") * is_active), levels)


@pytest.mark.parametrize("cutoff", CUTOFFS)
def test_a_series_may_lack_a_whole_cutoff_with_zero_gaps(backtest, sales, cutoff):
    table = backtest.filter(~(IS_TEA_IN_A & (pl.col("cutoff") == cutoff)))
    is_active = ~IS_TEA_IN_A | (DAY <= 12 if cutoff == 13 else DAY >= 10)
    history = sales.filter(is_active)
    with pytest.raises(ef.InputError, match="gaps='zero'"):
        score_levels(table, train=history)
    result = score_levels(table, train=history, gaps="zero")
    assert result["count"][::2].to_list() == [6, 12, 18, 33]
    assert_exact(result, table, history)
    with pytest.raises(ef.InputError, match="same times"):
        score_levels(table[:-1], train=history, gaps="zero")


def test_a_discontinued_series_counts_in_the_history(holdout, sales):
    history = sales.filter(~IS_TEA_IN_A | (DAY < 8))
    table = holdout.filter(~IS_TEA_IN_A)
    assert_exact(score_levels(table, train=history), table, history)


def test_a_series_that_the_forecasts_skip_causes_a_warning(holdout, sales):
    table = holdout.filter(~IS_TEA_IN_A)
    with pytest.warns(UserWarning, match="tea"):
        assert_exact(score_levels(table, train=sales), table, sales)
    table, levels = holdout.filter(store="b"), [["store"], ["store", "item"]]
    assert_exact(score_levels(table, train=sales, levels=levels), table, sales, levels)


def test_the_caller_may_state_that_the_history_needs_no_cut(holdout, sales):
    history = sales.filter(DAY <= 13)
    restarted = holdout.with_columns(DAY - 13)
    assert_exact(score_levels(restarted, train=history, time=False), holdout, history)


def test_a_series_without_history_is_an_error_or_has_no_scale(holdout, sales):
    history = sales.filter(~IS_TEA_IN_A)
    with pytest.raises(ef.InputError, match=r"'tea'.*gaps='zero'"):
        score_levels(holdout, train=history, levels=[[]], series=["store", "item"])
    with pytest.warns(ef.UndefinedMetricWarning, match="store/item.*tea"):
        result = score_levels(holdout, train=history, gaps="zero")
    assert_exact(result[:-2], holdout, history, LEVELS[:-1])
    assert_exact(result[-2:], holdout.filter(~IS_TEA_IN_A), history, LEVELS[-1:])
    with pytest.raises(ef.InputError, match="train"):
        score_levels(holdout, train=sales.with_columns(pl.col("item") + "s"), gaps="zero")


def test_a_history_of_zeros_has_no_scale(holdout, sales):
    history = sales.with_columns(y=pl.when(pl.col("item") == "tea").then(0.0).otherwise("y"))
    with pytest.warns(ef.UndefinedMetricWarning):
        result = score_levels(holdout, train=history, trim_leading_zeros=True, levels=LEVELS[2:])
    others = holdout.filter(pl.col("item") != "tea")
    assert_exact(result, others, history, LEVELS[2:], trims=True)


def test_children_must_cover_the_same_times(holdout, sales):
    with pytest.raises(ef.InputError, match=r"'tea'.* 16"):
        score_levels(holdout.filter(~(IS_TEA_IN_A & (DAY == 16))), train=sales, nan_policy="omit")
    table = holdout.filter((pl.col("store") == "a") | (DAY < 16))
    levels = [["store"], ["store", "item"]]
    assert_exact(score_levels(table, train=sales, levels=levels), table, sales, levels)
    with pytest.raises(ef.InputError, match="'b'"):
        score_levels(table, train=sales)


def test_stores_may_have_unrelated_times(rng):
    stores = np.arange(40).repeat(12)
    times = stores * 100 + np.tile(np.arange(6), 80)
    items = np.tile(np.arange(2).repeat(6), 40)
    values = {name: rng.uniform(1, 9, stores.size) for name in ["y", *MODELS]}
    sales = pl.DataFrame({"store": stores, "item": items, "ds": times, **values}).reverse()
    table = sales.filter(DAY % 100 == 5).with_columns(cutoff=DAY - 1)
    levels = [["store"], ["store", "item"]]
    assert_exact(score_levels(table, train=sales, levels=levels), table, sales, levels)


def test_repeated_rows_are_an_error(holdout, sales):
    with pytest.raises(ef.InputError, match="rows 5 and 19"):
        ef.evaluate_hierarchy(pl.concat([holdout, holdout[4]]), "y", "ets", "mae", levels=LEVELS)
    with pytest.raises(ef.InputError, match=f"train.*rows 5 and {len(sales) + 1}"):
        score_levels(holdout, train=pl.concat([sales, sales[4]]))


@pytest.mark.parametrize(("column", "value"), [("revenue", -1), ("y", np.inf)])
def test_a_sum_hides_no_invalid_value(holdout, sales, column, value):
    table = holdout.with_columns(pl.when(IS_TEA_IN_A).then(value).otherwise(column).alias(column))
    options = {"levels": [[]], "series": ["store", "item"], "nan_policy": "omit"}
    with pytest.raises(ef.BadValueError, match=column):
        score_levels(table, train=sales, sample_weight="revenue", **options)


def test_quantiles_are_an_error(holdout):
    table = holdout.with_columns(**{"ets-lo-80": 1, "ets-hi-80": 9, "probability": 0.5})
    for y_pred, metric, options in [
        ("ets", "coverage_80", {}),
        ({"ets": {0.5: "ets"}}, "mae", {}),
        ("ets", "mae", {"quantile": "probability"}),
    ]:
        with pytest.raises(ef.InputError, match="quantiles"):
            ef.evaluate_hierarchy(table, "y", y_pred, metric, levels=LEVELS, **options)
    assert len(ef.evaluate_hierarchy(table, "y", "ets", "mae", levels=LEVELS)) == len(LEVELS)


@pytest.mark.parametrize(
    ("options", "keyword"),
    [
        ({"levels": [[], ["shop"]]}, "shop"),
        ({"levels": []}, "levels"),
        ({"levels": [["store", "item"], ["item", "store"]]}, "twice"),
        ({"levels": [["store", "item", "cutoff"]]}, "cutoff"),
        ({"season": {"a": 2}}, "season"),
        ({"gaps": "ignore"}, "zero"),
        ({"gaps": "skip"}, "zero"),
        ({"by": "level"}, "level"),
        ({"by": "y"}, "label"),
        ({"lag_points": "revenue"}, "lag_points"),
    ],
)
def test_invalid_options(backtest, sales, options, keyword):
    with pytest.raises(ef.InputError, match=keyword):
        score_levels(backtest, train=sales, **options)


def test_invalid_histories(holdout, sales):
    for history, options, keyword in [
        (sales.drop("item"), {}, "item"),
        (sales.drop("kind"), {"by": "kind"}, "kind"),
        (sales.drop("ds"), {"time": False}, "time"),
        (sales.with_columns(pl.when(DAY != 5).then(DAY)), {}, "ds"),
    ]:
        with pytest.raises(ef.InputError, match=keyword):
            score_levels(holdout, train=history, **options)


def test_the_command(backtest, sales, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    backtest.write_csv("cv.csv")
    sales.filter(pl.col("y") > 0).write_parquet("sales.parquet")
    command = "score cv.csv --true y --pred ets --pred lgbm --train sales.parquet".split()
    command += "--metrics mase,rmsse --trim-leading-zeros --gaps zero --format csv".split()
    levels = "--hierarchy total --hierarchy store,item".split()
    assert main([*command, *levels]) == 0
    result = pl.read_csv(capsys.readouterr().out.encode())
    assert result["level"].to_list() == ["total", "total", "store/item", "store/item"]
    assert_exact(result, backtest, sales, [[], ["store", "item"]], trims=True)
    for flags in ([], [*levels, "--save", "run.checkpoint"], [*levels, *levels]):
        assert main([*command, *flags]) == 2
        assert "--hierarchy" in capsys.readouterr().err
