"""The units, dimensions and coordinates of arrays that the caller has opened."""

from __future__ import annotations

import contextlib
import posixpath
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from errfold.formats.array_file import translate_read_errors
from errfold.formats.open_objects import wrap_stored_array
from errfold.formats.stored_array import lock_c_libraries
from errfold.formats.zarr_arrays import allow_rectilinear_chunks, get_dimension_names
from errfold.runtime.libraries import get_library_name, import_optional

if TYPE_CHECKING:
    import netCDF4
    import zarr
    from pandas import Index


def read_attribute(description: str, array: object, name: str) -> object:
    """Return an attribute of an open array or an xarray object, or None."""
    with translate_read_errors(description), lock_c_libraries():
        if get_library_name(array) == "netCDF4":
            return getattr(array, name, None)
        return getattr(array, "attrs", {}).get(name)


def read_dimension_names(description: str, array: object) -> Sequence[str]:
    """Return the dimensions of a netCDF4 variable or a Zarr array, if all of them have names."""
    library = get_library_name(array)
    if library == "netCDF4" and isinstance(array, import_optional(library, None).Variable):
        with translate_read_errors(description), lock_c_libraries():
            return tuple(array.dimensions)
    if library == "zarr" and isinstance(array, import_optional(library, None).Array):
        names = get_dimension_names(array)
        return names if all(names) else ()
    return ()


def read_coordinate(description: str, array: object, dimension: str) -> Index | None:
    """Return the decoded coordinate along one of `read_dimension_names`, if the file has one."""
    is_zarr = get_library_name(array) == "zarr"
    with translate_read_errors(description):
        find = _find_zarr_coordinate if is_zarr else _find_netcdf_coordinate
        coordinate = find(array, dimension)  # type: ignore[arg-type]
    if (*read_dimension_names(description, coordinate),) != (dimension,):
        return None
    values = wrap_stored_array(description, coordinate, trust_fill=True).read((slice(None),))
    attributes = {}
    for name in ("units", "calendar"):
        if text := read_attribute(description, coordinate, name):
            attributes[name] = text
    xarray = import_optional("xarray", "zarr" if is_zarr else "netcdf")
    # Times in units that xarray cannot decode, such as months, are not compared.
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        dataset = xarray.Dataset({dimension: (dimension, values, attributes)})
        return xarray.decode_cf(dataset, decode_timedelta=True).indexes[dimension]
    return None


def _find_netcdf_coordinate(variable: netCDF4.Variable, dimension: str) -> object:
    with lock_c_libraries():
        group = variable.get_dims()[variable.dimensions.index(dimension)].group()
        return group.variables.get(dimension)


def _find_zarr_coordinate(array: zarr.Array, dimension: str) -> object:
    import zarr

    path = posixpath.join(posixpath.dirname(array.path), dimension)
    with contextlib.suppress(FileNotFoundError), allow_rectilinear_chunks():
        return zarr.open(array.store, path=path, mode="r")
    return None
