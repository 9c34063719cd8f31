"""The one reader of HDF5, NetCDF and Zarr arrays. Each library has a subclass."""

import abc
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.formats.array_file import StorageError, translate_read_errors
from errfold.formats.cf_decoding import CFDecoder
from errfold.messages import Hint
from errfold.runtime.lazy_array import LazyArray, reader_lock
from errfold.runtime.regions import Region, Shape

TRUST_FILL_OPTION = Hint(python="errfold.open_array(..., trust_fill=True)", command="--trust-fill")


class StoredArray(abc.ABC):
    """The metadata of a stored array, and access to its raw values."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape | None = None
    attributes: Mapping[str, object] = {}  # those of the CF conventions
    missing_fill: ArrayLike = ()  # the format's own fill value, if that marks missing data

    def __init__(self, description: str, trust_fill: bool) -> None:
        self.description = description
        self.trust_fill = trust_fill

    @abc.abstractmethod
    def read_raw(self, region: Region) -> NDArray[np.generic]:
        """Return undecoded values. It may be called from several threads."""

    @abc.abstractmethod
    def validate_storage(self) -> None:
        """Raise `StorageError` if unwritten or absent data would be read as ordinary values."""

    @functools.cached_property
    def decoder(self) -> CFDecoder:
        if self.dtype.kind not in "iuf":
            return CFDecoder(np.dtype(bool), {})  # which changes no value
        return CFDecoder(self.dtype, self.attributes, () if self.trust_fill else self.missing_fill)

    def accepts_fill(self, fill_value: ArrayLike) -> bool:
        """Return whether unwritten data may be read as `fill_value`."""
        if self.trust_fill or self.dtype.kind not in "biuf":
            return True
        return self.decoder.is_missing(fill_value)

    def build_unwritten_error(self, evidence: str, fill_value: object) -> StorageError:
        return StorageError(
            "{description} {evidence}, so unwritten data would be scored as {fill_value}: "
            "finish writing it, or if those values are data, use {option}",
            description=self.description,
            evidence=evidence,
            fill_value=fill_value,
            option=TRUST_FILL_OPTION,
        )

    def read(self, region: Region) -> NDArray[np.generic]:
        with translate_read_errors(self.description):
            return self.decoder.decode(self.read_raw(region))

    def to_lazy(self) -> LazyArray:
        with translate_read_errors(self.description):
            self.validate_storage()
        return LazyArray(self.shape, self.read, chunks=self.chunks, thread_safe=True)


@contextlib.contextmanager
def lock_c_libraries() -> Iterator[None]:
    """Serialize calls into HDF5 and NetCDF-C with those of xarray, as on Dask's threads.

    The lock order is always `reader_lock`, then xarray's lock, and both are reentrant. Until xarray
    is imported, no thread can hold its lock.
    """
    backend = sys.modules.get("xarray.backends.netCDF4_")
    with reader_lock, getattr(backend, "NETCDF4_PYTHON_LOCK", contextlib.nullcontext()):
        yield
