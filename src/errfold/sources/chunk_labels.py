"""The labels and times in one region of a batch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.index import AnyLabels, LabelIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.times import Times, convert_to_times
from errfold.runtime.buffers import get_scratch_buffer
from errfold.runtime.regions import Region, Shape, get_region_shape
from errfold.sources.batch import Batch, Operand, validate_block_shape
from errfold.sources.label_columns import read_array_labels


def convert_vector_to_labels(operand: Operand, vector: NDArray[np.generic]) -> AnyLabels:
    """Return the labels for a vector that was read from `operand`."""
    if operand.binner is None:
        return read_array_labels(operand.name, vector)
    return operand.binner.label_values(operand.name, vector)


class ChunkLabels:
    """Returns arrays with their axes in `order`, valid until the thread reads another chunk."""

    def __init__(self, batch: Batch, region: Region, order: Shape) -> None:
        self.batch = batch
        self.region = region
        self.order = order
        sizes = get_region_shape(region)
        self.shape = tuple([sizes[axis] for axis in order])
        self.size = math.prod(sizes)

    def encode_groups(self, groups: GroupIndex) -> Codes:
        """Return each pair's group index, adding the labels that are new."""
        if not groups.indexes:
            return np.zeros(self.size, np.int32)
        return self.broadcast_flat("broadcast groups", self.get_group_grid(groups))

    def get_group_grid(self, groups: GroupIndex) -> Codes:
        """Return the group indices with length 1 along the axes that no label varies over."""
        codes = [self._encode_labels(column, index) for column, index in enumerate(groups.indexes)]
        if len({array.shape for array in codes}) > 1:
            codes = [array.copy() for array in np.broadcast_arrays(*codes)]
        return groups.combine([array.ravel() for array in codes]).reshape(codes[0].shape)

    def read_labels(self, column: int) -> AnyLabels:
        operand = self.batch.labels[column]
        labels = operand.read(self.region)
        if isinstance(labels, np.ndarray):
            return convert_vector_to_labels(operand, labels.transpose(self.order).ravel())
        return labels  # type: ignore[no-any-return]

    def encode_column(self, column: int, index: LabelIndex) -> Codes:
        """Return the code of each pair's label. A broadcast label is looked up once."""
        return self.broadcast_flat(("broadcast codes", column), self._encode_labels(column, index))

    def _encode_labels(self, column: int, index: LabelIndex) -> Codes:
        sizes = get_region_shape(self.batch.labels[column].clip_region(self.region))
        codes = get_scratch_buffer(
            ("codes", column), tuple([sizes[axis] for axis in self.order]), np.int32
        )
        index.encode(self.read_labels(column), codes.ravel())
        return codes

    def read_times(self, column: int, local: bool = False) -> Times:
        """Return a table's column of times, none of which may be null."""
        name = self.batch.labels[column].name
        times = convert_to_times(name, self.read_labels(column), local)
        validate_block_shape(name, times.ticks.shape, self.shape)
        if not math.isfinite(times.ticks.sum()):
            row = self.batch.get_first_index(self.region) + np.isfinite(times.ticks).argmin()
            raise InputError("{name:argument} is empty in data row {row}", name=name, row=row + 1)
        return times

    def broadcast_flat(self, purpose: object, array: NDArray[Any]) -> NDArray[Any]:
        """Broadcast an array to the chunk's shape, as a vector."""
        return self._make_contiguous(purpose, array, None).ravel()

    def _make_contiguous(
        self, purpose: object, array: NDArray[Any], width: int | None
    ) -> NDArray[Any]:
        if array.shape == self.shape and (
            array.flags.c_contiguous
            or (self.shape[1:] == (width,) and array.strides[1] == array.itemsize)
        ):
            return array
        buffer = get_scratch_buffer(purpose, self.shape, array.dtype)
        np.copyto(buffer, array)
        return buffer
