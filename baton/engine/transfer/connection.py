"""One socket between two ranks, on which each has shown that it knows the key."""

import hashlib
import hmac
import os
import secrets
import select
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np

from baton.core.host.network import Address
from baton.engine.kv_cache.tensors import Bytes
from baton.engine.transfer import messages

Reply = TypeVar("Reply")

# A peer that is silent for this long in the middle of a call is given up.
SILENCE_SECONDS = 2.0
_MAGIC = b"BATONPX1"
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_LENGTH = struct.Struct("<I")
# The hashes of several million tokens.
_MAX_MESSAGE_BYTES = 2**25


def fleet_key(secret: str | None) -> bytes:
    return hmac.digest((secret or "").encode(errors="surrogateescape"), _MAGIC, "sha256")


class Connection:
    """Whatever goes wrong raises OSError."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._is_plain = sock, not isinstance(sock, ssl.SSLSocket)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.wait_at_most(SILENCE_SECONDS)

    @classmethod
    def open(cls, address: Address, key: bytes, certificate: bytes, *, is_patient: bool = False) -> Self:
        """With the SHA-256 of a `certificate`, it speaks TLS, and only to the holder of that one."""
        with _closed_on_failure(socket.create_connection(address, SILENCE_SECONDS)) as plain:
            sock = _with_tls(plain, certificate) if certificate else plain
        with _closed_on_failure(sock):
            self, own = cls(sock), secrets.token_bytes(_NONCE_BYTES)
            if is_patient:
                self.wait_at_most(None)
            if self._take(len(_MAGIC)) != _MAGIC:
                raise OSError("it is no KV port of Baton's")
            nonces = self._take(_NONCE_BYTES) + own
            sock.sendall(own + hmac.digest(key, b"caller" + nonces, "sha256"))
            if not hmac.compare_digest(self._take(_PROOF_BYTES), hmac.digest(key, b"server" + nonces, "sha256")):
                raise OSError("it has another --worker-secret")
        return self

    def admit(self, key: bytes) -> None:
        """The server's half of `open`."""
        self._socket.sendall(_MAGIC + (own := secrets.token_bytes(_NONCE_BYTES)))
        nonces = own + self._take(_NONCE_BYTES)
        if not hmac.compare_digest(self._take(_PROOF_BYTES), hmac.digest(key, b"caller" + nonces, "sha256")):
            self._socket.sendall(bytes(_PROOF_BYTES))
            raise OSError("it has another --worker-secret")
        self._socket.sendall(hmac.digest(key, b"server" + nonces, "sha256"))

    def close(self) -> None:
        self._socket.close()

    def wait_at_most(self, seconds: float | None) -> None:
        self._socket.settimeout(None if self._is_plain else seconds)
        # With the kernel's timeouts in place of Python's, a whole piece takes one system call and one turn of the GIL.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if self._is_plain else ():
            timeval = struct.pack("ll", *divmod(round((seconds or 0) * 1e6), 10**6))
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def has_input(self, seconds: float = 0) -> bool:
        """A hang-up counts."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def send(self, message: object, payload: Bytes | None = None) -> None:
        body = messages.encode(message)
        with _naming_silence():
            self._socket.sendall(_LENGTH.pack(len(body)) + body)
            if payload is not None:
                self._socket.sendall(payload.data)

    def lend(self, descriptor: int, offset: int, content: Bytes) -> None:
        """Send that stretch of a file in memory with no copy. It must not change until the peer says that it has it."""
        with _naming_silence():
            if descriptor < 0 or not self._is_plain:
                return self._socket.sendall(content.data)
            end = offset + len(content)
            while offset < end:
                offset += os.sendfile(self._socket.fileno(), descriptor, offset, end - offset)
        return None

    def receive(self) -> Any:
        [length] = _LENGTH.unpack(self._take(_LENGTH.size))
        if length > _MAX_MESSAGE_BYTES:
            raise OSError("it sent an oversized message")
        return messages.decode(self._take(length))

    def expect(self, kind: type[Reply]) -> Reply:
        if isinstance(reply := self.receive(), kind):
            return reply
        raise OSError(f"{reply.problem:.200}" if isinstance(reply, messages.Failed) else "it spoke out of turn")

    def fill(self, target: Bytes) -> None:
        rest = target.data
        with _naming_silence():
            while rest:
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL * self._is_plain)):
                    raise ConnectionError("it hung up")
                rest = rest[count:]

    def _take(self, size: int) -> bytes:
        self.fill(data := np.empty(size, np.uint8))
        return data.tobytes()


def _with_tls(sock: socket.socket, certificate: bytes) -> ssl.SSLSocket:
    # The router has checked the certificate's name and authority. A rank's address is seldom on it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    secured = context.wrap_socket(sock)
    if hashlib.sha256(secured.getpeercert(binary_form=True) or b"").digest() != certificate:
        secured.close()
        raise OSError("its certificate is not the one that it showed the router")
    return secured


@contextmanager
def _closed_on_failure(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


@contextmanager
def _naming_silence() -> Iterator[None]:
    try:
        yield
    except (BlockingIOError, TimeoutError) as error:
        raise TimeoutError("no answer in time") from error
