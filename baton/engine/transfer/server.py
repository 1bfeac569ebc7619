"""A rank's listening port, with a thread for each caller."""

import logging
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from baton.core.errors import first_line
from baton.engine.transfer import connection
from baton.engine.transfer.connection import Connection
from baton.engine.transfer.links import IDLE_SECONDS
from baton.engine.transfer.messages import Failed, Greeting

log = logging.getLogger(__name__)

_MOST_CALLERS = 1024
_RETRY_SECONDS = 0.1


class Server:
    def __init__(
        self,
        listener: socket.socket,
        key: bytes,
        greeting: Greeting,
        answer: Callable[[Connection, Any], None],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener, self._key, self._greeting, self._answer, self._tls = listener, key, greeting, answer, tls
        self._places, self._closed = threading.Semaphore(_MOST_CALLERS), threading.Event()
        self._callers: set[socket.socket] = set()
        threading.Thread(target=self._accept, name="kv-port", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for sock in [self._listener, *self._callers]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # closing alone would not wake the thread that waits on it
        self._listener.close()

    def _accept(self) -> None:
        while self._places.acquire() and not self._closed.is_set():
            try:
                sock, _ = self._listener.accept()
            except OSError:  # such as too many open files
                self._places.release()
                self._closed.wait(_RETRY_SECONDS)
            else:
                threading.Thread(target=self._serve, args=[sock], name="kv-peer", daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        try:
            sock.settimeout(connection.SILENCE_SECONDS)
            sock = self._tls.wrap_socket(sock, server_side=True) if self._tls else sock
            self._callers.add(sock)
            with closing(Connection(sock)) as caller:
                caller.admit(self._key)
                caller.send(self._greeting)
                while caller.has_input(2 * IDLE_SECONDS):
                    self._take_call(caller)
        except OSError as error:  # the caller recomputes, and says why
            log.debug("A caller of the KV port has gone: %s", first_line(error))
        finally:
            self._callers.discard(sock)
            sock.close()
            self._places.release()

    def _take_call(self, caller: Connection) -> None:
        message = caller.receive()
        try:
            self._answer(caller, message)
        except Exception as error:
            if not isinstance(error, TimeoutError):  # or a frozen caller would be waited for twice
                caller.send(Failed(first_line(error)))
            raise OSError(first_line(error)) from error
