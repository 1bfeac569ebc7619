"""Products with integer and FP4 weights, which stay packed."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.kernels.cpu.arrays import round_up
from baton.kernels.cpu.quantized.dots import Dots
from baton.kernels.cpu.quantized.layout import Layout, pack_panels
from baton.kernels.cpu.quantized.product import multiply, tile_bytes
from baton.kernels.cpu.quantized.tiles import compile_layout
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.weight import QuantizedWeight


class PackedCodes(NamedTuple):
    """One matrix of every expert, or of just one."""

    panels: Array
    """[expert, bytes]"""
    plan: Array
    columns: int
    padding: int
    """The further columns that fill the last block."""
    order: Array | None
    width: int
    """Of its result, in whole vectors."""

    @property
    def tile_bytes(self) -> int:
        return int(tile_bytes.py_func(self.plan))  # type: ignore[attr-defined]

    def __call__(self, x: Array, starts: Array, threads: int) -> Array:
        """Expert e has the rows from starts[e] up to starts[e + 1]."""
        if self.order is not None:
            x = x.take(self.order, axis=1)
        if self.padding:
            x = np.pad(x[:, : self.columns], ((0, 0), (0, self.padding)))
        out = np.empty((len(x), self.width), np.float32)
        multiply(np.ascontiguousarray(x), starts, self.panels, self.plan, out, threads)
        return out


def pack_codes(
    weight: QuantizedWeight, bias: Tensor | None, parts: int, dots: Dots, *, integers: bool, silu: bool = True
) -> PackedCodes:
    """With `integers`, its inputs will be rounded to 8 bits. Without `silu`, two parts give their vectors by turns."""
    layout, is_gated = Layout.of(weight, integers), parts > 1 and silu
    groups, columns = weight.scales.shape[1], round_up(weight.columns, layout.block)
    sizes = groups, columns // layout.block // groups, layout.record_bytes
    panels, extents = pack_panels(weight, bias, parts, layout)
    return PackedCodes(
        panels=panels[None],
        plan=np.array([*sizes, *extents, is_gated, *compile_layout(layout, dots)], np.int64),
        columns=weight.columns,
        padding=columns - weight.columns,
        order=None if weight.order is None else weight.order.numpy(),
        width=round_up(len(weight) // parts, WIDTH) * (1 if is_gated else parts),
    )
