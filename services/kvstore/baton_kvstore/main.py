"""The kvstore's process."""

import asyncio
import hashlib
import logging
import socket
from pathlib import Path

import uvicorn
import uvloop

from baton.core.errors import BatonError
from baton.core.host.machine import free_memory
from baton.core.host.network import join_address, listen
from baton_kvstore.config import KVStoreConfig
from baton_kvstore.disk import Disk
from baton_kvstore.http import create_app
from baton_kvstore.memory import Memory
from baton_kvstore.server import Server

log = logging.getLogger(__name__)


def run(config: KVStoreConfig) -> None:
    if config.bytes_in("memory_size") > (free := free_memory()):
        raise BatonError(f"--memory-size is {config.memory_size}, but only {free // 2**20}MiB is free; give less.")
    address, http_port = join_address(config.host, config.port), config.http_port or config.port + 1
    with listen(config.host, config.port) as listener, listen(config.host, http_port, "--http-port") as http_listener:
        disk = Disk(Path(config.disk_path), config.bytes_in("disk_size")) if config.disk_path else None
        # Its place in the clients' ring. It outlasts a restart, and a StatefulSet's pod keeps it at a new address.
        replica_id = hashlib.sha256(f"{socket.gethostname()} {address}".encode()).digest()
        server = Server(Memory(config.bytes_in("memory_size")), disk, config.secret or "", replica_id)
        metrics = f"http://{join_address(config.host, http_port)}/metrics"
        log.info("Ready on baton://%s with %s of memory; see %s", address, config.memory_size, metrics)
        uvloop.run(_serve(server, listener, http_listener))


async def _serve(server: Server, listener: socket.socket, http_listener: socket.socket) -> None:
    config = uvicorn.Config(create_app(server), log_config=None, access_log=False, timeout_graceful_shutdown=1)
    async with asyncio.TaskGroup() as tasks:
        blocks = tasks.create_task(server.serve(listener))
        await uvicorn.Server(config).serve([http_listener])  # until SIGINT or SIGTERM
        blocks.cancel()
