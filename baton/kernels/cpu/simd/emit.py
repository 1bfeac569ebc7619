"""How a Python function that emits LLVM becomes an instruction that kernels can call."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from baton.kernels.cpu.target import BFLOAT16_BITS, FLOAT16_BITS, FP8_BITS, WIDTH

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{WIDTH}")


VECTOR = VectorType()
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


class Emitter:
    """Emits the LLVM instructions of one call. `kinds` are the numba types of the call's arguments."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.ir, self.kinds, self.values = context, builder, kinds, values

    def scalar(self, argument: int, kind: Any) -> Any:
        return self.context.cast(self.ir, self.values[argument], self.kinds[argument], kind)

    def vector(self, argument: int) -> Any:
        is_vector = self.kinds[argument] == VECTOR
        return self.values[argument] if is_vector else self.splat(self.scalar(argument, types.float32))

    def array(self, argument: int) -> Any:
        return self.context.make_array(self.kinds[argument])(self.context, self.ir, self.values[argument])

    def pointer(self, array: int, index: int) -> Any:
        parts = zip(cgutils.unpack_tuple(self.ir, self.values[index]), self.kinds[index], strict=True)
        indices = [self.context.cast(self.ir, value, kind, types.intp) for value, kind in parts]
        return cgutils.get_item_pointer(self.context, self.ir, self.kinds[array], self.array(array), indices)

    def holds(self, array: int, dtype: Any) -> bool:
        return bool(self.kinds[array].dtype == numba.from_dtype(dtype))

    def call(self, name: str, result: Any, *values: Any, fastmath: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), values, fastmath=fastmath)

    def splat(self, value: Any) -> Any:
        first = self.ir.insert_element(FLOATS(None), value, I32(0))
        return self.ir.shuffle_vector(first, first, WORDS([0] * WIDTH))

    def join(self, low: Any, high: Any) -> Any:
        count = 2 * low.type.count
        return self.ir.shuffle_vector(low, high, ir.VectorType(I32, count)(list(range(count))))

    def halves(self, vector: Any) -> list[Any]:
        indices = ir.VectorType(I32, WIDTH // 2)
        starts = 0, WIDTH // 2
        return [self.ir.shuffle_vector(vector, vector, indices([*range(at, at + WIDTH // 2)])) for at in starts]

    def read(self, pointer: Any, element: Any, count: int) -> Any:
        return self.ir.load(self.ir.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=2)

    def transposed(self, square: list[Any]) -> list[Any]:
        """Interleaving the first half of the rows with the second turns an element's address by one bit."""
        size = len(square)
        zips = [
            ir.VectorType(I32, size)([half + i // 2 + i % 2 * size for i in range(size)]) for half in (0, size // 2)
        ]
        for _ in range(size.bit_length() - 1):
            pairs = zip(square[: size // 2], square[size // 2 :], strict=True)
            square = [self.ir.shuffle_vector(low, high, order) for low, high in pairs for order in zips]
        return square

    def widen(self, array: int, index: int, count: int) -> Any:
        return self.widen_at(array, self.pointer(array, index), count)

    def widen_at(self, array: int, pointer: Any, count: int) -> Any:
        floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
        if self.holds(array, FLOAT16_BITS):
            return self.ir.fpext(self.read(pointer, ir.HalfType(), count), floats)
        if self.holds(array, FP8_BITS):
            # Sign extension fills the top two bits, and the second must be cleared.
            shorts = ir.VectorType(I16, count)
            bits = self.ir.shl(self.ir.sext(self.read(pointer, ir.IntType(8), count), shorts), shorts([7] * count))
            bits = self.ir.and_(bits, shorts([~0x4000] * count))
            return self.ir.fpext(self.ir.bitcast(bits, ir.VectorType(ir.HalfType(), count)), floats)
        if self.holds(array, BFLOAT16_BITS):
            bits = self.ir.zext(self.read(pointer, I16, count), words)
            return self.ir.bitcast(self.ir.shl(bits, words([16] * count)), floats)
        return self.read(pointer, F32, count)  # or the words of BFLOAT16_TERMS, which only `add_outer` can use


def instruction(result: Any) -> Callable[[Callable[[Emitter], Any]], Any]:
    """Make a function that emits LLVM callable from kernels. `result` is its type, or a function of its arguments'."""

    def decorate(emit: Callable[[Emitter], Any]) -> Any:
        def typer(typing: Any, *kinds: Any) -> Any:
            def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                value = emit(Emitter(context, builder, kinds, cgutils.unpack_tuple(builder, packed[0])))
                return context.get_dummy_value() if value is None else value

            returned = result if isinstance(result, types.Type) else result(*kinds)
            return returned(types.StarArgTuple.from_types(kinds)), codegen

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate
