"""Loading a kernel's object file into the process, as a built-in function of Python."""

from __future__ import annotations

import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from llvmlite import binding as llvm

from errfold.kernels.deferred import numba_internals
from errfold.kernels.processor import TRIPLE, create_target_machine

_METH_FASTCALL = 0x80

_create_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class ObjectFile(NamedTuple):
    """Machine code that exports one function, with Python's METH_FASTCALL convention."""

    numba_version: str  # of the Numba whose runtime it calls, or "" if it calls none
    code: bytes

    def to_bytes(self) -> bytes:
        return self.numba_version.encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, content: bytes) -> ObjectFile:
        version, _, code = content.partition(b"\n")
        return cls(version.decode(), code)

    def load_dependencies(self) -> bool:
        """Import Numba if the code calls its runtime. Return whether the code can be linked."""
        return not self.numba_version or numba_internals.load_runtime() == self.numba_version


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`. It is also the function's `self`, which keeps it alive."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )

    def __call__(self, pickled: bytes) -> NoReturn:
        """Raise the exception that a kernel has returned."""
        exception_class, arguments, _ = pickle.loads(pickled)
        raise exception_class(*arguments)


def link_function(symbol: str, object_file: ObjectFile) -> Callable[..., Any]:
    engine = _get_engine()
    if not (address := engine.get_function_address(symbol)):
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file.code))
        engine.finalize_object()
        address = engine.get_function_address(symbol)
    definition = _MethodDefinition(symbol.encode(), address, _METH_FASTCALL, None)
    function: Callable[..., Any] = _create_builtin(ctypes.addressof(definition), definition, None)
    return function


@functools.cache
def _get_engine() -> llvm.ExecutionEngine:
    module = llvm.parse_assembly(f'target triple = "{TRIPLE}"')
    return llvm.create_mcjit_compiler(module, create_target_machine())
