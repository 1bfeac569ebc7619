"""The gated delta net: a short convolution, then a linear attention whose whole past is a matrix for each head."""

import torch
from torch import Tensor

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Activations, Batch, Linear
from baton.kernels.recurrent import DeltaNetWeights
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder


class GatedDeltaNet:
    """A rank holds some of the key heads, each with the value heads that share it."""

    def __init__(
        self, build: LayerBuilder, name: str, index: int, spec: RecurrentSpec, qkvz: Linear, ba: Linear
    ) -> None:
        """`qkvz` and `ba` are this rank's input projections, with their rows as `DeltaNet` wants them."""
        ops, own, heads = build.ops, spec.for_rank(build.split), build.split.share(spec.value_heads)
        conv = build.tensor(f"{name}.conv1d.weight", spec.key_heads * spec.conv_channels, 1, spec.conv_width)
        conv = torch.cat([conv[rows.start : rows.stop] for rows in qkv_rows(build, spec)])[by_key_head(own)]
        mine = slice(heads.start, heads.stop)
        weights = DeltaNetWeights(
            own,
            conv.view(own.key_heads, own.conv_channels, own.conv_width).mT.contiguous(),
            build.tensor(f"{name}.A_log", spec.value_heads, rows=mine),
            build.tensor(f"{name}.dt_bias", spec.value_heads, rows=mine),
            build.tensor(f"{name}.norm.weight", spec.value_dim),
            build.config.norm_eps,
        )
        # Apart, since FP8 checkpoints leave the small one in 16 bits.
        self._qkvz, self._ba = qkvz, ba
        self._index, self._net = index, ops.delta_net(weights)
        out = build.row_linear(f"{name}.out_proj", build.share(spec.value_heads, spec.value_dim))
        self._out = build.all_reduced(out)

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        return self._out(self._net(self._qkvz(x), self._ba(x), caches[self._index], batch))


def qkv_rows(build: LayerBuilder, spec: RecurrentSpec) -> list[range]:
    """This rank's, of a tensor that has all the queries, then all the keys, then all the values."""
    (size, keys), (_, values) = build.share(spec.key_heads, spec.key_dim), build.share(spec.value_heads, spec.value_dim)
    return [range(n * size + rows.start, n * size + rows.stop) for n, rows in enumerate((keys, keys, values))]


def by_key_head(spec: RecurrentSpec) -> Tensor:
    """The order of such a tensor's rows in which each key head has its query, its key and its values together."""
    size = spec.key_heads * spec.key_dim
    parts = torch.arange(spec.key_heads * spec.conv_channels).tensor_split([size, 2 * size])
    return torch.cat([part.view(spec.key_heads, -1) for part in parts], dim=1).flatten()
