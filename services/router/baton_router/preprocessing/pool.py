"""Gives each job a process. Jobs queue by their cost, so that a cheap one never waits for a costly one."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from baton_router.errors import Overloaded, Unavailable
from baton_router.preprocessing.budget import Budget
from baton_router.preprocessing.child import Child, ForkServer, Killed

Result = TypeVar("Result")

SMALL_BYTES, MEDIUM_BYTES = 2**16, 2**20
GRAMMAR_SECONDS = 1.0
# Nothing tells a costly grammar from a cheap one but compiling it, so a first try gets only this long.
FIRST_TRY_GRAMMAR_SECONDS = 0.05
COSTLY_AT_ONCE = 2
MAX_WAITING = 1024


def budget_for(size: int, max_len: int) -> Budget:
    """Tokenizing takes about a microsecond for each byte, and 700 bytes for each token."""
    return Budget(2 + 3e-6 * size, GRAMMAR_SECONDS, max(768 * 2**20, 1024 * max_len))


class _Queue:
    def __init__(self, at_once: int) -> None:
        self._places, self._length = asyncio.Semaphore(at_once), 0

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        if self._length >= MAX_WAITING:
            raise Overloaded
        self._length += 1
        try:
            async with self._places:
                yield
        finally:
            self._length -= 1


@dataclass(eq=False)
class _Attempt:
    """What the event loop and the thread that waits for the child both see."""

    child: Child | None
    is_wanted: bool = True

    def kill(self) -> None:
        self.is_wanted = False
        if self.child:
            self.child.kill()


class ProcessPool:
    def __init__(self, forks: ForkServer, at_once: int) -> None:
        self._forks, self._most_idle = forks, 2 * at_once
        self._small, self._medium, self._costly = _Queue(at_once), _Queue(at_once), _Queue(COSTLY_AT_ONCE)
        self._threads = ThreadPoolExecutor(2 * at_once + COSTLY_AT_ONCE, "preprocessing")
        self._idle: deque[Child] = deque()
        self._attempts: set[_Attempt] = set()
        self._is_closed = False

    async def run(self, job: Callable[[], Result], size: int, max_len: int) -> Result:
        """`size` is the bytes of the request's body. Cancelling it kills the job."""
        budget, is_large = budget_for(size, max_len), size > MEDIUM_BYTES
        if not is_large:
            queue = self._small if size <= SMALL_BYTES else self._medium
            with suppress(Killed):
                return await self._attempt(queue, job, replace(budget, grammar_seconds=FIRST_TRY_GRAMMAR_SECONDS))
        try:
            # A child that has had a large body would keep its memory. Any other keeps a grammar for the next request.
            return await self._attempt(self._costly, job, budget, keep=not is_large)
        except Killed as killed:
            self._require_open()
            raise budget.refusal(killed.grammar_field) from None

    def close(self) -> None:
        """Every job fails, now or later."""
        self._is_closed = True
        for attempt in self._attempts:
            attempt.kill()

    async def _attempt(self, queue: _Queue, job: Callable[[], Result], budget: Budget, *, keep: bool = True) -> Result:
        async with queue.place():
            self._require_open()
            # A last try is in a new child, so that only the job itself can be why it dies.
            attempt = _Attempt(self._idle.pop() if self._idle and queue is not self._costly else None)
            self._attempts.add(attempt)
            try:
                loop = asyncio.get_running_loop()
                child, result, error = await loop.run_in_executor(self._threads, self._wait, attempt, job, budget)
            except asyncio.CancelledError:
                attempt.kill()
                raise
            finally:
                self._attempts.remove(attempt)
        self._release(child, keep=keep)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _require_open(self) -> None:
        if self._is_closed:
            raise Unavailable("The router is shutting down.")

    def _wait(self, attempt: _Attempt, job: Callable[[], Any], budget: Budget) -> tuple[Child, Any, Exception | None]:
        attempt.child = child = attempt.child or self._forks.fork()
        if not attempt.is_wanted:
            child.kill()
        try:
            return child, *child.run(job, budget)
        except BaseException:
            child.close()
            raise

    def _release(self, child: Child, *, keep: bool) -> None:
        if not keep:
            child.close()
            return
        self._idle.append(child)
        if len(self._idle) > self._most_idle:
            self._idle.popleft().close()
