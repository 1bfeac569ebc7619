"""The operations that models and the sampler are written in.

An operation with weights is built once, so that a backend can lay the weights out as it likes, and is then called on
activations of the shape [tokens, features]. A batch is flat: the tokens of all its sequences, one after another.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT, ExpertsConfig
from baton.kernels.fp8 import Weight

Activations = Any
"""A backend's own array type. On a CPU it is numpy's: making torch tensors would take a tenth of a decode step."""

Linear = Callable[[Activations], Activations]

AddNorm = Callable[[Activations, Activations], Activations]
"""Called with (residual, update): adds the update to the residual in place, and returns the sum's norm."""

Experts = Callable[[Activations, Activations], Activations]
"""Called with (x, the router's logits)."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's input, on the device. Under a CUDA graph only the values change, never the shapes or addresses."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    """Where each token's KV goes: its block times the block size, plus its place in the block."""
    starts: Tensor
    """Sequence `s` owns the tokens from `starts[s]` up to `starts[s + 1]`."""
    block_tables: Tensor
    """Every sequence's blocks, one table after another. It alone is int32; the rest are int64."""
    table_starts: Tensor
    logit_rows: Tensor
    """The tokens whose logits are wanted."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """One entry for each row of logits. A row with temperature 0 is greedy, and `top_k` 0 keeps every token."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seed: Tensor


@dataclass(frozen=True)
class KVShape:
    """What an attention layer keeps for each token: a key and a value for each of `heads`."""

    heads: int
    head_dim: int


class Embedding(Protocol):
    """A table of token vectors, which can also be the output projection."""

    def lookup(self, token_ids: Tensor) -> Activations: ...

    def __call__(self, hidden: Activations, /) -> Activations: ...


class PagedKV(Protocol):
    """The KV blocks of several layers of one shape."""

    def attend(
        self, layer: int, qkv: Activations, rotary: Activations, batch: Batch, window: int = WHOLE_CONTEXT
    ) -> Activations:
        """Rotate queries and keys, store keys and values, and attend. It may overwrite `qkv`.

        `rotary` is [positions, head_dim]: cosines, then sines. A token sees the last `window` positions, its own
        included. Every token is stored before any attends, so a sequence may read blocks that another fills in the
        same batch.
        """

    def gather(self, blocks: Tensor) -> Tensor:
        """A contiguous copy, as [blocks, keys and values, layers, heads, tokens, head_dim]."""

    def scatter(self, blocks: Tensor, content: Tensor) -> None:
        """The reverse of `gather`. Another thread may call it during a step that does not use those blocks."""


LayerKV = Callable[[Activations, Activations, Batch, int], Activations]
"""`PagedKV.attend`, for one layer."""

Stack = Callable[[Activations, Activations, Batch, Sequence[LayerKV]], Activations]
"""Does what `run_in_turn` does with some layers."""


@dataclass(frozen=True)
class BoundKV:
    pool: PagedKV
    layer: int

    def __call__(self, qkv: Activations, rotary: Activations, batch: Batch, window: int) -> Activations:
        return self.pool.attend(self.layer, qkv, rotary, batch, window)


@dataclass(frozen=True)
class Chain:
    first: Linear
    second: Linear

    def __call__(self, x: Activations) -> Activations:
        return self.second(self.first(x))


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    out: Linear
    rotary: Activations
    window: int
    kv_shape: KVShape

    def __call__(self, x: Activations, batch: Batch, attend: LayerKV) -> Activations:
        return self.out(attend(self.qkv(x), self.rotary, batch, self.window))


@dataclass(frozen=True)
class Layer:
    attention_norm: AddNorm
    attention: Attention
    mlp_norm: AddNorm
    mlp: Linear

    def __call__(self, residual: Activations, update: Activations, batch: Batch, attend: LayerKV) -> Activations:
        """Each norm first adds the update before it to the residual stream. The MLP's is left for the next norm."""
        update = self.attention(self.attention_norm(residual, update), batch, attend)
        return self.mlp(self.mlp_norm(residual, update))


def run_in_turn(
    layers: Sequence[Layer], residual: Activations, update: Activations, batch: Batch, kv: Sequence[LayerKV]
) -> Activations:
    for layer, attend in zip(layers, kv, strict=True):
        update = layer(residual, update, batch, attend)
    return update


class Ops(Protocol):
    def to_torch(self, x: Activations) -> Tensor:
        """The same memory as a tensor, for whatever has no operation of its own."""

    def from_torch(self, x: Tensor) -> Activations: ...

    def table(self, values: Tensor) -> Activations:
        """A constant that stays float32."""

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear: ...

    def gated_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """silu(gate(x)) * up(x), where the first half of the weight's rows is the gate."""

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """A linear layer and then GELU, in its tanh form."""

    def experts(self, weights: Iterable[tuple[Weight, Weight]], config: ExpertsConfig) -> Experts:
        """Gated MLPs, given one at a time as (gate and up, down), all stored alike.

        A token goes to those with the largest logits, the lowest index first in a tie. Their results are summed, each
        times its share of the logits' softmax.
        """

    def embedding(self, weight: Tensor) -> Embedding: ...

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        """With RMSNorm."""

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm: ...

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        """RMSNorm in place on each of a row's first heads. `weight` is [those heads, head_dim]."""

    def paged_kv(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype) -> PagedKV: ...

    def fuse(self, layers: Sequence[Layer]) -> Stack:
        """Consecutive layers in fewer calls, where the backend has a way."""

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """For each row, the argmax of the tempered logits plus Gumbel noise, over the tokens that pass the filters.

        The filters apply in the order min-p, top-k, top-p, and each is a threshold that keeps ties. A row whose
        largest logit is not finite gives that logit's token.
        """

    def running(self) -> AbstractContextManager[None]:
        """Held by the calling thread around a forward pass or a sample."""
