"""Gives each job a process. Jobs queue by their cost, so that a cheap one never waits for a costly one."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from baton.text.images import MAX_REQUEST_BYTES
from baton_router.errors import Overloaded, Unavailable
from baton_router.preprocessing.budget import Budget, MustFetch, TooManyPixels
from baton_router.preprocessing.child import Child, ForkServer, Killed

Result = TypeVar("Result")

SMALL_BYTES, MEDIUM_BYTES = 2**16, 2**20
GRAMMAR_SECONDS = 1.0
# Nothing tells a costly grammar from a cheap one but compiling it, so a first try gets only this long.
FIRST_TRY_GRAMMAR_SECONDS = 0.05
COSTLY_AT_ONCE = 2
FETCHING_AT_ONCE = 4
MAX_WAITING = 1024


def budget_for(size: int, max_len: int) -> Budget:
    """Tokenizing takes about a microsecond for each byte, and 700 bytes for each token."""
    return Budget(2 + 3e-6 * size, GRAMMAR_SECONDS, max(768 * 2**20, 1024 * max_len))


class _Queue:
    """Its threads take one job after another by themselves, so a busy event loop does not hold them up."""

    def __init__(self, at_once: int) -> None:
        self._threads, self._length = ThreadPoolExecutor(at_once, "preprocessing"), 0

    async def run(self, work: Callable[[], Result]) -> Result:
        if self._length >= MAX_WAITING:
            raise Overloaded
        self._length += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._length -= 1


@dataclass(eq=False)
class _Attempt:
    """What the event loop and the thread that waits for the child both see."""

    is_fresh: bool
    keep: bool
    child: Child | None = None
    is_wanted: bool = True


class ProcessPool:
    def __init__(self, forks: ForkServer, at_once: int) -> None:
        self._forks, self._most_idle = forks, 2 * at_once
        self._small, self._medium, self._costly = _Queue(at_once), _Queue(at_once), _Queue(COSTLY_AT_ONCE)
        self._fetching = _Queue(FETCHING_AT_ONCE)
        self._idle: list[Child] = []
        self._lock = threading.Lock()
        """Held while a child passes between the idle ones and an attempt, so that a kill hits no other's job."""
        self._attempts: set[_Attempt] = set()
        self._is_closed = False

    async def run(self, job: Callable[[], Result], size: int, max_len: int) -> Result:
        """`size` is the bytes of the request's body. Cancelling it kills the job."""
        try:
            return await self._run_without_fetching(job, size, max_len)
        except MustFetch:
            budget = replace(budget_for(size + MAX_REQUEST_BYTES, max_len), may_fetch=True)
            return await self._last_try(self._fetching, job, budget, keep=False)

    async def _run_without_fetching(self, job: Callable[[], Result], size: int, max_len: int) -> Result:
        budget, is_large = budget_for(size, max_len), size > MEDIUM_BYTES
        if not is_large:
            queue = self._small if size <= SMALL_BYTES else self._medium
            with suppress(Killed, TooManyPixels):
                return await self._attempt(queue, job, replace(budget, grammar_seconds=FIRST_TRY_GRAMMAR_SECONDS))
        # A child that has had a large body would keep its memory. Any other keeps a grammar for the next request.
        return await self._last_try(self._costly, job, budget, keep=not is_large)

    async def _last_try(self, queue: _Queue, job: Callable[[], Result], budget: Budget, *, keep: bool) -> Result:
        try:
            return await self._attempt(queue, job, replace(budget, is_last_try=True), keep=keep)
        except Killed as killed:
            self._require_open()
            raise budget.refusal(killed.grammar_field) from None

    def close(self) -> None:
        """Every job fails, now or later."""
        self._is_closed = True
        for attempt in self._attempts:
            self._kill(attempt)

    async def _attempt(self, queue: _Queue, job: Callable[[], Result], budget: Budget, *, keep: bool = True) -> Result:
        self._require_open()
        # A last try is in a new child, so that only the job itself can be why it dies.
        self._attempts.add(attempt := _Attempt(is_fresh=queue in (self._costly, self._fetching), keep=keep))
        try:
            return await queue.run(partial(self._wait, attempt, job, budget))
        except asyncio.CancelledError:
            self._kill(attempt)
            raise
        finally:
            self._attempts.remove(attempt)

    def _require_open(self) -> None:
        if self._is_closed:
            raise Unavailable("The router is shutting down.")

    def _kill(self, attempt: _Attempt) -> None:
        with self._lock:
            attempt.is_wanted = False
            if attempt.child:
                attempt.child.kill()

    def _wait(self, attempt: _Attempt, job: Callable[[], Result], budget: Budget) -> Result:
        self._require_open()
        with self._lock:
            while self._idle and self._idle[-1].generation < self._forks.generation:
                self._idle.pop().close()
            child = self._idle.pop() if self._idle and not attempt.is_fresh else None
        child, is_sound = child or self._forks.fork(), False
        try:
            attempt.child = child
            if not attempt.is_wanted:
                child.kill()
            (result, error), is_sound = child.run(job, budget), True
        finally:
            self._release(attempt, child, is_sound=is_sound)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _release(self, attempt: _Attempt, child: Child, *, is_sound: bool) -> None:
        with self._lock:
            attempt.child = None
            if not (is_sound and attempt.keep and attempt.is_wanted):
                child.close()
                return
            self._idle.append(child)
            if len(self._idle) > self._most_idle:
                self._idle.pop(0).close()
