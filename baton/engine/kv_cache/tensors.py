"""The tensors of every cache group, and how blocks leave and enter them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import CacheGroup, CacheSpec
from baton.kernels.device import Device
from baton.kernels.interface import LayerCache, Ops

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class KVCache:
    def __init__(
        self, ops: Ops, device: Device, groups: Sequence[CacheGroup], sizes: Sequence[int], kv_dtype: str
    ) -> None:
        """`sizes` has each table's count of blocks. With only one, all the groups follow that table."""
        tables = [min(index, len(sizes) - 1) for index in range(len(groups))]
        self.groups = [
            GroupTensors(ops, device, group, sizes[table], kv_dtype)
            for group, table in zip(groups, tables, strict=True)
        ]
        self.table_specs: list[CacheSpec] = [group.spec for group in groups[: len(sizes)]]
        self.spare_blocks = tuple(sizes)
        """Past each pool's end, for rows that belong to no request."""
        self.layers = {
            layer: LayerCache(tensors.pool, place, table)
            for group, tensors, table in zip(groups, self.groups, tables, strict=True)
            for place, layer in enumerate(group.layers)
        }


class GroupTensors:
    """Any thread may read or write blocks that no step in flight writes.

    On the host, a part of some blocks is an array of [blocks, planes, layers, heads, bytes].
    """

    def __init__(self, ops: Ops, device: Device, group: CacheGroup, num_blocks: int, kv_dtype: str) -> None:
        self._device, self.num_blocks, self.layers = device, num_blocks, group.layers
        self.pool = ops.make_pool(group.spec, len(group.layers), num_blocks + 1, getattr(torch, kv_dtype))
        self.parts, self.block_bytes = group.spec.parts(kv_dtype), group.block_bytes(kv_dtype)

    def touch(self, most_bytes: int) -> None:
        """Write to the first blocks of a pool in host memory, so that no step waits for the system to supply pages."""
        zeros = [torch.zeros(1, *part.shape(len(self.layers)), dtype=getattr(torch, part.dtype)) for part in self.parts]
        for block in range(min(self.num_blocks, most_bytes // self.block_bytes) if self.layers else 0):
            self.pool.scatter(torch.tensor([block]), zeros)

    def read(self, blocks: list[int], places: Sequence[tuple[slice, ...]], targets: Sequence[Bytes]) -> None:
        """Of each part, the layers and heads at its place."""
        if not any(target.size for target in targets):
            return
        is_whole = sum(target.size for target in targets) == len(blocks) * self.block_bytes
        with self._device.side_stream():
            into = self._typed([*map(torch.from_numpy, targets)]) if is_whole else None
            gathered = self.pool.gather(self._upload_ids(blocks), into)
            for content, place, target in zip(gathered, places, targets, strict=True) if gathered is not into else ():
                self._device.copy_to_host(content.flatten(4).view(torch.uint8)[place], target)
            self._device.record().synchronize()

    def write(self, blocks: list[int], sources: Sequence[Bytes]) -> None:
        if not self.layers:
            return
        with self._device.side_stream():
            self.pool.scatter(self._upload_ids(blocks), self._typed([*map(self._device.copy_from_host, sources)]))
            self._device.record().synchronize()

    def _upload_ids(self, blocks: list[int]) -> Tensor:
        if not all(0 <= block < self.num_blocks for block in blocks):  # no kernel checks
            raise IndexError("there is no such block")
        return self._device.upload(np.array(blocks, np.int64))

    def _typed(self, contents: list[Tensor]) -> list[Tensor]:
        pairs = zip(contents, self.parts, strict=True)
        return [each.view(getattr(torch, part.dtype)).view(*each.shape[:4], *part.per_head) for each, part in pairs]
