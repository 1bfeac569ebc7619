"""Lays weights out in panels of WIDTH output columns, so that a thread reads straight through memory."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.arrays import aligned_zeros, as_array
from baton.kernels.cpu.quantized import PackedCodes, pack_codes
from baton.kernels.cpu.quantized.dots import best_dots
from baton.kernels.cpu.target import BFLOAT16_PAIRS, BFLOAT16_TERMS, WIDTH, Array
from baton.kernels.weight import FP8_AS_FLOAT16, Fp8Weight, QuantizedWeight, Weight


class Packed(NamedTuple):
    panels: Array
    scales: Array | None
    """Of an FP8 weight: panels too, with one entry for each `group` of the others' entries."""
    group: int
    bias: Array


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
    biases = _pack((torch.zeros(len(weight)) if bias is None else bias.float())[:, None], parts)
    if not isinstance(weight, Tensor):
        return Packed(_pack(weight.values, parts), _pack(weight.scales * FP8_AS_FLOAT16, parts), weight.group, biases)
    if dots and weight.dtype == torch.bfloat16 and not weight.shape[1] % 2:
        return Packed(_pack(weight.contiguous().view(torch.float32), parts).view(BFLOAT16_TERMS), None, 0, biases)
    return Packed(_pack(weight, parts), None, 0, biases)


def _ungated(matrix: Packed) -> Packed:
    """Each part of a panel as a panel of its own, so that the product applies no SiLU."""
    return Packed._make(
        each.reshape(-1, 1, *each.shape[2:]) if isinstance(each, np.ndarray) else each for each in matrix
    )


def _pack(weight: Tensor, parts: int) -> Array:
    """[parts * outputs, inputs] to [panel, part, inputs, column], with zeros past the last output."""
    inputs, halves = weight.shape[1], 2 if weight.dtype == torch.bfloat16 else 1
    rows: Array = as_array(weight).reshape(parts, -1, inputs)
    whole, left = divmod(rows.shape[1], WIDTH)
    panels = aligned_zeros((whole + bool(left), parts, inputs, WIDTH), rows.dtype.type)

    def fill(target: Array, source: Array) -> None:
        source = source.reshape(parts, len(target), halves, WIDTH // halves, inputs).transpose(1, 0, 4, 3, 2)
        for half in range(halves):
            target[..., half::halves] = source[..., half]

    fill(panels[:whole], rows[:, : whole * WIDTH])
    if left:  # padded apart, to spare a copy of the whole matrix
        last = aligned_zeros((parts, WIDTH, inputs), rows.dtype.type)
        last[:, :left] = rows[:, whole * WIDTH :]
        fill(panels[whole:], last)
    return panels.view(BFLOAT16_PAIRS) if halves == 2 else panels
