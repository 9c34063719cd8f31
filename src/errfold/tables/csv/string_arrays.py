"""Operations on Arrow string arrays that avoid the conversions for which PyArrow imports pandas."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.libraries import import_optional
from errfold.sources.arrow_buffers import build_arrow_array, build_arrow_strings, view_arrow_values

if TYPE_CHECKING:
    import pyarrow as pa


def get_offsets(strings: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, 4 * strings.offset)


def get_bytes(strings: pa.Array) -> bytes:
    """Return the concatenated values, in which one search replaces a search of each value."""
    offsets = get_offsets(strings)
    data = strings.buffers()[2]
    return bytes(memoryview(data or b"")[offsets[0] : offsets[-1]])


def match_pattern(strings: pa.Array, pattern: str) -> NDArray[np.bool_]:
    matches = import_optional("pyarrow.compute", "tables").match_substring_regex(strings, pattern)
    return view_arrow_values(matches.cast("uint8")).view(np.bool_)


def set_nulls(strings: pa.Array, mask: NDArray[np.bool_]) -> pa.Array:
    nulls = import_optional("pyarrow", "tables").nulls(len(strings), strings.type)
    return import_optional("pyarrow.compute", "tables").if_else(
        build_arrow_array(mask), nulls, strings
    )


def normalize_labels(labels: pa.Array) -> pa.Array:
    """Apply NFC, replace no-break spaces, strip spaces, and make empty labels null."""
    data = get_bytes(labels)
    if not data.isascii() and _normalize_unicode(text := data.decode()) != text:
        encoded = labels.dictionary_encode()
        distinct = [_normalize_unicode(label) for label in encoded.dictionary.to_pylist()]
        labels = build_arrow_strings(distinct).take(encoded.indices)
        data = get_bytes(labels)
    if b" " in data:
        labels = import_optional("pyarrow.compute", "tables").ascii_trim(labels, " ")
    offsets = get_offsets(labels)
    is_empty = offsets[1:] == offsets[:-1]
    return set_nulls(labels, is_empty) if is_empty.any() else labels


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")
