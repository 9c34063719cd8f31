"""Forecasts that are matched with a history, with actuals or with other models' rows."""

import functools
import os

import numpy as np
import polars as pl
from agreement import attach_converter
from data import generate_panel_keys, scale_size
from peers.queries import build_polars_query

import errfold as ef
from workloads.base import Workload

MODELS = ["ets", "lgbm", "naive"]
KEYS = ["unique_id", "ds"]
SEASON, HORIZON, CUTOFF_COUNT = 7, 28, 4


def order_by_model(scores_by_metric):
    return list(np.reshape(scores_by_metric, (2, len(MODELS))).T.flat)


class Backtest(Workload):
    """MASE and RMSSE of three models at four cutoffs."""

    def __init__(self, series_count, day_count, use_pandas=False):
        rng, series_count = np.random.default_rng(0), scale_size(series_count, minimum=20)
        history = generate_panel_keys(series_count, day_count)
        self.history = history.with_columns(y=rng.poisson(20, len(history)) * 1.0)
        windows = []
        for remaining in range(CUTOFF_COUNT, 0, -1):
            cutoff = pl.lit(history["ds"].max()) - pl.duration(days=remaining * HORIZON)
            in_window = pl.col("ds").is_between(cutoff, cutoff + pl.duration(days=HORIZON), "right")
            windows.append(self.history.filter(in_window).with_columns(cutoff=cutoff))
        forecasts = pl.concat(windows).sort("unique_id", "cutoff", "ds")
        self.forecasts = forecasts.with_columns(
            (pl.col("y") + rng.normal(size=len(forecasts))).alias(model) for model in MODELS
        )
        self.use_pandas = use_pandas

    def prepare_errfold(self, **options):
        forecasts, history = self.forecasts, self.history
        if self.use_pandas:
            forecasts, history = forecasts.to_pandas(), history.to_pandas()
        options |= {"series": "unique_id", "train": history, "season": SEASON}
        return functools.partial(
            ef.evaluate_table, forecasts, "y", MODELS, ["mase", "rmsse"], **options
        )

    def prepare_polars(self, engine="auto"):
        """Sum each series' seasonal differences between cutoffs, then take cumulative sums."""
        keys = ["unique_id", "cutoff"]
        # Each series is contiguous, so one shift of the whole column serves them all.
        is_same_series = pl.col("unique_id") == pl.col("unique_id").shift(SEASON)
        difference = pl.when(is_same_series).then(pl.col("y") - pl.col("y").shift(SEASON))
        cutoffs = self.forecasts["cutoff"].unique().sort()
        interval = pl.sum_horizontal(pl.col("ds") > cutoff for cutoff in cutoffs)
        scales = (
            self.history.lazy()
            .select("unique_id", difference=difference, interval=interval)
            .group_by("unique_id", "interval")
            .agg(
                absolute=pl.col("difference").abs().sum(),
                square=(pl.col("difference") * pl.col("difference")).sum(),
                count=pl.col("difference").count(),
            )
            .join(cutoffs.to_frame().with_row_index("interval").lazy(), on="interval")
            .sort("interval")
            .with_columns(pl.col("absolute", "square", "count").cum_sum().over("unique_id"))
        )
        means = []
        for model in MODELS:
            error = pl.col("y") - pl.col(model)
            means.append(error.abs().mean().alias(f"mase {model}"))
            means.append((error * error).mean().alias(f"rmsse {model}"))
        query = (
            self.forecasts.lazy()
            .group_by(keys)
            .agg(means)
            .join(scales, on=keys)
            .select(
                (pl.col("^mase .*$") / (pl.col("absolute") / pl.col("count"))).mean(),
                (pl.col("^rmsse .*$") / (pl.col("square") / pl.col("count"))).sqrt().mean(),
            )
        )
        call = functools.partial(query.collect, engine=engine)
        return attach_converter(call, lambda frame: order_by_model(frame.row(0)))

    def prepare_utilsforecast(self):
        from utilsforecast import losses

        def score_models():
            return [
                loss(self.forecasts, MODELS, SEASON, self.history).select(MODELS).mean().to_numpy()
                for loss in (losses.mase, losses.rmsse)
            ]

        return attach_converter(score_models, order_by_model)


class JoinedActuals(Workload):
    """MAE and RMSE, with the forecasts and the actuals in separate Parquet files."""

    def __init__(self, row_count):
        rng, keys = np.random.default_rng(0), generate_panel_keys(scale_size(row_count) // 40, 40)
        self.forecasts = self.directory / "forecasts.parquet"
        self.actuals = self.directory / "actuals.parquet"
        keys.with_columns(p=rng.random(len(keys))).write_parquet(self.forecasts)
        keys.with_columns(y=rng.random(len(keys))).write_parquet(self.actuals)
        os.sync()

    def prepare_errfold(self, **options):
        options |= {"actuals": self.actuals, "on": KEYS}
        return functools.partial(
            ef.evaluate_table, self.forecasts, "y", "p", ["mae", "rmse"], **options
        )

    def prepare_polars(self):
        forecasts, actuals = pl.scan_parquet(self.forecasts), pl.scan_parquet(self.actuals)
        joined = forecasts.join(actuals, on=KEYS, how="left")
        return build_polars_query(joined, ["mae", "rmse"]).collect


class LongTable(Workload):
    """MAE and RMSE, from a Parquet file with a row for each of four models."""

    MODELS = ["a", "b", "c", "d"]

    def __init__(self, row_count):
        rng = np.random.default_rng(0)
        keys = generate_panel_keys(scale_size(row_count) // len(self.MODELS) // 40, 40)
        truth = keys.with_columns(y=rng.random(len(keys)))
        self.path = self.directory / "long.parquet"
        pl.concat(
            truth.with_columns(model=pl.lit(model), p=rng.random(len(keys)))
            for model in self.MODELS
        ).write_parquet(self.path)
        os.sync()

    def prepare_errfold(self, **options):
        options |= {"model": "model", "on": KEYS}
        return functools.partial(ef.evaluate_table, self.path, "y", "p", ["mae", "rmse"], **options)

    def prepare_polars(self):
        """Pivot, because errfold matches the models' rows and a group-by would not."""
        wide = pl.scan_parquet(self.path).pivot(
            "model", self.MODELS, index=[*KEYS, "y"], values="p"
        )
        return build_polars_query(wide, ["mae", "rmse"], self.MODELS).collect
