"""What the device has worked out and the host has not read, so that a step can be launched on it all the same."""

from itertools import accumulate

import torch
from torch import Tensor

from baton.engine.sampling.verifier import count_accepted
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk, Sequence
from baton.kernels.device import Device

# Indices of `Unread.values`. Its first is always 0, for whatever follows no verdict.
FIRST_VERDICT, FIRST_DRAFT = 1, -MAX_EXTRA_ROWS


class Unread:
    """The last step's verdicts and samples, and the next step's drafts. A negative token id is an index of `values`."""

    def __init__(self, device: Device, sequences: int, most_unjudged: int = 0) -> None:
        """`most_unjudged` is the most drafts of one sequence whose verdict a step may be launched without."""
        self._device, self.most_unjudged = device, most_unjudged
        sizes = [FIRST_VERDICT, sequences, sequences + MAX_EXTRA_ROWS, MAX_EXTRA_ROWS]
        self.values = torch.zeros(sum(sizes), dtype=torch.int64, device=device.torch_device)
        _, self.accepted, self._samples, self.drafts = torch.split(self.values, sizes)
        self.chunk_of: dict[Sequence, int] = {}
        self.first_samples: list[int] = []
        """The id that stands for each chunk's first sample. The samples after its drafts follow."""

    def keep_samples(self, tokens: Tensor, chunks: list[Chunk]) -> None:
        """A token for each of a step's rows. If it had drafts, `accepted` gets a count for each chunk."""
        self._samples[: len(tokens)] = tokens
        self.chunk_of = dict(zip([chunk.sequence for chunk in chunks], range(len(chunks)), strict=True))
        rows = [chunk.samples + len(chunk.drafts) for chunk in chunks]
        self.first_samples = list(accumulate(rows, initial=FIRST_DRAFT - len(self._samples)))
        if any(chunk.drafts for chunk in chunks):
            self.accepted[: len(chunks)] = count_accepted(chunks, tokens, self._device)

    def resolve(self, token_ids: Tensor) -> Tensor:
        return torch.where(token_ids < 0, self.values[token_ids.clamp(max=0)], token_ids)
