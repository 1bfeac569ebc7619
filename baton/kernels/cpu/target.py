"""What this processor can do, and the array types that kernels read.

Numba has no 8- or 16-bit floats, so an array's integer type says how to read its bits.
"""

import platform
from typing import Any

import numba
import numpy as np
from llvmlite import binding

Array = np.ndarray[Any, Any]

FLOAT16_BITS = np.int16
BFLOAT16_BITS = np.uint16
# They load FP8_AS_FLOAT16 times too small.
FP8_BITS = np.int8
# Element i of a vector shares a word with element i + WIDTH / 2, so a shift and a mask widen them both.
BFLOAT16_PAIRS = np.uint32
# A word holds two consecutive terms of one sum, which a dot instruction takes as they are.
BFLOAT16_TERMS = np.int32

_OVERRIDE = numba.config.CPU_FEATURES
FEATURES = (binding.get_host_cpu_features().flatten() if _OVERRIDE is None else _OVERRIDE).split(",")
CPU_NAME = binding.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
SUPPORTED = "+f16c" in FEATURES or not IS_X86
HAS_AVX512 = "+avx512f" in FEATURES
# A tile takes 16 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32.
WIDTH, TILE_ROWS = (32, 8) if HAS_AVX512 else (16, 6)
# On AMD's processors, the only ones with SSE4a, it doubles the rate of arithmetic. It is untried on Intel's.
HAS_DOT = "+avx512bf16" in FEATURES and "+sse4a" in FEATURES
# Weights are read as this many far-apart streams. The processor prefetches each by itself, and so keeps more of memory
# in flight than software can: on Ice Lake a quarter more, and also while it computes.
STREAMS = 8
# How far ahead in each stream software moves them on, into the L1 cache.
STREAM_AHEAD = 512
