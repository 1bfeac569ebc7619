"""What every backend's recurrent mixers take: a layer's weights, and the pool of recurrent states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import RecurrentSpec

L2_NORM_EPS = 1e-6
_LINE_FLOATS = 16


@dataclass(frozen=True)
class DeltaNetWeights:
    """On the CPU, in any float type."""

    spec: RecurrentSpec
    """This rank's."""
    conv: Tensor
    """[key_heads, conv_width, conv_channels]. The last tap multiplies the current token."""
    a_log: Tensor
    """[value_heads]"""
    dt_bias: Tensor
    """[value_heads]"""
    norm: Tensor
    """[value_dim]"""
    eps: float


@dataclass(frozen=True)
class Mamba2Weights:
    """On the CPU, in any float type."""

    spec: RecurrentSpec
    """This rank's."""
    conv: Tensor
    """[key_heads, conv_width, conv_channels]. The last tap multiplies the current token."""
    conv_bias: Tensor
    """[key_heads, conv_channels]"""
    a_log: Tensor
    """[value_heads]"""
    dt_bias: Tensor
    """[value_heads]"""
    dt_limit: tuple[float, float]
    skip: Tensor
    """[value_heads], the paper's D."""
    norm: Tensor
    """[value_heads * value_dim]. The values of one key head are normed together."""
    eps: float


@dataclass(frozen=True)
class ShortConvWeights:
    """As Mamba2's first three."""

    spec: RecurrentSpec
    conv: Tensor
    conv_bias: Tensor


class StatePool:
    """`conv` is [block, layer, key head, past token, channel], with the oldest token first.

    `state` is [block, layer, value head, key_dim, value_dim]. Both are float32. Without keys, it is empty.
    """

    def __init__(self, spec: RecurrentSpec, layers: int, blocks: int, device: torch.device | str) -> None:
        self._parts = [_zeros((blocks, *part.shape(layers)), torch.device(device)) for part in spec.parts("float32")]
        self.conv = self._parts[0][:, 0]
        self.state = self._parts[1][:, 0] if spec.key_dim else self.conv.new_empty(0)

    def gather(self, blocks: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
        """A copy of each part, as [len(blocks), *part.shape(layers)]. `blocks` is on the pool's device."""
        if not self.state.is_cpu:
            return [own.index_select(0, blocks) for own in self._parts]
        into = into or [own.new_empty(len(blocks), *own.shape[1:]) for own in self._parts]
        # By numpy: a torch copy from an I/O thread would start a second thread pool against the kernels'.
        for own, target in zip(self._parts, into, strict=True):
            np.take(own.numpy(), blocks.numpy(), axis=0, out=target.numpy(), mode="clip")
        return into

    def scatter(self, blocks: Tensor, parts: Sequence[Tensor]) -> None:
        for own, part in zip(self._parts, parts, strict=True):
            if own.is_cpu:
                own.numpy()[blocks.numpy()] = part.numpy()
            else:
                own.index_copy_(0, blocks.long(), part)


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=torch.float32, device=device)
    # Numpy's pages cost nothing until they are written. A kernel's vectors want the start on a cache line.
    raw = np.zeros(math.prod(shape) + _LINE_FLOATS, np.float32)
    start = -raw.ctypes.data // raw.itemsize % _LINE_FLOATS
    return torch.from_numpy(raw[start : start + math.prod(shape)].reshape(shape))
