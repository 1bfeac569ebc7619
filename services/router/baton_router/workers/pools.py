"""The workers that serve under one name. During a rollout they may have different weights and tokenizers."""

import logging
from typing import Any

from baton_router import metrics
from baton_router.errors import Unavailable
from baton_router.placement.policy import stranded, streaming_pool
from baton_router.placement.snapshot import Worker
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink

log = logging.getLogger(__name__)


class Pools:
    def __init__(self, name: str, fleet: Fleet) -> None:
        self.name, self.fleet = name, fleet
        self.links: dict[str, WorkerLink] = {}
        """With those that have never said what they serve."""
        self.ready: list[Worker] = []
        """Those for new requests. One that is leaving is here only while all are."""
        self.serving: list[Worker] = []
        """Those, and all that are leaving."""
        self.usable: list[Worker] = []
        """Those, and any that are draining or no longer listed."""
        self.max_num_seqs = 0
        """How many choices they stream at once."""
        self.wanted: dict[str, Any] | None = None
        """The autoscaler's latest decision."""
        self._roles: dict[Worker, str] = {}
        self._stranded: set[Worker] = set()

    def require_ready(self) -> None:
        if not self.ready:
            raise Unavailable(f"No worker is ready for the model {self.name!r}.")

    def refresh(self) -> None:
        self.links = {key: link for key, link in self.fleet.links.items() if link.hello.model in ("", self.name)}
        known, ready = self._roles, [link for link in self.links.values() if link.ready]
        self.serving = [link.view for link in ready]
        self.ready = [link.view for link in ready if not link.leaving] or self.serving
        self.usable = [link.view for link in self.links.values() if link.usable]
        self._roles = {worker: worker.role for worker in self.ready}
        self.max_num_seqs = sum(worker.max_num_seqs for worker in streaming_pool(self.ready))
        for role in ("prefill", "decode"):
            pool = [worker for worker in self.ready if worker.role == role]
            metrics.WORKERS.labels(self.name, role).set(len(pool))
            # A newcomer starts level with its pool, or it would win every tie for a long time.
            level = min((worker.given for worker in pool if known.get(worker) == role), default=0)
            for worker in pool:
                if known.get(worker) != role:
                    worker.given, worker.is_newcomer = level, role == "decode"
        before, self._stranded = self._stranded, set(stranded(self.ready))
        for worker in self._stranded - before:
            cause = "no decode worker has its weights and --dtype, and a way to get its KV"
            log.warning("The prefill worker at %s cannot hand off: %s", worker.address, cause)
