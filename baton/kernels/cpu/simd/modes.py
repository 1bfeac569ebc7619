"""Switches of the processor and of the compiler."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from baton.kernels.cpu.simd.emit import I32, Emitter, instruction
from baton.kernels.cpu.target import IS_X86

_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x40


@instruction(types.void)
def keep_loops_rolled(emit: Emitter) -> None:
    """In the calling function. Unrolling loops that are already of vectors gains little, and doubles compile time."""
    emit.ir.function.attributes.add("optsize")


@instruction(types.int32)
def flush_denormals(emit: Emitter) -> Any:
    """They count as zero in this thread until `restore_denormals` gets the result. On x86 they can be very slow."""
    if not IS_X86:
        return I32(0)
    word = cgutils.alloca_once(emit.ir, I32)
    emit.call("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
    previous = emit.ir.load(word)
    _set_control(emit, emit.ir.or_(previous, I32(_FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)))
    return previous


@instruction(types.void)
def restore_denormals(emit: Emitter) -> None:
    if IS_X86:
        _set_control(emit, emit.values[0])


def _set_control(emit: Emitter, value: Any) -> None:
    emit.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(emit.ir, value))
