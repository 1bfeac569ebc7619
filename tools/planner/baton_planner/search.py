"""Finds the fleets with the fewest GPUs that meet the targets, on the assumption that more workers do no worse."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

from baton_bench.summary import Targets
from baton_planner.fleet import NO_STEP_TARGET, STORE_GIB_PER_GPU, Fleet
from baton_planner.sim.replay import Result
from baton_router.scaling.config import ROLES

# Shares of requests, or of prompt tokens, that are too small to decide anything.
_SAME_SHARE, _FEW_TOKENS = 0.005, 0.01
_SAME_LATENCY = 1.02
_MOST_LOOSENINGS = 10
_SLOWDOWNS = [2 ** (quarter / 4) for quarter in range(1, 32)]


class Simulate(Protocol):
    def __call__(
        self, fleet: Fleet, *, gives_up: bool, prompts_only: bool = False, slowdown: float = 1, targets: Targets = ...
    ) -> Result: ...


@dataclass(frozen=True, kw_only=True)
class Space:
    budget: int
    prefill_sizes: Sequence[int]
    decode_sizes: Sequence[int]
    store_gib: float | None
    chunks: Sequence[int] = ()
    """The values of --max-num-batched-tokens to try on a colocated fleet, in place of steps that are cut by time."""
    needs_store: bool = False
    """Whether two pools do."""
    is_local: bool = False
    """Then more workers bring no more cores, and a colocated fleet has no store."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each fleet is the best of its kind, or the nearest if none meets the targets."""

    colocated: Result
    disaggregated: Result | None
    """None if there is no room for two pools, or they lack the store that they need."""
    best: Result
    trials: Sequence[Result]
    load_share: float | None = None
    """If the best misses the targets: the share of the workload's rate at which it would meet them."""


def search(simulate: Simulate, space: Space, targets: Targets) -> Plan:
    searcher = _Searcher(simulate, space, targets)
    colocated = searcher.colocated()
    can_split = not (space.needs_store and space.store_gib == 0)
    disaggregated = searcher.disaggregated(colocated.fleet.decode_gpus) if can_split else None
    # Two pools are more to run, so they must be clearly better.
    splits = disaggregated and _rank(targets, disaggregated, handicap=_SAME_SHARE) < _rank(targets, colocated)
    trials = [*searcher.trials.values()]
    colocated = _confirm_nearest(simulate, searcher.shrink_store(colocated))
    disaggregated = disaggregated and _confirm_nearest(simulate, searcher.shrink_store(disaggregated))
    best = disaggregated if disaggregated and splits else colocated
    load_share = None if best.meets_targets else _load_share(simulate, best)
    return Plan(colocated=colocated, disaggregated=disaggregated, best=best, trials=trials, load_share=load_share)


def _rank(targets: Targets, result: Result, handicap: float = 0) -> tuple[float, ...]:
    summary = result.summary
    if result.meets_targets:
        return 0, result.fleet.gpus, handicap - summary.share_met, summary.p90_share_of(targets)
    return 1, summary.excess_over(targets), handicap - summary.share_met, summary.failed


def _confirm_nearest(simulate: Simulate, result: Result) -> Result:
    """A fleet heeds its targets, so under looser ones it behaves differently, and may miss those too."""
    nearest = result.summary.nearest_targets
    for _ in range(0 if result.meets_targets else _MOST_LOOSENINGS):
        if not nearest or (trial := simulate(result.fleet, gives_up=False, targets=nearest)).meets_targets:
            break
        nearest = trial.summary.nearest_targets
    return replace(result, summary=replace(result.summary, nearest_targets=nearest))


def _load_share(simulate: Simulate, result: Result) -> float | None:
    def meets(slowdown: float) -> bool:
        return simulate(result.fleet, gives_up=True, slowdown=slowdown).meets_targets

    if not (any(outcome.sent for outcome in result.outcomes) and meets(_SLOWDOWNS[-1])):
        return None
    return 1 / _SLOWDOWNS[bisect_left(_SLOWDOWNS, True, hi=len(_SLOWDOWNS) - 1, key=meets)]


def _fewest(run: Callable[[int], Result], most: int, *, is_near: bool) -> Result | None:
    """Strides double, from `most` if the answer `is_near` it, and otherwise from 1, where fleets soon fail."""
    fails, meets, stride = 0, most + 1, 1
    while meets - fails > 1:
        if meets > most:
            count = most if is_near else min(most, max(1, 2 * fails))
        else:
            count, stride = max((fails + meets) // 2, is_near * (meets - stride)), 2 * stride
        if (result := run(count)).meets_targets:
            meets = count
        else:  # if there was always a worker to spare, more will not help
            fails = most if result.peak_requests < count and meets > most else count
    return run(meets) if meets <= most else None


class _Searcher:
    def __init__(self, simulate: Simulate, space: Space, targets: Targets) -> None:
        self.trials: dict[Fleet, Result] = {}
        self._simulate, self._space, self._targets, self._rank = simulate, space, targets, partial(_rank, targets)

    def colocated(self) -> Result:
        """With default flags, and then with each fixed chunk, for as long as one does with fewer GPUs."""
        budget, sizes = self._space.budget, self._space.decode_sizes
        found = self._cheapest(lambda count, size: self._try(Fleet(0, count, decode_gpus=size)), sizes, budget)
        for size, chunk in itertools.product(sizes, self._space.chunks):
            tuned = Fleet(0, 1, decode_gpus=size, chunk=chunk, step_target=NO_STEP_TARGET)
            most = (found.fleet.gpus - 1 if found else budget) // size
            found = _fewest(partial(self._try_resized, tuned, "decode"), most, is_near=True) or found
        fleets = [Fleet(0, budget // size, decode_gpus=size) for size in sizes if size <= budget]
        return found or self._nearest([replace(fleets[0], decode=1)] * self._space.is_local + fleets)

    def disaggregated(self, likely_size: int) -> Result | None:
        """The prefill pool is sized alone, the decode pool behind it, and then workers are taken away or traded."""
        budget, sizes = self._space.budget, self._space.decode_sizes
        room = budget - min(sizes)
        if not (prefill_sizes := [size for size in self._space.prefill_sizes if size <= room]):
            return None

        @cache
        def alone(count: int, size: int) -> Result:
            return self._simulate(self._with_store(Fleet(0, count, decode_gpus=size)), gives_up=True, prompts_only=True)

        found, needed = None, 1
        size = min(prefill_sizes, key=lambda each: abs(each - likely_size))
        if pool := self._cheapest(alone, prefill_sizes, room):
            size, needed = pool.fleet.decode_gpus, pool.fleet.decode
            count = min(needed + math.ceil(needed / 8), room // size)  # with a margin, so that misses are decode's
            found = self._cheapest(lambda n, gpus: self._try(Fleet(count, n, size, gpus)), sizes, budget - count * size)
        if not found:
            counts = {needed, *(max(1, room * quarters // 4 // size) for quarters in (1, 2, 3))}
            pairs = [(count, gpus) for count in sorted(counts) for gpus in {min(sizes), likely_size}]
            fleets = [Fleet(count, (budget - count * size) // gpus, size, gpus) for count, gpus in pairs]
            found = self._nearest([fleet for fleet in fleets if fleet.decode])
        while found.meets_targets and (cheaper := self._trim(found.fleet)):
            found = cheaper
        return found

    def shrink_store(self, ample: Result) -> Result:
        """To the smallest power of two that does as well."""
        if self._space.store_gib is not None:
            return ample
        if not ample.meets_targets:  # a store that never filled would have done the same if it had been just as large
            used = max(1, math.ceil(ample.store_used_gib))
            return replace(ample, fleet=replace(ample.fleet, store_gib=min(used, ample.fleet.store_gib)))

        @cache
        def run(gib: int) -> Result:
            return self._simulate(replace(ample.fleet, store_gib=gib), gives_up=True)

        def suffices(gib: int) -> bool:
            result, few = run(gib), _FEW_TOKENS * ample.summary.prompt_tokens
            as_good = result.meets_targets and result.summary.share_met >= ample.summary.share_met - _SAME_SHARE
            return as_good and result.recomputed_tokens <= ample.recomputed_tokens + few

        sizes = [2**power for power in range(40) if 2**power < min(ample.fleet.store_gib, 2 * ample.store_used_gib + 2)]
        first = 0 if suffices(1) else bisect_left(sizes, True, 1, key=suffices)
        return run(sizes[first]) if first < len(sizes) else ample

    def _cheapest(self, run: Callable[[int, int], Result], sizes: Sequence[int], gpus: int) -> Result | None:
        """`run` takes the count and the size of a pool's workers."""
        best = None
        for size in sizes:
            if found := _fewest(partial(lambda size, n: run(n, size), size), gpus // size, is_near=best is not None):
                best = min(best or found, found, key=self._rank)
                gpus = best.fleet.decode * best.fleet.decode_gpus
        return best

    def _trim(self, fleet: Fleet) -> Result | None:
        """A cheaper fleet that meets the targets, with one pool smaller and the other as it is or one worker larger."""
        for extra in (0, 1):
            for role, other in (("prefill", "decode"), ("decode", "prefill")):
                kept = fleet.resized(other, fleet.counts[other] + extra).resized(role, 0)
                most = (fleet.gpus - 1 - kept.gpus) // fleet.sizes[role]
                if found := _fewest(partial(self._try_resized, kept, role), most, is_near=True):
                    return found
        return None

    def _nearest(self, fleets: Sequence[Fleet]) -> Result:
        """Its pools are then halved while that does no harm, as when no number of workers would be quick enough."""
        result = min((self._try(fleet, gives_up=False) for fleet in fleets), key=self._rank)
        most_excess, most_failed = _SAME_LATENCY * result.summary.excess_over(self._targets), result.summary.failed
        for role in () if result.meets_targets else ROLES:
            while count := min(result.fleet.counts[role] // 2, 4 * result.peak_requests or 1):
                trial = self._try(result.fleet.resized(role, count), gives_up=False)
                if trial.summary.excess_over(self._targets) > most_excess or trial.summary.failed > most_failed:
                    break
                result = trial
        return result

    def _try_resized(self, fleet: Fleet, role: str, count: int) -> Result:
        return self._try(fleet.resized(role, count))

    def _try(self, fleet: Fleet, *, gives_up: bool = True) -> Result:
        known = self.trials.get(fleet := self._with_store(fleet))
        if not known or not (gives_up or known.is_whole):
            self.trials[fleet] = self._simulate(fleet, gives_up=gives_up)
        return self.trials[fleet]

    def _with_store(self, fleet: Fleet) -> Fleet:
        given = 0 if self._space.is_local and not fleet.prefill else self._space.store_gib
        return replace(fleet, store_gib=STORE_GIB_PER_GPU * fleet.gpus if given is None else given)
