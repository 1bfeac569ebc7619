"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from baton.layers.attention import Attention
from baton.layers.builder import LayerBuilder
from baton.models.llama import Llama, LlamaLayer


class Qwen2Layer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> Attention:
        return Attention(build, name, index, qkv_bias=True)


class Qwen2(Llama):
    layer_class = Qwen2Layer
