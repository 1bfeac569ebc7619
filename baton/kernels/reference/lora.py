"""LoRA, one adapter and one projection at a time."""

from itertools import pairwise

from torch import Tensor

from baton.kernels.interface import Lora


def add_lora(result: Tensor, x: Tensor, lora: Lora) -> Tensor:
    """In place."""
    slots = lora.token_slots[: len(x)]
    for slot in set(slots.tolist()) - {-1}:
        rows = slots == slot
        for part, (start, end) in enumerate(pairwise((0, *lora.ends))):
            update = x[rows].float() @ lora.a[slot, part].float().T @ lora.b[slot, :, start:end].float()
            result[rows, start:end] += update.to(result.dtype)
    return result
