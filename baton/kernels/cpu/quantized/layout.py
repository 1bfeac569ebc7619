"""How a `QuantizedWeight` lies in memory, and the activations that it multiplies.

A panel is for PANEL outputs, which are two vectors. Codes come as a word of TERMS consecutive terms for each output.
With four bits, the first half of a vector has the low bits of each byte and the second half the high ones. Their cache
lines are dealt out to the streams in turn. After those come all the panels' headers: the biases, any row scales, and
then each group's scales and any zero points.

Activations come as [block, row, record], in whole tiles of ROWS rows. A record has a block's terms of one row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.arrays import CACHE_LINE, aligned_zeros, as_array, round_up
from baton.kernels.cpu.target import STREAM_AHEAD, STREAMS, WIDTH, Array
from baton.kernels.weight import QuantizedWeight

TERMS = 4
# A square tile has the fewest loads for its products, and on Ice Lake they are what limits it.
PANEL, ROWS = 2 * WIDTH, 4
# The words that follow a record's 8-bit terms. The last is there only for weights with zero points.
START_LOW, START_HIGH, SCALE, OFFSET, TOTAL = range(5)
_INTEGER_BLOCK, _FLOAT_BLOCK = 32, 8
_CACHE_WAY = 4096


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
    def block_lines(self) -> int:
        return self.block // TERMS * self.step_bytes // CACHE_LINE

    @property
    def streams(self) -> int:
        return min(STREAMS, self.block_lines)

    @property
    def record_bytes(self) -> int:
        return self.block + 4 * (TOTAL + self.has_zeros) if self.integers else 4 * self.block


class Extents(NamedTuple):
    """Where a matrix's panels lie, in bytes."""

    panels: int
    stream: int
    """From one stream to the next."""
    run: int
    """Of one panel in a stream."""
    headers: int
    header: int


def pack_panels(weight: QuantizedWeight, bias: Tensor | None, parts: int, layout: Layout) -> tuple[Array, Extents]:
    """Outputs past the last are zero, and a lone group is padded to whole blocks.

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

    headers = np.concatenate([joined(once, 1), joined(by_group, groups)], axis=1)
    lines = joined([codes.view(np.uint32)], 1).reshape(-1, layout.streams, CACHE_LINE).swapaxes(0, 1)
    if (stream := lines[0].size) >= _CACHE_WAY:  # at an odd multiple, the streams fall in different sets of the cache
        stream = (-(-stream // STREAM_AHEAD) | 1) * STREAM_AHEAD
    extents = Extents(len(codes), stream, lines[0].size // len(codes), len(lines) * stream, headers.shape[1])
    memory = aligned_zeros((round_up(extents.headers + headers.size, CACHE_LINE),), np.uint8)
    memory[: extents.headers].reshape(len(lines), -1, CACHE_LINE)[:, : lines.shape[1]] = lines
    memory[extents.headers :][: headers.size] = headers.ravel()
    return memory, extents
