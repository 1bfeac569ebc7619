"""What comes before and after the delta rule, for a chunk of `count` tokens from row `first` on.

Where there is a `lead`, rows that much further on are prefetched.
"""

import math

from baton.kernels.cpu.delta_net.masked import load_first, store_first
from baton.kernels.cpu.delta_net.modes import keep_loops_rolled
from baton.kernels.cpu.delta_net.scratch import BETA, DECAY, Scratch
from baton.kernels.cpu.jit import helper
from baton.kernels.cpu.simd import exp, load, prefetch, splat, store, total
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.recurrent import L2_NORM_EPS


@helper
def copy_rows(source: Array, target: Array, rows: int, width: int, fresh: bool) -> None:
    """If `fresh`, zeros in their place."""
    keep_loops_rolled()
    for row in range(rows):
        for i in range(0, width, WIDTH):
            store_first(target, (row, i), width - i, load_first(source, (row, i), 0 if fresh else width - i))


@helper
def convolve(scratch: Scratch, qkvz: Array, first: int, count: int, lead: int, at: int, size: int, taps: Array) -> None:
    """`size` channels from column `at` on. The last inputs become the past."""
    keep_loops_rolled()
    inputs, mixed, kept = scratch.inputs, scratch.mixed, len(taps) - 1
    for token in range(count):
        for i in range(0, size, WIDTH):
            prefetch(qkvz, (first + token + lead, at + i), 0)
            x = load_first(qkvz, (first + token, at + i), size - i)
            store(inputs, (kept + token, i), x)
            x = x * load(taps, (kept, i))
            for tap in range(kept):
                x = x + load(inputs, (token + tap, i)) * load(taps, (tap, i))
            store(mixed, (token, i), x)
        # A loop of its own is short enough for the processor to overlap its rounds.
        for i in range(0, size, WIDTH):
            x = load(mixed, (token, i))
            store(mixed, (token, i), x / (1 + exp(0 - x)))
    for row in range(kept):
        for i in range(0, size, WIDTH):
            store(inputs, (row, i), load(inputs, (count + row, i)))


@helper
def normalize(scratch: Scratch, count: int, key_dim: int) -> None:
    keep_loops_rolled()
    for row in range(2 * count):
        is_key, squares = row % 2, splat(0)
        for i in range(0, key_dim, WIDTH):
            x = load_first(scratch.mixed, (row // 2, is_key * key_dim + i), key_dim - i)
            store(scratch.qk, (row, i), x)
            squares = squares + x * x
        scale = 1 / math.sqrt((total(squares) + L2_NORM_EPS) * (1 if is_key else key_dim))
        for i in range(0, key_dim, WIDTH):
            store(scratch.qk, (row, i), load(scratch.qk, (row, i)) * scale)


@helper
def open_gates(scratch: Scratch, ba: Array, first: int, count: int, head: int, rates: Array) -> None:
    """`rates` is [exp(a_log) and dt_bias, value head]."""
    keep_loops_rolled()
    for token in range(count):
        b, a = ba[first + token, head], ba[first + token, rates.shape[1] + head] + rates[1, head]
        interval = max(a, 0) + math.log1p(math.exp(-abs(a)))  # softplus
        scratch.gates[BETA, token] = 1 / (1 + math.exp(-b))
        scratch.gates[DECAY, token] = math.exp(-rates[0, head] * interval)


@helper
def gated_norm(
    scratch: Scratch, qkvz: Array, first: int, count: int, lead: int, head: int, weight: Array, eps: float, out: Array
) -> None:
    """`out` is [token, value head, value_dim]."""
    keep_loops_rolled()
    heads, value_dim = out.shape[1:]
    at = qkvz.shape[1] - (heads - head) * value_dim
    for token in range(count):
        row, squares = first + token, splat(0)
        for i in range(0, value_dim, WIDTH):
            x = load(scratch.out, (token, i))
            squares = squares + x * x
        scale = 1 / math.sqrt(total(squares) / value_dim + eps)
        for i in range(0, value_dim, WIDTH):
            prefetch(qkvz, (row + lead, at + i), 0)
            prefetch(out, (row + lead, head, i), 0)
            z = load_first(qkvz, (row, at + i), value_dim - i)
            result = load(scratch.out, (token, i)) * scale * load(weight, (i,)) * z / (1 + exp(0 - z))
            store_first(out, (row, head, i), value_dim - i, result)
