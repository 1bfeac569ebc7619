"""Each processor's integer dot products: a word of TERMS weights times a word of TERMS signed activations."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from llvmlite import ir

from baton.kernels.cpu.quantized.builder import I8, Builder, Value, like
from baton.kernels.cpu.quantized.layout import TERMS
from baton.kernels.cpu.simd.emit import I16, I32
from baton.kernels.cpu.target import FEATURES

_FP4_MIDDLE = 12
_FP4_BYTES = [_FP4_MIDDLE + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)]


class Coding(NamedTuple):
    """A byte from `decode` is `gain` times its weight's number, plus `middle`."""

    gain: int
    middle: int


@dataclass(frozen=True)
class Dots:
    """In plain LLVM, for any processor. Its weights are signed bytes."""

    lanes: int
    """The words in a register."""
    register: ClassVar[str] = ""
    """The constraint for one in inline assembly."""

    def coding(self, kind: str, high: bool) -> Coding:
        return {"int8": Coding(1, 0), "int4": Coding(1, 8), "fp4": Coding(2, _FP4_MIDDLE)}[kind]

    def decode(self, code: Builder, kind: str, words: Value, high: bool) -> Value:
        """A byte for each code. Of four-bit ones, it takes the `high` ones or the low."""
        if kind == "int8":
            return code.xor(words, like(words, 0x80808080))
        nibbles = code.and_(code.lshr(words, like(words, 4)) if high else words, like(words, 0x0F0F0F0F))
        if kind == "int4":
            return nibbles
        table = ir.VectorType(I8, TERMS * self.lanes)(_FP4_BYTES * (self.lanes // 4))
        return code.bitcast(self.look_up(code, table, self.as_bytes(code, nibbles)), words.type)

    def look_up(self, code: Builder, table: Value, indices: Value) -> Value:
        result = table
        for index, byte in enumerate(_FP4_BYTES):
            result = code.select(code.icmp_unsigned("==", indices, like(indices, index)), like(table, byte), result)
        return result

    def begin(self, kind: str, start: Value) -> Value:
        """The sums for `add`. If they leave the start out, `end` adds it."""
        return start

    def add(self, code: Builder, kind: str, sums: Value, weights: Value, x: Value) -> Value:
        shorts = ir.VectorType(I16, 2 * self.lanes)
        factors = zip(*(_halves(code, code.bitcast(each, shorts)) for each in (weights, x)), strict=True)
        pairs = code.add(*(code.mul(*each) for each in factors))
        return code.add(sums, code.add(*_halves(code, code.bitcast(pairs, sums.type))))

    def end(self, code: Builder, kind: str, sums: Value, start: Value) -> Value:
        return sums

    def settled(self, code: Builder, sums: Value) -> Value:
        """Computed by this point. Left alone, LLVM reorders a block's work until it overflows the registers."""
        if not self.register:
            return sums
        return code.asm(ir.FunctionType(sums.type, [sums.type]), "", f"={self.register},0", [sums], side_effect=True)

    def as_bytes(self, code: Builder, words: Value) -> Value:
        return code.bitcast(words, ir.VectorType(I8, TERMS * self.lanes))


class Neon(Dots):
    register = "w"

    def look_up(self, code: Builder, table: Value, indices: Value) -> Value:
        return code.intrinsic("aarch64.neon.tbl1.v16i8", table.type, table, indices)

    def add(self, code: Builder, kind: str, sums: Value, weights: Value, x: Value) -> Value:
        factors = self.as_bytes(code, weights), self.as_bytes(code, x)
        return code.intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *factors)


class _X86(Dots):
    register = "v"

    def look_up(self, code: Builder, table: Value, indices: Value) -> Value:
        name = "x86.avx512.pshuf.b.512" if self.lanes == 16 else "x86.avx2.pshuf.b"
        return code.intrinsic(name, table.type, table, indices)


class Avx2(_X86):
    """Its products are summed by pairs in 16 bits, which hold a whole block's of int4."""

    def begin(self, kind: str, start: Value) -> Value:
        return ir.VectorType(I16, 2 * self.lanes)(None) if kind == "int4" else start

    def add(self, code: Builder, kind: str, sums: Value, weights: Value, x: Value) -> Value:
        weights, x = self.as_bytes(code, weights), self.as_bytes(code, x)
        if kind == "int8":  # unsigned weights would saturate, so their signs move to the activations
            x = code.intrinsic("x86.avx2.psign.b", x.type, x, weights)
            weights = code.intrinsic("abs.v32i8", x.type, weights, ir.IntType(1)(0))
        pairs = code.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 2 * self.lanes), weights, x)
        return code.add(sums, pairs if kind == "int4" else self._widen(code, pairs))

    def end(self, code: Builder, kind: str, sums: Value, start: Value) -> Value:
        return code.add(start, self._widen(code, sums)) if kind == "int4" else sums

    def _widen(self, code: Builder, pairs: Value) -> Value:
        return code.intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, self.lanes), pairs, like(pairs, 1))


class Vnni(_X86):
    """Its weights are unsigned bytes, so an integer code needs no more than a mask."""

    def coding(self, kind: str, high: bool) -> Coding:
        if kind == "int8":
            return Coding(1, 128)
        return Coding(16, 128) if kind == "int4" and high else super().coding(kind, high)

    def decode(self, code: Builder, kind: str, words: Value, high: bool) -> Value:
        if kind == "int4" and high:
            return code.and_(words, like(words, 0xF0F0F0F0))
        return words if kind == "int8" else super().decode(code, kind, words, high)

    def add(self, code: Builder, kind: str, sums: Value, weights: Value, x: Value) -> Value:
        return code.intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", sums.type, sums, weights, x)


def _halves(code: Builder, vector: Value) -> tuple[Value, Value]:
    """Of each element, with their signs."""
    bits = like(vector, vector.type.element.width // 2)
    return code.ashr(code.shl(vector, bits), bits), code.ashr(vector, bits)


def signed_byte(code: Builder, words: Value, index: int) -> Value:
    return code.ashr(code.shl(words, like(words, 24 - 8 * index)), like(words, 24))


def unsigned_byte(code: Builder, words: Value, index: int) -> Value:
    return code.and_(code.lshr(words, like(words, 8 * index)), like(words, 255))


def best_dots() -> Dots:
    if "+avx512vnni" in FEATURES:
        return Vnni(16)
    if "+avx2" in FEATURES and "+fma" in FEATURES:
        return Vnni(8) if "+avxvnni" in FEATURES else Avx2(8)
    return Neon(4) if "+dotprod" in FEATURES else Dots(4)
