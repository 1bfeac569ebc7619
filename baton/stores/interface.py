"""What a backend must do: look up, save and load opaque values. Any call may block, or raise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

# A server that is silent for this long in the middle of a call is given up. Requests stop waiting much sooner.
TIMEOUT_SECONDS = 5
_BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Chain:
    """A request's whole blocks, from its first token. Calls name blocks by their index in it."""

    namespace: str
    hashes: Sequence[bytes]
    max_value_bytes: int
    """No sound value of this namespace is larger."""
    window: int | None = None
    """How many consecutive blocks are of use without those before them, as a sliding window's or a state's are."""

    def key(self, index: int) -> str:
        return f"{self.namespace}-{self.hashes[index].hex()}"

    def batches(self, count: int) -> Iterator[slice]:
        """Cuts `count` blocks into runs that are long enough to hide a round trip, and short enough to hold twice."""
        size = max(1, _BATCH_BYTES // self.max_value_bytes)
        return (slice(start, start + size) for start in range(0, count, size))


class Store(Protocol):
    def lookup(self, chain: Chain) -> list[bool]:
        """Which of the chain's blocks are there; any after a gap may be denied. It counts as a use of them.

        Of a chain with a window, those near its end must be found, whatever is missing before them.
        """

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        """The values of consecutive blocks in order, up to the first that is missing."""

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes]) -> None:
        """A reader sees the whole of a value or none of it."""

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        """Make way for sound values, where the backend allows it."""


class _NoStore:
    """For an engine that works alone."""

    def lookup(self, chain: Chain) -> list[bool]:
        return [False] * len(chain.hashes)

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        return iter(())

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes]) -> None:
        pass

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        pass


NO_STORE: Store = _NoStore()
