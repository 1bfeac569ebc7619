"""Loads of quantized weights, which come as a vector for each term that an element holds.

FP8 has float32 scales. MXFP4 is NIBBLES of E2M1, whose scales are bytes of exponents.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from baton.kernels.cpu.simd.emit import F32, FLOATS, I16, I32, VECTOR, WORDS, Emitter, instruction
from baton.kernels.cpu.target import HAS_AVX512, NIBBLES, WIDTH

_I8 = ir.IntType(8)
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# AVX-512 looks a code up in one register. Elsewhere its bits move into a float16, where it is too small.
_LOOKS_UP = HAS_AVX512 and WIDTH == 32
_E2M1_AS_FLOAT16 = 2.0**14


@instruction(VECTOR)
def load_scale(emit: Emitter) -> Any:
    """load_scale(scales, index): what to multiply the vectors of `load_terms` by."""
    if emit.holds(0, np.float32):
        return emit.widen(0, 1, WIDTH)
    exponents = emit.ir.zext(emit.read(emit.pointer(0, 1), _I8, WIDTH), WORDS)
    scale = emit.ir.bitcast(emit.ir.shl(exponents, WORDS([23] * WIDTH)), FLOATS)
    return scale if _LOOKS_UP else emit.ir.fmul(scale, FLOATS([_E2M1_AS_FLOAT16] * WIDTH))


@instruction(lambda panels, _: types.UniTuple(VECTOR, 2 if panels.dtype == numba.from_dtype(NIBBLES) else 1))
def load_terms(emit: Emitter) -> Any:
    """load_terms(panels, index): a tuple of vectors."""
    if not emit.holds(0, NIBBLES):
        return cgutils.pack_array(emit.ir, [emit.widen(0, 1, WIDTH)])
    codes, decode = emit.read(emit.pointer(0, 1), _I8, WIDTH), _look_up if _LOOKS_UP else _through_float16
    return cgutils.pack_array(emit.ir, [decode(emit, codes, shift) for shift in (0, 4)])


def _look_up(emit: Emitter, codes: Any, shift: int) -> Any:
    """The instruction heeds only the low four bits of an index."""
    table, words = ir.VectorType(F32, 16)(_E2M1), ir.VectorType(I32, 16)
    halves = [emit.ir.lshr(half, words([shift] * 16)) for half in emit.halves(emit.ir.zext(codes, WORDS))]
    return emit.join(*(emit.call("llvm.x86.avx512.permvar.sf.512", table.type, table, half) for half in halves))


def _through_float16(emit: Emitter, codes: Any, shift: int) -> Any:
    """The sign goes to the top, and the other three bits to either side of the exponent's end."""
    code, shorts = emit.ir, ir.VectorType(I16, WIDTH)
    bits = code.ashr(code.shl(code.zext(codes, shorts), shorts([12 - shift] * WIDTH)), shorts([3] * WIDTH))
    bits = code.and_(bits, shorts([-0x8000 | 0x0E00] * WIDTH))
    return code.fpext(code.bitcast(bits, ir.VectorType(ir.HalfType(), WIDTH)), FLOATS)
