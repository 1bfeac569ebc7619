"""Steps that only repeat the last, which the simulator jumps over."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.cache_spec import RecurrentSpec, SlidingWindowSpec
from baton.core.step_cost import Window
from baton.engine.connector.meta import Transfer
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Chunk

# A leg's id is its request's number times this, plus its own.
LEGS_A_REQUEST = 2**20


def token_of(leg_id: int) -> int:
    """Prompts are zeros, and each answer repeats a token of its own, so that no two share a generated block."""
    return leg_id // LEGS_A_REQUEST + 1


def steady_steps(scheduler: Scheduler, chunks: list[Chunk], windows: Sequence[Window]) -> int:
    """How many steps, this one included, have the same streams. No request starts in them, and none is preempted."""
    config, kv_cache = scheduler.config, scheduler.kv_cache
    steps, size = config.max_len, config.block_size
    for chunk in chunks:
        sequence, end = chunk.sequence, chunk.end
        if end - chunk.start > 1 or end <= len(sequence.request.token_ids):
            return 1
        if sequence.final_length - end < steps:
            steps = sequence.final_length - end
    for window in windows:  # steps grow more slowly once it is full
        steps = min([steps, *(window.size - each.end + 1 for each in chunks if each.end < window.size)])
    # Whoever waits now goes on waiting, unless blocks come free before a request ends.
    may_admit = scheduler.waiting and len(scheduler.running) < config.max_num_seqs
    for index, group in enumerate(kv_cache.groups):
        slides = isinstance(group.spec, SlidingWindowSpec)
        if isinstance(group.spec, RecurrentSpec) or (slides and may_admit):  # so its tables stay as they are
            rooms = (group.room(each.sequence, each.sequence.tables[index]) - each.end + 1 for each in chunks)
            steps = min(steps, *rooms)
        elif len(chunks) * (steps // size + 1) > group.pool.num_free:
            steps = _steps_that_fit(chunks, index, size, group.pool.num_free, steps)
        if isinstance(group.spec, SlidingWindowSpec):  # its blocks are saved after the jump, and must still be there
            steps = min(steps, group.spec.window - size)
    return max(1, steps)


def _steps_that_fit(chunks: list[Chunk], group: int, block_size: int, free: int, most: int) -> int:
    held = sum(len(each.sequence.tables[group].ids) for each in chunks)

    def overflows(later_steps: int) -> bool:
        return sum(-(-(each.end + later_steps) // block_size) for each in chunks) - held > free

    return bisect_left(range(most), True, key=overflows)


@dataclass(eq=False, slots=True)
class Run:
    """Steps of the same sequences, each longer than the last by the time that its new KV takes to read."""

    chunks: list[Chunk]
    spans: list[tuple[int, int]]
    saves: list[Transfer]
    tokens: int
    start: float
    first_seconds: float
    growth: float
    steps: int

    def end_of(self, steps: int) -> float:
        return self.start + steps * (self.first_seconds + self.growth * (steps - 1) / 2)

    def steps_until(self, time: float) -> int:
        """Counting the one that is under way then."""
        return bisect_left(range(self.steps), time, 1, key=self.end_of)
