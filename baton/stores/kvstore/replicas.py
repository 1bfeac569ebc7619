"""The replicas that answer, out of those that a list or a DNS name gives."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from baton.core.host.network import Address
from baton.stores.kvstore.connection import Connection, ReplicaError
from baton.stores.kvstore.ring import Ring
from baton.stores.pool import ConnectionPool

log = logging.getLogger(__name__)

REFRESH_SECONDS = 5.0
# Once one replica has answered, a call waits only this long for the others.
_STRAGGLER_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class Replica:
    id: bytes
    address: Address
    connections: ConnectionPool[Connection]


@dataclass(frozen=True)
class _Members:
    by_id: dict[bytes, Replica]
    ring: Ring


class Replicas:
    """One that fails leaves the ring at once, and its blocks go to the others until it answers a probe."""

    def __init__(self, names: Sequence[Address], secret: str) -> None:
        self._names, self._secret = names, secret
        self._members = _Members({}, Ring([]))
        self._changed = threading.Condition()
        self._listed: dict[Address, set[Address]] = {}
        """What each name last resolved to."""
        self._probing: set[Address] = set()
        self._refreshed_at = time.monotonic()
        self._problem = ""

    def owners(self, hashes: Sequence[bytes]) -> list[Replica]:
        if not self._members.by_id:
            self._refresh()
            with self._changed:
                self._changed.wait_for(lambda: self._members.by_id or not self._probing)
                self._changed.wait_for(lambda: not self._probing, _STRAGGLER_SECONDS)
        elif time.monotonic() > self._refreshed_at + REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            threading.Thread(target=self._refresh, name="kv-refresh", daemon=True).start()
        members = self._members
        if not members.by_id:
            raise OSError(self._problem)
        if len(members.by_id) == 1:
            return [*members.by_id.values()] * len(hashes)
        return [members.by_id[members.ring.owner(block_hash)] for block_hash in hashes]

    @contextmanager
    def dropping_failures(self) -> Iterator[None]:
        try:
            yield
        except ReplicaError as error:
            with self._changed:
                self._problem, before = str(error), self._members.by_id.values()
                self._set_members([replica for replica in before if replica.address != error.address])
                if 0 < len(self._members.by_id) < len(before):
                    log.warning("The other replicas stand in for %s", error)
            raise

    def _refresh(self) -> None:
        for name in self._names:
            try:
                found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
                self._listed[name] = {(str(address[0]), name[1]) for *_, address in found}
            except (OSError, UnicodeError) as error:  # an outage of DNS must not empty the ring
                self._problem = f"cannot resolve the kvstore's name {name[0]}: {error}"
        listed = set[Address]().union(*self._listed.values())
        with self._changed:
            self._set_members([replica for replica in self._members.by_id.values() if replica.address in listed])
            for address in listed - self._probing - {replica.address for replica in self._members.by_id.values()}:
                self._probing.add(address)
                threading.Thread(target=self._probe, args=[address], name="kv-probe", daemon=True).start()

    def _probe(self, address: Address) -> None:
        connections = ConnectionPool(partial(Connection, address, self._secret), Connection.is_idle)
        try:
            with connections.borrow() as connection, self._changed:
                # Known by its id, a replica with two addresses counts once, and one that moves keeps its blocks.
                self._set_members([Replica(connection.replica_id, address, connections), *self._members.by_id.values()])
        except OSError as error:
            self._problem = str(error)
        finally:
            with self._changed:
                self._probing.remove(address)
                self._changed.notify_all()

    def _set_members(self, replicas: list[Replica]) -> None:
        by_id = {replica.id: replica for replica in replicas}
        if by_id != self._members.by_id:
            if len(by_id) > max(1, len(self._members.by_id)):
                log.info("%d kvstore replicas share the blocks", len(by_id))
            self._members = _Members(by_id, Ring(by_id))
