"""Triton kernels for NVIDIA GPUs. Plain matrix products stay with torch.

Every offset is 64-bit, because a real pool passes 2**31 elements. A number that changes from step to step is named in
`do_not_specialize`, or Triton would compile the kernel again when it happened to be 1 or a multiple of 16.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from baton.kernels.cuda.delta_net import TritonDeltaNet
from baton.kernels.cuda.elementwise import activate_and_multiply, add_norm, head_norm
from baton.kernels.cuda.experts import TritonExperts, top_k
from baton.kernels.cuda.matmul import multiply
from baton.kernels.cuda.paged_kv import TritonAttention
from baton.kernels.cuda.sampling import sample
from baton.kernels.device import Gpu
from baton.kernels.interface import Activation, AddNorm, DeltaNet, Experts, Linear, Sampling, with_batch
from baton.kernels.recurrent import DeltaNetWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import Weight


class TritonOps(ReferenceOps):
    def __init__(self, gpu: Gpu, dtype: torch.dtype, without: Collection[str] = ()) -> None:
        """The reference stands in for the kernels named in `without`."""
        super().__init__(gpu.torch_device, dtype, None if "attention" in without else TritonAttention(gpu))
        self._gpu, self._without = gpu, without

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Tensor) or "linear" in self._without:
            return super().linear(weight, bias)
        placed, shift = weight.to(self.device), None if bias is None else self.from_torch(bias)
        return lambda x: multiply(x, placed, shift)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        if "gated_linear" in self._without:
            return super().gated_linear(weight, bias, activation)
        both = self.linear(weight, bias)
        return lambda x: activate_and_multiply(both(x), activation)

    def top_k(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        return (super().top_k if "experts" in self._without else top_k)(logits, count, normalize)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], count: int, activation: Activation = "silu") -> Experts:
        if "experts" in self._without:
            return super().experts(weights, count, activation)
        return TritonExperts(weights, count, activation, self._gpu.torch_device, self.dtype)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.table(weight.float())
        return super().rms_norm(weight, eps) if "norm" in self._without else lambda x: add_norm(x, None, scale, eps)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        if "norm" in self._without:
            return super().add_norm(weight, eps)
        scale = self.table(weight.float())
        return lambda residual, update: add_norm(residual, update, scale, eps)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.table(weight.float().contiguous())
        return super().head_norm(weight, eps) if "norm" in self._without else lambda x: head_norm(x, scale, eps)

    def delta_net(self, weights: DeltaNetWeights) -> DeltaNet:
        if "delta_net" in self._without:
            return super().delta_net(weights)
        return with_batch(TritonDeltaNet(weights, self._gpu))

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return (super().sample if "sample" in self._without else sample)(logits, sampling)
