"""What a trial of a kernel starts from: a rank's sizes, and random inputs that are the same for each backend."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.parallel import Split
from baton.kernels.interface import Batch, BlockTables, Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, MXFP4_GROUP, Fp8Weight, Mxfp4Weight, Weight


class Share(NamedTuple):
    """What one rank runs of a model."""

    model: ModelConfig
    split: Split
    vocab_size: int


class Trial:
    def __init__(self, ops: Ops, reference: ReferenceOps, share: Share) -> None:
        self.ops, self.device, self.dtype = ops, reference.device, reference.dtype
        self.model, self.split, self.vocab_size = share
        self.heads, self._generator = len(self.split.share(self.model.num_heads)), torch.Generator().manual_seed(0)
        layers = [each for each in self.model.attention.values() if not each.latent]
        self.attention_kinds = {(len(self.split.kv_heads(each.num_kv_heads)), each.head_dim): each for each in layers}

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def random(self, *shape: int) -> Tensor:
        return self.on_host(*shape).to(self.device, self.dtype)

    def weight(self, rows: int, columns: int) -> Weight:
        """Stored as the model's are."""
        values, fp8 = self.on_host(rows, columns), self.model.fp8
        if not fp8:
            return values / math.sqrt(columns)
        group = fp8.block[1] if fp8.block else columns
        scales = 0.5 + torch.rand(rows, -(-columns // group), generator=self._generator)
        return Fp8Weight(values.to(FP8), scales / (1.5 * columns**0.5), group)

    def mxfp4_weight(self, rows: int, columns: int) -> Mxfp4Weight:
        codes, steps = (
            torch.randint(high, (rows, columns // each), generator=self._generator, dtype=torch.uint8)
            for high, each in [(256, 2), (2, MXFP4_GROUP)]
        )
        return Mxfp4Weight(codes, steps + (124 - columns.bit_length() // 2))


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
    return Batch(positions * 0, positions, starts, [BlockTables(*(each.to(device) for each in own))], starts[1:] - 1)
