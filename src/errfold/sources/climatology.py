"""Looking a climatology up at the day of the year, the month and the hour of each valid time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from errfold.errors import InputError
from errfold.messages import Hint
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Region
from errfold.sources.arrays import is_on_device
from errfold.sources.gather import Array, Indices, gather
from errfold.sources.missing_values import fill_with_nan
from errfold.sources.named_arrays import NamedArray, get_coordinates
from errfold.sources.time_coordinates import (
    Coords,
    are_dates,
    find_time_key,
    find_valid_time,
    format_date,
)

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from pandas import Index
    from xarray import Variable

CLIMATOLOGY = "climatology"
_CALENDAR_FIELDS = ("dayofyear", "month", "hour")


def pair_by_calendar(
    climatology: NamedArray, forecast: NamedArray, data_coords: Coords
) -> NamedArray:
    """Replace the climatology's calendar dimensions by the dimensions of the valid time.

    `forecast` is the argument that has all the data's dimensions. Those are paired by name.
    """
    coords = get_coordinates(climatology)
    fields = [dim for dim in climatology.dims if dim in _CALENDAR_FIELDS]
    fields = [field for field in fields if field not in forecast.dims]
    scalar_fields = [key for key in _CALENDAR_FIELDS if key in coords and not coords[key].dims]
    if not fields and not scalar_fields:
        return climatology
    valid_time = _find_valid_time(data_coords)
    if valid_time is not None:
        for field in scalar_fields:  # a selection at one label serves only that label
            _find_calendar_indices(field, coords, valid_time)
    if not fields:
        return climatology
    if valid_time is None:
        raise InputError(
            "{climatology} has the dimensions {fields}, but {y_pred} has no coordinate of dates "
            "to match them to",
            fields=fields,
        )
    other_dims = [dim for dim in climatology.dims if dim not in fields]
    if shared_dims := [dim for dim in other_dims if dim in valid_time.dims]:
        raise InputError(
            "{climatology} has the dimension {dim!r}, along which the valid time varies too: "
            "select its valid times with .sel first",
            dim=shared_dims[0],
        )
    if is_on_device(climatology.data):
        raise InputError("{climatology} is on a GPU: select its valid times with .sel first")

    # The calendar dimensions become one leading axis, with a flat index for each valid time.
    valid_time = valid_time.transpose(*[dim for dim in forecast.dims if dim in valid_time.dims])
    source = climatology.broadcast_to_dims((*fields, *other_dims))
    indices = _find_calendar_indices(fields[0], coords, valid_time)
    for field in fields[1:]:
        field_indices = _find_calendar_indices(field, coords, valid_time)
        indices = np.where(indices < 0, -1, indices * source.shape[1] + field_indices)
        source = _merge_leading_axes(source)
    index_chunks = None
    if get_library_name(forecast.data) == "dask":
        index_chunks = [forecast.data.chunks[forecast.dims.index(dim)] for dim in valid_time.dims]
    values = gather(source, 0, indices, _fill_missing, index_chunks)
    coords = {key: value for key, value in coords.items() if {*value.dims}.isdisjoint(fields)}
    return NamedArray(values, (*valid_time.dims, *other_dims), climatology.origin, coords)


def _find_valid_time(coords: Coords) -> Variable | None:
    valid_time = find_valid_time("y_pred", coords, ())
    if valid_time is None:
        valid_time = coords.get(find_time_key(coords))
    return valid_time if valid_time is not None and are_dates(valid_time) else None


def _read_calendar_labels(field: Hashable, coords: Coords) -> Index:
    import pandas

    if field not in coords or not pandas.Index(labels := np.ravel(coords[field].values)).is_unique:
        raise InputError(
            "{climatology} needs a coordinate with distinct labels along {field!r}", field=field
        )
    if field == "hour" and labels.dtype.kind == "m":
        labels = labels / np.timedelta64(1, "h")
    if labels.dtype.kind not in "iuf":
        raise InputError(
            "{climatology} needs numeric labels of {field!r}, got the dtype {dtype}",
            field=field,
            dtype=labels.dtype,
        )
    if field != "hour" and (labels < 1).any():
        raise InputError(
            "{climatology} has {field}={label}, but {field} counts from 1: relabel the coordinate",
            field=field,
            label=np.nanmin(labels),
        )
    return pandas.Index(labels)


def _find_calendar_indices(field: str, coords: Coords, valid_time: Variable) -> Indices:
    """Return the index among the labels of `field` of each valid time, or -1 for NaT."""
    import xarray

    labels = _read_calendar_labels(field, coords)
    needed = np.ravel(getattr(xarray.DataArray(valid_time).dt, field).values)
    indices = labels.get_indexer(needed)
    is_absent = (indices < 0) & ~np.isnan(needed)
    if is_absent.any():
        first = is_absent.argmax()
        advice = f": to use it at all times, remove the coordinate with drop_vars({field!r})"
        raise InputError(
            "{climatology} lacks {field}={label}, which the valid time {date} needs{advice}",
            advice=Hint(python="" if coords[field].dims else advice),
            field=field,
            label=int(needed[first]),
            date=format_date(np.ravel(valid_time.values)[first]),
        )
    return np.reshape(indices, valid_time.shape)


def _merge_leading_axes(source: Array | LazyArray | DaskArray) -> Array | LazyArray | DaskArray:
    """Reshape the first two axes to one, without a copy of the array."""
    outer_length, inner_length, *other_lengths = source.shape
    shape = (outer_length * inner_length, *other_lengths)
    if isinstance(source, np.ndarray):
        if source.strides[0] == source.strides[1] * inner_length:
            return source.reshape(shape)
    elif not isinstance(source, LazyArray):
        return source.reshape(shape, merge_chunks=False)  # type: ignore[no-any-return]

    def read(region: Region) -> Array:
        start, stop = region[0].start, region[0].stop
        parts = []
        for outer in range(start // inner_length, -(-stop // inner_length)):
            offset = outer * inner_length
            inner = slice(max(start - offset, 0), min(stop - offset, inner_length))
            part = np.asanyarray(source[(slice(outer, outer + 1), inner, *region[1:])])[0]
            parts.append(part.copy())  # a reader may reuse its buffer
        is_masked = any(isinstance(part, np.ma.MaskedArray) for part in parts)
        return np.ma.concatenate(parts) if is_masked else np.concatenate(parts)

    chunks = getattr(source, "chunks", None)
    return LazyArray(shape, read, chunks=chunks and chunks[1:], thread_safe=True)


def _fill_missing(values: Array, is_missing: np.typing.NDArray[np.bool_]) -> Array:
    return fill_with_nan(CLIMATOLOGY, values, is_missing)
