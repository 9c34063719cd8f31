"""Quantile forecasts and ensembles."""

import functools

import numpy as np
import scipy.special
from data import scale_size
from peers.read_floor import prepare_read_floor
from peers.threads import map_on_threads, split_range

import errfold as ef
from workloads.base import Workload


class QuantileForecasts(Workload):
    """Quantiles at `level_count` equally spaced levels, which lie along `axis`."""

    def __init__(
        self, row_count, level_count, axis, metrics=("pinball", "wql", "coverage_80", "coverage_60")
    ):
        rng = np.random.default_rng(0)
        centers = rng.uniform(10, 100, scale_size(row_count))
        self.y = centers + rng.normal(size=centers.size)
        self.levels = np.arange(1, level_count + 1) / (level_count + 1)
        quantiles = centers + scipy.special.ndtri(self.levels)[:, None]
        self.quantiles = quantiles.T.copy() if axis == 1 else quantiles
        self.axis, self.metrics = axis, list(metrics)

    def prepare_errfold(self, **options):
        quantiles = ef.Quantiles(self.quantiles, self.levels, axis=self.axis)
        return functools.partial(ef.evaluate, self.y, quantiles, self.metrics, **options)

    def prepare_read_floor(self):
        return prepare_read_floor(self.y, self.quantiles)

    def compute_metrics(self, xp, y, quantiles):
        error = xp.expand_dims(y, self.axis) - quantiles
        levels = np.expand_dims(self.levels, 1 - self.axis)
        pinball = xp.maximum(levels * error, (levels - 1) * error).mean()
        scores = [pinball, 2 * pinball / abs(y).mean()]
        by_level = quantiles.T if self.axis == 1 else quantiles
        decile = (len(self.levels) + 1) // 10
        for offset in (decile, 2 * decile):
            is_covered = (by_level[offset - 1] <= y) & (y <= by_level[-offset])
            scores.append(is_covered.mean(dtype=float))
        return scores

    def prepare_numpy(self):
        return functools.partial(self.compute_metrics, np, self.y, self.quantiles)

    def prepare_jax(self):
        from peers.jitted_jax import prepare_jitted

        return prepare_jitted(self.compute_metrics, self.y, self.quantiles)

    def prepare_scoringrules(self):
        """Its CRPS from quantiles is twice the mean pinball loss, in one compiled loop."""
        import scoringrules

        arguments = self.y, self.quantiles, self.levels, self.axis
        return lambda: scoringrules.crps_quantile(*arguments, backend="numba").mean() / 2


class EnsembleForecasts(Workload):
    """The CRPS, with the members on the last axis."""

    def __init__(self, row_count, member_count):
        rng = np.random.default_rng(0)
        self.y = rng.normal(size=scale_size(row_count))
        self.members = rng.normal(size=(self.y.size, member_count))

    def prepare_errfold(self, **options):
        return functools.partial(ef.crps, self.y, ef.Ensemble(self.members, -1), **options)

    def prepare_chunked_numpy(self, thread_count=1):
        row_count, member_count = self.members.shape
        chunk_length = 50_000 // member_count
        rank_weights = (2 * np.arange(member_count) + 1 - member_count) / member_count**2

        def sum_partition(start, stop):
            total = 0.0
            for offset in range(start, stop, chunk_length):
                rows = slice(offset, min(offset + chunk_length, stop))
                errors = self.members[rows] - self.y[rows, None]
                errors.sort()
                total += abs(errors).sum() / member_count - (errors @ rank_weights).sum()
            return total

        if thread_count == 1:
            return lambda: sum_partition(0, row_count) / row_count
        partitions = split_range(row_count, thread_count)
        return lambda: sum(map_on_threads(sum_partition, partitions)) / row_count

    def prepare_properscoring(self):
        import properscoring

        return lambda: properscoring.crps_ensemble(self.y, self.members).mean()

    def prepare_scoringrules(self):
        import scoringrules

        options = {"estimator": "qd", "backend": "numba"}
        return lambda: scoringrules.crps_ensemble(self.y, self.members, -1, **options).mean()
