"""A vector of WIDTH float32 values for numba code, because LLVM does not find these loops by itself.

LLVM splits a vector over as many of the processor's registers as it needs, so one kernel serves AVX-512, AVX2 and NEON.
A tile is a tuple of up to TILE_ROWS vectors that stays in registers through a matrix product's inner loop. No index is
checked.
"""

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from baton.kernels.cpu.arrays import CACHE_LINE
from baton.kernels.cpu.jit import allocating_helper
from baton.kernels.cpu.simd.emit import F32, FLOATS, I16, I32, I64, VECTOR, WORDS, Emitter, instruction
from baton.kernels.cpu.target import BFLOAT16_BITS, BFLOAT16_PAIRS, BFLOAT16_TERMS, FLOAT16_BITS, FP8_BITS, WIDTH, Array
from baton.kernels.weight import FP8_AS_FLOAT16

Vector = Any
Tile = tuple[Vector, ...]

_FLOAT16_MAX, _FP8_MAX = 65504.0, 448.0
_L1, _L2 = I32(3), I32(2)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), WIDTH)


@instruction(VECTOR)
def splat(emit: Emitter) -> Any:
    """splat(x): x in every element."""
    return emit.vector(0)


@instruction(VECTOR)
def load(emit: Emitter) -> Any:
    """load(array, index): the vector that starts there, widened to float32."""
    if not emit.holds(0, BFLOAT16_PAIRS):
        return emit.widen(0, 1, WIDTH)
    return _widen_pairs(emit, emit.read(emit.pointer(0, 1), I32, WIDTH // 2))


def _widen_pairs(emit: Emitter, pairs: Any) -> Any:
    low = emit.ir.shl(pairs, pairs.type([16] * (WIDTH // 2)))
    high = emit.ir.and_(pairs, pairs.type([-65536] * (WIDTH // 2)))
    return emit.ir.bitcast(emit.join(low, high), FLOATS)


@instruction(types.float32)
def load_one(emit: Emitter) -> Any:
    """load_one(array, index): that element, widened to float32."""
    return emit.ir.extract_element(emit.widen(0, 1, 1), I32(0))


@instruction(VECTOR)
def load_unordered(emit: Emitter) -> Any:
    """As `load`, in the order of lanes that is quickest to widen: for bfloat16, the even elements and then the odd."""
    if not emit.holds(0, BFLOAT16_BITS):
        return emit.widen(0, 1, WIDTH)
    return _widen_pairs(emit, emit.read(emit.pointer(0, 1), I32, WIDTH // 2))


@instruction(VECTOR)
def load_halves_unordered(emit: Emitter) -> Any:
    """load_halves_unordered(array, first, second): as `load_unordered`, half a vector from each of two indices."""
    if not emit.holds(0, BFLOAT16_BITS):
        return emit.join(emit.widen(0, 1, WIDTH // 2), emit.widen(0, 2, WIDTH // 2))
    return _widen_pairs(emit, emit.join(*(emit.read(emit.pointer(0, index), I32, WIDTH // 4) for index in (1, 2))))


@instruction(VECTOR)
def in_order(emit: Emitter) -> Any:
    """in_order(array, vector): undoes the order of that array's unordered loads."""
    order = [i // 2 + i % 2 * WIDTH // 2 if emit.holds(0, BFLOAT16_BITS) else i for i in range(WIDTH)]
    return emit.ir.shuffle_vector(emit.values[1], emit.values[1], WORDS(order))


@instruction(types.void)
def store(emit: Emitter) -> None:
    """store(array, index, vector), into a float32 array or one from `empty_operand`."""
    value = emit.values[2]
    if emit.holds(0, BFLOAT16_BITS):
        value = emit.ir.fptrunc(value, _BFLOATS)
    emit.ir.store(value, emit.ir.bitcast(emit.pointer(0, 1), value.type.as_pointer()), align=2)


@instruction(types.void)
def store_rounded(emit: Emitter) -> None:
    """store_rounded(array, index, x, term=0): one number, rounded to the nearest that the array can hold."""
    code, value, pointer = emit.ir, emit.scalar(2, types.float32), emit.pointer(0, 1)
    if emit.holds(0, FLOAT16_BITS):
        for comparison, bound in ((">", F32(_FLOAT16_MAX)), ("<", F32(-_FLOAT16_MAX))):
            value = code.select(code.fcmp_ordered(comparison, value, bound), bound, value)
        value = code.bitcast(code.fptrunc(value, ir.HalfType()), I16)
    elif emit.holds(0, FP8_BITS):
        value = _to_fp8(emit, value)
    elif not emit.holds(0, np.float32):
        bits = code.bitcast(value, I32)
        ties_to_even = code.add(I32(0x7FFF), code.and_(code.lshr(bits, I32(16)), I32(1)))
        value = code.trunc(code.lshr(code.add(bits, ties_to_even), I32(16)), I16)
    if emit.holds(0, BFLOAT16_TERMS):
        pointer = code.gep(code.bitcast(pointer, I16.as_pointer()), [emit.scalar(3, types.intp)])
    code.store(value, pointer)


def _to_fp8(emit: Emitter, value: Any) -> Any:
    code, size = emit.ir, emit.call("llvm.fabs.f32", F32, value)
    size = code.select(code.fcmp_ordered(">", size, F32(_FP8_MAX)), F32(_FP8_MAX), size)
    bits = code.bitcast(size, I32)
    ties_to_even = code.add(I32(0x7FFFF - (120 << 23)), code.and_(code.lshr(bits, I32(20)), I32(1)))
    normal = code.lshr(code.add(bits, ties_to_even), I32(20))
    # Beside 2 ** 14, a float32 has the steps of FP8's denormals.
    denormal = code.bitcast(code.fadd(size, F32(2**14)), I32)
    result = code.select(code.fcmp_ordered("<", size, F32(2**-6)), denormal, normal)
    result = code.select(code.fcmp_unordered("uno", value, value), I32(0x7F), result)
    sign = code.and_(code.lshr(code.bitcast(value, I32), I32(24)), I32(0x80))
    return code.trunc(code.or_(result, sign), ir.IntType(8))


@instruction(types.float32)
def load_gain(emit: Emitter) -> Any:
    """load_gain(array): what its loads must be multiplied by, as a constant."""
    return F32(FP8_AS_FLOAT16 if emit.holds(0, FP8_BITS) else 1)


def _vector_bytes(emit: Emitter) -> int:
    return 2 * WIDTH if emit.holds(0, BFLOAT16_PAIRS) else int(emit.kinds[0].dtype.bitwidth) // 8 * WIDTH


@instruction(types.boolean)
def is_float32(emit: Emitter) -> Any:
    """is_float32(array), as a constant."""
    return ir.IntType(1)(emit.holds(0, np.float32))


@instruction(types.intp)
def terms_of(emit: Emitter) -> Any:
    """terms_of(array): how many terms of a sum each element holds, as a constant."""
    return I64(2 if emit.holds(0, BFLOAT16_TERMS) else 1)


@instruction(VECTOR)
def first_terms(emit: Emitter) -> Any:
    """first_terms(vector): one of BFLOAT16_TERMS, with zeros for its second terms."""
    return emit.ir.bitcast(emit.ir.and_(emit.ir.bitcast(emit.values[0], WORDS), WORDS([0xFFFF] * WIDTH)), FLOATS)


def empty_operand(right: Array, rows: int, columns: int) -> Array:
    """A matrix of the type that `add_outer` multiplies by the vectors of `right`."""
    return np.empty((rows, columns), BFLOAT16_BITS if right.dtype == BFLOAT16_TERMS else np.float32)


@overload(empty_operand, strict=False)  # type: ignore[untyped-decorator]
def _choose_operand(right: Any, rows: Any, columns: Any) -> Any:
    dtype = BFLOAT16_BITS if right.dtype == numba.from_dtype(BFLOAT16_TERMS) else np.float32
    return lambda right, rows, columns: _empty(rows, columns, dtype)


@allocating_helper
def empty_floats(rows: int, columns: int) -> Array:
    return _empty(rows, columns, np.float32)


@allocating_helper
def _empty(rows: int, columns: int, dtype: Any) -> Array:
    """Numba's own arrays may start in the middle of a cache line, and then every vector straddles two."""
    raw = np.empty(rows * columns + CACHE_LINE, dtype)
    start = (CACHE_LINE - np.intp(raw.ctypes.data) % CACHE_LINE) // raw.itemsize
    return raw[start : start + rows * columns].reshape(rows, columns)


@instruction(types.void)
def prefetch(emit: Emitter) -> None:
    """prefetch(array, index, ahead): ask for the cache line `ahead` bytes past that element. It need not exist."""
    _prefetch(emit, 1, _L2)


@instruction(types.void)
def prefetch_vector(emit: Emitter) -> None:
    """As `prefetch`, for as many lines as `load` reads."""
    _prefetch(emit, _vector_bytes(emit), _L2)


@instruction(types.void)
def prefetch_soon(emit: Emitter) -> None:
    """As `prefetch_vector`, but on into the L1 cache."""
    _prefetch(emit, _vector_bytes(emit), _L1)


def _prefetch(emit: Emitter, size: int, cache: Any) -> None:
    start = emit.ir.gep(emit.ir.bitcast(emit.pointer(0, 1), ir.IntType(8).as_pointer()), [emit.scalar(2, types.intp)])
    for offset in range(0, size, CACHE_LINE):
        emit.call("llvm.prefetch.p0", ir.VoidType(), emit.ir.gep(start, [I64(offset)]), I32(0), cache, I32(1))


@instruction(lambda tile, *_: tile)
def add_outer(emit: Emitter) -> Any:
    """add_outer(tile, x, row, column, vector): tile[r] + x[row + r, column] * vector, for every r.

    If `x` is bfloat16, the vector is of BFLOAT16_TERMS, and its second terms go with the next column.
    Rows past the end of `x` repeat its last one, so a tile may be taller than what is left.
    """
    code, tile = emit.ir, emit.values[0]
    for r, factor in enumerate(_down_column(emit, I64(1), 3)):
        factors = emit.splat(code.load(code.bitcast(factor, F32.as_pointer()), align=2))
        terms = factors, emit.values[4], code.extract_value(tile, r)
        tile = code.insert_value(tile, (_dot if emit.holds(1, BFLOAT16_BITS) else _multiply_add)(emit, *terms), r)
    return tile


@instruction(lambda tile, *_: tile)
def add_products(emit: Emitter) -> Any:
    """add_products(tile, x, row, step, column, vector): as `add_outer`, with a vector of x from every step-th row."""
    code, tile = emit.ir, emit.values[0]
    for r, start in enumerate(_down_column(emit, emit.scalar(3, types.intp), 4)):
        terms = emit.widen_at(1, start, WIDTH), emit.values[5], code.extract_value(tile, r)
        tile = code.insert_value(tile, _multiply_add(emit, *terms), r)
    return tile


def _down_column(emit: Emitter, step: Any, column: int) -> Iterator[Any]:
    """The address in x for each of the tile's rows."""
    code, x = emit.ir, emit.array(1)
    last_row = code.sub(code.extract_value(x.shape, 0), I64(1))
    for r in range(len(emit.kinds[0])):
        row = emit.call("llvm.smin.i64", I64, code.add(emit.scalar(2, types.intp), code.mul(step, I64(r))), last_row)
        yield cgutils.get_item_pointer(emit.context, code, emit.kinds[1], x, [row, emit.scalar(column, types.intp)])


def _multiply_add(emit: Emitter, a: Any, b: Any, sums: Any) -> Any:
    return emit.call(f"llvm.fmuladd.v{WIDTH}f32", FLOATS, a, b, sums)


def _dot(emit: Emitter, a: Any, b: Any, sums: Any) -> Any:
    halves = [
        emit.call("llvm.x86.avx512bf16.dpbf16ps.512", own.type, own, *(emit.ir.bitcast(f, _BFLOATS) for f in factors))
        for own, *factors in zip(*map(emit.halves, (sums, a, b)), strict=True)
    ]
    return emit.join(*halves)


def tile_maker(rows: int) -> Any:
    """A function from a vector to a tile of `rows` copies."""
    return instruction(types.UniTuple(VECTOR, rows))(lambda emit: cgutils.pack_array(emit.ir, [emit.vector(0)] * rows))


@instruction(lambda tile, _: tile)
def filled(emit: Emitter) -> Any:
    """filled(tile, vector): a tile as tall, with the vector in every row."""
    return cgutils.pack_array(emit.ir, [emit.vector(1)] * len(emit.kinds[0]))


@instruction(VECTOR)
def shown_between(emit: Emitter) -> Any:
    """shown_between(vector, first, end): those lanes, and minus infinity in the others."""
    code, lanes = emit.ir, FLOATS([float(lane) for lane in range(WIDTH)])
    inside = code.and_(code.fcmp_ordered("<=", emit.vector(1), lanes), code.fcmp_ordered("<", lanes, emit.vector(2)))
    return code.select(inside, emit.values[0], _constant(-math.inf))


@instruction(VECTOR)
def minimum(emit: Emitter) -> Any:
    """As `maximum`."""
    a, b = emit.vector(0), emit.vector(1)
    return emit.ir.select(emit.ir.fcmp_ordered("<", a, b), a, b)


@instruction(VECTOR)
def maximum(emit: Emitter) -> Any:
    """If either is NaN, the second."""
    a, b = emit.vector(0), emit.vector(1)
    return emit.ir.select(emit.ir.fcmp_ordered(">", a, b), a, b)


@instruction(types.float32)
def largest(emit: Emitter) -> Any:
    """Of a vector that holds no NaN, such as `maximum` gives if its second argument has none."""
    return emit.call(f"llvm.vector.reduce.fmax.v{WIDTH}f32", F32, emit.values[0], fastmath=("nnan",))


@instruction(types.float32)
def total(emit: Emitter) -> Any:
    return emit.call(f"llvm.vector.reduce.fadd.v{WIDTH}f32", F32, F32(0), emit.values[0], fastmath=("reassoc",))


@instruction(VECTOR)
def exp(emit: Emitter) -> Any:
    """exp(vector), to float32's precision. Below -80 it is 0, which keeps slow denormals out; above 88, exp(88)."""
    x, limit = emit.values[0], _constant(88)
    return _exp(emit, emit.ir.select(emit.ir.fcmp_ordered(">", x, limit), limit, x), 6)


@instruction(VECTOR)
def exp_for(emit: Emitter) -> Any:
    """exp_for(array, vector): the exp of a vector with no positive value, as precise as the array can hold."""
    return _exp(emit, emit.values[1], 3 if emit.holds(0, BFLOAT16_BITS) else 6)


def _exp(emit: Emitter, x: Any, degree: int) -> Any:
    code, multiply_add = emit.ir, partial(_multiply_add, emit)
    # exp(x) = 2**n * exp(rest). Adding 1.5 * 2**23 rounds n to a whole number, and leaves its exponent in the low bits.
    magic = _constant(1.5 * 2**23 + 127)
    rounded = multiply_add(x, _constant(1 / np.log(2)), magic)
    n, rest = code.fsub(rounded, magic), x
    for part in (355 / 512, np.log(2) - 355 / 512) if degree > 3 else (np.log(2),):
        rest = multiply_add(n, _constant(-part), rest)
    series = _constant(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = multiply_add(series, rest, _constant(1 / math.factorial(power)))
    scale = code.bitcast(code.shl(code.bitcast(rounded, WORDS), WORDS([23] * WIDTH)), FLOATS)
    return code.select(code.fcmp_ordered("<", x, _constant(-80)), _constant(0), code.fmul(series, scale))


def _constant(value: float) -> Any:
    return FLOATS([value] * WIDTH)


def _define_arithmetic(symbol: Any, name: str) -> None:
    apply = instruction(VECTOR)(lambda emit: getattr(emit.ir, name)(emit.vector(0), emit.vector(1)))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
