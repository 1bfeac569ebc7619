"""Chooses a worker within a pool, and where it gets the KV that it lacks."""

from random import Random
from statistics import fmean

from baton.core.parallel import Split
from baton_router.placement.snapshot import Demand, Policy, Route, Worker

# Computing what another worker has cached also delays those behind it and evicts their blocks.
UNCACHED_WEIGHT = 4
TYPICAL_ANSWER = 256
_NEAR_EQUAL = 1.01
# Until workers have measured them.
_SECONDS_PER_TOKEN, _LOAD_COST = 1e-3, 0.1
# However full of streams its steps are, a worker computes some of a prompt in each.
_LEAST_SPARE_SHARE = 0.05
# Fewer are computed sooner than a peer is asked.
_FEWEST_PULLED_TOKENS = 64
# An adapter must be read and copied to the device, and may push another out. It is priced as a prompt of this length.
_ADAPTER_TOKENS = 128


class Chooser:
    def __init__(self, workers: list[Worker], demand: Demand, policy: Policy, random: Random) -> None:
        self._workers, self._demand, self._policy, self._random = workers, demand, policy, random
        # Work is priced at the mean rate of like workers, or noise in the measurements would break every tie.
        rates: dict[Split | None, list[float]] = {}
        for worker in workers:
            if worker.seconds_per_token:
                rates.setdefault(worker.split, []).append(worker.seconds_per_token)
        self._rates = {split: fmean(own) for split, own in rates.items()}
        self._mean_rate = rate = fmean(self._rates.values()) if rates else _SECONDS_PER_TOKEN
        self._load_rate = _mean([worker.seconds_per_loaded_token for worker in workers]) or _LOAD_COST * rate
        self._pull_rate = _mean([worker.seconds_per_pulled_token for worker in workers]) or _LOAD_COST * rate
        hit_rate = policy.store_hit_rate if demand.is_first_leg else 1  # a later leg's blocks were just saved
        self._store_price = hit_rate * min(rate, self._load_rate) + (1 - hit_rate) * rate

        # A common prefix counts as cached everywhere. Otherwise the first worker to hold it would get every request.
        keys, common, visited = demand.keys, demand.common_blocks, demand.visited
        # A prompt that was handed back has only what was computed by then.
        self._leased = demand.holder.blocks.match(keys) if demand.holder and demand.is_first_leg else len(keys)
        self._cached: dict[Worker, int] = {}
        # By namespace. Workers save all that they compute, so the store may have whatever any of them has.
        self._stored: dict[str, int] = {}
        self._pullable: dict[str, int] = {}
        blocks = 0
        for worker in workers:
            # Where many hold a part of the prompt it is mostly the same part, so each match is the next one's guess.
            blocks = len(keys) if worker.address in visited else worker.blocks.match(keys, common, guess=blocks)
            self._cached[worker] = blocks
            if blocks and worker.namespace and blocks > self._stored.get(worker.namespace, 0):
                self._stored[worker.namespace] = blocks
            if blocks and worker.source and blocks > self._pullable.get(worker.model.kv_namespace, 0):
                self._pullable[worker.model.kv_namespace] = blocks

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
        return self._route(self._random.choice([worker for worker in near if worker.given == least]), hand_off)

    def is_full(self, worker: Worker) -> bool:
        return worker.load >= worker.max_num_seqs or worker.free_blocks * self._policy.block_size < self._demand.length

    def rate(self, worker: Worker) -> float:
        """Its seconds for a prompt's token."""
        return self._rates.get(worker.split, self._mean_rate)

    def spare_share(self, worker: Worker) -> float:
        """Of a step as long as the target, what its streams leave for prompts."""
        return max(_LEAST_SPARE_SHARE, 1 - worker.stream_seconds / self._policy.target_tpot)

    def link_seconds(self, worker: Worker, tokens: int, *, is_direct: bool) -> float:
        """Until it has loaded that many, after those that it is waiting for."""
        own = worker.seconds_per_pulled_token if is_direct else worker.seconds_per_loaded_token
        return (worker.loading_tokens + tokens) * (own or (self._pull_rate if is_direct else self._load_rate))

    def _route(self, worker: Worker, hand_off: bool) -> Route:
        demand, size, keys = self._demand, self._policy.block_size, self._demand.keys
        cached = len(keys) if worker.address in demand.visited else worker.blocks.match(keys)
        holder, reach = demand.holder, max(cached, self._leased)
        if not (holder and worker.can_pull(holder)):
            holder, reach = self._best_holder(worker, cached)
        if not holder:
            reach = max(cached, self._stored.get(worker.namespace, 0))
        # The store takes the place of a lease only where some worker could get the blocks in no other way.
        lease = worker.source is not None and not (
            worker.namespace
            and any(
                each.shares_store(worker) and each is not worker and not each.can_pull(worker) for each in self._workers
            )
        )
        return Route(worker, hand_off, cached * size, (reach - cached) * size, holder, lease)

    def _best_holder(self, worker: Worker, cached: int) -> tuple[Worker | None, int]:
        """Who has the most of the prompt, if pulling that is worth it; and how many blocks."""
        best, reach, keys = None, cached, self._demand.keys
        for other in self._workers if worker.source and self._pullable else ():
            if (blocks := other.blocks.match(keys, reach)) > reach and worker.can_pull(other):
                best, reach = other, blocks
        tokens = (reach - cached) * self._policy.block_size
        # A pull takes no time of the GPU's, for which others wait too.
        pays = self.link_seconds(worker, tokens, is_direct=True) < (1 + bool(worker.load)) * tokens * self.rate(worker)
        return (best, reach) if tokens >= _FEWEST_PULLED_TOKENS and pays else (None, cached)

    def _costs(self, pool: list[Worker], *, streams: bool) -> list[float]:
        """The predicted time to the first token, with uncached work weighted, and what other streams add after it."""
        demand, size, holder, costs = self._demand, self._policy.block_size, self._demand.holder, []
        answer = min(demand.total_len - demand.length, TYPICAL_ANSWER) if streams else 0
        for worker in pool:
            cached, rate = self._cached[worker], self._rates.get(worker.split, self._mean_rate)
            if holder:
                pullable = self._leased * worker.can_pull(holder)
            else:
                pullable = self._pullable.get(worker.model.kv_namespace, 0) if worker.source else 0
            stored = 0 if worker.store_failing else self._stored.get(worker.namespace, 0)
            reach, price = max(cached, stored), self._store_price
            if pullable >= reach:
                reach, price = pullable, min(rate, self._pull_rate)
            work = (reach - cached) * size * price + (demand.length - reach * size) * rate
            if demand.adapter and demand.adapter.digest not in worker.adapters:
                work += _ADAPTER_TOKENS * rate
            wait = worker.queued_tokens * (worker.seconds_per_token or rate) + worker.loading_tokens * price
            # Each stream beside this one adds about a token's work to each of its steps.
            costs.append(wait + UNCACHED_WEIGHT * work + (worker.load + worker.expected) * answer * rate)
        return costs


def _mean(rates: list[float]) -> float:
    """Of those that have been measured."""
    return sum(rates) / max(1, len(rates) - rates.count(0))
