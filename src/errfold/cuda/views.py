"""Zero-copy views of GPU arrays, through DLPack or the CUDA array interface."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from errfold.errors import InputError
from errfold.runtime.libraries import import_optional
from errfold.runtime.regions import Region, Shape

if TYPE_CHECKING:
    from cuda.core.utils import StridedMemoryView

MOVE_TO_HOST = "move it to the host with .cpu() (PyTorch), .get() (CuPy) or jax.device_get (JAX)"
DEFAULT_STREAM = 1  # the same handle in CUDA and in both protocols
CONSTANT = "constant"  # the kind of a scalar from the host

_SUPPORTED_DTYPES = (
    "float16 bfloat16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32".split()
)


class View(NamedTuple):
    """An operand, with a stride for each axis of its batch: 0 where it is broadcast."""

    source: int | float  # the address of the first item, or a constant's value
    kind: str  # the name of its dtype, or CONSTANT
    strides: Shape  # in items
    dtype: np.dtype[Any] = np.dtype(np.float64)
    owner: object = None  # keeps the memory alive

    def slice_region(self, region: Region) -> View:
        offset = sum(
            bounds.start * stride for bounds, stride in zip(region, self.strides, strict=True)
        )
        return self._replace(source=self.source + offset * self.dtype.itemsize) if offset else self


def create_view(name: str, array: object, shape: Shape) -> View:
    """Borrow an array's memory. The default stream will wait for work on the producer's stream.

    `shape` is the array's shape, possibly with trailing axes of length 1 added.
    """
    view = _get_view_factory()(array, DEFAULT_STREAM)
    kind, strides = _resolve_layout(name, view.dtype, view.shape, view.strides, shape)
    return View(view.ptr, kind, strides, view.dtype, view)


def get_contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


@functools.lru_cache(maxsize=256)
def _resolve_layout(
    name: str, dtype: np.dtype[Any], array_shape: Shape, strides: Shape | None, shape: Shape
) -> tuple[str, Shape]:
    """Return the kind of an array, and its stride along each axis of `shape`."""
    if dtype.name not in _SUPPORTED_DTYPES:
        raise InputError(
            "{name:argument} has dtype {dtype}, but on a GPU it must be one of {supported}",
            name=name,
            dtype=str(dtype),
            supported=", ".join(_SUPPORTED_DTYPES),
        )
    padded_strides = (*(strides or get_contiguous_strides(array_shape)), *[0] * len(shape))
    # CuPy exports a negative stride as if its size in bytes were unsigned.
    return dtype.name, tuple(
        ctypes.c_int64(stride * dtype.itemsize).value // dtype.itemsize if size > 1 else 0
        for stride, size in zip(padded_strides, shape, strict=False)
    )


@functools.cache
def _get_view_factory() -> Callable[[object, int], StridedMemoryView]:
    return import_optional("cuda.core.utils", "cuda").StridedMemoryView.from_any_interface


def get_memory_order(strides: Sequence[Shape]) -> Shape:
    """Return the axes by decreasing stride, in the operand with the fewest broadcast axes."""
    reference = min(strides, key=lambda operand_strides: operand_strides.count(0))
    return tuple(
        sorted(range(len(reference)), key=lambda axis: -(abs(reference[axis]) or math.inf))
    )


def collapse_axes(shape: Shape, strides: list[Shape], axes: Shape) -> tuple[Shape, list[Shape]]:
    """Return the lengths of `axes`, and each operand's strides along them.

    Adjacent axes are merged where all operands' strides allow it: each axis costs a division.
    """
    runs: list[list[int]] = []
    for axis in (axis for axis in axes if shape[axis] > 1):
        if runs and all(
            operand[runs[-1][-1]] == operand[axis] * shape[axis] for operand in strides
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if not runs:
        return (1,), [(0,)] * len(strides)
    lengths = tuple(math.prod(shape[axis] for axis in run) for run in runs)
    return lengths, [tuple(operand[run[-1]] for run in runs) for operand in strides]
