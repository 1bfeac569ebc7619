"""Linear layers over packed weights.

Weights keep their checkpoint's type and are widened as they are read, or go to dot instructions. Sums are float32.
"""

from collections.abc import Callable

import numpy as np
from numba import prange
from torch import Tensor

from baton.kernels.cpu.activations import silu_of
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.packing import Packed, Sizes
from baton.kernels.cpu.pieces import claim, make_tallies, piece_start, runs_of
from baton.kernels.cpu.quantized import PackedCodes
from baton.kernels.cpu.simd import (
    Tile,
    Vector,
    add_outer,
    empty_operand,
    filled,
    is_float32,
    load,
    load_one,
    prefetch,
    prefetch_soon,
    prefetch_vector,
    splat,
    store,
    store_rounded,
    terms_of,
    tile_maker,
)
from baton.kernels.cpu.target import (
    BFLOAT16_BITS,
    BFLOAT16_PAIRS,
    BFLOAT16_TERMS,
    HAS_AVX512,
    STREAM_AHEAD,
    STREAMS,
    TILE_ROWS,
    WIDTH,
    Array,
)

# Each thread takes a piece in each round. Small ones at the end even out the threads, but a piece begins on weights
# that nothing has prefetched, so a product that is bound by memory has one round.
_ROUNDS, _LEAST_ROWS_FOR_ROUNDS = 5, 48
# Two tiles of this height take 24 of AVX-512's registers.
_PAIRED_ROWS = 6

tile_of_1, tile_of_2, tile_of_4, full_tile, paired_tile = map(tile_maker, (1, 2, 4, TILE_ROWS, _PAIRED_ROWS))


class PackedLinear:
    def __init__(self, packed: Packed | PackedCodes, width: int, threads: int) -> None:
        self.packed, self.width, self._threads = packed, width, threads
        self.is_padded = bool(width % WIDTH)

    def __call__(self, x: Array, activate: Callable[[Array], None] | None = None) -> Array:
        out = self.padded(x)
        if activate:
            activate(out)
        return np.ascontiguousarray(out[:, : self.width]) if self.is_padded else out

    def padded(self, x: Array) -> Array:
        """The product in whole vectors."""
        if isinstance(self.packed, PackedCodes):
            return self.packed(x, np.array([0, len(x)]), self._threads)
        out = np.empty((len(x), len(self.packed.bias) * WIDTH), np.float32)
        multiply(as_operand(x, self.packed.panels), *self.packed, out, self._threads)
        return out


class PackedEmbedding(PackedLinear):
    """Rows are looked up in the panels, so that tied embeddings are held once."""

    def __init__(self, packed: Packed, width: int, threads: int) -> None:
        super().__init__(packed, width, threads)
        panels, columns, self._size = packed.panels, np.arange(WIDTH), packed.sizes[0]
        self._terms = 2 if panels.dtype == BFLOAT16_TERMS else 1
        self._places = columns * self._terms
        if panels.dtype == BFLOAT16_PAIRS:
            self._places = columns % (WIDTH // 2) * 2 + columns // (WIDTH // 2)
        self._elements = panels.view(BFLOAT16_BITS) if panels.dtype in (BFLOAT16_PAIRS, BFLOAT16_TERMS) else panels

    def lookup(self, token_ids: Tensor) -> Array:
        out = np.empty((token_ids.shape[0], self._size), np.float32)
        unpack_rows(token_ids.numpy(), self._elements, self._places, self._terms, out)
        return out


def as_operand(x: Array, panels: Array) -> Array:
    if panels.dtype != BFLOAT16_TERMS:
        return x
    round_rows(x, rounded := empty_operand(panels, *x.shape))
    return rounded


@kernel(parallel=False)
def round_rows(x: Array, out: Array) -> None:
    for row in range(len(x)):
        for i in range(x.shape[1]):
            store_rounded(out, (row, i), x[row, i])


@kernel(parallel=True)
def multiply(
    x: Array, panels: Array, scales: Array | None, sizes: Sizes, bias: Array, out: Array, threads: int
) -> None:
    tally = make_tallies(1)[0]
    for _ in prange(threads):
        multiply_pieces(x, panels, scales, sizes, bias, out, threads, tally)


@helper
def multiply_pieces(
    x: Array, panels: Array, scales: Array | None, sizes: Sizes, bias: Array, out: Array, threads: int, tally: Array
) -> None:
    rounds, work = _ROUNDS if len(x) >= _LEAST_ROWS_FOR_ROUNDS else 1, count_work(len(x), panels)
    for piece in claim(tally, rounds * threads):
        low, high = piece_start(piece, rounds, threads, work), piece_start(piece + 1, rounds, threads, work)
        multiply_panels(x, panels, scales, sizes, bias, out, low, high)


@helper
def count_work(rows: int, panels: Array) -> int:
    count, height = _divide(rows, panels)
    return int(count * ((rows + height - 1) // height))


@helper
def _divide(rows: int, panels: Array) -> tuple[int, int]:
    """How many panels or pairs of them there are, and a tile's rows."""
    if _is_paired(rows, panels):
        return (panels.shape[1] * panels.shape[2] + 1) // 2, _PAIRED_ROWS
    return panels.shape[1], TILE_ROWS


@helper
def _is_paired(rows: int, panels: Array) -> bool:
    """With nothing to widen, loads are the limit, and a squarer tile has fewer."""
    return bool(HAS_AVX512 and is_float32(panels) and rows > TILE_ROWS)


@helper
def multiply_panels(
    x: Array, panels: Array, scales: Array | None, sizes: Sizes, bias: Array, out: Array, low: int, high: int
) -> None:
    """That part of the work that `count_work` counts."""
    count, height = _divide(len(x), panels)
    for panel, first, end in runs_of(low, high, count, (len(x) + height - 1) // height, height, height * x.strides[0]):
        for offset in range(0, bias.strides[0], CACHE_LINE):
            prefetch(bias, (panel + 1, 0, 0, 0), offset)
        for tile in range(first, end):
            left, where = len(x) - tile * height, (tile * height, panel, tile - first)
            if _is_paired(len(x), panels):
                _multiply_pair(x, panels, sizes[0], bias, out, *where)
            elif left > 4:
                _multiply_tile(full_tile(0), x, panels, scales, sizes, bias, out, *where)
            elif left > 2:
                _multiply_tile(tile_of_4(0), x, panels, scales, sizes, bias, out, *where)
            elif left > 1:
                _multiply_tile(tile_of_2(0), x, panels, scales, sizes, bias, out, *where)
            else:
                _multiply_tile(tile_of_1(0), x, panels, scales, sizes, bias, out, *where)


@helper
def _multiply_tile(
    sums: Tile,
    x: Array,
    panels: Array,
    scales: Array | None,
    sizes: Sizes,
    bias: Array,
    out: Array,
    row: int,
    panel: int,
    tile: int,
) -> None:
    """A panel's first tile reads it from memory, and each of the next fetches one stream of the panel after it."""
    gates, terms = sums, terms_of(panels)
    inputs, group = sizes[0] // terms, sizes[1]
    steps = 0 if group % STREAMS and group < inputs else inputs // STREAMS  # those that have one scale throughout
    for part in range(panels.shape[2]):
        gates, sums = sums, filled(sums, load(bias, (panel, part, 0, 0)))
        for step in range(steps):
            if 0 < tile <= STREAMS:
                prefetch_vector(panels, (tile - 1, panel + 1, part, step, 0), 0)
            scale = _scale_of(scales, panel, part, step * STREAMS, group)
            for stream in range(STREAMS):
                at = stream, panel, part, step, 0
                prefetch_soon(panels, at, STREAM_AHEAD)
                sums = add_outer(
                    sums, x, row, (step * STREAMS + stream) * terms, _scaled(scales, load(panels, at), scale)
                )
        for k in range(steps * STREAMS, inputs):
            at, scale = (k % STREAMS, panel, part, k // STREAMS, 0), _scale_of(scales, panel, part, k, group)
            sums = add_outer(sums, x, row, k * terms, _scaled(scales, load(panels, at), scale))
    for r in range(len(sums)):
        if row + r < len(x):
            store(out, (row + r, panel * WIDTH), sums[r] * silu_of(gates[r]) if panels.shape[2] > 1 else sums[r])


@helper
def _scale_of(scales: Array | None, panel: int, part: int, k: int, group: int) -> Vector:
    if scales is None:  # settled when it is compiled
        return splat(1)
    return load(scales, (panel, part, np.uint32(k) // np.uint32(group), 0))


@helper
def _scaled(scales: Array | None, vector: Vector, scale: Vector) -> Vector:
    """A dot instruction's vector is not of floats, and so must not even be multiplied by 1."""
    return vector if scales is None else vector * scale


@helper
def _multiply_pair(
    x: Array, panels: Array, inputs: int, bias: Array, out: Array, row: int, pair: int, tile: int
) -> None:
    """A panel's two parts, or else two panels. The sums are those of `_multiply_tile`."""
    part = panels.shape[2] - 1
    first, second = (pair, pair) if part else (2 * pair, min(2 * pair + 1, panels.shape[1] - 1))
    left, right = paired_tile(load(bias, (first, 0, 0, 0))), paired_tile(load(bias, (second, part, 0, 0)))
    for step in range((inputs + STREAMS - 1) // STREAMS):
        if 0 < tile <= STREAMS:
            prefetch_vector(panels, (tile - 1, first, 0, step, 0), 2 * panels.strides[2])
            prefetch_vector(panels, (tile - 1, first, 0, step, 0), 3 * panels.strides[2])
        for stream in range(min(STREAMS, inputs - step * STREAMS)):
            k = step * STREAMS + stream
            left = add_outer(left, x, row, k, load(panels, (stream, first, 0, step, 0)))
            right = add_outer(right, x, row, k, load(panels, (stream, second, part, step, 0)))
    for r in range(_PAIRED_ROWS):
        if row + r >= len(x):
            break
        if part:
            store(out, (row + r, first * WIDTH), right[r] * silu_of(left[r]))
        else:
            store(out, (row + r, first * WIDTH), left[r])
            store(out, (row + r, second * WIDTH), right[r])


@kernel(parallel=False)
def unpack_rows(indices: Array, elements: Array, places: Array, terms: int, out: Array) -> None:
    """`places` has where each of a panel's columns begins in a step's elements."""
    for row, index in enumerate(indices):
        panel, place = index // WIDTH, places[index % WIDTH]
        for term in range(terms):
            for k in range(out.shape[1] // terms):
                out[row, k * terms + term] = load_one(elements, (k % STREAMS, panel, 0, k // STREAMS, place + term))
