"""Arrays with dimension names, and their broadcasting to other dimensions without a copy."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Region
from errfold.sources.arrays import open_column

if TYPE_CHECKING:
    from xarray import Dataset, Variable


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """The values of an xarray object, or of one of its members or quantiles."""

    data: Any  # as from `open_column`
    dims: tuple[Any, ...]
    origin: Any  # the object, which has the coordinates
    coords: Mapping[Hashable, "Variable"] | None = None  # replace those of `origin`
    replaced_dims: tuple[Hashable, ...] = ()  # of `origin`, which a lookup by valid time consumed

    @property
    def name(self) -> Hashable | None:
        return getattr(self.origin, "name", None)

    def broadcast_to_dims(self, dims: Sequence[Any]) -> Any:
        """Return the data with these dimensions, of length 1 where it lacks one."""
        data = self.data
        if self.dims == dims:
            return data
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        new_axes_key = tuple(slice(None) if dim in self.dims else None for dim in dims)
        if not isinstance(data, LazyArray):
            return data.transpose(order)[new_axes_key]
        axes = [dims.index(dim) for dim in self.dims]

        def read(region: Region) -> object:
            values = data[tuple(region[axis] for axis in axes)]
            if isinstance(values, tuple | list):  # a vector of labels
                return values
            return np.asanyarray(values).transpose(order)[new_axes_key]

        def expand_lengths(lengths: Sequence[int]) -> tuple[int, ...]:
            return tuple(lengths[self.dims.index(dim)] if dim in self.dims else 1 for dim in dims)

        chunks = expand_lengths(data.chunks) if data.chunks else None
        return LazyArray(
            expand_lengths(data.shape), read, chunks=chunks, thread_safe=True
        )  # `data` locks


def has_dimension_names(value: object) -> bool:
    return type(value) is NamedArray or (
        get_library_name(value) == "xarray" and hasattr(value, "dtype")
    )


def is_dataset(value: object) -> TypeGuard["Dataset"]:
    return get_library_name(value) == "xarray" and type(value).__name__ == "Dataset"


def to_named_array(name: str, value: Any) -> NamedArray:
    if type(value) is NamedArray:
        return value
    return NamedArray(open_column(name, value), value.dims, value)


def find_most_dimensions(arguments: dict[str, Any]) -> str | None:
    """Return the first of the arguments that have the most named dimensions, if any has one."""
    counts = {
        name: len(value.dims) for name, value in arguments.items() if has_dimension_names(value)
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def get_coordinates(value: Any) -> dict[Any, Any]:
    """Return the variables of the coordinates, except those along members or levels."""
    if type(value) is NamedArray and value.coords is not None:
        return dict(value.coords)
    coords = getattr(value.origin if type(value) is NamedArray else value, "coords", None)
    variables = {} if coords is None else coords.variables
    return {
        name: variable for name, variable in variables.items() if {*variable.dims} <= {*value.dims}
    }
