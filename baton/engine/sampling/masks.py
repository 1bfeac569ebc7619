"""Builds grammars' masks off the step loop, so that a costly grammar slows its own streams and no others.

A step waits for cheap masks. When costly ones would hold it up, they are built in the background, and their sequences
sit out until they are ready. If a mask that was expected to be cheap is not, the step goes on and drops that sample.
"""

import threading
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from operator import attrgetter
from typing import cast

from baton.core.request import Finish
from baton.engine.sampling.guide import Guide, Masks
from baton.engine.sequence import Chunk, Sequence

# A sequence is costly while its masks take longer than this on average. A schema's take a tenth of it.
CHEAP_SECONDS = 0.0005
_NEWEST_WEIGHT = 0.25
# What a step may expect to wait for the costly ones together, and how long it does wait at most.
STEP_SECONDS, PATIENCE_SECONDS = 0.01, 0.25
# After so many unexpectedly slow masks of one grammar in a row, a step leaves the rest. One alone may be a cold cache.
_MOST_SURPRISES = 4
_POLL_SECONDS = 0.02
# All but one are for masks that a step has stopped waiting for, which end within llguidance's limits.
_STEP_THREADS = 32


@dataclass
class Unmasked:
    """The sequences whose samples in a step do not count."""

    failed: dict[Sequence, Finish] = field(default_factory=dict)
    late: set[Sequence] = field(default_factory=set)


class MaskBuilder:
    """For the step's thread."""

    def __init__(self, wakeup: threading.Event) -> None:
        self._threads, self._background = ThreadPoolExecutor(_STEP_THREADS, "masks"), _Background(wakeup)
        self._costly: dict[Sequence, float] = {}
        """With the seconds that a step's masks take."""
        self._ahead: dict[Sequence, Future[Masks]] = {}

    def plan(self, running: Collection[Sequence]) -> dict[Sequence, Finish]:
        """Before a step is scheduled, set which sequences await their masks. Returns those that have failed."""
        if not self._costly:
            return {}
        for sequence in [each for each in self._costly if each.ended]:
            self._forget(sequence)
        is_crowded = sum(self._costly.values()) > STEP_SECONDS
        self._background.rests = any(each not in self._costly for each in running)
        failed = {}
        for sequence in self._costly:
            if is_crowded and sequence not in self._ahead and sequence.num_tokens == len(sequence.token_ids):
                self._ahead[sequence] = self._background.submit(sequence)
            if not (future := self._ahead.get(sequence)):
                sequence.awaits_mask = is_crowded
                continue
            is_built = future.done()
            if is_built and (failure := future.result().failure):
                failed[sequence] = failure
            # Its mask is for one token, which may be in flight already.
            sequence.awaits_mask = not is_built or sequence.num_tokens > len(sequence.token_ids)
        # The other choices of a request would each take as long to come to the same end.
        spent = {_grammar(each) for each, failure in failed.items() if failure is Finish.GRAMMAR_TOO_COSTLY}
        return {each: Finish.GRAMMAR_TOO_COSTLY for each in self._ahead if _grammar(each) in spent} | failed

    def build(self, chunks: list[Chunk]) -> Unmasked:
        """Give a step's chunks their masks, once the tokens of all earlier steps have been applied."""
        unmasked, left = Unmasked(), []
        for chunk in chunks:
            if chunk.sequence.guide and chunk.samples and not chunk.sequence.ended:
                if future := self._ahead.pop(chunk.sequence, None):
                    self._give(chunk, future.result(), unmasked)
                else:
                    left.append(chunk)
        while left:
            built = self._build_in_time(left)
            for chunk, masks in zip(left, built, strict=False):
                self._give(chunk, masks, unmasked)
            if left := left[len(built) :]:  # the first held it up, and others with that grammar would too
                late = [chunk.sequence for chunk in left if _grammar(chunk.sequence) == _grammar(left[0].sequence)]
                unmasked.late.update(late)
                self._costly |= dict.fromkeys(late, 2 * STEP_SECONDS)
                left = [chunk for chunk in left if chunk.sequence not in unmasked.late]
        return unmasked

    def reset(self) -> None:
        for sequence in list(self._costly):
            self._forget(sequence)

    def _build_in_time(self, chunks: list[Chunk]) -> list[Masks]:
        """Those of the first chunks, or of all."""
        built, given_up = list[Masks](), threading.Event()

        def work() -> None:
            surprises = Counter[int]()
            for chunk in chunks:
                sequence, grammar = chunk.sequence, _grammar(chunk.sequence)
                if given_up.is_set() or surprises[grammar] == _MOST_SURPRISES:
                    return
                built.append(_guide(sequence).build_masks(sequence.token_ids, chunk.drafts))
                is_surprise = built[-1].seconds > STEP_SECONDS / _MOST_SURPRISES and sequence not in self._costly
                surprises[grammar] = surprises[grammar] + 1 if is_surprise else 0

        timeout = PATIENCE_SECONDS + CHEAP_SECONDS * len(chunks)
        # On a busy machine the thread may only have had no core, so that much CPU time must have gone by too.
        deadline, job = time.process_time() + timeout, self._threads.submit(work)
        try:
            while not wait([job], timeout).done:
                if time.process_time() >= deadline:
                    break
                timeout = _POLL_SECONDS
            else:
                job.result()
        finally:
            given_up.set()
        return built[:]

    def _give(self, chunk: Chunk, masks: Masks, unmasked: Unmasked) -> None:
        sequence = chunk.sequence
        if masks.failure:
            unmasked.failed[sequence] = masks.failure
            return
        chunk.masks, cost = masks.rows, self._costly.pop(sequence, 0)
        if (cost := cost + _NEWEST_WEIGHT * (masks.seconds - cost)) > CHEAP_SECONDS:
            self._costly[sequence] = cost
        sequence.awaits_mask = False

    def _forget(self, sequence: Sequence) -> None:
        del self._costly[sequence]
        if future := self._ahead.pop(sequence, None):
            future.cancel()


class _Background:
    """One thread, at which grammars take turns. Those that share a grammar go in the scheduler's order."""

    def __init__(self, wakeup: threading.Event) -> None:
        self.rests = False
        """It leaves the core to other streams for half of the time."""
        self._thread, self._wakeup = ThreadPoolExecutor(1, "costly-masks"), wakeup
        self._queues: dict[int, dict[Sequence, Future[Masks]]] = {}
        self._lock = threading.Lock()

    def submit(self, sequence: Sequence) -> Future[Masks]:
        with self._lock:
            future = self._queues.setdefault(_grammar(sequence), {})[sequence] = Future()
        self._thread.submit(self._build_next)
        return future

    def _build_next(self) -> None:
        with self._lock:
            queue = self._queues.pop(grammar := next(iter(self._queues)))
            future = queue.pop(sequence := min(queue, key=attrgetter("sort_key")))
            if queue:
                self._queues[grammar] = queue
        if sequence.ended or not future.set_running_or_notify_cancel():
            return
        started = time.thread_time()
        try:
            future.set_result(_guide(sequence).build_masks(sequence.token_ids))
        except BaseException as error:  # noqa: BLE001 - the step loop must hear of it, also of a panic in llguidance
            future.set_exception(error)
        self._wakeup.set()
        if self.rests:
            time.sleep(time.thread_time() - started)


def _guide(sequence: Sequence) -> Guide:
    return cast(Guide, sequence.guide)


def _grammar(sequence: Sequence) -> int:
    """A string keeps its hash, while comparing two long ones takes time."""
    return hash(sequence.request.grammar)
