"""A mixture of experts in five launches. Their grids depend on the batch's shape alone, as a CUDA graph needs."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.common import Tiling, wait_for_inputs
from baton.kernels.cuda.elementwise import quantize
from baton.kernels.cuda.linear import FEW_FP8_ROWS
from baton.kernels.cuda.matmul import Routes, multiply
from baton.kernels.device import Gpu, GpuInfo
from baton.kernels.interface import Activation
from baton.kernels.weight import Fp8Weight, Weight

_LIST_SPAN, _SUM_SPAN = 4096, 1024


def top_k(logits: Tensor, count: int, normalize: bool, gpu_info: GpuInfo) -> tuple[Tensor, Tensor]:
    (tokens, experts), span = logits.shape, triton.next_power_of_2(logits.shape[1])
    chosen, shares = (logits.new_empty(tokens, count, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _route[(tokens,)](
        *(logits, chosen, shares),
        EXPERTS=experts,
        SPAN=span,
        ACTIVE=count,
        NORMALIZE=normalize,
        num_warps=1,
        launch_pdl=gpu_info.has_pdl,
    )
    return chosen, shares


class TritonExperts:
    def __init__(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        activation: Activation,
        gpu: Gpu,
        dtype: torch.dtype,
        *,
        w8a8: bool,
    ) -> None:
        self._count, self._activation, self._gpu_info, self._w8a8 = count, activation, gpu.info, w8a8
        for index, (gate_up, down, *_) in enumerate(weights):
            if index == 0:
                self._gate_up, self._down = (_room(each, count, gpu.torch_device, dtype) for each in (gate_up, down))
            for stack, matrix in ((self._gate_up, gate_up), (self._down, down)):
                for target, source in zip(_tensors(stack), _tensors(matrix), strict=True):
                    target[index] = source.to(gpu.torch_device)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, tiling: Tiling | None = None) -> Tensor:
        (tokens, active), experts, pdl = chosen.shape, self._count, self._gpu_info.has_pdl
        routes = Routes(chosen.new_empty(experts, tokens), chosen.new_empty(experts), active)
        _list_pairs[(experts,)](
            chosen, routes.pairs, routes.counts, tokens, ACTIVE=active, SPAN=_LIST_SPAN, num_warps=8, launch_pdl=pdl
        )

        def project(rows: Tensor, weight: Weight, **options: Any) -> Tensor:
            inputs: Weight = rows
            if self._w8a8 and isinstance(weight, Fp8Weight) and tokens * active > FEW_FP8_ROWS // 4 * experts:
                inputs = quantize(rows, weight.group, self._gpu_info)
            return multiply(inputs, weight, x.dtype, self._gpu_info, routes=routes, tiling=tiling, **options)

        each = project(project(x, self._gate_up, activation=self._activation), self._down, shares=shares)
        out, width = torch.empty_like(x), x.shape[1]
        _sum[tokens, triton.cdiv(width, _SUM_SPAN)](
            each, out, WIDTH=width, ACTIVE=active, SPAN=_SUM_SPAN, launch_pdl=pdl
        )
        return out


def _room(like: Weight, count: int, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(like, Tensor):
        return torch.empty(count, *like.shape, dtype=dtype, device=device)
    values, scales = (each.new_empty(count, *each.shape, device=device) for each in (like.values, like.scales.T))
    return Fp8Weight(values, scales.mT, like.group)


def _tensors(weight: Weight) -> list[Tensor]:
    return [weight] if isinstance(weight, Tensor) else [weight.values, weight.scales]


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """One token's experts and their shares. Whatever the logits hold, they are distinct experts that exist."""
    wait_for_inputs()
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    scores = tl.load(logits + token * EXPERTS + each, each < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    scores = tl.where(scores == scores, scores, float("inf"))  # NaN equals nothing, and would never be chosen
    ranks = tl.full([SPAN], ACTIVE, tl.int32)
    for rank in range(ACTIVE):
        is_free = (ranks == ACTIVE) & (each < EXPERTS)
        is_best = is_free & (scores == tl.max(tl.where(is_free, scores, float("-inf"))))
        ranks = tl.where(each == tl.min(tl.where(is_best, each, SPAN)), rank, ranks)
    is_chosen = ranks < ACTIVE
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if NORMALIZE else weights)
    tl.store(chosen + token * ACTIVE + ranks, each, is_chosen)
    tl.store(shares + token * ACTIVE + ranks, weights / total, is_chosen)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: tl.int32, ACTIVE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """One expert's pairs, in order. It needs no atomics, so a step's result never depends on timing."""
    wait_for_inputs()
    expert, count = tl.program_id(0), tl.zeros([], tl.int32)
    for start in range(0, tokens * ACTIVE, SPAN):
        each = start + tl.arange(0, SPAN)
        is_own = tl.load(chosen + each, each < tokens * ACTIVE, -1) == expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + expert.to(tl.int64) * tokens + places, each, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _sum(each: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, ACTIVE: tl.constexpr, SPAN: tl.constexpr) -> None:
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for rank in tl.static_range(ACTIVE):
        total += tl.load(each + (token * ACTIVE + rank) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
