"""How long one worker's link to the store takes over what the scheduler's connector asks of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.breaker import Breaker
from baton.engine.connector.io_thread import BASE_SECONDS, Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.connector.pacing import LoadRate, worth
from baton.engine.kv_cache.capacity import MAX_QUEUED_SAVE_BYTES
from baton_planner.sim.world import World


class ImmediateIo:
    """Lookups take no time."""

    is_open = True

    def submit(self, call: Callable[[], Any]) -> Job[Any]:
        return Job(None, result=call())

    def is_settled(self, job: Job[Any]) -> bool:
        return True


@dataclass(frozen=True)
class _Moved:
    num_bytes: int
    seconds: float
    ends_at: float


class _Direction:
    """Transfers go one after another, and each is cut off at its deadline."""

    def __init__(self, name: str, world: World) -> None:
        self.done_at = 0.0
        """When all that was begun so far will have ended."""
        self._name, self._world, self._clock = name, world, world.clock
        self._breaker, self._queued_worth = Breaker(), 0.0

    @property
    def is_open(self) -> bool:
        return not self._breaker.is_resting(self._clock.now)

    def move(self, num_bytes: int, worth: float) -> _Moved:
        """`worth` is how long it is worth waiting for. The worth of those ahead of it is added."""
        setup, now = self._world.setup, self._clock.now
        if not self.is_open:
            return _Moved(0, 0, now)
        self._queued_worth += worth
        start, seconds = max(self.done_at, now), setup.network_latency + num_bytes / setup.network_bytes_per_second
        allowed = min(now + max(BASE_SECONDS, self._queued_worth) - start, max(BASE_SECONDS, worth))
        if is_late := seconds > allowed:
            seconds = max(0, allowed)
            num_bytes = max(0, int((seconds - setup.network_latency) * setup.network_bytes_per_second))
        self.done_at = start + seconds
        self._world.machine.copy(self._name, num_bytes, now)
        self._world.store.count(self._name, num_bytes, self.done_at)
        self._clock.at(self.done_at, partial(self._end, worth, is_late=is_late))
        return _Moved(num_bytes, seconds, self.done_at)

    def _end(self, worth: float, *, is_late: bool) -> None:
        self._queued_worth -= worth
        self._breaker.record(not is_late, self._clock.now)


class StoreLink:
    """Saves and loads hold up neither each other, nor a step on cores of its own."""

    def __init__(self, world: World, rate: ComputeRate, on_load_end: Callable[[], None]) -> None:
        self._store, self._clock, self._size = world.store, world.clock, world.block_size
        self._block_bytes, self._rate, self._on_load_end = world.block_bytes, rate, on_load_end
        self._loader, self._saver = _Direction("load", world), _Direction("save", world)
        self._load_rate = LoadRate()
        self._loads: dict[int, Load] = {}
        self._finished: dict[int, tuple[float, int]] = {}
        """When each load ended, and the tokens that it brought."""
        self._queued_bytes = 0

    @property
    def seconds_per_loaded_token(self) -> float:
        return self._load_rate.seconds_per_token(self._clock.now)

    @property
    def is_failing(self) -> bool:
        return not (self._loader.is_open and self._saver.is_open)

    @property
    def saved_at(self) -> float:
        return self._saver.done_at

    def start_loads(self, meta: ConnectorMeta) -> None:
        for request_id in meta.cancelled_loads:
            self._loads.pop(request_id, None)
            self._finished.pop(request_id, None)
        for load in meta.loads:
            self._loads[load.request_id] = load
            found = [len([*self._store.load(each.chain, each.indices)]) for each in load.transfers]
            moved = self._move(self._loader, self._fit(load.transfers, found, math.inf)[1])
            tokens = load.tokens_from(self._fit(load.transfers, found, moved.num_bytes)[0], self._size)
            self._clock.at(moved.ends_at, partial(self._end_load, load, tokens, moved.seconds))

    def take_finished(self, until: float) -> list[tuple[int, int]]:
        """Each request whose load had ended by then, with the number of tokens that arrived."""
        ended = [request_id for request_id, (time, _) in self._finished.items() if time <= until]
        return [(request_id, self._finished.pop(request_id)[1]) for request_id in ended]

    def start_saves(self, saves: list[Transfer]) -> None:
        """One transfer for each group, as far as the queue has room. An empty queue takes even the largest block."""
        for group, size in enumerate(self._block_bytes):
            own = [each for each in saves if each.group == group]
            room = (
                MAX_QUEUED_SAVE_BYTES - self._queued_bytes if self._queued_bytes else max(size, MAX_QUEUED_SAVE_BYTES)
            )
            counts, num_bytes = self._fit(own, [len(each.indices) for each in own], room)
            if num_bytes:
                self._queued_bytes += num_bytes
                moved = self._move(self._saver, num_bytes)
                counts = self._fit(own, counts, moved.num_bytes)[0]
                self._clock.at(moved.ends_at, partial(self._end_save, own, counts, num_bytes))

    def _fit(self, transfers: list[Transfer], counts: list[int], room: float) -> tuple[list[int], int]:
        """How many of those blocks of each transfer, in order, are within that many bytes; and their bytes."""
        fitted, total = [], 0
        for transfer, count in zip(transfers, counts, strict=True):
            size = self._block_bytes[transfer.group]
            fitted.append(int(min(count, (room - total) / size)))
            total += fitted[-1] * size
        return fitted, total

    def _move(self, direction: _Direction, num_bytes: int) -> _Moved:
        return direction.move(num_bytes, worth(num_bytes, self._block_bytes[0] / self._size, self._rate))

    def _end_load(self, load: Load, tokens: int, seconds: float) -> None:
        now = self._clock.now
        self._load_rate.record(tokens, seconds, now)
        if self._loads.get(load.request_id) is load:  # or else it was preempted meanwhile
            del self._loads[load.request_id]
            self._finished[load.request_id] = now, tokens
            self._on_load_end()

    def _end_save(self, transfers: list[Transfer], counts: list[int], num_bytes: int) -> None:
        self._queued_bytes -= num_bytes
        for transfer, count in zip(transfers, counts, strict=True):
            self._store.save(transfer.chain, transfer.indices[:count])
