"""Python functions as data: freezing the values they refer to, hashing them, and compiling them.

Numba reads a function's globals and closure when it first compiles it, and its cache ignores them.
So a user's function is copied with those values immediately, and its fingerprint covers them all.
"""

from __future__ import annotations

import builtins
import copy
import dis
import enum
import functools
import hashlib
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from errfold.kernels import elementary

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Dispatcher


class Inliner(Protocol):
    """Makes a Python function callable from kernels, on the CPU or on a GPU."""

    def __call__(self, function: Callable[..., object], allows_fma: bool = False) -> Dispatcher: ...


# Takes a value that a function refers to, and the attribute names that the function reads.
Transform = Callable[[object, set[str]], object]

# The `__module__` of copied functions. Numba requires a module that exists.
COPY_MODULE = "builtins"

_NUMBA_SUPPORTED_MODULES = ("builtins", "math", "cmath", "_operator", "numpy")
_REDUCTIONS = "mean nanmean average median sum nansum max min amax amin std var prod".split()

_compiled_functions: dict[tuple[str, Inliner], Dispatcher] = {}
_polynomial_callers: set[Dispatcher] = set()


def freeze_function(
    function: Callable[..., object], substitutes: Mapping[object, object]
) -> Callable[..., Any]:
    """Return a copy of `function` that Numba can compile, and that later mutation does not affect.

    Of a module or any other object, only the attributes that some function reads are copied.
    `substitutes` maps built-in and NumPy functions to their replacements.
    """
    attributes: set[str] = set()

    def freeze_callee(
        callee: FunctionType, keywords: Mapping[str, object] | None = None
    ) -> FunctionType:
        _, callee_attributes = _find_names(callee.__code__)
        attributes.update(callee_attributes)
        return _copy_function(callee, lambda value, _: freeze_value(value), keywords)

    def freeze_object(owner: object, path: tuple[str, ...]) -> ModuleType:
        return _create_snapshot(
            owner, attributes, lambda value, name: freeze_value(value, (*path, name)), path
        )

    def freeze_value(value: object, path: tuple[str, ...] = ()) -> object:
        """`path` has the attribute names that led to `value`. Skipping them ends any cycle."""
        value = getattr(getattr(value, "_dispatcher", value), "py_func", value)  # if it is jitted
        read_names = [name for name in attributes.difference(path) if _has_attribute(value, name)]
        if isinstance(value, enum.Enum) and not read_names:
            value = value.value
        if _is_builtin(value):
            _reject_reduction(value)
            return substitutes.get(value, value)
        if isinstance(value, FunctionType):
            return freeze_callee(value)
        if isinstance(value, functools.partial) and isinstance(value.func, FunctionType):
            arguments = [freeze_value(argument) for argument in value.args]
            callee = freeze_callee(value.func, value.keywords)
            return functools.reduce(_bind_first_argument, arguments, callee)
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            method = freeze_callee(value.__func__)
            return _bind_first_argument(method, freeze_object(value.__self__, path))
        if isinstance(value, np.ndarray):
            return np.array(value)
        if isinstance(value, dict):
            return _convert_to_record(value)
        if isinstance(value, list | tuple) and not read_names:
            items = [freeze_value(item, path) for item in value]
            is_lookup_table = isinstance(value, list) and items and all(map(_is_real, items))
            return np.array(items, float) if is_lookup_table else _unify_item_types(items)
        is_scalar = isinstance(value, numbers.Number | np.bool_ | str | None)
        if is_scalar and not isinstance(value, enum.Enum):
            return value
        return freeze_object(value, path)

    # Repeat to a fixed point: an object may be passed to a function that is visited after it.
    attribute_count = -1
    while attribute_count < len(attributes):
        attribute_count = len(attributes)
        frozen = freeze_value(function)
    return cast("FunctionType", frozen)


def freeze_python_function(function: object) -> Any:
    """Like `freeze_function`, for a function that is not compiled, and so may use any object."""
    function_globals = getattr(function, "__globals__", None)

    def copy_value(value: object, attributes: set[str]) -> object:
        if isinstance(value, FunctionType):
            is_in_same_module = value.__globals__ is function_globals
            return _copy_function(value, copy_value) if is_in_same_module else value
        if isinstance(value, ModuleType | type):
            for name in attributes:
                if _has_attribute(value, name) and _is_real(getattr(value, name)):
                    return _create_snapshot(value, attributes, lambda attribute, _: attribute)
            return value
        try:
            return copy.deepcopy(value)
        except TypeError:  # it holds a lock, a file or the like
            return value

    return copy_value(function, set())


def get_fingerprint(function: object) -> str:
    """Hash a function's bytecode and the values it refers to. It depends on the Python version."""
    return hashlib.sha256(repr(_describe(function)).encode()).hexdigest()


def compile_function(function: Callable[..., object], inliner: Inliner) -> Dispatcher:
    """Make `function`, and all the functions that it calls, callable from kernels."""
    key = get_fingerprint(function), inliner
    if key in _compiled_functions:
        return _compiled_functions[key]
    callees = []

    def compile_value(value: object, attributes: set[str]) -> object:
        if isinstance(value, ModuleType) and _is_snapshot(value):
            snapshot = ModuleType(value.__name__)
            for name, attribute in _list_attributes(value):
                setattr(snapshot, name, compile_value(attribute, attributes))
            return snapshot
        if _is_builtin(value):
            value = elementary.SUBSTITUTES.get(value, value)
        if isinstance(value, FunctionType) and not _is_builtin(value):
            value = compile_function(value, inliner)
            callees.append(value)
        return value

    is_elementary = function.__code__.co_filename == elementary.__file__
    compiled = inliner(_copy_function(function, compile_value), allows_fma=is_elementary)
    _compiled_functions[key] = compiled
    if function is elementary.evaluate_polynomial or not _polynomial_callers.isdisjoint(callees):
        _polynomial_callers.add(compiled)
    return compiled


def has_polynomial(function: Callable[..., object], inliner: Inliner) -> bool:
    """Return whether `function` or any callee evaluates a polynomial, as `log` and `exp` do."""
    return compile_function(function, inliner) in _polynomial_callers


def _reject_reduction(function: object) -> None:
    name = getattr(function, "__name__", "")
    if name in _REDUCTIONS and getattr(np, name) is function:
        raise TypeError(
            f"np.{name} is for whole arrays, but a term receives one pair. errfold computes the "
            "term's mean, and finish= can transform it"
        )


def _create_snapshot(
    owner: object,
    names: set[str],
    transform: Callable[[object, str], object],
    excluded_names: tuple[str, ...] = (),
) -> ModuleType:
    """Copy some attributes of `owner` to a module, whose attributes Numba treats as constants."""
    snapshot = ModuleType(f"<{type(owner).__name__}>")
    for name in sorted(names.difference(excluded_names)):
        if _has_attribute(owner, name):
            setattr(snapshot, name, transform(getattr(owner, name), name))
    return snapshot


def _is_snapshot(module: ModuleType) -> bool:
    return module.__name__.startswith("<")


def _list_attributes(snapshot: ModuleType) -> list[tuple[str, object]]:
    attributes = sorted(vars(snapshot).items())
    return [(name, value) for name, value in attributes if not name.startswith("__")]


def _has_attribute(value: object, name: str) -> bool:
    with warnings.catch_warnings(action="ignore"):  # a module may warn about a deprecated name
        return hasattr(value, name)


def _bind_first_argument(function: FunctionType, first: object) -> FunctionType:
    # Stored fingerprints hash this bytecode, and the closure in the order of its variables' names.
    def call(*arguments: object) -> object:
        return function(first, *arguments)

    return _copy_function(call, lambda value, _: value)


def _unify_item_types(items: list[Any]) -> tuple[object, ...]:
    """Convert mixed numbers to floats. Numba can iterate over or index only a homogeneous tuple."""
    has_mixed_numbers = all(map(_is_real, items)) and len(set(map(type, items))) > 1
    return tuple(map(float, items) if has_mixed_numbers else items)


def _convert_to_record(entries: Mapping[object, object]) -> np.void:
    """Return the numbers, and the lists and dictionaries of numbers, in `entries` as a record."""
    fields = {}
    for key, value in entries.items():
        is_lookup_table = (
            isinstance(value, list | tuple | np.ndarray)
            and len(value)
            and all(map(_is_real, value))
        )
        if isinstance(value, dict):
            fields[str(key)] = np.array(_convert_to_record(value))
        elif is_lookup_table or _is_real(value) or isinstance(value, bool):
            fields[str(key)] = np.array(value, float)
    dtype = [(name, field.dtype, field.shape) for name, field in fields.items()]
    return cast("np.void", np.array(tuple(fields.values()), dtype)[()])


def _copy_function(
    function: Callable[..., object],
    transform: Transform,
    keywords: Mapping[str, object] | None = None,
) -> FunctionType:
    """Copy `function`, with `transform` applied to each global, default and closure value."""
    code = function.__code__
    global_names, attributes = _find_names(code)

    referenced = {}
    for name in global_names:
        if name in function.__globals__:
            referenced[name] = function.__globals__[name]
        elif name in ("int", "round"):  # the builtins that have substitutes
            referenced[name] = getattr(builtins, name)
    new_globals: dict[str, object] = {"__name__": COPY_MODULE}
    for name, value in referenced.items():
        new_globals[name] = transform(value, attributes)

    # Numba does not find the defaults of keyword-only parameters, so they become positional.
    parameter_count = code.co_argcount + code.co_kwonlyargcount
    positional_names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
    defaults.update(function.__kwdefaults__ or {})
    defaults.update(keywords or {})
    new_defaults = []
    for name in code.co_varnames[:parameter_count]:
        if name in defaults:
            new_defaults.append(transform(defaults[name], attributes))

    new_closure = []
    for cell in function.__closure__ or ():
        new_closure.append(CellType(transform(cell.cell_contents, attributes)))

    new_code = code.replace(co_argcount=parameter_count, co_kwonlyargcount=0)
    return FunctionType(
        new_code, new_globals, function.__name__, tuple(new_defaults), tuple(new_closure)
    )


def _describe(value: object) -> object:
    """Return data whose `repr` identifies `value`. Checkpoints store hashes of it."""
    if isinstance(value, CodeType):
        counts = value.co_argcount + value.co_kwonlyargcount, len(value.co_freevars)
        return value.co_code, value.co_names, counts, _describe(value.co_consts)
    if _is_builtin(value):
        return getattr(value, "__module__", "") == "math", getattr(value, "__name__", "")
    if isinstance(value, FunctionType):
        return _describe(value.__code__), _describe(_list_references(value))
    if isinstance(value, ModuleType) and _is_snapshot(value):
        return _describe(_list_attributes(value))
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, dict):
        return [_describe(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return repr(value) if isinstance(value, numbers.Number | str | frozenset) else type(value)


def _list_references(function: FunctionType) -> list[object]:
    """List the values that `function` refers to. In a copy, a library's function is its name."""
    is_copy = function.__module__ == COPY_MODULE
    references = []

    def append_reference(value: object, _: set[str]) -> None:
        if is_copy and isinstance(value, FunctionType) and value.__module__ != COPY_MODULE:
            value = value.__name__
        references.append(value)

    _copy_function(function, append_reference)
    return references


@functools.lru_cache(maxsize=256)
def _find_names(code: CodeType) -> tuple[list[str], set[str]]:
    """Return the sorted global names, and the attribute names, that `code` reads."""
    global_names = set()
    attributes = set()
    for instruction in _iter_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            global_names.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.add(instruction.argval)
    return sorted(global_names), attributes


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _is_builtin(value: object) -> bool:
    """Return whether `value` is a function or a type of Python or NumPy, which Numba implements."""
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    if isinstance(value, FunctionType):
        return str(value.__module__).startswith("numpy")
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return callable(value) and hasattr(value, "__name__") and package in _NUMBA_SUPPORTED_MODULES


def _is_real(value: object) -> bool:
    """Return whether `value` is a float, or an integer that float64 represents exactly."""
    if isinstance(value, float | np.floating):
        return True
    if isinstance(value, int | np.integer) and type(value) is not bool:
        return abs(int(value)) < 2**53
    return False
