"""The KV store."""

from collections import Counter, OrderedDict

from baton_planner.setup import Setup

_WINDOW_SECONDS = 10


class Store:
    """The least recently used block goes first, and a chain's tail before its head. Its own links never limit it."""

    def __init__(self, setup: Setup, size_bytes: float, block_size: int) -> None:
        self.block_size, self.block_bytes = block_size, block_size * setup.kv_bytes
        self.capacity = int(size_bytes // self.block_bytes)
        self.blocks: OrderedDict[bytes, None] = OrderedDict()
        self._moved: Counter[tuple[str, float]] = Counter()

    @property
    def peak_bytes_per_second(self) -> float:
        """In the busier direction."""
        return max(self._moved.values(), default=0) * self.block_bytes / _WINDOW_SECONDS

    def count(self, direction: str, blocks: int, now: float) -> None:
        self._moved[direction, now // _WINDOW_SECONDS] += blocks

    def put(self, hashes: list[bytes], chain: list[bytes]) -> None:
        blocks = self.blocks
        blocks.update(dict.fromkeys(hashes))
        for each in reversed(chain):
            if each in blocks:
                blocks.move_to_end(each)
        while len(blocks) > self.capacity:
            blocks.popitem(last=False)
