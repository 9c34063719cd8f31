"""A small forecast with leads that crosses the end of a year, its truth and a climatology."""

import numpy as np
import pandas as pd
import xarray as xr

SPACE = {"lat": [-30.0, 0.0, 60.0], "lon": [0.0, 90.0, 180.0, 270.0]}
TIMES = pd.date_range("2024-12-29", periods=16, freq="12h")
LEADS = pd.to_timedelta([12, 24, 48], "h")
CALENDAR = {"hour": [0, 12], "dayofyear": np.arange(1, 367)}
POOLED = ["init_time", "lat", "lon"]


def generate_field(coords, seed):
    coords = coords | SPACE
    values = np.random.default_rng(seed).normal(size=[len(labels) for labels in coords.values()])
    return xr.DataArray(values, coords, list(coords))


TRUTH = generate_field({"time": TIMES}, 0)
FORECAST = generate_field({"init_time": TIMES[:10], "lead": LEADS}, 1)
CLIMATOLOGY = generate_field(CALENDAR, 2)
VALID_TIME = FORECAST.init_time + FORECAST.lead
PAIRED_TRUTH = TRUTH.sel(time=VALID_TIME).drop_vars("time")
AREA = np.cos(np.deg2rad(TRUTH.lat))
REGIONS = xr.DataArray(
    [[0.0, 1, 0], [1, 1, 1], [0, 1, 1]], {"region": ["tropics", "globe", "north"], "lat": TRUTH.lat}
)
