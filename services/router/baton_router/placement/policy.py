"""Chooses the pool for a leg, by what each way would cost this request and the streams beside it."""

from dataclasses import replace
from random import Random

from baton_router.placement.chooser import TYPICAL_ANSWER, Chooser
from baton_router.placement.snapshot import Demand, Kept, Policy, Route, Worker

# A price is a delay as a share of the target that it counts against. Missing a target costs this much more.
MISS_PRICE = 4
# Predictions are rough, so that price is charged bit by bit from this share of the target on.
_RISKY_SHARE = 0.6
_HIT_RATE_STEP = 0.2
# With no evidence, belief in the store comes back at this rate, so that it is tried again.
_HIT_RATE_RECOVERY = 0.002


def place(workers: list[Worker], demand: Demand, policy: Policy, random: Random) -> Route | None:
    """None if no worker could take it."""
    able = [*filter(demand.suits, workers)]
    workers = [worker for worker in able if demand.model.may_be(worker.model)] or able
    chooser = Chooser(workers, demand, policy, random)
    prefill_pool = [worker for worker in workers if worker.role == "prefill"]
    stand_ins = [worker for worker in prefill_pool if worker.max_len >= demand.total_len]
    decoders = [worker for worker in workers if worker.role == "decode" and worker.max_len >= demand.total_len]

    def keep(route: Route, reason: Kept) -> Route:
        return replace(route, kept=reason) if demand.is_first_leg else route

    if not decoders:
        return keep(chooser.choose(stand_ins, hand_off=False), Kept.NO_PATH) if stand_ins else None

    if holder := demand.holder:
        decoders = [
            each for each in decoders if each is holder or _can_hand_off(holder, each, insists=True)
        ] or decoders
    always, local = policy.min_handoff_tokens == 0, chooser.choose(decoders, hand_off=False)
    if not always and chooser.is_full(local.worker) and all(map(chooser.is_full, decoders)):
        # A stream cuts a worker's steps short, so it goes only where it holds up no prompt.
        spare = [worker for worker in stand_ins if not (worker.queued_tokens or chooser.is_full(worker))]
        if spare:
            return keep(chooser.choose(spare, hand_off=False), Kept.DECODE_FULL)
    if not (demand.is_first_leg and prefill_pool):
        return keep(local, Kept.NO_PREFILL_POOL)
    if _to_compute(local, demand) < policy.min_handoff_tokens:
        return keep(local, Kept.FEW_TOKENS)
    # A neighbour's steps would stop its streams, which its own steps carry along.
    if local.worker.shares_cores and local.worker.load and not always:
        return keep(local, Kept.SHARED_CORES)

    takers = [local.worker, *decoders]
    prefillers = {
        worker: taker
        for worker in prefill_pool
        if worker.max_len > demand.length
        if (taker := next((each for each in takers if _can_hand_off(worker, each, insists=always)), None))
    }
    if not prefillers:
        return keep(local, Kept.NO_PATH)
    remote = chooser.choose(list(prefillers), hand_off=True)
    prices = _Prices(chooser, demand, policy)
    taker = prefillers[remote.worker]
    own, prefill, trip = (
        prices.local(local, remote.worker),
        prices.prefill(remote),
        prices.trip(remote, taker, local),
    )
    if always or prefill + trip <= own:
        return remote
    if prefill <= own:
        return keep(local, Kept.SLOW_LINK)
    return keep(local, Kept.PREFILL_BUSY if remote.worker.queued_tokens else Kept.DECODE_QUICKER)


def unsupported(workers: list[Worker], demand: Demand) -> frozenset[str]:
    """The features that the most able worker lacks for it."""
    return min((demand.features - worker.features for worker in workers), key=len, default=frozenset())


def learn(policy: Policy, route: Route, cached_tokens: int) -> Policy:
    """Take in how much of a prompt its first leg did not have to compute."""
    rate = policy.store_hit_rate
    if route.stored_tokens and not route.holder:
        found = min(1, max(0, cached_tokens - route.cached_tokens) / route.stored_tokens)
        rate += _HIT_RATE_STEP * (found - rate)
    return replace(policy, store_hit_rate=min(1, rate + _HIT_RATE_RECOVERY))


def context_limit(workers: list[Worker]) -> int:
    return max(worker.max_len for worker in streaming_pool(workers))


def streaming_pool(workers: list[Worker]) -> list[Worker]:
    """The decode pool, or the prefill pool while that is gone."""
    return [worker for worker in workers if worker.role == "decode"] or workers


def stranded(workers: list[Worker]) -> list[Worker]:
    """The prefill workers whose KV is of no use to the decode pool."""
    decoders = [worker for worker in workers if worker.role == "decode"]
    prefill_pool = [worker for worker in workers if worker.role == "prefill" and decoders]
    return [
        worker for worker in prefill_pool if not any(_can_hand_off(worker, each, insists=True) for each in decoders)
    ]


def _can_hand_off(giver: Worker, taker: Worker, *, insists: bool) -> bool:
    store_works = insists or not (giver.store_failing or taker.store_failing)
    return taker.can_pull(giver) or (store_works and taker.shares_store(giver))


def _to_compute(route: Route, demand: Demand) -> int:
    """A hit that ends inside an image spares the tower nothing, so all of that image counts."""
    hit = route.cached_tokens + (route.stored_tokens if route.holder else 0)
    return demand.length - next((start for start, end in demand.images if start < hit < end), hit)


class _Prices:
    def __init__(self, chooser: Chooser, demand: Demand, policy: Policy) -> None:
        self._chooser, self._demand, self._policy = chooser, demand, policy
        self._typical_seconds = policy.target_tpot * TYPICAL_ANSWER

    def local(self, route: Route, neighbour: Worker) -> float:
        """The GPU time that its prompt takes delays each stream on that worker, and one more that may come."""
        worker = route.worker
        seconds = _to_compute(route, self._demand) * self._chooser.rate(worker)
        first_token = self._first_token(route, neighbour.queued_tokens if worker.shares_cores else 0)
        return _price(first_token, self._policy.target_ttft) + (worker.load + 1) * seconds / self._typical_seconds

    def prefill(self, route: Route) -> float:
        return _price(self._first_token(route), self._policy.target_ttft)

    def trip(self, route: Route, taker: Worker, local: Route) -> float:
        """Its KV's trip is a gap in its stream, which the steps after it must make up for."""
        demand, policy = self._demand, self._policy
        if (answer := demand.total_len - demand.length - 1) < 1:
            return 0
        tokens = demand.length - (local.cached_tokens if taker is local.worker else 0)
        gap = self._chooser.link_seconds(taker, tokens, is_direct=route.lease)
        slack = min(answer, TYPICAL_ANSWER) * policy.target_tpot * self._chooser.spare_share(taker)
        return gap / self._typical_seconds + _risk(gap / slack)

    def _first_token(self, route: Route, on_same_cores: int = 0) -> float:
        worker, chooser = route.worker, self._chooser
        tokens = worker.queued_tokens + on_same_cores + _to_compute(route, self._demand)
        pull = chooser.link_seconds(worker, route.stored_tokens, is_direct=True) if route.holder else 0
        return pull + tokens * chooser.rate(worker) / chooser.spare_share(worker)


def _price(seconds: float, target: float) -> float:
    return seconds / target + _risk(seconds / target)


def _risk(share: float) -> float:
    return MISS_PRICE * min(1, max(0, share - _RISKY_SHARE) / (1 - _RISKY_SHARE))
