"""Seeded input data, so that every process generates the same values."""

import functools
import os

import numpy as np
import polars as pl

SCALE_VARIABLE = "ERRFOLD_BENCHMARK_SCALE"
DEFAULT_METRICS = ("bias", "mae", "rmse", "smape")
FIVE_METRICS = (*DEFAULT_METRICS, "wrmse_closest")
FIRST_DAY = 19_000  # since 1970-01-01


def scale_size(size, minimum=2000):
    """Multiply `size` by ERRFOLD_BENCHMARK_SCALE, but do not reduce it below `minimum`."""
    scale = float(os.environ.get(SCALE_VARIABLE, 1))
    return max(min(size, minimum), round(size * scale))


@functools.lru_cache(1)  # Generating is slower than scoring, and consecutive cases share a size.
def generate_pairs(size):
    """Return `y_true` and `y_pred`. They are cached, so the caller must not modify them."""
    rng = np.random.default_rng(0)
    y_true = rng.uniform(10, 100, size)
    return y_true, y_true + rng.normal(size=size)


def generate_sales(rng, shape):
    """Return counts, of which about 40% are zero, and a forecast of each count's mean."""
    rate = rng.lognormal(0, 1.2, shape)
    return rng.poisson(rate) * 1.0, rate * rng.lognormal(0, 0.3, shape)


def gather_strings(strings, indices):
    """Return `strings[indices]` with a separate copy for each row, as a file reader would."""
    return pl.Series(pl.Series(strings).gather(indices).to_arrow())


def format_item_ids(codes, item_count):
    """Return a string id of 17 bytes for each of the integer `codes`."""
    return gather_strings([f"FOODS_{index:06}_CA_4" for index in range(item_count)], codes)


def generate_panel_keys(series_count, day_count):
    """Return the columns `unique_id` and `ds` of series of equal length."""
    codes = np.repeat(np.arange(series_count), day_count)
    days = np.tile(np.arange(FIRST_DAY, FIRST_DAY + day_count, dtype=np.int32), series_count)
    ids = format_item_ids(codes, series_count)
    return pl.DataFrame({"unique_id": ids, "ds": pl.Series(days).cast(pl.Date)})
