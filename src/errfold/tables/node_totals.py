"""Summing the bottom series of a table into the nodes of each level of a hierarchy."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.index import EncodedLabels
from errfold.history.chunks import Floats, Integers
from errfold.runtime.threads import parallel_map
from errfold.tables.keys import LoadedColumns, format_key

_MAX_SLOTS_PER_ROW = 4


@dataclasses.dataclass(frozen=True)
class Factorization:
    """The distinct combinations of some label columns, and the index of each row's."""

    labels: dict[Hashable, EncodedLabels]
    size: int
    indices: NDArray[np.integer]

    def format_item(self, index: int | np.integer) -> str:
        columns = [column.take([int(index)]).decode() for column in self.labels.values()]
        return format_key(list(self.labels), columns, 0)


def factorize_rows(columns: Mapping[Hashable, EncodedLabels], row_count: int) -> Factorization:
    """Factorize the first row of each run, since a series' rows usually lie together."""
    is_start = np.zeros(row_count, bool)
    is_start[0] = True
    for codes, _ in columns.values():
        is_start[1:] |= codes[1:] != codes[:-1]
    starts = np.flatnonzero(is_start)
    start_codes = [codes.take(starts) for codes, _ in columns.values()] or [np.zeros(1, np.int32)]
    groups = GroupIndex(len(start_codes)).combine(start_codes)
    row_by_group = np.full(groups.max() + 1, -1)
    row_by_group[groups] = starts
    is_used = row_by_group >= 0
    rows = row_by_group[is_used]
    indices = (is_used.cumsum(dtype=np.int32) - 1).take(groups)
    labels = {name: column.take(rows) for name, column in columns.items()}
    return Factorization(labels, rows.size, indices.repeat(np.diff(starts, append=row_count)))


@dataclasses.dataclass(frozen=True)
class Totals:
    """A row for each node and step that has a value. A step is a time, with its other labels."""

    nodes: Factorization  # of the bottom series
    steps: Factorization
    slots: Integers  # of each row, ascending: node * steps.size + step
    values: dict[Hashable, Floats]

    def find_rows(self, nodes: NDArray[np.integer], steps: Integers | int) -> Integers:
        """Return the first row of each of `nodes` at or after its step."""
        return self.slots.searchsorted(nodes * np.int64(self.steps.size) + steps)

    def count_rows(self) -> Integers:
        return np.diff(self.find_rows(np.arange(self.nodes.size + 1), 0))

    def get_steps(self, rows: Integers | slice) -> Integers:
        slots = self.slots[rows]
        return slots - slots // self.steps.size * self.steps.size  # faster than a remainder

    def list_node_steps(self, node: int | np.integer) -> Integers:
        return self.get_steps(slice(*self.find_rows(np.array([node, node + 1]), 0)))

    def build_labels(self) -> dict[Hashable, EncodedLabels]:
        columns = {}
        row_counts = self.count_rows()
        for name, (codes, index) in self.nodes.labels.items():
            columns[name] = EncodedLabels(codes.repeat(row_counts), index)
        steps = self.get_steps(slice(None))
        for name, (codes, index) in self.steps.labels.items():
            columns[name] = EncodedLabels(codes.take(steps), index)
        return columns

    def mask_leading_zeros(self, name: Hashable) -> "Totals":
        """Put NaN before each node's first non-zero value, which leaves it out of the scale."""
        values = self.values[name]
        nonzero_counts = np.zeros(values.size + 1, np.int64)  # before each row
        np.cumsum((values > 0) | (values < 0), out=nonzero_counts[1:])
        first_rows = self.find_rows(np.arange(self.nodes.size), 0)
        is_leading = nonzero_counts[1:] == nonzero_counts[first_rows].repeat(self.count_rows())
        return dataclasses.replace(self, values={name: np.where(is_leading, np.nan, values)})


def arrange_bottom_series(
    loaded: LoadedColumns, keys: Sequence[Hashable], steps: Factorization, threads: int
) -> Totals:
    """Sort the rows by the series that `keys` identify and by step."""
    series = factorize_rows({name: loaded.labels[name] for name in keys}, steps.indices.size)
    row_slots = series.indices * np.int64(steps.size)
    row_slots += steps.indices
    slots, values = row_slots, loaded.numbers
    if not (slots[1:] > slots[:-1]).all():
        slots, values = _sum_by_slot(row_slots, series.size * steps.size, values, threads)
    if slots.size < row_slots.size:
        order = np.argsort(row_slots, kind="stable")
        index = np.diff(row_slots[order]).argmin()
        raise InputError(
            "data rows {first} and {second} both have {key}, so they would be added together: "
            "remove one, or name the column that tells them apart with {series=}, {time=}, "
            "{cutoff=} or {model=}",
            first=order[index] + 1,
            second=order[index + 1] + 1,
            key=loaded.format_row_key([*keys, *steps.labels], order[index]) or "no key",
        )
    nodes = dataclasses.replace(series, indices=np.arange(series.size))
    steps = dataclasses.replace(steps, indices=np.arange(steps.size))
    return Totals(nodes, steps, slots, values)


def sum_levels(
    bottom: Totals,
    levels: Sequence[Sequence[Hashable]],
    threads: int,
    validate_children: Callable[[Totals, Totals, Integers], None] | None = None,
) -> list[Totals]:
    """Return the totals of each level, each summed from the smallest finer level."""
    level_nodes = []
    for keys in levels:
        columns = {name: bottom.nodes.labels[name] for name in keys}
        level_nodes.append(factorize_rows(columns, bottom.nodes.size))
    totals = {-1: bottom}  # by level, from the finest to the coarsest
    for level in sorted(range(len(levels)), key=lambda level: -level_nodes[level].size):
        nodes = level_nodes[level]
        for children in reversed(totals.values()):
            parents = map_items(children.nodes, nodes.indices)
            if parents is not None:
                totals[level] = _sum_children(children, nodes, parents, threads)
                if validate_children:
                    validate_children(children, totals[level], parents)
                break
    return [totals[level] for level in range(len(levels))]


def map_items(items: Factorization, values: NDArray[np.integer]) -> Integers | None:
    """Return each item's value, given that of each row, or None if an item's rows differ."""
    item_values = np.empty(items.size, np.int64)
    item_values[items.indices] = values
    return item_values if np.array_equal(item_values.take(items.indices), values) else None


def _sum_children(
    children: Totals, nodes: Factorization, parents: Integers, threads: int
) -> Totals:
    shifts = (parents - np.arange(parents.size)) * children.steps.size
    if not shifts.any():  # each node has one child
        return dataclasses.replace(children, nodes=nodes)
    slots = shifts.repeat(children.count_rows())
    slots += children.slots
    slots, values = _sum_by_slot(slots, nodes.size * children.steps.size, children.values, threads)
    return Totals(nodes, children.steps, slots, values)


def _sum_by_slot(
    slots: Integers, slot_count: int, columns: dict[Hashable, Floats], threads: int
) -> tuple[Integers, dict[Hashable, Floats]]:
    """Return the distinct slots, and each column's sum in each. NaN propagates."""
    distinct_slots = None
    if slot_count > _MAX_SLOTS_PER_ROW * slots.size:  # a grid of all slots would be mostly empty
        distinct_slots, slots = np.unique(slots, return_inverse=True)
    weights = [None, *columns.values()]

    def sum_column(index: int, _: object) -> Floats:
        return np.asarray(np.bincount(slots, weights[index]))

    row_counts, *sums = parallel_map(sum_column, len(weights), threads)
    used = np.flatnonzero(row_counts)
    values = dict(zip(columns, (column.take(used) for column in sums), strict=True))
    return used if distinct_slots is None else distinct_slots, values
