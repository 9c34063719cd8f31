"""Files of one array: `.npy`, and raw binary numbers."""

import math
import os
from typing import NamedTuple

import numpy as np

from errfold.errors import InputError
from errfold.formats.array_file import ArrayFile, FileArray
from errfold.formats.binary import ArrayLayout, open_binary_array
from errfold.formats.byte_order import is_probably_byte_swapped
from errfold.formats.npy import open_npy_array
from errfold.runtime.regions import Shape

# Read as numbers, such a file's header would be scored too.
_SIGNATURES = {b"\x93NUMPY": ".npy", b"\x89HDF\r\n\x1a\n": "HDF5 or NetCDF"}


class NpyFile(ArrayFile):
    def __init__(self, path: str) -> None:
        self.path = path
        self.names = [""]

    def open(self, name: str, role: str) -> FileArray:
        with open(self.path, "rb") as file:
            return FileArray(open_npy_array(role, self.path, file, os.path.getsize(self.path)))


class RawFormat(NamedTuple):
    dtype: np.dtype
    has_order: bool  # whether the byte order was explicit
    offset: int  # the size of the header in bytes


class RawFile(ArrayFile):
    """Numbers in C order, to the file's end. One length of the shape may be -1, for the rest."""

    def __init__(self, path: str, raw: RawFormat, shape: Shape) -> None:
        self.path = path
        self.names = [""]
        self._shape = shape
        self._dtype, self._has_order, self._offset = raw

    def open(self, name: str, role: str) -> FileArray:
        if not os.path.isfile(self.path):
            raise InputError(
                "{path} is not a file: raw numbers cannot be read from a pipe or a directory",
                path=self.path,
            )
        with open(self.path, "rb") as file:
            start = file.read(8)
            for signature, format_name in _SIGNATURES.items():
                if start.startswith(signature) and not self._offset:
                    raise InputError(
                        "{path} is not raw numbers, but {format}: give it that extension",
                        path=self.path,
                        format=format_name,
                    )
            file.seek(self._offset)
            shape = self._resolve_shape(max(os.path.getsize(self.path) - self._offset, 0))
            if not self._has_order and is_probably_byte_swapped(
                file, self._dtype, math.prod(shape)
            ):
                raise InputError(
                    "the values in {path} are implausible as {dtype}, but plausible in the other "
                    "byte order: pass --dtype {swapped!r}, or if they are right, "
                    "--dtype {native!r}",
                    path=self.path,
                    dtype=self._dtype,
                    swapped=self._dtype.newbyteorder().str,
                    native=self._dtype.str,
                )
            return FileArray(open_binary_array(role, file, ArrayLayout(shape, False, self._dtype)))

    def _resolve_shape(self, size: int) -> Shape:
        """Return the shape of `size` bytes of data, with a length of -1 inferred."""
        is_inferred = -1 in self._shape
        block_size = abs(math.prod(self._shape)) * self._dtype.itemsize
        if size and block_size and (size % block_size == 0 if is_inferred else size == block_size):
            return tuple(size // block_size if length == -1 else length for length in self._shape)
        raise InputError(
            "{path} has {size:,} bytes{after}, but {dtype}{shape} takes {multiple}{expected:,}: "
            "check --dtype, --shape and --offset",
            path=self.path,
            size=size,
            after=" after --offset" if self._offset else "",
            dtype=self._dtype,
            shape="" if self._shape == (-1,) else f" of the shape {self._shape}",
            multiple="a positive multiple of " if is_inferred else "",
            expected=block_size,
        )
