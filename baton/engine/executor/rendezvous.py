"""How ranks are started, and how they find each other."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta

from torch import distributed

from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import BatonError, first_line
from baton.core.host.network import LOOPBACK, join_address, listen

# Another host may still be downloading the model.
PATIENCE = timedelta(minutes=30)
# Or the loss of rank 0 is logged with a stack trace from C++.
_QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR"}


def local_ranks(config: EngineConfig) -> range:
    return range(config.node_rank * config.ranks_per_host, (config.node_rank + 1) * config.ranks_per_host)


def start_ranks(
    ranks: Iterable[int], model: ModelChoice, config: EngineConfig, file: str, gpus: int
) -> list["subprocess.Popen[bytes]"]:
    """Each ends when its standard input closes, which it does however this process ends."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    names, processes = visible.split(",")[: config.ranks_per_host], []
    for rank in ranks:
        # Its own GPU comes first. The others stay visible, or NCCL could not reach them directly.
        own = rank % config.ranks_per_host
        environment = (
            _QUIET | os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(names[own:] + names[:own]) if gpus else ""}
        )
        order = json.dumps({"rank": rank, "model": asdict(model), "config": asdict(config), "file": file})
        command = [sys.executable, "-P", "-m", "baton.engine.follower", order]
        output = subprocess.PIPE if config.node_rank else None  # for a headless host to hear their heartbeat
        processes.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, env=environment, process_group=0)
        )
    return processes


def open_rendezvous(config: EngineConfig, rank: int, file: str) -> distributed.Store:
    """On one host, a file. Torch's own TCP store would listen on every interface, so across hosts it gets a socket."""
    if config.nnodes == 1:
        return distributed.FileStore(file, -1)
    host, port = config.master_addr, config.master_port
    if rank == 0:
        descriptor = listen(host, port, "--master-port").detach()
        return distributed.TCPStore(
            host, port, None, True, PATIENCE, wait_for_workers=False, master_listen_fd=descriptor
        )
    _wait_for_listener(host, port)
    return distributed.TCPStore(host, port, timeout=PATIENCE)


def own_address(config: EngineConfig) -> str:
    """The one by which this host reaches rank 0."""
    if config.nnodes == 1:
        return LOOPBACK
    family, _, _, _, address = socket.getaddrinfo(config.master_addr, config.master_port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as unused:
        unused.connect(address)  # this only chooses a route
        return str(unused.getsockname()[0])


def _wait_for_listener(host: str, port: int) -> None:
    """Torch would fill the log with a stack trace for each try."""
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while True:
        try:
            return socket.create_connection((host, port), timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise BatonError(f"rank 0 is not at {join_address(host, port)}: {first_line(error)}") from error
            time.sleep(0.2)
