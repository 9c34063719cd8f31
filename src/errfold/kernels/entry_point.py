"""The LLVM IR of the function that Python calls: it unboxes the arguments and releases the GIL.

Unlike Numba's wrapper, it needs only Python's C API and the public fields of a NumPy array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from errfold.kernels.numba_internals import emit_kernel_call
from errfold.kernels.signatures import ArgumentType, ArrayType

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import BaseContext, CompileResult

_SIZE = cgutils.intp_t
_OBJECT = cgutils.voidptr_t

# The start of `PyArrayObject_fields`: the object header, data, nd, dimensions and strides.
_NUMPY_ARRAY = ir.LiteralStructType(
    [
        ir.ArrayType(ir.IntType(8), object.__basicsize__),
        cgutils.voidptr_t,
        cgutils.int32_t,
        _SIZE.as_pointer(),
        _SIZE.as_pointer(),
    ]
)
_DATA, _DIMENSIONS, _STRIDES = 1, 3, 4

_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, None: types.none}


def to_numba_type(argument: ArgumentType) -> types.Type:
    if isinstance(argument, ArrayType):
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, argument.layout)
    if isinstance(argument, tuple):
        return types.Tuple([*map(to_numba_type, argument)])
    return _SCALAR_TYPES[argument]


def build_entry_point(symbol: str, kernel: CompileResult) -> ir.Module:
    """Return a module with `PyObject *symbol(PyObject *self, PyObject **arguments, count)`.

    If the kernel raises, it calls `self` with the pickled exception.
    """
    context = kernel.target_context
    module = context.create_module(symbol)
    function_type = ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT.as_pointer(), _SIZE])
    function = ir.Function(module, function_type, symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    python = context.get_python_api(builder)
    raise_exception, objects, count = function.args
    argument_types = kernel.signature.args

    with cgutils.if_unlikely(builder, builder.icmp_signed("!=", count, _SIZE(len(argument_types)))):
        python.err_set_string("PyExc_TypeError", f"{symbol} takes {len(argument_types)} arguments")
        builder.ret(_OBJECT(None))
    arguments = []
    for index, argument_type in enumerate(argument_types):
        boxed = builder.load(builder.gep(objects, [_SIZE(index)]))
        arguments.append(_unbox(context, builder, argument_type, boxed))
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, python.err_occurred())):
        builder.ret(_OBJECT(None))

    def raise_pickled(data: ir.Value, size: ir.Value) -> None:
        pickled = python.bytes_from_string_and_size(data, builder.sext(size, _SIZE))
        result = python.call_function_objargs(raise_exception, [pickled])
        python.decref(pickled)
        builder.ret(result)

    value = emit_kernel_call(kernel, builder, arguments, raise_pickled)
    builder.ret(python.from_native_value(kernel.signature.return_type, value))
    return module


def _unbox(
    context: BaseContext, builder: ir.IRBuilder, numba_type: types.Type, boxed: ir.Value
) -> ir.Value:
    python = context.get_python_api(builder)
    if isinstance(numba_type, types.Array):
        return _unbox_array(context, builder, numba_type, boxed)
    if isinstance(numba_type, types.BaseTuple):
        items = []
        for index, item_type in enumerate(numba_type):
            items.append(_unbox(context, builder, item_type, python.tuple_getitem(boxed, index)))
        return context.make_tuple(builder, numba_type, items)
    return python.to_native_value(numba_type, boxed).value


def _unbox_array(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, boxed: ir.Value
) -> ir.Value:
    fields = builder.bitcast(boxed, _NUMPY_ARRAY.as_pointer())

    def load_field(index: int) -> ir.Value:
        return builder.load(cgutils.gep_inbounds(builder, fields, 0, index))

    def load_sizes(index: int) -> Sequence[ir.Value]:
        sizes = load_field(index)
        return [builder.load(builder.gep(sizes, [_SIZE(axis)])) for axis in range(array_type.ndim)]

    array = context.make_array(array_type)(context, builder)
    context.populate_array(
        array,
        data=builder.bitcast(load_field(_DATA), array.data.type),
        shape=load_sizes(_DIMENSIONS),
        strides=load_sizes(_STRIDES),
        itemsize=context.get_abi_sizeof(context.get_data_type(array_type.dtype)),
        meminfo=None,
    )
    return array._getvalue()
