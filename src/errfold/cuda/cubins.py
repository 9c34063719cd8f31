"""Compiling a kernel to a cubin (GPU machine code), or loading that from the disk cache."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import numba
import numba_cuda
import numpy as np
from numba import cuda

from errfold.kernels.compiler import load_or_compile_cuda
from errfold.kernels.functions import COPY_MODULE
from errfold.runtime.libraries import import_optional, pause_garbage_collection

if TYPE_CHECKING:
    from numba import types

    from errfold.kernels.type_aliases import Dispatcher

THREADS_PER_BLOCK = 128


class KernelSource(NamedTuple):
    """A kernel that is not yet compiled. It takes numbers and addresses, or tuples of them."""

    function: Callable[..., None]
    argument_types: tuple[types.Type, ...]
    variant: object = None  # its `repr` identifies the rest of the function's closure
    thread_count: int = THREADS_PER_BLOCK
    min_resident_blocks: int = 1  # per multiprocessor; this limits the registers per thread

    def __hash__(self) -> int:
        return hash(self.function)


def device_function(function: Callable[..., object], allows_fma: bool = False) -> Dispatcher:
    """Make `function` callable from CUDA kernels. `allows_fma` has no effect on a GPU."""
    return cuda.jit(device=True)(function)


def get_cubin(kernel: KernelSource, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """Return the kernel's symbol name and cubin. Compiling needs a current CUDA context."""
    variant = kernel[1:], capability, numba_cuda.__version__, numba.__version__
    cubin = load_or_compile_cuda(
        kernel.function, variant, lambda: _compile_cubin(kernel, capability)
    )
    # The ELF section that holds the kernel's arguments is named after its symbol.
    return re.findall(rb"\.nv\.constant0\.([^\0]+)", cubin)[0], cubin


def _compile_cubin(kernel: KernelSource, capability: tuple[int, int]) -> bytes:
    with _patch_numba_cuda(), pause_garbage_collection():
        code, _ = cuda.compile(
            kernel.function,
            kernel.argument_types,
            device=False,
            abi="numba",
            output="ltoir",  # from PTX, each division would link as a call that spills registers
            cc=capability,
            launch_bounds=(kernel.thread_count, kernel.min_resident_blocks),
        )
    core = import_optional("cuda.core", "cuda")
    major, minor = capability
    options = core.LinkerOptions(arch=f"sm_{major}{minor}", link_time_optimization=True)
    return bytes(core.Linker(core.ObjectCode.from_ltoir(code), options=options).link("cubin").code)


@contextlib.contextmanager
def _patch_numba_cuda() -> Iterator[None]:
    """Work around two defects of numba-cuda 0.30, for the duration of one compilation."""
    context_class = import_optional("numba.cuda.target", "cuda").CUDATargetContext
    # It has no bounds checks, so a custom term could read past the end of its lookup table.
    is_copied_function = property(
        lambda context: getattr(getattr(context, "fndesc", None), "modname", "") == COPY_MODULE
    )
    with (
        mock.patch.object(context_class, "enable_boundscheck", is_copied_function),
        mock.patch.object(np, "row_stack", np.vstack, create=True),  # which NumPy 2.5 removed
    ):
        yield
