"""Triton kernels for NVIDIA GPUs. Large matrix products stay with torch.

Every offset is 64-bit, because a real pool passes 2**31 elements. A number that changes from step to step is named in
`do_not_specialize`, or Triton would compile the kernel again when it happened to be 1 or a multiple of 16.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation, SigmoidRouting
from baton.kernels.cuda.attention_plan import Plans
from baton.kernels.cuda.elementwise import add_norm, head_norm
from baton.kernels.cuda.experts import TritonExperts
from baton.kernels.cuda.experts.routing import SigmoidRouter, top_k
from baton.kernels.cuda.latent.attention import TritonLatentAttention
from baton.kernels.cuda.latent.indexer import Scratch, TritonIndexer
from baton.kernels.cuda.linear import TritonLinear, place
from baton.kernels.cuda.lora import TritonLoraLinear
from baton.kernels.cuda.paged_kv import TritonAttention
from baton.kernels.cuda.prompts import LongPrompts
from baton.kernels.cuda.recurrent import TritonDeltaNet, TritonMamba2, TritonShortConv
from baton.kernels.cuda.sampling import penalize, sample
from baton.kernels.device import Gpu
from baton.kernels.interface import (
    Activation,
    AddNorm,
    DeltaNet,
    Experts,
    Indexer,
    LatentAttention,
    Linear,
    Lora,
    Mixer,
    Penalties,
    Router,
    Sampling,
    with_batch,
)
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import Expert, Weight


class TritonOps(ReferenceOps):
    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        without: Collection[str] = (),
        *,
        w8a8: bool = False,
        grouped: bool = False,
        long_prompts: LongPrompts | None = None,
    ) -> None:
        """The reference stands in for the kernels named in `without`.

        With `w8a8`, many rows are quantized to FP8 before they meet FP8 weights. With `grouped`, experts use
        torch's grouped products on many rows, where those suit.
        """
        attention = None if "attention" in without else TritonAttention(gpu, long_prompts)
        super().__init__(gpu.torch_device, dtype, attention)
        self._long_prompts = long_prompts
        self._gpu, self._without, self._w8a8, self._grouped = gpu, without, w8a8, grouped
        self._latent_plans, self._scratch = Plans(), Scratch(gpu.torch_device)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return super().linear(weight, bias) if "linear" in self._without else self._linear(weight, bias, None)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        return (super().gated_linear if "gated_linear" in self._without else self._linear)(weight, bias, activation)

    def lora_linear(self, weight: Weight, bias: Tensor | None, lora: Lora, gate: Activation | None = None) -> Linear:
        if "lora" in self._without:
            return super().lora_linear(weight, bias, lora, gate)
        return TritonLoraLinear(self.linear(weight, bias), lora, gate, self._gpu.info)

    def relu2_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if "relu2_linear" in self._without:
            return super().relu2_linear(weight, bias)
        return self._linear(weight, bias, "relu2")

    def sigmoid_router(self, weight: Tensor, bias: Tensor, routing: SigmoidRouting) -> Router:
        if "experts" in self._without:
            return super().sigmoid_router(weight, bias, routing)
        return SigmoidRouter(weight, bias, routing, self._gpu, self.dtype)

    def top_k(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        if "experts" in self._without:
            return super().top_k(logits, count, normalize)
        return top_k(logits, count, normalize, self._gpu.info)

    def experts(
        self, weights: Iterable[Expert], count: int, activation: ExpertActivation = "silu", ranks: int = 1
    ) -> Experts:
        if "experts" in self._without:
            return super().experts(weights, count, activation)
        return TritonExperts(
            weights, count, activation, self._gpu, self.dtype, ranks, w8a8=self._w8a8, grouped=self._grouped
        )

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

    def latent_attention(self, weights: LatentWeights) -> LatentAttention:
        if "latent_attention" in self._without:
            return super().latent_attention(weights)
        return TritonLatentAttention(weights, self._latent_plans, self._gpu, self.dtype, self._long_prompts)

    def indexer(self, weights: IndexerWeights) -> Indexer:
        if "latent_attention" in self._without:  # each backend's attention reads only its own selections
            return super().indexer(weights)
        return TritonIndexer(weights, self._scratch, self._gpu)

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        (super().penalize if "sample" in self._without else penalize)(logits, penalties)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return (super().sample if "sample" in self._without else sample)(logits, sampling)

    def _linear(self, weight: Weight, bias: Tensor | None, activation: ExpertActivation | None) -> Linear:
        shift = None if bias is None else self.from_torch(bias)
        placed = place(weight, self._gpu.torch_device, self.dtype)
        return TritonLinear(placed, shift, activation, self._gpu.info, self._w8a8)
