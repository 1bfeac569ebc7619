"""The machine code of a layout: one function that turns a row into records, and some that multiply a tile by a panel.

A block's integer sum starts at the bits of _MAGIC, less what the weights' middle will add to it. So it ends as the
bits of the float _MAGIC + sum, which one FMA both converts and scales. Float sums stay in the L1 cache, and leave the
registers to the integer ones.
"""

import functools

import torch
from llvmlite import ir

from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.quantized.builder import I8, Builder, Value, compile_functions, like
from baton.kernels.cpu.quantized.dots import Dots, signed_byte, unsigned_byte
from baton.kernels.cpu.quantized.layout import OFFSET, ROWS, SCALE, START_HIGH, START_LOW, TERMS, TOTAL, Layout
from baton.kernels.cpu.simd.emit import F32, I16, I32
from baton.kernels.cpu.target import WIDTH
from baton.kernels.weight import MIDDLE_CODES

_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000
# The bits of 2 ** -80. A block of zeros gets this peak, whose scale has an inverse and makes no denormals.
_LEAST_PEAK = (127 - 80) << 23


@functools.cache
def compile_layout(layout: Layout, dots: Dots) -> list[int]:
    return compile_functions(write_module(layout, dots))


def write_module(layout: Layout, dots: Dots) -> ir.Module:
    """It has `encode`, and then a product for 1 row, for 2, and so on by doubling up to ROWS."""
    module = ir.Module()
    _write_encode(Builder(module, "encode", 3), layout, dots)
    for rows in (1 << power for power in range(ROWS.bit_length())):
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
    """multiply(records, panel, groups, blocks in each, out, address to prefetch, its stride). `out` is [rows, WIDTH].

    It prefetches once for each cache line of codes that it reads. A list has a register for each of its `_columns`.
    """

    def __init__(self, code: Builder, layout: Layout, dots: Dots, rows: int) -> None:
        self._code, self._layout, self._dots, self._rows = code, layout, dots, range(rows)
        self._columns = range(0, WIDTH, dots.lanes)
        self._codings = [dots.coding(layout.kind, column >= WIDTH // 2) for column in self._columns]
        self._floats, self._words = ir.VectorType(F32, dots.lanes), ir.VectorType(I32, dots.lanes)
        self._out, self._stride = code.function.args[4], code.function.args[6]

    def write(self) -> None:
        code, layout = self._code, self._layout
        records, panel, groups, blocks, _, ahead, _ = code.function.args
        biases, panel = self._take(panel, F32)
        for row in self._rows:
            self._set_sums(row, biases)
        row_scales, panel = self._take(panel, F32) if layout.has_row_scales else ([], panel)
        with code.loop(groups, records, panel, ahead) as outer:
            records, panel, ahead = outer
            scales, panel = self._take_scales(panel, row_scales)
            shifts, panel = self._take_shifts(panel) if layout.has_zeros else ([], panel)
            with code.loop(blocks, records, panel, ahead) as inner:
                records, panel, self._ahead = inner
                (self._add_integers if layout.integers else self._add_floats)(records, panel, scales, shifts)
                panel = code.offset(panel, layout.block // TERMS * layout.step_bytes)
                inner[:] = code.offset(records, ROWS * layout.record_bytes), panel, self._ahead
            outer[:] = inner
        code.ret_void()

    def _take(self, panel: Value, element: ir.Type) -> tuple[list[Value], Value]:
        """An element for each output, and the address after them."""
        size, kind = {F32: 4, I8: 1}.get(element, 2), ir.VectorType(element, self._dots.lanes)
        vectors = [self._code.read(panel, size * column, kind) for column in self._columns]
        return vectors, self._code.offset(panel, size * WIDTH)

    def _take_scales(self, panel: Value, row_scales: list[Value]) -> tuple[list[Value], Value]:
        code, dtype = self._code, self._layout.scale_type
        scales, panel = self._take(panel, {torch.float32: F32, torch.float16: ir.HalfType()}.get(dtype, I16))
        for index, (scale, (gain, _)) in enumerate(zip(scales, self._codings, strict=True)):
            if dtype == torch.bfloat16:
                bits = code.zext(scale, self._words)
                wide = code.bitcast(code.shl(bits, like(bits, 16)), self._floats)
            else:
                wide = code.fpext(scale, self._floats)
            wide = code.fmul(wide, row_scales[index]) if row_scales else wide
            scales[index] = code.fmul(wide, like(wide, 1 / gain))
        return scales, panel

    def _take_shifts(self, panel: Value) -> tuple[list[Value], Value]:
        """What to add to a decoded byte, less its coding's middle, for a zero point that is not the middle code."""
        code, (zeros, panel) = self._code, self._take(panel, I8)
        shifts = []
        for zero, (gain, _) in zip(zeros, self._codings, strict=True):
            wide = code.uitofp(zero, self._floats)
            shifts.append(
                code.multiply_add(wide, like(wide, -gain), like(wide, gain * MIDDLE_CODES[self._layout.kind]))
            )
        return shifts, panel

    def _weights(self, panel: Value, step: int) -> list[Value]:
        code, size, kind = self._code, self._layout.step_bytes, self._layout.kind
        for _ in range(-step * size % CACHE_LINE, size, CACHE_LINE):
            code.intrinsic("prefetch.p0", ir.VoidType(), code.pointer(self._ahead, 0, I8), I32(0), I32(2), I32(1))
            self._ahead = code.add(self._ahead, self._stride)
        words = {column: code.read(panel, step * size + TERMS * column % size, self._words) for column in self._columns}
        return [self._dots.decode(code, kind, each, column >= WIDTH // 2) for column, each in words.items()]

    def _spread(self, records: Value, row: int, offset: int, kind: ir.Type) -> Value:
        word = self._code.read(records, row * self._layout.record_bytes + offset, kind)
        return self._code.splat(word, self._dots.lanes)

    def _add_integers(self, records: Value, panel: Value, scales: list[Value], shifts: list[Value]) -> None:
        code, dots, kind, block = self._code, self._dots, self._layout.kind, self._layout.block

        def field(row: int, index: int, kind: ir.Type = F32) -> Value:
            return self._spread(records, row, block + 4 * index, kind)

        def starts(row: int) -> list[Value]:
            return [field(row, START_LOW if column < WIDTH // 2 else START_HIGH, I32) for column in self._columns]

        tile = [[dots.begin(kind, start) for start in starts(row)] for row in self._rows]
        for step in range(block // TERMS):
            weights = self._weights(panel, step)
            for row, sums in enumerate(tile):
                x = self._spread(records, row, step * TERMS, I32)
                sums[:] = [dots.add(code, kind, own, each, x) for own, each in zip(sums, weights, strict=True)]
        for row, sums in enumerate(tile):
            scale, offset, results = field(row, SCALE), field(row, OFFSET), self._get_sums(row)
            for index, start in enumerate(starts(row)):
                dot = code.bitcast(dots.end(code, kind, sums[index], start), self._floats)
                if type(dots) is Dots:  # the processor may have no FMA
                    dot = code.fmul(code.fsub(dot, like(dot, _MAGIC)), scale)
                else:
                    dot = code.multiply_add(dot, scale, offset)
                dot = code.multiply_add(shifts[index], field(row, TOTAL), dot) if shifts else dot
                results[index] = code.multiply_add(dot, scales[index], results[index])
            self._set_sums(row, results)

    def _add_floats(self, records: Value, panel: Value, scales: list[Value], shifts: list[Value]) -> None:
        code, tile = self._code, [self._get_sums(row) for row in self._rows]
        for step in range(self._layout.block // TERMS):
            words = self._weights(panel, step)
            for term in range(TERMS):
                weights = []
                for index, (_, middle) in enumerate(self._codings):
                    byte = (unsigned_byte if middle else signed_byte)(code, words[index], term)
                    number = code.fsub(code.sitofp(byte, self._floats), like(scales[index], middle))
                    weights.append(code.fmul(code.fadd(number, shifts[index]) if shifts else number, scales[index]))
                for row, sums in enumerate(tile):
                    x = self._spread(records, row, 4 * (step * TERMS + term), F32)
                    sums[:] = [code.multiply_add(x, each, own) for own, each in zip(sums, weights, strict=True)]
        for row, sums in enumerate(tile):
            self._set_sums(row, sums)

    def _get_sums(self, row: int) -> list[Value]:
        return [self._code.read(self._out, 4 * (row * WIDTH + column), self._floats) for column in self._columns]

    def _set_sums(self, row: int, sums: list[Value]) -> None:
        for column, vector in zip(self._columns, sums, strict=True):
            self._code.write(self._out, 4 * (row * WIDTH + column), vector)
