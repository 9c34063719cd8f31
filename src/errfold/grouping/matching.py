"""Matching the labels of two inputs, where one may have them only as strings."""

import datetime
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.index import AnyLabels, EncodedLabels
from errfold.grouping.key_kernels import remap_codes
from errfold.grouping.key_table import Codes
from errfold.grouping.objects import convert_objects_to_labels
from errfold.grouping.values import (
    Labels,
    create_mixed_zones_error,
    get_label_kind,
    to_object_array,
)
from errfold.runtime.buffers import ensure_capacity

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_NUMBER = re.compile(rf"-?({_INTEGER.pattern})(\.[0-9]+)?([eE][+-]?[0-9]{{1,3}})?")
_TIME = re.compile(
    r"(\d{4}-\d\d(?:-\d\d(?:[T ]\d\d(?::\d\d){0,2}(?:\.\d{1,9})?)?)?)"
    r"(?: ?(Z|UTC|[+-]\d\d(?::?\d\d)?))?"
)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MAX_INTEGER_LENGTH = 20  # characters, of an int64 or a uint64


def parse_time(text: str) -> tuple[np.datetime64, np.timedelta64 | None] | None:
    """Parse an ISO 8601 date or time into its local time and its UTC offset, if it has one."""
    if not (match := _TIME.fullmatch(text)):
        return None
    local_time, zone = match.groups()
    try:
        if zone is None:
            return np.datetime64(local_time), None
        offset = datetime.time.fromisoformat(f"00:00{zone.replace('UTC', 'Z')}").utcoffset()
        return np.datetime64(local_time), np.timedelta64(offset)
    except ValueError:  # such as month 13
        return None


def parse_number(text: str) -> Decimal | None:
    """Parse a number in canonical format. Return None for any other text, such as "007"."""
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def infer_label_type(labels: Labels) -> Labels:
    """Convert strings to integers or times if all of them parse, or else return `labels`."""
    parsed = parse_time(labels.example or "") if labels.is_text else None
    if parsed is None:
        return infer_integer_labels(labels)
    time, offset = parsed
    if time.dtype == "M8[M]":  # a month stays a string, which may have to match a period
        return labels
    reference = Labels(np.array([time]), zone=None if offset is None else "UTC")
    times, is_unparsed = _parse_labels(labels, reference)
    return labels if is_unparsed.any() else times


def infer_integer_labels(labels: Labels) -> Labels:
    """Convert strings to integers if that is lossless: a single "007" keeps them all strings."""
    if not labels.is_text or not _INTEGER.fullmatch(labels.example or ""):
        return labels
    strings = labels.to_plain()
    for text in strings:
        if text is not None and (len(text) > _MAX_INTEGER_LENGTH or not _INTEGER.fullmatch(text)):
            return labels
    integers = convert_objects_to_labels(
        "", [None if text is None else int(text) for text in strings]
    )
    return labels if integers.values.dtype == object else integers


def _parse_labels(labels: Labels, reference: Labels) -> tuple[Labels, NDArray[np.bool_]]:
    """Parse strings as labels of the kind of `reference`. Also return a mask of the failures."""
    example = reference.example
    if not labels.is_text or reference.is_text or example is None:
        return labels, np.zeros(len(labels.values), bool)
    strings = labels.to_plain()
    if reference.values.dtype.kind in "biufM" or get_label_kind(example) == "number":
        items = [None if text is None else _parse_label(text, reference) for text in strings]
    else:
        labels_by_text = dict(zip(reference.to_plain(), reference.to_array(), strict=True))
        items = [labels_by_text.get(text) for text in strings]
    parsed = convert_objects_to_labels("", items)._replace(zone=reference.zone)
    return parsed, parsed.get_null_mask() & ~labels.get_null_mask()


def _parse_label(text: str, reference: Labels) -> object:
    """Return `text` as a value of the dtype of `reference`, or None if it does not parse."""
    dtype = reference.values.dtype
    if dtype.kind == "b":
        return _BOOLEANS.get(text.casefold())
    if dtype.kind == "M":
        if (parsed := parse_time(text)) is None:
            return None
        time, offset = parsed
        if (offset is None) != (reference.zone is None):
            return None
        return time if offset is None else time - offset
    if (number := parse_number(text)) is None:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return dtype.type(text).item()
    if dtype.kind == "O":
        return number
    is_in_range = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return int(number) if is_in_range and number == int(number) else None


class _LookupTable(NamedTuple):
    groups: GroupIndex
    rows: NDArray[np.int64]  # for each group; the last item is -1, for all groups added later


class Lookup:
    """Finds rows of the distinct `keys` by value, even if a query has other types.

    A string matches the label that it parses to: "7" the integer, and "2024-01-31" the date.
    """

    def __init__(self, keys: Sequence[Labels]) -> None:
        self.keys = list(keys)
        self._tables: dict[object, _LookupTable] = {}
        self._lock = threading.Lock()

    def find_rows(self, queries: Sequence[Labels]) -> NDArray[np.int64]:
        """Return the row of each combination of labels in the columns `queries`, or -1."""
        if not queries:
            return np.zeros(1, np.int64)
        for key, query in zip(self.keys, queries, strict=True):
            _validate_zones(key, query)
        rows = self._find_exact_rows(queries)
        unmatched = np.flatnonzero(rows < 0)
        if unmatched.size and any(query.is_text for query in queries):
            for normalize in _NORMALIZERS:
                normalized = [_map_strings(query.take(unmatched), normalize) for query in queries]
                rows[unmatched] = np.maximum(rows[unmatched], self._find_exact_rows(normalized))
        return rows

    def _find_exact_rows(self, queries: Sequence[Labels]) -> NDArray[np.int64]:
        with self._lock:
            table = self._get_table(queries)
            columns, unparsed_masks = zip(*map(_parse_labels, queries, self.keys), strict=True)
            rows: NDArray[np.int64] = table.rows.take(table.groups.encode(columns), mode="clip")
        rows[np.any(unparsed_masks, axis=0)] = -1
        return rows

    def _get_table(self, queries: Sequence[Labels]) -> _LookupTable:
        """Return the table for the dtypes of `queries`, from the cache if possible."""
        dtypes = tuple(
            query.values.dtype if key.is_text and not query.is_text else None
            for key, query in zip(self.keys, queries, strict=True)
        )
        # Strings match objects and durations by their formatted values, which differ per query.
        is_query_specific = any(dtype is not None and dtype.kind in "Om" for dtype in dtypes)
        if is_query_specific or dtypes not in self._tables:
            self._tables[dtypes] = self._build_table(queries)
        return self._tables[dtypes]

    def _build_table(self, queries: Sequence[Labels]) -> _LookupTable:
        """Factorize the keys, with their strings parsed as the kinds of `queries`."""
        columns, unparsed_masks = zip(*map(_parse_labels, self.keys, queries), strict=True)
        parsed_rows = np.flatnonzero(~np.any(unparsed_masks, axis=0))
        group_index = GroupIndex(len(columns))
        groups = group_index.encode([column.take(parsed_rows) for column in columns])
        rows = np.full(len(group_index) + 1, -1)
        rows[groups] = parsed_rows
        duplicates = np.flatnonzero(rows[groups] != parsed_rows)
        if duplicates.size:
            raise InputError(
                "{first} and {second} parse to the same label: use one format",
                first=format_label(self.keys, parsed_rows[duplicates[0]]),
                second=format_label(self.keys, rows[groups[duplicates[0]]]),
            )
        return _LookupTable(group_index, rows)


class Matcher:
    """Caches a `Lookup` for labels that arrive in chunks. It is not thread-safe."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self.groups = GroupIndex(len(lookup.keys))
        self._rows_by_group = np.zeros(0, np.int32)

    def encode_labels(self, labels: AnyLabels) -> EncodedLabels:
        (index,) = self.groups.indexes
        return EncodedLabels(index.factorize(labels), index)

    def find_rows(self, groups: Codes) -> Codes:
        """Return the lookup's row, or -1, for each of `groups`, which index `self.groups`."""
        new_groups = self.groups.get_new_groups(groups)
        if new_groups.size:
            self._rows_by_group = ensure_capacity(self._rows_by_group, len(self.groups))
            labels = self.groups.get_packed_labels(new_groups)
            self._rows_by_group[new_groups] = self._lookup.find_rows(labels)
        rows = groups.copy()
        remap_codes(rows, self._rows_by_group)
        return rows


def format_label(columns: Sequence[Labels], row: int | np.integer) -> str:
    """Format one row of labels for a message."""
    return ", ".join(repr(column.take([row]).to_plain()[0]) for column in columns)


def _validate_zones(first: Labels, second: Labels) -> None:
    are_times = first.values.dtype.kind == second.values.dtype.kind == "M"
    if (
        are_times
        and first.example is not None
        and second.example is not None
        and (first.zone is None) != (second.zone is None)
    ):
        raise create_mixed_zones_error(first.example, second.example)


# The other input may be a CSV file, whose labels are trimmed and NFC-normalized, and in which
# pandas writes the integer 7 as 7.0 if its column has a null.
_NORMALIZERS: list[Callable[[str], str]] = [
    lambda text: unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip(" "),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: f"{text}.0" if _INTEGER.fullmatch(text) else text,
    lambda text: text[:-2] if text.endswith(".0") and _INTEGER.fullmatch(text[:-2]) else text,
]


def _map_strings(labels: Labels, function: Callable[[str], str]) -> Labels:
    if not labels.is_text:
        return labels
    strings = [function(text or "") for text in labels.to_plain()]
    return Labels(to_object_array(strings), labels.nulls)
