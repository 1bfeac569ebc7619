"""Guesses by heads that read the model's hidden states: Medusa, EAGLE and MTP."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.graphs import Forward, Graphs, graph_sizes
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Step
from baton.engine.sequence import Chunk
from baton.engine.speculation.rounds import RoundsProposer, Target
from baton.kernels.device import Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS
from baton.models.heads.interface import DraftHead
from baton.models.heads.medusa import Medusa


class _HeadProposer(RoundsProposer):
    def __init__(self, target: Target, cache: KVCache, most_drafts: int, hidden_size: int) -> None:
        super().__init__(target, cache, most_drafts)
        self._states = self._zeros(target.limits.sequences, hidden_size)
        """What a round starts from, for each of its sequences."""

    def _last_features(self, step: Step) -> tuple[Tensor, ...]:
        """A copy for each chunk, of the last accepted token."""
        if step.tokens == len(step.chunks):
            return step.features.clone()[:, None].unbind()
        drafts = np.array([len(chunk.drafts) for chunk in step.chunks])
        rows = self._device.upload(np.cumsum([chunk.size for chunk in step.chunks]) - 1 - drafts)
        if drafts.any():
            rows += self._unread.accepted[: len(rows)]
        return step.features.index_select(0, rows)[:, None].unbind()

    def _zeros(self, *shape: int) -> Tensor:
        return self._ops.to_torch(self._ops.from_torch(torch.zeros(shape, device=self._device.torch_device)))


class MedusaProposer(_HeadProposer):
    """Its state is the model's at a sequence's last computed token. Each head makes one round."""

    def __init__(self, heads: Medusa, target: Target) -> None:
        super().__init__(target, KVCache(target.ops, target.device, [], [], ""), len(heads), heads.hidden_size)
        self._heads, self._graphs = heads, [Graphs(self._inputs, self._cache) for _ in range(len(heads))]

    def capture_graphs(self, gpu: Gpu) -> None:
        for graphs, forward in map(self._round, range(self.most_drafts)):
            graphs.capture(gpu, graph_sizes(self._limits, mixed=False), forward)

    def learn(self, step: Step) -> None:
        for chunk, features in zip(step.chunks, self._last_features(step), strict=True):
            chunk.sequence.proposer_state = features

    def _begin(self, chunks: list[Chunk], lengths: list[int]) -> list[Chunk]:
        torch.cat([chunk.sequence.proposer_state for chunk in chunks], out=self._states[: len(chunks)])
        return chunks

    def _round(self, depth: int) -> tuple[Graphs, Forward]:
        return self._graphs[depth], partial(self._run_head, depth)

    def _run_head(self, head: int, tokens: int, sequences: int) -> tuple[Tensor]:
        self._inputs.batch(tokens, sequences, 0)  # for the seeds
        with self._ops.running():
            return self._sample(self._heads.logits(head, self._states[:tokens]))


class EagleProposer(_HeadProposer):
    """A slot holds the KV of its token with the model's state before it. That is one slot later than in the paper,
    and makes a block depend on no token after it. A token whose state before is not at hand, at the start or after a
    hit, makes do with its own.

    While a stream gets no drafts, its KV is stored only when a block fills, so that it costs next to nothing. Its state
    is a list of the model's features: before each token that is not stored, and then before the next.
    """

    has_kv = True
    cache: KVCache

    def __init__(self, head: DraftHead, cache: KVCache, target: Target, most_drafts: int) -> None:
        limits = replace(target.limits, tokens=target.limits.tokens + BLOCK_SIZE * target.limits.sequences)
        super().__init__(replace(target, limits=limits), cache, most_drafts, head.config.hidden_size)
        self._head, self.cache, self._features = head, cache, self._zeros(0, 0)
        self._rounds, self._stores = Graphs(self._inputs, cache), Graphs(self._inputs, cache)

    def capture_graphs(self, gpu: Gpu) -> None:
        self._features = self._zeros(min(self._limits.tokens, MOST_GRAPHED_TOKENS), self._head.feature_size)
        self._stores.capture(gpu, graph_sizes(self._limits), self._run_store)
        self._rounds.capture(gpu, graph_sizes(self._limits, mixed=False), self._run_round)

    def observe(self, step: Step) -> None:
        work, before, first = [], [], 0
        for chunk in step.chunks:
            # It may fill a block, which others may then read.
            if chunk.size > 1 or chunk.unjudged or not chunk.end % BLOCK_SIZE:
                own = step.features[first : first + chunk.size]
                trail, chunk.sequence.proposer_state = chunk.sequence.proposer_state or [own[:1]], []
                work.append(replace(chunk, start=chunk.start + 1 - len(trail), samples=False, scored=0))
                before += [*trail, own[:-1]]
            first += chunk.size
        self._store(work, before)

    def learn(self, step: Step) -> None:
        for chunk, features in zip(step.chunks, self._last_features(step), strict=True):
            if chunk.sequence.proposer_state is None:
                chunk.sequence.proposer_state = [features]
            chunk.sequence.proposer_state.append(features)

    def _begin(self, chunks: list[Chunk], lengths: list[int]) -> list[Chunk]:
        """Store all that comes before each chunk, and set the state before it."""
        work, before = [], []
        for chunk in chunks:
            if len(trail := chunk.sequence.proposer_state) > 1:
                work.append(Chunk(chunk.sequence, chunk.end - len(trail), chunk.start, samples=False))
                before += trail[:-1]
                del trail[:-1]
        self._store(work, before)
        with self._ops.running():
            features = torch.cat([chunk.sequence.proposer_state[0] for chunk in chunks])
            self._states[: len(chunks)] = self._head.state_from(features)
        return chunks

    def _round(self, depth: int) -> tuple[Graphs, Forward]:
        return self._rounds, self._run_round

    def _run_round(self, tokens: int, sequences: int) -> tuple[Tensor]:
        """Each sequence's state is left for the next round."""
        batch = self._inputs.batch(tokens, sequences, 0)
        with self._ops.running():
            self._states[:tokens], logits = self._head.forward(self._states[:tokens], batch, self.cache.layers)
            return self._sample(logits)

    def _store(self, work: list[Chunk], features_before: list[Tensor]) -> None:
        if not work:
            return
        padding = self._stores.padding(tokens := sum([chunk.size for chunk in work]), len(work))
        self._inputs.upload(work, padding)
        if padding:
            torch.cat(features_before, out=self._features[:tokens])
            self._stores.run(self._run_store, *padding[:2])
        else:
            self._run_store(tokens, len(work), torch.cat(features_before))

    def _run_store(self, tokens: int, sequences: int, features: Tensor | None = None) -> tuple[()]:
        with self._ops.running():
            states = self._head.state_from(self._features[:tokens] if features is None else features)
            self._head.store(states, self._inputs.batch(tokens, sequences, 0), self.cache.layers)
        return ()
