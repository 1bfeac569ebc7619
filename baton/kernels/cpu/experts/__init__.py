"""A mixture of experts. Tokens are sorted by expert, so each chosen expert's weights are read once and no other's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba import int64, prange, types
from numba.extending import overload
from torch import Tensor

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertActivation
from baton.kernels.cpu.activations import clamped_swiglu, gated_gelu, relu2
from baton.kernels.cpu.arrays import aligned_zeros
from baton.kernels.cpu.jit import allocating_helper, kernel
from baton.kernels.cpu.linear import as_operand, count_work, multiply_panels
from baton.kernels.cpu.packing import Packed, Packer, Sizes
from baton.kernels.cpu.quantized import PackedCodes
from baton.kernels.cpu.sharing import Share
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.weight import Expert


class PackedExperts:
    def __init__(
        self,
        weights: Iterable[Expert],
        count: int,
        activation: ExpertActivation,
        threads: int,
        pack: Packer,
        share: Share,
    ) -> None:
        self._count, self._activation = count, activation
        for index, (up, down, up_bias, down_bias) in enumerate(weights):
            inner = pack(up, up_bias, 1 if activation == "relu2" else 2, silu=activation == "silu")
            matrices = inner, pack(down, down_bias, 1)
            if index == 0:
                self._up, self._down = (_Stack(each, count, threads) for each in matrices)
            self._up.put(index, matrices[0])
            self._down.put(index, matrices[1])
        for stack in (self._up, self._down):
            stack.packed = stack.packed._replace(panels=share(stack.packed.panels))

    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        rows, starts = chosen.copy(), np.zeros(self._count + 1, int)
        sorted_x, out = np.empty((rows.size, x.shape[1]), np.float32), np.zeros(x.shape, np.float32)
        sorted_x = sorted_x[: sort_by_expert(x, rows, starts, sorted_x)]
        combine(self._down(self._activate(self._up(sorted_x, starts)), starts), rows, shares, out)
        return out

    def stacks(self) -> list[Tensor]:
        arrays = [each for stack in (self._up, self._down) for each in _weights(stack.packed).values()]
        return [torch.from_numpy(each.reshape(self._count, -1).view(np.uint8)) for each in arrays]

    def _activate(self, inner: Array) -> Array:
        if self._activation == "silu":  # fused with the product
            return inner
        if self._activation == "relu2":
            relu2(inner)
            return inner
        out = np.empty((len(inner), inner.shape[1] // 2), np.float32)
        if isinstance(self._activation, ClampedSwiglu):
            clamped_swiglu(inner, out, float(self._activation.alpha), float(self._activation.limit))
        else:
            gated_gelu(inner, out)
        return out


def _weights(matrix: Packed | PackedCodes) -> dict[str, Any]:
    """The fields in which experts differ."""
    return {name: each for name in ("panels", "scales", "bias") if (each := getattr(matrix, name, None)) is not None}


class _Stack:
    """One matrix of every expert, their panels one after another."""

    def __init__(self, like: Packed | PackedCodes, count: int, threads: int) -> None:
        def room(one: Array) -> Any:
            return aligned_zeros((count, *one.shape[isinstance(like, PackedCodes) :]), one.dtype.type)

        self.packed = like._replace(**{name: room(one) for name, one in _weights(like).items()})
        self._threads = threads

    def put(self, expert: int, matrix: Packed | PackedCodes) -> None:
        for name, stack in _weights(self.packed).items():
            stack[expert] = getattr(matrix, name)

    def __call__(self, x: Array, starts: Array) -> Array:
        if isinstance(self.packed, PackedCodes):
            return self.packed(x, starts, self._threads)
        out = np.empty((len(x), self.packed.bias.shape[1] * WIDTH), np.float32)
        multiply_groups(as_operand(x, self.packed.panels), starts, *self.packed, out, self._threads)
        return out


@kernel(parallel=False)
def sort_by_expert(x: Array, rows: Array, starts: Array, sorted_x: Array) -> int:
    """Expert e gets the rows of `sorted_x` from starts[e] up to starts[e + 1].

    `rows` comes as each token's experts, and ends as their rows. Those of other ranks' experts come after all that
    are filled, whose count is returned.
    """
    tokens, active = rows.shape
    for token in range(tokens):
        for rank in range(active):
            starts[rows[token, rank]] += 1
    # Counts become ends, and each end steps back to its start as the rows are placed.
    for expert in range(len(starts) - 1):
        starts[expert + 1] += starts[expert]
    for token in range(tokens):
        for rank in range(active):
            expert = rows[token, rank]
            starts[expert] -= 1
            rows[token, rank] = row = starts[expert]
            if expert < len(starts) - 1:
                for i in range(x.shape[1]):
                    sorted_x[row, i] = x[token, i]
    return int(starts[-1])


@kernel(parallel=True)
def multiply_groups(
    x: Array, starts: Array, panels: Array, scales: Array | None, sizes: Sizes, bias: Array, out: Array, threads: int
) -> None:
    for thread in prange(threads):
        _multiply_share(x, starts, panels, scales, sizes, bias, out, int64(thread), threads)


@allocating_helper
def _multiply_share(
    x: Array,
    starts: Array,
    panels: Array,
    scales: Array | None,
    sizes: Sizes,
    bias: Array,
    out: Array,
    thread: int,
    threads: int,
) -> None:
    """Each thread takes an equal run of all the experts' work."""
    work = 0
    for expert in range(len(panels)):
        work += count_work(starts[expert + 1] - starts[expert], panels[expert])
    low, high = work * thread // threads, work * (thread + 1) // threads
    for expert in range(len(panels)):
        top, bottom = starts[expert], starts[expert + 1]
        if top < bottom:
            own_scales, own_bias = _entry(scales, expert), bias[expert]
            multiply_panels(x[top:bottom], panels[expert], own_scales, sizes, own_bias, out[top:bottom], low, high)
            done = count_work(bottom - top, panels[expert])
            low, high = low - done, high - done


def _entry(array: Array | None, index: int) -> Array | None:
    return None if array is None else array[index]


@overload(_entry, strict=False)  # type: ignore[untyped-decorator]
def _choose_entry(array: Any, index: Any) -> Any:
    """By the array's type. Compiled as it stands, `_entry` would give a third type: an array that may be None."""
    return (lambda array, index: None) if array == types.none else (lambda array, index: array[index])


@kernel(parallel=False)
def combine(results: Array, rows: Array, shares: Array, out: Array) -> None:
    for token in range(len(rows)):
        for rank in range(rows.shape[1]):
            if rows[token, rank] < len(results):
                share, result = shares[token, rank], results[rows[token, rank]]
                for i in range(out.shape[1]):
                    out[token, i] += share * result[i]
