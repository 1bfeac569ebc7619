"""How a `QuantizedWeight` lies in memory, and the activations that it multiplies.

A panel is one run of bytes for PANEL outputs, which are two vectors: their biases, any row scales, and then each
group's scales, any zero points, and codes. Codes come as a word of TERMS consecutive terms for each output. With four
bits, the first half of a vector has the low bits of each byte and the second half the high ones.

Activations come in tiles of ROWS rows, as [block, row, record]. A record has a block's terms of one row.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.arrays import CACHE_LINE, aligned_zeros, as_array, round_up
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.weight import QuantizedWeight

TERMS = 4
# A square tile has the fewest loads for its products, and on Ice Lake they are what limits it.
PANEL, ROWS = 2 * WIDTH, 4
# The words that follow a record's 8-bit terms. The last is there only for weights with zero points.
START_LOW, START_HIGH, SCALE, OFFSET, TOTAL = range(5)
_INTEGER_BLOCK, _FLOAT_BLOCK = 32, 8


@dataclass(frozen=True)
class Layout:
    """All that a product's machine code depends on."""

    kind: str
    scale_type: torch.dtype
    has_zeros: bool
    has_row_scales: bool
    integers: bool
    """Whether activations are rounded to 8 bits, with a scale for each block."""
    block: int

    @classmethod
    def of(cls, weight: QuantizedWeight, integers: bool) -> "Layout":
        block = _INTEGER_BLOCK if integers else _FLOAT_BLOCK
        if weight.group % block and weight.group < weight.columns:
            block //= 2
        extras = weight.zeros is not None, weight.row_scales is not None
        return cls(weight.kind, weight.scales.dtype, *extras, integers, block)

    @property
    def step_bytes(self) -> int:
        """Of a panel's codes for TERMS terms."""
        return PANEL * TERMS // (1 if self.kind == "int8" else 2)

    @property
    def record_bytes(self) -> int:
        return self.block + 4 * (TOTAL + self.has_zeros) if self.integers else 4 * self.block


def pack_panels(weight: QuantizedWeight, bias: Tensor | None, parts: int, layout: Layout) -> Array:
    """uint8, [panel, bytes]. Outputs past the last are zero, and a lone group is padded to whole blocks.

    With two parts, a panel has a vector of each.
    """
    groups, each_part = weight.scales.shape[1], PANEL // parts

    def by_panel(rows: Array) -> Array:
        rows = rows.reshape(parts, len(weight) // parts, -1)
        if spare := -rows.shape[1] % each_part:
            rows = np.pad(rows, ((0, 0), (0, spare), (0, 0)))
        return rows.reshape(parts, -1, each_part, rows.shape[2]).swapaxes(0, 1).reshape(-1, PANEL, rows.shape[2])

    codes = by_panel(as_array(weight.values))
    if layout.kind != "int8":
        low, high = np.split(codes.reshape(-1, WIDTH, codes.shape[2]), 2, axis=1)
        codes = np.stack([low & 15 | high << 4, low >> 4 | high & 240], axis=3).reshape(len(codes), PANEL // 2, -1)
    if spare := -weight.columns % layout.block:
        codes = np.pad(codes, ((0, 0), (0, 0), (0, spare)))
    bias = torch.zeros(len(weight)) if bias is None else bias.float()
    once = [by_panel(as_array(each)) for each in (bias, weight.row_scales) if each is not None]
    by_group = [by_panel(as_array(each)) for each in (weight.scales, weight.zeros) if each is not None]

    def joined(fields: list[Array], count: int) -> Array:
        turned = (np.ascontiguousarray(each.swapaxes(1, 2)).view(np.uint8) for each in fields)
        return np.concatenate([each.reshape(len(codes), count, -1) for each in turned], axis=2).reshape(len(codes), -1)

    runs = joined(once, 1), joined([*by_group, codes.view(np.uint32)], groups)
    size = sum(each.shape[1] for each in runs)
    panels = aligned_zeros((len(codes), round_up(size, CACHE_LINE)), np.uint8)
    np.concatenate(runs, axis=1, out=panels[:, :size])
    return panels
