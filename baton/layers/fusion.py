"""Runs a stack of dense layers in one call, where the backend can. In a small model's step, calls cost a quarter."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import pairwise
from typing import Protocol

from baton.kernels.interface import Activations, AddNorm, Batch, DenseLayer, FusedLayers, Linear, Ops
from baton.layers.attention import Attention, Caches, TokenMixer
from baton.layers.mlp import GatedMlp

Layer = Callable[[Activations, Activations, Batch, Caches], Activations]


class PreNormLayer(Protocol):
    """One that does just what Llama's does with these."""

    attention_norm: AddNorm
    attention: TokenMixer
    mlp_norm: AddNorm
    mlp: Linear

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations: ...


def fuse_layers(ops: Ops, layers: Mapping[int, PreNormLayer], breaks: Collection[int]) -> dict[int, Layer]:
    """The same work, with each stretch under its first layer's index. None runs across one of `breaks`."""
    result: dict[int, Layer] = dict(layers)
    for first, end in pairwise(sorted({min(layers), *(layers.keys() & set(breaks)), max(layers) + 1})):
        for stretch, run in ops.fuse([_dense_form(layers[index]) for index in range(first, end)]):
            result[first + stretch.start] = partial(_run_fused, run, first + stretch.start)
            for offset in stretch[1:]:
                del result[first + offset]
    return result


def _dense_form(layer: PreNormLayer) -> DenseLayer | None:
    own, mlp = layer.attention, layer.mlp
    if not (isinstance(mlp, GatedMlp) and isinstance(own, Attention)) or own.gate or own.kv_factors is not None:
        return None
    attention = own.qkv, own.head_norm, own.rotary, own.options, own.out
    return DenseLayer(layer.attention_norm, *attention, layer.mlp_norm, mlp.up, mlp.down)


def _run_fused(
    run: FusedLayers, first: int, residual: Activations, update: Activations, batch: Batch, caches: Caches
) -> Activations:
    return run(residual, update, batch, caches[first])
