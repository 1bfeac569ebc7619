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
from baton.layers.weights.shards import FLOATS, StoredTensor, list_tensors

ALL = slice(None)
# Dummy values repeat, since drawing billions would take minutes. A prime period keeps the rows apart.
_DUMMY_PERIOD = 1_000_003
_COMPARED_ROWS = 4096
_TEXT_MODEL = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
_FUSED_EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up|up|down)_proj(?:[._]weight)?(?:_packed)?")
_BESIDE_EXPERTS = ("_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_g_idx")
_PACKED = re.compile(r"\.(weight_packed|qweight)$")


class StoredWeights:
    """Tensors that no layer asks for, such as `inv_freq` or a vision tower's, are never read.

    A matrix is found as `weight` even if it is packed, and each expert's apart even if they are stored as one.
    """

    def __init__(self, files: list[Path], renames: Mapping[str, str] | None = None) -> None:
        """`renames` has the usual word for each that a family's tensor names have in its place."""
        self.stored = stored = list_tensors(files)
        usual = {usual_name(name, renames or {}): tensor for name, tensor in stored.items()} | stored
        packed = {_PACKED.sub(".weight", name): tensor for name, tensor in usual.items()}
        self._tensors = dict(_experts_apart(usual)) | packed | usual

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """A range of a tensor whose whole has this shape."""
        # Whole rows are read even for some columns: one large read is faster than a small one for each row.
        return self.find(name).check(shape).read(rows)[..., columns].contiguous()

    def differ(self, first: str, second: str) -> bool:
        """Whether both are there, with other values."""
        if first not in self or second not in self:
            return False
        a, b = self.find(first), self.find(second)
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            return True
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


def usual_name(name: str, renames: Mapping[str, str]) -> str:
    """As a plain text model's checkpoint has it."""
    bare = _TEXT_MODEL.sub("", ".".join(renames.get(word, word) for word in name.split(".")), count=1)
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


def _experts_apart(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's matrices and their scales, where one tensor has all of a layer's."""
    for name, stack in tensors.items():
        if not (fused := _FUSED_EXPERTS.fullmatch(name)) or len(stack.shape) != 3:
            continue
        stem, parts, (experts, rows, columns) = f"{fused[1]}.{fused[2]}_proj", fused[2].split("_"), stack.shape
        spellings = product(_BESIDE_EXPERTS, (stem, f"{stem}_weight", f"{stem}.weight"))
        beside = {ending: tensors[start + ending] for ending, start in spellings if start + ending in tensors}
        for expert, (index, part) in product(range(0 if rows % len(parts) else experts), enumerate(parts)):
            own, place = f"{fused[1]}.{expert}.{part}_proj.weight", (index, len(parts))
            piece = _piece(stack, expert * len(parts) + index, experts * len(parts))
            yield own, replace(piece, shape=(rows // len(parts), columns), place=place)
            # These stay whole, since a block of scales may reach from the gate into the up projection.
            for ending, tensor in beside.items():
                if tensor.shape[:1] == (experts,):
                    yield own + ending, replace(_piece(tensor, expert, experts), shape=tensor.shape[1:], place=place)
                elif math.prod(tensor.shape) == 1:
                    yield own + ending, tensor


def _piece(tensor: StoredTensor, index: int, count: int) -> StoredTensor:
    size = tensor.num_bytes // count
    return replace(tensor, offset=tensor.offset + index * size, num_bytes=size)
