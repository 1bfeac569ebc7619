"""One socket to one replica."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from baton.core.errors import first_line
from baton.core.host.network import Address, join_address
from baton.stores.interface import TIMEOUT_SECONDS
from baton.stores.kvstore import wire


class ReplicaError(OSError):
    def __init__(self, address: Address, problem: str) -> None:
        super().__init__(f"the kvstore at {join_address(*address)}: {problem}")
        self.address = address


class Connection:
    def __init__(self, address: Address, secret: str) -> None:
        self._address = address
        with self._blaming_the_replica():
            self._socket = socket.create_connection(address, TIMEOUT_SECONDS)
        try:
            self._tune()
            self.replica_id = self._greet(secret)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def is_idle(self) -> bool:
        """False if the replica has hung up, as at a restart, or has sent what nobody read."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def send(self, data: bytes) -> None:
        with self._blaming_the_replica():
            self._socket.sendall(data)

    def receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        with self._blaming_the_replica():
            while rest:
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("it hung up")
                rest = rest[count:]
        return data

    def receive_value(self) -> bytearray | None:
        [length] = wire.LENGTH.unpack(self.receive(wire.LENGTH.size))
        if length == wire.MISSING:
            return None
        if length > wire.MAX_VALUE_BYTES:
            raise ReplicaError(self._address, "it sent an oversized value")
        return self.receive(length)

    def _tune(self) -> None:
        # With the kernel's timeouts in place of Python's, a whole value takes one system call and one turn of the GIL.
        self._socket.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", TIMEOUT_SECONDS, 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _greet(self, secret: str) -> bytes:
        self.send(wire.MAGIC)
        if self.receive(len(wire.MAGIC)) != wire.MAGIC:
            raise ReplicaError(self._address, "it speaks another protocol")
        self.send(wire.prove(secret, self.receive(wire.NONCE_BYTES)))
        if self.receive(1) != wire.YES:
            raise ReplicaError(self._address, "its --secret differs from the one in --kv")
        return bytes(self.receive(wire.REPLICA_ID_BYTES))

    @contextmanager
    def _blaming_the_replica(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = "timed out" if isinstance(error, BlockingIOError) else first_line(error)
            raise ReplicaError(self._address, problem) from error
