"""The innermost loop, emitted as LLVM IR, since Numba cannot attach loop metadata."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from errfold.kernels.deferred import cgutils, intrinsic, types

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import (
        BaseContext,
        Dispatcher,
        Intrinsic,
        Lowering,
        Signature,
        TypingContext,
        Values,
    )


def build_sum_loop(term: Dispatcher, add: Intrinsic, interleave_count: int | None) -> Intrinsic:
    """Return `sum_range(sums, start, stop, term_arguments)`.

    It adds `term(index, *term_arguments)` to `sums` for each index in `range(start, stop)`. An
    iteration processes `interleave_count` vectors, or as many as LLVM chooses if that is None.
    """

    @intrinsic
    def sum_range(
        typing_context: TypingContext,
        sums: types.UniTuple,
        start: types.Integer,
        stop: types.Integer,
        term_arguments: types.BaseTuple,
    ) -> Lowering:
        term_type = typing_context.resolve_value_type(term)
        term_signature = typing_context.resolve_function_type(
            term_type, (types.int64, *term_arguments), {}
        )
        add_type = typing_context.resolve_value_type(add)
        add_signature = typing_context.resolve_function_type(add_type, (sums, sums), {})

        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
        ) -> ir.Value:
            initial_sums, start, stop, packed_arguments = arguments
            call_term = context.get_function(term_type, term_signature)
            call_add = context.get_function(add_type, add_signature)
            total = cgutils.alloca_once_value(builder, initial_sums)
            unpacked_arguments = cgutils.unpack_tuple(builder, packed_arguments)
            with cgutils.for_range(builder, start=start, count=stop) as loop:
                addend = call_term(builder, [loop.index, *unpacked_arguments])
                builder.store(call_add(builder, [builder.load(total), addend]), total)
                last_block = builder.block
            if interleave_count:
                metadata = _create_loop_metadata(builder.module, interleave_count)
                last_block.terminator.set_metadata("llvm.loop", metadata)
            return builder.load(total)

        return sums(sums, types.int64, types.int64, term_arguments), generate

    return sum_range


def _create_loop_metadata(module: ir.Module, interleave_count: int) -> ir.MDValue:
    hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(interleave_count)])
    metadata = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    metadata.operands = (metadata, hint)  # LLVM requires a self-reference as the first operand
    return metadata
