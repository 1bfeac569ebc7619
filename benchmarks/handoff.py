"""How fast blocks of Llama-3.1-8B's size pass from one process's pool to another's, and what an idle worker costs.

python -m benchmarks.handoff [auto] [tcp] [nixl]
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from baton.engine.engine import Engine
from baton.engine.kv_cache.capacity import PIECE_BYTES
from baton.engine.transfer.links import checksum
from benchmarks.stores import BLOCK_BYTES, BLOCKS, raw_socket
from tests.support.engines import make_engine, make_request, run, shape_only_checkpoint, source_of
from tests.support.fleet import serve
from tests.support.tiny import random_tokens

ROUNDS, IDLE_SECONDS = 15, 20
TOTAL = BLOCKS * BLOCK_BYTES
PROMPT = random_tokens(16 * BLOCKS + 1, seed=0)
# 8B's KV, with next to no weights.
SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 512}


def start(transfer: str) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = shape_only_checkpoint(Path(folder), **SHAPE, max_position_embeddings=8192)
        settings = {"dtype": "bfloat16", "load_format": "dummy", "num_gpu_blocks_override": BLOCKS + 2}
        return make_engine(checkpoint, transfer=transfer, **settings)


def be_the_source(transfer: str, pipe: Connection) -> None:
    run(engine := start(transfer), make_request(PROMPT, max_tokens=1))
    pipe.send(source_of(engine))
    pipe.poll(None)


def rate(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return TOTAL / (time.perf_counter() - started) / 1e9


def measure(transfer: str, receive: Callable[[], None]) -> str:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=be_the_source, args=(transfer, theirs), daemon=True).start()
    engine, (origin, target) = start(transfer), np.ones((2, TOTAL), np.uint8)
    source = ours.recv()

    def pull() -> None:
        run(engine, replace(make_request(PROMPT, source=source), load_only=True))
        assert engine.stats().prompt_tokens_loaded == 16 * BLOCKS

    def copy() -> None:
        for at in range(0, TOTAL, PIECE_BYTES):
            target[at : at + PIECE_BYTES] = origin[at : at + PIECE_BYTES]
            checksum(target[at : at + PIECE_BYTES])

    rounds = []
    for _ in range(1 + ROUNDS):
        engine.reset()
        rounds.append((rate(pull), rate(receive), rate(copy)))
    ours.close()
    rates = [f"{median(each):.2f}" for each in zip(*rounds[1:], strict=True)]
    shares = [f"{median(each[0] / each[other] for each in rounds[1:]):.0%}" for other in (1, 2)]
    return f"| `{transfer}` | {' | '.join([*rates, *shares])} | {idle_share(transfer):.1%} |"


def idle_share(transfer: str) -> float:
    """Of a core, for the busier worker of a fleet that has just handed off."""
    with serve("--kv-transfer", transfer) as fleet:
        fleet.complete(list(range(100, 200)), max_tokens=2, ignore_eos=True)
        assert fleet.total("prompt_tokens_loaded", "decode") == 96
        workers = [psutil.Process(worker["pid"]) for worker in fleet.workers().values()]
        time.sleep(1)
        for each in workers:
            each.cpu_percent()
        time.sleep(IDLE_SECONDS)
        return max(each.cpu_percent() for each in workers) / 100


if __name__ == "__main__":
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    print("| `--kv-transfer` | Pull | Raw socket | Copy and checksum | Of the socket | Of the copy | Idle worker |")
    print("|---" * 7 + "|")
    with raw_socket() as raw:  # first, since its fork would break up the pools' huge pages
        for name in sys.argv[1:] or ("tcp", "auto", "nixl"):
            print(measure(name, raw), flush=True)
