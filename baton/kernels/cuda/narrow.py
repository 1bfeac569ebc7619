"""FP8 weights and KV. Kernels take them as int8 and convert the bits themselves, so they need no FP8 hardware."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.common import INTERPRETED, limited
from baton.kernels.weight import FP8, FP8_AS_FLOAT16

_FP8_AS_FLOAT16 = tl.constexpr(FP8_AS_FLOAT16)
# Four FP8 values to bfloat16: each one's bits move into place, and 2**120 makes up for the exponent's other bias.
_FP8_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 low, high, rest, factor, zero;
mov.b32 factor, 0x7b807b80; mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x1404; prmt.b32 high, $2, 0, 0x3424;
and.b32 rest, low, 0x7f007f00; shr.u32 rest, rest, 4; lop3.b32 low, low, 0x80008000, rest, 0xEA;
and.b32 rest, high, 0x7f007f00; shr.u32 rest, rest, 4; lop3.b32 high, high, 0x80008000, rest, 0xEA;
fma.rn.bf16x2 $0, low, factor, zero; fma.rn.bf16x2 $1, high, factor, zero;
}""")


def as_bits(tensor: Tensor) -> Tensor:
    """Before compute capability 8.9, Triton refuses even a pointer to FP8."""
    return tensor.view(torch.int8) if tensor.dtype == FP8 else tensor


@triton.jit
def upcast_fp8(fp8_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not INTERPRETED:
        result = tl.inline_asm_elementwise(_FP8_TO_BFLOAT16, "=r,=r,r", [fp8_bits], tl.bfloat16, is_pure=True, pack=4)
    else:  # sign extension fills the top two bits, and the second must be cleared
        result = (((fp8_bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * _FP8_AS_FLOAT16).to(dtype)
    return result


@triton.jit
def load_kv(at: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, mask, 0.0)
    return upcast_fp8(stored, dtype) if stored.dtype == tl.int8 else stored


@triton.jit
def store_kv(at: tl.tensor, x: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    """It saturates, and rounds to nearest even."""
    x = limited(x.to(tl.float32), LARGEST)
    tl.store(at, _round_to_fp8(x) if at.dtype.element_ty == tl.int8 else x.to(at.dtype.element_ty), mask)


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    # 20 bits go, and the exponent counts from 120 lower.
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    # The last bit of 2**14 is worth the least subnormal, so the sum rounds to a count of those.
    subnormal = (size + 2**14).to(tl.int32, bitcast=True) & 15
    magnitude = tl.where(x == x, tl.where(size < 1 / 64, subnormal, normal), 0x7F)
    return (magnitude | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
