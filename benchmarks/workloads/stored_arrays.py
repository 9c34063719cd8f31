"""Arrays in .npy files, Zarr stores, HDF5 files and Dask graphs."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from data import DEFAULT_METRICS, FIVE_METRICS, generate_pairs, scale_size
from peers.chunked_numpy import compute_in_chunks
from peers.formulas import compute_metrics
from peers.numba_loop import compile_loop
from peers.threads import THREAD_COUNT

import errfold as ef
from workloads.base import Workload


class MappedFiles(Workload):
    """Five metrics on two .npy files, which every call maps again."""

    def __init__(self, size):
        self.arrays = generate_pairs(scale_size(size))
        self.paths = [self.directory / "y.npy", self.directory / "p.npy"]
        for path, array in zip(self.paths, self.arrays, strict=True):
            np.save(path, array)
        os.sync()

    def map_files(self):
        return [np.load(path, "r") for path in self.paths]

    def prepare_errfold(self, **options):
        return lambda: ef.evaluate(*self.map_files(), FIVE_METRICS, **options)

    def prepare_in_memory(self):
        return functools.partial(ef.evaluate, *self.arrays, FIVE_METRICS)

    def prepare_chunked_numpy(self, thread_count=1):
        return lambda: compute_in_chunks(
            FIVE_METRICS, *map(np.asarray, self.map_files()), thread_count=thread_count
        )

    def prepare_numba_loop(self):
        loop = compile_loop(FIVE_METRICS)
        return lambda: loop(*map(np.asarray, self.map_files()))


class FilePaths(MappedFiles):
    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, *self.paths, FIVE_METRICS, **options)


class MappedSlices(MappedFiles):
    """The default metrics, from a loop that passes slices of memory maps to `update`."""

    def __init__(self, size, slice_length):
        super().__init__(size)
        self.slice_length = slice_length

    def score_slices(self, y, p, **options):
        accumulator, length = ef.Accumulator(**options), self.slice_length
        for start in range(0, len(y), length):
            accumulator.update(y[start : start + length], p[start : start + length])
        return accumulator.result()

    def prepare_errfold(self, **options):
        return lambda: self.score_slices(*self.map_files(), **options)

    def prepare_in_memory(self):
        return functools.partial(ef.evaluate, *self.arrays)

    def prepare_one_thread(self):
        return functools.partial(ef.evaluate, *self.arrays, threads=1)


class MappedChunks(MappedSlices):
    """The same slices, passed to `evaluate_chunks`."""

    def score_slices(self, y, p, **options):
        length = self.slice_length
        starts = range(0, len(y), length)
        chunks = ((y[start : start + length], p[start : start + length]) for start in starts)
        return ef.evaluate_chunks(chunks, **options)


class ChunkedStore(Workload):
    """The default metrics. `file_format` is "zarr" or "hdf5"."""

    CHUNK_LENGTH = 1_000_000

    def __init__(self, size, file_format):
        self.path = self.directory / file_format
        y, p = generate_pairs(scale_size(size))
        chunks = (min(self.CHUNK_LENGTH, y.size),)
        if file_format == "zarr":
            import zarr

            group = zarr.open_group(self.path, mode="w")
            group.create_array("y", data=y, chunks=chunks)
            group.create_array("p", data=p, chunks=chunks)
        else:
            import h5py

            with h5py.File(self.path, "w") as file:
                file.create_dataset("y", data=y, chunks=chunks)
                file.create_dataset("p", data=p, chunks=chunks)
            group = h5py.File(self.path)
        self.arrays = group["y"], group["p"]
        os.sync()

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, *self.arrays, **options)

    def prepare_expected(self):
        return lambda: compute_in_chunks(DEFAULT_METRICS, *(array[:] for array in self.arrays))

    def prepare_serial_read(self, thread_count=1):
        def read_chunk(start):
            for array in self.arrays:
                array[start : start + self.CHUNK_LENGTH]

        pool = ThreadPoolExecutor(thread_count)
        starts = range(0, self.arrays[0].shape[0], self.CHUNK_LENGTH)
        return lambda: list(pool.map(read_chunk, starts))

    def prepare_threaded_read(self):
        return self.prepare_serial_read(THREAD_COUNT)


class DaskArrays(Workload):
    def __init__(self, size):
        import dask.array as da

        self.arrays = [
            da.from_array(array, scale_size(2_000_000), name=False).persist()
            for array in generate_pairs(scale_size(size))
        ]

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, *self.arrays, **options)

    def prepare_dask_array(self):
        import dask.array as da

        return lambda: da.compute(*compute_metrics(da, DEFAULT_METRICS, *self.arrays))

    def prepare_dask_blocks(self):
        """Run chunked NumPy on each block, and average the blocks' means by their lengths."""
        import dask

        y, p = self.arrays
        task = functools.partial(dask.delayed(compute_in_chunks), ("bias", "mae", "mse", "smape"))
        tasks = list(map(task, y.to_delayed(), p.to_delayed()))
        return lambda: list(np.average(dask.compute(*tasks), 0, y.chunks[0]) ** [1, 1, 0.5, 1])
