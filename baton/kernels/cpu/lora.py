"""LoRA: a pass after a product, which adds each row's adapter and then applies any gate.

The adapters' matrices are read where they lie, since their values change between steps.
"""

from typing import Any

import numpy as np
from numba import int64, prange

from baton.kernels.cpu.activations import gelu_of, silu_of
from baton.kernels.cpu.arrays import as_array, round_up
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.linear import PackedLinear
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import (
    Tile,
    add_outer,
    add_products,
    empty_floats,
    load,
    load_one,
    prefetch_soon,
    store,
    tile_maker,
    total,
)
from baton.kernels.cpu.target import STREAM_AHEAD, TILE_ROWS, WIDTH, Array
from baton.kernels.interface import Activation, Lora

Adapters = tuple[Any, ...]
"""The fields of a `Lora`, and then the gate's index in _GATES."""

_GATES = None, "silu", "gelu"
_SILU = _GATES.index("silu")
# A piece is a run of at most this many rows with one adapter.
_ROWS = 4

tile_of_1, full_tile, tile_of_ranks = map(tile_maker, (1, _ROWS, TILE_ROWS))


class LoraLinear:
    def __init__(self, base: PackedLinear, lora: Lora, gate: Activation | None, threads: int) -> None:
        """With a gate, `base` gives a vector of gates and then its vector of ups, by turns."""
        self.base, self._threads = base, threads
        if not (lora.a.is_contiguous() and lora.b.is_contiguous()):
            raise ValueError("LoRA matrices must be contiguous, or later changes to them would not be seen")
        matrices = as_array(lora.a), as_array(lora.b), lora.ranks.numpy()
        self.adapters: Adapters = *matrices, np.array(lora.ends), lora.token_slots.numpy(), _GATES.index(gate)
        self._gated, self._width = bool(gate), lora.ends[-1] // (2 if gate else 1)
        self.is_padded = bool(self._width % WIDTH)

    def __call__(self, x: Array) -> Array:
        out = product = self.base.padded(x)
        if self._gated:
            out = np.empty((len(x), round_up(self._width, WIDTH)), np.float32)
        adapt(self.adapters, np.ascontiguousarray(x), product, out, self._threads)
        return np.ascontiguousarray(out[:, : self._width])


@kernel(parallel=True)
def adapt(adapters: Adapters, x: Array, product: Array, out: Array, threads: int) -> None:
    tally = make_tallies(1)[0]
    for _ in prange(threads):
        adapt_pieces(adapters, x, product, out, tally)


@allocating_helper
def adapt_pieces(adapters: Adapters, x: Array, product: Array, out: Array, tally: Array) -> None:
    """With no gate, `out` is `product`."""
    b, slots, gate = adapters[1], adapters[4][: len(x)], adapters[5]
    if gate or _has_adapter(slots):
        low, update = empty_floats(_ROWS, b.shape[1]), empty_floats(_ROWS, (b.shape[2] // WIDTH + 2) * WIDTH)
        _adapt_runs(adapters, slots, x, low, update, product, out, tally)


@helper
def _has_adapter(slots: Array) -> bool:
    highest = -1
    for row in range(len(slots)):
        highest = max(highest, slots[row])
    return highest >= 0


@helper
def _adapt_runs(
    adapters: Adapters, slots: Array, x: Array, low: Array, update: Array, product: Array, out: Array, tally: Array
) -> None:
    a, b, ranks, ends, _, gate = adapters
    count = row = first = passed = int64(0)
    while row < len(slots):
        count, row = count + 1, _run_end(slots, row)
    for piece in claim(tally, count):
        while passed < piece:
            passed, first = passed + 1, _run_end(slots, first)
        end, slot = _run_end(slots, first), slots[first]
        for part in range(len(ends) if slot >= 0 else 0):
            rank, start = ranks[slot, part], ends[part - 1] if part else 0
            _shrink(x[first:end], a[slot, part][:rank], low)
            if end - first > 1:
                _expand(full_tile(0), low[: end - first], b[slot][:rank], update, start, ends[part])
            else:
                _expand(tile_of_1(0), low[:1], b[slot][:rank], update, start, ends[part])
        for row in range(first, end):
            if gate:
                _gate(product[row], update[row - first], slot >= 0, b.shape[2] // 2, gate, out[row])
            elif slot >= 0:
                for i in range(0, product.shape[1], WIDTH):
                    store(product, (row, i), load(product, (row, i)) + load(update, (row - first, i)))


@helper
def _run_end(slots: Array, first: int) -> int:
    end = first + 1
    while end < min(first + _ROWS, len(slots)) and slots[end] == slots[first]:
        end += 1
    return end


@helper
def _shrink(x: Array, a: Array, low: Array) -> None:
    """low = x @ a.T. A lone row takes several ranks at once, so that memory is read in as many streams."""
    whole, apart = a.shape[1] // WIDTH * WIDTH, (len(a) + TILE_ROWS - 1) // TILE_ROWS
    for rank in range(apart if len(x) == 1 else 0):
        by_rank = tile_of_ranks(0)
        for i in range(0, whole, WIDTH):
            for r in range(TILE_ROWS):
                prefetch_soon(a, (rank + r * apart, i), STREAM_AHEAD)
            by_rank = add_products(by_rank, a, rank, apart, i, load(x, (0, i)))
        for r in range(TILE_ROWS):
            low[0, min(rank + r * apart, len(a) - 1)] = total(by_rank[r])
    for rank in range(len(a) if len(x) > 1 else 0):
        by_row = full_tile(0)
        for i in range(0, whole, WIDTH):
            by_row = add_products(by_row, x, 0, 1, i, load(a, (rank, i)))
        for row in range(_ROWS):
            low[row, rank] = total(by_row[row])
    for i in range(whole, a.shape[1]):
        for row in range(len(x)):
            for rank in range(len(a)):
                low[row, rank] += load_one(a, (rank, i)) * load_one(x, (row, i))


@helper
def _expand(zeros: Tile, low: Array, b: Array, update: Array, start: int, end: int) -> None:
    """update = low @ b, in the columns from `start` up to `end`."""
    whole = end - (end - start) % WIDTH
    for column in range(start, whole, WIDTH):
        sums = zeros
        for rank in range(len(b)):
            prefetch_soon(b, (rank, column), STREAM_AHEAD)
            sums = add_outer(sums, low, 0, rank, load(b, (rank, column)))
        for row in range(len(sums)):
            store(update, (row, column), sums[row])
    for column in range(whole, end):
        for row in range(len(low)):
            update[row, column] = 0
            for rank in range(len(b)):
                update[row, column] += low[row, rank] * load_one(b, (rank, column))


@helper
def _gate(product: Array, update: Array, is_adapted: bool, half: int, gate: int, out: Array) -> None:
    for i in range(0, len(out), WIDTH):
        gates, ups = load(product, (2 * i,)), load(product, (2 * i + WIDTH,))
        if is_adapted:
            gates, ups = gates + load(update, (i,)), ups + load(update, (half + i,))
        store(out, (i,), ups * (silu_of(gates) if gate == _SILU else gelu_of(gates)))
