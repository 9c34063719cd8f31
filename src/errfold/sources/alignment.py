"""Validation of inputs that have their own labels, but are paired by position."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.errors import InputError
from errfold.grouping.rounding import are_comparable_numbers, are_equal_as_float32
from errfold.messages import Hint, Message
from errfold.runtime.libraries import get_library_name
from errfold.sources.named_arrays import find_most_dimensions, get_coordinates, has_dimension_names
from errfold.sources.units import get_shared_units

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from pandas import Index

_STORAGE_LIBRARIES = ("h5py", "netCDF4", "zarr")
_POSITIONAL_ADVICE = Hint(python=", or pass .to_numpy() to pair them by position")


def validate_alignment(
    truth: object, others: dict[str, Any], broadcast: dict[str, Any]
) -> dict[str, Any]:
    """Raise if the labels of the arguments differ. Return `broadcast`."""
    data = {"y_true": truth, **others}
    arguments = data | broadcast
    if any(get_library_name(value) in _STORAGE_LIBRARIES for value in arguments.values()):
        _validate_open_arrays(data, broadcast)
    if reference := find_most_dimensions(data):  # its grid pairs the other xarray objects, by name
        arguments = {
            name: value
            for name, value in arguments.items()
            if name == reference or not has_dimension_names(value)
        }
    if len(arguments) == 1:
        return broadcast
    _validate_column_order(arguments)
    first_labels: dict[int, tuple[str, Index]] = {}
    for name, value in arguments.items():
        for axis, labels in enumerate(_get_axis_labels(value)):
            if labels is None or (name in broadcast and axis and len(labels) == 1):
                continue
            first, expected = first_labels.setdefault(axis, (name, labels))
            validate_same_labels(first, expected, name, labels, axis)
    return broadcast


def _validate_open_arrays(data: dict[str, Any], broadcast: dict[str, Any]) -> None:
    """Open stored arrays are paired by position, but their metadata must not contradict that."""
    from errfold.formats.open_metadata import read_attribute, read_coordinate, read_dimension_names

    units = {}
    for name, value in data.items():
        array = getattr(value, "origin", value) if has_dimension_names(value) else value
        if get_library_name(array) in (*_STORAGE_LIBRARIES, "xarray"):
            units[name] = read_attribute(name, array, "units")
    get_shared_units(units)

    arguments = data | broadcast
    reference = find_most_dimensions(data)
    dimensions = {name: read_dimension_names(name, value) for name, value in arguments.items()}
    dimensions = {name: dims for name, dims in dimensions.items() if dims}
    if len(dimensions) + bool(reference) < 2:
        return
    labels = {}
    if reference:
        labels[reference] = dict(
            zip(data[reference].dims, _get_axis_labels(data[reference]), strict=True)
        )
    for name, dims in dimensions.items():
        labels[name] = {dim: read_coordinate(name, arguments[name], dim) for dim in dims}
    first, expected = next(iter(labels.items()))
    for name, actual in labels.items():
        if len(actual) != len(expected):
            continue  # the shapes are checked later
        for expected_dim, dim in zip(expected, actual, strict=True):
            if dim != expected_dim and dim in expected:
                raise InputError(
                    "{first:argument} has the dimensions {expected} but {name:argument} has "
                    "{actual}, and an open array is paired by position: use "
                    "errfold.open_array(path, name)",
                    first=first,
                    expected=tuple(expected),
                    name=name,
                    actual=tuple(actual),
                )
            index, expected_index = actual[dim], expected[expected_dim]
            if index is None or expected_index is None or len(index) != len(expected_index):
                continue
            if len(index) > 1 or not {first, name} & broadcast.keys():
                validate_same_labels(first, expected_index, name, index, dim)


def validate_same_labels(
    first: str, expected: Index, name: str, labels: Index, axis: int | str
) -> None:
    """Raise if two pandas indexes differ. `axis` is an axis number or a dimension name."""
    if labels is expected or _are_equal(labels, expected):
        return
    if isinstance(axis, str):
        if are_equal_as_float32(expected.values, labels.values):
            return
        where = f"along {axis!r}"
        advice = Message("align them first, with .sel, xarray.align or .interp")
        if _are_near(expected.values, labels.values):  # aligning would drop all that differ
            advice = Message(
                "they differ only slightly, so if they mean the same, give one the other's "
                "labels{example}",
                example=Hint(python=f", as in b.assign_coords({{{axis!r}: a[{axis!r}]}})"),
            )
        if labels.dtype != expected.dtype:
            advice = Message(
                "{advice} (their types are {expected} and {actual})",
                advice=advice,
                expected=expected.dtype,
                actual=labels.dtype,
            )
    else:
        where = f"on axis {axis}"
        advice = Message("align them{alternative}", alternative=_POSITIONAL_ADVICE)
    raise InputError(
        "{first:argument} and {name:argument} have different labels, or another order, "
        "{where}{difference}: {advice}",
        first=first,
        name=name,
        where=where,
        difference=_describe_first_difference(expected, labels),
        advice=advice,
    )


def _are_near(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether the labels differ by less than 1% of the smallest step between them."""
    if not are_comparable_numbers(first, second):
        return False
    first = first.astype(float)
    with np.errstate(all="ignore"):
        steps = abs(np.diff(first)) if len(first) > 1 else abs(first) / 100
        return bool(abs(first - second).max() < steps.min() / 100)


def _are_equal(first: Index, second: Index) -> bool:
    if first.equals(second):
        return True
    with contextlib.suppress(TypeError, ValueError):  # of other lengths, or not comparable
        return bool((first == second).all())  # such as the same instants in two zones
    return False


def _validate_column_order(arguments: dict[str, Any]) -> None:
    """Frames may name their columns differently, but a shared name must have the same index."""
    first_indices: dict[object, tuple[str, int]] = {}
    for name, frame in arguments.items():
        library = get_library_name(frame)
        if library not in ("pandas", "polars", "pyarrow", "dask") or not _is_frame(frame):
            continue
        columns = frame.column_names if library == "pyarrow" else frame.columns
        indices = {column: index for index, column in enumerate(columns)}
        for column, index in indices.items():
            first, expected = first_indices.setdefault(column, (name, index))
            if index != expected and len(columns) > 1:
                raise InputError(
                    "{first:argument} and {name:argument} have different labels, or another order, "
                    "on axis 1 ({column!r} is column {expected} against {index}): align "
                    "them{alternative}",
                    first=first,
                    name=name,
                    column=column,
                    expected=expected,
                    index=index,
                    alternative=_POSITIONAL_ADVICE,
                )


def _is_frame(value: object) -> bool:
    return (
        hasattr(type(value), "columns")
        and hasattr(type(value), "shape")
        and getattr(value, "ndim", 2) == 2
    )


def _get_axis_labels(value: Any) -> list[Index | None]:
    if has_dimension_names(value):
        # After `.sel(time=forecast.valid_time)`, the coordinate `time` has two dimensions.
        coords = {key: var for key, var in get_coordinates(value).items() if var.dims == (key,)}
        return [coords[dim].to_index() if dim in coords else None for dim in value.dims]
    return list(getattr(value, "axes", ())) if get_library_name(value) == "pandas" else []


def _describe_first_difference(first: Index, second: Index) -> str:
    if len(first) != len(second):
        return f" ({len(first):,} against {len(second):,} labels)"
    for first_label, second_label in zip(first, second, strict=True):
        if repr(first_label) != repr(second_label):
            return f" ({first_label!r} against {second_label!r})"
    return ""
