"""CUDA code that loads items of any dtype and strides, and computes the sums of one pair."""

from __future__ import annotations

import functools
from math import inf, nan
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import cuda, from_dtype, types
from numba.cuda.np.numpy_support import carray

from errfold.cuda.cubins import KernelSource, device_function
from errfold.cuda.views import CONSTANT
from errfold.kernels.composition import build_pair_function, build_tuple_function
from errfold.kernels.spec import Program

if TYPE_CHECKING:
    from errfold.cuda.type_aliases import Layout, PairValues, Pointer, Sources
    from errfold.kernels.type_aliases import Centres, Dispatcher, Sums
    from errfold.runtime.regions import Shape

INDEX = types.int64
INT32_POINTER = types.CPointer(types.int32)
INT64_POINTER = types.CPointer(types.int64)
FLOAT64_POINTER = types.CPointer(types.float64)

_STORAGE_DTYPES = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}


def get_index_tuple_type(length: int) -> types.UniTuple:
    return types.UniTuple(INDEX, length)


def get_source_type(kind: str) -> types.Type:
    """Return the Numba type of `View.source` for a `View.kind`."""
    if kind == CONSTANT:
        return types.float64
    return types.CPointer(from_dtype(np.dtype(_STORAGE_DTYPES.get(kind, kind))))


@device_function
def compute_offset(index: np.int64, shape: Shape, strides: Shape) -> np.int64:
    """Convert a flat `index` in C order to an offset in items."""
    offset: int | np.int64 = 0
    for axis in range(len(shape) - 1, 0, -1):
        outer_index = np.int64(np.uint64(index) // np.uint64(shape[axis]))
        offset += (index - outer_index * shape[axis]) * strides[axis]
        index = outer_index
    return offset + index * strides[0]


@device_function
def atomic_increment(counters: Pointer[int], index: int) -> int:
    """Add 1 to `counters[index]`, and return its previous value."""
    return cuda.atomic.add(carray(counters, index + 1), index, 1)


@device_function
def _load_constant(source: float, offset: int) -> float:
    return source


@device_function
def _load_number(source: Pointer[float], offset: int) -> float:
    return np.float64(source[offset])


@device_function
def _load_int64(source: Pointer[int], offset: int) -> float:
    """As on the CPU, an integer that float64 would round loads as infinity."""
    item = source[offset]
    value = np.float64(item)
    return value if value < 2.0**63 and np.int64(value) == item else inf


@device_function
def _load_bfloat16(source: Pointer[int], offset: int) -> float:
    return np.float64(np.uint32(np.uint32(source[offset]) << 16).view(np.float32))


@device_function
def _load_float16(source: Pointer[int], offset: int) -> float:
    # Numba's float16 type would have to be linked with C++ code.
    bits = np.uint32(source[offset])
    magnitude = bits & 0x7FFF
    value = np.uint32(magnitude << 13).view(np.float32) * np.float32(2.0**112)
    value = value if magnitude < 0x7C00 else np.float32(inf if magnitude == 0x7C00 else nan)
    return np.float64(value if bits == magnitude else -value)


_LOADERS = {
    CONSTANT: _load_constant,
    "int64": _load_int64,
    "bfloat16": _load_bfloat16,
    "float16": _load_float16,
}


class Variant(NamedTuple):
    """Everything that determines the machine code of a kernel over pairs."""

    program: Program
    omissions: tuple[bool, bool]
    # The kinds of the truth, the prediction, any weights, the other operands, and then the other
    # models, whose missing values are omitted for this one too.
    kinds: tuple[str, ...]
    is_weighted: bool
    other_model_count: int
    ndims: tuple[int, int]  # of the groups, and of a group's pairs
    is_contiguous: bool = False  # a group's pairs are contiguous in every operand

    @property
    def leading_types(self) -> tuple[types.Type, ...]:
        """The Numba types of `sources`, `layout` and `parameters`, which has one padding item."""
        sources = types.Tuple([*map(get_source_type, self.kinds)])
        layout = []
        for ndim in self.ndims:
            shape = get_index_tuple_type(ndim)
            layout += [shape, types.UniTuple(shape, len(self.kinds))]
        parameters = types.UniTuple(types.float64, self.program.parameter_count + 1)
        return sources, types.Tuple(layout), parameters


class PairSteps(NamedTuple):
    compute_starts: Dispatcher  # (layout, group) -> each operand's offset at the group's first pair
    load_values: Dispatcher  # (sources, layout, starts, index) -> the values of one of its pairs
    compute_sums: Dispatcher  # (values, parameters, centres, position, remaining) -> a pair's sums


@device_function
def _select(condition: bool, if_true: Sums, if_false: Sums) -> Sums:
    return if_true if condition else if_false


@functools.cache
def build_pair_steps(variant: Variant) -> PairSteps:
    names = {"compute_offset": compute_offset}
    starts = []
    loads = []
    for operand, kind in enumerate(variant.kinds):
        names[f"load_{operand}"] = _LOADERS.get(kind, _load_number)
        starts.append(f"compute_offset(group, layout[0], layout[1][{operand}])")
        strided_offset = f"compute_offset(index, layout[2], layout[3][{operand}])"
        offset = "index" if variant.is_contiguous else strided_offset
        loads.append(f"load_{operand}(sources[{operand}], starts[{operand}] + {offset})")
    is_weighted = variant.is_weighted
    compute_pair_sums = build_pair_function(
        variant.program, variant.omissions, is_weighted, device_function, _select
    )
    operand_count = len(variant.kinds)
    first_other = 3 if is_weighted else 2
    first_model = operand_count - variant.other_model_count

    def compute_sums(
        values: PairValues,
        parameters: tuple[float, ...],
        centres: Centres,
        position: float,
        remaining: float,
    ) -> Sums:
        y = values[0]
        p = values[1]
        weight = values[first_other - 1] if is_weighted else 1.0
        for model in range(first_model, operand_count):
            if values[model] != values[model] and abs(p) != inf:  # infinity must still raise
                p = values[model]
        others = values[first_other:first_model]
        return compute_pair_sums(
            y, p, weight, False, others, parameters, centres, position, remaining
        )

    return PairSteps(
        device_function(build_tuple_function("layout, group", starts, names)),
        device_function(build_tuple_function("sources, layout, starts, index", loads, names)),
        device_function(compute_sums),
    )


@functools.cache
def get_search_kernel(variant: Variant) -> KernelSource:
    """Return a kernel that lists, unordered, the indices in a range that a counter slot counts.

    `matches[0]` is their total number, and up to `capacity` indices follow it.
    """
    compute_starts, load_values, compute_sums = build_pair_steps(variant)
    centres = (0.0,) * len(variant.program.slots.variables)

    def search_pairs(
        sources: Sources,
        layout: Layout,
        parameters: tuple[float, ...],
        search: tuple[int, int, int, int],
        matches: Pointer[int],
    ) -> None:
        slot, start, stop, capacity = search
        starts = compute_starts(layout, 0)
        for index in range(start + cuda.grid(1), stop, cuda.gridsize(1)):
            values = load_values(sources, layout, starts, index)
            if compute_sums(values, parameters, centres, 0.0, 0.0)[slot] > 0.0:
                match_index = atomic_increment(matches, 0)
                if match_index < capacity:
                    matches[match_index + 1] = index

    argument_types = (*variant.leading_types, get_index_tuple_type(4), INT64_POINTER)
    return KernelSource(search_pairs, argument_types, variant)


@functools.cache
def get_copy_kernel(item_size: int, ndim: int) -> KernelSource:
    """Return a kernel that copies a strided array to a contiguous one in C order."""

    def copy_items(
        source: Pointer[int], shape: Shape, strides: Shape, size: int, target: Pointer[int]
    ) -> None:
        for index in range(cuda.grid(1), size, cuda.gridsize(1)):
            target[index] = source[compute_offset(index, shape, strides)]

    pointer_type = get_source_type(f"uint{8 * item_size}")
    shape_type = get_index_tuple_type(ndim)
    return KernelSource(copy_items, (pointer_type, shape_type, shape_type, INDEX, pointer_type))
