"""Intrinsics that address operands without a copy, and load any NumPy number as a float64."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from errfold.kernels.deferred import cgutils, intrinsic, types
from errfold.kernels.processor import HAS_FLOAT16_CONVERSION
from errfold.kernels.signatures import ArrayType, array_type

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import (
        BaseContext,
        Intrinsic,
        Lowering,
        Signature,
        TypingContext,
        Values,
    )

_DOUBLE = ir.DoubleType()
_SINGLE = ir.FloatType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


@functools.lru_cache(maxsize=256)
def is_loadable(dtype: np.dtype[Any]) -> bool:
    """Return whether kernels can load `dtype` directly, in either byte order and any alignment."""
    is_user_defined = dtype.isbuiltin == 2
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and not is_user_defined


def get_operand_type(dtype: np.dtype[Any] | None, ndim: int) -> ArrayType | None:
    """Return the type of an operand: an array of unsigned integers of the same item size."""
    if dtype is None:
        return None
    return array_type(f"u{dtype.itemsize}", ndim, "A")


def build_operand_factory(dtype: np.dtype[Any]) -> Intrinsic:
    """Return `create_operand(address, size)`, which wraps raw memory in a 1-D operand."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        operand = context.make_array(signature.return_type)(context, builder)
        address, size = arguments
        operand.data = builder.inttoptr(address, operand.data.type)
        operand.nitems = size
        operand.shape = cgutils.pack_array(builder, [size])  # for NUMBA_BOUNDSCHECK
        return operand._getvalue()

    @intrinsic
    def create_operand(_: TypingContext, address: types.Integer, size: types.Integer) -> Lowering:
        operand_type = types.Array(types.Integer(f"uint{8 * dtype.itemsize}"), 1, "C")
        return operand_type(types.int64, types.int64), generate

    return create_operand


@functools.cache
def build_loader(dtype: np.dtype[Any] | None, default: float = 0.0, step: int = 1) -> Intrinsic:
    """Return `load(operand, row, index)`, for operands with a last stride of `step` items.

    `row` is ignored for a 1-D operand. An integer that float64 would round loads as infinity,
    which makes the sums non-finite. If `dtype` is None, every item is `default`.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        if dtype is None:
            return _DOUBLE(default)
        operand, row, index = arguments
        index = builder.mul(index, index.type(step), flags=["nsw"])
        pointer = _get_item_pointer(context, builder, signature.args[0], operand, row, index)
        bits = builder.load(pointer, align=1)
        bits.set_metadata("noalias", _get_output_scope(builder.module))
        return _decode(builder, bits if dtype.isnative else builder.bswap(bits), dtype)

    @intrinsic
    def load(
        _: TypingContext, operand: types.Type, row: types.Integer, index: types.Integer
    ) -> Lowering:
        return types.float64(operand, types.int64, types.int64), generate

    return load


@intrinsic
def load_bits(
    _: TypingContext, operand: types.Array, row: types.Integer, index: types.Integer
) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        return builder.load(_get_item_pointer(context, builder, operand, *arguments), align=1)

    return operand.dtype(operand, types.int64, types.int64), generate


@intrinsic
def set_nan_if(_: TypingContext, value: types.Float, flag: types.Integer) -> Lowering:
    """Set all bits of `value` if `flag` is positive. A select of floats would not vectorise."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        value, flag = arguments
        mask = builder.ashr(builder.neg(flag), _INT64(63))
        return builder.bitcast(builder.or_(builder.bitcast(value, _INT64), mask), _DOUBLE)

    return types.float64(types.float64, types.int64), generate


@intrinsic
def store_output(
    _: TypingContext,
    output: types.Type,
    row: types.Integer,
    index: types.Integer,
    value: types.Float,
) -> Lowering:
    """Store `value` in a float64 operand, unless `output` is None."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        if output != types.none:
            array, row, index, value = arguments
            pointer = _get_item_pointer(context, builder, output, array, row, index)
            store = builder.store(value, builder.bitcast(pointer, _DOUBLE.as_pointer()))
            store.set_metadata("alias.scope", _get_output_scope(builder.module))

    return types.void(output, types.int64, types.int64, types.float64), generate


def _get_output_scope(module: ir.Module) -> ir.MDValue:
    """Return the alias scope that tells LLVM that the output overlaps no input.

    Without it, LLVM checks at run time, and sums in another order when the arrays are adjacent.
    """
    domain = module.add_metadata(["errfold"])
    return module.add_metadata([module.add_metadata(["output", domain])])


def _get_item_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    operand_type: types.Array,
    array: ir.Value,
    row: ir.Value,
    index: ir.Value,
) -> ir.Value:
    operand = context.make_array(operand_type)(context, builder, array)
    start = operand.data
    if operand_type.ndim == 2:
        byte_offset = builder.mul(row, builder.extract_value(operand.strides, 0))
        byte_pointer = builder.bitcast(start, ir.IntType(8).as_pointer())
        start = builder.bitcast(builder.gep(byte_pointer, [byte_offset]), start.type)
    return builder.gep(start, [index], inbounds=True)


@intrinsic
def prefetch(
    _: TypingContext, array: types.Type, row: types.Integer, index: types.Integer
) -> Lowering:
    """Prefetch an item's cache line. `index` may be out of bounds, and `array` may be None."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        if array != types.none:
            operand, row, index = arguments
            row_pointer = _get_item_pointer(context, builder, array, operand, row, _INT64(0))
            pointer = builder.gep(row_pointer, [index])
            _emit_prefetch(builder, builder.bitcast(pointer, cgutils.voidptr_t))

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def prefetch_address(_: TypingContext, address: types.Integer) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


def _emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    # The flags mean: for reading, with maximum locality, into the data cache.
    builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])


def _decode(builder: ir.IRBuilder, bits: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    if dtype.kind == "b":
        return builder.uitofp(builder.icmp_unsigned("!=", bits, bits.type(0)), _DOUBLE)
    if dtype.kind in "iu":
        return _decode_integer(builder, bits, is_signed=dtype.kind == "i")
    if dtype.itemsize == 8:
        return builder.bitcast(bits, _DOUBLE)
    if dtype.itemsize == 2:
        return builder.fpext(_decode_float16(builder, bits), _DOUBLE)
    return builder.fpext(builder.bitcast(bits, _SINGLE), _DOUBLE)


def _decode_integer(builder: ir.IRBuilder, bits: ir.Value, is_signed: bool) -> ir.Value:
    if bits.type.width < 64:
        return builder.sitofp(bits, _DOUBLE) if is_signed else builder.uitofp(bits, _DOUBLE)

    # AVX2 would convert 64-bit integers lane by lane. So each 32-bit word is inserted into the low
    # mantissa bits of a float, whose known value is then subtracted.
    def convert_word(word: ir.Value, scale: float, sign_bit: int = 0) -> ir.Value:
        base = 2.0**52 * scale
        pattern = bits.type(int(np.float64(base).view(np.int64)) | sign_bit)
        biased = builder.bitcast(builder.xor(word, pattern), _DOUBLE)
        return builder.fsub(biased, _DOUBLE(base + sign_bit * scale))

    high = convert_word(builder.lshr(bits, bits.type(32)), 2.0**32, 1 << 31 if is_signed else 0)
    low = convert_word(builder.and_(bits, bits.type(0xFFFFFFFF)), 1.0)
    value = builder.fadd(high, low)
    is_exact = builder.fcmp_ordered("==", builder.fsub(value, high), low)
    return builder.select(is_exact, value, _DOUBLE(math.inf))


def _decode_float16(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
    """Convert the bits of a float16 to a float32."""
    if HAS_FLOAT16_CONVERSION:
        return builder.fpext(builder.bitcast(half, ir.HalfType()), _SINGLE)
    # LLVM's conversion would call a missing runtime function. No step here produces a subnormal
    # float32, which a process in flush-to-zero mode would lose.
    bits = builder.zext(half, _INT32)
    magnitude = builder.and_(bits, _INT32(0x7FFF))
    is_finite = builder.icmp_unsigned("<", magnitude, _INT32(0x7C00))
    exponent_offset = builder.select(is_finite, _INT32((127 - 15) << 23), _INT32((255 - 31) << 23))
    normal = builder.add(builder.shl(magnitude, _INT32(13)), exponent_offset)
    subnormal = builder.fmul(builder.sitofp(magnitude, _SINGLE), _SINGLE(2.0**-24))
    is_subnormal = builder.icmp_unsigned("<", magnitude, _INT32(0x400))
    unsigned = builder.select(is_subnormal, builder.bitcast(subnormal, _INT32), normal)
    sign = builder.shl(builder.and_(bits, _INT32(0x8000)), _INT32(16))
    return builder.bitcast(builder.or_(unsigned, sign), _SINGLE)
