"""Guesses by running a smaller model of the same vocabulary."""

from dataclasses import replace
from itertools import takewhile

from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.sampling_params import SamplingParams
from baton.engine.graphs import Forward, Graphs, graph_sizes
from baton.engine.inputs import filler, spread, warm_up_steps
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sequence import Chunk
from baton.engine.speculation.rounds import RoundsProposer, Target
from baton.kernels.device import Gpu
from baton.models.causal_lm import AuxStates, CausalLM


class DraftModelProposer(RoundsProposer):
    """Its pool is private and never stored, but has the same block ids as the model's, so it needs no allocator.

    Its state is how many of a sequence's tokens it has computed. It catches up only when it is asked for drafts.
    """

    has_kv = True

    def __init__(self, model: CausalLM, cache: KVCache, target: Target, most_drafts: int) -> None:
        super().__init__(target, cache, most_drafts)
        self._model, self._graphs = model, Graphs(self._inputs, cache)
        self._hash_by_block: dict[int, bytes] = {}

    def warm_up(self) -> None:
        """Compile every kernel now, not during a request."""
        limits = replace(self._limits, max_len=min(self._limits.max_len, self._model.config.max_len))
        steps = [[1], [min(2, limits.tokens)]]
        if isinstance(self._device, Gpu):
            steps += [*warm_up_steps(limits), spread(limits.most_tokens, limits.sequences)]
        for lengths in steps:
            self._run(*self._round(0), [filler(length, self._cache, SamplingParams()) for length in lengths])
            self._device.record().synchronize()

    def capture_graphs(self, gpu: Gpu) -> None:
        if self._model.config.family.graphs:
            self._graphs.capture(gpu, graph_sizes(self._limits), self._run_round)

    def backlog(self, chunk: Chunk) -> int:
        return max(0, chunk.start - self._first_lacking(chunk)) if self._can_draft(chunk, 1) else 0

    def judge(self, chunk: Chunk, accepted: int) -> None:
        if chunk.sequence.tables:  # it has computed all the drafts but the last
            chunk.sequence.proposer_state = chunk.end + min(accepted, len(chunk.drafts) - 1)

    def _can_draft(self, chunk: Chunk, length: int) -> bool:
        return chunk.latest_end + length <= self._model.config.max_len

    def _begin(self, chunks: list[Chunk], lengths: list[int]) -> list[Chunk]:
        """Each gets its one token, or two after unjudged drafts. The rest of the budget goes to catching up."""
        work, spare = [], self._limits.tokens - sum([1 + bool(chunk.unjudged) for chunk in chunks])
        for chunk, length in zip(chunks, lengths, strict=True):
            sequence, start, least = chunk.sequence, self._first_lacking(chunk), 1 + bool(chunk.unjudged)
            end = sequence.proposer_state = min(chunk.end, start + least + spare)
            spare -= end - start - least
            work.append(Chunk(sequence, start, end, samples=True, unjudged=chunk.unjudged))
            self._note_blocks(work[-1], length)
        return work

    def _note_blocks(self, chunk: Chunk, drafts: int) -> None:
        """Which prefix each block will hold after the chunk. One that is part-filled, or has drafts, holds none."""
        blocks, hashes = chunk.sequence.tables[0].ids, chunk.sequence.block_hashes
        whole, last = min(chunk.end // BLOCK_SIZE, len(hashes)), (chunk.latest_end + drafts - 1) // BLOCK_SIZE
        for index in range(max(0, chunk.start // BLOCK_SIZE - 1), last + 1):
            self._hash_by_block[blocks[index]] = hashes[index] if index < whole else b""

    def _first_lacking(self, chunk: Chunk) -> int:
        sequence, blocks, hashes = chunk.sequence, chunk.sequence.tables[0].ids, chunk.sequence.block_hashes
        if chunk.unjudged:  # the token before may be the last draft, which it has not computed
            return chunk.start - 1
        if sequence.proposer_state is None:
            whole = range(chunk.start // BLOCK_SIZE)
            return BLOCK_SIZE * len([*takewhile(lambda i: self._hash_by_block.get(blocks[i]) == hashes[i], whole)])
        return int(sequence.proposer_state)

    def _round(self, depth: int) -> tuple[Graphs, Forward]:
        return self._graphs, self._run_round

    def _run_round(self, tokens: int, sequences: int) -> tuple[Tensor]:
        ops, batch = self._ops, self._inputs.batch(tokens, sequences, sequences)
        with ops.running():
            hidden = ops.to_torch(self._model.forward(batch, self._cache.layers, None, AuxStates(())))
            return self._sample(
                ops.to_torch(self._model.logits(ops.from_torch(hidden.index_select(0, batch.logit_rows))))
            )
