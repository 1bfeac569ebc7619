"""MXFP4 as gpt-oss stores it."""

import math

import torch

from baton.core.errors import BatonError
from baton.kernels.weight import MXFP4_GROUP, Weight, mxfp4_weight
from baton.layers.weights.formats.plain import LinearMethod
from baton.layers.weights.sources import ALL, DummyWeights


class Mxfp4LinearMethod(LinearMethod):
    """Only stacks of experts are MXFP4."""

    def read_stacked(self, name: str, shape: tuple[int, int, int], expert: int, columns: slice = ALL) -> Weight:
        """`columns` must be whole groups."""
        grid, own = (*shape[:2], shape[2] // MXFP4_GROUP), slice(expert, expert + 1)
        if isinstance(self.weights, DummyWeights):
            size = (*grid[1:], MXFP4_GROUP // 2)
            codes = (127.5 + 127.5 * self.weights.uniform(f"{name}.{expert}", size)).byte()
            values = self.weights.tiled(codes, size, ALL, ALL)
            scales = torch.full(grid[1:], 125 + round(math.log2(self.weights.spread(shape))), dtype=torch.uint8)
        else:
            values = self.weights.get(f"{name}_blocks", (*grid, MXFP4_GROUP // 2), own)[0]
            scales = self.weights.get(f"{name}_scales", grid, own)[0]
        if not values.dtype == scales.dtype == torch.uint8:
            raise BatonError(f"the tensors {name}_blocks and {name}_scales must be U8, as MXFP4 is stored.")
        groups = slice(*(bound // MXFP4_GROUP for bound in columns.indices(shape[2])[:2]))
        return mxfp4_weight(values[:, groups].flatten(1).contiguous(), scales[:, groups].contiguous())
