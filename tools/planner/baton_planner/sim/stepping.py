"""The real scheduler, with two shortcuts: prompts come hashed, and steps that only repeat the last are jumped over."""

from bisect import bisect_left
from dataclasses import dataclass

from baton.core.request import Request
from baton.engine.scheduler import Connector, Scheduler, SchedulerConfig
from baton.engine.sequence import Chunk, Sequence


def token_of(request_id: int) -> int:
    """Prompts are zeros, and each answer repeats a token of its own, so that no two share a generated block."""
    return request_id + 1


class JumpingScheduler(Scheduler):
    def __init__(self, config: SchedulerConfig, connector: Connector) -> None:
        super().__init__(config, connector)
        self._given_hashes: list[bytes] = []
        self._preempted = False

    def add_hashed(self, request: Request, hashes: list[bytes]) -> None:
        self._given_hashes = hashes
        self.add(request)

    def schedule(self) -> list[Chunk]:
        before = self._totals["preemptions"]
        chunks = super().schedule()
        self._preempted = self._totals["preemptions"] > before
        return chunks

    def steady_steps(self, chunks: list[Chunk]) -> int:
        """How many steps, this one included, have the same streams. No request starts in them, and none is preempted.

        Whoever waits now goes on waiting, since max_num_seqs and blocks come free only when a request ends.
        """
        if self._preempted:
            return 1
        steps = self.config.max_len
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.end
            if end - chunk.start > 1 or end <= len(sequence.request.token_ids):
                return 1
            if sequence.final_length - end < steps:
                steps = sequence.final_length - end
        size, free = self.config.block_size, self.pool.num_blocks - self.pool.num_used
        if len(chunks) * (steps // size + 1) <= free:
            return steps

        def overflows(later_steps: int) -> bool:
            return sum(-(-(each.end + later_steps) // size) - len(each.sequence.block_ids) for each in chunks) > free

        return bisect_left(range(steps), True, key=overflows)

    def jump(self, chunks: list[Chunk], steps: int) -> None:
        """Apply the step and schedule the next, that many times."""
        size = self.config.block_size
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.token_ids += [token_of(sequence.request.id)] * steps
            sequence.num_tokens += steps
            sequence.num_computed += steps
            if sequence.num_computed // size > (chunk.end - 1) // size:
                self.reserve(chunk, steps)
                self._record_blocks(sequence)
        self._totals["generated_tokens"] += steps * len(chunks)

    def _record_blocks(self, sequence: Sequence) -> None:
        if self._given_hashes:
            sequence.block_hashes, self._given_hashes = self._given_hashes[:], []
        super()._record_blocks(sequence)


@dataclass(eq=False, slots=True)
class Run:
    """Steps of the same sequences, each longer than the last by the time that its new KV takes to read."""

    chunks: list[Chunk]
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
