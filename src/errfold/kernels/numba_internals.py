"""The uses of Numba's private API: its compiler pipeline and its calling convention.

Review this module for each new Numba release.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes, WithLifting

from errfold.kernels.checks import CHECKS_BOUNDS
from errfold.kernels.optimizer import simplify_functions
from errfold.runtime.libraries import is_installed

if TYPE_CHECKING:
    from numba.core.compiler_machinery import PassManager

    from errfold.kernels.type_aliases import CompileResult, Dispatcher

# Kernels allocate nothing, so reference counting, which would prevent vectorisation, is disabled.
# Full `fastmath` is never set: it would delete the NaN checks and the compensation.
_JIT_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "debug": False,
    "forceinline": True,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}

# The attributes of `numba.config` that would change a kernel, and their values while one compiles.
_FIXED_SETTINGS = {
    "BOUNDSCHECK": 1 if CHECKS_BOUNDS else None,
    "DEBUGINFO_DEFAULT": 0,
    "DEBUG_JIT": 0,
    "DEBUG_NRT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
}

# The slow passes for closures, comprehensions, `with` and array expressions, which kernels lack.
_SKIPPED_PASSES = (InlineClosureLikes, WithLifting, NopythonRewrites)

_resolve_uncached = cpu_target.typing_context.resolve_function_type


@contextlib.contextmanager
def configure_compiler() -> Iterator[None]:
    """Hold Numba's compiler lock, and override the settings that the cache key does not cover."""
    with global_compiler_lock:
        numba.config.reload_config()
        if numba.config.DISABLE_JIT:
            raise RuntimeError("errfold's kernels must be compiled: unset NUMBA_DISABLE_JIT")
        _import_array_math()
        previous = {name: getattr(numba.config, name) for name in _FIXED_SETTINGS}
        vars(numba.config).update(_FIXED_SETTINGS)
        cpu_target.typing_context.resolve_function_type = _resolve_function_type
        try:
            yield
        finally:
            vars(cpu_target.typing_context).pop("resolve_function_type", None)
            vars(numba.config).update(previous)


def create_dispatcher(
    function: Callable[..., object], is_builtin: bool, **options: object
) -> Dispatcher:
    """Return a dispatcher that only kernels can call. A user's function gets all of the passes."""
    pipeline = _BuiltinPipeline if is_builtin else _IntermediatePipeline
    dispatcher = numba.njit(pipeline_class=pipeline, **options, **_JIT_OPTIONS)(function)
    # Without this, Numba compiles the function again for each literal argument.
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda argument_types, keyword_types: get_call_template(
        [*map(types.unliteral, argument_types)], keyword_types
    )
    return dispatcher


def get_function_type(function: object) -> types.Type:
    """Return the Numba type of a dispatcher, or of an intrinsic that may just have been defined."""
    if isinstance(function, numba.core.dispatcher.Dispatcher):
        return types.Dispatcher(function)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


def lower_kernel(
    function: Callable[..., object], argument_types: tuple[types.Type, ...]
) -> CompileResult:
    dispatcher = create_dispatcher(function, is_builtin=True)
    dispatcher.compile(argument_types)
    return dispatcher.overloads[argument_types]


def link_kernel(kernel: CompileResult, module: llvm.ModuleRef) -> None:
    """Add the IR of `kernel` and of its callees to `module`."""
    kernel.library._ensure_finalized()
    module.link_in(kernel.library._final_module, preserve=True)


def is_embedded_address(value: llvm.ValueRef) -> bool:
    """Return whether a global points into this process, as for a term's large lookup table."""
    return bool(value.name.startswith("numba.dynamic.globals"))


def emit_kernel_call(
    kernel: CompileResult,
    builder: ir.IRBuilder,
    arguments: Sequence[ir.Value],
    emit_raise: Callable[[ir.Value, ir.Value], None],
) -> ir.Value:
    """Call `kernel` without the GIL. `emit_raise` gets the address and size of a pickled error."""
    context, signature = kernel.target_context, kernel.signature
    python = context.get_python_api(builder)
    callee = context.declare_function(builder.module, kernel.fndesc)
    thread_state = python.save_thread()
    status, value = context.call_conv.call_function(
        builder, callee, signature.return_type, signature.args, arguments
    )
    python.restore_thread(thread_state)
    with cgutils.if_unlikely(builder, status.is_user_exc):
        exception = builder.load(status.excinfoptr)
        emit_raise(
            builder.extract_value(exception, callconv.PICKLE_BUF_IDX),
            builder.extract_value(exception, callconv.PICKLE_BUFSZ_IDX),
        )
    with cgutils.if_unlikely(builder, status.is_error):
        python.err_set_string("PyExc_RuntimeError", "a kernel returned an unknown status")
        builder.ret(builder.function.function_type.return_type(None))
    return value


def load_runtime() -> str:
    """Register the symbols of Numba's C helpers and allocator. Return Numba's version."""
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)
    return str(numba.__version__)


def _resolve_function_type(
    function: object, arguments: Sequence[types.Type], keywords: dict[str, types.Type]
) -> object:
    """Memoize the signatures of operators and casts, which Numba seeks again at every use.

    Other functions may be overloads, whose resolution compiles them with the caller's options.
    """
    key = getattr(function, "typing_key", function)
    is_operator = getattr(key, "__module__", None) == "_operator" or key is bool
    if (is_operator or isinstance(function, types.NumberClass)) and not keywords:
        scalars = arguments
        if key is operator.getitem and isinstance(arguments[0], types.Array):
            scalars = arguments[1:]
        if all(isinstance(scalar, types.Number | types.Boolean) for scalar in scalars):
            return _resolve_scalar_call(function, tuple(arguments))
    return _resolve_uncached(function, arguments, keywords)


@functools.cache
def _resolve_scalar_call(function: object, arguments: tuple[types.Type, ...]) -> object:
    return _resolve_uncached(function, arguments, {})


@functools.cache
def _import_array_math() -> None:
    """Skip Numba's import of `scipy.linalg`, which takes a tenth of a first compilation.

    That import only tests that SciPy is installed. A function that needs SciPy still imports it.
    """
    if is_installed("scipy"):
        linalg = vars(importlib.import_module("numba.np.linalg"))
        ensure_blas = linalg["ensure_blas"]
        linalg["ensure_blas"] = lambda: None
        try:
            importlib.import_module("numba.np.arraymath")
        finally:
            linalg["ensure_blas"] = ensure_blas


class _IntermediatePipeline(Compiler):  # type: ignore[misc]
    """Stops at LLVM IR."""

    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.library = _IntermediateLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()  # type: ignore[no-any-return]


class _BuiltinPipeline(_IntermediatePipeline):
    def define_pipelines(self) -> list[PassManager]:
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [
                (compiler_pass, description)
                for compiler_pass, description in pipeline.passes
                if compiler_pass not in _SKIPPED_PASSES
            ]
        return pipelines


class _IntermediateLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The LLVM IR of a function. `codegen` optimises it, and emits the machine code."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        simplify_functions(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    # Numba calls `library.codegen.set_env`, which would look up machine code.
    codegen = property(lambda self: self)

    def set_env(self, name: str, environment: object) -> None:
        pass
