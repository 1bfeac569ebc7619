"""The activations that are not fused with their product, on rows of whole vectors.

A gated one takes a vector of gates and then its vector of ups, by turns.
"""

import numpy as np
from numba import prange

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.simd import Vector, exp, load, maximum, minimum, store
from baton.kernels.cpu.target import WIDTH, Array


@kernel(parallel=False)
def gelu(x: Array) -> None:
    for row in range(len(x)):
        for column in range(0, x.shape[1], WIDTH):
            store(x, (row, column), gelu_of(load(x, (row, column))))


@kernel(parallel=True)
def exact_gelu(x: Array) -> None:
    for row in prange(len(x)):
        _exact_gelu_row(x[row])


@helper
def _exact_gelu_row(row: Array) -> None:
    """The normal distribution's tail is by Abramowitz and Stegun's formula 26.2.17, which is right to 7.5e-8."""
    for column in range(0, len(row), WIDTH):
        x = load(row, (column,))
        size = minimum(20, maximum(0 - x, x))  # the tail is 0 by then, and infinity times 0 would be NaN
        t = 1 / (1 + size * 0.2316419)
        series = t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        tail = series * exp(size * size * -0.5) * (2 * np.pi) ** -0.5
        store(row, (column,), maximum(0, x) - size * tail)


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
            store(out, (row, column), gelu_of(load(x, (row, 2 * column))) * load(x, (row, 2 * column + WIDTH)))


@kernel(parallel=False)
def clamped_swiglu(x: Array, out: Array, alpha: float, limit: float) -> None:
    for row in range(len(out)):
        for column in range(0, out.shape[1], WIDTH):
            gate = minimum(limit, load(x, (row, 2 * column)))
            up = maximum(-limit, minimum(limit, load(x, (row, 2 * column + WIDTH))))
            store(out, (row, column), gate / (1 + exp(gate * -alpha)) * (up + 1))


@helper
def silu_of(x: Vector) -> Vector:
    return x / (1 + exp(0 - x))


@helper
def gelu_of(x: Vector) -> Vector:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    u = (x + x * x * x * 0.044715) * np.sqrt(2 / np.pi)
    return x / (1 + exp(u * -2))
