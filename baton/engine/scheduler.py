"""Decides which tokens each step computes. It holds no tensors, and reads no clock."""

import itertools
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.hashing import extend_block_hashes
from baton.core.request import EngineStats, Finish, Output, Request
from baton.engine.kv_cache.block_pool import BlockPool
from baton.engine.sampling.structured_output import Guide
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk, Samples, Sequence

_RANK = attrgetter("rank")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    num_blocks: int
    max_len: int
    token_budget: int
    max_num_seqs: int
    eos_token_ids: frozenset[int] = frozenset()
    prefix_caching: bool = True
    by_priority: bool = True
    block_size: int = BLOCK_SIZE
    stages: int = 1
    """A pipeline has this many steps in flight, and no token in one of them can start another."""


class Connector(Protocol):
    """What the scheduler needs of a KV store."""

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int | None:
        """How many tokens past `num_local` the store holds, in whole blocks; None while that is not yet known."""

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        """The sequence has its blocks. Load that many tokens into them, after those that are computed."""

    def request_finished(self, sequence: Sequence) -> None:
        """The sequence ended or was preempted, and its blocks are no longer its own."""


class Scheduler:
    def __init__(self, config: SchedulerConfig, connector: Connector) -> None:
        self.config = config
        self.pool = BlockPool(config.num_blocks)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._connector = connector
        self._by_id: dict[int, Sequence] = {}
        self._arrivals = itertools.count()
        self._totals: Counter[str] = Counter()
        self._extra_rows = MAX_EXTRA_ROWS

    def add(self, request: Request, guide: Guide | None = None) -> None:
        params, token_ids = request.params, list(request.token_ids)
        # A stream that has begun goes ahead of one that has not, since its reader would see the pause.
        is_new = len(token_ids) == request.prompt_len
        rank = (request.priority if self.config.by_priority else 0, is_new, next(self._arrivals))
        # EOS is how a grammar ends, so there it cannot be ignored.
        eos = () if params.ignore_eos and not guide else self.config.eos_token_ids
        stop_ids = frozenset(params.stop_token_ids or ()).union(eos)
        sequence = Sequence(request, token_ids, rank, stop_ids, *_last_token(request, self.config.max_len), guide)
        self._by_id[request.id] = sequence
        self._record_blocks(sequence)
        insort(self.waiting, sequence, key=_RANK)

    def abort(self, request_id: int) -> None:
        if sequence := self._by_id.get(request_id):
            self._remove(sequence)

    def finish_load(self, request_id: int, num_tokens: int) -> None:
        """`num_tokens` arrived from the store. Any that did not are simply computed."""
        sequence = self._by_id.get(request_id)
        if sequence and sequence.loading:
            self._totals["prompt_tokens_loaded"] += max(
                0, min(num_tokens, sequence.request.prompt_len - sequence.num_computed)
            )
            sequence.num_computed += num_tokens
            sequence.loading = False
            if num_tokens < sequence.tokens_promised:
                sequence.starting = "recomputed_after_failed_load"
            self._record_blocks(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It may be called once more, or once for each stage, before `apply` has had its samples."""
        preemptions, size, ready = self._totals["preemptions"], self.config.block_size, []
        # Preemption shortens the list, but only from its end.
        for sequence in self.running if self.config.stages == 1 else self._next_in_pipeline():
            length = sequence.num_tokens
            has_work = length < sequence.final_length and not sequence.loading
            if has_work and (length <= len(sequence.block_ids) * size or self._grow(sequence)):
                ready.append(sequence)

        # Each gets one token, so that a long prompt slows the streams beside it but never stops them. The rest of the
        # budget goes by rank, to running and waiting sequences alike.
        spare, admits = self.config.token_budget - len(ready), preemptions == self._totals["preemptions"]
        chunks: list[Chunk] = []
        self._extra_rows = MAX_EXTRA_ROWS
        for sequence in ready:
            if admits and sequence.num_tokens - sequence.num_computed > 1:
                spare = self._admit(chunks, spare, ahead_of=sequence)
            chunks.append(chunk := self._take(sequence, 1 + spare))
            spare -= chunk.end - chunk.start - 1
        if admits:
            self._admit(chunks, spare)
        return chunks

    def room_for_drafts(self, tokens: int) -> int:
        """In the step that has just been scheduled, with this many."""
        return max(0, min(self.config.token_budget - tokens, self._extra_rows))

    def reserve(self, chunk: Chunk, drafts: int) -> int:
        """How many of the drafts have room in the pool. None is worth a preemption."""
        blocks, size = chunk.sequence.block_ids, self.config.block_size
        if (lacking := math.ceil((chunk.end + drafts) / size) - len(blocks)) > 0:
            blocks.extend(self.pool.allocate(lacking) or ())
        return min(drafts, len(blocks) * size - chunk.end)

    def apply(self, samples: Samples) -> list[Output]:
        """Record a step's samples. A sequence may have been preempted, or have ended, since it was scheduled."""
        outputs, size, logprobs = [], self.config.block_size, samples.logprobs
        for chunk, scores in samples.scores:
            if (known := chunk.sequence.prompt_logprobs) is not None:
                known[chunk.start :] = scores
        for sequence, reason in samples.failed.items():
            if not sequence.ended:
                outputs.append(Output(sequence.request.id, finish=reason))
                self._remove(sequence)
        failed = len(outputs)
        for index, (sequence, token_id) in enumerate(zip(samples.sequences, samples.token_ids, strict=True)):
            if sequence.ended:
                continue
            sequence.token_ids.append(token_id)
            length, finish = len(sequence.token_ids), None
            if follows_draft := length > sequence.num_tokens:  # so the token before it has been computed after all
                sequence.num_tokens, sequence.num_computed = length, length - 1
            if not length % size or (follows_draft and not sequence.num_computed % size):
                self._record_blocks(sequence)
            if token_id in sequence.stop_ids or length == sequence.final_length:
                finish = Finish.STOP if token_id in sequence.stop_ids else sequence.final_reason
                self._remove(sequence)
            report = (logprobs[index],) if index in logprobs else ()
            outputs.append(Output(sequence.request.id, (token_id,), report, finish, sequence.cached_tokens or 0))
            if sequence.prompt_logprobs is not None:
                outputs[-1].prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        self._totals["generated_tokens"] += len(outputs) - failed
        return outputs

    def stats(self) -> EngineStats:
        left = [each.num_tokens - each.num_computed for each in self.running + self.waiting if not each.loading]
        queued = sum(left) - left.count(1)
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            kv_blocks_used=self.pool.num_used,
            kv_blocks_total=self.pool.num_blocks,
            queued_tokens=queued,
            **self._totals,  # type: ignore[arg-type]
        )

    def _next_in_pipeline(self) -> Iterator[Sequence]:
        """Those whose tokens are all known, but of the streams only a stage's share, so that every stage has work."""
        share = math.ceil(len(self.running) / self.config.stages)
        for sequence in self.running:
            is_stream = not sequence.loading and sequence.num_tokens - sequence.num_computed == 1
            if len(sequence.token_ids) == sequence.num_tokens and (share or not is_stream):
                share -= is_stream
                yield sequence

    def _grow(self, sequence: Sequence) -> bool:
        """Give it one more block, preempting from the lowest rank up. False if that came to the sequence itself."""
        while (blocks := self.pool.allocate(1)) is None:
            victim = self.running.pop()
            self._release(victim)
            insort(self.waiting, victim, key=_RANK)
            victim.starting = "recomputed_after_preemption"
            self._totals["preemptions"] += 1
            if victim is sequence:
                return False
        sequence.block_ids.extend(blocks)
        return True

    def _admit(self, chunks: list[Chunk], budget: int, ahead_of: Sequence | None = None) -> int:
        """Start waiting sequences in order, and return the budget that is left.

        One that is waiting for the store counts as running, and lets others by.
        """
        max_num_seqs = min(self.config.max_num_seqs, self.config.token_budget) - len(self.running)
        size = self.config.block_size
        for sequence in self.waiting[:max_num_seqs]:
            if not budget or (ahead_of and sequence.rank > ahead_of.rank):
                break
            if len(sequence.token_ids) < sequence.num_tokens:  # it was preempted, and its token is still in flight
                continue
            # A hit never covers the last token, whose logits are needed, nor any whose logprob is.
            takes_hits = sequence.prompt_logprobs is None
            hashes = sequence.block_hashes[: takes_hits * (sequence.num_tokens - 1) // size]
            hits = self.pool.match(hashes)
            if len(hits) < len(hashes) and self._is_being_loaded(len(hits), hashes[len(hits)]):
                continue
            external = self._connector.get_num_new_matched_tokens(sequence, len(hits) * size)
            if external is None:
                continue
            external *= takes_hits  # it still has to ask, to learn what needs saving
            # Room for all its tokens at once, so that two long prompts cannot each take half and stall.
            blocks = self.pool.allocate(math.ceil(sequence.num_tokens / size) - len(hits), shared=hits)
            if blocks is None:
                break
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_RANK)
            sequence.block_ids.extend(blocks)
            sequence.num_computed, sequence.loading = len(hits) * size, external > 0
            sequence.tokens_promised = external
            self._totals.update(prefix_cache_queries=sequence.num_tokens, prefix_cache_hits=sequence.num_computed)
            self._connector.update_state_after_alloc(sequence, external)
            if not sequence.loading:
                chunks.append(chunk := self._take(sequence, budget))
                budget -= chunk.end - chunk.start
        return budget

    def _is_being_loaded(self, index: int, block_hash: bytes) -> bool:
        return any(other.loading and other.block_hashes[index : index + 1] == [block_hash] for other in self.running)

    def _take(self, sequence: Sequence, most: int) -> Chunk:
        start, length, size = sequence.num_computed, sequence.num_tokens, self.config.block_size
        scored = 0
        if sequence.prompt_logprobs is not None:
            most = min(most, max(1, self._extra_rows))
            scored = max(0, min(most, sequence.request.prompt_len - 1 - start))
            self._extra_rows -= scored
        samples = length - start <= most
        end = sequence.num_computed = length if samples else start + most
        sequence.num_tokens = length + samples
        if sequence.starting:
            if sequence.num_generated:  # so all its tokens but the last have been computed before
                self._totals[sequence.starting] += (length - 1) // size * size - start
            sequence.starting = None
            sequence.cached_tokens = start if sequence.cached_tokens is None else sequence.cached_tokens
        if start < sequence.request.prompt_len:
            self._totals["prompt_tokens_computed"] += min(end, sequence.request.prompt_len) - start
        if end // size > start // size:
            self._record_blocks(sequence)
        return Chunk(sequence, start, end, samples, scored)

    def _record_blocks(self, sequence: Sequence) -> None:
        """Hash each whole block whose tokens are known, and cache each of those that is computed.

        A block counts as computed once its step is scheduled, so a twin that starts in the same step shares it.
        """
        hashes, size = sequence.block_hashes, self.config.block_size
        extend_block_hashes(hashes, sequence.token_ids, sequence.request.cache_salt, size)
        if self.config.prefix_caching:
            for index in range(sequence.num_cached_blocks, min(sequence.num_computed // size, len(hashes))):
                self.pool.cache(sequence.block_ids[index], hashes[index])
                sequence.num_cached_blocks = index + 1

    def _remove(self, sequence: Sequence) -> None:
        (self.running if sequence.block_ids else self.waiting).remove(sequence)
        del self._by_id[sequence.request.id]
        sequence.ended = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._connector.request_finished(sequence)
        self.pool.release(sequence.block_ids)
        del sequence.block_ids[:]
        sequence.num_computed, sequence.num_cached_blocks, sequence.loading = 0, 0, False
        sequence.proposer_state = None


def _last_token(request: Request, max_len: int) -> tuple[int, Finish]:
    """The length at which the request ends here if nothing stops it sooner, and why."""
    next_length = len(request.token_ids) + 1
    asked = request.prompt_len + (request.params.max_tokens or max_len)
    if request.hand_off and next_length < asked:
        return next_length, Finish.HANDED_OFF
    return max(next_length, min(asked, max_len)), Finish.LENGTH
