"""The MASE of each model of a backtest in Parquet files, whose series are contiguous."""

import sys

import polars as pl

MODELS, KEYS, SEASON = ["ets", "lgbm", "naive"], ["unique_id", "cutoff"], 7

forecasts, history = map(pl.scan_parquet, sys.argv[1:])
errors = forecasts.group_by(KEYS).agg((pl.col(MODELS) - pl.col("y")).abs().mean()).collect()
cutoffs = errors["cutoff"].unique().sort()
is_same_series = pl.col("unique_id") == pl.col("unique_id").shift(SEASON)
difference = pl.when(is_same_series).then(pl.col("y") - pl.col("y").shift(SEASON)).abs()
interval = pl.sum_horizontal(pl.col("ds") > cutoff for cutoff in cutoffs)
scales = (
    history.select("unique_id", difference=difference, interval=interval)
    .group_by("unique_id", "interval")
    .agg(total=pl.col("difference").sum(), count=pl.col("difference").count())
    .join(cutoffs.to_frame().with_row_index("interval").lazy(), on="interval")
    .sort("interval")
    .with_columns(pl.col("total", "count").cum_sum().over("unique_id"))
)
scaled = pl.col(MODELS) / (pl.col("total") / pl.col("count"))
print(*errors.lazy().join(scales, on=KEYS).select(scaled.mean()).collect().row(0))
