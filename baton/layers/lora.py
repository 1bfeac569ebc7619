"""The device's room for LoRA adapters: a few slots in each linear layer that takes them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.interface import Lora


class Projection(NamedTuple):
    """A module of the checkpoint, as a part of one of this rank's linear layers."""

    name: str
    outputs: int
    rows: range | Tensor
    """The outputs that the layer has, in its order."""


class _Layer(NamedTuple):
    lora: Lora
    parts: Sequence[Projection]
    columns: range


class LoraSlots:
    def __init__(self, slots: int, max_rank: int, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.token_slots = torch.full((tokens,), -1, device=device)
        self.shapes: dict[str, tuple[int, int]] = {}
        """The outputs and inputs of each module that an adapter may change."""
        self.slots, self._max_rank, self._dtype = slots, max_rank, dtype
        self._layers: list[_Layer] = []

    def add_layer(self, parts: Sequence[Projection], inputs: int, columns: range) -> Lora:
        """`columns` are the inputs that this rank has."""
        ends, device = tuple(accumulate(len(part.rows) for part in parts)), self.token_slots.device
        a = torch.zeros(self.slots, len(parts), self._max_rank, len(columns), dtype=self._dtype, device=device)
        b, ranks = a.new_zeros(self.slots, self._max_rank, ends[-1]), a.new_zeros(a.shape[:2], dtype=torch.int32)
        self._layers.append(_Layer(lora := Lora(a, b, ranks, ends, self.token_slots), parts, columns))
        self.shapes.update({part.name: (part.outputs, inputs) for part in parts})
        return lora

    def fill(self, slot: int, matrices: Mapping[str, Tensor]) -> None:
        """`matrices` are whole. A module has `.A` as [rank, inputs], and `.B` as [rank, outputs] times the scale."""
        for lora, parts, columns in self._layers:
            a, b, ranks = (torch.zeros_like(each[slot], device="cpu") for each in (lora.a, lora.b, lora.ranks))
            for index, (part, (start, end)) in enumerate(zip(parts, pairwise((0, *lora.ends)), strict=True)):
                if (own := matrices.get(f"{part.name}.A")) is not None:
                    rows = slice(part.rows.start, part.rows.stop) if isinstance(part.rows, range) else part.rows
                    a[index, : len(own)], ranks[index] = own[:, columns.start : columns.stop], len(own)
                    b[: len(own), start:end] = matrices[f"{part.name}.B"][:, rows]
            lora.a[slot], lora.b[slot], lora.ranks[slot] = a, b, ranks
