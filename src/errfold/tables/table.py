"""The interface that every kind of table implements."""

import abc
import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from errfold.errors import InputError, create_unknown_name_error
from errfold.grouping.date_text import find_field_orders, validate_time_format
from errfold.grouping.index import EncodedLabels, LabelIndex
from errfold.grouping.values import Labels
from errfold.runtime.libraries import import_optional
from errfold.sources.label_columns import read_labels
from errfold.tables.csv.decimal_marks import DecimalMarks

if TYPE_CHECKING:
    import pyarrow as pa
    from dask.delayed import Delayed

# The prefixes of the libraries' type names, in lower case.
_DATE_TYPES = re.compile(r"date|timestamp|period|extension<pandas\.period")
_TEXT_OR_OBJECT_TYPES = re.compile(r"none|object|str|large_str|categor|enum|dictionary")
_SAMPLE_ROWS = 200

# Consecutive rows of the requested columns, by name. The columns may be of any library.
Chunk = Mapping[Hashable, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Alias:
    """The name of a column that was added to a table. It compares by identity, so is unique."""

    name: Hashable

    def __repr__(self) -> str:
        return repr(self.name)

    def __str__(self) -> str:
        return str(self.name)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read the files of a call."""

    encoding: str = "utf-8"
    decimal: str | None = None
    threads: int = 1
    time_format: str | None = None
    decimal_marks: DecimalMarks = dataclasses.field(default_factory=DecimalMarks)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError("{decimal} must be '.' or ',', not {value!r}", value=self.decimal)
        if self.time_format is not None:
            validate_time_format(self.time_format)


class ColumnRequest(NamedTuple):
    """The names of the numeric columns and the label columns to read."""

    numbers: Sequence[Any]
    labels: Sequence[Any] = ()
    allows_missing: bool = False

    @property
    def columns(self) -> list[Any]:
        return list(dict.fromkeys([*self.numbers, *self.labels]))


class TablePartition(NamedTuple):
    """Consecutive rows that one thread reads. Each call of `iter_chunks` returns a new iterator."""

    first_row: int
    iter_chunks: Callable[[], Iterator[Chunk]]


class Table(abc.ABC):
    names: Sequence[Any] = ()
    library = "polars"  # the library of the result frame
    rows: int | None = None
    is_rereadable = True
    is_dask_frame = False
    has_cheap_keys = False  # so that a key pass may precede the values
    has_dated_index = False  # an unnamed pandas index of dates, which cannot be read as a column
    max_columns: int | None = None  # that one pass can read in bounded memory

    @abc.abstractmethod
    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        """Split the rows into partitions that threads can read independently."""

    def iter_chunks(self, request: ColumnRequest) -> Iterator[Chunk]:
        for partition in self.split_partitions(request):
            yield from partition.iter_chunks()

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk | None:
        """Return all the rows, if they are in memory."""
        return None

    def list_dask_partitions(self, request: ColumnRequest) -> Sequence["Delayed"]:
        """Return delayed chunks, if `is_dask_frame`."""
        return ()

    def has_column(self, name: Hashable) -> bool:
        return name in self._name_counts

    @functools.cached_property
    def _name_counts(self) -> collections.Counter[Hashable]:
        return collections.Counter(self.names)

    def list_all_columns(self) -> list[Any]:
        """Return `names`, and then the columns that only later files have."""
        return [*self.names]

    def validate_columns(self, names: Iterable[Any]) -> None:
        """Raise `InputError` unless each of `names` is the name of exactly one column."""
        if invalid := [name for name in names if self._name_counts[name] != 1]:
            validate_column_names(invalid, self.names)

    def are_same_column(self, first: Hashable, second: Hashable) -> bool:
        """Return whether two names refer to the same column."""
        return bool(first == second)

    def head(self, names: list[Any]) -> Chunk:
        """Return the first rows of some columns, as labels, without consuming a stream."""
        return next(self.iter_chunks(ColumnRequest([], names)), {})

    def list_date_columns(self) -> list[Any]:
        """Return the columns of dates, timestamps or periods, or of text that parses as dates."""
        names = [name for name, count in self._name_counts.items() if count == 1]
        dates = {name for name in names if _DATE_TYPES.match(self._format_type(name))}
        for name, labels in self._sample_untyped_labels(names).items():
            if _are_dates(labels):
                dates.add(name)
        return [name for name in names if name in dates]

    def sample_text(self, names: list[Hashable]) -> dict[Hashable, list[str]]:
        """Return the first distinct values of those columns in `names` that start with text."""
        samples = self._sample_untyped_labels(names)
        return {name: labels.to_plain() for name, labels in samples.items() if labels.is_text}

    def _sample_untyped_labels(self, names: list[Hashable]) -> dict[Hashable, Labels]:
        """Sample the text, object and categorical columns, unless their first rows are null."""
        untyped = [name for name in names if _TEXT_OR_OBJECT_TYPES.match(self._format_type(name))]
        if not untyped:
            return {}
        samples = {}
        for name, column in self.head(untyped).items():
            with contextlib.suppress(ValueError):  # its values are not valid labels
                labels = _find_distinct_labels(slice_rows(column, slice(0, _SAMPLE_ROWS)))
                if labels.values.size:
                    samples[name] = labels
        return samples

    def _format_type(self, name: Hashable) -> str:
        return str(self.get_type(name)).casefold()

    def get_type(self, name: Hashable) -> object:
        """Return a column's type in the table's library, so that the result can preserve it."""
        return None

    def is_text(self, name: Hashable) -> bool:
        """Return whether a label column has no declared type and is read as text, as in a CSV."""
        return False


def validate_column_names(
    names: Iterable[Hashable], available: Sequence[Hashable], prefix: str = ""
) -> None:
    counts = collections.Counter(available)
    for name in names:
        if not counts[name]:
            error = create_unknown_name_error("column", name, available)
            raise InputError("{prefix}{error}", prefix=prefix, error=error)
        if counts[name] > 1:
            raise InputError(
                "{prefix}the column name {name!r} appears more than once", prefix=prefix, name=name
            )


def list_distinct_text(column: object) -> list[str]:
    return [str(label) for label in _find_distinct_labels(column).to_plain()]


def _find_distinct_labels(column: object) -> Labels:
    """Return the labels other than null, in the order in which they first occur."""
    index = LabelIndex()
    index.factorize(read_labels("", column))
    return index.get_labels().take(slice(1, None))


def _are_dates(labels: Labels) -> bool:
    """Return whether `labels` are dates, timestamps, periods or text dates of one field order."""
    if labels.is_text:
        return bool(find_field_orders(labels.to_plain()))
    return labels.values.dtype.kind == "M" or hasattr(labels.example, "ordinal")


def rechunk_batches(row_count: int, batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.Table"]:
    """Yield zero-copy tables of `row_count` rows, since each chunk has a fixed overhead."""
    arrow = import_optional("pyarrow", "tables")
    pending: list[pa.RecordBatch] = []
    pending_rows = 0
    for batch in batches:
        while pending_rows + len(batch) >= row_count:
            missing_rows = row_count - pending_rows
            yield arrow.Table.from_batches([*pending, batch[:missing_rows]])
            batch = batch[missing_rows:]
            pending = []
            pending_rows = 0
        if len(batch):
            pending.append(batch)
            pending_rows += len(batch)
    if pending:
        yield arrow.Table.from_batches(pending)


def slice_rows(column: Any, rows: slice) -> Any:
    """Slice a column of any library by row index."""
    if isinstance(column, EncodedLabels):
        return column.take(rows)
    return getattr(column, "iloc", column)[rows]
