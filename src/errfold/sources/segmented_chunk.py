"""A chunk whose numbers have segments or nulls, which kernels read without a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.spec import Spec
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.sources.segmented_column import SegmentedColumn, build_kernel_operands


class SegmentedChunk(LoadedChunk):
    """Provides the operands of the vector kernels, for a batch that is `segmented`."""

    def _load(self) -> None:
        self._columns = [column.slice_rows(self.region[0]) for column in self.batch.segmented or ()]

    def _get_segments(self, column: int) -> SegmentedColumn:
        return self._columns[column]

    def build_operands(
        self, model: int, errors: NDArray[np.float64] | None, width: int | None = None
    ) -> tuple[Spec, list[Any]]:
        truth, *others = self._columns
        weights = others[-1] if self.batch.weights else None
        return build_kernel_operands(self._plan, truth, others[model], weights, self._mask, errors)

    def copy_weights(self) -> NDArray[np.float64]:
        self._weights = self.batch.weights and self._read(self.batch.weights)
        return super().copy_weights()
