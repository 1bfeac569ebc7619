"""FP8 and MXFP4 weights, upcast in registers, so that they need no hardware of their own."""

import triton
import triton.language as tl

from baton.kernels.cuda.common import INTERPRETED, product
from baton.kernels.weight import FP8_AS_FLOAT16, MXFP4_GROUP

SCALE_GROUP = tl.constexpr(MXFP4_GROUP)
_FP8_AS_FLOAT16, _FP4_AS_FLOAT16 = tl.constexpr(FP8_AS_FLOAT16), tl.constexpr(2**14)
# Four FP8 values to bfloat16: each one's bits move into place, and 2**120 makes up for the exponent's other bias.
_FP8_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 low, high, rest, factor, zero;
mov.b32 factor, 0x7b807b80; mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x1404; prmt.b32 high, $2, 0, 0x3424;
and.b32 rest, low, 0x7f007f00; shr.u32 rest, rest, 4; lop3.b32 low, low, 0x80008000, rest, 0xEA;
and.b32 rest, high, 0x7f007f00; shr.u32 rest, rest, 4; lop3.b32 high, high, 0x80008000, rest, 0xEA;
fma.rn.bf16x2 $0, low, factor, zero; fma.rn.bf16x2 $1, high, factor, zero;
}""")


@triton.jit
def upcast_fp8(fp8_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not INTERPRETED:
        result = tl.inline_asm_elementwise(_FP8_TO_BFLOAT16, "=r,=r,r", [fp8_bits], tl.bfloat16, is_pure=True, pack=4)
    else:  # sign extension fills the top two bits, and the second must be cleared
        result = (((fp8_bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * _FP8_AS_FLOAT16).to(dtype)
    return result


@triton.jit
def mxfp4_product(pairs: tl.tensor, scales: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16 and not INTERPRETED:
        result = tl.dot_scaled(pairs, scales, "e2m1", x, None, "bf16", total, fast_math=True)
    else:  # a code's bits move into a float16, and a scale's into the exponent of a float32
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), [scales.shape[0], scales.shape[1], SCALE_GROUP])
        bits = (codes.to(tl.int16) & 7) << 9 | (codes.to(tl.int16) & 8) << 12
        numbers = bits.to(tl.float16, bitcast=True).to(tl.float32) * _FP4_AS_FLOAT16
        weights = numbers * (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]
        result = product(tl.reshape(weights, [pairs.shape[0], x.shape[0]]).to(x.dtype), x, total)
    return result
