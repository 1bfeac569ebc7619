"""Qwen3.5: most layers are gated delta nets, and the rest gated attention. With experts, one more is always on."""

from dataclasses import replace
from itertools import chain

import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Linear
from baton.kernels.weight import concatenate
from baton.layers.attention import Attention, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.delta_net import GatedDeltaNet, by_key_head, qkv_rows
from baton.layers.experts import routed
from baton.layers.lora import Projection
from baton.layers.mlp import GatedMlp
from baton.models.llama import LlamaLayer
from baton.models.qwen3_vl import Qwen3VL


class Qwen3_5Layer(LlamaLayer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        if isinstance(spec := build.config.layers[index], RecurrentSpec):
            name = f"{build.layer_name(index)}.linear_attn"
            return GatedDeltaNet(build, name, index, spec, *self.read_projections(build, name, spec))
        bias = build.config.settings["attention_bias"]
        return Attention(build, name, index, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)

    def read_projections(self, build: LayerBuilder, name: str, spec: RecurrentSpec) -> tuple[Linear, Linear]:
        count, heads = spec.key_heads * spec.conv_channels, build.share(spec.value_heads)
        qkv_name, z_name, order = f"{name}.in_proj_qkv", f"{name}.in_proj_z", by_key_head(spec.for_rank(build.split))
        spans, z_rows = qkv_rows(build, spec), build.share(spec.value_heads, spec.value_dim)
        qkv = concatenate([build.column_parallel({qkv_name: (count, rows)})[0] for rows in spans])[order]
        z, _ = build.column_parallel({z_name: z_rows})
        parts = [Projection(qkv_name, count, torch.tensor([*chain(*spans)])[order]), Projection(z_name, *z_rows)]
        ba = build.column_linear({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads})
        return build.adapted(concatenate([qkv, z]), None, parts), ba

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        config, size = build.config.experts, build.config.mlp_sizes[index]
        if not (config and index in config.layers):
            return GatedMlp(build, name, size)
        experts = routed(build, name, config)
        if not size:
            return experts
        shared, sigmoid = GatedMlp(build, f"{name}.shared_expert", size), build.ops.sigmoid
        gate = build.linear(f"{name}.shared_expert_gate", 1, build.config.hidden_size)
        return lambda x: experts(x) + sigmoid(gate(x)) * shared(x)


class Qwen3_5(Qwen3VL):
    layer_class = Qwen3_5Layer
    usual_sections = (11, 11, 10)

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(replace(build, norm_offset=1))
