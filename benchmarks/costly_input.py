"""What costly requests do to a plain stream and to /health, on the default model with a context of 131,072 tokens.

python -m benchmarks.costly_input [--cgroup FOLDER] [--rounds N] [NAME ...]

The router and its forks run in the cgroup, which you have made with a memory limit of 2 GiB.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from baton.config.engine import ModelChoice
from tests.support.fleet import BATON, WORKER_SECRET, Process, start_router

AT_A_TIME, SECONDS, HEALTH_PERIOD = 6, 6.0, 0.05
LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 131072}']


def post(body: object) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    return b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)


def costly_inputs() -> dict[str, bytes]:
    ambiguous = {"guided_grammar": "start: e\ne: e e | /[a-z ]/", "n": 4, "min_tokens": 100, "max_tokens": 200}
    sentence = "The quick brown fox jumps over the lazy dog, and nobody asks why. "
    return {
        "multipleOf": post({"prompt": "Hi", "guided_json": {"multipleOf": 2147483648}}),
        "ambiguous": post({"prompt": "Hi"} | ambiguous),
        "long-prompt": post({"prompt": sentence * (10**7 // len(sentence))}),
        "many-arrays": post({"prompt": [[1]] * 4_000_000}),
        "long-header": b"GET /health HTTP/1.1\r\nX: %b\r\n\r\n" % (b"a" * 40_000_000),
        # Nothing but compiling it shows what this one costs, so each uses its whole budget.
        "hidden-multipleOf": post({"prompt": "Hi", "guided_grammar": 'start: %json {"multipleOf": 2147483648}'}),
    }


@dataclass
class Figures:
    shares: list[float] = field(default_factory=list)
    health: list[float] = field(default_factory=list)
    answers: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)

    def __str__(self) -> str:
        return (
            f"the stream keeps {statistics.median(self.shares):.0%} ({min(self.shares):.0%} at worst), "
            f"/health takes up to {1000 * max(self.health):.0f} ms, an answer up to {max(self.answers):.2f} s; "
            f"statuses {dict(self.statuses)}"
        )


async def exchange(port: int, request: bytes) -> tuple[int, float]:
    """The status, and the seconds from the first byte sent until it came."""
    started, loop = time.perf_counter(), asyncio.get_running_loop()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        await writer.drain()  # as most clients do, it sends everything before it reads
        return int((await reader.readline()).split()[1]), time.perf_counter() - started
    finally:
        loop.call_soon(writer.close)


async def stream_speed(port: int) -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(post({"prompt": "Once upon a time", "max_tokens": 5000, "ignore_eos": True, "stream": True}))
    await reader.readuntil(b"data: ")
    tokens = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(SECONDS):
            while await reader.readuntil(b"data: "):
                tokens += 1
    writer.close()
    return tokens / SECONDS


async def one_round(port: int, request: bytes, period: float, figures: Figures) -> None:
    alone, stream = await stream_speed(port), asyncio.create_task(stream_speed(port))

    async def watch_health() -> None:
        while not stream.done():
            figures.health.append((await exchange(port, b"GET /health HTTP/1.1\r\n\r\n"))[1])
            await asyncio.sleep(HEALTH_PERIOD)

    async def send_waves() -> None:
        while not stream.done():
            *answers, _ = await asyncio.gather(
                *(exchange(port, request) for _ in range(AT_A_TIME)), asyncio.sleep(period)
            )
            figures.statuses.update(status for status, _ in answers)
            figures.answers += [seconds for _, seconds in answers]

    await asyncio.gather(watch_health(), send_waves())
    figures.shares.append(await stream / alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cgroup", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--period", type=float, default=0, help="the least seconds from one wave of six to the next")
    args, inputs = parser.parse_args(), costly_inputs()
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', f"{args.cgroup}/cgroup.procs"] if args.cgroup else []
    with (
        Process("decode", ModelChoice.model, *LONG_CONTEXT, env={"BATON_WORKER_SECRET": WORKER_SECRET}) as worker,
        start_router(ModelChoice.model, worker.address, flags=LONG_CONTEXT, command=[*join, *BATON]) as router,
    ):
        router.wait_for_log("joined")
        for name in args.names or inputs:
            figures = Figures()
            for _ in range(args.rounds):
                uvloop.run(one_round(router.port, inputs[name], args.period, figures))
                router.wait_until_idle()
            print(f"{name}: {figures}", flush=True)
    for name in ("memory.peak", "memory.max_usage_in_bytes") if args.cgroup else ():
        if (args.cgroup / name).exists():
            print(f"The router's memory peaked at {int((args.cgroup / name).read_text()) >> 20} MiB")


if __name__ == "__main__":
    main()
