"""A SIMD vector of float64 as a Numba type, for loops that LLVM would not vectorise by itself.

Vectors add, subtract and multiply lane by lane. LLVM splits them to fit the CPU's registers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from errfold.kernels.deferred import extending, intrinsic, types
from errfold.kernels.processor import VECTOR_FLOATS

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import (
        BaseContext,
        Intrinsic,
        Lowering,
        Signature,
        TypingContext,
        Values,
    )

LANES = 2 * VECTOR_FLOATS  # so that a sorting network can hold eight vectors in registers
VECTOR_BYTES = 8 * LANES  # the size of a vector in bytes

_DOUBLE = ir.DoubleType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_IR_VECTOR = ir.VectorType(_DOUBLE, LANES)


type Vector = Any  # a value of the vector type in a kernel, or the type itself in an intrinsic


@functools.cache
def _get_vector_type() -> Vector:
    """Register the Numba type of `LANES` float64 values, with its operators, and return it."""

    class VectorType(types.Type):  # type: ignore[misc]
        pass

    @extending.register_model(VectorType)
    class VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
        def __init__(self, model_manager: object, vector_type: Vector) -> None:
            super().__init__(model_manager, vector_type, _IR_VECTOR)

    _overload_operator(operator.add, "fadd")
    _overload_operator(operator.sub, "fsub")
    _overload_operator(operator.mul, "fmul")
    return VectorType("errfold_lanes")


def _build_binary_intrinsic(
    emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
) -> Intrinsic:
    @intrinsic
    def apply(_: TypingContext, a: Vector, b: Vector) -> Lowering:
        vector = _get_vector_type()
        return vector(vector, vector), lambda _, builder, __, arguments: emit(builder, *arguments)

    return apply


def _overload_operator(operation: Callable[..., object], instruction: str) -> None:
    apply = _build_binary_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b))
    extending.overload(operation, inline="always")(
        lambda a, b: (lambda a, b: apply(a, b)) if a == b == _get_vector_type() else None
    )


# In a lane where `a` or `b` is NaN, these return `b`.
vector_min = _build_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
vector_max = _build_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


def _build_comparison(comparison: str) -> Intrinsic:
    """Return a comparison that gives 1.0 in each lane where it holds, and 0.0 elsewhere."""
    ones, zeros = _IR_VECTOR([1.0] * LANES), _IR_VECTOR([0.0] * LANES)
    return _build_binary_intrinsic(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), ones, zeros)
    )


vector_greater_equal = _build_comparison(">=")
vector_equal = _build_comparison("==")


@intrinsic
def broadcast_scalar(_: TypingContext, value: types.Float) -> Lowering:
    """Return a vector with `value` in every lane."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        vector = builder.insert_element(_IR_VECTOR(None), arguments[0], _INT32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)([0] * LANES))

    return _get_vector_type()(types.float64), generate


@intrinsic
def are_finite(_: TypingContext, vector: Vector) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        zero_or_nan = builder.fsub(arguments[0], arguments[0])
        is_nan = builder.fcmp_unordered("uno", zero_or_nan, zero_or_nan)
        nan_bits = builder.bitcast(is_nan, ir.IntType(LANES))
        return builder.icmp_unsigned("==", nan_bits, nan_bits.type(0))

    return types.boolean(_get_vector_type()), generate


@intrinsic
def store_vector(_: TypingContext, address: types.Integer, vector: Vector) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        address, vector = arguments
        builder.store(vector, builder.inttoptr(address, _IR_VECTOR.as_pointer()), align=1)

    return types.void(types.int64, _get_vector_type()), generate


def build_vector_loaders(dtype: np.dtype[Any]) -> tuple[Intrinsic, Intrinsic]:
    """Return `load_contiguous(address)` and `load_strided(address, stride)` for float32 or 64."""
    stored_type = ir.VectorType(_DOUBLE if dtype.itemsize == 8 else ir.FloatType(), LANES)

    def extend_to_double(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        return vector if stored_type == _IR_VECTOR else builder.fpext(vector, _IR_VECTOR)

    def generate_contiguous(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        pointer = builder.inttoptr(arguments[0], stored_type.as_pointer())
        return extend_to_double(builder, builder.load(pointer, align=1))

    def generate_strided(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        address, stride = arguments
        vector = stored_type(None)
        for lane in range(LANES):
            item_address = builder.add(address, builder.mul(stride, _INT64(lane)))
            pointer = builder.inttoptr(item_address, stored_type.element.as_pointer())
            vector = builder.insert_element(vector, builder.load(pointer, align=1), _INT32(lane))
        return extend_to_double(builder, vector)

    return (
        intrinsic(lambda _, address: (_get_vector_type()(types.int64), generate_contiguous)),
        intrinsic(
            lambda _, address, stride: (
                _get_vector_type()(types.int64, types.int64),
                generate_strided,
            )
        ),
    )


load_vector, _ = build_vector_loaders(np.dtype(np.float64))
