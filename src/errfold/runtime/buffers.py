"""Thread-local scratch buffers. Page faults on new memory cost more than reading it does."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from errfold.runtime.options import OPTIONS

_MMAP_THRESHOLD_BYTES = 31 << 20  # glibc does not raise its threshold to 32 MB or more
_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20


class _BufferCache(threading.local):
    def __init__(self) -> None:
        self.by_key: dict[object, NDArray[np.uint8]] = {}
        self._total_bytes = 0

    def allocate_buffer(self, key: object, byte_count: int) -> NDArray[np.uint8]:
        """Replace the buffer of `key`, and evict the oldest. Views keep an evicted one alive."""
        self._total_bytes += byte_count - len(self.by_key.pop(key, ()))
        while self._total_bytes > OPTIONS.max_buffer_bytes_per_thread:
            oldest_key = next(iter(self.by_key))
            self._total_bytes -= len(self.by_key.pop(oldest_key))
        buffer = allocate_aligned((byte_count,), np.uint8, np.empty)
        self.by_key[key] = buffer
        return buffer


_cache = _BufferCache()


def get_scratch_buffer(key: object, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array, valid until this thread's next call with the same `key`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if not OPTIONS.min_cached_buffer_bytes < byte_count <= OPTIONS.max_cached_buffer_bytes:
        return np.empty(shape, dtype)
    buffer = _cache.by_key.get(key)
    if buffer is None or buffer.size < byte_count:
        buffer = _cache.allocate_buffer(key, byte_count)
    return np.ndarray(shape, dtype, buffer.data)


@functools.cache
def reuse_freed_memory() -> None:
    """Avoid a page fault for each 4 KB of temporary arrays, such as the blocks that h5py reads.

    glibc returns freed memory to the system until the process has freed one block this large,
    which raises its mmap and trim thresholds.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)


def ensure_capacity(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `array`, zero-padded to at least `row_count` rows, at a constant amortised cost."""
    if row_count <= len(array):
        return array
    resized = allocate_aligned((max(row_count, 4 * len(array)), *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


def allocate_aligned(
    shape: tuple[int, ...], dtype: DTypeLike, allocator: Callable[..., NDArray[Any]] = np.zeros
) -> NDArray[Any]:
    """Allocate with `np.zeros` or `np.empty`, aligned to a cache line or, if large, a huge page.

    NumPy requests huge pages from Linux for 4 MB or more, and gets those that lie entirely inside
    the array. The page faults of small pages take several times as long as filling them.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count < OPTIONS.min_aligned_bytes:
        return allocator(shape, dtype)
    alignment = _HUGE_PAGE_BYTES if byte_count >= _HUGE_PAGE_BYTES // 2 else _CACHE_LINE_BYTES
    memory = allocator(-(-byte_count // alignment) * alignment + alignment, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `ctypes.data` is slower
    return np.ndarray(shape, dtype, memory.data, -address % alignment)
