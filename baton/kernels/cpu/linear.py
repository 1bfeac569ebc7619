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
from baton.kernels.cpu.packing import Packed
from baton.kernels.cpu.pieces import claim, make_tallies, piece_start
from baton.kernels.cpu.quantized import PackedCodes
from baton.kernels.cpu.simd import (
    Tile,
    add_outer,
    empty_operand,
    filled,
    load,
    prefetch,
    prefetch_vector,
    store,
    store_rounded,
    terms_of,
    tile_maker,
)
from baton.kernels.cpu.target import BFLOAT16_BITS, BFLOAT16_TERMS, PREFERS_STREAMS, TILE_ROWS, WIDTH, Array

# Rows that go through all of a thread's panels together must stay in its L2 cache.
_GROUP_BYTES, _LEAST_GROUP = 400_000, 8 * TILE_ROWS
_PREFETCH_BYTES = 4096
# Each thread takes a piece in each round. Small ones at the end even out the threads, but a piece begins on weights
# that nothing has prefetched, so a product that is bound by memory has one round.
_ROUNDS, _LEAST_ROWS_FOR_ROUNDS = 5, 48

tile_of_1, tile_of_2, tile_of_4, full_tile = map(tile_maker, (1, 2, 4, TILE_ROWS))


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
        out = np.empty((len(x), len(self.packed.panels) * WIDTH), np.float32)
        multiply(as_operand(x, self.packed.panels), *self.packed, out, self._threads)
        return out

    def lookup(self, token_ids: Tensor) -> Array:
        """Rows of the weight, so that tied embeddings are held once."""
        panels, indices = self.packed.panels, token_ids.numpy()
        if panels.dtype == BFLOAT16_TERMS:
            bits = panels[indices // WIDTH, 0, :, indices % WIDTH].view(BFLOAT16_BITS)
            rows: Array = (bits.astype(np.uint32) << 16).view(np.float32)
            return rows
        out = np.empty((len(indices), panels.shape[2]), np.float32)
        unpack_rows(indices, panels, out)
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
def multiply(x: Array, panels: Array, scales: Array | None, group: int, bias: Array, out: Array, threads: int) -> None:
    tally = make_tallies(1)[0]
    for _ in prange(threads):
        multiply_pieces(x, panels, scales, group, bias, out, threads, tally)


@helper
def multiply_pieces(
    x: Array, panels: Array, scales: Array | None, group: int, bias: Array, out: Array, threads: int, tally: Array
) -> None:
    rounds = _ROUNDS if len(x) >= _LEAST_ROWS_FOR_ROUNDS else 1
    for piece in claim(tally, rounds * threads):
        first = piece_start(piece, rounds, threads, len(panels))
        end = piece_start(piece + 1, rounds, threads, len(panels))
        multiply_panels(x, panels, scales, group, bias, out, first, end)


@helper
def multiply_panels(
    x: Array, panels: Array, scales: Array | None, group: int, bias: Array, out: Array, first: int, end: int
) -> None:
    if PREFERS_STREAMS and scales is None and len(x) == 1:
        _multiply_row(x, panels, bias, out, first, end)
        return
    all_tiles = (len(x) + TILE_ROWS - 1) // TILE_ROWS
    groups = 1 + len(x) // max(_LEAST_GROUP, _GROUP_BYTES // x.strides[0])
    for index in range(groups):
        top = all_tiles * index // groups
        tiles = all_tiles * (index + 1) // groups - top
        for panel in range(first, end):
            for offset in range(0, bias.strides[0], CACHE_LINE):
                prefetch(bias, (panel + 1, 0, 0, 0), offset)
            for tile in range(tiles):
                row = (top + tile) * TILE_ROWS
                left, where = len(x) - row, (row, panel, *_prefetch_plan(panels, tile, tiles))
                if left > 4:
                    _multiply_tile(full_tile(0), x, panels, scales, group, bias, out, *where)
                elif left > 2:
                    _multiply_tile(tile_of_4(0), x, panels, scales, group, bias, out, *where)
                elif left > 1:
                    _multiply_tile(tile_of_2(0), x, panels, scales, group, bias, out, *where)
                else:
                    _multiply_tile(tile_of_1(0), x, panels, scales, group, bias, out, *where)


@helper
def _multiply_row(x: Array, panels: Array, bias: Array, out: Array, first: int, end: int) -> None:
    """Four panels at a time, each a stream for the processor's own prefetcher. The sums are those of a tile."""
    quarter, zero = (end - first + 3) // 4, tile_of_1(0)
    for panel in range(first, first + quarter):
        at = panel, min(panel + quarter, end - 1), min(panel + 2 * quarter, end - 1), min(panel + 3 * quarter, end - 1)
        gates = sums = zero, zero, zero, zero
        for part in range(panels.shape[1]):
            a, b = tile_of_1(load(bias, (at[0], part, 0, 0))), tile_of_1(load(bias, (at[1], part, 0, 0)))
            c, d = tile_of_1(load(bias, (at[2], part, 0, 0))), tile_of_1(load(bias, (at[3], part, 0, 0)))
            for k in range(panels.shape[2]):
                column = k * terms_of(panels)
                a = add_outer(a, x, 0, column, load(panels, (at[0], part, k, 0)))
                b = add_outer(b, x, 0, column, load(panels, (at[1], part, k, 0)))
                c = add_outer(c, x, 0, column, load(panels, (at[2], part, k, 0)))
                d = add_outer(d, x, 0, column, load(panels, (at[3], part, k, 0)))
            gates, sums = sums, (a, b, c, d)
        for i in range(4):
            store(out, (0, at[i] * WIDTH), sums[i][0] * silu_of(gates[i][0]) if panels.shape[1] > 1 else sums[i][0])


@helper
def _prefetch_plan(panels: Array, tile: int, tiles: int) -> tuple[int, int]:
    """Where a tile starts to prefetch, in bytes from its panel's start, and how far it moves for each input.

    Several tiles each fetch their share of the next panel, so that memory is read all the while that they compute.
    """
    if tiles == 1:
        return _PREFETCH_BYTES, panels.strides[2]
    return panels.strides[0] + tile * panels.strides[0] // tiles, (panels.strides[2] + tiles - 1) // tiles


@helper
def _multiply_tile(
    sums: Tile,
    x: Array,
    panels: Array,
    scales: Array | None,
    group: int,
    bias: Array,
    out: Array,
    row: int,
    panel: int,
    ahead: int,
    stride: int,
) -> None:
    gates = sums
    for part in range(panels.shape[1]):
        gates, sums = sums, filled(sums, load(bias, (panel, part, 0, 0)))
        if scales is None:  # settled when it is compiled
            for k in range(panels.shape[2]):
                prefetch_vector(panels, (panel, 0, 0, 0), ahead + k * stride)
                sums = add_outer(sums, x, row, k * terms_of(panels), load(panels, (panel, part, k, 0)))
        else:
            for index in range(scales.shape[2]):
                scale = load(scales, (panel, part, index, 0))
                for k in range(index * group, min((index + 1) * group, panels.shape[2])):
                    prefetch(panels, (panel, 0, 0, 0), ahead + k * stride)
                    sums = add_outer(sums, x, row, k, load(panels, (panel, part, k, 0)) * scale)
        ahead += panels.shape[2] * stride
    for r in range(len(sums)):
        if row + r < len(x):
            store(out, (row + r, panel * WIDTH), sums[r] * silu_of(gates[r]) if panels.shape[1] > 1 else sums[r])


@kernel(parallel=False)
def unpack_rows(indices: Array, panels: Array, out: Array) -> None:
    columns = np.empty(WIDTH, np.float32)
    for row, index in enumerate(indices):
        for k in range(out.shape[1]):
            store(columns, (0,), load(panels, (index // WIDTH, 0, k, 0)))
            out[row, k] = columns[index % WIDTH]
