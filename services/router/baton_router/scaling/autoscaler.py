"""The autoscaler's loop. Every router measures, so that any of them can take over, and the leader decides."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

from baton.core.errors import BatonError
from baton_router import metrics
from baton_router.scaling.config import ROLES, ScalingConfig
from baton_router.scaling.memory import Memory, observe
from baton_router.scaling.meter import Meter
from baton_router.scaling.policy import decide
from baton_router.scaling.snapshot import Counts, Pool, Reason
from baton_router.scaling.targets import Target
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.25


class Autoscaler:
    def __init__(self, fleet: Fleet, target: Target, config: ScalingConfig, gpus_per_worker: Counts) -> None:
        self._fleet, self._target, self._config, self._gpus = fleet, target, config, gpus_per_worker
        self._meter, self._memory, self._last_reason = Meter(), Memory(), Reason.WAITING
        self._stopped = asyncio.Event()
        for reason in Reason:
            metrics.DECISIONS.labels(reason)

    def stop(self) -> None:
        """`run` then finishes its decision, hands over and returns."""
        self._stopped.set()

    async def run(self) -> None:
        sampling = asyncio.create_task(self._sample())
        while not await self._stops_within(self._config.autoscale_period):
            problem = None
            try:
                await self._step()
            except Exception as error:  # whatever happens here, the router must serve on
                problem = f"Cannot autoscale: {error}"
                if not isinstance(error, BatonError):
                    log.exception("The autoscaler failed")
                _show_leadership(False)
            self._fleet.report("autoscaler", "", problem)
            self._fleet.wanted = self._target.wanted
        sampling.cancel()
        _show_leadership(False)
        with suppress(BatonError):
            await asyncio.to_thread(self._target.close)

    async def _stops_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stopped.wait()
        return self._stopped.is_set()

    async def _sample(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._meter.sample(self._fleet.links.values(), time.monotonic() - before)

    async def _step(self) -> None:
        work, roles = self._meter.take(), [link.hello.role for link in self._fleet.links.values()]
        present = {role: roles.count(role) for role in ROLES} if roles and all(roles) else None
        if not (standing := await asyncio.to_thread(self._target.look, present)):
            return
        ready, now = {role: self._emptiest_first(role) for role in ROLES}, time.monotonic()
        pools = {
            role: Pool(
                replicas=count, ready=len(ready[role]), gpus_per_worker=self._gpus[role], work=work.get(role, ())
            )
            for role, count in standing.counts.items()
        }
        self._memory = replace(observe(self._memory, pools, self._config, now), held_until=now + standing.hold_seconds)
        _show_leadership(standing.is_leader)
        if not standing.is_leader:
            return
        decision = decide(self._memory, pools, self._config)
        names = {role: [link.hello.id for link in links] for role, links in ready.items()}
        await asyncio.to_thread(self._target.apply, decision, names)

        metrics.DECISIONS.labels(decision.reason).inc()
        for role in ROLES:
            metrics.WANTED_WORKERS.labels(role).set(decision.counts[role])
            metrics.NEEDED_WORKERS.labels(role).set(sum(self._memory.recent(role, 1)))
        if decision.counts != standing.counts or decision.reason is not self._last_reason:
            counts = decision.counts["prefill"], decision.counts["decode"]
            log.info("The autoscaler wants %d:%d (%s): %s", *counts, decision.reason, decision.detail)
        self._last_reason = decision.reason

    def _emptiest_first(self, role: str) -> list[WorkerLink]:
        links = [link for link in self._fleet.links.values() if link.ready and not link.leaving]
        return sorted(
            (link for link in links if link.view.role == role),
            key=lambda link: (link.view.load, link.stats.kv_blocks_used, len(link.view.blocks)),
        )


def _show_leadership(is_leader: bool) -> None:
    metrics.LEADER.set(is_leader)
    if not is_leader:
        metrics.WANTED_WORKERS.clear()
        metrics.NEEDED_WORKERS.clear()
