"""When KV moves ahead of a leg, and when a running stream moves to another worker."""

from dataclasses import replace
from random import Random

from baton_router.placement.policy import place
from baton_router.placement.snapshot import Demand, Policy, Worker

# A prompt's finished chunks are pulled each time that there are this many more tokens.
PREFETCH_TOKENS = 512
MOVE_SECONDS = 0.1
# A stream that will end sooner is not worth its KV's trip.
FEWEST_TOKENS_LEFT = 32
# A move must leave the giver no emptier than the taker.
_MARGIN = 2


def donors(workers: list[Worker]) -> list[Worker]:
    """Who should give up a stream, the most pressing first: prefill workers, and then the fullest for a newcomer."""
    takers = [each for each in workers if each.role == "decode" and not each.loading_tokens]
    givers = [
        giver
        for giver in workers
        if giver.streams and (giver.role == "prefill" or any(taker.is_newcomer for taker in takers))
        if any(taker.can_pull(giver) and _would_take(taker, giver) for taker in takers)
    ]
    return sorted(givers, key=lambda each: (each.role != "prefill", -each.load))


def would_help(workers: list[Worker], giver: Worker, stream: Demand, policy: Policy) -> bool:
    """Whether it would be placed where it is wanted. It may be too long for that worker, or be cached on another."""
    route = place([each for each in workers if each is not giver], replace(stream, holder=giver), policy, Random(0))
    return bool(route and route.worker.role == "decode" and (giver.role == "prefill" or route.worker.is_newcomer))


def settle_newcomers(workers: list[Worker], *, has_moved: bool) -> None:
    """One that was free to take a stream, and was given none, has its share."""
    for worker in () if has_moved else workers:
        worker.is_newcomer &= bool(worker.loading_tokens)


def _would_take(taker: Worker, giver: Worker) -> bool:
    # Room for two like it, so that the move causes no preemption.
    if taker.load + taker.expected >= taker.max_num_seqs or taker.free_blocks < 2 * giver.used_blocks / giver.streams:
        return False
    return giver.role == "prefill" or (taker.is_newcomer and taker.load + _MARGIN <= giver.load)
