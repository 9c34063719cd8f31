"""`open_array`: one array of a file, with its dimension names, as an input."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

import numpy as np

from errfold.formats.array_file import FileArray
from errfold.formats.detection import get_opener, open_file_array
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.sources.named_arrays import NamedArray

if TYPE_CHECKING:
    import h5py
    import netCDF4
    import xarray
    import zarr


def open_array(
    source: str | os.PathLike[str] | h5py.Dataset | netCDF4.Variable | zarr.Array,
    name: str | None = None,
    *,
    trust_fill: bool = False,
) -> LazyArray | NamedArray | xarray.DataArray:
    """Open a stored array as the command line does, without reading its values.

    Pass the result wherever errfold takes an array. Its file closes when it is unreferenced.

    Args:
        source: The path of a .npy, .npz, HDF5, NetCDF or Zarr file, or an open h5py dataset,
            netCDF4 variable or Zarr array.
        name: The array's name, such as "t2m" or "group/t2m", if the file has several.
        trust_fill: Score the fill value of absent chunks as data, instead of raising.

    >>> import errfold as ef, zarr
    >>> ef.mae(ef.open_array(zarr.zeros(4), trust_fill=True), 2)
    2.0
    """
    if isinstance(source, str | os.PathLike):
        array = open_file_array(os.fspath(source), "source", name, trust_fill)
        if isinstance(values := array.values, LazyArray) and array.metadata is None:
            # Reads of `.npy` data reuse one buffer for each argument, and this may become any.
            return dataclasses.replace(values, read=lambda region: np.array(values[region]))
        return attach_dimensions(array)
    if get_library_name(source) not in ("h5py", "netCDF4", "zarr"):
        raise TypeError(
            "source must be a path, or an array of h5py, netCDF4 or Zarr, got "
            f"{type(source).__name__}"
        )
    if name is not None:
        raise TypeError(f"name={name!r} requires a path as source, got {type(source).__name__}")
    from errfold.formats.open_objects import wrap_stored_array

    return wrap_stored_array("source", source, trust_fill).to_lazy()


def open_if_array_file(role: str, text: str) -> LazyArray | NamedArray | xarray.DataArray | str:
    """Open an array file's path. Other text may name a coordinate, and is returned unchanged."""
    return attach_dimensions(open_file_array(text, role)) if get_opener(text) else text


def attach_dimensions(array: FileArray) -> LazyArray | NamedArray | xarray.DataArray:
    if array.metadata is None:
        return array.values
    return NamedArray(array.values, array.metadata.dims, array.metadata)
