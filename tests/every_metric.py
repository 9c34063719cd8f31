"""Every summed metric in the registry, two custom metrics, and the expected value of each."""

import math
from fractions import Fraction

import numpy as np
import oracle

import errfold as ef
from errfold.metrics import registry, terms
from errfold.metrics.plan import build_plan

_NAMES = registry.list_summed_names() + [
    f"{name}_{number}" for name, family in registry.FAMILIES.items() for number in family.examples
]
LAGGED = [name for name in _NAMES if build_plan(name).lagged]
OF_DISTRIBUTIONS = [name for name in dict.fromkeys(_NAMES) if build_plan(name).needs_distributions]
COST = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
BLEND = ef.Metric(
    "blend",
    lambda y, p: np.sqrt(min(y, p)) + math.log(y),
    lambda y, p: np.maximum(np.exp(-p), 0.25),
    finish=lambda first, second: math.sqrt(first) / second,
)
UNWEIGHTED = ["unweighted_mae", "unweighted_wape", "unweighted_max_error"]
ALL = [
    *(name for name in dict.fromkeys(_NAMES) if name not in [*LAGGED, *OF_DISTRIBUTIONS, "acc"]),
    *UNWEIGHTED,
    COST,
    BLEND,
]
SCALE = ef.Scale(2.0, 4.0)
OPTIONS = {"nan_policy": "omit", "scale": SCALE}


def generate_pairs(rng, size):
    """Return truths, predictions and weights that lie in every metric's domain, or are missing."""
    y = rng.gamma(3, size=size) + 0.5
    p = y * np.exp(rng.normal(0.2, 0.5, size) * rng.choice([1, 1e-3], size))
    y[5::31], p[7::41] = np.nan, np.nan
    return y, p, rng.random(size)


def compute_from_terms(metric, y, p, w):
    """Run a definition's functions in Python, and add up their values exactly."""
    weights = oracle.fractions(w)

    def compute_values(term):
        values = []
        for truth, prediction in zip(y, p, strict=True):
            arguments = {**term.given, "y": truth, "p": prediction, "centre": 0.0}
            values.append(Fraction(float(term.function(*map(arguments.get, term.arguments)))))
        return values

    def compute_mean(items):
        return sum(weight * item for weight, item in zip(weights, items, strict=True)) / sum(
            weights
        )

    def compute_statistic(statistic):
        if isinstance(statistic, terms.FixedSlot):
            return {terms.SCALE_MAE: SCALE.mae, terms.SCALE_RMSE: SCALE.rmse}[statistic]
        if isinstance(statistic, terms.Total):
            return compute_mean(compute_values(statistic.term)) * sum(weights)
        if isinstance(statistic, terms.Covariance):
            first, second = map(compute_values, statistic.factors)
            return compute_mean(map(Fraction.__mul__, first, second)) - compute_mean(
                first
            ) * compute_mean(second)
        return (
            max(compute_values(statistic))
            if isinstance(statistic, terms.Maximum)
            else compute_mean(compute_values(statistic))
        )

    return (metric.finish or float)(
        *(float(compute_statistic(statistic)) for statistic in metric.statistics)
    )


_expected_cache = {}


def compute_expected(y, p, w):
    """Use the oracle's formula where it has one. A new entry is covered even without it."""
    kept = ~np.isnan(y + p)
    y, p, w = y[kept], p[kept], w[kept]
    if (key := (y.tobytes(), p.tobytes(), w.tobytes())) not in _expected_cache:
        values = oracle.metrics(y, p, w) | oracle.agreement(y, p, w)
        unweighted = oracle.metrics(y, p)
        values |= {name: unweighted[name.removeprefix("unweighted_")] for name in UNWEIGHTED}
        values |= oracle.of_events(y, p, 5, w)
        for metric in build_plan(ALL).summed:
            if metric.name not in values:
                value = oracle.loss(metric.name, y, p, w)
                values[metric.name] = (
                    compute_from_terms(metric, y, p, w) if value is None else value
                )
        _expected_cache[key] = values
    return _expected_cache[key]


def assert_exact_scores(result, group, y, p, w):
    oracle.assert_accurate(result, compute_expected(y, p, w), 1e-12, group)
