"""A matrix as every backend takes it: a plain tensor, or narrow values with their scales."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# Kernels widen a value by moving its bits into a float16, whose exponent counts from 8 higher. So it comes out this
# many times too small, exactly, and no processor or GPU needs instructions for FP8.
FP8_AS_FLOAT16 = 256
MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    values: Tensor
    scales: Tensor
    """float32, [rows, groups]. Every row has its own, so that matrices can be fused and split anywhere."""
    group: int
    """How many columns share a scale."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Fp8Weight":
        return Fp8Weight(self.values.view(torch.int8)[rows].view(FP8), self.scales[rows], self.group)

    def to(self, device: torch.device | str) -> "Fp8Weight":
        return Fp8Weight(self.values.to(device), self.scales.to(device), self.group)


@dataclass(frozen=True, eq=False)
class Mxfp4Weight:
    values: Tensor
    """uint8, [rows, columns / 2]: two E2M1 numbers each, of which the low four bits are the even column's."""
    scales: Tensor
    """uint8, [rows, columns / 32]: a group of columns is multiplied by 2 ** (scale - 127)."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Mxfp4Weight":
        return Mxfp4Weight(self.values[rows], self.scales[rows])

    def to(self, device: torch.device | str) -> "Mxfp4Weight":
        return Mxfp4Weight(self.values.to(device), self.scales.to(device))


Weight = Tensor | Fp8Weight
ExpertWeight = Weight | Mxfp4Weight


class Expert(NamedTuple):
    up: ExpertWeight
    """If the activation is gated, the first half of its rows is the gate."""
    down: ExpertWeight
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def dequantize(weight: ExpertWeight) -> Tensor:
    """A quantized matrix in float32, and any other as it is."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, Mxfp4Weight):
        codes = torch.stack([weight.values & 15, weight.values >> 4], dim=2).view(len(weight), -1, MXFP4_GROUP)
        numbers = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)
        return (numbers[codes.int()] * (weight.scales[..., None].float() - 127).exp2()).flatten(1)
    return weight.values.float() * weight.scales.repeat_interleave(weight.group, dim=1)[:, : weight.values.shape[1]]


def storage_of(weight: ExpertWeight) -> object:
    """Equal for matrices that can lie in one array."""
    if isinstance(weight, Mxfp4Weight):
        return Mxfp4Weight
    return weight.dtype if isinstance(weight, Tensor) else weight.group


def concatenate(weights: list[Weight]) -> Weight:
    """By rows. They stay 8-bit if all are, in groups of one size."""
    if len(weights) == 1:
        return weights[0]
    narrow = [weight for weight in weights if isinstance(weight, Fp8Weight)]
    if not narrow or len(set(map(storage_of, weights))) > 1:
        return torch.cat([dequantize(weight) for weight in weights])
    values, scales = torch.cat([each.values for each in narrow]), torch.cat([each.scales for each in narrow])
    return Fp8Weight(values, scales, narrow[0].group)
