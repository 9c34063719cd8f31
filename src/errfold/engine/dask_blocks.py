"""Splitting the operands of a batch with Dask arrays into aligned, delayed blocks."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.index import decode_labels
from errfold.runtime.libraries import import_optional
from errfold.runtime.regions import Region, Shape, get_region_shape
from errfold.sources.alignment import validate_alignment
from errfold.sources.arrays import open_column
from errfold.sources.batch import Batch, Operand, validate_block_shape
from errfold.sources.dask_columns import (
    DaskColumn,
    get_delayed_blocks,
    is_dask_array,
    is_dask_collection,
)
from errfold.sources.label_columns import open_label_column
from errfold.sources.shapes import is_column_and_vector

if TYPE_CHECKING:
    from dask.array import Array
    from dask.delayed import Delayed


def split_blocks(batch: Batch) -> list[tuple[Region, "list[Delayed]"]]:
    """Split every operand at the block edges of all, which needs slicing and no concatenation."""
    edges = [{0, length} for length in batch.shape]
    for operand in batch:
        if is_dask_collection(operand.data):
            for axis, chunks in enumerate(operand.data.chunks[: len(edges)]):
                if operand.shape[axis] > 1:
                    edges[axis].update(itertools.accumulate(chunks))
    slices = [
        [slice(*pair) for pair in itertools.pairwise(sorted(axis_edges))] for axis_edges in edges
    ]
    arrays = {
        operand.name: _rechunk(operand, slices) for operand in batch if is_dask_array(operand.data)
    }
    grids = dict(zip(arrays, get_delayed_blocks([*arrays.values()]), strict=True))
    getters = [_build_block_getter(operand, grids.get(operand.name)) for operand in batch]
    blocks = []
    for block_index in np.ndindex(*map(len, slices)):
        region = tuple(slices[axis][index] for axis, index in enumerate(block_index))
        blocks.append((region, [get_block(block_index, region) for get_block in getters]))
    return blocks


def remove_data(batch: Batch) -> Batch:
    """Return a batch that describes the operands and is cheap to send to workers."""
    template = batch.with_operands([operand._replace(data=None) for operand in batch])
    template.grid = None  # it refers to all the data
    return template


def open_block(template: Batch, region: Region, blocks: Sequence[object]) -> Batch:
    """Return the batch of one region's computed blocks."""
    named = {operand.name: block for operand, block in zip(template, blocks, strict=True)}
    validate_alignment(blocks[0], {}, named)  # only now are the indexes of Dask's frames known
    operands = []
    for index, (operand, block) in enumerate(zip(template, blocks, strict=True)):
        has_numbers = index < len(template.numbers) or operand.binner
        open_data = open_column if has_numbers else open_label_column
        data, shape = open_data(operand.name, block), get_region_shape(operand.clip_region(region))
        if not is_column_and_vector(data.shape, shape):
            validate_block_shape(operand.name, tuple(data.shape) or (1,) * len(shape), shape)
        operands.append(operand._replace(data=data, shape=shape))
    offset = tuple(edge.start for edge in region)
    return dataclasses.replace(template.with_operands(operands), origin_offset=offset)


def _rechunk(operand: Operand, slices: list[list[slice]]) -> "Array":
    chunks = tuple(
        get_region_shape(tuple(axis_slices)) if length > 1 else (1,)
        for axis_slices, length in zip(slices, operand.shape, strict=True)
    )
    data = operand.data
    if data.chunks != chunks:  # slicing a block would hide that it is too long
        data = data.map_blocks(_validate_block, operand.name, meta=data._meta)
    rechunked: Array = data.reshape(operand.shape).rechunk(chunks)
    return rechunked


def _validate_block(
    block: NDArray[np.generic],
    name: str,
    block_info: Mapping[None, Mapping[str, Shape]] | None = None,
) -> NDArray[np.generic]:
    assert block_info is not None
    validate_block_shape(name, np.shape(block), tuple(block_info[None]["chunk-shape"]))
    return block


def _build_block_getter(
    operand: Operand, grid: NDArray[np.object_] | None
) -> "Callable[[Shape, Region], Delayed]":
    delayed = import_optional("dask", "dask").delayed
    if grid is not None:  # a broadcast axis has one block
        return lambda index, _: grid[tuple(np.minimum(index, np.array(grid.shape) - 1))]
    if isinstance(operand.data, DaskColumn):
        return lambda _, region: operand.data.get_delayed_block(operand.clip_region(region))
    if isinstance(operand.data, np.ndarray):
        return lambda _, region: delayed(operand.read(region), traverse=False)
    shared = delayed([operand], traverse=False)  # one copy in the graph for all blocks
    return lambda _, region: delayed(_read_block)(shared[0], region)


def _read_block(operand: Operand, region: Region) -> object:
    """Return a copy, since what is read may lie in a buffer that the thread reuses."""
    values = operand.read(region)
    return values.copy() if isinstance(values, np.ndarray) else decode_labels(values)
