"""Each token's experts and their shares. Whatever the logits hold, they are distinct experts that exist."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import SigmoidRouting
from baton.kernels.cuda.common import wait_for_inputs
from baton.kernels.cuda.matmul import multiply
from baton.kernels.device import Gpu, GpuInfo


def top_k(logits: Tensor, count: int, normalize: bool, gpu_info: GpuInfo) -> tuple[Tensor, Tensor]:
    (tokens, experts), routes = logits.shape, _empty_routes(logits, count)
    _route[(tokens,)](
        *(logits.contiguous(), *routes),
        EXPERTS=experts,
        SPAN=triton.next_power_of_2(experts),
        ACTIVE=count,
        NORMALIZE=normalize,
        num_warps=1,
        launch_pdl=gpu_info.has_pdl,
    )
    return routes


class SigmoidRouter:
    def __init__(self, weight: Tensor, bias: Tensor, routing: SigmoidRouting, gpu: Gpu, dtype: torch.dtype) -> None:
        # Products of 16-bit numbers are exact in float32, so tensor cores serve unless the weights are wider.
        self._weight = weight.to(gpu.torch_device, dtype if weight.dtype == dtype else torch.float32).contiguous()
        self._bias, self._routing, self._gpu_info = bias.to(gpu.torch_device, torch.float32), routing, gpu.info

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._weight.itemsize == 4:
            logits = functional.linear(x.float(), self._weight)
        else:
            logits = multiply(x.contiguous(), self._weight, torch.float32, self._gpu_info)
        routing, routes = self._routing, _empty_routes(x, self._routing.active)
        _route_by_sigmoid[(len(x),)](
            *(logits, self._bias, *routes, routing.scale, routing.eps),
            GROUPS=routing.groups,
            GROUP_SPAN=triton.next_power_of_2(routing.groups),
            MEMBERS=(members := len(self._weight) // routing.groups),
            SPAN=triton.next_power_of_2(members),
            ACTIVE_GROUPS=routing.active_groups,
            ACTIVE=routing.active,
            NORMALIZE=routing.normalize,
            num_warps=1,
            launch_pdl=self._gpu_info.has_pdl,
        )
        return routes


def _empty_routes(x: Tensor, active: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), active, dtype=torch.int32), x.new_empty(len(x), active, dtype=torch.float32)


@triton.jit
def _rank(scores: tl.tensor, indices: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The places of the best COUNT, with the lowest index first in a tie, and COUNT for the others."""
    scores = tl.where(scores == scores, scores, float("inf"))  # NaN equals nothing, and would never be chosen
    ranks = tl.full(scores.shape, COUNT, tl.int32)
    for rank in range(COUNT):
        is_free = (ranks == COUNT) & exists
        is_best = is_free & (scores == tl.max(tl.where(is_free, scores, float("-inf"))))
        ranks = tl.where(is_best & (indices == tl.min(tl.where(is_best, indices, 2**30))), rank, ranks)
    return ranks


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
    wait_for_inputs()
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    scores = tl.load(logits + token * EXPERTS + each, each < EXPERTS, float("-inf")).to(tl.float32)
    weights, ranks = tl.exp(scores - tl.max(scores)), _rank(scores, each, each < EXPERTS, ACTIVE)
    is_chosen = ranks < ACTIVE
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if NORMALIZE else weights)
    tl.store(chosen + token * ACTIVE + ranks, each, is_chosen)
    tl.store(shares + token * ACTIVE + ranks, weights / total, is_chosen)


@triton.jit
def _route_by_sigmoid(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    scale: tl.float32,
    eps: tl.float32,
    GROUPS: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    MEMBERS: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_SPAN), tl.arange(0, SPAN)[None, :]
    each, exists = groups[:, None] * MEMBERS + members, (groups < GROUPS)[:, None] & (members < MEMBERS)
    weights = 1 / (1 + tl.exp(-tl.load(logits + token * GROUPS * MEMBERS + each, exists, 0.0)))
    scores = weights + tl.load(bias + each, exists, float("-inf"))
    if ACTIVE_GROUPS < GROUPS:
        best = tl.max(scores, 1)
        best_member = tl.min(tl.where(scores == best[:, None], members, SPAN), 1, keep_dims=True)
        worth = best + tl.max(tl.where(members == best_member, float("-inf"), scores), 1)
        is_open = _rank(worth, groups, groups < GROUPS, ACTIVE_GROUPS) < ACTIVE_GROUPS
        scores = tl.where(is_open[:, None], scores, float("-inf"))
    ranks = _rank(scores, each, exists, ACTIVE)
    is_chosen = ranks < ACTIVE
    if NORMALIZE:
        weights /= tl.sum(tl.where(is_chosen, weights, 0.0)) + eps
    tl.store(chosen + token * ACTIVE + ranks, each, is_chosen)
    tl.store(shares + token * ACTIVE + ranks, weights * scale, is_chosen)
