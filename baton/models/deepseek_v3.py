"""DeepSeek-V3 and Kimi K2: latent attention, and past the first layers many small experts beside a shared one."""

from typing import ClassVar

from baton.kernels.interface import Linear
from baton.layers.attention import TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.experts import routed
from baton.layers.latent_attention import MultiHeadLatentAttention
from baton.layers.mlp import GatedMlp
from baton.models.llama import Llama, LlamaLayer


class DeepseekV3Layer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        return MultiHeadLatentAttention(build, name, index, interleaved=bool(build.config.settings["rope_interleave"]))

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        config, size = build.config.experts, build.config.mlp_sizes[index]
        if not (config and index in config.layers):
            return GatedMlp(build, name, size)
        experts = routed(build, name, config, bias="gate.e_score_correction_bias")
        if not size:
            return experts
        shared = GatedMlp(build, f"{name}.shared_experts", size)
        return lambda x: experts(x) + shared(x)


class DeepseekV3(Llama):
    layer_class = DeepseekV3Layer
    renames: ClassVar = {"blocks": "layers"}  # as Transformers saves Kimi K2.5
