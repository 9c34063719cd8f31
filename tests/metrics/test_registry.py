"""Every metric through every path. A new entry in the registry needs no new test."""

import json
import pickle

import dask.array as da
import every_metric
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from every_metric import ALL, BLEND, COST, OPTIONS, assert_exact_scores, compute_expected

import errfold as ef
from errfold.cli import main
from errfold.metrics.plan import build_plan
from errfold.metrics.registry import DEFINITIONS, get_metadata, list_summed_names

Y, P, W = every_metric.generate_pairs(np.random.default_rng(3), 600)
HALVES = np.s_[:300], np.s_[300:]
EVEN_AND_ODD = np.s_[::2], np.s_[1::2]


def score(y=Y, p=P, w=W, **options):
    return ef.evaluate(y, p, ALL, sample_weight=w, **OPTIONS, **options)


def score_files(directory):
    for name, values in zip("ypw", (Y, P, W), strict=True):
        np.save(directory / f"{name}.npy", values)
    return score(*(directory / f"{name}.npy" for name in "ypw"))


def score_chunks(directory):
    first, later = (
        ef.Accumulator(order, **OPTIONS).update(Y[part], P[part], sample_weight=W[part])
        for order, part in zip((ALL, ALL[::-1]), HALVES, strict=True)
    )
    first.save(directory / "saved")
    first = ef.Accumulator.load(directory / "saved", metrics=[COST, BLEND])
    return (first + pickle.loads(pickle.dumps(later))).result()


def score_table(_):
    frame = pd.DataFrame({"y": Y, "p": P, "w": W})
    return ef.evaluate_table(frame, "y", "p", ALL, sample_weight="w", **OPTIONS).iloc[0]


def score_arrow_columns(_):
    y, p = (pa.array(values, from_pandas=True) for values in (Y, P))
    return score(pa.chunked_array([y[:77], y[77:]]), pa.chunked_array([p[:301], p[301:]]))


POOLED = {
    "arrays": lambda _: score(),
    "masked": lambda _: score(np.ma.masked_invalid(Y)),
    "files": score_files,
    "chunks": score_chunks,
    "dask": lambda _: score(da.from_array(Y, 170)),
    "table": score_table,
    "arrow": score_arrow_columns,
}
SPLIT = {
    "runs": (lambda: score(by=np.arange(600) // 300), HALVES),
    "scattered": (lambda: score(by=np.arange(600) % 2), EVEN_AND_ODD),
    "rows": (lambda: score(*(values.reshape(2, -1) for values in (Y, P, W)), axis=1), HALVES),
    "columns": (
        lambda: score(*(values.reshape(-1, 2) for values in (Y, P, W)), axis=0),
        EVEN_AND_ODD,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", POOLED)
def test_pooled(path, tmp_path, either_path):
    assert_exact_scores(POOLED[path](tmp_path), (), Y, P, W)


@pytest.mark.slow
@pytest.mark.parametrize("path", SPLIT)
def test_split(path, either_path):
    call, parts = SPLIT[path]
    result = call()
    for group, part in enumerate(parts):
        assert_exact_scores(result, group, Y[part], P[part], W[part])


def test_undefined_and_underflowed_scores_among_many_groups():
    y, p = np.ones((10_000, 2)), np.zeros((10_000, 2))
    y[5], y[9_000] = 0, 1e-170
    with pytest.warns(ef.UndefinedMetricWarning, match="wape is undefined for 1 .*underflow"):
        result = ef.evaluate(y, p, ["wape", "rmse"], by=np.arange(10_000)[:, None])
    assert [np.flatnonzero(np.isnan(values)).tolist() for values in result.values()] == [
        [5],
        [9_000],
    ]
    y[5] = 1
    with pytest.warns(ef.UndefinedMetricWarning, match="underflow"):
        assert np.isnan(ef.rmse(y, p, by=np.arange(10_000)[:, None])).sum() == 1


def test_series():
    result = score(series=np.arange(600) % 2)
    mean_weights = [W[part][~np.isnan(Y + P)[part]].mean() for part in EVEN_AND_ODD]
    parts = [compute_expected(Y[part], P[part], W[part]) for part in EVEN_AND_ODD]
    for name, value in result.items():
        weights = None if name in every_metric.UNWEIGHTED else mean_weights
        assert value == pytest.approx(np.average([part[name] for part in parts], weights=weights))


def test_several_models(either_path):
    result = score(p={"a": P, "b": 2 * P})
    assert_exact_scores(result, 0, Y, P, W)
    assert_exact_scores(result, 1, Y, 2 * P, W)


@pytest.mark.slow
def test_the_fast_path_and_the_command_line(tmp_path, capsys):
    names = [name for name in ALL if isinstance(name, str) and not build_plan(name).scaled]
    pd.DataFrame({"y": Y, "p": P, "w": W}).to_parquet(tmp_path / "t.parquet")
    flags = "--true y --pred p --sample-weight w --nan-policy omit --format json --metrics"
    listed = ",".join([*names, "every_metric:COST"])
    assert main(["score", str(tmp_path / "t.parquet"), *flags.split(), listed]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    fast_result = ef.evaluate(Y, P, [*names, COST], sample_weight=W, nan_policy="omit")
    for name, value in fast_result.items():
        assert (value, row[name]) == (
            pytest.approx(compute_expected(Y, P, W)[name], rel=1e-12),
        ) * 2


def test_the_same_bits_on_any_number_of_threads(tiny_chunks):
    for options in ({}, {"by": np.arange(600) % 7}):
        assert score(threads=1, **options) == score(threads=3, **options)


def test_a_missing_value_propagates_through_every_metric():
    options = {**OPTIONS, "nan_policy": "propagate"}
    metrics = ["mae", "huber_1", "pinball_0.5", ef.Metric("hit", lambda y, p: y > p)]
    result = ef.evaluate([1.0, 2.0, 3.0], [1.0, np.nan, 2.0], metrics, by=[0, 0, 1], **options)
    assert np.isnan([*result.values()]).tolist() == [[True, False]] * 4


def test_each_entry_with_a_summary_is_a_function():
    for name, definition in DEFINITIONS.items():
        assert (name in ef.__all__) == bool(definition.summary)
    assert ef.evaluate([1, 4], [2, 2], [ef.mae, ef.medae]) == {"mae": 1.5, "medae": 1.5}


def test_each_metric_scales_as_its_unit_says():
    small, large = score(), score(4 * Y, 4 * P)
    units = {
        name: metadata.unit for name in small if (metadata := get_metadata(name)) and metadata.unit
    }
    assert {"mse", "wape", "pinball_0.9"} <= units.keys()
    for name, unit in units.items():
        assert large[name] == pytest.approx(small[name] * {"%": 1, "data": 4, "data^2": 16}[unit])


def test_terms_of_one_name_are_the_same_term():
    """They share a slot, so a new term must not take the name of another."""
    names = [*list_summed_names(), *every_metric.OF_DISTRIBUTIONS]
    code_by_name = {}
    for name in names:
        for term in build_plan(name).layout.terms:
            code = getattr(getattr(term, "function", None), "__code__", None)
            assert code_by_name.setdefault(term.name, code) is code, (name, term.name)
    assert len(code_by_name) > 30
