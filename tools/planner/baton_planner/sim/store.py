"""The KV store."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from baton.stores.interface import Chain
from baton.stores.value import MAX_HEADER_BYTES

_WINDOW_SECONDS = 10


class SimStore:
    """A `Store` that keeps only its values' sizes. Its own links never limit it.

    The least recently used block goes first, and a chain's tail before its head.
    """

    def __init__(self, size_bytes: float) -> None:
        self.size_bytes, self.used_bytes = size_bytes, 0
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._moved: Counter[tuple[str, float]] = Counter()

    @property
    def peak_bytes_per_second(self) -> float:
        """In the busier direction."""
        return max(self._moved.values(), default=0) / _WINDOW_SECONDS

    @property
    def has_served(self) -> bool:
        return any(num_bytes for (direction, _), num_bytes in self._moved.items() if direction == "load")

    def count(self, direction: str, num_bytes: int, now: float) -> None:
        self._moved[direction, now // _WINDOW_SECONDS] += num_bytes

    def lookup(self, chain: Chain) -> list[bool]:
        self._use(keys := _keys(chain))
        return [*map(self._sizes.__contains__, keys)]

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        return (bytearray() for _ in takewhile(self._sizes.__contains__, map(_keys(chain).__getitem__, indices)))

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes] = ()) -> None:
        keys, sizes, size = _keys(chain), self._sizes, chain.max_value_bytes - MAX_HEADER_BYTES
        before = len(sizes)
        sizes.update(dict.fromkeys(map(keys.__getitem__, indices), size))
        self.used_bytes += size * (len(sizes) - before)
        self._use(keys)
        while self.used_bytes > self.size_bytes:
            self.used_bytes -= sizes.popitem(last=False)[1]

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        """Nothing here is ever corrupt."""

    def _use(self, keys: Sequence[bytes]) -> None:
        for key in filter(self._sizes.__contains__, reversed(keys)):
            self._sizes.move_to_end(key)


def _keys(chain: Chain) -> Sequence[bytes]:
    """Quicker than `Chain.key`, above all in an empty namespace."""
    return [*map(chain.namespace.encode().__add__, chain.hashes)] if chain.namespace else chain.hashes
