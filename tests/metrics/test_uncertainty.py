"""Intervals, skill and paired tests."""

import json

import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import signal, stats

import errfold as ef
from errfold.cli import main
from errfold.errors import InputError

COMPARISON_OPTIONS = {"confidence": 0.9, "baseline": "old"}
NAMES = ["mae", "rmse", "r2", "wape"]


@pytest.fixture
def frame(rng):
    ids = np.repeat(np.arange(20), rng.integers(3, 30, 20))
    y = rng.normal(10, 3, ids.size)
    columns = {"id": ids, "store": ids % 2, "y": y, "w": rng.random(y.size)}
    return pd.DataFrame(columns).assign(
        old=y + rng.normal(size=y.size), new=y + rng.normal(0, 0.9, y.size)
    )


def score(frame, metrics=NAMES, **options):
    return ef.evaluate(
        frame.y, {"old": frame.old, "new": frame.new}, metrics, **COMPARISON_OPTIONS | options
    )


def compute_reference_jackknife(frame, clusters, name):
    """Return the jackknife's columns for the new model, by scoring again without each cluster."""

    def compute_statistics(rows):
        old, new = (oracle.metrics(rows.y, rows[model], rows.w)[name] for model in ("old", "new"))
        best = name == "r2"
        return new, new - old, 1 - abs(new - best) / abs(old - best)

    distinct, (value, difference, skill) = np.unique(clusters), compute_statistics(frame)
    replicates = np.array([compute_statistics(frame[clusters != cluster]) for cluster in distinct])
    errors = np.sqrt((len(distinct) - 1) * replicates.var(axis=0))
    margins = stats.t.ppf(0.95, len(distinct) - 1) * errors
    p = 2 * stats.t.sf(abs(difference) / errors[1], len(distinct) - 1)
    return [
        value,
        value - margins[0],
        value + margins[0],
        skill,
        skill - margins[2],
        skill + margins[2],
        p,
    ]


def label_blocks(count):
    return np.arange(count) * min(32, int(count**0.5)) // count


def get_new_model_columns(result, name, *group):
    return [np.asarray(result[key])[(*group, 1)] for key in result if key.startswith(name)]


def test_the_columns(frame):
    result = score(frame, ["mae", "bias"])
    suffixes = ["", "_low", "_high", "_skill", "_skill_low", "_skill_high", "_p"]
    assert [*result] == [f"mae{suffix}" for suffix in suffixes] + [
        "bias",
        "bias_low",
        "bias_high",
        "bias_p",
    ]
    assert (result["mae_skill"][0], result["mae_skill_high"][0]) == (0, 0)
    assert np.isnan(result["mae_p"][0])
    assert [*score(frame, "mae", confidence=None)] == ["mae", "mae_skill", "mae_p"]
    alone = ef.evaluate(frame.y, frame.new, "mae", confidence=0.9)
    assert list(alone.values()) == pytest.approx(get_new_model_columns(result, "mae")[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rmse", "r2", "wape"])
def test_clusters_of_rows_and_of_series(frame, name, either_path):
    frame, weights = frame[:120], {"sample_weight": frame.w[:120]}
    assert get_new_model_columns(score(frame, name, **weights), name) == pytest.approx(
        compute_reference_jackknife(frame, label_blocks(120), name), rel=1e-9
    )
    pooled = score(frame, f"pooled_{name}", series=frame.id, **weights)
    assert get_new_model_columns(pooled, "pooled") == pytest.approx(
        compute_reference_jackknife(frame, frame.id, name), rel=1e-9
    )
    odd = frame[frame.store == 1]
    grouped = score(frame, name, by=frame.store, **weights)
    assert get_new_model_columns(grouped, name, 1) == pytest.approx(
        compute_reference_jackknife(odd, label_blocks(len(odd)), name), rel=1e-9
    )


@pytest.mark.parametrize("rows", [400, 60_000])
@pytest.mark.parametrize("name", ["mae", "medae"])
def test_series_give_the_paired_t_test(rng, rows, name):
    ids, y = np.sort(rng.integers(0, rows // 10, rows)), rng.normal(size=rows)
    models = {"old": rng.normal(size=rows), "new": rng.normal(0, 0.98, rows)}
    old, new = ef.evaluate(y, models, name, by=ids)[name].T
    result = ef.evaluate(y, models, name, series=ids, **COMPARISON_OPTIONS)
    assert result[f"{name}_p"][1] == pytest.approx(stats.ttest_rel(new, old).pvalue, rel=1e-9)
    assert get_new_model_columns(result, name)[1:3] == pytest.approx(
        stats.ttest_1samp(new, 0).confidence_interval(0.9)
    )


@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize(("name", "power"), [("mae", 1), ("mse", 2)])
def test_a_horizon_gives_the_diebold_mariano_test(frame, name, power, horizon):
    differences = abs(frame.y - frame.new) ** power - abs(frame.y - frame.old) ** power
    expected = pytest.approx(oracle.diebold_mariano(differences.tolist(), horizon), rel=1e-9)
    assert score(frame, name, horizon=horizon)[f"{name}_p"][1] == expected
    shuffled = frame.assign(ds=np.arange(len(frame)).astype(str)).sample(frac=1, random_state=0)
    for table in (frame, shuffled):
        scores = ef.evaluate_table(
            table, "y", ["old", "new"], name, horizon=horizon, **COMPARISON_OPTIONS
        )
        assert scores[f"{name}_p"][1] == expected


@pytest.mark.parametrize("labels", [{}, {"series": np.arange(400) // 20}])
def test_a_cluster_with_nearly_all_the_error(rng, labels):
    y = np.zeros(400)
    old, new = rng.random((2, 400))
    old[:20], new[:20] = 1e30 * old[:20], 5e29 * old[:20]
    frame = pd.DataFrame({"y": y, "old": old, "new": new, "w": 1.0})
    assert get_new_model_columns(score(frame, "mae", **labels), "mae") == pytest.approx(
        compute_reference_jackknife(frame, label_blocks(400), "mae"), rel=1e-9
    )


def convert_frame(frame, storage, directory):
    if storage in ("csv", "parquet"):
        getattr(frame, f"to_{storage}")(directory / f"t.{storage}")
        return directory / f"t.{storage}"
    converted = {
        "stream": lambda: pa.table(frame).to_reader(50),
        "dask": lambda: dd.from_pandas(frame, 3),
    }
    return converted.get(storage, lambda: frame)()


@pytest.mark.parametrize("storage", ["pandas", "csv", "parquet", "stream", "dask"])
@pytest.mark.parametrize(
    "split", [{}, {"by": "store"}, {"series": "id"}, {"by": "store", "series": "id"}]
)
def test_tables_and_dask_agree_with_arrays(frame, storage, split, tmp_path):
    expected = score(frame, **{role: frame[name] for role, name in split.items()})
    scores = ef.evaluate_table(
        convert_frame(frame, storage, tmp_path),
        "y",
        ["old", "new"],
        NAMES,
        **split,
        **COMPARISON_OPTIONS,
    )
    results = [{name: np.asarray(scores[name]) for name in expected}]
    if storage == "dask":
        lazy = {name: da.from_array(column.to_numpy(), 100) for name, column in frame.items()}
        labels = {role: lazy[name] for role, name in split.items()}
        results.append(
            ef.evaluate(
                lazy["y"],
                {m: lazy[m] for m in ("old", "new")},
                NAMES,
                **labels,
                **COMPARISON_OPTIONS,
            )
        )
    for result in results:
        for name, values in expected.items():
            np.testing.assert_allclose(result[name].ravel(), values.ravel(), rtol=1e-9)


def test_rows_of_one_time_share_a_cluster(frame, rng):
    frame = frame[:200].assign(
        date=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(200) // 4, "D")
    )
    days = (frame.date - frame.date.min()).dt.days.to_numpy()
    expected = pytest.approx(
        compute_reference_jackknife(frame, label_blocks(50)[days], "rmse"), rel=1e-9
    )
    options = {"metrics": "rmse", "sample_weight": "w", **COMPARISON_OPTIONS}
    assert (
        get_new_model_columns(ef.evaluate_table(frame, "y", ["old", "new"], **options), "rmse")
        == expected
    )
    grid = frame.sort_values("date")
    y, old, new, w = (grid[name].to_numpy().reshape(50, 4) for name in ("y", "old", "new", "w"))
    assert (
        get_new_model_columns(
            ef.evaluate(y, {"old": old, "new": new}, **options | {"sample_weight": w}), "rmse"
        )
        == expected
    )


def test_a_series_with_all_its_cutoffs_is_one_cluster(rng):
    history = pl.DataFrame(
        {"id": np.arange(200) // 20, "ds": np.arange(200) % 20, "y": rng.random(200)}
    )
    cv = history.filter(pl.col("ds") >= 14).with_columns(
        cutoff=13 + pl.col("ds") // 17 * 3, old=0.1, new=0.5
    )
    arguments, options = (cv, "y", ["old", "new"], "mase"), {"series": "id", "train": history}
    series_scores = (
        ef.evaluate_table(*arguments, by="id", **options)["mase"].to_numpy().reshape(-1, 2)
    )
    # Two cutoffs are too few to cluster by.
    scores = ef.evaluate_table(*arguments, **options, **COMPARISON_OPTIONS)
    assert scores["mase_p"][1] == pytest.approx(stats.ttest_rel(*series_scores.T).pvalue, rel=1e-9)


def test_accumulators_and_axes(frame):
    def accumulate(**labels):
        accumulator = ef.Accumulator(NAMES)
        for part in (frame[:99], frame[99:]):
            label_arrays = {role: part[name] for role, name in labels.items()}
            accumulator.update(part.y, {"old": part.old, "new": part.new}, **label_arrays)
        return accumulator

    result, expected = (
        accumulate(series="id").result(**COMPARISON_OPTIONS),
        score(frame, series=frame.id),
    )
    np.testing.assert_allclose([*result.values()], [*expected.values()], rtol=1e-9)
    assert [*accumulate().result(baseline="old")][:3] == ["mae", "mae_skill", "rmse"]
    with pytest.raises(InputError) as caught:
        accumulate().result(confidence=0.9)
    assert "series" in caught.value.parameters
    by_column = ef.evaluate([[4, 2]], {"old": 0, "new": 1}, "medae", axis=0, baseline="old")
    assert by_column["medae_skill"].tolist() == [[0, 0.25], [0, 0.5]]


def test_a_custom_metric(frame):
    hits = ef.Metric("hits", lambda y, p: abs(y - p) < 1, best=1)
    result = score(frame, [hits], series=frame.id)
    old, new = result["hits"]
    assert result["hits_skill"][1] == pytest.approx(1 - (1 - new) / (1 - old))
    assert 0 < result["hits_p"][1] < 1


def test_too_few_clusters_or_no_variance(frame):
    with pytest.warns(ef.UndefinedMetricWarning, match="mae_p .*too few"):
        assert np.isnan(score(frame[:3], "mae")["mae_low"]).all()
    with pytest.warns(ef.UndefinedMetricWarning, match="mae_p .*not positive"):
        assert np.isnan(score(frame.assign(new=frame.old), "mae")["mae_p"]).all()
    with pytest.warns(ef.UndefinedMetricWarning, match="not positive"):  # only rounding varies
        assert np.isnan(score(frame.assign(y=0.0, old=0.1, new=0.3), "mae")["mae_p"]).all()
    with pytest.warns(ef.UndefinedMetricWarning, match="baseline is perfect"):
        assert np.isnan(score(frame.assign(old=frame.y), "mae")["mae_skill"][1])


@pytest.mark.parametrize(
    ("options", "parameters", "keyword"),
    [
        ({"baseline": "olde"}, {"baseline"}, "'olde'.*'old'"),
        ({"confidence": 95}, {"confidence"}, "95"),
        ({"metrics": "medae"}, {"series"}, "medae"),
        ({"metrics": "max_error"}, {"series"}, "max_error"),
        ({"metrics": "wrmse_closest"}, set(), "wrmse_closest"),
        ({"axis": 0}, {"axis"}, "skill"),
        ({"horizon": 0}, {"horizon"}, "1"),
        ({"horizon": 2, "series": 1}, {"horizon", "series"}, "cluster"),
        (
            {"horizon": 2, "confidence": None, "baseline": None},
            {"horizon", "confidence", "baseline"},
            None,
        ),
    ],
)
def test_invalid_options(frame, options, parameters, keyword):
    with pytest.raises(InputError, match=keyword) as caught:
        score(frame, **options)
    assert parameters <= set(caught.value.parameters)


def generate_errors(kind, rng, shape):
    noise = rng.normal(size=shape)
    if kind == "AR(1)":
        noise[:, 0] /= (1 - 0.7**2) ** 0.5
        noise = signal.lfilter([(1 - 0.7**2) ** 0.5], [1, -0.7], noise)
    return noise


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["independent", "AR(1)", "panel"])
def test_false_positive_rate_and_coverage(kind):
    """Each group is one simulated data set, in which the two models are equally good."""
    rng, trials, rows = np.random.default_rng(11), 1500, 3000 if kind == "panel" else 1000
    y = rng.normal(10, 3, (trials, rows))
    old, new = (y + generate_errors(kind, rng, y.shape) for _ in range(2))
    labels, metrics = {"by": np.repeat(np.arange(trials), rows)}, NAMES
    if kind == "panel":  # about 200 ragged series, each with a different bias
        ids = np.cumsum(rng.random(y.size) < 1 / 15)
        old, new = (
            (y + (model - y) * 0.8).ravel() + rng.normal(0, 0.6, ids[-1] + 1)[ids]
            for model in (old, new)
        )
        labels["series"], metrics = ids, ["mae", *(f"pooled_{name}" for name in NAMES)]
    models = {"old": old.ravel(), "new": new.ravel()}
    result = ef.evaluate(y.ravel(), models, metrics, **labels, confidence=0.95, baseline="old")
    mae = (2 / np.pi) ** 0.5
    for name in metrics:
        truth = {"mae": mae, "rmse": 1, "r2": 8 / 9, "wape": 10 * mae}[name.removeprefix("pooled_")]
        assert 0.03 <= (result[f"{name}_p"][:, 1] < 0.05).mean() <= 0.08, name
        assert (
            0.92
            <= ((result[f"{name}_low"] < truth) & (truth < result[f"{name}_high"])).mean()
            <= 0.97
        ), name


def test_printing_and_plotting(frame):
    lines = str(score(frame, ["mae", "bias"])).splitlines()
    header = "metric model count omitted value low high skill skill_low skill_high p"
    assert (lines[0].split(), len(lines), max(map(len, lines)) < 110) == (header.split(), 5, True)
    for by in (None, frame.store, frame.store.astype(str)):
        (axes,) = ef.plot(score(frame, "mae", by=by)).axes
        assert axes.collections  # the error bars, or the bands


def test_requirements_on_comparison_columns(frame, tmp_path, capsys):
    frame.assign(good=frame.y + (frame.new - frame.y) / 4).to_csv(tmp_path / "t.csv")
    flags = "--true y --series id --baseline old --confidence 0.95 --metrics rmse --format json"
    command = ["score", str(tmp_path / "t.csv"), *flags.split(), "--pred", "old"]
    gate = ["--require", "mae_skill_low>0.4", "--require", "mae_p<0.001"]
    assert main([*command, "--pred", "good", *gate]) == 0
    assert [row["mae_p"] is None for row in json.loads(capsys.readouterr().out)] == [True, False]
    assert main([*command, "--pred", "new", *gate]) == 1
    assert "model='new'" in capsys.readouterr().err
    assert main([*command, *gate]) == 2
    assert "would check nothing" in capsys.readouterr().err


def test_time_column_selection():
    errors = np.random.default_rng(0).normal(size=(2, 40, 1)) + np.linspace(0, 1, 10)
    frame = pd.DataFrame({"y": 0.0, "a": errors[0].ravel(), "b": errors[1].ravel()})
    weeks, launches = np.repeat(range(40), 10), np.tile(pd.date_range("2020", periods=10), 40)

    def compute_p_value(columns, **options):
        table = frame.assign(**columns)
        scores = ef.evaluate_table(
            table, "y", ["a", "b"], "mae", baseline="a", horizon=1, **options
        )
        return scores["mae_p"][1]

    expected = stats.ttest_rel(*abs(errors).mean(axis=2)).pvalue
    assert compute_p_value({"week": weeks, "launch": launches}, time="week") == pytest.approx(
        expected
    )
    assert compute_p_value({"cutoff": weeks}) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"'created', 'launch'.*time="):
        compute_p_value({"created": launches, "launch": launches})
    with pytest.raises(ValueError, match="'ds'"):
        compute_p_value({"ds": pd.Series(launches).mask(frame.index == 5)})
