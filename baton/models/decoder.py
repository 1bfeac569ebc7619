"""The stack that every family fills: an embedding, layers, a final norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.heap import trim_heap
from baton.kernels.interface import (
    Activations,
    AddNorm,
    Attention,
    Batch,
    Embedding,
    KVShape,
    Layer,
    LayerKV,
    Linear,
    Ops,
    Stack,
)
from baton.models.layers import Parts
from baton.models.peers import Peers
from baton.models.weights import Weights

_MOST_LOADERS = 8
# Each loader holds spare copies of one matrix, so this many layers for each keeps them a small share of the model.
_LAYERS_PER_LOADER = 6


class Decoder(ABC):
    checked_ops: ClassVar[tuple[str, ...]]
    """The family's operations that have a GPU kernel, apart from attention's. Any other runs in plain torch there."""

    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, peers: Peers) -> None:
        self.config, self.ops, self.parts, self._split = config, ops, Parts(config, weights, ops, peers), peers.split
        self._whole_parts = self.parts.unsplit()
        # The tables are the largest matrices, so they pass through memory while it is still empty.
        if self._split.is_first_stage:
            self.embedding = self.parts.embedding("model.embed_tokens", config.vocab_size)
            self.head = self.embedding if config.tied_embeddings else self.parts.head("lm_head")
            self.positions = (
                None if config.rope else self._whole_parts.embedding("model.embed_positions", config.max_len)
            )
        self.norm = self.make_norm("model.norm")
        self.layers = self._make_layers(self._split.layers(config.num_layers))
        self._stacks: dict[tuple[int, int], Stack] = {}

    @abstractmethod
    def make_norm(self, name: str) -> AddNorm: ...

    @abstractmethod
    def make_attention(self, name: str, layer: int) -> Attention: ...

    @abstractmethod
    def make_mlp(self, name: str, layer: int) -> Linear: ...

    def make_layer(self, layer: int) -> Layer:
        name = f"model.layers.{layer}"
        return Layer(
            self.make_norm(f"{name}.input_layernorm"),
            self.make_attention(f"{name}.self_attn", layer),
            self.make_norm(f"{name}.post_attention_layernorm"),
            self.make_mlp(f"{name}.mlp", layer),
        )

    @property
    def kv_shapes(self) -> list[KVShape]:
        return [layer.attention.kv_shape for layer in self.layers]

    def forward(
        self, batch: Batch, kv: Sequence[LayerKV], taps: Sequence[int] = (), stream: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Store the batch's KV, and return each token's final hidden state and its features.

        The features are the inputs of the layers in `taps`, side by side, or with none that same hidden state.
        In a pipeline, a stage takes the residual `stream` of the one before, and all but the last return their own.
        """
        ops, tapped = self.ops, []
        update = self._embed(batch) if stream is None else ops.from_torch(stream)
        residual = ops.from_torch(torch.zeros_like(ops.to_torch(update)))
        first = 0
        for end in sorted({*taps, len(self.layers)}):
            update, first = self._stack(first, end)(residual, update, batch, kv[first:end]), end
            if end in taps:
                tapped += [ops.to_torch(residual + update)] * taps.count(end)
        hidden = ops.to_torch(self.norm(residual, update) if self._split.is_last_stage else residual + update)
        return hidden, torch.cat(tapped, dim=1) if tapped else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.to_torch(self.head(self.ops.from_torch(hidden)))

    def whole_embedding(self) -> Embedding:
        """For one rank to use alone. If the table is split, this is a second copy."""
        if self._split.tensor == 1:
            return self.embedding
        return self._whole_parts.embedding("model.embed_tokens", self.config.vocab_size)

    def whole_head(self) -> Linear:
        name = "model.embed_tokens" if self.config.tied_embeddings else "lm_head"
        return self.head if self._split.tensor == 1 else self._whole_parts.head(name)

    def _stack(self, first: int, end: int) -> Stack:
        if (first, end) not in self._stacks:
            self._stacks[first, end] = self.ops.fuse(self.layers[first:end])
        return self._stacks[first, end]

    def _embed(self, batch: Batch) -> Activations:
        vectors = self.embedding.lookup(batch.token_ids)
        return vectors + self.positions.lookup(batch.positions) if self.positions else vectors

    def _make_layers(self, layers: range) -> list[Layer]:
        """Several at a time and far apart, so that several shards are read at once, each from front to back."""
        loaders = max(1, min(_MOST_LOADERS, len(layers) // _LAYERS_PER_LOADER))
        stretch = -(-len(layers) // loaders)
        order = sorted(layers, key=lambda layer: layer % stretch)

        def load(layer: int) -> Layer:
            made = self.make_layer(layer)
            trim_heap()  # or what was read before it was packed stays resident, at up to half the weights' size
            return made

        with ThreadPoolExecutor(loaders, "load") as pool:
            made = dict(zip(order, pool.map(load, order), strict=True))
        return [made[layer] for layer in layers]
