"""Strings packed into fixed-width bytes, which hash and sort without Python objects.

Packed strings have the NumPy dtype "S", with a width that is a multiple of 8 bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping import string_kernels
from errfold.runtime.buffers import allocate_aligned, get_scratch_buffer

WORD_COUNTS = (1, 2, 3, 4, 5, 8, 16)  # there are few, since each compiles kernels
MAX_PACKED_LENGTH = 8 * WORD_COUNTS[-1]  # bytes

_ALL_ROWS = np.zeros(0, np.int32)

# Reverts the increment of packing. The separator 0 becomes 255, which UTF-8 never uses.
_DECREMENT_TABLE = bytes((byte - 1) % 256 for byte in range(256))


class CorruptStringsError(InputError):
    """The offsets or views of a string column point outside its data buffers."""


class ArrowBuffer(Protocol):
    address: int
    size: int


def get_word_count(length: int) -> int:
    """Return the word count for `length` bytes."""
    return next(count for count in WORD_COUNTS if 8 * count >= length)


class ArrowStrings(NamedTuple):
    """A string column in one of Arrow's layouts, as `string_kernels` describes them."""

    index: NDArray[np.integer]  # type: ignore[assignment]
    buffers: Sequence[ArrowBuffer | NDArray[np.uint8] | None]

    def find_run_starts(self) -> NDArray[np.int32] | None:
        """Return the rows at which the string changes, or None if the runs are too short."""
        row_count = string_kernels.count_strings(self.index)
        capacity = 512 + row_count // string_kernels.MIN_RUN_LENGTH
        starts = get_scratch_buffer("text runs", (capacity,), np.int32)
        find_runs = string_kernels.get_string_runs_kernel(self.index.dtype)
        run_count = _check_result(
            find_runs(self.index, self._describe_buffers(), row_count, starts)
        )
        return starts[:run_count].copy() if run_count else None

    def pack(self, rows: NDArray[np.int32] = _ALL_ROWS) -> NDArray[np.bytes_] | None:
        """Pack `rows`, or all rows, into a scratch buffer. Return None if any is too long."""
        row_count = rows.size or string_kernels.count_strings(self.index)
        buffers = self._describe_buffers()
        max_length = 0
        if row_count:  # an estimate, which the kernel corrects
            max_length = min(self._get_length(rows.item(0) if rows.size else 0), 40)
        while max_length <= MAX_PACKED_LENGTH:
            word_count = get_word_count(max_length)
            keys = get_scratch_buffer("packed", (row_count * word_count,), np.int64)
            pack_strings = string_kernels.get_pack_kernel(self.index.dtype, word_count)
            max_length = _check_result(pack_strings(self.index, buffers, rows, keys))
            if max_length <= 8 * word_count:
                return keys.view(f"S{8 * word_count}")
        return None

    def _get_length(self, row: int) -> int:
        if self.index.dtype == string_kernels.VIEWS:
            return self.index.item(4 * row)
        return self.index.item(row + 1) - self.index.item(row)

    def _describe_buffers(self) -> NDArray[np.int64]:
        """Return the address and the size of each data buffer."""
        extents = []
        for buffer in self.buffers:
            if isinstance(buffer, np.ndarray):
                extents.append((buffer.ctypes.data, buffer.size))
            elif buffer is not None:
                extents.append((buffer.address, buffer.size))
        return np.array(extents or [(0, 0)], np.int64)


def _check_result(result: int) -> int:
    if result < 0:
        raise CorruptStringsError(
            "a label column is corrupt: a string is out of its buffer's bounds"
        )
    return result


def encode_utf8(strings: list[str]) -> list[bytes]:
    return [string.encode(errors="surrogatepass") for string in strings]


def pack_bytes(items: list[bytes]) -> NDArray[Any]:
    """Pack UTF-8 strings, of which none is longer than `MAX_PACKED_LENGTH`."""
    offsets = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=offsets[1:])
    packed = ArrowStrings(offsets, [np.frombuffer(b"".join(items), np.uint8)]).pack()
    assert packed is not None
    return packed


def unpack(packed: NDArray[np.bytes_]) -> NDArray[np.object_]:
    joined = b"\0".join(packed.tolist()).translate(_DECREMENT_TABLE)
    if b"\0" in joined:
        strings = [item.decode(errors="surrogatepass") for item in joined.split(b"\xff")]
    else:  # a single `decode` call is several times faster
        strings = joined.replace(b"\xff", b"\0").decode(errors="surrogatepass").split("\0")
    return np.array(strings[: len(packed)], object)


def to_buffers(packed: NDArray[np.bytes_]) -> tuple[NDArray[np.int64], NDArray[np.uint64], bool]:
    """Return the offsets and the data of an Arrow `large_string` array, and whether it is ASCII."""
    words = np.ascontiguousarray(packed).view(np.uint64).reshape(len(packed), packed.itemsize // 8)
    offsets = allocate_aligned((len(packed) + 1,), np.int64, np.empty)
    data = allocate_aligned((words.size,), np.uint64, np.empty)
    return offsets, data, string_kernels.unpack_strings(words, data, offsets)
