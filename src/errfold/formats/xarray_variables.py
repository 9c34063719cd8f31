"""Variables of xarray: their pending CF attributes, and the checks for unwritten data.

xarray decodes the values. The checks only raise, so loading a variable never changes its score.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.formats.array_file import StorageError, translate_read_errors
from errfold.formats.cf_decoding import InvalidAttributeError
from errfold.formats.netcdf_arrays import NetcdfArray
from errfold.formats.open_objects import wrap_stored_array
from errfold.formats.zarr_arrays import ZarrArray, get_dimension_names
from errfold.runtime.libraries import get_library_name, is_installed

if TYPE_CHECKING:
    import xarray

BlockValidator = Callable[[NDArray[np.generic]], NDArray[np.generic]]


def decode_variable(name: str, variable: xarray.Variable) -> xarray.Variable:
    """Lazily apply the CF attributes that `mask_and_scale=False` or rioxarray leaves in `attrs`."""
    import xarray

    if variable.dtype.kind not in "iuf":
        return variable
    pending: dict[str, object] = {}
    for key, identity in (("scale_factor", 1), ("add_offset", 0)):
        if np.all(variable.attrs.get(key, identity) == identity):
            continue
        if variable.dtype.kind == "f":  # arithmetic keeps attributes, so they may be out of date
            raise InputError(
                "{name:argument} has floats and the attribute {key}, so it may or may not be "
                "unpacked: unpack it with xarray.decode_cf, or if it is unpacked, delete that "
                "attribute",
                name=name,
                key=key,
            )
        pending[key] = variable.attrs[key]
    for key in ("_FillValue", "missing_value"):
        markers = np.asarray(variable.attrs.get(key, np.nan))
        if markers.dtype.kind in "iuf" and not np.isnan(markers).all():
            # A float64 such as 1e20 means the nearest float32.
            is_float = variable.dtype.kind == "f"
            pending[key] = markers.astype(variable.dtype)[()] if is_float else markers[()]
    if "_Unsigned" in variable.attrs and variable.dtype.kind != "f":
        pending["_Unsigned"] = str(variable.attrs["_Unsigned"]).lower()
    if not pending:
        return variable
    encoded = variable.to_base_variable().copy(deep=False)
    encoded.attrs = pending
    encoded.encoding = {key: value for key, value in encoded.encoding.items() if key not in pending}
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return xarray.decode_cf(xarray.Dataset({name: encoded})).variables[name]


def validate_variable(name: str, variable: xarray.Variable) -> BlockValidator | None:
    """Check a variable's storage. Return a function that each block must pass through, if any."""
    backend_array = _find_backend_array(variable)
    library = get_library_name(backend_array)
    if variable.dtype.kind not in "iuf" or library not in ("netCDF4", "zarr"):
        return None
    try:
        return _validate_backend_array(name, variable, backend_array)
    except StorageError as error:
        if isinstance(error.__cause__, InvalidAttributeError):  # xarray has accepted the attribute
            return None
        raise


def _validate_backend_array(
    name: str, variable: xarray.Variable, backend_array: object
) -> BlockValidator | None:
    stored = wrap_stored_array(name, backend_array)
    with translate_read_errors(name):
        if isinstance(stored, NetcdfArray):
            # A selection may well avoid the unwritten part.
            if variable.size == math.prod(stored.shape) and is_installed("h5py"):
                stored.validate_storage()
            return _build_fill_validator(name, variable, stored)
        if isinstance(stored, ZarrArray):
            is_whole = variable.shape == getattr(backend_array, "shape", ())
            return _validate_zarr(variable, stored, is_whole)
    return None


def _find_backend_array(variable: xarray.Variable) -> object:
    """Unwrap xarray's lazy indexing and decoding classes, for which it has no public accessor."""
    wrapper: object = getattr(variable, "_data", None)
    if get_library_name(wrapper) == "dask":
        layers, key = variable.data.dask.layers, f"original-{variable.data.name}"
        if variable.encoding:  # selection keeps it, and arithmetic drops it
            # The files of `open_mfdataset` share an encoding, so only the first is checked.
            key = next((layer for layer in layers if str(layer).startswith("original-")), key)
        wrapper = layers.get(key, {}).get(key)
    while get_library_name(wrapper) == "xarray":
        if hasattr(wrapper, "get_array"):
            return wrapper.get_array()
        wrapper = getattr(wrapper, "array", None)
    return None


def _validate_zarr(
    variable: xarray.Variable, stored: ZarrArray, is_whole: bool
) -> BlockValidator | None:
    from zarr.storage import LocalStore

    if is_whole and variable.shape != stored.shape:
        raise StorageError(
            "{name:argument} has the shape {shape}, but its Zarr array now has {stored_shape}: "
            "open the dataset again, with consolidated=False",
            name=stored.description,
            shape=variable.shape,
            stored_shape=stored.shape,
        )
    is_masked_by_xarray = variable.encoding.get("_FillValue") == stored.fill_value
    if is_masked_by_xarray or stored.accepts_fill(stored.fill_value):
        return None
    if not isinstance(stored.array.store, LocalStore):  # listing a remote one may be impossible
        return None
    absent_count = stored.array.nchunks - stored.array.nchunks_initialized
    if absent_count <= 0:
        return None
    fill_value = _unpack_value(variable, stored.fill_value, stored.dtype)
    error = stored.build_unwritten_error(f"lacks {absent_count:,} of its chunks", fill_value[0])
    if is_whole:
        raise error
    layout = zip(get_dimension_names(stored.array), stored.array.cdata_shape, strict=False)
    unsplit_dims = {dim for dim, chunk_count in layout if chunk_count == 1}
    split_axes = [axis for axis, dim in enumerate(variable.dims) if dim not in unsplit_dims]
    return functools.partial(_validate_selection, error, fill_value, split_axes)


def _validate_selection(
    error: StorageError,
    fill_value: NDArray[np.generic],
    split_axes: list[int],
    block: NDArray[np.generic],
) -> NDArray[np.generic]:
    """xarray hides which chunks a selection covers, so look for a slice that is all fill."""
    is_fill = np.asarray(block == fill_value[0])
    if is_fill.any():
        for axis in (None, *split_axes):
            if is_fill.all(axis=tuple({*range(is_fill.ndim)} - {axis})).any():
                raise StorageError("{error}", error=error)
    return block


def _build_fill_validator(
    name: str, variable: xarray.Variable, stored: NetcdfArray
) -> BlockValidator | None:
    """xarray masks a declared `_FillValue`, but reads NetCDF's default as a number."""
    encoding, default = variable.encoding, stored.attributes["_FillValue"]
    if default is None or "_FillValue" in encoding | variable.attrs or "_Unsigned" in encoding:
        return None
    return functools.partial(_validate_block, name, _unpack_value(variable, default, stored.dtype))


def _unpack_value(variable: xarray.Variable, value: object, dtype: np.dtype) -> NDArray[np.generic]:
    """Return a stored value as xarray reads it, in an array of length 1."""
    decoded = np.array([value], dtype).astype(variable.dtype)
    # In place, so that it rounds as xarray does.
    decoded *= variable.encoding.get("scale_factor", 1)
    decoded += variable.encoding.get("add_offset", 0)
    return decoded


def _validate_block(
    name: str, fill_value: NDArray[np.generic], block: NDArray[np.generic]
) -> NDArray[np.generic]:
    if (block == fill_value).any():
        raise StorageError(
            "{name:argument} contains {value}, NetCDF's default fill value for unwritten data, "
            "which xarray does not mask: to read it as missing, open it with errfold.open_array",
            name=name,
            value=fill_value[0],
        )
    return block
