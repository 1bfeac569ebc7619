"""Legs that have stopped here and go on elsewhere. Each keeps its blocks until the next worker can do without them."""

import math
from dataclasses import dataclass

from baton.core.request import Finish, Output
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Chunk

# A router ends a lease as soon as the next leg has begun. This is for when it does not.
LEASE_SECONDS = 30.0


@dataclass(frozen=True)
class _Held:
    finish: Finish
    saves: int
    """How many saves must have ended before it does."""
    lease: bool


class Handoffs:
    """It reads no clock."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.held: dict[int, _Held] = {}
        """Those whose end has not been told yet."""
        self.leases: dict[int, float] = {}
        """When each lapses."""
        self._scheduler = scheduler

    def hold(self, saves_begun: int) -> None:
        """Take the legs that the scheduler has ended. Those with no lease wait for the store."""
        for request, finish in self._scheduler.ended:
            waits_for_store = not (request.lease or request.load_only)
            self.held[request.id] = _Held(finish, saves_begun * waits_for_store, request.lease)
        self._scheduler.ended.clear()

    def forget(self, request_id: int) -> None:
        self._scheduler.ended[:] = [each for each in self._scheduler.ended if each[0].id != request_id]
        self.held.pop(request_id, None)
        self.leases.pop(request_id, None)

    def take_ended(self, saves_ended: int, now: float) -> list[Output]:
        ended = []
        for request_id, held in list(self.held.items()):
            if held.saves <= saves_ended and self._scheduler.has_landed(request_id):
                del self.held[request_id]
                self.leases[request_id] = now + LEASE_SECONDS if held.lease else -math.inf
                ended.append(Output(request_id, finish=held.finish))
        for request_id in [each for each, lapses_at in self.leases.items() if lapses_at <= now]:
            del self.leases[request_id]
            self._scheduler.abort(request_id)
        return ended


def progress(chunks: list[Chunk]) -> list[Output]:
    """Of a step that has landed, so that the next leg's worker can pull a prompt while the rest of it is computed."""
    prompts = [chunk for chunk in chunks if not chunk.samples and chunk.sequence.will_be_pulled]
    return [Output(chunk.sequence.request.id, computed_tokens=chunk.end) for chunk in prompts]
