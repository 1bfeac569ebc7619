"""How the threads of a kernel share work: each takes the next piece when it is free.

A slow or absent thread simply takes fewer, so one parallel region can run many stages, on any number of threads.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from baton.kernels.cpu.jit import allocating_helper, helper
from baton.kernels.cpu.simd.emit import I32, I64, Emitter, instruction
from baton.kernels.cpu.target import IS_X86, Array

_TAKEN, _DONE = 0, 1
# Two cache lines, so that no stage's counts share one with another's.
_TALLY_WORDS = 16
# Some tens of microseconds. After that, the thread that is waited for may be in need of this core.
_SPINS = 2000
_ROWS_PER_PIECE = 16
# Rows that go through the panels together must stay in the L2 cache.
_GROUP_BYTES, _LEAST_GROUP_ROWS = 400_000, 64


@allocating_helper
def make_tallies(stages: int) -> Array:
    return np.zeros((stages, _TALLY_WORDS), np.int64)


@helper
def claim(tally: Array, count: int) -> Iterator[int]:
    """Pieces that no other thread gets. It ends when all are done, by whichever thread."""
    while True:
        piece = _increment(tally, (_TAKEN,))
        if piece >= count:
            break
        yield piece
        _increment(tally, (_DONE,))
    spins = 0
    while _read(tally, (_DONE,)) < count:
        spins += 1
        _pause()
        if spins > _SPINS:
            _yield_core()


@helper
def count_row_pieces(rows: int, threads: int) -> int:
    """For a stage that does little to each row."""
    return max(min(rows, threads), rows // _ROWS_PER_PIECE)


@helper
def piece_start(piece: int, rounds: int, threads: int, count: int) -> int:
    """Each round takes half of what is left of `count`, and the last round all."""
    whole, last = threads << rounds, rounds - 1
    done = min(piece // threads, last)
    size = 1 << (rounds - min(done + 1, last))
    return count * (whole - (whole >> done) + (piece - done * threads) * size) // whole


@helper
def runs_of(low: int, high: int, panels: int, tiles: int, rows: int, size: int) -> Iterator[tuple[int, int, int]]:
    """A product's work is each tile times each panel, counted by group of tiles, then by panel and then by tile.

    For the work from `low` up to `high`, this yields a panel and a range of tiles. A tile has those rows and that size.
    """
    groups = 1 + tiles // max(_LEAST_GROUP_ROWS // rows, _GROUP_BYTES // size)
    for group in range(groups):
        top, bottom = tiles * group // groups, tiles * (group + 1) // groups
        first, end = max(0, low - top * panels), min(high - top * panels, (bottom - top) * panels)
        while first < end:
            panel, tile = divmod(first, bottom - top)
            count = min(bottom - top - tile, end - first)
            yield panel, top + tile, top + tile + count
            first += count


@instruction(types.int64)
def _increment(emit: Emitter) -> Any:
    return emit.ir.atomic_rmw("add", emit.pointer(0, 1), I64(1), "acq_rel")


@instruction(types.int64)
def _read(emit: Emitter) -> Any:
    return emit.ir.load_atomic(emit.pointer(0, 1), "acquire", 8)


@instruction(types.void)
def _pause(emit: Emitter) -> None:
    """Leave the core's units to its other hardware thread."""
    if IS_X86:
        emit.call("llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _yield_core(emit: Emitter) -> None:
    emit.call("sched_yield", I32)
