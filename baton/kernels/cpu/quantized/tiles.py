"""The machine code of a layout: one function that turns a row into records, and some that multiply a tile by a panel.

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
from baton.kernels.cpu.simd.emit import F32, I16, I32
from baton.kernels.cpu.target import WIDTH
from baton.kernels.weight import MIDDLE_CODES

Registers = dict[int, Value]

_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000
# The bits of 2 ** -80. A block of zeros gets this peak, whose scale has an inverse and makes no denormals.
_LEAST_PEAK = (127 - 80) << 23


@functools.cache
def compile_layout(layout: Layout, dots: Dots) -> list[int]:
    return compile_functions(write_module(layout, dots))


def write_module(layout: Layout, dots: Dots) -> ir.Module:
    """It has `encode`, and then a product for each count of rows up to ROWS."""
    module = ir.Module()
    _write_encode(Builder(module, "encode", 3), layout, dots)
    for rows in range(1, ROWS + 1):
        _Product(Builder(module, f"multiply_{rows}", 7), layout, dots, rows).write()
    return module


def _write_encode(code: Builder, layout: Layout, dots: Dots) -> None:
    """encode(row of float32, blocks, its first record)"""
    row, blocks, first = code.function.args
    with code.loop(blocks, row, first) as carried:
        source, record = carried
        x = code.read(source, 0, ir.VectorType(F32, layout.block))
        if layout.integers:
            _round_block(code, layout, dots, x, record)
        else:
            code.write(record, 0, x)
        carried[:] = code.offset(source, 4 * layout.block), code.offset(record, ROWS * layout.record_bytes)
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
    """multiply(records, panel, groups, blocks in each, out, address to prefetch, its stride). `out` is [rows, PANEL].

    It prefetches once for each cache line of codes that it reads. Registers are found by their first column.
    """

    def __init__(self, code: Builder, layout: Layout, dots: Dots, rows: int) -> None:
        self._code, self._layout, self._dots, self._rows = code, layout, dots, range(rows)
        self._columns = range(0, PANEL, dots.lanes)
        # Narrower registers hold the sums of only one vector at a time.
        width = PANEL if dots.lanes == 16 else WIDTH
        self._passes = [range(first, first + width, dots.lanes) for first in range(0, PANEL, width)]
        self._codings = {column: dots.coding(layout.kind, _is_high(column)) for column in self._columns}
        self._floats, self._words = ir.VectorType(F32, dots.lanes), ir.VectorType(I32, dots.lanes)
        self._out, self._stride = code.function.args[4], code.function.args[6]

    def write(self) -> None:
        code, layout = self._code, self._layout
        records, panel, groups, blocks, _, ahead, _ = code.function.args
        biases, panel = self._take(panel, F32)
        for row, column in product(self._rows, self._columns):
            self._set_sum(row, column, biases[column])
        row_scales, panel = self._take(panel, F32) if layout.has_row_scales else ({}, panel)
        with code.loop(groups, records, panel, ahead) as outer:
            records, panel, ahead = outer
            self._scales, panel = self._take_scales(panel, row_scales)
            self._shifts, panel = self._take_shifts(panel) if layout.has_zeros else ({}, panel)
            with code.loop(blocks, records, panel, ahead) as inner:
                records, panel, self._ahead = inner
                for columns in self._passes:
                    (self._add_integers if layout.integers else self._add_floats)(records, panel, columns)
                panel = code.offset(panel, layout.block // TERMS * layout.step_bytes)
                inner[:] = code.offset(records, ROWS * layout.record_bytes), panel, self._ahead
            outer[:] = inner
        code.ret_void()

    def _take(self, panel: Value, element: ir.Type) -> tuple[Registers, Value]:
        """An element for each output, and the address after them."""
        size, kind = {F32: 4, I8: 1}.get(element, 2), ir.VectorType(element, self._dots.lanes)
        registers = {column: self._code.read(panel, size * column, kind) for column in self._columns}
        return registers, self._code.offset(panel, size * PANEL)

    def _take_scales(self, panel: Value, row_scales: Registers) -> tuple[Registers, Value]:
        code, dtype = self._code, self._layout.scale_type
        scales, panel = self._take(panel, {torch.float32: F32, torch.float16: ir.HalfType()}.get(dtype, I16))
        for column, scale in scales.items():
            if dtype == torch.bfloat16:
                bits = code.zext(scale, self._words)
                wide = code.bitcast(code.shl(bits, like(bits, 16)), self._floats)
            else:
                wide = code.fpext(scale, self._floats)
            wide = code.fmul(wide, row_scales[column]) if row_scales else wide
            scales[column] = code.fmul(wide, like(wide, 1 / self._codings[column].gain))
        return scales, panel

    def _take_shifts(self, panel: Value) -> tuple[Registers, Value]:
        """What to add to a decoded byte, less its coding's middle, for a zero point that is not the middle code."""
        code, middle = self._code, MIDDLE_CODES[self._layout.kind]
        shifts, panel = self._take(panel, I8)
        for column, zeros in shifts.items():
            wide, gain = code.uitofp(zeros, self._floats), self._codings[column].gain
            shifts[column] = code.multiply_add(wide, like(wide, -gain), like(wide, gain * middle))
        return shifts, panel

    def _weights(self, panel: Value, step: int, columns: range) -> Registers:
        code, size, kind = self._code, self._layout.step_bytes, self._layout.kind
        for _ in range(0 if columns.start else size // CACHE_LINE):
            code.intrinsic("prefetch.p0", ir.VoidType(), code.pointer(self._ahead, 0, I8), I32(0), I32(2), I32(1))
            self._ahead = code.add(self._ahead, self._stride)
        places = {at: at if kind == "int8" else at // WIDTH * (WIDTH // 2) + at % (WIDTH // 2) for at in columns}
        words = {place: code.read(panel, step * size + TERMS * place, self._words) for place in places.values()}
        return {at: self._dots.decode(code, kind, words[place], _is_high(at)) for at, place in places.items()}

    def _spread(self, records: Value, row: int, offset: int, kind: ir.Type) -> Value:
        word = self._code.read(records, row * self._layout.record_bytes + offset, kind)
        return self._code.splat(word, self._dots.lanes)

    def _add_integers(self, records: Value, panel: Value, columns: range) -> None:
        code, dots, kind, block = self._code, self._dots, self._layout.kind, self._layout.block

        def field(row: int, index: int, kind: ir.Type = F32) -> Value:
            return self._spread(records, row, block + 4 * index, kind)

        def starts(row: int) -> Registers:
            fields = {at: START_LOW if self._codings[at] == self._codings[0] else START_HIGH for at in columns}
            return {at: field(row, index, I32) for at, index in fields.items()}

        tile = [{at: dots.begin(kind, start) for at, start in starts(row).items()} for row in self._rows]
        for step in range(block // TERMS):
            weights = self._weights(panel, step, columns)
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

    def _add_floats(self, records: Value, panel: Value, columns: range) -> None:
        code, tile = self._code, [{at: self._get_sum(row, at) for at in columns} for row in self._rows]
        for step in range(self._layout.block // TERMS):
            words = self._weights(panel, step, columns)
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
