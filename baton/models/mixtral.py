"""Mixtral: Mistral with a few large experts in every layer."""

from baton.kernels.interface import Linear
from baton.layers.builder import LayerBuilder
from baton.layers.experts import routed
from baton.models.llama import Llama, LlamaLayer

NUMBERED_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class MixtralLayer(LlamaLayer):
    routing_bias: str | None = None

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        if (experts := build.config.experts) and index in experts.layers:
            return routed(build, name, experts, self.routing_bias)
        return super().make_mlp(build, name, index)


class Mixtral(Llama):
    layer_class = MixtralLayer
    renames = NUMBERED_PROJECTIONS | {"block_sparse_moe": "mlp"}
