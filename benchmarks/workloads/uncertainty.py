"""Confidence intervals, and paired tests against a baseline model."""

import functools

import numpy as np
import polars as pl
import scipy.special
from agreement import attach_converter
from data import DEFAULT_METRICS, format_item_ids, generate_pairs, generate_sales, scale_size
from peers.queries import build_polars_query

import errfold as ef
from workloads.base import Workload


class PooledIntervals(Workload):
    """Two models without series. Only the scores are checked; `SeriesIntervals` checks the rest."""

    def __init__(self, size):
        self.y, p = generate_pairs(scale_size(size))
        self.predictions = {"old": p, "new": self.y + np.random.default_rng(1).normal(size=p.size)}

    def prepare_errfold(self, **options):
        options |= {"confidence": 0.95, "baseline": "old"}
        call = functools.partial(ef.evaluate, self.y, self.predictions, **options)
        return attach_converter(call, lambda result: result.to_polars()["model", *DEFAULT_METRICS])

    def prepare_scores_only(self):
        return functools.partial(ef.evaluate, self.y, self.predictions)


def compute_statistics(errors):
    """From MAEs indexed by [series, model], return each model's columns in errfold's order."""
    count, mean = len(errors), errors.mean(0)
    critical_value = scipy.special.stdtrit(count - 1, 0.975)
    margin = critical_value * errors.std(0, ddof=1) / count**0.5
    differences = errors - errors[:, :1]
    t_statistic = abs(differences.mean(0)) / differences.std(0, ddof=1) * count**0.5
    p_value = 2 * scipy.special.stdtr(count - 1, -t_statistic)
    skill, leave_one_out = 1 - mean / mean[0], count * mean - errors
    skill_error = (leave_one_out / leave_one_out[:, :1]).std(0) * (count - 1) ** 0.5
    skill_margin = critical_value * skill_error
    columns = [mean, mean - margin, mean + margin]
    columns += [skill, skill - skill_margin, skill + skill_margin, p_value]
    return list(np.transpose(columns).flat)


class SeriesIntervals(Workload):
    """The MAE of three models over series of 7 to 56 rows, tested against the first model."""

    MODELS = ["naive", "ets", "lgbm"]

    def __init__(self, row_count):
        rng, row_count = np.random.default_rng(0), scale_size(row_count)
        lengths = rng.integers(7, 57, row_count // 7)
        codes = np.repeat(np.arange(lengths.size), lengths)[:row_count]
        y, p = generate_sales(rng, row_count)
        predictions = {model: p * rng.lognormal(0, 0.1, row_count) for model in self.MODELS}
        ids = format_item_ids(codes, codes[-1] + 1)
        self.frame = pl.DataFrame({"id": ids, "y": y, **predictions})

    def prepare_errfold(self, **options):
        options |= {"series": "id", "confidence": 0.95, "baseline": self.MODELS[0]}
        return functools.partial(ef.evaluate_table, self.frame, "y", self.MODELS, "mae", **options)

    def prepare_pandas(self):
        frame = self.frame.to_pandas()

        def score_models():
            errors = frame[self.MODELS].sub(frame.y, axis=0).abs()
            return compute_statistics(errors.groupby(frame.id, sort=False).mean().to_numpy())

        return score_models

    def prepare_polars(self, engine="auto"):
        query = build_polars_query(self.frame, ["mae"], self.MODELS, ["id"]).drop("id")
        return lambda: compute_statistics(query.collect(engine=engine).to_numpy())
