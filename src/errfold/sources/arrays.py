"""Dispatch on an input's library, to access its values without copying them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.errors import InputError
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Region
from errfold.sources.array_likes import convert_array_like, convert_sequence
from errfold.sources.dask_columns import DaskColumn
from errfold.sources.frame_columns import open_arrow, open_pandas, open_polars

if TYPE_CHECKING:
    import jax
    import torch
    from dask.array import Array as DaskArray
    from numpy.typing import NDArray

_DLPACK_HOSTS = (1, 3, 11)  # main memory, and main memory pinned by CUDA or ROCm
# xarray removes these from `attrs` when it applies them.
_ENCODING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value")


def open_column(name: str, value: Any) -> Any:
    """Return a NumPy array, a `LazyArray`, a Dask array, `DaskColumn`, or an array on a device."""
    if type(value) in (np.ndarray, LazyArray, DaskColumn):
        return value
    if adapt := _ADAPTERS.get(get_library_name(value)):
        return adapt(name, value)
    if isinstance(value, np.ndarray):
        return convert_array_like(name, value)
    if isinstance(value, list | tuple):
        return convert_sequence(name, value)
    if isinstance(value, str | os.PathLike):
        return _open_path(name, os.fspath(value))
    return value if is_on_device(value) else convert_array_like(name, value)


def is_on_device(value: Any) -> bool:
    if isinstance(value, np.ndarray | LazyArray):
        return False
    if get_library_name(value) == "jax":  # DLPack raises for an array that is sharded
        return any(device.platform != "cpu" for device in value.devices())
    if hasattr(type(value), "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _DLPACK_HOSTS
    return hasattr(value, "__cuda_array_interface__")


def _open_jax(name: str, array: jax.Array) -> NDArray[Any] | jax.Array:
    if not is_on_device(array):
        return np.asarray(array)
    if len(devices := array.devices()) > 1:
        raise InputError(
            "{name:argument} is spread over {count} devices: gather it on one with "
            "jax.device_put, or on the host with jax.device_get",
            name=name,
            count=len(devices),
        )
    return array


def _open_torch(name: str, tensor: torch.Tensor) -> NDArray[Any] | LazyArray | torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.device.type != "cpu":
        return tensor
    if tensor.is_floating_point() and tensor.itemsize < 4 and str(tensor.dtype) != "torch.float16":
        return LazyArray(
            tuple(tensor.shape), lambda region: tensor[region].float().numpy(), thread_safe=True
        )
    return tensor.numpy()


def _open_xarray(name: str, array: Any) -> object:
    if not hasattr(array, "variable") and not hasattr(array, "to_base_variable"):
        raise InputError(
            "{name:argument} is an xarray {type_name}: pass one of its variables",
            name=name,
            type_name=type(array).__name__,
        )
    variable = getattr(array, "variable", array)
    if not variable.attrs.keys().isdisjoint(_ENCODING_ATTRIBUTES):
        from errfold.formats.xarray_variables import decode_variable

        variable = decode_variable(name, variable)
    if getattr(variable, "_in_memory", True):
        return open_column(name, variable.data)
    from errfold.formats.xarray_variables import validate_variable

    validate_block = validate_variable(name, variable)
    if variable.chunks is not None:
        data = variable.data
        if validate_block:
            data = data.map_blocks(validate_block, dtype=data.dtype)
        return open_column(name, data)

    def read(region: Region) -> NDArray[Any]:  # `variable.data` would load the whole variable
        block = convert_array_like(name, variable[region].data)
        return validate_block(block) if validate_block else block

    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = tuple(int(np.max(preferred.get(dimension, 1))) for dimension in variable.dims)
    return LazyArray(variable.shape, read, chunks=chunks)


def _open_dask(name: str, data: DaskArray) -> object:
    if not hasattr(type(data), "chunks"):  # a scalar, or a delayed value
        return open_column(name, data.compute())
    return data[...].compute_chunk_sizes() if np.isnan(data.shape).any() else data


def _open_stored_array(name: str, array: object) -> LazyArray:
    from errfold.formats.open_objects import wrap_stored_array

    return wrap_stored_array(name, array).to_lazy()


def _open_path(name: str, path: str) -> object:
    from errfold.formats.detection import open_file_array

    return open_column(name, open_file_array(path, name).values)


_ADAPTERS: dict[str, Callable[[str, Any], object]] = {
    "pandas": open_pandas,
    "polars": open_polars,
    "pyarrow": open_arrow,
    "xarray": _open_xarray,
    "torch": _open_torch,
    "dask": _open_dask,
    "zarr": _open_stored_array,
    "jax": _open_jax,
    "h5py": _open_stored_array,
    "netCDF4": _open_stored_array,
}
