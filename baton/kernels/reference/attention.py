"""Paged attention that gathers each sequence's blocks into one dense tensor."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec
from baton.kernels.interface import AttentionOptions, Batch, LayerCache


class ReferenceKV:
    def __init__(
        self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        self.spec = spec
        self.blocks = torch.empty(
            2, layers, spec.kv_heads, blocks, BLOCK_SIZE, spec.head_dim, dtype=dtype, device=device
        )

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        return [self.blocks[:, :, :, blocks].movedim(3, 0).contiguous()]

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        self.blocks[:, :, :, blocks] = parts[0].movedim(0, 3)


class ReferenceAttention:
    def __init__(self, device: torch.device | str) -> None:
        self._device = device

    def make_pool(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype) -> ReferenceKV:
        return ReferenceKV(spec, layers, blocks, dtype, self._device)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Tensor:
        stored, tables = cache.pool.blocks[:, cache.layer].flatten(2, 3), batch.tables[cache.table]
        queries, keys, values = (
            torch.unflatten(x.float(), 1, (-1, stored.shape[-1])).transpose(0, 1) for x in (q, k, v)
        )
        if len(keys):
            largest = torch.finfo(stored.dtype).max
            stored[:, :, tables.slots] = torch.stack([keys, values]).clamp(-largest, largest).to(stored.dtype)

        results = []
        for table_start, (start, end) in zip(tables.starts.tolist(), pairwise(batch.starts.tolist()), strict=False):
            positions = batch.positions[start:end, None]
            last = positions if batch.last_seen is None else batch.last_seen[start:end, None]
            oldest = max(0, int(positions[0]) - options.window + 1)
            context = torch.arange(oldest, int(positions[-1]) + 1, device=q.device)
            slots = tables.blocks[table_start + context // BLOCK_SIZE] * BLOCK_SIZE + context % BLOCK_SIZE
            keys, values = stored[:, :, slots].float().repeat_interleave(options.heads // stored.shape[1], dim=1)
            seen = visible(context, last, options.first) & (context > positions - options.window)
            results.append(_weights(queries[:, start:end] @ keys.mT, seen, options) @ values)
        return torch.cat(results, dim=1).transpose(0, 1).flatten(1).to(q.dtype)

    def forward_with_rope(
        self, qkv: Tensor, rotary: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Tensor:
        heads = torch.unflatten(qkv.float(), 1, (-1, cache.pool.spec.head_dim))
        q, k, v = heads.tensor_split([options.heads, (options.heads + heads.shape[1]) // 2], dim=1)
        rows = batch.positions if batch.rope_rows is None else batch.rope_rows
        q, k = (rotate(part, rotary[rows, None]) for part in (q, k))
        return self.forward(q.flatten(1), k.flatten(1), v.flatten(1), cache, batch, options).to(qkv.dtype)


def visible(context: Tensor, positions: Tensor, first: int) -> Tensor:
    return (context <= positions) & (context >= positions.clamp(max=first))


def _weights(products: Tensor, seen: Tensor, options: AttentionOptions) -> Tensor:
    scores = products * options.scale
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.masked_fill(~seen, -torch.inf)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks[:, None, None].expand(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
