"""The processor that kernels are compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another than the host."""

import llvmlite.binding as llvm
from numba.core import codegen, config

TRIPLE: str = llvm.get_process_triple()
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

ARM = TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= _ENABLED
BF16_DOT = AVX512 and "avx512bf16" in _ENABLED
# Weights stream a tenth faster there when they bypass the caches. No other processor has been measured.
ZEN = (config.CPU_NAME or llvm.get_host_cpu_name()).startswith("znver")
SUPPORTED = ARM or {"avx2", "fma", "f16c"} <= _ENABLED
NAME = "NEON" if ARM else "AVX-512 with bf16" if BF16_DOT else "AVX-512" if AVX512 else "AVX2"

# The float32 values in a vector register.
LANES = 4 if ARM else 16 if AVX512 else 8
# A tile's sums stay in registers: 24 of the 32 that AVX-512 and NEON have, or 12 of AVX2's 16.
TILE_ROWS = 6
TILE_VECTORS = 4 if ARM or AVX512 else 2
PANEL = TILE_VECTORS * LANES
CACHE_LINE_BYTES = 64
