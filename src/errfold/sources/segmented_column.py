"""A column of numbers as a table of segment addresses, so that it is read without a copy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.loading import is_loadable
from errfold.kernels.segments import FIRST_ROW, LENGTH, VALIDITY_ADDRESS, count_rows
from errfold.kernels.spec import NULL_PREDICTION, NULL_TRUTH, Spec
from errfold.metrics.plan import Plan
from errfold.runtime.buffers import get_scratch_buffer
from errfold.runtime.lazy_array import LazyArray
from errfold.sources.arrow_kernels import (
    NULL,
    get_concatenate_kernel,
    get_marking_kernel,
    mark_nulls,
)

if TYPE_CHECKING:
    import pyarrow as pa
    from pandas.api.extensions import ExtensionArray


class SegmentedColumn(NamedTuple):
    """Never pickle one: the addresses are invalid in another process."""

    dtype: np.dtype[Any]
    chunks: NDArray[np.int64]
    has_nulls: bool
    owner: object  # keeps the memory alive

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> SegmentedColumn:
        """Describe a contiguous array."""
        return cls(array.dtype, np.array([[0, array.size, array.ctypes.data, 0, 0]]), False, array)

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> SegmentedColumn:
        column.validate()  # that the buffers are as long as they claim to be
        rows = []
        first_row = 0
        for segment in filter(len, getattr(column, "chunks", [column])):
            validity, values = segment.buffers()
            addresses = values.address, validity.address if segment.null_count else 0
            rows.append((first_row, len(segment), *addresses, segment.offset))
            first_row += len(segment)
        dtype = np.dtype(column.type.to_pandas_dtype())
        return cls(dtype, np.array(rows), bool(column.null_count), column)

    @classmethod
    def from_nullable(cls, array: ExtensionArray) -> SegmentedColumn:
        """Describe a nullable array of pandas, which has no public accessor for its buffers."""
        validity = np.invert(np.packbits(array._mask, bitorder="little"))
        dtype, segments, _, values = cls.from_array(np.ascontiguousarray(array._data))
        has_nulls = bool(validity.min() < 0xFF)
        segments[0, VALIDITY_ADDRESS] = validity.ctypes.data * has_nulls
        return cls(dtype, segments, has_nulls, (values, validity))

    def slice_rows(self, rows: slice) -> SegmentedColumn:
        """Return `rows`, indexed from 0. `has_nulls` remains that of the whole column."""
        first, end = self.chunks[:, FIRST_ROW].searchsorted([rows.start + 1, rows.stop]).tolist()
        segments = self.chunks[first - 1 : end].copy()
        segments[-1, LENGTH] = rows.stop - segments[-1, FIRST_ROW]
        segments[:, FIRST_ROW] -= rows.start
        return SegmentedColumn(self.dtype, segments, self.has_nulls, self.owner)

    @property
    def is_contiguous(self) -> bool:
        return len(self.chunks) == 1 and not self.chunks[0, VALIDITY_ADDRESS]

    def concatenate_into(self, values: NDArray[np.float64]) -> bool:
        """Copy the values, with NaN for null. Return whether no integer was rounded."""
        flags = build_null_flags("nulls of a column", values.size, [(self, NULL)])
        return (
            not get_concatenate_kernel(self.dtype)(self.chunks, flags, values)
            or self.dtype.kind == "f"
        )


class _SegmentTable(np.ndarray[Any, Any]):
    """A table of segments that keeps them alive for as long as any thread may read them."""

    owner: object

    @classmethod
    def from_column(cls, column: SegmentedColumn) -> _SegmentTable:
        table = column.chunks.view(cls)
        table.owner = column.owner
        return table


def get_segmented_columns(
    sources: Sequence[Any], has_weights: bool
) -> list[SegmentedColumn] | None:
    """Describe vectors, if some have segments or nulls and all can be read without a copy.

    The weights come last.
    """
    segmented = [
        getattr(source.read, "segmented", None) if type(source) is LazyArray else None
        for source in sources
    ]
    if not any(segmented) or (has_weights and segmented[-1] and segmented[-1].has_nulls):
        return None
    columns = []
    for source, column in zip(sources, segmented, strict=True):
        if source.shape != sources[0].shape:
            return None
        if column is None:
            is_contiguous = type(source) is np.ndarray and source.flags.c_contiguous
            if not is_contiguous or not is_loadable(source.dtype):
                return None
            column = SegmentedColumn.from_array(source)
        columns.append(column)
    return columns


def build_kernel_operands(
    plan: Plan,
    truth: SegmentedColumn,
    prediction: SegmentedColumn,
    weights: SegmentedColumn | None,
    mask: NDArray[Any] | None = None,
    errors: NDArray[np.float64] | None = None,
) -> tuple[Spec, list[Any]]:
    """Return a kernel's spec and its operands. A mask, if it is given, must cover every null."""
    if mask is None and (truth.has_nulls or prediction.has_nulls):
        columns = (truth, NULL_TRUTH), (prediction, NULL_PREDICTION)
        mask = build_null_flags("mask", count_rows(truth.chunks), columns)
    dtypes = (
        getattr(operand, "dtype", None) for operand in (truth, prediction, weights, mask, errors)
    )
    spec = Spec._make((plan.layout.program, plan.omissions, *dtypes, (), (1, 1), True))
    tables = (
        operand and _SegmentTable.from_column(operand) for operand in (truth, prediction, weights)
    )
    return spec, [*tables, mask, errors, (), plan.layout.parameters]


def build_null_flags(
    purpose: str, size: int, columns: Iterable[tuple[SegmentedColumn, int]]
) -> NDArray[Any]:
    """Return a byte for each row, in which each column's flag is set if it is null."""
    flags = get_scratch_buffer(purpose, (size,), np.uint8)
    flags.fill(0)
    for column, flag in columns:
        if column.has_nulls:
            mark_nulls(column.chunks, flags, flag)
    return flags


def mark_invalid_rows(columns: Iterable[SegmentedColumn], size: int) -> NDArray[np.uint8]:
    """Mark the rows in which any column is MISSING, and those in which any is INFINITE."""
    flags = build_null_flags("marks", size, ())
    for column in columns:
        if column.has_nulls:
            mark_nulls(column.chunks, flags, NULL)
        get_marking_kernel(column.dtype)(column.chunks, flags)
    return flags
