"""What a trial of a kernel starts from: a rank's sizes, and random inputs that are the same for each backend."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.quantization import Scheme
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.parallel import Split
from baton.kernels.interface import Batch, BlockTables, Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, MIDDLE_CODES, Fp8Weight, QuantizedWeight, Weight


class Share(NamedTuple):
    """What one rank runs of a model."""

    model: ModelConfig
    split: Split
    vocab_size: int
    fp8_kv: bool = False
    lora_rank: int = 0
    """The most that an adapter may have, or 0 without adapters."""


class Trial:
    def __init__(self, ops: Ops, reference: ReferenceOps, share: Share) -> None:
        self.ops, self.device, self.dtype = ops, reference.device, reference.dtype
        self.model, self.split, self.vocab_size, fp8_kv, self.lora_rank = share
        self.kv_dtype = FP8 if fp8_kv else self.dtype
        self.heads, self._generator = len(self.split.share(self.model.num_heads)), torch.Generator().manual_seed(0)
        layers = [each for each in self.model.attention.values() if not each.latent]
        self.attention_kinds = {(len(self.split.kv_heads(each.num_kv_heads)), each.head_dim): each for each in layers}

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def random(self, *shape: int) -> Tensor:
        return self.on_host(*shape).to(self.device, self.dtype)

    @property
    def schemes(self) -> list[Scheme | None]:
        """Each way in which the model's projections are stored. None is for plain ones."""
        fp8, formats = self.model.fp8, self.model.formats
        schemes: list[Scheme | None] = [Scheme("fp8", fp8.block[1] if fp8.block else 0)] if fp8 else []
        return [*schemes, *(each for each in (formats.schemes if formats else ()) if each.kind != "fp8")] or [None]

    def weight(self, rows: int, columns: int, scheme: Scheme | None) -> Weight:
        """Its results are near 1. Unless it is FP8, the scheme's group must divide the columns."""
        if not scheme:
            return self.on_host(rows, columns) / math.sqrt(columns)
        group = scheme.group or columns
        scales = (0.5 + torch.rand(rows, -(-columns // group), generator=self._generator)) / (1.5 * columns**0.5)
        if scheme.kind == "fp8":
            return Fp8Weight(self.on_host(rows, columns).to(FP8), scales, group)
        values = torch.randint(256, (rows, columns * scheme.bits // 8), generator=self._generator, dtype=torch.uint8)
        order = self.on_host(columns).argsort() if scheme.actorder else None
        if scheme.kind == "int8" or scheme.kind == "int4":
            middle, dtype = MIDDLE_CODES[scheme.kind], getattr(torch, self.model.dtype)
            zeros = None if scheme.symmetric else (middle + self.on_host(*scales.shape).clamp(-3, 3)).byte()
            return QuantizedWeight(scheme.kind, values, (scales / middle).to(dtype), group, zeros, order=order)
        row_scales = 1 + self.on_host(rows) / 8 if scheme.kind == "nvfp4" else None
        return QuantizedWeight(
            "fp4", values, (scales / 4).log2().round().exp2().bfloat16(), group, None, row_scales, order
        )


def whole_groups(columns: int, scheme: Scheme | None) -> int:
    """Rounded up to what the scheme can store."""
    return columns + -columns % (scheme.group or 2) if scheme and scheme.kind != "fp8" else columns


def runs_through_transformers(model: ModelConfig) -> bool:
    return model.family.model.startswith("transformers")


def make_batch(tables: Tensor, spans: list[tuple[int, int]], device: torch.device | str) -> Batch:
    """Sequence `s` has the blocks `tables[s]`, and computes the positions in `spans[s]`."""
    rows = torch.tensor([row for row, (start, end) in enumerate(spans) for _ in range(start, end)])
    positions = torch.cat([torch.arange(start, end) for start, end in spans])
    slots = tables[rows, (positions // BLOCK_SIZE).clamp(max=tables.shape[1] - 1)] * BLOCK_SIZE + positions % BLOCK_SIZE
    starts = torch.tensor([0] + [end - start for start, end in spans]).cumsum(0).to(device)
    own = tables.flatten().int(), torch.arange(len(spans) + 1) * tables.shape[1], slots
    positions = positions.to(device)
    placed = [BlockTables(*(each.to(device) for each in own))]
    return Batch(positions * 0, positions, starts, placed, starts[1:] - 1, spans=[range(*span) for span in spans])
