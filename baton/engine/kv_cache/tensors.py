"""The tensors of every cache group, and the named parts in which blocks leave and enter them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import CacheGroup, CacheSpec
from baton.kernels.device import Device, Event
from baton.kernels.interface import LayerCache, Ops
from baton.stores.value import CorruptValue, TensorPart

Block = dict[str, TensorPart]
Layout = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each part's type and shape."""

# Blocks reach the host through this much pinned memory. Torch never gives back what it has pinned.
STAGING_BYTES = 2**24


class Blocks(Protocol):
    """One group's, as the connector moves them. `GroupTensors` says when each call may be made."""

    @property
    def block_bytes(self) -> int: ...

    def copy_out(self, blocks: list[int]) -> Callable[[], Iterator[Block]]: ...

    def copy_in(self) -> Callable[[int, Block], None]: ...


def layout_of(group: CacheGroup, kv_dtype: str, name: str = "") -> Layout:
    """A part is named after its kind, or `name`, and the group's first layer."""
    parts, layers = group.spec.parts(kv_dtype), group.layers
    return {f"{name or part.name}.{layers[0]}": (part.dtype, part.shape(len(layers))) for part in parts if layers}


def check_layout(parts: Block, layout: Layout) -> None:
    if {name: (part.dtype, part.shape) for name, part in parts.items()} != layout:
        raise CorruptValue("its parts do not fit this model")


class KVCache:
    def __init__(
        self,
        ops: Ops,
        device: Device,
        groups: Sequence[CacheGroup],
        sizes: Sequence[int],
        kv_dtype: str,
        name: str = "",
    ) -> None:
        """`sizes` has each table's count of blocks. With only one, all the groups follow that table."""
        tables = [min(index, len(sizes) - 1) for index in range(len(groups))]
        self.groups = [
            GroupTensors(ops, device, group, sizes[table], kv_dtype, name)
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
    def __init__(self, ops: Ops, device: Device, group: CacheGroup, num_blocks: int, kv_dtype: str, name: str) -> None:
        self._device, self._num_blocks = device, num_blocks
        self.pool = ops.make_pool(group.spec, len(group.layers), num_blocks + 1, getattr(torch, kv_dtype))
        self.layout, self.block_bytes = layout_of(group, kv_dtype, name), group.block_bytes(kv_dtype)
        self._staged = max(1, min(num_blocks, STAGING_BYTES // max(1, self.block_bytes)))
        forms = self.layout.values()
        self._staging = [device.pinned((self._staged, *shape), getattr(torch, dtype)) for dtype, shape in forms]

    def touch(self, most_bytes: int) -> None:
        """Write to the first blocks of a pool in host memory, so that no step waits for the system to supply pages."""
        zeros = [torch.zeros(1, *shape, dtype=getattr(torch, dtype)) for dtype, shape in self.layout.values()]
        for block in range(min(self._num_blocks, most_bytes // self.block_bytes) if zeros else 0):
            self.pool.scatter(torch.tensor([block]), zeros)

    def copy_out(self, blocks: list[int]) -> Callable[[], Iterator[Block]]:
        """Call it on the step's thread, after which the blocks may be reused.

        One other thread may take the results in turn. Each block that it takes lasts only until it takes the next.
        """
        # Gathered in the steps' own order, so that no later step can change a block under the slower copy to the host.
        gathered = self.pool.gather(self._device.upload(np.array(blocks)))
        return partial(self._to_host, gathered, len(blocks), self._device.record())

    def copy_in(self) -> Callable[[int, Block], None]:
        """Call it on the step's thread. Another may then use the result to fill blocks that no later step uses."""
        # A step in flight may still be writing to them, for a request that has since ended.
        return partial(self._from_host, self._device.record())

    def _to_host(self, gathered: list[Tensor], count: int, after: Event) -> Iterator[Block]:
        for first in range(0, count, self._staged):
            size = min(self._staged, count - first)
            with self._device.side_stream(after):
                pairs = zip(gathered, self._staging, strict=True)
                on_host = [self._device.download(content[first : first + size], into[:size]) for content, into in pairs]
                self._device.record().synchronize()
            raw = [content.view(size, -1).view(torch.uint8).numpy() for content in on_host]
            parts = list(zip(self.layout.items(), raw, strict=True))
            for index in range(size):
                yield {name: TensorPart(*form, data[index].data) for (name, form), data in parts}

    def _from_host(self, after: Event, block: int, parts: Block) -> None:
        check_layout(parts, self.layout)
        with self._device.side_stream(after):
            block_ids, contents = self._device.upload(np.array([block])), []
            for name, (dtype, shape) in self.layout.items():
                content = self._device.upload(np.frombuffer(parts[name].data, np.uint8))
                contents.append(content.view(getattr(torch, dtype)).view(1, *shape))
            self.pool.scatter(block_ids, contents)
            self._device.record().synchronize()


class WithExtraLayer:
    """Blocks that also hold a second pool's parts."""

    def __init__(self, main: Blocks, extra: GroupTensors) -> None:
        self._main, self._extra, self.block_bytes = main, extra, main.block_bytes + extra.block_bytes

    def copy_out(self, blocks: list[int]) -> Callable[[], Iterator[Block]]:
        main, extra = self._main.copy_out(blocks), self._extra.copy_out(blocks)
        return lambda: (first | second for first, second in zip(main(), extra(), strict=True))

    def copy_in(self) -> Callable[[int, Block], None]:
        main, extra, names = self._main.copy_in(), self._extra.copy_in(), self._extra.layout

        def write(block: int, parts: Block) -> None:
            extra(block, {name: part for name, part in parts.items() if name in names})
            main(block, {name: part for name, part in parts.items() if name not in names})

        return write
