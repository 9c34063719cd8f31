"""`Report.tables`, for every kind of input."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import errfold as ef


@pytest.fixture
def frame(rng):
    """A backtest of 20 series, 3 cutoffs and 4 horizons. `new` is better, except for series 5."""
    series, cutoffs, steps = np.indices((20, 3, 4)).reshape(3, -1)
    cutoff = pd.Timestamp("2026-01-31") + pd.to_timedelta(4 * cutoffs, "D")
    y = rng.uniform(10, 20, series.size)
    errors = rng.normal(size=series.size)
    return pd.DataFrame(
        {
            "id": series,
            "store": np.array([*"abcd"])[series % 4],
            "cutoff": cutoff,
            "ds": cutoff + pd.to_timedelta(steps + 1, "D"),
            "w": rng.uniform(1, 2, series.size),
            "y": y,
            "old": y + 2 * errors,
            "new": y + np.where(series == 5, 3, 1) * errors,
        }
    )


def convert_to_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def assert_matches_frame(report, frame, weights=1.0):
    """Check the tables of the model `new` by `store`."""
    errors = frame.y - frame.new
    terms = frame.assign(w=weights, e=weights * errors, squares=weights * errors**2).dropna()
    sums = terms.groupby("store")[["w", "e", "squares"]].sum().sort_values("squares")[::-1]
    tables = {name: convert_to_pandas(table) for name, table in report.tables.items()}
    stores, worst, sizes = (
        table[table.model == "new"] if "model" in table else table
        for table in (tables["by_store"], tables["worst"], tables["by_size"])
    )
    assert stores.store.tolist() == sums.index.tolist()
    np.testing.assert_allclose(stores.error_share, sums.squares / sums.squares.sum())
    np.testing.assert_allclose(stores.bias, sums.e / sums.w)
    np.testing.assert_allclose(stores.row_share, terms.store.value_counts(True)[sums.index])
    expected = terms.nlargest(10, "squares")
    assert worst["index"].tolist() == expected.index.tolist()
    assert worst.store.tolist() == expected.store.tolist()
    np.testing.assert_allclose(worst.error_share, expected.squares / terms.squares.sum())
    assert sizes["count"].sum() == len(terms)


def test_arrays(frame, either_path):
    frame.loc[3, "new"] = np.nan
    before = frame.copy()
    models = {"old": frame.old, "new": frame.new}
    options = {"sample_weight": frame.w, "nan_policy": "omit", "baseline": "old"}
    report = ef.build_report(frame.y, models, by={"store": frame.store}, **options)
    assert_matches_frame(report, frame, frame.w)
    expected = ef.evaluate(frame.y, models, confidence=0.95, **options).to_pandas()
    pd.testing.assert_frame_equal(
        report.tables["leaderboard"], expected[::-1].reset_index(drop=True)
    )
    pd.testing.assert_frame_equal(frame, before)


def test_an_iterator_of_chunks(frame):
    chunks = (
        {"y_true": part.y, "y_pred": part.new, "by": {"store": part.store}}
        for _, part in frame.groupby(frame.index // 7)
    )
    report = ef.build_report(chunks, metrics="mae")
    assert_matches_frame(report, frame)
    assert report.tables["leaderboard"].mae[0] == pytest.approx(ef.mae(frame.y, frame.new))


def test_dask_arrays(frame):
    y, p = (da.from_array(frame[name].to_numpy(), chunks=100) for name in ("y", "new"))
    report = ef.build_report(y, p, by={"store": frame.store.to_numpy(str)})
    assert_matches_frame(report, frame)


@pytest.mark.parametrize("kind", ["pandas", "csv", "stream", "long", "joined"])
def test_tables(frame, kind, tmp_path):
    source, y_pred, options = frame, ["old", "new"], {}
    if kind == "csv":
        frame.to_csv(source := tmp_path / "table.csv", index=False)
    elif kind == "stream":
        source = pa.Table.from_pandas(frame).to_reader(50)
    elif kind == "long":
        source = frame.melt(["id", "store", "cutoff", "ds", "y"], y_pred, "name", "p")
        y_pred, options = "p", {"model": "name"}
    elif kind == "joined":
        source = frame.drop(columns=["y", "store"])
        options = {"actuals": frame[["id", "ds", "y", "store"]]}
    report = ef.build_table_report(
        source, "y", y_pred, "mae", by="store", series="id", baseline="old", **options
    )
    assert_matches_frame(report, frame)
    tables = {name: convert_to_pandas(table) for name, table in report.tables.items()}
    assert tables["leaderboard"].win_rate_mae[0] == 0.95
    assert tables["regressions"].id.tolist() == [5]
    assert (len(tables["by_horizon"]), len(tables["by_ds"])) == (2 * 4, 2 * 12)
    assert "<svg" in report._repr_html_()


def test_derived_keys_and_a_history_matched_by_key(frame):
    history = pd.DataFrame({"id": np.repeat(range(20), 3), "y": np.tile([0.0, 2, 4], 20)})
    table = frame.drop(columns="cutoff")
    by = ["id", "ds.month", ef.Bins("y", [15])]
    report = ef.build_table_report(table, "y", "new", "mase", by=by, train=history, time=False)
    assert report.tables["leaderboard"].mase[0] == pytest.approx(ef.mae(frame.y, frame.new) / 2)
    assert sorted(report.tables["by_y"].y) == ["< 15", ">= 15"]
    assert report.tables["by_month"].month.tolist() == [2]


def test_cutoffs_that_are_no_times_give_no_horizon(frame):
    report = ef.build_table_report(frame.assign(cutoff=frame.id % 2), "y", "new", "mae")
    assert "by_ds" in report.tables and "by_horizon" not in report.tables


def test_a_forecast_is_broken_down_by_lead(rng):
    times = pd.date_range("2026-01-01", periods=30)
    truth = xr.DataArray(rng.normal(size=30), {"time": times})
    coords = {"init_time": times[:20], "lead": pd.to_timedelta(range(3), "D")}
    forecast = xr.DataArray(rng.normal(size=(20, 3)), coords)
    leads = ef.build_report(truth, forecast, "mae").tables["by_lead"].sort_values("lead")
    np.testing.assert_allclose(leads.mae, ef.mae(truth, forecast, by="lead"))


def test_a_time_for_each_row_is_truncated(rng):
    times = np.datetime64("2026-01-01", "ms") + rng.integers(0, 10**9, 30_000).astype("m8[ms]")
    errors = rng.normal(size=times.size) + (times > np.datetime64("2026-01-08"))
    report = ef.build_table_report(
        pl.DataFrame({"t": times, "y": errors, "p": 0.0}), "y", "p", "mae"
    )
    assert len(report.tables["by_t (hour)"]) == 278
    assert "drifts with t (hour)" in report.findings[0]


def test_a_grid_is_broken_down_by_its_times_and_kept_dimensions(rng):
    coords = {"station": [*"abc"], "time": pd.date_range("2026-01-01", periods=50)}
    truth = xr.DataArray(rng.normal(size=(3, 50)), coords)
    truth[1, 20] = 1000
    report = ef.build_report(truth, 0 * truth.T, "mae", axis="time")
    first = report.tables["worst"].iloc[0]
    assert (first["index"], first.station, first.time) == (70, "b", coords["time"][20])
    stations = report.tables["by_station"].set_index("station").sort_index()
    np.testing.assert_allclose(stations.mae, abs(truth).mean("time"))


def test_indices_are_in_c_order_for_any_layout():
    y = np.asfortranarray(np.arange(200.0).reshape(20, 10))
    report = ef.build_report(y, 0, "mae", axis=0, worst=2)
    assert report.tables["worst"][["index", "index_1"]].values.tolist() == [[199, 9], [198, 8]]


def test_a_large_input_is_sampled_only_for_its_pictures(rng):
    y = rng.uniform(0, 100, 300_000)
    report = ef.build_report(y, y + 1, "mae")
    assert (
        report.tables["by_size"]["count"].sum() == report.tables["by_row"]["count"].sum() == y.size
    )
    assert "random sample" in report._repr_html_()


def test_undefined_pairs_warn_once_and_are_listed():
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        report = ef.build_report([1, 0, 2, 0], [2, 0, 2, 0])
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert report.tables["undefined"]["index"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("y", "p", "options"),
    [
        ([1], [2], {}),
        ([3] * 100, [3] * 100, {}),
        (np.arange(300) * 1e-170, 0, {}),
        ([1, np.inf, np.nan, 4], [2, 2, 2, -np.inf], {"nan_policy": "propagate"}),
        ([1, 2, 3], [2, 2, 2], {"sample_weight": [0, 0, 1], "by": [None, "a", "b"]}),
        ([1, 2, 3], [2, 2, 2], {"by": {"mae": [1, 2, 3], "size": [1.5, 2, np.nan]}}),
    ],
)
def test_degenerate_input(y, p, options):
    report = ef.build_report(y, p, "mae", **options)
    expected = ef.mae(y, p, **{name: options[name] for name in options.keys() - {"by"}})
    np.testing.assert_allclose(report.tables["leaderboard"].mae[0], expected)
    assert "Error report" in report._repr_html_()


def test_every_pair_is_omitted():
    with pytest.warns(ef.UndefinedMetricWarning):
        report = ef.build_report([np.nan, np.nan], [1, 2], "mae", nan_policy="omit")
    assert list(report.tables) == ["leaderboard"] and "2 omitted" in report._repr_html_()


def test_invalid_input():
    with pytest.raises(ef.BadValueError):
        ef.build_report([1, 2], [1, None])
    with pytest.raises(ef.BadValueError):
        ef.build_table_report(pa.table({"y": [1, 2], "p": [1, None]}).to_reader(), "y", "p")
    with pytest.raises(TypeError, match="y_pred"):
        ef.build_report(np.ones(3))
    with pytest.raises(TypeError, match="weights"):
        ef.build_report([1], [1], weights=[1])
    field = xr.DataArray([1.0, 2], dims="x")
    with pytest.raises(ef.InputError, match="variable"):
        ef.build_report([(field.to_dataset(name="t"), field.to_dataset(name="t"))])
    with pytest.raises(ef.InputError, match="sample_weight"):
        ef.build_report(field, field, "mae", sample_weight=field.expand_dims(region=2))
    with pytest.raises(ef.InputError, match="empty"):
        ef.build_report(iter([]))
    with pytest.raises(ef.InputError, match="by"):
        ef.build_report([{"y_true": [1], "y_pred": [1], "by": ["a"]}, ([1], [2])])


def test_intervals_of_win_rates_and_ranks_stay_in_their_ranges(frame):
    metrics = ["win_rate_mae", "rank_mae"]
    report = ef.build_table_report(frame, "y", ["old", "new"], metrics, series="id", baseline="old")
    scores = report.tables["leaderboard"]
    assert scores.win_rate_mae_high.max() == 1
    assert (scores.rank_mae_low.min(), scores.rank_mae_high.max()) == (1, 2)


def test_each_variable_of_a_dataset_has_its_own_tables(rng, tmp_path):
    truth = xr.Dataset({"t": (("x", "z"), rng.random((3, 50))), "q": ("z", rng.random(50))})
    prediction = truth.assign(t=truth.t + 2, q=truth.q - 1)
    report = ef.build_report(truth, prediction, "mae", axis="z")
    assert report.tables["t/by_x"]["bias"].tolist() == pytest.approx([-2] * 3)
    assert report.tables["q/leaderboard"]["mae"].tolist() == pytest.approx([1])
    assert [finding[:2] for finding in report.findings] == ["q:", "t:"]
    report.save(tmp_path / "report.md")
    assert "## t: By x" in (tmp_path / "report.md").read_text("utf-8")


def test_a_missing_climatology_omits_its_pair_from_the_breakdowns(frame):
    frame["normal"] = np.where(frame.store == "a", np.nan, 15.0)
    y, p, climatology, stores = (frame[name].to_numpy() for name in ("y", "new", "normal", "store"))
    options = {"metrics": "acc", "nan_policy": "omit"}
    for report in (
        ef.build_report(y, p, climatology=climatology, by={"store": stores}, **options),
        ef.build_table_report(frame, "y", "new", climatology="normal", by="store", **options),
    ):
        assert sorted(report.tables["by_store"]["store"]) == [*"bcd"]


def test_calibration_omits_the_pairs_that_another_model_lacks(frame):
    y, p = frame.y.to_numpy(), frame.new.to_numpy()
    models = {"a": ef.Quantiles({0.5: p}), "b": ef.Quantiles({0.5: np.where(y < p, np.nan, p)})}
    report = ef.build_report(y, models, "calibration_0.5", nan_policy="omit")
    assert report.tables["calibration"]["calibration"].tolist() == [0, 0]
