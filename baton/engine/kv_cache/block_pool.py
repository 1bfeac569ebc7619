"""Who uses which KV block, and what each holds. The tensors are elsewhere."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block that nobody uses stays cached under its hash until it is the least recently used and is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def num_used(self) -> int:
        return self.num_blocks - len(self._free)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Take the `shared` blocks and `count` fresh ones, or nothing if there is no room for them all."""
        if count + sum(block in self._free for block in shared) > len(self._free):
            return None
        for block in shared:
            self._free.pop(block, None)
        fresh = [self._free.popitem(last=False)[0] for _ in range(count)]
        for block in fresh:
            if block in self._hash_by_block:
                del self._block_by_hash[evicted := self._hash_by_block.pop(block)]
                self._note(evicted, False)
        for block in (*shared, *fresh):
            self._references[block] += 1
        return [*shared, *fresh]

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            self._note(block_hash, True)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have come (True) and gone (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a prefix's tail is evicted before its head.
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                self._free[block] = None
                if block not in self._hash_by_block:
                    self._free.move_to_end(block, last=False)

    def _note(self, block_hash: bytes, cached: bool) -> None:
        # Opposite changes cancel, so this stays small even if nobody takes it.
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = cached
