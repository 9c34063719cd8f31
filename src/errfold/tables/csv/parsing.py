"""Parsing one block of a CSV file with PyArrow, and validating that no row is lost."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.libraries import import_optional
from errfold.sources.arrow_buffers import build_arrow_array, view_arrow_values
from errfold.tables.csv.header import Header
from errfold.tables.csv.string_arrays import get_bytes, match_pattern

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.csv import InvalidRow

_COMMON_NULLS = ["", "NA", "N/A", "#N/A", "null", "NULL", "None", "\\N"]
_LINE_BREAK = r"\r\n|\r|\n"
_SENTINEL = "\x01end of the block\x01"


class BadRowError(ValueError):
    """`line` is the 0-based index in the block. `cause` follows "line N" in the message."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class OpenQuoteError(BadRowError):
    """The block ends inside a quoted field, which the next block may close."""


@dataclasses.dataclass(frozen=True)
class TextRows:
    """Every column of a block as strings, and the line on which each row starts."""

    columns: list[pa.Array]
    lines: NDArray[np.int64]

    def filter_rows(self, mask: NDArray[np.bool_]) -> TextRows:
        arrow_mask = build_arrow_array(mask)
        return TextRows([column.filter(arrow_mask) for column in self.columns], self.lines[mask])


def count_lines(block: bytes) -> int:
    data = np.frombuffer(block, np.uint8)
    is_break = data == ord("\n")
    if b"\r" in block:
        is_return = data == ord("\r")
        is_return[:-1] &= ~is_break[1:]
        is_break |= is_return
    return int(np.count_nonzero(is_break))


def find_line_offset(block: bytes, line: int) -> int:
    return sum(map(len, block.splitlines(keepends=True)[:line]))


def parse_regular_rows(
    block: bytes, header: Header, types: Mapping[int, str], number_indices: list[int], mark: str
) -> tuple[dict[int, pa.Array], int]:
    """Return the columns in `types` and the line count. Any irregular row is a `ValueError`."""
    has_quotes = b'"' in block
    columns = _read_columns(block, has_quotes, header, types, mark)
    line_count = row_count = len(columns[0])
    if has_quotes:
        line_count = count_lines(block)
        if line_count > row_count:
            _parse_all_columns(block, header, number_indices)
        elif b'"' in (last_line := block[block.rfind(block[-1:], 0, -1) + 1 :]):
            text = last_line + _build_sentinel_row(header, "")
            if len(_read_columns(text, True, header, types, mark)[0]) != count_lines(text):
                raise OpenQuoteError(line_count - 1, " has a quote that is not closed")
    return dict(zip(types, columns, strict=True)), line_count


def parse_text_rows(
    block: bytes, header: Header, number_indices: list[int], keeps_empty_rows: bool
) -> TextRows:
    """Read every column as text, skip blank rows, and raise `BadRowError` for a malformed row.

    `keeps_empty_rows` keeps rows of empty fields, and in a file of one column, empty lines.
    """
    rows = _parse_all_columns(block, header, number_indices)
    is_blank = np.ones(rows.lines.size, bool)
    for column in rows.columns:
        is_blank &= match_pattern(column, r"^[\s\p{Z}]*$")
        if not is_blank.any():
            return rows
    if keeps_empty_rows:
        lines = block.splitlines()
        has_delimiters = len(rows.columns) > 1
        is_blank[is_blank] = [has_delimiters and not lines[line] for line in rows.lines[is_blank]]
    return rows.filter_rows(~is_blank)


def _parse_all_columns(block: bytes, header: Header, number_indices: list[int]) -> TextRows:
    block.decode()  # raises UnicodeDecodeError, with the offset of any invalid byte
    irregular_rows: list[InvalidRow] = []

    def skip_row(row: InvalidRow) -> str:
        irregular_rows.append(row)
        return "skip"

    types = dict.fromkeys(range(len(header.fields)), "string")
    text = block + _build_sentinel_row(header, _SENTINEL)
    columns = _read_columns(text, b'"' in block, header, types, ".", skip_row)
    is_closed = len(columns[0]) > 0 and columns[0][-1].as_py() == _SENTINEL

    # PyArrow numbers rows and not lines, of which a quoted field may span several.
    is_regular = np.ones(len(columns[0]) + len(irregular_rows), bool)
    is_regular[[row.number - 1 for row in irregular_rows]] = False
    line_counts = np.ones(is_regular.size, np.int64)
    if is_regular.size <= count_lines(block):
        for column in columns:
            data = get_bytes(column)
            if b"\n" in data or b"\r" in data:
                line_counts[is_regular] += _count_matches(column, _LINE_BREAK)
    start_lines = line_counts.cumsum() - line_counts
    rows = TextRows(columns, start_lines[is_regular])

    def validate_multiline_rows(stop: int) -> None:
        is_multiline = line_counts > 1
        is_multiline[stop:] = False
        if is_multiline.any():
            _validate_no_stray_quotes(
                rows.filter_rows(is_multiline[is_regular]), header, number_indices
            )

    for row in irregular_rows:
        is_blank = not row.text.strip(f' \t"{header.delimiter}')
        if not is_blank and (is_closed or row.number < is_regular.size):
            validate_multiline_rows(row.number)  # a stray quote above would be the real cause
            cause = f"it has {row.actual_columns} fields, but the header has {len(header.fields)}"
            raise BadRowError(
                int(start_lines[row.number - 1]), f" is truncated or malformed: {cause}"
            )
    if not is_closed:
        raise OpenQuoteError(
            int(start_lines[-1]), " is truncated or malformed: a quote is not closed"
        )
    validate_multiline_rows(is_regular.size)
    return TextRows([column[:-1] for column in columns], rows.lines[:-1])


def _validate_no_stray_quotes(rows: TextRows, header: Header, number_indices: list[int]) -> None:
    """Two stray quotes make one field of the rows between them, which is still valid CSV."""
    delimiter = f"\\x{ord(header.delimiter):02x}"
    number_pattern = r" *([+-]?[\d.,]*\d([eE][+-]?\d+)?|NA|NaN|null) *"

    def count_row_boundaries(
        column: pa.Array, index: int, number_pattern: str
    ) -> NDArray[np.int32]:
        """Count where one row ends and the next starts, inside a quoted field of column `index`."""
        fields = [f"[^\r\n{delimiter}]*"] * len(header.fields)
        for number_index in number_indices:
            fields[number_index] = number_pattern
        end = "".join(delimiter + field for field in fields[index + 1 :])
        start = "".join(field + delimiter for field in fields[:index])
        return _count_matches(column, f"{end}({_LINE_BREAK}){start}")

    for index, column in enumerate(rows.columns):
        # Counting boundaries is slow, and few fields have enough delimiters for one.
        is_suspect = _count_matches(column, delimiter) >= len(header.fields) - 1
        if not is_suspect.any():
            continue
        suspects = column.filter(build_arrow_array(is_suspect))
        has_rows = count_row_boundaries(suspects, index, number_pattern) > 0
        has_rows |= count_row_boundaries(suspects, index, f"({number_pattern})?") > 2
        if has_rows.any():
            raise BadRowError(
                int(rows.lines[is_suspect][has_rows.argmax()]),
                " opens a quote that spans the rows after it: close it there, and write a "
                'quote inside a field as two ("")',
            )


def _count_matches(column: pa.Array, pattern: str) -> NDArray[np.int32]:
    return view_arrow_values(
        import_optional("pyarrow.compute", "tables").count_substring_regex(column, pattern)
    )


def _build_sentinel_row(header: Header, first_field: str) -> bytes:
    """Return a sentinel row, which detects an open quote that PyArrow would close at the end."""
    return (first_field + header.delimiter * (len(header.fields) - 1) + "\n").encode()


def _read_columns(
    block: bytes,
    has_quotes: bool,
    header: Header,
    types: Mapping[int, str],
    mark: str,
    on_irregular: Callable[[InvalidRow], str] | None = None,
) -> list[pa.Array]:
    arrow = import_optional("pyarrow", "tables")
    csv = import_optional("pyarrow.csv", "tables")
    names = [*map(str, range(len(header.fields)))]
    # Unlike `open_csv`, `read_csv` replaces the SIGINT handler while it runs, and can lose Ctrl-C.
    reader = csv.open_csv(
        arrow.BufferReader(block),
        csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
        csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=on_irregular,
        ),
        csv.ConvertOptions(
            column_types={names[index]: column_type for index, column_type in types.items()},
            include_columns=[names[index] for index in types],
            null_values=_COMMON_NULLS,
            decimal_point=mark,
        ),
    )
    columns = reader.read_all().columns
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in columns
    ]
