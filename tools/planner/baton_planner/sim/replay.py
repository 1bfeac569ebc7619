"""Runs traffic through one fleet."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from baton_bench.summary import Outcome, Summary, Targets, summarize
from baton_planner.fleet import Fleet
from baton_planner.setup import GIB, Setup
from baton_planner.sim.clock import Clock
from baton_planner.sim.fleet import SimFleet
from baton_planner.sim.machine import Machine
from baton_planner.sim.router import SimRouter
from baton_planner.sim.store import SimStore
from baton_planner.sim.traffic import Traffic
from baton_planner.sim.world import World
from baton_router.scaling.config import ROLES
from baton_router.scaling.snapshot import Counts


@dataclass(frozen=True, kw_only=True)
class Result:
    fleet: Fleet
    summary: Summary
    outcomes: Sequence[Outcome]
    is_whole: bool
    """False if it was given up, and then the figures are of the requests that had ended."""
    gpu_hours: float
    busy_share: Mapping[str, float]
    peak_requests: int
    """The most that were in progress at once."""
    handoffs: int
    not_handed_off: Mapping[str, int]
    """How many prompts, for each reason."""
    missed: Mapping[str, int]
    """How many requests missed each target, or failed."""
    loaded_tokens: int
    recomputed_tokens: int
    """Those that one worker had computed, and that another could not load."""
    preemptions: int
    store_used_gib: float
    store_peak_gbps: float
    history: Sequence[tuple[float, Counts]]

    @property
    def meets_targets(self) -> bool:
        return self.is_whole and self.summary.targets_met

    @property
    def hit_rate(self) -> float:
        return self.summary.cached_tokens / max(1, self.summary.prompt_tokens)


def replay(
    setup: Setup,
    fleet: Fleet,
    traffic: Traffic,
    targets: Targets,
    *,
    gives_up: bool = False,
    jumps: bool = True,
    on_arrival: Callable[[], object] = lambda: None,
) -> Result:
    """With `gives_up`, it stops once too many requests have missed the targets."""
    clock, prompts, size = Clock(), traffic.prompts, traffic.block_size
    store, router = SimStore(fleet.store_gib * GIB), SimRouter(clock, setup.tuning, targets, size)
    machine, step_target = Machine(is_shared=setup.is_local), fleet.target_tpot(targets)
    workers = SimFleet(fleet, World(setup, clock, store, machine, size, 2 * traffic.blocks, jumps, step_target), router)
    for number, prompt in enumerate(prompts):
        clock.at(prompt.arrival + machine.arrival_seconds, partial(router.arrive, number, prompt))
        clock.at(prompt.arrival, on_arrival)
    most_misses = len(prompts) * (1 - targets.target_share) + 1 if gives_up else math.inf
    clock.run(until=lambda: len(router.outcomes) == len(prompts) or router.misses > most_misses)

    stats, held = [worker.stats for worker in workers.everyone], {role: workers.worker_seconds(role) for role in ROLES}
    busy = {role: sum(each.busy_seconds[role] for each in workers.everyone) for role in ROLES}
    return Result(
        fleet=fleet,
        summary=summarize(router.outcomes, targets),
        outcomes=router.outcomes,
        is_whole=len(router.outcomes) == len(prompts),
        gpu_hours=sum(held[role] * fleet.sizes[role] for role in ROLES) / 3600,
        busy_share={role: busy[role] / held[role] for role in ROLES if held[role]},
        peak_requests=router.peak_requests,
        handoffs=router.handoffs,
        not_handed_off=dict(router.kept.most_common()),
        missed=dict(router.missed.most_common()),
        loaded_tokens=sum(each.prompt_tokens_loaded for each in stats) if store.has_served else 0,
        recomputed_tokens=sum(each.recomputed_as_missing + each.recomputed_after_failed_load for each in stats),
        preemptions=sum(each.preemptions for each in stats),
        store_used_gib=store.used_bytes / GIB,
        store_peak_gbps=store.peak_bytes_per_second * 8 / 1e9,
        history=workers.history,
    )
