"""The executor over several ranks."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from baton.core.errors import BatonError
from baton.engine.executor.interface import Executor
from baton.engine.executor.processes import RankProcesses
from baton.engine.executor.rank_runner import RankRunner
from baton.engine.runner import Step
from baton.engine.sequence import Chunk, Samples
from baton.kernels.device import Device


class MultiprocExecutor(Executor):
    """It announces each step to the other ranks, under the eye of their watchdog. They end when it is collected."""

    def __init__(self, runner: RankRunner, device: Device, processes: RankProcesses) -> None:
        super().__init__(runner, device)
        self._processes = processes
        runner.start_announcing()
        weakref.finalize(self, processes.close)

    def forward(self, chunks: list[Chunk]) -> Step:
        if self.runner.images:  # the tower shows the watchdog no progress, so it runs first
            self.runner.images.run_tower(chunks)
        with self._processes.waiting():
            return super().forward(chunks)

    def sample(self, step: Step) -> Callable[[], Samples]:
        processes = self._processes
        with processes.waiting():
            read = super().sample(step)

        def wait() -> Samples:
            with processes.waiting():
                return read()

        return wait

    def discard(self, steps: Sequence[Step]) -> None:
        with suppress(BatonError), self._processes.waiting():  # the ranks may be gone
            super().discard(steps)
