"""The scored columns of a block as text: the evidence for a decimal mark, and their values."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.libraries import import_optional
from errfold.sources.arrow_buffers import build_arrow_array, convert_to_numpy
from errfold.sources.numbers import MAX_EXACT_INTEGER, mark_inexact_integers, may_have_rounded
from errfold.tables.csv.string_arrays import get_bytes, match_pattern, set_nulls

if TYPE_CHECKING:
    import pyarrow as pa

_OTHER_MARK = {".": ",", ",": "."}
_MISSING = r"(?i)^(|na|n/a|n\.a\.|#n/a|#na|<na>|nan|null|none|nil|\\n|-|\.|\?)$"
_FLOAT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_SPACE = r"[\s\p{Z}]"
_GROUP_SEPARATOR = r"[\s\p{Z}'\x{2019}]"  # other than a point or a comma
_LEADING_CURRENCY = rf"^([+-]?)\p{{Sc}}{_SPACE}*(-?\d)"
_TRAILING_CURRENCY = rf"(\d){_SPACE}*\p{{Sc}}$"
# For each decimal mark: numbers with thousands separators, and all numbers that contain a mark.
_GROUPED = {
    mark: rf"^[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{mark}]\d+)?$"
    for mark, other in _OTHER_MARK.items()
}
_MARKED = {
    mark: rf"^[+-]?(\d*[{mark}]\d+|\d+[{mark}])([eE][+-]?\d+)?$|{grouped}"
    for mark, grouped in _GROUPED.items()
}


@dataclasses.dataclass(frozen=True)
class Field:
    row: int
    column: int  # the index among the scored columns
    text: str


class BadNumberError(ValueError):
    def __init__(self, field: Field, cause: str) -> None:
        super().__init__(cause)
        self.field = field


@dataclasses.dataclass(frozen=True)
class BlockEvidence:
    proven_mark: str | None = None
    first_ambiguous: Field | None = None
    has_values_without_point: bool = False


def is_ambiguous(text: str) -> bool:
    return bool(re.match(_AMBIGUOUS, text))


def find_proven_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the first value that has a mark and is not ambiguous."""
    for text in texts:
        if "." not in text and "," not in text:
            continue
        for mark, pattern in _MARKED.items():
            if re.match(pattern, text) and not is_ambiguous(text):
                return mark
    return None


class NumberText:
    """The columns are concatenated, so that the number of calls does not depend on their count."""

    def __init__(self, columns: Sequence[pa.Array]) -> None:
        self._shape = len(columns), len(columns[0])
        self._texts = _remove_formatting(
            import_optional("pyarrow", "tables").concat_arrays(columns)
        )
        self._data = get_bytes(self._texts)

    def collect_evidence(self) -> BlockEvidence:
        is_ambiguous_field = match_pattern(self._texts, _AMBIGUOUS)
        has_values_without_point = b"," in self._data
        if not is_ambiguous_field.all():
            has_mark = match_pattern(self._texts, "|".join(_MARKED.values())) & ~is_ambiguous_field
            if proof := self._find_first(has_mark):
                return BlockEvidence(find_proven_mark([proof.text]))
            has_values_without_point |= bool(match_pattern(self._texts, r"^[^.]*\d$").any())
        return BlockEvidence(None, self._find_first(is_ambiguous_field), has_values_without_point)

    def parse(self, mark: str) -> NDArray[np.float64]:
        """Return the values as [column, row], with NaN where they are missing."""
        compute = import_optional("pyarrow.compute", "tables")
        texts = self._texts
        other_mark = _OTHER_MARK[mark]
        if other_mark.encode() in self._data:
            is_grouped = match_pattern(texts, _GROUPED[mark])
            conflicts = match_pattern(texts, _MARKED[other_mark]) & ~is_grouped
            if field := self._find_first(conflicts):
                raise BadNumberError(
                    field,
                    f"conflicts with the decimal mark {mark!r}: use one mark in the whole file",
                )
            ungrouped = compute.replace_substring(texts, other_mark, "")
            texts = compute.if_else(build_arrow_array(is_grouped), ungrouped, texts)
        if mark == ",":
            texts = compute.replace_substring(texts, ",", ".")
        try:
            floats = texts.cast("float64")
        except ValueError:
            is_missing = match_pattern(self._texts, _MISSING)
            if field := self._find_first(~(is_missing | match_pattern(texts, _FLOAT))):
                raise BadNumberError(field, "is not a number") from None
            floats = set_nulls(texts, is_missing).cast("float64")
        values = convert_to_numpy(floats)
        if may_have_rounded(values):
            self._validate_exact_integers(texts, values)
        return values.reshape(self._shape)

    def _validate_exact_integers(self, texts: pa.Array, values: NDArray[np.float64]) -> None:
        mask = (np.abs(values) >= MAX_EXACT_INTEGER) & match_pattern(texts, r"^[+-]?\d+(\.0*)?$")
        integers = [Decimal(text) for text in texts.filter(build_arrow_array(mask)).to_pylist()]
        mask[mask] = mark_inexact_integers(np.array(integers, object))
        if field := self._find_first(mask):
            raise BadNumberError(
                field,
                "is an integer that float64 would round: subtract a common offset, or write it as "
                "in 1.2e17",
            )

    def _find_first(self, mask: NDArray[np.bool_]) -> Field | None:
        """Return the first selected field in the order of the file."""
        if not mask.any():
            return None
        row, column = divmod(int(mask.reshape(self._shape).T.argmax()), self._shape[0])
        return Field(row, column, self._texts[column * self._shape[1] + row].as_py())


def _remove_formatting(texts: pa.Array) -> pa.Array:
    """Remove padding, a currency sign, and spaces or apostrophes between thousands."""
    data = get_bytes(texts)
    if data.isascii() and not any(byte in data for byte in b" \t\r\n'$"):
        return texts
    compute = import_optional("pyarrow.compute", "tables")
    texts = compute.replace_substring(compute.utf8_trim_whitespace(texts), "\u2212", "-")
    if match_pattern(texts, r"\p{Sc}").any():
        texts = compute.replace_substring_regex(texts, _LEADING_CURRENCY, r"\1\2")
        texts = compute.replace_substring_regex(texts, _TRAILING_CURRENCY, r"\1")
    is_spaced = match_pattern(texts, rf"^[+-]?\d{{1,3}}({_GROUP_SEPARATOR}\d{{3}})+([.,]\d+)?$")
    if not is_spaced.any():
        return texts
    unspaced = compute.replace_substring_regex(texts, _GROUP_SEPARATOR, "")
    return compute.if_else(build_arrow_array(is_spaced), unspaced, texts)
