"""Which experts each rank holds under expert parallelism, and the moves that even out their load."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Placement = NDArray[np.int64]
"""[ranks, slots]: the expert in each. The replicas of one share its tokens equally."""

Slot = tuple[int, int]
Move = dict[Slot, Slot]
"""For each slot that changes, the one whose weights it gets. They change together."""

# A move stalls a step, so it must take this share of the mean load off a rank.
_LEAST_GAIN = 0.02
_MOST_SWAPS = 16


def slots_per_rank(experts: int, redundant: int, ranks: int) -> int:
    return min(experts, -(-(experts + redundant) // ranks))


def first_placement(experts: int, redundant: int, ranks: int) -> Placement:
    return (np.arange(ranks * slots_per_rank(experts, redundant, ranks)) % experts).reshape(ranks, -1)


def slot_loads(placement: Placement, loads: Any) -> Any:
    return (loads / np.bincount(placement.flatten()))[placement]


def rebalance(placement: Placement, loads: Any) -> tuple[Placement, list[Move]]:
    """From each expert's count of tokens: spare slots go to the busiest experts, and then ranks swap some."""
    least = _LEAST_GAIN * loads.sum() / len(placement)
    moved, moves = placement.copy(), list[Move]()
    for plan in (_replicate, _swap):
        for move in plan(moved, loads, least):
            moves.append(move)
            for target, expert in [(target, moved[source]) for target, source in move.items()]:
                moved[target] = expert
    before, after = (slot_loads(each, loads).sum(1).max() for each in (placement, moved))
    return (moved, moves) if after < before - least else (placement, [])


def _replicate(placement: Placement, loads: Any, least: float) -> Iterator[Move]:
    """The caller applies each move to `placement` before it takes the next."""
    for _ in range(placement.size - len(loads)):
        replicas = np.bincount(placement.flatten())
        wanted = np.where(replicas < len(placement), loads / replicas, 0)
        with_one_less = np.where(replicas > 1, loads / np.maximum(replicas - 1, 1), np.inf)
        if wanted[hot := wanted.argmax()] <= with_one_less[cold := with_one_less.argmin()] + least:
            return
        target = min(np.argwhere(placement == cold).tolist(), key=lambda slot: hot in placement[slot[0]])
        yield {tuple(target): tuple(np.argwhere(placement == hot)[0].tolist())}


def _swap(placement: Placement, loads: Any, least: float) -> Iterator[Move]:
    for _ in range(_MOST_SWAPS):
        each = slot_loads(placement, loads)
        totals = each.sum(1)
        busiest = int(totals.argmax())
        shifted = each[busiest, :, None, None] - each  # [its slot, another rank, that one's slot]
        gains = np.minimum(shifted, (totals[busiest] - totals)[:, None] - shifted)
        if gains.max() <= least:
            return
        own, rank, slot = map(int, np.unravel_index(gains.argmax(), gains.shape))
        yield {(busiest, own): (rank, slot), (rank, slot): (busiest, own)}
