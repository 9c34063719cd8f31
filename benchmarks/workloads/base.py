"""The base class of the workloads."""

import functools
import tempfile
from pathlib import Path

from peers.threads import THREAD_COUNT


class Workload:
    dtype = "float64"  # Selects the tolerance of the agreement check.

    @functools.cached_property
    def directory(self):
        """A temporary directory, which is deleted with the workload."""
        self._temporary_directory = tempfile.TemporaryDirectory()
        return Path(self._temporary_directory.name)

    def prepare_polars_in_memory(self):
        return self.prepare_polars(engine="in-memory")

    def prepare_threaded_numpy(self):
        return self.prepare_chunked_numpy(THREAD_COUNT)
