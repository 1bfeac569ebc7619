"""Qwen3-VL: Qwen3 with M-RoPE. The first layers also add what the tower's middle layers saw (DeepStack)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from baton.kernels.interface import Activations, Batch, Linear
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder
from baton.layers.rope import with_mrope
from baton.layers.weights.linear_method import linear_method
from baton.layers.weights.sources import StoredWeights
from baton.models.causal_lm import AuxStates
from baton.models.llama import Llama, LlamaLayer
from baton.models.qwen3 import Qwen3Layer
from baton.models.vision.transposed_experts import TransposedExperts


class Qwen3VLLayer(Qwen3Layer):
    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        """The published stacks of experts have their inputs first. As in Transformers, their shape tells."""
        weights, down, width = build.method.weights, f"{name}.experts.down_proj", build.config.hidden_size
        if isinstance(weights, StoredWeights) and down in weights and weights.find(down).shape[1:2] != (width,):
            build = replace(build, method=linear_method(TransposedExperts(weights, f"{name}.experts"), build.config))
        return super().make_mlp(build, name, index)


class Qwen3VL(Llama):
    layer_class: ClassVar[type[LlamaLayer]] = Qwen3VLLayer
    usual_sections = (24, 20, 20)
    """How many of rope's waves follow time, height and width, if the config does not say."""

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self._rotary = build.rotary(next(iter(self.config.attention.values())))
        rope: Mapping[str, list[int]] = self.config.settings["rope_parameters"]
        self._sections = rope.get("mrope_section") or self.usual_sections

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        if not (images := batch.images):
            return super().forward(batch, caches, stream, aux)
        ops, deepstack = self.ops, torch.split(images.vectors, self.config.hidden_size, dim=1)[1:]
        batch = with_mrope(ops, batch, images, self._rotary, self._sections)
        update = self.with_images(self.embedding.lookup(batch.token_ids), batch) if stream is None else stream
        residual = ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
            if index < len(deepstack):
                ops.to_torch(update)[images.rows] += deepstack[index]
        return self.finish(residual, update, aux)
