"""Indexing one axis of an array by an array of indices, a chunk at a time."""

from __future__ import annotations

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from errfold.kernels.loading import is_loadable
from errfold.kernels.segments import FIRST_ROW, LENGTH, OFFSET, VALUES_ADDRESS
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import import_optional
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, Shape
from errfold.sources.segmented_column import SegmentedColumn

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

type Array = NDArray[np.generic]
type Indices = NDArray[np.intp]
type FillMissing = Callable[[Array, NDArray[np.bool_]], Array]


def gather(
    source: Array | LazyArray | DaskArray,
    axis: int,
    indices: Indices,
    fill_missing: FillMissing,
    index_chunks: Sequence[Shape] | None = None,
) -> LazyArray | DaskArray:
    """Return `np.take(source, indices, axis)` without computing it.

    `fill_missing` is applied where an index is -1. For a Dask source, `index_chunks` are the
    preferred chunks along the axes of `indices`.
    """
    shape = (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :])
    if isinstance(source, np.ndarray):
        return LazyArray(shape, MemoryReader(source, axis, indices, fill_missing), thread_safe=True)
    if not isinstance(source, LazyArray):
        return _gather_dask(source, axis, indices, fill_missing, index_chunks)

    def read(region: Region) -> Array:
        before, needed, after = _split_region(region, axis, indices)
        unique = _find_unique(needed)
        slab_size = math.prod(bounds.stop - bounds.start for bounds in (*before, *after))
        block_length = max(source.chunks[axis] if source.chunks else 1, 1)
        block_length *= max(OPTIONS.min_gather_read_items // (block_length * slab_size), 1)
        # One read serves consecutive indices, and those within one block of the file.
        is_gap = (np.diff(unique) > 1) & (np.diff(unique // block_length) > 0)
        runs = np.split(unique, np.flatnonzero(is_gap) + 1)
        parts = []
        for run in runs:
            block = np.asanyarray(source[(*before, slice(int(run[0]), int(run[-1]) + 1), *after)])
            part = _take_sorted(block, axis, run - run[0], fill_missing)
            parts.append(part.copy() if len(runs) > 1 else part)  # a reader may reuse its buffer
        return _take_from_parts(parts, axis, unique, needed, fill_missing)

    chunks = None
    if source.chunks:
        lengths = _choose_chunk_lengths(source.chunks, axis, indices.shape)
        chunks = (*source.chunks[:axis], *lengths, *source.chunks[axis + 1 :])
    return LazyArray(shape, read, chunks=chunks, thread_safe=True)  # `source` locks, if it must


class MemoryReader:
    """Reads chunks of `np.take(source, indices, axis)` from a NumPy array."""

    def __init__(
        self, source: Array, axis: int, indices: Indices, fill_missing: FillMissing
    ) -> None:
        self._source = source
        self._axis = axis
        self._indices = indices
        self._fill_missing = fill_missing
        self._view = _build_strided_view(source, axis, indices)

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out the view, whose overlapping strides pickling would expand."""
        return MemoryReader, (self._source, self._axis, self._indices, self._fill_missing)

    def __call__(self, region: Region) -> Array:
        if self._view is not None:
            return np.asarray(self._view[region])
        before, needed, after = _split_region(region, self._axis, self._indices)
        values = self._source[(*before, slice(None), *after)]
        return _take(values, self._axis, needed, self._fill_missing)

    def find_segments(self, region: Region) -> SegmentedColumn | None:
        """Return the addresses of a chunk's values in C order, if that saves a copy of them."""
        if (
            self._axis
            or type(self._source) is not np.ndarray
            or not is_loadable(self._source.dtype)
        ):
            return None
        _, needed, after = _split_region(region, 0, self._indices)
        slabs = self._source[(slice(None), *after)]
        flat = needed.ravel()
        slab = slabs[:1]
        if slab.size < OPTIONS.min_gather_segment_items and slabs.strides[0] != slab.nbytes:
            return None
        if not slab.flags.c_contiguous or flat.min() < 0:
            return None
        offsets = flat * slabs.strides[0]
        is_start = np.ones(flat.size, np.bool_)
        np.not_equal(offsets[1:], offsets[:-1] + slab.nbytes, out=is_start[1:])
        (starts,) = is_start.nonzero()
        if not 1 < starts.size <= flat.size * slab.size // OPTIONS.min_gather_segment_items:
            return None
        table = np.zeros((starts.size, OFFSET + 1), np.int64)
        table[:, FIRST_ROW] = starts * slab.size
        table[:-1, LENGTH] = table[1:, FIRST_ROW]
        table[-1, LENGTH] = flat.size * slab.size
        table[:, LENGTH] -= table[:, FIRST_ROW]
        table[:, VALUES_ADDRESS] = slabs.ctypes.data + offsets[starts]
        return SegmentedColumn(slabs.dtype, table, False, slabs)


def _split_region(region: Region, axis: int, indices: Indices) -> tuple[Region, Indices, Region]:
    """Return a region's slices before `axis`, its indices along it, and its slices after it."""
    end = axis + indices.ndim
    return region[:axis], np.asarray(indices[region[axis:end]]), region[end:]


def _take(values: Array, axis: int, indices: Indices, fill_missing: FillMissing) -> Array:
    """Like `np.take`, but return a view if the indices are evenly spaced."""
    if (view := _build_strided_view(values, axis, indices)) is not None:
        return view
    flat = indices.ravel()
    shape = (*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])
    if values.flags.c_contiguous:  # `take` would first copy any other array whole
        taken = values.take(flat, axis, mode="clip").reshape(shape)
    else:
        key: tuple[slice | Indices, ...] = (*[slice(None)] * axis, flat)
        taken = values[key].reshape(shape)
    if flat.min() >= 0:
        return taken
    trailing = (1,) * (values.ndim - axis - 1)
    return fill_missing(taken, (flat < 0).reshape(indices.shape + trailing))


def _take_sorted(values: Array, axis: int, indices: Indices, fill_missing: FillMissing) -> Array:
    """Like `_take`, for a vector of increasing indices, which are usually consecutive."""
    start, stop = indices.item(0), indices.item(-1) + 1
    if stop - start == indices.size:
        return values[(*[slice(None)] * axis, slice(start, stop))]
    return _take(values, axis, indices, fill_missing)


def _build_strided_view(values: Array, axis: int, indices: Indices) -> Array | None:
    """Return `np.take` as a view, if `indices` has a constant step along each of its axes."""
    is_plain = not isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf"
    if not is_plain or not indices.size or indices.min() < 0:
        return None
    if indices.max() >= values.shape[axis]:
        raise IndexError(f"index {indices.max()} is out of bounds for the shape {values.shape}")
    index_strides = []
    for index_axis in range(indices.ndim):
        steps = np.diff(indices, axis=index_axis)
        step = steps.item(0) if steps.size else 0
        if (steps != step).any():
            return None
        index_strides.append(step * values.strides[axis])
    first = values[(*[slice(None)] * axis, slice(indices.item(0), None))]
    shape = (*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])
    strides = (*values.strides[:axis], *index_strides, *values.strides[axis + 1 :])
    return as_strided(first, shape, strides, writeable=False)


def _find_unique(indices: Indices) -> Indices:
    """Return the sorted indices to read. If all are missing, one is read for its dtype."""
    unique = np.unique(indices[indices >= 0])
    return unique if unique.size else np.zeros(1, np.intp)


def _take_from_parts(
    parts: Sequence[Array], axis: int, unique: Indices, indices: Indices, fill_missing: FillMissing
) -> Array:
    """Take `indices` from parts that together hold the items `unique`, in that order."""
    if len(parts) == 1:
        values = parts[0]
    elif any(isinstance(part, np.ma.MaskedArray) for part in parts):
        values = np.ma.concatenate(parts, axis)
    else:
        values = np.concatenate(parts, axis)
    offsets = np.where(indices < 0, -1, np.searchsorted(unique, indices))
    return _take(values, axis, offsets, fill_missing)


def _choose_chunk_lengths(source_chunk: Shape, axis: int, index_shape: Shape) -> Shape:
    """Return chunk lengths along the indices, such that a source chunk is decoded for many."""
    slab_size = math.prod((*source_chunk[:axis], *source_chunk[axis + 1 :]))
    capacity = max(source_chunk[axis], OPTIONS.max_gather_chunk_items // max(slab_size, 1))
    lengths = [1] * len(index_shape)
    for index_axis in reversed(range(len(index_shape))):
        length = min(index_shape[index_axis], source_chunk[axis], capacity // math.prod(lengths))
        lengths[index_axis] = max(length, 1)
    return tuple(lengths)


def _gather_dask(
    source: DaskArray,
    axis: int,
    indices: Indices,
    fill_missing: FillMissing,
    index_chunks: Sequence[Shape] | None,
) -> DaskArray:
    """Build one task for each output block. Dask's own `take` would shuffle the blocks."""
    dask_array = import_optional("dask.array", "dask")
    if index_chunks is None:
        lengths = _choose_chunk_lengths(source.chunksize, axis, indices.shape)
        index_chunks = dask_array.core.normalize_chunks(lengths, indices.shape)
    block_starts = np.cumsum((0, *source.chunks[axis]))
    other_blocks = [*np.ndindex(*source.numblocks[:axis], *source.numblocks[axis + 1 :])]
    edges = [[0, *itertools.accumulate(chunks)] for chunks in index_chunks]
    name = f"errfold-gather-{uuid.uuid4().hex}"
    layer = {}
    for index_block in np.ndindex(*map(len, index_chunks)):
        region = [slice(*bounds[n : n + 2]) for bounds, n in zip(edges, index_block, strict=True)]
        needed = np.asarray(indices[tuple(region)])
        block_indices = np.unique(np.searchsorted(block_starts, _find_unique(needed), "right") - 1)
        task = functools.partial(
            _gather_block, axis, needed, block_starts[block_indices], fill_missing
        )
        for block in other_blocks:
            before, after = block[:axis], block[axis:]
            keys = [
                (source.name, *before, block_index, *after)
                for block_index in block_indices.tolist()
            ]
            layer[name, *before, *index_block, *after] = (task, *keys)
    graphs = import_optional("dask.highlevelgraph", "dask").HighLevelGraph
    chunks = (*source.chunks[:axis], *index_chunks, *source.chunks[axis + 1 :])
    graph = graphs.from_collections(name, layer, [source])
    gathered: DaskArray = dask_array.Array(graph, name, chunks, dtype=source.dtype)
    return gathered


def _gather_block(
    axis: int, indices: Indices, starts: Indices, fill_missing: FillMissing, *blocks: Array
) -> Array:
    unique = _find_unique(indices)
    parts = []
    runs = np.split(unique, np.searchsorted(unique, starts[1:]))
    for block, start, run in zip(blocks, starts, runs, strict=True):
        parts.append(_take_sorted(block, axis, run - start, fill_missing))
    return _take_from_parts(parts, axis, unique, indices, fill_missing)
