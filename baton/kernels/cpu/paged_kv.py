"""The KV pool, laid out so that both of attention's products are the tile product that linear layers use.

Keys are kept as [block, head, head_dim, token] and values as [block, head, token, head_dim]. For dot instructions, a
word holds two neighbours along the third axis.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cpu.arrays import STORAGE, aligned_zeros, as_array, round_up
from baton.kernels.cpu.attention import Tokens, attend
from baton.kernels.cpu.target import BFLOAT16_TERMS, WIDTH, Array
from baton.kernels.interface import Batch, KVShape


class CpuKV:
    def __init__(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype, threads: int, dots: bool) -> None:
        self._shape, self._dtype, self._threads = shape, dtype, threads
        self._terms = terms = 2 if dots and dtype == torch.bfloat16 else 1
        outer, storage = (layers, blocks, shape.heads), BFLOAT16_TERMS if terms == 2 else STORAGE[dtype]
        self.keys = aligned_zeros((*outer, shape.head_dim // terms, BLOCK_SIZE), storage)
        self.values = aligned_zeros((*outer, BLOCK_SIZE // terms, round_up(shape.head_dim, WIDTH)), storage)
        self._content = (2, layers, shape.heads, BLOCK_SIZE, shape.head_dim)

    def attend(self, layer: int, qkv: Array, rotary: Array, batch: Batch, window: int = WHOLE_CONTEXT) -> Array:
        out = np.empty((len(qkv), qkv.shape[1] - 2 * self._shape.heads * self._shape.head_dim), np.float32)
        attend(qkv, rotary, Tokens(*tokens_of(batch)), self.keys[layer], self.values[layer], out, window, self._threads)
        return out

    def gather(self, blocks: Tensor) -> Tensor:
        content = torch.empty(len(blocks), *self._content, dtype=self._dtype)
        for block, target in zip(blocks.tolist(), as_array(content), strict=True):
            for own, plain in self._pair_up(block, target):
                plain[:] = own
        return content

    def scatter(self, blocks: Tensor, content: Tensor) -> None:
        # By numpy: a torch copy from the loader's thread would start a second thread pool against the kernels'.
        for block, source in zip(blocks.tolist(), as_array(content), strict=True):
            for own, plain in self._pair_up(block, source):
                own[:] = plain

    def _pair_up(self, block: int, content: Array) -> list[tuple[Array, Array]]:
        """Views of a block in the pool, each with the like-shaped view of its content."""
        keys, values = self.keys[:, block], self.values[:, block, :, :, : self._shape.head_dim].view(content.dtype)
        terms = self._terms
        value_terms = [(values[..., term::terms], content[1, :, :, term::terms]) for term in range(terms)]
        return [(keys.swapaxes(2, 3), content[0].view(keys.dtype)), *value_terms]


@functools.lru_cache(maxsize=1)
def tokens_of(batch: Batch) -> tuple[Array, ...]:
    """The fields of `Tokens`, converted once for all the layers of a step."""
    tables = batch.block_tables.numpy(), batch.table_starts.numpy()
    return batch.positions.numpy(), batch.slots.numpy(), batch.starts.numpy(), *tables
