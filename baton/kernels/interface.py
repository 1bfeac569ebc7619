"""The operations that layers and the sampler are written in.

An operation with weights is built once, so that a backend can lay the weights out as it likes, and is then called on
activations of the shape [tokens, features]. A batch is flat: the tokens of all its sequences, one after another.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation, SigmoidRouting
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import AttentionSpec, CacheSpec
from baton.kernels.latent import IndexerWeights, LatentWeights, Selection
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights
from baton.kernels.weight import Expert, Weight

MOST_GRAPHED_TOKENS = 1024
"""A larger step is never in a CUDA graph."""

Activations = Any
"""A backend's own array type, with + and *. On a CPU it is numpy's: tensors would take a tenth of a decode step."""

Activation = Literal["silu", "gelu"]
"""GELU is in its tanh form."""

Linear = Callable[[Activations], Activations]

AddNorm = Callable[[Activations, Activations], Activations]
"""Called with (residual, update): adds the update to the residual in place, and returns the sum's norm."""

Router = Callable[[Activations], tuple[Activations, Activations]]
"""From hidden states to each token's experts and their shares. The best comes first, and in a tie the lowest."""


class Experts(Protocol):
    def __call__(self, x: Activations, chosen: Activations, shares: Activations, /) -> Activations:
        """The sum of each token's experts, times their shares. `chosen` has the type that a router gives it.

        An index equal to the count of experts stands for one on another rank. It adds nothing, and costs no product.
        """

    def stacks(self) -> list[Tensor]:
        """The memory of all the weights, as uint8 [experts, bytes]. Copying a row of each replaces an expert."""


@dataclass(frozen=True, eq=False)
class BlockTables:
    """One cache group's.

    For recurrent state, a sequence's table is the block to read, and then n blocks to write: they get the states after
    its last n tokens. With drafts, n is the count of all its tokens, and otherwise it is 1.
    """

    blocks: Tensor
    """Every sequence's table, one after another. It alone is int32; a batch's other tensors are int64."""
    starts: Tensor
    """Sequence `s` has the entries from `starts[s]` up to `starts[s + 1]`, unless it has no tokens."""
    slots: Tensor
    """Where each token's KV goes: its block times the block size, plus its place in the block."""


class ImageRows(NamedTuple):
    """The tokens of a batch that stand for images."""

    rows: Tensor
    vectors: Tensor
    """What the vision tower gave for each."""
    positions: Tensor
    """[rows, 3], for M-RoPE: in time, in height and in width."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's input, on the device. Under a CUDA graph only the values change, never the shapes or addresses."""

    token_ids: Tensor
    positions: Tensor
    starts: Tensor
    """Sequence `s` owns the tokens from `starts[s]` up to `starts[s + 1]`."""
    tables: Sequence[BlockTables]
    logit_rows: Tensor
    """The tokens whose logits are wanted."""
    rope_rows: Tensor | None = None
    """Each token's row of the rotary table, where that is not its position, as after an image under M-RoPE."""
    last_seen: Tensor | None = None
    """The last position that each token attends to, where that is not its own: in an encoder, or in one of Gemma's
    images. It is in the batch, and along a sequence it never falls. A window still counts from the token's position."""
    token_types: Tensor | None = None
    """For an encoder: 1 in the second text of a pair."""
    images: ImageRows | None = None
    spans: Sequence[range] | None = None
    """Each sequence's positions, on the host. Only a step of over MOST_GRAPHED_TOKENS has them. For a stream whose
    last drafts are unjudged, only their number is sure."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """One entry for each row of logits. A row with temperature 0 is greedy, and `top_k` 0 keeps every token."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seed: Tensor


IN_PROMPT, GENERATED = 1, 2


class Penalties(NamedTuple):
    """Past `counts`, each has one entry for each row that is penalized."""

    counts: Tensor
    """[slots, vocabulary] in int32: IN_PROMPT for a token of the prompt, plus GENERATED for each time that it was."""
    rows: Tensor
    slots: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    drafts: Tensor
    """[rows, at least 1], padded with -1. They count as generated too, though they are not in `counts`."""


@dataclass(frozen=True, eq=False)
class Lora:
    """The adapters' matrices for one linear layer, which may fuse several projections: its parts.

    A token with the slot s gets x @ a[s, p].T @ b[s] added to the outputs of each part p. All the tensors are on the
    device and keep their addresses, while their values change between steps.
    """

    a: Tensor
    """[slots, parts, most rank, inputs], in the model's type."""
    b: Tensor
    """[slots, most rank, outputs], times the adapter's scale."""
    ranks: Tensor
    """int32, [slots, parts]. The rows of `a` and `b` past a rank are zeros, which need not be read."""
    ends: tuple[int, ...]
    """Where each part's outputs end."""
    token_slots: Tensor
    """int64, for at least the step's tokens, or -1 for no adapter. Every layer has the same one. A sequence's tokens
    have one slot, and the sequences come in any order."""


class Embedding(Protocol):
    """A table of token vectors, which can also be the output projection."""

    def lookup(self, token_ids: Tensor) -> Activations: ...

    def __call__(self, hidden: Activations, /) -> Activations: ...


class TensorPool(Protocol):
    """The blocks of a cache group's layers, laid out as a backend likes."""

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        """A contiguous copy of each of the spec's parts, as [blocks, *part.shape(layers)].

        `into` is host memory of those shapes. A pool that can fill it directly does, and returns that very list.
        """

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        """The reverse of `gather`. Another thread may call it during a step that does not use those blocks."""


class LayerCache(NamedTuple):
    pool: Any
    """A `TensorPool` of the backend's own."""
    layer: int
    """Its place in the pool."""
    table: int
    """Which of the batch's tables it follows."""


@dataclass(frozen=True, eq=False)
class AttentionOptions:
    heads: int
    scale: float
    window: int = WHOLE_CONTEXT
    """A token sees this many positions, its own included. Blocks before them may hold anything."""
    soft_cap: float = 0.0
    """Unless it is 0, a score becomes soft_cap * tanh(score / soft_cap)."""
    sinks: Activations | None = None
    """A `table` with one more score for each head's softmax, which weighs no value."""
    first: int = 0
    """0 or 1. A position before it is seen only by its own token. An MTP head has nothing at position 0."""


class AttentionBackend(Protocol):
    """Every token is stored before any attends, so a sequence may read blocks that another fills in the same batch."""

    def make_pool(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype) -> TensorPool: ...

    def forward(
        self, q: Activations, k: Activations, v: Activations, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Activations:
        """Store the keys and values, and attend."""

    def forward_with_rope(
        self, qkv: Activations, rotary: Activations, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Activations:
        """Rope and `forward` in one pass, which may overwrite `qkv`. Given only queries, it stores nothing.

        `rotary` is [positions, width]: cosines, then sines. It turns the first `width` elements of each head.
        """


DeltaNet = Callable[[Activations, Activations, LayerCache, Batch], Activations]
"""Called with the projections (qkvz, ba): all of a gated delta net that comes before its output projection.

A row of `qkvz` has each key head's `conv_channels`, and then every z. A row of `ba` has every b, and then every a.
"""

Mixer = Callable[[Activations, LayerCache, Batch], Activations]
"""All of a recurrent layer between its input and output projections. It may overwrite its input."""

LatentAttention = Callable[[Activations, Activations, LayerCache, Batch, Selection | None], Activations]
"""Called with (q, kv). It norms and stores the latents, turns `rope_dim` elements, and returns each head's result.

A row of `q` has each head's `nope_dim` and then its `rope_dim`. One of `kv` has the latent and then `rope_dim`. Either
may be some columns of a wider array, and may be overwritten. With a selection, a token sees only those positions.
"""

Indexer = Callable[[Activations, Activations, Activations, LayerCache, Batch], Selection]
"""Called with (q, k, weights), which may be columns of a wider array. It norms, turns and stores the keys.

A position's score is the sum over the heads of weight * relu(q . k). A token gets the `top_k` best of those up to its
own, and in a tie the earliest.
"""


class DenseLayer(NamedTuple):
    """The operations of a layer of Llama's form, for a backend that can run a stack of them in one call."""

    attention_norm: AddNorm
    qkv: Linear
    head_norm: Linear | None
    rotary: Activations
    options: AttentionOptions
    out: Linear
    mlp_norm: AddNorm
    up: Linear
    down: Linear


FusedLayers = Callable[[Activations, Activations, Batch, LayerCache], Activations]
"""Called with (residual, update, batch, the first layer's cache). It returns the last layer's update."""


class Ops(Protocol):
    @property
    def attention(self) -> AttentionBackend: ...

    def to_torch(self, x: Activations) -> Tensor:
        """The same memory as a tensor, for whatever has no operation of its own."""

    def from_torch(self, x: Tensor) -> Activations: ...

    def zeros_like(self, x: Activations) -> Activations: ...

    def table(self, values: Tensor) -> Activations:
        """A constant that stays float32."""

    def sigmoid(self, x: Activations) -> Activations: ...

    def tanh(self, x: Activations) -> Activations: ...

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear: ...

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        """activation(gate(x)) * up(x), where the first half of the weight's rows is the gate."""

    def lora_linear(self, weight: Weight, bias: Tensor | None, lora: Lora, gate: Activation | None = None) -> Linear:
        """`linear`, or with a `gate` `gated_linear`, with each token's adapter added before any activation."""

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None, *, exact: bool = False) -> Linear:
        """A linear layer and then GELU, in its tanh form unless it is `exact`."""

    def relu2_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """A linear layer and then the square of a ReLU."""

    def sigmoid_router(self, weight: Tensor, bias: Tensor, routing: SigmoidRouting) -> Router:
        """`weight` gives the logits, which are not rounded to 16 bits."""

    def top_k(self, logits: Activations, count: int, normalize: bool) -> tuple[Activations, Activations]:
        """Each row's largest, the lowest index first in a tie, and their shares of a softmax over all or them."""

    def experts(
        self, weights: Iterable[Expert], count: int, activation: ExpertActivation = "silu", ranks: int = 1
    ) -> Experts:
        """MLPs, given one at a time, and all stored alike. With more `ranks`, each has as many others."""

    def embedding(self, weight: Tensor) -> Embedding: ...

    def rms_norm(self, weight: Tensor, eps: float) -> Linear: ...

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        """With RMSNorm."""

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm: ...

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        """RMSNorm in place on each of a row's first heads. `weight` is [those heads, head_dim]."""

    def delta_net(self, weights: DeltaNetWeights) -> DeltaNet: ...

    def mamba2(self, weights: Mamba2Weights) -> Mixer:
        """A row has each key head's `conv_channels`, then every z, and then every dt."""

    def short_conv(self, weights: ShortConvWeights) -> Mixer:
        """A row has every b, then every c, and then every x. The result is c * conv(b * x)."""

    def latent_attention(self, weights: LatentWeights) -> LatentAttention: ...

    def indexer(self, weights: IndexerWeights) -> Indexer: ...

    def make_pool(self, spec: CacheSpec, layers: int, blocks: int, dtype: torch.dtype) -> TensorPool: ...

    def fuse(self, layers: Sequence[DenseLayer | None]) -> list[tuple[range, FusedLayers]]:
        """The stretches of these consecutive layers that the backend can run in one call each."""

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        """In place. Repetition applies first, and to the prompt's tokens too."""

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """For each row, the argmax of the tempered logits plus Gumbel noise, over the tokens that pass the filters.

        The filters apply in the order min-p, top-k, top-p, and each is a threshold that keeps ties. A row whose
        largest logit is not finite gives that logit's token.
        """

    def running(self) -> AbstractContextManager[None]:
        """Held by the calling thread around a forward pass or a sample."""


def with_batch(kernel: Callable[..., Activations]) -> Callable[..., Activations]:
    """A recurrent kernel takes its projections, and then the pool, the layer's place and plain tensors."""

    def run(*arguments: Any) -> Activations:
        *projections, cache, batch = arguments
        table = batch.tables[cache.table]
        return kernel(*projections, cache.pool, cache.layer, batch.starts, batch.positions, table.blocks, table.starts)

    return run
