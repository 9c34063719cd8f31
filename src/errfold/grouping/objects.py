"""Converting Python objects to labels."""

import collections
import datetime
import itertools
import numbers
import types
import uuid
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.key_table import Codes, KeyTable
from errfold.grouping.values import (
    Labels,
    create_mixed_zones_error,
    get_label_kind,
    get_zone_name,
    to_object_array,
)
from errfold.messages import Parameter
from errfold.runtime.libraries import get_library_name
from errfold.runtime.options import OPTIONS


def is_missing(item: object) -> bool:
    """Return whether `item` is None, or a null object of pandas or NumPy."""
    return item is None or type(item).__name__ in ("NAType", "NaTType", "MaskedConstant")


def factorize_objects(array: NDArray[Any]) -> Codes:
    """Return keys that are equal only for equal items of an object or `StringDType` vector.

    An item's bytes are a pointer or a short string. If those repeat, Python hashes each only once.
    """
    sample = array[: OPTIONS.object_sample_rows]
    max_distinct_count = OPTIONS.max_distinct_object_share * sample.size
    if sample.size == array.size or _factorize_item_bytes(sample)[1].size > max_distinct_count:
        return _hash_objects(array)
    codes, first_rows = _factorize_item_bytes(array)
    return _hash_objects(array[first_rows])[codes - 1]


def _factorize_item_bytes(array: NDArray[Any]) -> tuple[Codes, Codes]:
    """Return each row's code, and each code's first row. NumPy has no `view` for these dtypes."""
    array = np.ascontiguousarray(array)
    word_type = np.dtype(np.intp)
    interface = {
        "data": (array.ctypes.data, True),
        "shape": (array.nbytes // word_type.itemsize,),
        "typestr": word_type.str,
        "version": 3,
    }
    words = np.asarray(types.SimpleNamespace(__array_interface__=interface))
    codes = np.empty(array.size, np.int32)
    return codes, KeyTable(array.itemsize // word_type.itemsize).encode(words, codes)


def _hash_objects(array: NDArray[Any]) -> Codes:
    keys_by_item: dict[object, int] = collections.defaultdict(itertools.count().__next__)
    keys = np.fromiter(map(keys_by_item.__getitem__, array.tolist()), np.int32, len(array))
    if any(getattr(item, "tzinfo", None) for item in itertools.islice(keys_by_item, 3)):
        # Python compares the two occurrences of a time at a clock change as equal.
        return np.arange(len(array), dtype=np.int32)
    return keys


def convert_objects_to_labels(name: str | Parameter, items: list[Any]) -> Labels:
    """Convert `items` to labels of one dtype. Error messages call them `name`."""
    if set(map(type, items)) == {str}:
        return Labels(to_object_array(items))
    nulls = np.array([is_missing(item) or item != item for item in items], bool)
    originals = list(itertools.compress(items, ~nulls))
    normalized = [_normalize_label(name, item) for item in originals]
    examples_by_kind = dict(zip(map(get_label_kind, normalized), originals, strict=True))
    if len(examples_by_kind) > 1:
        first, second, *_ = examples_by_kind.values()
        raise InputError(
            "{name:argument} mixes kinds of label, such as {first!r} and {second!r}",
            name=name,
            first=first,
            second=second,
        )
    zone = None
    if "number" in examples_by_kind:
        valid_values = _convert_numbers(normalized)
    elif normalized and isinstance(normalized[0], np.datetime64 | np.timedelta64):
        valid_values = np.array(normalized)
        zone = _get_common_zone(originals)
    else:
        valid_values = to_object_array(normalized)
    values = np.zeros(len(items), valid_values.dtype)
    values[~nulls] = valid_values
    return Labels(values, nulls, zone)


def create_label_type_error(name: str | Parameter, example: object) -> InputError:
    return InputError(
        "{name:argument} must hold labels (numbers, strings, bytes, times, UUIDs, intervals or "
        "categoricals), not {example!r:.80}",
        name=name,
        example=example,
    )


def _convert_numbers(items: list[Any]) -> NDArray[Any]:
    """Return a numeric array, or an object array if no dtype represents all `items` exactly."""
    array = np.array(items)
    if array.dtype.kind == "f" and not any(isinstance(item, float) for item in items):
        array = np.array(items, np.uint64) if min(items) >= 0 else to_object_array(items)
    return array if array.tolist() == items else to_object_array(items)  # floats round integers


def _get_common_zone(times: list[Any]) -> str | None:
    """Return the first time's zone. Raise if some `times` are naive and some are not."""
    aware_times = [time for time in times if getattr(time, "tzinfo", None)]
    if not aware_times:
        return None
    if len(aware_times) < len(times):
        naive_time = next(time for time in times if not getattr(time, "tzinfo", None))
        raise create_mixed_zones_error(aware_times[0], naive_time)
    return get_zone_name(aware_times[0].tzinfo)


def _normalize_label(name: str | Parameter, item: object) -> object:
    """Return `item` as the canonical type for its kind of label."""
    if isinstance(item, str):
        return str.__str__(item[:])
    if isinstance(item, bytes):
        return bytes(item)
    if hasattr(item, "asm8"):  # a pandas time, to the nanosecond and in UTC
        return item.asm8
    if isinstance(item, datetime.datetime) and item.tzinfo:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(item, datetime.date | np.datetime64):
        return np.datetime64(item)
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return np.timedelta64(item)
    if isinstance(item, np.generic) and get_label_kind(item) == "number":
        return item.item()
    if isinstance(item, numbers.Integral | float | Decimal | datetime.time | uuid.UUID):
        return item
    if get_library_name(item) == "pandas" and type(item).__name__ in ("Period", "Interval"):
        return item
    if get_library_name(item) == "cftime":  # a date in a climate model's calendar
        return item
    raise create_label_type_error(name, item)
