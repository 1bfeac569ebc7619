"""A linear layer, which picks its product by the batch's size. The thresholds are reasoned, not measured."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.codes import BLOCK, PackedCodes, dequantize_rows, pack_codes
from baton.kernels.cuda.elementwise import apply_activation, quantize
from baton.kernels.cuda.matmul import Matrix, multiply
from baton.kernels.device import GpuInfo
from baton.kernels.weight import Fp8Weight, QuantizedWeight, Weight

# Up to this many rows, a product is mostly reading weights, which our kernel can begin before its inputs come.
FEW_ROWS = 16
# Up to this many rows for each FP8 matrix, reading it should outlast the arithmetic, so they are not quantized.
FEW_FP8_ROWS = 64
# Our kernel upcasts codes again for each tile of rows. Past this many, it should be faster to dequantize them once.
FEW_CODE_ROWS = 256
# Weights that are dequantized at a time, since a CUDA graph keeps their memory.
MOST_DEQUANTIZED = 2**25
_BLOCK = 128


@dataclass(frozen=True)
class TritonLinear:
    weight: Matrix
    bias: Tensor | None
    activation: ExpertActivation | None
    gpu_info: GpuInfo
    w8a8: bool

    def __call__(self, x: Tensor) -> Tensor:
        weight, rows = self.weight, len(x)
        if isinstance(weight, PackedCodes) and weight.order is not None:
            x = x.index_select(1, weight.order)
        if isinstance(weight, Tensor) and (rows > FEW_ROWS or x.itemsize == 4 or not self.gpu_info.has_pdl):
            out = functional.linear(x, weight, self.bias)
        elif isinstance(weight, Fp8Weight) and rows > FEW_FP8_ROWS and self.w8a8 and _suits_w8a8(weight):
            narrow = quantize(x, weight.group, self.gpu_info)
            if weight.scales.shape[1] > 1 and not _torch_takes_block_scales(self.gpu_info):
                return self._multiply(narrow, x.dtype)[:rows]
            out = _scaled_mm(narrow, weight)[:rows]
            out = out if self.bias is None else out.add_(self.bias)
        elif isinstance(weight, PackedCodes) and rows > FEW_CODE_ROWS:
            out = _dequantized_mm(x, weight)
            out = out if self.bias is None else out.add_(self.bias)
        else:
            return self._multiply(x.contiguous(), x.dtype)
        return apply_activation(out, self.activation, self.gpu_info) if self.activation else out

    def _multiply(self, x: Tensor | Fp8Weight, dtype: torch.dtype) -> Tensor:
        return multiply(x, self.weight, dtype, self.gpu_info, bias=self.bias, activation=self.activation)


def place(weight: Weight, device: torch.device, dtype: torch.dtype) -> Matrix:
    """On the GPU, with its scales group by group, as both our kernel and `scaled_mm` read them."""
    if isinstance(weight, Tensor):
        return weight.to(device, dtype).contiguous()
    if isinstance(weight, QuantizedWeight):
        return pack_codes(weight.to(device))
    return Fp8Weight(weight.values.to(device).contiguous(), weight.scales.to(device).T.contiguous().T, weight.group)


def _dequantized_mm(x: Tensor, weight: PackedCodes) -> Tensor:
    outputs, inputs = len(weight.values), x.shape[1]
    out, step = x.new_empty(len(x), outputs), BLOCK.value * max(1, MOST_DEQUANTIZED // inputs // BLOCK.value)
    for begin in range(0, outputs, step):
        rows = range(outputs)[begin : begin + step]
        torch.mm(x, dequantize_rows(weight, rows, inputs, x.dtype).T, out=out[:, begin : rows.stop])
    return out


def _suits_w8a8(weight: Fp8Weight) -> bool:
    outputs, inputs = weight.values.shape
    if weight.group >= inputs:
        return not (outputs % 16 or inputs % 16)
    return weight.group == _BLOCK and not (outputs % 16 or inputs % _BLOCK)


def _torch_takes_block_scales(gpu_info: GpuInfo) -> bool:
    """cuBLAS has that product only for Hopper, and only from CUDA 12.9."""
    is_old = torch.version.cuda and tuple(map(int, torch.version.cuda.split("."))) < (12, 9)
    return gpu_info.capability[0] == 9 and not is_old


def _scaled_mm(x: Fp8Weight, weight: Fp8Weight) -> Tensor:
    is_by_row, kinds = weight.scales.shape[1] == 1, functional.ScalingType
    kind, x_scales, scales = kinds.BlockWise1x128, x.scales, weight.scales
    if is_by_row:
        kind, x_scales, scales = kinds.RowWise, x_scales.reshape(-1)[:, None], scales.reshape(-1)[None]
    return functional.scaled_mm(x.values, weight.values.T, x_scales, kind, scales, kind, use_fast_accum=is_by_row)
