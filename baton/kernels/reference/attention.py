"""Paged attention that gathers each sequence's blocks into one dense tensor."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.interface import Batch, KVShape


class ReferenceKV:
    def __init__(
        self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        self._shape = shape
        self._blocks = torch.empty(
            2, layers, shape.heads, blocks, BLOCK_SIZE, shape.head_dim, dtype=dtype, device=device
        )

    def attend(self, layer: int, qkv: Tensor, rotary: Tensor, batch: Batch, window: int = WHOLE_CONTEXT) -> Tensor:
        kv_heads, cache = self._shape.heads, self._blocks[:, layer].flatten(2, 3)
        heads = qkv.float().view(len(qkv), -1, self._shape.head_dim).transpose(0, 1)
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads])
        queries, keys = (_rotate(part, rotary[batch.positions]) for part in (queries, keys))
        largest = torch.finfo(cache.dtype).max
        cache[:, :, batch.slots] = torch.stack([keys, values]).clamp(-largest, largest).to(cache.dtype)

        results = []
        for table_start, (start, end) in zip(batch.table_starts.tolist(), pairwise(batch.starts.tolist()), strict=True):
            positions = batch.positions[start:end, None]
            context = torch.arange(int(positions[-1]) + 1, device=qkv.device)
            blocks = batch.block_tables[table_start + context // BLOCK_SIZE]
            keys, values = cache[:, :, blocks * BLOCK_SIZE + context % BLOCK_SIZE].float()
            visible = (context <= positions) & (context > positions - window)
            results.append(
                functional.scaled_dot_product_attention(queries[:, start:end], keys, values, visible, enable_gqa=True)
            )
        return torch.cat(results, dim=1).transpose(0, 1).flatten(1).to(qkv.dtype)

    def gather(self, blocks: Tensor) -> Tensor:
        return self._blocks[:, :, :, blocks].movedim(3, 0).contiguous()

    def scatter(self, blocks: Tensor, content: Tensor) -> None:
        self._blocks[:, :, :, blocks] = content.movedim(0, 3)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
