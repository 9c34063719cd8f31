"""The size that a NetCDF-3 file must have. NetCDF-C reads truncated data as zeros."""

import math
import os
from typing import BinaryIO

_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], 1))


def compute_classic_size(path: str) -> int:
    """Return the size in bytes that the header implies, or 0 if the file is not NetCDF-3."""
    with open(path, "rb") as file:
        return _HeaderParser(file).find_data_end() if file.read(3) == b"CDF" else 0


class _HeaderParser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = self._read_integer(1)
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def find_data_end(self) -> int:
        record_count = self._read_count()
        lengths = []
        for _ in self._read_list_header():
            self._skip(self._read_count())  # its name
            lengths.append(self._read_count())  # 0 for the record dimension
        self._skip_attributes()
        ends = [0]
        record_variables = []
        for _ in self._read_list_header():
            self._skip(self._read_count())
            shape = [lengths[self._read_count()] for _ in range(self._read_count())]
            self._skip_attributes()
            size = _TYPE_BYTES[self._read_integer(4)] * math.prod(filter(None, shape))
            self._read_count()  # the size again, which overflows for a large variable
            end = self._read_integer(self._offset_bytes) + size
            if 0 in shape:
                record_variables.append((end, size))
            else:
                ends.append(end)
        # Each record has a part of every such variable, padded unless there is only one.
        record_size = sum(
            size if len(record_variables) == 1 else _add_padding(size)
            for _, size in record_variables
        )
        if record_count:
            ends += [end + (record_count - 1) * record_size for end, _ in record_variables]
        return max(ends)

    def _skip_attributes(self) -> None:
        for _ in self._read_list_header():
            self._skip(self._read_count())
            self._skip(_TYPE_BYTES[self._read_integer(4)] * self._read_count())

    def _read_list_header(self) -> range:
        self._read_integer(4)  # the tag of the item type
        return range(self._read_count())

    def _read_count(self) -> int:
        return self._read_integer(self._count_bytes)

    def _read_integer(self, size: int) -> int:
        return int.from_bytes(self._file.read(size), "big")

    def _skip(self, size: int) -> None:
        self._file.seek(_add_padding(size), os.SEEK_CUR)


def _add_padding(size: int) -> int:
    return size + -size % 4
