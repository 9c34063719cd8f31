"""Forecasts that are added up to each level of a hierarchy."""

import numpy as np
import polars as pl
from agreement import attach_converter
from data import scale_size

import errfold as ef
from workloads.base import Workload

M5_LEVELS = [
    [],
    ["state"],
    ["store"],
    ["category"],
    ["department"],
    ["state", "category"],
    ["state", "department"],
    ["store", "category"],
    ["store", "department"],
    ["item"],
    ["item", "state"],
    ["item", "store"],
]
STORES = ["CA_1", "CA_2", "CA_3", "CA_4", "TX_1", "TX_2", "TX_3", "WI_1", "WI_2", "WI_3"]
DEPARTMENTS = "FOODS_1 FOODS_2 FOODS_3 HOBBIES_1 HOBBIES_2 HOUSEHOLD_1 HOUSEHOLD_2".split()
HORIZON = 28


class M5Hierarchy(Workload):
    """RMSSE, weighted by revenue, at the twelve levels of M5. Each series starts with zeros."""

    def __init__(self, item_count, day_count):
        rng, item_count = np.random.default_rng(0), scale_size(item_count, minimum=14)
        departments = np.sort(np.resize(DEPARTMENTS, item_count))
        items = pl.DataFrame({"department": departments}).with_columns(
            item=pl.format("{}_{}", "department", pl.int_range(item_count)),
            category=pl.col("department").str.head(-2),
        )
        stores = pl.DataFrame({"store": STORES}).with_columns(state=pl.col("store").str.head(2))
        series = stores.join(items, how="cross")
        sales = rng.poisson(rng.uniform(0.2, 3, (len(series), 1)), (len(series), day_count)) * 1.0
        days = np.arange(day_count)
        sales[days < rng.integers(day_count // 2, size=(len(series), 1))] = 0

        def build_table(days):
            rows = series[np.arange(len(series)).repeat(len(days))]
            dates = np.datetime64("2011-01-29") + np.tile(days, len(series))
            return rows.with_columns(ds=dates, y=sales[:, days].ravel())

        self.history = build_table(days[:-HORIZON])
        revenue = sales[:, -2 * HORIZON : -HORIZON].sum(axis=1) * rng.uniform(1, 9, len(series))
        self.forecasts = build_table(days[-HORIZON:]).with_columns(
            lgbm=rng.uniform(0, 3, len(series) * HORIZON), revenue=revenue.repeat(HORIZON)
        )

    def prepare_errfold(self, **options):
        options |= {"levels": M5_LEVELS, "trim_leading_zeros": True}
        options |= {"train": self.history, "sample_weight": "revenue"}
        return attach_converter(
            lambda: ef.evaluate_hierarchy(self.forecasts, "y", "lgbm", "rmsse", **options),
            lambda frame: frame["rmsse"].to_list(),
        )

    def prepare_polars(self):
        """Add up and trim each level in Polars, and score it with `evaluate_table`."""

        def score_level(keys):
            past = self.history.group_by(*keys, "ds").agg(pl.sum("y")).sort("ds")
            cumulative_sales = pl.col("y").cum_sum()
            past = past.filter((cumulative_sales.over(keys) if keys else cumulative_sales) > 0)
            totals = self.forecasts.group_by(*keys, "ds").agg(pl.sum("y", "lgbm", "revenue"))
            options = {"series": keys, "train": past, "sample_weight": "revenue"}
            return ef.evaluate_table(totals, "y", "lgbm", "rmsse", **options)["rmsse"][0]

        return lambda: [*map(score_level, M5_LEVELS)]
