"""What the router itself costs: relaying tokens, placing a prompt, pauses of its loop, and overload.

python -m benchmarks.router_cost [relay] [placement] [pauses] [overload]
python -m benchmarks.router_cost compare CHECKOUT    # relaying: another commit's router, this one, and this with traces
"""

import asyncio
import gc
import json
import multiprocessing
import random
import statistics
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import uvloop

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton_router.placement.index import BlockIndex, Popularity
from baton_router.placement.policy import place
from baton_router.placement.snapshot import Demand, Policy, Worker
from tests.support.collector import grpc_collector
from tests.support.fleet import BATON, Router, eventually, start_router
from tests.support.scripted import ScriptedWorker, scripted_workers


@contextmanager
def fleet(count: int, command: list[str] = BATON, **options: object) -> Iterator[tuple[Router, list[ScriptedWorker]]]:
    """A real router with the default model's tokenizer, and workers that only emit tokens."""
    checkpoint = open_checkpoint(ModelChoice.model, weights=False)
    with (
        scripted_workers(checkpoint, count, **options) as workers,
        start_router(checkpoint.folder, *(worker.address for worker in workers), command=command) as router,
    ):
        eventually(lambda: router.log.count("joined") == count)
        yield router, workers


async def call(port: int, path: str, body: object = None) -> tuple[int, float, int]:
    """The status, the seconds until it came, and the number of events. A client this bare leaves the cores free."""
    data = b"" if body is None else json.dumps(body).encode()
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\n\r\n".encode() + data)
    status, waited = int((await reader.readline()).split()[1]), time.perf_counter() - start
    events = (await reader.read()).count(b"data: {")
    writer.close()
    return status, waited, events


def relay() -> None:
    streams, tokens = 1000, 200
    body = {"prompt": [5] * 32, "max_tokens": tokens, "stream": True}

    async def run() -> list[tuple[int, float, int]]:
        return await asyncio.gather(*(call(router.port, "/v1/completions", body) for _ in range(streams)))

    with fleet(8, max_num_seqs=128, step_pause=0.05) as (router, _):
        process = psutil.Process(router.popen.pid)
        before, start = sum(process.cpu_times()[:2]), time.perf_counter()
        assert sum(events for _, _, events in uvloop.run(run())) == streams * tokens
        cost, rate = (
            (sum(process.cpu_times()[:2]) - before) / streams / tokens,
            streams * tokens / (time.perf_counter() - start),
        )
    print(f"relay: {1e6 * cost:.1f} µs of CPU a token, over {streams} streams at {rate:.0f} tokens/s")


def compare(checkout: Path, streams: int = 128, tokens: int = 200, rounds: int = 5) -> None:
    """All at the same time, so that the machine's changes of speed fall on all alike."""

    def cpu_seconds() -> list[float]:
        return [sum(psutil.Process(router.popen.pid).cpu_times()[:2]) for router in routers]

    async def cost_of_a_request(max_tokens: int) -> list[float]:
        body, before = {"prompt": [5] * 32, "max_tokens": max_tokens, "stream": True}, cpu_seconds()
        calls = await asyncio.gather(*(call(router.port, "/v1/completions", body) for router in routers * streams))
        assert {events for _, _, events in calls} == {max_tokens}
        return [(end - start) / streams for start, end in zip(before, cpu_seconds(), strict=True)]

    folders = [checkout, checkout / "cli", *checkout.glob("services/*"), *checkout.glob("tools/*")]
    with ExitStack() as stack:
        variables = {
            checkout.name: [f"PYTHONPATH={':'.join(map(str, folders))}"],
            "this one": [],
            "with traces": [f"BATON_OTLP_TRACES_ENDPOINT={stack.enter_context(grpc_collector()).address}"],
        }
        fleets = (
            fleet(2, ["env", *each, *BATON], max_num_seqs=streams, step_pause=0.02) for each in variables.values()
        )
        routers = [stack.enter_context(each)[0] for each in fleets]
        costs = [uvloop.run(cost_of_a_request(length)) for length in (5, *(1, tokens + 1) * rounds)][1:]
    for name, own in zip(variables, zip(*costs, strict=True), strict=True):
        short, long = own[::2], own[1::2]
        further = sorted(1e6 * (b - a) / tokens for a, b in zip(short, long, strict=True))
        print(
            f"{name}: {1000 * statistics.mean(short):.2f} ms of CPU for a request of one token, and "
            f"{statistics.median(further):.1f} µs for each further one ({further[0]:.1f} to {further[-1]:.1f})"
        )


def placement() -> None:
    rng, size, blocks = random.Random(0), 30_000, 2000

    def fresh(count: int) -> list[int]:
        return [rng.getrandbits(60) for _ in range(count)]

    tracemalloc.start()
    index, keys, worst = BlockIndex(), fresh(size), 0.0
    for _ in range(3 * size // 100):  # a full cache that turns over three times
        keys += fresh(100)
        index.update(keys[-100:] if len(index) else keys[100:], keys[:100])
        del keys[:100]
        worst = max(worst, (tracemalloc.get_traced_memory()[0] - sys.getsizeof(keys)) / len(index))
    tracemalloc.stop()
    print(f"index: at most {worst:.0f} bytes a block")

    state = {"namespace": "n", "max_len": 10**5, "max_num_seqs": 256, "free_blocks": 9999, "seconds_per_token": 1e-4}
    workers = [Worker(address=str(i), role=("prefill", "decode")[i % 2], load=i % 9, **state) for i in range(500)]
    prompts = {
        "held by 10 workers": [fresh(blocks) for _ in range(50)],
        "half held by all": [fresh(blocks) for _ in range(10)],
    }
    for number, worker in enumerate(workers):
        worker.blocks.update(prompts["held by 10 workers"][number % 50])
        for prompt in prompts["half held by all"]:
            worker.blocks.update(prompt[: blocks // 2])
        worker.blocks.update(fresh(size - len(worker.blocks)))
    for name, group in prompts.items():
        times = []
        for prompt in group:
            popularity = Popularity()
            popularity.count([0], now=0)
            start = time.perf_counter()
            common = popularity.count(prompt, now=1)
            demand = Demand(keys=prompt, length=32_001, total_len=33_000, is_first_leg=True, common_blocks=common)
            place(workers, demand, Policy(), rng)
            times.append(1000 * (time.perf_counter() - start))
        print(f"placement of 32,000 tokens among 500 workers, {name}: median {statistics.median(times):.2f} ms")


# The router, with a task that logs each time that its event loop was held.
WATCHED_ROUTER = """
import asyncio, time
from baton_cli.main import main
from baton_router.serving.dispatcher import Dispatcher

async def watch():
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        if (held := time.perf_counter() - start) > 0.003:
            print("held", held, flush=True)

run = Dispatcher.run
async def run_and_watch(self):
    await asyncio.gather(run(self), watch())

Dispatcher.run = run_and_watch
main()
"""


def pauses() -> None:
    async def longest_wait(name: str, event: Awaitable[object]) -> None:
        start = len(router.log)
        await event
        held = [float(line.split()[1]) for line in router.log[start:].splitlines() if line.startswith("held")]
        print(f"longest pause of the event loop, {name}: {1000 * max(held, default=0.003):.0f} ms")

    async def run() -> None:
        words = " ".join(random.choices(["the", "of", "baton", "relay", "track", "river"], k=32_000))
        prompts = (call(router.port, "/v1/completions", {"prompt": words, "max_tokens": 1}) for _ in range(4))
        await longest_wait("tokenizing four prompts of 32,000 words", asyncio.gather(*prompts))

        workers[0].service._cached.update(random.getrandbits(60) for _ in range(30_000))
        workers[0].call(workers[0].service._streams.copy().pop().send_snapshot, workers[0].service._cached)
        await longest_wait("a snapshot of 30,000 blocks", asyncio.sleep(1))

        body = {"prompt": [5] * 4000, "max_tokens": 30, "stream": True}
        streams = asyncio.gather(*(call(router.port, "/v1/completions", body) for _ in range(512)))
        while sum(len(worker.requests) for worker in workers) < 512:
            await asyncio.sleep(0.05)
        held = len(workers[0].requests)
        workers[0].call(workers[0].crash)
        await longest_wait(f"losing that worker with {held} streams", asyncio.sleep(2))
        await streams

    with fleet(2, [sys.executable, "-c", WATCHED_ROUTER], max_num_seqs=512, step_pause=0.2) as (router, workers):
        uvloop.run(run())


def flood(port: int, pid: int, rate: float, tokens: int) -> tuple[list[tuple[int, float, int]], list[int]]:
    """A minute of requests at a fixed rate, and the router's memory every ten seconds."""
    body = {"prompt": "the relay team passed the baton " * 100, "max_tokens": tokens, "stream": True}
    memory = []

    async def run() -> list[tuple[int, float, int]]:
        calls, start = [], time.perf_counter()
        for number in range(int(60 * rate)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            calls.append(asyncio.create_task(call(port, "/v1/completions", body)))
            if number % int(10 * rate) == 0:
                memory.append(psutil.Process(pid).memory_info().rss >> 20)
        return await asyncio.gather(*calls)

    gc.disable()  # or the client's own pauses would be taken for the router's
    return uvloop.run(run()), memory


def overload() -> None:
    for tokens in (100, 25):
        overload_with_answers_of(tokens)


def overload_with_answers_of(tokens: int) -> None:
    max_num_seqs, step = 16, 0.02
    capacity = 2 * max_num_seqs / (tokens * step)
    with (
        fleet(2, max_num_seqs=max_num_seqs, step_pause=step) as (router, _),
        multiprocessing.get_context("spawn").Pool(1) as client,
    ):
        results, memory = client.apply(flood, (router.port, router.popen.pid, 10 * capacity, tokens))
    refused = sorted(waited for status, waited, _ in results if status == 429)
    whole = sum(status == 200 and events == tokens for status, _, events in results)
    others, p99 = len(results) - whole - len(refused), refused[len(refused) * 99 // 100]
    print(f"overload at {10 * capacity:.0f} requests/s: {whole} finished, {len(refused)} got 429, {others} neither")
    print(f"429 in {1000 * p99:.0f} ms at p99, {1000 * refused[-1]:.0f} at worst; router MiB every 10 s: {memory}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["compare"]:
        compare(Path(sys.argv[2]).absolute())
    for part in (relay, placement, pauses, overload):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
