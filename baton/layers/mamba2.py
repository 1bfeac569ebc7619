"""Mamba2: a short convolution, then a state for each head that decays at a rate which each token chooses."""

import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Activations, Batch
from baton.kernels.recurrent import Mamba2Weights
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder


class Mamba2:
    """A rank holds some of the groups, each with the heads that share its B and C."""

    def __init__(self, build: LayerBuilder, name: str, index: int, spec: RecurrentSpec) -> None:
        settings, own, groups = build.config.settings, spec.for_rank(build.split), build.split.share(spec.key_heads)
        inner, keys, bias = spec.value_heads * spec.value_dim, spec.key_heads * spec.key_dim, settings["use_bias"]
        sizes = [inner, inner, keys, keys, spec.value_heads]
        z, x, b, c, dt = (
            rows.view(spec.key_heads, -1)[groups.start : groups.stop]
            for rows in torch.split(torch.arange(sum(sizes)), sizes)
        )
        convolved = torch.cat([c, b, x], dim=1)
        rows = torch.cat([each.flatten() for each in (convolved, z, dt)])
        self._index, self._in = index, build.gathered(f"{name}.in_proj", sum(sizes), rows, bias=bias)

        channels, heads = inner + 2 * keys, dt.flatten() - sum(sizes[:-1])
        conv = build.tensor(f"{name}.conv1d.weight", channels, 1, spec.conv_width)[convolved - inner, 0]
        conv_bias = (
            build.tensor(f"{name}.conv1d.bias", channels) if settings["use_conv_bias"] else torch.zeros(channels)
        )
        a_log, dt_bias, skip = (
            build.tensor(f"{name}.{part}", spec.value_heads)[heads] for part in ("A_log", "dt_bias", "D")
        )
        weights = Mamba2Weights(
            spec=own,
            conv=conv.mT.contiguous(),
            conv_bias=conv_bias[convolved - inner],
            a_log=a_log,
            dt_bias=dt_bias,
            dt_limit=(float(settings["time_step_limit"][0]), float(settings["time_step_limit"][1])),
            skip=skip,
            norm=build.tensor(f"{name}.norm.weight", inner)[z.flatten()],
            eps=build.config.norm_eps,
        )
        self._scan = build.ops.mamba2(weights)
        out = build.row_linear(f"{name}.out_proj", build.share(spec.value_heads, spec.value_dim), bias=bias)
        self._out = build.all_reduced(out)

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        return self._out(self._scan(self._in(x), caches[self._index], batch))
