"""Converting between Arrow and NumPy through buffers.

PyArrow's own `to_numpy`, `array` and `scalar` first import pandas, which takes longer than most
commands do.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa


def view_arrow_values(array: pa.Array) -> NDArray[Any]:
    """View an array of numbers, timestamps or durations, whose nulls may hold anything."""
    arrow_type = array.type
    if sys.modules["pyarrow"].types.is_timestamp(arrow_type):
        dtype = np.dtype(f"M8[{arrow_type.unit}]")
    else:
        dtype = np.dtype(arrow_type.to_pandas_dtype())
    data = memoryview(array.buffers()[1] or b"").toreadonly()
    offset = array.offset * dtype.itemsize if len(array) else 0
    return np.frombuffer(data, dtype, len(array), offset)


def find_nulls(array: pa.Array) -> NDArray[np.bool_] | None:
    """Return the null mask of an array that has a validity bitmap, or None if it has no nulls."""
    return ~_unpack_bits(array, 0) if array.null_count else None


def convert_to_numpy(
    array: pa.Array | pa.ChunkedArray, fill_value: object = np.nan
) -> NDArray[Any]:
    """Convert numbers, booleans or times. A null becomes `fill_value`, or NaT among times."""
    types = sys.modules["pyarrow"].types
    if hasattr(array, "chunks"):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if types.is_boolean(array.type):
        values: NDArray[Any] = _unpack_bits(array, 1)
    elif types.is_date32(array.type):
        values = view_arrow_values(array.view("int32")).astype(np.int64).view("M8[D]")
    else:
        values = view_arrow_values(array)
    nulls = find_nulls(array)
    if nulls is None:
        return values
    if values.dtype.kind in "Mm":
        fill_value = np.array("NaT", values.dtype)
    return np.where(nulls, fill_value, values)  # type: ignore[no-any-return, call-overload]


def build_arrow_array(values: NDArray[Any]) -> pa.Array:
    arrow = sys.modules["pyarrow"]
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffers = [None, arrow.py_buffer(np.ascontiguousarray(data))]
    return arrow.Array.from_buffers(arrow.from_numpy_dtype(values.dtype), values.size, buffers)


def build_arrow_strings(strings: Sequence[str | None]) -> pa.Array:
    arrow = sys.modules["pyarrow"]
    encoded = [(string or "").encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    validity = np.packbits([string is not None for string in strings], bitorder="little")
    buffers = [arrow.py_buffer(data) for data in (validity, offsets, b"".join(encoded))]
    return arrow.Array.from_buffers(arrow.string(), len(strings), buffers)


def _unpack_bits(array: pa.Array, buffer_index: int) -> NDArray[np.bool_]:
    first_byte, first_bit = divmod(array.offset, 8)
    data = np.frombuffer(array.buffers()[buffer_index] or b"", np.uint8)[first_byte:]
    bits = np.unpackbits(data, count=first_bit + len(array), bitorder="little")
    return bits[first_bit:].view(np.bool_)
