"""Attention to the latents themselves: each head's key matrix goes into its query, and its value matrix comes last.

So all the heads share one key, which is also the value, and a program reads it once for as many as its tile holds.
That takes about three times the arithmetic of keys and values, so a library attends to those for a long prompt.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.kernels.cuda.attention import Launch, run_launches, up_to
from baton.kernels.cuda.attention_plan import Plans, read_job
from baton.kernels.cuda.common import Tiling, product, wait_for_inputs
from baton.kernels.cuda.latent.store import store_latents, turn
from baton.kernels.cuda.narrow import as_bits, load_kv
from baton.kernels.cuda.prompts import NO_PROMPTS, LongPrompts
from baton.kernels.cuda.softmax import LOWEST, add_keys, store_results
from baton.kernels.device import Gpu, GpuInfo
from baton.kernels.interface import Batch, BlockTables, LayerCache
from baton.kernels.latent import LatentWeights

# With 32 keys, Hopper's largest tile just fits its registers in Triton 3.7, and spills in 3.9.
_IS_SHORT_OF_REGISTERS = tuple(map(int, triton.__version__.split(".")[:2])) > (3, 7)


class Positions(NamedTuple):
    """A selection. It has positions and not slots, since the layers that share it may follow other block tables."""

    chosen: Tensor
    """[tokens, top_k] in int32. Each token's come first in its row, in rising order."""
    counts: Tensor


def choose_launches(
    heads: int, rank: int, itemsize: int, gpu_info: GpuInfo, *, decode: bool, sparse: bool, fp8: bool
) -> tuple[int, list[Launch]]:
    """Among how many programs a token's heads are divided, and the launches from the smallest tile up."""
    span, is_roomy = max(16, triton.next_power_of_2(rank)), gpu_info.shared_memory > 2**17
    # FP8 keys pass through registers to be upcast, which leaves fewer for the results.
    most_rows = 16 if itemsize == 4 else 64 if is_roomy and not fp8 else 32
    group = max(size for size in range(1, most_rows + 1) if not heads % size)
    keys = 16 if itemsize == 4 or not is_roomy else 32

    def launch(longest: int, rows: int, least_keys: int) -> Launch:
        # Two tiles of keys are on their way. Each load in the chain that leads to them takes as many stages.
        stages = 1 + 2 * (2 + sparse) if itemsize == 2 else 1
        depth = 16 if rows * span > 16384 and gpu_info.capability[0] == 9 and _IS_SHORT_OF_REGISTERS else keys
        tiling = Tiling(rows, span, depth, 8 if rows * span * (itemsize + fp8) > 16384 else 4, stages)
        return Launch(longest, tiling, 2, least_keys, 1 if sparse else rows // group)

    # With a selection each token has keys of its own, and so a tile of its own.
    rows = max(16, triton.next_power_of_2(group))
    if decode or sparse or most_rows // group == rows // group:
        return heads // group, [launch(1 if decode else WHOLE_CONTEXT, rows, 128)]
    return heads // group, [launch(rows // group, rows, 128), launch(WHOLE_CONTEXT, most_rows, 256)]


class TritonLatentAttention:
    def __init__(
        self, weights: LatentWeights, plans: Plans, gpu: Gpu, dtype: torch.dtype, long: LongPrompts | None
    ) -> None:
        self._keys, self._values = (each.to(gpu.torch_device, dtype) for each in (weights.keys, weights.values))
        self._norm, self._rotary = weights.norm.to(gpu.torch_device, torch.float32), weights.rotary
        self._eps, self._long = weights.eps, None if weights.first else long
        self._scale, self._first, self._plans, self._gpu_info = weights.scale, weights.first, plans, gpu.info

    def __call__(self, q: Tensor, kv: Tensor, cache: LayerCache, batch: Batch, selection: Positions | None) -> Tensor:
        (heads, nope_dim, _), gpu_info, matrices = self._keys.shape, self._gpu_info, (self._keys, self._values)
        pool, tables = cache.pool.parts[0][cache.layer], batch.tables[cache.table]
        store_latents(kv, self._norm, self._eps, self._rotary, batch.positions, tables.slots, pool, gpu_info)
        q_nope, q_rope = torch.unflatten(q, 1, (heads, -1)).tensor_split([nope_dim], dim=2)
        queries, long = (
            (q_nope, turn(q_rope, self._rotary, batch.positions, gpu_info)),
            None if selection else self._long,
        )
        prompts, longest = long.divide_latent(batch.spans, pool, *matrices) if long and batch.spans else NO_PROMPTS
        if longest:
            out = self._attend_absorbed(*queries, pool, tables, batch, selection, longest)
        else:
            out = q.new_empty(len(q), *self._values.shape[:2])
        if long:
            for prompt in prompts:
                long.attend_latent(prompt, queries, pool, tables, matrices, self._scale, out)
        return out.flatten(1)

    def _attend_absorbed(
        self,
        q: Tensor,
        q_rope: Tensor,
        pool: Tensor,
        tables: BlockTables,
        batch: Batch,
        selection: Positions | None,
        longest: int,
    ) -> Tensor:
        """For the sequences of up to `longest` tokens."""
        (heads, _, rank), gpu_info, latents = self._keys.shape, self._gpu_info, _by_head(q, self._keys)
        is_decode, rope_dim = len(q) < len(batch.starts), q_rope.shape[2]
        strips, launches = choose_launches(
            heads, rank, q.itemsize, gpu_info, decode=is_decode, sparse=bool(selection), fp8=pool.itemsize == 1
        )
        top_k = selection.chosen.shape[1] if selection else WHOLE_CONTEXT
        arguments = q_rope, as_bits(pool), tables.blocks, *(selection or (None, None)), self._first
        constants = {"SCALE": self._scale, "TOP_K": top_k, "ROPE": rope_dim}
        constants["ROPE_SPAN"] = max(16, triton.next_power_of_2(rope_dim))
        plan, launches = self._plans.planner(batch, tables), up_to(longest, launches)
        run_launches(_attend_latents, arguments, constants, latents, strips, top_k, launches, plan, gpu_info)
        return _by_head(latents, self._values.mT)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]. cuBLAS takes these strides without a copy."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


@triton.jit(do_not_specialize=["first"])
def _attend_latents(
    q_rope: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    first: tl.int32,
    latents: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    jobs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`latents` has the queries, and gets the results in their place. A tile that is split is written only later."""
    wait_for_inputs()
    first_token, count, first_position, table_start, split, splits = read_job(jobs, tl.program_id(0) // KV_HEADS)
    if count == 0:
        return
    rows, dims, turned = tl.arange(0, ROWS), tl.arange(0, DIM_SPAN)[None, :], tl.arange(0, ROPE_SPAN)[None, :]
    in_dim = dims < DIM if DIM < DIM_SPAN else tl.full([1, DIM_SPAN], 1, tl.int1)
    in_rope = turned < ROPE if ROPE < ROPE_SPAN else tl.full([1, ROPE_SPAN], 1, tl.int1)
    heads = ((first_token + rows // GROUP) * KV_HEADS + tl.program_id(0) % KV_HEADS) * GROUP + rows % GROUP
    is_row, own = rows // GROUP < count, (first_position + rows // GROUP)[:, None]
    queries = tl.load(latents + heads[:, None] * DIM + dims, is_row[:, None] & in_dim, 0.0)
    turned_queries = tl.load(q_rope + heads[:, None] * ROPE + turned, is_row[:, None] & in_rope, 0.0)

    # With a selection, these count its entries, and otherwise positions.
    oldest = tl.minimum(first_position, first) if chosen is None else 0
    end = first_position + count if chosen is None else tl.load(counts + first_token)
    share = tl.cdiv(end, splits * KEYS) * KEYS
    peak, weight = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIM_SPAN], tl.float32)
    for offset in range(0, tl.minimum(share, end - split * share), KEYS):
        # All is counted from a block's border, so that only scalars are kept while a block's number is loaded.
        base, each = split * share + offset, tl.arange(0, KEYS)
        read = tl.minimum(tl.maximum(each, oldest - base), end - 1 - base)  # unused places hold anything
        if chosen is None:
            is_seen = (each[None, :] <= own - base) & (each[None, :] >= tl.minimum(own, first) - base)
            position = tl.minimum(base + each, end - 1).to(tl.uint32)
        else:
            read, is_seen = tl.load(chosen + first_token * TOP_K + base + read), (each < end - base)[None, :]
            position = read.to(tl.uint32)
        slots = tl.load(tables + table_start + position // BLOCK).to(tl.uint32) * BLOCK + read.to(tl.uint32) % BLOCK
        at = pool + slots.to(tl.int64)[:, None] * (DIM + ROPE)
        keys = load_kv(at + dims, in_dim, queries.dtype)
        scores = product(turned_queries, tl.trans(load_kv(at + DIM + turned, in_rope, queries.dtype)))
        scores = tl.where(is_seen, product(queries, tl.trans(keys), scores), float("-inf"))
        mixed, peak, weight = add_keys(scores, keys, mixed, peak, weight, SCALE)
    tl.debug_barrier()  # every thread has read its queries
    # Read again, or the queries' addresses would be kept through the loop, in registers that it needs.
    first_token, count, _, _, _, splits = read_job(jobs, tl.program_id(0) // KV_HEADS)
    heads = ((first_token + rows // GROUP) * KV_HEADS + tl.program_id(0) % KV_HEADS) * GROUP + rows % GROUP
    store_results(mixed, peak, weight, latents + heads * DIM, means, weights, rows // GROUP < count, splits, DIM)
