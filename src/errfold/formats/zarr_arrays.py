"""Zarr arrays."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.formats.array_file import translate_read_errors
from errfold.formats.cf_decoding import CF_ATTRIBUTES, PACKING_ATTRIBUTES
from errfold.formats.stored_array import StoredArray
from errfold.runtime.lazy_array import reader_lock
from errfold.runtime.regions import Region

if TYPE_CHECKING:
    import zarr

_SENTINEL = 113  # exact in every numeric type, and rare in data


class ZarrArray(StoredArray):
    """Absent chunks are detected as they are read, by reading with another fill value.

    That needs no listing of the store, and holds for any layout of shards and codecs.
    """

    def __init__(self, description: str, array: zarr.Array, trust_fill: bool) -> None:
        import zarr

        super().__init__(description, trust_fill)
        with translate_read_errors(description), allow_rectilinear_chunks():
            # Consolidated metadata is stale after an append, so read the array's own.
            with contextlib.suppress(FileNotFoundError):
                array = zarr.open_array(array.store_path, zarr_format=array.metadata.zarr_format)
            self.array = array
            self.shape = array.shape
            self.dtype = array.dtype
            self.chunks = tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)
            self.attributes = get_cf_attributes(array)
            self.fill_value = array.fill_value or 0
            self._sentinel_array = None
            if not self.accepts_fill(self.fill_value):
                sentinel = self.dtype.type(_SENTINEL)
                if sentinel == self.fill_value:
                    sentinel = self.dtype.type(0)
                metadata = dataclasses.replace(array.metadata, fill_value=sentinel)
                async_array = zarr.AsyncArray(metadata, array.store_path)  # type: ignore[type-var]
                self._sentinel_array = zarr.Array(async_array)  # type: ignore[type-var]

    def read_raw(self, region: Region) -> NDArray[np.generic]:
        if self._sentinel_array is None:
            return np.asarray(self.array[region])
        block = np.asarray(self._sentinel_array[region])
        is_sentinel = block == self._sentinel_array.fill_value
        if is_sentinel.any():
            is_absent = is_sentinel & (np.asarray(self.array[region]) != block)
            if is_absent.any():
                raise self.build_unwritten_error("lacks some of its chunks", self.fill_value)
        return block

    def validate_storage(self) -> None:
        """`read_raw` checks each region."""


def get_dimension_names(array: zarr.Array) -> Sequence[str]:
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    return names if isinstance(names, list | tuple) else ()


def get_cf_attributes(array: zarr.Array) -> dict[str, object]:
    """Return the CF attributes, with `_FillValue` taken from where xarray stores it."""
    attributes: dict[str, object] = {}
    for name in CF_ATTRIBUTES:
        if name in array.attrs:
            attributes[name] = array.attrs[name]
    marker = attributes.get("_FillValue")
    if isinstance(marker, str) and marker.endswith("="):  # a float64, in Base64
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    # In Zarr 2 it is the array's fill value. But 0 is Zarr's default, which marks nothing unless
    # the values are packed.
    is_xarray_v2 = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs
    is_packed = any(name in attributes for name in PACKING_ATTRIBUTES)
    if is_xarray_v2 and array.fill_value is not None and (array.fill_value or is_packed):
        attributes.setdefault("_FillValue", array.fill_value)
    return attributes


@contextlib.contextmanager
def allow_rectilinear_chunks() -> Iterator[None]:
    """Zarr parses such metadata only while a process-wide option is set."""
    import zarr

    with reader_lock, zarr.config.set({"array.rectilinear_chunks": True}):
        yield
