"""The common interface of inputs other than NumPy arrays."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from errfold.runtime.regions import Region, Shape

# One lock for all readers that are not thread-safe. Acquire it before any lock of xarray's.
reader_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=reader_lock.acquire,
        after_in_parent=reader_lock.release,
        after_in_child=reader_lock.release,
    )


@dataclass(frozen=True)
class LazyArray:
    """An array that is read or converted one region at a time."""

    shape: Shape
    read: Callable[[Region], Any]
    fortran_order: bool = False
    chunks: Shape | None = None  # the shape of the regions that are cheap to read
    thread_safe: bool = False  # set it only if the underlying library guarantees that
    edges: Sequence[int] = ()  # of a vector of labels: the start index of each run

    def __getitem__(self, region: Region) -> Any:
        if self.thread_safe:
            return self.read(region)
        with reader_lock:
            return self.read(region)
