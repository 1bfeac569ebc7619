"""The recurrent mixers, each in one call.

The gated delta net and Mamba2 are one kernel. A thread takes one key head of one sequence from the convolution to the
norm.
"""

import math

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.arrays import aligned_zeros, as_array, round_up, tokens_of
from baton.kernels.cpu.recurrent.schedule import scan
from baton.kernels.cpu.recurrent.short_conv import short_conv
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.interface import Batch, LayerCache
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights


class _Scan:
    def __init__(self, weights: DeltaNetWeights | Mamba2Weights, threads: int) -> None:
        spec, is_delta = weights.spec, isinstance(weights, DeltaNetWeights)
        if isinstance(weights, Mamba2Weights):
            conv_bias, skip, limits = weights.conv_bias, weights.skip, weights.dt_limit
        else:
            conv_bias, skip, limits = torch.zeros_like(weights.conv[:, 0]), torch.zeros(spec.value_heads), (0, math.inf)
        rates = torch.stack([weights.a_log.float().exp(), weights.dt_bias.float(), skip.float()])
        arrays = _taps(weights.conv, conv_bias), as_array(rates), _padded(weights.norm.reshape(-1, spec.value_dim))
        self._weights = *arrays, float(weights.eps), float(limits[0]), float(limits[1]), is_delta
        self._heads, self._threads = (spec.value_heads, spec.value_dim), threads

    def _run(self, qkvz: Array, ba: Array, cache: LayerCache, batch: Batch) -> Array:
        (pool, layer, table), out = cache, np.empty((len(qkvz), *self._heads), np.float32)
        past, states, arrays = pool.conv.numpy(), pool.state.numpy(), tokens_of(batch)[table]
        scan(qkvz, ba, self._weights, past, states, layer, arrays, out, self._threads)
        return out.reshape(len(qkvz), -1)


class CpuDeltaNet(_Scan):
    def __call__(self, qkvz: Array, ba: Array, cache: LayerCache, batch: Batch) -> Array:
        return self._run(qkvz, ba, cache, batch)


class CpuMamba2(_Scan):
    def __call__(self, projected: Array, cache: LayerCache, batch: Batch) -> Array:
        return self._run(projected, projected, cache, batch)  # dt ends a row, as the delta net's a does


class CpuShortConv:
    def __init__(self, weights: ShortConvWeights) -> None:
        self._taps = _taps(weights.conv, weights.conv_bias)

    def __call__(self, projected: Array, cache: LayerCache, batch: Batch) -> Array:
        out = np.empty((len(projected), projected.shape[1] // 3), np.float32)
        short_conv(projected, self._taps, cache.pool.conv.numpy(), cache.layer, tokens_of(batch)[cache.table], out)
        return out


def _taps(conv: Tensor, bias: Tensor) -> Array:
    """[key head, each tap and then the bias, channel]"""
    return _padded(torch.cat([conv.float(), bias[:, None].float()], dim=1))


def _padded(weight: Tensor) -> Array:
    *outer, width = weight.shape
    array = aligned_zeros((*outer, round_up(width, WIDTH)), np.float32)
    array[..., :width] = as_array(weight.float())
    return array
