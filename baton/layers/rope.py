"""Rotary position embeddings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.checkpoint.rope_config import RopeConfig
from baton.kernels.interface import Activations, Batch, ImageRows, Ops


@dataclass(frozen=True, eq=False, kw_only=True)
class RotaryBatch(Batch):
    """One that brings its own rotary table, in place of the layers'."""

    rotary: Activations


def rotary_table(rope: RopeConfig, head_dim: int, max_len: int) -> Tensor:
    """[position, width]: cosines, then sines. The angles are float32, as in training."""
    frequencies = _frequencies(rope, width := rope.width(head_dim))
    if rope.rope_type == "proportional":
        frequencies[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
    table = torch.outer(torch.arange(max_len).float(), frequencies.repeat(2))
    table[:, : width // 2].cos_()
    table[:, width // 2 :].sin_()
    return table.mul_(rope.attention_factor)


def with_mrope(ops: Ops, batch: Batch, images: ImageRows, rotary: Activations, sections: Sequence[int]) -> Batch:
    """In an image, the waves follow time, height and width in turn, until each has had its section of them."""
    table = ops.to_torch(rotary)
    axes = torch.zeros(table.shape[1] // 2, dtype=torch.int64, device=table.device)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    own = table[batch.positions if batch.rope_rows is None else batch.rope_rows]
    own[images.rows] = table.gather(0, images.positions[:, axes.repeat(2)])
    batch = replace(batch, rope_rows=torch.arange(len(own), device=table.device))
    return RotaryBatch(**vars(batch), rotary=ops.table(own))


def _frequencies(rope: RopeConfig, head_dim: int) -> Tensor:
    """Waves that turn often within the original context stay, slow ones are stretched, and the rest are blended."""
    frequencies: Tensor = 1 / rope.theta ** (torch.arange(0, head_dim, 2) / head_dim)
    if rope.rope_type == "llama3":
        turns = rope.original_max_len * frequencies / (2 * math.pi)
        kept = _ramp(turns, rope.beta_slow, rope.beta_fast)
    elif rope.rope_type == "yarn":  # it blends by a wave's index, not by its turns
        first, last = (
            head_dim / 2 * math.log(rope.original_max_len / (2 * math.pi * turns), rope.theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        kept = 1 - _ramp(torch.arange(head_dim // 2), max(first, 0), min(last, head_dim - 1))
    else:
        return frequencies / rope.factor
    return (1 - kept) * (frequencies / rope.factor) + kept * frequencies


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)
