"""The local fleet that `baton bench tune` measures."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK, join_address, reserve_port
from baton_bench.config import ServerConfig
from baton_cli.client import Client
from baton_cli.config import FleetConfig
from baton_cli.sharing import usable_gpus
from baton_cli.supervisor import Supervisor


class TrialFleet:
    """One `baton serve` at a time. Like any supervised service, it ends with this process, even after SIGKILL."""

    def __init__(self, config: FleetConfig) -> None:
        self.prefill, self.decode = config.prefill, config.decode
        self._config, self._workers = config, config.prefill + config.decode
        self._supervisor = Supervisor()

    def has_gpus(self, device: str) -> bool:
        return bool(usable_gpus(device))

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

        settings = {**settings, **asdict(self._config), "port": port, "api_key": key}
        self._supervisor.start("the fleet", "serve", settings, {})
        self._supervisor.wait_until(is_ready)
        return ServerConfig(url=url, api_key=key)

    def stop(self) -> None:
        self._supervisor.stop()
        self._supervisor = Supervisor()
