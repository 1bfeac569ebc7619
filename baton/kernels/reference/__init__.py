"""Every operation in plain torch: slow, easy to check, and the standard for the other backends."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.core.cache_spec import CacheSpec, RecurrentSpec
from baton.kernels.interface import (
    Activation,
    AddNorm,
    AttentionBackend,
    DeltaNet,
    DenseLayer,
    Embedding,
    Experts,
    FusedLayers,
    Linear,
    Penalties,
    Sampling,
    TensorPool,
    with_batch,
)
from baton.kernels.recurrent import DeltaNetWeights, StatePool
from baton.kernels.reference.attention import ReferenceAttention
from baton.kernels.reference.delta_net import ReferenceDeltaNet
from baton.kernels.reference.experts import mix_experts, top_k
from baton.kernels.reference.sampling import penalize, sample
from baton.kernels.weight import Weight, dequantize

_ACTIVATIONS: dict[str, Linear] = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh")}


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

        def gated(x: Tensor) -> Tensor:
            gate, up = both(x).chunk(2, dim=-1)
            result: Tensor = _ACTIVATIONS[activation](gate) * up
            return result

        return gated

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        linear = self.linear(weight, bias)
        return lambda x: _ACTIVATIONS["gelu"](linear(x))

    def top_k(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        return top_k(logits, count, normalize)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], count: int, activation: Activation = "silu") -> Experts:
        mlps = [(self.gated_linear(up, None, activation), self.linear(down)) for up, down in weights]
        return partial(mix_experts, mlps)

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

    def make_pool(self, spec: CacheSpec, layers: int, blocks: int, dtype: torch.dtype) -> TensorPool:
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
