"""Which of a step's samples are accepted.

A chunk that samples has a row after its last token, and one after each draft. A row is accepted if every draft before
it is what the row before that draft sampled.
"""

import numpy as np
from torch import Tensor

from baton.engine.sequence import Chunk, Sequence
from baton.kernels.device import Device


def accepted_rows(chunks: list[Chunk], token_ids: list[int]) -> tuple[list[int], dict[Sequence, int]]:
    """And for each sequence with drafts, how many of them are accepted."""
    rows, counts, first = list[int](), {}, 0
    for chunk in chunks:
        count = next((i for i, draft in enumerate(chunk.drafts) if token_ids[first + i] != draft), len(chunk.drafts))
        rows += range(first, first + chunk.samples + count)
        if chunk.drafts:
            counts[chunk.sequence] = count
        first += chunk.samples + len(chunk.drafts)
    return rows, counts


def count_accepted(chunks: list[Chunk], tokens: Tensor, device: Device) -> Tensor:
    """The same counts on the device, with one for every chunk."""
    width = max(len(chunk.drafts) for chunk in chunks)
    drafts = np.array([[*chunk.drafts, *[-1] * (width - len(chunk.drafts))] for chunk in chunks])
    firsts = np.cumsum([0, *(chunk.samples + len(chunk.drafts) for chunk in chunks[:-1])])
    rows, expected = device.upload(np.stack([np.minimum(firsts[:, None] + np.arange(width), len(tokens) - 1), drafts]))
    return tokens[rows].eq(expected).cumprod(dim=1).sum(dim=1)
