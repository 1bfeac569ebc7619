"""Every operation in plain torch: slow, easy to check, and the standard for the other backends."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.experts_config import ExpertActivation, SigmoidRouting
from baton.core.cache_spec import CacheSpec, LatentSpec, RecurrentSpec
from baton.kernels.interface import (
    Activation,
    AddNorm,
    AttentionBackend,
    DeltaNet,
    DenseLayer,
    Embedding,
    Experts,
    FusedLayers,
    Indexer,
    LatentAttention,
    Linear,
    Lora,
    Mixer,
    Penalties,
    Router,
    Sampling,
    TensorPool,
    with_batch,
)
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights, StatePool
from baton.kernels.reference.attention import ReferenceAttention
from baton.kernels.reference.experts import GATES, ReferenceExperts, activate, sigmoid_top_k, top_k
from baton.kernels.reference.latent import LatentPool, ReferenceIndexer, ReferenceLatentAttention
from baton.kernels.reference.lora import add_lora
from baton.kernels.reference.recurrent import ReferenceDeltaNet, ReferenceMamba2, ReferenceShortConv
from baton.kernels.reference.sampling import penalize, sample
from baton.kernels.weight import Expert, Weight, dequantize


class ReferenceOps:
    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        attention: AttentionBackend | None = None,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.attention: AttentionBackend = attention or ReferenceAttention(device)

    def to_torch(self, x: Tensor) -> Tensor:
        return x

    def from_torch(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype)

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def table(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def tanh(self, x: Tensor) -> Tensor:
        return x.float().tanh()

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        placed = self.from_torch(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        return _Matrix(placed, None if bias is None else self.from_torch(bias))

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        both = self.linear(weight, bias)
        return lambda x: activate(both(x), activation)

    def lora_linear(self, weight: Weight, bias: Tensor | None, lora: Lora, gate: Activation | None = None) -> Linear:
        linear = self.linear(weight, bias)

        def adapted(x: Tensor) -> Tensor:
            result = add_lora(linear(x), x, lora)
            return activate(result, gate) if gate else result

        return adapted

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None, *, exact: bool = False) -> Linear:
        linear = self.linear(weight, bias)
        return lambda x: functional.gelu(linear(x)) if exact else GATES["gelu"](linear(x))

    def relu2_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        linear = self.linear(weight, bias)
        return lambda x: activate(linear(x), "relu2")

    def sigmoid_router(self, weight: Tensor, bias: Tensor, routing: SigmoidRouting) -> Router:
        gate, shift = self.table(weight.float()), self.table(bias.float())
        return lambda x: sigmoid_top_k(functional.linear(x.float(), gate), shift, routing)

    def top_k(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        return top_k(logits, count, normalize)

    def experts(
        self, weights: Iterable[Expert], count: int, activation: ExpertActivation = "silu", ranks: int = 1
    ) -> Experts:
        return ReferenceExperts(weights, count, activation, self.device, self.dtype)

    def embedding(self, weight: Tensor) -> Embedding:
        return _Matrix(self.from_torch(weight), None)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.table(weight.float())
        return lambda x: functional.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        norm = ReferenceOps.rms_norm(self, weight, eps)
        return lambda residual, update: norm(residual.add_(update))

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm:
        scale, shift = self.from_torch(weight), self.from_torch(bias)
        return lambda residual, update: functional.layer_norm(residual.add_(update), scale.shape, scale, shift, eps)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.table(weight.float())

        def normed(x: Tensor) -> Tensor:
            heads = x[:, : scale.numel()].view(len(x), *scale.shape)
            heads.copy_(functional.rms_norm(heads.float(), scale.shape[1:], eps=eps) * scale)
            return x

        return normed

    def delta_net(self, weights: DeltaNetWeights) -> DeltaNet:
        return with_batch(ReferenceDeltaNet(weights, self.device))

    def mamba2(self, weights: Mamba2Weights) -> Mixer:
        return with_batch(ReferenceMamba2(weights, self.device))

    def short_conv(self, weights: ShortConvWeights) -> Mixer:
        return with_batch(ReferenceShortConv(weights, self.device))

    def latent_attention(self, weights: LatentWeights) -> LatentAttention:
        return ReferenceLatentAttention(weights, self.device)

    def indexer(self, weights: IndexerWeights) -> Indexer:
        return ReferenceIndexer(weights, self.device)

    def make_pool(self, spec: CacheSpec, layers: int, blocks: int, dtype: torch.dtype) -> TensorPool:
        if isinstance(spec, LatentSpec):
            return LatentPool(spec, layers, blocks, dtype, self.device)
        if isinstance(spec, RecurrentSpec):
            return StatePool(spec, layers, blocks, self.device)
        return self.attention.make_pool(spec, layers, blocks, dtype)

    def fuse(self, layers: Sequence[DenseLayer | None]) -> list[tuple[range, FusedLayers]]:
        return []

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        penalize(logits, penalties)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return sample(logits, sampling)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class _Matrix:
    weight: Weight
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, dequantize(self.weight).to(x.dtype), self.bias)

    def lookup(self, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, dequantize(self.weight))
