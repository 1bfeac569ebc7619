"""How long one worker's links take over what the scheduler's connector asks of them."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from baton.core.request import Source
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.breaker import Breaker
from baton.engine.connector.io_thread import BASE_SECONDS, Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.connector.pacing import LoadRate, worth
from baton.engine.connector.scheduler_side import Holds
from baton.engine.kv_cache.manager import KVCacheManager
from baton.stores.interface import Chain
from baton_planner.sim.network import carry, room
from baton_planner.sim.world import World


class SimTransfers:
    """Lookups take no time, and no transfer holds up a step on cores of its own."""

    def __init__(
        self, world: World, gpus: int, kv_cache: KVCacheManager, rate: ComputeRate, on_end: Callable[[], None]
    ) -> None:
        """`on_end` is called when a load has ended, or a save that a leg may wait for."""
        self.has_store, self.saves_begun, self.saves_ended = bool(world.store.size_bytes), 0, 0
        self.load_rate, self.pull_rate, self.awaited_saves = LoadRate(), LoadRate(), 0
        self._world, self._clock, self._store, self._size = world, world.clock, world.store, world.block_size
        self._port, self._kv_cache, self._rate, self._on_end = world.network.plug(gpus), kv_cache, rate, on_end
        self._breaker, self._queued_worth = Breaker(), 0.0
        self._loads: dict[int, Load] = {}
        self._finished: dict[int, tuple[float, int]] = {}
        """When each load ended, and the tokens that it brought."""
        self._saves: deque[list[Transfer]] = deque()

    @property
    def is_failing(self) -> bool:
        return self._breaker.is_resting(self._clock.now)

    def look_up(self, source: Source | None, ask: Callable[[Holds], list[bytes]], waits: bool) -> Job[list[bytes]]:
        return Job(
            None, result=ask(self._peer(source)._holds if source else lambda _, chain: self._store.lookup(chain))
        )

    def start_loads(self, meta: ConnectorMeta) -> None:
        for request_id in meta.cancelled_loads:
            self._loads.pop(request_id, None)
            self._finished.pop(request_id, None)
        for load in meta.loads:
            self._loads[load.request_id] = load
            self._start_load(load)

    def take_finished(self, until: float) -> list[tuple[int, int]]:
        """Each request whose load had ended by then, with the number of tokens that arrived."""
        ended = [request_id for request_id, (time, _) in self._finished.items() if time <= until]
        return [(request_id, self._finished.pop(request_id)[1]) for request_id in ended]

    def start_saves(self, saves: list[Transfer]) -> None:
        """A step's at a time, so that they share the link with the peers that pull."""
        self._saves.append(saves)
        self.saves_begun += 1
        if len(self._saves) == 1:
            self._start_save()

    def _peer(self, source: Source) -> "SimTransfers":
        peer: SimTransfers = self._world.peers[source.addresses[0]]
        return peer

    def _holds(self, group: int, chain: Chain) -> list[bool]:
        return [*map(bool, self._kv_cache.groups[group].pool.locate(chain.hashes))]

    def _start_load(self, load: Load) -> None:
        now, wires, latency = self._clock.now, [*self._port.inward], self._world.setup.network_latency
        if load.source:
            peer = self._peer(load.source)
            held = [(peer._holds(each.group, each.chain), each.indices) for each in load.transfers]
            found = [len([*takewhile(flags.__getitem__, indices)]) for flags, indices in held]
            wires += peer._port.outward
        else:
            found = [len([*self._store.load(each.chain, each.indices)]) for each in load.transfers]
        wanted = self._fit(load.transfers, found, math.inf)[1]
        # Unless it waits, it is cut off once computing it and those ahead of it would have been quicker.
        seconds = worth(wanted, self._world.block_bytes[0] / self._size, self._rate)
        self._queued_worth += seconds
        deadline = math.inf if load.waits else now + max(BASE_SECONDS, self._queued_worth)
        most = 0 if self.is_failing and not load.source else room(wires, now, deadline)
        counts, num_bytes = self._fit(load.transfers, found, most)
        ends_at = carry(wires, num_bytes, now) + latency if num_bytes else now
        self._world.machine.copy("pull" if load.source else "load", num_bytes, now)
        self._store.count("load", 0 if load.source else num_bytes, ends_at)
        is_late = None if load.source or self.is_failing else num_bytes < wanted
        end = partial(self._end_load, load, load.tokens_from(counts, self._size), now, seconds, is_late)
        self._clock.at(ends_at, end)

    def _end_load(self, load: Load, tokens: int, started: float, seconds: float, is_late: bool | None) -> None:
        now, self._queued_worth = self._clock.now, self._queued_worth - seconds
        (self.pull_rate if load.source else self.load_rate).record(tokens, started, now)
        if is_late is not None:
            self._breaker.record(not is_late, now)
        if self._loads.get(load.request_id) is load:  # or else it was preempted meanwhile
            del self._loads[load.request_id]
            self._finished[load.request_id] = now, tokens
            self._on_end()

    def _start_save(self) -> None:
        """Of the blocks that are still in the pool."""
        now, kept, num_bytes = self._clock.now, [], 0
        for each in self._saves[0]:
            cached, hashes = self._kv_cache.groups[each.group].pool.block_by_hash, each.chain.hashes
            kept.append((each.chain, indices := [index for index in each.indices if hashes[index] in cached]))
            num_bytes += len(indices) * self._world.block_bytes[each.group]
        ends_at = carry(self._port.outward, num_bytes, now) + self._world.setup.network_latency
        self._world.machine.copy("save", num_bytes, now)
        self._store.count("save", num_bytes, ends_at)
        self._clock.at(ends_at, partial(self._end_save, kept))

    def _end_save(self, kept: list[tuple[Chain, list[int]]]) -> None:
        for chain, indices in kept:
            self._store.save(chain, indices)
        self._saves.popleft()
        self.saves_ended += 1
        if self._saves:
            self._start_save()
        if self.saves_ended <= self.awaited_saves:
            self._on_end()

    def _fit(self, transfers: list[Transfer], counts: list[int], most: float) -> tuple[list[int], int]:
        """How many of those blocks of each transfer, in order, are within that many bytes; and their bytes."""
        fitted, total = [], 0
        for transfer, count in zip(transfers, counts, strict=True):
            size = self._world.block_bytes[transfer.group]
            fitted.append(int(min(count, (most - total) / size)))
            total += fitted[-1] * size
        return fitted, total
