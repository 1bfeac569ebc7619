"""Triton kernels for NVIDIA GPUs. Large matrix products stay with torch.

Every offset is 64-bit, because a real pool passes 2**31 elements. A number that changes from step to step is named in
`do_not_specialize`, or Triton would compile the kernel again when it happened to be 1 or a multiple of 16.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from baton.kernels.cuda.elementwise import add_norm, head_norm
from baton.kernels.cuda.experts import TritonExperts, top_k
from baton.kernels.cuda.linear import TritonLinear, place
from baton.kernels.cuda.paged_kv import TritonAttention
from baton.kernels.cuda.recurrent import TritonDeltaNet, TritonMamba2, TritonShortConv
from baton.kernels.cuda.sampling import penalize, sample
from baton.kernels.device import Gpu
from baton.kernels.interface import (
    Activation,
    AddNorm,
    DeltaNet,
    Experts,
    Linear,
    Mixer,
    Penalties,
    Sampling,
    with_batch,
)
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import Weight


class TritonOps(ReferenceOps):
    def __init__(self, gpu: Gpu, dtype: torch.dtype, without: Collection[str] = (), *, w8a8: bool = False) -> None:
        """The reference stands in for the kernels named in `without`.

        With `w8a8`, many rows are quantized to FP8 before they meet FP8 weights.
        """
        super().__init__(gpu.torch_device, dtype, None if "attention" in without else TritonAttention(gpu))
        self._gpu, self._without, self._w8a8 = gpu, without, w8a8

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return super().linear(weight, bias) if "linear" in self._without else self._linear(weight, bias, None)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        return (super().gated_linear if "gated_linear" in self._without else self._linear)(weight, bias, activation)

    def top_k(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        if "experts" in self._without:
            return super().top_k(logits, count, normalize)
        return top_k(logits, count, normalize, self._gpu.info)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], count: int, activation: Activation = "silu") -> Experts:
        if "experts" in self._without:
            return super().experts(weights, count, activation)
        return TritonExperts(weights, count, activation, self._gpu, self.dtype, w8a8=self._w8a8)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        if "norm" in self._without:
            return super().rms_norm(weight, eps)
        scale = self.table(weight.float())
        return lambda x: add_norm(x, None, scale, eps, self._gpu.info)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        if "norm" in self._without:
            return super().add_norm(weight, eps)
        scale = self.table(weight.float())
        return lambda residual, update: add_norm(residual, update, scale, eps, self._gpu.info)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        if "norm" in self._without:
            return super().head_norm(weight, eps)
        scale = self.table(weight.float().contiguous())
        return lambda x: head_norm(x, scale, eps, self._gpu.info)

    def delta_net(self, weights: DeltaNetWeights) -> DeltaNet:
        if "delta_net" in self._without:
            return super().delta_net(weights)
        return with_batch(TritonDeltaNet(weights, self._gpu))

    def mamba2(self, weights: Mamba2Weights) -> Mixer:
        if "mamba2" in self._without:
            return super().mamba2(weights)
        return with_batch(TritonMamba2(weights, self._gpu))

    def short_conv(self, weights: ShortConvWeights) -> Mixer:
        if "short_conv" in self._without:
            return super().short_conv(weights)
        return with_batch(TritonShortConv(weights, self._gpu))

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        (super().penalize if "sample" in self._without else penalize)(logits, penalties)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return (super().sample if "sample" in self._without else sample)(logits, sampling)

    def _linear(self, weight: Weight, bias: Tensor | None, activation: Activation | None) -> Linear:
        shift = None if bias is None else self.from_torch(bias)
        placed = place(weight, self._gpu.torch_device, self.dtype)
        return TritonLinear(placed, shift, activation, self._gpu.info, self._w8a8)
