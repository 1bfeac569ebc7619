"""Guesses by heads that read the model's hidden states: Medusa, EAGLE and MTP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.graphs import Graphs, graph_sizes
from baton.engine.inputs import Inputs, StepLimits, sampling_after
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Step
from baton.engine.sequence import Chunk, Sequence
from baton.engine.speculation.proposer import Proposer, UnreadDrafts
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS, Ops, Sampling
from baton.models.heads.interface import DraftHead
from baton.models.heads.medusa import Medusa


class _HeadProposer(Proposer):
    def __init__(self, ops: Ops, device: Device, vocab_size: int) -> None:
        self._ops, self._device, self._vocab_size = ops, device, vocab_size

    def _last_features(self, step: Step, accepted: Mapping[Sequence, int]) -> tuple[Tensor, ...]:
        """A copy for each chunk, of the last accepted token."""
        if step.tokens == len(step.chunks):
            return step.features.clone()[:, None].unbind()
        ends = accumulate(chunk.size for chunk in step.chunks)
        rows = [end - 1 - len(c.drafts) + accepted.get(c.sequence, 0) for c, end in zip(step.chunks, ends, strict=True)]
        return step.features.index_select(0, self._device.upload(np.array(rows)))[:, None].unbind()

    def _wanted(self, chunks: list[Chunk], lengths: list[int]) -> list[int]:
        return [row for row, chunk in enumerate(chunks) if lengths[row] and chunk.sequence.proposer_state is not None]

    def _sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return self._ops.sample(logits[:, : self._vocab_size].float().contiguous(), sampling)


class MedusaProposer(_HeadProposer):
    """Its state is the model's at a sequence's last computed token."""

    def __init__(self, heads: Medusa, ops: Ops, device: Device, vocab_size: int) -> None:
        super().__init__(ops, device, vocab_size)
        self._heads, self.most_drafts = heads, len(heads)

    def learn(self, step: Step, accepted: Mapping[Sequence, int]) -> None:
        for chunk, features in zip(step.chunks, self._last_features(step, accepted), strict=True):
            chunk.sequence.proposer_state = features

    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        if not (rows := self._wanted(chunks, lengths)):
            return [[] for _ in chunks]
        asked = [chunks[row] for row in rows]
        states = torch.cat([chunk.sequence.proposer_state for chunk in asked])
        with self._ops.running():
            columns = [
                self._sample(self._heads.logits(head, states), sampling_after(asked, head, self._device))
                for head in range(max(lengths[row] for row in rows))
            ]
        self.unread = UnreadDrafts(torch.cat(columns), self._device)
        by_row = {row: [~(index + head * len(rows)) for head in range(lengths[row])] for index, row in enumerate(rows)}
        return [by_row.get(row, []) for row in range(len(chunks))]


@dataclass
class _Trail:
    start: int
    """The first token whose KV the head has not stored."""
    features: list[Tensor]
    """The model's, for each computed token from the one before `start`."""


class EagleProposer(_HeadProposer):
    """A slot holds the KV of its token with the model's state before it. That is one slot later than in the paper,
    and makes a block depend on no token after it. A token whose state before is not at hand, at the start or after a
    hit, makes do with its own.

    While a stream gets no drafts, its KV is stored only when a block fills, so that it costs next to nothing.
    """

    has_kv = True
    cache: KVCache

    def __init__(
        self,
        head: DraftHead,
        cache: KVCache,
        ops: Ops,
        device: Device,
        limits: StepLimits,
        vocab_size: int,
        drafts: int,
    ) -> None:
        super().__init__(ops, device, vocab_size)
        self._head, self.cache, self.most_drafts = head, cache, drafts
        # Beside its rounds, a step has a pass that catches up and one that stores.
        self._limits = replace(limits, tokens=limits.tokens + BLOCK_SIZE * limits.sequences, in_flight=drafts + 2)
        self._inputs = Inputs(device, self._limits, cache.table_specs)
        self._rounds, self._stores = Graphs(self._inputs, cache), Graphs(self._inputs, cache)
        self._states, self._features = self._zeros(limits.sequences, head.config.hidden_size), self._zeros(0, 0)

    def capture_graphs(self, gpu: Gpu) -> None:
        self._features = self._zeros(min(self._limits.tokens, MOST_GRAPHED_TOKENS), self._head.feature_size)
        self._stores.capture(gpu, graph_sizes(self._limits), self._run_store)
        self._rounds.capture(gpu, graph_sizes(self._limits, mixed=False), self._run_round)

    def observe(self, step: Step, earlier: tuple[Tensor, list[Sequence]]) -> None:
        work, before, first = [], [], 0
        for chunk in step.chunks:
            if _is_stored_at_once(chunk):
                own = step.features[first : first + chunk.size]
                trail = chunk.sequence.proposer_state or _Trail(chunk.start, [own[:1]])
                work.append(Chunk(chunk.sequence, trail.start, chunk.end, samples=False, drafts=chunk.drafts))
                before += [*trail.features, own[:-1]]
            first += chunk.size
        if any(chunk.end > len(chunk.sequence.token_ids) for chunk in work):
            self._inputs.keep_samples(*earlier)
        self._store(work, before)

    def learn(self, step: Step, accepted: Mapping[Sequence, int]) -> None:
        for chunk, features in zip(step.chunks, self._last_features(step, accepted), strict=True):
            sequence = chunk.sequence
            if _is_stored_at_once(chunk):
                sequence.proposer_state = _Trail(chunk.end + accepted.get(sequence, 0), [features])
            else:
                sequence.proposer_state = sequence.proposer_state or _Trail(chunk.start, [features])
                sequence.proposer_state.features.append(features)

    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in chunks]
        # Longest first, so that those still wanted are always the first rows.
        if not (rows := sorted(self._wanted(chunks, lengths), key=lambda row: -lengths[row])):
            return drafts
        self._catch_up([chunks[row] for row in rows])
        tokens, done = self._states.new_empty(sum(lengths[row] for row in rows), dtype=torch.int64), 0
        for depth in range(lengths[rows[0]]):
            rows = [row for row in rows if lengths[row] > depth]
            work = [
                Chunk(chunks[row].sequence, chunks[row].start + depth, chunks[row].end + depth, True) for row in rows
            ]
            self._inputs.upload(work, padding := self._rounds.padding(count := len(rows), count))
            with self._ops.running():
                [drawn] = self._rounds.run(self._run_round, *padding[:2] if padding else (count, count))
            tokens[done : done + count] = drawn[:count]
            self._inputs.keep_samples(drawn[:count], [chunk.sequence for chunk in work])
            for place, row in enumerate(rows, done):
                drafts[row].append(~place)
            done += count
        self.unread = UnreadDrafts(tokens, self._device)
        return drafts

    def _run_round(self, tokens: int, sequences: int) -> tuple[Tensor]:
        """A draft for each row. Its state is left for the next round."""
        batch = self._inputs.batch(tokens, sequences, 0)
        self._states[:tokens], logits = self._head.forward(self._states[:tokens], batch, self.cache.layers)
        return (self._sample(logits, self._inputs.sampling(tokens)),)

    def _catch_up(self, chunks: list[Chunk]) -> None:
        """Store all that comes before each chunk, and set the state before it."""
        work, before = [], []
        for chunk in chunks:
            if (trail := chunk.sequence.proposer_state).start < chunk.start:
                work.append(Chunk(chunk.sequence, trail.start, chunk.start, samples=False))
                before += trail.features[:-1]
                chunk.sequence.proposer_state = _Trail(chunk.start, trail.features[-1:])
        self._store(work, before)
        with self._ops.running():
            features = torch.cat([chunk.sequence.proposer_state.features[0] for chunk in chunks])
            self._states[: len(chunks)] = self._head.state_from(features)

    def _store(self, work: list[Chunk], features_before: list[Tensor]) -> None:
        if not work:
            return
        padding = self._stores.padding(tokens := sum([chunk.size for chunk in work]), len(work))
        self._inputs.upload(work, padding)
        with self._ops.running():
            if padding:
                torch.cat(features_before, out=self._features[:tokens])
                self._stores.run(self._run_store, *padding[:2])
            else:
                self._run_store(tokens, len(work), torch.cat(features_before))

    def _run_store(self, tokens: int, sequences: int, features: Tensor | None = None) -> tuple[()]:
        states = self._head.state_from(self._features[:tokens] if features is None else features)
        self._head.store(states, self._inputs.batch(tokens, sequences, 0), self.cache.layers)
        return ()

    def _zeros(self, *shape: int) -> Tensor:
        return self._ops.to_torch(self._ops.from_torch(torch.zeros(shape, device=self._device.torch_device)))


def _is_stored_at_once(chunk: Chunk) -> bool:
    """It may fill a block, which others may then read."""
    return chunk.size > 1 or not chunk.end % BLOCK_SIZE
