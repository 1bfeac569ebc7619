"""Latent attention (MLA) that expands every latent into keys and values, and its sparse indexer."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.core.cache_spec import BLOCK_SIZE, LatentSpec
from baton.kernels.interface import Batch, LayerCache
from baton.kernels.latent import LATENT_NORM_EPS, IndexerWeights, LatentWeights
from baton.kernels.reference.attention import rotate, visible


class LatentPool:
    """`parts` has the latents and then any indexer's keys, each as [layer, block, token, width]."""

    def __init__(
        self, spec: LatentSpec, layers: int, blocks: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        self.parts = [
            torch.zeros(layers, blocks, *part.per_head, dtype=dtype, device=device) for part in spec.parts("")
        ]

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        return [own.transpose(0, 1)[blocks][:, None, :, None].contiguous() for own in self.parts]

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        for own, part in zip(self.parts, parts, strict=True):
            own.transpose(0, 1)[blocks] = part[:, 0, :, 0]


class ReferenceLatentAttention:
    def __init__(self, weights: LatentWeights, device: torch.device | str) -> None:
        self._weights = weights
        self._norm, self._keys, self._values = (
            each.to(device) for each in (weights.norm, weights.keys, weights.values)
        )

    def __call__(
        self, q: Tensor, kv: Tensor, cache: LayerCache, batch: Batch, selection: list[Tensor] | None
    ) -> Tensor:
        own, (heads, nope_dim, rank) = self._weights, self._keys.shape
        angles = own.rotary[batch.positions]
        q_nope, q_rope = torch.unflatten(q.float(), 1, (heads, -1)).tensor_split([nope_dim], dim=2)
        queries = torch.cat([q_nope, rotate(q_rope, angles[:, None])], dim=2).transpose(0, 1)
        latents = functional.rms_norm(kv[:, :rank].float(), (rank,), self._norm.float(), own.eps)
        new, results = torch.cat([latents, rotate(kv[:, rank:].float(), angles)], dim=1), []
        for sequence, (rows, context, seen) in enumerate(_contexts(new, 0, cache, batch, own.first)):
            latents, k_rope = context.tensor_split([rank], dim=1)
            keys = torch.cat([latents @ self._keys.float().mT, k_rope.expand(heads, -1, -1)], dim=2)
            scores = (queries[:, rows] @ keys.mT * own.scale).where(
                selection[sequence] if selection else seen, -torch.inf
            )
            results.append(scores.softmax(-1) @ (latents @ self._values.float().mT))
        return torch.cat(results, dim=1).transpose(0, 1).flatten(1).to(q.dtype)


class ReferenceIndexer:
    """Its selection is a mask for each sequence."""

    def __init__(self, weights: IndexerWeights, device: torch.device | str) -> None:
        self._weights = weights
        self._norm, self._bias = (each.to(device, torch.float32) for each in (weights.norm, weights.norm_bias))

    def __call__(self, q: Tensor, k: Tensor, weights: Tensor, cache: LayerCache, batch: Batch) -> list[Tensor]:
        own, masks = self._weights, []
        angles = own.rotary[batch.positions]
        queries = rotate(torch.unflatten(q.float(), 1, (own.heads, -1)), angles[:, None])
        new = rotate(functional.layer_norm(k.float(), k.shape[1:], self._norm, self._bias, LATENT_NORM_EPS), angles)
        for rows, keys, seen in _contexts(new, 1, cache, batch, own.first):
            scores = ((queries[rows] @ keys.T).relu() * weights[rows, :, None].float()).sum(1).where(seen, -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : own.top_k]
            masks.append(torch.zeros_like(seen).scatter_(1, best, value=True) & seen)
        return masks


def _contexts(
    new: Tensor, part: int, cache: LayerCache, batch: Batch, first: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Store what is new. Then for each sequence: its rows, all that it has stored, and which of that each row sees."""
    stored, tables = cache.pool.parts[part][cache.layer].flatten(0, 1), batch.tables[cache.table]
    largest = torch.finfo(stored.dtype).max
    stored[tables.slots] = new.clamp(-largest, largest).to(stored.dtype)
    for table_start, (start, end) in zip(tables.starts.tolist(), pairwise(batch.starts.tolist()), strict=False):
        positions = batch.positions[start:end, None]
        context = torch.arange(int(positions[-1]) + 1, device=new.device)
        slots = tables.blocks[table_start + context // BLOCK_SIZE] * BLOCK_SIZE + context % BLOCK_SIZE
        yield slice(start, end), stored[slots].float(), visible(context, positions, first)
