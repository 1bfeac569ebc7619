"""One router's connection to this worker."""

import asyncio
import itertools
from collections.abc import Collection

from baton.rpc import worker_pb2 as pb

# Small enough that a router takes in each piece of a snapshot without holding up its streams.
_SNAPSHOT_PIECE = 8192


class RouterStream:
    def __init__(self) -> None:
        self.outbox: asyncio.Queue[pb.ToRouter | None] = asyncio.Queue()
        """None ends the stream."""
        self.engine_ids: dict[int, int] = {}
        """By the router's id, which another router may use too."""
        self.holds = False
        """Its router decides which of its legs leave a draining worker, and when that may exit."""
        self._cache_numbers = itertools.count()

    def send(self, message: pb.ToRouter) -> None:
        self.outbox.put_nowait(message)

    def cache_update(self, stored: list[int], evicted: list[int]) -> pb.CacheUpdate:
        return pb.CacheUpdate(number=next(self._cache_numbers), stored=stored, evicted=evicted)

    def send_snapshot(self, cached: Collection[int]) -> None:
        keys, self._cache_numbers = list(cached), itertools.count()
        for start in range(0, len(keys) or 1, _SNAPSHOT_PIECE):
            self.send(pb.ToRouter(cache=self.cache_update(keys[start : start + _SNAPSHOT_PIECE], [])))
