"""Admits requests, places their legs, and records what each met."""

from dataclasses import dataclass, field
from random import Random

from baton.core.request import Output, Request
from baton_bench.summary import Outcome, Targets
from baton_planner.config import Tuning
from baton_planner.sim.clock import Clock
from baton_planner.sim.stepping import token_of
from baton_planner.sim.traffic import Prompt
from baton_planner.sim.worker import SimWorker
from baton_router.placement.index import Popularity
from baton_router.placement.policy import context_limit, learn, place, streaming_pool
from baton_router.placement.snapshot import Demand, Policy, Route, Worker
from baton_router.serving.admission import admission_limit

TOO_LONG = "longer than the context or the KV pool (400)"
REFUSED = "refused for overload (429)"


@dataclass(slots=True)
class _Flight:
    prompt: Prompt
    common_blocks: int
    visited: set[str] = field(default_factory=set)
    route: Route | None = None
    first_token: float | None = None
    cached_tokens: int = 0
    is_late: bool = False


class SimRouter:
    def __init__(self, clock: Clock, tuning: Tuning, targets: Targets, block_size: int) -> None:
        self.ready: dict[Worker, SimWorker] = {}
        self.outcomes: list[Outcome] = []
        self.misses = self.handoffs = self.peak_requests = 0
        """A miss counts as soon as it is certain."""
        self._clock, self._targets, self._max_queued = clock, targets, tuning.max_queued_requests
        self._policy = Policy(
            name=tuning.routing_policy, min_handoff_tokens=tuning.min_handoff_tokens, block_size=block_size
        )
        self._random, self._popularity = Random(0), Popularity()
        self._flights: dict[int, _Flight] = {}
        self._max_len = self._max_num_seqs = 0

    def join(self, worker: SimWorker) -> None:
        view = worker.view
        view.given = min((each.given for each in self.ready if each.role == view.role), default=0)
        self.ready[view] = worker
        self._measure()

    def leave(self, worker: SimWorker) -> None:
        del self.ready[worker.view]
        self._measure()
        for flight in self._flights.values():
            flight.visited.discard(worker.view.address)
        worker.drain()

    def arrive(self, request_id: int, prompt: Prompt) -> None:
        if len(self._flights) >= admission_limit(self._max_num_seqs, self._max_queued, 0):
            self._fail(prompt, REFUSED)
        elif prompt.length + prompt.answer_length > self._max_len:
            self._fail(prompt, TOO_LONG)
        else:
            self._flights[request_id] = _Flight(prompt, self._popularity.count(prompt.keys, self._clock.now))
            self.peak_requests = max(self.peak_requests, len(self._flights))
            self._place(request_id, 0)

    def on_first_token(self, output: Output) -> None:
        flight = self._flights[output.request_id]
        flight.first_token, flight.cached_tokens = self._clock.now, output.cached_tokens
        flight.is_late = self._clock.now - flight.prompt.arrival > self._targets.target_ttft
        self.misses += flight.is_late
        if flight.route:
            self._policy = learn(self._policy, flight.route, output.cached_tokens)

    def on_leg_end(self, request_id: int, generated: int) -> None:
        flight = self._flights[request_id]
        if generated < flight.prompt.answer_length:
            self._place(request_id, generated)
            return
        del self._flights[request_id]
        outcome = Outcome(
            sent=flight.prompt.arrival,
            first_token=flight.first_token,
            last_token=self._clock.now,
            prompt_tokens=flight.prompt.length,
            output_tokens=generated,
            cached_tokens=flight.cached_tokens,
        )
        self.outcomes.append(outcome)
        self.misses += not (flight.is_late or self._targets.met_by(outcome))

    def _place(self, request_id: int, generated: int) -> None:
        flight = self._flights[request_id]
        prompt, length = flight.prompt, flight.prompt.length + generated
        keys = prompt.keys[: (length - 1) // self._policy.block_size]
        demand = Demand(
            keys=keys,
            length=length,
            total_len=prompt.length + prompt.answer_length,
            is_first_leg=not generated,
            common_blocks=min(flight.common_blocks, len(keys)),
            visited=flight.visited,
        )
        for worker in self.ready.values():
            worker.refresh()
        route = flight.route = place([*self.ready], demand, self._policy, self._random)
        assert route  # its length was checked, a pool's workers are alike, and the decode pool is never empty
        flight.visited.add(route.worker.address)
        self.handoffs += route.hand_off
        token_ids = [0] * prompt.length
        token_ids += [token_of(request_id)] * generated
        request = Request(
            id=request_id, token_ids=token_ids, prompt_len=prompt.length, params=prompt.params, hand_off=route.hand_off
        )
        loaded = route.stored_tokens if generated else 0
        self.ready[route.worker].submit(request, prompt.hashes, route.cached_tokens, loaded)

    def _fail(self, prompt: Prompt, cause: str) -> None:
        self.outcomes.append(Outcome(sent=prompt.arrival, last_token=prompt.arrival, error=cause))
        self.misses += 1

    def _measure(self) -> None:
        self._max_len = context_limit([*self.ready])
        self._max_num_seqs = sum(worker.max_num_seqs for worker in streaming_pool([*self.ready]))
