"""The KV tensors of every layer, and the named parts in which blocks leave and enter them."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, DTYPE_BYTES
from baton.kernels.device import Device, Event
from baton.kernels.interface import BoundKV, KVShape, LayerKV, Ops
from baton.stores.value import CorruptValue, Part

Block = dict[str, Part]


class Blocks(Protocol):
    """What the connector moves. `KVCache` says when each may be called."""

    @property
    def block_bytes(self) -> int: ...

    def copy_out(self, blocks: list[int]) -> Callable[[], list[Block]]: ...

    def copy_in(self) -> Callable[[int, Block], None]: ...


class WithExtraLayer:
    """Blocks that also hold a second cache's parts."""

    def __init__(self, main: Blocks, extra: "KVCache") -> None:
        self._main, self._extra, self.block_bytes = main, extra, main.block_bytes + extra.block_bytes

    def copy_out(self, blocks: list[int]) -> Callable[[], list[Block]]:
        main, extra = self._main.copy_out(blocks), self._extra.copy_out(blocks)
        return lambda: [first | second for first, second in zip(main(), extra(), strict=True)]

    def copy_in(self) -> Callable[[int, Block], None]:
        main, extra, names = self._main.copy_in(), self._extra.copy_in(), self._extra.part_shapes

        def write(block: int, parts: Block) -> None:
            extra(block, {name: part for name, part in parts.items() if name in names})
            main(block, {name: part for name, part in parts.items() if name not in names})

        return write


class KVCache:
    """Layers that keep the same shape share a slab. A block's parts are its slices of the slabs."""

    def __init__(
        self, ops: Ops, device: Device, shapes: list[KVShape], num_blocks: int, dtype: str, name: str = "kv"
    ) -> None:
        self._device, self._dtype, self._torch_dtype = device, dtype, getattr(torch, dtype)
        self.spare_block = num_blocks
        """Past the pool's end, for rows that belong to no request."""
        slabs = {each: ops.paged_kv(each, shapes.count(each), num_blocks + 1, self._torch_dtype) for each in {*shapes}}
        self.layers: list[LayerKV] = [
            BoundKV(slabs[shape], shapes[:layer].count(shape)) for layer, shape in enumerate(shapes)
        ]
        # A part is named after its first layer.
        self._slabs = {f"{name}.{shapes.index(shape)}": slab for shape, slab in slabs.items()}
        self.part_shapes = {
            f"{name}.{shapes.index(shape)}": (2, shapes.count(shape), shape.heads, BLOCK_SIZE, shape.head_dim)
            for shape in slabs
        }
        self.block_bytes = sum(2 * shape.heads * BLOCK_SIZE * shape.head_dim for shape in shapes) * DTYPE_BYTES[dtype]

    def touch(self, most_bytes: int) -> None:
        """Write to the first blocks of a pool in host memory, so that no step waits for the system to supply pages."""
        for name, slab in self._slabs.items():
            zeros = torch.zeros(1, *self.part_shapes[name], dtype=self._torch_dtype)
            for block in range(min(self.spare_block, most_bytes // self.block_bytes)):
                slab.scatter(torch.tensor([block]), zeros)

    def copy_out(self, blocks: list[int]) -> Callable[[], list[Block]]:
        """Call it on the step's thread, after which the blocks may be reused. Any thread may wait on the result."""
        # Gathered in the steps' own order, so that no later step can change a block under the slower copy to the host.
        block_ids = self._device.upload(np.array(blocks))
        gathered = {name: slab.gather(block_ids) for name, slab in self._slabs.items()}
        return partial(self._to_host, gathered, len(blocks), self._device.record())

    def copy_in(self) -> Callable[[int, Block], None]:
        """Call it on the step's thread. Another may then use the result to fill blocks that no later step uses."""
        # A step in flight may still be writing to them, for a request that has since ended.
        return partial(self._from_host, self._device.record())

    def _to_host(self, gathered: dict[str, Tensor], count: int, after: Event) -> list[Block]:
        with self._device.side_stream(after):
            on_host = {name: self._device.download(content) for name, content in gathered.items()}
            self._device.record().synchronize()
        raw = {name: content.view(count, -1).view(torch.uint8).numpy() for name, content in on_host.items()}
        return [
            {name: Part(self._dtype, self.part_shapes[name], data[index].data) for name, data in raw.items()}
            for index in range(count)
        ]

    def _from_host(self, after: Event, block: int, parts: Block) -> None:
        if {name: part.shape for name, part in parts.items() if part.dtype == self._dtype} != self.part_shapes:
            raise CorruptValue("its parts do not fit this model")
        with self._device.side_stream(after):
            block_ids = self._device.upload(np.array([block]))
            for name, part in parts.items():
                content = self._device.upload(np.frombuffer(part.data, np.uint8))
                self._slabs[name].scatter(block_ids, content.view(self._torch_dtype).view(1, *part.shape))
            self._device.record().synchronize()
