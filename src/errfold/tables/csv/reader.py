"""CSV files and workbooks as a table."""

import codecs
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from errfold.errors import InputError
from errfold.tables.csv import blocks, parsing
from errfold.tables.csv.decimal_marks import DelimiterEvidence, FileEvidence
from errfold.tables.csv.header import Header, find_header
from errfold.tables.csv.row_reader import RowReader
from errfold.tables.csv.workbooks import Sheet, is_workbook, read_first_sheet
from errfold.tables.files import DataFile
from errfold.tables.table import Chunk, ColumnRequest, ReadOptions, Table, TablePartition

_HEADER_SEARCH_BYTES = 1 << 20  # the minimum that is read to locate the header


class _OpenFile(NamedTuple):
    header: Header
    blocks: Iterator[bytes]  # the text after the header
    sheet: Sheet | None = None


class CsvTable(Table):
    def __init__(
        self,
        files: list[DataFile],
        required_columns: Sequence[Hashable],
        options: ReadOptions,
        optional_columns: Sequence[Hashable],
    ) -> None:
        self._files = files
        self._required_columns = required_columns
        self._options = options
        self._optional_columns = optional_columns
        self._has_scanned_ahead = False
        self.is_rereadable = all(file.version for file in files)
        with self._add_path_to_errors(files[0]):
            self._unread_files = {
                0: self._open(files[0])
            }  # cached, since a pipe cannot be reopened
        self._header = self._unread_files[0].header
        self.names = [
            *self._header.fields,
            *(name for name in files[0].partition if name not in self._header.fields),
        ]

    def has_column(self, name: Hashable) -> bool:
        return bool(self._header.find_indices(name)) or name in self._files[0].partition

    def list_all_columns(self) -> list[Hashable]:
        return [*self.names, *self._names_in_later_files]

    @functools.cached_property
    def _names_in_later_files(self) -> list[str]:
        fields: dict[str, None] = {}
        for file_index, file in enumerate(self._files[1:], 1):
            with self._add_path_to_errors(file):
                opened = self._open(file)
            if not file.version:  # a pipe cannot be reopened
                self._unread_files[file_index] = opened
            fields |= dict.fromkeys(opened.header.fields)
        return [name for name in fields if name and not self.has_column(name)]

    def validate_columns(self, names: Iterable[Hashable]) -> None:
        with self._add_path_to_errors(self._files[0]):
            for name in names:
                if name not in self._files[0].partition:
                    self._header.get_index(name)

    def are_same_column(self, first: Hashable, second: Hashable) -> bool:
        if indices := self._header.find_indices(first):
            return indices == self._header.find_indices(second)
        return first == second

    def head(self, names: list[Hashable]) -> Chunk:
        rows = list(self._header.iter_first_rows())
        columns = {}
        for name in names:
            if indices := self._header.find_indices(name):
                columns[name] = [row[indices[0]] or None for row in rows]
            else:
                columns[name] = [self._files[0].partition[str(name)]]
        return columns

    def is_text(self, name: Hashable) -> bool:
        return True

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return [TablePartition(0, functools.partial(self._iter_chunks, request))]

    def _iter_chunks(self, request: ColumnRequest) -> Iterator[Chunk]:
        scan_ahead = functools.partial(self._scan_for_decimal_marks, request)
        for file_index, file in enumerate(self._files):
            with self._add_path_to_errors(file):
                opened = self._unread_files.pop(file_index, None) or self._open(file)
                evidence = self._get_evidence(file, opened.header)
                yield from self._read_file(file, opened, request, evidence, scan_ahead)

    def _read_file(
        self,
        file: DataFile,
        opened: _OpenFile,
        request: ColumnRequest,
        evidence: FileEvidence,
        scan_ahead: Callable[[], None],
    ) -> Iterator[Chunk]:
        partition_names = [
            name
            for name in request.labels
            if name in file.partition and not opened.header.find_indices(name)
        ]
        request = request._replace(
            labels=[name for name in request.labels if name not in partition_names]
        )
        if opened.sheet is not None:
            opened.sheet.validate_number_columns(opened.header, request.numbers)
        reader = RowReader(opened.header, request, self._options.threads, evidence, scan_ahead)
        for row_count, chunk in reader.read_chunks(opened.blocks):
            file.check_version()
            yield {**chunk, **file.build_partition_columns(partition_names, row_count)}

    def _get_evidence(self, file: DataFile, header: Header) -> FileEvidence:
        given_mark = "." if is_workbook(file.path) else self._options.decimal
        if given_mark:
            return FileEvidence(header.delimiter, DelimiterEvidence(), given_mark)
        return self._options.decimal_marks.get_evidence(file.path, header.delimiter)

    def _scan_for_decimal_marks(self, request: ColumnRequest) -> None:
        """Read each file as far as the first value that proves its mark."""
        if self._has_scanned_ahead or not self.is_rereadable:
            return
        self._has_scanned_ahead = True
        for file in self._files:
            with contextlib.suppress(ValueError):  # the scoring pass reports it
                opened = self._open(file)
                evidence = self._get_evidence(file, opened.header)
                if evidence.proven_mark is not None:
                    continue
                scanned_evidence = FileEvidence(evidence.delimiter, DelimiterEvidence())
                numbers_request = ColumnRequest(request.numbers)
                try:
                    for _ in self._read_file(
                        file, opened, numbers_request, scanned_evidence, lambda: None
                    ):
                        if scanned_evidence.proven_mark is not None:
                            break
                finally:
                    evidence.record_proof(scanned_evidence.proven_mark)

    def _open(self, file: DataFile) -> _OpenFile:
        if is_workbook(file.path):
            return self._open_workbook(file)
        remaining_blocks = blocks.read_blocks(file.path, self._options.encoding)
        head = b""
        try:
            for block in remaining_blocks:
                head += block
                if len(head) >= _HEADER_SEARCH_BYTES:
                    break
        except blocks.LongRowError as error:
            raise InputError(
                "line {line} {error}", line=parsing.count_lines(head) + 1, error=error
            ) from None
        head = head.removeprefix(codecs.BOM_UTF8)
        header = self._find_header(head, file)
        return _OpenFile(
            header, itertools.chain(blocks.split_text(head, header.byte_count), remaining_blocks)
        )

    def _open_workbook(self, file: DataFile) -> _OpenFile:
        sheet = read_first_sheet(file.path)
        try:
            header = self._find_header(sheet.text, file)
        except ValueError as error:
            raise InputError(
                "only the first sheet, {name!r}, is read: {error}", name=sheet.name, error=error
            ) from None
        return _OpenFile(header, blocks.split_text(sheet.text, header.byte_count), sheet)

    def _find_header(self, text: bytes, file: DataFile) -> Header:
        try:
            return find_header(
                text, [*self._required_columns, *self._optional_columns], file.partition
            )
        except ValueError:  # a model may have only columns such as ets-lo-80
            return find_header(text, self._required_columns, file.partition)

    @contextlib.contextmanager
    def _add_path_to_errors(self, file: DataFile) -> Iterator[None]:
        with file.detect_changes():
            try:
                yield
            except UnicodeError as error:
                raise InputError(
                    "{path} is not {encoding} text ({error}): pass its encoding, such as "
                    "{encoding='cp1252'} or {encoding='utf-16'}",
                    path=file.path,
                    encoding=self._options.encoding,
                    error=error,
                ) from None
            except ValueError as error:
                raise InputError("{path}: {error}", path=file.path, error=error) from None
