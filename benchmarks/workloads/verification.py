"""Verifying weather forecasts: anomalies, events and ranks."""

import os

import numpy as np
from data import scale_size

import errfold as ef
from workloads.base import Workload
from workloads.grids import DAY, FIRST_DATE, SPACE, generate_field


class StoredForecast(Workload):
    """Weighted RMSE, ACC and CSI at two thresholds by lead, from three Zarr stores of float64.

    The forecast has a chunk for each start, and the others one for each ten days. Each call opens
    the stores. 430 starts of 10 leads take 1 GB.
    """

    REDUCED_DIMS = ["init_time", "lat", "lon"]
    THRESHOLDS = (0.5, 0.9)

    def __init__(self, start_count):
        start_count, leads = scale_size(start_count, minimum=3), np.arange(1, 11) * DAY
        times = FIRST_DATE + np.arange(start_count + len(leads)) * DAY
        stores = {
            "truth": ({"time": times}, 10),
            "forecast": ({"init_time": times[:start_count], "lead": leads}, 1),
            "climatology": ({"dayofyear": np.arange(1, 367)}, 10),
        }
        self.paths = [self.directory / f"{name}.zarr" for name in stores]
        for seed, (coords, chunk_length) in enumerate(stores.values()):
            field = generate_field(coords, seed).rename("t2m")
            field.encoding["chunks"] = (chunk_length, *field.shape[1:])
            field.to_zarr(self.paths[seed], zarr_format=2)
        os.sync()

    def open_stores(self, chunks=None):
        import xarray as xr

        arrays = [xr.open_zarr(path, chunks=chunks)["t2m"] for path in self.paths]
        return *arrays, xr.DataArray(np.cos(np.deg2rad(SPACE["lat"])), {"lat": SPACE["lat"]})

    def prepare_errfold(self, **options):
        metrics = ["rmse", "acc", *(f"csi_{threshold}" for threshold in self.THRESHOLDS)]

        def score():
            truth, forecast, climatology, weights = self.open_stores()
            arguments = {"climatology": climatology, "sample_weight": weights} | options
            return ef.evaluate(truth, forecast, metrics, axis=self.REDUCED_DIMS, **arguments)

        return score

    def prepare_scores(self):
        """It runs on Dask, as it must for a store that exceeds memory."""
        import dask
        import scores

        def score():
            truth, forecast, climatology, weights = self.open_stores(chunks={})
            valid_time = forecast.init_time + forecast.lead
            truth = truth.sel(time=valid_time).drop_vars("time")
            climatology = climatology.sel(dayofyear=valid_time.dt.dayofyear).drop_vars("dayofyear")
            options = {"reduce_dims": self.REDUCED_DIMS, "weights": weights}
            # The uncentred ACC follows from three mean squares, by the law of cosines.
            pairs = (forecast, truth), (truth, climatology), (forecast, climatology)
            mse, observed, predicted = (scores.continuous.mse(*pair, **options) for pair in pairs)
            results = [mse**0.5, (observed + predicted - mse) / (2 * (observed * predicted) ** 0.5)]
            for threshold in self.THRESHOLDS:
                events = forecast >= threshold, truth >= threshold
                hits, either = (
                    scores.processing.aggregate(values, **options)
                    for values in (events[0] & events[1], events[0] | events[1])
                )
                results.append(hits / either)
            return [result.data for result in dask.compute(*results)]

        return score


class EnsembleEvents(Workload):
    """The Brier score and the rank histogram, with the members on the last axis."""

    THRESHOLD = 0.5

    def __init__(self, row_count, member_count):
        import xarray as xr

        rng = np.random.default_rng(0)
        self.y = xr.DataArray(rng.normal(size=scale_size(row_count)), dims="row")
        members = rng.normal(size=(self.y.size, member_count))
        self.members = xr.DataArray(members, dims=["row", "member"])

    def prepare_errfold(self, **options):
        name, ensemble = f"brier_{self.THRESHOLD}", ef.Ensemble(self.members)
        return lambda: [
            ef.evaluate(self.y, ensemble, name, **options)[name],
            ef.rank_histogram(self.y, ensemble, **options),
        ]

    def prepare_scores(self):
        from scores.probability import brier_score_for_ensemble, rank_histogram

        arguments = self.members, self.y, "member"
        return lambda: [
            brier_score_for_ensemble(*arguments, self.THRESHOLD, fair_correction=False).data,
            rank_histogram(*arguments).data,
        ]

    def prepare_xskillscore(self):
        """Its random tie-breaking is slower, and the data has no ties."""
        import xskillscore

        def score():
            fractions = (self.members >= self.THRESHOLD).mean("member")
            counts = xskillscore.rank_histogram(self.y, self.members, random_for_tied=False)
            brier = xskillscore.brier_score(self.y >= self.THRESHOLD, fractions, dim="row")
            return [brier.data, counts.data / self.y.size]

        return score
