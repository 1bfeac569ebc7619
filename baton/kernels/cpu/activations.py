"""The activations that are not fused with their product, on rows of whole vectors.

A gated one takes a vector of gates and then its vector of ups, by turns.
"""

import numpy as np

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.simd import Vector, exp, load, maximum, minimum, store
from baton.kernels.cpu.target import WIDTH, Array


@kernel(parallel=False)
def gelu(x: Array) -> None:
    for row in range(len(x)):
        for column in range(0, x.shape[1], WIDTH):
            store(x, (row, column), _gelu(load(x, (row, column))))


@kernel(parallel=False)
def relu2(x: Array) -> None:
    for row in range(len(x)):
        for column in range(0, x.shape[1], WIDTH):
            positive = maximum(0, load(x, (row, column)))
            store(x, (row, column), positive * positive)


@kernel(parallel=False)
def gated_gelu(x: Array, out: Array) -> None:
    for row in range(len(out)):
        for column in range(0, out.shape[1], WIDTH):
            store(out, (row, column), _gelu(load(x, (row, 2 * column))) * load(x, (row, 2 * column + WIDTH)))


@kernel(parallel=False)
def clamped_swiglu(x: Array, out: Array, alpha: float, limit: float) -> None:
    for row in range(len(out)):
        for column in range(0, out.shape[1], WIDTH):
            gate = minimum(limit, load(x, (row, 2 * column)))
            up = maximum(-limit, minimum(limit, load(x, (row, 2 * column + WIDTH))))
            store(out, (row, column), gate / (1 + exp(gate * -alpha)) * (up + 1))


@helper
def _gelu(x: Vector) -> Vector:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    u = (x + x * x * x * 0.044715) * np.sqrt(2 / np.pi)
    return x / (1 + exp(u * -2))
