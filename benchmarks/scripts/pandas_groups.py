"""Bias, MAE, RMSE and SMAPE for each id of a CSV file."""

import sys

import pandas as pd

frame = pd.read_csv(sys.argv[1])
error = frame.y - frame.p
ratio = error.abs() / (frame.y.abs() + frame.p.abs())
terms = pd.DataFrame({"bias": error, "mae": error.abs(), "rmse": error**2, "smape": ratio})
means = terms.groupby(frame.id).mean()
print(means.assign(rmse=means.rmse**0.5, smape=100 * means.smape).to_csv(), end="")
