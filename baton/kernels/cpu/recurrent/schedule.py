"""How threads share a batch. An item is one key head of one sequence.

Each item of a prompt, or of a sequence with drafts, is a piece. The streams' follow in one run for each thread, which
can then prefetch its next.
"""

import numpy as np
from numba import prange

from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.recurrent.elementwise import Weights, convolve, copy_rows, gate, group_norm, open_gates, split_qk
from baton.kernels.cpu.recurrent.rule import advance, pack, score, step, unpack
from baton.kernels.cpu.recurrent.scratch import CHUNK, make_scratch
from baton.kernels.cpu.simd import prefetch
from baton.kernels.cpu.simd.modes import flush_denormals, keep_loops_rolled, restore_denormals
from baton.kernels.cpu.target import Array

Sequences = tuple[Array, ...]
"""From `tokens_of`."""


@kernel(parallel=True)
def scan(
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
    (taps, _, norm, _, _, _, is_delta), (positions, _, starts, blocks, table_starts) = weights, batch
    (key_heads, kept, channels), (value_heads, key_dim, value_dim) = past.shape[2:], states.shape[2:]
    group, order = value_heads // key_heads, np.empty(len(starts) - 1, np.intp)
    prompt_items = _put_prompts_first(starts, positions, order) * key_heads
    stream_items = len(order) * key_heads - prompt_items
    scratch = make_scratch(kept + 1, taps.shape[2], key_dim, norm.shape[1], group if prompt_items else 0)
    control = flush_denormals()  # parts of a state that no key renews decay towards them

    for piece in claim(tally, prompt_items + threads):
        run, low, high = piece - prompt_items, piece, piece + 1
        if run >= 0:
            low, high = prompt_items + stream_items * run // threads, prompt_items + stream_items * (run + 1) // threads
        for item in range(low, high):
            sequence, head = order[item // key_heads], item % key_heads
            start, end, fresh = starts[sequence], starts[sequence + 1], positions[starts[sequence]] == 0
            table = blocks[table_starts[sequence] : table_starts[sequence + 1]]
            members = slice(head * group, (head + 1) * group)
            # The tokens up to the first state that is kept go in chunks. Each later one is a step from block to block.
            first, first_kept, source = start, end - len(table) + 1, table[0]
            in_chunks = fresh or first_kept > start
            copy_rows(past[source, layer, head], scratch.inputs, kept, channels, fresh)
            if in_chunks:
                pack(scratch, states[source, layer, members], fresh)
            elif item == low:
                _prefetch_all(states[source, layer, head * group])

            while first < end:
                count = min(CHUNK, first_kept + 1 - first) if in_chunks else 1
                lead, target = CHUNK if first + CHUNK < end else 0, table[max(first, first_kept) - end]
                convolve(scratch, qkvz, first, count, lead, head * channels, channels, taps[head])
                if item + 1 < high:
                    next_source = blocks[table_starts[order[(item + 1) // key_heads]]]
                    _prefetch_all(past[next_source, layer, (item + 1) % key_heads])
                    _prefetch_all(taps[(item + 1) % key_heads])
                split_qk(scratch, count, key_dim, is_delta)
                if in_chunks:
                    score(scratch, count, key_dim)
                for member in range(group):
                    own, values = head * group + member, 2 * key_dim + member * value_dim
                    open_gates(scratch, ba, first, count, own, weights)
                    if in_chunks:
                        advance(scratch, count, member, key_dim, value_dim, is_delta)
                    else:
                        after = min(item * group + member + 1, high * group - 1)
                        block = blocks[table_starts[order[after // value_heads]]] if first == start else target
                        following = states[block, layer, after % value_heads]
                        step(
                            scratch, values, states[source, layer, own], states[target, layer, own], following, is_delta
                        )
                    z = key_heads * channels + own * value_dim
                    gate(scratch, qkvz, z, values, first, count, lead, own, weights, out)
                if not is_delta:
                    group_norm(out, first, count, head * group, (head + 1) * group, weights)

                first += count
                if first > first_kept:
                    copy_rows(scratch.inputs, past[target, layer, head], kept, channels, False)
                    if in_chunks:
                        unpack(scratch, states[target, layer, members])
                    source, in_chunks = target, False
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
