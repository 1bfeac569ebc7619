"""One rank's shards of every block, as other threads and other ranks read and write them."""

import threading
import time
from collections.abc import Sequence

from baton.core.parallel import Split
from baton.engine.kv_cache.manager import KVCacheManager
from baton.engine.kv_cache.tensors import Bytes, GroupTensors
from baton.engine.transfer import connection
from baton.engine.transfer.connection import Connection
from baton.engine.transfer.links import checksum
from baton.engine.transfer.messages import Done, Find, Found, Read, Staged, Stop, Write
from baton.engine.transfer.nixl import POLL_SECONDS, Nixl
from baton.engine.transfer.sharding import Sharding, Shards
from baton.engine.transfer.staging import Staging


class RankBlocks:
    """A read takes no lock, and a step may reuse the block under it. So the reader finds it before, and again after."""

    def __init__(
        self,
        pools: Sequence[Sequence[GroupTensors]],
        shardings: Sequence[Sharding],
        split: Split,
        staging: Staging,
        nixl: Nixl | None,
    ) -> None:
        """For each group, `pools` has the tensors of its parts in order."""
        self.shardings, self.split = shardings, split
        self.kv_cache: KVCacheManager | None = None
        """Only rank 0 has one."""
        self._pools, self._staging, self._nixl = pools, staging, nixl
        self._writing, self._stopped, self._oldest = threading.Lock(), set[int](), 0

    def warm_up(self) -> None:
        """Compile the copies now, or the first transfer would seem to have frozen."""
        with self._staging.slot() as (_, slot):
            for group, sharding in enumerate(self.shardings):
                self.read(group, [0], sharding.held(self.split), slot)
                self.write(Write(0, group, [0]), slot)

    def find(self, message: Find) -> Found:
        if not self.kv_cache:
            raise OSError("it has no index of blocks")
        return Found(self.kv_cache.groups[message.group].pool.locate(message.hashes))

    def read(self, group: int, blocks: list[int], shards: Shards, target: Bytes) -> None:
        sharding, held = self.shardings[group], self.shardings[group].held(self.split)
        if any(shard & own != shard for shard, own in zip(shards, held, strict=True)):
            raise OSError("this rank does not hold those layers and heads")
        places = [shard.within(own) for shard, own in zip(shards, held, strict=True)]
        views = sharding.views(target, shards, len(blocks))
        for pool in self._pools[group]:
            count = len(pool.parts)
            pool.read(blocks, places[:count], views[:count])
            del places[:count], views[:count]

    def write(self, message: Write, content: Bytes) -> None:
        sharding = self.shardings[message.group]
        views = sharding.views(content, sharding.held(self.split), len(message.blocks))
        with self._writing:
            if message.load < self._oldest or message.load in self._stopped:
                raise LoadStopped
            for pool in self._pools[message.group]:
                pool.write(message.blocks, views[: len(pool.parts)])
                del views[: len(pool.parts)]

    def stop(self, message: Stop) -> None:
        with self._writing:
            self._oldest = message.oldest
            self._stopped = {load for load in (*self._stopped, message.load) if load >= message.oldest}

    def answer_peer(self, caller: Connection, message: object) -> None:
        """All that another worker may ask."""
        match message:
            case Find():
                caller.send(self.find(message))
            case Read():
                self._send(caller, message)
            case _:
                raise OSError("it does not know that call")

    def receive(self, caller: Connection, message: Write) -> None:
        sharding = self.shardings[message.group]
        with self._staging.slot() as (_, slot):
            caller.fill(content := slot[: len(message.blocks) * sharding.bytes_of(sharding.held(self.split))])
            self.write(message, content)

    def _send(self, caller: Connection, message: Read) -> None:
        sharding, count = self.shardings[message.group], len(message.blocks)
        if count * sharding.bytes_of(sharding.held(self.split)) > self._staging.slot_bytes:
            raise OSError("that is too many blocks for one read")
        with self._staging.slot() as (offset, slot):
            content = slot[: count * sharding.bytes_of(message.shards)]
            self.read(message.group, message.blocks, message.shards, content)
            caller.send(Staged(offset, checksum(content)))
            if message.transport == "tcp":
                caller.lend(self._staging.location[1], offset, content)
            deadline = time.monotonic() + connection.SILENCE_SECONDS
            while self._nixl and message.transport == "nixl" and time.monotonic() < deadline and not caller.has_input():
                self._nixl.progress()
                time.sleep(POLL_SECONDS)
            caller.expect(Done)
        caller.send(Done())


class LoadStopped(Exception):
    """Its blocks may have a new owner."""
