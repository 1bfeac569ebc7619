"""Starts the transfers that the scheduler's side asks for, each once the steps before it have landed."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.request import Source
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.io_thread import IoThreads, Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.connector.pacing import LoadRate, worth
from baton.engine.connector.scheduler_side import Holds
from baton.engine.transfer.messages import Fetch, Save, Stop
from baton.engine.transfer.mover import Mover
from baton.stores.interface import NO_STORE, Store

# A job moves about this much for each rank. Each must end in time, so it is how a transfer shows progress.
RUN_BYTES = 32 * 2**20
STORE_THREADS, PEER_THREADS = 4, 3
# A peer's sockets notice a freeze by themselves, and its link may be shared by many.
_PEER_PATIENCE = 8


@dataclass
class _Load:
    load: Load
    number: int
    tick: int
    arrived: list[int]
    """Of each group, from the first block on."""
    runs: deque[tuple[int, int, Job[int]]] | None = None
    """The group, the number of blocks and the job of each that has not ended. None until it starts."""
    started_at: float = 0.0
    ended_at: float = 0.0


@dataclass
class _Save:
    transfer: Transfer
    tick: int
    runs: deque[tuple[int, Job[int]]] = field(default_factory=deque)
    is_whole: bool = True


class WorkerConnector:
    """Nothing is copied ahead of its turn: a block waits for the store in the pool, for as long as it is cached."""

    def __init__(self, mover: Mover | None, store: Store, rate: ComputeRate, wakeup: threading.Event) -> None:
        """An engine that works alone has no `mover`."""
        self.has_store, self.saves_begun, self.saves_ended = store is not NO_STORE, 0, 0
        self.block_bytes = [each.block_bytes for each in mover.blocks.shardings] if mover else []
        self._any_mover, self._store, self._rate, self._wakeup = mover, store, rate, wakeup
        self._finder = IoThreads("lookups", wakeup)
        self._loader, self._saver = (IoThreads(action, wakeup, STORE_THREADS) for action in ("loads", "saves"))
        self._pullers: dict[str, IoThreads] = {}
        self._loads: dict[int, _Load] = {}
        self._numbers = itertools.count()
        self._waiting_saves: deque[_Save] = deque()
        self._saves: deque[_Save] = deque()
        self._load_rate, self._pull_rate, self._totals = LoadRate(), LoadRate(), Counter[str]()

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves or self._waiting_saves)

    def stats(self) -> dict[str, Any]:
        """Its fields of `EngineStats`."""
        now = time.monotonic()
        return {
            **self._totals,
            "seconds_per_loaded_token": self._load_rate.seconds_per_token(now),
            "seconds_per_pulled_token": self._pull_rate.seconds_per_token(now),
            "store_failing": not (self._finder.is_open and self._loader.is_open and self._saver.is_open),
            "unreachable": tuple(address for address, threads in self._pullers.items() if not threads.is_open),
        }

    def look_up(self, source: Source | None, ask: Callable[[Holds], list[bytes]], waits: bool) -> Job[list[bytes]]:
        if not source:
            return self._finder.submit(partial(ask, lambda _, chain: self._store.lookup(chain)))
        find = partial(self._mover.find, source)
        # Behind the pulls that are queued, so that a request takes no blocks long before its turn.
        # It reaches only rank 0, and moves no block, so it may succeed while every pull fails.
        return self._puller(source).submit(
            partial(ask, lambda group, chain: [*map(bool, find(group, chain.hashes))]), waits=waits, is_proof=False
        )

    def start_load_kv(self, meta: ConnectorMeta, tick: int) -> None:
        """Call it before every forward pass: a cancelled load's blocks may belong to someone else in this one."""
        for request_id in meta.cancelled_loads:
            if load := self._loads.pop(request_id, None):
                self._stop(load)
        for each in meta.loads:
            self._loads[each.request_id] = _Load(each, next(self._numbers), tick, [0] * len(each.transfers))

    def wait_for_save(self, meta: ConnectorMeta, tick: int) -> None:
        """They have ended when `saves_ended` has reached what `saves_begun` is now."""
        self._waiting_saves.extend(_Save(transfer, tick) for transfer in meta.saves)
        self.saves_begun += len(meta.saves)

    def advance(self, landed: int) -> None:
        """Every step up to that tick has landed."""
        for load in self._loads.values():
            # An earlier step may still have been writing to its blocks, for a request that has since ended.
            if load.runs is None and load.tick - 1 <= landed:
                self._start_load(load)
        while self._waiting_saves and self._waiting_saves[0].tick <= landed:
            self._saves.append(self._start_save(self._waiting_saves.popleft()))
        while self._saves and self._has_ended(self._saves[0]):
            self._totals["kv_save_failures"] += not self._saves.popleft().is_whole
            self.saves_ended += 1

    def get_finished(self) -> list[tuple[int, int]]:
        """Each request whose load has ended, well or not, with the number of tokens that arrived."""
        finished = []
        for request_id, load in list(self._loads.items()):
            if (is_whole := self._outcome(load)) is None:
                continue
            del self._loads[request_id]
            if not is_whole:
                self._stop(load)
                self._totals["kv_load_failures"] += 1
            tokens, source = load.load.tokens_from(load.arrived, BLOCK_SIZE), load.load.source
            num_bytes = sum(count * size for count, size in zip(load.arrived, self.block_bytes, strict=True))
            self._totals["kv_bytes_pulled" if source else "kv_bytes_loaded"] += num_bytes
            (self._pull_rate if source else self._load_rate).record(tokens, load.started_at, load.ended_at)
            finished.append((request_id, tokens))
        return finished

    @property
    def _mover(self) -> Mover:
        assert self._any_mover
        return self._any_mover

    def _puller(self, source: Source) -> IoThreads:
        """Each peer has its own threads, so one that has frozen holds up no other."""
        if (address := source.addresses[0]) not in self._pullers:
            self._pullers = {name: threads for name, threads in self._pullers.items() if not threads.is_unused}
            self._pullers[address] = IoThreads(f"pulls from {address}", self._wakeup, PEER_THREADS, _PEER_PATIENCE)
        return self._pullers[address]

    def _runs(self, transfer: Transfer, ranks: int = 1) -> list[tuple[slice, int, float]]:
        """Each with its number of blocks, and how long it is worth waiting for."""
        size, total = self.block_bytes[transfer.group], len(transfer.indices)
        most, per_token = max(1, ranks * RUN_BYTES // size), self.block_bytes[0] / BLOCK_SIZE
        counts = {start: min(most, total - start) for start in range(0, total, most)}
        return [(slice(at, at + n), n, worth(n * size, per_token, self._rate)) for at, n in counts.items()]

    def _start_load(self, load: _Load) -> None:
        mover, source, load.runs, load.started_at = self._mover, load.load.source, deque(), time.monotonic()
        threads, ranks = (self._puller(source), mover.blocks.split.ranks) if source else (self._loader, 1)
        for transfer in load.load.transfers:
            group, chain = transfer.group, transfer.chain
            for run, count, seconds in self._runs(transfer, ranks):
                indices, blocks = transfer.indices[run], transfer.block_ids[run]
                if source:
                    call = partial(mover.pull, load.number, source, group, [chain.hashes[i] for i in indices], blocks)
                else:
                    call = partial(mover.fetch, Fetch(load.number, group, chain, indices, blocks))
                load.runs.append((group, count, threads.submit(call, seconds, waits=load.load.waits)))

    def _outcome(self, load: _Load) -> bool | None:
        """Whether all of it arrived; None while it goes on."""
        while load.runs and load.runs[0][2].is_settled:
            group, count, job = load.runs.popleft()
            load.arrived[group] += (arrived := job.result or 0)
            load.ended_at = max(load.ended_at, job.ended_at or time.monotonic())
            if arrived < count:
                return False
        return None if load.runs or load.runs is None else True

    def _stop(self, load: _Load) -> None:
        """No block of its is written after this returns."""
        if load.runs is not None:
            for _, _, job in load.runs:
                job.call = None
            oldest = min((each.number for each in self._loads.values()), default=load.number)
            self._mover.stop(Stop(load.number, oldest))

    def _start_save(self, save: _Save) -> _Save:
        transfer = save.transfer
        for run, count, seconds in self._runs(transfer):
            call = partial(self._mover.save, Save(transfer.group, transfer.chain, transfer.indices[run]))
            # A store ranks a block for eviction by the one before it, so a request's go in order.
            save.runs.append((count, self._saver.submit(call, seconds, waits=True, order=transfer.request_id)))
        return save

    def _has_ended(self, save: _Save) -> bool:
        while save.runs and save.runs[0][1].is_settled:
            count, job = save.runs.popleft()
            save.is_whole &= job.result == count
            self._totals["kv_bytes_saved"] += (job.result or 0) * self.block_bytes[save.transfer.group]
        return not save.runs
