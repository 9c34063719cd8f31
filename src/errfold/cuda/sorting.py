"""Sorting the indices of pairs by group, so that the aggregation kernel can sum each group."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from errfold.cuda.driver import Gpu
from errfold.cuda.launcher import choose_lane_count, get_max_range_length
from errfold.cuda.sort_kernels import (
    PAIRS_PER_BLOCK,
    PREFIX_SUM_KERNEL,
    get_min_max_kernel,
    get_sort_kernels,
)
from errfold.cuda.views import View, collapse_axes, get_memory_order
from errfold.grouping.key_table import Codes
from errfold.runtime.regions import Region, Shape

_MAX_COUNTERS = 1 << 25
_MAX_RANGES_PER_LAUNCH = 1 << 16


class Digit(NamedTuple):
    """A column of integer labels, as one digit of each pair's mixed-radix code."""

    view: View
    minimum: int
    radix: int  # maximum - minimum + 1

    def slice_region(self, region: Region) -> "Digit":
        return self._replace(view=self.view.slice_region(region))


class SortedRows(NamedTuple):
    order: int  # the device address of the pairs' flat indices, sorted by code
    codes: Codes  # the codes that occur
    counts: Codes  # the number of pairs with each of `codes`

    @property
    def lane_count(self) -> int:
        """The number of threads for each range."""
        return choose_lane_count(int(self.counts.mean()))

    def iter_ranges(self) -> Iterator[tuple[Codes, Codes]]:
        """Split `order` into short ranges of one code. Yield their bounds and code indices."""
        counts = self.counts
        max_length = get_max_range_length(self.lane_count)
        code_stops = counts.cumsum()
        range_counts = -(-counts // max_length)
        code_indices = np.repeat(np.arange(counts.size, dtype=np.int32), range_counts)
        first_ranges = range_counts.cumsum() - range_counts
        index_in_code = np.arange(code_indices.size) - first_ranges[code_indices]
        # In this order, concurrent ranges read the same part of the input, and so share the cache.
        schedule = np.argsort(index_in_code / range_counts[code_indices], kind="stable")
        code_indices = code_indices[schedule]
        starts = (code_stops - counts)[code_indices] + index_in_code[schedule] * max_length
        stops = np.minimum(starts + max_length, code_stops[code_indices])
        bounds = np.column_stack([starts, stops])
        for first in range(0, code_indices.size, _MAX_RANGES_PER_LAUNCH):
            selection = slice(first, first + _MAX_RANGES_PER_LAUNCH)
            yield bounds[selection].astype(np.int32), code_indices[selection]


def create_digit(gpu: Gpu, view: View, shape: Shape) -> Digit:
    """Find the range of a column of integers. `shape` is the column's, before broadcasting."""
    lengths, (strides,) = collapse_axes(shape, [view.strides], get_memory_order([view.strides]))
    kernel = get_min_max_kernel(view.kind, len(lengths))
    size = math.prod(shape)
    block_count = min(-(-size // PAIRS_PER_BLOCK), gpu.count_resident_blocks(kernel))
    extremes, address = gpu.get_pinned_buffer((block_count, 2), np.int64)
    gpu.launch(kernel, block_count, view.source, lengths, strides, size, address)
    gpu.synchronize()
    minimum = int(extremes.min())
    return Digit(view, minimum, int(extremes.max()) - minimum + 1)


def sort_by_digits(gpu: Gpu, digits: list[Digit], shape: Shape, axes: Shape) -> SortedRows:
    """Sort the flat indices, along `axes`, of fewer than 2³¹ pairs by their codes."""
    lengths, strides = collapse_axes(shape, [digit.view.strides for digit in digits], axes)
    kinds = tuple(digit.view.kind for digit in digits)
    count_kernel, scatter_kernel = get_sort_kernels(kinds, len(lengths))
    columns = tuple(
        (digit.view.source, digit_strides, digit.minimum, digit.radix)
        for digit, digit_strides in zip(digits, strides, strict=True)
    )
    size = math.prod(shape)
    code_count = math.prod(digit.radix for digit in digits)
    max_counters = min(_MAX_COUNTERS, 8 * size)
    resident_blocks = gpu.count_resident_blocks(scatter_kernel)
    max_partitions = max(min(resident_blocks, max_counters // code_count), 1)
    partition_size = -(-size // (max_partitions * PAIRS_PER_BLOCK)) * PAIRS_PER_BLOCK
    partition_count = -(-size // partition_size)

    counters = gpu.get_device_buffer("counters", 4 * partition_count * code_count)
    totals = gpu.get_device_buffer("totals", 4 * code_count)
    order = gpu.get_device_buffer("order", 4 * size)
    common_arguments = columns, lengths, (size, partition_size, code_count), counters
    gpu.fill_zeros(counters, 4 * partition_count * code_count)
    gpu.launch(count_kernel, -(-size // PAIRS_PER_BLOCK), *common_arguments)
    gpu.launch(PREFIX_SUM_KERNEL, code_count, counters, partition_count, totals)
    counts = gpu.download(totals, code_count, np.int32)
    starts = gpu.upload("totals", counts.cumsum(dtype=np.int32) - counts)
    gpu.launch(scatter_kernel, partition_count, *common_arguments, starts, order)
    used_codes = np.flatnonzero(counts).astype(np.int32)
    return SortedRows(order, used_codes, counts[used_codes])
