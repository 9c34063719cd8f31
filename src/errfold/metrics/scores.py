"""Finalized metrics, before their conversion to a result or a frame."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.values import Labels

NO_WEIGHT = "no pair is kept, or none has any weight"
# The value in `Scores.averaged` for a metric that averages over cutoffs, and then over series.
SERIES_WITH_CUTOFFS = "series at one or more cutoffs"
# The suffixes of the columns for a metric's interval, skill and p-value.
SUFFIXES = ("_low", "_high", "_skill", "_skill_low", "_skill_high", "_p")

Arrays = dict[str, NDArray[Any]]


def get_suffixes(metric_name: str) -> tuple[str, ...]:
    """Return the suffixes of a metric's columns. `spread_skill` is a metric, and not a skill."""
    is_spread = re.fullmatch(r"((pooled|unweighted|median)_)*spread", str(metric_name))
    return tuple(suffix for suffix in SUFFIXES if not (is_spread and "skill" in suffix))


class Variances(NamedTuple):
    """The jackknife's estimates for one metric and one clustering."""

    values: NDArray[np.float64]  # [statistic, group, model]
    cluster_counts: NDArray[np.int64]  # [group, 1]


@dataclass
class Scores:
    """Flat arrays with one item for each group and model."""

    values: Arrays
    counts: Arrays  # "count", "omitted", and the undefined pairs of each kind
    # The number of undefined items, by metric and cause.
    undefined: Counter[tuple[str, str]] = field(default_factory=Counter)
    groups: list[Labels] = field(default_factory=list)  # strings may still be packed
    averaged: dict[str, str] = field(default_factory=dict)  # what each metric is averaged over
    weights: Arrays = field(default_factory=dict)  # each item's weight, during averaging
    variances: dict[str, list[Variances]] = field(default_factory=dict)
    # For each metric, batches of the label columns of the series that its average excludes.
    excluded: dict[str, list[list[Labels]]] = field(default_factory=dict)

    def take(self, rows: NDArray[np.integer]) -> "Scores":
        """Return the items at `rows`, with `undefined` empty."""

        def take_rows(arrays: list[NDArray[Any]]) -> NDArray[Any]:
            (array,) = arrays
            return create_zero_counts(len(rows)) if array.strides == (0,) else array[rows]

        return combine_scores([self], take_rows, Counter())


def combine_scores(
    parts: Sequence[Scores],
    join: Callable[[list[Any]], NDArray[Any]],
    undefined: Counter[tuple[str, str]] | None = None,
) -> Scores:
    """Apply `join` to the parts' arrays of each name. A count that a part lacks is 0."""
    # Metrics share their weight arrays, so results are cached by the ids of the inputs. The cache
    # also holds the inputs, which keeps those ids from being reused.
    cache: dict[tuple[int, ...], tuple[NDArray[Any], list[NDArray[Any]]]] = {}

    def join_by_name(part_arrays: list[Arrays]) -> Arrays:
        joined = {}
        for name in dict.fromkeys(itertools.chain(*part_arrays)):
            inputs = []
            for arrays, part in zip(part_arrays, parts, strict=True):
                if name in arrays:
                    inputs.append(arrays[name])
                else:
                    inputs.append(create_zero_counts(part.counts["count"].size))
            key = tuple(map(id, inputs))
            if key not in cache:
                cache[key] = join(inputs), inputs
            joined[name], _ = cache[key]
        return joined

    excluded: dict[str, list[list[Labels]]] = {}
    for part in parts:
        for name, batches in part.excluded.items():
            excluded.setdefault(name, []).extend(batches)
    if undefined is None:
        undefined = sum((part.undefined for part in parts), Counter())
    return dataclasses.replace(
        parts[0],
        excluded=excluded,
        values=join_by_name([part.values for part in parts]),
        counts=join_by_name([part.counts for part in parts]),
        weights=join_by_name([part.weights for part in parts]),
        undefined=undefined,
    )


def is_all_zero(counts: NDArray[Any]) -> bool:
    if counts.strides == (0,):
        counts = counts[:1]
    return not counts.max(initial=0)


def create_zero_counts(size: int) -> NDArray[np.int64]:
    """Return `size` zeros as a broadcast array, which takes no memory."""
    return np.ndarray(size, np.int64, bytes(8), strides=(0,))
