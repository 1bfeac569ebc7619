"""Tries each GPU operation against its reference at start, in the rank's own widths and on the real GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.registry import SILU
from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec, RecurrentSpec
from baton.core.errors import first_line
from baton.core.parallel import Split
from baton.kernels.interface import (
    Activation,
    AttentionOptions,
    Batch,
    BlockTables,
    LayerCache,
    Ops,
    Penalties,
    Sampling,
)
from baton.kernels.recurrent import DeltaNetWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, Fp8Weight, Weight

# For values near 1, after a few roundings in the type. A real fault is off by far more.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# FP8 keeps four bits of an activation, so there it is the whole result that must be near.
_W8A8_ERROR = 0.1
# For one matrix, so that a product takes each of its tiles.
_ROW_COUNTS = (3, 40, 70)


class Share(NamedTuple):
    """What one rank runs of a model."""

    model: ModelConfig
    split: Split
    vocab_size: int


def kernels_of(model: ModelConfig) -> list[str]:
    """The trials that this model needs. GPT-2's norms and activation run in plain torch."""
    needed = {
        "linear": True,
        "norm": not model.has_learned_positions,
        "gated_linear": not model.has_learned_positions,
        "experts": model.experts,
    }
    needed |= {"delta_net": model.is_recurrent, "attention": True, "sample": True}
    return [name for name, is_needed in needed.items() if is_needed]


def find_fault(name: str, ops: Ops, reference: ReferenceOps, share: Share) -> str | None:
    try:
        ours, theirs = (getattr(_Trials(each, reference, *share), name)() for each in (ops, reference))
        for actual, expected in zip(ours, theirs, strict=True):
            if name != "w8a8":
                margin = TOLERANCES[reference.dtype] if actual.is_floating_point() else 0
                torch.testing.assert_close(actual, expected, atol=margin, rtol=margin)
            elif not (error := relative_error(actual, expected)) < _W8A8_ERROR:
                return f"it is off by {error:.0%}"
    except Exception as failure:  # noqa: BLE001 - Triton may fail to compile in any way
        return first_line(failure)
    return None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(torch.dist(actual.float(), expected.float()) / expected.float().norm())


def make_batch(tables: Tensor, spans: list[tuple[int, int]], device: torch.device | str) -> Batch:
    """Sequence `s` has the blocks `tables[s]`, and computes the positions in `spans[s]`."""
    rows = torch.tensor([row for row, (start, end) in enumerate(spans) for _ in range(start, end)])
    positions = torch.cat([torch.arange(start, end) for start, end in spans])
    slots = tables[rows, (positions // BLOCK_SIZE).clamp(max=tables.shape[1] - 1)] * BLOCK_SIZE + positions % BLOCK_SIZE
    starts = torch.tensor([0] + [end - start for start, end in spans]).cumsum(0).to(device)
    own = tables.flatten().int(), torch.arange(len(spans) + 1) * tables.shape[1], slots
    positions = positions.to(device)
    return Batch(positions * 0, positions, starts, [BlockTables(*(each.to(device) for each in own))], starts[1:] - 1)


@dataclass
class _Trials:
    """One method for each operation, which yields its results on the same small inputs every time."""

    ops: Ops
    reference: ReferenceOps
    model: ModelConfig
    split: Split
    vocab_size: int

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._heads = len(self.split.share(self.model.num_heads))
        layers = self.model.attention.values()
        self._kinds = {(len(self.split.kv_heads(each.num_kv_heads)), each.head_dim): each for each in layers}
        self._activation: Activation = "silu" if self.model.family.activations == SILU else "gelu"

    def norm(self) -> Iterator[Tensor]:
        model = self.model
        weight, residual, update = self._random(model.hidden_size), *self._random(2, 3, model.hidden_size)
        residual = residual.clone()
        yield self.ops.add_norm(weight, model.norm_eps)(residual, update.clone())
        yield residual
        yield self.ops.rms_norm(weight, model.norm_eps)(residual)
        for kv_heads, dim in self._kinds:
            norm = self.ops.head_norm(self._random(self._heads + kv_heads, dim), model.norm_eps)
            yield norm(self._random(3, (self._heads + 2 * kv_heads) * dim))

    def linear(self) -> Iterator[Tensor]:
        linear = self.ops.linear(self._weight(48, self.model.hidden_size), self._random(48))
        for rows in _ROW_COUNTS:
            yield linear(self._random(rows, self.model.hidden_size))

    def gated_linear(self) -> Iterator[Tensor]:
        weight = self._weight(2 * len(self.split.share(self.model.intermediate_size)), 16)
        linear = self.ops.gated_linear(weight, None, self._activation)
        for rows in _ROW_COUNTS[:2]:
            yield linear(self._random(rows, 16))

    def w8a8(self) -> Iterator[Tensor]:
        yield from self.linear()
        yield from self.experts()

    def experts(self) -> Iterator[Tensor]:
        """As many as the model has, but narrow: at full size they would be gigabytes."""
        if config := self.model.experts:
            inner, hidden = min(len(self.split.share(config.intermediate_size)), 256), min(self.model.hidden_size, 256)
            weights = ((self._weight(2 * inner, hidden), self._weight(hidden, inner)) for _ in range(config.count))
            experts = self.ops.experts(weights, config.count, self._activation)
            for tokens in (3, *(rows * config.count // config.active for rows in _ROW_COUNTS[1:])):
                routes = self.ops.top_k(2 * self._random(tokens, config.count), config.active, config.normalize)
                yield experts(self._random(tokens, hidden), *routes)

    def attention(self) -> Iterator[Tensor]:
        heads, device = self._heads, self.reference.device
        tables = torch.tensor([[4, 0, 6, 2, 9], [7, 3, 1, 8, 5]])
        blocks = tables.flatten().to(device)
        for (kv_heads, dim), layer in self._kinds.items():
            pool = self.ops.make_pool(AttentionSpec(kv_heads, dim), 2, len(blocks), self.reference.dtype)
            pool.scatter(blocks, [self._random(len(blocks), 2, 2, kv_heads, BLOCK_SIZE, dim)])
            angles = 3 * self._random(80, (layer.rope.width(dim) if layer.rope else dim) // 2).float()
            rotary, options = torch.cat([angles.cos(), angles.sin()], dim=1), AttentionOptions(heads, dim**-0.5, 50)
            for spans in ([(0, 35), (69, 70)], [(35, 36), (70, 71)]):  # a prompt beside a stream, then a decode step
                batch = make_batch(tables, spans, device)
                qkv = self._random(len(batch.positions), (heads + 2 * kv_heads) * dim)
                yield self.ops.attention.forward_with_rope(qkv, rotary, LayerCache(pool, 1, 0), batch, options)
            yield from pool.gather(blocks)

    def delta_net(self) -> Iterator[Tensor]:
        spec = next(each.spec for each in self.model.rank_groups(self.split) if isinstance(each.spec, RecurrentSpec))
        shapes = (spec.key_heads, spec.conv_width, spec.conv_channels), (spec.value_heads,), (spec.value_heads,)
        conv, a_log, dt_bias = (torch.randn(shape, generator=self._generator) / 2 for shape in shapes)
        net = self.ops.delta_net(DeltaNetWeights(spec, conv, a_log, dt_bias, torch.ones(spec.value_dim), 1e-6))
        pool, device = self.ops.make_pool(spec, 2, 3, self.reference.dtype), self.reference.device
        width = spec.key_heads * spec.conv_channels + spec.value_heads * spec.value_dim
        # A prompt beside a stream, and then a decode step in which the prompt's state stays as a checkpoint.
        for tables, spans in [([[0, 0], [1, 1]], [(0, 70), (0, 1)]), ([[0, 2], [1, 1]], [(70, 71), (1, 2)])]:
            batch = make_batch(torch.tensor(tables), spans, device)
            qkvz, ba = (self._random(len(batch.positions), each) for each in (width, 2 * spec.value_heads))
            yield net(qkvz, ba, LayerCache(pool, 1, 0), batch)
        yield from pool.gather(torch.arange(3, device=device))

    def sample(self) -> Iterator[Tensor]:
        columns = [0.0, 1.0, 0.7, 1.0], [0, 0, 20, 0], [1.0, 1.0, 0.8, 1.0], [0.0, 0.0, 0.0, 0.05], [0, -7, 2**40, 3]
        sampling = Sampling(*(torch.tensor(column, device=self.reference.device) for column in columns))
        logits = 3 * self._random(4, self.vocab_size).float()
        yield self.ops.sample(logits, sampling)
        counts = self._random(2, self.vocab_size).abs().int()
        amounts = [3, 1], [0, 1], [1.3, 1.0], [0.0, 0.5], [0.0, -0.25]
        self.ops.penalize(logits, Penalties(counts, *(torch.tensor(each, device=logits.device) for each in amounts)))
        yield logits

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
