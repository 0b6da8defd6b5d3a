"""What this CPU can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it, as they do for numba."""

import llvmlite.binding as llvm
import numba

NAME: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()
JIT_IS_OFF: bool = bool(numba.config.DISABLE_JIT)  # some node packs set this for the whole process
IS_X86: bool = llvm.get_process_triple().startswith("x86_64")


def has(*features: str) -> bool:
    return {f"+{feature}" for feature in features} <= set(FEATURES.split(","))


SUPPORTED = not IS_X86 or has("avx2", "fma", "f16c")  # without F16C a float16 conversion is a segfault
LANES = 16 if has("avx512bw") else 8
