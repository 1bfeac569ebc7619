"""What the engine needs of a head that has KV of its own."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder


class DraftHead(ABC):
    """It guesses the next token from a token and the model's state before it."""

    aux_layers: tuple[int, ...] = ()
    """The model's layers whose inputs are its features. With none, they are the model's final hidden state."""

    def __init__(self, build: LayerBuilder) -> None:
        self.config, self._ops = build.config, build.ops
        self.feature_size = build.config.hidden_size

    def state_from(self, features: Tensor) -> Tensor:
        return features

    @abstractmethod
    def store(self, states: Tensor, batch: Batch, caches: Caches) -> None:
        """Only the batch's KV. Each token comes with the state before it."""

    @abstractmethod
    def forward(self, states: Tensor, batch: Batch, caches: Caches) -> tuple[Tensor, Tensor]:
        """Its guess at the state after each token, and the logits of the next one."""

    def _side_by_side(self, left: Activations, right: Tensor) -> Activations:
        return self._ops.from_torch(torch.cat([self._ops.to_torch(left), right], dim=1))
