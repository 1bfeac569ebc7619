"""Where a model's tensors come from."""

import math
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from baton.checkpoint.quantization import Fp8Config
from baton.core.errors import BatonError
from baton.kernels.fp8 import FP8, Fp8Weight, Weight
from baton.models.shards import StoredTensor, list_tensors

ALL = slice(None)
# Dummy values repeat, since drawing billions would take minutes. A prime period keeps the rows apart.
_DUMMY_PERIOD = 1_000_003


class Weights(Protocol):
    """Several threads may use it at once."""

    def __contains__(self, name: str) -> bool: ...

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A range of a tensor whose whole has this shape. An FP8 matrix comes with the scales of that range."""


class StoredWeights:
    """Tensors that no layer asks for, such as `inv_freq` and `input_scale`, are never read."""

    def __init__(self, files: list[Path], fp8: Fp8Config | None) -> None:
        self._tensors, self._fp8 = list_tensors(files), fp8

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        stored = self._find(name)
        if stored.shape != shape:
            raise BatonError(f"the tensor {name} is {list(stored.shape)}, but config.json implies {list(shape)}.")
        # Whole rows are read even for some columns: one large read is faster than a small one for each row.
        values = stored.read(rows)[..., columns].contiguous()
        if values.dtype != FP8:
            return values
        if not self._fp8 or len(shape) != 2:
            raise BatonError(
                f"the tensor {name} is FP8, which needs a matrix and a quantization_config in config.json."
            )
        scales, block = self._scales(stored, self._fp8.block)
        return _with_scales(values, scales, block, range(shape[0])[rows], range(shape[1])[columns])

    def _scales(self, matrix: StoredTensor, block: tuple[int, int] | None) -> tuple[Tensor, tuple[int, int]]:
        """A grid of scales, and the rows and columns that each covers. Despite its name, `_inv` multiplies too."""
        stored, (rows, columns) = self._find(f"{matrix.name}_scale_inv", f"{matrix.name}_scale"), matrix.shape
        for height, width in [(rows, columns), (1, columns), *([block] if block else [])]:
            grid = math.ceil(rows / height), math.ceil(columns / width)
            if (*stored.shape, 1, 1)[: max(2, len(stored.shape))] == grid:
                return stored.read().float().view(grid), (height, width)
        raise BatonError(
            f"the tensor {stored.name} is {list(stored.shape)}, which is not one scale for a {[rows, columns]} matrix, "
            f"for each of its rows, or for each block that config.json names."
        )

    def _find(self, *names: str) -> StoredTensor:
        for name in names:
            if name in self._tensors:
                return self._tensors[name]
        raise BatonError(f"the checkpoint has no tensor {' or '.join(names)}; download the model again.")


class DummyWeights:
    """Random, but seeded by name, so that every worker has the same. Under an FP8 config, projections are FP8."""

    def __init__(self, dtype: str, fp8: Fp8Config | None) -> None:
        self._dtype, self._fp8 = getattr(torch, dtype), fp8

    def __contains__(self, name: str) -> bool:
        return True

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        count, spread = math.prod(shape), (3 / shape[-1]) ** 0.5
        uniform = 2 * torch.rand(min(count, _DUMMY_PERIOD), generator=generator) - 1

        def tiled(values: Tensor) -> Tensor:
            return values.repeat(math.ceil(count / len(values)))[:count].view(shape)[rows][..., columns].contiguous()

        if self._fp8 and name.endswith("_proj.weight"):
            block = shape[0], self._fp8.block[1] if self._fp8.block else shape[1]
            scales = torch.full((1, math.ceil(shape[1] / block[1])), spread)
            return _with_scales(tiled(uniform.to(FP8)), scales, block, range(shape[0])[rows], range(shape[1])[columns])
        is_norm = len(shape) == 1 and name.endswith("weight")
        return tiled((1 + uniform / 8 if is_norm else uniform * spread).to(self._dtype))


def _with_scales(values: Tensor, grid: Tensor, block: tuple[int, int], rows: range, columns: range) -> Fp8Weight:
    """`values` are these rows and columns of a matrix in which each block has a scale in `grid`."""
    height, width = block
    in_one_block = columns[0] // width == columns[-1] // width
    # Where the range starts inside a block, smaller groups keep every group within one block.
    group = len(columns) if in_one_block else math.gcd(width, columns.start)
    each_row = grid[torch.arange(rows.start, rows.stop) // height]
    return Fp8Weight(values, each_row[:, torch.arange(columns.start, columns.stop, group) // width], group)
