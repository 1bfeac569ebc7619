"""Gives a step its drafts, and learns from what becomes of them."""

import time
from collections import Counter
from collections.abc import Sequence as Items
from itertools import takewhile

from baton.engine.runner import Step
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Acceptance, Chunk, Samples, Sequence
from baton.engine.speculation.planner import StepCosts, plan_lengths
from baton.engine.speculation.proposer import Proposer

_FIRST_GUESS = 0.6
# How much of its record is kept at each new verdict: the engine's, and the engine's after a pause.
_SHARED_MEMORY, _STALE_MEMORY = 0.95, 0.7
# The same for a sequence's own, and how many drafts the engine's rate weighs against it. A copied passage begins and
# ends at once, while a model's misses are scattered, and one says little of the next.
_OWN_MEMORY, _OWN_DOUBT = {True: 0.7, False: 0.9}, {True: 1, False: 6}
# While drafts do not pay, this share of the time goes to seeing whether they would again.
_PROBING_SHARE = 0.005
# A round's cost is believed to rise only slowly, since one in which a draft model catches up says little of the next.
_COST_RISE = 1.1


class Speculator:
    def __init__(
        self, proposer: Proposer, costs: StepCosts | None, seconds_per_round: float, *, overlaps: bool
    ) -> None:
        """With no costs, every sequence gets as many drafts as there is room for.

        If it `overlaps`, a step is launched before its drafts are read, and before the last step is judged.
        """
        self.proposer, self._costs, self._overlaps = proposer, costs, overlaps
        self.totals: Counter[str] = Counter()
        self._acceptance = Acceptance()
        self._seconds_per_round = 0.0 if proposer.is_free else seconds_per_round
        self._seconds_until_probe = 0.0
        self._probed: Sequence | None = None

    def add_drafts(self, chunks: list[Chunk], scheduler: Scheduler) -> None:
        # A sequence's last token is always sampled, never drafted.
        ready = [c for c in chunks if c.samples and c.size == 1 and c.latest_end + 1 < c.sequence.final_length]
        limits = [min(self.proposer.most_drafts, c.sequence.final_length - c.latest_end - 1) for c in ready]
        tokens = sum([chunk.size for chunk in chunks])
        if not (ready and (spare := scheduler.room_for_drafts(tokens))):
            return
        if self.proposer.is_free:
            self._look_up(ready, limits, tokens, spare, scheduler)
        elif any(lengths := self._plan(ready, limits, tokens, spare)):
            self._propose(ready, lengths, scheduler)
        elif self._costs and (probed := self._due_for_probe(ready, self._costs.plain_seconds(tokens))):
            self._probe(probed, tokens, scheduler, self._costs)

    def record(self, step: Step, samples: Samples) -> None:
        """Call it before the samples are applied."""
        sampled = dict(zip(samples.sequences, samples.token_ids, strict=True))
        for chunk in step.chunks:
            if (sequence := chunk.sequence).ended:
                continue
            if chunk.drafts:
                self.proposer.judge(chunk, hits := samples.accepted[sequence])
                self._record(sequence, hits, missed=hits < len(chunk.drafts))
                self.totals.update(drafts=1, draft_tokens=len(chunk.drafts), accepted_draft_tokens=hits)
            elif chunk.guess is not None:
                self._record(sequence, chunk.guess == sampled[sequence], missed=chunk.guess != sampled[sequence])

    def _record(self, sequence: Sequence, hits: int, *, missed: bool) -> None:
        sequence.acceptance.record(hits, missed, _OWN_MEMORY[self.proposer.is_free])
        self._acceptance.record(hits, missed, _SHARED_MEMORY)

    def _plan(self, chunks: list[Chunk], limits: list[int], tokens: int, spare: int) -> list[int]:
        if not self._costs:
            return [min(limit, (spare + index) // len(limits)) for index, limit in enumerate(limits)]
        if not any(limits):
            return limits
        shared = self._acceptance.rate(_FIRST_GUESS, 1)
        rates = [chunk.sequence.acceptance.rate(shared, _OWN_DOUBT[self.proposer.is_free]) for chunk in chunks]
        lengths = plan_lengths(rates, limits, tokens, spare, self._costs, self._seconds_per_round)
        for chunk, length in zip(chunks, lengths, strict=True) if not self.proposer.is_free else ():
            if not length:  # with no verdict of its own, it drifts back to the engine's rate
                chunk.sequence.acceptance.record(0, False, _SHARED_MEMORY)
        return lengths

    def _look_up(self, chunks: list[Chunk], limits: list[int], tokens: int, spare: int, scheduler: Scheduler) -> None:
        """With a free proposer, the plan is made once it has been asked."""
        drafts = self.proposer.propose(chunks, limits)
        lengths = self._plan(chunks, list(map(len, drafts)), tokens, spare)
        for chunk, own, length in zip(chunks, drafts, lengths, strict=True):
            _attach(chunk, own[: scheduler.reserve(chunk, length)], scheduler)
            chunk.guess = own[0] if own else None

    def _propose(self, chunks: list[Chunk], lengths: list[int], scheduler: Scheduler) -> None:
        lengths, started = list(map(scheduler.reserve, chunks, lengths)), time.perf_counter()
        for chunk, own in zip(chunks, drafts := self.proposer.propose(chunks, lengths), strict=True):
            chunk.drafts = own
        if not self._overlaps and (rounds := max(map(len, drafts))):  # only a wait shows what a round costs
            self.proposer.read_drafts(chunks)
            seconds = (time.perf_counter() - started) / rounds
            self._seconds_per_round = min(seconds, _COST_RISE * self._seconds_per_round)
        for chunk in chunks:
            _attach(chunk, chunk.drafts, scheduler)

    def _due_for_probe(self, chunks: list[Chunk], seconds: float) -> Chunk | None:
        """In a step that takes that long. If the proposer was not ready for the last probe, that one goes on."""
        self._seconds_until_probe = max(0, self._seconds_until_probe - seconds)
        unfinished = [chunk for chunk in chunks if chunk.sequence is self._probed]
        is_due = unfinished or not self._seconds_until_probe
        return min(unfinished or chunks, key=lambda each: each.end) if is_due else None

    def _probe(self, chunk: Chunk, tokens: int, scheduler: Scheduler, costs: StepCosts) -> None:
        """One draft for one sequence."""
        backlog = self.proposer.backlog(chunk)
        self._propose([chunk], [1], scheduler)
        left = self.proposer.backlog(chunk)
        self._probed = chunk.sequence if 0 < left < backlog else None
        # The proposer's time is taken to grow with its tokens as the model's does.
        seconds = self._seconds_per_round * costs.seconds(1 + backlog - left, drafted=True) / costs.plain_seconds(1)
        if chunk.drafts:
            seconds += max(0, costs.seconds(tokens + 1, drafted=True) - costs.plain_seconds(tokens))
            self._acceptance.record(0, False, _STALE_MEMORY)
        self._seconds_until_probe += seconds / _PROBING_SHARE


def _attach(chunk: Chunk, drafts: Items[int], scheduler: Scheduler) -> None:
    """Nothing follows a stop token, so there is no gain in checking one."""
    scheduler.attach(chunk, list(takewhile(lambda token_id: token_id not in chunk.sequence.stop_ids, drafts)))
