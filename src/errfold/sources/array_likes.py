"""Conversion of lists and array-likes to NumPy arrays, without loss of masks or precision."""

import contextlib
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.runtime.libraries import get_library_name
from errfold.runtime.options import OPTIONS
from errfold.sources.numbers import MAX_EXACT_INTEGER, may_have_rounded

_PLAIN_TYPES = (np.ndarray, np.memmap, float, int, np.float64)
_MAX_UNCHECKED_ITEMS = 1 << 10
_MAX_EXACT_SQUARE = float(MAX_EXACT_INTEGER**2)


def convert_array_like(name: str, value: Any) -> NDArray[Any]:
    """Return a plain or masked array. `np.asarray` alone would drop a mask or a unit."""
    if type(value) in _PLAIN_TYPES:
        return np.asarray(value)
    if get_library_name(value) == "torch":  # an item of a list, which NumPy cannot always convert
        is_narrow_float = value.is_floating_point() and value.itemsize < 4
        return np.asarray((value.float() if is_narrow_float else value).numpy(force=True))
    reject_quantity(name, value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.MaskedArray(np.asarray(value), np.ma.getmask(value))
    type_name = type(value).__name__
    if hasattr(value, "todense"):
        raise InputError(
            "{name:argument} is a sparse {type_name}: make it dense, as with .toarray()",
            name=name,
            type_name=type_name,
        )
    if hasattr(value, "keys") and not hasattr(value, "shape"):
        raise InputError(
            "{name:argument} is a {type_name}, which holds arrays by name: pass one of them",
            name=name,
            type_name=type_name,
        )
    array = np.asanyarray(value)
    mask = getattr(value, "mask", np.ma.getmask(array))
    array = np.asarray(array)
    if array.dtype == object and not array.shape and hasattr(value, "__iter__"):
        raise InputError(
            "{name:argument} is a {type_name}, which is not an array: make a list of it",
            name=name,
            type_name=type_name,
        )
    if isinstance(mask, np.ndarray | np.bool_ | bool) and (np.ndim(mask) or mask):
        return np.ma.MaskedArray(array, np.broadcast_to(mask, array.shape))
    return array


def reject_quantity(name: str, value: object) -> None:
    """Raise for a quantity of astropy, pint or unyt: chunks or arguments could differ in unit."""
    for attribute in ("unit", "units"):
        unit = getattr(value, attribute, None)
        if not isinstance(unit, str | None) and str(unit) not in ("", "dimensionless"):
            raise InputError(
                "{name:argument} has the unit {unit}, which would be ignored: convert all the "
                "arguments to plain numbers in one unit, as with .to_value(unit) or .m_as(unit)",
                name=name,
                unit=f"{unit}",
            )


def convert_sequence(name: str, items: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    """Convert nested lists of numbers."""
    if contains_arrays(items):
        return _stack_rows(name, [_convert_row(name, item) for item in items])
    if len(items) <= OPTIONS.min_packed_list_items or (array := _pack_floats(items)) is None:
        array = _convert_with_numpy(name, items)
    # The dot product is a fast prefilter for `may_have_rounded`.
    if array.dtype == float and not np.vdot(array, array) < _MAX_EXACT_SQUARE:
        return np.array(items, object) if may_have_rounded(array) else array
    return array


def _convert_with_numpy(name: str, items: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    try:
        # NumPy would make every item as wide as the longest text among them.
        return np.asarray(items, object if _has_text(items) else None)
    except (ValueError, TypeError, RuntimeError) as error:
        if _contains_tensors(items):  # scalars that require gradients, are on a GPU or are bfloat16
            return _stack_rows(name, [_convert_row(name, item) for item in items])
        for item in items:
            reject_quantity(name, item)
        raise _create_ragged_error(name, error) from None


def _contains_tensors(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_contains_tensors, value))
    return get_library_name(value) == "torch"


def _pack_floats(items: list[Any] | tuple[Any, ...]) -> NDArray[np.float64] | None:
    """Convert a long list of Python's own numbers, faster than NumPy does."""
    if type(items[0]) is float:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            if type(sum(items)) is float:  # any other item would raise, or change the sum's type
                array = np.empty(len(items))
                for start in range(0, len(items), OPTIONS.packed_list_batch_items):
                    part = items[start : start + OPTIONS.packed_list_batch_items]
                    struct.pack_into(f"{len(part)}d", array.data, 8 * start, *part)
                return array
    return None


def contains_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether nested lists contain array-likes, whose masks and units NumPy would drop."""
    if not items or type(items[0]) in (float, int) or not _is_row(items[0]):
        return False
    if set(map(type, items)) - {list, tuple, np.ndarray}:
        return True
    is_deep = len(items[0]) and _is_row(items[0][0])
    return bool(is_deep) and any(
        contains_arrays(row) for row in items if isinstance(row, list | tuple)
    )


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _has_text(items: list[Any] | tuple[Any, ...]) -> bool:
    if len(items) <= _MAX_UNCHECKED_ITEMS or _is_row(items[0]):
        return False
    try:
        with np.errstate(all="ignore"):
            sum(items)  # several times faster than checking the types
    except (TypeError, OverflowError):
        return any(isinstance(item, str | bytes) for item in items)
    return False


def _convert_row(name: str, row: object) -> NDArray[Any]:
    if isinstance(row, list | tuple):
        return convert_sequence(name, row)
    return convert_array_like(name, row)


def _stack_rows(name: str, rows: list[NDArray[Any]]) -> NDArray[Any]:
    if len({row.dtype for row in rows}) > 1:  # a common type could round integers
        rows = [row.astype(object) for row in rows]
    try:
        return np.ma.stack(rows)
    except ValueError as error:
        raise _create_ragged_error(name, error) from None


def _create_ragged_error(name: str, cause: Exception) -> InputError:
    return InputError("{name:argument} is not rectangular: {cause}", name=name, cause=cause)
