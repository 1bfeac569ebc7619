"""Lays weights out in panels of WIDTH output columns, so that a thread reads straight through each stream."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.arrays import aligned_zeros, as_array
from baton.kernels.cpu.quantized import PackedCodes, pack_codes
from baton.kernels.cpu.quantized.dots import best_dots
from baton.kernels.cpu.target import BFLOAT16_PAIRS, BFLOAT16_TERMS, STREAMS, WIDTH, Array
from baton.kernels.weight import FP8_AS_FLOAT16, Fp8Weight, QuantizedWeight, Weight

Sizes = tuple[int, int]
"""A matrix's inputs, and for FP8 how many of them share a scale."""

_PANELS_AT_ONCE = 8


class Packed(NamedTuple):
    panels: Array
    """[stream, panel, part, step, column]. Input k is step k // STREAMS of stream k % STREAMS."""
    scales: Array | None
    """Of an FP8 weight: [panel, part, index, column], with one index for each group of inputs."""
    sizes: Sizes
    bias: Array
    """[panel, part, 1, column]"""


class Packer(NamedTuple):
    """Packs any weight, for products that round their inputs or do not."""

    dots: bool
    """To bfloat16, for bfloat16 weights."""
    integers: bool
    """To 8 bits, for integer and FP4 weights."""

    def __call__(self, weight: Weight, bias: Tensor | None, parts: int, *, silu: bool = True) -> Packed | PackedCodes:
        """Two parts are gates and ups. Without `silu`, the product gives a vector of each by turns."""
        if isinstance(weight, QuantizedWeight):
            return pack_codes(weight, bias, parts, best_dots(), integers=self.integers, silu=silu)
        packed = pack_weight(weight, bias, parts, dots=self.dots)
        return packed if silu else _ungated(packed)


def pack_weight(weight: Tensor | Fp8Weight, bias: Tensor | None, parts: int, *, dots: bool) -> Packed:
    """With `dots`, a bfloat16 weight is laid out for dot instructions, and so its inputs will be rounded."""
    biases = _pack((torch.zeros(len(weight)) if bias is None else bias.float())[:, None], parts, 1)[0]
    if not isinstance(weight, Tensor):
        scales = _pack(weight.scales * FP8_AS_FLOAT16, parts, 1)[0]
        return Packed(_pack(weight.values, parts), scales, (weight.values.shape[1], weight.group), biases)
    sizes = weight.shape[1], 0
    if dots and weight.dtype == torch.bfloat16 and not weight.shape[1] % 2:
        return Packed(_pack(weight.contiguous().view(torch.float32), parts).view(BFLOAT16_TERMS), None, sizes, biases)
    return Packed(_pack(weight, parts), None, sizes, biases)


def _ungated(matrix: Packed) -> Packed:
    """Each part of a panel as a panel of its own, so that the product applies no SiLU."""
    return Packed._make(
        each.reshape(*each.shape[:-4], -1, 1, *each.shape[-2:]) if isinstance(each, np.ndarray) else each
        for each in matrix
    )


def _pack(weight: Tensor, parts: int, streams: int = STREAMS) -> Array:
    """[parts * outputs, inputs] to [stream, panel, part, step, column], with zeros past the last output and input."""
    inputs, halves = weight.shape[1], 2 if weight.dtype == torch.bfloat16 else 1
    rows: Array = as_array(weight).reshape(parts, -1, inputs)
    whole, left = divmod(rows.shape[1], WIDTH)
    panels = aligned_zeros((streams, whole + bool(left), parts, -(-inputs // streams), WIDTH), rows.dtype.type)

    def fill(first: int, source: Array) -> None:
        source = source.reshape(parts, -1, halves, WIDTH // halves, inputs).transpose(1, 0, 4, 3, 2)
        # A few panels at a time, which stay in the cache while each stream takes its share.
        for start, stream, half in product(range(0, len(source), _PANELS_AT_ONCE), range(streams), range(halves)):
            own = source[start : start + _PANELS_AT_ONCE, :, stream::streams, :, half]
            panels[stream, first + start :][: len(own), :, : own.shape[2], half::halves] = own

    fill(0, rows[:, : whole * WIDTH])
    if left:  # padded apart, to spare a copy of the whole matrix
        last = aligned_zeros((parts, WIDTH, inputs), rows.dtype.type)
        last[:, :left] = rows[:, whole * WIDTH :]
        fill(whole, last)
    return panels.view(BFLOAT16_PAIRS) if halves == 2 else panels
