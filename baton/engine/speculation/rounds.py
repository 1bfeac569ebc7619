"""Drafts from a model, in rounds. Each round adds one to every sequence that wants more, and all stay on the device."""

from abc import abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor

from baton.engine.graphs import Forward, Graphs
from baton.engine.inputs import Inputs, StepLimits, Unread
from baton.engine.inputs.unread import FIRST_DRAFT
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sequence import Chunk
from baton.engine.speculation.proposer import Proposer
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import Ops


@dataclass(frozen=True)
class Target:
    """What a proposer shares with the model that it drafts for."""

    ops: Ops
    device: Device
    limits: StepLimits
    unread: Unread
    vocab_size: int


class RoundsProposer(Proposer):
    def __init__(self, target: Target, cache: KVCache, most_drafts: int) -> None:
        self._ops, self._device, self._unread = target.ops, target.device, target.unread
        self._cache, self._vocab_size, self.most_drafts = cache, target.vocab_size, most_drafts
        # Beside its rounds, a head has a pass that catches up and one that stores.
        self._limits = replace(target.limits, in_flight=most_drafts + 2)
        self._inputs = Inputs(self._device, self._limits, cache.table_specs, unread=self._unread)
        self._on_host, self._copied = self._unread.drafts, self._device.record()

    @abstractmethod
    def capture_graphs(self, gpu: Gpu) -> None: ...

    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in chunks]
        rows = [row for row, chunk in enumerate(chunks) if lengths[row] and self._can_draft(chunk, lengths[row])]
        if not rows:
            return drafts
        rows.sort(key=lambda row: -lengths[row])  # so that those still wanted are always the first
        work, done, depth = self._begin([chunks[row] for row in rows], [lengths[row] for row in rows]), 0, 0
        while work:
            self._unread.drafts[done : done + len(work)] = self._run(*self._round(depth), work)
            for place, (row, own) in enumerate(zip(rows, work, strict=True), FIRST_DRAFT + done):
                if own.end >= chunks[row].end:  # or else it is still catching up
                    drafts[row].append(place)
            done, depth = done + len(work), depth + 1
            rows = [row for row in rows if len(drafts[row]) == depth < lengths[row]]
            work = [_last_draft(chunks[row], drafts[row]) for row in rows]
        self._on_host, self._copied = self._device.download(self._unread.drafts[:done]), self._device.record()
        return drafts

    def read_drafts(self, chunks: list[Chunk]) -> None:
        if unread := [chunk for chunk in chunks if chunk.drafts and chunk.drafts[0] < 0]:
            self._copied.synchronize()
            token_ids = self._on_host.tolist()
            for chunk in unread:
                chunk.drafts = [token_ids[draft - FIRST_DRAFT] for draft in chunk.drafts]

    def _can_draft(self, chunk: Chunk, length: int) -> bool:
        return chunk.sequence.proposer_state is not None

    @abstractmethod
    def _begin(self, chunks: list[Chunk], lengths: list[int]) -> list[Chunk]:
        """Get ready for the first round, and return its chunks. Each samples."""

    @abstractmethod
    def _round(self, depth: int) -> tuple[Graphs, Forward]:
        """Its one result has a draft for each sequence."""

    def _run(self, graphs: Graphs, forward: Forward, work: list[Chunk]) -> Tensor:
        sizes = sum([chunk.size for chunk in work]), len(work)
        self._inputs.upload(work, padding := graphs.padding(*sizes))
        [drawn] = graphs.run(forward, *padding[:2] if padding else sizes)
        return drawn[: len(work)]

    def _sample(self, logits: Tensor) -> tuple[Tensor]:
        """With the noise that the model will have at the same position."""
        sampling = self._inputs.sampling(len(logits))
        return (self._ops.sample(logits[:, : self._vocab_size].float().contiguous(), sampling),)


def _last_draft(chunk: Chunk, drafts: list[int]) -> Chunk:
    at = chunk.end + len(drafts) - 1
    return Chunk(chunk.sequence, at, at, samples=False, drafts=drafts[-1:], unjudged=chunk.unjudged)
