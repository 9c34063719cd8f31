"""The length of each series' season."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.matching import Lookup, format_label
from errfold.grouping.objects import convert_objects_to_labels
from errfold.grouping.values import Labels
from errfold.messages import Parameter
from errfold.runtime.arguments import validate_integer

Season = int | Mapping[Any, int]  # a mapping's key type is invariant, so no narrower one would do

MAX_SEASON = 100_000_000
_SEASON = Parameter("season")


class Seasons:
    """One length for all series, or a length for each label."""

    def __init__(self, season: Season, key_count: int) -> None:
        self._lookup: Lookup | None = None
        if not hasattr(season, "items"):
            self._lengths = np.array([_validate_length(season)])
            return
        if not key_count:
            raise InputError("{season} is a mapping from label to length, so it needs {series}")
        keys = []
        lengths = []
        for key, length in season.items():
            keys.append(key if isinstance(key, tuple) else (key,))
            lengths.append(_validate_length(length))
        if {len(key) for key in keys} != {key_count}:
            raise InputError(
                "each key of {season} must have {count} label(s), as a series has", count=key_count
            )
        self._lookup = Lookup([_convert_keys(column) for column in zip(*keys, strict=True)])
        self._lengths = np.array(lengths)

    def get_lengths(self, labels: Sequence[Labels], series_count: int) -> NDArray[np.int64]:
        if self._lookup is None:
            return np.broadcast_to(self._lengths, series_count)
        rows = self._lookup.find_rows(labels)
        if (rows < 0).any():
            label = format_label(labels, rows.argmin())
            raise InputError("{season} has no length for the series {label}", label=label)
        return self._lengths[rows]


def _convert_keys(keys: Sequence[object]) -> Labels:
    if not any(isinstance(key, str) for key in keys):
        return convert_objects_to_labels(_SEASON, list(keys))
    # Keys such as {7: 12, "A1": 4} are for the labels of a CSV file, which are all text.
    texts = []
    for key in keys:
        texts.append(
            None if key is None else convert_objects_to_labels(_SEASON, [key]).to_text().values[0]
        )
    return convert_objects_to_labels(_SEASON, texts)


def _validate_length(season: object) -> int:
    length = validate_integer("season", season, minimum=1)
    if length > MAX_SEASON:
        raise InputError(
            "{season} must be at most {limit:,}, not {length:,}", limit=MAX_SEASON, length=length
        )
    return length
