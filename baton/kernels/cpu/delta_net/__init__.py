"""The gated delta net in one call. A thread takes one key head of one sequence from the convolution to the norm."""

import numpy as np
from torch import Tensor

from baton.kernels.cpu.arrays import aligned_zeros, as_array, round_up
from baton.kernels.cpu.delta_net.schedule import delta_net
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.recurrent import DeltaNetWeights, StatePool


class CpuDeltaNet:
    def __init__(self, weights: DeltaNetWeights, threads: int) -> None:
        self._heads, self._threads = (weights.spec.value_heads, weights.spec.value_dim), threads
        rates = np.stack([as_array(weights.a_log.float().exp()), as_array(weights.dt_bias.float())])
        self._weights = _padded(weights.conv), rates, _padded(weights.norm), weights.eps

    def __call__(
        self,
        qkvz: Array,
        ba: Array,
        pool: StatePool,
        layer: int,
        starts: Tensor,
        positions: Tensor,
        blocks: Tensor,
        table_starts: Tensor,
    ) -> Array:
        out = np.empty((len(qkvz), *self._heads), np.float32)
        batch = starts.numpy(), positions.numpy(), blocks[table_starts[0] :].numpy()
        delta_net(qkvz, ba, self._weights, pool.conv.numpy(), pool.state.numpy(), layer, batch, out, self._threads)
        return out.reshape(len(qkvz), -1)


def _padded(weight: Tensor) -> Array:
    *outer, width = weight.shape
    array = aligned_zeros((*outer, round_up(width, WIDTH)), np.float32)
    array[..., :width] = as_array(weight.float())
    return array
