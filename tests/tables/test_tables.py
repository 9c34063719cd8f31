import datetime
import decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import errfold as ef
from errfold.errors import InputError

RNG = np.random.default_rng(0)
ROW_COUNT = 400
FRAME = pl.DataFrame(
    {
        "store": RNG.choice(["north", "south", "east"], ROW_COUNT),
        "item": RNG.integers(0, 12, ROW_COUNT),
        "actual": RNG.integers(1, 50, ROW_COUNT),
        "arima": RNG.random(ROW_COUNT) * 50,
        "lgbm": RNG.random(ROW_COUNT) * 50,
        "weight": RNG.random(ROW_COUNT),
    }
)
MODELS = ["arima", "lgbm"]


def write_file(frame, path, write):
    write(frame, path)
    return path


def write_two_files(frame, directory):
    frame[:150].write_parquet(directory / "part-0.parquet")
    frame[150:].write_parquet(directory / "part-1.parquet")
    return str(directory / "part-*.parquet")


SOURCES = {
    "polars": (pl.DataFrame, lambda frame, _: frame),
    "lazy": (pl.DataFrame, lambda frame, _: frame.lazy()),
    "pandas": (pd.DataFrame, lambda frame, _: frame.to_pandas()),
    "arrow": (pa.Table, lambda frame, _: frame.to_arrow()),
    "dask": (pd.DataFrame, lambda frame, _: dd.from_pandas(frame.to_pandas(), npartitions=11)),
    "parquet": (
        pl.DataFrame,
        lambda frame, directory: write_file(
            frame.to_arrow(), directory / "t", lambda *a: pq.write_table(*a, 64)
        ),
    ),
    "glob": (pl.DataFrame, write_two_files),
    "csv": (
        pl.DataFrame,
        lambda frame, directory: write_file(frame, directory / "t[1].csv", pl.DataFrame.write_csv),
    ),
    "gzip": (
        pl.DataFrame,
        lambda frame, directory: write_file(
            frame.to_pandas(use_pyarrow_extension_array=True),
            directory / "t.csv.gz",
            pd.DataFrame.to_csv,
        ),
    ),
}


@pytest.fixture(params=SOURCES)
def score(request, tmp_path):
    """Score a Polars frame after turning it into each kind of source."""
    kind, convert = SOURCES[request.param]

    def run(frame, *arguments, train=None, **options):
        if train is not None:
            (tmp_path / "train").mkdir(exist_ok=True)
            train = convert(train, tmp_path / "train")
        table = ef.evaluate_table(convert(frame, tmp_path), *arguments, train=train, **options)
        assert isinstance(table, kind)
        return pl.DataFrame(table)

    return run


@pytest.mark.slow
def test_one_row_for_each_model(score):
    names = ["mae", "smape", "r2", "p90ae", "medae_approx", "wrmse_closest"]
    table = score(FRAME, "actual", MODELS, names)
    assert table.columns == ["model", "count", "omitted", *names, "smape_undefined"]
    for row, model in zip(table.to_dicts(), MODELS, strict=True):
        expected = ef.evaluate(FRAME["actual"], FRAME[model], names)
        assert row.pop("model") == model
        others = {"count": ROW_COUNT, "omitted": 0, "smape_undefined": 0}
        assert row == pytest.approx({**expected, **others}, rel=1e-14)


@pytest.mark.slow
def test_groups_series_and_weights(score):
    table = score(
        FRAME, "actual", MODELS, ["wape", "medae"], by=["item", "store"], sample_weight="weight"
    )
    assert table.select("item", "store", "model").rows() == sorted(
        (*group, model) for group in set(FRAME.select("item", "store").rows()) for model in MODELS
    )
    for row in table.to_dicts():
        group_rows = FRAME.filter(item=row["item"], store=row["store"])
        expected = ef.evaluate(
            group_rows["actual"],
            group_rows[row["model"]],
            ["wape", "medae"],
            sample_weight=group_rows["weight"],
        )
        assert (row["wape"], row["medae"], row["count"]) == pytest.approx(
            (*expected.values(), len(group_rows))
        )
    table = score(FRAME, "actual", MODELS, "mae", by="store", series=["store", "item"])
    errors = FRAME.group_by("store", "item").agg((pl.col(MODELS) - pl.col("actual")).abs().mean())
    expected = errors.group_by("store").mean().sort("store").select(MODELS).to_numpy().ravel()
    np.testing.assert_allclose(table["mae"], expected, 1e-13)


@pytest.mark.slow
def test_a_row_omitted_for_one_model_is_omitted_for_all(score):
    frame = pl.DataFrame({"id": [1, None, 1], "y": [1, 2, 100], "a": [2, 4, 0], "b": [1, 5, None]})
    table = score(frame, "y", ["a", "b"], ["mae", "medae"], nan_policy="omit")
    assert table.rows() == [("a", 2, 1, 1.5, 1.5), ("b", 2, 1, 1.5, 1.5)]
    assert score(frame, "y", "a", "mae", by="id").select("id", "mae").rows() == [
        (1, 50.5),
        (None, 2),
    ]
    with pytest.raises(ValueError, match="y_pred column 'b' is missing"):
        score(frame, "y", ["a", "b"], nan_policy="omit_true")
    with pytest.raises(ValueError, match="y_pred column 'a' is inf"):
        score(
            frame.with_columns(a=pl.Series([1.0, 2.0, np.inf])), "y", ["a", "b"], nan_policy="omit"
        )


def test_undefined_positions_count_all_rows(score):
    zero = pl.int_range(ROW_COUNT).is_in([3, 399])
    frame = FRAME.with_columns(
        pl.when(zero).then(0).otherwise(pl.col("actual", "lgbm")).name.keep()
    )
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        assert score(frame, "actual", MODELS)["smape_undefined"].to_list() == [0, 2]
    assert [warning.message.indices.tolist() for warning in caught] == [[3, 399]]


def test_a_shuffled_history_is_ordered_by_time(score):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(100)]
    history = pl.DataFrame(
        {"item": np.repeat([1, 2], 100), "day": days * 2, "actual": RNG.random(200)}
    )
    test = FRAME.filter(pl.col("item").is_in([1, 2]))
    scale = ef.naive_scale(history["actual"], season=7, series=history["item"])
    expected = ef.mase(test["actual"], test["lgbm"], series=test["item"], scale=scale)
    options = {"series": "item", "season": 7}
    for history_options in (
        {"train": history, "time": "day"},
        {"train": history.sample(200, shuffle=True, seed=1), "time": "day"},
    ):
        scores = score(test, "actual", "lgbm", "mase", **options, **history_options)
        assert scores["mase"][0] == pytest.approx(expected)
    with pytest.raises(ValueError, match="rows 1 and 101 are both"):
        score(test, "actual", "lgbm", "mase", train=history, time="day")


def test_errors(score):
    with pytest.raises(ValueError, match="unknown column 'lgmb'; the nearest is 'lgbm'"):
        score(FRAME, "actual", "lgmb")
    with pytest.raises(ValueError, match="no rows"):
        score(FRAME[:0], "actual", "lgbm")
    with pytest.raises(ValueError, match="'store'"):
        score(FRAME, "actual", "store")
    with pytest.raises(InputError) as caught:
        score(FRAME, "actual", "lgbm", "mase")
    assert caught.value.parameters == ("train", "actuals")
    with pytest.raises(ValueError, match="name of a result column"):
        score(FRAME.rename({"store": "model"}), "actual", MODELS, by="model")


@pytest.mark.parametrize("kind", ["polars", "pandas", "arrow", "parquet"])
def test_decimals_and_zoned_times(kind, tmp_path):
    times = pl.Series([datetime.datetime(2024, 1, 1)] * 2).dt.replace_time_zone("Asia/Tokyo")
    frame = pl.DataFrame(
        {"at": times, "y": [decimal.Decimal("1.25"), decimal.Decimal("2.75")], "p": [1, 1]}
    )
    table = pl.DataFrame(
        ef.evaluate_table(SOURCES[kind][1](frame, tmp_path), "y", "p", "mae", by="at")
    )
    assert (table["mae"][0], table["at"][0], table["at"].dtype.time_zone) == (
        1,
        times[0],
        "Asia/Tokyo",
    )


def test_text_labels_match_typed_ones(tmp_path):
    test, history = (
        pl.DataFrame({"id": [7], "y": [7], "p": [5]}),
        pl.DataFrame({"id": [7] * 3, "y": [1, 2, 5]}),
    )
    test.write_csv(tmp_path / "test.csv")
    history.write_csv(tmp_path / "history.csv")
    for source, train in ((test, tmp_path / "history.csv"), (tmp_path / "test.csv", history)):
        assert ef.evaluate_table(source, "y", "p", "mase", series="id", train=train)["mase"][0] == 1


def test_times_written_as_text():
    test = pl.DataFrame({"y": [7], "p": [5]})

    def mase(*times):
        train = pl.DataFrame({"t": times, "y": [5, 1, 2]})
        return ef.evaluate_table(test, "y", "p", "mase", train=train, time="t")["mase"][0]

    assert mase("10", "1", "2") == mase("2024-03-01 10:00", "2024-01-01", "2024-02-01") == 1
    with pytest.raises(ValueError, match="time_format"):
        mase("03/01/2024", "01/01/2024", "02/01/2024")
    with pytest.raises(ValueError, match="empty in data row 2"):
        mase("3", None, "2")


def test_an_expression_is_not_a_column_name():
    frame = pl.DataFrame({"y": [1.0], "p": [2.0], "ds": [3]})
    for by in (pl.col("ds") - 1, ["ds", pl.col("ds") - 1]):
        with pytest.raises(TypeError, match="add the column first"):
            ef.evaluate_table(frame, "y", "p", by=by)
