"""A column of labels, and its conversions to arrays, Python values and strings."""

import datetime
import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping import packed_strings
from errfold.runtime.libraries import import_optional

RowSelection = slice | list[Any] | NDArray[np.integer | np.bool_]

_NULL_VALUES = {"f": np.nan, "M": "NaT", "m": "NaT"}  # by dtype kind


class Labels(NamedTuple):
    """Numbers, times, strings, or objects of one kind, such as UUIDs or pandas Periods.

    Strings are objects, except as the input or output of an index, where they may be packed.
    """

    values: NDArray[Any]
    nulls: NDArray[np.bool_] | None = None  # where this is True, the value is undefined
    zone: str | None = None  # of times, whose values are in UTC: a name, or an offset like "+05:30"
    order: "Labels | None" = None  # the categories of an ordered categorical

    @property
    def example(self) -> Any:
        """The first label that is not null, or None."""
        row = 0 if self.nulls is None or not self.nulls.size else self.nulls.argmin()
        values = self.take(slice(row, row + 1)).unpack_strings().to_array()
        is_null = not values.size or (self.nulls is not None and self.nulls[row])
        return None if is_null else values[0]

    @property
    def is_text(self) -> bool:
        kind = self.values.dtype.kind
        return kind == "S" or (kind == "O" and isinstance(self.example, str | None))

    def get_null_mask(self) -> NDArray[np.bool_]:
        return np.zeros(len(self.values), bool) if self.nulls is None else self.nulls

    def take(self, rows: RowSelection) -> "Labels":
        nulls = None if self.nulls is None else self.nulls[rows]
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
            values = self.values.take(rows)  # faster than indexing, for strings
        else:
            values = self.values[rows]
        return Labels(values, nulls, self.zone, self.order)

    def unpack_strings(self) -> "Labels":
        is_packed = self.values.dtype.kind == "S"
        return self._replace(values=packed_strings.unpack(self.values)) if is_packed else self

    def to_array(self) -> NDArray[Any]:
        """Return the labels with NaN, NaT or None for null. Zone-aware times are objects."""
        values = self.values if self.zone is None else _localize_times(self.values, self.zone)
        if self.nulls is None or not self.nulls.any():
            return values
        null = _NULL_VALUES.get(values.dtype.kind)
        array = values.astype(object if null is None else values.dtype)
        array[self.nulls] = null
        return array

    def to_plain(self) -> list[Any]:
        """Convert the labels losslessly to numbers, booleans or strings, with None for null."""
        values = self.unpack_strings().values
        kind = self.values.dtype.kind
        if self.zone is not None:
            times = _localize_times(values, self.zone)
            values = to_object_array([time.isoformat() for time in times])
        elif kind == "M":
            unit = _find_display_unit(values[~self.get_null_mask()])
            values = np.datetime_as_string(values, unit)  # type: ignore[arg-type]
        elif kind == "m":
            durations, indices = np.unique(values, return_inverse=True)
            values = to_object_array(list(map(_format_duration, durations)))[indices]
        elif kind == "f" and values.itemsize < 8:
            values = values.astype(str).astype(float)  # 0.1, and not 0.10000000149
        elif kind == "O" and not isinstance(self.example, str | int | None):
            values = to_object_array(list(map(_format_object, values)))
        return Labels(values.astype(object), self.nulls).to_array().tolist()

    def to_text(self) -> "Labels":
        return Labels(to_object_array(list(map(str, self.to_plain()))), self.nulls)


def to_object_array(items: Sequence[object]) -> NDArray[np.object_]:
    return np.fromiter(items, object, len(items))


def _format_object(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return format(item, "f") if isinstance(item, Decimal) else str(item)


def _find_display_unit(times: NDArray[np.datetime64]) -> str | None:
    """Return the coarsest unit in which all `times` are exact, or None for their dtype's unit."""
    if np.datetime_data(times.dtype)[0] in "YM":
        return None
    for unit in ("D", "m", "s"):
        if (times == times.astype(f"M8[{unit}]")).all():
            return unit
    return None


def _format_duration(duration: np.timedelta64) -> str:
    """Format `duration` in its coarsest exact unit, so that the dtype does not affect the text."""
    if np.datetime_data(duration.dtype)[0] not in ("Y", "M", "generic"):  # these vary in length
        for unit in ("D", "h", "m", "s", "ms", "us", "ns"):
            converted = duration.astype(f"m8[{unit}]")
            if converted == duration:
                duration = converted
                break
    text = str(duration)
    return text.removesuffix("s") if text.startswith("1 ") else text


def get_label_kind(item: object) -> object:
    """Return a key that is equal for labels that can be sorted together."""
    if isinstance(item, numbers.Real | Decimal | np.bool_) and not isinstance(item, np.timedelta64):
        return "number"
    return type(item), getattr(item, "freqstr", None), getattr(item, "closed", None)


def get_zone_name(zone: datetime.tzinfo) -> str:
    """Return the name that Arrow gives to `zone`."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return datetime.time(tzinfo=datetime.timezone(offset)).isoformat()[8:] if offset else "UTC"


def get_zone(name: str) -> datetime.tzinfo | None:
    """Return the zone `name`, for display. If the time zone database lacks it, return UTC."""
    if name == "UTC" or name[0] in "+-":
        return datetime.time.fromisoformat(f"00:00{name.replace('UTC', 'Z')}").tzinfo
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        return datetime.UTC


def create_mixed_zones_error(first: object, second: object) -> InputError:
    return InputError(
        "cannot match times that have a time zone with naive times, such as {first} and {second}: "
        "set a time zone on both, or on neither",
        first=first,
        second=second,
    )


def _localize_times(values: NDArray[np.datetime64], zone_name: str) -> NDArray[np.object_]:
    """Convert UTC `values` to zone-aware objects. NaT becomes the epoch."""
    values = np.where(np.isnat(values), np.zeros((), values.dtype), values)
    zone = get_zone(zone_name)
    microseconds = values.astype("M8[us]")
    if (microseconds != values).any():  # `datetime.datetime` has no nanoseconds
        times = import_optional("pandas", None).DatetimeIndex(values, tz="UTC")
    else:
        times = [time.replace(tzinfo=datetime.UTC) for time in microseconds.tolist()]
    return to_object_array([time.astimezone(zone) for time in times])
