"""Runs the races of docs/performance.md on OpenAI-compatible servers that are already up, and prints their table.

python -m benchmarks.race "Baton=http://127.0.0.1:8000" "llama.cpp=http://127.0.0.1:8081" --tokenizer MODEL
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import uvloop

from baton.config.engine import ModelChoice
from baton_bench.client.load import drive
from baton_bench.client.probe import discover
from baton_bench.client.server import Server
from baton_bench.client.stream import Reply
from baton_bench.config import ServerConfig
from baton_bench.workload import Item, Workload

# Threads spin for a while after a server's last step, on the cores that the next one needs.
PAUSE_SECONDS = 3


def output_rate(replies: list[Reply]) -> float:
    return sum(reply.item.output_tokens for reply in replies) / max(reply.ended or 0 for reply in replies)


def prompt_rate(replies: list[Reply]) -> float:
    return replies[0].item.prompt_tokens / (replies[0].outcome(None).first_token or 0)


def longest_pause(replies: list[Reply]) -> float:
    """In milliseconds, of the median stream."""
    streams = [reply.times for reply in replies if reply.item.output_tokens > 1]
    return 1000 * median(max(after - before for before, after in pairwise(times)) for times in streams)


@dataclass(frozen=True)
class Race:
    items: tuple[Item, ...]
    figure: Callable[[list[Reply]], float] = output_rate


RACES = {
    "single": Race((Item(0, 32, 128),)),
    "batch8": Race((Item(0, 32, 128),) * 8),
    "batch32": Race((Item(0, 128, 64),) * 32),
    "prefill": Race((Item(0, 2048, 1),), prompt_rate),
    "long": Race((Item(0, 2560, 128),) * 4),
    "stall": Race((*(Item(0, 32, 256),) * 4, Item(1, 1024, 1), Item(2, 1024, 1)), longest_pause),
}


def run(server: Server, race: Race) -> float:
    """Its prompts are new each time, so no cache helps."""
    replies = drive(server, Workload(race.items)).replies
    for reply in replies:
        if reply.error or reply.usage.get("completion_tokens") != reply.item.output_tokens:
            raise SystemExit(f"{server.url}: {reply.error or 'an answer was not as long as it was asked to be'}")
    return race.figure(replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--tokenizer", default=ModelChoice.model, help="the hub name or the folder of the model")
    parser.add_argument("--races", nargs="+", choices=RACES, default=[*RACES])
    parser.add_argument("--rounds", type=int, default=3, help="the table has their medians")
    args = parser.parse_args()

    servers = {}
    for name, _, url in (each.rpartition("=") for each in args.servers):
        servers[name or url] = uvloop.run(discover(ServerConfig(url=url, tokenizer=args.tokenizer), has_text=False))
        run(servers[name or url], Race((Item(0, 64, 8),) * 2))  # to warm it up
    print("| Race |", " | ".join(servers), "|\n|" + "---|" * (1 + len(servers)))
    for name in args.races:
        figures: list[list[float]] = [[] for _ in servers]
        for _ in range(args.rounds):
            for own, server in zip(figures, servers.values(), strict=True):
                time.sleep(PAUSE_SECONDS)
                own.append(run(server, RACES[name]))
        print(
            f"| `{name}` |",
            " | ".join(f"{median(own):,.{int(median(own) < 100)}f}" for own in figures),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
