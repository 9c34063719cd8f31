"""A workbook's sheet as CSV text, so that one set of rules finds its header and totals."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from errfold.errors import InputError
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

    from errfold.tables.csv.header import Header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

# Text whose value depends on the locale: it has a comma, or a point before three digits.
_LOCALE_DEPENDENT = re.compile(r",\d|(?<!\d)[1-9]\d{0,2}\.\d{3}(?!\d)")

type _CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and the last (row, column)


@dataclasses.dataclass(frozen=True)
class _TextCell:
    row: int
    column: int
    row_offset: int  # the byte offset of its row in the CSV text
    text: str


@dataclasses.dataclass(frozen=True)
class Sheet:
    name: str
    text: bytes  # in UTF-8, with decimal points and ISO dates
    locale_dependent_cells: list[_TextCell]

    def validate_number_columns(self, header: Header, names: Iterable[Hashable]) -> None:
        """Raise for a scored cell that stores a number as text, such as 1,250."""
        names_by_index = {header.get_index(name): name for name in names}
        for cell in self.locale_dependent_cells:
            if cell.row_offset >= header.byte_count and cell.column in names_by_index:
                raise InputError(
                    "line {line}: {text!r:.60} in column {column!r} is stored as text, so its "
                    "decimal mark is unknown: convert the column to numbers, or save the sheet as "
                    "CSV",
                    line=cell.row + 1,
                    text=cell.text,
                    column=names_by_index[cell.column],
                )


def is_workbook(path: str) -> bool:
    return path.lower().endswith(WORKBOOK_SUFFIXES)


def read_first_sheet(path: str) -> Sheet:
    """Read the first worksheet that is not hidden."""
    calamine = import_optional("python_calamine", "excel")
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            name = _find_first_visible_sheet(workbook)
            supports_merges = not path.lower().endswith(".ods")
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merges)
            rows = sheet.to_python(skip_empty_area=False)
            if supports_merges:
                _fill_merged_cells(rows, sheet.merged_cell_ranges)
    except calamine.CalamineError as error:
        raise InputError("the workbook cannot be read ({error})", error=error) from None
    buffer = io.BytesIO()
    stream = io.TextIOWrapper(buffer, "utf-8", newline="", write_through=True)
    writer = csv.writer(stream)
    text_cells = []
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            if isinstance(cell, str) and _LOCALE_DEPENDENT.search(cell):
                text_cells.append(_TextCell(row_index, column_index, buffer.tell(), cell))
        writer.writerow([_format_cell(cell) for cell in row])
    return Sheet(sheet.name, buffer.getvalue(), text_cells)


def _find_first_visible_sheet(workbook: CalamineWorkbook) -> str:
    calamine = import_optional("python_calamine", "excel")
    for metadata in workbook.sheets_metadata:
        is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
        if is_visible and metadata.typ == calamine.SheetTypeEnum.WorkSheet:
            return metadata.name
    raise InputError("the workbook has no visible worksheet")


def _fill_merged_cells(rows: list[list[object]], ranges: list[_CellRange]) -> None:
    """Repeat each merged cell's value in all of its rows."""
    for (first_row, column), (last_row, _) in ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row):
                row[column] = rows[first_row][column]


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        # A sheet stores the label 7 as a float. Large values keep an exponent, which is exact.
        return f"{cell:.17e}" if abs(cell) >= 1e15 else repr(cell).removesuffix(".0")
    return str(cell)
