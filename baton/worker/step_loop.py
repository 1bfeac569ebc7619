"""Drives an engine on a thread of its own, so that a long step never holds up the network."""

import queue
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from baton.core.request import EngineStats, Output, Request
from baton.engine.engine import Engine, EngineEvents
from baton.worker.turns import Turns

# Making a report costs a small model's step a few percent, and it is read only four times a second.
_REPORT_SECONDS = 0.05


class StepLoop:
    """All but `run` is for other threads."""

    def __init__(self, engine: Engine, turns: Turns | None = None) -> None:
        self.limits, self.lacks, self.adapters = engine.limits, engine.lacks, engine.adapters
        # Totals of requests and prompt tokens: those sent to the engine, and those that its latest report covers.
        self._sent = self._taken = (0, 0)
        self._report = engine.stats(), self._taken
        self._engine, self._turns = engine, turns
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._step_started: float | None = None

    @property
    def stats(self) -> EngineStats:
        """Requests that arrived during a long step count too, or routers would go on choosing this worker."""
        stats, covered = self._report
        requests, tokens = self._sent[0] - covered[0], self._sent[1] - covered[1]
        return (
            replace(stats, waiting=stats.waiting + requests, queued_tokens=stats.queued_tokens + tokens)
            if requests
            else stats
        )

    @property
    def step_seconds(self) -> float:
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def add(self, request: Request) -> None:
        is_new = len(request.token_ids) == request.prompt_len and not request.load_only
        self._sent = self._sent[0] + 1, self._sent[1] + is_new * request.prompt_len
        self._send(partial(self._take, request, time.monotonic(), self._sent))

    def abort(self, request_id: int) -> None:
        self._send(partial(self._engine.abort, request_id))

    def hand_back(self, request_id: int) -> None:
        self._send(partial(self._engine.hand_back, request_id))

    def set_target_tpot(self, seconds: float) -> None:
        self._send(partial(self._engine.set_target_tpot, seconds))

    def profile(self, on: bool) -> None:
        if profiler := self._engine.profiler:
            self._send(profiler.start if on else profiler.stop)

    def stop(self) -> None:
        """`run` returns when no request or lease is left, and the store has taken the queued blocks or is failing."""
        self._send(partial(setattr, self, "_stopping", True))

    def run(self, publish: Callable[[list[Output], EngineEvents], object]) -> None:
        engine, reported_at = self._engine, 0.0
        while True:
            has_work, has_news = engine.has_requests or not self._commands.empty(), False
            with self._turns.take() if self._turns and has_work else nullcontext():
                while has_work and not self._commands.empty():
                    self._commands.get()()
                    has_news = True
                self._step_started = time.monotonic()
                outputs = engine.step()
            self._step_started, events, now = None, engine.take_events(), time.monotonic()
            has_news = has_news or not outputs or any(output.finish for output in outputs)
            if has_news or not engine.has_requests or now > reported_at + _REPORT_SECONDS:
                self._report, reported_at = (engine.stats(), self._taken), now
            if outputs or events.cache_changes or events.starts:
                publish(outputs, events)
            if self._stopping and not (engine.has_requests or engine.is_moving_kv):
                return
            engine.wait_for_work()

    def _take(self, request: Request, arrived: float, sent: tuple[int, int]) -> None:
        self._engine.add(request, arrived)
        self._taken = sent

    def _send(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        self._engine.wakeup.set()
