"""Loads and stores of a vector that may pass the end of a float32 row."""

from typing import Any

from llvmlite import ir
from numba import types

from baton.kernels.cpu.simd.emit import FLOATS, I32, I64, VECTOR, WORDS, Emitter, instruction
from baton.kernels.cpu.target import WIDTH


@instruction(VECTOR)
def load_first(emit: Emitter) -> Any:
    """load_first(array, index, count): at most `count` elements from there, and then zeros."""
    code, pointer, count = emit.ir, _pointer(emit), emit.scalar(2, types.intp)
    with code.if_else(code.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            plain = code.load(pointer, align=4), code.block
        with part:
            arguments = pointer, I32(4), _mask(emit, count), FLOATS(None)
            masked = emit.call(f"llvm.masked.load.v{WIDTH}f32.p0", FLOATS, *arguments), code.block
    result = code.phi(FLOATS)
    result.add_incoming(*plain)
    result.add_incoming(*masked)
    return result


@instruction(types.void)
def store_first(emit: Emitter) -> None:
    """store_first(array, index, count, vector): at most `count` of its elements."""
    code, pointer, count, value = emit.ir, _pointer(emit), emit.scalar(2, types.intp), emit.values[3]
    # A masked store is slow on AMD's processors and on Arm, even with a full mask.
    with code.if_else(code.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            code.store(value, pointer, align=4)
        with part:
            emit.call(f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), value, pointer, I32(4), _mask(emit, count))


def _pointer(emit: Emitter) -> Any:
    return emit.ir.bitcast(emit.pointer(0, 1), FLOATS.as_pointer())


def _mask(emit: Emitter, count: Any) -> Any:
    first = emit.ir.insert_element(WORDS(None), emit.ir.trunc(count, I32), I32(0))
    return emit.ir.icmp_signed("<", WORDS(list(range(WIDTH))), emit.ir.shuffle_vector(first, first, WORDS([0] * WIDTH)))
