"""A mixture of experts. Tokens are sorted by expert, so each chosen expert's weights are read once and no other's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import int64, prange, types
from numba.extending import overload

from baton.kernels.cpu.arrays import aligned_zeros
from baton.kernels.cpu.jit import allocating_helper, kernel
from baton.kernels.cpu.linear import as_operand, gelu, multiply_panels
from baton.kernels.cpu.packing import Packed
from baton.kernels.cpu.sharing import Share
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array


class PackedExperts:
    """An expert is its fused gate and up with SiLU and then its down; or with GELU, those three apart."""

    def __init__(self, weights: Iterable[tuple[Packed, ...]], count: int, threads: int, share: Share) -> None:
        self._count = count
        for index, matrices in enumerate(weights):
            if index == 0:
                self._stacks = [_Stack(each, count, threads) for each in matrices]
            for stack, matrix in zip(self._stacks, matrices, strict=True):
                stack.put(index, matrix)
        for stack in self._stacks:
            stack.packed = stack.packed._replace(panels=share(stack.packed.panels))

    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        rows, starts = chosen.copy(), np.zeros(self._count + 1, int)
        sorted_x, out = np.empty((rows.size, x.shape[1]), np.float32), np.zeros(x.shape, np.float32)
        sort_by_expert(x, rows, starts, sorted_x)
        inner = self._stacks[0](sorted_x, starts)
        if len(self._stacks) == 3:
            gelu(inner)
            inner *= self._stacks[1](sorted_x, starts)
        combine(self._stacks[-1](inner, starts), rows, shares, out)
        return out


class _Stack:
    """One matrix of every expert, their panels one after another."""

    def __init__(self, like: Packed, count: int, threads: int) -> None:
        def room(one: Array) -> Array:
            return aligned_zeros((count, *one.shape), one.dtype.type)

        scales, self._threads = None if like.scales is None else room(like.scales), threads
        self.packed = like._replace(panels=room(like.panels), scales=scales)

    def put(self, expert: int, matrix: Packed) -> None:
        self.packed.panels[expert] = matrix.panels
        if self.packed.scales is not None:
            self.packed.scales[expert] = matrix.scales

    def __call__(self, x: Array, starts: Array) -> Array:
        out = np.empty((len(x), len(self.packed.bias) * WIDTH), np.float32)
        multiply_groups(as_operand(x, self.packed.panels), starts, *self.packed, out, self._threads)
        return out


@kernel(parallel=False)
def top_k(logits: Array, normalize: bool, rows: Array, shares: Array) -> None:
    (tokens, active), experts = rows.shape, logits.shape[1]
    taken_by = np.full(experts, -1)
    for token in range(tokens):
        scores = logits[token]
        for rank in range(active):
            best = -1
            for expert in range(experts):
                if taken_by[expert] != token and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            taken_by[best], rows[token, rank] = token, best
        peak, total = scores[rows[token, 0]], np.float32(0)
        for expert in range(experts):
            if taken_by[expert] == token or not normalize:
                total += np.exp(scores[expert] - peak)
        for rank in range(active):
            shares[token, rank] = np.exp(scores[rows[token, rank]] - peak) / total


@kernel(parallel=False)
def sort_by_expert(x: Array, rows: Array, starts: Array, sorted_x: Array) -> None:
    """Expert e gets the rows of `sorted_x` from starts[e] up to starts[e + 1].

    `rows` comes as each token's experts, and ends as their rows.
    """
    tokens, active = rows.shape
    for token in range(tokens):
        for rank in range(active):
            starts[rows[token, rank]] += 1
    # Counts become ends, and each end steps back to its start as the rows are placed.
    for expert in range(len(starts) - 1):
        starts[expert + 1] += starts[expert]
    for token in range(tokens):
        for rank in range(active):
            expert = rows[token, rank]
            starts[expert] -= 1
            rows[token, rank] = row = starts[expert]
            for i in range(x.shape[1]):
                sorted_x[row, i] = x[token, i]


@kernel(parallel=True)
def multiply_groups(
    x: Array, starts: Array, panels: Array, scales: Array | None, group: int, bias: Array, out: Array, threads: int
) -> None:
    for thread in prange(threads):
        _multiply_share(x, starts, panels, scales, group, bias, out, int64(thread), threads)


@allocating_helper
def _multiply_share(
    x: Array,
    starts: Array,
    panels: Array,
    scales: Array | None,
    group: int,
    bias: Array,
    out: Array,
    thread: int,
    threads: int,
) -> None:
    """Each thread takes an equal run of all the tiles, counted by expert and then by panel."""
    count, work = panels.shape[1], 0
    for expert in range(len(panels)):
        work += count * ((starts[expert + 1] - starts[expert] + TILE_ROWS - 1) // TILE_ROWS)
    low, high = work * thread // threads, work * (thread + 1) // threads
    for expert in range(len(panels)):
        top, bottom = starts[expert], starts[expert + 1]
        if top < bottom:
            tiles = (bottom - top + TILE_ROWS - 1) // TILE_ROWS
            first, end = max(0, low // tiles), min(count, high // tiles)
            own_scales = _entry(scales, expert)
            multiply_panels(x[top:bottom], panels[expert], own_scales, group, bias, out[top:bottom], first, end)
            low -= count * tiles
            high -= count * tiles


def _entry(array: Array | None, index: int) -> Array | None:
    return None if array is None else array[index]


@overload(_entry, strict=False)  # type: ignore[untyped-decorator]
def _choose_entry(array: Any, index: Any) -> Any:
    """By the array's type. Compiled as it stands, `_entry` would give a third type: an array that may be None."""
    return (lambda array, index: None) if array == types.none else (lambda array, index: array[index])


@kernel(parallel=False)
def combine(results: Array, rows: Array, shares: Array, out: Array) -> None:
    for token in range(len(rows)):
        for rank in range(rows.shape[1]):
            share, result = shares[token, rank], results[rows[token, rank]]
            for i in range(out.shape[1]):
                out[token, i] += share * result[i]
