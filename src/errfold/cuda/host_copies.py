"""Copying regions of an array from a GPU to the host, to read labels or report an invalid value."""

import math
from typing import Any

from numpy.typing import NDArray

from errfold.cuda.driver import Gpu
from errfold.cuda.load_kernels import get_copy_kernel
from errfold.cuda.views import View, collapse_axes
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region, get_region_shape
from errfold.sources.batch import Operand


def copy_to_host(gpu: Gpu, operand: Operand, view: View) -> Operand:
    """Return a lazy operand that copies each region to the host when it is read."""

    def read_region(region: Region) -> NDArray[Any]:
        shape = get_region_shape(region)
        lengths, (strides,) = collapse_axes(shape, [view.strides], tuple(range(len(shape))))
        kernel = get_copy_kernel(view.dtype.itemsize, len(lengths))
        size = math.prod(shape)
        with gpu:
            items, address = gpu.get_pinned_buffer(shape, view.dtype)
            block_count = min(-(-size // kernel.thread_count), gpu.count_resident_blocks(kernel))
            source = view.slice_region(region).source
            gpu.launch(kernel, block_count, source, lengths, strides, size, address)
            gpu.synchronize()
            return items.copy()

    return operand._replace(data=LazyArray(operand.shape, read_region, thread_safe=True))
