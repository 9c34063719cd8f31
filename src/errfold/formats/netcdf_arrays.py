"""NetCDF variables, through netCDF4."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.formats.array_file import StorageError, translate_read_errors
from errfold.formats.cf_decoding import CF_ATTRIBUTES, NETCDF_DEFAULT_FILL_VALUES
from errfold.formats.classic_netcdf import compute_classic_size
from errfold.formats.hdf5_arrays import get_netcdf_dataset, validate_dataset
from errfold.formats.stored_array import TRUST_FILL_OPTION, StoredArray, lock_c_libraries
from errfold.runtime.libraries import is_installed
from errfold.runtime.regions import Region

if TYPE_CHECKING:
    import netCDF4


class NetcdfArray(StoredArray):
    def __init__(
        self, description: str, get_variable: Callable[[], netCDF4.Variable], trust_fill: bool
    ) -> None:
        """`get_variable` is called for each access, since xarray closes and reopens its files."""
        super().__init__(description, trust_fill)
        self._get_variable = get_variable
        with translate_read_errors(description), lock_c_libraries():
            variable = get_variable()
            is_ragged = type(variable.datatype).__name__ == "VLType"
            self.shape = variable.shape
            self.dtype = np.dtype("O" if is_ragged else variable.dtype)
            chunking = variable.chunking()
            self.chunks = tuple(chunking) if isinstance(chunking, list) else None
            attributes = {"_FillValue": NETCDF_DEFAULT_FILL_VALUES.get(self.dtype.str[1:])}
            for name in variable.ncattrs():
                if name in CF_ATTRIBUTES:
                    attributes[name] = variable.getncattr(name)
            self.attributes = attributes
            self.fill_value = variable.get_fill_value()  # None if filling is disabled
            if self.dtype.kind in "iuf" and self.dtype.itemsize > 1:
                self.missing_fill = self.fill_value or ()

    def read_raw(self, region: Region) -> NDArray[np.generic]:
        with lock_c_libraries():
            variable = self._get_variable()
            auto_mask, auto_scale = variable.mask, variable.scale
            variable.set_auto_maskandscale(False)
            try:
                return variable[region]
            finally:
                variable.set_auto_mask(auto_mask)
                variable.set_auto_scale(auto_scale)

    def validate_storage(self) -> None:
        with lock_c_libraries():
            variable = self._get_variable()
            group = variable.group()
            path = group.filepath()
            if not os.path.isfile(path):  # in memory, or on a server
                return
            if group.disk_format == "NETCDF3":
                group.sync()
                validate_classic_size(path)
            elif group.disk_format == "HDF5" and self._needs_chunk_index():
                group.sync()
                self._validate_hdf5_storage(path, f"{group.path.rstrip('/')}/{variable.name}")

    def _needs_chunk_index(self) -> bool:
        if self.dtype.kind not in "iuf":
            return False
        return self.fill_value is None or not self.accepts_fill(self.fill_value)

    def _validate_hdf5_storage(self, path: str, name: str) -> None:
        """NetCDF-C has no function that lists the allocated chunks."""
        if not is_installed("h5py"):
            if self.trust_fill:
                return
            raise ModuleNotFoundError(
                f"{self.description} has no fill value that marks unwritten data, so checking it "
                f'needs h5py: pip install "errfold[hdf5]", or if it is completely written, use '
                f"{TRUST_FILL_OPTION.command} or {TRUST_FILL_OPTION.python}",
                name="h5py",
            )
        import h5py

        # A file object bypasses HDF5's file lock, which netCDF4 holds while it writes.
        with open(path, "rb") as stream, h5py.File(stream, "r") as file:
            validate_dataset(get_netcdf_dataset(file, name), self)


def validate_classic_size(path: str) -> None:
    size = os.path.getsize(path)
    expected_size = compute_classic_size(path)
    if size < expected_size:
        raise StorageError(
            "{path} is truncated: it has {size:,} of {expected:,} bytes",
            path=path,
            size=size,
            expected=expected_size,
        )
