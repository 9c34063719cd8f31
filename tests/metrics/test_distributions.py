"""Quantiles, intervals and ensembles."""

import json
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import every_metric
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from utilsforecast import losses

import errfold as ef
from errfold.cli import main
from errfold.errors import BadValueError
from errfold.kernels import compiler

LEVELS = [0.1, 0.25, 0.5, 0.75, 0.9]
_rng = np.random.default_rng(5)
Y, W = _rng.normal(size=150), _rng.random(150)
X = np.sort(_rng.normal(size=(150, 5)), axis=1)
X[17] = Y[17]  # the ends of an interval count as covered
KINDS = {
    "quantiles": (
        lambda x, axis=-1: ef.Quantiles(x, LEVELS, axis=axis),
        lambda y, x, w: oracle.of_quantiles(y, x, LEVELS, w),
    ),
    "members": (ef.Ensemble, oracle.of_members),
}


class ForecastKind:
    def __init__(self, name):
        self.wrap, self._oracle = KINDS[name]
        self.names = [*self.compute_expected(np.s_[:3])]

    def compute_expected(self, rows=np.s_[:]):
        return self._oracle(Y[rows], X[rows], W[rows])

    def score(self, y=Y, p=None, w=W, **options):
        p = self.wrap(X) if p is None else p
        return ef.evaluate(y, p, self.names, sample_weight=w, scale=every_metric.SCALE, **options)


@pytest.fixture(params=KINDS)
def kind(request):
    return ForecastKind(request.param)


def test_the_oracle_covers_every_metric():
    assert set(every_metric.OF_DISTRIBUTIONS) <= {
        name for kind in KINDS for name in ForecastKind(kind).names
    }


def test_the_worked_examples():
    quantiles = ef.Quantiles([[4, 6, 8]] * 2, [0.1, 0.5, 0.9])
    result = ef.evaluate([10, 3], quantiles, ["pinball", "wis", "coverage_80", "winkler_80", "mae"])
    assert list(result.values()) == pytest.approx([73 / 60, 73 / 30, 0, 19, 3.5], rel=1e-15)
    result = ef.evaluate([2], ef.Ensemble([[1, 3, 6]]), ["crps", "crps_fair", "bias"])
    assert list(result.values()) == pytest.approx([8 / 9, 1 / 3, -4 / 3], rel=1e-15)
    assert ef.crps([2], ef.Ensemble([[5]])) == 3


def save_array(directory, array):
    np.save(directory / "x.npy", array)
    return directory / "x.npy"


LAYOUTS = {
    "rows": lambda wrap, _: wrap(X),
    "columns": lambda wrap, _: wrap(X.T.copy(), 0),
    "a list": lambda wrap, _: wrap([*X.T], 0),
    "swapped bytes": lambda wrap, _: wrap(X.astype(">f8")),
    "pandas": lambda wrap, _: wrap(pd.DataFrame(X)),
    "polars": lambda wrap, _: wrap(pl.DataFrame(X)),
    "xarray": lambda wrap, _: wrap(xr.DataArray(X.T, dims=["member", "time"]), "member"),
    "dask": lambda wrap, _: wrap(da.from_array(X, (64, 2))),
    "a file": lambda wrap, directory: wrap(save_array(directory, X)),
    "a file of columns": lambda wrap, directory: wrap(save_array(directory, X.T.copy()), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(kind, layout, tmp_path, either_path):
    oracle.assert_accurate(
        kind.score(p=LAYOUTS[layout](kind.wrap, tmp_path)), kind.compute_expected()
    )


@pytest.mark.slow
def test_axes_groups_and_series(kind, either_path):
    on_a_grid = kind.wrap(X.reshape(75, 2, 5).transpose(0, 2, 1).copy(), 1)
    by_column = kind.score(Y.reshape(75, 2), on_a_grid, W.reshape(75, 2), axis=0)
    for result in (by_column, kind.score(by=np.arange(150) % 2)):
        oracle.assert_accurate(result, kind.compute_expected(np.s_[1::2]), 1e-12, 1)
    name = kind.names[0]
    parts = np.s_[:50], np.s_[50:]
    weights = [W[rows].mean() for rows in parts]
    scores = [kind.compute_expected(rows)[name] for rows in parts]
    assert kind.score(series=np.arange(150) < 50)[name] == pytest.approx(
        np.average(scores, weights=weights)
    )


def test_accumulators_and_checkpoints(kind, tmp_path):
    first, later = (
        ef.Accumulator(kind.names, scale=every_metric.SCALE).update(
            Y[rows], kind.wrap(X[rows]), sample_weight=W[rows]
        )
        for rows in (np.s_[:70], np.s_[70:])
    )
    first.save(tmp_path / "saved")
    oracle.assert_accurate(
        (ef.Accumulator.load(tmp_path / "saved") + later).result(), kind.compute_expected()
    )


def test_a_forecast_with_any_value_missing_is_missing(kind, either_path):
    x = X.copy()
    x[[3, 100], [1, 4]] = np.nan
    kept = np.setdiff1d(np.arange(150), [3, 100])
    with pytest.raises(BadValueError, match=r"level 0\.25|member 1") as caught:
        kind.score(p=kind.wrap(x))
    assert caught.value.position == 3
    result = kind.score(p={"whole": kind.wrap(X), "incomplete": kind.wrap(x)}, nan_policy="omit")
    for model in (0, 1):
        oracle.assert_accurate(result, kind.compute_expected(kept), group=model)
    masked = kind.wrap(np.ma.masked_invalid(x))
    oracle.assert_accurate(kind.score(p=masked, nan_policy="omit"), kind.compute_expected(kept))
    assert np.isnan([*kind.score(p=kind.wrap(x), nan_policy="propagate").values()]).all()
    x[3, 4] = np.inf
    with pytest.raises(BadValueError, match=r"\binf") as caught:
        kind.score(p=kind.wrap(x), nan_policy="omit")
    assert caught.value.position == 3


@given(st.integers(2, 70), st.sampled_from([0, 1e6, 1e15]), st.integers(0, 9))
def test_any_number_of_members_at_any_offset(members, offset, seed):
    values = offset + np.random.default_rng(seed).integers(0, 40, (3, members + 1)) / 8
    expected = oracle.of_members(values[:, 0], values[:, 1:])
    del expected["spread_skill"]  # its rmse is that of the mean as float64 holds it
    oracle.assert_accurate(
        ef.evaluate(values[:, 0], ef.Ensemble(values[:, 1:]), [*expected]), expected
    )


def test_the_number_of_columns_compiles_nothing(rng):
    def score(count):
        x = np.sort(rng.random((9, count)))
        ef.crps(x[:, 0].copy(), ef.Ensemble(x))
        ef.wis(x[:, 0].copy(), ef.Quantiles(x, np.linspace(0, 1, count)))
        return len(compiler.LOADED_KERNELS)

    assert score(3) == score(41)


def test_crossed_quantiles_are_scored_as_given(either_path):
    x = X.copy()
    x[[40, 99]] = x[[40, 99], ::-1]
    for name in ("pinball", "pinball_0.9", "mae"):
        with pytest.warns(ef.CrossedQuantilesWarning, match="40, 99") as caught:
            result = ef.evaluate(Y, ef.Quantiles(x[:, ::-1], LEVELS[::-1]), name)
        assert (len(caught), caught[0].message.indices.tolist()) == (1, [40, 99])
        assert result[name] == pytest.approx(oracle.of_quantiles(Y, x, LEVELS)[name], rel=1e-14)
    assert result.to_polars().columns == ["count", "omitted", "mae"]


@pytest.mark.slow
def test_point_predictions_beside_quantiles():
    quantiles = ef.Quantiles({np.float32(0.9): [8], 0.5: [6]})
    models = {"q": quantiles, "point": [7], "members": ef.Ensemble([[0, 10]])}
    result = ef.evaluate([10], models, ["pinball_0.9", "medae"])
    assert [*result["pinball_0.9"], *result["medae"]] == pytest.approx([1.8, 2.7, 4.5, 4, 3, 5])
    accumulator = ef.Accumulator("pinball_0.9").update([10], quantiles)
    assert accumulator.update([10], [7]).result()["pinball_0.9"] == pytest.approx(2.25)
    with pytest.raises(ValueError, match=r"[Qq]uantiles"):
        ef.Accumulator("mae").update([1], [1]).update([10], quantiles)
    with pytest.raises(BadValueError, match=r"y_pred .*-2\.0.*msle") as caught:
        ef.msle([1], ef.Ensemble([[-5, 1]]))
    assert caught.value.position == 0


@pytest.mark.parametrize(
    ("y_pred", "name", "keyword"),
    [
        (lambda: ef.Quantiles([[1, 2]], [10, 90]), "pinball", "10, 90"),
        (lambda: ef.Quantiles([[1, 2]], [0.1, 0.1]), "pinball", r"0\.1"),
        (
            lambda: ef.Quantiles([[1, 2]], [0.1, 0.5, 0.9]),
            "pinball",
            "2 quantiles .* 3 levels",
        ),
        (lambda: ef.Quantiles({"low": [1]}), "pinball", "numbers"),
        (lambda: ef.Quantiles({0.1: [1], 0.9: [2]}), "coverage_90", r"0\.05.* 0\.1, 0\.9"),
        (lambda: ef.Quantiles({0.1: [1], 0.9: [2]}), "mae", r"0\.5 .* 0\.1, 0\.9"),
        (lambda: ef.Quantiles({0.1: [1], 0.9: [2]}), "wis", "symmetric"),
        (lambda: ef.Quantiles({0.5: [1]}), "crps", "Ensemble"),
        (lambda: ef.Quantiles({0.5: [1]}), "coverage_0.8", "percentage"),
        (lambda: ef.Ensemble([[1]]), "crps_fair", "members"),
        (lambda: ef.Ensemble([[1]]), "spread", "members"),
        (lambda: ef.Ensemble([[1, 2]], axis=0), "crps", r"member 0 .*\(2,\)"),
        (lambda: ef.Ensemble([[2**53 + 1, 1]]), "crps", "float64"),
        (lambda: [1], "coverage_80", "quantiles"),
    ],
)
def test_invalid_forecasts(y_pred, name, keyword):
    with pytest.raises(ValueError, match=keyword):
        ef.evaluate([1], y_pred(), name)


def test_a_file_is_read_in_little_memory(tmp_path, rng):
    members = ef.Ensemble(save_array(tmp_path, rng.random((100_000, 200), np.float32)))
    y = rng.random(100_000)
    expected = ef.crps(y, members, threads=1)
    tracemalloc.start()
    assert ef.crps(y, members) == expected
    assert tracemalloc.get_traced_memory()[1] < 40e6
    tracemalloc.stop()


SUFFIXES = ["-lo-80", "-lo-50", "-median", "-hi-50", "-hi-80"]
WIDE = pl.DataFrame(
    {"unique_id": np.arange(150) // 50, "ds": np.arange(150) % 50, "y": Y, "w": W}
).hstack(pl.DataFrame(X, [f"ets{suffix}" for suffix in SUFFIXES]))
LONG = WIDE.rename(dict(zip(WIDE.columns[4:], map(str, LEVELS), strict=True))).unpivot(
    index=WIDE.columns[:4], variable_name="level", value_name="ets"
)
QUANTILES = ForecastKind("quantiles")


def convert_frame(frame, storage, directory):
    if storage in ("csv", "parquet"):
        getattr(frame, f"write_{storage}")(directory / f"t.{storage}")
        return directory / f"t.{storage}"
    return dd.from_pandas(frame.to_pandas(), 2) if storage == "dask" else frame


@pytest.mark.parametrize("storage", ["polars", "csv", "parquet", "dask"])
@pytest.mark.parametrize(
    ("frame", "y_pred", "options"),
    [
        (WIDE, "ets", {}),
        (WIDE, {"ets": dict(zip(LEVELS[::-1], WIDE.columns[:3:-1], strict=True))}, {}),
        (
            LONG.sample(fraction=1, shuffle=True, seed=0),
            "ets",
            {"quantile": "level", "on": ["unique_id", "ds"]},
        ),
    ],
)
def test_tables(tmp_path, storage, frame, y_pred, options):
    # The series are pooled, so their times repeat.
    options = {"sample_weight": "w", "scale": every_metric.SCALE, "time": False, **options}
    scores = pl.DataFrame(
        ef.evaluate_table(
            convert_frame(frame, storage, tmp_path), "y", y_pred, QUANTILES.names, **options
        )
    )
    assert scores.columns == ["model", "count", "omitted", *QUANTILES.names]
    assert scores.row(0)[:3] == ("ets", 150, 0)
    oracle.assert_accurate(scores, QUANTILES.compute_expected(), group=0)


def test_a_point_column_comes_before_the_median():
    frame = WIDE.with_columns(ets=pl.col("y") + 1)
    assert ef.evaluate_table(frame, "y", "ets", ["mae", "pinball_0.9"]).row(0)[3:] == pytest.approx(
        (1, oracle.of_quantiles(Y, X, LEVELS)["pinball_0.9"])
    )
    assert ef.evaluate_table(WIDE, "y", "ets", "mae")["mae"][0] == pytest.approx(
        abs(Y - X[:, 2]).mean()
    )
    members = ef.evaluate_table(frame, "y", {"all": WIDE.columns[4:], "one": ["ets"]}, "crps")
    assert members["crps"].to_list() == pytest.approx([oracle.of_members(Y, X)["crps"], 1])
    with pytest.raises(ValueError, match=r"coverage_80 .*'w'"):
        ef.evaluate_table(frame, "y", ["ets", "w"], "coverage_80")


def test_a_backtest_equals_utilsforecast():
    history = WIDE.select("unique_id", "ds", "y")
    scored = WIDE.filter(pl.col("ds") >= 40).with_columns(cutoff=39 + pl.col("ds") // 45 * 5)
    scores = ef.evaluate_table(
        scored, "y", "ets", ["spl", "coverage_80"], series="unique_id", train=history
    )
    columns = {"ets": WIDE.columns[4:]}
    spl = losses.scaled_mqloss(scored, columns, np.array(LEVELS), 1, history)["ets"].mean()
    coverage = losses.coverage(scored, ["ets"], 80)["ets"].mean()
    assert scores.row(0)[3:] == pytest.approx((spl, coverage), rel=1e-12)


def test_long_tables_with_models_and_invalid_rows():
    both = pl.concat(
        [
            LONG.with_columns(model=pl.lit("a")),
            LONG.filter(pl.col("level") == "0.5").with_columns(model=pl.lit("b")),
        ]
    )
    options = {"quantile": "level", "series": "unique_id"}
    with pytest.warns(UserWarning, match=r"wis .*'b' .*0\.5$"):
        scores = ef.evaluate_table(both, "y", "ets", "wis", model="model", **options)
    expected = oracle.of_quantiles(Y, X, LEVELS)
    assert scores["wis"].to_list() == pytest.approx([expected["wis"], expected["mae"]])
    for frame, keyword in [
        (LONG[1:], r"0\.1.* 1 of .*150"),
        (pl.concat([LONG, LONG[:1]]), "1 and 751"),
        (LONG.with_columns(pl.col("level").replace("0.5", "50")), r"\b50\b"),
    ]:
        with pytest.raises(ValueError, match=keyword):
            ef.evaluate_table(frame, "y", "ets", "pinball", **options)


def test_a_rare_level_does_not_omit_every_other_forecast():
    frame = pl.concat([LONG, LONG[:1].with_columns(level=pl.lit("0.33"))])
    options = {"quantile": "level", "series": "unique_id", "nan_policy": "omit"}
    with pytest.raises(ValueError, match=r"0\.33.* 1 of 150"):
        ef.evaluate_table(frame, "y", "ets", "coverage_80", **options)
    assert ef.evaluate_table(LONG[1:], "y", "ets", "coverage_80", **options)["omitted"][0] == 1


@pytest.mark.parametrize(
    "values",
    [
        xr.DataArray([[6, 4, 8]], dims=["t", "q"], coords={"q": np.float32([0.5, 0.1, 0.9])}),
        pd.DataFrame({0.5: [6], 0.1: [4], 0.9: [8]}),
        pl.DataFrame({"0.5": [6], "0.1": [4], "0.9": [8]}),
        pl.DataFrame({"0.5": [6], "0.1": [4], "0.9": [8]}).to_arrow(),
    ],
)
def test_labels_that_are_levels_must_agree(values):
    assert ef.evaluate([6], ef.Quantiles(values, [0.5, 0.1, 0.9]), "width_80")["width_80"] == 4
    with pytest.raises(ValueError, match=r"0\.5, 0\.1, 0\.9"):
        ef.evaluate([6], ef.Quantiles(values, [0.1, 0.5, 0.9]), "width_80")


def test_a_wrong_axis_is_named():
    truth = xr.DataArray(Y, dims=["t"])
    for y, members in [(Y, X.T), (truth, xr.DataArray(X.T, dims=["m", "t"]))]:
        with pytest.raises(ValueError, match="axis"):
            ef.crps(y, ef.Ensemble(members, -1))


def test_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("y.npy", Y)
    np.save("x.npy", X.T)
    LONG.write_csv("long.csv")
    WIDE.write_csv("wide.csv")
    levels = ",".join(map(str, LEVELS))
    columns = " ".join(f"--pred {column}" for column in WIDE.columns[4:])
    expected = oracle.of_quantiles(Y, X, LEVELS) | oracle.of_members(Y, X)
    for name, command in [
        ("wis", f"y.npy x.npy --levels {levels} --pred-axis 0"),
        ("crps", "y.npy x.npy --ensemble --pred-axis 0"),
        ("wis", "wide.csv --true y --pred ets"),
        ("wis", f"wide.csv --true y {columns} --levels {levels}"),
        ("crps", f"wide.csv --true y {columns} --ensemble"),
        ("wis", "long.csv --true y --pred ets --quantile level --on unique_id --on ds"),
    ]:
        assert main(["score", *command.split(), "--metrics", name, "--format", "json"]) == 0
        assert json.loads(capsys.readouterr().out)[0][name] == pytest.approx(expected[name])


@pytest.mark.parametrize("order", "CF")
def test_any_number_of_members_is_sorted(rng, order):
    y = rng.integers(0, 50, 21).astype(float)
    for count in [*range(1, 42), 200]:
        x = rng.integers(0, 50, (21, count)).astype(float, order)
        spread = abs(x[:, :, None] - x[:, None]).mean() / 2
        assert ef.crps(y, ef.Ensemble(x)) == pytest.approx(abs(x.T - y).mean() - spread, rel=1e-13)


def test_many_levels_in_long_columns(rng):
    levels, y = np.arange(1, 14) / 16, rng.integers(0, 50, 9001).astype(float)
    x = np.sort(rng.integers(0, 50, (13, y.size)), axis=0).astype(float)
    x[5, 8999] = x[4, 8999] - 1  # at the boundary between two blocks of columns
    with pytest.warns(ef.CrossedQuantilesWarning, match="8,?999"):
        result = ef.evaluate(y, ef.Quantiles(x, levels, axis=0), "pinball")
    errors = (y - x).T
    loss = np.maximum(levels * errors, (levels - 1) * errors).mean()
    assert result["pinball"] == pytest.approx(loss, rel=1e-14)


@pytest.mark.parametrize("rows", [1, 15, 700])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_array_scores_as_its_columns_do(either_path, rng, rows, axis):
    levels, y = [0.9, 0.1, 0.5], rng.normal(size=(rows, 2))
    columns = {level: y + level + rng.normal(0, 0.01, y.shape) for level in levels}
    stacked = np.stack([*columns.values()], axis)
    for metrics, from_array, from_columns in (
        (
            ["wis", "coverage_80", "mae"],
            ef.Quantiles(stacked, levels, axis=axis),
            ef.Quantiles(columns),
        ),
        (
            ["crps", "spread", "mae"],
            ef.Ensemble(stacked, axis),
            ef.Ensemble([*columns.values()], 0),
        ),
    ):
        assert {**ef.evaluate(y, from_array, metrics)} == pytest.approx(
            {**ef.evaluate(y, from_columns, metrics)}
        )
    np.moveaxis(stacked, axis, 0)[2, -1, 1] = np.nan
    with pytest.raises(BadValueError, match=r"level 0\.5") as caught:
        ef.wis(y, ef.Quantiles(stacked, levels, axis=axis))
    assert caught.value.position == 2 * rows - 1
