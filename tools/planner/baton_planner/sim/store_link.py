"""One worker's connection to the store: the scheduler's connector, over a network."""

import itertools
from collections.abc import Callable
from functools import partial

from baton.engine.compute_rate import ComputeRate
from baton.engine.kv_cache.capacity import MAX_QUEUED_SAVE_BYTES
from baton.engine.sequence import Chunk, Sequence
from baton_planner.setup import Setup
from baton_planner.sim.clock import Clock
from baton_planner.sim.machine import Machine
from baton_planner.sim.store import Store

# As in a real connector: the least time that a transfer is given, the rest after late ones, and how long a rate holds.
_LEAST_PATIENCE, _REST_SECONDS, _LOAD_RATE_SECONDS = 1.5, 16, 30


class StoreLink:
    """Saves go one after another, and so do loads. Neither holds up the other, nor a step on cores of its own."""

    def __init__(
        self,
        store: Store,
        setup: Setup,
        clock: Clock,
        machine: Machine,
        rate: ComputeRate,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self.on_loaded: Callable[[int, int], None] = lambda request_id, tokens: None
        self.done_at = {"save": 0.0, "load": 0.0}
        """When all that was begun so far will have ended."""
        self._store, self._clock, self._machine, self._rate, self._post = store, clock, machine, rate, post
        self._latency, self._block_seconds = setup.network_latency, store.block_bytes / setup.network_bytes_per_second
        self._load_rate = self._load_rate_expires = self._rests_until = 0.0
        self._loads: dict[Sequence, object] = {}
        self._considered: dict[Sequence, int] = {}
        self._queued: set[bytes] = set()

    @property
    def seconds_per_loaded_token(self) -> float:
        return self._load_rate if self._clock.now < self._load_rate_expires else 0.0

    @property
    def is_failing(self) -> bool:
        return self._clock.now < self._rests_until

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int:
        size = self._store.block_size
        wanted = sequence.block_hashes[num_local // size : (len(sequence.token_ids) - 1) // size]
        return 0 if self.is_failing else size * len([*itertools.takewhile(self._store.blocks.__contains__, wanted)])

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        if not self._store.capacity:
            return
        self._considered[sequence], size = 0, self._store.block_size
        self._store.put([], sequence.block_hashes)
        if num_external:
            blocks = self._move("load", num_external // size)
            self._load_rate = (self._latency + num_external // size * self._block_seconds) / num_external
            self._load_rate_expires, self._loads[sequence] = self.done_at["load"] + _LOAD_RATE_SECONDS, object()
            finish = partial(self._finish_load, sequence, self._loads[sequence], blocks * size)
            self._clock.at(self.done_at["load"], partial(self._post, finish))

    def request_finished(self, sequence: Sequence) -> None:
        self._loads.pop(sequence, None)
        self._considered.pop(sequence, None)

    def save(self, chunks: list[Chunk]) -> None:
        """Every whole block that the store lacks, as far as the queue has room."""
        store, considered = self._store, self._considered
        for chunk in chunks if considered else ():
            sequence = chunk.sequence
            if (end := sequence.num_computed // store.block_size) > (first := considered[sequence]):
                considered[sequence], chain = end, sequence.block_hashes[:end]
                room = max(1, MAX_QUEUED_SAVE_BYTES // store.block_bytes) - len(self._queued)
                new = [each for each in chain[first:] if each not in store.blocks and each not in self._queued][:room]
                if new and not self.is_failing:
                    self._queued.update(new := new[: self._move("save", len(new))])
                    self._clock.at(self.done_at["save"], partial(self._finish_save, new, chain))

    def _move(self, direction: str, blocks: int) -> int:
        """How many get there. Moving them is worth as much time as computing them."""
        seconds = self._latency + blocks * self._block_seconds
        patience = max(_LEAST_PATIENCE, self._rate.seconds_for(blocks * self._store.block_size))
        if seconds > patience:
            seconds, blocks = patience, max(0, int((patience - self._latency) / self._block_seconds))
            self._rests_until = self._clock.now + patience + _REST_SECONDS
        self.done_at[direction] = max(self.done_at[direction], self._clock.now) + seconds
        self._machine.copy(direction, blocks * self._store.block_bytes, self._clock.now)
        self._store.count(direction, blocks, self.done_at[direction])
        return blocks

    def _finish_save(self, hashes: list[bytes], chain: list[bytes]) -> None:
        self._queued.difference_update(hashes)
        self._store.put(hashes, chain)

    def _finish_load(self, sequence: Sequence, ticket: object, tokens: int) -> None:
        if self._loads.get(sequence) is ticket:  # or else it was preempted meanwhile
            del self._loads[sequence]
            self.on_loaded(sequence.request.id, tokens)
