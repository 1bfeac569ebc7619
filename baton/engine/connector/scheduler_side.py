"""Learns what a peer or the store holds, and decides what to load and save. It moves no bytes, and reads no clock."""

import itertools
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Protocol

from baton.core.cache_spec import keeps_every_token
from baton.core.request import Source
from baton.engine.connector.io_thread import Job
from baton.engine.connector.meta import ConnectorMeta, Load, Transfer
from baton.engine.kv_cache.manager import KVCacheManager, longest_hit
from baton.engine.sequence import Chunk, Sequence
from baton.stores.interface import Chain
from baton.stores.value import MAX_HEADER_BYTES

_MAX_REMEMBERED_SAVES = 2**16
_FAR = 2**40

Holds = Callable[[int, Chain], Items[bool]]
"""Which blocks of a cache group's chain are there."""


class Places(Protocol):
    """Where blocks can come from."""

    @property
    def has_store(self) -> bool: ...

    def look_up(self, source: Source | None, ask: Callable[[Holds], list[bytes]], waits: bool) -> Job[list[bytes]]:
        """Have `ask` called, beside the steps, about that peer or else the store."""


@dataclass(frozen=True)
class _Lookup:
    job: Job[list[bytes]]
    """For each group, a 1 for each block that is there."""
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
    def __init__(self, places: Places, namespace: str, kv_cache: KVCacheManager, block_bytes: Items[int]) -> None:
        """`block_bytes` has each group's."""
        self._places, self._namespace, self._kv_cache = places, namespace, kv_cache
        self._size, self._block_bytes = kv_cache.block_size, block_bytes
        self._peer_lookups: dict[Sequence, _Lookup] = {}
        self._store_lookups: dict[Sequence, _Lookup] = {}
        self._progress: dict[Sequence, _Progress] = {}
        # When blocks were last sent to be saved, which a lookup from before then cannot know.
        self._saved_at: list[dict[bytes, int]] = [{} for _ in block_bytes]
        self._ticks = itertools.count()
        self._meta = ConnectorMeta()
        if places.has_store:  # so that the log says at start if the store is out of reach
            self._look_up(None, [bytes(32)], 0, waits=False)

    def get_num_new_matched_tokens(self, sequence: Sequence, num_local: int) -> int | None:
        """The source is asked first, and the store only if that lacks some. The source is dropped if it is not used."""
        request, first, end = sequence.request, num_local // self._size, (len(sequence.token_ids) - 1) // self._size
        if request.pooling:  # it takes no hits, so it asks for nothing and saves nothing
            return 0
        pulled = self._reach(sequence, sequence.source, first, end) if sequence.source and first < end else first
        if pulled is None:
            return None
        must_save = request.hand_off and not request.lease and sequence.block_hashes
        asks_store = self._places.has_store and (pulled < end or must_save) and not request.load_only
        if (stored := self._reach(sequence, None, first, end) if asks_store else first) is None:
            return None
        if stored > pulled or pulled == first:
            sequence.source = None
        return self._size * (max(pulled, stored) - first)

    def update_state_after_alloc(self, sequence: Sequence, num_external: int) -> None:
        request, groups, start = sequence.request, self._kv_cache.groups, sequence.num_computed + num_external
        end = start // self._size
        self._peer_lookups.pop(sequence, None)
        if lookup := self._store_lookups.pop(sequence, None):
            self._progress[sequence] = _Progress(lookup.job.result or [b""] * len(groups), lookup.tick, start)
        elif self._places.has_store and not request.pooling:  # a pool has all its blocks, and has offered them before
            self._progress[sequence] = _Progress([b"\1" * end] * len(groups), next(self._ticks), start)
        if num_external:
            transfers = []
            for index, (group, table) in enumerate(zip(groups, sequence.tables, strict=True)):
                blocks, chain = group.to_load(table, end), self._chain(index, sequence.block_hashes[:end])
                transfers.append(Transfer(request.id, index, chain, list(blocks), list(blocks.values())))
            self._meta.loads.append(Load(request.id, num_external, transfers, sequence.source, _waits(sequence)))

    def request_finished(self, sequence: Sequence) -> None:
        self._peer_lookups.pop(sequence, None)
        self._store_lookups.pop(sequence, None)
        progress = self._progress.pop(sequence, None)
        if sequence.loading:
            self._meta.cancelled_loads.append(sequence.request.id)
        elif progress and (sequence.ended or self._kv_cache.has_states):  # its last steps may have filled blocks
            self._plan_saves(sequence, progress, is_leaving=True)

    def build_connector_meta(self, chunks: list[Chunk]) -> ConnectorMeta:
        size, has_states = self._size, self._kv_cache.has_states
        for chunk in chunks if self._progress else ():
            if progress := self._progress.get(chunk.sequence):
                if chunk.start < progress.expected_start:  # the load fell short, so the lookup is wrong from there on
                    progress.stored = [flags[: chunk.start // size] for flags in progress.stored]
                # A state is cached in the step after its own.
                if chunk.end // size > progress.considered or (has_states and not chunk.start % size):
                    self._plan_saves(chunk.sequence, progress, is_leaving=False)
        meta, self._meta = self._meta, ConnectorMeta()
        return meta

    def _plan_saves(self, sequence: Sequence, progress: _Progress, *, is_leaving: bool) -> None:
        """All that the store lacks and a later request could go on from, whether it is computed or cached."""
        hashes, first = sequence.block_hashes, progress.considered
        # A block whose last token has not been read yet has no hash, and waits for a later step.
        end = progress.considered = min(sequence.num_computed // self._size, len(hashes))
        for group, (manager, table) in enumerate(zip(self._kv_cache.groups, sequence.tables, strict=True)):
            stored, saved_at = progress.stored[group], self._saved_at[group]
            ready = manager.to_save(sequence, table, first, end, is_leaving=is_leaving)
            lacking = [index for index in ready if index >= len(stored) or not stored[index]]
            if new := [index for index in lacking if saved_at.get(hashes[index], -1) < progress.tick]:
                if len(saved_at) > _MAX_REMEMBERED_SAVES:
                    saved_at.clear()
                saved_at.update(dict.fromkeys((hashes[index] for index in new), next(self._ticks)))
                self._meta.saves.append(Transfer(sequence.request.id, group, self._chain(group, hashes[:end]), new))

    def _reach(self, sequence: Sequence, source: Source | None, first: int, end: int) -> int | None:
        """After how many blocks the sequence could go on with what is there; None while that is not yet known."""
        lookups = self._peer_lookups if source else self._store_lookups
        if sequence not in lookups:
            lookups[sequence] = self._look_up(source, sequence.block_hashes, first, waits=_waits(sequence))
        if not (job := lookups[sequence].job).is_settled:
            return None
        present = [flags.ljust(end, b"\0") for flags in job.result or [b""] * len(self._block_bytes)]
        return longest_hit(self._kv_cache.specs, present, first, end, self._size)

    def _look_up(self, source: Source | None, hashes: list[bytes], num_local: int, *, waits: bool) -> _Lookup:
        hashes, specs = hashes[:], self._kv_cache.specs

        def ask(holds: Holds) -> list[bytes]:
            first = bytes(holds(0, self._chain(0, hashes)))
            reach = hashes[: longest_hit(specs[:1], [first], num_local, len(hashes), self._size)]
            others = (holds(group, self._chain(group, reach)) if reach else [] for group in range(1, len(specs)))
            return [first, *map(bytes, others)]

        return _Lookup(self._places.look_up(source, ask, waits), next(self._ticks))

    def _chain(self, group: int, hashes: list[bytes]) -> Chain:
        """Each group after the first has a namespace of its own."""
        spec, namespace = self._kv_cache.specs[group], f"{self._namespace}_{group}" if group else self._namespace
        needed = None if keeps_every_token(spec) else _FAR - spec.first_needed(_FAR * self._size, self._size)
        return Chain(namespace, hashes, self._block_bytes[group] + MAX_HEADER_BYTES, needed)


def _waits(sequence: Sequence) -> bool:
    """See `Load.waits`."""
    return bool(sequence.num_generated or sequence.request.load_only)
