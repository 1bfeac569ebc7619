"""Tries each GPU operation against its reference at start, in the model's own widths and on the real GPU."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import first_line
from baton.kernels.fp8 import FP8, Fp8Weight, Weight
from baton.kernels.interface import Batch, KVShape, Ops, Sampling
from baton.kernels.reference import ReferenceOps

log = logging.getLogger(__name__)

# For values near 1, after a few roundings in the type. A real fault is off by far more.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Enough for one matrix that a product takes its large tiles.
_MANY_ROWS = 40


def checked_ops(
    make_ops: Callable[[], Ops], reference: ReferenceOps, model: ModelConfig, vocab_size: int, names: Iterable[str]
) -> tuple[Ops, list[str]]:
    """The reference's operations, with each that the model uses replaced by the fast one if the two agree."""
    ops, failed, tolerance = copy.copy(reference), [], TOLERANCES[reference.dtype]
    for name in (*(["linear"] if model.fp8 else []), *names, "paged_kv", "sample"):
        try:
            fast = make_ops()
            ours, theirs = (getattr(_Trials(each, reference, model, vocab_size), name)() for each in (fast, reference))
            for actual, expected in zip(ours, theirs, strict=True):
                margin = tolerance if actual.is_floating_point() else 0
                torch.testing.assert_close(actual, expected, atol=margin, rtol=margin)
            setattr(ops, name, getattr(fast, name))
        except Exception as error:  # noqa: BLE001 - Triton may be missing, or fail to compile in any way
            log.error("THE GPU KERNEL %s FAILED ITS CHECK, and a slow one stands in: %s", name, first_line(error))
            failed.append(name)
    return ops, failed


def make_batch(tables: Tensor, spans: list[tuple[int, int]], device: torch.device | str) -> Batch:
    """Sequence `s` has the blocks `tables[s]`, and computes the positions in `spans[s]`."""
    rows = torch.tensor([row for row, (start, end) in enumerate(spans) for _ in range(start, end)])
    positions = torch.cat([torch.arange(start, end) for start, end in spans])
    slots = tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    starts = torch.tensor([0] + [end - start for start, end in spans]).cumsum(0)
    table_starts = torch.arange(len(spans)) * tables.shape[1]
    parts = torch.zeros_like(positions), positions, slots, starts, tables.flatten().int(), table_starts, starts[1:] - 1
    return Batch(*(part.to(device) for part in parts))


@dataclass
class _Trials:
    """One method for each operation, which yields its results on the same small inputs every time."""

    ops: Ops
    reference: ReferenceOps
    model: ModelConfig
    vocab_size: int

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def add_norm(self) -> Iterator[Tensor]:
        weight, residual, update = self._random(self.model.hidden_size), *self._random(2, 3, self.model.hidden_size)
        residual = residual.clone()
        yield self.ops.add_norm(weight, self.model.norm_eps)(residual, update.clone())
        yield residual

    def head_norm(self) -> Iterator[Tensor]:
        model, heads = self.model, self.model.num_heads + self.model.num_kv_heads
        norm = self.ops.head_norm(self._random(heads, model.head_dim), model.norm_eps)
        yield norm(self._random(3, (heads + model.num_kv_heads) * model.head_dim))

    def linear(self) -> Iterator[Tensor]:
        linear = self.ops.linear(self._weight(48, self.model.hidden_size), self._random(48))
        for rows in (3, _MANY_ROWS):
            yield linear(self._random(rows, self.model.hidden_size))

    def gated_linear(self) -> Iterator[Tensor]:
        yield self.ops.gated_linear(self._weight(2 * self.model.intermediate_size, 16))(self._random(3, 16))

    def experts(self) -> Iterator[Tensor]:
        """As many as the model has, but narrow: at full size they would be gigabytes."""
        if config := self.model.experts:
            inner, hidden = min(config.intermediate_size, 256), min(self.model.hidden_size, 256)
            weights = ((self._weight(2 * inner, hidden), self._weight(hidden, inner)) for _ in range(config.count))
            experts = self.ops.experts(weights, replace(config, intermediate_size=inner))
            for tokens in (3, _MANY_ROWS * config.count // config.active):
                yield experts(self._random(tokens, hidden), 2 * self._random(tokens, config.count))

    def paged_kv(self) -> Iterator[Tensor]:
        model, device = self.model, self.reference.device
        tables, width = torch.tensor([[4, 0, 6, 2, 9], [7, 3, 1, 8, 5]]), model.num_heads + 2 * model.num_kv_heads
        cache = self.ops.paged_kv(KVShape(model.num_kv_heads, model.head_dim), 2, tables.numel(), self.reference.dtype)
        blocks = tables.flatten().to(device)
        cache.scatter(blocks, self._random(len(blocks), 2, 2, model.num_kv_heads, BLOCK_SIZE, model.head_dim))
        angles = 3 * self._random(80, model.head_dim // 2).float()
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        for spans in ([(0, 35), (69, 70)], [(35, 36), (70, 71)]):  # a prompt beside a stream, then a decode step
            batch = make_batch(tables, spans, device)
            yield cache.attend(1, self._random(len(batch.positions), width * model.head_dim), rotary, batch)
        yield cache.gather(blocks)

    def sample(self) -> Iterator[Tensor]:
        columns = [0.0, 1.0, 0.7, 1.0], [0, 0, 20, 0], [1.0, 1.0, 0.8, 1.0], [0.0, 0.0, 0.0, 0.05], [0, -7, 2**40, 3]
        sampling = Sampling(*(torch.tensor(column, device=self.reference.device) for column in columns))
        yield self.ops.sample(3 * self._random(4, self.vocab_size).float(), sampling)

    def _weight(self, rows: int, columns: int) -> Weight:
        """Stored as the model's are."""
        values, fp8 = torch.randn(rows, columns, generator=self._generator), self.model.fp8
        if not fp8:
            return values / math.sqrt(columns)
        group = fp8.block[1] if fp8.block else columns
        scales = 0.5 + torch.rand(rows, -(-columns // group), generator=self._generator)
        return Fp8Weight(values.to(FP8), scales / (1.5 * columns**0.5), group)

    def _random(self, *shape: int) -> Tensor:
        return self.reference.from_torch(torch.randn(shape, generator=self._generator))
