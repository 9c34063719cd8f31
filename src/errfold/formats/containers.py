"""HDF5, NetCDF and Zarr files: the names, dimensions and coordinates of their arrays."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from errfold.errors import InputError
from errfold.formats.array_file import ArrayFile, FileArray, StorageError, translate_read_errors
from errfold.formats.cf_decoding import NETCDF_DEFAULT_FILL_VALUES
from errfold.formats.hdf5_arrays import Hdf5Array, get_netcdf_dataset
from errfold.formats.netcdf_arrays import NetcdfArray, validate_classic_size
from errfold.formats.stored_array import StoredArray, lock_c_libraries
from errfold.formats.zarr_arrays import (
    ZarrArray,
    allow_rectilinear_chunks,
    get_cf_attributes,
    get_dimension_names,
)
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    import xarray

# Its arguments are the array's name, its description for messages, and `trust_fill`.
ArrayOpener = Callable[[str, str, bool], StoredArray]

_ZARR_GROUP_FILES = ("zarr.json", ".zgroup")

# `open_groups` ignores decode_cf=False.
_NO_DECODING = dict.fromkeys(
    ["mask_and_scale", "decode_times", "decode_timedelta", "decode_coords", "concat_characters"],
    False,
)


@dataclass(frozen=True)
class _ArrayInfo:
    units: object
    dimensions: Sequence[str] = ()


def open_hdf5(path: str, stack: contextlib.ExitStack) -> ArrayFile:
    h5py = import_optional("h5py", "hdf5")
    arrays = {}
    has_scales = False
    with translate_read_errors(path), lock_c_libraries():
        file = stack.enter_context(h5py.File(os.path.abspath(path), "r"))
        links: list[str] = []
        file.visit_links(links.append)  # unlike `visit`, this lists each name of a dataset
        for link in links:
            dataset = file.get(link)
            if isinstance(dataset, h5py.Dataset):
                labels = [dimension.label for dimension in dataset.dims]
                arrays[link] = _ArrayInfo(dataset.attrs.get("units"), labels)
                has_scales |= "DIMENSION_LIST" in dataset.attrs

    def open_dataset(name: str, description: str, trust_fill: bool) -> StoredArray:
        with lock_c_libraries():
            return Hdf5Array(description, get_netcdf_dataset(file, name), trust_fill)

    if has_scales:  # NetCDF reads dimension scales as coordinates
        import_optional("netCDF4", "netcdf")
        return _LabelledFile(path, _open_groups(path, stack, "netcdf"), open_dataset)
    return _PlainFile(path, arrays, open_dataset)


def open_netcdf(path: str, stack: contextlib.ExitStack) -> ArrayFile:
    import_optional("netCDF4", "netcdf")
    groups = _open_groups(path, stack, "netcdf")
    with translate_read_errors(path):
        validate_classic_size(path)  # now, since truncation also corrupts the coordinates
        store = import_optional("xarray", "netcdf").backends.NetCDF4DataStore.open(
            os.path.abspath(path)
        )
    stack.callback(store.close)

    def open_variable(name: str, description: str, trust_fill: bool) -> StoredArray:
        return NetcdfArray(description, lambda: store.ds[name], trust_fill)

    return _LabelledFile(path, groups, open_variable)


def open_zarr(path: str, stack: contextlib.ExitStack) -> ArrayFile:
    zarr = import_optional("zarr", "zarr")
    with translate_read_errors(path), allow_rectilinear_chunks():
        root = zarr.open(os.path.abspath(path), mode="r", use_consolidated=False)
        is_group = isinstance(root, zarr.Group)
        members = dict(root.members(max_depth=None)) if is_group else {"array": root}
    arrays = {name: node for name, node in sorted(members.items()) if isinstance(node, zarr.Array)}

    def open_array(name: str, description: str, trust_fill: bool) -> StoredArray:
        return ZarrArray(description, arrays[name], trust_fill)

    if is_group and all(get_dimension_names(array) or not array.ndim for array in arrays.values()):
        with allow_rectilinear_chunks():
            groups = _open_groups(path, stack, "zarr")
        for name, array in arrays.items():
            group, _, base_name = name.rpartition("/")
            if "_FillValue" not in get_cf_attributes(array):  # or a coordinate of 0 becomes NaN
                groups[f"/{group}"][base_name].attrs.pop("_FillValue", None)
        return _LabelledFile(path, groups, open_array)
    infos = {}
    for name, array in arrays.items():
        dimensions = get_dimension_names(array)
        if dimensions and is_group:
            raise InputError(
                "{path} mixes arrays that have dimension names with arrays that have none, so the "
                "coordinates of {name!r} cannot be checked: name the dimensions of all",
                path=path,
                name=name,
            )
        if dimensions and (dataset := _open_enclosing_dataset(path, stack)):
            return dataset
        infos[name] = _ArrayInfo(array.attrs.get("units"), dimensions)
    return _PlainFile(path, infos, open_array)


def _open_enclosing_dataset(path: str, stack: contextlib.ExitStack) -> ArrayFile | None:
    """Open the store that has the coordinates of the array at `path`, as a file of that array."""
    array_directory = root = Path(path).resolve()
    for parent in array_directory.parents:
        if not any((parent / name).is_file() for name in _ZARR_GROUP_FILES):
            break
        root = parent
    if root == array_directory:
        return None
    dataset = open_zarr(str(root), stack)
    dataset.names = [array_directory.relative_to(root).as_posix()]
    return dataset


def _open_groups(path: str, stack: contextlib.ExitStack, extra: str) -> dict[str, xarray.Dataset]:
    """Open each group of a "netcdf" or "zarr" file with xarray, undecoded."""
    open_groups = import_optional("xarray", extra).open_groups
    options = (
        {"engine": "zarr", "consolidated": False} if extra == "zarr" else {"engine": "netcdf4"}
    )
    with translate_read_errors(path):
        # The path is absolute, since these libraries would fetch one that looks like a URL.
        groups = open_groups(os.path.abspath(path), cache=False, **_NO_DECODING, **options)
    for dataset in groups.values():
        stack.callback(dataset.close)
    return groups


def _validate_times(path: str, raw_dataset: xarray.Dataset) -> None:
    """xarray would report NetCDF's default fill value in a time coordinate as invalid units."""
    for name, index in raw_dataset.indexes.items():
        attributes = raw_dataset[name].attrs
        if " since " not in str(attributes.get("units")) or "_FillValue" in attributes:
            continue
        if NETCDF_DEFAULT_FILL_VALUES.get(raw_dataset[name].dtype.str[1:]) in index:
            raise StorageError(
                "the coordinate {name!r} in {path} has unwritten values: finish writing it",
                name=name,
                path=path,
            )


class _PlainFile(ArrayFile):
    """Arrays without coordinates."""

    def __init__(self, path: str, arrays: dict[str, _ArrayInfo], open_array: ArrayOpener) -> None:
        self.path = path
        self.names = [*arrays]
        self._arrays = arrays
        self._open_array = open_array
        self.may_name_dimensions = any(any(info.dimensions) for info in arrays.values())

    def open(self, name: str, role: str) -> FileArray:
        values = self._open_array(name, f"{name!r} in {self.path}", self.trust_fill).to_lazy()
        dimensions = self._arrays[name].dimensions
        if not dimensions or not all(dimensions):
            return FileArray(values)
        placeholder = np.broadcast_to(np.nan, values.shape)
        return FileArray(
            values, import_optional("xarray", "xarray").DataArray(placeholder, dims=dimensions)
        )

    def units(self, name: str) -> object:
        return self._arrays[name].units


class _LabelledFile(ArrayFile):
    """Arrays with named dimensions and coordinates, which xarray decodes."""

    may_name_dimensions = True

    def __init__(
        self, path: str, groups: dict[str, xarray.Dataset], open_array: ArrayOpener
    ) -> None:
        import xarray

        self.path = path
        self._open_array = open_array
        self._raw_groups = groups
        self._groups = {}
        self.names = []
        self.coordinates = []
        for group, raw_dataset in groups.items():
            with translate_read_errors(path), warnings.catch_warnings(action="ignore"):
                _validate_times(path, raw_dataset)
                dataset = self._groups[group] = xarray.decode_cf(raw_dataset, decode_coords="all")
            self.names += [f"{group}/{name}".lstrip("/") for name in dataset.data_vars]
            self.coordinates += [f"{group}/{name}".lstrip("/") for name in dataset.coords]

    def open(self, name: str, role: str) -> FileArray:
        group, _, base_name = name.rpartition("/")
        array = self._groups[f"/{group}"][base_name]
        raw_dtype = self._raw_groups[f"/{group}"][base_name].dtype
        while group:  # a group inherits the coordinates of its ancestors
            group = group.rpartition("/")[0]
            inherited = self._groups[f"/{group}"].coords
            for dimension, length in array.sizes.items():
                is_inherited = dimension not in array.coords and dimension in inherited
                if is_inherited and inherited[dimension].size == length:
                    array = array.assign_coords({dimension: inherited[dimension].variable})
        if self.trust_fill:  # a loaded coordinate is not checked for unwritten data
            for coordinate in array.coords.values():
                coordinate.variable.load()
        if array.dtype.kind not in "iuf" and raw_dtype.kind != "b":
            return FileArray(array)
        stored = self._open_array(name, f"{name!r} in {self.path}", self.trust_fill)
        return FileArray(stored.to_lazy(), array)

    def units(self, name: str) -> object:
        group, _, base_name = name.rpartition("/")
        return self._groups[f"/{group}"][base_name].attrs.get("units")
