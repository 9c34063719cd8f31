"""The xarray dimensions, coordinates and attributes that a result retains."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from errfold.errors import InputError
from errfold.grouping.data_units import are_same_units, validate_coordinate_units
from errfold.grouping.rounding import are_equal_as_float32
from errfold.grouping.serialization import Arrays, deserialize_labels, serialize_labels
from errfold.grouping.values import Labels
from errfold.messages import Hint

_CHUNKS = Hint(python="chunks", command="runs")
_EARLIER_CHUNKS = Hint(python="earlier chunks", command="earlier runs")


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    labels: Labels  # flat, in C order

    def equals(self, other: "Coordinate") -> bool:
        values = self.labels.to_array()
        other_values = other.labels.to_array()
        if self.dims != other.dims or values.shape != other_values.shape:
            return False
        if are_equal_as_float32(values, other_values):
            return True
        try:
            both_missing = (values != values) & (other_values != other_values)
            return bool(((values == other_values) | both_missing).all())
        except TypeError:  # as for dates in two calendars
            return False


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Plain data, so that a result or a checkpoint can be opened without xarray."""

    sizes: dict[str, int]  # of the kept dimensions, in the result's order
    variables: dict[str, Coordinate]  # those that lie along these dimensions, or along none
    levels: dict[str, list[str]]  # the variables that make up each stacked dimension
    attrs: dict[str, dict[str, str]]  # of the variables, and of those that `by` names
    unit: str | None = None  # of the data
    group: str | None = None  # the coordinate that `by` named, if it named one alone

    def keys(self) -> dict[str, Labels]:
        """Return the key columns: for each dimension its coordinate, or else names or indices."""
        shape = list(self.sizes.values())
        indices_by_dim = np.indices(shape).reshape(len(shape), math.prod(shape))
        keys = {}
        for dim, indices in zip(self.sizes, indices_by_dim, strict=True):
            for name in self.levels.get(dim, [dim]):
                coordinate = self.variables.get(name)
                if coordinate is None:
                    coordinate = self.variables.get(self.find_name_coordinate(dim) or "")
                if coordinate is not None and coordinate.dims == (dim,):
                    keys[name] = coordinate.labels.take(indices)
                else:
                    keys[name] = Labels(indices)
        return keys

    def find_name_coordinate(self, dim: str) -> str | None:
        """Return the name of a coordinate with unique strings along `dim`, as for station names."""
        candidates = []
        for name, (dims, labels) in self.variables.items():
            if dims == (dim,) and labels.is_text and len(set(labels.to_plain())) == self.sizes[dim]:
                candidates.append(name)
        return min(
            candidates,
            key=lambda name: ("name" not in str(name).lower(), name != dim),
            default=None,
        )

    def broadcast_to_rows(self, name: str, row_count: int) -> Labels:
        """Return the coordinate `name` for each row of a result, which has one row per model."""
        dims, labels = self.variables[name]
        shape = [size if dim in dims else 1 for dim, size in self.sizes.items()]
        indices = np.arange(math.prod(shape)).reshape(shape)
        indices = np.broadcast_to(indices, list(self.sizes.values())).ravel()
        return labels.take(indices.repeat(row_count // indices.size))

    def merge(self, later: "Coordinates") -> Self:
        """Return the coordinates that hold for both chunks, whose groups must be the same."""
        self._check_compatible(later)
        attrs = {}
        for name in later.attrs | self.attrs:
            attrs[name] = later.attrs.get(name, {}) | self.attrs.get(name, {})
        return dataclasses.replace(
            self,
            variables=self._merge_variables(later),
            levels=later.levels | self.levels,
            attrs=attrs,
            unit=self.unit or later.unit,
        )

    def _check_compatible(self, later: "Coordinates") -> None:
        if list(self.sizes.items()) != list(later.sizes.items()):
            raise InputError(
                "earlier {chunks} keep the dimensions {earlier}, but these keep {later}: {axis} "
                "must name the dimension along which the {chunks} are concatenated",
                chunks=_CHUNKS,
                earlier=self.sizes,
                later=later.sizes,
            )
        if self.group and later.group and self.group != later.group:
            raise InputError(
                "earlier {chunks} were grouped by {earlier!r}, but these are by {later!r}",
                chunks=_CHUNKS,
                earlier=self.group,
                later=later.group,
            )
        if self.unit and later.unit and not are_same_units(self.unit, later.unit):
            raise InputError(
                "earlier {chunks} have the units {earlier!r}, but these have {later!r}: convert "
                "them, or if the values already agree, correct the attribute",
                chunks=_CHUNKS,
                earlier=self.unit,
                later=later.unit,
            )
        for name, attrs in self.attrs.items():
            later_attrs = later.attrs.get(name, {})
            validate_coordinate_units(name, _EARLIER_CHUNKS, attrs, "these", later_attrs)

    def _merge_variables(self, later: "Coordinates") -> dict[str, Coordinate]:
        variables = later.variables | self.variables
        for name, coordinate in list(variables.items()):
            first = self.variables.get(name)
            second = later.variables.get(name)
            if first and second and first.equals(second):
                continue
            if name == "valid_time" and set(coordinate.dims) <= variables.keys() - {name}:
                # Lead times label the same groups in every chunk, although valid times differ.
                del variables[name]
            elif first and second and (first.dims or second.dims):
                raise InputError(
                    "these {chunks} and earlier ones differ in the coordinate {name!r}, so their "
                    "groups are not the same: align them, or name its dimension in {axis}",
                    chunks=_CHUNKS,
                    name=name,
                )
            elif not coordinate.dims:  # such as each chunk's scalar time
                del variables[name]
        return variables

    def serialize(self, arrays: Arrays) -> dict[str, Any]:
        """Return an entry for a checkpoint's header, and add the labels to `arrays`."""
        variables = {}
        for index, (name, (dims, labels)) in enumerate(self.variables.items()):
            variables[name] = [dims, serialize_labels(f"coordinate_{{}}_{index}", labels, arrays)]
        return vars(self) | {"variables": variables}

    @classmethod
    def deserialize(cls, entry: dict[str, Any], arrays: Arrays) -> Self:
        variables = {}
        for index, (name, (dims, labels_entry)) in enumerate(entry["variables"].items()):
            labels = deserialize_labels(f"coordinate_{{}}_{index}", labels_entry, arrays)
            variables[name] = Coordinate(tuple(dims), labels)
        return dataclasses.replace(cls(**entry), variables=variables)


def merge_coordinates(earlier: Coordinates | None, later: Coordinates | None) -> Coordinates | None:
    """Merge the coordinates of two chunks. A chunk of plain arrays has None."""
    return earlier.merge(later) if earlier and later else earlier or later
