"""Penalties, and sampling by a full sort of each row."""

import torch
from torch import Tensor

from baton.kernels.interface import GENERATED, Penalties, Sampling
from baton.kernels.noise import LARGEST_UNIFORM, noise_bits


def penalize(logits: Tensor, penalties: Penalties) -> None:
    rows, counts = penalties.rows, penalties.counts.index_select(0, penalties.slots)
    drafts, own = penalties.drafts, logits.index_select(0, rows)
    counts.scatter_add_(1, drafts.clamp(min=0), GENERATED * (drafts >= 0).int())
    repetition, amounts = penalties.repetition[:, None], penalties.frequency[:, None] * (counts // GENERATED)
    own = torch.where(counts > 0, torch.where(own > 0, own / repetition, own * repetition), own)
    logits.index_copy_(0, rows, torch.where(counts >= GENERATED, own - (penalties.presence[:, None] + amounts), own))


def sample(logits: Tensor, sampling: Sampling) -> Tensor:
    peak, greedy = logits.max(dim=1, keepdim=True)
    temperature, vocab_size = sampling.temperature[:, None], logits.shape[1]
    gaps = peak - logits
    ordered = gaps.sort(dim=1).values

    cut = -temperature * sampling.min_p[:, None].log()
    top_k = torch.where(sampling.top_k > 0, sampling.top_k, vocab_size).clamp(max=vocab_size)
    cut = cut.minimum(ordered.gather(1, top_k[:, None] - 1))
    mass = ((-ordered / temperature).exp() * (ordered <= cut)).cumsum(dim=1)
    last_needed = (mass < sampling.top_p[:, None] * mass[:, -1:]).sum(dim=1, keepdim=True)
    cut = torch.where(sampling.top_p[:, None] < 1, ordered.gather(1, last_needed), cut)

    bits = noise_bits(sampling.seed[:, None], torch.arange(vocab_size, device=logits.device))
    uniform = ((bits + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    scores = -gaps / temperature - (-(-uniform).log1p()).log()
    drawn = scores.masked_fill(gaps > cut, -torch.inf).argmax(dim=1, keepdim=True)
    return torch.where((temperature > 0) & peak.isfinite(), drawn, greedy)[:, 0]
