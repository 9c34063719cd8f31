"""A hand-written Numba loop with `fastmath`, which neither validates nor compensates."""

import functools
import math

import numba
import numpy as np


@functools.cache
def compile_loop(metrics, parallel=True):
    """Return a loop for `("rmse",)` or for the five metrics."""
    rmse_only = metrics == ("rmse",)  # A compile-time constant, so the other sums are eliminated.

    @numba.njit(parallel=parallel, fastmath=True, error_model="numpy")
    def compute_metrics(y, p):
        count = len(y)
        errors = absolutes = squares = ratios = lagged_squares = 0.0
        for index in numba.prange(count):
            error = y[index] - p[index]
            squares += error * error
            if not rmse_only:
                errors += error
                absolutes += abs(error)
                ratios += abs(error) / max(abs(y[index]) + abs(p[index]), np.float32(1e-30))
                lagged_squares += error * error * (count - 1 - np.int64(index))
        rmse = math.sqrt(squares / count)
        if rmse_only:
            return rmse
        wrmse_closest = math.sqrt(lagged_squares) / count
        return errors / count, absolutes / count, rmse, 100 * ratios / count, wrmse_closest

    return compute_metrics
