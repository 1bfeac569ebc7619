"""What every family has: an embedding and a head on the first stage, and a `forward` of its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from baton.kernels.interface import Activations, AddNorm, Batch, Embedding, Linear
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder


class AuxStates:
    """The inputs of the auxiliary layers, which a draft head reads."""

    def __init__(self, layers: Sequence[int] = ()) -> None:
        self.layers = layers
        self.states: list[Activations] = []

    def record(self, layer: int, residual: Activations, update: Activations) -> None:
        if layer in self.layers:
            self.states += [residual + update] * self.layers.count(layer)


class CausalLM(ABC):
    """The residual stream passes between layers as a `residual` and an `update`, which the next norm adds to it."""

    renames: ClassVar[Mapping[str, str]] = {}
    """The usual word for each that the family's tensor names have in its place."""
    layer_class: ClassVar[Any]
    """Built with (builder, index). A family with an MTP head has it."""
    norm: AddNorm

    def __init__(self, build: LayerBuilder, embedding_name: str = "model.embed_tokens") -> None:
        self.config, self.ops, self.split = build.config, build.ops, build.split
        self.stream_width = self.config.hidden_size
        """Of what one stage of a pipeline gives the next."""
        self.expert_parallel = build.expert_parallel
        self._whole = build.unsplit()
        self.generates = self.config.generates
        if self.split.is_first_stage:  # the largest matrices, so they pass through memory while it is still empty
            self._names = self._table_names(embedding_name)
            self.embedding = build.embedding(self._names[0], self.config.vocab_size)
            # An embedding model's config may name a head that it was saved without.
            self.generates &= not self.config.pooling or f"{self._names[1]}.weight" in self._whole.method.weights
            self.head = self.embedding if self.is_tied or not self.generates else build.head(self._names[1])

    @abstractmethod
    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        """Store the batch's KV, and return each token's final hidden state.

        In a pipeline, a stage takes the `stream` of the one before, and all but the last return their own.
        """

    def with_images(self, embedded: Activations, batch: Batch) -> Activations:
        """In place, the tower's vectors replace those of the images' tokens."""
        if batch.images:
            values = self.ops.to_torch(embedded)
            values[batch.images.rows] = batch.images.vectors[:, : self.config.hidden_size].to(values.dtype)
        return embedded

    def logits(self, hidden: Activations) -> Activations:
        return self.head(hidden)

    def classify(self, pooled: Tensor) -> Tensor:
        """A reranker's logits for these vectors. Any other model leaves them as they are."""
        return pooled

    def finish(self, residual: Activations, update: Activations, aux: AuxStates) -> Activations:
        aux.record(self.config.num_layers, residual, update)
        return self.norm(residual, update) if self.split.is_last_stage else residual + update

    @property
    def is_tied(self) -> bool:
        return self._names[0] == self._names[1] and not self.config.has_own_head

    def whole_embedding(self) -> Embedding:
        """For one rank to use alone. If the table is split, this is a second copy."""
        return (
            self.embedding if self.split.tensor == 1 else self._whole.embedding(self._names[0], self.config.vocab_size)
        )

    def whole_head(self) -> Linear:
        return self.head if self.split.tensor == 1 else self._whole.head(self._names[1])

    def _table_names(self, embedding: str, head: str = "lm_head") -> tuple[str, str]:
        """As in Transformers, tied tables may be stored under either name, and two that differ are not tied."""
        weights = self._whole.method.weights
        if not self.config.tied_embeddings or weights.differ(f"{embedding}.weight", f"{head}.weight"):
            return embedding, head
        only_head = f"{head}.weight" in weights and f"{embedding}.weight" not in weights
        return (head, head) if only_head else (embedding, embedding)
