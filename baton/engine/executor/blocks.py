"""Moves whole KV blocks in and out of a pool that is split over ranks, so that no stored block shows the split."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE, DTYPE_BYTES
from baton.engine.executor.links import Command, Links
from baton.engine.kv_cache.tensors import Block, KVCache
from baton.stores.value import CorruptValue, Part

# Every family's layers keep the same shape, so a block is this one part.
_PART = "kv.0"
Bytes = NDArray[np.uint8]


class SplitBlocks:
    def __init__(self, own: KVCache, links: Links, model: ModelConfig, dtype: str) -> None:
        self._own, self._links, self._dtype = own, links, dtype
        self._shape = (2, model.num_layers, model.num_kv_heads, BLOCK_SIZE, model.head_dim)
        self._in_bytes = (*self._shape[:3], BLOCK_SIZE * model.head_dim * DTYPE_BYTES[dtype])
        self.block_bytes = int(np.prod(self._in_bytes))
        splits = [replace(links.split, rank=rank) for rank in range(links.split.ranks)]
        self._shares = [(split.layers(model.num_layers), split.kv_heads(model.num_kv_heads)) for split in splits]
        # One thread, which ends every transfer that has begun, whether or not anyone still wants it.
        self._courier = ThreadPoolExecutor(1, "blocks")

    def copy_out(self, blocks: list[int]) -> Callable[[], list[Block]]:
        # Of the ranks that repeat a KV head, only the first is asked.
        ranks = [rank for rank, share in enumerate(self._shares) if rank and share not in self._shares[:rank]]
        self._links.order(ranks, Command.GATHER, (), torch.tensor(blocks).view(torch.uint8))
        return self._courier.submit(self._assemble, self._own.copy_out(blocks), ranks, len(blocks)).result

    def copy_in(self) -> Callable[[int, Block], None]:
        return partial(self._distribute, self._own.copy_in())

    def gather(self, block_ids: Tensor) -> None:
        """On another rank."""
        copied = self._own.copy_out(block_ids.view(torch.int64).tolist())
        self._courier.submit(lambda: self._links.send_blocks(torch.from_numpy(_stacked(copied()))))

    def scatter(self, block: int, content: Tensor) -> None:
        """On another rank. It comes between two steps, like every command."""
        self._own.copy_in()(block, self._own_block(content.numpy()))

    def _assemble(self, own: Callable[[], list[Block]], ranks: list[int], count: int) -> list[Block]:
        whole = np.empty((count, *self._in_bytes), np.uint8)
        for rank in (0, *ranks):
            share = self._share(whole, rank)
            empty = torch.empty(share.size, dtype=torch.uint8)
            share[...] = (self._links.receive_blocks(rank, empty).numpy() if rank else _stacked(own())).reshape(
                share.shape
            )
        return [{_PART: Part(self._dtype, self._shape, block.reshape(-1).data)} for block in whole]

    def _distribute(self, write_own: Callable[[int, Block], None], block: int, parts: Block) -> None:
        if {name: (part.dtype, part.shape) for name, part in parts.items()} != {_PART: (self._dtype, self._shape)}:
            raise CorruptValue("its parts do not fit this model")
        whole = np.frombuffer(parts[_PART].data, np.uint8).reshape(self._in_bytes)
        for rank in range(1, len(self._shares)):
            self._links.order([rank], Command.SCATTER, (block,), torch.from_numpy(self._share(whole, rank).flatten()))
        write_own(block, self._own_block(self._share(whole, 0).flatten()))

    def _share(self, whole: Bytes, rank: int) -> Bytes:
        layers, heads = self._shares[rank]
        return whole[..., layers.start : layers.stop, heads.start : heads.stop, :]

    def _own_block(self, content: Bytes) -> Block:
        layers, heads = self._shares[self._links.split.rank]
        return {_PART: Part(self._dtype, (2, len(layers), len(heads), *self._shape[3:]), content.data)}


def _stacked(blocks: list[Block]) -> Bytes:
    return np.concatenate([np.frombuffer(block[_PART].data, np.uint8) for block in blocks])
