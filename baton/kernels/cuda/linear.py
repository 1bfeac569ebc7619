"""A linear layer, which picks its product by the batch's size. The thresholds are reasoned, not measured."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.elementwise import apply_activation, quantize
from baton.kernels.cuda.matmul import multiply
from baton.kernels.device import GpuInfo
from baton.kernels.weight import Fp8Weight, Weight

# Up to this many rows, a product is mostly reading weights, which our kernel can begin before its inputs come.
FEW_ROWS = 16
# Up to this many rows for each FP8 matrix, reading it should outlast the arithmetic, so they are not quantized.
FEW_FP8_ROWS = 64
_BLOCK = 128


@dataclass(frozen=True)
class TritonLinear:
    weight: Weight
    bias: Tensor | None
    activation: ExpertActivation | None
    gpu_info: GpuInfo
    w8a8: bool

    def __call__(self, x: Tensor) -> Tensor:
        weight, rows = self.weight, len(x)
        if isinstance(weight, Tensor) and (rows > FEW_ROWS or x.itemsize == 4 or not self.gpu_info.has_pdl):
            out = functional.linear(x, weight, self.bias)
        elif isinstance(weight, Fp8Weight) and rows > FEW_FP8_ROWS and self.w8a8 and _suits_scaled_mm(weight):
            out = _scaled_mm(quantize(x, weight.group, self.gpu_info), weight)[:rows]
            out = out if self.bias is None else out.add_(self.bias)
        else:
            return multiply(x.contiguous(), weight, x.dtype, self.gpu_info, bias=self.bias, activation=self.activation)
        return apply_activation(out, self.activation, self.gpu_info) if self.activation else out


def place(weight: Weight, device: torch.device, dtype: torch.dtype) -> Weight:
    """On the GPU, with its scales group by group, as both our kernel and `scaled_mm` read them."""
    if isinstance(weight, Tensor):
        return weight.to(device, dtype).contiguous()
    return Fp8Weight(weight.values.to(device).contiguous(), weight.scales.to(device).T.contiguous().T, weight.group)


def _suits_scaled_mm(weight: Fp8Weight) -> bool:
    outputs, inputs = weight.values.shape
    if weight.group >= inputs:
        return not (outputs % 16 or inputs % 16)
    return weight.group == _BLOCK and not (outputs % 16 or inputs % _BLOCK)


def _scaled_mm(x: Fp8Weight, weight: Fp8Weight) -> Tensor:
    is_by_row, kinds = weight.scales.shape[1] == 1, functional.ScalingType
    kind, x_scales, scales = kinds.BlockWise1x128, x.scales, weight.scales
    if is_by_row:
        kind, x_scales, scales = kinds.RowWise, x_scales.reshape(-1)[:, None], scales.reshape(-1)[None]
    return functional.scaled_mm(x.values, weight.values.T, x_scales, kind, scales, kind, use_fast_accum=is_by_row)
