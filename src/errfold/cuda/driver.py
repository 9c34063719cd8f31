"""Memory management and kernel launches on one GPU, through NVIDIA's driver API.

Numba's launches validate and wrap each argument, which takes longer than a small batch's kernel.
"""

from __future__ import annotations

import functools
import importlib
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from errfold.cuda.views import DEFAULT_STREAM, MOVE_TO_HOST
from errfold.errors import InputError
from errfold.kernels.deferred import types
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from cuda.bindings.driver import CUcontext, CUfunction, CUresult

    from errfold.cuda.cubins import KernelSource

    class _CudaArray(Protocol):
        __cuda_array_interface__: dict[str, Any]


_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_MIN_BUFFER_BYTES = 1 << 18
_MAX_CACHED_BUFFER_BYTES = 32 << 20
_MAX_ARGUMENTS = 4096


def get_device_index(name: str, array: object) -> int:
    """Return the index of the GPU that holds `array`."""
    if not hasattr(array, "__dlpack_device__"):
        attribute = _load_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        address = cast("_CudaArray", array).__cuda_array_interface__["data"][0]
        return int(_unwrap_result(_load_driver().cuPointerGetAttribute(attribute, address)))
    device_type, device_index = array.__dlpack_device__()
    if device_type not in _DLPACK_CUDA_DEVICES:
        raise InputError(
            "{name:argument} is on a device that is not an NVIDIA GPU: {advice}",
            name=name,
            advice=MOVE_TO_HOST,
        )
    return int(device_index)


@functools.cache
def _load_driver() -> ModuleType:
    try:
        import_optional("numba_cuda", "cuda")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"an array is on a GPU, and {error}; or {MOVE_TO_HOST}") from None
    if not importlib.import_module("numba.cuda").is_available():
        raise InputError(
            "an array is on a GPU, but Numba cannot use CUDA: {advice}", advice=MOVE_TO_HOST
        )
    return importlib.import_module("cuda.bindings.driver")


def _unwrap_result[Value](result: tuple[CUresult, Value]) -> Value:
    """Return the value of a driver call, or raise its error. Some calls return only a status."""
    status = result[0]
    if status and status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(
            "CUDA out of memory: failed to allocate errfold's buffers. Free some GPU memory, for "
            "example with torch.cuda.empty_cache()"
        )
    if status:
        raise RuntimeError(f"a CUDA driver call failed with {status.name}")
    return result[-1]


class _Buffer:
    """Device memory, or pinned host memory, which kernels access at the same address."""

    def __init__(self, context: CUcontext, size: int, is_pinned: bool) -> None:
        driver = _load_driver()
        self.size = size
        allocate = driver.cuMemAllocHost if is_pinned else driver.cuMemAlloc
        self.address = int(_unwrap_result(allocate(size)))
        release = driver.cuMemFreeHost if is_pinned else driver.cuMemFree
        weakref.finalize(self, _free_buffer, context, release, self.address).atexit = False
        interface = {"data": (self.address, False), "shape": (size,), "typestr": "|u1"}
        self.__array_interface__ = interface | {"version": 3}  # so an array keeps this alive


def _free_buffer(context: CUcontext, release: Callable[[int], object], address: int) -> None:
    _load_driver().cuCtxPushCurrent(context)
    release(address)
    _load_driver().cuCtxPopCurrent()


class _ThreadState(threading.local):
    """Each thread caches its small buffers, since freeing one synchronises the whole GPU."""

    def __init__(self) -> None:
        self.buffers: dict[str, _Buffer] = {}
        self.large_buffer_names: set[str] = set()  # freed when the outermost `with` block ends
        self.nesting_depth = 0
        self.arguments = np.zeros(_MAX_ARGUMENTS, np.int64)
        # cuLaunchKernel takes the address of an array of pointers to the arguments.
        self._pointers = self.arguments.ctypes.data + 8 * np.arange(_MAX_ARGUMENTS)
        self.pointers_address = self._pointers.ctypes.data


class _LoadedKernel(NamedTuple):
    function: CUfunction
    argument_format: struct.Struct
    resident_block_count: int


class Gpu:
    """A context manager that makes the GPU's context current, and then restores the caller's."""

    def __init__(self, device_index: int) -> None:
        self._driver = driver = _load_driver()
        device = _unwrap_result(driver.cuDeviceGet(device_index))

        def get_attribute(name: str) -> int:
            attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _unwrap_result(driver.cuDeviceGetAttribute(attribute, device))

        major = get_attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = get_attribute("COMPUTE_CAPABILITY_MINOR")
        self._multiprocessor_count = get_attribute("MULTIPROCESSOR_COUNT")
        self._context = _unwrap_result(driver.cuDevicePrimaryCtxRetain(device))
        self._capability = (major, minor)
        self._stream = driver.CUstream(DEFAULT_STREAM)
        self._local = _ThreadState()
        self._get_kernel = functools.cache(self._load_kernel)

    def __enter__(self) -> Self:
        _unwrap_result(self._driver.cuCtxPushCurrent(self._context))
        self._local.nesting_depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        local = self._local
        local.nesting_depth -= 1
        while local.large_buffer_names and not local.nesting_depth:
            del local.buffers[local.large_buffer_names.pop()]
        self._driver.cuCtxPopCurrent()

    def count_resident_blocks(self, kernel: KernelSource) -> int:
        """Return how many blocks of `kernel` can run concurrently."""
        return self._get_kernel(kernel).resident_block_count

    def launch(self, kernel: KernelSource, block_count: int, *arguments: object) -> None:
        """Enqueue `kernel` on the default stream."""
        local = self._local
        function, argument_format, _ = self._get_kernel(kernel)
        argument_format.pack_into(local.arguments.data, 0, *_flatten_values(arguments, []))
        grid = block_count, 1, 1, kernel.thread_count, 1, 1
        _unwrap_result(
            self._driver.cuLaunchKernel(function, *grid, 0, self._stream, local.pointers_address, 0)
        )

    def synchronize(self) -> None:
        _unwrap_result(self._driver.cuStreamSynchronize(self._stream))

    def get_device_buffer(self, name: str, size: int) -> int:
        """Return the address of `size` bytes on the GPU, valid until this thread reuses `name`."""
        return self._get_buffer(name, size, is_pinned=False).address

    def get_pinned_buffer(
        self, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[NDArray[Any], int]:
        """Return an array in pinned host memory, and the address at which kernels can write to it.

        It is valid until this thread's next call of this method.
        """
        size = np.dtype(dtype).itemsize
        for length in shape:
            size *= length
        buffer = self._get_buffer("pinned", size, is_pinned=True)
        return np.ndarray(shape, dtype, np.asarray(buffer).data), buffer.address

    def fill_zeros(self, address: int, size: int) -> None:
        _unwrap_result(self._driver.cuMemsetD8Async(address, 0, size, self._stream))

    def upload(self, name: str, array: NDArray[Any]) -> int:
        """Copy `array` to the device buffer `name`, and return its address."""
        array = np.ascontiguousarray(array)
        address = self.get_device_buffer(name, array.nbytes)
        _unwrap_result(self._driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        return address

    def download(self, address: int, count: int, dtype: DTypeLike) -> NDArray[Any]:
        array = np.empty(count, dtype)
        _unwrap_result(self._driver.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        return array

    def _get_buffer(self, name: str, size: int, is_pinned: bool) -> _Buffer:
        local = self._local
        if name not in local.buffers or local.buffers[name].size < size:
            self.synchronize()  # an enqueued kernel may still use the smaller buffer
            local.buffers.pop(name, None)
            local.large_buffer_names.discard(name)
            is_large = size > _MAX_CACHED_BUFFER_BYTES
            capacity = size if is_large else max(_MIN_BUFFER_BYTES, 1 << (size - 1).bit_length())
            local.buffers[name] = _Buffer(self._context, capacity, is_pinned)
            if is_large:
                local.large_buffer_names.add(name)
        return local.buffers[name]

    def _load_kernel(self, kernel: KernelSource) -> _LoadedKernel:
        from errfold.cuda.cubins import get_cubin

        driver = self._driver
        symbol, cubin = get_cubin(kernel, self._capability)
        module = _unwrap_result(driver.cuModuleLoadData(cubin))
        function = _unwrap_result(driver.cuModuleGetFunction(module, symbol))
        blocks_per_multiprocessor = _unwrap_result(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, kernel.thread_count, 0)
        )
        argument_format = "".join(
            "d" if leaf == types.float64 else "q" for leaf in _flatten_types(kernel.argument_types)
        )
        block_count = blocks_per_multiprocessor * self._multiprocessor_count
        return _LoadedKernel(function, struct.Struct(argument_format), block_count)


get_gpu = functools.cache(Gpu)


def _flatten_values(values: tuple[object, ...], output: list[object]) -> list[object]:
    for value in values:
        if isinstance(value, tuple):
            _flatten_values(value, output)
        else:
            output.append(value)
    return output


def _flatten_types(numba_types: Iterable[types.Type]) -> Iterator[types.Type]:
    for numba_type in numba_types:
        yield from _flatten_types(numba_type) if hasattr(numba_type, "types") else [numba_type]
