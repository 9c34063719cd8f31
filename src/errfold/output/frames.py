"""Tidy columns, and their conversion to each library's frame."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.grouping import packed_strings
from errfold.grouping.index import LabelIndex, rank_labels
from errfold.grouping.values import Labels, get_zone, to_object_array
from errfold.metrics.scores import get_suffixes
from errfold.runtime.libraries import get_library_name, import_optional, is_installed

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    # The type that a label column had in the input table.
    type InputDtype = np.dtype[Any] | pd.api.extensions.ExtensionDtype | pa.DataType | pl.DataType

Columns = dict[str, Labels]

_NO_TYPES: Mapping[Any, InputDtype] = {}
_MAX_POLARS_PRECISION = 38
_MIN_VECTORIZED_LABELS = 256  # fewer are converted faster as Python objects
_MAX_CACHED_NAMES = 16


def collect_values(
    values: Mapping[str, ArrayLike], counts: Mapping[str, ArrayLike]
) -> dict[str, ArrayLike]:
    """Return `count`, `omitted`, the metrics and the counts of undefined pairs, in that order."""
    integer_counts = {name: np.asarray(count, np.int64) for name, count in counts.items()}
    collected: dict[str, ArrayLike] = {
        "count": integer_counts.pop("count"),
        "omitted": integer_counts.pop("omitted"),
        **values,
    }
    for kind, count in integer_counts.items():
        if kind != "crossed":
            collected[f"{kind}_undefined"] = count
    return collected


def build_columns(
    keys: Columns, values: Mapping[str, ArrayLike], counts: Mapping[str, ArrayLike]
) -> Columns:
    arrays = collect_values(values, counts)
    return keys | {name: Labels(np.ravel(array)) for name, array in arrays.items()}


def add_model_key(keys: Columns, models: Sequence[object], group_count: int) -> Columns:
    """Repeat each group's keys for each model, and add the column `model`."""
    model_names = [str(model) for model in models]
    names = to_object_array(model_names)
    if group_count >= _MIN_VECTORIZED_LABELS:
        encoded_names = packed_strings.encode_utf8(model_names)
        if max(map(len, encoded_names)) <= packed_strings.MAX_PACKED_LENGTH:
            names = packed_strings.pack_bytes(encoded_names).copy()
    if len(models) == 1:
        if group_count != 1:
            names = np.broadcast_to(names, group_count)
        return keys | {"model": Labels(names)}
    rows = np.arange(group_count * len(models)) // len(models)
    repeated_keys = {name: column.take(rows) for name, column in keys.items()}
    return repeated_keys | {"model": Labels(np.tile(names, group_count))}


def get_score_names(columns: Columns) -> list[str]:
    """Return the names of the metrics' columns, and those of their intervals, skill and tests."""
    names = list(columns)
    return [name for name in names[names.index("omitted") + 1 :] if not name.endswith("_undefined")]


def get_metric_names(columns: Columns) -> list[str]:
    """Return the names of the metrics' columns alone."""
    names = get_score_names(columns)
    derived_names = {name + suffix for name in names for suffix in get_suffixes(name)}
    return [name for name in names if name not in derived_names]


def get_key_names(columns: Columns) -> list[str]:
    """Return the names of the columns that identify a row's group and model."""
    names = list(columns)
    return names[: names.index("count")] if "count" in names else names


def factorize_sorted(labels: Labels) -> tuple[Labels, NDArray[np.intp]]:
    """Return the sorted distinct labels, and each row's index among them."""
    index = LabelIndex()
    codes = index.factorize(labels)
    ranks = rank_labels(index.get_labels())[codes]
    _, first_rows, sorted_codes = np.unique(ranks, return_index=True, return_inverse=True)
    return labels.take(first_rows).unpack_strings(), sorted_codes


def to_pandas(columns: Columns, types: Mapping[Any, InputDtype] = _NO_TYPES) -> pd.DataFrame:
    """Build a frame. Here and below, `types` restores the input types of label columns."""
    arrays = (build_pandas_column(labels, types.get(name)) for name, labels in columns.items())
    frame = import_optional("pandas", None).DataFrame(dict(enumerate(arrays)), copy=False)
    frame.columns = _get_pandas_index(*columns).copy()
    return frame


@functools.lru_cache(maxsize=32, typed=True)
def _get_pandas_index(*names: Hashable) -> pd.Index:
    """Cached, because creating a string index is a quarter of the time of a small frame."""
    return import_optional("pandas", None).Index(names, tupleize_cols=False)


def to_arrow(columns: Columns, types: Mapping[Any, InputDtype] = _NO_TYPES) -> pa.Table:
    return import_optional("pyarrow", "tables").table(
        {name: _build_arrow_column(labels, types.get(name)) for name, labels in columns.items()}
    )


def to_polars(columns: Columns, types: Mapping[Any, InputDtype] = _NO_TYPES) -> pl.DataFrame:
    """Use no Polars expression: those run on its thread pool, which hangs in a forked child."""
    series = []
    for name, labels in columns.items():
        if labels.values.strides == (0,) and labels.values.size >= _MIN_VECTORIZED_LABELS:
            first = _build_polars_column(labels.take([0]), types.get(name))
            series.append(first.new_from_index(0, labels.values.size).alias(name))
        else:
            series.append(_build_polars_column(labels, types.get(name)).alias(name))
    return import_optional("polars", "tables").DataFrame(series)


CONVERTERS = {"pandas": to_pandas, "pyarrow": to_arrow, "polars": to_polars}


def build_pandas_column(
    labels: Labels, dtype: InputDtype | None = None
) -> NDArray[Any] | pd.api.extensions.ExtensionArray | pd.Series:
    is_plain = dtype is None and labels.nulls is None and labels.order is None
    if is_plain and labels.values.dtype.kind in "if":
        return labels.values if labels.values.flags.writeable else labels.values.copy()
    if is_plain and labels.values.size <= _MAX_CACHED_NAMES:
        names = labels.values.tolist()
        if set(map(type, names)) == {str}:  # such as the model names of a small table
            return _get_pandas_index(*names).array.copy()
    pandas = import_optional("pandas", None)
    if isinstance(dtype, pandas.ArrowDtype):
        return pandas.arrays.ArrowExtensionArray(_build_arrow_column(labels, dtype.pyarrow_dtype))
    if (
        isinstance(dtype, pandas.StringDtype | None)
        and (text := _convert_packed_strings(labels)) is not None
    ):
        dtype = dtype or pandas.Series([""]).dtype
        if getattr(dtype, "storage", "") == "pyarrow":
            return dtype.__from_arrow__(text)
        dtype = dtype if isinstance(dtype, pandas.StringDtype) else None
    labels = labels.unpack_strings()
    if labels.order is not None and dtype is None:
        categories = build_pandas_column(labels.order.unpack_strings())
        return pandas.Categorical.from_codes(_get_category_codes(labels), categories, ordered=True)
    values = labels.values
    array = labels._replace(zone=None).to_array()
    if labels.zone is not None:
        array = pandas.DatetimeIndex(array, tz="UTC").tz_convert(get_zone(labels.zone)).array
    elif array.dtype != values.dtype:  # integers or booleans beside a null
        array = pandas.array(values)
        array[labels.nulls] = pandas.NA
    elif get_library_name(labels.example) == "pandas":  # periods and intervals
        array = pandas.array(array)
    if dtype is None or (isinstance(dtype, np.dtype) and dtype.kind != "O"):
        return np.require(array, requirements="W") if isinstance(array, np.ndarray) else array
    if isinstance(dtype, np.dtype):
        if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "ns":
            # NumPy would convert nanoseconds to Python integers.
            return pandas.Series(pandas.Series(array), dtype=dtype)
        return pandas.Series(array.astype(object), dtype=dtype)
    return pandas.Series(array).astype(dtype).array


def _build_arrow_column(labels: Labels, dtype: pa.DataType | None = None) -> pa.Array:
    arrow = import_optional("pyarrow", "tables")
    if dtype is None and labels.order is not None and labels.order.is_text:
        dtype = arrow.dictionary("int32", "string", ordered=True)
    if dtype is not None and arrow.types.is_dictionary(dtype):
        index = LabelIndex()
        if labels.order is not None:
            index.factorize(labels.order)
        codes = index.factorize(labels)
        dictionary = _build_arrow_column(
            index.get_labels().unpack_strings().take(np.s_[1:])._replace(order=None),
            dtype.value_type,
        )
        max_index = np.iinfo(dtype.index_type.to_pandas_dtype()).max
        index_type = dtype.index_type if len(dictionary) <= max_index else "int32"
        indices = arrow.array(codes - 1, mask=codes == 0).cast(index_type)
        return arrow.DictionaryArray.from_arrays(indices, dictionary, ordered=dtype.ordered)
    needs_cast = dtype is not None and not arrow.types.is_run_end_encoded(dtype)
    if (text := _convert_packed_strings(labels)) is not None:
        return text.cast(dtype if needs_cast else "string")
    labels = labels.unpack_strings()
    example = labels.example
    if example is None:
        return arrow.nulls(len(labels.values), dtype)
    if get_library_name(example) == "pandas" and labels.zone is None:
        return arrow.array(build_pandas_column(labels._replace(order=None)))
    if isinstance(example, uuid.UUID):
        items = [None if label is None else label.bytes for label in labels.to_array()]
        return arrow.ExtensionArray.from_storage(arrow.uuid(), arrow.array(items, arrow.binary(16)))
    values = _cast_to_arrow_unit(labels.values)
    array = arrow.array(labels.to_array() if values.dtype == object else values, mask=labels.nulls)
    if labels.zone is not None:
        array = array.cast(arrow.timestamp(array.type.unit, labels.zone))
    return array.cast(dtype) if needs_cast else array


def _build_polars_column(labels: Labels, dtype: InputDtype | None = None) -> pl.Series:
    polars = import_optional("polars", "tables")
    example = labels.example
    if get_library_name(dtype) in ("pyarrow", "pandas"):  # pandas has Arrow types of its own
        dtype = _get_polars_dtype(dtype, labels)
    if dtype != polars.Object and (text := _convert_packed_strings(labels)) is not None:
        return polars.Series(text).cast(dtype or polars.String)
    labels = labels.unpack_strings()
    if dtype == polars.Object:
        return polars.Series(labels.to_array().tolist(), dtype=dtype)
    if labels.values.dtype == object:
        # Polars has no type for periods, intervals, other calendars, UUIDs or very long decimals.
        is_unsupported = (
            get_library_name(example) in ("pandas", "cftime")
            or isinstance(example, uuid.UUID)
            or (isinstance(example, Decimal) and dtype == polars.String)
        )
        items = labels.to_plain() if is_unsupported else labels.to_array().tolist()
        series = polars.Series(
            items, dtype=polars.String if example is None else None, strict=False
        )
    else:
        series = polars.Series(_cast_to_arrow_unit(labels.values))
        if labels.nulls is not None and labels.nulls.any():
            series = series.scatter(np.flatnonzero(labels.nulls), None)
    if labels.zone is not None:
        # Polars has no time zone for an offset such as +05:30.
        is_supported_zone = labels.zone[0] not in "+-" or labels.zone.endswith(":00")
        zoned_dtype = polars.Datetime(
            series.dtype.time_unit, labels.zone if is_supported_zone else "UTC"
        )
        series = series.cast(polars.Int64).cast(zoned_dtype)
    if labels.order is not None and series.dtype == polars.String and dtype is None:
        dtype = polars.Enum([name for name in labels.order.to_plain() if name is not None])
    return series if dtype is None else series.cast(dtype)


def _convert_packed_strings(labels: Labels) -> pa.Array | None:
    """Convert many packed strings without creating Python objects, or return None."""
    values = labels.values
    nulls = labels.nulls
    is_plain = labels.order is None and is_installed("pyarrow")
    if values.dtype.kind != "S" or values.size < _MIN_VECTORIZED_LABELS or not is_plain:
        return None
    arrow = import_optional("pyarrow", "tables")
    if values.strides == (0,) and nulls is None and len(values) > _MIN_VECTORIZED_LABELS:
        head = _convert_packed_strings(labels.take(np.s_[:_MIN_VECTORIZED_LABELS]))
        return None if head is None else arrow.repeat(head[0], len(values))
    validity = None if nulls is None else arrow.py_buffer(np.packbits(~nulls, bitorder="little"))
    offsets, text, is_ascii = packed_strings.to_buffers(values)
    buffers = [validity, arrow.py_buffer(offsets), arrow.py_buffer(text.view("u1")[: offsets[-1]])]
    array = arrow.Array.from_buffers(arrow.large_string(), values.size, buffers)
    try:
        array.validate(full=not is_ascii)
    except arrow.ArrowInvalid:  # a Python string may hold a lone surrogate
        return None
    return array


def _get_polars_dtype(dtype: pa.DataType, labels: Labels) -> pl.DataType | None:
    """Return the Polars type for an Arrow `dtype`, or None if `labels` already determines it."""
    polars = import_optional("polars", "tables")
    types = import_optional("pyarrow", "tables").types
    if types.is_decimal(dtype):
        if dtype.precision > _MAX_POLARS_PRECISION:
            return polars.String
        return polars.Decimal(dtype.precision, dtype.scale)
    is_categorical = types.is_dictionary(dtype) and labels.is_text and labels.order is None
    return polars.Categorical if is_categorical else None


def _get_category_codes(labels: Labels) -> NDArray[np.integer]:
    """Return each label's index among its categories, or -1 for null."""
    assert labels.order is not None
    index = LabelIndex()
    index.factorize(labels.order)
    return index.factorize(labels) - 1


def _cast_to_arrow_unit(values: NDArray[Any]) -> NDArray[Any]:
    """Arrow and Polars support only some of NumPy's time units."""
    if values.dtype.kind in "Mm":
        unit = np.datetime_data(values.dtype)[0]
        if values.dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
            return values.astype("M8[D]")
        if unit not in ("ms", "us", "ns"):
            return values.astype(f"{values.dtype.kind}8[ms]")
    return values
