"""The instruction-set level that kernels are compiled for. Hosts of one level share a cache."""

import os

from llvmlite import binding as llvm

# The features that each level of the x86-64 psABI adds to the one before, in LLVM's names.
_X86_LEVELS = {
    "x86-64-v2": "cx16 sahf popcnt sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}

TRIPLE = llvm.get_process_triple()


def _choose_level() -> str:
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name
    if not TRIPLE.startswith("x86_64"):
        return "generic"
    host_features = llvm.get_host_cpu_features()
    level = "x86-64"
    for name, features in _X86_LEVELS.items():
        if not all(host_features.get(feature) for feature in features.split()):
            break
        level = name
    return level


LEVEL = _choose_level()
VECTOR_FLOATS = 8 if LEVEL == "x86-64-v4" else 4  # float64 values in a vector register
HAS_FLOAT16_CONVERSION = LEVEL in ("x86-64-v3", "x86-64-v4") or TRIPLE.startswith(
    ("aarch64", "arm64")
)


def create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    relocation = "static" if TRIPLE.startswith("x86") else "default"
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        LEVEL, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
