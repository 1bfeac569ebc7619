"""Our own matrix products: of a few rows, with prefetching; with quantized weights; and with each row's expert.

Those are upcast in registers unless the activations are FP8 too, so any GPU that Triton supports runs them.
An FP8 scale multiplies the sum over its group of columns, not each weight.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.codes import BLOCK, PackedCodes, upcast_block
from baton.kernels.cuda.common import INTERPRETED, Tiling, activate, describe_activation, product, wait_for_inputs
from baton.kernels.cuda.narrow import upcast_fp8
from baton.kernels.device import GpuInfo
from baton.kernels.weight import Fp8Weight

# While it waits for its inputs, a program asks the L2 cache for this much of each of its rows of weights.
PREFETCH_BYTES = 2048
_CACHE_LINE = tl.constexpr(128)
_MOST_REGISTERS = 255

Matrix = Tensor | Fp8Weight | PackedCodes


@dataclass(frozen=True)
class Routes:
    """A pair is a token and one of its experts, numbered token * active + rank."""

    pairs: Tensor
    """[experts, tokens]: each expert's pairs come first in its row."""
    counts: Tensor
    active: int


def choose_tiling(rows: int, x_size: int, weight_size: int, *, routed: bool) -> Tiling:
    """For this many rows a matrix, and these bytes an element. `baton gpu-check` sweeps these sizes."""
    if x_size == 4:  # float32 products do not use tensor cores, and need far more registers
        return Tiling(16, 32, 64, 4, 3)
    if rows <= 16:
        return Tiling(16, 64, 256 // weight_size, 4, 4) if routed else Tiling(16, 32, 512 // weight_size, 4, 5)
    if rows <= 64:
        return Tiling(64, 64, 128, 4, 4)
    return Tiling(128, 128, 64, 8, 3) if weight_size == 2 else Tiling(64, 128, 128, 8, 4)


def multiply(
    x: Tensor | Fp8Weight,
    weight: Matrix,
    dtype: torch.dtype,
    gpu_info: GpuInfo,
    *,
    bias: Tensor | None = None,
    activation: ExpertActivation | None = None,
    routes: Routes | None = None,
    rows_each: int = 0,
    tiling: Tiling | None = None,
) -> Tensor:
    """If the `activation` has a gate, that is the first half of the weight's rows. Scales lie group by group.

    With `routes`, `weight` and `bias` have an entry for each expert, and the result a row for each pair. Then `x` has a
    row for each token if there is an activation, and otherwise one for each pair. An expert can expect `rows_each`.
    """
    (x, x_scales), (values, scales), constants = _parts(x), _parts(weight), describe_activation(activation)
    outputs, inputs, experts = values.shape[-2], x.shape[1], len(routes.counts) if routes else 1
    group = min(weight.group, inputs) if isinstance(weight, Fp8Weight) else inputs
    rows = routes.pairs.shape[1] * routes.active if routes else len(x)
    out = x.new_empty(rows, outputs // constants["SIDES"], dtype=dtype)
    if isinstance(weight, Fp8Weight) and x_scales is None:
        values = values.view(torch.int8)

    tiling = tiling or choose_tiling(rows_each or rows, x.itemsize, values.itemsize, routed=bool(routes))
    depth = max(32, min(tiling.depth, triton.next_power_of_2(group)))
    tables: tuple[Tensor | None, ...] = None, None
    if isinstance(weight, PackedCodes):
        depth, tables, constants = BLOCK.value, (weight.scales, weight.zeros), constants | weight.constants
    stage_bytes = depth * (tiling.rows * x.itemsize + tiling.columns * values.itemsize * values.shape[-1] // inputs)
    # An upper bound: each expert may end in a part-filled tile.
    tiles = min(rows, (rows + experts * (tiling.rows - 1)) // tiling.rows)
    ahead = min(PREFETCH_BYTES, 1 << (values.shape[-1] * values.itemsize).bit_length() - 1)
    # Unless it is told that it may have more, ptxas would rather spill a few.
    is_near_128_registers = isinstance(weight, PackedCodes) and (tiling.warps == 4 or gpu_info.capability >= (10, 0))
    is_near_128_registers |= isinstance(weight, Fp8Weight) and gpu_info.capability == (8, 0)
    _multiply[(tiles * triton.cdiv(outputs, tiling.columns),)](
        *(x, x_scales, values, scales, *tables, bias, out),
        *((routes.pairs, routes.counts, routes.pairs.shape[1]) if routes else (None, None, rows)),
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUP=group,
        EXPERTS=experts,
        EXPERT_SPAN=triton.next_power_of_2(experts),
        PAIRS_PER_ROW=routes.active if routes and activation else 1,
        WEIGHT_ROW=values.shape[-1],
        **constants,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=depth,
        LINES_AHEAD=ahead // _CACHE_LINE.value if gpu_info.has_pdl and not routes else 0,
        num_warps=tiling.warps,
        num_stages=max(1, min(tiling.stages, int(0.9 * gpu_info.shared_memory) // stage_bytes)),
        maxnreg=_MOST_REGISTERS if is_near_128_registers else None,
        launch_pdl=gpu_info.has_pdl,
    )
    return out


def _parts(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    if isinstance(matrix, PackedCodes):
        return matrix.values, matrix.row_scales
    return (matrix, None) if isinstance(matrix, Tensor) else (matrix.values, matrix.scales)


@triton.jit(do_not_specialize=["tokens", "x_rows"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    code_scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    x_rows: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    WEIGHT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIDES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LINES_AHEAD: tl.constexpr,
    KIND: tl.constexpr = None,
    CODE_GROUP: tl.constexpr = None,
) -> None:
    """It computes a tile transposed, since tensor cores take a short side and an upcast one only that way round."""
    STRIPS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    STEPS: tl.constexpr = (GROUP + DEPTH - 1) // DEPTH
    tile, first_column = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS * (COLUMNS // SIDES)
    each = tl.arange(0, COLUMNS)  # a gate lies beside what it multiplies
    columns = tl.minimum(first_column + each // SIDES, OUTPUTS // SIDES - 1) + each % SIDES * (OUTPUTS // SIDES)
    weight_at = weight + columns.to(tl.int64)[:, None] * WEIGHT_ROW
    if LINES_AHEAD > 0 and not INTERPRETED:
        lines = weight_at + tl.arange(0, LINES_AHEAD)[None, :] * (
            8 * _CACHE_LINE // weight.dtype.element_ty.primitive_bitwidth
        )
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
    wait_for_inputs()

    if pairs is None:
        rows, expert = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS), 0
        is_row = rows < tokens
    else:
        experts = tl.arange(0, EXPERT_SPAN)
        tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
        if tile >= tl.sum(tiles):
            return  # a spare tile reads no weights
        is_earlier = tl.cumsum(tiles) <= tile
        expert = tl.sum(is_earlier.to(tl.int64))
        places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_row = places < tl.load(counts + expert)
        rows = tl.load(pairs + expert * tokens + places, is_row, 0).to(tl.int64)
        weight_at += expert * OUTPUTS * WEIGHT_ROW

    sources = rows // PAIRS_PER_ROW
    x_at, total = x + (sources * INPUTS)[None, :], tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(GROUPS * STEPS):  # no step crosses from one group into the next
        within = step % STEPS * DEPTH + tl.arange(0, DEPTH)
        at = step // STEPS * GROUP + within
        is_even: tl.constexpr = GROUP % DEPTH == 0 and INPUTS % GROUP == 0
        exists = tl.full([DEPTH], 1, tl.int1) if is_even else (within < GROUP) & (at < INPUTS)
        if KIND is not None:
            left = upcast_block(
                weight_at,
                code_scales,
                zeros,
                (expert, columns, step),
                OUTPUTS,
                INPUTS,
                KIND,
                CODE_GROUP,
                x.dtype.element_ty,
            )
        else:
            left = tl.load(weight_at + at[None, :], exists[None, :], 0.0)
        right = tl.load(x_at + at[:, None], exists[:, None] & is_row[None, :], 0.0)
        if left.dtype == tl.int8:
            left = upcast_fp8(left, right.dtype)
        if GROUPS == 1:
            total = product(left, right, total)
        else:
            group = step // STEPS
            scaled = product(left, right) * tl.load(scales + (expert * GROUPS + group) * OUTPUTS + columns)[:, None]
            if x_scales is not None:
                scaled *= tl.load(x_scales + group * x_rows + sources, is_row, 0.0)[None, :]
            total += scaled

    if GROUPS == 1 and scales is not None:
        total *= tl.load(scales + expert * OUTPUTS + columns)[:, None]
        if x_scales is not None:
            total *= tl.load(x_scales + sources, is_row, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + columns).to(tl.float32)[:, None]
    result = tl.trans(total).to(out.dtype.element_ty)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, [ROWS, COLUMNS // 2, 2])) if SIDES == 2 else (result, result)
        result = activate(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, ALPHA, LIMIT).to(out.dtype.element_ty)
    kept = (first_column + tl.arange(0, COLUMNS // SIDES))[None, :]
    tl.store(out + rows[:, None] * (OUTPUTS // SIDES) + kept, result, is_row[:, None] & (kept < OUTPUTS // SIDES))
