"""Experts by torch's grouped products, which take each expert's rows one after another."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.common import wait_for_inputs
from baton.kernels.cuda.elementwise import apply_activation, quantize
from baton.kernels.cuda.experts.stack import ExpertStack
from baton.kernels.cuda.matmul import Matrix, Routes
from baton.kernels.device import GpuInfo
from baton.kernels.weight import Fp8Weight

# Torch sets all the groups up in one block of threads.
_MOST_EXPERTS = 1023
# Each expert's rows begin at a multiple of this, so that their scales begin on a 16-byte border.
_ROW_STEP = tl.constexpr(4)
_SPAN = 1024


class Sorted(NamedTuple):
    results: Tensor
    """Without the last bias."""
    rows: Tensor
    """Each pair's."""


def suits_grouped_mm(stack: Matrix, gpu_info: GpuInfo, *, w8a8: bool) -> bool:
    """On other GPUs and in other types, torch reads the groups' sizes on the host, which a CUDA graph cannot."""
    if isinstance(stack, Tensor):
        values, suits = stack, stack.dtype == torch.bfloat16 and gpu_info.capability[0] in (9, 10)
    else:  # it takes no scales for blocks
        is_by_row = isinstance(stack, Fp8Weight) and stack.scales.shape[2] == 1
        values, suits = stack.values, is_by_row and w8a8 and gpu_info.capability[0] == 9
    return suits and len(values) <= _MOST_EXPERTS and not any(size * values.itemsize % 16 for size in values.shape[1:])


def run_grouped(
    x: Tensor, chosen: Tensor, routes: Routes, stack: ExpertStack, activation: ExpertActivation, gpu_info: GpuInfo
) -> Sorted:
    """Rows that are no pair's hold anything, and stay apart from the others."""
    (experts, tokens), width, pdl = routes.pairs.shape, x.shape[1], gpu_info.has_pdl
    # The last group must end before the last row.
    most_rows = _ROW_STEP.value * (chosen.numel() // _ROW_STEP.value + experts + 1)
    rows, ends, owners = (x.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), experts, most_rows))
    _place_pairs[(experts,)](
        *(routes.pairs, routes.counts, rows, ends, owners.fill_(-1), tokens),
        EXPERT_SPAN=triton.next_power_of_2(experts),
        SPAN=_SPAN,
        launch_pdl=pdl,
    )
    spread = x.new_empty(most_rows, width)
    _spread[tokens, triton.cdiv(width, _SPAN)](
        x, chosen, rows, spread, WIDTH=width, EXPERTS=experts, ACTIVE=routes.active, SPAN=_SPAN, launch_pdl=pdl
    )
    inner = apply_activation(_product(spread, stack.up, ends, gpu_info), activation, gpu_info, owners, stack.up_bias)
    return Sorted(_product(inner, stack.down, ends, gpu_info), rows)


def _product(x: Tensor, stack: Matrix, ends: Tensor, gpu_info: GpuInfo) -> Tensor:
    if isinstance(stack, Tensor):
        return functional.grouped_mm(x, stack.mT, offs=ends)
    assert isinstance(stack, Fp8Weight)
    narrow, by_row = quantize(x, x.shape[1], gpu_info), functional.ScalingType.RowWise
    x_scales, scales = narrow.scales[:, 0], stack.scales[:, :, 0]
    return functional.scaled_grouped_mm(  # type: ignore[attr-defined, no-any-return]
        narrow.values, stack.values.mT, x_scales, by_row, scales, by_row, offs=ends, use_fast_accum=True
    )


@triton.jit(do_not_specialize=["tokens"])
def _place_pairs(
    pairs: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    owners: tl.tensor,
    tokens: tl.int32,
    EXPERT_SPAN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One expert's rows."""
    wait_for_inputs()
    expert, experts = tl.program_id(0), tl.arange(0, EXPERT_SPAN)
    first = tl.sum(tl.cdiv(tl.load(counts + experts, experts < expert, 0), _ROW_STEP)) * _ROW_STEP
    count = tl.load(counts + expert)
    tl.store(ends + expert, first + tl.cdiv(count, _ROW_STEP) * _ROW_STEP)
    for base in range(0, count, SPAN):
        each = base + tl.arange(0, SPAN)
        tl.store(
            rows + tl.load(pairs + expert.to(tl.int64) * tokens + each, each < count, 0), first + each, each < count
        )
        tl.store(owners + first + each, expert, each < count)


@triton.jit
def _spread(
    x: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Some columns of one token, to the row of each of its pairs."""
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    for rank in tl.static_range(ACTIVE):
        is_here = tl.load(chosen + token * ACTIVE + rank) < EXPERTS
        row = tl.load(rows + token * ACTIVE + rank, is_here, 0).to(tl.int64)
        tl.store(out + row * WIDTH + columns, values, is_here & (columns < WIDTH))
