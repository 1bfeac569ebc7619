"""The CPU's attention backend. Its pool is laid out so that both products are the tile product of linear layers.

Keys are kept as [block, head, head_dim, token] and values as [block, head, token, head_dim]. For dot instructions, a
word holds two neighbours along the third axis.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec
from baton.kernels.cpu.arrays import STORAGE, aligned_zeros, as_array, round_up, tokens_of
from baton.kernels.cpu.attention import Options, Tokens, attend
from baton.kernels.cpu.block_copy import copy_blocks
from baton.kernels.cpu.target import BFLOAT16_TERMS, WIDTH, Array
from baton.kernels.interface import AttentionOptions, Batch, LayerCache

_NO_SINKS, _NO_ROPE = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class CpuAttention:
    def __init__(self, threads: int, dots: bool) -> None:
        self._threads, self._dots = threads, dots

    def make_pool(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype) -> "CpuKV":
        return CpuKV(spec, layers, blocks, dtype, self._dots)

    def forward(
        self, q: Array, k: Array, v: Array, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Array:
        return self.forward_with_rope(_side_by_side(q, k, v), _NO_ROPE, cache, batch, options)

    def forward_with_rope(
        self, qkv: Array, rotary: Array, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Array:
        (pool, layer, table), plain = cache, plain_options(options)
        out = np.empty((len(qkv), options.heads * pool.head_dim), np.float32)
        tokens = Tokens(*attending(batch, table))
        attend(qkv, rotary, tokens, pool.keys[layer], pool.values[layer], out, plain, self._threads)
        return out


class CpuKV:
    def __init__(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype, dots: bool) -> None:
        self.head_dim, self._dtype = spec.head_dim, dtype
        terms = 2 if dots and dtype == torch.bfloat16 else 1
        outer, storage = (layers, blocks, spec.kv_heads), BFLOAT16_TERMS if terms == 2 else STORAGE[dtype]
        self.keys = aligned_zeros((*outer, spec.head_dim // terms, BLOCK_SIZE), storage)
        self.values = aligned_zeros((*outer, BLOCK_SIZE // terms, round_up(spec.head_dim, WIDTH)), storage)
        self._content = spec.parts("")[0].shape(layers)

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        into = into or [torch.empty(len(blocks), *self._content, dtype=self._dtype)]
        self._copy(blocks, into[0], to_pool=False)
        return into

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        self._copy(blocks, parts[0], to_pool=True)

    def _copy(self, blocks: Tensor, content: Tensor, *, to_pool: bool) -> None:
        plain = as_array(content)
        keys, values, as_values = (each.view(f"i{each.itemsize}") for each in (self.keys, self.values, plain))
        copy_blocks(keys, values, blocks.long().numpy(), plain.view(keys.dtype), as_values, to_pool)


def _side_by_side(q: Array, k: Array, v: Array) -> Array:
    """With no copy, if they are just that already."""
    whole, ends = q.base, np.cumsum([q.shape[1], k.shape[1]])
    if isinstance(whole, np.ndarray) and whole.ndim == 2 and whole.flags.c_contiguous:
        pairs = zip((q, k, v), np.split(whole, ends, axis=1), strict=True)
        if all(given.__array_interface__ == own.__array_interface__ for given, own in pairs):
            return whole
    return np.concatenate([q, k, v], axis=1)


def attending(batch: Batch, table: int) -> tuple[Array, ...]:
    """The fields of its `Tokens`."""
    arrays = tokens_of(batch)[table]
    rope_rows = arrays[0] if batch.rope_rows is None else batch.rope_rows.numpy()
    return *arrays, rope_rows, arrays[0] if batch.last_seen is None else batch.last_seen.numpy()


def plain_options(options: AttentionOptions) -> Options:
    sinks = _NO_SINKS if options.sinks is None else options.sinks
    return options.window, float(options.scale), float(options.soft_cap), options.first, sinks
