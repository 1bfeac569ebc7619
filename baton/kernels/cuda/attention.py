"""Paged attention over a flat batch, with an online softmax.

A program takes one KV head and one job of a plan. Its rows are the query heads that share that KV head, for each of
the job's tokens. Streams and their drafts are bound by memory and prompts by arithmetic, so they are launched apart.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.attention_plan import Division, Planner, read_job, read_last_seen
from baton.kernels.cuda.common import Tiling, product, wait_for_inputs
from baton.kernels.cuda.narrow import as_bits, load_kv
from baton.kernels.cuda.softmax import LOG2_E, LOWEST, add_keys, merge, store_results
from baton.kernels.device import GpuInfo
from baton.kernels.interface import AttentionOptions

_MERGE_SPAN, _MERGE_CELLS = 32, 8192


class Launch(NamedTuple):
    longest: int
    """It takes the sequences that have up to this many tokens in the step, and are too long for the launch before."""
    tiling: Tiling
    programs: int
    """How many to aim for on each processor, to keep it busy."""
    least_keys: int
    tile_tokens: int

    def division(self, shortest: int, most_keys: int, kv_heads: int, gpu_info: GpuInfo) -> Division:
        parts = triton.cdiv(self.programs * gpu_info.processors, kv_heads)
        return Division(shortest, self.longest, self.tile_tokens, most_keys, parts, self.least_keys)


def choose_launches(
    group: int, dim: int, itemsize: int, gpu_info: GpuInfo, *, decode: bool, fp8: bool = False
) -> list[Launch]:
    """From the smallest tile up. `itemsize` is the queries'. `baton gpu-check` sweeps these sizes."""
    span, least_rows = max(16, triton.next_power_of_2(dim)), max(16, triton.next_power_of_2(group))
    keys = max(16, min(64, 16384 // (span * itemsize)))
    is_roomy = gpu_info.shared_memory > 2**17 and itemsize == 2
    streams = Tiling(least_rows, span, keys, 4, 5 if is_roomy else 2)
    if decode or itemsize == 4:  # float32 products do not use tensor cores, and need far more registers
        return [Launch(1 if decode else WHOLE_CONTEXT, streams, 2, 64, least_rows // group)]
    rows = max(least_rows, min(128, 16384 // span))
    drafts = streams._replace(rows=max(least_rows, min(32, rows // 2)))
    keys = max(16, keys // 2) if fp8 else keys  # they pass through registers to be upcast
    # Without Hopper's asynchronous products, operands take registers, and each of two buffers takes two stages.
    is_ampere = is_roomy and gpu_info.capability < (9, 0)
    warps = 8 if rows * span > (4096 if is_ampere else 8192) else 4
    prompts = Tiling(rows, span, keys, warps, 5 if is_ampere else 3 if is_roomy else 2)
    few = drafts.rows // group
    return [Launch(few, drafts, 2, 64, few), Launch(WHOLE_CONTEXT, prompts, 2, 1024, rows // group)]


def up_to(longest: int, launches: list[Launch]) -> list[Launch]:
    """The launches for only the sequences that have up to this many tokens."""
    befores = [0, *(each.longest for each in launches)]
    needed = (each for each, before in zip(launches, befores, strict=False) if before < longest)
    return [each._replace(longest=min(each.longest, longest)) for each in needed]


def paged_attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    last_seen: Tensor,
    options: AttentionOptions,
    launches: list[Launch],
    plan: Planner,
    gpu_info: GpuInfo,
) -> Tensor:
    """A row of `qkv` begins with its queries. The result is [tokens, heads, dim]."""
    _, kv_heads, _, dim = keys.shape
    out = qkv.new_empty(len(qkv), options.heads, dim)
    arguments = qkv, as_bits(keys), as_bits(values), options.sinks, tables, last_seen, options.window, options.first
    constants = {"SCALE": options.scale, "SOFT_CAP": options.soft_cap, "WIDTH": qkv.shape[1]}
    run_launches(_attend, arguments, constants, out, kv_heads, options.window, launches, plan, gpu_info)
    return out


def run_launches(
    kernel: Any,
    arguments: tuple[Any, ...],
    constants: dict[str, Any],
    out: Tensor,
    kv_heads: int,
    most_keys: int,
    launches: list[Launch],
    plan: Planner,
    gpu_info: GpuInfo,
) -> None:
    """Of any kind of attention, into `out`, which is [tokens, heads, dim]."""
    (_, heads, dim), shortest, pdl = out.shape, 1, gpu_info.has_pdl
    for launch in launches:
        division = launch.division(shortest, most_keys, kv_heads, gpu_info)
        jobs, parts, tiling = plan(division), division.parts, launch.tiling
        means = out.new_empty(parts, kv_heads, tiling.rows, dim, dtype=torch.float32)
        weights, group = means.new_empty(means.shape[:-1]), heads // kv_heads
        sizes = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "DIM_SPAN": tiling.columns, "ROWS": tiling.rows}
        kernel[(len(jobs) * kv_heads,)](
            *(*arguments, out, means, weights, jobs),
            **sizes | constants,
            KEYS=tiling.depth,
            BLOCK=BLOCK_SIZE,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=pdl,
        )
        span = min(_MERGE_SPAN, _MERGE_CELLS // tiling.columns)
        merge[heads, parts](means, weights, out, jobs, **sizes, SPAN=span, launch_pdl=pdl)
        shortest = launch.longest + 1


@triton.jit(do_not_specialize=["window", "first"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    tables: tl.tensor,
    last_seen: tl.tensor,
    window: tl.int32,
    first: tl.int32,
    out: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    jobs: tl.tensor,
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

    own, latest = (first_position + rows // GROUP)[:, None], tl.load(last_seen + tokens, is_row, 0).to(tl.int32)
    last_position = read_last_seen(jobs, tl.program_id(0) // KV_HEADS)
    oldest = tl.maximum(first_position + 1 - window, tl.minimum(first_position, first))
    seen_by_all = tl.maximum(first_position + count - window, first)
    begin = oldest // KEYS * KEYS
    share = tl.cdiv(last_position + 1 - begin, splits * KEYS) * KEYS
    begin += split * share

    peak, weight = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # in the first split, as a key with no value
        peak = tl.where(split == 0, tl.load(sinks + query_heads) * LOG2_E, peak)
        weight += (split == 0).to(tl.float32)
    mixed = tl.zeros([ROWS, DIM_SPAN], tl.float32)
    # From 0, or Triton 3.7 no longer sees that it can use wide loads.
    for offset in range(0, tl.minimum(share, last_position + 1 - begin), KEYS):
        seen = begin + offset + tl.arange(0, KEYS)
        # Unused places and blocks before the window hold anything, and zero times NaN is NaN.
        read = tl.minimum(tl.maximum(seen, oldest), last_position).to(tl.uint32)
        blocks = tl.load(tables + table_start + read // BLOCK).to(tl.int64)
        at = (((blocks * KV_HEADS + head) * BLOCK + read % BLOCK) * DIM)[:, None] + dims[None, :]
        scores = product(queries, tl.trans(load_kv(keys + at, in_dim, queries.dtype)))
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP / SCALE)
        if (begin + offset + KEYS > first_position + 1) | (begin + offset < seen_by_all):
            earliest = tl.maximum(own + 1 - window, tl.minimum(own, first))
            scores = tl.where((seen[None, :] <= latest[:, None]) & (seen[None, :] >= earliest), scores, float("-inf"))
        mixed, peak, weight = add_keys(scores, load_kv(values + at, in_dim, queries.dtype), mixed, peak, weight, SCALE)

    out_at = out + (tokens * GROUP * KV_HEADS + query_heads) * DIM
    store_results(mixed, peak, weight, out_at, means, weights, is_row, splits, DIM)
