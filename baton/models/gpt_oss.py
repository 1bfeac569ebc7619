"""gpt-oss: attention with sinks, in a window on every other layer, and experts with biases and a clamped SwiGLU."""

import torch

from baton.checkpoint.experts_config import ExpertsConfig
from baton.core.errors import BatonError
from baton.kernels.interface import Linear
from baton.kernels.weight import MXFP4_GROUP, Expert
from baton.layers.attention import Attention, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.experts import load_experts
from baton.models.llama import Llama, LlamaLayer


class GptOssLayer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        bias = build.config.settings["attention_bias"]
        return Attention(build, name, index, qkv_bias=bias, out_bias=bias, sinks=True)

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        if not (config := build.config.experts):
            raise BatonError("config.json: num_local_experts must be a positive int.")
        gate = build.linear(f"{name}.router", config.count, config.width, bias=True)
        experts = load_experts(build, f"{name}.experts", config, _read_expert)
        return lambda x: experts(x, *build.ops.top_k(gate(x), config.active, normalize=True))


class GptOss(Llama):
    layer_class = GptOssLayer


def _read_expert(build: LayerBuilder, name: str, config: ExpertsConfig, index: int) -> Expert:
    """The rows of the gate and of the up projection alternate. A rank's share does not cut a group of scales."""
    size, count, width, own = config.intermediate_size, config.count, config.width, slice(index, index + 1)
    group = MXFP4_GROUP if build.config.mxfp4 else 1
    if not (inner := build.share(size // group, group)[1]):
        raise BatonError(
            f"experts of {size} features are too few for --tensor-parallel-size; add --enable-expert-parallel."
        )
    rows = torch.arange(2 * inner.start, 2 * inner.stop).view(-1, 2).T.flatten()
    up = build.method.read_stacked(f"{name}.gate_up_proj", (count, 2 * size, width), index)[rows]
    down = build.method.read_stacked(f"{name}.down_proj", (count, width, size), index, slice(inner.start, inner.stop))
    up_bias = build.tensor(f"{name}.gate_up_proj_bias", count, 2 * size, rows=own)[0, rows]
    down_bias = build.tensor(f"{name}.down_proj_bias", count, width, rows=own)[0]
    return Expert(up, down, up_bias, None if build.split.tp_rank else down_bias)
