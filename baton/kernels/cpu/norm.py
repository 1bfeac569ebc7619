"""Norms. Those of the residual stream are fused with its add."""

import numpy as np
from numba import prange
from torch import Tensor

from baton.kernels.cpu.arrays import as_array
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.simd import store_rounded
from baton.kernels.cpu.target import Array


class FusedAddNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = as_array(weight.float()), eps

    def __call__(self, residual: Array, update: Array) -> Array:
        out = np.empty(residual.shape, np.float32)
        add_norm(residual, update, self.weight, self.eps, out)
        return out


class FusedAddLayerNorm:
    def __init__(self, weight: Tensor, bias: Tensor, eps: float) -> None:
        self._weight, self._bias, self._eps = as_array(weight.float()), as_array(bias.float()), eps

    def __call__(self, residual: Array, update: Array) -> Array:
        out = np.empty(residual.shape, np.float32)
        add_layer_norm(residual, update, self._weight, self._bias, self._eps, out)
        return out


class HeadNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = as_array(weight.float()), eps

    def __call__(self, x: Array) -> Array:
        head_norm(x, self.weight, self.eps)
        return x


@kernel(parallel=False)
def add_norm(residual: Array, update: Array, weight: Array, eps: float, out: Array) -> None:
    add_norm_rows(residual, update, weight, eps, out, 0, len(residual))


@helper
def add_norm_rows(residual: Array, update: Array, weight: Array, eps: float, out: Array, first: int, end: int) -> None:
    for row in range(first, end):
        squares = np.float32(0)
        for i in range(len(weight)):
            residual[row, i] += update[row, i]
            squares += residual[row, i] * residual[row, i]
        scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            store_rounded(out, (row, i), residual[row, i] * scale * weight[i])


@kernel(parallel=True)
def add_layer_norm(residual: Array, update: Array, weight: Array, bias: Array, eps: float, out: Array) -> None:
    for row in prange(len(residual)):
        _add_layer_norm_row(residual[row], update[row], weight, bias, eps, out[row])


@helper
def _add_layer_norm_row(residual: Array, update: Array, weight: Array, bias: Array, eps: float, out: Array) -> None:
    total = squares = np.float32(0)
    for i in range(len(weight)):
        residual[i] += update[i]
        total += residual[i]
    mean = np.float32(total / len(weight))
    for i in range(len(weight)):
        out[i] = residual[i] - mean
        squares += out[i] * out[i]
    scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
    for i in range(len(weight)):
        out[i] = out[i] * scale * weight[i] + bias[i]


@kernel(parallel=False)
def head_norm(x: Array, weight: Array, eps: float) -> None:
    head_norm_rows(x, weight, eps, 0, len(x))


@helper
def head_norm_rows(x: Array, weight: Array, eps: float, first: int, end: int) -> None:
    heads, dim = weight.shape
    for row in range(first, end):
        for head in range(heads):
            values, squares = x[row, head * dim :], np.float32(0)
            for i in range(dim):
                squares += values[i] * values[i]
            scale = np.float32(1 / np.sqrt(squares / dim + eps))
            for i in range(dim):
                values[i] *= scale * weight[head, i]
