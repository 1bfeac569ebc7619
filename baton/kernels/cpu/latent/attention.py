"""Latent attention in its absorbed form: queries go into the latent's space, attend there, and come back as values."""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.latent.context import SPAN, Selected, Tokens, find_slots, full_tile, rotate, score
from baton.kernels.cpu.linear import count_work, multiply_panels
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import (
    add_outer,
    empty_floats,
    exp,
    largest,
    load,
    maximum,
    splat,
    store,
    store_rounded,
    total,
)
from baton.kernels.cpu.simd.masked import load_first, store_first
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array

Weights = tuple[Array, Array, Array, Array, Array, float, int, float]
"""The norm's weight, each head's panels of keys and of values, a bias of zeros, the rotary, scale, first and eps."""

# Tokens go through the three stages this many at a time, which bounds the memory that their absorbed queries take.
_ROUND = 128
# A piece's queries and results stay in the L2 cache.
_MOST_TILES = 8


class _Scratch(NamedTuple):
    """One thread's. The first three have a row for each head of a piece."""

    queries: Array
    scores: Array
    mixed: Array
    softmax: Array
    """[_PEAK, _SUM and _FADE, head]"""
    panel: Array
    """A product's right side, gathered from the pool and widened."""
    slots: Array


# So far: the largest score, the sum of the weights, and what the last span shrank the earlier weights by.
_PEAK, _SUM, _FADE = range(3)


@kernel(parallel=True)
def attend(
    q: Array, kv: Array, weights: Weights, pool: Array, tokens: Tokens, selected: Selected, out: Array, threads: int
) -> None:
    """`out` is [token, head, value_dim]."""
    _store(kv, weights[0], weights[7], weights[4], pool, tokens)
    latents = empty_floats(out.shape[1] * min(len(q), _ROUND), weights[1].shape[2] * WIDTH)
    tallies = make_tallies(3 * (len(q) // _ROUND + 1))
    for _ in prange(threads):
        _work(q, weights, pool, tokens, selected, latents, out, threads, tallies)


@helper
def _store(kv: Array, norm: Array, eps: float, rotary: Array, pool: Array, tokens: Tokens) -> None:
    rank = len(norm)
    for token in range(len(kv)):
        row, slot, squares = kv[token], tokens[1][token], np.float32(0)
        for i in range(rank):
            squares += row[i] * row[i]
        scale = np.float32(1 / np.sqrt(squares / rank + eps))
        for i in range(rank):
            row[i] *= scale * norm[i]
        rotate(row[rank:], rotary[tokens[0][token]])
        for i in range(len(row)):
            store_rounded(pool, (slot, i), row[i])


@allocating_helper
def _work(
    q: Array,
    weights: Weights,
    pool: Array,
    tokens: Tokens,
    selected: Selected,
    latents: Array,
    out: Array,
    threads: int,
    tallies: Array,
) -> None:
    """`latents` is [head and token, rank]: first the absorbed queries, and then what each has mixed."""
    keep_loops_rolled()
    (norm, keys, values, no_bias, rotary, scale, first, _), (heads, value_dim) = weights, out.shape[1:]
    (positions, _, tables, table_starts), rank, nope_dim = tokens, len(norm), q.shape[1] // heads - rotary.shape[1]
    # With fewer tokens than threads, a token's heads are shared out.
    tiles = (heads + TILE_ROWS - 1) // TILE_ROWS
    group = min(tiles, _MOST_TILES, max(1, tiles * len(q) // threads)) * TILE_ROWS
    groups, scratch = (heads + group - 1) // group, _make_scratch(group, pool.shape[1], latents.shape[1])
    per_head = empty_floats(min(len(q), _ROUND), max(nope_dim, values.shape[2] * WIDTH))

    for top in range(0, len(q), _ROUND):
        count, own_tallies = min(_ROUND, len(q) - top), tallies[top // _ROUND * 3 :]
        for run in claim(own_tallies[0], threads):
            for head in range(heads * run // threads, heads * (run + 1) // threads):
                for token in range(count):
                    _copy(q[top + token, head * (q.shape[1] // heads) :], per_head[token], nope_dim, np.float32(1))
                _multiply(per_head[:count], keys[head], nope_dim, no_bias, latents[head * count :])

        for piece in claim(own_tallies[1], count * groups):
            token, low = top + piece // groups, piece % groups * group
            queries, position = scratch.queries[: min(group, heads - low)], positions[token]
            for r in range(len(queries)):
                turning = q[token, (low + r) * (q.shape[1] // heads) + nope_dim :]
                rotate(turning, rotary[position])
                _copy(latents[(low + r) * count + token - top], queries[r], rank, np.float32(scale))
                _copy(turning, queries[r, rank:], rotary.shape[1], np.float32(scale))
            oldest = min(first, position)
            if len(selected[1]):
                own, length = selected[0][token], selected[1][token]
            else:
                own, length = tables[:0], position + 1 - oldest
            _attend(queries, pool, tables[table_starts[token] :], own, oldest, length, scratch)
            for r in range(len(queries)):
                share = np.float32(1 / scratch.softmax[_SUM, r])
                _copy(scratch.mixed[r], latents[(low + r) * count + token - top], rank, share)

        for run in claim(own_tallies[2], threads):
            for head in range(heads * run // threads, heads * (run + 1) // threads):
                _multiply(latents[head * count : (head + 1) * count], values[head], rank, no_bias, per_head)
                for token in range(count):
                    _copy(per_head[token], out[top + token, head], value_dim, np.float32(1))


@allocating_helper
def _make_scratch(heads: int, width: int, rank: int) -> _Scratch:
    # Numba would compile `empty_floats` anew for each literal. An odd count of vectors spreads rows over the cache.
    lanes, columns, statistics = int(WIDTH), SPAN + WIDTH, _FADE + 1
    queries = empty_floats(heads, width)
    queries.fill(0)  # for the pool's padding
    return _Scratch(
        queries=queries,
        scores=empty_floats(heads, columns),
        mixed=empty_floats(heads, rank),
        softmax=empty_floats(statistics, heads),
        panel=empty_floats(max(width, SPAN), lanes),
        slots=np.empty(columns, np.int64),
    )


@allocating_helper
def _multiply(x: Array, panels: Array, inputs: int, no_bias: Array, out: Array) -> None:
    """Unlike a plain helper it is not inlined, so both products share one copy of the code."""
    multiply_panels(x, panels, None, (inputs, int64(0)), no_bias, out, int64(0), count_work(len(x), panels))


@helper
def _copy(source: Array, target: Array, count: int, scale: np.float32) -> None:
    keep_loops_rolled()
    for i in range(0, count, WIDTH):
        store_first(target, (i,), count - i, load_first(source, (i,), count - i) * scale)


@helper
def _attend(
    queries: Array, pool: Array, table: Array, selected: Array, oldest: int, length: int, scratch: _Scratch
) -> None:
    """Some heads of one token, with an online softmax."""
    keep_loops_rolled()
    _, scores, mixed, softmax, panel, slots = scratch
    weights = scores[: len(queries)]
    for r in range(len(mixed)):
        softmax[_PEAK, r], softmax[_SUM, r], softmax[_FADE, r] = -np.inf, 0, 0
    for start in range(0, length, SPAN):
        count = min(SPAN, length - start)
        find_slots(table, selected, oldest, start, length, slots)
        score(queries, pool, slots, count, panel, scores)
        for r in range(len(queries)):
            _weigh(scores[r], count, softmax, r)
        for column in range(0, mixed.shape[1], WIDTH):
            for i in range(count):
                store(panel, (i, 0), load(pool, (slots[i], column)))
            for row in range(0, len(queries), TILE_ROWS):
                sums = full_tile(0)
                for i in range(count):
                    sums = add_outer(sums, weights, row, i, load(panel, (i, 0)))
                for r in range(TILE_ROWS):
                    earlier = load(mixed, (row + r, column)) * softmax[_FADE, row + r] if start else splat(0)
                    store(mixed, (row + r, column), earlier + sums[r])


@helper
def _weigh(scores: Array, count: int, softmax: Array, head: int) -> None:
    keep_loops_rolled()
    store(scores, (count,), splat(-np.inf))
    peaks = splat(softmax[_PEAK, head])
    for i in range(0, count, WIDTH):
        peaks = maximum(load(scores, (i,)), peaks)
    peak, sums = largest(peaks), splat(0)
    for i in range(0, count, WIDTH):
        weights = exp(load(scores, (i,)) - peak)
        store(scores, (i,), weights)
        sums = sums + weights
    fade = np.exp(softmax[_PEAK, head] - peak)
    softmax[_PEAK, head], softmax[_SUM, head], softmax[_FADE, head] = (
        peak,
        softmax[_SUM, head] * fade + total(sums),
        fade,
    )
