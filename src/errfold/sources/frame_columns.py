"""Numbers in pandas, Polars and Arrow columns and frames."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.buffers import get_scratch_buffer
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import import_optional, is_installed
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, get_full_region, get_region_shape
from errfold.sources.array_likes import reject_quantity
from errfold.sources.arrow_buffers import convert_to_numpy
from errfold.sources.numbers import create_not_real_error, mark_inexact_integers, may_have_rounded
from errfold.sources.segmented_column import SegmentedColumn

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from pandas.api.extensions import ExtensionArray

_IS_PRIMITIVE_BY_TYPE_ID: dict[int, bool] = {}  # Arrow's own predicates are slower
_EXACT_POWERS_OF_TEN = range(23)


def open_pandas(name: str, data: pd.DataFrame | pd.Series | pd.Index) -> NDArray[Any] | LazyArray:
    if not hasattr(data, "ndim"):  # a scalar, such as NA
        return np.array(data, object)
    if data.ndim == 2:
        dtypes = set(data.dtypes)
        if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
            # Slices of a single block are views; their strides show the block's order.
            corner = data.iloc[:2, :2].to_numpy()
            is_column_major = corner.strides[0] <= corner.strides[1]
            return LazyArray(
                data.shape, lambda region: data.iloc[region].to_numpy(), is_column_major
            )
        return _combine_columns(
            data.shape, [open_pandas(name, column) for _, column in data.items()]
        )
    if isinstance(data.dtype, np.dtype):
        return np.asarray(data.values)
    reject_quantity(name, data.dtype)
    array = getattr(data, "array", data)
    if (arrow := get_arrow_backing(array)) is not None:
        return open_arrow(name, arrow)
    if array.dtype.kind not in "biuf":
        return LazyArray(array.shape, lambda region: array[region[0]].astype(object))
    if len(array) >= OPTIONS.min_segmented_rows and isinstance(
        getattr(array, "_mask", None), np.ndarray
    ):
        return LazyArray(
            array.shape, _SegmentReader(name, array, SegmentedColumn.from_nullable, _read_nullable)
        )
    return LazyArray(array.shape, functools.partial(_read_nullable, array))


def _read_nullable(array: ExtensionArray, region: Region) -> NDArray[Any]:
    part = array[region[0]]
    floats = part.to_numpy(np.float64, na_value=np.nan)
    return _restore_exact_integers(floats, array.dtype.kind in "iu", part.tolist)


def get_arrow_backing(array: ExtensionArray) -> pa.ChunkedArray | None:
    """Return the Arrow column that backs a pandas array, or None."""
    is_arrow = isinstance(array, sys.modules["pandas"].arrays.ArrowExtensionArray)
    return array.__arrow_array__() if is_arrow else None


def open_polars(name: str, data: Any) -> NDArray[Any] | LazyArray:
    polars = sys.modules["polars"]
    if isinstance(data, polars.DataFrame):
        return _combine_columns(data.shape, [open_polars(name, column) for column in data])
    if not isinstance(data, polars.Series):
        raise create_not_real_error(name, f"a {type(data).__name__}")
    dtype = data.dtype
    if not (dtype.is_numeric() or dtype in (polars.Boolean, polars.Null)):
        raise create_not_real_error(
            name, "text" if dtype == polars.String else f"{dtype}", data.drop_nulls().first()
        )
    is_primitive = (dtype.is_float() or dtype.is_integer()) and "128" not in str(dtype)
    if is_primitive and data.n_chunks() == 1 and not data.has_nulls():
        return data.to_numpy()
    # Polars is slower than Arrow to export a segment, and faster to concatenate segments.
    if (
        is_primitive
        and _has_long_segments(len(data), 4 * data.n_chunks())
        and is_installed("pyarrow")
    ):
        return open_arrow(name, import_optional("pyarrow", "tables").chunked_array(data))

    def read(region: Region) -> NDArray[Any]:
        part = data.slice(region[0].start, region[0].stop - region[0].start).rechunk()
        if is_primitive and not part.has_nulls():
            return np.asarray(part.to_numpy())
        if is_primitive and len(part) >= OPTIONS.min_segmented_rows and is_installed("pyarrow"):
            return np.asarray(open_arrow(name, part.to_arrow())[get_full_region(part.shape)])
        if dtype.is_decimal():
            return _convert_decimals(
                part.to_physical().cast(polars.Float64).to_numpy(),
                dtype.scale,
                lambda: part.cast(polars.String).cast(polars.Float64).to_numpy(),
                part.to_list,
            )
        return _restore_exact_integers(
            part.cast(polars.Float64).to_numpy(), dtype.is_integer(), part.to_list
        )

    return LazyArray(data.shape, read, thread_safe=True)


def open_arrow(
    name: str, data: pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch | pa.Scalar
) -> Any:
    arrow = sys.modules["pyarrow"]
    is_column = isinstance(data, (arrow.Array, arrow.ChunkedArray))
    is_whole = is_column and (
        len(data) < OPTIONS.min_segmented_rows or getattr(data, "num_chunks", 1) == 1
    )
    if is_whole and _is_primitive(data.type) and not data.null_count:
        return convert_to_numpy(data)
    if isinstance(data, arrow.Table | arrow.RecordBatch):
        return _combine_columns(data.shape, [open_arrow(name, column) for column in data.columns])
    if isinstance(data, arrow.Scalar):
        return np.asarray(data.as_py())
    if not is_column:
        raise create_not_real_error(name, f"a {type(data).__name__}, which evaluate_table reads")
    types = arrow.types
    arrow_type = data.type
    arrow_type = arrow_type.value_type if types.is_dictionary(arrow_type) else arrow_type
    is_primitive = _is_primitive(arrow_type)
    if not (
        is_primitive
        or types.is_boolean(arrow_type)
        or types.is_decimal(arrow_type)
        or types.is_null(arrow_type)
    ):
        examples = data.drop_null()[:1].to_pylist()
        raise create_not_real_error(
            name, "text" if "string" in str(arrow_type) else str(arrow_type), *examples
        )
    segment_count = getattr(data, "num_chunks", 1)
    if not (
        is_primitive and arrow_type == data.type and _has_long_segments(len(data), segment_count)
    ):
        return LazyArray(
            (len(data),),
            functools.partial(_read_with_cast, data, arrow_type=arrow_type),
            thread_safe=True,
        )
    read = _SegmentReader(
        name,
        data,
        SegmentedColumn.from_arrow,
        functools.partial(_read_with_cast, arrow_type=arrow_type),
    )
    return LazyArray((len(data),), read, thread_safe=True)


def _has_long_segments(row_count: int, segment_count: int) -> bool:
    """Return whether listing the segments' addresses is faster than concatenating them."""
    return (
        row_count >= OPTIONS.min_segmented_rows
        and 16 * row_count >= segment_count * OPTIONS.min_segmented_rows
    )


def _is_primitive(arrow_type: pa.DataType) -> bool:
    if (result := _IS_PRIMITIVE_BY_TYPE_ID.get(arrow_type.id)) is None:
        types = sys.modules["pyarrow"].types
        result = _IS_PRIMITIVE_BY_TYPE_ID[arrow_type.id] = bool(
            types.is_floating(arrow_type) or types.is_integer(arrow_type)
        )
    return result


def _read_with_cast(
    column: pa.Array | pa.ChunkedArray, region: Region, arrow_type: pa.DataType
) -> NDArray[Any]:
    """Read an Arrow column with Arrow's own conversions."""
    arrow = sys.modules["pyarrow"]
    part = column[region[0]]
    part = part if arrow_type == column.type else part.cast(arrow_type)
    if arrow.types.is_decimal(arrow_type):
        part = part.combine_chunks() if hasattr(part, "chunks") else part
        unscaled = getattr(arrow, f"decimal{arrow_type.bit_width}")(arrow_type.precision, 0)
        return _convert_decimals(
            convert_to_numpy(part.view(unscaled).cast("float64")),
            arrow_type.scale,
            lambda: convert_to_numpy(part.cast("string").cast("float64")),
            part.to_pylist,
        )
    is_integer = arrow.types.is_integer(arrow_type)
    floats = part if is_integer or arrow.types.is_floating(arrow_type) else part.cast("float64")
    return _restore_exact_integers(convert_to_numpy(floats), is_integer, part.to_pylist)


@dataclasses.dataclass(eq=False)
class _SegmentReader[Column]:
    """Reads a column whose segments kernels can access without a copy.

    A call concatenates the segments, several times faster than the libraries do.
    """

    name: str
    column: Column
    get_segments: Callable[[Column], SegmentedColumn]
    convert: Callable[[Column, Region], NDArray[Any]]

    @functools.cached_property
    def segmented(self) -> SegmentedColumn:
        return self.get_segments(self.column)

    def __reduce__(self) -> tuple[object, ...]:
        # The addresses are invalid in another process, and for a copy of the column.
        return _SegmentReader, (self.name, self.column, self.get_segments, self.convert)

    def __call__(self, region: Region) -> NDArray[Any]:
        part = self.segmented.slice_rows(region[0])
        if not part.is_contiguous:  # otherwise `convert` returns a view
            values = get_scratch_buffer(
                ("concatenated", self.name), get_region_shape(region), np.float64
            )
            if part.concatenate_into(values):
                return values
        return self.convert(self.column, region)


def _convert_decimals(
    unscaled_values: NDArray[Any],
    scale: int,
    from_text: Callable[[], Any],
    as_list: Callable[[], Any],
) -> NDArray[Any]:
    """Return the nearest floats, which the libraries' casts can miss by one ulp."""
    if scale in _EXACT_POWERS_OF_TEN and not may_have_rounded(unscaled_values):
        return unscaled_values / 10.0**scale  # both are exact, so only the quotient is rounded
    return _restore_exact_integers(from_text(), True, as_list)


def _restore_exact_integers(
    array: NDArray[Any], are_integers: bool, as_list: Callable[[], Any]
) -> NDArray[Any]:
    """Return the exact integers as objects, if the cast to floats for NaN may have rounded any."""
    return np.array(as_list(), object) if are_integers and may_have_rounded(array) else array


def _combine_columns(shape: tuple[int, int], columns: Sequence[Any]) -> LazyArray:
    def read(region: Region) -> NDArray[Any]:
        selected = columns[region[1]]
        # The columns share one buffer, so each is copied out before the next is read.
        parts = [
            np.array(column[region[:1]], copy=len(selected) > 1 or None) for column in selected
        ]
        if len(parts) < 2:
            return parts[0][:, None] if parts else np.empty(get_region_shape(region))
        has_mixed_dtypes = len({part.dtype for part in parts}) > 1
        if not has_mixed_dtypes:
            return np.stack(parts).T
        if any(
            part.dtype.kind not in "biuf" or mark_inexact_integers(part).any() for part in parts
        ):
            return np.stack([np.array(list(part), object) for part in parts]).T
        return np.stack(parts, dtype=np.float64).T

    # Each column acquires the lock if it needs it.
    return LazyArray(shape, read, fortran_order=True, thread_safe=True)
