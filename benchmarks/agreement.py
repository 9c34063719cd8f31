"""Checks that two contenders give the same value for every metric of every group."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import errfold as ef

# Relative. Peers sum in the input's dtype, so each allows for the rounding error of a long sum.
TOLERANCES = {"float32": 1e-5, "float64": 1e-10}
KEY_COLUMNS = ("group", "id", "store", "item", "date", "step")
COUNT_COLUMNS = ("count", "omitted", "smape_undefined")


class DisagreementError(AssertionError):
    pass


@dataclass
class Scores:
    """A result in the form that is compared. It holds no errfold object, so it can be pickled."""

    keys: list[pl.Series]  # sorted; empty if the result does not label its groups
    metrics: list[np.ndarray]  # flattened; all metrics of the first model come first


def attach_converter(call, convert):
    """Have `extract_scores` apply `convert` to the result of `call`, outside the timing."""
    call.convert = convert
    return call


def extract_scores(call, result):
    if hasattr(call, "convert"):
        result = call.convert(result)
    if isinstance(result, ef.Accumulator):
        result = result.result()
    if isinstance(result, ef.Result) and (result.groups is not None or result.models):
        result = result.to_polars().select(pl.exclude("^index_.*$"))

    keys = []
    if isinstance(result, pl.DataFrame | pd.DataFrame | pa.Table):
        keys, metrics = _split_frame(pl.DataFrame(result))
    elif isinstance(result, Mapping):
        metrics = result.values()
    else:
        metrics = result if isinstance(result, list | tuple) else [result]
    return Scores(keys, [np.asarray(values, float).ravel() for values in metrics])


def _split_frame(frame):
    """Return the key columns and the metric columns, with the rows sorted by key."""
    key_names = [name for name in KEY_COLUMNS if name in frame]
    frame = frame.drop(COUNT_COLUMNS, strict=False)
    frame = frame.cast({pl.selectors.categorical() | pl.selectors.enum(): pl.String})
    models = frame.partition_by("model", include_key=False) if "model" in frame else [frame]
    if key_names:
        models = [rows.sort(key_names) for rows in models]
    metrics = []
    for rows in models:
        metrics += rows.drop(key_names).get_columns()
    return models[0].select(key_names).get_columns(), metrics


def assert_agreement(name, actual, expected, tolerance):
    """Raise DisagreementError unless the `actual` scores of contender `name` match `expected`."""
    if not all(map(pl.Series.equals, actual.keys, expected.keys)):
        raise DisagreementError(f"{name} returned different group keys")
    actual_sizes = [values.size for values in actual.metrics]
    expected_sizes = [values.size for values in expected.metrics]
    if actual_sizes != expected_sizes:
        raise DisagreementError(
            f"{name} returned metrics of sizes {actual_sizes}, expected {expected_sizes}"
        )
    for metric_index, values in enumerate(actual.metrics):
        expected_values = expected.metrics[metric_index]
        # Some groups' biases cancel almost to zero, so the median sets an absolute tolerance.
        magnitudes = abs(expected_values[np.isfinite(expected_values)])
        absolute_tolerance = tolerance * np.median(magnitudes) if magnitudes.size else 0
        matches = np.isclose(values, expected_values, tolerance, absolute_tolerance, equal_nan=True)
        if not matches.all():
            index = matches.argmin()
            raise DisagreementError(
                f"{name} returned {values[index]} for metric {metric_index} of group {index}, "
                f"expected {expected_values[index]}"
            )
