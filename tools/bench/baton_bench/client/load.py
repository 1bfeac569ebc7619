"""Sends a workload. Each request leaves when it is due, or under --max-concurrency when its turn comes after that."""

import asyncio
import resource
import secrets
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import uvloop
from tqdm import tqdm

from baton_bench.client.server import Server
from baton_bench.client.stream import Reply
from baton_bench.prompts import Prompts
from baton_bench.workload import Workload

INTERRUPTED = "cut off when the run was stopped"
_BODIES_AHEAD = 256
_PULSE_SECONDS = 0.05


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    """One for each request that was sent."""
    stalls: list[float]
    """How late each tick of a timer was. Tokens are read as late as that."""
    interrupted: bool
    """By Ctrl-C or SIGTERM."""
    timed_out: bool


def drive(server: Server, workload: Workload, time_limit: float | None = None) -> Run:
    with suppress(ValueError, OSError):  # a socket for each request in flight
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return uvloop.run(_Driver(server, workload).run(time_limit))


def bodies(server: Server, workload: Workload) -> Iterator[bytes]:
    if "cache_salt" in server.fields:
        server = replace(server, fields=server.fields | {"cache_salt": secrets.token_hex(8)})
    prompts, ids, words = Prompts(workload.prefix_block), [*server.lexicon.ids_by_word.values()], server.lexicon.words
    for item in workload.items:
        prompt = prompts.ids(item, ids) if server.takes_ids and item.text is None else prompts.text(item, words)
        yield server.body(prompt, item.output_tokens)


class _Driver:
    def __init__(self, server: Server, workload: Workload) -> None:
        self._server, self._workload = server, workload
        # A whole trace's bodies may take gigabytes, so they are made in the pauses, a little ahead.
        self._unmade = bodies(server, workload)
        self._ahead = deque(islice(self._unmade, _BODIES_AHEAD))
        self._replies: list[Reply] = []
        self._stalls: list[float] = []
        self._start = 0.0

    async def run(self, time_limit: float | None) -> Run:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        for number in handlers:
            loop.add_signal_handler(number, stop.set)
        tasks = sending, _ = asyncio.create_task(self._send_all()), asyncio.create_task(self._watch(stop))
        try:
            done, _pending = await asyncio.wait(tasks, timeout=time_limit, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            with suppress(asyncio.CancelledError):
                await sending
        finally:
            for number, handler in handlers.items():
                loop.remove_signal_handler(number)
                signal.signal(number, handler)
        for reply in self._replies:
            if reply.ended is None:
                reply.fail(INTERRUPTED, self._now())
        return Run(self._replies, self._stalls, interrupted=stop.is_set(), timed_out=not done)

    def _now(self) -> float:
        return time.perf_counter() - self._start

    async def _send_all(self) -> None:
        items = self._workload.items
        # When each free place became free. A request is timed from then, so the client's own delay still counts.
        places: asyncio.Queue[float] = asyncio.Queue()
        for _ in items[: self._server.config.max_concurrency]:
            places.put_nowait(0.0)

        async def send(body: bytes, reply: Reply) -> None:
            reply.late = self._now() - reply.item.arrival
            await self._server.send(session, body, reply, self._now)
            places.put_nowait(self._now())
            bar.update()

        with tqdm(total=len(items), unit="request", disable=None, leave=False) as bar:
            async with self._server.session() as session, asyncio.TaskGroup() as group:
                self._start = time.perf_counter()
                for item in items:
                    await self._prepare_until(item.arrival)
                    body = self._ahead.popleft() if self._ahead else next(self._unmade)
                    turn = max(item.arrival, await places.get())
                    self._replies.append(reply := Reply(replace(item, arrival=turn)))
                    group.create_task(send(body, reply))

    async def _prepare_until(self, due: float) -> None:
        await asyncio.sleep(0)
        while (wait := due - self._now()) > 0:
            body = next(self._unmade, None) if len(self._ahead) < _BODIES_AHEAD else None
            if body:
                self._ahead.append(body)
            await asyncio.sleep(0 if body else max(wait, 0.001))  # the loop's timers count whole milliseconds

    async def _watch(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            before = time.perf_counter()
            await asyncio.sleep(_PULSE_SECONDS)
            self._stalls.append(max(0.0, time.perf_counter() - before - _PULSE_SECONDS))
