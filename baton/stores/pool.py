"""Connections that are kept between calls."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=Closable)


class ConnectionPool(Generic[Connection]):
    """Any thread may borrow. A connection that is left by an exception may be in mid-reply, so it is closed."""

    def __init__(
        self, connect: Callable[[], Connection], is_usable: Callable[[Connection], bool] = lambda _: True
    ) -> None:
        self._connect, self._is_usable = connect, is_usable
        self._idle: deque[Connection] = deque()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        connection = self._take()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    def close(self) -> None:
        """Those that nobody has borrowed."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> Connection:
        with suppress(IndexError):
            while not self._is_usable(connection := self._idle.pop()):
                connection.close()
            return connection
        return self._connect()
