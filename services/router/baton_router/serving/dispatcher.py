"""Gives each choice's next leg to a worker, now or when there is one."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Protocol, runtime_checkable

from baton.core.sampling_params import given_as
from baton_router.errors import Cause, Unavailable
from baton_router.placement.index import Popularity
from baton_router.placement.moves import FEWEST_TOKENS_LEFT, MOVE_SECONDS, donors, settle_newcomers, would_help
from baton_router.placement.policy import learn, place, unsupported
from baton_router.placement.snapshot import Demand, Policy, Route, Worker
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools

# Long enough for a worker on this machine to restart.
PATIENCE_SECONDS = 30.0


class Dispatchable(Protocol):
    excluded: set[Worker]
    """Those that have failed it or turned it away."""

    @property
    def must_run_alone(self) -> bool: ...

    def demand(self) -> Demand: ...

    def start_leg(self, link: WorkerLink, route: Route) -> None: ...

    def end_lease(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


@runtime_checkable
class Stream(Protocol):
    @property
    def tokens_left(self) -> int:
        """0 unless it could go on elsewhere."""

    def demand(self) -> Demand: ...


class Dispatcher:
    def __init__(self, pools: Pools, policy: Policy) -> None:
        self.pools, self._policy = pools, policy
        self._random, self._popularity = random.Random(), Popularity()
        self._waiting: dict[Dispatchable, float] = {}
        """With the time at which each gives up."""
        self.paused: set[Dispatchable] = set()
        """Those that will want a worker when their clients have caught up."""
        self._alone: tuple[Dispatchable, Worker] | None = None
        self._changed, self._closed = asyncio.Event(), False
        self._pools_changed = False

    def on_change(self) -> None:
        self._pools_changed = True
        self._changed.set()

    def common_blocks(self, keys: list[int]) -> int:
        return self._popularity.count(keys, time.monotonic())

    def dispatch(self, choice: Dispatchable) -> None:
        if self._place(choice):
            return
        # An answer that has begun waits, since the worker that could go on with it may only be restarting.
        if (demand := choice.demand()).is_first_leg and unsupported(self.pools.ready, demand):
            choice.fail(self._no_worker(demand))
        else:
            self.dispatch_soon(choice)

    def dispatch_elsewhere(self, choice: Dispatchable) -> bool:
        """Now, to a worker that it does not exclude, or not at all."""
        return self._place(choice, insist=False)

    def dispatch_soon(self, choice: Dispatchable) -> None:
        """For the many that a worker's loss frees at once: placing them all here would hold up every stream."""
        self._waiting.setdefault(choice, time.monotonic() + PATIENCE_SECONDS)
        self._changed.set()
        if self._closed:
            self.close()

    def withdraw(self, choice: Dispatchable) -> None:
        """It no longer waits, nor needs a worker to itself."""
        self._waiting.pop(choice, None)
        if self._alone and self._alone[0] is choice:
            self._alone = None
            self._changed.set()

    def learn(self, route: Route, cached_tokens: int) -> None:
        self._policy = learn(self._policy, route, cached_tokens)

    def foresee(self, demand: Demand) -> WorkerLink | None:
        """Where a leg would go now."""
        route = place(self.pools.ready, demand, self._policy, self._random)
        return self.pools.links[route.worker.address] if route else None

    def needs(self, link: WorkerLink) -> bool:
        """Whether it alone could go on with a choice that has no leg just now."""
        others = [worker for worker in self.pools.serving if worker is not link.view]
        demands = (choice.demand() for choice in (*self._waiting, *self.paused))
        return any(_fits(demand, [link.view]) and not _fits(demand, others) for demand in demands)

    async def rebalance(self) -> None:
        """A stream at a time, so that none waits behind another's KV."""
        while True:
            await asyncio.sleep(MOVE_SECONDS)
            self._empty_draining_workers()
            ready = self.pools.ready
            settle_newcomers(ready, has_moved=any(map(self._move_a_stream, donors(ready))))

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                # Not wait_for, which in Python 3.11 loses a cancellation that comes together with the event.
                async with asyncio.timeout(1 if self._waiting else None):
                    await self._changed.wait()
            self._changed.clear()
            for choice in list(self._waiting):
                deadline = self._waiting.get(choice)
                # One that only waits its turn to run alone has a worker in sight.
                if deadline and not self._place(choice) and time.monotonic() > deadline and not self._alone:
                    choice.fail(self._no_worker(choice.demand()))
                await asyncio.sleep(0)

    def close(self) -> None:
        """Whoever waits for a worker, now or later, fails."""
        self._closed = True
        for choice in list(self._waiting):
            choice.fail(Unavailable("The router is shutting down."))

    def _empty_draining_workers(self) -> None:
        """A leg that no other worker could go on with stays, and so does its worker."""
        has_changed, self._pools_changed = self._pools_changed, False
        for link in [link for link in self.pools.links.values() if link.finishes]:
            for leg_id, leg in link.legs.items() if has_changed else ():
                if not isinstance(leg, Stream) or _fits(leg.demand(), self.pools.serving):
                    link.hand_back(leg_id)
            if not (link.is_in_use or self.needs(link)):
                link.release()

    def _move_a_stream(self, giver: Worker) -> bool:
        """The one with the most tokens still to come."""
        link = self.pools.links[giver.address]
        streams = [(leg.tokens_left, leg_id, leg) for leg_id, leg in link.legs.items() if isinstance(leg, Stream)]
        if not streams:
            return False
        left, leg_id, stream = max(streams)
        if moves := left >= FEWEST_TOKENS_LEFT and would_help(self.pools.ready, giver, stream.demand(), self._policy):
            link.hand_back(leg_id)
        return moves

    def _no_worker(self, demand: Demand) -> Unavailable:
        if lacking := ", ".join(sorted(map(given_as, unsupported(self.pools.ready, demand)))):
            return Unavailable(f"No worker that is ready supports {lacking}; upgrade the workers, or leave that out.")
        return Unavailable("No worker that could go on with this request is ready.")

    def _place(self, choice: Dispatchable, *, insist: bool = True) -> bool:
        alone = choice.must_run_alone
        if alone and self._alone:
            return False
        route = self._route(choice, insist=insist)
        if route is None:
            choice.end_lease()  # a worker that is draining may have to exit before another can start
            return False
        link = self.pools.links[route.worker.address]
        self._waiting.pop(choice, None)
        if alone:
            self._alone = choice, route.worker
            link.evict(Cause.ISOLATION)
        choice.start_leg(link, route)
        return True

    def _route(self, choice: Dispatchable, *, insist: bool) -> Route | None:
        """Workers that are on their way out get only what no other could take."""
        pools, demand = self.pools, choice.demand()
        taken = {self._alone[1]} if self._alone else set()
        tiers = [pools.ready, pools.serving, pools.usable] if insist else [pools.ready]
        tries = [(workers, taken | choice.excluded) for workers in tiers]
        tries += [(workers, taken) for workers in tiers if insist and choice.excluded]
        for workers, barred in tries:
            allowed = [each for each in workers if each not in barred] if barred else workers
            if route := place(allowed, demand, self._policy, self._random):
                return route
        return None


def _fits(demand: Demand, workers: list[Worker]) -> bool:
    return any(demand.suits(worker) and worker.max_len >= demand.total_len for worker in workers)
