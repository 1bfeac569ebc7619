"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from baton.kernels.interface import Linear


def top_k(logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
    shares = logits.float().softmax(1).gather(1, chosen)
    return chosen, shares / shares.sum(1, keepdim=True) if normalize else shares


def mix_experts(experts: list[tuple[Linear, Linear]], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for index, (gate_up, down) in enumerate(experts):
        tokens, ranks = (chosen == index).nonzero(as_tuple=True)
        total[tokens] += shares[tokens, ranks, None] * down(gate_up(x[tokens]))
    return total.to(x.dtype)
