"""What the attention and the indexer share: a token's context as a list of slots, and its heads' scores over them.

Each token has a list of its own, so nothing is masked, and a selection costs only what it selects. The heads share
every key, which pays for transposing it as it is read.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import helper
from baton.kernels.cpu.simd import add_outer, load, prefetch, store, tile_maker
from baton.kernels.cpu.simd.emit import F32, I64, Emitter, instruction
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array

Tokens = tuple[Array, Array, Array, Array]
"""Each token's position and its slot, every table, and where each token's table starts."""
Selected = tuple[Array, Array]
"""Each token's positions in rising order, and how many it has."""

# How many slots are scored at a time. Their latents stay in the L2 cache until they are mixed.
SPAN = 256
# A register's floats.
_SQUARE = WIDTH // 2

full_tile = tile_maker(TILE_ROWS)


@helper
def rotate(row: Array, angles: Array) -> None:
    """Its first elements, in place."""
    keep_loops_rolled()
    half = len(angles) // 2
    for i in range(half):
        low, high, cos, sin = row[i], row[half + i], angles[i], angles[half + i]
        row[i], row[half + i] = low * cos - high * sin, high * cos + low * sin


@helper
def find_slots(table: Array, selected: Array, oldest: int, start: int, count: int, slots: Array) -> None:
    """Of a context of `count`, from its entry `start` on, and past its end the last one again, for whole vectors.

    The context is the `selected` positions, or without any, those from `oldest` on.
    """
    keep_loops_rolled()
    for i in range(min(len(slots), count - start + 2 * WIDTH)):
        entry = min(start + i, count - 1)
        position = selected[entry] if len(selected) else oldest + entry
        slots[i] = table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


@helper
def score(queries: Array, pool: Array, slots: Array, count: int, keys: Array, scores: Array) -> None:
    """`keys` is scratch of [width, WIDTH]. `slots` goes on for a vector past the last one scored, to be prefetched."""
    keep_loops_rolled()
    width = queries.shape[1]
    for start in range(0, count, WIDTH):
        for lane in range(0, WIDTH, _SQUARE):
            for column in range(0, width, _SQUARE):
                _transpose(pool, slots[start + lane :], column, keys, (column, lane))
        for row in range(0, len(queries), TILE_ROWS):
            sums, ahead = full_tile(0), row // TILE_ROWS % 2 * CACHE_LINE
            for i in range(width):
                # Fetches of the next keys are spread over the arithmetic, so that neither waits for the other.
                prefetch(pool, (slots[start + WIDTH + i % WIDTH], i // WIDTH * WIDTH), ahead)
                sums = add_outer(sums, queries, row, i, load(keys, (i, 0)))
            for r in range(TILE_ROWS):
                store(scores, (row + r, start), sums[r])


@instruction(types.void)
def _transpose(emit: Emitter) -> None:
    """_transpose(pool, slots, column, target, index): a square of those rows, widened, into rows of WIDTH."""
    code, column, slots, target = emit.ir, emit.scalar(2, types.intp), emit.array(1).data, emit.pointer(3, 4)

    def row(i: int) -> Any:
        index = [code.load(code.gep(slots, [I64(i)])), column]
        return emit.widen_at(
            0, cgutils.get_item_pointer(emit.context, code, emit.kinds[0], emit.array(0), index), _SQUARE
        )

    for i, vector in enumerate(emit.transposed([row(i) for i in range(_SQUARE)])):
        pointer = code.bitcast(code.gep(target, [I64(i * WIDTH)]), ir.VectorType(F32, _SQUARE).as_pointer())
        code.store(vector, pointer, align=4)
