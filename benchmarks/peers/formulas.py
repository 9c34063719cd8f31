"""Formulas on whole arrays, for NumPy and for libraries with its API."""

import numpy as np

# For one metric. On 20 pairs, the closures of `compute_metrics` would slow NumPy measurably.
SINGLE_METRIC_FORMULAS = {
    "rmse": lambda y, p: np.sqrt(np.mean((y - p) ** 2)),
    "medae": lambda y, p: np.median(np.abs(y - p), overwrite_input=True),
}


def compute_metrics(xp, metrics, y, p, axis=None, omit_nan=False):
    """Compute `metrics` in the array namespace `xp`. Shared terms are computed once."""
    # A single metric keeps no reference to its temporaries, so NumPy can reuse them in place.
    shared_error = y - p if len(metrics) > 1 else None
    shared_absolute = abs(shared_error) if len(metrics) > 1 else None
    shared_square = shared_error**2 if "wrmse_closest" in metrics else None

    def get_error():
        return y - p if shared_error is None else shared_error

    def get_absolute():
        return abs(y - p) if shared_absolute is None else shared_absolute

    def get_square():
        return get_error() ** 2 if shared_square is None else shared_square

    def mean(values):
        return (xp.nanmean if omit_nan else xp.mean)(values, axis=axis)

    count = y.shape[0]
    formulas = {
        "bias": lambda: mean(get_error()),
        "mae": lambda: mean(get_absolute()),
        "rmse": lambda: xp.sqrt(mean(get_square())),
        "smape": lambda: 100 * mean(get_absolute() / xp.maximum(abs(y) + abs(p), 1e-30)),
        "wape": lambda: 100 * get_absolute().sum(axis) / abs(y).sum(axis),
        "medae": lambda: xp.median(abs(y - p), axis=axis, overwrite_input=True),
        "rmsle": lambda: xp.sqrt(mean((xp.log1p(y) - xp.log1p(p)) ** 2)),
        "log_ratio": lambda: mean(abs(xp.log(p / y))),
        "wrmse_closest": lambda: xp.sqrt(
            mean(get_square() * xp.arange(count - 1.0, -1, -1)) / count
        ),
    }
    return [formulas[metric]() for metric in metrics]


def compute_default_sums(y, p):
    """Return the four sums by which a training loop would update the default metrics."""
    error = y - p
    absolute = np.abs(error)
    return error.sum(), absolute.sum(), error @ error, (absolute / (np.abs(y) + np.abs(p))).sum()
