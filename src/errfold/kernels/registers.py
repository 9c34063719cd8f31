"""Intrinsics for sums held as a tuple of floats, which LLVM keeps in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from llvmlite import ir

from errfold.kernels.deferred import cgutils, intrinsic, types
from errfold.kernels.spec import Slots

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
_INT64 = ir.IntType(64)


class Registers(NamedTuple):
    zeros: tuple[float, ...]
    add: Intrinsic  # (sums, sums) -> sums
    load: Intrinsic  # (array, start, step) -> sums


def _get_pointers(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values, count: int
) -> list[ir.Value]:
    """Return `count` item pointers, for a call whose arguments begin with (array, start, step)."""
    array, start, step = arguments[:3]
    data = context.make_array(signature.args[0])(context, builder, array).data
    pointers = []
    for slot in range(count):
        offset = builder.mul(step, _INT64(slot))
        pointers.append(builder.gep(data, [builder.add(start, offset)], inbounds=True))
    return pointers


@functools.cache
def build_tuple_loader(size: int) -> Intrinsic:
    """Return `load(array, start, step)`, which loads `size` floats as a tuple."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        pointers = _get_pointers(context, builder, signature, arguments, size)
        return cgutils.pack_array(builder, [builder.load(pointer) for pointer in pointers])

    @intrinsic
    def load(
        _: TypingContext, array: types.Array, start: types.Integer, step: types.Integer
    ) -> Lowering:
        return types.UniTuple(types.float64, size)(array, types.int64, types.int64), generate

    return load


@intrinsic
def store_tuple(
    _: TypingContext,
    array: types.Array,
    start: types.Integer,
    step: types.Integer,
    values: types.BaseTuple,
) -> Lowering:
    """Store `values[i]` at the item offset `start + i * step` of `array`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        pointers = _get_pointers(context, builder, signature, arguments, len(values))
        for slot, pointer in enumerate(pointers):
            builder.store(builder.extract_value(arguments[-1], slot), pointer)

    return types.void(array, types.int64, types.int64, values), generate


@intrinsic
def flag_non_finite(_: TypingContext, sums: types.UniTuple) -> Lowering:
    """Return 0.0, or NaN if any of `sums` is not finite."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        values = cgutils.unpack_tuple(builder, arguments[0])
        return functools.reduce(builder.fadd, (builder.fsub(value, value) for value in values))

    return types.float64(sums), generate


@intrinsic
def select_branchless(
    _: TypingContext, condition: types.Boolean, if_true: types.UniTuple, if_false: types.UniTuple
) -> Lowering:
    """Select one of two tuples of floats by masking their bits.

    Given a branch, LLVM moves the additions that follow into it, and often cannot vectorise them.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        def mask_bits(values: ir.Value, is_selected: ir.Value) -> list[ir.Value]:
            mask = builder.sext(is_selected, _INT64)
            floats = cgutils.unpack_tuple(builder, values)
            return [builder.and_(builder.bitcast(value, _INT64), mask) for value in floats]

        is_true, true_values, false_values = arguments
        true_bits = mask_bits(true_values, is_true)
        false_bits = mask_bits(false_values, builder.not_(is_true))
        selected_bits = map(builder.or_, true_bits, false_bits)
        selected = [builder.bitcast(bits, _DOUBLE) for bits in selected_bits]
        return cgutils.pack_array(builder, selected)

    tuple_type = types.UniTuple(types.float64, len(if_true))
    return tuple_type(types.boolean, tuple_type, tuple_type), generate


@functools.cache
def build_registers(slots: Slots) -> Registers:
    @intrinsic
    def add(_: TypingContext, first: types.UniTuple, second: types.UniTuple) -> Lowering:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
        ) -> ir.Value:
            totals, addends = (cgutils.unpack_tuple(builder, sums) for sums in arguments)
            combined = []
            for slot in range(slots.width):
                combined.append(_combine_slot(builder, slots, slot, totals[slot], addends[slot]))
            return cgutils.pack_array(builder, combined)

        sums_type = types.UniTuple(types.float64, slots.width)
        return sums_type(sums_type, sums_type), generate

    return Registers((0.0,) * slots.width, add, build_tuple_loader(slots.width))


def _combine_slot(
    builder: ir.IRBuilder, slots: Slots, slot: int, total: ir.Value, addend: ir.Value
) -> ir.Value:
    if slot >= slots.first_centre:
        return addend
    if slot >= slots.first_maximum:
        # Non-negative floats order as their bits do, and only the integer maximum vectorises.
        total_bits = builder.bitcast(total, _INT64)
        addend_bits = builder.bitcast(addend, _INT64)
        is_greater = builder.icmp_signed(">", addend_bits, total_bits)
        return builder.bitcast(builder.select(is_greater, addend_bits, total_bits), _DOUBLE)
    # Only these additions may be reordered. That vectorises them and preserves the NaN checks.
    return builder.fadd(total, addend, flags=("reassoc", "nsz", "contract"))


def build_stack_allocator(
    size: int | tuple[int, int], element_name: str = "float64"
) -> Callable[[], Any]:
    """Return an intrinsic that allocates an unaliased array of 8-byte items on the stack."""
    shape = size if isinstance(size, tuple) else (size,)
    strides = (8,) if len(shape) == 1 else (8 * shape[-1], 8)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        result_type = signature.return_type
        data = cgutils.alloca_once(
            builder, context.get_data_type(result_type.dtype), size=math.prod(shape)
        )
        data.align = 64
        array = context.make_array(result_type)(context, builder)
        context.populate_array(
            array,
            data=data,
            shape=[*map(_INT64, shape)],
            strides=[*map(_INT64, strides)],
            itemsize=8,
            meminfo=None,
        )
        return array._getvalue()

    @intrinsic
    def allocate(_: TypingContext) -> Lowering:
        return types.Array(getattr(types, element_name), len(shape), "C")(), generate

    return allocate


@intrinsic
def find_lowest_set_bit(_: TypingContext, bits: types.Integer) -> Lowering:
    """Return the index of the lowest set bit. `bits` must not be 0."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return bits(bits), generate


@intrinsic
def count_set_bits(_: TypingContext, bits: types.Integer) -> Lowering:
    return bits(bits), lambda _, builder, __, arguments: builder.ctpop(arguments[0])
