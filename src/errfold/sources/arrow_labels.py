"""Reading labels from Arrow's buffers."""

from __future__ import annotations

import sys
import uuid
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.grouping import packed_strings
from errfold.grouping import string_kernels as strings
from errfold.grouping.index import AnyLabels, KeyedLabels, LabelRuns, decode_labels
from errfold.grouping.objects import convert_objects_to_labels, create_label_type_error
from errfold.grouping.runs import find_changes, merge_starts
from errfold.grouping.values import Labels
from errfold.runtime.libraries import import_optional
from errfold.runtime.options import OPTIONS
from errfold.sources.arrow_buffers import build_arrow_array, convert_to_numpy, find_nulls

if TYPE_CHECKING:
    import pyarrow as pa


def read_arrow_labels(
    name: str, column: pa.Array | pa.ChunkedArray, finds_runs: bool = True
) -> AnyLabels:
    arrow = sys.modules["pyarrow"]
    types = arrow.types
    arrow_type = column.type
    if hasattr(column, "chunks"):
        # Concatenation could overflow the codes of dictionaries, and would copy text.
        is_text = (
            "string" in str(arrow_type)
            and len(column) >= OPTIONS.min_label_segment_rows * column.num_chunks
        )
        if column.num_chunks > 1 and (types.is_dictionary(arrow_type) or is_text):
            return [
                _copy_labels(read_arrow_labels(name, segment))
                for segment in column.chunks
                if len(segment)
            ]
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if types.is_dictionary(arrow_type):
        return _read_dictionary(name, column)
    if types.is_integer(arrow_type):
        return Labels(convert_to_numpy(column, 0), find_nulls(column))
    if types.is_boolean(arrow_type):
        return Labels(convert_to_numpy(column, False), find_nulls(column))
    if (
        types.is_string_view(arrow_type)
        or types.is_string(arrow_type)
        or types.is_large_string(arrow_type)
    ):
        return _read_strings(name, column, finds_runs)
    if types.is_temporal(arrow_type) and not (
        types.is_time(arrow_type) or types.is_interval(arrow_type)
    ):
        return Labels(convert_to_numpy(column), zone=getattr(arrow_type, "tz", None))
    if types.is_floating(arrow_type):
        return Labels(convert_to_numpy(column))
    if types.is_null(arrow_type):
        return Labels(np.full(len(column), np.nan))
    if types.is_run_end_encoded(arrow_type):
        compute = import_optional("pyarrow.compute", "tables")
        return read_arrow_labels(name, compute.run_end_decode(column))
    return _read_objects(name, column)


def _copy_labels(labels: AnyLabels) -> AnyLabels:
    """Copy packed strings out of the buffer that the next segment will reuse."""
    return labels._replace(values=labels.values.copy()) if isinstance(labels, Labels) else labels


def _read_dictionary(name: str, column: pa.Array) -> KeyedLabels:
    values = column.dictionary
    indices = column.indices
    nulls = find_nulls(indices)
    keys = convert_to_numpy(indices, 0)[:, None]
    addresses = (buffer.address for buffer in values.buffers() if buffer is not None)

    def read_values(array: pa.Array) -> AnyLabels:
        """A dictionary's values are distinct, so the kernels for runs need not be compiled."""
        return _copy_labels(read_arrow_labels(name, array, finds_runs=False))

    def take_labels(rows: NDArray[Any]) -> AnyLabels:
        entries = keys[rows, 0]
        # Parquet lists values as they first appear. Unlike `take`, a slice needs no slow import.
        if entries.size and (np.diff(entries.astype(np.int64)) == 1).all():
            return read_values(values.slice(entries.item(0), entries.size))
        is_string_view = str(values.type) == "string_view"  # Arrow cannot `take` from these
        takeable = values.cast("large_string") if is_string_view else values
        return read_values(takeable.take(build_arrow_array(entries)))

    order = (lambda: decode_labels(read_values(values))) if column.type.ordered else None
    return KeyedLabels(keys, (values.offset, len(values), *addresses), take_labels, nulls, order)


def _read_objects(name: str, column: pa.Array) -> KeyedLabels:
    """Make a Python object of each distinct value."""
    arrow = sys.modules["pyarrow"]
    arrow_type = column.type
    extension = getattr(arrow_type, "extension_name", "")
    if extension.startswith("pandas."):  # periods and intervals
        keys, distinct = arrow_type.to_pandas_dtype().__from_arrow__(column).factorize()
        nulls = keys < 0
    else:
        column = column.storage if extension else column
        if arrow.types.is_nested(column.type):
            raise create_label_type_error(name, column[0].as_py())
        if arrow.types.is_decimal(arrow_type) and arrow_type.bit_width < 128:
            column = column.cast(arrow.decimal128(arrow_type.precision, arrow_type.scale))
        elif arrow.types.is_time(arrow_type):
            column = column.cast("time64[us]")  # raises for digits that Python's times would drop
        encoded = column.dictionary_encode()
        keys = convert_to_numpy(encoded.indices, 0)
        distinct = encoded.dictionary.to_pylist()
        nulls = convert_to_numpy(column.is_null())
        if extension == "arrow.uuid":
            distinct = [uuid.UUID(bytes=value) for value in distinct]
    return KeyedLabels(
        keys[:, None],
        None,
        lambda rows: convert_objects_to_labels(
            name, [distinct[key] for key in keys[rows].tolist()]
        ),
        nulls if nulls.any() else None,
    )


def _read_strings(name: str, column: pa.Array, finds_runs: bool) -> AnyLabels:
    nulls = find_nulls(column)
    try:
        return _pack_strings(name, column, nulls, finds_runs)
    except packed_strings.CorruptStringsError:
        if str(column.type) != "string_view" or nulls is None:
            raise
    # The view of a null may hold anything.
    return _pack_strings(name, column.cast("large_string"), nulls, finds_runs)


def _pack_strings(
    name: str, column: pa.Array, nulls: NDArray[np.bool_] | None, finds_runs: bool
) -> AnyLabels:
    """Pack the first string of each run, or else every string."""
    has_views = str(column.type) == "string_view"
    _, index, *buffers = column.buffers()
    if not len(column):
        return Labels(np.zeros(0, "S8"))
    if has_views:
        index = np.frombuffer(index, strings.VIEWS, 4 * len(column), 16 * column.offset)
    else:
        dtype = np.dtype(np.int32 if str(column.type) == "string" else np.int64)
        index = np.frombuffer(index, dtype, len(column) + 1, column.offset * dtype.itemsize)
    text = packed_strings.ArrowStrings(index, buffers)
    starts = text.find_run_starts() if finds_runs else None
    if starts is not None and nulls is not None:
        starts = merge_starts(starts, find_changes(nulls))
    packed = text.pack() if starts is None else text.pack(starts)
    if packed is None:
        return _read_objects(name, column.cast("large_string"))
    if nulls is not None:
        nulls = nulls if starts is None else nulls[starts]
        packed[nulls] = b""
    if starts is None:
        return Labels(packed, nulls)
    return LabelRuns(starts, Labels(packed.copy(), nulls), len(column))
