"""Gives a step its drafts, and learns from what becomes of them."""

import time
from collections import Counter
from collections.abc import Sequence as Items
from itertools import takewhile

from baton.engine.runner import Runner, Step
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
    """A step's drafts follow from the tokens of the last, so only steps that need none can overlap the one before."""

    def __init__(
        self, proposer: Proposer, runner: Runner, costs: StepCosts | None, seconds_per_round: float, *, overlaps: bool
    ) -> None:
        """With no costs, every sequence gets as many drafts as there is room for.

        If it `overlaps`, a step is launched before its drafts are read.
        """
        self.proposer, self._runner, self._costs, self._overlaps = proposer, runner, costs, overlaps
        self.totals: Counter[str] = Counter()
        self._acceptance = Acceptance()
        self._seconds_per_round = 0.0 if proposer.is_free else seconds_per_round
        self._unchecked: dict[Sequence, int] = {}
        """A free proposer's first guesses that were left out of the step. The sample judges them all the same."""
        self._seconds_until_probe = 0.0
        self._probed: Sequence | None = None
        self.needs_tokens = True
        """The step that was launched last must be read before another is scheduled."""

    def add_drafts(self, chunks: list[Chunk], scheduler: Scheduler, *, is_overlapped: bool) -> None:
        """A step that `is_overlapped` gets none. If it should have, the next one will."""
        # A sequence's last token is always sampled, never drafted.
        ready = [c for c in chunks if c.samples and c.size == 1 and c.end + 1 < c.sequence.final_length]
        limits = [min(self.proposer.most_drafts, chunk.sequence.final_length - chunk.end - 1) for chunk in ready]
        tokens = sum([chunk.size for chunk in chunks])
        if not (ready and (spare := scheduler.room_for_drafts(tokens))):
            self.needs_tokens = not ready and any(c.samples and c.end + 2 < c.sequence.final_length for c in chunks)
        elif self.proposer.is_free:
            self.needs_tokens = True
            if not is_overlapped:
                self._look_up(ready, limits, tokens, spare, scheduler)
        elif any(lengths := self._plan(ready, limits, tokens, spare)):
            self.needs_tokens = True
            if not is_overlapped:
                self._propose(ready, list(map(scheduler.reserve, ready, lengths)), waits=not self._overlaps)
        else:
            probed = self._due_for_probe(ready, tokens)
            self.needs_tokens = bool(probed)
            if probed and self._costs and not is_overlapped:
                self._probe(probed, tokens, scheduler, self._costs)

    def observe(self, step: Step) -> None:
        """Call it as soon as the step is launched."""
        drafted = [chunk for chunk in step.chunks if chunk.drafts]
        if self.proposer.unread and any(chunk.drafts[0] < 0 for chunk in drafted):
            for chunk, own in zip(drafted, self.proposer.unread.read([[*c.drafts] for c in drafted]), strict=True):
                chunk.drafts = own
        self.proposer.observe(step, self._runner.last_samples)
        if not drafted:
            self.proposer.learn(step, {})

    def learn(self, step: Step, samples: Samples) -> None:
        accepted = {sequence: count - 1 for sequence, count in Counter(samples.sequences).items()}
        if any(chunk.drafts for chunk in step.chunks):
            self.proposer.learn(step, accepted)
        for chunk in step.chunks:
            if chunk.drafts:
                hits = accepted[chunk.sequence]
                self._record(chunk.sequence, hits, missed=hits < len(chunk.drafts))
                self.totals.update(drafts=1, draft_tokens=len(chunk.drafts), accepted_draft_tokens=hits)
        for sequence, token_id in zip(samples.sequences, samples.token_ids, strict=True) if self._unchecked else ():
            if (guess := self._unchecked.get(sequence)) is not None:
                self._record(sequence, guess == token_id, missed=guess != token_id)
        self._unchecked.clear()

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
            _attach(chunk, own[: scheduler.reserve(chunk, length)])
            if own and not chunk.drafts:
                self._unchecked[chunk.sequence] = own[0]

    def _propose(self, chunks: list[Chunk], lengths: list[int], *, waits: bool) -> float:
        """Returns the time that it took. That says what a round costs only if it `waits` for the drafts."""
        chunks, lengths = [c for c, length in zip(chunks, lengths, strict=True) if length], [*filter(None, lengths)]
        started = time.perf_counter()
        drafts = self.proposer.propose(chunks, lengths)
        if any(drafts) and (unread := self.proposer.unread):
            if waits:
                drafts = unread.read(drafts)
            else:
                self._runner.keep_drafts(unread.tokens)
        seconds = time.perf_counter() - started
        for chunk, own in zip(chunks, drafts, strict=True):
            _attach(chunk, own)
        if waits and (rounds := max(map(len, drafts), default=0)):
            self._seconds_per_round = min(seconds / rounds, _COST_RISE * self._seconds_per_round)
        return seconds

    def _due_for_probe(self, chunks: list[Chunk], tokens: int) -> Chunk | None:
        """If the proposer was not ready for the last probe, that one goes on."""
        if not self._costs:
            return None
        self._seconds_until_probe = max(0, self._seconds_until_probe - self._costs.plain_seconds(tokens))
        unfinished = [chunk for chunk in chunks if chunk.sequence is self._probed]
        is_due = unfinished or not self._seconds_until_probe
        return min(unfinished or chunks, key=lambda each: each.end) if is_due else None

    def _probe(self, chunk: Chunk, tokens: int, scheduler: Scheduler, costs: StepCosts) -> None:
        """One draft for one sequence."""
        seconds = self._propose([chunk], [scheduler.reserve(chunk, 1)], waits=True)
        self._probed = chunk.sequence if self.proposer.is_behind(chunk) else None
        if chunk.drafts:
            seconds += max(0, costs.seconds(tokens + 1, drafted=True) - costs.plain_seconds(tokens))
            self._acceptance.record(0, False, _STALE_MEMORY)
        self._seconds_until_probe += seconds / _PROBING_SHARE


def _attach(chunk: Chunk, drafts: Items[int]) -> None:
    """Nothing follows a stop token, so there is no gain in checking one."""
    chunk.drafts = list(takewhile(lambda token_id: token_id not in chunk.sequence.stop_ids, drafts))
