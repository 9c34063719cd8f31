"""Metrics as sums over partitions, for the peers that read their input only once."""

import numpy as np

# Each function takes the mean of the metric's term and the number of pairs.
_FINALIZERS = {
    "bias": lambda mean, count: mean,
    "mae": lambda mean, count: mean,
    "mse": lambda mean, count: mean,
    "rmse": lambda mean, count: mean**0.5,
    "smape": lambda mean, count: 100 * mean,
    "wrmse_closest": lambda mean, count: (mean / count) ** 0.5,
}


def compute_factors(xp, metrics, y, p, get_lags):
    """Return each metric's term as one or two factors: a dot product needs no temporary."""
    error = y - p
    absolute = abs(error) if "mae" in metrics or "smape" in metrics else None
    formulas = {
        "bias": lambda: (error,),
        "mae": lambda: (absolute,),
        "mse": lambda: (error, error),
        "rmse": lambda: (error, error),
        "smape": lambda: (absolute / xp.maximum(abs(y) + abs(p), 1e-30),),
        "wrmse_closest": lambda: (error * error, get_lags()),
    }
    return [formulas[metric]() for metric in metrics]


def get_reduced_axes(axis, ndim):
    return tuple(range(ndim)) if axis is None else (axis,)


def merge_sums(partitions, reduced_axes):
    """Merge the lists of sums of `partitions`, which were split along axis 0."""
    merge = sum if 0 in reduced_axes else np.concatenate
    return [merge(sums) for sums in zip(*partitions, strict=True)]


def finalize_metrics(metrics, sums, count):
    return [
        _FINALIZERS[metric](total / count, count)
        for metric, total in zip(metrics, sums, strict=True)
    ]
