"""A fake of NVIDIA's driver API, which runs kernels under Numba's simulator on host memory."""

import ctypes
import struct
import types
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

_device_arrays = weakref.WeakValueDictionary()  # all the arrays that a kernel may access


class FakeDeviceArray:
    """A host array that reports a device through DLPack."""

    __module__ = "cupy"  # so that it takes the same code paths

    def __init__(self, array, device_type=2):
        self.array = array
        self.shape = array.shape
        self._device_type = device_type
        _device_arrays[id(array)] = array

    def __dlpack_device__(self):
        return self._device_type, 0


class Pointer:
    """A pointer that raises on an access outside the array that contains its address."""

    def __init__(self, address, dtype):
        bounds = [byte_bounds(array) for array in list(_device_arrays.values())]
        containing = [(low, high) for low, high in bounds if low <= address < high]
        low, high = max(containing, default=(address, address))
        self._items = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), dtype)
        self._offset = (address - low) // self._items.itemsize

    def __getitem__(self, index):
        assert self._offset + index >= 0
        return self._items[self._offset + index]

    def __setitem__(self, index, value):
        assert self._offset + index >= 0
        self._items[self._offset + index] = value


def _decode_argument(numba_type, words):
    if hasattr(numba_type, "types"):
        return tuple([_decode_argument(item_type, words) for item_type in numba_type.types])
    (value,) = struct.unpack("d" if str(numba_type) == "float64" else "q", next(words))
    return Pointer(value, str(numba_type.dtype)) if hasattr(numba_type, "dtype") else value


def _add_success_status(function):
    return lambda *arguments: (0, function(*arguments))


def install():
    from numba import cuda

    from errfold.cuda import cubins, driver, views

    cubins.THREADS_PER_BLOCK = 4  # the simulator runs each as a Python thread
    cubins.KernelSource.__new__.__defaults__ = None, 4, 1
    from errfold.cuda import aggregation_kernels, launcher, load_kernels

    aggregation_kernels.MAX_UNCOMPENSATED_PAIRS = launcher.MAX_UNCOMPENSATED_PAIRS = 32
    launcher._WARP_SIZE = 4
    launcher._MAX_HOST_MERGED_ROWS = 8
    load_kernels.carray = lambda pointer, _: pointer
    allocations = {}

    def allocate(size):
        array = np.full(size, 0xA5, np.uint8)
        allocations[array.ctypes.data] = _device_arrays[id(array)] = array
        return array.ctypes.data

    def launch(kernel, block_count, _y, _z, thread_count, *rest):
        pointers = (ctypes.c_int64 * 4096).from_address(rest[-2])
        words = (ctypes.string_at(pointer, 8) for pointer in pointers)
        arguments = [_decode_argument(numba_type, words) for numba_type in kernel.argument_types]
        cuda.jit(kernel.function)[block_count, thread_count](*arguments)

    def create_view(value, _):
        array = value.array
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return types.SimpleNamespace(
            ptr=array.ctypes.data, dtype=array.dtype, shape=array.shape, strides=strides
        )

    no_ops = "DeviceGet DevicePrimaryCtxRetain CtxPushCurrent CtxPopCurrent StreamSynchronize"
    calls = dict.fromkeys(no_ops.split(), lambda *_: None) | {
        "DeviceGetAttribute": lambda *_: 3,
        "OccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: 1,
        "ModuleLoadData": lambda kernel: kernel,
        "ModuleGetFunction": lambda kernel, _: kernel,
        "LaunchKernel": launch,
        "MemsetD8Async": lambda address, value, size, _: ctypes.memset(address, value, size),
        **dict.fromkeys(["MemAlloc", "MemAllocHost"], allocate),
        **dict.fromkeys(["MemFree", "MemFreeHost"], allocations.pop),
        **dict.fromkeys(["MemcpyHtoD", "MemcpyDtoH"], ctypes.memmove),
    }
    from cuda.bindings.driver import CUdevice_attribute

    fake = types.SimpleNamespace(CUstream=int, CUdevice_attribute=CUdevice_attribute)
    vars(fake).update({f"cu{name}": _add_success_status(call) for name, call in calls.items()})
    driver._load_driver = lambda: fake
    views._get_view_factory = lambda: create_view
    cubins.get_cubin = lambda kernel, _: (b"", kernel)
