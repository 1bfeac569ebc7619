"""Repetition, presence and frequency penalties, at a cost that does not depend on the length of the context."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from baton.engine.sequence import Row, Sequence
from baton.kernels.device import Device
from baton.kernels.interface import GENERATED, IN_PROMPT, Ops, Penalties


@dataclass(slots=True)
class _Counted:
    slot: int
    length: int
    """How many of the sequence's tokens its slot holds."""


class TokenCounts:
    """A table on the device, with a slot for each sequence, to which a step adds only the newest tokens.

    It is a cache: a sequence that has no slot is counted afresh from its tokens. Drafts never enter it.
    """

    def __init__(self, ops: Ops, device: Device, slots: int) -> None:
        self._ops, self._device, self._slots = ops, device, slots
        self._table: Tensor | None = None
        self._counted: WeakKeyDictionary[Sequence, _Counted] = WeakKeyDictionary()

    def penalize(self, logits: Tensor, rows: list[Row]) -> None:
        if self._table is None:
            self._table = torch.empty(self._slots, logits.shape[1], dtype=torch.int32, device=logits.device)
        table, upload = self._table, self._device.upload
        slots = self._update(table, dict.fromkeys(row.sequence for row in rows))
        places = np.array([(row.place, slots[row.sequence]) for row in rows])
        params = [row.sequence.request.params for row in rows]
        amounts = np.array([(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params], "f4")
        width = max(1, *(len(row.drafts) for row in rows))
        drafts = np.array([[*row.drafts, *[-1] * (width - len(row.drafts))] for row in rows])
        columns = *upload(places.T), *upload(amounts.T), upload(drafts)
        self._ops.penalize(logits, Penalties(table, *columns))

    def _update(self, table: Tensor, sequences: dict[Sequence, None]) -> dict[Sequence, int]:
        """Bring their slots up to date, and return them."""
        slots, free, places, width = {}, list[int](), list[int](), table.shape[1]
        for sequence in sequences:
            if not (counted := self._counted.get(sequence)):
                free = free or self._free_slots(sequences)
                counted = self._counted[sequence] = _Counted(free.pop(), sequence.request.prompt_len)
                prompt = self._device.upload(np.array(sequence.token_ids[: counted.length], np.int64))
                table[counted.slot].zero_().index_fill_(0, prompt, IN_PROMPT)
            places += [counted.slot * width + token for token in sequence.token_ids[counted.length :]]
            slots[sequence], counted.length = counted.slot, len(sequence.token_ids)
        if places:
            table.view(-1).index_add_(
                0, self._device.upload(np.array(places)), table.new_full([len(places)], GENERATED)
            )
        return slots

    def _free_slots(self, needed: dict[Sequence, None]) -> list[int]:
        """The lowest last, so that a CPU never touches the rest."""
        taken = {sequence: counted.slot for sequence, counted in self._counted.items()}
        if len(taken) == self._slots:  # best from one that has ended or been preempted
            evicted = min(taken.keys() - needed.keys(), key=lambda sequence: bool(sequence.tables))
            del taken[evicted], self._counted[evicted]
        return sorted(set(range(self._slots)) - set(taken.values()), reverse=True)
