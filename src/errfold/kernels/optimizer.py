"""LLVM's passes, for the instruction-set level. Numba's own depend on its settings and the host."""

import functools

from llvmlite import binding as llvm

from errfold.kernels.processor import create_target_machine

_get_target_machine = functools.cache(create_target_machine)


def simplify_functions(module: llvm.ModuleRef) -> None:
    """Simplify each function once, before copies of it are inlined."""
    for function in module.functions:
        if not function.is_declaration:
            builder = _create_pass_builder(3)
            builder.getFunctionPassManager().run(function, builder)


def optimize_module(module: llvm.ModuleRef) -> None:
    """Inline all callees, and then vectorise the loops."""
    builder = _create_pass_builder(0)
    passes = builder.getModulePassManager()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_jump_threading_pass()
    passes.run(module, builder)
    builder = _create_pass_builder(3)
    builder.getModulePassManager().run(module, builder)


def emit_machine_code(module: llvm.ModuleRef) -> bytes:
    return bytes(_get_target_machine().emit_object(module))


def _create_pass_builder(speed_level: int) -> llvm.PassBuilder:
    options = llvm.create_pipeline_tuning_options(speed_level=speed_level)
    options.loop_vectorization = speed_level > 0
    options.slp_vectorization = False
    return llvm.create_pass_builder(_get_target_machine(), options)
