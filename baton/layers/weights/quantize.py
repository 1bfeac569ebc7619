"""Quantizes a matrix from its own values alone."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.quantization import Scheme
from baton.kernels.weight import FP8, QuantizedWeight

# So that the float32 copies stay in a cache.
_PIECE_VALUES = 2**17
# A group's peak lands on the lowest code, or this many codes from it. The one with the least error is kept.
_PEAK_SHIFTS = {4: (0.0, -1.0, -0.6, -0.3, 0.3, 0.6, 1.0), 8: (0.0,)}


def quantize_fp8(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each group of a row's columns. The last group may be short."""
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % group)).view(len(weight), -1, group)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / torch.finfo(FP8).max
    return (groups / scales).flatten(1)[:, : weight.shape[1]].to(FP8), scales[..., 0]


def quantize_integers(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    pieces = [
        _quantize_groups(rows.float().view(-1, scheme.group), scheme.bits)
        for rows in weight.split(1 + _PIECE_VALUES // weight.shape[1])
    ]
    codes, scales = (torch.cat(each).view(len(weight), -1) for each in zip(*pieces, strict=True))
    if scheme.bits == 8:
        return QuantizedWeight("int8", codes, scales, scheme.group)
    return QuantizedWeight("int4", codes[:, ::2] | codes[:, 1::2] << 4, scales, scheme.group)


def _quantize_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A scale takes its sign from the peak, since there is one more code below zero than above."""
    middle = 2 ** (bits - 1)
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-middle, middle - 1)

    tried = torch.stack([(peaks / (shift - middle)).half() for shift in _PEAK_SHIFTS[bits]])
    errors = torch.stack([(rounded(scales) * scales - groups).square_().sum(1, keepdim=True) for scales in tried])
    scales = tried.gather(0, errors.argmin(0, keepdim=True))[0]
    return (rounded(scales) + middle).byte(), scales
