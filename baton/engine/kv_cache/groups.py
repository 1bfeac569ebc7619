"""How each kind of cache group gives blocks to a sequence. Positions are in tokens, and `first_new` is a block."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from baton.core.cache_spec import CacheSpec, RecurrentSpec, SlidingWindowSpec
from baton.engine.kv_cache.block_pool import BlockPool, Ticks
from baton.engine.sequence import BlockTable, Sequence

NO_LIMIT = 2**62
_MOST_STATES_TO_ADMIT = 2


@dataclass(frozen=True)
class PoolConfig:
    spec: CacheSpec
    num_blocks: int
    checkpoint_interval: int = 1
    """In tokens. At each multiple, a state or a window's blocks are kept for a later hit."""


class GroupManager(ABC):
    def __init__(self, config: PoolConfig, block_size: int, ticks: Ticks, *, caching: bool) -> None:
        self.spec, self.pool = config.spec, BlockPool(config.num_blocks, ticks)
        self._size = block_size
        self._interval = max(1, config.checkpoint_interval // block_size) * block_size if caching else NO_LIMIT

    @abstractmethod
    def needs(self, sequence: Sequence, first_new: int) -> tuple[int, list[int]]:
        """How many fresh blocks, and which cached ones, it takes to compute from `first_new` on."""

    @abstractmethod
    def open(self, blocks: list[int], cached: int, first_new: int) -> BlockTable:
        """The table for those blocks, of which the first `cached` came from the cache."""

    @abstractmethod
    def allocate(self, sequence: Sequence, table: BlockTable, start: int, end: int) -> int:
        """Get ready for a step that computes these positions. Returns the end that it has room for."""

    def reserve(self, sequence: Sequence, table: BlockTable, start: int, end: int, drafts: int) -> int:
        """How many drafts it has room for, after a token that is scheduled and lies from `start` up to `end`.

        The token after them must have room too, since it may be scheduled before their verdict is known.
        """
        return max(0, self.allocate(sequence, table, start, end + drafts + 1) - end - 1)

    @abstractmethod
    def room(self, sequence: Sequence, table: BlockTable) -> int:
        """Steps that end no later than this need no call of `allocate`."""

    @abstractmethod
    def commit(self, sequence: Sequence, table: BlockTable) -> None:
        """Cache what the sequence has computed or loaded."""

    @abstractmethod
    def free(self, sequence: Sequence, table: BlockTable) -> None: ...

    @abstractmethod
    def can_resume(self, table: BlockTable, position: int) -> bool:
        """Whether a load that got only this far is of use."""

    @abstractmethod
    def to_load(self, table: BlockTable, first_new: int) -> dict[int, int]:
        """The pool's block for each index of the chain that must come from the store."""

    @abstractmethod
    def to_save(
        self, sequence: Sequence, table: BlockTable, first: int, end: int, *, is_leaving: bool
    ) -> Iterable[int]:
        """The indices below `end` that are cached and worth storing. Those below `first` may be left out."""

    def _next_checkpoint(self, sequence: Sequence, position: int) -> int:
        planned = sequence.checkpoints[bisect_right(sequence.checkpoints, position) :][:1]
        return min([(position // self._interval + 1) * self._interval, *planned])


class AttentionManager(GroupManager):
    """A table has an entry for each block of the sequence. Those before `table.first` have left the window."""

    def __init__(self, config: PoolConfig, block_size: int, ticks: Ticks, *, caching: bool) -> None:
        super().__init__(config, block_size, ticks, caching=caching)
        self._window = config.spec.window if isinstance(config.spec, SlidingWindowSpec) else NO_LIMIT

    def needs(self, sequence: Sequence, first_new: int) -> tuple[int, list[int]]:
        first, by_hash = self.spec.first_needed(first_new * self._size, self._size), self.pool.block_by_hash
        cached = [by_hash[each] for each in takewhile(by_hash.__contains__, sequence.block_hashes[first:first_new])]
        # Room for all that it must hold at once, so that two long prompts cannot each take half and stall. Beside
        # others it also waits for half a window more, or its chunks could shrink to a block.
        most = window_blocks(self._window, self._size)
        most += most // 2 if self.pool.num_used else 0
        return min(-(-sequence.num_tokens // self._size) - first, most) - len(cached), cached

    def open(self, blocks: list[int], cached: int, first_new: int) -> BlockTable:
        first = self.spec.first_needed(first_new * self._size, self._size)
        return BlockTable(array("i", [0] * first + blocks), first, num_cached=first + cached)

    def allocate(self, sequence: Sequence, table: BlockTable, start: int, end: int) -> int:
        ids, size = table.ids, self._size
        for index in range(table.first, self.spec.first_needed(start, size)):
            is_in_checkpoint = self.spec.first_needed(self._next_checkpoint(sequence, index * size), size) <= index
            self.pool.release([ids[index]], likely_hit=is_in_checkpoint)
            table.first = index + 1
        if (lacking := -(-end // size) - len(ids)) > 0:
            ids.extend(self.pool.allocate(min(lacking, self.pool.num_free)))
        return min(end, len(ids) * size)

    def room(self, sequence: Sequence, table: BlockTable) -> int:
        return min(len(table.ids) * self._size, (table.first + 1) * self._size + self._window - 1)

    def commit(self, sequence: Sequence, table: BlockTable) -> None:
        """A block counts as computed once its step is scheduled, so a twin that starts in the same step shares it."""
        end = min(sequence.num_computed // self._size, len(sequence.block_hashes))
        for index in range(max(table.first, table.num_cached), end):
            self.pool.cache(table.ids[index], sequence.block_hashes[index])
            table.num_cached = index + 1

    def free(self, sequence: Sequence, table: BlockTable) -> None:
        self.pool.release(table.ids[table.first :])

    def can_resume(self, table: BlockTable, position: int) -> bool:
        return table.first <= self.spec.first_needed(position, self._size) and table.num_cached * self._size <= position

    def to_load(self, table: BlockTable, first_new: int) -> dict[int, int]:
        return {index: table.ids[index] for index in range(table.num_cached, first_new)}

    def to_save(
        self, sequence: Sequence, table: BlockTable, first: int, end: int, *, is_leaving: bool
    ) -> Iterable[int]:
        """None that will have left the window by the end of the tokens that the request came with."""
        last_hit = (len(sequence.request.token_ids) - 1) // self._size * self._size
        oldest = max(first, table.first, self.spec.first_needed(last_hit, self._size))
        return range(oldest, end)


class StateManager(GroupManager):
    """A table is the block that a step reads and the one that it writes, as they were set at `table.position`.

    They differ only when the first is a checkpoint: a state that is cached under its prefix's hash, and never changes.
    So nothing is copied. A checkpoint is published in a later step than its own, whose sequences run side by side.

    In a step with drafts, a block follows for the state after each. Rolling back is choosing one of them.
    The next step may be launched first. The device then picks the one to read, and writes the same blocks again.
    """

    def needs(self, sequence: Sequence, first_new: int) -> tuple[int, list[int]]:
        if not first_new:
            return 1, []
        checkpoint = self.pool.block_by_hash.get(sequence.block_hashes[first_new - 1])
        return (2, []) if checkpoint is None else (1, [checkpoint])

    def open(self, blocks: list[int], cached: int, first_new: int) -> BlockTable:
        return BlockTable(array("i", [blocks[0], blocks[-1]]), num_cached=cached, position=first_new * self._size)

    def allocate(self, sequence: Sequence, table: BlockTable, start: int, end: int) -> int:
        if start > table.position:
            source, target = table.ids[:2]
            self.pool.release([source] if source != target else [])
            table.ids[0], request = target, sequence.request
            if not self.pool.num_free and request.hand_off and start == request.prompt_len // self._size * self._size:
                return start  # going on would overwrite the state that its next leg starts from
            table.position = start
            if self.pool.num_free and self._publish(sequence, target, start):
                [table.ids[1]] = self.pool.allocate(1)
        return min(end, self._next_checkpoint(sequence, start))

    def reserve(self, sequence: Sequence, table: BlockTable, start: int, end: int, drafts: int) -> int:
        room, pool, held = super().reserve(sequence, table, start, end, drafts), self.pool, len(table.ids) - 2
        # Drafts may evict old checkpoints, but leave them a quarter of the pool, and leave enough to admit a request.
        left = max(_MOST_STATES_TO_ADMIT, min(pool.num_evictable, pool.num_blocks // 4))
        drafts = max(0, min(room, held + pool.num_free - left))
        table.ids.extend(pool.allocate(max(0, drafts - held)))
        return drafts

    def keep_drafts(self, table: BlockTable, accepted: int, room: int) -> None:
        ids = table.ids
        if ids[0] == ids[1]:
            ids[0] = ids[1 + accepted]
        ids[1], ids[1 + accepted] = ids[1 + accepted], ids[1]
        self.pool.release(ids[2 + room :])
        del ids[2 + room :]

    def room(self, sequence: Sequence, table: BlockTable) -> int:
        return self._next_checkpoint(sequence, table.position) if table.ids[0] == table.ids[1] else table.position + 1

    def commit(self, sequence: Sequence, table: BlockTable) -> None:
        if sequence.num_computed == table.position and table.ids[0] != table.ids[1]:  # it has just been loaded
            self._publish(sequence, table.ids[0], table.position)

    def free(self, sequence: Sequence, table: BlockTable) -> None:
        if sequence.num_computed > table.position:
            self._publish(sequence, table.ids[1], sequence.num_computed)
        self.pool.release([*dict.fromkeys(reversed(table.ids))])

    def can_resume(self, table: BlockTable, position: int) -> bool:
        return position == table.position

    def to_load(self, table: BlockTable, first_new: int) -> dict[int, int]:
        return {} if table.num_cached else {first_new - 1: table.ids[0]}

    def to_save(
        self, sequence: Sequence, table: BlockTable, first: int, end: int, *, is_leaving: bool
    ) -> Iterable[int]:
        positions = [table.position] if table.ids[0] != table.ids[1] else []
        if (
            is_leaving
            and sequence.num_computed > table.position
            and self._is_checkpoint(sequence, sequence.num_computed)
        ):
            positions.append(sequence.num_computed)  # `free` is about to cache it
        return [index for position in positions if (index := position // self._size - 1) < end]

    def _is_checkpoint(self, sequence: Sequence, position: int) -> bool:
        return self._next_checkpoint(sequence, position - 1) == position

    def _publish(self, sequence: Sequence, block: int, position: int) -> bool:
        if not self._is_checkpoint(sequence, position):
            return False
        for block_hash in sequence.block_hashes[position // self._size - 1 :][:1]:  # its last token may be unread
            self.pool.cache(block, block_hash)
            return self.pool.block_by_hash[block_hash] == block
        return False


def make_manager(config: PoolConfig, block_size: int, ticks: Ticks, *, caching: bool) -> GroupManager:
    kind = StateManager if isinstance(config.spec, RecurrentSpec) else AttentionManager
    return kind(config, block_size, ticks, caching=caching)


def window_blocks(window: int, block_size: int) -> int:
    """The most that one token's window touches."""
    return -(-(window - 1) // block_size) + 1
