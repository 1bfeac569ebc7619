"""Chooses the total and then the ratio, for workers that can take each other's roles."""

import math

from baton_router.scaling.config import ScalingConfig
from baton_router.scaling.memory import COLOCATED, Memory
from baton_router.scaling.snapshot import Counts, Decision, Pools, Reason

# The gap between these two keeps a steady load from moving a count up and down.
GROW_ABOVE, SHRINK_BELOW = 1.05, 0.9
MOST_SHED = 0.25
# A change of roles must leave the pool that is worse off this much better off. So none is ever undone.
_SWAP_MARGIN = 1.1
# Two pools are more to run, so they must need this much less than one; and keep their place while they need no more.
_SPLIT_MARGIN = 1.2


def decide_together(memory: Memory, pools: Pools, config: ScalingConfig) -> Decision:
    counts, needs = memory.counts, memory.coming_needs()
    total, ready = sum(counts.values()), sum(pool.ready for pool in pools.values())
    is_split = _splits(memory, config)
    parts = ("prefill", "decode") if is_split else (COLOCATED,)
    detail = f"the load needs {needs['prefill']:.1f} prefill and {needs['decode']:.1f} decode workers"
    if not config.min_prefill:
        detail += f", or {needs[COLOCATED]:.1f} that do both"
    need = sum(needs[part] for part in parts)
    if is_split:  # decode workers take the prompts that a prefill pool has no time for, but nobody takes streams
        need = max(need, needs["decode"] + max(1, config.min_prefill), needs["prefill"] + config.min_decode - 1)

    fewest = config.min_decode + max(config.min_prefill, is_split)
    most = (config.gpu_budget or math.inf) // pools["decode"].gpus_per_worker
    most = min(most, config.most("decode") + (config.most("prefill") if is_split else 0))
    enough = memory.lasting_need(parts, config) / SHRINK_BELOW
    if is_split:
        enough = max(enough, memory.lasting_need(["decode"], config) / SHRINK_BELOW + max(1, config.min_prefill))
    if need > GROW_ABOVE * total:
        # Queues build while workers start, and overstate the need. So a fleet at most doubles before it is seen again.
        wanted = max(total, min(math.ceil(need / GROW_ABOVE), 2 * ready))
    else:
        wanted = total if enough >= total else max(math.ceil(enough), total - math.ceil(MOST_SHED * total))
    wanted = int(min(most, max(fewest, wanted)))

    chosen = _ratio(wanted, counts, needs, config) if is_split else {"prefill": 0, "decode": wanted}
    if wanted != total:
        ending = "" if wanted > total else f", and has needed fewer for {config.scale_down_delay} s"
        return Decision(chosen, Reason.GROWN if wanted > total else Reason.SHRUNK, detail + ending)
    if chosen != counts:
        taker = max(chosen, key=lambda role: chosen[role] - counts[role])
        return Decision(chosen, Reason.MOVED, f"{detail}, so {taker} takes running workers from the other pool")
    if memory.starting_since is not None:
        return Decision(counts, Reason.WAITING, f"{detail}, and some are still starting")
    if need > GROW_ABOVE * total:
        return Decision(counts, Reason.CAPPED, f"{detail}, but the limits or the budget allow no more")
    return Decision(counts, Reason.STEADY, detail)


def _splits(memory: Memory, config: ScalingConfig) -> bool:
    """Whether to have a prefill pool. It changes its mind only when every recent period agrees."""
    if config.min_prefill or not config.most("prefill"):
        return bool(config.min_prefill)
    has_pool, periods = bool(memory.counts["prefill"]), memory.needs[-memory.SETTLING_PERIODS :]
    margin = 1 if has_pool else _SPLIT_MARGIN
    pays = [
        margin * (max(1, needs["prefill"]) + max(1, needs["decode"])) < needs[COLOCATED]
        or needs[COLOCATED] > GROW_ABOVE * config.most("decode")
        for _, needs in periods
    ]
    can_split = (config.gpu_budget or math.inf) > config.min_decode and sum(memory.counts.values()) > config.min_decode
    return any(pays) if has_pool else all(pays) and can_split and len(pays) == memory.SETTLING_PERIODS


def _ratio(total: int, counts: Counts, needs: dict[str, float], config: ScalingConfig) -> Counts:
    def strain(prefill: int) -> float:
        return max(needs["prefill"] / prefill, needs["decode"] / (total - prefill))

    least = int(max(1, config.min_prefill, total - min(total, config.most("decode"))))
    allowed = range(least, int(min(config.most("prefill"), total - config.min_decode)) + 1)
    best, kept = min(allowed, key=strain), counts["prefill"]
    # While both pools have enough, there is nothing to gain.
    stays = total == sum(counts.values()) and kept in allowed and strain(kept) <= max(1, _SWAP_MARGIN * strain(best))
    return counts if stays else {"prefill": best, "decode": total - best}
