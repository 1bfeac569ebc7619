"""From a step's hidden states to one vector for each pooling request that it ends."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Finish
from baton.engine.sequence import Chunk, Samples
from baton.kernels.device import Device
from baton.models.causal_lm import CausalLM

# Of a chunk's rows. Each also joins the results of two chunks.
_REDUCE: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0].float().clone(),
    "lasttoken": lambda rows: rows[-1].float().clone(),
    "max": lambda rows: rows.amax(dim=0).float(),
    "mean": lambda rows: rows.sum(dim=0, dtype=torch.float32),
}

AddPooled = Callable[[Samples], Samples]
"""Call it once the step's samples have been read, by when its own copy has arrived too."""


def pool(model: CausalLM, mode: str, device: Device, hidden: Tensor, chunks: list[Chunk]) -> AddPooled | None:
    ended, vectors, row, reduce = [], [], 0, _REDUCE[mode]
    for chunk in chunks:
        sequence, rows = chunk.sequence, slice(row, row := row + chunk.size)
        if sequence.request.pooling:
            vector = reduce(hidden[rows])
            sequence.pooled = reduce(torch.stack([sequence.pooled, vector])) if chunk.start else vector
            if chunk.end == sequence.request.prompt_len:
                ended.append(sequence)
                vectors.append(sequence.pooled / chunk.end if mode == "mean" else sequence.pooled)
    if not ended:
        return None
    on_host = device.download(model.classify(torch.stack(vectors)))

    def add(samples: Samples) -> Samples:
        results = dict(zip(ended, on_host.numpy(), strict=True))
        failed = {sequence: Finish.NOT_FINITE for sequence, each in results.items() if not np.isfinite(each).all()}
        pooled = {sequence: each.tobytes() for sequence, each in results.items()}
        return replace(samples, pooled=pooled, failed={**samples.failed, **failed})

    return add
