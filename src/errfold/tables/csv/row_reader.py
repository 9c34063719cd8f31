"""The rows of one CSV file: blocks are parsed on several threads, and validated in order."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.runtime.options import OPTIONS
from errfold.runtime.threads import prefetch_results
from errfold.sources.arrow_buffers import convert_to_numpy
from errfold.sources.numbers import may_have_rounded
from errfold.tables.csv import blocks, parsing
from errfold.tables.csv.decimal_marks import AmbiguousValue, FileEvidence
from errfold.tables.csv.header import Header
from errfold.tables.csv.number_text import (
    BadNumberError,
    BlockEvidence,
    NumberText,
    find_proven_mark,
)
from errfold.tables.csv.string_arrays import normalize_labels
from errfold.tables.csv.totals import ColumnSums, TotalsDetector
from errfold.tables.table import Chunk, ColumnRequest

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE_BYTES = 1 << 15
_NO_MARK = "\x01"  # as the decimal point, it makes PyArrow reject any value with a real mark


@dataclasses.dataclass(frozen=True)
class _ParsedBlock:
    line_count: int
    numbers: Sequence[NDArray[np.float64]]
    labels: Sequence[pa.Array]
    sums: ColumnSums
    mark: str | None  # the decimal mark with which `numbers` were parsed, if any
    evidence: BlockEvidence


class RowReader:
    """Reads one file. It calls `scan_ahead` for more evidence before it assumes a decimal mark."""

    def __init__(
        self,
        header: Header,
        request: ColumnRequest,
        threads: int,
        evidence: FileEvidence,
        scan_ahead: Callable[[], None],
    ) -> None:
        self._header = header
        self._request = request
        self._threads = min(threads, OPTIONS.max_csv_threads)
        self._number_names = list(dict.fromkeys(request.numbers))
        self._number_indices = [header.get_index(name) for name in self._number_names]
        self._label_indices = [header.get_index(name) for name in request.labels]
        self._evidence = evidence
        self._scan_ahead = scan_ahead
        # Without labels, a row of empty fields may be how a row of nulls was written.
        self._keeps_empty_rows = request.allows_missing and not request.labels

    def read_chunks(self, text: Iterator[bytes]) -> Iterator[tuple[int, Chunk]]:
        """Yield the row count and the columns of each block."""
        self._sample_decimal_mark()
        line = self._header.line_count + 1
        unclosed = b""  # the text from a quote that the previous block left open
        totals = TotalsDetector(self._parse_text, self._number_indices)
        # The last chunk is yielded after `totals.validate`, or the empty fields of a summary row
        # would raise first.
        pending: list[tuple[int, Chunk]] = []
        try:
            for block, parsed in prefetch_results(
                self._parse_fast, _align_blocks(text), self._threads
            ):
                if unclosed or parsed is None or not self._accept_block(parsed):
                    block = unclosed + block
                    unclosed = b""
                    try:
                        parsed = self._parse_validated(block, line)
                    except parsing.OpenQuoteError as error:
                        split_offset = parsing.find_line_offset(block, error.line)
                        if len(block) - split_offset > blocks.MAX_ROW_BYTES:
                            raise parsing.BadRowError(
                                error.line, f" {blocks.LongRowError()}"
                            ) from None
                        # The rows before the open quote are complete; the rest is carried over.
                        block, unclosed = block[:split_offset], block[split_offset:]
                        if not block:
                            continue
                        parsed = self._parse_validated(block, line)
                if row_count := len([*parsed.numbers, *parsed.labels][0]):
                    if parsed.numbers:
                        totals.add_block(block, line, parsed.numbers, parsed.sums)
                    chunk = dict(zip(self._request.labels, parsed.labels, strict=True))
                    chunk.update(zip(self._number_names, parsed.numbers, strict=True))
                    yield from pending
                    pending = [(row_count, chunk)]
                line += parsed.line_count
            if unclosed:
                self._parse_validated(unclosed, line)
        except parsing.BadRowError as error:
            raise InputError("line {line}{error}", line=line + error.line, error=error) from None
        except blocks.LongRowError as error:
            raise InputError(
                "line {line} or a later line {error}", line=line, error=error
            ) from None
        totals.validate()
        yield from pending

    def _sample_decimal_mark(self) -> None:
        """The first rows usually prove the mark, so that every block takes the fast path."""
        if self._evidence.proven_mark is None:
            rows = self._header.iter_first_rows()
            texts = (row[index] for row in rows for index in self._number_indices)
            self._evidence.record_proof(find_proven_mark(texts))

    def _parse_fast(self, block: bytes) -> tuple[bytes, _ParsedBlock | None]:
        """Parse a block of regular rows, or return None for it. This is thread-safe."""
        try:
            parsed = self._parse_floats(block) or self._parse_formatted_numbers(block)
        except ValueError:
            return block, None
        if parsed is None or _may_have_blank_rows(parsed):
            return block, None
        return block, parsed

    def _parse_floats(self, block: bytes) -> _ParsedBlock | None:
        """Let PyArrow convert the numbers, which works unless they need to be inspected as text."""
        mark = self._evidence.proven_mark
        if not set(self._label_indices).isdisjoint(self._number_indices):
            return None
        try:
            numbers, labels, line_count = self._parse_columns(block, "float64", mark or _NO_MARK)
        except ValueError:
            return None
        values = [convert_to_numpy(column) for column in numbers]
        if any(map(may_have_rounded, values)):
            return None
        sums = ColumnSums.compute(values)
        evidence = BlockEvidence(has_values_without_point=mark is None and bool(sums.counts.any()))
        return _ParsedBlock(line_count, values, labels, sums, mark, evidence)

    def _parse_formatted_numbers(self, block: bytes) -> _ParsedBlock | None:
        is_proven = self._evidence.proven_mark is not None
        mark = self._evidence.get_current_mark()
        if mark is None:
            return None
        numbers, labels, line_count = self._parse_columns(block, "string", mark)
        text = NumberText(numbers)
        evidence = BlockEvidence() if is_proven else text.collect_evidence()
        values = list(text.parse(mark))
        return _ParsedBlock(line_count, values, labels, ColumnSums.compute(values), mark, evidence)

    def _parse_columns(
        self, block: bytes, number_type: str, mark: str
    ) -> tuple[list[pa.Array], list[pa.Array], int]:
        types = dict.fromkeys(self._number_indices, number_type)
        types |= dict.fromkeys(self._label_indices, "string")
        columns, line_count = parsing.parse_regular_rows(
            block, self._header, types, self._number_indices, mark
        )
        labels = [normalize_labels(columns[index]) for index in self._label_indices]
        return [columns[index] for index in self._number_indices], labels, line_count

    def _accept_block(self, parsed: _ParsedBlock) -> bool:
        """Record the evidence of a block from the fast path, unless its mark is stale."""
        if parsed.mark not in (None, self._evidence.get_current_mark()):
            return False
        self._record_evidence(parsed.evidence)
        return True

    def _record_evidence(self, evidence: BlockEvidence) -> None:
        self._evidence.record_proof(evidence.proven_mark)
        self._evidence.shared.has_values_without_point |= evidence.has_values_without_point

    def _parse_validated(self, block: bytes, first_line: int) -> _ParsedBlock:
        rows = self._parse_text(block)
        values = self._convert_numbers(rows, first_line) if self._number_indices else []
        labels = [normalize_labels(rows.columns[index]) for index in self._label_indices]
        sums = ColumnSums.compute(values)
        return _ParsedBlock(parsing.count_lines(block), values, labels, sums, None, BlockEvidence())

    def _parse_text(self, block: bytes) -> parsing.TextRows:
        return parsing.parse_text_rows(
            block, self._header, self._number_indices, self._keeps_empty_rows
        )

    def _convert_numbers(
        self, rows: parsing.TextRows, first_line: int
    ) -> list[NDArray[np.float64]]:
        text = NumberText([rows.columns[index] for index in self._number_indices])
        if self._evidence.proven_mark is None:
            evidence = text.collect_evidence()
            self._record_evidence(evidence)
            field = evidence.first_ambiguous
            if field and self._evidence.first_ambiguous is None:
                if self._evidence.resolve_mark() is None:
                    self._scan_ahead()
                self._evidence.first_ambiguous = AmbiguousValue(
                    field.text,
                    self._number_names[field.column],
                    first_line + int(rows.lines[field.row]),
                    self._evidence.resolve_mark() or ("." if "." in field.text else ","),
                )
        try:
            return list(text.parse(self._evidence.get_current_mark() or "."))
        except BadNumberError as error:
            name = self._number_names[error.field.column]
            raise parsing.BadRowError(
                int(rows.lines[error.field.row]),
                f": {error.field.text!r:.60} in column {name!r} {error}",
            ) from None


def _align_blocks(text: Iterator[bytes]) -> Iterator[bytes]:
    """End blocks outside quotes, if the first rows have line breaks inside them."""
    for first_block in itertools.islice(text, 1):
        all_blocks: Iterator[bytes] = itertools.chain([first_block], text)
        sample = first_block[: first_block.find(first_block[-1:], _SAMPLE_BYTES) + 1] or first_block
        if b'"' in sample and any(line.count(b'"') % 2 for line in sample.splitlines()):
            all_blocks = blocks.align_to_quotes(all_blocks)
        yield from all_blocks


def _may_have_blank_rows(parsed: _ParsedBlock) -> bool:
    if not all(column.null_count for column in parsed.labels):
        return False
    if parsed.numbers and parsed.sums.counts.max() == parsed.numbers[0].size:
        return False
    nulls = [np.isnan(column) for column in parsed.numbers]
    nulls += [np.asarray(column.is_null()) for column in parsed.labels]
    return bool(np.logical_and.reduce(nulls).any())
