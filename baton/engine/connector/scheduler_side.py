"""Learns what the store holds, and decides what each step loads and saves."""

import itertools
import threading
from dataclasses import dataclass

from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.connector.io_thread import IoThread, Job
from baton.engine.connector.meta import ConnectorMeta, Transfer
from baton.engine.sequence import Chunk, Sequence
from baton.stores.interface import NO_STORE, Chain, Store

_MAX_REMEMBERED_SAVES = 2**16


@dataclass(frozen=True)
class _Lookup:
    job: Job[list[bool]]
    tick: int


@dataclass(slots=True)
class _Progress:
    """How far a running sequence's blocks have been considered for saving."""

    stored: list[bool]
    tick: int
    """When `stored` was asked for."""
    expected_start: int
    """Where its first chunk starts if its load goes well."""
    next_end: int = BLOCK_SIZE
    """The end of the first block that has not been considered."""


class SchedulerConnector:
    def __init__(self, store: Store, namespace: str, max_value_bytes: int, wakeup: threading.Event) -> None:
        self._store, self._namespace, self._max_value_bytes = store, namespace, max_value_bytes
        self._io = IoThread("lookup", wakeup)
        self._lookups: dict[Sequence, _Lookup] = {}
        self._progress: dict[Sequence, _Progress] = {}
        # When blocks were last sent to be saved, which a lookup from before then cannot know.
        self._saved_at: dict[bytes, int] = {}
        self._ticks = itertools.count()
        self._meta = ConnectorMeta()
        if store is not NO_STORE:  # so that the log says at start if the store is out of reach
            self._look_up([bytes(32)])

    @property
    def is_failing(self) -> bool:
        return not self._io.is_open

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int | None:
        first, end = num_local // BLOCK_SIZE, (len(sequence.token_ids) - 1) // BLOCK_SIZE
        must_save = sequence.request.hand_off and sequence.block_hashes
        if self._store is NO_STORE or not (first < end or must_save):
            return 0
        if sequence not in self._lookups:
            self._lookups[sequence] = self._look_up(sequence.block_hashes)
        job = self._lookups[sequence].job
        if not self._io.is_settled(job):
            return None
        return BLOCK_SIZE * sum(itertools.takewhile(bool, (job.result or [])[first:end]))

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        if self._store is NO_STORE:
            return
        first, expected_start = sequence.num_computed // BLOCK_SIZE, sequence.num_computed + num_external
        if lookup := self._lookups.pop(sequence, None):
            self._progress[sequence] = _Progress(lookup.job.result or [], lookup.tick, expected_start)
        else:  # its blocks are all in the pool, and were offered to the store when they came there
            self._progress[sequence] = _Progress([True] * first, next(self._ticks), expected_start)
        if num_external:
            end = expected_start // BLOCK_SIZE
            self._meta.loads.append(self._transfer(sequence, list(range(first, end)), end))

    def request_finished(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._progress.pop(sequence, None)
        if sequence.loading:
            self._meta.cancelled_loads.append(sequence.request.id)

    def build_connector_meta(self, chunks: list[Chunk]) -> ConnectorMeta:
        meta, self._meta = self._meta, ConnectorMeta()
        if self._progress:
            for chunk in chunks:
                if (progress := self._progress.get(chunk.sequence)) and chunk.end >= progress.next_end:
                    self._plan_save(chunk, progress, meta)
        return meta

    def _plan_save(self, chunk: Chunk, progress: _Progress, meta: ConnectorMeta) -> None:
        """Every whole block that the store lacks, whether it is the prompt's or generated, computed or cached."""
        sequence, stored = chunk.sequence, progress.stored
        if chunk.start < progress.expected_start:  # the load fell short, so the lookup is wrong from there on
            del stored[chunk.start // BLOCK_SIZE :]
        # A block whose last token has not been read yet has no hash, and waits for a later step.
        end = min(chunk.end // BLOCK_SIZE, len(sequence.block_hashes))
        ready = range(progress.next_end // BLOCK_SIZE - 1, end)
        progress.next_end = (end + 1) * BLOCK_SIZE
        if lacking := [index for index in ready if index >= len(stored) or not stored[index]]:
            hashes = sequence.block_hashes
            indices = [index for index in lacking if self._saved_at.get(hashes[index], -1) < progress.tick]
            if len(self._saved_at) > _MAX_REMEMBERED_SAVES:
                self._saved_at.clear()
            self._saved_at.update(dict.fromkeys((hashes[index] for index in indices), next(self._ticks)))
            # Even with no blocks of its own, a handoff has to wait for those that its twin is saving.
            meta.saves.append(self._transfer(sequence, indices, end))

    def _look_up(self, hashes: list[bytes]) -> _Lookup:
        chain = self._chain(hashes[:])
        return _Lookup(self._io.submit(lambda: self._store.lookup(chain)), next(self._ticks))

    def _transfer(self, sequence: Sequence, indices: list[int], end: int) -> Transfer:
        request, blocks = sequence.request, [sequence.block_ids[index] for index in indices]
        return Transfer(request.id, self._chain(sequence.block_hashes[:end]), indices, blocks, request.hand_off)

    def _chain(self, hashes: list[bytes]) -> Chain:
        return Chain(self._namespace, hashes, self._max_value_bytes)
