"""FP8 and MXFP4 weights, upcast in registers, so that they need no hardware of their own."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.common import INTERPRETED
from baton.kernels.weight import FP8_AS_FLOAT16, MXFP4_GROUP, Mxfp4Weight

MXFP4_BLOCK = 4 * MXFP4_GROUP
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
# The same for one code of each of two words, with 2**126, and then their scales.
_FP4_TO_BFLOAT16 = """{
.reg .b32 top, rest, factor, zero;
mov.b32 factor, 0x7e807e80; mov.b32 zero, 0x80008000;
shl.b32 top, $1, SHIFT; and.b32 rest, top, 0x70007000; shr.u32 rest, rest, 6; lop3.b32 top, top, 0x80008000, rest, 0xEA;
fma.rn.bf16x2 top, top, factor, zero; fma.rn.bf16x2 $0, top, $2, zero;
}"""
_FP4_BY_GROUP = tl.constexpr(tuple(_FP4_TO_BFLOAT16.replace("SHIFT", str(12 - 4 * group)) for group in range(4)))


@dataclass(frozen=True, eq=False)
class PackedMxfp4:
    """In blocks of four groups, so that a tile of words upcasts to each group's tile with no move between threads."""

    values: Tensor
    """int16, [rows, blocks * 32]: a word has one column of each of its block's groups, the first in its lowest bits."""
    scales: Tensor
    """int32, [rows, blocks]: a byte for each group, in the same order."""


def pack_mxfp4(weight: Mxfp4Weight) -> PackedMxfp4:
    """Zeros fill up the last block."""
    rows, spare = len(weight), -weight.scales.shape[1] % 4
    pairs = functional.pad(weight.values, (0, spare * MXFP4_GROUP // 2))
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).view(rows, -1, 2, 2, MXFP4_GROUP)
    words = (codes[:, :, :, 0] | codes[:, :, :, 1] << 4).mT.reshape(rows, -1).view(torch.int16)
    return PackedMxfp4(words, functional.pad(weight.scales, (0, spare)).contiguous().view(torch.int32))


@triton.jit
def upcast_fp8(fp8_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not INTERPRETED:
        result = tl.inline_asm_elementwise(_FP8_TO_BFLOAT16, "=r,=r,r", [fp8_bits], tl.bfloat16, is_pure=True, pack=4)
    else:  # sign extension fills the top two bits, and the second must be cleared
        result = (((fp8_bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * _FP8_AS_FLOAT16).to(dtype)
    return result


@triton.jit
def upcast_mxfp4(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """One block of each row."""
    even = tl.join(_upcast_group(words, scales, 0, dtype), _upcast_group(words, scales, 2, dtype))
    odd = tl.join(_upcast_group(words, scales, 1, dtype), _upcast_group(words, scales, 3, dtype))
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1)), [words.shape[0], 4 * words.shape[1]])


@triton.jit
def _upcast_group(words: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A scale's bits are the exponent of a float32."""
    factors = ((scales >> 8 * GROUP & 255) << 23).to(tl.float32, bitcast=True)[:, None]
    if dtype == tl.bfloat16 and not INTERPRETED:
        inputs = [words, tl.broadcast_to(factors.to(tl.bfloat16), words.shape)]
        result = tl.inline_asm_elementwise(_FP4_BY_GROUP[GROUP], "=r,r,r", inputs, tl.bfloat16, is_pure=True, pack=2)
    else:
        codes = words >> 4 * GROUP
        numbers = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32)
        result = (numbers * _FP4_AS_FLOAT16 * factors).to(dtype)
    return result
