"""Declaring kernels, and loading each from the disk cache or else compiling it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import llvmlite

from errfold.kernels import cache, checks
from errfold.kernels.deferred import DeferredFunction, numba_internals
from errfold.kernels.functions import COPY_MODULE
from errfold.kernels.linker import ObjectFile, link_function
from errfold.kernels.processor import LEVEL
from errfold.runtime.libraries import pause_garbage_collection

if TYPE_CHECKING:
    from errfold.kernels.signatures import ArgumentType
    from errfold.kernels.type_aliases import Dispatcher

Kernel = Callable[..., Any]

NOTICE_DELAY = 1.0  # seconds of compilation, after which a process says that it is compiling

_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread compiles would inherit a lock that stays held.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )

# Each kernel of this process by its symbol, with the closure that keeps its lookup tables alive.
LOADED_KERNELS: dict[str, tuple[Kernel, Kernel]] = {}
# The function that loads each declared `kernel`, by its module and name.
DECLARED_KERNELS: dict[tuple[str, str], Callable[[], Kernel]] = {}

is_precompiling = False  # set by `errfold precompile`, whose purpose is to fill the cache
_compilation_seconds = 0.0


def inline_function(function: Callable[..., object], allows_fma: bool = False) -> Dispatcher:
    """Make `function` callable from kernels, which inline it.

    With `allows_fma`, a multiplication and an addition may be fused, and so rounded only once.
    """
    is_copy = function.__module__ == COPY_MODULE
    source_path = function.__code__.co_filename
    is_builtin = not is_copy or source_path.startswith(str(cache.PACKAGE_DIRECTORY))
    # Inlining one expression into Numba's IR is faster than compiling it, but drops its options.
    inlines_in_numba = function.__name__ == "<lambda>" and is_builtin and not allows_fma
    deferred = DeferredFunction(
        lambda: numba_internals.create_dispatcher(
            function,
            is_builtin,
            inline="always" if inlines_in_numba else "never",
            fastmath={"contract"} if allows_fma else False,
            boundscheck=is_copy,  # a custom term may index a lookup table
        )
    )
    return cast("Dispatcher", deferred)


def compile_kernel(
    function: Kernel,
    arguments: Sequence[ArgumentType],
    argument_check: checks.ArgumentCheck,
    variant: object = None,
) -> Kernel:
    """Compile `function`, or load it from disk. `repr(variant)` must identify its closure.

    The result does not inspect its arguments' types. So callers must pass arrays with exactly the
    dimensions, item size and layout in `arguments`, and with shapes and indices for which
    `argument_check` is true.
    """
    identity = function.__module__, variant, [*arguments]
    symbol = cache.build_file_name(
        function.__name__, *identity, llvmlite.__version__, LEVEL, checks.CHECKS_BOUNDS
    )
    with _LOCK:
        if symbol not in LOADED_KERNELS:
            object_file = _read_object_file(symbol) or _compile_and_save(
                function, arguments, symbol
            )
            LOADED_KERNELS[symbol] = link_function(symbol, object_file), function
    entry_point, _ = LOADED_KERNELS[symbol]
    if checks.ENABLED:
        return checks.add_argument_check(entry_point, function.__name__, arguments, argument_check)
    return entry_point


def kernel(
    *arguments: ArgumentType, argument_check: checks.ArgumentCheck
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel with one signature, which is compiled on its first call."""

    def decorate(function: Kernel) -> Kernel:
        get_compiled = functools.cache(lambda: compile_kernel(function, arguments, argument_check))
        DECLARED_KERNELS[function.__module__, function.__name__] = get_compiled
        return functools.wraps(function)(lambda *values: get_compiled()(*values))

    return decorate


def load_or_compile_cuda(
    function: Kernel, variant: object, compile_cubin: Callable[[], bytes]
) -> bytes:
    """Return the cubin of `function` from the disk cache, or compile it and save it there."""
    name = f"{cache.build_file_name(function.__name__, variant, checks.CHECKS_BOUNDS)}.cuda"
    with _LOCK:
        cubin = cache.read_entry(name)
        if cubin is None:
            with numba_internals.configure_compiler():
                cubin = compile_cubin()
            _save_entry(name, cubin)
    return cubin


def _read_object_file(symbol: str) -> ObjectFile | None:
    content = cache.read_entry(f"{symbol}.kernel")
    if content is None:
        return None
    object_file = ObjectFile.from_bytes(content)
    return object_file if object_file.load_dependencies() else None


def _compile_and_save(
    function: Kernel, arguments: Sequence[ArgumentType], symbol: str
) -> ObjectFile:
    start = time.perf_counter()
    with pause_garbage_collection(promotes_objects=not _compilation_seconds):
        from errfold.kernels.codegen import compile_object_file

        object_file, is_portable = compile_object_file(function, arguments, symbol)
        object_file.load_dependencies()
    if is_portable:
        _save_entry(f"{symbol}.kernel", object_file.to_bytes())
    _report_compilation(symbol, time.perf_counter() - start)
    return object_file


def _save_entry(name: str, payload: bytes) -> None:
    try:
        cache.write_entry(name, payload)
    except OSError:  # the next process compiles the kernel again
        if is_precompiling:
            raise


def _report_compilation(symbol: str, seconds: float) -> None:
    import logging  # a process that compiles nothing does not need it

    global _compilation_seconds
    logger = logging.getLogger("errfold")
    logger.debug("compiled %s in %.2f s", symbol, seconds)
    is_notice_due = _compilation_seconds < NOTICE_DELAY <= _compilation_seconds + seconds
    _compilation_seconds += seconds
    if is_precompiling or not is_notice_due:
        return
    notice = "compiling kernels, which later runs load from a cache (see errfold precompile)"
    if sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty():
        print(f"errfold: {notice}", file=sys.stderr, flush=True)
    else:
        logger.info(notice)
