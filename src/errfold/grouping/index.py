"""Factorizing one column of labels. Two labels are equal if they get the same code here."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping import packed_strings
from errfold.grouping.key_kernels import remap_codes, repeat_over_runs
from errfold.grouping.key_table import Codes, KeyTable
from errfold.grouping.rounding import round_fractions
from errfold.grouping.sorting import argsort_byte_rows
from errfold.grouping.values import (
    Labels,
    RowSelection,
    create_mixed_zones_error,
    get_label_kind,
    to_object_array,
)
from errfold.messages import Hint
from errfold.runtime.buffers import ensure_capacity
from errfold.runtime.options import OPTIONS

_OBJECT_DTYPE = np.dtype(object)
_WIDEST_DTYPES = {"i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float64)}


class KeyedLabels(NamedTuple):
    """Labels that are slow to read, with an integer key for each row, as in dictionary encoding.

    Within one `namespace`, equal keys mean equal labels, so only a key's first row is read. With
    the namespace None, the keys are valid for these rows only.
    """

    keys: NDArray[np.integer]  # (rows, words)
    namespace: Hashable
    take_labels: Callable[[Codes], "AnyLabels"]
    nulls: NDArray[np.bool_] | None = None
    order: Callable[[], Labels] | None = None  # returns the categories, if they are ordered


class LabelRuns(NamedTuple):
    """Run-length encoded labels: the first row and the label of each run, and the row count."""

    starts: Codes
    heads: "AnyLabels"
    row_count: int


# A list holds consecutive segments of one column.
AnyLabels = Labels | KeyedLabels | LabelRuns | list[Any]


def count_labels(labels: AnyLabels) -> int:
    if isinstance(labels, Labels):
        return len(labels.values)
    if isinstance(labels, KeyedLabels):
        return len(labels.keys)
    if isinstance(labels, LabelRuns):
        return labels.row_count
    return sum(map(count_labels, labels))


def decode_labels(labels: AnyLabels) -> Labels:
    """Return the label of each row, in newly allocated memory."""
    index = LabelIndex()
    codes = index.factorize(labels)
    return index.get_labels(codes)


class EncodedLabels(NamedTuple):
    """A column of labels that `index` has factorized into `codes`."""

    codes: Codes
    index: "LabelIndex"  # type: ignore[assignment]

    def take(self, rows: RowSelection) -> "EncodedLabels":
        return EncodedLabels(self.codes[rows], self.index)

    def decode(self) -> Labels:
        return self.index.get_labels(self.codes)

    def to_keyed_labels(self) -> KeyedLabels:
        return KeyedLabels(
            self.codes[:, None], id(self.index), lambda rows: self.take(rows).decode()
        )


class _KeyCache(NamedTuple):
    """The label codes of the keys seen in one namespace of `KeyedLabels`."""

    table: KeyTable
    label_codes: Codes  # indexed by the codes of `table`
    owner: object  # keeps alive the objects whose addresses identify the namespace
    is_identity: bool = True  # `label_codes[i] == i`, as when there is only one namespace


class LabelIndex:
    """Assigns the codes 1, 2, ... to labels, in first-seen order. Null is always 0."""

    def __init__(self) -> None:
        self._dtype: np.dtype[Any] | None = None  # of the keys; object if they are object ids
        self._table = KeyTable()
        # These three are restored on the labels that `labels` returns.
        self._number_dtype: np.dtype[Any] | None = None
        self._zone: str | None = None
        self._categories: Labels | None = None
        self._narrowest_float: np.dtype[Any] | None = None  # of all the labels that were encoded
        self._long_string_ids: dict[bytes, int] = {}  # each is packed as a placeholder with its id
        self._object_ids: dict[object, int] = {}
        self._key_caches: dict[Hashable, _KeyCache] = {}  # least recently used first

    def __len__(self) -> int:
        return 1 + len(self._table)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_key_caches": {}}  # their namespaces are memory addresses

    def factorize(self, labels: AnyLabels) -> Codes:
        return self.encode(labels, np.empty(count_labels(labels), np.int32))

    def encode(self, labels: AnyLabels, codes: Codes) -> Codes:
        """Fill `codes` with the codes of `labels`, and return it."""
        if (row_count := count_labels(labels)) != codes.size:
            raise InputError(
                "a column returned {row_count:,} labels, but its declared length is {expected:,}",
                row_count=row_count,
                expected=codes.size,
            )
        if isinstance(labels, list):
            ends = np.cumsum([count_labels(segment) for segment in labels])
            for segment, segment_codes in zip(labels, np.split(codes, ends), strict=False):
                self.encode(segment, segment_codes)
            return codes
        if isinstance(labels, LabelRuns):
            repeat_over_runs(labels.starts, self.factorize(labels.heads), codes)
            return codes
        if isinstance(labels, KeyedLabels):
            return self._encode_keyed(labels, codes)
        values, nulls, zone, categories = labels
        if categories is not None:
            self._categories = _merge_categories(self._categories, categories)
        if values.dtype.kind in "fMm":
            nulls = np.isnan(values) if nulls is None else nulls | np.isnan(values)
        if not len(self._table):  # nulls alone do not determine whether the times have a zone
            self._zone = zone or self._zone
        if nulls is not None and nulls.any():
            codes[:] = 0
            codes[~nulls] = self.factorize(Labels(values[~nulls], zone=zone))
        elif values.size:
            self._unify_zones(values, zone)
            keys = self._convert_to_keys(self._unify_dtypes(values))
            self._table.encode(keys, codes)
        return codes

    def get_labels(self, codes: NDArray[np.integer] | None = None) -> Labels:
        """Return the labels of `codes`, or of all codes. Strings are packed, unless too long."""
        if codes is None:
            codes = np.arange(len(self))
        keys = self._table.take_keys(codes).ravel()
        dtype = np.dtype("S8") if self._dtype is None else self._dtype
        values: NDArray[Any]
        if dtype == _OBJECT_DTYPE:
            values = to_object_array(list(self._object_ids))[keys]
        elif dtype.kind == "b":
            values = keys != 0
        else:
            values = keys.view(dtype)
        if dtype.kind in "iuf" and self._number_dtype is not None:
            narrowed = _cast_losslessly(values, self._number_dtype)
            if narrowed is not None:
                values = narrowed
        if self._long_string_ids and dtype.kind == "S":
            values = self._unpack_long_strings(values)
        zone = self._zone if dtype.kind == "M" else None
        return Labels(values, codes == 0, zone, self._categories)

    def validate_precision(self, merged: "LabelIndex | None" = None) -> None:
        """Raise if one float label was encoded in two precisions, and so has two codes.

        `merged` is an index whose labels have been added to this one.
        """
        if merged is not None:
            self._record_float_dtype(merged._narrowest_float)
        narrow_dtype = self._narrowest_float
        if narrow_dtype is None or narrow_dtype == self._number_dtype or self._dtype != np.float64:
            return
        values = self._table.keys.view(np.float64)
        rounded = round_fractions(values, narrow_dtype)
        rows = np.flatnonzero((rounded != values) & np.isin(rounded, values))
        if rows.size:
            raise InputError(
                "the labels {precise!r} and {rounded!r} differ only by rounding to {narrow}, and "
                "would be two groups: give the labels one dtype in all {chunks}",
                precise=values.item(rows[0]),
                rounded=rounded.item(rows[0]),
                narrow=narrow_dtype.name,
                chunks=Hint(python="chunks and files", command="files"),
            )

    def release_input(self) -> None:
        """Drop the key caches, which keep the input alive and are invalid once it is modified."""
        self._key_caches = {}

    def create_savepoint(self) -> Callable[[], None]:
        """Return a function that removes the labels added after this call."""
        state = self.__getstate__()
        keys = self._table.keys
        word_count = self._table.word_count
        return lambda: self.__dict__.update(state, _table=KeyTable.from_keys(keys, word_count))

    def _encode_keyed(self, labels: KeyedLabels, codes: Codes) -> Codes:
        cache = self._key_caches.pop(labels.namespace, None)
        if cache is None:
            table = KeyTable(labels.keys.shape[1], expects_dense=labels.keys.itemsize < 8)
            cache = _KeyCache(table, np.zeros(1, np.int32), labels.take_labels)
            if labels.order is not None:
                self._categories = _merge_categories(self._categories, labels.order())
        keys = labels.keys
        valid_rows = None
        if labels.nulls is not None:
            valid_rows = np.flatnonzero(~labels.nulls).astype(np.int32)
            keys = keys[valid_rows]

        start = len(cache.table) + 1
        key_codes = codes[: len(keys)]
        first_rows = cache.table.encode(keys.ravel(), key_codes)
        if first_rows.size:
            stop = start + first_rows.size
            new_rows = first_rows.copy() if valid_rows is None else valid_rows[first_rows]
            new_labels = labels.take_labels(new_rows)
            label_codes = ensure_capacity(cache.label_codes, stop)
            new_codes = self.encode(new_labels, label_codes[start:stop])
            is_identity = cache.is_identity and np.array_equal(new_codes, np.arange(start, stop))
            cache = cache._replace(label_codes=label_codes, is_identity=is_identity)
        if labels.namespace is not None:
            self._key_caches[labels.namespace] = cache
        if len(self._key_caches) > OPTIONS.max_key_caches:
            del self._key_caches[next(iter(self._key_caches))]

        if not cache.is_identity:
            remap_codes(key_codes, cache.label_codes)
        if valid_rows is not None:
            valid_codes = key_codes.copy()
            codes[:] = 0
            codes[valid_rows] = valid_codes
        return codes

    def _unify_zones(self, values: NDArray[Any], zone: str | None) -> None:
        """Raise if naive and zone-aware times are mixed. Different zones compare as instants."""
        if not len(self._table):
            self._zone = zone
        elif (zone is None) != (self._zone is None):
            stored = self.get_labels(np.array([1]))
            if stored.values.dtype.kind == values.dtype.kind == "M":
                new = Labels(values[:1], zone=zone)
                raise create_mixed_zones_error(stored.to_plain()[0], new.to_plain()[0])

    def _unify_dtypes(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert `values` and the stored labels to one dtype, so that 1 and 1.0 are one label."""
        if values.dtype == object and isinstance(values[0], str):
            values = self._pack_strings(values.tolist())
        dtype = values.dtype.newbyteorder("=")
        # NumPy compares None as float64, so it needs its own test.
        if dtype.kind in "iuf" and (self._number_dtype is None or dtype != self._number_dtype):
            previous_dtype = dtype if self._number_dtype is None else self._number_dtype
            self._number_dtype = np.promote_types(previous_dtype, dtype)
            self._record_float_dtype(dtype)
        if dtype != np.uint64:
            dtype = _WIDEST_DTYPES.get(dtype.kind, dtype)
        if self._dtype is None:
            self._table = KeyTable(max(dtype.itemsize // 8, 1))
            self._dtype = dtype
        if _OBJECT_DTYPE in (dtype, self._dtype) and len(self._table):
            return self._unify_objects(values)
        if dtype == self._dtype:
            return values
        if (converted := _cast_losslessly(values, self._dtype)) is not None:
            return converted
        is_packed = self._dtype.kind == "S"
        stored = self._table.keys.view(self._dtype) if is_packed else self.get_labels().values[1:]
        if (converted := _cast_losslessly(stored, dtype)) is None:
            raise self._create_mismatch_error(values)
        self._rebuild_table(converted)
        return values

    def _record_float_dtype(self, dtype: np.dtype[Any] | None) -> None:
        if dtype is None or dtype.kind != "f":
            return
        if self._narrowest_float is None or dtype.itemsize < self._narrowest_float.itemsize:
            self._narrowest_float = dtype

    def _unify_objects(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert numbers to objects to match decimals, or objects to strings to match strings."""
        stores_objects = self._dtype == _OBJECT_DTYPE
        stored_example = (
            next(iter(self._object_ids)) if stores_objects else self.get_labels().example
        )
        new_example = Labels(values).example
        stored_kind = get_label_kind(stored_example)
        new_kind = get_label_kind(new_example)
        if stored_kind == new_kind:
            if not stores_objects:
                self._rebuild_table(self.get_labels().values[1:].astype(object))
            return values.astype(object, copy=False)
        has_strings = str in (type(stored_example), type(new_example))
        if "number" in (stored_kind, new_kind) or not has_strings:
            raise self._create_mismatch_error(values)
        if not stores_objects:
            return self._unify_dtypes(Labels(values).to_text().values)
        strings = self.get_labels().to_text().values[1:].tolist()
        if len(set(strings)) < len(strings):
            raise self._create_mismatch_error(values)
        values = values.copy()  # `_pack_strings` reuses the scratch buffer that holds them
        self._rebuild_table(self._pack_strings(strings))
        return self._unify_dtypes(values)

    def _rebuild_table(self, values: NDArray[Any]) -> None:
        """Replace the stored labels with `values`, which are the same labels in another dtype."""
        word_count = max(values.itemsize // 8, 1)
        self._table = KeyTable.from_keys(self._convert_to_keys(values), word_count)
        self._dtype = values.dtype

    def _create_mismatch_error(self, values: NDArray[Any]) -> InputError:
        return InputError(
            "labels of different kinds cannot be matched, such as {stored!r} and {new!r}",
            stored=self.get_labels().take([1]).to_plain()[0],
            new=Labels(values[:1]).to_plain()[0],
        )

    def _convert_to_keys(self, values: NDArray[Any]) -> NDArray[np.integer]:
        kind = values.dtype.kind
        if kind == "O":
            ids = (self._object_ids.setdefault(value, len(self._object_ids)) for value in values)
            return np.fromiter(ids, np.int64, len(values))
        if kind == "f":
            return np.add(values, 0.0, dtype=np.float64).view(np.int64)  # turns -0.0 into 0.0
        if kind == "S" or (kind in "Mm" and values.dtype.isnative):
            return np.ascontiguousarray(values).view(np.int64)
        return values if kind in "iu" else values.astype(np.int64)

    def _pack_strings(self, strings: list[str]) -> NDArray[np.bytes_]:
        """Pack `strings`, with the placeholder `~id << 8` for each that is too long."""
        items = packed_strings.encode_utf8(strings)
        long_rows = [
            row for row, item in enumerate(items) if len(item) > packed_strings.MAX_PACKED_LENGTH
        ]
        ids = []
        for row in long_rows:
            ids.append(self._long_string_ids.setdefault(items[row], len(self._long_string_ids)))
            items[row] = b""
        packed = packed_strings.pack_bytes(items)
        # A placeholder is unambiguous: no packed string has a first byte of 0 and more after it.
        packed.view(np.int64).reshape(len(items), -1)[long_rows, 0] = ~np.array(ids, np.int64) << 8
        return packed

    def _unpack_long_strings(self, packed: NDArray[Any]) -> NDArray[np.object_]:
        """Unpack strings, and replace each placeholder with its long string."""
        first_words = packed.view(np.int64)[:: self._table.word_count]
        first_bytes = packed.view(np.uint8)[:: packed.itemsize]
        is_placeholder = (first_words < 0) & (first_bytes == 0)
        ids = ~(first_words[is_placeholder] >> 8)
        long_strings = [item.decode(errors="surrogatepass") for item in self._long_string_ids]
        strings = packed_strings.unpack(np.where(is_placeholder, b"", packed))
        strings[is_placeholder] = to_object_array(long_strings)[ids]
        return strings


def _cast_losslessly(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Return `values` as `dtype`, or None if the cast would change any of them."""
    kinds = {values.dtype.kind, dtype.kind}
    if len(kinds) > 1 and not kinds <= set("biuf"):
        return None
    if dtype.kind == "S" or dtype == values.dtype:
        return values.astype(dtype, copy=False) if dtype.itemsize >= values.itemsize else None
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
        is_unchanged = (converted.astype(values.dtype) == values) & (converted == values)
    return converted if is_unchanged.all() else None


def _merge_categories(first: Labels | None, second: Labels) -> Labels:
    """Merge two ordered lists of categories. Where they conflict, `first` takes precedence."""
    if first is None or first is second:
        return second
    index = LabelIndex()
    first_codes = index.factorize(first)
    second_codes = index.factorize(second)
    is_new = second_codes > first_codes.size
    if not is_new.any():
        return first
    # A new category is inserted after the existing one that precedes it in `second`.
    preceding_codes = np.maximum.accumulate(np.where(is_new, 0, second_codes))[is_new]
    sort_keys = np.concatenate([first_codes, preceding_codes])
    codes = np.concatenate([first_codes, second_codes[is_new]])
    return index.get_labels(codes[np.argsort(sort_keys, kind="stable")])


def rank_labels(labels: Labels) -> NDArray[np.int64]:
    """Rank distinct labels in category order if they have one, or ascending. Null is last."""
    valid_rows = np.flatnonzero(~labels.get_null_mask())
    values = labels.values[valid_rows]
    if values.dtype == object:  # much faster than NumPy's sort of objects
        order = np.array(sorted(range(len(values)), key=values.tolist().__getitem__), np.int64)
    elif values.dtype.kind == "S":
        string_order = argsort_byte_rows(values)[0] if values.size else None
        order = np.arange(values.size) if string_order is None else string_order
    else:
        order = np.argsort(values)
    if labels.order is not None:
        index = LabelIndex()
        index.factorize(labels.order)
        order = order[np.argsort(index.factorize(Labels(values[order], zone=labels.zone)))]
    ranks = np.full(len(labels.values), len(valid_rows), np.int64)
    ranks[valid_rows[order]] = np.arange(len(valid_rows))
    return ranks
