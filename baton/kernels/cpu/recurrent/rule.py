"""The delta rule for one value head: S = decay * S + k u', where u = beta * (v - decay * S'k). The output is S'q.
Mamba2's has no correction: u = beta * v, with dt for beta.

A stream's step is bound by memory, and works in the pool. A prompt is bound by arithmetic, and goes a chunk at a time
through tile products, on a copy of the state whose panels of WIDTH columns each fit in the L1 cache.
"""

from baton.kernels.cpu.jit import helper
from baton.kernels.cpu.recurrent.scratch import BETA, DECAY, SINCE_START, UNTIL_END, Scratch
from baton.kernels.cpu.simd import add_outer, load, prefetch, splat, store, tile_maker, total
from baton.kernels.cpu.simd.masked import load_first, store_first
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array

_pair, _tile = tile_maker(2), tile_maker(TILE_ROWS)


@helper
def step(scratch: Scratch, values: int, source: Array, target: Array, following: Array, corrects: bool) -> None:
    """One token, whose v starts at that channel. The `following` state is prefetched, half in each pass."""
    keep_loops_rolled()
    qk, (key_dim, value_dim) = scratch.qk, source.shape
    beta, decay, overlap, ahead = scratch.gates[BETA, 0], scratch.gates[DECAY, 0], splat(0), 0
    for i in range(0, key_dim, WIDTH):
        overlap = overlap + load(qk, (0, i)) * load(qk, (1, i))
    for column in range(0, value_dim, WIDTH):
        left, recalled = value_dim - column, _pair(0)
        for i in range(key_dim):
            prefetch(following, (0, 0), ahead)
            ahead += 2 * WIDTH
            recalled = add_outer(recalled, qk, 0, i, load_first(source, (i, column), left))
        v = load_first(scratch.mixed, (0, values + column), left)
        update = (v - recalled[1] * decay if corrects else v) * beta
        store(scratch.out, (0, column), recalled[0] * decay + update * total(overlap))
        for i in range(key_dim):
            prefetch(following, (0, 0), ahead)
            ahead += 2 * WIDTH
            store_first(target, (i, column), left, load_first(source, (i, column), left) * decay + update * qk[1, i])


@helper
def pack(scratch: Scratch, states: Array, fresh: bool) -> None:
    """Into the panels, from one key head's [value head, key_dim, value_dim]."""
    keep_loops_rolled()
    heads, key_dim, value_dim = states.shape
    for head in range(heads):
        for i in range(key_dim):
            for column in range(0, value_dim, WIDTH):
                part = load_first(states, (head, i, column), 0 if fresh else value_dim - column)
                store(scratch.panels, (_panel_top(scratch, head, column) + i, 0), part)


@helper
def unpack(scratch: Scratch, states: Array) -> None:
    keep_loops_rolled()
    heads, key_dim, value_dim = states.shape
    for head in range(heads):
        for i in range(key_dim):
            for column in range(0, value_dim, WIDTH):
                part = load(scratch.panels, (_panel_top(scratch, head, column) + i, 0))
                store_first(states, (head, i, column), value_dim - column, part)


@helper
def _panel_top(scratch: Scratch, head: int, column: int) -> int:
    return int(head * scratch.out.shape[1] + column) // WIDTH * len(scratch.keys)


@helper
def score(scratch: Scratch, count: int, key_dim: int) -> None:
    """The part of a chunk's work that the value heads of one key head share."""
    keep_loops_rolled()
    for i in range(key_dim):
        for token in range(count):
            scratch.keys[i, token] = scratch.qk[2 * token + 1, i]
    _multiply(scratch.qk, 2 * count, scratch.keys[:key_dim], scratch.scores)


@helper
def advance(scratch: Scratch, count: int, head: int, key_dim: int, value_dim: int, corrects: bool) -> None:
    """A chunk of `count` tokens, for the key head's value head of that number."""
    keep_loops_rolled()
    gates, faded, recalled, updates = scratch.gates, scratch.faded, scratch.recalled, scratch.updates
    store(gates, (UNTIL_END, 0), splat(0))
    for token in range(count):
        gates[SINCE_START, token] = gates[DECAY, token] * (gates[SINCE_START, token - 1] if token else 1)
        store(gates, (UNTIL_END, 0), load(gates, (UNTIL_END, 0)) * gates[DECAY, token])
        gates[UNTIL_END, token] = 1
        for row in range(2 * token, 2 * token + 2):
            store(faded, (row, 0), load(scratch.scores, (row, 0)) * load(gates, (UNTIL_END, 0)))

    for column in range(0, value_dim, WIDTH):
        top = _panel_top(scratch, head, column)
        panel, values = scratch.panels[top : top + key_dim], 2 * key_dim + head * value_dim + column
        _multiply(scratch.qk, 2 * count, panel, recalled)
        for token in range(count):  # forward substitution
            row, decay = 2 * token, gates[SINCE_START, token]
            seen = load(recalled, (row, 0)) * decay, load(recalled, (row + 1, 0)) * decay
            for earlier in range(token):
                seen = add_outer(seen, faded, row, earlier, load(updates, (earlier, 0)))
            v = load_first(scratch.mixed, (token, values), value_dim - column)
            update = (v - seen[1] if corrects else v) * gates[BETA, token]
            store(updates, (token, 0), update)
            store(scratch.out, (token, column), seen[0] + update * faded[row, token])
        for token in range(count):
            store(updates, (token, 0), load(updates, (token, 0)) * gates[UNTIL_END, token])
        _decay_and_add(panel, gates[SINCE_START, count - 1], scratch.keys, updates, count)


@helper
def _multiply(left: Array, rows: int, right: Array, out: Array) -> None:
    for row in range(0, rows, TILE_ROWS):
        sums = _tile(0)
        for i in range(len(right)):
            sums = add_outer(sums, left, row, i, load(right, (i, 0)))
        for r in range(TILE_ROWS):
            store(out, (row + r, 0), sums[r])


@helper
def _decay_and_add(panel: Array, decay: float, keys: Array, updates: Array, count: int) -> None:
    for row in range(0, len(panel), TILE_ROWS):
        sums = _tile(0)
        for token in range(count):
            sums = add_outer(sums, keys, row, token, load(updates, (token, 0)))
        for r in range(TILE_ROWS):
            store(panel, (row + r, 0), load(panel, (row + r, 0)) * decay + sums[r])
