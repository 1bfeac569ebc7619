"""Shares a quantized product out among threads. A dense matrix is a stack of one expert."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, prange, types
from numba.core import cgutils

from baton.kernels.cpu.activations import silu_of
from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.pieces import claim, make_tallies, piece_start, runs_of
from baton.kernels.cpu.quantized.layout import PANEL, ROWS
from baton.kernels.cpu.simd import empty_floats, store
from baton.kernels.cpu.simd.emit import F32, FLOATS, I64, VECTOR, Emitter, instruction
from baton.kernels.cpu.target import WIDTH, Array

# A plan is an array of: the groups, the blocks in each, a record's bytes, the fields of `Extents`, whether a panel is
# gates for SiLU and then their ups, and the addresses that `compile_layout` gives.
_GROUPS, _BLOCKS, _RECORD_BYTES, _PANELS, _STREAM, _RUN, _HEADERS, _HEADER, _IS_GATED, _ENCODE = range(10)

# The sums of the tiles of one call must stay in the L1 cache.
_MOST_TILES = 16
_ROUNDS, _LEAST_ROWS_FOR_ROUNDS = 5, 24


@kernel(parallel=True)
def multiply(x: Array, starts: Array, panels: Array, plan: Array, out: Array, threads: int) -> None:
    """Expert e has the rows from starts[e] up to starts[e + 1]. `panels` is [expert, bytes]."""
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
        own, stride = records + passed * tile_bytes(plan), _tiles_of(starts, expert) * ROWS * plan[_RECORD_BYTES]
        for row in range(top, min(top + ROWS, starts[expert + 1])):
            first = own + (row - starts[expert]) * plan[_RECORD_BYTES]
            _call(plan[_ENCODE], _address(x) + row * x.strides[0], plan[_GROUPS] * plan[_BLOCKS], first, stride)


@helper
def _multiply_runs(
    starts: Array, panels: Array, plan: Array, records: int, out: Array, threads: int, tally: Array
) -> None:
    """A piece is a run of all the tiles, counted by expert and then as `runs_of` counts."""
    count, rounds = plan[_PANELS], _ROUNDS if len(out) >= _LEAST_ROWS_FOR_ROUNDS else 1
    work = count * count_tiles(starts)
    for piece in claim(tally, rounds * threads):
        low, high = piece_start(piece, rounds, threads, work), piece_start(piece + 1, rounds, threads, work)
        own = records
        for expert in range(len(panels)):
            top, bottom = starts[expert], starts[expert + 1]
            if top < bottom:
                tiles = _tiles_of(starts, expert)
                _multiply_run(own, _address(panels[expert]), plan, out[top:bottom], low, high)
                own, low, high = own + tiles * tile_bytes(plan), low - count * tiles, high - count * tiles


@helper
def _multiply_run(records: int, matrix: int, plan: Array, out: Array, low: int, high: int) -> None:
    all_tiles, sums = (len(out) + ROWS - 1) // ROWS, _stack_tiles()
    step, groups, blocks = ROWS * plan[_RECORD_BYTES], plan[_GROUPS], plan[_BLOCKS]
    for panel, first, end in runs_of(low, high, plan[_PANELS], all_tiles, ROWS, tile_bytes(plan)):
        codes, header = matrix + panel * plan[_RUN], matrix + plan[_HEADERS] + panel * plan[_HEADER]
        for tile in range(first, end, _MOST_TILES):
            tiles = min(_MOST_TILES, end - tile)
            own = out[tile * ROWS : (tile + tiles) * ROWS]
            function, inputs = plan[_ENCODE + len(own) - (tiles - 1) * ROWS], records + tile * step
            _call(function, inputs, all_tiles * step, codes, plan[_STREAM], header, groups, blocks, tiles, sums)
            _store_sums(sums, plan[_IS_GATED], panel, own)


@helper
def _store_sums(sums: int, is_gated: int, panel: int, out: Array) -> None:
    for row in range(len(out)):
        low, high = _vector_at(sums + 4 * PANEL * row), _vector_at(sums + 4 * (PANEL * row + WIDTH))
        if is_gated:
            store(out, (row, panel * WIDTH), high * silu_of(low))
        else:
            store(out, (row, panel * PANEL), low)
            if panel * PANEL + WIDTH < out.shape[1]:
                store(out, (row, panel * PANEL + WIDTH), high)


@instruction(types.int64)
def _address(emit: Emitter) -> Any:
    return emit.ir.ptrtoint(emit.array(0).data, I64)


@instruction(types.int64)
def _stack_tiles(emit: Emitter) -> Any:
    """The address of room for their sums on the stack."""
    room = cgutils.alloca_once(emit.ir, ir.ArrayType(F32, _MOST_TILES * ROWS * PANEL))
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
