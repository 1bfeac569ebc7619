"""Self-attention over the paged cache."""

import math
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.kernels.interface import Activations, AttentionOptions, Batch, LayerCache, Linear
from baton.kernels.weight import Weight, concatenate
from baton.layers.builder import LayerBuilder
from baton.layers.lora import Projection
from baton.layers.rope import RotaryBatch
from baton.layers.weights.sources import StoredWeights

# Its inverse must fit in float16.
_LEAST_SCALE = 2.0**-15

Caches = Mapping[int, LayerCache]
"""By layer."""

TokenMixer = Callable[[Activations, Batch, Caches], Activations]
"""Attention, or what a family has in its place."""


class Attention:
    def __init__(
        self,
        build: LayerBuilder,
        name: str,
        index: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        qk_norm: bool = False,
        v_norm: bool = False,
        v_from: str = "v_proj",
        gated: bool = False,
        sinks: bool = False,
        inputs: int | None = None,
    ) -> None:
        """If it is `gated`, each query is followed by the logits of a gate on that head's result."""
        ops, config = build.ops, build.config.attention[index]
        heads, dim = build.split.share(build.config.num_heads), config.head_dim
        kv_heads = build.split.kv_heads(config.num_kv_heads) if config.kv_source is None else range(0)
        self._ops, self._cached_as = ops, index if config.kv_source is None else config.kv_source
        self.rotary = build.rotary(config)
        source = name.replace(build.layer_name(index), build.layer_name(self._cached_as))
        k_scale, self._v_scale = (kv_scale(build, source, part) for part in "kv")
        self.kv_factors = None
        if (k_scale, self._v_scale) != (1, 1):  # rope is linear, so they may come before it
            factors = [1.0] * len(heads) + [1 / k_scale] * len(kv_heads) + [1 / self._v_scale] * len(kv_heads)
            self.kv_factors = ops.from_torch(torch.tensor(factors).repeat_interleave(dim))
        own_sinks = None
        if sinks:
            own_sinks = ops.table(
                build.tensor(f"{name}.sinks", build.config.num_heads)[heads.start : heads.stop].float()
            )
        self.options = AttentionOptions(
            len(heads), (scale or dim**-0.5) * k_scale, config.window, sinks=own_sinks, first=build.first_position
        )

        def projection(part: str, count: int, own: range, width: int = dim) -> Projection:
            return Projection(f"{name}.{part}", count * width, range(own.start * width, own.stop * width))

        projections = [projection("q_proj", build.config.num_heads, heads, (1 + gated) * dim)]
        projections += [projection(part, config.num_kv_heads, kv_heads) for part in ("k_proj", v_from) if kv_heads]
        parts: list[tuple[Weight, Tensor | None]] = [
            build.column_parallel({module: (count, cast(range, rows))}, bias=qkv_bias, inputs=inputs)
            for module, count, rows in projections
        ]
        self.gate = None
        if gated:
            (weight, bias), both = parts[0], projections[0]
            halves = torch.arange(len(weight)).view(-1, 2, dim).transpose(0, 1).flatten(1)
            parts[0], gate = ((weight[rows], None if bias is None else bias[rows]) for rows in halves)
            projections[0], gate_rows = (both._replace(rows=rows + both.rows[0]) for rows in halves)
            self.gate = build.adapted(*gate, [gate_rows], inputs)
        biases = [bias for _, bias in parts if bias is not None]
        fused = concatenate([weight for weight, _ in parts]), torch.cat(biases) if biases else None
        self.qkv = build.adapted(*fused, projections, inputs)

        norms = [build.norm_weight(f"{name}.q_norm", dim)] * len(heads) if qk_norm else []
        if qk_norm and kv_heads:
            norms += [build.norm_weight(f"{name}.k_norm", dim)] * len(kv_heads)
            norms += [torch.ones(dim)] * len(kv_heads) * v_norm
        self.head_norm: Linear | None = ops.head_norm(torch.stack(norms), build.config.norm_eps) if norms else None
        out = build.row_linear(f"{name}.o_proj", build.share(build.config.num_heads, dim), bias=out_bias)
        self.out = build.all_reduced(out)
        self._ends = len(heads) * dim, (len(heads) + len(kv_heads)) * dim

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        mixed = self.attend(x, batch, caches)
        return self.out(mixed * self._ops.sigmoid(self.gate(x)) if self.gate else mixed)

    def attend(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        """Store the batch's KV, and return each head's result."""
        qkv, backend, cache = self.qkv(x), self._ops.attention, caches[self._cached_as]
        qkv = self.head_norm(qkv) if self.head_norm else qkv
        qkv = qkv if self.kv_factors is None else qkv * self.kv_factors
        if self.rotary is not None:
            rotary = batch.rotary if isinstance(batch, RotaryBatch) else self.rotary
            mixed = backend.forward_with_rope(qkv, rotary, cache, batch, self.options)
        else:
            q_end, k_end = self._ends
            mixed = backend.forward(qkv[:, :q_end], qkv[:, q_end:k_end], qkv[:, k_end:], cache, batch, self.options)
        return mixed if self.kv_factors is None else mixed * self._v_scale


def kv_scale(build: LayerBuilder, name: str, part: str) -> float:
    """What the keys ("k") or values ("v") are divided by before they are stored in FP8.

    It is the checkpoint's, rounded up to a power of two. That costs FP8 no precision, and is exact to apply.
    """
    if not (build.fp8_kv and isinstance(weights := build.method.weights, StoredWeights)):
        return 1
    spellings = f"{part}_scale", f"{part}_proj.{part}_scale", f"attn.{part}_scale", "kv_scale"
    if not (found := [f"{name}.{each}" for each in spellings if f"{name}.{each}" in weights]):
        return 1
    if not _LEAST_SCALE <= (scale := float(weights.find(*found).read().float().max())) <= 1 / _LEAST_SCALE:
        raise BatonError(f"the tensor {found[0]} is {scale:g}, which is no scale for KV; leave out --kv-cache-dtype.")
    return float(2 ** math.ceil(math.log2(scale)))
