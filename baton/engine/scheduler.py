"""Decides which tokens each step computes. It holds no tensors, and reads no clock."""

import itertools
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, Protocol

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.request import EngineStats, Finish, Output, Request
from baton.engine.kv_cache.groups import PoolConfig
from baton.engine.kv_cache.manager import KVCacheManager
from baton.engine.pace import Pace, StepBudget
from baton.engine.sampling.guide import Guide
from baton.engine.sequence import MAX_EXTRA_ROWS, NO_TOKEN, Chunk, Samples, Sequence, SortKey

# A peer pulls one step's KV while the next is computed, so a handoff waits for the trip of its last step's alone.
# Its steps halve down to this size.
_HANDOFF_TOKENS = 1024
_SORT_KEY = attrgetter("sort_key")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    pools: tuple[PoolConfig, ...]
    max_len: int
    token_budget: int
    max_num_seqs: int
    long_prefill_token_threshold: int = 0
    """The most tokens of one sequence in a step, or 0 for no limit."""
    eos_token_ids: frozenset[int] = frozenset()
    prefix_caching: bool = True
    by_priority: bool = True
    block_size: int = BLOCK_SIZE
    stages: int = 1
    """A pipeline has this many steps in flight, and no token in one of them can start another."""
    max_adapters: int = 0
    both_ways: Literal["nothing", "images", "prompts"] = "nothing"
    """What attends both ways."""

    def make_cache_manager(self) -> KVCacheManager:
        return KVCacheManager(self.pools, self.block_size, caching=self.prefix_caching, turn_ends=self.eos_token_ids)


class Connector(Protocol):
    """What the scheduler needs of peers and of a KV store."""

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int | None:
        """How many tokens past `num_local` can be loaded, in whole blocks; None while that is not yet known."""

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        """The sequence has its blocks. Load that many tokens into them, after those that are computed."""

    def request_finished(self, sequence: Sequence) -> None:
        """The sequence ended or was preempted, and its blocks are no longer its own."""


class Scheduler:
    def __init__(self, config: SchedulerConfig, kv_cache: KVCacheManager, connector: Connector) -> None:
        self.config, self.kv_cache = config, kv_cache
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.pace, self._connector = Pace(), connector
        self.ended: list[tuple[Request, Finish]] = []
        """Legs that go on elsewhere, and loads that are over, for the caller to take."""
        self._pinned: dict[int, list[list[int]]] = {}
        self._by_id: dict[int, Sequence] = {}
        self._arrivals = itertools.count()
        self._totals: Counter[str] = Counter()
        self._extra_rows = MAX_EXTRA_ROWS
        self._drafting: dict[Sequence, Chunk] = {}
        """For each sequence that awaits a verdict: the chunk with those drafts, or the next if it is scheduled."""

    def add(self, request: Request, guide: Guide | None = None, block_hashes: Iterable[bytes] = ()) -> Sequence:
        """`block_hashes` are those of its first blocks, if the caller has them."""
        params, token_ids = request.params, list(request.token_ids)
        is_new = len(token_ids) == request.prompt_len and not request.load_only
        sort_key = SortKey(request.priority if self.config.by_priority else 0, is_new, next(self._arrivals))
        # EOS is how a grammar ends, so there it cannot be ignored.
        eos = () if params.ignore_eos and not guide else self.config.eos_token_ids
        stop_ids = frozenset(params.stop_token_ids or ()).union(eos)
        sequence = Sequence(request, token_ids, sort_key, stop_ids, *_last_token(request, self.config), guide)
        sequence.block_hashes += block_hashes
        if self.config.both_ways != "nothing":
            spans = [span for image in request.images for span in image.spans]
            sequence.both_ways = spans if self.config.both_ways == "images" else [(0, request.prompt_len)]
        self._by_id[request.id] = sequence
        self.kv_cache.commit(sequence)
        insort(self.waiting, sequence, key=_SORT_KEY)
        return sequence

    def abort(self, request_id: int) -> None:
        """It also frees the blocks of a leg that was handed off or back."""
        if sequence := self._by_id.get(request_id):
            self._remove(sequence)
        elif request_id in self._pinned:
            self.kv_cache.unpin(self._pinned.pop(request_id))

    def hand_back(self, request_id: int) -> None:
        if sequence := self._by_id.get(request_id):
            self._hand_on(sequence, Finish.LOADED if sequence.request.load_only else Finish.HANDED_BACK)

    def has_landed(self, request_id: int) -> bool:
        """Whether the blocks that are kept for its next leg are filled."""
        return request_id not in self._pinned or self.kv_cache.has_landed(self._pinned[request_id])

    def finish_load(self, request_id: int, num_tokens: int) -> None:
        """`num_tokens` arrived. What a peer did not send is asked of the store, and what that did not is computed."""
        sequence = self._by_id.get(request_id)
        if not (sequence and sequence.loading):
            return
        is_short, was_pulled = num_tokens < sequence.tokens_promised, sequence.source is not None
        sequence.loading, sequence.source = False, None
        if is_short:
            sequence.starting = "recomputed_after_failed_load"
        if is_usable := not is_short or self.kv_cache.can_resume(sequence, sequence.num_computed + num_tokens):
            in_prompt = min(num_tokens, sequence.request.prompt_len - sequence.num_computed)
            self._totals["prompt_tokens_loaded"] += max(0, in_prompt)
            sequence.num_computed += num_tokens
            self.kv_cache.commit(sequence)
        if sequence.request.load_only:
            self._hand_on(sequence, Finish.LOADED)
        elif is_short and (was_pulled or not is_usable):
            sequence.load_failed = not was_pulled
            self.running.remove(sequence)
            self._requeue(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It may be called once more, or once for each stage, before `apply` has had its samples.

        Until then it takes every draft to be rejected.
        """
        preemptions, ready = self._totals["preemptions"], []
        # Preemption shortens the list, but only from its end.
        for sequence in self.running if self.config.stages == 1 else self._next_in_pipeline():
            length = sequence.num_tokens
            has_work = length < sequence.final_length and not (sequence.loading or sequence.awaits_mask)
            if has_work and (length <= sequence.room or self._grow(sequence)):
                ready.append(sequence)

        # Each gets one token, so that a long prompt slows the streams beside it but never stops them. The rest of the
        # budget goes in order, to running and waiting sequences alike.
        budget, admits = self._budget(ready), preemptions == self._totals["preemptions"]
        chunks: list[Chunk] = []
        self._extra_rows = MAX_EXTRA_ROWS
        for sequence in ready:
            if sequence.num_tokens - sequence.num_computed == 1:
                chunks.append(self._take(sequence, 1))
                continue
            if admits:
                self._admit(chunks, budget, ahead_of=sequence)
            chunks += self._take_within(sequence, budget, reserved=1)
        if admits:
            self._admit(chunks, budget)
        return chunks

    def room_for_drafts(self, tokens: int) -> int:
        """In the step that has just been scheduled, with this many."""
        return max(0, min(self.config.token_budget - tokens, self._extra_rows))

    def reserve(self, chunk: Chunk, drafts: int) -> int:
        """How many of the drafts have room in the pool. None is worth a preemption. `attach` must follow."""
        return drafts and self.kv_cache.reserve(chunk.sequence, chunk.start, chunk.latest_end, drafts)

    def attach(self, chunk: Chunk, drafts: Items[int]) -> None:
        """Give a chunk no more drafts than were reserved."""
        chunk.drafts = drafts
        self.kv_cache.keep_drafts(chunk.sequence, 0, max(len(drafts), len(chunk.unjudged)))
        if drafts:
            self._drafting[chunk.sequence] = chunk

    def apply(self, samples: Samples) -> list[Output]:
        """Record a step's samples. A sequence may have been preempted, or have ended, since it was scheduled."""
        outputs, size, logprobs = [], self.config.block_size, samples.logprobs
        for sequence, accepted in samples.accepted.items():
            self._judge(sequence, accepted)
        for chunk, scores in samples.scores:
            if (known := chunk.sequence.prompt_logprobs) is not None:
                known[chunk.start :] = scores
        for sequence, reason in samples.failed.items():
            if not sequence.ended:
                outputs.append(Output(sequence.request.id, finish=reason))
                self._remove(sequence)
        for sequence, pooled in samples.pooled.items():
            if not sequence.ended:
                outputs.append(Output(sequence.request.id, finish=Finish.STOP, pooled=pooled))
                self._totals["prompts"] += 1
                self._remove(sequence)
        tokenless, late = len(outputs), samples.late
        for sequence in late:
            sequence.num_tokens = len(sequence.token_ids)
            if sequence.tables:  # recurrent state cannot go back by a token
                self.running.remove(sequence)
                self._preempt(sequence)
        for index, (sequence, token_id) in enumerate(zip(samples.sequences, samples.token_ids, strict=True)):
            if sequence.ended or sequence in late:
                continue
            if token_id == NO_TOKEN:
                outputs.append(Output(sequence.request.id, finish=Finish.NOT_FINITE))
                self._remove(sequence)
                tokenless += 1
                continue
            sequence.token_ids.append(token_id)
            length, finish = len(sequence.token_ids), None
            if sequence.sort_key.is_new:
                self._begin(sequence)
            if not length % size:
                self.kv_cache.commit(sequence)
            if token_id in sequence.stop_ids or length == sequence.final_length:
                finish = Finish.STOP if token_id in sequence.stop_ids else sequence.final_reason
                if finish is Finish.HANDED_OFF:
                    self._hand_on(sequence, finish)
                    finish = None  # its token goes out at once, and its end when the next leg can begin
                else:
                    self._remove(sequence)
            report = (logprobs[index],) if index in logprobs else ()
            outputs.append(Output(sequence.request.id, (token_id,), report, finish, sequence.cached_tokens or 0))
            if sequence.prompt_logprobs is not None:
                outputs[-1].prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        self._totals["generated_tokens"] += len(outputs) - tokenless
        return outputs

    def repeat(self, chunk: Chunk, token_id: int, steps: int) -> Chunk:
        """For a simulator: go on as if a stream's chunk sampled this token and was scheduled again, `steps` times.

        Returns the last chunk, whose sample is still to be applied. Until then it must not end, or run out of blocks.
        """
        sequence, last = chunk.sequence, chunk.end + steps
        while (start := sequence.num_computed) < last:
            if start >= sequence.room:
                self.kv_cache.allocate(sequence, start, start + 1)
            end = min(last, max(sequence.room, start + 1))
            sequence.token_ids += [token_id] * (end - start)
            sequence.num_computed, sequence.num_tokens = end, end + 1
            if end // self.config.block_size > (start - 1) // self.config.block_size:
                self.kv_cache.commit(sequence)
        self._totals["generated_tokens"] += steps
        return Chunk(sequence, last - 1, last, samples=True)

    def stats(self) -> EngineStats:
        queued = loading = streams = context = 0
        for each in self.running + self.waiting:
            if (left := each.num_tokens - each.num_computed) == 1:
                goes_on = each.num_tokens < each.final_length  # unlike a handoff whose last chunk is in flight
                streams, context = streams + goes_on, context + goes_on * each.num_tokens
            elif each.loading or (each.source and (each.num_generated or each.request.load_only)):
                loading += each.tokens_promised if each.loading else left
            else:
                queued += left
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            kv_blocks_used=self.kv_cache.num_used,
            kv_blocks_total=self.kv_cache.num_blocks,
            queued_tokens=queued,
            loading_tokens=loading,
            streams=streams,
            prompt_seconds=self.pace.prompt_seconds,
            seconds_per_token=self.pace.seconds_per_token,
            stream_seconds=self.pace.fit.seconds(streams, context) if streams else 0,
            **self._totals,  # type: ignore[arg-type]
        )

    def _budget(self, ready: list[Sequence]) -> StepBudget:
        """Time counts only where a stream would feel it."""
        tokens = self.config.token_budget - len(ready)
        if pulled := [each for each in (*ready[-1:], *self.waiting[:1]) if each.will_be_pulled]:
            half = (pulled[0].num_tokens - pulled[0].num_computed) // 2
            with_spans = (*ready, *self.waiting) if self.config.both_ways != "nothing" else ()
            spans = [end - start for each in with_spans for start, end in each.both_ways]
            tokens = min(tokens, max(half, _HANDOFF_TOKENS, *spans))
        if self.pace.target < math.inf:
            streams = [each for each in ready if each.num_tokens - each.num_computed == 1]
            if streams and (self.waiting or len(streams) < len(ready)):
                context = sum([each.num_tokens for each in streams])
                generated = (context - sum([each.request.prompt_len for each in streams])) / len(streams)
                return StepBudget(tokens, self.pace, self.pace.spare_seconds(len(streams), context), generated)
        return StepBudget(tokens, self.pace)

    def _next_in_pipeline(self) -> Iterator[Sequence]:
        """Those whose tokens are all known, but of the streams only a stage's share, so that every stage has work."""
        share = math.ceil(len(self.running) / self.config.stages)
        for sequence in self.running:
            is_stream = not sequence.loading and sequence.num_tokens - sequence.num_computed == 1
            if len(sequence.token_ids) == sequence.num_tokens and (share or not is_stream):
                share -= is_stream
                yield sequence

    def _judge(self, sequence: Sequence, accepted: int) -> None:
        """Count its accepted drafts. A chunk that was scheduled since has been moved on by the device already."""
        chunk = self._drafting.pop(sequence)
        sequence.num_tokens += accepted
        sequence.num_computed += accepted if sequence.tables else 0
        if not chunk.unjudged:
            self.kv_cache.keep_drafts(sequence, accepted, 0)
            return
        chunk.start, chunk.end, chunk.unjudged = chunk.start + accepted, chunk.end + accepted, ()
        self.attach(chunk, chunk.drafts)

    def _begin(self, sequence: Sequence) -> None:
        self._totals["prompts"] += 1
        queue = self.running if sequence.tables else self.waiting
        queue.remove(sequence)
        sequence.sort_key = sequence.sort_key._replace(is_new=False)
        insort(queue, sequence, key=_SORT_KEY)

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for its next token, preempting from the last up. False if that came to the sequence itself."""
        while not self._has_room(sequence):
            for other in self.running:  # a prompt's last chunk may have left blocks behind its window
                if other.num_tokens > other.room and not other.loading:
                    self.kv_cache.allocate(other, other.num_computed, other.num_computed)
            if self._has_room(sequence):
                break
            self._preempt(victim := self.running.pop())
            if victim is sequence:
                return False
        return True

    def _has_room(self, sequence: Sequence) -> bool:
        start = sequence.num_computed
        _, end = sequence.span_around(start)
        return self.kv_cache.allocate(sequence, start, end) == end

    def _admit(self, chunks: list[Chunk], budget: StepBudget, ahead_of: Sequence | None = None) -> None:
        """Start waiting sequences in order. One that is waiting for a load counts as running, and lets others by."""
        places = min(self.config.max_num_seqs, self.config.token_budget) - len(self.running)
        adapters_wait = False
        for sequence in self.waiting[:] if places > 0 and budget.most(0) else ():
            if not (places and budget.most(0)) or (ahead_of and sequence.sort_key > ahead_of.sort_key):
                break
            # Once one waits for a slot, so do all adapters behind it, or none might ever come free.
            if sequence.adapter and (adapters_wait := adapters_wait or not self._has_slot(sequence)):
                continue
            places -= 1
            # One that was preempted may still have a token in flight.
            if len(sequence.token_ids) < sequence.num_tokens or sequence.awaits_mask:
                continue
            # A hit never covers the last token, whose logits are needed, nor any whose logprob or state is.
            most = sequence.num_tokens - 1 if sequence.prompt_logprobs is None and not sequence.request.pooling else 0
            hit = self.kv_cache.find_hit(sequence, most)
            if sequence.both_ways and sequence.span_around(hit)[1] - hit > budget.tokens:
                break
            if self.kv_cache.is_worth_waiting(sequence, hit, most, self.running):
                continue
            external = self._connector.get_num_new_matched_tokens(sequence, hit)
            if external is None:
                continue
            external *= bool(most) and not sequence.load_failed  # it still has to ask, to learn what needs saving
            load_only = sequence.request.load_only
            if (load_only and not external) or not self.kv_cache.admit(sequence, hit + external):
                if not load_only:
                    break
                self._hand_on(sequence, Finish.LOADED)  # it is worth no wait
                continue
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_SORT_KEY)
            sequence.num_computed, sequence.loading = hit, external > 0
            sequence.tokens_promised, sequence.load_failed = external, False
            if not load_only:
                self._totals.update(prefix_cache_queries=sequence.num_tokens, prefix_cache_hits=hit)
            self._connector.update_state_after_alloc(sequence, external)
            if not sequence.loading:
                chunks += self._take_within(sequence, budget, reserved=0)

    def _has_slot(self, sequence: Sequence) -> bool:
        digests = {each.adapter.digest for each in (sequence, *self.running) if each.adapter}
        return len(digests) <= self.config.max_adapters

    def _take_within(self, sequence: Sequence, budget: StepBudget, reserved: int) -> list[Chunk]:
        """Its chunk, unless a span that attends both ways comes next and does not fit."""
        least = sequence.span_around(start := sequence.num_computed)[1] - start
        if least > 1 and (least > reserved + budget.tokens or not self._has_room(sequence)):
            return []
        # What is left of a stream's last block after a load is too little to be worth a pause.
        if sequence.num_generated and sequence.num_tokens - start <= self.config.block_size:
            chunk = self._take(sequence, reserved + budget.tokens, least)
            budget.tokens -= chunk.end - chunk.start - reserved
        else:
            chunk = self._take(sequence, reserved + budget.most(start), least)
            budget.spend(chunk.start + reserved, chunk.end, is_cut_short=not chunk.samples)
        return [chunk]

    def _take(self, sequence: Sequence, most: int, least: int = 1) -> Chunk:
        start, length, size = sequence.num_computed, sequence.num_tokens, self.config.block_size
        is_scored, scored = sequence.prompt_logprobs is not None, 0
        if is_scored:
            most = min(most, max(1, self._extra_rows))
        if 0 < self.config.long_prefill_token_threshold < most:
            most = self.config.long_prefill_token_threshold
        end = min(length, start + max(least, most))
        if end > sequence.room:
            end = self.kv_cache.allocate(sequence, start, end)
        if sequence.both_ways:
            end, _ = sequence.span_around(end)
        if is_scored:
            scored = max(0, min(end, sequence.request.prompt_len - 1) - start)
            self._extra_rows -= scored
        samples, sequence.num_computed = end == length, end
        sequence.num_tokens = length + samples
        if sequence.starting:
            if sequence.num_generated:  # so all its tokens but the last have been computed before
                self._totals[sequence.starting] += (length - 1) // size * size - start
            sequence.starting = None
            sequence.cached_tokens = start if sequence.cached_tokens is None else sequence.cached_tokens
        if start < sequence.request.prompt_len:
            self._totals["prompt_tokens_computed"] += min(end, sequence.request.prompt_len) - start
        if end // size > start // size:
            self.kv_cache.commit(sequence)
        chunk = Chunk(sequence, start, end, samples and not sequence.request.pooling, scored)
        if before := self._drafting.get(sequence):
            chunk.unjudged, self._drafting[sequence] = before.drafts, chunk
        return chunk

    def _remove(self, sequence: Sequence) -> None:
        (self.running if sequence.tables else self.waiting).remove(sequence)
        del self._by_id[sequence.request.id]
        sequence.ended = True
        self._release(sequence)

    def _hand_on(self, sequence: Sequence, finish: Finish) -> None:
        self._remove(sequence)
        self.ended.append((sequence.request, finish))
        if finish is not Finish.LOADED:
            self._pinned[sequence.request.id] = self.kv_cache.pin(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        sequence.starting = "recomputed_after_preemption"
        self._totals["preemptions"] += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        insort(self.waiting, sequence, key=_SORT_KEY)

    def _release(self, sequence: Sequence) -> None:
        self._connector.request_finished(sequence)
        self.kv_cache.free(sequence)
        sequence.num_computed, sequence.loading, sequence.proposer_state = 0, False, None


def _last_token(request: Request, config: SchedulerConfig) -> tuple[int, Finish]:
    """The length at which the request ends here if nothing stops it sooner, and why."""
    next_length, max_len, size = len(request.token_ids) + 1, config.max_len, config.block_size
    asked = request.prompt_len + (request.params.max_tokens or max_len)
    if request.pooling:
        return next_length, Finish.STOP
    # Only whole blocks pass on, so it fills the last one that has an image's tokens. The next leg then runs no tower.
    images_end = math.ceil(request.images[-1].spans[-1][1] / size) * size if request.images else 0
    if request.hand_off and (length := max(next_length, min(images_end + 1, max_len))) < asked:
        return length, Finish.HANDED_OFF
    return max(next_length, min(asked, max_len)), Finish.LENGTH
