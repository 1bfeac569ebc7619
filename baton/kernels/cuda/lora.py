"""LoRA in two launches: one shrinks each token to its adapter's rank, and one expands that and adds it to the result.

Both take the batch a tile of tokens at a time, in its own order, and multiply a tile once for each adapter in it. So
nothing is sorted, and the grids depend on the batch's shape alone, as a CUDA graph needs.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.common import product, wait_for_inputs
from baton.kernels.cuda.elementwise import apply_activation
from baton.kernels.device import GpuInfo
from baton.kernels.interface import Activation, Linear, Lora

# A few tokens would leave most processors idle, so their inputs are divided among up to this many programs.
_MOST_SPLITS = 8


@dataclass(frozen=True)
class TritonLoraLinear:
    base: Linear
    lora: Lora
    gate: Activation | None
    gpu_info: GpuInfo

    def __call__(self, x: Tensor) -> Tensor:
        out = self.base(x)
        _add_lora(out, x.contiguous(), self.lora, self.gpu_info)
        return apply_activation(out, self.gate, self.gpu_info) if self.gate else out


def _add_lora(out: Tensor, x: Tensor, lora: Lora, gpu_info: GpuInfo) -> None:
    (slots, parts, rank, inputs), tokens = lora.a.shape, len(x)
    # Float32 products do not use tensor cores, and need far more registers.
    rows, wide = (16, 32) if x.itemsize == 4 else (32, 128)
    tiles, narrow = triton.cdiv(tokens, rows), min(wide // 2, max(16, triton.next_power_of_2(parts * rank)))
    splits = max(1, min(_MOST_SPLITS, 2 * gpu_info.processors // max(1, tiles), inputs // wide))
    shrunk = x.new_empty(splits, tokens, parts * rank, dtype=torch.float32)
    shared = {"PARTS": parts, "RANK": rank, "ROWS": rows, "num_stages": 3, "launch_pdl": gpu_info.has_pdl}
    _shrink[tiles * triton.cdiv(parts * rank, narrow), splits, slots](
        x, lora.a, lora.ranks, lora.token_slots, shrunk, tokens, INPUTS=inputs, COLUMNS=narrow, DEPTH=wide, **shared
    )
    strips = sum(triton.cdiv(end - start, wide) for start, end in pairwise((0, *lora.ends)))
    _expand[tiles, strips](
        *(shrunk, lora.b, lora.ranks, lora.token_slots, out, tokens, splits),
        ENDS=tuple(lora.ends),
        COLUMNS=wide,
        DEPTH=16 if rank <= 16 else 32,
        **shared,
    )


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    token_slots: tl.tensor,
    shrunk: tl.tensor,
    tokens: tl.int32,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile's tokens that have one slot, over a share of the inputs. The parts' ranks lie side by side."""
    wait_for_inputs()
    STRIPS: tl.constexpr = (PARTS * RANK + COLUMNS - 1) // COLUMNS
    split, slot = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows = (tl.program_id(0) // STRIPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    is_row = tl.load(token_slots + rows, rows < tokens, -1) == slot
    is_column = columns % RANK < tl.load(ranks + slot * PARTS + columns // RANK, columns < PARTS * RANK, 0)
    if (tl.max(is_row.to(tl.int32)) == 0) | (tl.max(is_column.to(tl.int32)) == 0):
        return
    x_at, a_at = x + rows[:, None] * INPUTS, a + (slot * PARTS * RANK + columns)[None, :] * INPUTS
    steps, total = tl.cdiv((INPUTS + DEPTH - 1) // DEPTH, tl.num_programs(1)), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        at = (split * steps + step) * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(x_at + at[None, :], is_row[:, None] & (at < INPUTS)[None, :], 0.0)
        total = product(left, tl.load(a_at + at[:, None], (at < INPUTS)[:, None] & is_column[None, :], 0.0), total)
    target = shrunk + (split * tokens + rows)[:, None] * (PARTS * RANK) + columns[None, :]
    tl.store(target, total, is_row[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["tokens", "splits"])
def _expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    token_slots: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    ENDS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile's tokens, for a strip of one part's outputs."""
    wait_for_inputs()
    OUTPUTS: tl.constexpr = ENDS[PARTS - 1]
    part, first, end = tl.zeros([], tl.int32), tl.program_id(1) * COLUMNS, tl.full([], ENDS[0], tl.int32)
    for later in tl.static_range(1, PARTS):  # each part begins a new strip
        is_past = first >= end
        first = tl.where(is_past, end + (first - end) // COLUMNS * COLUMNS, first)
        part, end = tl.where(is_past, later, part), tl.where(is_past, ENDS[later], end)
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), (first + tl.arange(0, COLUMNS))[None, :]
    slots = tl.load(token_slots + rows, rows < tokens, -1).to(tl.int32)
    own_ranks = tl.load(ranks + slots * PARTS + part, slots >= 0, 0)
    highest = tl.max(tl.where(own_ranks > 0, slots, -1))
    if highest < 0:
        return
    lowest, total = tl.min(tl.where(own_ranks > 0, slots, highest)), tl.zeros([ROWS, COLUMNS], tl.float32)
    for base in range(0, tl.max(own_ranks), DEPTH):
        at, summed = base + tl.arange(0, DEPTH), tl.zeros([ROWS, DEPTH], tl.float32)
        for split in range(splits):
            source = shrunk + ((split * tokens + rows)[:, None] * PARTS + part) * RANK + at[None, :]
            summed += tl.load(source, at[None, :] < own_ranks[:, None], 0.0)
        left = summed.to(b.dtype.element_ty)
        for slot in range(lowest, highest + 1):
            source = b + (slot * RANK + at).to(tl.int64)[:, None] * OUTPUTS + columns
            update = product(left, tl.load(source, (at < RANK)[:, None] & (columns < end), 0.0))
            total += tl.where((slots == slot)[:, None], update, 0.0)  # or one adapter's NaN would reach the others
    target, inside = out + rows[:, None] * OUTPUTS + columns, (own_ranks > 0)[:, None] & (columns < end)
    tl.store(target, (tl.load(target, inside, 0.0).to(tl.float32) + total).to(out.dtype.element_ty), inside)
