"""Converting the text dates of time columns and join keys to ISO 8601, in every kind of table."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

from errfold.errors import InputError
from errfold.grouping.date_text import convert_to_iso, convert_with_format, find_field_orders
from errfold.grouping.index import EncodedLabels, LabelIndex
from errfold.grouping.matching import parse_time
from errfold.grouping.times import is_number_text
from errfold.grouping.values import Labels, to_object_array
from errfold.messages import Message, Parameter
from errfold.sources.label_columns import read_labels
from errfold.tables.column_names import Tables
from errfold.tables.table import Chunk, ColumnRequest, Table, TablePartition, list_distinct_text

_ORDER_FORMATS = {"dmy": ("%d", "%m", "%Y"), "mdy": ("%m", "%d", "%Y"), "ymd": ("%y", "%m", "%d")}


@dataclasses.dataclass
class _TextColumn:
    """A column of text other than ISO dates and numbers, and the field orders that parse it."""

    table: Table
    name: Hashable
    is_time: bool  # otherwise it is a join key, which need not hold dates
    example: str  # the value that an error shows
    orders: list[str] = dataclasses.field(default_factory=list)
    time_format: str | None = None  # if the column is written in it
    depends_on_order: bool = True  # unlike a column of 01/01/2023 and 01/01/2024
    converted: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_resolved(self) -> bool:
        return bool(self.time_format) or len(self.orders) == 1 or not self.depends_on_order

    def convert_text(self, text: str) -> str:
        if text not in self.converted:
            if self.time_format:
                iso = convert_with_format(text, self.time_format)
            else:
                iso = convert_to_iso(text, self.orders[0])
            if iso is None and self.is_time:
                raise InputError(
                    "cannot parse {text!r:.60} in column {name!r} as a date in the format of "
                    "{example!r}: correct it, or pass another {time_format=}",
                    text=text,
                    name=self.name,
                    example=self.example,
                )
            self.converted[text] = iso or text
        return self.converted[text]

    def convert_column(self, column: object) -> EncodedLabels:
        index = LabelIndex()
        iso_index = LabelIndex()
        codes = index.factorize(read_labels(f"column {self.name!r}", column))
        labels = index.get_labels()
        texts = [self.convert_text(str(text)) for text in labels.to_plain()[1:]]
        iso_labels = Labels(to_object_array(["", *texts]), labels.nulls)
        return EncodedLabels(iso_index.factorize(iso_labels).take(codes), iso_index)


def convert_text_dates(
    tables: Tables,
    times: Sequence[Hashable],
    keys: Sequence[Hashable],
    time_format: str | None,
) -> Tables:
    """Return the tables with ISO text in place of the other dates in `times` and `keys`.

    A column in `keys` stays as it is in every table unless it can be parsed in all, since equal
    text matches without being parsed. Names that are None, or that a table lacks, are skipped.
    """
    names = [name for name in dict.fromkeys([*times, *keys]) if name is not None]
    columns = []
    for table in filter(None, tables):
        for name, texts in table.sample_text([*filter(table.has_column, names)]).items():
            column = _TextColumn(table, name, name in times, texts[0])
            if time_format and convert_with_format(texts[0], time_format):
                column.time_format = time_format
            elif parse_time(texts[0]) or is_number_text(texts[0]):
                continue
            else:
                _infer_orders(column, texts, time_format)
            columns.append(column)

    # A column that fits several orders takes the one that the other columns of the call prove.
    proven_orders = {column.orders[0] for column in columns if len(column.orders) == 1} - {
        "explicit"
    }
    for column in columns:
        if len(proven_orders) == 1 and proven_orders <= set(column.orders):
            column.orders = list(proven_orders)
        if column.is_time and len(column.orders) > 1 and column.depends_on_order:
            raise _create_ambiguity_error(column)
    unresolved_names = {column.name for column in columns if not column.is_resolved}
    columns = [column for column in columns if column.name not in unresolved_names]
    for role, table in tables._asdict().items():
        if date_columns := [column for column in columns if column.table is table]:
            tables = tables._replace(**{role: _IsoDateTable(table, date_columns)})
    return tables


def _infer_orders(column: _TextColumn, first_texts: list[str], time_format: str | None) -> None:
    """Narrow a column's field orders, reading more rows only while several remain."""
    column.orders = find_field_orders(first_texts[:1])
    if time_format and (fields := re.findall("%([dmy])", time_format.lower())):
        # A column with a time of day beside one without still has the order of `time_format`.
        allowed = ("explicit", "".join(fields))
        column.orders = [order for order in column.orders if order in allowed]
    if len(column.orders) < 2:
        return
    column.depends_on_order = not column.table.is_rereadable  # in its unread rows
    for text in _iter_texts(column, first_texts):
        # A value that is no date in any order is reported when it is converted.
        column.orders = find_field_orders([text], column.orders) or column.orders
        if len(column.orders) == 1:
            column.example = text
            return
        if not column.depends_on_order:
            iso_dates = {convert_to_iso(text, order) for order in column.orders}
            column.example = text
            column.depends_on_order = len(iso_dates) > 1


def _iter_texts(column: _TextColumn, first_texts: list[str]) -> Iterator[str]:
    yield from first_texts
    if not column.table.is_rereadable:
        return
    seen = set(first_texts)
    request = ColumnRequest([], [column.name])
    for chunk in column.table.iter_chunks(request):
        new_texts = [text for text in list_distinct_text(chunk[column.name]) if text not in seen]
        seen.update(new_texts)
        yield from new_texts


def _create_ambiguity_error(column: _TextColumn) -> InputError:
    separator = re.findall("[-/.]", column.example)[0]
    has_short_year = not re.search(r"\d{4}", column.example)
    choices = None
    for order in column.orders:
        date_format = separator.join(_ORDER_FORMATS[order])
        if has_short_year:
            date_format = date_format.replace("%Y", "%y")
        choice = Message(
            "{parameter} for {date}",
            parameter=Parameter("time_format", date_format),
            date=convert_to_iso(column.example, order),
        )
        choices = Message("{head}, or {last}", head=choices, last=choice) if choices else choice
    return InputError(
        "the date {example!r} in column {name!r} is ambiguous: pass {choices}",
        example=column.example,
        name=column.name,
        choices=choices,
    )


class _IsoDateTable(Table):
    def __init__(self, table: Table, columns: list[_TextColumn]) -> None:
        self._table = table
        self._columns = {column.name: column for column in columns}
        self.names = table.names
        self.library = table.library
        self.rows = table.rows
        self.is_rereadable = table.is_rereadable
        self.max_columns = table.max_columns
        self.has_dated_index = table.has_dated_index

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk | None:
        chunk = self._table.get_in_memory_columns(request)
        return chunk and self._convert_chunk(chunk)

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return [
            partition._replace(iter_chunks=functools.partial(self._iter_chunks, partition))
            for partition in self._table.split_partitions(request)
        ]

    def head(self, names: list[Hashable]) -> Chunk:
        return self._convert_chunk(self._table.head(names))

    def has_column(self, name: Hashable) -> bool:
        return self._table.has_column(name)

    def validate_columns(self, names: Iterable[Hashable]) -> None:
        self._table.validate_columns(names)

    def are_same_column(self, first: Hashable, second: Hashable) -> bool:
        return self._table.are_same_column(first, second)

    def list_date_columns(self) -> list[Hashable]:
        return self._table.list_date_columns()

    def get_type(self, name: Hashable) -> object:
        return None if name in self._columns else self._table.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return self._table.is_text(name)

    def _iter_chunks(self, partition: TablePartition) -> Iterator[Chunk]:
        return map(self._convert_chunk, partition.iter_chunks())

    def _convert_chunk(self, chunk: Chunk) -> Chunk:
        converted = dict(chunk)
        for name in self._columns.keys() & chunk.keys():
            converted[name] = self._columns[name].convert_column(chunk[name])
        return converted
