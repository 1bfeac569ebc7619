"""The sparse indexer. Threads share a token's context to score it, and one of them then selects."""

import numpy as np
from numba import prange

from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.latent.context import SPAN, Selected, Tokens, find_slots, rotate, score
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import empty_floats, load, maximum, splat, store, store_rounded
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array
from baton.kernels.latent import LATENT_NORM_EPS

Weights = tuple[Array, Array, Array]
"""The norm's weight and bias, and the rotary."""

# The scores of this many tokens for each thread are held at a time.
_TOKENS_PER_THREAD = 4


@kernel(parallel=True)
def select(
    q: Array,
    k: Array,
    head_weights: Array,
    weights: Weights,
    first: int,
    pool: Array,
    tokens: Tokens,
    longest: int,
    selected: Selected,
    threads: int,
) -> None:
    """It overwrites `k`."""
    _store(k, weights, pool, tokens)
    scores = empty_floats(min(len(q), _TOKENS_PER_THREAD * threads), longest + WIDTH)
    tallies = make_tallies(2 * (len(q) // len(scores) + 1))
    for _ in prange(threads):
        _work(q, head_weights, weights[2], first, pool, tokens, scores, selected, threads, tallies)


@helper
def _store(k: Array, weights: Weights, pool: Array, tokens: Tokens) -> None:
    (norm, bias, rotary), dim = weights, k.shape[1]
    for token in range(len(k)):
        row, mean, squares = k[token], np.float32(0), np.float32(0)
        for i in range(dim):
            mean += row[i]
        mean = np.float32(mean / dim)
        for i in range(dim):
            squares += (row[i] - mean) * (row[i] - mean)
        scale = np.float32(1 / np.sqrt(squares / dim + LATENT_NORM_EPS))
        for i in range(dim):
            row[i] = (row[i] - mean) * scale * norm[i] + bias[i]
        rotate(row, rotary[tokens[0][token]])
        for i in range(dim):
            store_rounded(pool, (tokens[1][token], i), row[i])


@allocating_helper
def _work(
    q: Array,
    head_weights: Array,
    rotary: Array,
    first: int,
    pool: Array,
    tokens: Tokens,
    scores: Array,
    selected: Selected,
    threads: int,
    tallies: Array,
) -> None:
    keep_loops_rolled()
    (positions, _, tables, table_starts), heads, top_k = tokens, head_weights.shape[1], selected[0].shape[1]
    dim, lanes, columns = q.shape[1] // heads, int(WIDTH), SPAN + WIDTH
    queries, keys, slots = empty_floats(heads, dim), empty_floats(pool.shape[1], lanes), np.empty(columns, np.int64)
    by_head, parts = empty_floats(heads + TILE_ROWS, columns), (threads + len(q) - 1) // len(q)

    for top in range(0, len(q), len(scores)):
        count, own_tallies = min(len(scores), len(q) - top), tallies[top // len(scores) * 2 :]
        for piece in claim(own_tallies[0], count * parts):
            token, part = top + piece // parts, piece % parts
            oldest = min(first, positions[token])
            length = positions[token] + 1 - oldest
            if length <= top_k:
                continue
            for head in range(heads):
                query, own = queries[head], q[token, head * dim :]
                for i in range(dim):
                    query[i] = own[i]
                rotate(query, rotary[positions[token]])
            spans = (length + SPAN - 1) // SPAN
            for start in range(spans * part // parts * SPAN, spans * (part + 1) // parts * SPAN, SPAN):
                find_slots(tables[table_starts[token] :], tables[:0], oldest, start, length, slots)
                score(queries, pool, slots, min(SPAN, length - start), keys, by_head)
                for i in range(0, min(SPAN, length - start), WIDTH):
                    sums = splat(0)
                    for head in range(heads):
                        sums = sums + maximum(0, load(by_head, (head, i))) * head_weights[token, head]
                    store(scores, (token - top, start + i), sums)

        for row in claim(own_tallies[1], count):
            oldest = min(first, positions[top + row])
            bits = scores[row].view(np.int32)[: positions[top + row] + 1 - oldest]
            selected[1][top + row] = min(top_k, len(bits))
            _take_best(bits, oldest, selected[0][top + row])


@helper
def _take_best(bits: Array, oldest: int, chosen: Array) -> None:
    """The positions of the best scores, and in a tie the earliest. `bits` are those of floats, and are overwritten."""
    if len(bits) <= len(chosen):
        for i in range(len(bits)):
            chosen[i] = oldest + i
        return
    for i in range(len(bits)):  # to integers in the same order, with one zero
        bits[i] = -(bits[i] & 0x7FFFFFFF) if bits[i] < 0 else bits[i]
    # The least score that is taken, by bisection. Its passes cost little beside the scores.
    least = -(1 << 31)
    for shift in range(31, -1, -1):
        if _count_from(bits, least + (1 << shift)) >= len(chosen):
            least += 1 << shift
    ties, taken = len(chosen) - _count_from(bits, least + 1), 0
    for i in range(len(bits)):
        if bits[i] > least or (bits[i] == least and ties > 0):
            chosen[taken], taken, ties = oldest + i, taken + 1, ties - (bits[i] == least)


@helper
def _count_from(values: Array, least: int) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] >= least
    return count
