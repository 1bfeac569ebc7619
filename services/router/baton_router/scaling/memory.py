"""What the autoscaler carries from one period to the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, linear_regression
from typing import ClassVar

from baton_router.scaling.config import ScalingConfig
from baton_router.scaling.need import (
    StepCurve,
    colocated_need,
    decode_need,
    extend_curve,
    prefill_need,
    return_loans,
    take_apart,
)
from baton_router.scaling.snapshot import Counts, Pools

COLOCATED = "colocated"
"""Beside the two roles' needs: how many decode workers the load would need with no prefill pool."""
# A need counts once it has lasted this many periods.
SUSTAINED_PERIODS = 3
# Or at once, if it has risen by this factor in each of that many, as while long answers pile up.
_CLIMB = 1.15
_TREND_PERIODS = 8
# What one pool needs for each GPU of two, until that has been measured. Like workers are given the benefit of the
# doubt, since trying costs nothing. Unlike ones were chosen because two pools pay.
_LIKE_COST, _UNLIKE_COST = 0.9, 1.4
# How far that belief moves in a period: to what is measured, and back to the guess, so that it is tried again.
_LEARNING, _FORGETTING = 0.2, 0.002
_MOST_FORESEEN = 0.5
# In periods. After a longer one, as when the API server was down, the record says nothing of the load.
_LONGEST_GAP = 5


@dataclass(frozen=True, kw_only=True)
class Memory:
    SETTLING_PERIODS: ClassVar[int] = _TREND_PERIODS
    now: float = 0
    needs: tuple[tuple[float, Mapping[str, float]], ...] = ()
    """When each recent period ended, and the workers that each pool needed in it."""
    curves: Mapping[str, StepCurve] = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)
    changed_at: Mapping[str, float] = field(default_factory=dict)
    settled_at: float = 0
    """Since when every worker that was asked for has been ready."""
    starting_since: float | None = None
    start_seconds: float = 120
    """How long the last worker took to start, and a guess before that."""
    held_until: float = 0
    colocation_cost: float | None = None

    def recent(self, role: str, periods: int) -> list[float]:
        return [needs[role] for _, needs in self.needs[-periods:]]

    def coming_needs(self) -> dict[str, float]:
        coming = {}
        for part in self.needs[-1][1]:
            needs = self.recent(part, SUSTAINED_PERIODS + 1)
            climbs = sum(later > _CLIMB * earlier for earlier, later in pairwise(needs))
            foreseen = min(needs[-SUSTAINED_PERIODS:]) + self.growth(part)
            coming[part] = max(foreseen, needs[-1]) if climbs == SUSTAINED_PERIODS else foreseen
        return coming

    def lasting_need(self, parts: Sequence[str], config: ScalingConfig) -> float:
        """Their greatest sum within --scale-down-delay; infinity if a count is newer, or the record is short."""
        delay = max(config.scale_down_delay, SUSTAINED_PERIODS * config.autoscale_period)
        changes = [self.changed_at["decode" if part == COLOCATED else part] for part in parts]
        if self.now - max(self.needs[0][0], *changes) < delay:
            return math.inf
        peak = max(sum(needs[part] for part in parts) for at, needs in self.needs if self.now - at <= delay)
        return peak + sum(map(self.growth, parts))

    def growth(self, role: str) -> float:
        """By how much the need will rise while a worker starts. A slope that noise could explain counts for nothing."""
        if len(self.needs) < _TREND_PERIODS:
            return 0.0
        times, needs = [at for at, _ in self.needs[-_TREND_PERIODS:]], self.recent(role, _TREND_PERIODS)
        (slope, intercept), middle = linear_regression(times, needs), fmean(times)
        scatter = sum((need - intercept - slope * at) ** 2 for at, need in zip(times, needs, strict=True))
        error = math.sqrt(scatter / (len(times) - 2) / sum((at - middle) ** 2 for at in times))
        return min(max(0, slope - 4 * error) * self.start_seconds, _MOST_FORESEEN * needs[-1])


def observe(memory: Memory, pools: Pools, config: ScalingConfig, now: float) -> Memory:
    """Take in one period."""
    counts = {role: pool.replicas for role, pool in pools.items()}
    changed_at = {role: memory.changed_at[role] if memory.counts.get(role) == counts[role] else now for role in pools}
    is_starting, since = any(pool.ready < pool.replicas for pool in pools.values()), memory.starting_since
    memory = replace(
        memory,
        now=now,
        needs=memory.needs if now - memory.now < _LONGEST_GAP * config.autoscale_period else (),
        counts=counts,
        changed_at=changed_at,
        settled_at=now if is_starting or counts != memory.counts else memory.settled_at,
        starting_since=(now if since is None else since) if is_starting else None,
        start_seconds=memory.start_seconds if is_starting or since is None else now - since + config.autoscale_period,
    )
    if any(pool.replicas and not pool.ready for pool in pools.values()):
        return replace(memory, needs=())  # one pool is doing the other's work, so neither can be measured
    prefill, decode, targets = pools["prefill"], pools["decode"], (config.target_ttft, config.target_tpot)
    prompts, streams = return_loans(prefill.work, decode.work) if prefill.work else take_apart(decode.work)
    # A colocated worker's steps have prompts in them, so they make a curve of their own.
    name = "decode" if prefill.work else COLOCATED
    curves = {
        **memory.curves,
        name: extend_curve(memory.curves.get(name, {}), streams if prefill.work else decode.work),
    }
    if not prefill.work:
        curves["decode"] = extend_curve(curves.get("decode", {}), streams)
    size = prefill.gpus_per_worker / decode.gpus_per_worker
    needs = {
        "prefill": prefill_need(prompts, config.target_ttft) / (1 if prefill.work else size),
        "decode": decode_need(streams, curves["decode"], config.target_tpot),
    }
    apart, guess = needs["prefill"] * size + needs["decode"], _LIKE_COST if decode.can_swap else _UNLIKE_COST
    cost = memory.colocation_cost or guess
    if prefill.work:
        needs[COLOCATED], cost = cost * apart, cost + _FORGETTING * (guess - cost)
    else:
        needs[COLOCATED] = colocated_need(decode.work, curves[COLOCATED], *targets)
        cost += _LEARNING * (needs[COLOCATED] / apart - cost) if apart > 1 else 0
    kept = _TREND_PERIODS + config.scale_down_delay // config.autoscale_period
    return replace(memory, curves=curves, colocation_cost=cost, needs=(*memory.needs[-kept:], (now, needs)))
