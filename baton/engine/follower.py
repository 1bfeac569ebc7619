"""The process of any rank but 0, and a host that has only such ranks."""

import json
import logging
import math
import os
import select
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

import torch

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import BatonError
from baton.core.host.network import join_address
from baton.engine.defaults import count_gpus
from baton.engine.executor.parallel_groups import ParallelGroups
from baton.engine.executor.processes import HEARTBEAT_SECONDS, SILENCE_SECONDS, heartbeat, identity
from baton.engine.executor.rank_runner import RankRunner
from baton.engine.executor.rendezvous import local_ranks, open_rendezvous, own_address, start_ranks
from baton.engine.start import load_rank
from baton.engine.transfer.setup import start_transfers
from baton.kernels.device import Gpu, open_device

log = logging.getLogger(__name__)

_BEAT = b"\0"


def run_headless(model: ModelChoice, config: EngineConfig) -> NoReturn:
    """Run this host's ranks until one ends, which they all do when rank 0 has gone."""
    open_checkpoint(model, weights=False).config.check_split(config.split)
    ranks, gpus = local_ranks(config), count_gpus(config)
    checkpoint = open_checkpoint(model, weights=not config.dummy_weights)
    processes = start_ranks(ranks, checkpoint.choice, config, "", gpus)
    log.info("Running the ranks %s for %s", list(ranks), join_address(config.master_addr, config.master_port))
    try:
        _wait_for_a_loss([process.stdout.fileno() for process in processes if process.stdout])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    raise BatonError("the worker has ended: rank 0 or another rank stopped, died or hung.")


def _wait_for_a_loss(pipes: list[int]) -> None:
    """Once the ranks have met, each writes a byte for every heartbeat."""
    heard_at: dict[int, float] = {}
    while time.monotonic() - min(heard_at.values(), default=math.inf) < SILENCE_SECONDS + 2 * HEARTBEAT_SECONDS:
        for pipe in select.select(pipes, [], [], HEARTBEAT_SECONDS)[0]:
            if not (heard := os.read(pipe, 4096)):
                return
            if _BEAT in heard:
                heard_at[pipe] = time.monotonic()


def _follow(order: dict[str, Any]) -> NoReturn:
    rank, own = order["rank"], EngineConfig(**order["config"])
    checkpoint = open_checkpoint(ModelChoice(**order["model"]), weights=False)
    store = open_rendezvous(own, rank, order["file"])
    plan = json.loads(store.get("plan"))
    hosts_own = ("tensor_parallel_size", "pipeline_parallel_size", "nnodes", "node_rank", "master_addr", "threads")
    config = EngineConfig(**plan["config"] | {name: getattr(own, name) for name in hosts_own})
    device = open_device(config.device)
    store.set(f"rank {rank}", identity(checkpoint, config))
    store.get("met")
    parallel = ParallelGroups(
        replace(config.split, rank=rank), store, own_address(config), on_gpu=isinstance(device, Gpu)
    )
    threading.Thread(
        target=_keep_heartbeat, args=(parallel, bool(config.node_rank)), name="heartbeat", daemon=True
    ).start()
    loaded = load_rank(checkpoint, config, device, parallel, moves_kv=plan["moves_kv"])
    runner = cast(RankRunner, loaded.runner)
    if plan["moves_kv"]:
        start_transfers(checkpoint.config, config, loaded.pools, device, parallel)
    while True:
        runner.follow(*parallel.next_order())


def _keep_heartbeat(parallel: ParallelGroups, is_headless: bool) -> None:
    with suppress(RuntimeError, OSError):
        while True:
            if is_headless:
                os.write(1, _BEAT)
            time.sleep(HEARTBEAT_SECONDS)
            heartbeat(parallel)
    os._exit(1)


def _exit_with_parent(file: str) -> None:
    os.read(0, 1)
    if file:  # rank 0 may have been killed before it could
        shutil.rmtree(Path(file).parent, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    order = json.loads(sys.argv[1])
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # they are for rank 0, which needs this one while it drains
        signal.signal(stop_signal, signal.SIG_IGN)
    logging.basicConfig(format=f"rank {order['rank']}: %(message)s")
    threading.Thread(target=_exit_with_parent, args=(order["file"],), name="lifeline", daemon=True).start()
    try:
        _follow(order)
    except BatonError as error:
        log.error("%s", error)
    except Exception as error:
        # The loss of a peer comes as a bare RuntimeError. In that case another thread ends the process meanwhile.
        if not isinstance(error, torch.distributed.DistError):
            time.sleep(2 * HEARTBEAT_SECONDS)
            log.exception("It has failed")
    os._exit(2)


if __name__ == "__main__":
    _main()
