"""Products with integer and FP4 weights, which stay packed."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.kernels.cpu.arrays import CACHE_LINE, round_up
from baton.kernels.cpu.quantized.dots import Dots, best_dots
from baton.kernels.cpu.quantized.layout import TERMS, Layout, pack_panels
from baton.kernels.cpu.quantized.product import multiply, tile_bytes
from baton.kernels.cpu.quantized.tiles import compile_layout
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.weight import QuantizedWeight


class PackedCodes(NamedTuple):
    """One matrix of every expert, or of just one."""

    panels: Array
    """[expert, panel, part, bytes]"""
    plan: Array
    columns: int
    padding: int
    """The further columns that fill the last block."""
    order: Array | None

    @property
    def tile_bytes(self) -> int:
        return int(tile_bytes.py_func(self.plan))  # type: ignore[attr-defined]

    def __call__(self, x: Array, starts: Array, threads: int) -> Array:
        """Whole panels of outputs. Expert e has the rows from starts[e] up to starts[e + 1]."""
        if self.order is not None:
            x = x.take(self.order, axis=1)
        if self.padding:
            x = np.pad(x[:, : self.columns], ((0, 0), (0, self.padding)))
        out = np.empty((len(x), self.panels.shape[1] * WIDTH), np.float32)
        multiply(np.ascontiguousarray(x), starts, self.panels, self.plan, out, threads)
        return out


def pack_codes(
    weight: QuantizedWeight, bias: Tensor | None, parts: int, *, integers: bool, dots: Dots | None = None
) -> PackedCodes:
    """With `integers`, its inputs will be rounded to 8 bits."""
    layout = Layout.of(weight, integers)
    groups, columns = weight.scales.shape[1], round_up(weight.columns, layout.block)
    sizes = groups, columns // layout.block // groups, layout.record_bytes
    lines = columns // TERMS * layout.step_bytes // CACHE_LINE
    plan = np.array([*sizes, lines, *compile_layout(layout, dots or best_dots())], np.int64)
    order = None if weight.order is None else weight.order.numpy()
    return PackedCodes(
        pack_panels(weight, bias, parts, layout)[None], plan, weight.columns, columns - weight.columns, order
    )
