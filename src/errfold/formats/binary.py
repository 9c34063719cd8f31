"""Uncompressed arrays in files. They are not mapped, since truncation would cause SIGBUS."""

import math
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.runtime.buffers import get_scratch_buffer
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region, Shape, get_region_shape


class ArrayLayout(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_binary_array(name: str, file: BinaryIO, layout: ArrayLayout) -> LazyArray:
    """Return the array at the current offset of `file`. Each read opens the file again."""
    reader = _Reader(name, file, layout)
    return LazyArray(layout.shape, reader.read, layout.fortran_order, thread_safe=True)


class _Reader:
    def __init__(self, name: str, file: BinaryIO, layout: ArrayLayout) -> None:
        self._name = name
        self._path = os.path.abspath(file.name)
        self.shape, self.fortran_order, self._dtype = layout
        self._data_start = file.tell()
        self._version = get_file_version(file.fileno())

    def read(self, region: Region) -> NDArray[Any]:
        """Return a region of the array, valid until this thread reads the same argument again."""
        shape = self.shape
        if self.fortran_order:
            region, shape = region[::-1], shape[::-1]
        sizes = get_region_shape(region)
        values = get_scratch_buffer(("npy", self._name), sizes, self._dtype)
        if values.size:
            # The region is contiguous in the file from the last axis that it does not span.
            partial_axes = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            starts = [sum(bounds.start * strides[axis] for axis, bounds in enumerate(region))]
            for axis in range(max(partial_axes, default=0)):
                offsets = range(0, sizes[axis] * strides[axis], strides[axis])
                starts = [start + offset for start in starts for offset in offsets]
            self._read_runs(starts, values.reshape(len(starts), -1).view(np.uint8))
        return values.T if self.fortran_order else values

    def _read_runs(self, starts: list[int], runs: NDArray[np.uint8]) -> None:
        with open(self._path, "rb") as file:
            is_complete = True
            for start, run in zip(starts, runs, strict=True):
                file.seek(self._data_start + start * self._dtype.itemsize)
                is_complete &= file.readinto(run) == run.size
            if not is_complete or get_file_version(file.fileno()) != self._version:
                raise InputError(
                    "{name:argument}: {path} was truncated or changed while it was being read",
                    name=self._name,
                    path=self._path,
                )


def get_file_version(file: str | int) -> tuple[int, int, int]:
    """Return what changes when a file, given by path or descriptor, is written or replaced."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns
