"""A rank's calls to other ranks. Their blocks come by shared memory on one host, and else by TCP or NIXL."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import xxhash

from baton.core.host.network import split_address
from baton.engine.kv_cache.tensors import Bytes
from baton.engine.transfer import connection
from baton.engine.transfer.connection import Connection
from baton.engine.transfer.messages import Done, Greeting, Read, Staged, Transport
from baton.engine.transfer.nixl import Nixl
from baton.engine.transfer.sharding import Shards
from baton.engine.transfer.staging import map_staging
from baton.stores.pool import ConnectionPool

# A link that has been idle for this long is dropped. A server waits twice as long, so it never hangs up on a call.
IDLE_SECONDS = 60


def checksum(content: Bytes) -> int:
    digest = xxhash.xxh3_64()
    digest.update(content.data)  # unlike the one-call form, it releases the GIL in every version
    return digest.intdigest()


class Link:
    def __init__(self, own: Connection, greeting: Greeting, transfer: str, nixl: Nixl | None) -> None:
        self.connection, self._greeting = own, greeting
        self._nixl = nixl if greeting.nixl_agent else None
        shares = transfer == "auto"
        self._mapped = map_staging(greeting.staging, greeting.process, greeting.descriptor) if shares else None
        self.transport: Transport = "shared memory" if self._mapped is not None else "nixl" if self._nixl else "tcp"

    def close(self) -> None:
        self.connection.close()

    @contextmanager
    def read(self, group: int, blocks: list[int], shards: Shards, target: Bytes) -> Iterator[Bytes]:
        """Yields their checked bytes, in `target` or in the other rank's own memory. They count only if it returns."""
        self.connection.send(Read(group, blocks, shards, self.transport))
        staged, content = self.connection.expect(Staged), target
        if self._mapped is not None:
            content = self._mapped[staged.offset :][: len(target)]
        elif self._nixl:
            address = self._greeting.nixl_address + staged.offset
            self._nixl.read(self._greeting.nixl_agent, address, target, connection.SILENCE_SECONDS)
        else:
            self.connection.fill(target)
        if checksum(content) != staged.checksum:
            raise OSError("its bytes came damaged")
        yield content
        self.connection.send(Done())
        self.connection.expect(Done)  # so it had not lost patience, and reused the memory


class Links:
    """Any thread may borrow one."""

    def __init__(self, namespace: str, key: bytes, transfer: str, nixl: Nixl | None, *, is_patient: bool) -> None:
        """A worker's own ranks are waited for as long as it takes: if one has frozen, the watchdog ends them all."""
        self._namespace, self._key, self._transfer, self._nixl = namespace, key, transfer, nixl
        self._is_patient, self._lock = is_patient, threading.Lock()
        self._pools: dict[tuple[str, bytes], tuple[float, ConnectionPool[Link]]] = {}

    def borrow(self, address: str, certificate: bytes = b"") -> AbstractContextManager[Link]:
        with self._lock:
            now, known = time.monotonic(), self._pools
            for idle in [name for name, (used_at, _) in known.items() if now > used_at + IDLE_SECONDS]:
                known.pop(idle)[1].close()
            if (name := (address, certificate)) in known:
                pool = known[name][1]
            else:
                pool = ConnectionPool(partial(self._connect, *name), lambda link: not link.connection.has_input())
            known[name] = now, pool
        return pool.borrow()

    def _connect(self, address: str, certificate: bytes) -> Link:
        if not (parts := split_address(address)):
            raise OSError("that is no address")
        opened = Connection.open(parts, self._key, certificate, is_patient=self._is_patient)
        try:
            if (greeting := opened.expect(Greeting)).namespace != self._namespace:
                raise OSError("it has other weights or another --dtype")
        except OSError:
            opened.close()
            raise
        return Link(opened, greeting, self._transfer, self._nixl)
