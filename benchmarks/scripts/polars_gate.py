"""The MAE of two models in a Parquet file, averaged over series."""

import sys

import polars as pl

MODELS = ["ets", "lgbm"]

errors = (pl.col(MODELS) - pl.col("y")).abs().mean()
by_series = pl.scan_parquet(sys.argv[1]).group_by("unique_id").agg(errors)
print(*by_series.select(pl.col(MODELS).mean()).collect().row(0))
