"""Qwen3-Next: Qwen3.5 with a delta net's projections stored together, one key head after another."""

import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Linear
from baton.layers.builder import LayerBuilder
from baton.models.qwen3_5 import Qwen3_5, Qwen3_5Layer


class Qwen3NextLayer(Qwen3_5Layer):
    def read_projections(self, build: LayerBuilder, name: str, spec: RecurrentSpec) -> tuple[Linear, Linear]:
        def read(part: str, first: int, second: int) -> Linear:
            """Each key head has `first` rows of one kind and `second` of another. The result has the kinds apart."""
            count, own = build.share(spec.key_heads, first + second)
            rows = torch.arange(own.start, own.stop).view(-1, first + second)
            apart = torch.cat([rows[:, :first].flatten(), rows[:, first:].flatten()])
            return build.gathered(f"{name}.{part}", count, apart)

        group = spec.value_heads // spec.key_heads
        return read("in_proj_qkvz", spec.conv_channels, group * spec.value_dim), read("in_proj_ba", group, group)


class Qwen3Next(Qwen3_5):
    layer_class = Qwen3NextLayer
