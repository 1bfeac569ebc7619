"""Paged attention over a flat batch, with an online softmax.

A program takes one KV head and one job of a plan. Its rows are the query heads that share that KV head, for each of
the job's tokens. Streams and their drafts are bound by memory and prompts by arithmetic, so they are launched apart.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.attention_plan import Division, read_job
from baton.kernels.cuda.common import Tiling, product, wait_for_inputs
from baton.kernels.device import GpuInfo
from baton.kernels.interface import AttentionOptions

_MERGE_SPAN = 32
# The running maximum starts finite, so that a row with nothing visible yet gives 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Launch(NamedTuple):
    longest: int
    """It takes the sequences that have up to this many tokens in the step, and are too long for the launch before."""
    tiling: Tiling
    programs: int
    """How many to aim for on each processor, to keep it busy."""
    least_keys: int


def choose_launches(group: int, dim: int, itemsize: int, gpu_info: GpuInfo, *, decode: bool) -> list[Launch]:
    """From the smallest tile up. `baton gpu-check` sweeps these sizes."""
    span, least_rows = max(16, triton.next_power_of_2(dim)), max(16, triton.next_power_of_2(group))
    keys = max(16, min(64, 16384 // (span * itemsize)))
    is_roomy = gpu_info.shared_memory > 2**17 and itemsize == 2
    streams = Tiling(least_rows, span, keys, 4, 5 if is_roomy else 2)
    if decode or itemsize == 4:  # float32 products do not use tensor cores, and need far more registers
        return [Launch(1 if decode else WHOLE_CONTEXT, streams, 2, 64)]
    rows = max(least_rows, min(128, 16384 // span))
    drafts = streams._replace(rows=max(least_rows, min(32, rows // 2)))
    prompts = Tiling(rows, span, keys, 8 if rows * span > 8192 else 4, 3 if is_roomy else 2)
    return [Launch(drafts.rows // group, drafts, 2, 64), Launch(WHOLE_CONTEXT, prompts, 2, 1024)]


def paged_attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    options: AttentionOptions,
    launches: list[Launch],
    plan: Callable[[Division], Tensor],
    gpu_info: GpuInfo,
) -> Tensor:
    """A row of `qkv` begins with its queries."""
    _, kv_heads, _, dim = keys.shape
    group, out, shortest = options.heads // kv_heads, qkv.new_empty(len(qkv), options.heads * dim), 1
    for longest, tiling, programs, least_keys in launches:
        tile_tokens, parts = tiling.rows // group, triton.cdiv(programs * gpu_info.processors, kv_heads)
        jobs = plan(Division(shortest, longest, tile_tokens, options.window, parts, least_keys))
        means = qkv.new_empty(parts, kv_heads, tiling.rows, dim, dtype=torch.float32)
        weights = means.new_empty(means.shape[:-1])
        sizes = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "DIM_SPAN": tiling.columns, "ROWS": tiling.rows}
        _attend[(len(jobs) * kv_heads,)](
            *(qkv, keys, values, options.sinks, out, means, weights, jobs, tables, options.window),
            **sizes,
            SCALE=options.scale,
            SOFT_CAP=options.soft_cap,
            WIDTH=qkv.shape[1],
            KEYS=tiling.depth,
            BLOCK=BLOCK_SIZE,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=gpu_info.has_pdl,
        )
        _merge[options.heads, parts](means, weights, out, jobs, **sizes, SPAN=_MERGE_SPAN, launch_pdl=gpu_info.has_pdl)
        shortest = longest + 1
    return out


@triton.jit(do_not_specialize=["window"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    jobs: tl.tensor,
    tables: tl.tensor,
    window: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    head = tl.program_id(0) % KV_HEADS
    first_token, count, first_position, table_start, split, splits = read_job(jobs, tl.program_id(0) // KV_HEADS)
    if count == 0:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_SPAN)
    tokens, query_heads, is_row = first_token + rows // GROUP, head * GROUP + rows % GROUP, rows // GROUP < count
    in_dim = (dims < DIM)[None, :] if DIM < DIM_SPAN else tl.full([1, DIM_SPAN], 1, tl.int1)
    query_at = tokens * WIDTH + query_heads * DIM
    queries = tl.load(qkv + query_at[:, None] + dims[None, :], is_row[:, None] & in_dim, 0.0)

    own, last_position = (first_position + rows // GROUP)[:, None], first_position + count - 1
    oldest = tl.maximum(first_position + 1 - window, 0)
    begin = oldest // KEYS * KEYS
    share = tl.cdiv(last_position + 1 - begin, splits * KEYS) * KEYS
    begin += split * share

    peak, weight = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # in the first split, as a key with no value
        peak = tl.where(split == 0, tl.load(sinks + query_heads) * _LOG2_E, peak)
        weight += (split == 0).to(tl.float32)
    mixed = tl.zeros([ROWS, DIM_SPAN], tl.float32)
    # From 0, or Triton 3.7 no longer sees that it can use wide loads.
    for offset in range(0, tl.minimum(share, last_position + 1 - begin), KEYS):
        seen = begin + offset + tl.arange(0, KEYS)
        # Unused places and blocks before the window hold anything, and zero times NaN is NaN.
        read = tl.minimum(tl.maximum(seen, oldest), last_position).to(tl.uint32)
        blocks = tl.load(tables + table_start + read // BLOCK).to(tl.int64)
        at = (((blocks * KV_HEADS + head) * BLOCK + read % BLOCK) * DIM)[:, None] + dims[None, :]
        scores = product(queries, tl.trans(tl.load(keys + at, in_dim, 0.0)))
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP / SCALE)
        if (begin + offset + KEYS > first_position + 1) | (begin + offset <= last_position - window):
            scores = tl.where((seen[None, :] <= own) & (seen[None, :] > own - window), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
        shares, fade = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        tile_values = tl.load(values + at, in_dim, 0.0)
        mixed = product(shares.to(tile_values.dtype), tile_values, mixed * fade[:, None])
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)

    weight = tl.maximum(weight, 1e-30)  # a split may have had no keys
    mixed *= (1 / weight)[:, None]
    if splits == 1:
        out_at = (tokens * GROUP * KV_HEADS + query_heads)[:, None] * DIM + dims[None, :]
        tl.store(out + out_at, mixed.to(out.dtype.element_ty), is_row[:, None] & in_dim)
    else:
        part_rows = tl.program_id(0) * ROWS + rows
        tl.store(means + part_rows[:, None] * DIM + dims[None, :], mixed, is_row[:, None] & in_dim)
        tl.store(weights + part_rows, peak + tl.log2(weight), is_row)


@triton.jit
def _merge(
    means: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One query head of a tile that was split: the mean of its parts, whose weights are base-2 logarithms."""
    wait_for_inputs()
    head, job, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM_SPAN)
    first_token, count, _, _, split, splits = read_job(jobs, job)
    for token in range(tl.where(split == 0, count, 0)):
        peak, total = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
        mixed = tl.zeros([DIM_SPAN], tl.float32)
        for base in range(0, splits, SPAN):
            each = base + tl.arange(0, SPAN)
            at = ((job + each) * KV_HEADS + head // GROUP) * ROWS + token * GROUP + head % GROUP
            logs = tl.load(weights + at, each < splits, float("-inf"))
            parts = tl.load(means + at[:, None] * DIM + dims[None, :], (each < splits)[:, None] & (dims < DIM), 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            shares, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            mixed, total = mixed * fade + tl.sum(parts * shares[:, None], 0), total * fade + tl.sum(shares)
            peak = new_peak
        out_at = ((first_token + token) * KV_HEADS * GROUP + head) * DIM + dims
        tl.store(out + out_at, (mixed / total).to(out.dtype.element_ty), dims < DIM)
