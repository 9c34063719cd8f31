"""MASE, RMSE and SMAPE of a backtest in Parquet files. It prints the MASE of each model."""

import sys

import errfold as ef

forecasts, history = sys.argv[1:]
leaderboard = ef.evaluate_table(
    forecasts,
    "y",
    ["ets", "lgbm", "naive"],
    ["mase", "rmse", "smape"],
    series="unique_id",
    train=history,
    season=7,
)
print(*leaderboard["mase"])
