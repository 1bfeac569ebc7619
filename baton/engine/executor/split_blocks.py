"""Moves whole KV blocks in and out of a pool that is split over ranks, so that no stored block shows the split."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import DTYPE_BYTES
from baton.engine.executor.parallel_groups import Command, ParallelGroups
from baton.engine.kv_cache.tensors import Block, GroupTensors, check_layout, layout_of
from baton.stores.value import TensorPart

Bytes = NDArray[np.uint8]


def split_blocks(
    own: list[GroupTensors], parallel: ParallelGroups, model: ModelConfig, dtype: str
) -> list["SplitBlocks"]:
    # One thread, which ends every transfer that has begun, in order, whether or not anyone still wants it.
    courier = ThreadPoolExecutor(1, "blocks")
    return [SplitBlocks(tensors, group, parallel, model, dtype, courier) for group, tensors in enumerate(own)]


class SplitBlocks:
    """One cache group's. A rank's slice of a block travels as the bytes of its parts, one after another."""

    def __init__(
        self,
        own: GroupTensors,
        index: int,
        parallel: ParallelGroups,
        model: ModelConfig,
        dtype: str,
        courier: ThreadPoolExecutor,
    ) -> None:
        group = model.cache_groups[index]
        self._own, self._index, self._parallel, self._courier = own, index, parallel, courier
        self._layout, self.block_bytes = layout_of(group, dtype), group.block_bytes(dtype)
        # For each rank that has some of the layers, its layers and heads of each part.
        self._slices: dict[int, list[tuple[slice, slice]]] = {}
        for rank in range(parallel.split.ranks):
            split = replace(parallel.split, rank=rank)
            if layers := model.rank_groups(split)[index].layers:
                places = slice(first := group.layers.index(layers[0]), first + len(layers))
                heads = [split.kv_heads(part.heads) for part in group.spec.parts(dtype)]
                self._slices[rank] = [(places, slice(own.start, own.stop)) for own in heads]
        # Of the ranks that repeat a KV head, only the first is asked.
        every = list(self._slices.values())
        self._sources = [rank for place, (rank, own) in enumerate(self._slices.items()) if every.index(own) == place]

    def copy_out(self, blocks: list[int]) -> Callable[[], Iterator[Block]]:
        others = [rank for rank in self._sources if rank]
        self._parallel.order(others, Command.GATHER, (self._index,), torch.tensor(blocks).view(torch.uint8))
        own = self._own.copy_out(blocks) if 0 in self._sources else list
        return self._courier.submit(self._assemble, own, len(blocks)).result

    def copy_in(self) -> Callable[[int, Block], None]:
        return partial(self._distribute, self._own.copy_in())

    def gather(self, block_ids: Tensor) -> None:
        """On another rank."""
        copied = self._own.copy_out(block_ids.view(torch.int64).tolist())
        self._courier.submit(lambda: self._parallel.send_blocks(torch.from_numpy(_joined(copied()))))

    def scatter(self, block: int, content: Tensor) -> None:
        """On another rank. It comes between two steps, like every command."""
        self._own.copy_in()(block, self._own_block(content.numpy()))

    def _assemble(self, own: Callable[[], Iterable[Block]], count: int) -> Iterator[Block]:
        sizes = {name: math.prod(shape) * DTYPE_BYTES[dtype] for name, (dtype, shape) in self._layout.items()}
        blocks = [
            {name: TensorPart(*form, np.empty(sizes[name], np.uint8).data) for name, form in self._layout.items()}
            for _ in range(count)
        ]
        for rank in self._sources:
            views, start = [view for block in blocks for view in self._views(block, rank)], 0
            empty = torch.empty(sum(view.size for view in views), dtype=torch.uint8)
            content = self._parallel.receive_blocks(rank, empty).numpy() if rank else _joined(own())
            for view in views:
                view[...] = content[start : (start := start + view.size)].reshape(view.shape)
        return iter(blocks)

    def _distribute(self, write_own: Callable[[int, Block], None], block: int, parts: Block) -> None:
        check_layout(parts, self._layout)
        for rank in self._slices:
            content = np.concatenate(self._views(parts, rank), axis=None)
            if rank:
                self._parallel.order([rank], Command.SCATTER, (self._index, block), torch.from_numpy(content))
            else:
                write_own(block, self._own_block(content))

    def _views(self, block: Block, rank: int) -> list[Bytes]:
        """A rank's slice of each part of a whole block."""
        wholes = (
            np.frombuffer(block[name].data, np.uint8).reshape(*block[name].shape[:3], -1) for name in self._layout
        )
        return [whole[:, layers, heads] for whole, (layers, heads) in zip(wholes, self._slices[rank], strict=True)]

    def _own_block(self, content: Bytes) -> Block:
        block, end = {}, 0
        for name, (dtype, shape) in self._own.layout.items():
            start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
            block[name] = TensorPart(dtype, shape, content[start:end].data)
        return block


def _joined(blocks: Iterable[Block]) -> Bytes:
    joined = bytearray()
    for block in blocks:
        for part in block.values():
            joined += part.data
    return np.frombuffer(joined, np.uint8)
