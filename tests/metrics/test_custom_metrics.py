"""Custom metrics."""

import collections
import dataclasses
import enum
import functools
import json
import math
import pickle
import types
import zipfile

import dask.array as da
import numba
import numpy as np
import pytest
from distributed import Client
from sklearn import linear_model, metrics, model_selection

import errfold as ef
from errfold.cli import main
from errfold.errors import BadValueError, InputError

Y, P = [10, 4], [8, 5]
COST = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
FILL_RATE = ef.Metric(
    "fill_rate", min, lambda y, p: y, finish=lambda supplied, demanded: supplied / demanded, best=1
)
RATE = 3
SETTINGS = {"name": "x", "cap": None, "rates": {"short": 3}, "tiers": [1, 3]}


def compute_shortfall(y, p, *, rate=3):
    return rate * max(y - p, 0)


def test_the_worked_example(either_path):
    assert ef.evaluate(Y, P, ["mae", COST, FILL_RATE]) == {
        "mae": 1.5,
        "cost": 3.5,
        "fill_rate": 12 / 14,
    }
    assert COST(Y, P, sample_weight=[1, 4]) == 2
    assert COST(Y, P, by=["a", "b"]).tolist() == [6, 1]


def test_pooled():
    result = ef.evaluate(Y, P, [FILL_RATE, "pooled_fill_rate"], series=[0, 1])
    assert result == {"fill_rate": 0.9, "pooled_fill_rate": 12 / 14}
    assert FILL_RATE.pooled(Y, P, series=[0, 1]) == 12 / 14


@pytest.mark.slow
def test_constants_are_read_when_the_metric_is_created(monkeypatch):
    config, prices, table = types.ModuleType("config"), {"short": 3}, np.array([0.0, 3.0])
    config.RATE, local, tiers = 3, 3, [1, 3]
    settings = dataclasses.make_dataclass("Settings", ["rate"])(3)

    def indirect(error):
        return local * max(error, 0)

    terms = [
        lambda y, p: RATE * max(y - p, 0),
        lambda y, p: indirect(y - p),
        lambda y, p: config.RATE * settings.rate * np.clip(y - p, 0, 99) / 3,
        lambda y, p: np.where(y > p, prices["short"] * (y - p), 0),
        lambda y, p: table[int(y > p)] * (y - p) * tiers[1] / 3,
        lambda y, p, rate=local: compute_shortfall(y, p, rate=rate),
        functools.partial(compute_shortfall, rate=local),
        numba.njit(lambda y, p: RATE * max(y - p, 0)),
    ]
    custom_metrics = [ef.Metric(f"m{index}", term) for index, term in enumerate(terms)]
    custom_metrics.append(
        ef.Metric("finished", lambda y, p: max(y - p, 0), finish=lambda m: m * prices["short"])
    )
    monkeypatch.setitem(globals(), "RATE", 5)
    config.RATE = settings.rate = local = prices["short"] = table[1] = tiers[1] = 5
    assert list(ef.evaluate(Y, P, custom_metrics).values()) == [3] * 9
    assert [ef.Metric("m", term)(Y, P) for term in terms[:2]] == [5, 5]


@dataclasses.dataclass
class Prices:
    rate: float

    def compute_shortfall(self, y, p):
        return max(y - p, 0)

    def __call__(self, y, p):
        return self.rate * self.compute_shortfall(y, p)

    def apply_rate(self, mean):
        return self.rate * mean


def compute_cost(y, p, prices):
    return prices.rate * max(y - p, 0)


def test_objects_and_settings():
    prices, named = Prices(3), collections.namedtuple("Named", "rate")(3)
    level = enum.IntEnum("Level", {"HIGH": 3})
    terms = [
        prices,
        prices.__call__,
        lambda y, p: compute_cost(y, p, prices),
        lambda y, p: compute_cost(y, p, named),
        lambda y, p: level.HIGH * max(y - p, 0),
        lambda y, p: SETTINGS["rates"]["short"] * SETTINGS["tiers"][0] * max(y - p, 0),
        functools.partial(lambda rate, y, p: rate * max(y - p, 0), 3),
    ]
    custom_metrics = [ef.Metric(f"m{index}", term) for index, term in enumerate(terms)]
    for index, finish in enumerate([prices.apply_rate, lambda mean: prices.rate * mean]):
        custom_metrics.append(ef.Metric(f"f{index}", prices.compute_shortfall, finish=finish))
    prices.rate = 5
    assert list(ef.evaluate(Y, P, pickle.loads(pickle.dumps(custom_metrics))).values()) == [3] * 9
    with pytest.raises(ValueError, match="'f0'"):
        ef.Accumulator(custom_metrics[-2]) + ef.Accumulator(
            ef.Metric("f0", prices.compute_shortfall, finish=prices.apply_rate)
        )


@pytest.mark.parametrize(
    "term",
    [
        lambda y, p: (round(y * 100) - int(p * 100)) ** 4,
        lambda y, p: 2 ** -int(y / p) + math.ceil(-y / p) + math.floor(y / p) + round(y / p, 1),
    ],
)
def test_integer_conversions_match_python(term):
    assert ef.Metric("m", term)([5e7], [1.2e7]) == pytest.approx(term(5e7, 1.2e7), rel=1e-15)


def test_rounding_hides_no_infinity():
    with pytest.raises(BadValueError, match="'trucks' is inf"):
        ef.Metric("trucks", lambda y, p: math.ceil(y / p))([5], [0])


@pytest.mark.slow
def test_another_process_never_runs_stale_code(python, tmp_path):
    script = (
        "import errfold, losses; print(errfold.Metric('m', lambda y, p: losses.f(y))([2], [0]))"
    )
    for body, value in [("RATE * y", 6), ("RATE + y", 5)]:
        (tmp_path / "losses.py").write_text(f"RATE = 3\ndef f(y): return {body}  # {'.' * value}")
        assert float(python(script)) == value


def recursive(y, p):
    return recursive(p, y) if y < p else y - p


@pytest.mark.parametrize(
    ("term", "keyword"),
    [
        (lambda y, p: y - undefined_name, "undefined_name"),  # noqa: F821
        (lambda y, p: json.dumps(y), "cannot be compiled"),
        (lambda y, p: "big", "mul"),
        (lambda y: y, "argument"),
        (lambda y, p: y.mean(), "mean"),
        (recursive, "calls itself"),
        (lambda y, p: np.sqrt(np.mean((y - p) ** 2)), "np.mean"),
        (lambda y, p: SETTINGS["name"], "fixed text key"),
    ],
)
def test_a_term_that_does_not_compile(term, keyword):
    with pytest.raises(InputError, match=keyword) as caught:
        ef.Metric("invalid", term)
    assert "'invalid'" in str(caught.value)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda: ef.Metric("m"), "term"),
        (lambda: ef.Metric("m", min, max), "finish="),
        (lambda: ef.Metric("m", min, finish=lambda a, b: a), "finish"),
        (lambda: ef.Metric(min, max), "name"),
        (lambda: ef.Metric("m", 3), "function"),
        (lambda: ef.Metric("count", min), "'count'"),
        (lambda: ef.evaluate(Y, P, compute_shortfall), "errfold.Metric"),
        (lambda: ef.evaluate(Y, P, [COST, ef.Metric("cost", min)]), "'cost'"),
        (lambda: ef.evaluate(Y, P, ["mae", ef.Metric("mae", min)]), "'mae'"),
        (lambda: ef.Accumulator(COST) + ef.Accumulator(ef.Metric("cost", min)), "'cost'"),
    ],
)
def test_invalid_definitions(call, keyword):
    with pytest.raises((ValueError, TypeError), match=keyword):
        call()


def test_a_term_that_is_not_finite(either_path):
    ratio, y, p = ef.Metric("ratio", lambda y, p: y / p), np.ones(300), np.ones(300)
    p[[140, 250]] = 0
    for options in ({}, {"by": np.arange(300) % 9}):
        with pytest.raises(BadValueError, match=r"y_pred .*0\.0.*'ratio' is inf") as caught:
            ratio(y, p, **options)
        assert caught.value.position == 140
    assert ratio(y, p, nan_policy="propagate") == math.inf
    y[[140, 250]] = np.nan
    assert ratio(y, p, nan_policy="omit") == 1


def test_a_table_is_never_read_past_its_end(either_path):
    prices = np.array([1.0, 2.0])
    priced = ef.Metric("priced", lambda y, p: prices[int(y)])
    assert priced([0, 1, np.nan], 0, nan_policy="omit") == 1.5
    with pytest.raises(BadValueError, match=r"'priced' raises IndexError") as caught:
        priced([0, 7, 1], 0)
    assert caught.value.position == 1
    with pytest.raises(BadValueError, match=r"y_true .*missing"):
        priced([0, np.nan], 0)


@pytest.mark.parametrize(
    "finish",
    [
        lambda a, b: a / b,
        lambda a, b: math.sqrt(a / b) ** 2,
        lambda a, b: a / np.max([b, 0]),  # on whole arrays, this would take the wrong maximum
        lambda a, b: a / b if b else math.nan,
    ],
)
def test_finish_is_a_function_of_one_group(finish):
    fraction, y = ef.Metric("fraction", min, lambda y, p: y, finish=finish), np.arange(200.0)
    with pytest.warns(ef.UndefinedMetricWarning, match=r"fraction .* 1 of 200"):
        values = fraction(y, 0.5, by=y)
    np.testing.assert_allclose(values, np.r_[np.nan, 0.5 / y[1:]])


def test_as_a_scorer(rng):
    x = rng.random((40, 1))
    y, model = x[:, 0] + rng.random(40), linear_model.LinearRegression()
    plain = metrics.make_scorer(lambda y, p: np.maximum(3 * (y - p), p - y).mean())
    scorer = pickle.loads(pickle.dumps(metrics.make_scorer(COST)))
    scores = [model_selection.cross_val_score(model, x, y, scoring=s) for s in (scorer, plain)]
    np.testing.assert_allclose(*scores)
    assert "cost" in repr(scorer)


@pytest.mark.slow
def test_on_dask_workers():
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None):
        assert FILL_RATE(da.from_array(np.array(Y), 1), P) == 12 / 14


def test_a_checkpoint_binds_the_metric_again(tmp_path):
    path = tmp_path / "saved"
    ef.Accumulator(["mae", COST, "pooled_cost"]).update(Y[:1], P[:1]).save(path)
    same = ef.Metric("cost", lambda true, p: 3 * (true - p) if true > p else p - true)
    resumed = ef.Accumulator.load(path, metrics=[same]).update(Y[1:], P[1:])
    assert resumed.result() == {"mae": 1.5, "cost": 3.5, "pooled_cost": 3.5}
    with pytest.raises(ValueError, match="'cost'"):
        ef.Accumulator.load(path)
    different = ef.Metric("cost", lambda y, p: 4 * (y - p) if y > p else p - y)
    with pytest.raises(ValueError, match=r"different .*'cost'"):
        ef.Accumulator.load(path, metrics=different)

    # Another Python version compiles the same source to different bytecode.
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "moved", "w") as new:
        header = json.loads(old.read("header.json"))
        for identity in header["own_metrics"].values():
            identity.update(python="3.0.0", code="other")
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    assert ef.Accumulator.load(tmp_path / "moved", metrics=same).result()["cost"] == 6
    with pytest.raises(ValueError, match=r"different .*'cost'"):
        ef.Accumulator.load(tmp_path / "moved", metrics=different)


def test_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    (tmp_path / "shop.py").write_text("import errfold\nlow = errfold.Metric('low', min)\nrate = 3")
    (tmp_path / "t.csv").write_text("y,p\n10,8\n4,5\n")
    command = "score t.csv --true y --pred p --format csv --metrics".split()
    assert main([*command, "mae,shop:low", "--require", "low<6"]) == 1
    assert capsys.readouterr().out.split() == ["model,count,omitted,mae,low", "p,2,0,1.5,6.0"]
    for reference, keyword in [("shop:rate", "errfold.Metric"), ("shop:x", "import")]:
        assert main([*command, reference]) == 2
        assert keyword in capsys.readouterr().err


def _divide_or_zero(a, b):
    try:
        return a / b
    except ZeroDivisionError:
        return 0.0


def _add_in_place(a, b):
    total = a
    total += b
    return total - a


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda a, b: (a > 2) + (b < 0.5), 2),
        (lambda a, b: (10 * (a > 2)) ** 20, 1e20),
        (lambda a, b: a if b else -a, -5),
        (lambda a, b: np.minimum(a / b, 1), np.nan),
        (lambda a, b: 1 / (1 + a / b), np.nan),
        (lambda a, b: np.mean([a, b]), 2.5),
        (lambda a, b: np.float64(2) * np.sqrt(a - 1), 4),
        (_divide_or_zero, 0),
        (_add_in_place, 0),
    ],
)
@pytest.mark.parametrize("group_count", [10, 1000])
def test_finish_does_not_depend_on_the_group_count(finish, expected, group_count):
    y, p = np.ones(group_count), np.ones(group_count)
    y[7], p[7] = 5, 0
    metric = ef.Metric("custom", lambda y, p: y, lambda y, p: p, finish=finish)
    values = metric(y, p, by=np.arange(group_count))
    np.testing.assert_equal(values[[7, 8]], [expected, finish(1.0, 1.0)])


def test_a_logarithm_may_have_a_base():
    doublings = ef.Metric("doublings", lambda y, p: abs(math.log(y / p, 2)))
    assert doublings([8, 1], [1, 4]) == pytest.approx(2.5, rel=1e-14)


def test_a_term_that_raises_is_named_and_never_sees_a_dropped_pair():
    prices = np.arange(5.0)
    priced = ef.Metric("priced", lambda y, p: prices[int(y)] * p)
    assert priced(np.ma.masked_greater([2.0, 99.0], 5), [3, 1]) == 6
    with pytest.raises(OverflowError, match="'priced'"):
        priced([2, np.nan], [3, 1], nan_policy="propagate")
