"""All the undefined indices of a run, spilled to disk so that memory use is bounded."""

import collections
import itertools
import os
import threading
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.atomic_files import attribute_errors_to
from errfold.runtime.options import OPTIONS

_WINDOW_SIZE = 1 << 20  # the number of consecutive indices that one bitmap sorts


class _FileRange(NamedTuple):
    offset: int
    byte_count: int


class SpilledIndices:
    """Collects indices in a file, from any thread, in any order and with duplicates."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        """`file` is temporary and has no name, so write errors name `path`."""
        self._file = file
        self._path = path
        self._lock = threading.Lock()
        self._buffers: dict[str, list[NDArray[np.int64]]] = collections.defaultdict(list)
        self._buffered_count = 0
        # By kind and window.
        self._ranges: dict[tuple[str, int], list[_FileRange]] = collections.defaultdict(list)

    def add(self, kind: str, indices: NDArray[np.int64]) -> None:
        with self._lock:
            self._buffers[kind].append(indices)
            self._buffered_count += indices.size
            if self._buffered_count >= OPTIONS.max_buffered_spilled_indices:
                self._flush_buffers()

    def iter_sorted_blocks(self) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """Yield the distinct indices in blocks, sorted by kind and then ascending."""
        self._flush_buffers()
        for (kind, window), ranges in sorted(self._ranges.items()):
            bitmap = np.zeros(_WINDOW_SIZE, bool)
            for offset, byte_count in ranges:
                self._file.seek(offset)
                bitmap[np.frombuffer(self._file.read(byte_count), np.int32)] = True
            yield kind, np.flatnonzero(bitmap) + window * _WINDOW_SIZE

    def _flush_buffers(self) -> None:
        for kind, buffer in self._buffers.items():
            indices = np.concatenate(buffer)
            if (indices[1:] < indices[:-1]).any():
                indices.sort()
            windows = indices // _WINDOW_SIZE
            boundaries = np.flatnonzero(windows[1:] != windows[:-1]) + 1
            relative_indices = (indices & (_WINDOW_SIZE - 1)).astype(np.int32)
            file_offset = self._file.seek(0, os.SEEK_END)
            with attribute_errors_to(self._path):
                self._file.write(relative_indices.data)
                self._file.flush()
            for start, stop in itertools.pairwise([0, *boundaries.tolist(), indices.size]):
                offset = file_offset + start * relative_indices.itemsize
                byte_count = (stop - start) * relative_indices.itemsize
                self._ranges[kind, int(windows[start])].append(_FileRange(offset, byte_count))
        self._buffers.clear()
        self._buffered_count = 0
