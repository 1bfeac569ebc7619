"""What comes before and after the recurrence, for a chunk of `count` tokens from row `first` on.

Where there is a `lead`, rows that much further on are prefetched.
"""

import math

from baton.kernels.cpu.jit import helper
from baton.kernels.cpu.recurrent.scratch import BETA, DECAY, Scratch
from baton.kernels.cpu.simd import exp, load, prefetch, splat, store, total
from baton.kernels.cpu.simd.masked import load_first, store_first
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.recurrent import L2_NORM_EPS

Weights = tuple[Array, Array, Array, float, float, float, bool]
"""The taps, the rates, the norm's weight and epsilon, the two limits of dt, and whether it is a delta net."""
# The rows of the rates, which have a column for each value head. The first is exp(a_log).
RATE, DT_BIAS, SKIP = range(3)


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
    inputs, mixed, kept = scratch.inputs, scratch.mixed, len(taps) - 2
    for token in range(count):
        for i in range(0, size, WIDTH):
            prefetch(qkvz, (first + token + lead, at + i), 0)
            x = load_first(qkvz, (first + token, at + i), size - i)
            store(inputs, (kept + token, i), x)
            x = x * load(taps, (kept, i)) + load(taps, (kept + 1, i))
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
def split_qk(scratch: Scratch, count: int, key_dim: int, normalize: bool) -> None:
    keep_loops_rolled()
    for row in range(2 * count):
        is_key, squares = row % 2, splat(0)
        for i in range(0, key_dim, WIDTH):
            x = load_first(scratch.mixed, (row // 2, is_key * key_dim + i), key_dim - i)
            store(scratch.qk, (row, i), x)
            squares = squares + x * x
        if normalize:
            scale = 1 / math.sqrt((total(squares) + L2_NORM_EPS) * (1 if is_key else key_dim))
            for i in range(0, key_dim, WIDTH):
                store(scratch.qk, (row, i), load(scratch.qk, (row, i)) * scale)


@helper
def open_gates(scratch: Scratch, ba: Array, first: int, count: int, head: int, weights: Weights) -> None:
    keep_loops_rolled()
    _, rates, _, _, least, most, is_delta = weights
    for token in range(count):
        a = ba[first + token, ba.shape[1] - rates.shape[1] + head] + rates[DT_BIAS, head]
        interval = min(max(max(a, 0) + math.log1p(math.exp(-abs(a))), least), most)  # of a softplus
        scratch.gates[BETA, token] = 1 / (1 + math.exp(-ba[first + token, head])) if is_delta else interval
        scratch.gates[DECAY, token] = math.exp(-rates[RATE, head] * interval)


@helper
def gate(
    scratch: Scratch,
    z: Array,
    at: int,
    values: int,
    first: int,
    count: int,
    lead: int,
    head: int,
    weights: Weights,
    out: Array,
) -> None:
    """One value head's result, with the delta net's norm or Mamba2's skip, times the SiLU of its z.

    Its z starts at column `at`, and its v at channel `values`. `out` is [token, value head, value_dim].
    """
    keep_loops_rolled()
    (_, rates, norm, eps, _, _, is_delta), value_dim = weights, out.shape[2]
    for token in range(count):
        row, squares = first + token, splat(0)
        for i in range(0, value_dim, WIDTH):
            x = load(scratch.out, (token, i))
            squares = squares + x * x
        scale = 1 / math.sqrt(total(squares) / value_dim + eps)
        for i in range(0, value_dim, WIDTH):
            prefetch(z, (row + lead, at + i), 0)
            prefetch(out, (row + lead, head, i), 0)
            x, left = load(scratch.out, (token, i)), value_dim - i
            if is_delta:
                x = x * scale * load(norm, (0, i))
            else:
                x = x + load_first(scratch.mixed, (token, values + i), left) * rates[SKIP, head]
            own = load_first(z, (row, at + i), left)
            store_first(out, (row, head, i), left, x * own / (1 + exp(0 - own)))


@helper
def group_norm(out: Array, first: int, count: int, low: int, high: int, weights: Weights) -> None:
    """Mamba2's, over the value heads from `low` up to `high`."""
    keep_loops_rolled()
    norm, eps, value_dim = weights[2], weights[3], out.shape[2]
    for row in range(first, first + count):
        squares = splat(0)
        for head in range(low, high):
            for i in range(0, value_dim, WIDTH):
                x = load_first(out, (row, head, i), value_dim - i)
                squares = squares + x * x
        scale = 1 / math.sqrt(total(squares) / ((high - low) * value_dim) + eps)
        for head in range(low, high):
            for i in range(0, value_dim, WIDTH):
                x = load_first(out, (row, head, i), value_dim - i)
                store_first(out, (row, head, i), value_dim - i, x * scale * load(norm, (head, i)))
