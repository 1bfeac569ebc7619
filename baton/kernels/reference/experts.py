"""A mixture of experts, one expert at a time."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertActivation, SigmoidRouting
from baton.kernels.interface import Linear
from baton.kernels.weight import Expert, Weight, dequantize

GATES: dict[str, Linear] = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh")}


def activate(x: Tensor, activation: ExpertActivation) -> Tensor:
    if activation == "relu2":
        return x.relu().square()
    gate, up = x.chunk(2, dim=-1)
    if isinstance(activation, ClampedSwiglu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (activation.alpha * gate).sigmoid() * (up + 1)
    result: Tensor = GATES[activation](gate) * up
    return result


def top_k(logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
    chosen = _best(logits, count)
    shares = logits.float().softmax(1).gather(1, chosen)
    return chosen, shares / shares.sum(1, keepdim=True) if normalize else shares


def sigmoid_top_k(logits: Tensor, bias: Tensor, routing: SigmoidRouting) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    grouped = (scores + bias).view(len(scores), routing.groups, -1)
    if routing.active_groups < routing.groups:
        worth = grouped.topk(2).values.sum(2)
        is_open = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, _best(worth, routing.active_groups), value=True)
        grouped = grouped.where(is_open[..., None], -torch.inf)
    shares = scores.gather(1, chosen := _best(grouped.flatten(1), routing.active))
    return chosen, routing.scale * (
        shares / (shares.sum(1, keepdim=True) + routing.eps) if routing.normalize else shares
    )


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


class ReferenceExperts:
    def __init__(
        self,
        weights: Iterable[Expert],
        count: int,
        activation: ExpertActivation,
        device: torch.device | str,
        dtype: torch.dtype,
    ) -> None:
        self._activation, self._experts, self._stacks = activation, list[Expert](), dict[tuple[int, str], Tensor]()

        def put(place: tuple[int, str], tensor: Tensor) -> Tensor:
            if place not in self._stacks:
                self._stacks[place] = tensor.new_empty(count, *tensor.shape, device=device)
            return self._stacks[place][len(self._experts)].copy_(tensor)

        def stacked(index: int, part: Weight | None) -> Weight | None:
            if part is None or isinstance(part, Tensor):
                return part if part is None else put((index, ""), part.to(dtype))
            tensors = {name: each for name, each in vars(part).items() if isinstance(each, Tensor)}
            placed: dict[str, Any] = {name: put((index, name), each) for name, each in tensors.items()}
            return replace(part, **placed)

        for expert in weights:
            self._experts.append(Expert._make(stacked(*each) for each in enumerate(expert)))

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, (up, down, up_bias, down_bias) in enumerate(self._experts):
            tokens, ranks = (chosen == index).nonzero(as_tuple=True)
            inner = activate(functional.linear(x[tokens], dequantize(up).to(x.dtype), up_bias), self._activation)
            result = functional.linear(inner, dequantize(down).to(x.dtype), down_bias)
            total[tokens] += shares[tokens, ranks, None] * result
        return total.to(x.dtype)

    def stacks(self) -> list[Tensor]:
        return [stack.flatten(1).view(torch.uint8) for stack in self._stacks.values()]
