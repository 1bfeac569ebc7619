"""Chooses the pool for a leg, and the worker within it."""

from dataclasses import replace
from random import Random

from baton_router.placement.snapshot import Demand, Policy, Route, Worker

# Computing what another worker has cached also delays those behind it and evicts their blocks.
UNCACHED_WEIGHT = 4
# A pool with a wait this long borrows an idle worker from the other.
SWAMPED_SECONDS = 1.0
_NEAR_EQUAL = 1.05
# Until workers have measured them.
_SECONDS_PER_TOKEN, _LOAD_COST = 1e-3, 0.1
_TYPICAL_ANSWER = 256
_HIT_RATE_STEP = 0.2
# With no evidence, belief in the store comes back at this rate, so that it is tried again.
_HIT_RATE_RECOVERY = 0.002


def place(workers: list[Worker], demand: Demand, policy: Policy, random: Random) -> Route | None:
    """None if no worker could take it."""
    workers = [worker for worker in workers if demand.features <= worker.features]
    chooser = _Chooser(workers, demand, policy, random)
    prefill_pool = [worker for worker in workers if worker.role == "prefill"]
    stand_ins = [worker for worker in prefill_pool if worker.max_len >= demand.total_len]
    decoders = [worker for worker in workers if worker.role == "decode" and worker.max_len >= demand.total_len]
    if not decoders:
        return chooser.choose(stand_ins, hand_off=False) if stand_ins else None

    always, decode = policy.min_handoff_tokens == 0, chooser.choose(decoders, hand_off=False)
    idle_stand_ins = [worker for worker in stand_ins if not worker.load]
    if not always and idle_stand_ins and all(map(chooser.is_full, decoders)):
        return chooser.choose(idle_stand_ins, hand_off=False)
    is_small = demand.length - decode.cached_tokens < policy.min_handoff_tokens
    if not demand.is_first_leg or is_small:
        return decode

    namespaces = {worker.namespace for worker in decoders if always or chooser.loading_pays(worker)} - {""}
    prefillers = [
        worker
        for worker in prefill_pool
        if worker.namespace in namespaces and worker.max_len > demand.length and (always or not worker.store_failing)
    ]
    if not prefillers:
        return decode
    prefill = chooser.choose(prefillers, hand_off=True)
    if not always and chooser.wait(prefill.worker) > SWAMPED_SECONDS:
        idle_decoders = [worker for worker in decoders if not (worker.load or worker.shares_cores)]
        return chooser.choose(idle_decoders, hand_off=False) if idle_decoders else prefill
    return prefill


def unsupported(workers: list[Worker], demand: Demand) -> frozenset[str]:
    """The features that the most able worker lacks for it."""
    return min((demand.features - worker.features for worker in workers), key=len, default=frozenset())


def learn(policy: Policy, route: Route, cached_tokens: int) -> Policy:
    """Take in how much of a prompt its first leg did not have to compute."""
    rate = policy.store_hit_rate
    if route.stored_tokens:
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
    namespaces = {worker.namespace for worker in workers if worker.role == "decode"}
    return [each for each in workers if each.role == "prefill" and namespaces and each.namespace not in namespaces]


class _Chooser:
    def __init__(self, workers: list[Worker], demand: Demand, policy: Policy, random: Random) -> None:
        self._demand, self._policy, self._random = demand, policy, random
        # Uncached work is priced at the fleet's mean rate, or noise in the measurements would break every tie.
        rates = [worker.seconds_per_token for worker in workers if worker.seconds_per_token]
        self._rate = sum(rates) / len(rates) if rates else _SECONDS_PER_TOKEN
        rates = [worker.seconds_per_loaded_token for worker in workers if worker.seconds_per_loaded_token]
        load_rate = min(self._rate, sum(rates) / len(rates)) if rates else _LOAD_COST * self._rate
        hit_rate = policy.store_hit_rate if demand.is_first_leg else 1  # a later leg's blocks were just saved
        self._store_price = hit_rate * load_rate + (1 - hit_rate) * self._rate

        # A common prefix counts as cached everywhere. Otherwise the first worker to hold it would get every request.
        keys, common, visited = demand.keys, demand.common_blocks, demand.visited
        self._cached: dict[Worker, int] = {}
        # Workers save all that they compute, so the store may have whatever any of them has.
        self._stored: dict[str, int] = {}
        blocks = 0
        for worker in workers:
            # Where many hold a part of the prompt it is mostly the same part, so each match is the next one's guess.
            blocks = len(keys) if worker.address in visited else worker.blocks.match(keys, common, guess=blocks)
            self._cached[worker] = blocks
            if blocks and worker.namespace and blocks > self._stored.get(worker.namespace, 0):
                self._stored[worker.namespace] = blocks

    def choose(self, pool: list[Worker], *, hand_off: bool) -> Route:
        visited, size = self._demand.visited, self._policy.block_size
        if self._policy.name != "prefix-aware":
            pool = [worker for worker in pool if worker.address in visited] or pool
            costs = [float(worker.load if self._policy.name == "least-loaded" else 0) for worker in pool]
            good_enough = min(costs)
        else:
            if not hand_off:
                pool = [worker for worker in pool if not self.is_full(worker)] or pool
            costs = self._costs(pool, streams=not hand_off)
            good_enough = min(costs) * _NEAR_EQUAL + size * self._store_price
        # At random among equals, so that routers that see the same fleet do not all pick the same worker.
        near = [worker for worker, cost in zip(pool, costs, strict=True) if cost <= good_enough]
        least = min(worker.given for worker in near)
        chosen = self._random.choice([worker for worker in near if worker.given == least])
        cached = len(self._demand.keys) if chosen.address in visited else chosen.blocks.match(self._demand.keys)
        stored = max(0, self._stored.get(chosen.namespace, 0) - cached)
        return Route(chosen, hand_off, cached * size, stored * size)

    def is_full(self, worker: Worker) -> bool:
        return worker.load >= worker.max_num_seqs or worker.free_blocks * self._policy.block_size < self._demand.length

    def wait(self, worker: Worker) -> float:
        return worker.queued_tokens * (worker.seconds_per_token or self._rate)

    def loading_pays(self, worker: Worker) -> bool:
        return not worker.store_failing and worker.seconds_per_loaded_token < (worker.seconds_per_token or self._rate)

    def _costs(self, pool: list[Worker], *, streams: bool) -> list[float]:
        """The predicted time to the first token, with uncached work weighted, and what other streams add after it."""
        demand, rate, size, costs = self._demand, self._rate, self._policy.block_size, []
        # Each stream beside this one adds about a token's work to each of its steps.
        per_neighbour = min(demand.total_len - demand.length, _TYPICAL_ANSWER) * rate if streams else 0.0
        for worker in pool:
            cached = self._cached[worker]
            reach = cached if worker.store_failing else self._stored.get(worker.namespace, cached)
            work = (reach - cached) * size * self._store_price + (demand.length - reach * size) * rate
            costs.append(self.wait(worker) + UNCACHED_WEIGHT * work + worker.load * per_neighbour)
        return costs
