"""Checkpoints that release 0.2.0 wrote, by data/write_v2.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import errfold as ef
from errfold.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")

COST = ef.Metric("cost", lambda y, p: 3 * max(y - p, 0.0) + max(p - y, 0.0))


def get_path(name):
    return str(Path(__file__).parent / "data" / f"v2-{name}.checkpoint")


@pytest.fixture(params=["update", "merge", "merge in front", "save again"])
def extend(request, tmp_path):
    """Return a function that computes a checkpoint's result before and after one more chunk."""

    def extend_checkpoint(name, y_true, y_pred, metrics=(), **labels):
        loaded = ef.Accumulator.load(get_path(name), metrics=metrics)
        before = loaded.result()
        if request.param == "save again":
            loaded.save(tmp_path / "state")
            loaded = ef.Accumulator.load(tmp_path / "state", metrics=metrics)
        if request.param in ("update", "save again"):
            return before, loaded.update(y_true, y_pred, **labels).result()
        other = ef.Accumulator.load(get_path(name), metrics=metrics)
        other.reset()
        other.update(y_true, y_pred, **labels)
        return before, (loaded + other if request.param == "merge" else other + loaded).result()

    return extend_checkpoint


def assert_values(result, count, expected):
    assert list(result) == list(expected)
    np.testing.assert_array_equal(result.count, count)
    assert not np.any(result.omitted)
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, rtol=1e-14, err_msg=name)


def test_several_models(extend):
    predictions = {"ets": [2, 1], "lgbm": [4, 3]}
    before, after = extend("models", [4, 1], predictions, by={"shop": ["b", "c"]})
    expected = {
        "mae": [[1, 0.5], [3.5, 0.5]],
        "smape": [[50 / 3, 50], [100 / 3, 10 / 3]],
        "max_error": [[2, 1], [4, 1]],
    }
    assert_values(before, [[2, 2], [2, 2]], expected)
    assert before.undefined["smape"].indices.tolist() == [0]
    expected = {
        "mae": [[1, 0.5], [3, 1 / 3], [0, 2]],
        "smape": [[50 / 3, 50], [100 / 3, 20 / 9], [0, 50]],
        "max_error": [[2, 1], [4, 1], [0, 2]],
    }
    assert_values(after, [[2, 2], [3, 3], [1, 1]], expected)
    assert list(after.models) == ["ets", "lgbm"]
    assert after.groups["shop"].tolist() == ["a", "b", "c"]
    assert after.undefined["smape"].count == 1


def test_quantiles(extend):
    before, after = extend("quantiles", [6], ef.Quantiles([[4, 6, 8]], [0.1, 0.5, 0.9]))
    assert_values(before, 2, {"pinball_0.9": 2.3 / 2, "wis": 7.3 / 3, "mae": 3.5})
    assert_values(after, 3, {"pinball_0.9": 2.5 / 3, "wis": 7.7 / 4.5, "mae": 7 / 3})


def test_unknown_levels_are_taken_from_the_next_chunk():
    loaded = ef.Accumulator.load(get_path("quantiles"))
    loaded.update([6], ef.Quantiles([[4, 6, 8]], [0.1, 0.5, 0.9]))
    with pytest.raises(ValueError, match="levels"):
        loaded.update([6], ef.Quantiles([[4, 5, 6, 7, 8]], [0.1, 0.3, 0.5, 0.7, 0.9]))


def test_a_named_grid(extend):
    truth = xr.DataArray([[5], [1]], {"lat": [10, 20]}, ["lat", "time"], attrs={"units": "K"})
    before, after = extend("grid", truth, xr.ones_like(truth))
    assert_values(before, [2, 2], {"bias": [1, 3], "mse": [2, 13]})
    assert_values(after, [3, 3], {"bias": [2, 2], "mse": [20 / 3, 26 / 3]})
    bias = after.to_xarray()["bias"]
    assert (bias["lat"].values.tolist(), bias.attrs["units"]) == ([10, 20], "K")


def test_a_custom_metric(extend):
    before, after = extend("custom", [2], [1], metrics=[COST])
    assert_values(before, 2, {"cost": 5, "mae": 3})
    assert_values(after, 3, {"cost": 13 / 3, "mae": 7 / 3})


def test_a_run_of_the_command_in_python(extend):
    before, after = extend("command", [7], {"p": [3]}, by={"shop": ["2"]})
    assert before.groups["shop"].tolist() == after.groups["shop"].tolist() == ["10", "2"]
    assert_values(before, [[1], [1]], {"mae": [[4], [2]], "mase": [[1], [2]]})
    assert_values(after, [[1], [2]], {"mae": [[4], [3]], "mase": [[1], [3]]})


def test_a_run_of_the_command_merges_with_a_new_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tuesday.csv").write_text("shop,y,p\n2,7,3\n")
    Path("history.csv").write_text("shop,y\n2,0\n2,1\n10,0\n10,4\n")
    options = "--true y --pred p --by shop --metrics mae,mase --train history.csv --save new"
    assert main(["score", "tuesday.csv", *options.split()]) == 0
    capsys.readouterr()
    assert main(["merge", get_path("command"), "new", "--format", "json", "--save", "total"]) == 0
    assert json.loads(capsys.readouterr().out) == [
        {"shop": 2, "model": "p", "count": 2, "omitted": 0, "mae": 3, "mase": 3},
        {"shop": 10, "model": "p", "count": 1, "omitted": 0, "mae": 4, "mase": 1},
    ]
    assert main(["merge", "total", get_path("command")]) == 2
    assert "twice" in capsys.readouterr().err
