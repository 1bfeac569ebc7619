"""Latent attention (MLA) and its sparse indexer, over a pool that holds each token's latent once, as a row."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, LatentSpec
from baton.kernels.cpu.arrays import STORAGE, aligned_zeros, as_array, round_up
from baton.kernels.cpu.latent.attention import attend
from baton.kernels.cpu.latent.context import Selected, Tokens
from baton.kernels.cpu.latent.indexer import select
from baton.kernels.cpu.packing import pack_weight
from baton.kernels.cpu.sharing import Share
from baton.kernels.cpu.target import FP8_BITS, WIDTH, Array
from baton.kernels.interface import Batch, LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.weight import FP8_AS_FLOAT16

_EVERY_POSITION: Selected = np.empty((0, 0), np.int32), np.empty(0, np.int64)


class CpuLatentPool:
    """`parts` has the latents and then any indexer's keys, each as [layer, slot, width], padded to whole vectors."""

    def __init__(self, spec: LatentSpec, layers: int, blocks: int, dtype: torch.dtype) -> None:
        self._shapes, self._dtype = [part.shape(layers) for part in spec.parts("")], dtype
        widths = [round_up(shape[-1], WIDTH) for shape in self._shapes]
        self.parts = [aligned_zeros((layers, blocks * BLOCK_SIZE, width), STORAGE[dtype]) for width in widths]
        self._by_block = [
            own.reshape(layers, blocks, BLOCK_SIZE, own.shape[2]).swapaxes(0, 1)[..., : shape[-1]]
            for own, shape in zip(self.parts, self._shapes, strict=True)
        ]

    # By numpy: a torch copy from an I/O thread would start a second thread pool against the kernels'.
    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        into = into or [torch.empty(len(blocks), *shape, dtype=self._dtype) for shape in self._shapes]
        for own, part in zip(self._by_block, into, strict=True):
            for target, block in zip(as_array(part)[:, 0, :, 0], blocks.tolist(), strict=True):
                target[:] = own[block]
        return into

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        for own, part in zip(self._by_block, parts, strict=True):
            own[blocks.numpy()] = as_array(part)[:, 0, :, 0]


class CpuLatentAttention:
    def __init__(self, weights: LatentWeights, threads: int, share: Share) -> None:
        def by_head(matrices: Tensor) -> Array:
            packed = [pack_weight(matrix, None, 1, dots=False).panels for matrix in matrices]
            return share(np.stack(packed, out=aligned_zeros((len(packed), *packed[0].shape), packed[0].dtype.type)))

        keys, values = by_head(weights.keys.mT), by_head(weights.values)
        no_bias = aligned_zeros((max(keys.shape[2], values.shape[2]), 1, 1, WIDTH), np.float32)
        arrays = as_array(weights.norm.float()), keys, values, no_bias, weights.rotary
        self._weights, self._threads = (*arrays, float(weights.scale), weights.first, weights.eps), threads
        self._heads = weights.values.shape[:2]

    def __call__(self, q: Array, kv: Array, cache: LayerCache, batch: Batch, selection: Selected | None) -> Array:
        out, latents = np.empty((len(q), *self._heads), np.float32), cache.pool.parts[0][cache.layer]
        q, kv, tokens = np.ascontiguousarray(q), np.ascontiguousarray(kv), _by_token(batch)[cache.table]
        if latents.dtype != FP8_BITS:
            attend(q, kv, self._weights, latents, tokens, selection or _EVERY_POSITION, out, self._threads)
            return out.reshape(len(q), -1)
        attend(q * FP8_AS_FLOAT16, kv, self._weights, latents, tokens, selection or _EVERY_POSITION, out, self._threads)
        return out.reshape(len(q), -1) * FP8_AS_FLOAT16


class CpuIndexer:
    def __init__(self, weights: IndexerWeights, threads: int) -> None:
        self._weights = as_array(weights.norm.float()), as_array(weights.norm_bias.float()), weights.rotary
        self._top_k, self._first, self._threads = weights.top_k, weights.first, threads

    def __call__(self, q: Array, k: Array, weights: Array, cache: LayerCache, batch: Batch) -> Selected:
        tokens, keys = _by_token(batch)[cache.table], cache.pool.parts[1][cache.layer]
        longest = int(tokens[0].max()) + 1
        selected = np.empty((len(q), min(self._top_k, longest)), np.int32), np.empty(len(q), np.int64)
        q, k, weights = np.ascontiguousarray(q), k.copy(), np.ascontiguousarray(weights)
        select(q, k, weights, self._weights, self._first, keys, tokens, longest, selected, self._threads)
        return selected


@functools.lru_cache(maxsize=1)
def _by_token(batch: Batch) -> list[Tokens]:
    """For each table, converted once for all the layers of a step."""
    positions, lengths = batch.positions.numpy(), np.diff(batch.starts.numpy())
    return [
        (positions, table.slots.numpy(), table.blocks.numpy(), table.starts.numpy()[: len(lengths)].repeat(lengths))
        for table in batch.tables
    ]
