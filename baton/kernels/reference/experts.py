"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from baton.checkpoint.model_config import ExpertsConfig
from baton.kernels.interface import Linear


def mix_experts(experts: list[tuple[Linear, Linear]], config: ExpertsConfig, x: Tensor, logits: Tensor) -> Tensor:
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : config.active]
    shares = logits.float().softmax(1).gather(1, chosen)
    if config.normalize:
        shares /= shares.sum(1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index, (gate_up, down) in enumerate(experts):
        tokens, ranks = (chosen == index).nonzero(as_tuple=True)
        total[tokens] += shares[tokens, ranks, None] * down(gate_up(x[tokens]))
    return total.to(x.dtype)
