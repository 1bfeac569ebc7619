"""LFM2: most layers have a gated short convolution in place of attention. The larger ones have experts."""

import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Activations, Batch, Linear
from baton.kernels.recurrent import ShortConvWeights
from baton.layers.attention import Attention, Caches, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.experts import routed
from baton.models.llama import Llama, LlamaLayer
from baton.models.mixtral import NUMBERED_PROJECTIONS


class ShortConv:
    def __init__(self, build: LayerBuilder, name: str, index: int, spec: RecurrentSpec) -> None:
        (size, own), bias = build.share(spec.value_heads, spec.value_dim), build.config.settings["conv_bias"]
        rows = torch.arange(3 * size).view(3, size)[:, own.start : own.stop]
        self._index, self._in = index, build.gathered(f"{name}.in_proj", 3 * size, rows.flatten(), bias=bias)
        channels = rows[0].view(-1, spec.value_dim)
        taps = build.tensor(f"{name}.conv.weight", size, 1, spec.conv_width)[channels, 0].mT.contiguous()
        shift = build.tensor(f"{name}.conv.bias", size) if bias else torch.zeros(size)
        self._conv = build.ops.short_conv(ShortConvWeights(spec.for_rank(build.split), taps, shift[channels]))
        self._out = build.all_reduced(build.row_linear(f"{name}.o_proj", (size, own), bias=bias))

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        return self._out(self._conv(self._in(x), caches[self._index], batch))


class Lfm2Layer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        if isinstance(spec := build.config.layers[index], RecurrentSpec):
            return ShortConv(build, f"{build.layer_name(index)}.conv", index, spec)
        return Attention(build, name, index, qk_norm=True)

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        if (experts := build.config.experts) and index in experts.layers:
            return routed(build, name, experts, "expert_bias" if build.config.settings["use_expert_bias"] else None)
        return super().make_mlp(build, name, index)


class Lfm2(Llama):
    layer_class = Lfm2Layer
    renames = NUMBERED_PROJECTIONS | {
        "embedding_norm": "norm",
        "operator_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward": "mlp",
        "q_layernorm": "q_norm",
        "k_layernorm": "k_norm",
        "out_proj": "o_proj",
    }
