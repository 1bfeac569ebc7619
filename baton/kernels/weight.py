"""A matrix as every backend takes it: a plain tensor, or narrow values with their scales."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# Kernels widen a value by moving its bits into a float16, whose exponent counts from 8 higher. So it comes out this
# many times too small, exactly, and no processor or GPU needs instructions for FP8.
FP8_AS_FLOAT16 = 256
MXFP4_GROUP = 32
MIDDLE_CODES = {"int8": 128, "int4": 8}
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
class QuantizedWeight:
    """Codes of 8 or 4 bits, with a scale for each group of a row's columns. Every format but FP8 is repacked to this.

    An integer is its code less a zero point. An fp4 code is an E2M1 number.
    """

    kind: Literal["int8", "int4", "fp4"]
    values: Tensor
    """uint8, [rows, columns], or with two codes in each, of which the low four bits are the even column's."""
    scales: Tensor
    """[rows, groups], in bfloat16, float16 or float32: the narrowest that holds the checkpoint's exactly."""
    group: int
    """It divides the columns. It is all of them, or a multiple of 16."""
    zeros: Tensor | None = None
    """uint8, [rows, groups]. Without them, the zero point is the middle code: 128 or 8."""
    row_scales: Tensor | None = None
    """float32, [rows]: one more factor, as NVFP4 has for each matrix."""
    order: Tensor | None = None
    """int64, [columns]: the input that each column multiplies, if GPTQ has reordered them. No expert has it."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        return replace(self, **{name: tensor[rows] for name, tensor in self.by_row.items()})  # type: ignore[arg-type]

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return replace(self, **{name: each.to(device) for name, each in vars(self).items() if isinstance(each, Tensor)})  # type: ignore[arg-type]

    @property
    def columns(self) -> int:
        return self.group * self.scales.shape[1]

    @property
    def by_row(self) -> dict[str, Tensor]:
        """The fields that have a row for each of its own."""
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor) and name != "order"}


Weight = Tensor | Fp8Weight | QuantizedWeight


def mxfp4_weight(values: Tensor, exponents: Tensor) -> QuantizedWeight:
    return QuantizedWeight("fp4", values, e8m0_scales(exponents), MXFP4_GROUP)


def e8m0_scales(exponents: Tensor) -> Tensor:
    """A scale is 2 ** (exponent - 127), so its bits are those of a bfloat16's exponent. The lowest becomes 0."""
    return (exponents.short() << 7).view(torch.bfloat16)


class Expert(NamedTuple):
    up: Weight
    """If the activation is gated, the first half of its rows is the gate."""
    down: Weight
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def dequantize(weight: Weight) -> Tensor:
    """A quantized matrix in float32, and any other as it is."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, QuantizedWeight):
        return _dequantize_codes(weight)
    return weight.values.float() * weight.scales.repeat_interleave(weight.group, dim=1)[:, : weight.values.shape[1]]


def _dequantize_codes(weight: QuantizedWeight) -> Tensor:
    codes = weight.values if weight.kind == "int8" else torch.stack([weight.values & 15, weight.values >> 4], dim=2)
    codes, scales = codes.reshape(len(weight), -1, weight.group), weight.scales.float()[..., None]
    if weight.kind == "fp4":
        numbers = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)[codes.int()]
    else:
        numbers = codes.float() - (MIDDLE_CODES[weight.kind] if weight.zeros is None else weight.zeros[..., None])
    values = (numbers * (scales if weight.row_scales is None else scales * weight.row_scales[:, None, None])).flatten(1)
    return values if weight.order is None else values[:, weight.order.argsort()]


def storage_of(weight: Weight) -> object:
    """Equal for matrices that can lie in one array."""
    if isinstance(weight, QuantizedWeight):
        order = None if weight.order is None else tuple(weight.order.tolist())
        return weight.kind, weight.group, weight.scales.dtype, *weight.by_row, order
    return weight.dtype if isinstance(weight, Tensor) else weight.group


def concatenate(weights: list[Weight]) -> Weight:
    """By rows. They stay quantized if all are stored alike."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor) or len(set(map(storage_of, weights))) > 1:
        return torch.cat([dequantize(weight) for weight in weights])
    names = first.by_row if isinstance(first, QuantizedWeight) else ("values", "scales")
    return replace(first, **{name: torch.cat([getattr(each, name) for each in weights]) for name in names})  # type: ignore[arg-type]
