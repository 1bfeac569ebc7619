"""Copies blocks between the pool and the store, around the forward pass."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.io_thread import IoThread, Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.connector.pacing import LoadRate, worth
from baton.engine.kv_cache.capacity import MAX_QUEUED_SAVE_BYTES
from baton.engine.kv_cache.tensors import Block, Blocks
from baton.stores.interface import Store
from baton.stores.value import CorruptValue, decode_value, encode_value

log = logging.getLogger(__name__)

_CORRUPTION_LOG_SECONDS = 60
_ROOM_POLL_SECONDS = 0.002


class _Load:
    """Writes straight into the pool from an I/O thread, until it is stopped."""

    def __init__(self, load: Load, writers: list[Callable[[int, Block], None]]) -> None:
        self.load, self._writers = load, writers
        self._lock, self._stopped, self._arrived = threading.Lock(), False, [0] * len(writers)

    def stop(self) -> list[int]:
        """How many blocks of each group arrived. No other is written after this returns."""
        with self._lock:
            self._stopped = True
            return self._arrived

    def run(self, store: Store, on_corruption: Callable[[CorruptValue], None]) -> None:
        for transfer in self.load.transfers:
            try:
                self._fetch(store, transfer)
            except CorruptValue as error:
                # It is not raised: the store answers, and leaving it alone would lose the sound blocks too.
                on_corruption(error)
                # The blocks after it go too, so that a single save repairs a chain with many bad ones.
                store.delete(transfer.chain, transfer.indices[self._arrived[transfer.group] :])
            if self._arrived[transfer.group] < len(transfer.indices):
                return

    def _fetch(self, store: Store, transfer: Transfer) -> None:
        chain, indices = transfer.chain, transfer.indices
        values = store.load(chain, indices) if indices else ()
        for value, index, block in zip(values, indices, transfer.block_ids, strict=False):
            parts = decode_value(chain.key(index), value)
            with self._lock:
                if self._stopped:
                    return
                self._writers[transfer.group](block, parts)
                self._arrived[transfer.group] += 1


@dataclass(frozen=True)
class _Save:
    """One step's blocks of one group."""

    num_bytes: int
    job: Job[bool]


class WorkerConnector:
    def __init__(self, store: Store, groups: Sequence[Blocks], rate: ComputeRate, wakeup: threading.Event) -> None:
        self.load_failures = self.save_failures = self.bytes_loaded = self.bytes_saved = 0
        self._load_rate = LoadRate()
        self._store, self._groups, self._rate = store, groups, rate
        self._loader, self._saver = IoThread("load", wakeup), IoThread("save", wakeup)
        self._loads: dict[int, tuple[_Load, Job[None]]] = {}
        self._saves: deque[_Save] = deque()
        self._queued_bytes = 0
        self._last_saves: dict[int, _Save] = {}
        """For each handoff, the save that it waits for."""
        self._corruption_logged_at = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves)

    @property
    def is_failing(self) -> bool:
        return not (self._loader.is_open and self._saver.is_open)

    @property
    def seconds_per_loaded_token(self) -> float:
        return self._load_rate.seconds_per_token(time.monotonic())

    def start_load_kv(self, meta: ConnectorMeta) -> None:
        """Call it before every forward pass: a cancelled load's blocks may belong to someone else in this one."""
        for request_id in meta.cancelled_loads:
            if request_id in self._loads:
                self._loads.pop(request_id)[0].stop()
        for planned in meta.loads:
            load = _Load(planned, [blocks.copy_in() for blocks in self._groups])
            seconds = self._worth(self._bytes([len(transfer.indices) for transfer in planned.transfers]))
            self._loads[planned.request_id] = load, self._loader.submit(partial(self._load, load), seconds)

    def wait_for_save(self, meta: ConnectorMeta) -> None:
        """Copy blocks out of the pool, which is then free to reuse them. The store gets them in the background."""
        if not meta.saves:
            return
        # With a window or a state, a part of a handoff is of no use. So it goes first, and waits for room.
        whole = [each for each in meta.saves if each.hand_off and (len(self._groups) > 1 or each.chain.window)]
        for transfer in whole:
            size = self._groups[transfer.group].block_bytes
            count = max(1, MAX_QUEUED_SAVE_BYTES // 2 // size)
            for start in range(0, len(transfer.indices), count):
                own = slice(start, start + count)
                piece = replace(transfer, indices=transfer.indices[own], block_ids=transfer.block_ids[own])
                self._wait_for_room(len(piece.indices) * size)
                self._queue(transfer.group, [piece])
        others = [each for each in meta.saves if each not in whole]
        for group in range(len(self._groups)):
            self._queue(group, [transfer for transfer in others if transfer.group == group])
        for transfer in meta.saves:
            if transfer.hand_off and self._saves:
                self._last_saves[transfer.request_id] = self._saves[-1]

    def get_finished(self) -> list[tuple[int, int]]:
        """Each request whose load has ended, well or not, with the number of tokens that arrived."""
        finished = []
        for request_id, (load, job) in list(self._loads.items()):
            if self._loader.is_settled(job):
                del self._loads[request_id]
                tokens = load.load.tokens_from(load.stop(), BLOCK_SIZE)
                self.load_failures += tokens < load.load.num_tokens
                finished.append((request_id, tokens))
        return finished

    def saving(self) -> set[int]:
        """The handoffs with blocks that the store has yet to take, and still may in time."""
        while self._saves and self._saver.is_settled(self._saves[0].job):
            save = self._saves.popleft()
            self._queued_bytes -= save.num_bytes
            self.save_failures += not save.job.result
            self.bytes_saved += save.num_bytes if save.job.result else 0
            self._last_saves = {request: last for request, last in self._last_saves.items() if last is not save}
        return set(self._last_saves)

    def _queue(self, group: int, transfers: list[Transfer]) -> None:
        """As many of their blocks as the queue has room for."""
        blocks, wanted = self._groups[group], [block for transfer in transfers for block in transfer.block_ids]
        room = (MAX_QUEUED_SAVE_BYTES - self._queued_bytes) // blocks.block_bytes
        block_ids = wanted[:room] if self._saver.is_open else []
        self.save_failures += len(block_ids) < len(wanted)
        if size := len(block_ids) * blocks.block_bytes:
            call = partial(self._save, transfers, blocks.copy_out(block_ids))
            self._saves.append(_Save(size, self._saver.submit(call, self._worth(size))))
            self._queued_bytes += size

    def _wait_for_room(self, num_bytes: int) -> None:
        """It ends by the queued saves' deadlines, however the store behaves."""
        while self._saves and self._queued_bytes + num_bytes > MAX_QUEUED_SAVE_BYTES:
            time.sleep(_ROOM_POLL_SECONDS)
            self.saving()

    def _bytes(self, counts: list[int]) -> int:
        return sum(count * blocks.block_bytes for count, blocks in zip(counts, self._groups, strict=True))

    def _worth(self, num_bytes: int) -> float:
        return worth(num_bytes, self._groups[0].block_bytes / BLOCK_SIZE, self._rate)

    def _load(self, load: _Load) -> None:
        started = time.monotonic()
        load.run(self._store, self._report_corruption)
        now, arrived = time.monotonic(), load.stop()
        self.bytes_loaded += self._bytes(arrived)
        self._load_rate.record(load.load.tokens_from(arrived, BLOCK_SIZE), now - started, now)

    def _save(self, transfers: list[Transfer], copied: Callable[[], Iterator[Block]]) -> bool:
        blocks = copied()  # they run out early if the queue had no room for all
        for transfer in transfers:
            chain = transfer.chain
            for indices in (transfer.indices[batch] for batch in chain.batches(len(transfer.indices))):
                if values := [encode_value(chain.key(i), parts) for i, parts in zip(indices, blocks, strict=False)]:
                    self._store.save(chain, indices[: len(values)], values)
        return True

    def _report_corruption(self, error: CorruptValue) -> None:
        if (now := time.monotonic()) > self._corruption_logged_at + _CORRUPTION_LOG_SECONDS:
            self._corruption_logged_at = now
            log.warning("A stored block is recomputed because %s", error)
