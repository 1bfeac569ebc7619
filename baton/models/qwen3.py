"""Qwen3: Llama with an RMSNorm on each head's query and key. In Qwen3-MoE a token goes to a few of many small MLPs."""

from baton.kernels.interface import Linear
from baton.layers.attention import Attention
from baton.layers.builder import LayerBuilder
from baton.layers.experts import routed
from baton.models.llama import Llama, LlamaLayer


class Qwen3Layer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> Attention:
        bias = build.config.settings["attention_bias"]
        return Attention(build, name, index, qkv_bias=bias, out_bias=bias, qk_norm=True)

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        if (experts := build.config.experts) and index in experts.layers:
            return routed(build, name, experts)
        return super().make_mlp(build, name, index)


class Qwen3(Llama):
    layer_class = Qwen3Layer
