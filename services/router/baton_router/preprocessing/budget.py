"""Limits that end the process which passes them. They need no Python to run, so they stop native code too."""

import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from baton.core.errors import BatonError, InvalidRequest

# A job may decode this many pixels among the cheap ones. A small file can hold fifty times as many.
CHEAP_PIXELS = 2**22
_SECONDS_PER_PIXEL = 1e-7


@dataclass(frozen=True)
class Budget:
    """Seconds are of CPU, so that a busy machine refuses nothing that an idle one would serve."""

    seconds: float
    grammar_seconds: float
    memory: int
    may_fetch: bool = False
    is_last_try: bool = False

    def refusal(self, grammar_field: str | None) -> InvalidRequest:
        limits = f"{self.grammar_seconds if grammar_field else self.seconds:.0f} s of CPU or {self.memory >> 20} MiB"
        if grammar_field:
            message = f"{grammar_field} is too complex: compiling it takes over {limits}."
            return InvalidRequest(message, grammar_field, "invalid_grammar")
        return InvalidRequest(f"The request is too large: reading it takes over {limits}.", code="request_too_large")


class MustFetch(BatonError):
    """The job has to wait for another server, so it starts again in the queue for such jobs."""


class TooManyPixels(BatonError):
    """The job is costlier than its body's size shows, so it starts again in the queue for such jobs."""


_running: tuple[Budget, Callable[[str | None], None]] | None = None


@contextmanager
def spending(budget: Budget, on_grammar: Callable[[str | None], None]) -> Iterator[None]:
    """`on_grammar` hears which field is being compiled, since a process that is killed cannot say so afterwards."""
    global _running
    _running = budget, on_grammar
    if sys.platform == "linux":  # macOS has no such limit
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        wanted = held + budget.memory
        resource.setrlimit(
            resource.RLIMIT_DATA, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most)
        )
    with _timer(signal.ITIMER_PROF, budget.seconds):
        yield


@contextmanager
def compiling(field: str) -> Iterator[None]:
    """A grammar's cost does not follow its size, and a worker pays it again, so it has a limit of its own."""
    if _running is None:
        yield
        return
    budget, on_grammar = _running
    on_grammar(field)
    with _timer(signal.ITIMER_VIRTUAL, budget.grammar_seconds):
        yield
    on_grammar(None)


def before_fetching() -> None:
    if _running and not _running[0].may_fetch:
        raise MustFetch


def before_decoding(pixels: int) -> None:
    """A costly job's time grows with its pixels."""
    if _running and _running[0].is_last_try:
        signal.setitimer(signal.ITIMER_PROF, signal.getitimer(signal.ITIMER_PROF)[0] + pixels * _SECONDS_PER_PIXEL)
    elif _running and pixels > CHEAP_PIXELS:
        raise TooManyPixels


@contextmanager
def _timer(kind: int, seconds: float) -> Iterator[None]:
    signal.setitimer(kind, seconds)
    try:
        yield
    finally:
        signal.setitimer(kind, 0)
