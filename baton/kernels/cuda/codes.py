"""Integer and FP4 weights: their one layout on the GPU, and their upcast in registers, which needs no special hardware.

A row is cut into blocks of 128 columns, and a block into as many parts as a 16-bit word has codes. A word has one
column of each part, the first in its lowest bits. So each part of a tile is a shift and a mask away.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.common import INTERPRETED
from baton.kernels.weight import QuantizedWeight

BLOCK = tl.constexpr(128)
_LEAST_GROUP, _FP4_AS_FLOAT16, _STRIP = tl.constexpr(16), tl.constexpr(2**14), 32

# Each takes one code from each of two words ($1), and then their scales ($2).
# The code's bits move into place, and 2**126 makes up for the exponent's other bias.
_FP4_TO_BFLOAT16 = """{{
.reg .b32 top, rest, factor, zero;
mov.b32 factor, 0x7e807e80; mov.b32 zero, 0x80008000;
shl.b32 top, $1, {}; and.b32 rest, top, 0x70007000; shr.u32 rest, rest, 6; lop3.b32 top, top, 0x80008000, rest, 0xEA;
fma.rn.bf16x2 top, top, factor, zero; fma.rn.bf16x2 $0, top, $2, zero;
}}"""
# The code becomes the last bits of 128 or 1024. Adding $3 takes that and the zero point away, exactly.
_INTEGER_TO_16_BITS = """{{
.reg .b32 code, one, zero;
mov.b32 one, {one}; mov.b32 zero, 0x80008000;
shr.u32 code, $1, {}; lop3.b32 code, code, {mask}, {base}, 0xEA;
fma.rn.{type} code, code, one, $3; fma.rn.{type} $0, code, $2, zero;
}}"""
_BFLOAT16 = {"type": "bf16x2", "one": "0x3f803f80", "base": "0x43004300"}
_FLOAT16 = {"type": "f16x2", "one": "0x3c003c00", "base": "0x64006400"}


def _for_each_part(template: str, *shifts: int, **fields: str) -> tl.constexpr:
    return tl.constexpr(tuple(template.format(shift, **fields) for shift in shifts))


_FP4_BFLOAT16 = _for_each_part(_FP4_TO_BFLOAT16, 12, 8, 4, 0)
_INT4_BFLOAT16 = _for_each_part(_INTEGER_TO_16_BITS, 0, 4, 8, 12, mask="0x000f000f", **_BFLOAT16)
_INT4_FLOAT16 = _for_each_part(_INTEGER_TO_16_BITS, 0, 4, 8, 12, mask="0x000f000f", **_FLOAT16)
_INT8_FLOAT16 = _for_each_part(_INTEGER_TO_16_BITS, 0, 8, mask="0x00ff00ff", **_FLOAT16)


@dataclass(frozen=True, eq=False)
class PackedCodes:
    kind: str
    group: int
    values: Tensor
    """int16, [rows, words]. Zeros fill up the last block."""
    scales: Tensor | None
    """[runs, rows, groups in a run]. A run is 32 bits, the least that Triton reads ahead. None with a single group."""
    zeros: Tensor | None
    """In runs too."""
    row_scales: Tensor | None
    """float32. They multiply a row's sum."""
    order: Tensor | None

    @property
    def constants(self) -> dict[str, Any]:
        return {"KIND": self.kind, "CODE_GROUP": self.group}


def pack_codes(weight: QuantizedWeight) -> PackedCodes:
    rows, width, is_whole = len(weight), weight.columns + -weight.columns % BLOCK.value, weight.scales.shape[1] == 1
    group, row_scales = width if is_whole else weight.group, weight.row_scales
    if weight.kind == "int8":
        halves = functional.pad(weight.values, (0, width - weight.columns)).view(rows, -1, 2, BLOCK.value // 2)
    else:
        pairs = functional.pad(weight.values, (0, (width - weight.columns) // 2))
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).view(rows, -1, 2, 2, BLOCK.value // 4)
        halves = codes[:, :, :, 0] | codes[:, :, :, 1] << 4
    if is_whole:
        row_scales = weight.scales[:, 0].float() * (1 if row_scales is None else row_scales)

    def in_runs(table: Tensor) -> Tensor:
        each = 4 // table.itemsize
        spare = triton.cdiv(width, each * group) * each - table.shape[1]
        return functional.pad(table, (0, spare)).reshape(rows, -1, each).transpose(0, 1).contiguous()

    return PackedCodes(
        weight.kind,
        group,
        halves.mT.reshape(rows, -1).view(torch.int16),
        None if is_whole else in_runs(weight.scales),
        None if weight.zeros is None else in_runs(weight.zeros),
        None if row_scales is None else row_scales.contiguous(),
        weight.order,
    )


def dequantize_rows(weight: PackedCodes, rows: range, columns: int, dtype: torch.dtype) -> Tensor:
    """Their columns stay in the packed order."""
    out = weight.values.new_empty(len(rows), columns, dtype=dtype)
    _dequantize[triton.cdiv(len(rows), _STRIP), triton.cdiv(columns, BLOCK.value)](
        *(weight.values, weight.scales, weight.zeros, weight.row_scales, out, rows.start, rows.stop),
        OUTPUTS=len(weight.values),
        INPUTS=columns,
        WEIGHT_ROW=weight.values.shape[1],
        STRIP=_STRIP,
        **weight.constants,
    )
    return out


@triton.jit(do_not_specialize=["begin", "end"])
def _dequantize(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    begin: tl.int32,
    end: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WEIGHT_ROW: tl.constexpr,
    STRIP: tl.constexpr,
    KIND: tl.constexpr,
    CODE_GROUP: tl.constexpr,
) -> None:
    """One block of some rows."""
    wanted, block = begin + tl.program_id(0).to(tl.int64) * STRIP + tl.arange(0, STRIP), tl.program_id(1)
    rows, columns = tl.minimum(wanted, end - 1), (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    at = weight + rows[:, None] * WEIGHT_ROW
    numbers = upcast_block(at, scales, zeros, (0, rows, block), OUTPUTS, INPUTS, KIND, CODE_GROUP, tl.float32)
    if row_scales is not None:
        numbers *= tl.load(row_scales + rows)[:, None]
    inside = (wanted < end)[:, None] & (columns < INPUTS)
    tl.store(out + (wanted - begin)[:, None] * INPUTS + columns, numbers.to(out.dtype.element_ty), inside)


@triton.jit
def upcast_block(
    row_starts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    place: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK], without the row scales. `place` is the expert, the rows and the block."""
    WORDS: tl.constexpr = BLOCK // 2 if KIND == "int8" else BLOCK // 4
    words = tl.load(row_starts + (tl.arange(0, WORDS) + place[2] * WORDS)[None, :])
    first = _upcast_part(words, scales, zeros, place, OUTPUTS, INPUTS, KIND, GROUP, dtype, 0)
    second = _upcast_part(words, scales, zeros, place, OUTPUTS, INPUTS, KIND, GROUP, dtype, 1)
    if KIND == "int8":
        parts = tl.permute(tl.join(first, second), (0, 2, 1))
    else:
        third = _upcast_part(words, scales, zeros, place, OUTPUTS, INPUTS, KIND, GROUP, dtype, 2)
        fourth = _upcast_part(words, scales, zeros, place, OUTPUTS, INPUTS, KIND, GROUP, dtype, 3)
        parts = tl.permute(tl.join(tl.join(first, third), tl.join(second, fourth)), (0, 2, 3, 1))
    return tl.reshape(parts, [words.shape[0], BLOCK])


@triton.jit
def _upcast_part(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    place: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    dtype: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    BITS: tl.constexpr = 8 if KIND == "int8" else 4
    factors, points = tl.full([1, 1], 1, tl.float32), tl.full([1, 1], 1 << BITS - 1, tl.float32)
    if scales is not None:
        factors = _by_column(scales, place, OUTPUTS, INPUTS, GROUP, words.shape[1], PART)
    if zeros is not None:
        points = _by_column(zeros, place, OUTPUTS, INPUTS, GROUP, words.shape[1], PART)

    # Two at a time in 16 bits, unless bfloat16 is too short for the codes, or float16 too narrow for the scales.
    IN_BFLOAT16: tl.constexpr = dtype == tl.bfloat16 and BITS == 4 and not INTERPRETED
    SCALE: tl.constexpr = dtype if scales is None else scales.dtype.element_ty
    IN_FLOAT16: tl.constexpr = dtype == tl.float16 and SCALE.is_fp16() and not INTERPRETED
    if KIND == "fp4" and IN_BFLOAT16:
        inputs = [words, tl.broadcast_to(factors.to(dtype), words.shape)]
        result = tl.inline_asm_elementwise(_FP4_BFLOAT16[PART], "=r,r,r", inputs, tl.bfloat16, is_pure=True, pack=2)
    elif KIND == "fp4":
        codes = words >> 4 * PART
        numbers = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32)
        result = (numbers * _FP4_AS_FLOAT16 * factors).to(dtype)
    elif IN_BFLOAT16 or IN_FLOAT16:
        offsets = tl.broadcast_to(((-128 if IN_BFLOAT16 else -1024) - points).to(dtype), words.shape)
        inputs = [words, tl.broadcast_to(factors.to(dtype), words.shape), offsets]
        PTX: tl.constexpr = (_INT4_BFLOAT16 if IN_BFLOAT16 else _INT4_FLOAT16 if BITS == 4 else _INT8_FLOAT16)[PART]
        result = tl.inline_asm_elementwise(PTX, "=r,r,r,r", inputs, offsets.dtype, is_pure=True, pack=2)
    else:  # as the last bits of 2**23, since a GPU is slow to convert integers
        raised = (words.to(tl.int32) >> BITS * PART & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True)
        result = ((raised - (points + 2**23)) * factors).to(dtype)
    return result


@triton.jit
def _by_column(
    table: tl.tensor,
    place: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """A part's scales or zero points, in float32. They are one column unless a group can begin inside the part."""
    result = _entry(table, place, OUTPUTS, INPUTS, GROUP, PART * WIDTH)
    for start in tl.static_range(_LEAST_GROUP, WIDTH, _LEAST_GROUP):
        if start % (GROUP & -GROUP) == 0:
            later = _entry(table, place, OUTPUTS, INPUTS, GROUP, PART * WIDTH + start)
            result = tl.where(tl.arange(0, WIDTH)[None, :] < start, result, later)
    return result


@triton.jit
def _entry(
    table: tl.tensor,
    place: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN: tl.constexpr,
) -> tl.tensor:
    """Each row's, for this column of the block."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    RUN: tl.constexpr = 32 // BITS * GROUP
    RUNS: tl.constexpr = ((INPUTS + BLOCK - 1) // BLOCK * BLOCK + RUN - 1) // RUN
    # Runs begin at multiples of this. Columns between two of them get the same expression, and so one load.
    STEP: tl.constexpr = (BLOCK | RUN) & -(BLOCK | RUN)
    expert, rows, block = place
    run = (block * BLOCK + COLUMN // STEP * STEP) // RUN
    bits = tl.load(table.to(tl.pointer_type(tl.int32)) + (expert * RUNS + run) * OUTPUTS + rows)
    bits >>= (block * BLOCK + COLUMN) % RUN // GROUP * BITS
    if BITS == 8:
        entries = bits & 255
    else:
        entries = bits.to(tl.int16 if BITS == 16 else tl.int32).to(table.dtype.element_ty, bitcast=True)
    return entries.to(tl.float32)[:, None]
