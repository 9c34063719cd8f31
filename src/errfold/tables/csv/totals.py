"""Detecting a spreadsheet's summary rows, which must not be scored as data.

A summary row is at the start or the end of a file, and holds the sum or the mean of the other rows
in every scored column. Since 1, 2, 3 does so by coincidence, it also needs two of these indicators:
a name that no other row has, an empty field that the other rows fill, two scored columns that are
independent of each other, and a sum of at least three rows. Small counts match by coincidence far
more often, so they need one more.

A file with subtotals and no grand total is detected by the consecutive groups at either end.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.date_text import find_field_orders
from errfold.tables.csv.parsing import TextRows

_MAX_SUMMARY_ROWS = 3  # at each end of a file
_SAMPLE_ROWS = 50  # at each end of a file
_MAX_RELATIVE_ERROR = 5e-3  # that is attributed to rounded values
_MAX_SUBTOTAL_ROWS = 5000  # that are searched for subtotals, at each end of a file
_SUBTOTAL_COUNT = 3  # of consecutive groups that are evidence, unless two make up the whole file
# If the scored values allow fewer combinations, a match needs one more indicator. A split in which
# some candidate rows do not match has the higher limit, since many more such splits are tested.
_MIN_COMBINATIONS = 500
_MIN_COMBINATIONS_INEXACT = 4000
_DIGITS = re.compile(r"\d+")

type Floats = NDArray[np.float64]


@dataclasses.dataclass(frozen=True)
class ColumnSums:
    sums: Floats  # of the values that are present
    counts: NDArray[np.int64]

    @classmethod
    def compute(cls, columns: Sequence[Floats]) -> ColumnSums:
        with np.errstate(all="ignore"):
            sums = np.array([column.sum() for column in columns])
            counts = np.array([column.size for column in columns], np.int64)
            for index in np.flatnonzero(np.isnan(sums)).tolist():
                present = columns[index][~np.isnan(columns[index])]
                sums[index], counts[index] = present.sum(), present.size
        return cls(sums, counts)


@dataclasses.dataclass(frozen=True)
class _Block:
    text: bytes
    first_line: int
    first_row: int
    columns: Sequence[Floats]


@dataclasses.dataclass(frozen=True)
class _TextRow:
    line: int
    fields: list[str]


class TotalsDetector:
    """Accumulates the column sums of one file, and keeps the blocks at its two ends."""

    def __init__(self, parse_text: Callable[[bytes], TextRows], scored_indices: list[int]) -> None:
        self._parse_text = parse_text
        self._scored_indices = scored_indices
        self._head: list[_Block] = []
        self._tail: collections.deque[_Block] = collections.deque()
        self._row_count = 0
        self._sums = np.zeros(len(scored_indices))
        self._counts = np.zeros(len(scored_indices), np.int64)
        self._text_sample: list[_TextRow] = []

    def add_block(
        self, text: bytes, first_line: int, columns: Sequence[Floats], sums: ColumnSums
    ) -> None:
        blocks = self._head if self._row_count < _SAMPLE_ROWS else self._tail
        blocks.append(_Block(text, first_line, self._row_count, columns))
        self._row_count += columns[0].size
        while len(self._tail) > 1 and self._row_count - self._tail[1].first_row >= _SAMPLE_ROWS:
            self._tail.popleft()
        self._counts += sums.counts
        with np.errstate(all="ignore"):
            self._sums += sums.sums

    def validate(self) -> None:
        """Raise if the file has a summary row."""
        if self._row_count < 3:
            return
        parts = []
        for block, rows in self._select_sample():
            parts.append(np.array([column[rows] for column in block.columns]).T)
        sample = np.concatenate(parts)
        splits = itertools.product(range(_MAX_SUMMARY_ROWS + 1), repeat=2)
        for head_count, tail_count in sorted(splits, key=sum)[1:]:
            if head_count + tail_count + 2 <= len(sample):
                with np.errstate(all="ignore"):
                    self._validate_split(sample, head_count, len(sample) - tail_count)
        with np.errstate(all="ignore"):
            self._validate_no_subtotals(self._get_contiguous_blocks(at_end=False), at_end=False)
            self._validate_no_subtotals(self._get_contiguous_blocks(at_end=True), at_end=True)

    def _get_contiguous_blocks(self, at_end: bool) -> list[_Block]:
        """Return the kept blocks at one end of the file, or all of them if none was dropped."""
        blocks = [*self._head, *self._tail]
        if sum(block.columns[0].size for block in blocks) == self._row_count:
            return blocks
        return list(self._tail) if at_end else self._head

    def _validate_no_subtotals(self, blocks: list[_Block], at_end: bool) -> None:
        """Raise if the file starts with subtotals above their groups, or ends with some below."""
        step = -1 if at_end else 1
        parts = []
        for block in blocks[::step]:
            columns = [column[::step][:_MAX_SUBTOTAL_ROWS] for column in block.columns]
            parts.append(np.array(columns).T)
        values = np.concatenate(parts)[:_MAX_SUBTOTAL_ROWS]
        groups = _find_subtotal_groups(values)
        is_whole_file = len(groups) == 2 and groups[-1].stop == self._row_count
        if len(groups) < _SUBTOTAL_COUNT and not is_whole_file:
            return
        rows: list[_TextRow] = []
        for block in blocks[::step]:
            indices = np.arange(block.columns[0].size)[::step]
            rows += self._read_fields(block, indices[: groups[-1].stop - len(rows)])
        for group in groups:
            total = group.start - 1
            indicator_count = self._count_label_indicators(rows[total], rows[group])
            if indicator_count + _has_independent_columns(values[group], values[total]) < 2:
                return
        direction = "above" if at_end else "below"
        raise InputError(
            "line {line} looks like one of several subtotals, since it holds the sums of the "
            "{row_count} rows {direction} it: delete them",
            line=rows[0].line,
            row_count=groups[0].stop - 1,
            direction=direction,
        )

    def _validate_split(self, sample: Floats, start: int, stop: int) -> None:
        """Test the hypothesis that the data rows are `sample[start:stop]` and the unsampled."""
        candidates = [*range(start), *range(stop, len(sample))]
        candidate_rows = sample[candidates]
        data = sample[start:stop]
        is_present = ~np.isnan(candidate_rows)
        sums = self._sums - np.where(is_present, candidate_rows, 0).sum(axis=0)
        counts = self._counts - is_present.sum(axis=0)
        ranges = np.fmax.reduce(data) - np.fmin.reduce(data)
        is_sum = _match_rows(
            candidate_rows, sums, (counts + 1) / 2, _MAX_RELATIVE_ERROR * np.abs(sums)
        )
        is_mean = _match_rows(candidate_rows, sums / counts, 1, _MAX_RELATIVE_ERROR * ranges)
        is_mean &= bool(np.any(ranges > 0))
        # Subtotals among the data rows double their sum.
        is_half = _match_rows(
            candidate_rows, sums / 2, counts / 2, _MAX_RELATIVE_ERROR * np.abs(sums) / 2
        )
        is_exact_split = (is_sum | is_mean).all()
        for index in np.flatnonzero(is_sum | is_mean | is_half):
            row = candidates[index]
            is_term = (np.abs(data) > 1e-9 * np.abs(sample[row])).any(axis=1)
            term_count = int(is_term.sum()) + self._row_count - len(sample)
            if term_count < 2:
                continue
            line, label_indicator_count = self._inspect_labels(row, start, stop)
            indicator_count = label_indicator_count + _has_independent_columns(data, sample[row])
            if is_sum[index] or not is_mean[index]:
                # Terms of both signs cancel, and match a row of their own size by chance.
                is_largest = (np.abs(sample[row]) > np.fmax.reduce(np.abs(data))).any()
                indicator_count += term_count >= 3 and bool(is_largest)
            min_indicator_count = 2 if is_exact_split else 3
            min_combinations = _MIN_COMBINATIONS if is_exact_split else _MIN_COMBINATIONS_INEXACT
            if _count_combinations(data, sample[row]) < min_combinations:
                min_indicator_count += 1
            if indicator_count >= min_indicator_count:
                kind = "means" if is_mean[index] and not is_sum[index] else "sums"
                raise InputError(
                    "line {line} looks like a row of totals, since it holds the {kind} of the "
                    "other rows: delete it, or if it is data, move it to the middle of the file",
                    line=line,
                    kind=kind,
                )

    def _select_sample(self) -> list[tuple[_Block, NDArray[np.int64]]]:
        """Return each kept block, with the indices of its rows that are near an end of the file."""
        head_stop = min(_SAMPLE_ROWS, self._row_count)
        tail_start = max(head_stop, self._row_count - _SAMPLE_ROWS)
        sampled = np.concatenate([np.arange(head_stop), np.arange(tail_start, self._row_count)])
        selected = []
        for block in [*self._head, *self._tail]:
            rows = sampled - block.first_row
            selected.append((block, rows[(rows >= 0) & (rows < block.columns[0].size)]))
        return selected

    def _inspect_labels(self, row: int, start: int, stop: int) -> tuple[int, int]:
        """Return a sampled row's line, and the count of indicators in its unscored fields."""
        if not self._text_sample:
            for block, rows in self._select_sample():
                self._text_sample += self._read_fields(block, rows)
        candidate = self._text_sample[row]
        data_rows = self._text_sample[start:stop]
        return candidate.line, self._count_label_indicators(candidate, data_rows)

    def _read_fields(self, block: _Block, indices: NDArray[np.int64]) -> list[_TextRow]:
        parsed = self._parse_text(block.text)
        rows = []
        for index in indices.tolist():
            fields = [column[index].as_py().strip() for column in parsed.columns]
            rows.append(_TextRow(block.first_line + parsed.lines[index], fields))
        return rows

    def _count_label_indicators(self, candidate: _TextRow, data_rows: list[_TextRow]) -> int:
        has_name = has_empty_field = False
        for index in set(range(len(candidate.fields))).difference(self._scored_indices):
            field = candidate.fields[index]
            others = {row.fields[index] for row in data_rows}
            if field not in others:
                has_empty_field |= not field
                # A name such as "store 12" beside "store 7" is that of a data row.
                stems = {_DIGITS.sub("", other) for other in others}
                has_name |= _is_name(field) and _DIGITS.sub("", field) not in stems
        return has_name + has_empty_field


def _find_subtotal_groups(values: Floats) -> list[slice]:
    """Return the first consecutive groups of rows, each of which follows a row with its sums."""
    groups: list[slice] = []
    start = 1
    while len(groups) < _SUBTOTAL_COUNT and start < len(values):
        total = values[start - 1]
        terms = np.nan_to_num(values[start:])
        running_sums = terms.cumsum(axis=0)
        errors = np.abs(running_sums - total).sum(axis=1)
        row_count = len(errors) - int(errors[::-1].argmin())  # rows of zeros extend the group
        sums = running_sums[row_count - 1]
        max_error = _MAX_RELATIVE_ERROR * np.abs(sums)
        is_sum = _match_rows(total[None], sums, (row_count + 1) / 2, max_error)[0]
        if not is_sum or np.count_nonzero(terms[:row_count].any(axis=1)) < 2:
            break
        groups.append(slice(start, start + row_count))
        start += row_count + 1
    return groups


def _match_rows(
    rows: Floats, expected: Floats, max_units: Floats | float, max_error: Floats
) -> NDArray[np.bool_]:
    """Mark the rows that equal `expected` within `max_units` of their last digit, and `max_error`.

    A row of zeros never matches. Nor does one with a missing value, which is not scored anyway.
    """
    errors = np.abs(rows - expected)
    magnitudes = np.abs(rows)
    float_error = 1e-9 * magnitudes
    matches = ((errors <= max_error + float_error) & np.isfinite(rows)).all(axis=1)
    if not matches.any():
        return matches  # type: ignore[return-value]
    units = _find_last_digit_units(rows)
    units[units > 4 * max_error] = 0  # values as coarse as small counts would match by chance
    matches &= (errors <= max_units * units + float_error).all(axis=1)
    return matches & (magnitudes > 0).any(axis=1)  # type: ignore[no-any-return]


def _find_last_digit_units(values: Floats) -> Floats:
    """Return 1 for an integer, 0.1 for one decimal, and so on. Beyond 8 decimals, return 0."""
    units = np.zeros(values.shape)
    for decimals in range(8, -1, -1):
        units[values.round(decimals) == values] = 10.0**-decimals
    return units


def _count_combinations(data: Floats, row: Floats) -> float:
    """Return how many distinct rows fit the range and the precision of each column.

    Its inverse estimates the probability that a data row equals given values by coincidence.
    """
    values = np.vstack([data, row])
    ranges = np.fmax.reduce(values) - np.fmin.reduce(values)
    units = np.where(np.isnan(values), 1, _find_last_digit_units(values)).min(axis=0)
    return float(np.nanprod(ranges / units + 1))


def _has_independent_columns(data: Floats, row: Floats) -> bool:
    """Return whether two varying columns are neither proportional nor a constant apart."""
    values = np.nan_to_num(np.vstack([data, row]), posinf=0, neginf=0)
    values = values[:, values.max(axis=0) > values.min(axis=0)]
    if values.shape[1] < 2:
        return False
    values = values / np.abs(values).max()
    offsets = values - values[:, :1]
    return np.linalg.matrix_rank(values, 1e-9) > 1 and not np.allclose(offsets, offsets[0])


def _is_name(field: str) -> bool:
    """Return whether a field has a word, other than the T of an ISO time or a month's name."""
    return any(map(str.isalpha, field)) and not find_field_orders([field])
