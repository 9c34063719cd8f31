"""A lock-free work queue in an int64 array, from which kernels on several threads claim work."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from errfold.kernels.deferred import intrinsic, types

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import BaseContext, Lowering, Signature, TypingContext, Values

# The indices of the queue's words. Each counter has a separate cache line.
UNCLAIMED = 0  # the number of partitions that no thread has claimed
DONE = 8  # the number of finished partitions
FAILED = 16  # nonzero if a partition raised an exception
_JOB = 24  # the start of the published job
QUEUE_WORDS = 256

_MEMORY_ORDER = "seq_cst"


def _get_word_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    queue_type: types.Array,
    queue: ir.Value,
    index: ir.Value,
) -> ir.Value:
    return builder.gep(context.make_array(queue_type)(context, builder, queue).data, [index])


@intrinsic
def atomic_load(_: TypingContext, queue: types.Array, index: types.Integer) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        pointer = _get_word_pointer(context, builder, queue, *arguments)
        return builder.load_atomic(pointer, _MEMORY_ORDER, 8)

    return types.int64(queue, types.int64), generate


@intrinsic
def atomic_add(
    _: TypingContext, queue: types.Array, index: types.Integer, amount: types.Integer
) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        array, index, amount = arguments
        pointer = _get_word_pointer(context, builder, queue, array, index)
        builder.atomic_rmw("add", pointer, amount, _MEMORY_ORDER)

    return types.void(queue, types.int64, types.int64), generate


@intrinsic
def compare_and_swap(
    _: TypingContext,
    queue: types.Array,
    index: types.Integer,
    expected: types.Integer,
    desired: types.Integer,
) -> Lowering:
    """Set `queue[index]` to `desired` if it equals `expected`, and return whether it did."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        array, index, expected, desired = arguments
        pointer = _get_word_pointer(context, builder, queue, array, index)
        return builder.extract_value(builder.cmpxchg(pointer, expected, desired, _MEMORY_ORDER), 1)

    return types.boolean(queue, types.int64, types.int64, types.int64), generate


def _get_job_pointer(
    context: BaseContext, builder: ir.IRBuilder, queue_type: types.Array, arguments: Values
) -> ir.Value:
    queue, job = arguments
    assert context.get_abi_sizeof(job.type) <= 8 * (QUEUE_WORDS - _JOB)
    pointer = _get_word_pointer(context, builder, queue_type, queue, ir.IntType(64)(_JOB))
    return builder.bitcast(pointer, job.type.as_pointer())


@intrinsic
def publish_job(_: TypingContext, queue: types.Array, job: types.BaseTuple) -> Lowering:
    """Store `job`, a tuple of arrays. The publisher must keep them alive until the job is done."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        builder.store(arguments[1], _get_job_pointer(context, builder, queue, arguments), align=8)

    return types.void(queue, job), generate


@intrinsic
def read_job(_: TypingContext, queue: types.Array, prototype: types.BaseTuple) -> Lowering:
    """Load the published job, which must have the type of `prototype`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        return builder.load(_get_job_pointer(context, builder, queue, arguments), align=8)

    return prototype(queue, prototype), generate
