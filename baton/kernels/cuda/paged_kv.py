"""The pool on the GPU, as [keys and values, layer, block, head, token, head_dim], and the kernels that write it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.attention import paged_attention
from baton.kernels.device import Gpu
from baton.kernels.interface import Batch, KVShape

_COPY_SPAN = 2048


class TritonKV:
    def __init__(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self._shape, self._gpu_info = shape, gpu.info
        size = (2, layers, blocks, shape.heads, BLOCK_SIZE, shape.head_dim)
        self._pool = torch.empty(size, dtype=dtype, device=gpu.torch_device)
        self._layers = [(self._pool[0, layer], self._pool[1, layer]) for layer in range(layers)]

    def attend(self, layer: int, qkv: Tensor, rotary: Tensor, batch: Batch, window: int = WHOLE_CONTEXT) -> Tensor:
        (keys, values), kv_heads, dim = self._layers[layer], self._shape.heads, self._shape.head_dim
        group = qkv.shape[1] // dim // kv_heads - 2
        _rotate_and_store[len(qkv), kv_heads](
            *(qkv, rotary, batch.positions, batch.slots, keys, values),
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            ROWS=triton.next_power_of_2(group),
            HALF_SPAN=triton.next_power_of_2(dim // 2),
            BLOCK=BLOCK_SIZE,
            LARGEST=torch.finfo(keys.dtype).max,
            num_warps=1,
        )
        return paged_attention(qkv, keys, values, batch, window, self._gpu_info)

    def gather(self, blocks: Tensor) -> Tensor:
        content = self._pool.new_empty(len(blocks), *self._pool.shape[:2], *self._pool.shape[3:])
        self._copy(blocks, content, to_pool=False)
        return content

    def scatter(self, blocks: Tensor, content: Tensor) -> None:
        self._copy(blocks, content, to_pool=True)

    def _copy(self, blocks: Tensor, content: Tensor, *, to_pool: bool) -> None:
        planes, size = 2 * len(self._layers), self._pool.stride(2)
        grid = len(blocks), planes, triton.cdiv(size, _COPY_SPAN)
        _copy_blocks[grid](
            self._pool, content, blocks, self._pool.shape[2], SIZE=size, SPAN=_COPY_SPAN, TO_POOL=to_pool
        )


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """One token's key, value and queries for one KV head. The queries are rotated where they lie."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    half: tl.constexpr = DIM // 2
    token, head, low = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HALF_SPAN)
    inside, angles = low < half, rotary + tl.load(positions + token) * DIM + low
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + half, inside, 0.0)
    row = qkv + token * (GROUP + 2) * KV_HEADS * DIM

    members = tl.arange(0, ROWS)[:, None]
    queries, is_query = row + (head * GROUP + members) * DIM + low[None, :], (members < GROUP) & inside[None, :]
    x, y = tl.load(queries, is_query, 0.0).to(tl.float32), tl.load(queries + half, is_query, 0.0).to(tl.float32)
    # Where a tile is smaller than its warp, several threads hold one element, and all must read before any writes.
    tl.debug_barrier()
    tl.store(queries, (x * cos[None, :] - y * sin[None, :]).to(dtype), is_query)
    tl.store(queries + half, (y * cos[None, :] + x * sin[None, :]).to(dtype), is_query)

    slot = tl.load(slots + token)
    target = ((slot // BLOCK * KV_HEADS + head) * BLOCK + slot % BLOCK) * DIM + low
    key = row + (GROUP * KV_HEADS + head) * DIM + low
    first, second = tl.load(key, inside, 0.0).to(tl.float32), tl.load(key + half, inside, 0.0).to(tl.float32)
    tl.store(keys + target, _limited(first * cos - second * sin, LARGEST).to(dtype), inside)
    tl.store(keys + target + half, _limited(second * cos + first * sin, LARGEST).to(dtype), inside)
    value = key + KV_HEADS * DIM
    tl.store(values + target, tl.load(value, inside), inside)
    tl.store(values + target + half, tl.load(value + half, inside), inside)


@triton.jit
def _limited(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))


@triton.jit(do_not_specialize=["num_blocks"])
def _copy_blocks(
    pool: tl.tensor,
    content: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.int64,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    TO_POOL: tl.constexpr,
) -> None:
    """A plane is one layer's keys or values, and SIZE is a block's elements in it."""
    index, plane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    elements = tl.program_id(2) * SPAN + tl.arange(0, SPAN)
    in_pool = pool + (plane * num_blocks + tl.load(blocks + index)) * SIZE + elements
    in_content = content + (index * tl.num_programs(1) + plane) * SIZE + elements
    if TO_POOL:
        tl.store(in_pool, tl.load(in_content, elements < SIZE), elements < SIZE)
    else:
        tl.store(in_content, tl.load(in_pool, elements < SIZE), elements < SIZE)
