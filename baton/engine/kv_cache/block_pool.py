"""Who uses which block of one cache group, and what each holds. The tensors are elsewhere."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Ticks:
    """An engine's rounds of scheduling. A block is cached when its step is scheduled, and is filled when that lands."""

    now: int = 0
    landed: int = 0


class BlockPool:
    """A block that nobody uses stays cached under its hash until it is needed.

    Those that hold nothing are taken first, then those released as unlikely to be hit, then the least recently used.
    """

    def __init__(self, num_blocks: int, ticks: Ticks) -> None:
        self._ticks, self.cached_at = ticks, [0] * num_blocks
        self.num_blocks = self.num_free = num_blocks
        self.block_by_hash: dict[bytes, int] = {}
        self._references = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_evictable(self) -> int:
        """The free blocks that are cached."""
        return self.num_free - len(self._blank)

    def holds(self, hashes: Iterable[bytes]) -> bytes:
        """1 for each that is cached, and 0 for each that is not."""
        return bytes(map(self.block_by_hash.__contains__, hashes))

    def locate(self, hashes: Iterable[bytes]) -> list[list[int] | None]:
        """For other threads: the block and the tick of each that is filled. A pair that comes twice has not changed."""
        cached_at, landed = self.cached_at, self._ticks.landed
        blocks = map(self.block_by_hash.get, hashes)
        return [None if block is None or (at := cached_at[block]) > landed else [block, at] for block in blocks]

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(not self._references[block] for block in shared) <= self.num_free

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Take the `shared` blocks and `count` fresh ones, for which there must be room."""
        for block in shared:
            if not self._references[block]:
                del (self._likely if block in self._likely else self._unlikely)[block]
                self.num_free -= 1
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        self.num_free -= count
        for block in blocks:
            self._references[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self.block_by_hash:
            self.cached_at[block] = self._ticks.now  # first, for `locate`
            self.block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            self._note(block_hash, True)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have come (True) and gone (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def release(self, blocks: Sequence[int], *, likely_hit: bool = True) -> None:
        # In reverse, so that a prefix's tail is evicted before its head.
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                self.num_free += 1
                if block in self._hash_by_block:
                    (self._likely if likely_hit else self._unlikely)[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = (self._unlikely or self._likely).popitem(last=False)
        del self.block_by_hash[evicted := self._hash_by_block.pop(block)]
        self._note(evicted, False)
        return block

    def _note(self, block_hash: bytes, cached: bool) -> None:
        # Opposite changes cancel, so this stays small even if nobody takes it.
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = cached
