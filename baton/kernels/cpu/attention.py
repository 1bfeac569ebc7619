"""Paged attention that reads blocks where they lie, fused with rotary and the KV write.

A tile's rows are the query heads that share one KV head, over as many tokens as fit.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.norm import head_norm_rows
from baton.kernels.cpu.pieces import claim, count_row_pieces, make_tallies
from baton.kernels.cpu.simd import (
    Tile,
    add_outer,
    empty_floats,
    empty_operand,
    exp,
    exp_for,
    first_terms,
    in_order,
    largest,
    load,
    load_gain,
    load_halves_unordered,
    load_unordered,
    maximum,
    prefetch,
    shown_between,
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
# A piece has at most this many tiles, while there are that many pieces for each thread.
_MOST_TILES, _LEAST_PIECES = 8, 16

tile_of_4, full_tile = map(tile_maker, (4, TILE_ROWS))


Options = tuple[int, float, float, int, Array]
"""The window, scale, soft cap, first and sinks of `AttentionOptions`. With no sinks, that array is empty."""

_Blocks = tuple[Array, int, bool]
"""A sequence's table, the KV head, and whether the thread's last tile had others, so that these must be fetched."""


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
    places: Array
    """Its token, and its head."""
    softmax: Array
    """Its peak, and its sink, which gives way to its factor."""


@kernel(parallel=True)
def attend(
    qkv: Array, rotary: Array, tokens: Tokens, keys: Array, values: Array, out: Array, options: Options, threads: int
) -> None:
    tallies, no_norm = make_tallies(2), np.empty((0, 0), np.float32)
    for _ in prange(threads):
        store_pieces(qkv, out.shape[1], no_norm, 0.0, rotary, tokens, keys, values, threads, tallies[0])
        attend_pieces(qkv, tokens, keys, values, out, options, threads, tallies[1])


@helper
def store_pieces(
    qkv: Array,
    first_key: int,
    head_weight: Array,
    eps: float,
    rotary: Array,
    tokens: Tokens,
    keys: Array,
    values: Array,
    threads: int,
    tally: Array,
) -> None:
    count = count_row_pieces(len(qkv), threads)
    for piece in claim(tally, count):
        first, end = len(qkv) * piece // count, len(qkv) * (piece + 1) // count
        head_norm_rows(qkv, head_weight, eps, first, end)
        _rotate_and_store(qkv, first_key, rotary, tokens, keys, values, first, end)


@helper
def _rotate_and_store(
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
    qkv: Array, tokens: Tokens, keys: Array, values: Array, out: Array, options: Options, threads: int, tally: Array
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
        places=np.empty((TILE_ROWS, 2), np.int64),
        softmax=np.empty((TILE_ROWS, 2), np.float32),
    )
    _attend_runs(qkv, tokens, keys, values, out, options, threads, tally, scratch)


@helper
def _attend_runs(
    qkv: Array,
    tokens: Tokens,
    keys: Array,
    values: Array,
    out: Array,
    options: Options,
    threads: int,
    tally: Array,
    scratch: _Scratch,
) -> None:
    """A piece is a run of tiles. They are counted by sequence, then by KV head."""
    starts, kv_heads = tokens.starts, keys.shape[1]
    group = out.shape[1] // scratch.queries.shape[1] // kv_heads
    count = sequence = passed = int64(0)  # a literal would have a type of its own
    for each in range(len(starts) - 1):
        count += kv_heads * _count_tiles(starts, each, group)
    size, cached = min(_MOST_TILES, 1 + count // (_LEAST_PIECES * threads)), int64(-1)
    for piece in claim(tally, (count + size - 1) // size):
        for index in range(piece * size, min((piece + 1) * size, count)):
            while index >= passed + kv_heads * _count_tiles(starts, sequence, group):
                sequence, passed = sequence + 1, passed + kv_heads * _count_tiles(starts, sequence, group)
            head, tile = divmod(index - passed, _count_tiles(starts, sequence, group))
            first = starts[sequence] * group + tile * TILE_ROWS
            rows = min(TILE_ROWS, starts[sequence + 1] * group - first)
            token, member = divmod(first, group)
            for r in range(rows):
                scratch.places[r, 0], scratch.places[r, 1] = token, head * group + member
                token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
            is_cold, cached = cached != index - tile, index - tile
            own = tokens.tables[tokens.table_starts[sequence] :], head, is_cold
            _attend_tile(qkv, tokens, keys, values, out, options, own, rows, scratch)


@helper
def _attend_tile(
    qkv: Array,
    tokens: Tokens,
    keys: Array,
    values: Array,
    out: Array,
    options: Options,
    blocks: _Blocks,
    rows: int,
    scratch: _Scratch,
) -> None:
    queries, scores, weights, mixed, places, softmax = scratch
    window, scale, soft_cap, sinks = options[0], np.float32(options[1]), np.float32(options[2]), options[4]
    dim, earliest = queries.shape[1], max(0, tokens.positions[places[0, 0]] + 1 - window)
    oldest, length = earliest // WIDTH * WIDTH, tokens.last_seen[places[rows - 1, 0]] + 1
    # A block before the window may be another sequence's by now, and zero times NaN is NaN.
    oldest_value = earliest // BLOCK_SIZE * BLOCK_SIZE
    _fetch_start(keys, blocks, oldest, length)
    for r in range(rows):
        query = qkv[places[r, 0], places[r, 1] * dim :]
        for i in range(dim):
            store_rounded(queries, (r, i), query[i] * (scale * load_gain(keys)))
        for i in range(0, dim, CACHE_LINE // 4):  # for the next tile
            prefetch(query, (i,), TILE_ROWS * qkv.strides[0])
    if rows > 4:
        _score(full_tile(0), queries[:rows], keys, scores, blocks, oldest, length)
    else:
        _score(tile_of_4(0), queries[:rows], keys, scores, blocks, oldest, length)
    _fetch_start(values, blocks, oldest_value, length)
    for r in range(rows):
        last = tokens.last_seen[places[r, 0]]
        first = max(tokens.positions[places[r, 0]] + 1 - window, min(options[3], last))
        softmax[r, 1] = sinks[places[r, 1]] if len(sinks) else -np.inf
        softmax[r, 0] = _find_peak(scores[r], soft_cap, softmax[r, 1], oldest, first, last + 1, length)
    for r in range(rows):
        softmax[r, 1] = load_gain(values) / _weigh(scores[r], weights[r], softmax[r, 0], softmax[r, 1], oldest, length)
    if rows > 4:
        _mix(full_tile(0), weights[:rows], values, mixed, blocks, oldest_value, length)
    else:
        _mix(tile_of_4(0), weights[:rows], values, mixed, blocks, oldest_value, length)
    for r in range(rows):
        result, share = out[places[r, 0], places[r, 1] * dim :], softmax[r, 1]
        for i in range(dim):
            store_rounded(result, (i,), mixed[r, i] * share)


@helper
def _count_tiles(starts: Array, sequence: int, group: int) -> int:
    return int(((starts[sequence + 1] - starts[sequence]) * group + TILE_ROWS - 1) // TILE_ROWS)


@helper
def _fetch_start(pool: Array, blocks: _Blocks, oldest: int, length: int) -> None:
    """Ask for the blocks that a product's own prefetching begins after."""
    table, head, is_cold = blocks
    for start in range(oldest, min(oldest + _BLOCKS_AHEAD * BLOCK_SIZE, length) if is_cold else 0, BLOCK_SIZE):
        for offset in range(0, pool.strides[1], CACHE_LINE):
            prefetch(pool, (table[start // BLOCK_SIZE], head, 0, 0), offset)


@helper
def _score(zeros: Tile, queries: Array, keys: Array, scores: Array, blocks: _Blocks, oldest: int, length: int) -> None:
    (table, head, is_cold), last_block = blocks, (length - 1) // BLOCK_SIZE
    for start in range(oldest, length, WIDTH):
        middle = start + WIDTH // 2
        first, second = table[start // BLOCK_SIZE], table[min(middle // BLOCK_SIZE, last_block)]
        next_first = table[min(start // BLOCK_SIZE + _BLOCKS_AHEAD, last_block)]
        next_second = table[min(middle // BLOCK_SIZE + _BLOCKS_AHEAD, last_block)]
        sums, fetches = zeros, is_cold and start // BLOCK_SIZE + _BLOCKS_AHEAD <= last_block
        for i in range(keys.shape[2]):
            if fetches:
                prefetch(keys, (next_first, head, i, 0), 0)
                prefetch(keys, (next_second, head, i, 0), 0)
            column = load_halves_unordered(keys, (first, head, i, 0), (second, head, i, middle % BLOCK_SIZE))
            sums = add_outer(sums, queries, 0, i * terms_of(keys), column)
        for r in range(len(sums)):
            store(scores, (r, start), in_order(keys, sums[r]))


@helper
def _find_peak(
    scores: Array, cap: np.float32, sink: np.float32, oldest: int, first: int, end: int, length: int
) -> np.float32:
    """Cap the scores, and hide all but those from `first` up to `end`. tanh(x) is 1 - 2 / (1 + exp(2x))."""
    peaks = splat(sink)
    for i in range(oldest, length, WIDTH):
        vector = load(scores, (i,))
        if cap or i < first or i + WIDTH > end:
            vector = cap - 2 * cap / (1 + exp(vector * (2 / cap))) if cap else vector
            vector = shown_between(vector, first - i, end - i)
            store(scores, (i,), vector)
        peaks = maximum(vector, peaks)
    return np.float32(largest(peaks))


@helper
def _weigh(scores: Array, weights: Array, peak: np.float32, sink: np.float32, oldest: int, length: int) -> np.float32:
    """The softmax, but for its divisor, which is returned."""
    sums = splat(0)
    for i in range(oldest, length, WIDTH):
        vector = exp_for(weights, load(scores, (i,)) - peak)
        store(weights, (i,), vector)
        sums = sums + vector
    return np.float32(total(sums) + (np.exp(sink - peak) if sink > -np.inf else 0))


@helper
def _mix(zeros: Tile, weights: Array, values: Array, mixed: Array, blocks: _Blocks, oldest: int, length: int) -> None:
    (table, head, is_cold), last_block, terms = blocks, (length - 1) // BLOCK_SIZE, terms_of(values)
    for column in range(0, values.shape[3], WIDTH):
        sums = zeros
        for index in range(oldest // BLOCK_SIZE, last_block + 1):
            block, next_block, start = table[index], table[min(index + _BLOCKS_AHEAD, last_block)], index * BLOCK_SIZE
            fetches = is_cold and index + _BLOCKS_AHEAD <= last_block
            # Never past `length`: a block's unused places hold anything, and zero times NaN is NaN.
            for place in range(min(BLOCK_SIZE, length - start) // terms):
                if fetches:
                    prefetch(values, (next_block, head, place, column), 0)
                    prefetch(values, (next_block, head, place, column), CACHE_LINE)
                row = load_unordered(values, (block, head, place, column))
                sums = add_outer(sums, weights, 0, start + place * terms, row)
        if length % terms:
            last = load(values, (table[last_block], head, length % BLOCK_SIZE // terms, column))
            sums = add_outer(sums, weights, 0, length - 1, first_terms(last))
        for r in range(len(sums)):
            store(mixed, (r, column), in_order(values, sums[r]))
