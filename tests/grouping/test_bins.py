import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import errfold as ef
from errfold.runtime.options import Strategy

EDGES = [-5, 2, 10]
LABELS = ["< -5", "[-5, 2)", "[2, 10)", ">= 10", None]
Y = np.random.default_rng(1).integers(-9, 15, 240).astype(float)
P = Y + np.random.default_rng(2).normal(size=240)
X = np.where(np.arange(240) % 17 == 3, np.nan, Y)
FRAME = pd.DataFrame({"y": Y, "p": P, "x": X, "id": np.arange(240) % 6, "ds": np.arange(240) // 6})


def compute_expected(values=X, edges=EDGES):
    indices = np.array(oracle.find_bins(values, edges))
    return [oracle.metrics(Y[indices == i], P[indices == i])["mae"] for i in np.unique(indices)]


@pytest.mark.parametrize(
    "values",
    [
        X,
        X.tolist(),
        X.astype(">f4"),
        np.ma.array(Y.astype(np.int16), mask=np.isnan(X)),
        pd.Series(X).astype("Int64"),
        pl.Series(X, nan_to_null=True),
        pa.array(X, from_pandas=True),
        da.from_array(X, 70),
    ],
    ids=lambda values: type(values).__name__,
)
def test_values_of_each_library(values, either_path):
    result = ef.evaluate(Y, P, "mae", by=ef.Bins(values, EDGES))
    assert result.groups.tolist() == LABELS
    assert result["mae"] == pytest.approx(compute_expected())


@pytest.mark.parametrize(
    "edges",
    [
        *(np.arange(count) / 10 - 0.8 for count in (1, 3, 4, 7, 8, 100)),
        np.geomspace(1e-9, 1e9, 77),
        np.array([*-np.geomspace(1e9, 1e-9, 9), 0, *np.geomspace(1e-9, 1e9, 9)]),
        np.array([0, *(1 + np.arange(12) * 1e-15), 1e30]),
        np.linspace(-1, 1, 21) * 1.7e308,
        np.arange(20) * 5e-324,
    ],
    ids=len,
)
def test_edges_are_closed_on_the_left(edges):
    extremes = [np.inf, -np.inf, np.nan, -np.nan, -0.0]
    values = np.resize([*extremes, *edges, *np.nextafter(edges, -np.inf)], 240)
    actual = ef.mae(Y, P, by=ef.Bins(values, edges))
    assert actual == pytest.approx(compute_expected(values, edges))


def test_labels_are_ordered_categories():
    bins = ef.Bins(Y, [-np.inf, 0.5, 2, 10, 1e6, np.inf])
    column = ef.evaluate(Y, P, "mae", by={"size": bins}).to_pandas()["size"]
    assert column.tolist() == ["< 0.5", "[0.5, 2)", "[2, 10)", "[10, 1000000)"]
    assert column.is_monotonic_increasing


def test_files_and_memory_orders(tmp_path, either_path):
    np.save(tmp_path / "x.npy", X.reshape(12, 20))
    y, p = (np.asfortranarray(array.reshape(12, 20)) for array in (Y, P))
    assert ef.mae(y, p, by=ef.Bins(tmp_path / "x.npy", EDGES)) == pytest.approx(compute_expected())


def test_named_dimensions():
    coords = {"lat": np.arange(12) - 6.0, "lon": np.arange(20)}
    y, p, x = (xr.DataArray(array.reshape(12, 20), coords, name="t") for array in (Y, P, X))
    assert ef.mae(y, p, by=ef.Bins(x.T.chunk(5), EDGES)) == pytest.approx(compute_expected())
    result = ef.evaluate(y, p, "mae", by=[ef.Bins("lat", [0]), "lon"]).to_xarray()
    assert result.lat.values.tolist() == ["< 0", ">= 0"]
    assert result.mae.values[0] == pytest.approx(abs(y - p)[:6].mean("lat").values)


def test_checkpoints_merge_in_numeric_order(tmp_path):
    parts = [ef.Accumulator("mae"), ef.Accumulator("mae")]
    for part, rows in zip(parts, (Y > 5, Y <= 5), strict=True):
        part.update(Y[rows], P[rows], by=ef.Bins(X[rows], EDGES))
    parts[0].save(tmp_path / "saved")
    result = (ef.Accumulator.load(tmp_path / "saved") + parts[1]).result()
    assert result.groups.tolist() == LABELS
    assert result["mae"] == pytest.approx(compute_expected())


@pytest.mark.parametrize("values", [X, dd.from_pandas(FRAME, 3).x], ids=["numpy", "dask"])
def test_intervals_equal_those_of_integer_labels(values):
    actual, expected = (
        ef.evaluate(Y, {"a": P, "b": P[::-1]}, "mae", by=by, confidence=0.9, baseline="a")
        for by in (ef.Bins(values, EDGES), oracle.find_bins(X, EDGES))
    )
    assert actual["mae_p"][:, 1] == pytest.approx(expected["mae_p"][:, 1])


@pytest.mark.parametrize("strategy", [Strategy.KEY_RUNS, Strategy.SORTED_KEYS])
def test_with_series(strategy, set_options):
    set_options(strategy=strategy)
    series = np.arange(240) // 40
    expected = ef.mae(Y, P, by=oracle.find_bins(X, EDGES), series=series)
    assert ef.mae(Y, P, by=ef.Bins(X, EDGES), series=series) == pytest.approx(expected)
    assert ef.mae(Y, P, series=ef.Bins(X, EDGES)) == pytest.approx(np.mean(compute_expected()))


@pytest.mark.parametrize("kind", ["pandas", "polars", "stream", "dask", "parquet", "csv"])
def test_tables(kind, tmp_path, either_path):
    FRAME.to_parquet(tmp_path / "parquet")
    FRAME.to_csv(tmp_path / "csv", index=False)
    frames = {
        "pandas": FRAME,
        "polars": pl.from_pandas(FRAME),
        "stream": pa.table(FRAME).to_reader(),
        "dask": dd.from_pandas(FRAME, 3),
    }
    source = frames.get(kind, tmp_path / kind)
    result = pa.table(ef.evaluate_table(source, "y", "p", "mae", by=ef.Bins("x", EDGES)))
    assert result["x"].to_pylist() == LABELS
    assert result["mae"].to_pylist() == pytest.approx(compute_expected())


def test_intervals_of_a_stream():
    options = {"by": ef.Bins("x", EDGES), "confidence": 0.9}
    frame = FRAME.drop(columns="ds")
    expected = ef.evaluate_table(frame, "y", "p", "mae", **options)
    actual = ef.evaluate_table(pa.table(frame).to_reader(), "y", "p", "mae", **options)
    assert actual["mae_low"].to_pylist() == pytest.approx(expected["mae_low"].tolist())


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_plots_keep_the_numeric_order(convert):
    result = ef.evaluate_table(convert(FRAME), "y", "p", "mae", by=ef.Bins("y", EDGES))
    (axes,) = ef.plot(result).axes
    ticks = [tick.get_text() for tick in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    assert [text for text in ticks if text in LABELS] == LABELS[:4]


@pytest.mark.parametrize(("column", "values"), [("y", Y), ("x", X)])
def test_joined_and_long_tables(column, values):
    options = {"by": ef.Bins(column, EDGES), "on": ["id", "ds"]}
    forecasts = FRAME[["id", "ds", "p"]].assign(y=0.0)
    joined = ef.evaluate_table(forecasts, "y", "p", "mae", actuals=FRAME[::-1], **options)
    assert joined["mae"].tolist() == pytest.approx(compute_expected(values))
    long = pd.concat([FRAME.assign(name="a"), FRAME.assign(name="b", p=0.0)])
    pivoted = ef.evaluate_table(long, "y", "p", "mae", model="name", **options)
    assert pivoted["mae"][::2].tolist() == pytest.approx(compute_expected(values))


@pytest.mark.parametrize("edges", [5, [], [1, 1], [2, 1], [0, np.nan], [np.inf], ["a"], [[1, 2]]])
def test_invalid_edges(edges):
    with pytest.raises(ValueError, match="edges"):
        ef.Bins(Y, edges)


def test_invalid_values():
    for by in (ef.Bins(["a"] * 240, EDGES), ef.Bins(Y[:5], EDGES), [ef.Bins(Y, EDGES)]):
        with pytest.raises(ValueError, match="by"):
            ef.mae(Y, P, by=by)
    with pytest.raises(ValueError, match="labels"):
        ef.mae(FRAME.y, FRAME.p, by=ef.Bins(FRAME.x[::-1], EDGES))
    with pytest.raises(TypeError, match="name"):
        ef.evaluate_table(FRAME, "y", "p", by=ef.Bins(Y, EDGES))
    for by in (ef.Bins("absent", EDGES), ["x", ef.Bins("x", EDGES)]):
        with pytest.raises(ValueError, match=r"'absent'|'x'"):
            ef.evaluate_table(FRAME, "y", "p", by=by)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("edges", [[0.7, 0.9], np.arange(-20, 10) / 10])
def test_a_float32_that_prints_as_an_edge_reaches_it(edges, dtype, either_path):
    values = np.float32([0.7, 0.75, 0.9, 0.95, 0.69999, 0.7]).astype(dtype)
    result = ef.evaluate(values, 0, "mae", by=ef.Bins(values, edges))
    assert result.count.tolist() == [1, 3, 2]
    assert result.groups[-1] == ">= 0.9"
