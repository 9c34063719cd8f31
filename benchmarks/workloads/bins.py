"""Errors grouped by the size of the truth."""

import functools

import numpy as np
from agreement import attach_converter
from data import generate_pairs, scale_size

import errfold as ef
from workloads.base import Workload


class BinnedArrays(Workload):
    """The default metrics by `Bins` of the truth, whose edges are quantiles."""

    def __init__(self, row_count, edge_count):
        self.y, self.p = generate_pairs(scale_size(row_count))
        levels = np.arange(1, edge_count + 1) / (edge_count + 1)
        self.edges = np.quantile(self.y[:100_000], levels)

    def prepare_errfold(self, **options):
        return self._prepare_call(ef.Bins(self.y, self.edges), **options)

    def prepare_integer_labels(self):
        return self._prepare_call(np.digitize(self.y, self.edges))

    def prepare_numpy(self):
        def compute_scores():
            labels = np.digitize(self.y, self.edges)
            counts = np.bincount(labels)
            errors = self.y - self.p
            ratios = abs(errors) / (abs(self.y) + abs(self.p))
            terms = errors, abs(errors), errors**2, ratios
            bias, mae, mse, ratio = (np.bincount(labels, term) / counts for term in terms)
            return [bias, mae, np.sqrt(mse), 100 * ratio]

        return compute_scores

    def _prepare_call(self, by, **options):
        """Bins and integers are different labels in one order, so only scores are compared."""
        call = functools.partial(ef.evaluate, self.y, self.p, by=by, **options)
        return attach_converter(call, dict)
