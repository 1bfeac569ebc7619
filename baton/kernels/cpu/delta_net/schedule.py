"""How threads share a batch. An item is one key head of one sequence.

Each of a prompt's items is a piece. The streams' follow in one run for each thread, which can then prefetch its next.
"""

import numpy as np
from numba import prange

from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.delta_net.elementwise import convolve, copy_rows, gated_norm, normalize, open_gates
from baton.kernels.cpu.delta_net.modes import flush_denormals, keep_loops_rolled, restore_denormals
from baton.kernels.cpu.delta_net.rule import advance, pack, score, step, unpack
from baton.kernels.cpu.delta_net.scratch import CHUNK, make_scratch
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import prefetch
from baton.kernels.cpu.target import Array

Weights = tuple[Array, Array, Array, float]
"""The convolution's taps, the decay's rates, and the norm's weight and epsilon."""
Sequences = tuple[Array, Array, Array]
"""Starts, positions and slots."""


@kernel(parallel=True)
def delta_net(
    qkvz: Array,
    ba: Array,
    weights: Weights,
    past: Array,
    states: Array,
    layer: int,
    batch: Sequences,
    out: Array,
    threads: int,
) -> None:
    tally = make_tallies(1)[0]
    for _ in prange(threads):
        _work(qkvz, ba, weights, past, states, layer, batch, out, threads, tally)


@allocating_helper
def _work(
    qkvz: Array,
    ba: Array,
    weights: Weights,
    past: Array,
    states: Array,
    layer: int,
    batch: Sequences,
    out: Array,
    threads: int,
    tally: Array,
) -> None:
    keep_loops_rolled()
    (taps, rates, norm, eps), (starts, positions, slots) = weights, batch
    (key_heads, kept, channels), (value_heads, key_dim, value_dim) = past.shape[2:], states.shape[2:]
    group, order = value_heads // key_heads, np.empty(len(starts) - 1, np.intp)
    prompt_items = _put_prompts_first(starts, positions, order) * key_heads
    stream_items = len(order) * key_heads - prompt_items
    scratch = make_scratch(kept + 1, taps.shape[2], key_dim, len(norm), group if prompt_items else 0)
    control = flush_denormals()  # parts of a state that no key renews decay towards them

    for piece in claim(tally, prompt_items + threads):
        run, low, high = piece - prompt_items, piece, piece + 1
        if run >= 0:
            low, high = prompt_items + stream_items * run // threads, prompt_items + stream_items * (run + 1) // threads
        for item in range(low, high):
            sequence, head = order[item // key_heads], item % key_heads
            start, end = starts[sequence], starts[sequence + 1]
            source, target, fresh = slots[2 * sequence], slots[2 * sequence + 1], positions[start] == 0
            copy_rows(past[source, layer, head], scratch.inputs, kept, channels, fresh)
            if run < 0:
                pack(scratch, states[source, layer, head * group : (head + 1) * group], fresh)
            elif item == low:
                _prefetch_all(states[source, layer, head * group])

            for first in range(start, end, CHUNK):
                count, lead = min(CHUNK, end - first), CHUNK if first + CHUNK < end else 0
                convolve(scratch, qkvz, first, count, lead, head * channels, channels, taps[head])
                if item + 1 < high:
                    _prefetch_all(past[slots[2 * order[(item + 1) // key_heads]], layer, (item + 1) % key_heads])
                    _prefetch_all(taps[(item + 1) % key_heads])
                normalize(scratch, count, key_dim)
                if run < 0:
                    score(scratch, count, key_dim)
                for member in range(group):
                    own = head * group + member
                    open_gates(scratch, ba, first, count, own, rates)
                    if run < 0:
                        advance(scratch, count, member, key_dim, value_dim)
                    else:
                        after = min(item * group + member + 1, high * group - 1)
                        following = states[slots[2 * order[after // value_heads]], layer, after % value_heads]
                        values = 2 * key_dim + member * value_dim
                        step(scratch, values, states[source, layer, own], states[target, layer, own], following)
                    gated_norm(scratch, qkvz, first, count, lead, own, norm, eps, out)

            copy_rows(scratch.inputs, past[target, layer, head], kept, channels, False)
            if run < 0:
                unpack(scratch, states[target, layer, head * group : (head + 1) * group])
    restore_denormals(control)


@helper
def _put_prompts_first(starts: Array, positions: Array, order: Array) -> int:
    """Counts them. A stream has one token, and a state to read."""
    keep_loops_rolled()
    prompts = 0
    for sequence in range(len(order)):
        if starts[sequence + 1] - starts[sequence] == 1 and positions[starts[sequence]] > 0:
            order[len(order) - 1 - (sequence - prompts)] = sequence
        else:
            order[prompts] = sequence
            prompts += 1
    return prompts


@helper
def _prefetch_all(matrix: Array) -> None:
    keep_loops_rolled()
    for ahead in range(0, matrix.size * matrix.itemsize, CACHE_LINE):
        prefetch(matrix, (0, 0), ahead)
