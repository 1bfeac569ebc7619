"""Quantizes a matrix from its own values alone."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.quantization import Scheme
from baton.kernels.weight import FP8, QuantizedWeight

# So that the float32 copies stay in a cache.
_PIECE_VALUES = 2**17
# A group's peak lands on the lowest code, or this many codes from it. The one with the least error is kept.
_PEAK_SHIFTS = {4: (0.0, -1.0, -0.6, -0.3, 0.3, 0.6, 1.0), 8: (0.0, 1.0, 2.0, 3.0)}


def quantize_fp8(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each group of a row's columns. The last group may be short."""
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % group)).view(len(weight), -1, group)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / torch.finfo(FP8).max
    return (groups / scales).flatten(1)[:, : weight.shape[1]].to(FP8), scales[..., 0]


def quantize_integers(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    pieces = [
        _quantize_groups(rows.reshape(-1, scheme.group).T.contiguous().float(), scheme.bits)
        for rows in torch.split(weight, 1 + _PIECE_VALUES // weight.shape[1])
    ]
    codes, scales = (torch.cat(each).view(len(weight), -1) for each in zip(*pieces, strict=True))
    if scheme.bits == 8:
        return QuantizedWeight("int8", codes, scales, scheme.group)
    return QuantizedWeight("int4", codes[:, ::2] | codes[:, 1::2] << 4, scales, scheme.group)


def _quantize_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A group is a column, since torch is slow along a short last axis. The codes have a row for each group.

    A scale takes its sign from the peak, since there is one more code below zero than above.
    """
    middle = 2 ** (bits - 1)
    lowest, highest = groups.amin(0), groups.amax(0)
    peaks = torch.where(highest > -lowest, highest, lowest)
    tried = (peaks / (torch.tensor(_PEAK_SHIFTS[bits], device=groups.device)[:, None] - middle)).half().float()
    inverses = tried.reciprocal().nan_to_num_(posinf=0, neginf=0)
    steps, codes, errors = torch.empty_like(groups), torch.empty_like(groups), torch.empty_like(tried)

    def rounded(inverse: Tensor) -> Tensor:
        return torch.round(torch.mul(groups, inverse, out=steps), out=codes).clamp_(-middle, middle - 1)

    for inverse, error in zip(inverses, errors, strict=True):
        torch.sum(rounded(inverse).sub_(steps).square_(), 0, out=error)
    best = (errors * tried.square()).min(0, keepdim=True).indices
    return rounded(inverses.gather(0, best)).add_(middle).short().T.contiguous().byte(), tried.gather(0, best)[0].half()
