"""A cache of broadcast operands, each expanded once for all the regions that repeat it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.regions import Region, Shape
from errfold.sources.batch import Operand


class _Entry(NamedTuple):
    operand: Operand
    region: Region  # clipped to the operand's shape
    values: NDArray[Any]


class BroadcastCache:
    """Kernels read a value for each pair, and expanding the values is slower than summing them.

    Weights by latitude are the same in every region, and observations for every member.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def get_expanded(self, operand: Operand, region: Region, shape: Shape) -> NDArray[Any] | None:
        entry = self._entries.get(operand.name)
        if entry is None or entry.operand is not operand or entry.values.shape != shape:
            return None
        return entry.values if entry.region == operand.clip_region(region) else None

    def expand(
        self, operand: Operand, region: Region, shape: Shape, values: NDArray[Any]
    ) -> NDArray[Any]:
        buffer = self._entries.pop(operand.name).values if operand.name in self._entries else None
        if buffer is None or buffer.shape != shape or buffer.dtype != values.dtype:
            del buffer  # so that the old and the new buffer are never allocated together
            buffer = np.empty(shape, values.dtype)
        np.copyto(buffer, values)
        self._entries[operand.name] = _Entry(operand, operand.clip_region(region), buffer)
        return buffer
