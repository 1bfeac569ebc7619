"""The autoscaler's loop. Every router measures, so that any of them can take over, and the leader decides."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

from baton.core.errors import BatonError
from baton.rpc import ROLE_SECONDS
from baton_router import metrics
from baton_router.scaling.config import ROLES, ScalingConfig
from baton_router.scaling.memory import Memory, observe
from baton_router.scaling.meter import Meter
from baton_router.scaling.policy import decide
from baton_router.scaling.roles import Member, choose_replicas, choose_roles, present_counts
from baton_router.scaling.snapshot import Counts, Pool, Reason
from baton_router.scaling.targets import Target
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.25


class Autoscaler:
    def __init__(self, pools: Pools, target: Target, config: ScalingConfig, gpus_per_worker: Counts) -> None:
        self._pools, self._target, self._config, self._gpus = pools, target, config, gpus_per_worker
        self._meter, self._memory, self._last_reason = Meter(), Memory(), Reason.WAITING
        self._stopped, self._first_heard = asyncio.Event(), 0.0
        for reason in Reason:
            metrics.DECISIONS.labels(pools.name, reason)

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
                self._show_leadership(False)
            self._pools.fleet.report("autoscaler", self._pools.name, problem)
            self._pools.wanted = self._target.wanted
        sampling.cancel()
        self._show_leadership(False)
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
            self._meter.sample(self._pools.links.values(), time.monotonic() - before)

    async def _step(self) -> None:
        work = self._meter.take()
        if not (standing := await asyncio.to_thread(self._target.look, self._count_present())):
            return
        ready, now = self._emptiest_first(), time.monotonic()
        members = [
            Member(address, link.hello.first_role or link.view.role, link.view.role) for address, link in ready.items()
        ]
        kinds = {(link.view.split, link.view.model) for link in ready.values()}
        can_swap = len(set(self._gpus.values())) == len(kinds) == 1 and all(split for split, _ in kinds)
        can_swap &= 2 * self._config.autoscale_period <= ROLE_SECONDS
        # Counts that were set by hand are of roles too.
        counts = present_counts(standing.counts, members) if can_swap and not standing.hold_seconds else standing.counts
        pools = {
            role: Pool(
                replicas=count,
                ready=sum(member.role == role for member in members),
                gpus_per_worker=self._gpus[role],
                can_swap=can_swap,
                work=work.get(role, ()),
            )
            for role, count in counts.items()
        }
        self._memory = replace(observe(self._memory, pools, self._config, now), held_until=now + standing.hold_seconds)
        self._show_leadership(standing.is_leader)
        if not standing.is_leader:
            return
        decision = decide(self._memory, pools, self._config)
        replicas = choose_replicas(decision.counts, standing.counts) if can_swap else decision.counts
        names = {role: [ready[each.name].hello.id for each in members if each.first_role == role] for role in ROLES}
        await asyncio.to_thread(self._target.apply, decision, replicas, names)
        for address, role in choose_roles(decision.counts, replicas, members).items():
            ready[address].set_role(role)

        metrics.DECISIONS.labels(self._pools.name, decision.reason).inc()
        for role in ROLES:
            metrics.WANTED_WORKERS.labels(self._pools.name, role).set(decision.counts[role])
            metrics.NEEDED_WORKERS.labels(self._pools.name, role).set(sum(self._memory.recent(role, 1)))
        if decision.counts != counts or decision.reason is not self._last_reason:
            ratio = decision.counts["prefill"], decision.counts["decode"]
            log.info("The autoscaler wants %d:%d (%s): %s", *ratio, decision.reason, decision.detail)
        self._last_reason = decision.reason

    def _count_present(self) -> Counts | None:
        """An address that has never answered may be a worker of this model, of another, or of none.

        To go on without it is at worst to scale down, so it is waited for that long.
        """
        first_roles = [link.hello.first_role or link.hello.role for link in self._pools.links.values()]
        if not any(first_roles):
            return None
        self._first_heard = self._first_heard or time.monotonic()
        if all(first_roles) or time.monotonic() - self._first_heard >= self._config.scale_down_delay:
            return {role: first_roles.count(role) for role in ROLES}
        return None

    def _emptiest_first(self) -> dict[str, WorkerLink]:
        links = [link for link in self._pools.links.values() if link.ready and not link.leaving]
        links.sort(key=lambda link: (link.view.load, link.stats.kv_blocks_used, len(link.view.blocks)))
        return {link.view.address: link for link in links}

    def _show_leadership(self, is_leader: bool) -> None:
        metrics.LEADER.labels(self._pools.name).set(is_leader)
        for role in () if is_leader else ROLES:
            metrics.WANTED_WORKERS.remove(self._pools.name, role)
            metrics.NEEDED_WORKERS.remove(self._pools.name, role)
