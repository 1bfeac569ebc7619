"""The Triton attention backend. Its pool is [keys and values, layer, block, head, token, head_dim]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec
from baton.kernels.cuda.attention import choose_launches, paged_attention, up_to
from baton.kernels.cuda.attention_plan import Plans, last_seen_in
from baton.kernels.cuda.common import wait_for_inputs
from baton.kernels.cuda.narrow import as_bits, store_kv
from baton.kernels.cuda.prompts import NO_PROMPTS, LongPrompts
from baton.kernels.device import Gpu
from baton.kernels.interface import AttentionOptions, Batch, LayerCache

_COPY_SPAN = 2048


class TritonAttention:
    def __init__(self, gpu: Gpu, long_prompts: LongPrompts | None = None) -> None:
        self._gpu, self._plans, self._long = gpu, Plans(), long_prompts

    def make_pool(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype) -> "TritonKV":
        return TritonKV(spec, layers, blocks, dtype, self._gpu.torch_device)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Tensor:
        return self.forward_with_rope(torch.cat([q, k, v], dim=1), None, cache, batch, options)

    def forward_with_rope(
        self, qkv: Tensor, rotary: Tensor | None, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> Tensor:
        (keys, values), tables = cache.pool.layers[cache.layer], batch.tables[cache.table]
        (_, kv_heads, _, dim), gpu_info = keys.shape, self._gpu.info
        group, half = options.heads // kv_heads, 0 if rotary is None else rotary.shape[1] // 2
        rope_rows = batch.positions if batch.rope_rows is None else batch.rope_rows
        _rotate_and_store[len(qkv), kv_heads](
            *(qkv, rotary, rope_rows, tables.slots, as_bits(keys), as_bits(values)),
            WIDTH=qkv.shape[1],
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            HALF=half,
            ROWS=triton.next_power_of_2(group),
            DIM_SPAN=triton.next_power_of_2(dim),
            HALF_SPAN=triton.next_power_of_2(max(1, half)),
            BLOCK=BLOCK_SIZE,
            LARGEST=torch.finfo(keys.dtype).max,
            num_warps=1 if group * half <= 1024 else 4,
            launch_pdl=gpu_info.has_pdl,
        )
        plan = self._plans.planner(batch, tables)
        is_decode = len(qkv) < len(batch.starts)
        launches = choose_launches(group, dim, qkv.itemsize, gpu_info, decode=is_decode, fp8=keys.itemsize == 1)
        long = self._long if batch.last_seen is None else None
        prompts, longest = long.divide_plain(batch.spans, keys, options) if long and batch.spans else NO_PROMPTS
        last_seen, launches = last_seen_in(batch), up_to(longest, launches)
        out = paged_attention(qkv, keys, values, tables.blocks, last_seen, options, launches, plan, gpu_info)
        if long:
            for prompt in prompts:
                long.attend_plain(prompt, qkv, (keys, values), tables, options, out)
        return out.flatten(1)


class TritonKV:
    def __init__(self, spec: AttentionSpec, layers: int, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self._pool = torch.empty(
            2, layers, blocks, spec.kv_heads, BLOCK_SIZE, spec.head_dim, dtype=dtype, device=device
        )
        self.layers = [(self._pool[0, layer], self._pool[1, layer]) for layer in range(layers)]

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        content = self._pool.new_empty(len(blocks), *self._pool.shape[:2], *self._pool.shape[3:])
        self._copy(blocks, content, to_pool=False)
        return [content]

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        self._copy(blocks, parts[0], to_pool=True)

    def _copy(self, blocks: Tensor, content: Tensor, *, to_pool: bool) -> None:
        planes, size = 2 * len(self.layers), self._pool.stride(2)
        grid = len(blocks), planes, triton.cdiv(size, _COPY_SPAN)
        _copy_blocks[grid](
            as_bits(self._pool),
            as_bits(content),
            blocks,
            self._pool.shape[2],
            SIZE=size,
            SPAN=_COPY_SPAN,
            TO_POOL=to_pool,
        )


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    rope_rows: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    HALF_SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """One token's key, value and queries for one KV head. The queries are rotated where they lie."""
    wait_for_inputs()
    dtype: tl.constexpr = qkv.dtype.element_ty
    token, head, low = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HALF_SPAN)
    row, turns = qkv + token * WIDTH, low < HALF

    if HALF > 0:
        angles, members = rotary + tl.load(rope_rows + token) * 2 * HALF + low, tl.arange(0, ROWS)[:, None]
        cos, sin = tl.load(angles, turns, 0.0), tl.load(angles + HALF, turns, 0.0)
        queries, is_query = row + (head * GROUP + members) * DIM + low[None, :], (members < GROUP) & turns[None, :]
        x, y = tl.load(queries, is_query, 0.0).to(tl.float32), tl.load(queries + HALF, is_query, 0.0).to(tl.float32)
        # Where a tile is smaller than its warp, several threads hold one element, and all must read before any writes.
        tl.debug_barrier()
        tl.store(queries, (x * cos[None, :] - y * sin[None, :]).to(dtype), is_query)
        tl.store(queries + HALF, (y * cos[None, :] + x * sin[None, :]).to(dtype), is_query)

    if WIDTH > GROUP * KV_HEADS * DIM:
        slot, dims = tl.load(slots + token), tl.arange(0, DIM_SPAN)
        target = ((slot // BLOCK * KV_HEADS + head) * BLOCK + slot % BLOCK) * DIM
        key = row + (GROUP * KV_HEADS + head) * DIM
        store_kv(values + target + dims, tl.load(key + KV_HEADS * DIM + dims, dims < DIM), dims < DIM, LARGEST)
        if 2 * HALF < DIM:
            stays = (dims >= 2 * HALF) & (dims < DIM)
            store_kv(keys + target + dims, tl.load(key + dims, stays), stays, LARGEST)
        if HALF > 0:
            a, b = tl.load(key + low, turns, 0.0).to(tl.float32), tl.load(key + HALF + low, turns, 0.0).to(tl.float32)
            store_kv(keys + target + low, a * cos - b * sin, turns, LARGEST)
            store_kv(keys + target + HALF + low, b * cos + a * sin, turns, LARGEST)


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
