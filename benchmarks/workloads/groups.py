"""The default metrics on columns in memory, grouped by one key or not at all."""

import functools

import numpy as np
import polars as pl
from agreement import attach_converter
from data import DEFAULT_METRICS, generate_pairs, scale_size
from peers.formulas import compute_metrics
from peers.queries import build_polars_query, build_sql_query, prepare_duckdb_query

import errfold as ef
from workloads.base import Workload


class GroupedArrays(Workload):
    """A call of `evaluate` with `by`. `keys` is "shuffled", "sorted", "strings" or "short runs"."""

    def __init__(self, row_count, group_count, keys="shuffled", models=("p",)):
        rng, group_count = np.random.default_rng(1), scale_size(group_count, minimum=100)
        self.y, self.p = generate_pairs(scale_size(row_count))
        self.keys, self.models = rng.integers(0, group_count, self.y.size), list(models)
        if keys == "sorted":
            self.keys.sort()
        elif keys == "short runs":
            self.keys = np.arange(self.y.size) * group_count // self.y.size
        elif keys == "strings":
            names = pl.Series([f"store_{index:05}" for index in range(group_count)])
            self.keys = names.gather(self.keys).to_arrow()

    @functools.cached_property
    def frame(self):
        predictions = {model: self.p + index for index, model in enumerate(self.models)}
        return pl.DataFrame({"y": self.y, **predictions, "id": pl.Series(self.keys)})

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, self.y, self.p, by=self.keys, **options)

    def prepare_polars(self, engine="auto"):
        query = build_polars_query(self.frame, DEFAULT_METRICS, self.models, ["id"])
        return functools.partial(query.collect, engine=engine)

    def prepare_duckdb(self):
        sql = build_sql_query("pairs", DEFAULT_METRICS, self.models, ["id"])
        return prepare_duckdb_query(sql, self.frame)


class GroupedFrame(GroupedArrays):
    def prepare_errfold(self, **options):
        return functools.partial(
            ef.evaluate_table, self.frame, "y", self.models, by="id", **options
        )

    def prepare_utilsforecast(self):
        from utilsforecast import evaluation, losses

        def convert_scores(frame):
            """utilsforecast's bias has the opposite sign, and its SMAPE is a fraction."""
            factors, frame, scores = {"bias": -1, "smape": 100}, frame.sort("unique_id"), []
            for model in self.models:
                for metric in DEFAULT_METRICS:
                    scores.append(frame.filter(metric=metric)[model] * factors.get(metric, 1))
            return scores

        functions = [getattr(losses, metric) for metric in DEFAULT_METRICS]
        frame = self.frame.rename({"id": "unique_id"})
        call = functools.partial(evaluation.evaluate, frame, functions, self.models)
        return attach_converter(call, convert_scores)


class PandasFrame(Workload):
    def __init__(self, row_count):
        y, p = generate_pairs(scale_size(row_count))
        self.frame = pl.DataFrame({"y": y, "p": p}).to_pandas()

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate_table, self.frame, "y", ["p"], **options)

    def prepare_pandas(self):
        return functools.partial(compute_metrics, np, DEFAULT_METRICS, self.frame.y, self.frame.p)
