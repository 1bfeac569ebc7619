"""The machine code of a layout: one function that turns a row into records, and some that multiply tiles by a panel.

A block's integer sum starts at the bits of _MAGIC, less what the weights' middle will add to it. So it ends as the
bits of the float _MAGIC + sum, which one FMA both converts and scales. Float sums stay in the L1 cache, and leave the
registers to the integer ones.
"""

import functools
from itertools import product

import torch
from llvmlite import ir

from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.quantized.builder import I8, Builder, Value, compile_functions, like
from baton.kernels.cpu.quantized.dots import Dots, signed_byte, unsigned_byte
from baton.kernels.cpu.quantized.layout import OFFSET, PANEL, ROWS, SCALE, START_HIGH, START_LOW, TERMS, TOTAL, Layout
from baton.kernels.cpu.simd.emit import F32, I16, I32, I64
from baton.kernels.cpu.target import STREAM_AHEAD, WIDTH
from baton.kernels.weight import MIDDLE_CODES

Registers = dict[int, Value]

_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000
# The bits of 2 ** -80. A block of zeros gets this peak, whose scale has an inverse and makes no denormals.
_LEAST_PEAK = (127 - 80) << 23


@functools.cache
def compile_layout(layout: Layout, dots: Dots) -> list[int]:
    return compile_functions(write_module(layout, dots))


def write_module(layout: Layout, dots: Dots) -> ir.Module:
    """It has `encode`, and then a product for each count of rows in the last tile."""
    module = ir.Module()
    _write_encode(Builder(module, "encode", 4), layout, dots)
    for rows in range(1, ROWS + 1):
        _Product(Builder(module, f"multiply_{rows}", 9), layout, dots, rows).write()
    return module


def _write_encode(code: Builder, layout: Layout, dots: Dots) -> None:
    """encode(row of float32, blocks, its first record, the bytes from one to the next)"""
    row, blocks, first, stride = code.function.args
    with code.loop(blocks, row, first) as carried:
        source, record = carried
        x = code.read(source, 0, ir.VectorType(F32, layout.block))
        if layout.integers:
            _round_block(code, layout, dots, x, record)
        else:
            code.write(record, 0, x)
        carried[:] = code.offset(source, 4 * layout.block), code.add(record, stride)
    code.ret_void()


def _round_block(code: Builder, layout: Layout, dots: Dots, x: Value, record: Value) -> None:
    count, bits = layout.block, code.bitcast(x, ir.VectorType(I32, layout.block))
    # As integers, so that a NaN is the largest and spoils the result.
    peak = code.intrinsic(f"vector.reduce.umax.v{count}i32", I32, code.and_(bits, like(bits, 0x7FFFFFFF)))
    peak = code.bitcast(code.intrinsic("umax.i32", I32, peak, I32(_LEAST_PEAK)), F32)
    # Without its last two bits, the scale times _MAGIC is exact.
    scale = code.bitcast(code.and_(code.bitcast(code.fmul(peak, F32(1 / 127)), I32), I32(~3)), F32)
    rounded = code.multiply_add(x, code.splat(code.fdiv(F32(127), peak), count), like(x, _MAGIC))
    numbers = code.sub(code.bitcast(rounded, bits.type), like(bits, _MAGIC_BITS))
    code.write(record, 0, code.trunc(numbers, ir.VectorType(I8, count)))
    total = code.intrinsic(f"vector.reduce.add.v{count}i32", I32, numbers)
    words = {SCALE: scale, OFFSET: code.fmul(scale, F32(-_MAGIC))}
    for field, high in ((START_LOW, False), (START_HIGH, True)):
        words[field] = code.sub(I32(_MAGIC_BITS), code.mul(total, I32(dots.coding(layout.kind, high).middle)))
    if layout.has_zeros:
        words[TOTAL] = code.fmul(code.sitofp(total, F32), scale)
    for field, word in words.items():
        code.write(record, count + 4 * field, word)


class _Product:
    """multiply(records, their stride, codes, their stride, header, groups, blocks in each, tiles, out)

    The last of the tiles has `rows` rows, and `out` is [all their rows, PANEL]. Each block goes through all the tiles,
    so that its codes stay in the L1 cache and memory is read at an even pace.

    Registers are found by their first column.
    """

    def __init__(self, code: Builder, layout: Layout, dots: Dots, rows: int) -> None:
        self._code, self._layout, self._dots, self._last_rows = code, layout, dots, rows
        self._columns = range(0, PANEL, dots.lanes)
        # Narrower registers hold the sums of only one vector at a time.
        width = PANEL if dots.lanes == 16 else WIDTH
        self._passes = [range(first, first + width, dots.lanes) for first in range(0, PANEL, width)]
        self._codings = {column: dots.coding(layout.kind, _is_high(column)) for column in self._columns}
        self._floats, self._words = ir.VectorType(F32, dots.lanes), ir.VectorType(I32, dots.lanes)

    def write(self) -> None:
        code, layout = self._code, self._layout
        records, stride, codes, stream, header, groups, blocks, tiles, out = code.function.args
        biases, header = self._take(header, F32)
        with code.loop(code.mul(tiles, I64(ROWS)), out) as carried:
            self._out = carried[0]
            for column in self._columns:
                self._set_sum(0, column, biases[column])
            carried[0] = code.offset(self._out, 4 * PANEL)
        row_scales, header = self._take(header, F32) if layout.has_row_scales else ({}, header)
        with code.loop(groups, records, codes, header) as outer:
            records, codes, header = outer
            code.prefetch(header, STREAM_AHEAD)
            code.prefetch(header, STREAM_AHEAD + CACHE_LINE)
            self._scales, header = self._take_scales(header, row_scales)
            self._shifts, header = self._take_shifts(header) if layout.has_zeros else ({}, header)
            with code.loop(blocks, records, codes) as inner:
                records, codes = inner
                self._streams = [code.add(codes, code.mul(stream, I64(index))) for index in range(layout.streams)]
                self._add_block(records, code.offset(tiles, -1), out)
                inner[:] = (
                    code.add(records, stride),
                    code.offset(codes, layout.block_lines // layout.streams * CACHE_LINE),
                )
            outer[:] = *inner, header
        code.ret_void()

    def _add_block(self, records: Value, whole_tiles: Value, out: Value) -> None:
        code, steps = self._code, (ROWS * self._layout.record_bytes, 4 * ROWS * PANEL)
        last = (
            code.add(start, code.mul(whole_tiles, I64(step))) for start, step in zip((records, out), steps, strict=True)
        )
        self._add_tile(*last, rows=self._last_rows, prefetches=True)
        with code.if_then(code.icmp_signed(">", whole_tiles, I64(0))), code.loop(whole_tiles, records, out) as carried:
            self._add_tile(*carried, rows=ROWS, prefetches=False)
            carried[:] = map(code.offset, carried, steps)

    def _add_tile(self, records: Value, out: Value, *, rows: int, prefetches: bool) -> None:
        self._out, self._rows, self._prefetches = out, range(rows), prefetches
        for columns in self._passes:
            (self._add_integers if self._layout.integers else self._add_floats)(records, columns)

    def _take(self, header: Value, element: ir.Type) -> tuple[Registers, Value]:
        """An element for each output, and the address after them."""
        size, kind = {F32: 4, I8: 1}.get(element, 2), ir.VectorType(element, self._dots.lanes)
        registers = {column: self._code.read(header, size * column, kind) for column in self._columns}
        return registers, self._code.offset(header, size * PANEL)

    def _take_scales(self, header: Value, row_scales: Registers) -> tuple[Registers, Value]:
        code, dtype = self._code, self._layout.scale_type
        scales, header = self._take(header, {torch.float32: F32, torch.float16: ir.HalfType()}.get(dtype, I16))
        for column, scale in scales.items():
            if dtype == torch.bfloat16:
                bits = code.zext(scale, self._words)
                wide = code.bitcast(code.shl(bits, like(bits, 16)), self._floats)
            else:
                wide = code.fpext(scale, self._floats)
            wide = code.fmul(wide, row_scales[column]) if row_scales else wide
            scales[column] = code.fmul(wide, like(wide, 1 / self._codings[column].gain))
        return scales, header

    def _take_shifts(self, header: Value) -> tuple[Registers, Value]:
        """What to add to a decoded byte, less its coding's middle, for a zero point that is not the middle code."""
        code, middle = self._code, MIDDLE_CODES[self._layout.kind]
        shifts, header = self._take(header, I8)
        for column, zeros in shifts.items():
            wide, gain = code.uitofp(zeros, self._floats), self._codings[column].gain
            shifts[column] = code.multiply_add(wide, like(wide, -gain), like(wide, gain * middle))
        return shifts, header

    def _weights(self, step: int, columns: range) -> Registers:
        code, size, kind = self._code, self._layout.step_bytes, self._layout.kind
        for line in range(0, size if self._prefetches and not columns.start else 0, CACHE_LINE):
            stream, offset = self._locate(step * size + line)
            code.prefetch(stream, offset + STREAM_AHEAD)
        places = {at: at if kind == "int8" else at // WIDTH * (WIDTH // 2) + at % (WIDTH // 2) for at in columns}
        words = {place: code.read(*self._locate(step * size + TERMS * place), self._words) for place in places.values()}
        return {at: self._dots.decode(code, kind, words[place], _is_high(at)) for at, place in places.items()}

    def _locate(self, byte: int) -> tuple[Value, int]:
        """The stream that has this byte of a block's codes, and its offset there."""
        turn, stream = divmod(byte // CACHE_LINE, len(self._streams))
        return self._streams[stream], turn * CACHE_LINE + byte % CACHE_LINE

    def _spread(self, records: Value, row: int, offset: int, kind: ir.Type) -> Value:
        word = self._code.read(records, row * self._layout.record_bytes + offset, kind)
        return self._code.splat(word, self._dots.lanes)

    def _add_integers(self, records: Value, columns: range) -> None:
        code, dots, kind, block = self._code, self._dots, self._layout.kind, self._layout.block

        def field(row: int, index: int, kind: ir.Type = F32) -> Value:
            return self._spread(records, row, block + 4 * index, kind)

        def starts(row: int) -> Registers:
            fields = {at: START_LOW if self._codings[at] == self._codings[0] else START_HIGH for at in columns}
            return {at: field(row, index, I32) for at, index in fields.items()}

        tile = [{at: dots.begin(kind, start) for at, start in starts(row).items()} for row in self._rows]
        for step in range(block // TERMS):
            weights = self._weights(step, columns)
            for row, sums in enumerate(tile):
                x = self._spread(records, row, step * TERMS, I32)
                for at in columns:
                    sums[at] = dots.settled(code, dots.add(code, kind, sums[at], weights[at], x))
        for row, sums in enumerate(tile):
            scale, offset = field(row, SCALE), field(row, OFFSET)
            total = field(row, TOTAL) if self._shifts else None
            for at, start in starts(row).items():
                dot = code.bitcast(dots.end(code, kind, sums[at], start), self._floats)
                if type(dots) is Dots:  # the processor may have no FMA
                    dot = code.fmul(code.fsub(dot, like(dot, _MAGIC)), scale)
                else:
                    dot = code.multiply_add(dot, scale, offset)
                dot = code.multiply_add(self._shifts[at], total, dot) if self._shifts else dot
                self._set_sum(row, at, code.multiply_add(dot, self._scales[at], self._get_sum(row, at)))

    def _add_floats(self, records: Value, columns: range) -> None:
        code, tile = self._code, [{at: self._get_sum(row, at) for at in columns} for row in self._rows]
        for step in range(self._layout.block // TERMS):
            words = self._weights(step, columns)
            for term in range(TERMS):
                weights = {at: self._dequantize(words[at], term, at) for at in columns}
                for row, sums in enumerate(tile):
                    x = self._spread(records, row, 4 * (step * TERMS + term), F32)
                    for at in columns:
                        sums[at] = self._dots.settled(code, code.multiply_add(x, weights[at], sums[at]))
        for row, at in product(self._rows, columns):
            self._set_sum(row, at, tile[row][at])

    def _dequantize(self, words: Value, term: int, column: int) -> Value:
        code, middle = self._code, self._codings[column].middle
        byte = code.sitofp((unsigned_byte if middle else signed_byte)(code, words, term), self._floats)
        number = code.fsub(byte, like(byte, middle))
        return code.fmul(code.fadd(number, self._shifts[column]) if self._shifts else number, self._scales[column])

    def _get_sum(self, row: int, column: int) -> Value:
        return self._code.read(self._out, 4 * (row * PANEL + column), self._floats)

    def _set_sum(self, row: int, column: int, value: Value) -> None:
        self._code.write(self._out, 4 * (row * PANEL + column), value)


def _is_high(column: int) -> bool:
    return column % WIDTH >= WIDTH // 2
