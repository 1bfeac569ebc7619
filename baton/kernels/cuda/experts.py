"""A mixture of experts in six launches. Their grids depend on the batch's shape alone, as a CUDA graph needs."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.elementwise import activate_and_multiply
from baton.kernels.cuda.matmul import Routes, multiply
from baton.kernels.interface import Activation
from baton.kernels.weight import Fp8Weight, Weight

_LIST_SPAN = 1024


def top_k(logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
    (tokens, experts), span = logits.shape, triton.next_power_of_2(logits.shape[1])
    chosen, shares = (logits.new_empty(tokens, count, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _route[(tokens,)](
        logits, chosen, shares, EXPERTS=experts, SPAN=span, ACTIVE=count, NORMALIZE=normalize, num_warps=1
    )
    return chosen, shares


class TritonExperts:
    def __init__(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._count, self._activation = count, activation
        for index, (gate_up, down) in enumerate(weights):
            if index == 0:
                self._gate_up, self._down = (_room(each, count, device, dtype) for each in (gate_up, down))
            for stack, matrix in ((self._gate_up, gate_up), (self._down, down)):
                for target, source in zip(_tensors(stack), _tensors(matrix), strict=True):
                    target[index] = source.to(device)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        (tokens, active), experts = chosen.shape, self._count
        routes = Routes(chosen.new_empty(experts, tokens), chosen.new_empty(experts), active)
        _list_pairs[(experts,)](chosen, routes.pairs, routes.counts, tokens, ACTIVE=active, SPAN=_LIST_SPAN)
        inner = activate_and_multiply(multiply(x, self._gate_up, routes=routes), self._activation)
        return multiply(inner, self._down, routes=routes, shares=shares).view(tokens, active, -1).sum(1)


def _room(like: Weight, count: int, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(like, Tensor):
        return torch.empty(count, *like.shape, dtype=dtype, device=device)
    values, scales = (each.new_empty(count, *each.shape, device=device) for each in _tensors(like))
    return Fp8Weight(values, scales, like.group)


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
    expert, count = tl.program_id(0), tl.zeros([], tl.int32)
    for start in range(0, tokens * ACTIVE, SPAN):
        each = start + tl.arange(0, SPAN)
        is_own = tl.load(chosen + each, each < tokens * ACTIVE, -1) == expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + expert.to(tl.int64) * tokens + places, each, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)
