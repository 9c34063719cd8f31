"""The key columns of a result, and their positions on a plot's axis."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.values import Labels, to_object_array
from errfold.output import frames, rendering
from errfold.runtime.libraries import get_library_name, import_optional

if TYPE_CHECKING:
    from matplotlib.axis import XAxis, YAxis

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Text properties that stop Matplotlib from typesetting a user's labels.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_MAX_LABEL_LENGTH = 32
_MAX_TICKS = 13
# Matplotlib's date axes cover only the years 1 to 9999. These are their days since 1970.
_MIN_DAY = -719_162
_MAX_DAY = 2_932_896
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_IDENTIFIER_PATTERN = re.compile(
    r"(.*_)?(id|code|(station|gauge|gage|site|basin|catchment)s?(_?(id|no|number))?)", re.I
)
_MAP_AXIS_PATTERNS = {
    "X": re.compile(r"[ngr]?x[ct]?|rlon|west_east|easting", re.I),
    "Y": re.compile(r"[ngr]?y[ct]?|rlat|south_north|northing", re.I),
}
_SEASONS = ["DJF", "MAM", "JJA", "SON"]
_CALENDAR_FIELDS = ("year", "quarter", "month", "dayofyear")
_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


@dataclasses.dataclass
class Key:
    """A factorized key column: its sorted distinct `labels`, and each row's index in `codes`."""

    name: str
    labels: Labels
    codes: Indices
    attrs: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.unit = self.attrs.get("units")
        self.is_date = False
        self.is_numeric = False
        self.positions = self._compute_positions()  # None for nominal labels, which have no order

    @classmethod
    def from_column(cls, name: str, column: Labels, attrs: Mapping[str, str]) -> Self:
        labels, codes = frames.factorize_sorted(column)
        if labels.is_text and labels.order is None and set(labels.to_plain()) <= set(_SEASONS):
            order = np.argsort([_SEASONS.index(label) for label in labels.values])
            labels = labels.take(order)
            codes = np.argsort(order)[codes]
        return cls(str(name), labels, codes, attrs)

    @classmethod
    def combine(cls, keys: Sequence[Key]) -> Key:
        """Return a key with a label for each combination of `keys` that occurs."""
        combinations, codes = np.unique([key.codes for key in keys], axis=1, return_inverse=True)
        texts = []
        for key, key_codes in zip(keys, combinations, strict=True):
            texts.append(np.array(key.format_labels(), object)[key_codes])
        names = to_object_array([" / ".join(parts) for parts in zip(*texts, strict=True)])
        return cls(", ".join(key.name for key in keys), Labels(names), codes.ravel())

    def __len__(self) -> int:
        return len(self.labels.values)

    @property
    def title(self) -> str:
        return shorten_label(self.name, 60) + (
            f" ({shorten_label(self.unit)})" if self.unit else ""
        )

    @property
    def is_latitude(self) -> bool:
        return self.is_numeric and is_geographic("latitude", self.name, self.attrs)

    @property
    def is_longitude(self) -> bool:
        return self.is_numeric and is_geographic("longitude", self.name, self.attrs)

    def is_map_axis(self, axis_name: str) -> bool:
        """Return whether it is the "X" or "Y" axis of a map, geographic or projected."""
        matches_name = bool(_MAP_AXIS_PATTERNS[axis_name].fullmatch(self.name))
        is_named = matches_name or self.attrs.get("axis") == axis_name
        is_angle = self.is_longitude if axis_name == "X" else self.is_latitude
        return is_angle or (is_named and self.is_numeric)

    @property
    def is_identifier(self) -> bool:
        """Whether its labels are nominal, even if they are numbers."""
        is_declared = self.attrs.get("cf_role", "").endswith("_id")
        return is_declared or bool(_IDENTIFIER_PATTERN.fullmatch(self.name))

    @property
    def is_regular(self) -> bool:
        """Whether it is a time or a map axis. Those have regular steps, unlike leads or levels."""
        is_time = not self.is_numeric or self.name.lower() in _CALENDAR_FIELDS
        return is_time or self.is_map_axis("X") or self.is_map_axis("Y")

    @property
    def is_index(self) -> bool:
        """Whether it is an index into a plain array, whose first row belongs at the top."""
        return bool(re.fullmatch(r"index_\d+", self.name))

    @property
    def increases_downward(self) -> bool:
        """Whether it is a depth or a pressure, by the CF conventions."""
        is_pressure = self.unit in ("Pa", "hPa", "mbar", "millibar", "millibars")
        return self.attrs.get("positive", "down" if is_pressure else "").lower() == "down"

    def format_labels(self, indices: Indices | list[int] | slice = slice(None)) -> list[str]:
        if self.labels.values.dtype.kind == "m" and self.positions is not None:
            return [f"{position:g}" for position in self.positions[indices]]
        labels = self.labels.take(indices).to_plain()
        if self.labels.values.dtype.kind == "f":  # 71.2, and not 71.19999999999999
            labels = [None if label is None else f"{label:.14g}" for label in labels]
        elif get_library_name(self.labels.example) == "cftime":
            labels = [label and label.removesuffix(" 00:00:00") for label in labels]
        return [rendering.format_printable(label) for label in labels]

    def format_tick_labels(self, indices: Indices | list[int] | slice) -> list[str]:
        return [shorten_label(text) for text in self.format_labels(indices)]

    def qualify_labels(self) -> Key:
        """Return a key in which numeric labels include the name and unit, as in "lead 6 hours"."""
        if not self.is_numeric:
            return self
        texts = [f"{self.name} {text} {self.unit or ''}".rstrip() for text in self.format_labels()]
        return Key(self.name, Labels(to_object_array(texts)), self.codes)

    def label_axis(self, axis: XAxis | YAxis) -> None:
        """Give `axis` this key's title, and ticks for its positions."""
        axis.set_label_text(self.title, **PLAIN_TEXT)
        matplotlib = import_optional("matplotlib", "plot")
        positions = self.positions
        assert positions is not None
        extent = np.ptp(positions)
        tick_capacity = 22 if axis.axis_name == "x" else _MAX_TICKS  # panels are wider than tall
        if self.is_date:
            locator = matplotlib.dates.AutoDateLocator(minticks=3, maxticks=8)
            axis.set_major_locator(locator)
            axis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
        elif not self.is_numeric:
            indices = _select_ticks(positions, min_distance=extent / 8)
            axis.set_ticks(positions[indices], self.format_tick_labels(indices), **PLAIN_TEXT)
            rotate_crowded_labels(axis)
        elif len(self) <= _MAX_TICKS and (abs(np.diff(positions)) * tick_capacity >= extent).all():
            texts = [f"{tick:.10g}" if tick % 1 == 0 else f"{tick:.5g}" for tick in positions]
            axis.set_ticks(positions, texts)
        else:
            are_integers = not (positions % 1).any()
            steps = [1, 3, 6, 10] if self.is_latitude or self.is_longitude else [1, 2, 5, 10]
            locator = matplotlib.ticker.MaxNLocator(7, steps=steps, integer=are_integers)
            axis.set_major_locator(locator)

    def _compute_positions(self) -> Floats | None:
        """Return each label's axis position. This also sets `is_date`, `is_numeric` and `unit`."""
        labels = self.labels
        example = labels.example
        values = labels.values
        kind = values.dtype.kind
        if labels.get_null_mask().any() or self.is_identifier or example is None:
            return None
        if labels.order is None and hasattr(example, "ordinal"):
            return np.array([period.ordinal for period in values], float)
        if labels.order is not None or (kind == "O" and get_library_name(example) == "pandas"):
            return np.arange(len(self), dtype=float)  # categories or intervals
        if get_library_name(example) == "cftime":
            return np.array([(time - example).total_seconds() for time in values])
        if labels.zone is not None:
            values = np.array([time.replace(tzinfo=None) for time in labels.to_array()], "M8[us]")
        elif labels.is_text and all(map(_ISO_DATE_PATTERN.fullmatch, values)):  # as read from CSV
            with contextlib.suppress(ValueError):
                values = values.astype("M8[us]")
        if values.dtype.kind == "M":
            days: Floats = import_optional("matplotlib.dates", "plot").date2num(values)
            margin = 0.5 * np.ptp(days) + 1000  # the axis extends beyond the labels
            self.is_date = bool(_MIN_DAY + margin < days.min() <= days.max() < _MAX_DAY - margin)
            return days
        if kind == "m":
            values, self.unit = _convert_to_whole_unit(values)
        self.is_numeric = kind in "iufm" and bool(np.isfinite(values).all())
        if not self.is_numeric:
            return None
        positions = values.astype(float)
        return _unwrap_longitudes(positions) if self.is_longitude else positions


def _select_ticks(positions: Floats, min_distance: float) -> list[int]:
    """Return indices into the sorted `positions` that are more than `min_distance` apart."""
    indices = []
    index = 0
    while index < len(positions):
        indices.append(index)
        index = int(np.searchsorted(positions, positions[index] + min_distance, "right"))
    return indices


def _convert_to_whole_unit(durations: NDArray[np.timedelta64]) -> tuple[Floats, str]:
    """Express `durations` in the largest unit in which all are integers, or else in seconds."""
    seconds = durations.astype("m8[ns]") / np.timedelta64(1, "s")
    for unit, length in _SECONDS_PER_UNIT.items():
        if not (seconds % length).any():
            return seconds / length, unit
    return seconds, "seconds"


def _unwrap_longitudes(longitudes: Floats) -> Floats:
    """Make a region contiguous if it wraps around, as one from 350 to 10 degrees does."""
    gaps = np.diff(longitudes)
    if len(gaps) < 2 or gaps.max() < 2 * max(np.median(gaps), 360 - np.ptp(longitudes)):
        return longitudes
    is_west = np.arange(len(longitudes)) > gaps.argmax()
    unwrapped = np.where(is_west, longitudes - 360, longitudes)
    return unwrapped + 360 if longitudes[0] < 0 else unwrapped


def is_geographic(standard_name: str, name: str, attrs: Mapping[str, str]) -> bool:
    """Recognise a "latitude" or a "longitude", by the CF conventions or by its name."""
    direction = "north" if standard_name == "latitude" else "east"
    is_declared = (
        attrs.get("standard_name") == standard_name or attrs.get("units") == f"degrees_{direction}"
    )
    return is_declared or str(name).lower() in (standard_name, standard_name[:3])


def shorten_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Elide the middle, since long names often differ only at their ends."""
    text = rendering.format_printable(text)
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def rotate_crowded_labels(axis: XAxis | YAxis) -> None:
    """Rotate the tick labels of a horizontal axis, if they would overlap."""
    labels = axis.get_ticklabels()
    if axis.axis_name != "x" or len(labels) * max(len(label.get_text()) for label in labels) <= 45:
        return
    for label in labels:
        label.set(rotation=40 if len(labels) < 20 else 90, ha="right", rotation_mode="anchor")
