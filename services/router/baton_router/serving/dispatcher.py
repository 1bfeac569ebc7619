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
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink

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
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self.fleet, self._policy = fleet, policy
        self._random, self._popularity = random.Random(), Popularity()
        self._waiting: dict[Dispatchable, float] = {}
        """With the time at which each gives up."""
        self._alone: tuple[Dispatchable, Worker] | None = None
        self._changed, self._closed = asyncio.Event(), False
        fleet.on_change = self._changed.set

    def common_blocks(self, keys: list[int]) -> int:
        return self._popularity.count(keys, time.monotonic())

    def dispatch(self, choice: Dispatchable) -> None:
        if self._place(choice):
            return
        # An answer that has begun waits, since the worker that could go on with it may only be restarting.
        if (demand := choice.demand()).is_first_leg and unsupported(self.fleet.ready, demand):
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
        route = place(self.fleet.ready, demand, self._policy, self._random)
        return self.fleet.links[route.worker.address] if route else None

    async def rebalance(self) -> None:
        """A stream at a time, so that none waits behind another's KV."""
        while True:
            await asyncio.sleep(MOVE_SECONDS)
            ready = self.fleet.ready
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

    def _move_a_stream(self, giver: Worker) -> bool:
        """The one with the most tokens still to come."""
        link = self.fleet.links[giver.address]
        streams = [(leg.tokens_left, leg_id, leg) for leg_id, leg in link.legs.items() if isinstance(leg, Stream)]
        if not streams:
            return False
        left, leg_id, stream = max(streams)
        if moves := left >= FEWEST_TOKENS_LEFT and would_help(self.fleet.ready, giver, stream.demand(), self._policy):
            link.hand_back(leg_id)
        return moves

    def _no_worker(self, demand: Demand) -> Unavailable:
        if lacking := ", ".join(sorted(map(given_as, unsupported(self.fleet.ready, demand)))):
            return Unavailable(f"No worker that is ready supports {lacking}; upgrade the workers, or leave that out.")
        return Unavailable("No worker that could go on with this request is ready.")

    def _place(self, choice: Dispatchable, *, insist: bool = True) -> bool:
        alone = choice.must_run_alone
        if alone and self._alone:
            return False
        ready = [each for each in self.fleet.ready if each is not self._alone[1]] if self._alone else self.fleet.ready
        demand, excluded = choice.demand(), choice.excluded
        route = place(
            [each for each in ready if each not in excluded] if excluded else ready, demand, self._policy, self._random
        )
        if route is None and excluded and insist:
            route = place(ready, demand, self._policy, self._random)
        if route is None:
            choice.end_lease()  # a worker that is draining may have to exit before another can start
            return False
        link = self.fleet.links[route.worker.address]
        self._waiting.pop(choice, None)
        if alone:
            self._alone = choice, route.worker
            link.evict(Cause.ISOLATION)
        choice.start_leg(link, route)
        return True
