"""Reading labels of every kind, without making a Python object for each row."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping import packed_strings
from errfold.grouping.index import AnyLabels, EncodedLabels, KeyedLabels, decode_labels
from errfold.grouping.objects import (
    convert_objects_to_labels,
    create_label_type_error,
    factorize_objects,
)
from errfold.grouping.values import Labels, get_zone_name, to_object_array
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name, import_optional, is_installed
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, get_full_region
from errfold.sources.array_likes import contains_arrays, convert_sequence
from errfold.sources.arrays import open_column
from errfold.sources.arrow_labels import read_arrow_labels
from errfold.sources.frame_columns import get_arrow_backing, open_polars

if TYPE_CHECKING:
    import polars as pl
    from pandas.api.extensions import ExtensionArray


def open_label_column(name: str, value: Any) -> Any:
    """Return what `open_column` would, or a `LazyArray` column that reads as `AnyLabels`."""
    library = get_library_name(value)
    if isinstance(value, Labels):
        return LazyArray(value.values.shape, lambda region: value.take(region[0]), thread_safe=True)
    if isinstance(value, EncodedLabels):
        return LazyArray(
            value.codes.shape,
            lambda region: value.take(region[0]).to_keyed_labels(),
            thread_safe=True,
        )
    if type(value) in (list, tuple):
        return _convert_label_sequence(name, value)
    if library in ("pandas", "polars", "pyarrow") and len(getattr(value, "shape", ())) == 2:
        if value.shape[1] != 1:
            raise InputError(
                "{name:argument} takes one column of labels, or a mapping from name to column",
                name=name,
            )
        if library == "pandas":
            value = value.iloc[:, 0]
        else:
            value = value.to_series() if library == "polars" else value.column(0)
    if library == "pandas" and getattr(value, "ndim", 0) == 1:
        array = value.to_numpy() if isinstance(value.dtype, np.dtype) else value
        if isinstance(array, np.ndarray):
            return array
        array = getattr(array, "array", array)
        if (arrow := get_arrow_backing(array)) is not None:
            return open_label_column(name, arrow)
        return LazyArray(array.shape, lambda region: _read_pandas_labels(name, array[region[0]]))
    if library == "polars" and hasattr(value, "dtype"):
        return _open_polars_labels(name, value)
    if library == "pyarrow" and hasattr(value, "null_count"):
        return LazyArray(
            (len(value),),
            lambda region: read_arrow_labels(name, value[region[0]]),
            thread_safe=True,
        )
    return open_column(name, value)


def read_labels(name: str, value: object) -> AnyLabels:
    """Read a whole column of labels."""
    source = open_label_column(name, value)
    if not source.shape[0]:
        return Labels(np.zeros(0, np.int64))
    labels = source[get_full_region(source.shape)]
    return read_array_labels(name, labels) if isinstance(labels, np.ndarray) else labels


def read_array_labels(name: str, array: NDArray[Any]) -> AnyLabels:
    """Read a vector of labels."""
    nulls = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    array = np.asarray(array)
    kind = array.dtype.kind
    size = array.dtype.itemsize
    if kind in "biufMm":
        return Labels(array, nulls)
    if kind not in "OUST":
        raise create_label_type_error(name, str(array[0]))

    def take_labels(rows: NDArray[Any]) -> Labels:
        items = array[rows].tolist()
        if kind == "S":  # how HDF5 and netCDF give their strings
            items = [item.decode(errors="surrogateescape") for item in items]
        return convert_objects_to_labels(name, items)

    if kind in "US" and size <= packed_strings.MAX_PACKED_LENGTH:
        word_count = packed_strings.get_word_count(size)
        padded = np.ascontiguousarray(array, f"{kind}{word_count * (2 if kind == 'U' else 8)}")
        return KeyedLabels(
            padded.view(np.int64).reshape(-1, word_count), padded.dtype.str, take_labels, nulls
        )
    try:
        keys = factorize_objects(array)
    except TypeError:  # not hashable
        return take_labels(np.arange(len(array)))
    return KeyedLabels(keys[:, None], None, take_labels, nulls)


def _convert_label_sequence(name: str, items: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    """NumPy's own choice of type would turn numbers into text, or pad all text to the longest."""
    if contains_arrays(items):
        return convert_sequence(name, items)
    objects = np.array(items, object)
    if objects.size and isinstance(objects.flat[0], int | np.number):
        kind, *others = set(map(type, objects.flat))
        if not others and (typed := np.asarray(items)).dtype.kind in np.dtype(kind).kind + "u":
            return typed
    return objects


def _read_pandas_labels(name: str, array: ExtensionArray) -> AnyLabels:
    if getattr(array, "tz", None):
        return Labels(np.asarray(array.tz_convert(None)), zone=get_zone_name(array.tz))
    is_null = np.asarray(array.isna())
    nulls = is_null if is_null.any() else None
    if hasattr(array, "categories"):
        categories = array.categories
        return KeyedLabels(
            array.codes[:, None],
            id(categories),
            lambda rows: read_labels(name, categories.take(array.codes[rows])),
            nulls,
            (lambda: decode_labels(read_labels(name, categories))) if array.ordered else None,
        )
    if array.dtype.kind in "biuf":
        return Labels(array.to_numpy(array.dtype.type, na_value=0), nulls)
    if hasattr(array, "asi8") or hasattr(array, "left"):  # periods and intervals
        keys = array.factorize()[0][:, None]
        return KeyedLabels(keys, None, lambda rows: Labels(to_object_array([*array[rows]])), nulls)
    return read_array_labels(name, array.to_numpy(object))


def _open_polars_labels(name: str, series: Any) -> NDArray[Any] | LazyArray:
    polars = sys.modules["polars"]
    dtype = series.dtype
    lacks_arrow_type = "128" in str(dtype) or dtype == polars.Object
    if (
        dtype.is_integer()
        and series.n_chunks() == 1
        and not series.has_nulls()
        and not lacks_arrow_type
    ):
        return series.to_numpy()
    is_categorical = dtype in (polars.Categorical, polars.Enum)
    codes = (
        open_polars(name, series.to_physical())
        if is_categorical and not series.has_nulls()
        else None
    )
    order = (lambda: decode_labels(read_plain(dtype.categories))) if dtype == polars.Enum else None

    def read_plain(part: pl.Series) -> AnyLabels:
        if is_installed("pyarrow") and not lacks_arrow_type:
            if (
                dtype == polars.String
                and 1 < part.n_chunks() <= len(part) // OPTIONS.min_label_segment_rows
            ):
                # `to_arrow` would concatenate the segments, which copies 16 bytes for each row.
                return read_arrow_labels(
                    name, import_optional("pyarrow", "tables").chunked_array(part)
                )
            return read_arrow_labels(name, part.to_arrow(compat_level=polars.CompatLevel.newest()))
        if part.dtype.is_float() or part.dtype in (polars.Date, polars.Datetime, polars.Duration):
            return Labels(part.to_numpy(), zone=getattr(part.dtype, "time_zone", None))
        return read_array_labels(name, to_object_array(part.to_list()))

    def read(region: Region) -> AnyLabels:
        part = series.slice(region[0].start, region[0].stop - region[0].start)
        if not is_categorical:
            return read_plain(part)
        if codes is None:
            keys = part.to_physical().fill_null(0).to_numpy()
            nulls = part.is_null().to_numpy()
        else:
            keys, nulls = codes[region], None
        return KeyedLabels(
            keys[:, None],
            id(series),
            lambda rows: read_plain(
                series.gather(rows.astype(np.int64) + region[0].start).cast(str)
            ),
            nulls,
            order,
        )

    return LazyArray(series.shape, read, thread_safe=True)
