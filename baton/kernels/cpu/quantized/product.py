"""Shares a quantized product out among threads. A dense matrix is a stack of one expert."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, prange, types
from numba.core import cgutils

from baton.kernels.cpu.activations import silu_of
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.pieces import claim, make_tallies, piece_start
from baton.kernels.cpu.quantized.layout import PANEL, ROWS
from baton.kernels.cpu.simd import empty_floats, store
from baton.kernels.cpu.simd.emit import F32, FLOATS, I64, VECTOR, Emitter, instruction
from baton.kernels.cpu.target import WIDTH, Array

# A plan is an array of: the groups, the blocks in each, a record's bytes, the cache lines of a panel's codes, whether
# a panel is gates for SiLU and then their ups, and the addresses that `compile_layout` gives.
_GROUPS, _BLOCKS, _RECORD_BYTES, _LINES, _IS_GATED, _ENCODE = range(6)

# The records of rows that go through all of a thread's panels together must stay in its L2 cache.
_GROUP_BYTES, _LEAST_GROUP = 400_000, 16
_PREFETCH_BYTES = 4096
_ROUNDS, _LEAST_ROWS_FOR_ROUNDS = 5, 24


@kernel(parallel=True)
def multiply(x: Array, starts: Array, panels: Array, plan: Array, out: Array, threads: int) -> None:
    """Expert e has the rows from starts[e] up to starts[e + 1]. `panels` is [expert, panel, bytes]."""
    tallies, records = make_tallies(2), empty_floats(count_tiles(starts), tile_bytes(plan) // 4)
    for _ in prange(threads):
        multiply_pieces(x, starts, panels, plan, records, out, threads, tallies)


@allocating_helper
def make_scratch(rows: int, size: int) -> tuple[Array, Array]:
    """The starts and the records for dense matrices, whose tiles have at most this size."""
    starts = np.empty(2, np.int64)
    starts[0], starts[1] = 0, rows
    return starts, empty_floats((rows + ROWS - 1) // ROWS, size // 4)


@helper
def tile_bytes(plan: Array) -> int:
    return int(plan[_GROUPS] * plan[_BLOCKS] * ROWS * plan[_RECORD_BYTES])


@helper
def count_tiles(starts: Array) -> int:
    tiles = int64(0)
    for expert in range(len(starts) - 1):
        tiles += _tiles_of(starts, expert)
    return int(tiles)


@helper
def _tiles_of(starts: Array, expert: int) -> int:
    return int((starts[expert + 1] - starts[expert] + ROWS - 1) // ROWS)


@allocating_helper
def multiply_pieces(
    x: Array, starts: Array, panels: Array, plan: Array, records: Array, out: Array, threads: int, tallies: Array
) -> None:
    """Unlike a plain helper it is not inlined, so a layer's products share one copy of the code."""
    _encode(x, starts, plan, _address(records), tallies[0])
    _multiply_runs(starts, panels, plan, _address(records), out, threads, tallies[1])


@helper
def _encode(x: Array, starts: Array, plan: Array, records: int, tally: Array) -> None:
    expert = passed = int64(0)
    for tile in claim(tally, count_tiles(starts)):
        while tile >= passed + _tiles_of(starts, expert):
            expert, passed = expert + 1, passed + _tiles_of(starts, expert)
        top = starts[expert] + (tile - passed) * ROWS
        for r in range(min(ROWS, starts[expert + 1] - top)):
            first = records + tile * tile_bytes(plan) + r * plan[_RECORD_BYTES]
            _call(plan[_ENCODE], _address(x) + (top + r) * x.strides[0], plan[_GROUPS] * plan[_BLOCKS], first)


@helper
def _multiply_runs(
    starts: Array, panels: Array, plan: Array, records: int, out: Array, threads: int, tally: Array
) -> None:
    """A piece is a run of all the tiles, counted by expert and then by panel."""
    count, rounds = panels.shape[1], _ROUNDS if len(out) >= _LEAST_ROWS_FOR_ROUNDS else 1
    work = count * count_tiles(starts)
    for piece in claim(tally, rounds * threads):
        low, high = piece_start(piece, rounds, threads, work), piece_start(piece + 1, rounds, threads, work)
        own = records
        for expert in range(len(panels)):
            top, bottom = starts[expert], starts[expert + 1]
            if top < bottom:
                tiles = _tiles_of(starts, expert)
                first, end = max(0, low // tiles), min(count, high // tiles)
                _multiply_panels(own, panels[expert], plan, out[top:bottom], first, end)
                own, low, high = own + tiles * tile_bytes(plan), low - count * tiles, high - count * tiles


@helper
def _multiply_panels(records: int, panels: Array, plan: Array, out: Array, first: int, end: int) -> None:
    all_tiles, size, run, sums = (len(out) + ROWS - 1) // ROWS, tile_bytes(plan), panels.shape[1], _stack_tile()
    groups = 1 + all_tiles // max(_LEAST_GROUP, _GROUP_BYTES // size)
    for index in range(groups):
        top = all_tiles * index // groups
        tiles = all_tiles * (index + 1) // groups - top
        # Several tiles each fetch their share of what lies ahead, so that memory is read all the while.
        share = run // tiles
        stride, distance = (share + plan[_LINES] - 1) // plan[_LINES], run if tiles > 1 else _PREFETCH_BYTES
        for panel in range(first, end):
            start = _address(panels) + panel * run
            for tile in range(tiles):
                row, own = (top + tile) * ROWS, records + (top + tile) * size
                rows, ahead = min(ROWS, len(out) - row), start + distance + tile * share
                _call(plan[_ENCODE + rows], own, start, plan[_GROUPS], plan[_BLOCKS], sums, ahead, stride)
                for r in range(rows):
                    low, high = _vector_at(sums + 4 * PANEL * r), _vector_at(sums + 4 * (PANEL * r + WIDTH))
                    if plan[_IS_GATED]:
                        store(out, (row + r, panel * WIDTH), high * silu_of(low))
                    else:
                        store(out, (row + r, panel * PANEL), low)
                        if panel * PANEL + WIDTH < out.shape[1]:
                            store(out, (row + r, panel * PANEL + WIDTH), high)


@instruction(types.int64)
def _address(emit: Emitter) -> Any:
    return emit.ir.ptrtoint(emit.array(0).data, I64)


@instruction(types.int64)
def _stack_tile(emit: Emitter) -> Any:
    """The address of room for one on the stack."""
    room = cgutils.alloca_once(emit.ir, ir.ArrayType(F32, ROWS * PANEL))
    room.align = CACHE_LINE
    return emit.ir.ptrtoint(room, I64)


@instruction(VECTOR)
def _vector_at(emit: Emitter) -> Any:
    return emit.ir.load(emit.ir.inttoptr(emit.values[0], FLOATS.as_pointer()), align=4)


@instruction(types.void)
def _call(emit: Emitter) -> None:
    """_call(address, *integers)"""
    address, *arguments = (emit.scalar(index, types.int64) for index in range(len(emit.kinds)))
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    emit.ir.call(emit.ir.inttoptr(address, kind.as_pointer()), arguments)
