"""A thread that makes one kind of call to a store, so that the step loop only ever polls."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from baton.core.errors import first_line
from baton.engine.connector.breaker import Breaker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The least time that any call is given.
BASE_SECONDS = 1.5
_LATE = "no answer in time"


@dataclass
class Job(Generic[Result]):
    call: Callable[[], Result] | None
    """None once it has run or been given up, which frees the blocks that it holds."""
    seconds: float = 0.0
    deadline: float = 0.0
    result: Result | None = None
    """None if the call failed or has not returned."""


class IoThread:
    """Runs jobs in order. While one is overdue or the store is left alone, nobody waits and new ones fail at once."""

    def __init__(self, action: str, wakeup: threading.Event) -> None:
        self._action, self._wakeup = action, wakeup
        self._queue: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
        # A daemon, unlike a ThreadPoolExecutor's threads, cannot hold up the exit while a store is frozen.
        self._thread = threading.Thread(target=self._serve, name=f"kv-{action}", daemon=True)
        self._breaker = Breaker()
        self._overdue_at = math.inf
        # Pairs of totals with one writer each, whose differences are the backlog.
        self._jobs_submitted = self._jobs_ended = 0
        self._seconds_submitted = self._seconds_ended = 0.0
        self._failing = False

    @property
    def is_open(self) -> bool:
        """Whether a new job would be run."""
        now = time.monotonic()
        is_being_probed = self._breaker.is_tripped and self._jobs_submitted > self._jobs_ended
        return not (is_being_probed or self._breaker.is_resting(now) or self._is_stuck(now))

    def submit(self, call: Callable[[], Result], seconds: float = 0.0) -> Job[Result]:
        """`seconds` is how long the call is worth waiting for. The worth of those ahead of it is added."""
        if not self.is_open:
            self._wakeup.set()
            return Job(None)
        if self._thread.ident is None:
            self._thread.start()
        self._jobs_submitted += 1
        self._seconds_submitted += seconds
        backlog = self._seconds_submitted - self._seconds_ended
        job = Job(call, seconds, time.monotonic() + max(BASE_SECONDS, backlog))
        self._queue.put(job)
        return job

    def is_settled(self, job: Job[Result]) -> bool:
        """Whether it has ended or is given up. One that has not begun by then never will."""
        if job.call and (self._is_stuck(now := time.monotonic()) or now > job.deadline):
            job.call = None
        return not job.call

    def _is_stuck(self, now: float) -> bool:
        if stuck := now > self._overdue_at:
            self._report(_LATE)
        return stuck

    def _serve(self) -> None:
        while True:
            self._run(self._queue.get())

    def _run(self, job: Job[Result]) -> None:
        started = time.monotonic()
        if (call := job.call) and not self._breaker.is_resting(started):
            self._overdue_at = started + max(BASE_SECONDS, job.seconds)
            try:
                job.result = call()
                problem = _LATE if time.monotonic() > job.deadline else None
            except Exception as error:  # noqa: BLE001 - KV is only a cache, so no fault of a store's may escape
                problem = first_line(error)
            self._overdue_at = math.inf
            self._breaker.record(problem is None, time.monotonic())
            self._report(problem)
        self._jobs_ended += 1
        self._seconds_ended += job.seconds
        job.call = None
        self._wakeup.set()

    def _report(self, problem: str | None) -> None:
        """One line for each change of state, not one for each request."""
        was_failing, self._failing = self._failing, problem is not None
        if self._failing and not was_failing:
            log.warning("KV %ss are failing, so prompts are recomputed: %s", self._action, problem)
        elif was_failing and not self._failing:
            log.info("KV %ss work again", self._action)
