"""Latitude-weighted RMSE of weather forecasts in xarray, on a grid of 1.5 degrees."""

import functools

import numpy as np
from data import scale_size

import errfold as ef
from workloads.base import Workload

SPACE = {"lat": np.linspace(90, -90, 121), "lon": np.linspace(0, 360, 240, endpoint=False)}
FIRST_DATE = np.datetime64("2024-01-01", "ns")
DAY = np.timedelta64(1, "D").astype("m8[ns]")


def generate_field(coords, seed):
    import xarray as xr

    coords = coords | SPACE
    values = np.random.default_rng(seed).random([len(labels) for labels in coords.values()])
    return xr.DataArray(values, coords, list(coords))


class EnsembleGrid(Workload):
    """1 GB of forecasts, with the truth broadcast over 10 leads and 10 members."""

    def __init__(self, kept_dims):
        times = FIRST_DATE + np.arange(scale_size(43, minimum=2)) * 8 * DAY
        self.truth = generate_field({"time": times}, seed=0)
        coords = {"time": times, "lead": 24 * np.arange(1, 11), "member": np.arange(10)}
        self.forecast = generate_field(coords, seed=1).assign_coords(valid_time=("time", times))
        self.weights = np.cos(np.deg2rad(self.truth.lat))
        self.kept_dims = kept_dims
        self.reduced_dims = [dim for dim in self.forecast.dims if dim not in kept_dims]

    def prepare_errfold(self, **options):
        options |= {"sample_weight": self.weights, "axis": self.reduced_dims}
        return functools.partial(ef.rmse, self.truth, self.forecast, **options)

    def prepare_xskillscore(self):
        """It requires every reduced dimension in the truth and the weights, so it gets views."""
        import xskillscore

        template = self.forecast.isel(dict.fromkeys(self.kept_dims, 0))
        template = template.drop_vars(template.coords)
        truth, weights = self.truth.broadcast_like(template), self.weights.broadcast_like(template)
        return lambda: xskillscore.rmse(truth, self.forecast, self.reduced_dims, weights).data

    def prepare_scores(self):
        import scores

        options = {"reduce_dims": self.reduced_dims, "weights": self.weights}
        return lambda: scores.continuous.rmse(self.forecast, self.truth, **options).data


class ValidTimeGrid(Workload):
    """Daily forecasts for 10 leads, each paired with the truth at its `valid_time`."""

    REDUCED_DIMS = ["init_time", "lat", "lon"]

    def __init__(self, start_count):
        start_count, leads = scale_size(start_count, minimum=3), np.arange(1, 11) * DAY
        times = FIRST_DATE + np.arange(start_count + len(leads)) * DAY
        self.truth = generate_field({"time": times}, seed=0)
        forecast = generate_field({"init_time": times[:start_count], "lead": leads}, seed=1)
        self.forecast = forecast.assign_coords(valid_time=forecast.init_time + forecast.lead)
        self.weights = np.cos(np.deg2rad(self.truth.lat))

    def select_truth(self):
        return self.truth.sel(time=self.forecast.valid_time).drop_vars("time")

    def prepare_errfold(self, **options):
        options |= {"sample_weight": self.weights, "axis": self.REDUCED_DIMS}
        return functools.partial(ef.rmse, self.truth, self.forecast, **options)

    def prepare_paired_arrays(self):
        """Drop `valid_time`, so that errfold has nothing to look up."""
        arrays = [array.drop_vars("valid_time") for array in (self.select_truth(), self.forecast)]
        options = {"sample_weight": self.weights, "axis": self.REDUCED_DIMS}
        return functools.partial(ef.rmse, *arrays, **options)

    def prepare_scores(self):
        import scores

        options = {"reduce_dims": self.REDUCED_DIMS, "weights": self.weights}
        return lambda: scores.continuous.rmse(self.forecast, self.select_truth(), **options).data
