"""Tables of many short series, scored with `by` and `series`."""

import functools
import os

import numpy as np
import polars as pl
from data import (
    DEFAULT_METRICS,
    FIRST_DAY,
    format_item_ids,
    gather_strings,
    generate_pairs,
    generate_sales,
    scale_size,
)
from peers.queries import build_polars_query, build_sql_query, format_select, prepare_duckdb_query

import errfold as ef
from workloads.base import Workload

SERIES_COUNT = 400_000  # Each has 12 to 60 rows, so there are 14.4M rows.
STORE_COUNT = 20


def generate_panel(series_count, keys=("id",), integer_ids=False, order="sorted"):
    """Return `y`, `p` and the columns in `keys`. `order` is "sorted", "unordered" or "shuffled".

    "unordered" permutes the series and keeps each one contiguous. "shuffled" permutes the rows.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(12, 61, series_count)
    series = rng.permutation(series_count) if order == "unordered" else np.arange(series_count)
    codes = np.repeat(series, lengths)
    if order == "shuffled":
        codes = rng.permutation(codes)
    y, p = generate_pairs(codes.size)
    columns = {"y": y, "p": p}
    if "date" in keys:
        offsets = np.arange(codes.size) - np.repeat(lengths.cumsum() - lengths, lengths)
        columns["date"] = pl.Series(FIRST_DAY + offsets, dtype=pl.Int32).cast(pl.Date)
    if "id" in keys:
        columns["id"] = codes * 7 if integer_ids else format_item_ids(codes, series_count)
    if "store" in keys:
        stores, columns["item"] = np.divmod(codes, series_count // STORE_COUNT)
        names = [f"store_{index:02}" for index in range(STORE_COUNT)]
        columns["store"] = gather_strings(names, stores)
    return pl.DataFrame(columns)


class Panel(Workload):
    """The default metrics. `source` is "Polars", "pandas" or "Parquet"."""

    def __init__(self, by=(), series=(), source="Polars", **layout):
        self.by, self.series = list(by), list(series)
        series_count = scale_size(SERIES_COUNT, minimum=100) // STORE_COUNT * STORE_COUNT
        self.frame = generate_panel(series_count, self.by + self.series, **layout)
        self.table = self.frame.to_pandas() if source == "pandas" else self.frame
        self.is_file = source == "Parquet"
        if self.is_file:
            self.table = self.directory / "panel.parquet"
            self.frame.write_parquet(self.table)
            os.sync()

    def prepare_errfold(self, **options):
        options |= {"by": self.by, "series": self.series}
        return functools.partial(ef.evaluate_table, self.table, "y", "p", **options)

    def prepare_polars(self, engine="auto"):
        frame = pl.scan_parquet(self.table) if self.is_file else self.frame
        query = build_polars_query(frame, DEFAULT_METRICS, by=self.by + self.series)
        if self.series:
            means = pl.exclude(*self.by, *self.series).mean()
            query = query.group_by(self.by).agg(means) if self.by else query.select(means)
        return functools.partial(query.collect, engine=engine)

    def prepare_duckdb(self):
        table, keys = f"'{self.table}'" if self.is_file else "pairs", self.by + self.series
        sql = build_sql_query(table, DEFAULT_METRICS, by=keys)
        if self.series:
            means = f"avg(columns(* exclude ({', '.join(keys)})))"
            sql = format_select([means], f"({sql})", self.by)
        return prepare_duckdb_query(sql, None if self.is_file else self.frame)


class ByHorizon(Workload):
    """Three models for each of 28 steps ahead, averaged over series. Rows are sorted by date."""

    MODELS = ["ets", "lgbm", "naive"]

    def __init__(self, series_count, cutoff_count):
        rng, series_count = np.random.default_rng(0), scale_size(series_count, minimum=50)
        codes, cutoffs, steps = np.indices((series_count, cutoff_count, 28)).reshape(3, -1)
        order = np.lexsort((steps, cutoffs))
        y, p = generate_sales(rng, codes.size)
        predictions = {model: p * rng.lognormal(0, 0.1, y.size) for model in self.MODELS}
        ids = format_item_ids(codes[order], series_count)
        self.frame = pl.DataFrame({"id": ids, "step": steps[order], "y": y, **predictions})

    def prepare_errfold(self, **options):
        options |= {"by": "step", "series": "id"}
        return functools.partial(ef.evaluate_table, self.frame, "y", self.MODELS, **options)

    def prepare_polars(self, engine="auto"):
        query = build_polars_query(self.frame, DEFAULT_METRICS, self.MODELS, ["id", "step"])
        query = query.group_by("step").agg(pl.exclude("id").mean())
        return functools.partial(query.collect, engine=engine)
