"""Keys that are computed from other columns, one chunk at a time."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from errfold.errors import InputError
from errfold.grouping.index import AnyLabels, decode_labels
from errfold.grouping.time_parts import extract_time_part
from errfold.grouping.times import convert_to_times, get_common_kind
from errfold.grouping.values import Labels
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import import_optional
from errfold.runtime.regions import Region
from errfold.sources.arrays import open_column
from errfold.sources.bins import Binner
from errfold.sources.label_columns import open_label_column, read_array_labels
from errfold.tables.table import Chunk, ColumnRequest, Table, TablePartition

if TYPE_CHECKING:
    from dask.delayed import Delayed

_HORIZON_DECIMALS = 9  # so that 0.3 - 0.1 and 0.4 - 0.2 are one horizon


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DerivedKey(abc.ABC):
    """The name of a computed column. It compares by identity, so no real column has it."""

    name: Hashable  # as the caller wrote it

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def short_name(self) -> Hashable:
        return self.name

    @abc.abstractmethod
    def get_sources(self) -> ColumnRequest:
        """Return the real columns that it is computed from."""

    @abc.abstractmethod
    def open_labels(self, chunk: Chunk) -> LazyArray:
        """Return a column that reads as `AnyLabels`. `chunk` has the source columns."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Horizon(DerivedKey):
    time: Hashable
    cutoff: Hashable

    def get_sources(self) -> ColumnRequest:
        return ColumnRequest([], [self.time, self.cutoff])

    def open_labels(self, chunk: Chunk) -> LazyArray:
        time_column = _open_labels(self.time, chunk)
        cutoff_column = _open_labels(self.cutoff, chunk)

        def read(region: Region) -> Labels:
            times = convert_to_times(f"column {self.time!r}", time_column[region])
            cutoffs = convert_to_times(f"column {self.cutoff!r}", cutoff_column[region])
            get_common_kind(times.kind, cutoffs.kind, f"columns {self.time!r} and {self.cutoff!r}")
            ticks = times.ticks - cutoffs.ticks
            is_null = ~np.isfinite(ticks)
            nulls = is_null if is_null.any() else None
            if nulls is not None:
                ticks[nulls] = 0
            integers = ticks.astype(np.int64)
            if times.is_calendar:
                return Labels(integers.view("m8[us]"), nulls)
            is_integral = (integers == ticks).all()
            return Labels(integers if is_integral else ticks.round(_HORIZON_DECIMALS), nulls)

        return LazyArray(time_column.shape, read, thread_safe=True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TimePart(DerivedKey):
    source: Hashable  # a column, or another derived key
    part: str

    @property
    def short_name(self) -> Hashable:
        is_unit = self.part in ("days", "seconds", "microseconds")  # not a name by itself
        return self.name if is_unit else self.part

    def get_sources(self) -> ColumnRequest:
        if isinstance(self.source, DerivedKey):
            return self.source.get_sources()
        return ColumnRequest([], [self.source])

    def open_labels(self, chunk: Chunk) -> LazyArray:
        column = _open_labels(self.source, chunk)

        def read(region: Region) -> AnyLabels:
            return extract_time_part(f"column {self.source!r}", column[region], self.part)

        return LazyArray(column.shape, read, thread_safe=True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BinnedKey(DerivedKey):
    source: Hashable  # a column, or another derived key
    binner: Binner

    @property
    def short_name(self) -> Hashable:
        return self.source.short_name if isinstance(self.source, DerivedKey) else self.name

    def get_sources(self) -> ColumnRequest:
        if isinstance(self.source, DerivedKey):
            return self.source.get_sources()
        return ColumnRequest([self.source])

    def open_labels(self, chunk: Chunk) -> LazyArray:
        name = f"the binned column {self.name!r}"
        if isinstance(self.source, DerivedKey):
            column = self.source.open_labels(chunk)
        else:
            column = open_column(name, chunk[self.source])

        def read(region: Region) -> AnyLabels:
            values = column[region]
            if not isinstance(values, np.ndarray):
                labels = decode_labels(values).unpack_strings()
                values = np.ma.array(labels.values, mask=labels.get_null_mask())
            return self.binner.label_values(name, values)

        return LazyArray(column.shape, read, thread_safe=True)


def _open_labels(source: Hashable, chunk: Chunk) -> LazyArray:
    if isinstance(source, DerivedKey):
        return source.open_labels(chunk)
    name = f"column {source!r}"
    column = open_label_column(name, chunk[source])
    if isinstance(column, LazyArray):
        return column
    return LazyArray(
        column.shape, lambda region: read_array_labels(name, column[region]), thread_safe=True
    )


def collect_sources(keys: Iterable[Hashable]) -> ColumnRequest:
    """Return the real columns that the derived ones among `keys` are computed from."""
    numbers: list[Hashable] = []
    labels: list[Hashable] = []
    for key in keys:
        if isinstance(key, DerivedKey):
            sources = key.get_sources()
            numbers += sources.numbers
            labels += sources.labels
    return ColumnRequest(numbers, labels)


def get_key_names(keys: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Return each key's name in results: "month" for "ds.month", unless another key has it too."""
    short_names = [key.short_name if isinstance(key, DerivedKey) else key for key in keys]
    names: list[Hashable] = []
    for key, name in zip(keys, short_names, strict=True):
        if isinstance(key, DerivedKey) and short_names.count(name) > 1:
            name = key.name
        if name in names:
            raise InputError("two keys would both be named {name!r}: remove one", name=name)
        names.append(name)
    return tuple(names)


class TableWithDerivedKeys(Table):
    """Serves any `DerivedKey` in a request. `aliases` has the sources that `table` renames."""

    def __init__(self, table: Table, aliases: Mapping[Hashable, Hashable]) -> None:
        self._table = table
        self._aliases = aliases
        self.library = table.library
        self.rows = table.rows
        self.is_rereadable = table.is_rereadable
        self.has_cheap_keys = table.has_cheap_keys
        self.max_columns = table.max_columns

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk | None:
        chunk = self._table.get_in_memory_columns(self._replace_with_sources(request))
        return chunk and _add_derived_keys(request, self._aliases, chunk)

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        def iter_chunks(partition: TablePartition) -> Iterator[Chunk]:
            for chunk in partition.iter_chunks():
                yield _add_derived_keys(request, self._aliases, chunk)

        return [
            partition._replace(iter_chunks=functools.partial(iter_chunks, partition))
            for partition in self._table.split_partitions(self._replace_with_sources(request))
        ]

    def list_dask_partitions(self, request: ColumnRequest) -> Sequence["Delayed"]:
        partitions = self._table.list_dask_partitions(self._replace_with_sources(request))
        if not partitions:
            return ()
        add_keys = functools.partial(_add_derived_keys, request, self._aliases)
        return [*map(import_optional("dask", "dask").delayed(add_keys), partitions)]

    def get_type(self, name: Hashable) -> object:
        return None if isinstance(name, DerivedKey) else self._table.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return not isinstance(name, DerivedKey) and self._table.is_text(name)

    def _replace_with_sources(self, request: ColumnRequest) -> ColumnRequest:
        sources = collect_sources(request.labels)
        numbers = [*request.numbers]
        for name in sources.numbers:
            if (column := self._aliases.get(name, name)) not in numbers:
                numbers.append(column)
        labels = [name for name in request.labels if not isinstance(name, DerivedKey)]
        return request._replace(
            numbers=numbers, labels=[*dict.fromkeys([*labels, *sources.labels])]
        )


def _add_derived_keys(
    request: ColumnRequest, aliases: Mapping[Hashable, Hashable], chunk: Chunk
) -> Chunk:
    sources = dict(chunk)
    for name, alias in aliases.items():
        if alias in chunk:
            sources[name] = chunk[alias]
    keys = [name for name in request.labels if isinstance(name, DerivedKey)]
    return {**chunk, **{key: key.open_labels(sources) for key in keys}}
