"""Labels as JSON and arrays, for checkpoints. docs/streaming.md describes the format."""

import datetime
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.values import Labels, get_zone, get_zone_name, to_object_array
from errfold.runtime.libraries import import_optional

Arrays = dict[str, NDArray[Any]]


def serialize_labels(name_template: str, labels: Labels, arrays: Arrays) -> dict[str, object]:
    """Return the header entry of `labels`, and add their arrays to `arrays`.

    `name_template` has a `{}` field for the role of each array.
    """
    arrays[name_template.format("nulls")] = labels.get_null_mask()
    entry: dict[str, object] = {"values": None, "zone": labels.zone, "order": None}
    if labels.values.dtype == object:
        entry["values"] = [_encode_json(item) for item in labels.to_array()]
    else:
        arrays[name_template.format("labels")] = labels.values
    if labels.order is not None:
        entry["order"] = serialize_labels(
            f"{name_template}_order", labels.order.unpack_strings(), arrays
        )
    return entry


def deserialize_labels(
    name_template: str, entry: dict[str, Any] | list[object] | None, arrays: Arrays
) -> Labels:
    if not isinstance(entry, dict):  # version 1 stores only the values
        entry = {"values": entry, "zone": None, "order": None}
    nulls = arrays[name_template.format("nulls")]
    if entry["values"] is None:
        values = arrays[name_template.format("labels")]
    else:
        values = to_object_array([_decode_json(item) for item in entry["values"]])
    if values.shape != nulls.shape or nulls.dtype != bool or values.dtype.kind not in "biufMmO":
        raise InputError("its label arrays have an invalid shape or dtype")
    categories = None
    if entry["order"]:
        categories = deserialize_labels(f"{name_template}_order", entry["order"], arrays)
    return Labels(values, nulls, entry["zone"], categories)


def _encode_json(item: object) -> object:
    if isinstance(item, np.number):
        return item.item()
    if isinstance(item, str | int | float | None):
        return item
    class_name = next(base.__name__ for base in type(item).__mro__ if base.__name__ in _CODECS)
    return [class_name, *_CODECS[class_name].encode(item)]


def _decode_json(item: object) -> object:
    if not isinstance(item, list):
        return item
    return _CODECS[item[0]].decode(*item[1:])


def _decode_period(ordinal: int, frequency: str) -> object:
    return import_optional("pandas", None).Period(ordinal=ordinal, freq=frequency)


def _decode_interval(left: object, right: object, closed: str) -> object:
    return import_optional("pandas", None).Interval(_decode_json(left), _decode_json(right), closed)


def _decode_timestamp(utc_time: str, zone: str | None) -> datetime.datetime:
    time = import_optional("pandas", None).Timestamp(np.datetime64(utc_time))
    return time if zone is None else time.tz_localize("UTC").tz_convert(get_zone(zone))


def _decode_timedelta(text: str) -> datetime.timedelta:
    return import_optional("pandas", None).Timedelta(text)


def _decode_cftime(text: str, microsecond: int, calendar: str, has_year_zero: bool) -> object:
    # Unlike the constructor, `num2date` returns the calendar's subclass, as xarray does.
    date = import_optional("cftime", None).num2date(
        0, f"days since {text}", calendar, True, False, has_year_zero
    )
    return date.replace(microsecond=microsecond)


class _Codec(NamedTuple):
    encode: Callable[[Any], list[object]]  # returns the arguments of `decode`
    decode: Callable[..., object]


# By class name.
_CODECS = {
    "Decimal": _Codec(lambda item: [str(item)], Decimal),
    "UUID": _Codec(lambda item: [str(item)], uuid.UUID),
    "bytes": _Codec(lambda item: [item.hex()], bytes.fromhex),
    "time": _Codec(lambda item: [item.isoformat()], datetime.time.fromisoformat),
    "Period": _Codec(lambda item: [item.ordinal, item.freqstr], _decode_period),
    "Interval": _Codec(
        lambda item: [_encode_json(item.left), _encode_json(item.right), item.closed],
        _decode_interval,
    ),
    "Timestamp": _Codec(
        lambda item: [str(item.asm8), item.tz and get_zone_name(item.tz)], _decode_timestamp
    ),
    "datetime": _Codec(  # `cftime.datetime`; a `datetime.datetime` is stored in an array
        lambda item: [
            item.isoformat(timespec="seconds"),
            item.microsecond,
            item.calendar,
            item.has_year_zero,
        ],
        _decode_cftime,
    ),
    "Timedelta": _Codec(lambda item: [item.isoformat()], _decode_timedelta),
}
