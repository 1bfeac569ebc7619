"""The phases of one choice. They change only at the borders of legs, so a token costs nothing here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise

from baton_router.errors import Cause


class Phase(StrEnum):
    PREPROCESS = "preprocess"
    QUEUE = "queue"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"
    RESUME = "resume"
    SEND = "send"


@dataclass(frozen=True, slots=True)
class Mark:
    """A phase, which lasts until the next mark. So the phases have no gaps, and add up to the whole."""

    start: float
    phase: Phase
    worker: str = ""
    """Empty while it is with the router."""
    cause: Cause | None = None
    """Of a resume."""


class Timeline:
    """It reads no clock."""

    def __init__(self, arrived: float) -> None:
        self.marks = [Mark(arrived, Phase.PREPROCESS)]
        self.first_token_at = 0.0
        self.on_change: Callable[[], None] | None = None
        self._placed_at = arrived

    def spans(self, end: float) -> Iterator[tuple[Mark, float]]:
        """Each mark, and when its phase ended."""
        return ((mark, after.start) for mark, after in pairwise([*self.marks, Mark(end, Phase.SEND)]))

    def enter(self, now: float, phase: Phase, worker: str = "", cause: Cause | None = None) -> None:
        """A phase that took no time leaves no mark."""
        last = self.marks[-1]
        if cause or (phase, worker) != (last.phase, last.worker):
            if now <= last.start and not last.cause:
                self.marks.pop()
            self.marks.append(Mark(max(now, last.start), phase, worker, cause))
            self._tell()

    def placed(self, now: float, worker: str) -> None:
        """A wait for a worker goes on as the wait in its queue, and a stream's resume lasts until its next token."""
        self._placed_at, last = now, self.marks[-1]
        if last.phase is Phase.QUEUE or (last.cause and self.first_token_at):
            self.marks[-1] = replace(last, worker=worker)
            self._tell()
        else:
            self.enter(now, Phase.QUEUE, worker)

    def started(self, now: float, queue_seconds: float, load_seconds: float) -> None:
        """The worker's clock is its own, so its seconds count from when the leg was placed."""
        if (last := self.marks[-1]).phase is Phase.QUEUE:
            began = min(self._placed_at + queue_seconds, now)
            if load_seconds:
                self.enter(began - load_seconds, Phase.TRANSFER, last.worker)
            self.enter(began, Phase.DECODE if self.first_token_at else Phase.PREFILL, last.worker)

    def got_token(self, now: float) -> None:
        """A leg's first."""
        worker = self.marks[-1].worker
        if self.marks[-1].phase is Phase.QUEUE:  # a worker of release 0.1 does not say when a leg starts
            self.enter(self._placed_at, Phase.TRANSFER if self.first_token_at else Phase.PREFILL, worker)
        self.first_token_at = self.first_token_at or now
        self.enter(now, Phase.DECODE, worker)

    def handed_off(self, now: float, last_token_at: float, *, through_store: bool) -> None:
        if through_store:  # the leg has waited for the store to take its KV
            self.enter(last_token_at, Phase.TRANSFER, self.marks[-1].worker)
        self.enter(now if through_store else last_token_at, Phase.QUEUE)

    def interrupted(self, now: float, last_token_at: float, cause: Cause) -> None:
        """A stream stood still from its last token on, however long it took to notice."""
        self.enter(last_token_at if self.marks[-1].phase is Phase.DECODE else now, Phase.RESUME, cause=cause)

    def _tell(self) -> None:
        if self.on_change:
            self.on_change()
