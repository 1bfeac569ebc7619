"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, time: float, call: Callable[[], object]) -> None:
        """Calls for the same time come in the order in which they were asked for."""
        heapq.heappush(self._events, (time, next(self._order), call))

    def after(self, seconds: float, call: Callable[[], object]) -> None:
        self.at(self.now + seconds, call)

    def run(self, until: Callable[[], bool]) -> None:
        while self._events and not until():
            self.now, _, call = heapq.heappop(self._events)
            call()
