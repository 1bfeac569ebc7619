"""Chooses how many workers each pool should have. Where their workers are unlike, each pool is sized by itself."""

import math
from collections.abc import Mapping

from baton_router.scaling.config import ROLES, ScalingConfig
from baton_router.scaling.memory import COLOCATED, SUSTAINED_PERIODS, Memory
from baton_router.scaling.snapshot import Counts, Decision, Pools, Reason
from baton_router.scaling.together import GROW_ABOVE, MOST_SHED, SHRINK_BELOW, decide_together

# After a move, the pool that gave must be this much better off than the one that took was. So none is ever undone.
_MOVE_MARGIN = 1.25


def decide(memory: Memory, pools: Pools, config: ScalingConfig) -> Decision:
    """`memory` has observed `pools`. The first rule that applies decides."""
    counts, budget = memory.counts, _Budget(pools, config)
    if memory.now < memory.held_until:
        left = round(memory.held_until - memory.now)
        return Decision(counts, Reason.MANUAL, f"a pool was scaled by hand, so nothing changes for {left} s")
    if (allowed := budget.enforce(counts)) != counts:
        return Decision(allowed, Reason.LIMITS, "the counts were outside the limits or the budget")
    if len(memory.needs) < SUSTAINED_PERIODS:
        return Decision(counts, Reason.WAITING, "both pools must have served for a while before they can be measured")

    if all(pool.can_swap for pool in pools.values()):
        return decide_together(memory, pools, config)

    needs = memory.coming_needs()
    detail = f"the load needs {needs['prefill']:.1f} prefill and {needs['decode']:.1f} decode workers"
    if not config.min_prefill:
        detail += f", or {needs[COLOCATED]:.1f} decode workers alone"
    if not counts["prefill"]:
        if needs[COLOCATED] > GROW_ABOVE * counts["decode"] and budget.allows(first := _plus(counts, "prefill", 1)):
            return Decision(first, Reason.GROWN, detail)
        needs |= {"prefill": 0, "decode": needs[COLOCATED]}
    elif not config.min_prefill and memory.lasting_need([COLOCATED], config) < SHRINK_BELOW * counts["decode"]:
        return Decision({**counts, "prefill": 0}, Reason.SHRUNK, f"{detail}, so the prefill pool can go")
    if (grown := _grow(counts, needs, pools, budget)) != counts:
        return Decision(grown, Reason.GROWN, detail)
    short = [role for role in ROLES if needs[role] > GROW_ABOVE * counts[role]]
    for role in short if _may_move(memory, config) else ():
        if moved := _move(role, needs[role], memory, budget):
            return Decision(moved, Reason.MOVED, f"{detail}, and the budget is spent, so {role} takes from the other")
    if (shrunk := {role: _shrink(role, memory, config) for role in ROLES}) != counts:
        return Decision(shrunk, Reason.SHRUNK, f"{detail}, and has needed fewer for {config.scale_down_delay} s")
    if memory.starting_since is not None:
        return Decision(counts, Reason.WAITING, f"{detail}, and some are still starting")
    if capped := [role for role in short if not budget.allows(_plus(counts, role, 1))]:
        return Decision(counts, Reason.CAPPED, f"{detail}, but the limits or the budget allow no more for {capped[0]}")
    return Decision(counts, Reason.STEADY, detail)


class _Budget:
    def __init__(self, pools: Pools, config: ScalingConfig) -> None:
        self._pools, self._config = pools, config

    def overdraft(self, counts: Counts) -> float:
        used = sum(counts[role] * self._pools[role].gpus_per_worker for role in ROLES)
        return max(0, used - (self._config.gpu_budget or math.inf))

    def allows(self, counts: Counts) -> bool:
        config = self._config
        return not self.overdraft(counts) and all(config.fewest(r) <= counts[r] <= config.most(r) for r in ROLES)

    def enforce(self, counts: Counts) -> Counts:
        config = self._config
        counts = {role: int(min(config.most(role), max(config.fewest(role), counts[role]))) for role in ROLES}
        while self.overdraft(counts):
            counts = _plus(counts, max(ROLES, key=lambda role: counts[role] - config.fewest(role)), -1)
        return counts


def _plus(counts: Counts, role: str, workers: int) -> Counts:
    return {**counts, role: counts[role] + workers}


def _grow(counts: Counts, needs: Mapping[str, float], pools: Pools, budget: _Budget) -> Counts:
    """One worker at a time, to the pool that is worse off."""
    while True:
        # Queues build while workers start, and overstate the need. So a pool at most doubles before it is seen again.
        hungry = [
            role
            for role in ROLES
            if needs[role] > GROW_ABOVE * counts[role]
            and counts[role] < 2 * pools[role].ready
            and budget.allows(_plus(counts, role, 1))
        ]
        if not hungry:
            return counts
        counts = _plus(counts, max(hungry, key=lambda role: needs[role] / max(1, counts[role])), 1)


def _may_move(memory: Memory, config: ScalingConfig) -> bool:
    """A move idles a GPU while a worker starts, so the last one must have been measured, unless it is stuck."""
    sustained, since_change = SUSTAINED_PERIODS * config.autoscale_period, memory.now - max(memory.changed_at.values())
    patience = max(config.scale_down_delay, 2 * memory.start_seconds, sustained)
    return memory.now - memory.settled_at >= sustained or since_change >= patience


def _move(taker: str, need: float, memory: Memory, budget: _Budget) -> Counts | None:
    giver, counts = next(role for role in ROLES if role != taker), _plus(memory.counts, taker, 1)
    while budget.overdraft(counts) and counts[giver]:
        counts = _plus(counts, giver, -1)
    # A pool with no workers could not be measured again.
    if not (0 < counts[giver] < memory.counts[giver] and memory.counts[taker] and budget.allows(counts)):
        return None
    strain = max(memory.recent(giver, SUSTAINED_PERIODS)) / counts[giver]
    return counts if _MOVE_MARGIN * strain <= need / memory.counts[taker] else None


def _shrink(role: str, memory: Memory, config: ScalingConfig) -> int:
    count, part = memory.counts[role], COLOCATED if role == "decode" and not memory.counts["prefill"] else role
    if not count or (enough := memory.lasting_need([part], config) / SHRINK_BELOW) >= count:
        return count
    return max(math.ceil(enough), count - math.ceil(MOST_SHED * count), config.fewest(role), 1)
