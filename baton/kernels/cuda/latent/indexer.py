"""The sparse indexer: it scores every position that a token sees, and then selects the best.

The scores of a whole step could take 32 GiB, so it goes a slice of tokens at a time through one buffer. Only the
buffer's size follows the longest context. The work follows each token's own.
"""

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.common import product, wait_for_inputs
from baton.kernels.cuda.latent.attention import Positions
from baton.kernels.cuda.latent.select import candidate_room, ordered_bits, select_best
from baton.kernels.cuda.latent.store import store_index_keys, turn
from baton.kernels.cuda.narrow import as_bits, load_kv
from baton.kernels.device import Gpu
from baton.kernels.interface import Batch, LayerCache
from baton.kernels.latent import IndexerWeights

# With a context of 1M, that leaves a token for each of an H100's processors, or nearly.
MOST_SCORES, _MOST_ROWS = 2**27, 1024
_LEAST_KEYS, _SPAN = tl.constexpr(512), tl.constexpr(128)


class Scratch:
    """Memory that all the layers share. They are built in several threads."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock, self._by_size = device, threading.Lock(), dict[int, Tensor]()

    def int32(self, size: int) -> Tensor:
        with self._lock:
            if size not in self._by_size:
                self._by_size[size] = torch.empty(size, dtype=torch.int32, device=self._device)
            return self._by_size[size]


class TritonIndexer:
    def __init__(self, weights: IndexerWeights, scratch: Scratch, gpu: Gpu) -> None:
        self._norm, self._bias = (
            each.to(gpu.torch_device, torch.float32) for each in (weights.norm, weights.norm_bias)
        )
        self._rotary, self._heads, self._first, self._gpu_info = weights.rotary, weights.heads, weights.first, gpu.info
        self._top_k, longest = weights.top_k, 16 * triton.cdiv(len(weights.rotary), 16)
        rows, room = max(1, min(_MOST_ROWS, MOST_SCORES // longest)), candidate_room(self._top_k)
        scores, candidates = scratch.int32(rows * (longest + 2 * room)).tensor_split([rows * longest])
        self._scores, self._candidates = scores.view(rows, longest), candidates.view(torch.int64).view(rows, room)

    def __call__(self, q: Tensor, k: Tensor, weights: Tensor, cache: LayerCache, batch: Batch) -> Positions:
        (tokens, dim), heads, top_k, gpu_info = k.shape, self._heads, self._top_k, self._gpu_info
        pool, tables, pdl = cache.pool.parts[1][cache.layer], batch.tables[cache.table], gpu_info.has_pdl
        store_index_keys(k, self._norm, self._bias, self._rotary, batch.positions, tables.slots, pool, gpu_info)
        queries = turn(torch.unflatten(q, 1, (heads, dim)), self._rotary, batch.positions, gpu_info)
        chosen, counts, owners = (k.new_empty(size, dtype=torch.int32) for size in ((tokens, top_k), tokens, tokens))
        sequences, (rows, longest) = len(batch.starts) - 1, self._scores.shape
        _find_owners[(triton.cdiv(tokens, _SPAN.value),)](batch.starts, owners, tokens, sequences, launch_pdl=pdl)

        # A prompt's tokens share the keys that a program reads. Float32 needs far more registers.
        head_span, is_narrow = max(16, triton.next_power_of_2(heads)), q.itemsize == 2
        tile_tokens = max(1, 128 // head_span) if is_narrow and tokens > sequences else 1
        for begin in range(0, tokens, rows):
            end = min(begin + rows, tokens)
            # Even in a large batch, a long context is shared among several programs.
            splits = max(triton.cdiv(4 * gpu_info.processors, end - begin), gpu_info.processors // 8)
            _score[end - begin, min(splits, triton.cdiv(longest, _LEAST_KEYS.value))](
                *(queries, weights, as_bits(pool), self._scores, owners, batch.starts, batch.positions),
                *(tables.blocks, tables.starts, begin, end, self._first),
                WEIGHT_ROW=weights.stride(0),
                LONGEST=longest,
                TOP_K=top_k,
                HEADS=heads,
                HEAD_SPAN=head_span,
                DIM=dim,
                DIM_SPAN=max(16, triton.next_power_of_2(dim)),
                TOKENS=tile_tokens,
                KEYS=64 if is_narrow else 16,
                BLOCK=BLOCK_SIZE,
                num_warps=4 if is_narrow else 8,
                num_stages=5 if is_narrow else 1,
                launch_pdl=pdl,
            )
            select_best[(end - begin,)](
                *(self._scores, self._candidates, chosen, counts, owners, batch.positions, begin, self._first),
                LONGEST=longest,
                TOP_K=top_k,
                ROOM=self._candidates.shape[1],
                num_warps=8,
                launch_pdl=pdl,
            )
        return Positions(chosen, counts)


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _find_owners(starts: tl.tensor, owners: tl.tensor, tokens: tl.int32, sequences: tl.int32) -> None:
    """Each token's sequence, by bisection. A graph's spare tokens have -1."""
    wait_for_inputs()
    each = tl.program_id(0) * _SPAN + tl.arange(0, _SPAN)
    low, left = tl.zeros([_SPAN], tl.int32), sequences + 1
    while left > 1:
        middle = low + left // 2
        low, left = tl.where(tl.load(starts + middle) <= each, middle, low), left - left // 2
    tl.store(owners + each, tl.where(low < sequences, low, -1), each < tokens)


@triton.jit(do_not_specialize=["begin", "end", "first"])
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    pool: tl.tensor,
    scores: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_starts: tl.tensor,
    begin: tl.int32,
    end: tl.int32,
    first: tl.int32,
    WEIGHT_ROW: tl.constexpr,
    LONGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A share of the keys, for up to TOKENS of one sequence. The program of a tile's first token does all the tile."""
    wait_for_inputs()
    token = begin + tl.program_id(0).to(tl.int64)
    sequence = tl.load(owners + token)
    if sequence < 0:
        return
    count = tl.minimum(tl.minimum(tl.load(starts + sequence + 1), end) - token, TOKENS).to(tl.int32)
    leads = (token - tl.maximum(tl.load(starts + sequence), begin)) % TOKENS == 0
    length = tl.load(positions + token).to(tl.int32) + count
    share = tl.maximum(tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS, _LEAST_KEYS)
    done = tl.program_id(1) * share
    if ~leads | (done >= length) | (length - first <= TOP_K):
        return

    columns, dims, members = tl.arange(0, TOKENS * HEAD_SPAN), tl.arange(0, DIM_SPAN)[None, :], tl.arange(0, TOKENS)
    tokens, heads = token + columns // HEAD_SPAN, columns % HEAD_SPAN
    is_column = (columns // HEAD_SPAN < count) & (heads < HEADS)
    in_dim = dims < DIM if DIM < DIM_SPAN else tl.full([1, DIM_SPAN], 1, tl.int1)
    q = tl.load(queries + (tokens * HEADS + heads)[:, None] * DIM + dims, is_column[:, None] & in_dim, 0.0)
    weight = tl.load(weights + tokens * WEIGHT_ROW + heads, is_column, 0.0).to(tl.float32)[None, :]
    table, rows = tables + tl.load(table_starts + sequence), scores + (token - begin + members)[None, :] * LONGEST
    for offset in range(0, tl.minimum(share, length - done), KEYS):
        seen = done + offset + tl.arange(0, KEYS)
        read = tl.minimum(seen, length - 1).to(tl.uint32)
        slots = tl.load(table + read // BLOCK).to(tl.int64) * BLOCK + read % BLOCK
        products = product(load_kv(pool + slots[:, None] * DIM + dims, in_dim, q.dtype), tl.trans(q))
        totals = tl.sum(tl.reshape(tl.maximum(products, 0.0) * weight, [KEYS, TOKENS, HEAD_SPAN]), 2)
        tl.store(rows + seen[:, None], ordered_bits(totals), (seen < length)[:, None] & (members < count)[None, :])
