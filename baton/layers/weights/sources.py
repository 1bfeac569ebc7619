"""Where a model's tensors come from. Several threads may use a source at once."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from baton.core.errors import BatonError
from baton.layers.weights.shards import StoredTensor, list_tensors

ALL = slice(None)
# Dummy values repeat, since drawing billions would take minutes. A prime period keeps the rows apart.
_DUMMY_PERIOD = 1_000_003
_COMPARED_ROWS = 4096
_TEXT_MODEL = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
_FUSED_EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up|up|down)_proj(_scale|_scale_inv)?")


class StoredWeights:
    """Tensors that no layer asks for, such as `inv_freq` or a vision tower's, are never read."""

    def __init__(self, files: list[Path], renames: Mapping[str, str] | None = None) -> None:
        """`renames` has the usual word for each that a family's tensor names have in its place."""
        self.stored = stored = list_tensors(files)
        self._tensors = dict(form for each in stored.values() for form in _usual_forms(each, renames or {})) | stored

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """A range of a tensor whose whole has this shape."""
        stored = self.find(name)
        if stored.shape != shape:
            raise BatonError(
                f"the tensor {stored.name} is {list(stored.shape)}, but config.json implies {list(shape)}."
            )
        # Whole rows are read even for some columns: one large read is faster than a small one for each row.
        return stored.read(rows)[..., columns].contiguous()

    def differ(self, first: str, second: str) -> bool:
        """Whether both are there, with other values."""
        if first not in self or second not in self:
            return False
        a, b = self.find(first), self.find(second)
        pieces = (slice(row, row + _COMPARED_ROWS) for row in range(0, a.shape[0], _COMPARED_ROWS))
        return a.shape != b.shape or not all(torch.equal(a.read(r).float(), b.read(r).float()) for r in pieces)

    def find(self, *names: str) -> StoredTensor:
        for name in names:
            if name in self._tensors:
                return self._tensors[name]
        raise BatonError(f"the checkpoint has no tensor {' or '.join(names)}; download the model again.")


class DummyWeights:
    """Random, but seeded by name, so that every worker has the same."""

    def __init__(self, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)

    def __contains__(self, name: str) -> bool:
        return True

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Tensor:
        if len(shape) == 3 and rows != ALL:  # one of a stack of experts, which whole may be gigabytes
            return torch.stack([self.get(f"{name}.{n}", shape[1:], ALL, columns) for n in range(shape[0])[rows]])
        uniform, is_scale = self.uniform(name, shape), len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
        values = 1 + uniform / 8 if is_scale else uniform * self.spread(shape)
        return self.tiled(values.to(self._dtype), shape, rows, columns)

    def differ(self, first: str, second: str) -> bool:
        return False

    @staticmethod
    def uniform(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        return 2 * torch.rand(min(math.prod(shape), _DUMMY_PERIOD), generator=generator) - 1

    @staticmethod
    def spread(shape: tuple[int, ...]) -> float:
        """With it a product keeps its input's size."""
        return float((3 / shape[-1]) ** 0.5)

    @staticmethod
    def tiled(values: Tensor, shape: tuple[int, ...], rows: slice, columns: slice) -> Tensor:
        count = math.prod(shape)
        return values.repeat(math.ceil(count / len(values)))[:count].view(shape)[rows][..., columns].contiguous()


Weights = StoredWeights | DummyWeights


def _usual_forms(tensor: StoredTensor, renames: Mapping[str, str]) -> Iterator[tuple[str, StoredTensor]]:
    """It under the names that a plain text model's checkpoint has, in which each expert's matrices lie apart."""
    bare = _TEXT_MODEL.sub("", ".".join(renames.get(word, word) for word in tensor.name.split(".")), count=1)
    name = bare if bare.startswith("lm_head.") else f"model.{bare}"
    yield name, tensor
    if (fused := _FUSED_EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
        parts, (experts, rows, columns), scale = fused[2].split("_"), tensor.shape, fused[3] or ""
        pieces = 1 if scale else len(parts)  # a block of scales may reach from the gate into the up projection
        size, shape = tensor.num_bytes // max(1, experts * pieces), (rows // pieces, columns)
        for expert, (index, part) in product(range(0 if rows % pieces else experts), enumerate(parts)):
            offset = tensor.offset + (expert * pieces + index % pieces) * size
            own = replace(tensor, offset=offset, num_bytes=size, shape=shape, place=(index, len(parts)))
            yield f"{fused[1]}.{expert}.{part}_proj.weight{scale}", own
