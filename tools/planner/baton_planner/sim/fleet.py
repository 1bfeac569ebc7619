"""Starts and stops a fleet's workers, and lets the autoscaler decide how many."""

from functools import partial

from baton_planner.fleet import Fleet
from baton_planner.sim.router import SimRouter
from baton_planner.sim.worker import SimWorker
from baton_planner.sim.world import World
from baton_router.scaling.config import ROLES, ScalingConfig
from baton_router.scaling.memory import Memory, observe
from baton_router.scaling.meter import Meter
from baton_router.scaling.policy import decide
from baton_router.scaling.roles import Member, choose_replicas, choose_roles, present_counts
from baton_router.scaling.snapshot import Counts, Pool

_SAMPLES_A_PERIOD = 15


class SimFleet:
    def __init__(self, fleet: Fleet, world: World, router: SimRouter) -> None:
        self.everyone: list[SimWorker] = []
        self.history: list[tuple[float, Counts]] = [(0.0, fleet.counts)]
        """Each change of the counts, with its time. Workers that are starting count."""
        self._fleet, self._world, self._clock, self._router = fleet, world, world.clock, router
        self._pools: dict[str, list[SimWorker]] = {role: [] for role in ROLES}
        """By first role."""
        self._meter, self._memory = Meter(), Memory()
        self._resize(fleet.counts, 0)
        if fleet.scaling:
            self._sample(fleet.scaling, 0)

    def worker_seconds(self, role: str) -> float:
        ends = [*(time for time, _ in self.history[1:]), self._clock.now]
        return sum(counts[role] * (end - time) for (time, counts), end in zip(self.history, ends, strict=True))

    def _sample(self, config: ScalingConfig, number: int) -> None:
        seconds = config.autoscale_period / _SAMPLES_A_PERIOD
        self._meter.sample(self._router.ready.values(), seconds)
        if number and not number % _SAMPLES_A_PERIOD:
            self._decide(config)
        self._clock.at((number + 1) * seconds, partial(self._sample, config, number + 1))

    def _decide(self, config: ScalingConfig) -> None:
        work, members, fleet = self._meter.take(), self._members(), self._fleet
        replicas, can_swap = (
            {role: len(pool) for role, pool in self._pools.items()},
            fleet.prefill_gpus == fleet.decode_gpus,
        )
        pools = {
            role: Pool(
                replicas=count,
                ready=sum(member.role == role for member in members),
                gpus_per_worker=fleet.sizes[role],
                can_swap=can_swap,
                work=work.get(role, ()),
            )
            for role, count in present_counts(replicas, members).items()
        }
        self._memory = observe(self._memory, pools, config, self._clock.now)
        if (counts := decide(self._memory, pools, config).counts) != self.history[-1][1]:
            self.history.append((self._clock.now, counts))
        started = choose_replicas(counts, replicas) if can_swap else counts
        self._resize(started, fleet.start_seconds)
        roles = choose_roles(counts, started, self._members())
        for view, worker in list(self._router.ready.items()):
            if view.role != roles[view.address]:
                view.role = roles[view.address]
                self._router.join(worker)

    def _members(self) -> list[Member]:
        workers = sorted(self._router.ready.values(), key=lambda each: each.view.load)
        return [Member(each.view.address, each.first_role, each.view.role) for each in workers]

    def _resize(self, replicas: Counts, start_seconds: float) -> None:
        ready, fleet = self._router.ready, self._fleet
        for role, pool in self._pools.items():
            while len(pool) > replicas[role]:  # those that are starting go first, and then the emptiest
                pool.remove(worker := min(pool, key=lambda each: (each.view in ready, each.view.load)))
                if worker.view in ready:
                    self._router.leave(worker)
            while len(pool) < replicas[role]:
                name, chunk = f"{role}-{len(self.everyone)}", fleet.chunk if role == "decode" else None
                pool.append(worker := SimWorker(name, role, fleet.sizes[role], chunk, self._world, self._router))
                self.everyone.append(worker)
                self._clock.after(start_seconds, partial(self._join, worker))

    def _join(self, worker: SimWorker) -> None:
        if worker in self._pools[worker.first_role]:
            self._router.join(worker)
