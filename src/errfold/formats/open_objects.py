"""Objects of h5py, netCDF4 and Zarr that the caller has opened."""

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.formats.hdf5_arrays import Hdf5Array
from errfold.formats.netcdf_arrays import NetcdfArray
from errfold.formats.stored_array import StoredArray, lock_c_libraries
from errfold.formats.zarr_arrays import ZarrArray
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.runtime.regions import Region


def wrap_stored_array(description: str, array: object, trust_fill: bool = False) -> StoredArray:
    library = get_library_name(array)
    module = import_optional(library, None)
    if library == "zarr" and isinstance(array, module.Array):
        return ZarrArray(description, array, trust_fill)
    if library == "h5py" and isinstance(array, module.Dataset):
        return Hdf5Array(description, array, trust_fill)
    if library == "netCDF4" and isinstance(array, module.Variable):
        return NetcdfArray(description, lambda: array, trust_fill)
    return _ArrayView(description, array)


class _ArrayView(StoredArray):
    """A view that its library decodes, such as `Dataset.astype` or a variable of `MFDataset`."""

    dtype = np.dtype(object)

    def __init__(self, description: str, view: object) -> None:
        super().__init__(description, trust_fill=True)
        with lock_c_libraries():
            if not hasattr(view, "shape") or not hasattr(view, "__getitem__"):
                raise InputError(
                    "{name:argument} is a {type_name}: pass one of its arrays",
                    name=description,
                    type_name=type(view).__name__,
                )
            self.shape = tuple(view.shape)
            self._read_region = view.__getitem__

    def read_raw(self, region: Region) -> NDArray[np.generic]:
        with lock_c_libraries():
            block = self._read_region(region)
        return block.astype(float).filled(np.nan) if np.ma.is_masked(block) else block

    def validate_storage(self) -> None:
        """A view does not expose its storage."""
