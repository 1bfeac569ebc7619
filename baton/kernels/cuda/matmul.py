"""The matrix products that torch lacks: with FP8 weights, and with each row's own expert.

FP8 weights are upcast in registers and multiplied with 16- or 32-bit activations, so any GPU that Triton supports
runs them. A scale multiplies the sum over its group of columns, not each weight.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import product
from baton.kernels.weight import FP8_AS_FLOAT16, Fp8Weight, Weight

# Up to this many rows for each matrix, a product is bound by reading the weights.
_FEW_ROWS = 32
_FP8_AS_FLOAT16 = tl.constexpr(FP8_AS_FLOAT16)


@dataclass(frozen=True)
class Routes:
    """A pair is a token and one of its experts, numbered token * active + rank."""

    pairs: Tensor
    """[experts, tokens]: each expert's pairs come first in its row."""
    counts: Tensor
    active: int


def multiply(
    x: Tensor, weight: Weight, bias: Tensor | None = None, routes: Routes | None = None, shares: Tensor | None = None
) -> Tensor:
    """With `routes`, `weight` has a matrix for each expert and the result a row for each pair.

    Then `x` has a row for each token, or with `shares`, by which the results are multiplied, one for each pair.
    """
    is_fp8 = isinstance(weight, Fp8Weight)
    values, scales = (
        (weight.values.view(torch.int8), weight.scales) if isinstance(weight, Fp8Weight) else (weight, None)
    )
    outputs, inputs = values.shape[-2:]
    group = min(weight.group, inputs) if isinstance(weight, Fp8Weight) else inputs
    experts, tokens = routes.pairs.shape if routes else (1, len(x))
    out = x.new_empty(tokens * routes.active if routes else tokens, outputs)

    # Two shapes of tile and no more, so that the smallest and the largest step compile all there is at start.
    is_small = len(out) <= _FEW_ROWS * experts or x.itemsize == 4
    rows, columns, depth = (16, 32, 256 // x.itemsize) if is_small else (64, 128, 64)
    # An upper bound: each expert may end in a part-filled tile.
    tiles = min(len(out), (len(out) + experts * (rows - 1)) // rows)
    _multiply[tiles, triton.cdiv(outputs, columns)](
        *(x, values, scales, bias, shares, out),
        *((routes.pairs, routes.counts) if routes else (None, None)),
        tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUP=group,
        EXPERTS=experts,
        EXPERT_SPAN=triton.next_power_of_2(experts),
        PAIRS_PER_ROW=routes.active if routes and shares is None else 1,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=max(32, min(depth, triton.next_power_of_2(group))),
        num_warps=8 if is_fp8 and not is_small else 4,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column, weight_rows = columns < OUTPUTS, columns.to(tl.int64)
    if pairs is None:
        rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        is_row = rows < tokens
    else:
        each = tl.arange(0, EXPERT_SPAN)
        tiles = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS)
        if tile >= tl.sum(tiles):
            return  # a spare tile reads no weights
        is_earlier = tl.cumsum(tiles) <= tile
        expert = tl.sum(is_earlier.to(tl.int64))
        places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_row = places < tl.load(counts + expert)
        rows = tl.load(pairs + expert * tokens + places, is_row, 0).to(tl.int64)
        weight_rows += expert * OUTPUTS

    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    steps: tl.constexpr = (GROUP + DEPTH - 1) // DEPTH
    x_at, weight_at = x + (rows // PAIRS_PER_ROW * INPUTS)[:, None], weight + (weight_rows * INPUTS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(groups * steps):  # no step crosses from one group into the next
        within = step % steps * DEPTH + tl.arange(0, DEPTH)
        at = step // steps * GROUP + within
        exists = (within < GROUP) & (at < INPUTS)
        left = tl.load(x_at + at[None, :], is_row[:, None] & exists[None, :], 0.0)
        right = tl.load(weight_at + at[:, None], exists[:, None] & is_column[None, :], 0)
        if scales is None:
            total += product(left, right)
        else:
            # Sign extension fills the top two bits, and the second must be cleared.
            upcast = ((right.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(left.dtype)
            scale = tl.load(scales + weight_rows * groups + step // steps, is_column, 0.0) * _FP8_AS_FLOAT16
            total += product(left, upcast) * scale[None, :]

    if bias is not None:
        total += tl.load(bias + columns, is_column, 0.0).to(tl.float32)[None, :]
    if shares is not None:
        total *= tl.load(shares + rows, is_row, 0.0)[:, None]
    result_at = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(result_at, total.to(out.dtype.element_ty), is_row[:, None] & is_column[None, :])
