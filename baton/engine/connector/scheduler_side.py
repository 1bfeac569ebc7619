"""Learns what the store holds, and decides what each step loads and saves. It moves no bytes, and reads no clock."""

import itertools
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Any, Protocol

from baton.core.cache_spec import AttentionSpec
from baton.engine.connector.io_thread import Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.kv_cache.manager import KVCacheManager, longest_hit
from baton.engine.sequence import Chunk, Sequence
from baton.stores.interface import NO_STORE, Chain, Store
from baton.stores.value import MAX_HEADER_BYTES

_MAX_REMEMBERED_SAVES = 2**16
_FAR = 2**40


class Io(Protocol):
    """Where lookups run, as `IoThread` describes."""

    @property
    def is_open(self) -> bool: ...

    def submit(self, call: Callable[[], Any]) -> Job[Any]: ...

    def is_settled(self, job: Job[Any]) -> bool: ...


@dataclass(frozen=True)
class _Lookup:
    job: Job[list[bytes]]
    """For each group, a 1 for each block that the store has."""
    tick: int


@dataclass(slots=True)
class _Progress:
    """How far a running sequence's blocks have been considered for saving."""

    stored: list[bytes]
    tick: int
    """When `stored` was asked for."""
    expected_start: int
    """Where its first chunk starts if its load goes well."""
    considered: int = 0


class SchedulerConnector:
    def __init__(self, store: Store, namespace: str, kv_cache: KVCacheManager, block_bytes: Items[int], io: Io) -> None:
        """`block_bytes` has each group's."""
        self._store, self._namespace, self._kv_cache, self._io = store, namespace, kv_cache, io
        self._size, self._block_bytes = kv_cache.block_size, block_bytes
        self._lookups: dict[Sequence, _Lookup] = {}
        self._progress: dict[Sequence, _Progress] = {}
        # When blocks were last sent to be saved, which a lookup from before then cannot know.
        self._saved_at: list[dict[bytes, int]] = [{} for _ in block_bytes]
        self._ticks = itertools.count()
        self._meta = ConnectorMeta()
        if store is not NO_STORE:  # so that the log says at start if the store is out of reach
            self._look_up([bytes(32)], 0)

    @property
    def is_failing(self) -> bool:
        return not self._io.is_open

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int | None:
        first, end = num_local // self._size, (len(sequence.token_ids) - 1) // self._size
        must_save = sequence.request.hand_off and sequence.block_hashes
        if self._store is NO_STORE or not (first < end or must_save):
            return 0
        if sequence not in self._lookups:
            self._lookups[sequence] = self._look_up(sequence.block_hashes, first)
        job = self._lookups[sequence].job
        if not self._io.is_settled(job):
            return None
        stored = [flags.ljust(end, b"\0") for flags in job.result or [b""] * len(self._block_bytes)]
        return self._size * (longest_hit(self._kv_cache.specs, stored, first, end, self._size) - first)

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        if self._store is NO_STORE:
            return
        groups, start = self._kv_cache.groups, sequence.num_computed + num_external
        first, end = sequence.num_computed // self._size, start // self._size
        if lookup := self._lookups.pop(sequence, None):
            self._progress[sequence] = _Progress(lookup.job.result or [b""] * len(groups), lookup.tick, start)
        else:  # its blocks are all in the pool, and were offered to the store when they came there
            self._progress[sequence] = _Progress([b"\1" * first] * len(groups), next(self._ticks), start)
        if num_external:
            blocks = [group.to_load(table, end) for group, table in zip(groups, sequence.tables, strict=True)]
            transfers = [self._transfer(sequence, group, own, end) for group, own in enumerate(blocks)]
            self._meta.loads.append(Load(sequence.request.id, num_external, transfers))

    def request_finished(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._progress.pop(sequence, None)
        if sequence.loading:
            self._meta.cancelled_loads.append(sequence.request.id)

    def build_connector_meta(self, chunks: list[Chunk]) -> ConnectorMeta:
        meta, self._meta, size = self._meta, ConnectorMeta(), self._size
        if self._progress:
            for chunk in chunks:
                if (progress := self._progress.get(chunk.sequence)) and chunk.end // size > progress.considered:
                    self._plan_saves(chunk, progress, meta)
        return meta

    def _plan_saves(self, chunk: Chunk, progress: _Progress, meta: ConnectorMeta) -> None:
        """All that the store lacks and a later request could go on from, whether it is computed or cached."""
        sequence, hashes, first = chunk.sequence, chunk.sequence.block_hashes, progress.considered
        if chunk.start < progress.expected_start:  # the load fell short, so the lookup is wrong from there on
            progress.stored = [flags[: chunk.start // self._size] for flags in progress.stored]
        # A block whose last token has not been read yet has no hash, and waits for a later step.
        end = progress.considered = min(chunk.end // self._size, len(hashes))
        for group, (manager, table) in enumerate(zip(self._kv_cache.groups, sequence.tables, strict=True)):
            stored, saved_at = progress.stored[group], self._saved_at[group]
            ready = manager.to_save(sequence, table, first, end)
            if lacking := [index for index in ready if index >= len(stored) or not stored[index]]:
                new = {index: ready[index] for index in lacking if saved_at.get(hashes[index], -1) < progress.tick}
                if len(saved_at) > _MAX_REMEMBERED_SAVES:
                    saved_at.clear()
                saved_at.update(dict.fromkeys((hashes[index] for index in new), next(self._ticks)))
                # Even with no blocks of its own, a handoff has to wait for those that its twin is saving.
                meta.saves.append(self._transfer(sequence, group, new, end))

    def _look_up(self, hashes: list[bytes], num_local: int) -> _Lookup:
        hashes, specs = hashes[:], self._kv_cache.specs

        def ask() -> list[bytes]:
            first = bytes(self._store.lookup(self._chain(0, hashes)))
            reach = hashes[: longest_hit(specs[:1], [first], num_local, len(hashes), self._size)]
            others = (self._store.lookup(self._chain(group, reach)) if reach else [] for group in range(1, len(specs)))
            return [first, *map(bytes, others)]

        return _Lookup(self._io.submit(ask), next(self._ticks))

    def _transfer(self, sequence: Sequence, group: int, blocks: dict[int, int], end: int) -> Transfer:
        request, chain = sequence.request, self._chain(group, sequence.block_hashes[:end])
        return Transfer(request.id, group, chain, list(blocks), list(blocks.values()), request.hand_off)

    def _chain(self, group: int, hashes: list[bytes]) -> Chain:
        """Each group after the first has a namespace of its own."""
        spec, namespace = self._kv_cache.specs[group], f"{self._namespace}_{group}" if group else self._namespace
        needed = None if type(spec) is AttentionSpec else _FAR - spec.first_needed(_FAR * self._size, self._size)
        return Chain(namespace, hashes, self._block_bytes[group] + MAX_HEADER_BYTES, needed)
