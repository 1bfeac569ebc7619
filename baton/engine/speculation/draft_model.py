"""Guesses by running a smaller model of the same vocabulary."""

from collections.abc import Mapping
from copy import copy
from itertools import takewhile

import torch

from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.runner import Runner, Step
from baton.engine.sequence import Chunk, Sequence
from baton.engine.speculation.proposer import Proposer, UnreadDrafts
from baton.kernels.device import Device


class DraftModelProposer(Proposer):
    """Its pool is private and never stored, but has the same block ids as the model's, so it needs no allocator.

    Its state is how many of a sequence's tokens it has computed. It catches up only when it is asked for drafts.
    """

    has_kv = True

    def __init__(self, runner: Runner, device: Device, most_drafts: int, token_budget: int, max_len: int) -> None:
        self._runner, self.most_drafts, self._token_budget, self._max_len = runner, most_drafts, token_budget, max_len
        self._device = device
        self._hash_by_block: dict[int, bytes] = {}

    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in chunks]
        wanted: dict[Sequence, tuple[list[int], int]] = {}
        work, spare = [], self._token_budget - len(chunks)
        for chunk, length, found in zip(chunks, lengths, drafts, strict=True):
            if chunk.end + length <= self._max_len:
                work.append(own := self._catch_up(chunk, 1 + spare, length))
                spare -= own.end - own.start - 1
                wanted[own.sequence] = found, length
        rounds, owners = [], []
        while work:  # each round takes the last one's tokens on the device
            self._runner.sample(self._runner.forward(work))
            tokens, sequences = self._runner.last_samples
            rounds.append(tokens)
            owners += sequences
            going_on = [chunk for chunk in work if chunk.samples and len(rounds) < wanted[chunk.sequence][1]]
            work = [Chunk(chunk.sequence, chunk.end, chunk.end + 1, samples=True) for chunk in going_on]
        for place, sequence in enumerate(owners):
            wanted[sequence][0].append(~place)
        self.unread = UnreadDrafts(torch.cat(rounds), self._device) if rounds else None
        return drafts

    def is_behind(self, chunk: Chunk) -> bool:
        return 0 < (chunk.sequence.proposer_state or 0) < chunk.end < self._max_len

    def learn(self, step: Step, accepted: Mapping[Sequence, int]) -> None:
        for chunk in step.chunks:
            if chunk.drafts:  # it has computed all of them but the last
                chunk.sequence.proposer_state = chunk.end + min(accepted[chunk.sequence], len(chunk.drafts) - 1)

    def _catch_up(self, chunk: Chunk, most: int, length: int) -> Chunk:
        sequence, blocks, hashes = chunk.sequence, chunk.sequence.tables[0].ids, chunk.sequence.block_hashes
        if (start := sequence.proposer_state) is None:
            whole = range(chunk.start // BLOCK_SIZE)
            start = BLOCK_SIZE * len([*takewhile(lambda i: self._hash_by_block.get(blocks[i]) == hashes[i], whole)])
        end = sequence.proposer_state = min(chunk.end, start + most)
        for index in range(max(0, start // BLOCK_SIZE - 1), (end + length - 1) // BLOCK_SIZE + 1):
            self._hash_by_block[blocks[index]] = hashes[index] if index < end // BLOCK_SIZE else b""
        plain = copy(sequence)  # with the same noise, but no penalties or grammar
        plain.is_plain = True
        return Chunk(plain, start, end, samples=end == chunk.end)
