"""Admits requests, places their legs, and records what each met."""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from baton.core.request import Output, Request
from baton_bench.summary import Outcome, Targets
from baton_planner.config import Tuning
from baton_planner.sim.clock import Clock
from baton_planner.sim.stepping import LEGS_A_REQUEST, token_of
from baton_planner.sim.traffic import Prompt
from baton_planner.sim.worker import SimWorker, Tally
from baton_router.placement.index import Popularity
from baton_router.placement.moves import (
    FEWEST_TOKENS_LEFT,
    MOVE_SECONDS,
    PREFETCH_TOKENS,
    donors,
    settle_newcomers,
    would_help,
)
from baton_router.placement.policy import context_limit, learn, place, streaming_pool
from baton_router.placement.snapshot import Demand, Policy, Route, Worker
from baton_router.serving.admission import admission_limit

TOO_LONG = "longer than the context or the KV pool (400)"
REFUSED = "refused for overload (429)"


@dataclass(slots=True)
class _Flight:
    prompt: Prompt
    common_blocks: int
    ids: "itertools.count[int]"
    visited: set[str] = field(default_factory=set)
    tally: Tally = field(default_factory=Tally)
    leg: tuple[SimWorker, int, Route] | None = None
    lease: tuple[SimWorker, int] | None = None
    taker: SimWorker | None = None
    """Who pulls its prompt's first chunks."""
    prefetched: int = 0
    is_prefetching: bool = False
    first_token: float | None = None
    cached_tokens: int = 0
    is_late: bool = False


class SimRouter:
    def __init__(self, clock: Clock, tuning: Tuning, targets: Targets, block_size: int) -> None:
        self.ready: dict[Worker, SimWorker] = {}
        self.outcomes: list[Outcome] = []
        self.misses = self.handoffs = self.peak_requests = self.moves = 0
        """A miss counts as soon as it is certain."""
        self.kept, self.missed = Counter[str](), Counter[str]()
        """The prompts that were not handed off, by reason; and the requests that missed, by target."""
        self._clock, self._targets, self._max_queued = clock, targets, tuning.max_queued_requests
        self._policy = Policy(
            name=tuning.routing_policy,
            min_handoff_tokens=tuning.min_handoff_tokens,
            target_ttft=targets.target_ttft,
            target_tpot=targets.target_tpot,
            block_size=block_size,
        )
        self._random, self._popularity = Random(0), Popularity()
        self._flights: dict[int, _Flight] = {}
        self._max_len = self._max_num_seqs = 0
        self._is_rebalancing = False

    def join(self, worker: SimWorker) -> None:
        """Also after a change of its role."""
        view = worker.view
        view.given = min((each.given for each in self.ready if each.role == view.role and each is not view), default=0)
        self.ready[view], view.is_newcomer = worker, view.role == "decode"
        self._measure()
        self._rebalance_soon()

    def leave(self, worker: SimWorker) -> None:
        del self.ready[worker.view]
        self._measure()
        for leg_id in worker.legs:
            worker.hand_back(leg_id)

    def arrive(self, number: int, prompt: Prompt) -> None:
        if len(self._flights) >= admission_limit(self._max_num_seqs, self._max_queued, 0):
            self._fail(prompt, REFUSED)
        elif prompt.length + prompt.answer_length > self._max_len:
            self._fail(prompt, TOO_LONG)
        else:
            common_blocks = self._popularity.count(prompt.keys, self._clock.now)
            flight = self._flights[number] = _Flight(prompt, common_blocks, itertools.count(number * LEGS_A_REQUEST))
            self.peak_requests = max(self.peak_requests, len(self._flights))
            self._place(flight)

    def on_progress(self, output: Output) -> None:
        flight, computed = self._flights[output.request_id // LEGS_A_REQUEST], output.computed_tokens
        if flight.is_prefetching or computed < flight.prefetched + PREFETCH_TOKENS or not flight.leg:
            return
        holder, prompt = flight.leg[0].view, flight.prompt
        taker = (
            flight.taker
            or self.ready[self._route(replace(self._demand(flight), is_first_leg=False, holder=holder)).worker]
        )
        if taker.view in self.ready and taker.view.can_pull(holder):
            taker.view.expected += not flight.taker
            request = replace(self._request(flight, computed + 1), source=holder.source, load_only=True)
            hashes = prompt.hashes[: computed // self._policy.block_size]
            taker.submit(request, hashes, flight.prefetched + 1, computed - flight.prefetched, Tally())
            flight.taker, flight.prefetched, flight.is_prefetching = taker, computed, True
            flight.visited.add(taker.view.address)

    def on_first_output(self, output: Output) -> None:
        flight = self._flights[output.request_id // LEGS_A_REQUEST]
        if flight.lease:
            flight.lease[0].end_lease(flight.lease[1])
            flight.lease = None
        if flight.first_token is None and flight.leg:
            flight.first_token, flight.cached_tokens = self._clock.now, output.cached_tokens
            flight.is_late = self._clock.now - flight.prompt.arrival > self._targets.target_ttft
            self.misses += flight.is_late
            self.missed.update(["ttft"] * flight.is_late)
            self._policy = learn(self._policy, flight.leg[2], output.cached_tokens)

    def on_leg_end(self, request_id: int) -> None:
        if not ((flight := self._flights.get(number := request_id // LEGS_A_REQUEST)) and flight.leg):
            return
        (worker, leg_id, route), tally = flight.leg, flight.tally
        if request_id != leg_id:
            flight.is_prefetching = False
        elif tally.tokens < flight.prompt.answer_length:
            if route.lease and flight.lease:
                worker.end_lease(leg_id)
            flight.lease = flight.lease or ((worker, leg_id) if route.lease else None)
            is_moved = not (route.hand_off and tally.tokens)
            if is_moved:
                flight.visited.discard(worker.view.address)
            self._place(flight, avoiding=worker.view if is_moved else None)
        else:
            self._end_prefetch(self._flights.pop(number))
            outcome = Outcome(
                sent=flight.prompt.arrival,
                first_token=flight.first_token,
                last_token=self._clock.now,
                prompt_tokens=flight.prompt.length,
                output_tokens=tally.tokens,
                cached_tokens=flight.cached_tokens,
                longest_gap=tally.longest_gap,
            )
            self.outcomes.append(outcome)
            self.misses += not (flight.is_late or self._targets.met_by(outcome))
            self.missed.update(name for name in self._targets.missed_by(outcome) if name != "ttft")

    def _demand(self, flight: _Flight) -> Demand:
        prompt, length = flight.prompt, flight.prompt.length + flight.tally.tokens
        keys = prompt.keys[: (length - 1) // self._policy.block_size]
        return Demand(
            keys=keys,
            length=length,
            total_len=prompt.length + prompt.answer_length,
            is_first_leg=not flight.tally.tokens,
            common_blocks=min(flight.common_blocks, len(keys)),
            visited=flight.visited,
            holder=flight.lease[0].view if flight.lease else None,
        )

    def _route(self, demand: Demand, avoiding: Worker | None = None) -> Route:
        for worker in self.ready.values():
            worker.refresh()
        others = [each for each in self.ready if each is not avoiding]
        route = place(others, demand, self._policy, self._random) or place(
            [*self.ready], demand, self._policy, self._random
        )
        assert route  # its length was checked, and a pool's workers are alike
        return route

    def _request(self, flight: _Flight, prompt_len: int) -> Request:
        leg_id = next(flight.ids)
        token_ids = [0] * prompt_len + [token_of(leg_id)] * flight.tally.tokens
        return Request(id=leg_id, token_ids=token_ids, prompt_len=prompt_len, params=flight.prompt.params)

    def _place(self, flight: _Flight, avoiding: Worker | None = None) -> None:
        self._end_prefetch(flight)
        route, generated = self._route(self._demand(flight), avoiding), flight.tally.tokens
        if not flight.leg:
            self.handoffs += route.hand_off
            self.kept.update([route.kept] if route.kept else [])
        source = route.holder.source if route.holder else None
        request = replace(
            self._request(flight, flight.prompt.length), hand_off=route.hand_off, lease=route.lease, source=source
        )
        flight.leg = (worker := self.ready[route.worker]), request.id, route
        flight.visited.add(route.worker.address)
        loaded = route.stored_tokens if generated or source else 0
        worker.submit(request, flight.prompt.hashes, route.cached_tokens, loaded, flight.tally)
        if route.worker.role == "prefill" and not route.hand_off:
            self._rebalance_soon()

    def _end_prefetch(self, flight: _Flight) -> None:
        if flight.taker:
            flight.taker.view.expected -= 1
            flight.taker = None

    def _rebalance_soon(self) -> None:
        if not self._is_rebalancing:
            self._is_rebalancing = True
            self._clock.after(MOVE_SECONDS, self._rebalance)

    def _rebalance(self) -> None:
        for worker in self.ready.values():
            worker.refresh()
        ready, self._is_rebalancing = [*self.ready], False
        has_moved = any(self._hand_back(self.ready[each]) for each in donors(ready))
        settle_newcomers(ready, has_moved=has_moved)
        self.moves += has_moved
        if any(each.is_newcomer or (each.role == "prefill" and self._streams(self.ready[each])) for each in ready):
            self._rebalance_soon()

    def _streams(self, worker: SimWorker) -> dict[int, int]:
        """The tokens that each has left."""
        flights = ((leg_id, self._flights.get(leg_id // LEGS_A_REQUEST)) for leg_id in worker.legs)
        return {
            leg_id: flight.prompt.answer_length - flight.tally.tokens
            for leg_id, flight in flights
            if flight and flight.leg and flight.leg[1] == leg_id and not (flight.leg[2].hand_off or flight.lease)
        }

    def _hand_back(self, worker: SimWorker) -> bool:
        streams = {leg_id: left for leg_id, left in self._streams(worker).items() if worker.legs[leg_id].tokens}
        leg_id = max(streams, key=streams.__getitem__, default=None)
        if leg_id is None or streams[leg_id] < FEWEST_TOKENS_LEFT:
            return False
        demand = self._demand(self._flights[leg_id // LEGS_A_REQUEST])
        if moves := would_help([*self.ready], worker.view, demand, self._policy):
            worker.hand_back(leg_id)
        return moves

    def _fail(self, prompt: Prompt, cause: str) -> None:
        self.outcomes.append(Outcome(sent=prompt.arrival, last_token=prompt.arrival, error=cause))
        self.misses += 1
        self.missed["failed"] += 1

    def _measure(self) -> None:
        self._max_len = context_limit([*self.ready])
        self._max_num_seqs = sum(worker.max_num_seqs for worker in streaming_pool([*self.ready]))
