"""Every operation in plain torch: slow, easy to check, and the standard for the other backends."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.model_config import ExpertsConfig
from baton.kernels.fp8 import Weight, dequantize
from baton.kernels.interface import (
    AddNorm,
    Embedding,
    Experts,
    KVShape,
    Layer,
    Linear,
    PagedKV,
    Sampling,
    Stack,
    run_in_turn,
)
from baton.kernels.reference.attention import ReferenceKV
from baton.kernels.reference.experts import mix_experts
from baton.kernels.reference.sampling import sample


class ReferenceOps:
    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = device, dtype

    def to_torch(self, x: Tensor) -> Tensor:
        return x

    def from_torch(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype)

    def table(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        placed = self.from_torch(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        return _Matrix(placed, None if bias is None else self.from_torch(bias))

    def gated_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        both = self.linear(weight, bias)

        def gated(x: Tensor) -> Tensor:
            gate, up = both(x).chunk(2, dim=-1)
            result: Tensor = functional.silu(gate) * up
            return result

        return gated

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        linear = self.linear(weight, bias)
        return lambda x: functional.gelu(linear(x), approximate="tanh")

    def experts(self, weights: Iterable[tuple[Weight, Weight]], config: ExpertsConfig) -> Experts:
        return partial(mix_experts, [(self.gated_linear(up), self.linear(down)) for up, down in weights], config)

    def embedding(self, weight: Tensor) -> Embedding:
        return _Matrix(self.from_torch(weight), None)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        scale = self.from_torch(weight)
        return lambda residual, update: functional.rms_norm(residual.add_(update), scale.shape, scale, eps)

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm:
        scale, shift = self.from_torch(weight), self.from_torch(bias)
        return lambda residual, update: functional.layer_norm(residual.add_(update), scale.shape, scale, shift, eps)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        scale = self.from_torch(weight)

        def normed(x: Tensor) -> Tensor:
            heads = x[:, : scale.numel()].view(len(x), *scale.shape)
            heads.copy_(functional.rms_norm(heads, scale.shape[1:], eps=eps) * scale)
            return x

        return normed

    def paged_kv(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype) -> PagedKV:
        return ReferenceKV(shape, layers, blocks, dtype, self.device)

    def fuse(self, layers: Sequence[Layer]) -> Stack:
        return partial(run_in_turn, layers)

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
