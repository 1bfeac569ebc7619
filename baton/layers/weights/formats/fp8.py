"""FP8, with a scale for each matrix, row or block."""

import math

import torch
from torch import Tensor

from baton.checkpoint.quantization import Fp8Config
from baton.core.errors import BatonError
from baton.kernels.weight import FP8, Fp8Weight, Weight
from baton.layers.weights.formats.plain import PROJECTIONS, LinearMethod
from baton.layers.weights.sources import ALL, DummyWeights, StoredWeights, Weights


class Fp8LinearMethod(LinearMethod):
    """Any matrix may have been left in 16 bits. One that was not comes with the scales of its range."""

    def __init__(self, weights: Weights, config: Fp8Config) -> None:
        super().__init__(weights)
        self._block = config.block

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        weights, first = self.weights, 0
        if isinstance(weights, DummyWeights) and name.endswith(PROJECTIONS):
            values = weights.tiled(weights.uniform(name, shape).to(FP8), shape, rows, columns)
            block = shape[0], self._block[1] if self._block else shape[1]
            grid = torch.full((1, math.ceil(shape[1] / block[1])), weights.spread(shape))
        elif isinstance(weights, StoredWeights) and weights.find(name).dtype == "F8_E4M3" and len(shape) == 2:
            index, count = weights.find(name).place
            values, first = weights.get(name, shape, rows, columns), index * shape[0]
            grid, block = self._scales(weights, name, count * shape[0], shape[1])
        else:
            return super().read(name, shape, rows, columns)
        return with_scales(values, grid, block, range(first, first + shape[0])[rows], range(shape[1])[columns])

    def _scales(self, weights: StoredWeights, name: str, rows: int, columns: int) -> tuple[Tensor, tuple[int, int]]:
        """A grid of scales, and the rows and columns that each covers. Despite its name, `_inv` multiplies too."""
        stored = weights.find(f"{name}_scale_inv", f"{name}_scale")
        for height, width in [(rows, columns), (1, columns), *([self._block] if self._block else [])]:
            grid = math.ceil(rows / height), math.ceil(columns / width)
            if (*stored.shape, 1, 1)[: max(2, len(stored.shape))] == grid:
                return stored.read().float().view(grid), (height, width)
        raise BatonError(
            f"the tensor {stored.name} is {list(stored.shape)}, which is not one scale for a {[rows, columns]} matrix, "
            f"for each of its rows, or for each block that config.json names."
        )


def with_scales(values: Tensor, grid: Tensor, block: tuple[int, int], rows: range, columns: range) -> Fp8Weight:
    """`values` are these rows and columns of a matrix in which each block has a scale in `grid`."""
    height, width = block
    in_one_block = columns[0] // width == columns[-1] // width
    # Where the range starts inside a block, smaller groups keep every group within one block.
    group = len(columns) if in_one_block else math.gcd(width, columns.start)
    each_row = grid[torch.arange(rows.start, rows.stop) // height]
    return Fp8Weight(values, each_row[:, torch.arange(columns.start, columns.stop, group) // width], group)
