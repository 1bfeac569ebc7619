"""The local fleet that `baton bench tune` measures."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from baton.core.errors import BatonError
from baton.core.network import LOOPBACK, join_address, reserve_port
from baton_bench.config import ServerConfig
from baton_cli.client import Client
from baton_cli.supervisor import Supervisor


class TrialFleet:
    """One `baton serve` at a time. Like any supervised service, it ends with this process, even after SIGKILL."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._supervisor = Supervisor()

    def restart(self, settings: Mapping[str, Any], while_waiting: Callable[[], None]) -> ServerConfig:
        self.stop()
        port = reserve_port()
        url, key = f"http://{join_address(LOOPBACK, port)}", secrets.token_hex()
        client = Client(url, key, use_proxy=False)

        def is_ready() -> bool:
            while_waiting()
            try:
                return sum(bool(worker["ready"]) for worker in client.get("/fleet")["workers"]) == self._workers
            except BatonError:
                return False

        self._supervisor.start("the fleet", "serve", {**settings, "port": port, "api_key": key}, {})
        self._supervisor.wait_until(is_ready)
        return ServerConfig(url=url, api_key=key)

    def stop(self) -> None:
        self._supervisor.stop()
        self._supervisor = Supervisor()
