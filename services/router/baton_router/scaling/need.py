"""How many workers one period's load needs, as a fraction, if the latency targets are to be met."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, linear_regression

from baton_router.scaling.snapshot import Work

StepCurve = Mapping[int, tuple[float, float]]
"""A number of streams on one worker, and the seconds of a step then: the latest such pair of each magnitude."""

# No worker is planned to be fuller than this, and no target makes it emptier than that.
_FULLEST, _EMPTIEST = 0.85, 0.4
# A full KV pool stops streams rather than slows them, and its use swings while a new worker starts.
_FULLEST_KV = 0.7
_BACKLOG_PERIODS = 4
# However low the target, a step may take this much longer than an empty one, since more workers cannot shorten that.
_ABOVE_FLOOR = 1.25
_FEWEST_TOKENS = 8


def return_loans(prefill: Sequence[Work], decode: Sequence[Work]) -> tuple[Sequence[Work], Sequence[Work]]:
    """A saturated prefill pool borrows idle decode workers. What they compute for it is its load, and not theirs."""
    busy = sum(work.prompt_tokens * work.seconds_per_token for work in prefill)
    if busy <= _FULLEST * sum(work.seconds for work in prefill):
        return prefill, decode
    factor = 1 + sum(work.prompt_tokens for work in decode) / sum(work.prompt_tokens for work in prefill)
    with_loans = [
        replace(work, prompt_tokens=factor * work.prompt_tokens, generated_tokens=factor * work.generated_tokens)
        for work in prefill
    ]
    return with_loans, [_without_prompts(work) for work in decode]


def _without_prompts(work: Work) -> Work:
    share = max(0, 1 - work.prompt_tokens * work.seconds_per_token / work.busy_seconds) if work.busy_seconds else 0
    return replace(
        work,
        busy_seconds=share * work.busy_seconds,
        running_seconds=share * work.running_seconds,
        block_seconds=share * work.block_seconds,
    )


def colocated_need(pool: Sequence[Work], curve: StepCurve, target_ttft: float, target_tpot: float) -> float:
    """Of workers that do both. Their prompts queue as a prefill pool's do, at the rate that their streams leave."""
    tokens = sum(work.prompt_tokens for work in pool)
    seconds = sum(max(work.prompt_seconds, work.prompt_tokens * work.seconds_per_token) for work in pool)
    prompts = [
        replace(work, generated_tokens=work.prompts, seconds_per_token=seconds / max(1, tokens)) for work in pool
    ]
    return max(prefill_need(prompts, target_ttft), decode_need(pool, curve, target_tpot))


def take_apart(pool: Sequence[Work]) -> tuple[Sequence[Work], Sequence[Work]]:
    """What two pools would have done in place of workers that do both."""

    def streams(work: Work) -> Work:
        if not (work.running_seconds and work.busy_seconds):
            return work
        # With no prompts beside them, the same streams would end that much sooner.
        share = work.stream_step_seconds / work.busy_seconds * work.generated_tokens / work.running_seconds
        share = min(1, share) or 1
        return replace(work, running_seconds=share * work.running_seconds, block_seconds=share * work.block_seconds)

    return [replace(work, generated_tokens=work.prompts) for work in pool], [*map(streams, pool)]


def prefill_need(pool: Sequence[Work], target_ttft: float) -> float:
    if not (rates := [work.seconds_per_token for work in pool if work.seconds_per_token]):
        return 0.0
    seconds_per_token, period = fmean(rates), max(work.seconds for work in pool)
    computed = sum(work.prompt_tokens for work in pool)
    # What was computed is no measure of demand once the pool is saturated. What arrived is.
    arrived = max(0, computed + sum(work.queue_growth for work in pool))
    backlog = sum(work.queued_tokens for work in pool) / _BACKLOG_PERIODS
    prompts = max(1, sum(work.generated_tokens for work in pool))  # a prefill worker samples one token of each
    # In an M/M/1 queue, nine in ten are done within ln(10) service times, divided by the idle share.
    busy_share = 1 - math.log(10) * (computed / prompts * seconds_per_token) / target_ttft
    busy = (arrived + backlog) * seconds_per_token / period
    # A prompt goes to whichever worker is free, so the spare ones need grow only as the root of the busy ones.
    spare = min(busy, math.sqrt(busy)) * (1 / max(_EMPTIEST, busy_share) - 1)
    return max(busy / _FULLEST, busy + spare)


def decode_need(pool: Sequence[Work], curve: StepCurve, target_tpot: float) -> float:
    if not (running := sum(work.running_seconds for work in pool)):
        return 0.0
    streams = (running + sum(work.waiting_seconds for work in pool)) / max(work.seconds for work in pool)
    room = _FULLEST * fmean(work.max_num_seqs for work in pool)
    if blocks_per_stream := sum(work.block_seconds for work in pool) / running:
        room = min(room, _FULLEST_KV * fmean(work.blocks for work in pool) / blocks_per_stream)
    if tokens := sum(work.generated_tokens for work in pool):
        batch, step_seconds = running / sum(work.busy_seconds for work in pool), running / tokens
        slope = _seconds_per_stream(batch, step_seconds, curve)
        # With no slope yet, a step is taken to have no fixed cost, which errs toward more workers.
        room = min(room, _streams_within(target_tpot, batch, step_seconds, slope or step_seconds / batch))
        # On fuller workers each answer would take longer, so the same arrivals would make more streams.
        streams *= max(1, 1 + (slope or 0) * (room - batch) / step_seconds)
    return streams / max(1, room)


def extend_curve(curve: StepCurve, pool: Sequence[Work]) -> StepCurve:
    points = [
        (work.running_seconds / work.busy_seconds, work.running_seconds / work.generated_tokens)
        for work in pool
        if work.busy_seconds and work.generated_tokens >= _FEWEST_TOKENS
    ]
    return {**curve, **{round(2 * math.log2(batch)): (batch, seconds) for batch, seconds in points}}


def _seconds_per_stream(batch: float, step_seconds: float, curve: StepCurve) -> float | None:
    """What one more adds to a step. None until batches of unlike sizes have been seen."""
    batches, seconds = [point[0] for point in curve.values()], [point[1] for point in curve.values()]
    if not batches or max(batches) < 1.5 * min(batches):
        return None
    most = step_seconds / batch
    return min(most, max(linear_regression(batches, seconds).slope, most / 100))


def _streams_within(target: float, batch: float, step_seconds: float, slope: float) -> float:
    """How many streams a worker can run within the target. The line goes through the present, however old its slope."""
    floor = step_seconds - slope * batch
    # The line is not trusted far beyond what has been seen.
    trusted = max(2 * batch, batch * target / step_seconds)
    return min(trusted, (max(target, _ABOVE_FLOOR * floor) - floor) / slope)
