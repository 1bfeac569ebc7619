"""Paged attention that reads blocks where they lie, fused with rotary and the KV write.

A tile's rows are the query heads that share one KV head, over as many tokens as fit.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import (
    Tile,
    add_outer,
    empty_floats,
    empty_operand,
    exp,
    exp_for,
    first_terms,
    largest,
    load,
    load_gain,
    load_halves,
    maximum,
    prefetch,
    splat,
    store,
    store_rounded,
    terms_of,
    tile_maker,
    total,
)
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array

# How far ahead blocks are prefetched. Each lies on other pages, so it takes longer to arrive than a weight does.
_BLOCKS_AHEAD = 6

tile_of_4, full_tile = map(tile_maker, (4, TILE_ROWS))


Options = tuple[int, float, float, int, Array]
"""The window, scale, soft cap, first and sinks of `AttentionOptions`. With no sinks, that array is empty."""


class Tokens(NamedTuple):
    """The arrays of a `Batch`."""

    positions: Array
    slots: Array
    starts: Array
    tables: Array
    table_starts: Array
    rope_rows: Array
    last_seen: Array


class _Scratch(NamedTuple):
    """One thread's, with a row for each of a tile's."""

    queries: Array
    scores: Array
    weights: Array
    mixed: Array
    visible: Array
    shares: Array


@kernel(parallel=True)
def attend(
    qkv: Array, rotary: Array, tokens: Tokens, keys: Array, values: Array, out: Array, options: Options, threads: int
) -> None:
    rotate_and_store(qkv, out.shape[1], rotary, tokens, keys, values, 0, len(qkv))
    tally = make_tallies(1)[0]
    for _ in prange(threads):
        attend_pieces(qkv, tokens, keys, values, out, options, tally)


@helper
def rotate_and_store(
    qkv: Array, first_key: int, rotary: Array, tokens: Tokens, keys: Array, values: Array, first: int, end: int
) -> None:
    """A row that ends with its queries has nothing to store."""
    dim, terms, half = keys.shape[2] * terms_of(keys), terms_of(keys), rotary.shape[1] // 2
    first_value = (first_key + qkv.shape[1]) // 2
    kv_heads = (first_value - first_key) // dim
    for token in range(first, end):
        row, angles = qkv[token], rotary[tokens.rope_rows[token]]
        cos, sin = angles[:half], angles[half:]
        for start in range(0, first_value, dim):
            low, high = row[start : start + half], row[start + half : start + dim]
            for i in range(half):
                low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
        block, place = divmod(tokens.slots[token], BLOCK_SIZE)
        for head in range(kv_heads):
            key, value = row[first_key + head * dim :], row[first_value + head * dim :]
            for i in range(dim):
                store_rounded(keys, (block, head, i // terms, place), key[i], i % terms)
            for i in range(dim):
                store_rounded(values, (block, head, place // terms, i), value[i], place % terms)


@allocating_helper
def attend_pieces(
    qkv: Array, tokens: Tokens, keys: Array, values: Array, out: Array, options: Options, tally: Array
) -> None:
    longest = 0
    for sequence in range(1, len(tokens.starts)):
        longest = max(longest, tokens.positions[tokens.starts[sequence] - 1])
    # An odd count of vectors in a row, or the rows would fall in the same sets of the cache.
    columns = ((longest // WIDTH + 2) | 1) * WIDTH
    scratch = _Scratch(
        queries=empty_operand(keys, TILE_ROWS, keys.shape[2] * terms_of(keys)),
        scores=empty_floats(TILE_ROWS, columns),
        weights=empty_operand(keys, TILE_ROWS, columns),
        mixed=empty_floats(TILE_ROWS, values.shape[3]),
        visible=np.empty(TILE_ROWS, np.int64),
        shares=np.empty(TILE_ROWS, np.float32),
    )
    _attend_tiles(qkv, tokens, keys, values, out, options, tally, scratch)


@helper
def _attend_tiles(
    qkv: Array,
    tokens: Tokens,
    keys: Array,
    values: Array,
    out: Array,
    options: Options,
    tally: Array,
    scratch: _Scratch,
) -> None:
    """A piece is one tile. They are counted by sequence, then by KV head."""
    queries, scores, weights, mixed, visible, shares = scratch
    positions, starts, kv_heads, dim = tokens.positions, tokens.starts, keys.shape[1], queries.shape[1]
    window, scale, soft_cap, sinks = options[0], np.float32(options[1]), np.float32(options[2]), options[4]
    group = out.shape[1] // dim // kv_heads
    count = sequence = passed = int64(0)  # a literal would have a type of its own
    for each in range(len(starts) - 1):
        count += kv_heads * _count_tiles(starts, each, group)
    for piece in claim(tally, count):
        while piece >= passed + kv_heads * _count_tiles(starts, sequence, group):
            sequence, passed = sequence + 1, passed + kv_heads * _count_tiles(starts, sequence, group)
        tiles = _count_tiles(starts, sequence, group)
        head, tile = divmod(piece - passed, tiles)
        first = starts[sequence] * group + tile * TILE_ROWS
        rows, table = (
            min(TILE_ROWS, starts[sequence + 1] * group - first),
            tokens.tables[tokens.table_starts[sequence] :],
        )
        for r in range(rows):
            token, member = divmod(first + r, group)
            visible[r], query = tokens.last_seen[token] + 1, qkv[token, (head * group + member) * dim :]
            for i in range(dim):
                store_rounded(queries, (r, i), query[i] * (scale * load_gain(keys)))
        earliest = max(0, positions[first // group] + 1 - window)
        oldest, length = earliest // WIDTH * WIDTH, visible[rows - 1]
        span = table, head, oldest, length
        # A block before the window may be another sequence's by now, and zero times NaN is NaN.
        value_span = table, head, earliest // BLOCK_SIZE * BLOCK_SIZE, length
        if tiles == 1:
            _fetch_start(keys, *span)
        if rows > 4:
            _score(full_tile(0), queries[:rows], keys, scores, *span)
        else:
            _score(tile_of_4(0), queries[:rows], keys, scores, *span)
        if tiles == 1:
            _fetch_start(values, *value_span)
        for r in range(rows):
            if soft_cap:
                _cap(scores[r], soft_cap, oldest, length)
            sink = sinks[head * group + (first + r) % group] if len(sinks) else np.float32(-np.inf)
            earliest = max(positions[(first + r) // group] + 1 - window, min(options[3], visible[r] - 1))
            shares[r] = load_gain(values) / _weigh(scores[r], weights[r], sink, oldest, earliest, visible[r], length)
        if rows > 4:
            _mix(full_tile(0), weights[:rows], values, mixed, *value_span)
        else:
            _mix(tile_of_4(0), weights[:rows], values, mixed, *value_span)
        for r in range(rows):
            token, member = divmod(first + r, group)
            for i in range(dim):
                store_rounded(out, (token, (head * group + member) * dim + i), mixed[r, i] * shares[r])


@helper
def _count_tiles(starts: Array, sequence: int, group: int) -> int:
    return int(((starts[sequence + 1] - starts[sequence]) * group + TILE_ROWS - 1) // TILE_ROWS)


@helper
def _fetch_start(pool: Array, table: Array, head: int, oldest: int, length: int) -> None:
    """Ask for the blocks that a product's own prefetching begins after."""
    for start in range(oldest, min(oldest + _BLOCKS_AHEAD * BLOCK_SIZE, length), BLOCK_SIZE):
        for offset in range(0, pool.strides[1], CACHE_LINE):
            prefetch(pool, (table[start // BLOCK_SIZE], head, 0, 0), offset)


@helper
def _score(
    zeros: Tile, queries: Array, keys: Array, scores: Array, table: Array, head: int, oldest: int, length: int
) -> None:
    last_block = (length - 1) // BLOCK_SIZE
    for start in range(oldest, length, WIDTH):
        middle = start + WIDTH // 2
        first, second = table[start // BLOCK_SIZE], table[min(middle // BLOCK_SIZE, last_block)]
        next_first = table[min(start // BLOCK_SIZE + _BLOCKS_AHEAD, last_block)]
        next_second = table[min(middle // BLOCK_SIZE + _BLOCKS_AHEAD, last_block)]
        sums = zeros
        for i in range(keys.shape[2]):
            prefetch(keys, (next_first, head, i, 0), 0)
            prefetch(keys, (next_second, head, i, 0), 0)
            column = load_halves(keys, (first, head, i, 0), (second, head, i, middle % BLOCK_SIZE))
            sums = add_outer(sums, queries, 0, i * terms_of(keys), column)
        for r in range(len(sums)):
            store(scores, (r, start), sums[r])


@helper
def _cap(scores: Array, cap: np.float32, oldest: int, length: int) -> None:
    """tanh(x) is 1 - 2 / (1 + exp(2x))."""
    for i in range(oldest, length, WIDTH):
        store(scores, (i,), cap - 2 * cap / (1 + exp(load(scores, (i,)) * (2 / cap))))


@helper
def _weigh(
    scores: Array, weights: Array, sink: np.float32, oldest: int, first: int, end: int, length: int
) -> np.float32:
    """The softmax of the scores from `first` up to `end`, but for its divisor, which is returned.

    The other weights from `oldest` up to `length` become 0.
    """
    for hidden in (scores[oldest:first], scores[end : (length + WIDTH - 1) // WIDTH * WIDTH]):
        for i in range(len(hidden)):
            hidden[i] = -np.inf
    peaks = splat(sink)
    for i in range(oldest, length, WIDTH):
        peaks = maximum(load(scores, (i,)), peaks)
    peak, sums = largest(peaks), splat(0)
    for i in range(oldest, length, WIDTH):
        vector = exp_for(weights, load(scores, (i,)) - peak)
        store(weights, (i,), vector)
        sums = sums + vector
    return np.float32(total(sums) + (np.exp(sink - peak) if sink > -np.inf else 0))


@helper
def _mix(
    zeros: Tile, weights: Array, values: Array, mixed: Array, table: Array, head: int, oldest: int, length: int
) -> None:
    last_block, terms = (length - 1) // BLOCK_SIZE, terms_of(values)
    for column in range(0, values.shape[3], WIDTH):
        sums = zeros
        for index in range(oldest // BLOCK_SIZE, last_block + 1):
            block, next_block, start = table[index], table[min(index + _BLOCKS_AHEAD, last_block)], index * BLOCK_SIZE
            # Never past `length`: a block's unused places hold anything, and zero times NaN is NaN.
            for place in range(min(BLOCK_SIZE, length - start) // terms):
                prefetch(values, (next_block, head, place, column), 0)
                prefetch(values, (next_block, head, place, column), CACHE_LINE)
                sums = add_outer(sums, weights, 0, start + place * terms, load(values, (block, head, place, column)))
        if length % terms:
            last = load(values, (table[last_block], head, length % BLOCK_SIZE // terms, column))
            sums = add_outer(sums, weights, 0, length - 1, first_terms(last))
        for r in range(len(sums)):
            store(mixed, (r, column), sums[r])
