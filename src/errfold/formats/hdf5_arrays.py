"""HDF5 datasets, through h5py."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.formats.array_file import StorageError, translate_read_errors
from errfold.formats.cf_decoding import CF_ATTRIBUTES, NETCDF_DEFAULT_FILL_VALUES
from errfold.formats.stored_array import StoredArray, lock_c_libraries
from errfold.runtime.regions import Region, RegionGrid, get_full_region

if TYPE_CHECKING:
    import h5py

_SCAN_BLOCK_SIZE = 1 << 16


class Hdf5Array(StoredArray):
    def __init__(self, description: str, dataset: h5py.Dataset, trust_fill: bool) -> None:
        super().__init__(description, trust_fill)
        self._dataset = dataset
        with translate_read_errors(description), lock_c_libraries():
            self.shape = tuple(dataset.shape)
            self.dtype = dataset.dtype
            self.chunks = dataset.chunks
            attributes = dataset.attrs
            self.attributes = {key: attributes[key] for key in CF_ATTRIBUTES if key in attributes}
            if "_NCProperties" in dataset.file.attrs or "_Netcdf4Coordinates" in attributes:
                default = NETCDF_DEFAULT_FILL_VALUES.get(self.dtype.str[1:])
                self.attributes = {"_FillValue": default, **self.attributes}
            elif self.dtype.kind in "iuf":
                self.missing_fill = dataset.fillvalue or ()  # 0, unless the writer chose one

    def read_raw(self, region: Region) -> NDArray[np.generic]:
        with lock_c_libraries():
            return self._dataset[region]

    def validate_storage(self) -> None:
        with lock_c_libraries():
            validate_dataset(self._dataset, self)


def get_netcdf_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """Return a NetCDF variable's dataset, which has a prefix if a dimension has the same name."""
    group, _, name = path.rpartition("/")
    prefixed = f"{group}/_nc4_non_coord_{name}"
    return file[prefixed if prefixed in file else path]


def validate_dataset(dataset: h5py.Dataset, array: StoredArray) -> None:
    """Check the storage of a dataset that holds values of `array`."""
    if not dataset.size or dataset.dtype.kind not in "biuf":
        return
    if dataset.is_virtual:
        _validate_virtual_sources(dataset, array)
    elif dataset.external:
        _validate_external_files(dataset, array)
    else:
        _validate_chunks(dataset, array)


def _validate_chunks(dataset: h5py.Dataset, array: StoredArray) -> None:
    import h5py

    is_filled = dataset.id.get_create_plist().get_fill_time() != h5py.h5d.FILL_TIME_NEVER
    if is_filled and array.accepts_fill(dataset.fillvalue):
        return
    if dataset.chunks is None:
        absent_count = int(not dataset.id.get_storage_size())
    else:
        chunk_grid = RegionGrid(get_full_region(dataset.shape), dataset.chunks, range(dataset.ndim))
        absent_count = len(chunk_grid) - dataset.id.get_num_chunks()
    if absent_count > 0:
        evidence = f"lacks {absent_count:,} of its chunks"
        if is_filled:
            raise array.build_unwritten_error(evidence, dataset.fillvalue)
        raise StorageError(
            "{description} {evidence}, and has filling disabled, so their values are "
            "undefined: finish writing it",
            description=array.description,
            evidence=evidence,
        )
    # Without filling, nothing records which part of a chunk was written: the rest reads as zeros.
    spans_rows = dataset.ndim and (dataset.chunks or dataset.shape)[0] > 1
    if not is_filled and spans_rows and not array.accepts_fill(0) and _ends_with_zeros(dataset):
        raise array.build_unwritten_error("has filling disabled and ends with zeros", 0)


def _ends_with_zeros(dataset: h5py.Dataset) -> bool:
    """Return whether all values at the last index of axis 0 are zero."""
    row_count, *row_shape = dataset.shape
    last_row = (slice(row_count - 1, row_count), *get_full_region(tuple(row_shape)))
    min_block = dataset.chunks or (1,) * dataset.ndim
    regions = RegionGrid.from_size(last_row, _SCAN_BLOCK_SIZE, range(dataset.ndim), min_block)
    return not any(dataset[region].any() for region in regions)


def _validate_external_files(dataset: h5py.Dataset, array: StoredArray) -> None:
    """HDF5 reads past the end of an external file as zeros."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    remaining_bytes = dataset.nbytes
    for name, offset, max_bytes in dataset.external:
        path = os.path.join(prefix, name)
        byte_count = min(max_bytes, remaining_bytes)
        remaining_bytes -= byte_count
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        if byte_count and size < offset + byte_count:
            raise StorageError(
                "{description} is stored in {path}, which is absent or truncated: it has "
                "{size:,} of {expected:,} bytes",
                description=array.description,
                path=path,
                size=size,
                expected=offset + byte_count,
            )


def _validate_virtual_sources(dataset: h5py.Dataset, array: StoredArray) -> None:
    """HDF5 reads the fill value wherever a source is absent, or none is mapped."""
    import h5py

    mapped_count = 0.0
    sources: dict[tuple[str, str], None] = {}  # an ordered set
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_virtual_count()):
        selection = properties.get_virtual_vspace(index)
        names = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
        mapped_count += math.inf if _is_unlimited(selection) else selection.get_select_npoints()
        if "%b" not in "".join(names):  # a pattern maps just the sources that exist
            sources[names[0].replace("%%", "%"), names[1].replace("%%", "%")] = None

    def report_gap(evidence: str) -> None:
        if not array.accepts_fill(dataset.fillvalue):
            raise array.build_unwritten_error(evidence, dataset.fillvalue)

    def validate_source(file: h5py.File, name: str) -> None:
        source = file.get(name)
        if isinstance(source, h5py.Dataset):
            validate_dataset(source, array)
        else:
            report_gap(f"lacks its source dataset {name!r} in {file.filename}")

    if mapped_count < dataset.size:
        report_gap("is a virtual dataset with unmapped regions")
    for file_name, dataset_name in sources:
        if file_name == ".":
            validate_source(dataset.file, dataset_name)
        elif path := _find_source_file(dataset, file_name):
            with h5py.File(path, "r", swmr=dataset.file.swmr_mode) as file:
                validate_source(file, dataset_name)
        else:
            report_gap(f"lacks its source file {file_name}")


def _is_unlimited(selection: h5py.h5s.SpaceID) -> bool:
    import h5py

    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return False
    if not selection.is_regular_hyperslab():
        return False
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*counts, *blocks)


def _find_source_file(dataset: h5py.Dataset, name: str) -> str | None:
    """Search for a virtual dataset's source file in the order that HDF5 does."""
    candidates = []
    if os.path.isabs(name):
        candidates.append(name)
        name = os.path.basename(name)
    prefixes = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    directories = [prefix for prefix in prefixes.split(os.pathsep) if prefix]
    parent = dataset.file.filename
    directories += [os.path.dirname(parent), "", os.path.dirname(os.path.realpath(parent))]
    candidates += [os.path.join(directory, name) for directory in directories]
    return next(filter(os.path.isfile, candidates), None)
