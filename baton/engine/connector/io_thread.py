"""Threads that make one kind of call to a store or a peer, so that the step loop only ever polls."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from baton.core.errors import first_line
from baton.engine.connector.breaker import Breaker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The least time that any call is given.
BASE_SECONDS = 1.5
_LINGER_SECONDS = 5
_LATE = "no answer in time"


@dataclass
class Job(Generic[Result]):
    call: Callable[[], Result] | None
    """None once it has run or been given up. One that has not begun by then never will."""
    threads: "IoThreads | None" = None
    seconds: float = 0.0
    deadline: float = math.inf
    result: Result | None = None
    """None if the call failed or has not returned."""
    ended_at: float = 0.0
    is_proof: bool = True
    """Whether its success shows that the other side works."""

    @property
    def is_settled(self) -> bool:
        """Whether it has ended or is given up."""
        if self.call and self.threads and (self.threads.is_stuck(now := time.monotonic()) or now > self.deadline):
            self.call = None
        return not self.call


@dataclass
class _Thread:
    jobs: "queue.SimpleQueue[Job[Any]]" = field(default_factory=queue.SimpleQueue)
    backlog: int = 0
    is_running: bool = False
    overdue_at: float = math.inf


class IoThreads:
    """Each runs its jobs in order. While one is overdue or the other side is left alone, new jobs fail at once."""

    def __init__(self, action: str, wakeup: threading.Event, count: int = 1, patience: float = 1) -> None:
        """`action` names the calls in the log. Each is given `patience` times `BASE_SECONDS` or more."""
        self._action, self._wakeup, self._patience = action, wakeup, patience
        self._threads, self._lock = [_Thread() for _ in range(count)], threading.Lock()
        self._breaker, self._queued_seconds, self._failing = Breaker(), 0.0, False

    @property
    def is_open(self) -> bool:
        """Whether a new job would be run."""
        now = time.monotonic()
        is_being_probed = self._breaker.is_tripped and any(thread.backlog for thread in self._threads)
        return not (is_being_probed or self._breaker.is_resting(now) or self.is_stuck(now))

    @property
    def is_unused(self) -> bool:
        return self.is_open and not any(thread.is_running for thread in self._threads)

    def is_stuck(self, now: float) -> bool:
        if stuck := any(now > thread.overdue_at for thread in self._threads):
            self._report(_LATE)
        return stuck

    def submit(
        self,
        call: Callable[[], Result],
        seconds: float = 0.0,
        *,
        waits: bool = False,
        order: int | None = None,
        is_proof: bool = True,
    ) -> Job[Result]:
        """`seconds` is how long the call is worth waiting for, and the worth of those ahead of it is added.

        One that `waits` keeps its place however long the queue, while that moves. Jobs of one `order` share a thread.
        """
        if not self.is_open:
            self._wakeup.set()
            return Job(None)
        with self._lock:
            emptiest = min(self._threads, key=lambda each: each.backlog)
            thread = emptiest if order is None else self._threads[order % len(self._threads)]
            self._queued_seconds += seconds
            deadline = math.inf if waits else time.monotonic() + self._at_least_base(self._queued_seconds)
            thread.jobs.put(job := Job(call, self, seconds, deadline, is_proof=is_proof))
            thread.backlog += 1
            if not thread.is_running:
                thread.is_running = True
                # A daemon, unlike a ThreadPoolExecutor's threads, cannot hold up the exit while a store is frozen.
                threading.Thread(target=self._serve, args=[thread], name="kv-io", daemon=True).start()
        return job

    def _at_least_base(self, seconds: float) -> float:
        return max(self._patience * BASE_SECONDS, seconds)

    def _serve(self, thread: _Thread) -> None:
        while True:
            try:
                self._run(thread, thread.jobs.get(timeout=_LINGER_SECONDS))
            except queue.Empty:
                with self._lock:
                    if not thread.backlog:
                        thread.is_running = False
                        return

    def _run(self, thread: _Thread, job: Job[Result]) -> None:
        started = time.monotonic()
        if (call := job.call) and not self._breaker.is_resting(started):
            thread.overdue_at = overdue_at = started + self._at_least_base(job.seconds)
            try:
                job.result = call()
                problem = _LATE if time.monotonic() > min(job.deadline, overdue_at) else None
            except Exception as error:  # noqa: BLE001 - KV is only a cache, so no fault of a store's may escape
                problem = first_line(error)
            thread.overdue_at = math.inf
            if problem or job.is_proof:
                with self._lock:
                    self._breaker.record(problem is None, time.monotonic())
                self._report(problem)
        with self._lock:
            thread.backlog -= 1
            self._queued_seconds -= job.seconds
        job.ended_at, job.call = time.monotonic(), None
        self._wakeup.set()

    def _report(self, problem: str | None) -> None:
        """One line for each change of state, not one for each request."""
        was_failing, self._failing = self._failing, problem is not None
        if self._failing and not was_failing:
            log.warning("KV %s are failing, so prompts may be recomputed: %s", self._action, problem)
        elif was_failing and not self._failing:
            log.info("KV %s work again", self._action)
