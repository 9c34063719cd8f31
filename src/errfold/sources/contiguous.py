"""Detects input that a single kernel call can read in place, or after a small copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.loading import is_loadable
from errfold.runtime.buffers import get_scratch_buffer
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import get_full_region
from errfold.sources.array_likes import convert_sequence
from errfold.sources.arrays import open_column
from errfold.sources.missing_values import unmask_prediction
from errfold.sources.segmented_column import get_segmented_columns
from errfold.sources.shapes import broadcasts_to, is_column_and_vector, is_read_in_place

_IN_MEMORY_LIBRARIES = ("numpy", "pandas", "polars", "pyarrow", "torch")
_PREDICTION, _WEIGHTS, _MASK = 1, 2, 3  # indices of the operands, after the truth


def get_contiguous_operands(
    truth: object, prediction: object, weights: object, weights_name: str, allows_vectors: bool
) -> list[Any] | None:
    """Return truth, prediction, weights and mask in C order and of one shape, if they are small.

    With `allows_vectors`, they may also be long vectors, strided vectors or `SegmentedColumn`s.
    None selects the general path, which also raises the errors for invalid input.
    """
    first: Any = truth if type(truth) is np.ndarray else _open_operand("y_true", truth)
    if first is None or not (shape := first.shape):
        return None
    arrays: list[Any] = [
        first,
        prediction if type(prediction) is np.ndarray else _open_operand("y_pred", prediction),
    ]
    if weights is not None:
        arrays.append(_open_operand(weights_name, weights))
    size = shape[0] if type(first) is LazyArray else first.size
    if not 0 < size <= OPTIONS.max_fast_path_copy:
        are_vectors = allows_vectors and all(_is_dense_vector(array, shape) for array in arrays)
        if not (are_vectors and 0 < size <= OPTIONS.max_fast_path_vector):
            return None
    operands: list[Any] = [None] * 4
    for index, array in enumerate(arrays):
        if type(array) is LazyArray:
            if array.shape != shape or any(other is None for other in arrays):
                return None
            allows_segments = allows_vectors and weights_name == "sample_weight"
            if allows_segments and (columns := get_segmented_columns(arrays, weights is not None)):
                operands[: len(columns)] = columns
                break
            array = array[get_full_region(shape)]
        if array is None or not is_loadable(array.dtype):
            return None
        if array.shape != shape:
            if type(array) is not np.ndarray:
                return None
            if not _can_broadcast(array.shape, shape, index == _WEIGHTS):
                return None
            array = array.reshape(shape) if array.size == size else np.broadcast_to(array, shape)
        if type(array) is not np.ndarray:  # a masked array
            if index == _PREDICTION:
                array = unmask_prediction("y_pred", array, operands[_MASK])
                if not is_loadable(array.dtype):
                    return None
            else:
                mask = np.ma.getmaskarray(array)
                if operands[_MASK] is not None:
                    mask = mask | operands[_MASK]
                operands[_MASK] = np.ascontiguousarray(mask)
                array = np.asarray(array)
        if size <= OPTIONS.max_unbuffered_pairs:
            array = np.ascontiguousarray(array)
        elif not array.flags.c_contiguous:
            allows_strides = index != _WEIGHTS and allows_vectors and array.ndim == 1
            if not (allows_strides and is_read_in_place(array)):
                buffer = get_scratch_buffer(index, shape, array.dtype)
                buffer[...] = array
                array = buffer
        operands[index] = array
    if get_library_name(truth) == "pandas" or (
        weights is not None and get_library_name(weights) == "pandas"
    ):
        from errfold.sources.alignment import validate_alignment

        validate_alignment(truth, {"y_pred": prediction}, {weights_name: weights})
    return operands


def _is_dense_vector(value: object, shape: tuple[int, ...]) -> bool:
    return type(value) is np.ndarray and value.shape == shape and value.strides == (value.itemsize,)


def _open_operand(name: str, value: object) -> NDArray[Any] | LazyArray | None:
    """Return a plain or masked array or a `LazyArray` vector, or None if that would be slow."""
    if type(value) is list or type(value) is tuple:
        if len(value) <= OPTIONS.max_short_list_items and {*map(type, value)} == {float}:
            return np.array(value)
        if _estimate_size(value) > OPTIONS.max_fast_path_copy:
            return None
        return convert_sequence(name, value)
    if get_library_name(value) not in _IN_MEMORY_LIBRARIES and not isinstance(value, float | int):
        return None
    source = open_column(name, value)
    is_vector = type(source) is LazyArray and len(source.shape) == 1
    return source if is_vector or isinstance(source, np.ndarray) else None


def _estimate_size(items: Sequence[object]) -> int:
    """Estimate the element count from the first item, to avoid converting a large list twice."""
    first = items[0] if items else 0
    if isinstance(first, list | tuple):
        return len(items) * _estimate_size(first)
    return len(items) * math.prod(getattr(first, "shape", ()))


def _can_broadcast(shape: tuple[int, ...], target_shape: tuple[int, ...], is_weight: bool) -> bool:
    if is_weight and len(shape) == len(target_shape):
        return broadcasts_to(shape, target_shape)
    return not shape or is_column_and_vector(shape, target_shape)
