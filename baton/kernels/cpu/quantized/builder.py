"""Writes small functions straight in LLVM, and turns them into machine code.

That takes a fraction of a second where numba takes many, so each layout of weights can have functions of its own.
Numba's kernels call them by address, and so are compiled once for all layouts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from baton.kernels.cpu.simd.emit import I32, I64
from baton.kernels.cpu.target import CPU_NAME, FEATURES

Value = Any
I8 = ir.IntType(8)

# Machine code lives as long as its engine.
_ENGINES: list[Any] = []


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Of a function that returns nothing. Its arguments are 64-bit integers, of which some are addresses."""

    def __init__(self, module: ir.Module, name: str, arguments: int) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())

    def intrinsic(self, name: str, result: ir.Type, *values: Value) -> Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), values)

    def offset(self, address: Value, count: int) -> Value:
        return self.add(address, I64(count))

    def pointer(self, address: Value, offset: int, kind: ir.Type) -> Value:
        return self.bitcast(self.gep(self.inttoptr(address, I8.as_pointer()), [I64(offset)]), kind.as_pointer())

    def read(self, address: Value, offset: int, kind: ir.Type) -> Value:
        return self.load(self.pointer(address, offset, kind), align=1)

    def write(self, address: Value, offset: int, value: Value) -> None:
        self.store(value, self.pointer(address, offset, value.type), align=1)

    def prefetch(self, address: Value, offset: int) -> None:
        """Into the L1 cache."""
        self.intrinsic("prefetch.p0", ir.VoidType(), self.pointer(address, offset, I8), I32(0), I32(3), I32(1))

    def splat(self, value: Value, count: int) -> Value:
        first = self.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, count)(None))

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.intrinsic(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    @contextmanager
    def loop(self, count: Value, *starts: Value) -> Iterator[list[Value]]:
        """At least one turn. The body replaces the list's values by those for the next, and they outlast the loop."""
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        phis = [self.phi(I64) for _ in (count, *starts)]
        carried = phis[1:]
        yield carried
        left, after = self.offset(phis[0], -1), self.append_basic_block()
        for phi, first, following in zip(phis, (count, *starts), (left, *carried), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("!=", left, I64(0)), body, after)
        self.position_at_end(after)


def like(vector: Value, number: float) -> Value:
    """A constant of the vector's type."""
    return vector.type([number] * vector.type.count)


def compile_functions(module: ir.Module) -> list[int]:
    """The addresses of those that it defines, in their order."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(CPU_NAME, ",".join(FEATURES), jit=True)
    module.triple = target.triple
    _ENGINES.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine))
    engine.finalize_object()
    return [engine.get_function_address(each.name) for each in module.functions if each.blocks]
