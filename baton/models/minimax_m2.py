"""MiniMax-M2: Mixtral with experts chosen by sigmoids, and an RMSNorm over all queries and one over all keys."""

import torch

from baton.kernels.interface import Activations, Linear
from baton.layers.attention import Attention, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.models.mixtral import Mixtral, MixtralLayer


class MiniMaxM2Layer(MixtralLayer):
    routing_bias = "e_score_correction_bias"

    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        attention = Attention(build, name, index)
        attention.head_norm = _norm_across_heads(build, name, index)
        return attention


class MiniMaxM2(Mixtral):
    layer_class = MiniMaxM2Layer


def _norm_across_heads(build: LayerBuilder, name: str, index: int) -> Linear:
    """In place. The ranks hold equal shares of the heads, so the mean of their means is the mean of all."""
    ops, config, layer, weights = build.ops, build.config, build.config.attention[index], []
    for part, count in (("q_norm", config.num_heads), ("k_norm", layer.num_kv_heads)):
        own, whole = build.split.kv_heads(count), build.norm_weight(f"{name}.{part}", count * layer.head_dim)
        weights.append(ops.to_torch(ops.table(whole[own.start * layer.head_dim : own.stop * layer.head_dim])))
    ends = [len(weights[0]), len(weights[0]) + len(weights[1])]

    def normed(qkv: Activations) -> Activations:
        parts = ops.to_torch(qkv).tensor_split(ends, dim=1)[:2]
        squares = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])
        build.collectives.all_reduce(squares)
        scales = (squares / build.split.tensor + config.norm_eps).rsqrt()
        for part, scale, weight in zip(parts, scales, weights, strict=True):
            part.copy_(part * scale * weight)
        return qkv

    return normed
