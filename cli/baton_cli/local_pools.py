"""One model's workers in `baton serve`, by first role. With --autoscale, their numbers follow what the router wants."""

import itertools
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK, join_address, reserve_port
from baton.worker.config import WorkerConfig
from baton_cli.client import Client
from baton_cli.sharing import Share
from baton_cli.supervisor import Supervisor
from baton_router.scaling.config import ROLES

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


@dataclass(frozen=True)
class _Worker:
    role: str
    port: int


class LocalPools:
    def __init__(
        self,
        supervisor: Supervisor,
        common: Mapping[str, object],
        config: WorkerConfig,
        shares: list[Share],
        listing: Path | None,
        model: str,
        prefix: str,
    ) -> None:
        """The router reads the workers' addresses from the file `listing`. Without one, the pools are fixed.

        The workers' names begin with `prefix`.
        """
        self._supervisor, self._common, self._config, self._shares = supervisor, common, config, shares
        self._listing, self._model, self._prefix = listing, model, prefix
        self._workers: dict[str, _Worker] = {}
        self._tenants: dict[int, str] = {}
        """Who last had each share of the machine."""
        self._numbers = {role: itertools.count() for role in ROLES}
        self._polled_at = 0.0

    @property
    def source(self) -> str:
        """For the router's --workers."""
        return f"file:{self._listing}" if self._listing else ",".join(self._addresses())

    def follow(self, client: Client) -> None:
        if not self._listing or time.monotonic() < self._polled_at + _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        with suppress(BatonError):  # the router is restarting
            fleet = client.get("/fleet")
            if wanted := next(each["wanted"] for each in fleet["models"] if each["name"] == self._model):
                self._shrink(wanted, fleet["workers"])
                self.grow(wanted)

    def grow(self, wanted: Mapping[str, int]) -> None:
        """As far as there are free shares. A worker that is draining still has its own."""
        free = [index for index in range(len(self._shares)) if self._tenants.get(index) not in self._supervisor.names]
        roles = [role for role in ROLES for _ in range(wanted[role] - len(self._names(role)))]
        for role, index in zip(roles, free, strict=False):
            name, port, share = f"{self._prefix}{role}-{next(self._numbers[role])}", reserve_port(), self._shares[index]
            self._workers[name], self._tenants[index] = _Worker(role, port), name
            settings = asdict(share.engine) | asdict(replace(self._config, port=port, worker_id=name))
            self._supervisor.start(name, role, {**self._common, **settings}, share.environment)
            self._publish()

    def _shrink(self, wanted: Mapping[str, int], seen: list[dict[str, Any]]) -> None:
        loads = {worker["id"]: worker["running"] + worker["waiting"] for worker in seen if worker["ready"]}
        for role in ROLES:
            fullest_first = sorted(self._names(role), key=lambda name: -loads.get(name, -1))
            for name in fullest_first[wanted[role] :]:
                log.info("Stopping %s", name)
                del self._workers[name]
                self._publish()
                self._supervisor.retire(name)

    def _names(self, role: str) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.role == role]

    def _addresses(self) -> list[str]:
        return [join_address(LOOPBACK, worker.port) for worker in self._workers.values()]

    def _publish(self) -> None:
        if self._listing:
            draft = self._listing.with_suffix(".new")
            draft.write_text("\n".join(self._addresses()))
            draft.replace(self._listing)
