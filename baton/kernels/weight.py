"""A matrix as every backend takes it: a plain tensor, or 8-bit values with their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# Kernels widen a value by moving its bits into a float16, whose exponent counts from 8 higher. So it comes out this
# many times too small, exactly, and no processor or GPU needs instructions for FP8.
FP8_AS_FLOAT16 = 256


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


Weight = Tensor | Fp8Weight


def dequantize(weight: Weight) -> Tensor:
    """An FP8 matrix in float32, and any other as it is."""
    if isinstance(weight, Tensor):
        return weight
    return weight.values.float() * weight.scales.repeat_interleave(weight.group, dim=1)[:, : weight.values.shape[1]]


def storage_of(weight: Weight) -> torch.dtype | int:
    """Equal for matrices that can lie in one array."""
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
