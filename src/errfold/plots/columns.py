"""Classifying a frame's columns as keys or scores, regardless of their order."""

import numpy as np
from numpy.typing import NDArray

from errfold.metrics.registry import CUSTOM_BESTS, get_metadata
from errfold.metrics.scores import SUFFIXES
from errfold.output import frames

_COUNTS = ("count", "omitted")


def reorder_columns(columns: frames.Columns) -> frames.Columns:
    """Return the columns in tidy order: the keys, the counts and then the scores."""
    if any(name not in columns for name in _COUNTS) or not len(columns["count"].values):
        return columns  # `draw` reports both
    keys = _find_keys(columns)
    scores = [name for name in columns if name not in keys and _is_score(name, columns)]
    return {name: columns[name] for name in (*keys, *_COUNTS, *scores)}


def _find_keys(columns: frames.Columns) -> list[str]:
    """Return `model`, the labels before the counts, and any others needed to identify a row."""
    names = list(columns)
    leading = names[: min(map(names.index, _COUNTS))]
    keys = [name for name in leading if not (_is_metric(name) and _is_score(name, columns))]
    if "model" in columns and "model" not in keys:
        keys.append("model")
    row_codes = np.zeros(len(columns["count"].values), np.intp)
    for name in keys:
        row_codes = _refine_codes(row_codes, columns, name)
    candidates = []
    for name in names:
        if name not in (*keys, *_COUNTS) and (name in leading or not _is_metric(name)):
            candidates.append(name)
    # Columns of floats, and above all those with a metric's name, are more likely scores.
    candidates.sort(key=lambda name: (_is_score(name, columns), _is_metric(name)))
    for name in candidates:
        if row_codes.max() + 1 == row_codes.size:
            break
        refined = _refine_codes(row_codes, columns, name)
        if refined.max() > row_codes.max():
            keys.append(name)
            row_codes = refined
    return keys


def _refine_codes(
    row_codes: NDArray[np.intp], columns: frames.Columns, name: str
) -> NDArray[np.intp]:
    """Factorize the pairs of a row's code and its label in column `name`."""
    labels, label_codes = frames.factorize_sorted(columns[name])
    return np.unique(row_codes * len(labels.values) + label_codes, return_inverse=True)[1]


def _is_metric(name: object) -> bool:
    """Return whether `name` is a known metric, one of its statistics, or an undefined count."""
    for suffix in ("", *SUFFIXES):
        metric = str(name).removesuffix(suffix)
        if get_metadata(metric) or metric.removeprefix("pooled_") in CUSTOM_BESTS:
            return True
    return str(name).endswith("_undefined")


def _is_score(name: str, columns: frames.Columns) -> bool:
    kind = columns[name].values.dtype.kind
    return kind == "f" or (kind in "iu" and _is_metric(name))
