"""Locating a CSV file's header row, which may follow title lines, and detecting its delimiter."""

import collections
import csv
import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence

from errfold.errors import InputError, create_unknown_name_error

_MAX_HEADER_LINE = 1000
_SAMPLE_LINES = 100  # that are kept after the header
_MAX_COLUMNS = 100_000
_DELIMITERS = ",;\t|"
_IGNORED_CHARACTERS = str.maketrans("", "", " \t\r\n\u00a0_-")


@dataclasses.dataclass(frozen=True)
class Header:
    fields: list[str]  # with an empty one for R's row names
    delimiter: str
    line_count: int  # up to and including the header
    byte_count: int  # of those lines
    sample_lines: list[str]  # the first lines after the header

    def find_indices(self, name: Hashable) -> list[int]:
        """Return the indices of the exact matches, or else ignore case, spaces, _ and -."""
        if name in self._indices_by_name:
            return self._indices_by_name[name]
        return self._indices_by_normalized_name.get(_normalize_name(name), [])

    def get_index(self, name: Hashable) -> int:
        indices = self.find_indices(name)
        if len(indices) > 1:
            raise InputError(
                "line {line_count} has more than one column named {name!r}",
                line_count=self.line_count,
                name=name,
            )
        if not indices:
            raise create_unknown_name_error("column", name, filter(None, self.fields))
        return indices[0]

    def iter_first_rows(self) -> Iterator[list[str]]:
        """Yield the fields of those lines in `sample_lines` that are complete rows."""
        for line in self.sample_lines:
            if len(fields := _split_row(line, self.delimiter)) == len(self.fields):
                yield [field.strip() for field in fields]

    @functools.cached_property
    def _indices_by_name(self) -> dict[Hashable, list[int]]:
        return _group_indices(self.fields)

    @functools.cached_property
    def _indices_by_normalized_name(self) -> dict[Hashable, list[int]]:
        return _group_indices([_normalize_name(field) for field in self.fields])


@dataclasses.dataclass(frozen=True)
class _CandidateRow:
    """A possible header: a row as parsed with one delimiter."""

    fields: list[str]
    delimiter: str
    next_line: int  # the index of the line after the row
    match_count: int  # of the required column names that are in `fields`


def _group_indices(names: list[str]) -> dict[Hashable, list[int]]:
    indices: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, name in enumerate(names):
        indices[name].append(index)
    return dict(indices)


def find_header(
    text: bytes, names: Sequence[Hashable], optional: Collection[Hashable] = ()
) -> Header:
    """Return the first row that contains all of `names` that are not in `optional`."""
    encoded_lines = _split_first_lines(text)
    lines = [line.decode(errors="replace") for line in encoded_lines]
    required = {_normalize_name(name) for name in names if name not in optional}
    best_header = None  # for the error message
    best_score = (-1, False)
    for start in range(min(len(lines), _MAX_HEADER_LINE)):
        candidates = list(_iter_candidate_rows(lines, start, required))
        if not candidates:
            continue
        row = max(candidates, key=lambda candidate: (candidate.match_count, len(candidate.fields)))
        is_complete = row.match_count == len(required)
        score = (row.match_count, len(row.fields) > 1)
        if not is_complete and score <= best_score:
            continue
        header = Header(
            fields=[field.strip() for field in row.fields],
            delimiter=row.delimiter,
            line_count=row.next_line,
            byte_count=sum(map(len, encoded_lines[: row.next_line])),
            sample_lines=lines[row.next_line : row.next_line + _SAMPLE_LINES],
        )
        if is_complete:
            text[: header.byte_count].decode()  # raises if a title is in another encoding
            return _add_row_name_field(header, lines[start])
        best_header = header
        best_score = score
    if best_header is None:
        raise InputError("the file is empty, or has no header")
    b"".join(encoded_lines).decode()  # a wrong encoding is the more likely cause
    missing = next(
        name for name in names if name not in optional and not best_header.find_indices(name)
    )
    raise create_unknown_name_error("column", missing, filter(None, best_header.fields))


def _split_row(line: str, delimiter: str) -> list[str]:
    """Return the fields of one line, or an empty list if it is not a complete row."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _split_first_lines(text: bytes) -> list[bytes]:
    """Return the lines that may hold the header and its sample, without splitting all of `text`."""
    max_count = _MAX_HEADER_LINE + _SAMPLE_LINES
    byte_count = 1 << 16
    while True:
        lines = text[:byte_count].splitlines(keepends=True)
        if len(lines) > max_count or byte_count >= len(text):
            return lines[:max_count]
        byte_count *= 4


def _iter_candidate_rows(
    lines: list[str], start: int, required: set[str]
) -> Iterator[_CandidateRow]:
    """Parse the row at line `start` with each plausible delimiter, and skip empty results."""
    first_line = lines[start]
    has_open_quote = first_line.count('"') % 2 == 1
    delimiters = [char for char in _DELIMITERS if char in first_line or has_open_quote] or [","]
    if '" "' in first_line:  # the dialect of R's write.table
        delimiters.append(" ")
    for delimiter in delimiters:
        reader = csv.reader(
            itertools.islice(lines, start, start + _SAMPLE_LINES),
            delimiter=delimiter,
            skipinitialspace=delimiter != " ",
        )
        try:
            fields = next(reader, [])
        except csv.Error:
            continue
        if len(fields) > _MAX_COLUMNS:
            raise InputError(
                "line {line} has {field_count:,} fields, but the limit is {max_columns:,}",
                line=start + 1,
                field_count=len(fields),
                max_columns=_MAX_COLUMNS,
            )
        if any(fields):
            # One call normalizes all the fields, which matters for wide files.
            matches = required.intersection(_normalize_name("\0".join(fields)).split("\0"))
            yield _CandidateRow(fields, delimiter, start + reader.line_num, len(matches))


def _add_row_name_field(header: Header, header_line: str) -> Header:
    """Prepend an empty field if the rows have names, which R's `write.table` gives no header."""
    field_count = len(header.fields)
    lines = header.sample_lines[:3]
    delimiters = header.delimiter if field_count > 1 else _DELIMITERS + " "
    for delimiter in delimiters:
        rows = [_split_row(line, delimiter) for line in lines]
        if not (rows and len(rows[0]) == field_count + 1 and rows[0][-1]):
            continue
        are_quoted = header_line.startswith('"') and lines[0].startswith('"')
        row_numbers = [["1"], ["2"], ["3"]][: max(len(rows), 2)]
        are_numbered = field_count > 1 and [row[:1] for row in rows] == row_numbers
        if are_quoted or are_numbered:
            return dataclasses.replace(header, fields=["", *header.fields], delimiter=delimiter)
    return header


def _normalize_name(name: Hashable) -> str:
    return str(name).translate(_IGNORED_CHARACTERS).casefold()
