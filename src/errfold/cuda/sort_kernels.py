"""A stable counting sort of pairs by their labels, so that sums do not depend on thread timing.

The pairs are split into partitions, and each partition has a counter for each code.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
from numba import cuda, int64, types

from errfold.cuda.cubins import THREADS_PER_BLOCK, KernelSource, device_function
from errfold.cuda.load_kernels import (
    INDEX,
    INT32_POINTER,
    INT64_POINTER,
    atomic_increment,
    compute_offset,
    get_index_tuple_type,
    get_source_type,
)
from errfold.kernels.composition import build_tuple_function

if TYPE_CHECKING:
    from errfold.cuda.type_aliases import LabelColumn, Pointer
    from errfold.runtime.regions import Shape

PAIRS_PER_BLOCK = 16 * THREADS_PER_BLOCK  # when counting; a partition's size is a multiple of it


@functools.cache
def get_min_max_kernel(kind: str, ndim: int) -> KernelSource:
    """Return a kernel whose block b writes the minimum and maximum of its items to row b."""

    def find_min_max(
        source: Pointer[int], shape: Shape, strides: Shape, size: int, rows: Pointer[np.int64]
    ) -> None:
        extremes = cuda.shared.array((2, THREADS_PER_BLOCK), np.int64)
        minimum = maximum = np.int64(source[0])
        for index in range(cuda.grid(1), size, cuda.gridsize(1)):
            item = np.int64(source[compute_offset(index, shape, strides)])
            minimum = min(minimum, item)
            maximum = max(maximum, item)
        extremes[0, cuda.threadIdx.x] = minimum
        extremes[1, cuda.threadIdx.x] = maximum
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            for thread in range(THREADS_PER_BLOCK):
                minimum = min(minimum, extremes[0, thread])
                maximum = max(maximum, extremes[1, thread])
            rows[2 * cuda.blockIdx.x] = minimum
            rows[2 * cuda.blockIdx.x + 1] = maximum

    shape_type = get_index_tuple_type(ndim)
    argument_types = get_source_type(kind), shape_type, shape_type, INDEX, INT64_POINTER
    return KernelSource(find_min_max, argument_types)


@functools.cache
def get_sort_kernels(kinds: tuple[str, ...], ndim: int) -> tuple[KernelSource, KernelSource]:
    """Return a kernel that counts each partition's codes, and one that scatters indices by code.

    A pair's code has one digit for each label column.
    """

    @device_function
    def append_digit(code: int, column: LabelColumn, shape: Shape, index: int) -> int:
        source, strides, minimum, radix = column
        digit = np.int64(source[compute_offset(index, shape, strides)]) - minimum
        # Clamped, since another stream may have changed the labels.
        return code * radix + max(min(digit, radix - 1), 0)  # type: ignore[operator]

    expression = "0"
    for column_index in range(len(kinds)):
        expression = f"append_digit({expression}, columns[{column_index}], shape, index)"
    compute_code = device_function(
        build_tuple_function("columns, shape, index", [expression], {"append_digit": append_digit})
    )

    def count_codes(
        columns: tuple[LabelColumn, ...],
        shape: Shape,
        sizes: tuple[int, int, int],
        counters: Pointer[int],
    ) -> None:
        size, partition_size, code_count = sizes
        start = int64(cuda.blockIdx.x) * PAIRS_PER_BLOCK
        first_counter = start // partition_size * code_count
        for index in range(
            start + cuda.threadIdx.x, min(start + PAIRS_PER_BLOCK, size), THREADS_PER_BLOCK
        ):
            atomic_increment(counters, first_counter + compute_code(columns, shape, index)[0])

    def scatter_indices(
        columns: tuple[LabelColumn, ...],
        shape: Shape,
        sizes: tuple[int, int, int],
        counters: Pointer[int],
        starts: Pointer[int],
        order: Pointer[int],
    ) -> None:
        size, partition_size, code_count = sizes
        block_codes = cuda.shared.array(THREADS_PER_BLOCK, np.int32)
        thread = int64(cuda.threadIdx.x)
        start = int64(cuda.blockIdx.x) * partition_size
        first_counter = int64(cuda.blockIdx.x) * code_count
        next_code = compute_code(columns, shape, min(start + thread, size - 1))[0]
        for first in range(start, min(start + partition_size, size), THREADS_PER_BLOCK):
            index = first + thread
            code = next_code
            next_code = compute_code(columns, shape, min(index + THREADS_PER_BLOCK, size - 1))[0]
            offset = starts[code] + counters[first_counter + code]
            block_codes[thread] = code
            cuda.syncthreads()
            rank = np.int32(0)  # the number of earlier threads with the same code
            code_int32 = np.int32(code)
            for other in range(THREADS_PER_BLOCK):
                precedes = (block_codes[other] == code_int32) & (other < cuda.threadIdx.x)
                rank = np.int32(rank + precedes)
            if index < size and offset + rank < size:
                order[offset + rank] = index
                atomic_increment(counters, first_counter + code)
            cuda.syncthreads()

    shape_type = get_index_tuple_type(ndim)
    column_types = [
        types.Tuple([get_source_type(kind), shape_type, INDEX, INDEX]) for kind in kinds
    ]
    common_types = types.Tuple(column_types), shape_type, get_index_tuple_type(3), INT32_POINTER
    return (
        KernelSource(count_codes, common_types),
        KernelSource(scatter_indices, (*common_types, INT32_POINTER, INT32_POINTER)),
    )


def _compute_prefix_sums(
    counters: Pointer[int], partition_count: int, totals: Pointer[int]
) -> None:
    """Block c replaces code c's counts by their exclusive prefix sums, and writes `totals[c]`."""
    thread_totals = cuda.shared.array(THREADS_PER_BLOCK, np.int32)
    thread = int64(cuda.threadIdx.x)
    code = int64(cuda.blockIdx.x)
    code_count = int64(cuda.gridDim.x)
    partitions_per_thread = (partition_count + THREADS_PER_BLOCK - 1) // THREADS_PER_BLOCK
    start = thread * partitions_per_thread
    stop = min((thread + 1) * partitions_per_thread, partition_count)
    total = 0
    for partition in range(start, stop):
        total += counters[partition * code_count + code]
    thread_totals[thread] = total
    prefix_sum = 0
    cuda.syncthreads()
    for other in range(thread if start < stop else 0):
        prefix_sum += thread_totals[other]
    for partition in range(start, stop):
        index = partition * code_count + code
        counters[index], prefix_sum = prefix_sum, prefix_sum + counters[index]
    if start < stop == partition_count:
        totals[code] = prefix_sum


PREFIX_SUM_KERNEL = KernelSource(_compute_prefix_sums, (INT32_POINTER, INDEX, INT32_POINTER))
