"""The positions of a row's best scores, in one pass and with no sort.

Scores that beat the cut so far join a list of candidates. When that fills up, bisection finds a new cut, and only the
best stay. The list is always in order of position, which settles ties.
"""

import triton
import triton.language as tl

from baton.kernels.cuda.common import wait_for_inputs

_BELOW_ALL = tl.constexpr(-(2**31))


def candidate_room(top_k: int) -> int:
    return max(64, 4 * int(triton.next_power_of_2(top_k)))


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Integers that compare as the scores do. Both zeros become 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["begin", "first"])
def select_best(
    scores: tl.tensor,
    candidates: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    positions: tl.tensor,
    begin: tl.int32,
    first: tl.int32,
    LONGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """For one token. A candidate is an int64, with its score in the high half and its position in the low."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    token = begin + row
    if tl.load(owners + token) < 0:
        return
    own, span, best = tl.load(positions + token).to(tl.int32), tl.arange(0, ROOM // 2), tl.arange(0, ROOM // 4)
    oldest, listed = tl.minimum(own, first), candidates + row * ROOM
    tl.store(counts + token, tl.minimum(own + 1 - oldest, TOP_K))
    if own + 1 - oldest <= TOP_K:  # it has no scores
        tl.store(chosen + token * TOP_K + best, oldest + best, best < TOP_K)
        return

    count, cut = tl.zeros([], tl.int32), tl.full([], _BELOW_ALL, tl.int32)
    for base in range(0, own + 1, ROOM // 2):
        seen = base + span
        values = tl.load(scores + row * LONGEST + seen, seen < LONGEST, _BELOW_ALL)
        is_better = (values > cut) & (seen >= oldest) & (seen <= own)
        count += _append(listed + count, values.to(tl.int64) << 32 | seen, is_better)
        if (count > ROOM // 2) | (base + ROOM // 2 > own):
            count, cut = _keep_best(listed, count, TOP_K, ROOM)
    tl.store(chosen + token * TOP_K + best, tl.load(listed + best).to(tl.int32), best < TOP_K)


@triton.jit
def _append(at: tl.tensor, entries: tl.tensor, kept: tl.tensor) -> tl.tensor:
    places = tl.cumsum(kept.to(tl.int32)) - 1
    count = tl.max(places) + 1
    tl.debug_barrier()  # they may have been read from the same places
    tl.store(at + places, entries, kept)
    tl.debug_barrier()
    return count


@triton.jit
def _keep_best(listed: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, ROOM: tl.constexpr) -> tl.tuple:
    """Returns the new count and cut."""
    each = tl.arange(0, ROOM)
    values = tl.where(each < count, (tl.load(listed + each) >> 32).to(tl.int32), _BELOW_ALL)
    # At least TOP_K reach the cut. It rises until no more do, or only those that tie with it.
    cut, step, reaching = tl.full([], _BELOW_ALL, tl.int64), tl.full([], 2**31, tl.int64), tl.full([], ROOM, tl.int32)
    while (step > 0) & (reaching > TOP_K):
        higher = tl.sum((values >= (cut + step).to(tl.int32)).to(tl.int32))
        cut, reaching = tl.where(higher >= TOP_K, cut + step, cut), tl.where(higher >= TOP_K, higher, reaching)
        step //= 2
    least = cut.to(tl.int32)
    kept, ties = tl.zeros([], tl.int32), TOP_K - tl.sum((values > least).to(tl.int32))
    for base in range(0, count, ROOM // 4):  # all of them at once would not fit the registers
        some = base + tl.arange(0, ROOM // 4)
        entries = tl.load(listed + some, some < count, 0)
        scores = (entries >> 32).to(tl.int32)
        is_above, is_tied = (some < count) & (scores > least), (some < count) & (scores == least)
        kept += _append(listed + kept, entries, is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32)) <= ties)))
        ties -= tl.sum(is_tied.to(tl.int32))
    return kept, least
