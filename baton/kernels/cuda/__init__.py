"""Triton kernels for NVIDIA GPUs. Plain matrix products stay with torch.

Every offset is 64-bit, because a real pool passes 2**31 elements. A number that changes from step to step is named in
`do_not_specialize`, or Triton would compile the kernel again when it happened to be 1 or a multiple of 16.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from baton.checkpoint.model_config import ExpertsConfig
from baton.kernels.cuda.elementwise import add_norm, head_norm, silu_and_multiply
from baton.kernels.cuda.experts import TritonExperts
from baton.kernels.cuda.matmul import multiply
from baton.kernels.cuda.paged_kv import TritonKV
from baton.kernels.cuda.sampling import sample
from baton.kernels.device import Gpu
from baton.kernels.fp8 import Weight
from baton.kernels.interface import AddNorm, Experts, KVShape, Linear, PagedKV, Sampling
from baton.kernels.reference import ReferenceOps


class TritonOps(ReferenceOps):
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        super().__init__(gpu.torch_device, dtype)
        self._gpu = gpu

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Tensor):
            return super().linear(weight, bias)
        placed, shift = weight.to(self.device), None if bias is None else self.from_torch(bias)
        return lambda x: multiply(x, placed, shift)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        both = self.linear(weight, bias)
        return lambda x: silu_and_multiply(both(x))

    def experts(self, weights: Iterable[tuple[Weight, Weight]], config: ExpertsConfig) -> Experts:
        return TritonExperts(weights, config, self._gpu.torch_device, self.dtype)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.from_torch(weight)
        return lambda x: head_norm(x, scale, eps)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        scale = self.from_torch(weight)
        return lambda residual, update: add_norm(residual, update, scale, eps)

    def paged_kv(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype) -> PagedKV:
        return TritonKV(shape, layers, blocks, dtype, self._gpu)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return sample(logits, sampling)
