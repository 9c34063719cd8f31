"""Compiling a kernel to an object file: Numba lowers it to LLVM IR, which LLVM optimises."""

from collections.abc import Callable, Sequence

import numba
from llvmlite import binding as llvm

from errfold.kernels import numba_internals, optimizer
from errfold.kernels.entry_point import build_entry_point, to_numba_type
from errfold.kernels.linker import ObjectFile
from errfold.kernels.signatures import ArgumentType

# The symbols that a Python process has without Numba: LLVM's intrinsics and Python's C API.
_STANDARD_PREFIXES = ("llvm.", "Py", "_Py")


def compile_object_file(
    function: Callable[..., object], arguments: Sequence[ArgumentType], symbol: str
) -> tuple[ObjectFile, bool]:
    """Return the machine code, and whether it is valid in other processes too."""
    with numba_internals.configure_compiler():
        kernel = numba_internals.lower_kernel(function, tuple(map(to_numba_type, arguments)))
        module = llvm.parse_assembly(str(build_entry_point(symbol, kernel)))
        numba_internals.link_kernel(kernel, module)
    _internalize_symbols(module, symbol)
    optimizer.optimize_module(module)
    uses_runtime = False
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith(_STANDARD_PREFIXES):
            uses_runtime = True
    is_portable = not any(map(numba_internals.is_embedded_address, module.global_variables))
    code = optimizer.emit_machine_code(module)
    return ObjectFile(numba.__version__ if uses_runtime else "", code), is_portable


def _internalize_symbols(module: llvm.ModuleRef, symbol: str) -> None:
    """Export only `symbol`, so that no machine code is emitted for inlined functions."""
    for value in (*module.functions, *module.global_variables):
        # Once an embedded address is internal, LLVM folds it, and it can no longer be detected.
        is_exported = value.name == symbol or numba_internals.is_embedded_address(value)
        if not (value.is_declaration or is_exported or value.name.startswith("llvm.")):
            value.linkage = "internal"
