"""A process that runs jobs for the router, and the fork server that makes one in milliseconds.

Jobs and results are pickled, as in multiprocessing. They only cross a socket pair between a process and its own forks.
"""

import copyreg
import gc
import io
import logging
import os
import pickle
import resource
import select
import signal
import socket
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from baton.config.logs import notices
from baton.core.errors import BatonError
from baton_router.errors import Overloaded
from baton_router.preprocessing.budget import Budget, spending

log = logging.getLogger(__name__)

# On a full machine the streams come first, and a job still gets about a sixth of a core.
NICENESS = 8
_FORK, _LOAD = b"+", b"L"

_inherited: dict[int, object] = {}
"""By their addresses in the router."""


class Killed(Exception):
    def __init__(self, grammar_field: str | None) -> None:
        self.grammar_field = grammar_field


class ForkServer:
    """A copy of the router from before it had connections or threads at work, which a fork must not inherit."""

    def __init__(self, inherited: Iterable[object], listener: socket.socket) -> None:
        """Every child has the `inherited` objects, so jobs and results refer to them and never copy them."""
        _inherited.update({id(each): each for each in inherited})
        self.generation = 0
        """A child of an earlier one lacks what has been added since."""
        self._socket, theirs = socket.socketpair()
        gc.freeze()  # or a child's collections would copy every page
        self._pid = _fork(partial(_serve_forks, theirs), [self._socket, listener])
        theirs.close()

    @property
    def has_ended(self) -> bool:
        return bool(select.select([self._socket], [], [], 0)[0])  # it never writes

    def fork(self) -> "Child":
        return Child(self.generation, self._ask(_FORK))

    def add(self, objects: Sequence[object], load: Callable[[], Sequence[object]]) -> None:
        """Later children have these too, as the copies that `load` makes in the fork server. It blocks."""
        with self._ask(_LOAD) as channel:
            _send(channel, [*map(id, objects)], load)
            if problem := pickle.load(channel)[0]:
                raise BatonError(problem)
        _inherited.update({id(each): each for each in objects})
        self.generation += 1

    def _ask(self, what: bytes) -> BinaryIO:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._socket, [what], [theirs.fileno()])
            return ours.makefile("rwb")  # type: ignore[return-value]

    def close(self) -> None:
        """Every child ends too."""
        self._socket.close()
        os.waitpid(self._pid, 0)


class Child:
    def __init__(self, generation: int, channel: BinaryIO) -> None:
        self.generation, self._channel = generation, channel
        self._pid: int | None = pickle.load(channel)[0]

    def run(self, job: Callable[[], Any], budget: Budget) -> tuple[Any, Exception | None]:
        """It blocks. The GIL is free between the frames of a large result."""
        grammar_field = None
        try:
            _send(self._channel, job, budget)
            while True:
                match pickle.load(self._channel):
                    case "grammar", grammar_field:
                        pass
                    case "notice", message:
                        notices.warning("%s", message)
                    case "done", result, error:
                        return result, error
        except (EOFError, OSError, pickle.UnpicklingError):
            self._pid = None
            raise Killed(grammar_field) from None

    def kill(self) -> None:
        if pid := self._pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        """An idle child then exits."""
        self._pid = None
        with suppress(OSError):
            self._channel.close()


def _fork(main: Callable[[], None], unwanted: list[socket.socket]) -> int:
    if pid := os.fork():
        return pid
    try:
        for each in unwanted:
            each.close()
        main()
    except (EOFError, ConnectionError):
        pass  # the router has closed its end
    except Exception:
        log.exception("A preprocessing process failed")
    finally:
        os._exit(0)


def _serve_forks(requests: socket.socket) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the router, which may still need its children while it drains
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(NICENESS)
    try:
        while (message := socket.recv_fds(requests, 1, 1))[1]:
            with socket.socket(fileno=message[1][0]) as connection, suppress(OSError):
                if message[0] == _LOAD:
                    _load(connection)
                else:
                    _fork(partial(_serve_jobs, connection), [requests])
    finally:
        os.killpg(0, signal.SIGKILL)


def _load(connection: socket.socket) -> None:
    channel: Any = connection.makefile("rwb")
    with channel:
        try:
            addresses, load = pickle.load(channel)
            _inherited.update(zip(addresses, load(), strict=True))
        except Exception as error:  # noqa: BLE001 - the other models still need this process
            _send(channel, f"{type(error).__name__}: {error}")
        else:
            gc.freeze()
            _send(channel, "")


def _serve_jobs(connection: socket.socket) -> None:
    channel: Any = connection.makefile("rwb")
    notices.handlers, notices.propagate = [_Forward(channel)], False
    _send(channel, os.getpid())
    while True:
        job, budget = pickle.load(channel)
        try:
            with spending(budget, partial(_send, channel, "grammar")):
                result = job()
            _send(whole := io.BytesIO(), "done", result, None)  # or half of one that cannot be pickled would be sent
            channel.write(whole.getbuffer())
            channel.flush()
        except MemoryError:
            return
        except (BatonError, Overloaded) as error:
            _send(channel, "done", None, error)
        except BaseException:  # noqa: BLE001 - a panic in Rust is no Exception
            _send(channel, "done", None, RuntimeError(traceback.format_exc()))


class _Forward(logging.Handler):
    """Only the router knows what it has logged already."""

    def __init__(self, channel: BinaryIO) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._channel, "notice", record.getMessage())


def _send(channel: BinaryIO, *message: object) -> None:
    pickler = pickle.Pickler(channel, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {type(each): _by_reference for each in [*_inherited.values()]}
    pickler.dump(message)
    channel.flush()


def _by_reference(value: object) -> tuple[Callable[[int], object], tuple[int]]:
    return _look_up, (next(address for address, each in [*_inherited.items()] if each is value),)


def _look_up(address: int) -> object:
    return _inherited[address]
