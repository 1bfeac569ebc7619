"""Paged attention over a flat batch, with an online softmax.

A program takes one KV head and a tile of rows: the query heads that share it, over as many of one sequence's tokens as
fit. A small decode batch has too few tiles to fill the GPU, so there each sequence's keys are split among several
programs, and a second kernel merges their results. The grid depends on the batch's shape alone, as a CUDA graph needs.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.device import GpuInfo
from baton.kernels.interface import AttentionOptions, Batch, BlockTables

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4
# Triton's interpreter cannot multiply bfloat16.
_WIDEN_PRODUCTS = tl.constexpr(triton.knobs.runtime.interpret)
# The running maximum starts finite, so that a row with nothing visible yet gives 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


def choose_tiling(group: int, dim_span: int, itemsize: int, gpu_info: GpuInfo, *, decode: bool) -> Tiling:
    """A tile of keys is at most 16 KiB. Only the data-centre GPUs have the shared memory for three stages of them."""
    keys = max(16, min(64, 16384 // (dim_span * itemsize)))
    stages = 3 if gpu_info.capability in ((8, 0), (9, 0), (10, 0)) and itemsize == 2 else 2
    # float32 products do not use tensor cores, and need far more registers.
    rows = 16 if decode or itemsize == 4 else min(128, 16384 // dim_span)
    return Tiling(max(rows, triton.next_power_of_2(group)), keys, 8 if rows * dim_span > 8192 else 4, stages)


def count_splits(sequences: int, kv_heads: int, gpu_info: GpuInfo) -> int:
    return max(1, min(_MOST_SPLITS, _PROGRAMS_PER_PROCESSOR * gpu_info.processors // (sequences * kv_heads)))


def paged_attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    tables: BlockTables,
    options: AttentionOptions,
    gpu_info: GpuInfo,
) -> Tensor:
    """A row of `qkv` begins with its queries."""
    _, kv_heads, _, dim = keys.shape
    tokens, sequences, heads = len(qkv), len(tables.starts), options.heads
    group, dim_span, decode = heads // kv_heads, max(16, triton.next_power_of_2(dim)), tokens == sequences
    tiling = choose_tiling(group, dim_span, keys.itemsize, gpu_info, decode=decode)
    splits = count_splits(sequences, kv_heads, gpu_info) if decode else 1
    # An upper bound: each sequence may end in a part-filled tile.
    tiles = sequences if decode else tokens // (tiling.rows // group) + sequences

    out = qkv.new_empty(tokens, heads * dim)
    parts = qkv.new_empty(tokens, heads, splits, dim, dtype=torch.float32) if splits > 1 else out
    part_weights = qkv.new_empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    _attend[tiles, kv_heads, splits](
        *(qkv, keys, values, options.sinks, parts, part_weights),
        *(batch.positions, batch.starts, tables.blocks, tables.starts, sequences, options.window),
        SCALE=options.scale,
        SOFT_CAP=options.soft_cap,
        WIDTH=qkv.shape[1],
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        DIM_SPAN=dim_span,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        BLOCK=BLOCK_SIZE,
        DECODE=decode,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, part_weights, out, splits, DIM=dim, DIM_SPAN=dim_span, SPAN=_MOST_SPLITS)
    return out


@triton.jit(do_not_specialize=["sequences", "window"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    part_weights: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    table_starts: tl.tensor,
    sequences: tl.int32,
    window: tl.int32,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if DECODE:
        sequence = tl.program_id(0)
        first_token, count = sequence.to(tl.int64), tl.full([], 1, tl.int32)
    else:
        # From the end, so that a prompt's longest tiles start first and short ones fill the gaps.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first_token, count = _locate(tile, starts, sequences, ROWS // GROUP)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_SPAN)
    tokens, query_heads, is_row = first_token + rows // GROUP, head * GROUP + rows % GROUP, rows // GROUP < count
    in_dim = (dims < DIM)[None, :]
    query_at = tokens * WIDTH + query_heads * DIM
    queries = tl.load(qkv + query_at[:, None] + dims[None, :], is_row[:, None] & in_dim, 0.0)

    # A spare tile has no tokens, and so no keys.
    first_position = tl.load(positions + first_token, count > 0, 0).to(tl.int32)
    own = (first_position + rows // GROUP)[:, None]
    oldest = tl.maximum(first_position + 1 - window, 0)
    begin, end = oldest // KEYS * KEYS, first_position + count
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    table = tables + tl.load(table_starts + sequence)
    peak, weight = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # in the first split, as a key with no value
        peak = tl.where(split == 0, tl.load(sinks + query_heads) * _LOG2_E, peak)
        weight += (split == 0).to(tl.float32)
    mixed = tl.zeros([ROWS, DIM_SPAN], tl.float32)
    for offset in range(0, end - begin, KEYS):  # from 0, or Triton 3.7 no longer sees that it can use wide loads
        seen = begin + offset + tl.arange(0, KEYS)
        # Unused places and blocks before the window hold anything, and zero times NaN is NaN.
        exists = (seen >= oldest) & (seen < end)
        blocks = tl.load(table + seen // BLOCK, exists, 0).to(tl.int64)
        at = (((blocks * KV_HEADS + head) * BLOCK + seen % BLOCK) * DIM)[:, None] + dims[None, :]
        scores = product(queries, tl.trans(tl.load(keys + at, exists[:, None] & in_dim, 0.0)))
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP / SCALE)
        scores *= SCALE * _LOG2_E
        scores = tl.where((seen[None, :] <= own) & (seen[None, :] > own - window), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        tile_values = tl.load(values + at, exists[:, None] & in_dim, 0.0)
        mixed = mixed * fade[:, None] + product(shares.to(tile_values.dtype), tile_values)
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)

    weight = tl.maximum(weight, 1e-30)  # a split may have had no keys
    result_at = (tokens * GROUP * KV_HEADS + query_heads) * splits + split
    result = (mixed / weight[:, None]).to(out.dtype.element_ty)
    tl.store(out + result_at[:, None] * DIM + dims[None, :], result, is_row[:, None] & in_dim)
    if part_weights is not None:
        tl.store(part_weights + result_at, peak + tl.log2(weight), is_row)


@triton.jit
def _locate(tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """The tile's sequence, first token and token count. Sequence s has tiles from starts[s] // TOKENS + s on."""
    begun = tl.zeros([256], tl.int32)
    for base in range(0, sequences, 256):
        each = base + tl.arange(0, 256)
        first_tiles = tl.load(starts + each, each < sequences, 0).to(tl.int32) // TOKENS + each
        begun += ((each < sequences) & (first_tiles <= tile)).to(tl.int32)
    sequence = tl.sum(begun) - 1
    start = tl.load(starts + sequence)
    first_token = start + (tile - start // TOKENS - sequence) * TOKENS
    left = tl.maximum(tl.load(starts + sequence + 1) - first_token, 0)
    return sequence, first_token, tl.minimum(left, TOKENS).to(tl.int32)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _WIDEN_PRODUCTS or a.dtype == tl.float32:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")  # not TF32
    else:
        result = tl.dot(a, b)
    return result


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One head of one token: the mean of its parts, whose weights are given as base-2 logarithms."""
    row, each, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN), tl.arange(0, DIM_SPAN)
    at = row * splits + each
    logs = tl.load(part_weights + at, each < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    means = tl.load(parts + at[:, None] * DIM + dims[None, :], (each < splits)[:, None] & (dims < DIM)[None, :], 0.0)
    result = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * DIM + dims, result.to(out.dtype.element_ty), dims < DIM)
