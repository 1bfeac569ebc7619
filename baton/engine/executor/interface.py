"""What an engine needs of whatever runs its steps."""

from collections.abc import Callable, Sequence

from baton.engine.runner import Runner, Step
from baton.engine.sequence import Chunk, Samples
from baton.kernels.device import Device


class Executor:
    """By itself, it runs them in this process."""

    def __init__(self, runner: Runner, device: Device) -> None:
        self.runner, self._device = runner, device

    def forward(self, chunks: list[Chunk]) -> Step:
        return self.runner.forward(chunks)

    def sample(self, step: Step) -> Callable[[], Samples]:
        """Call it once the tokens of all earlier steps have been applied. Its result waits for this step's."""
        return self.runner.sample(step)

    def discard(self, steps: Sequence[Step]) -> None:
        """Wait for launched steps that will not be sampled, and for all else on the device."""
        for step in steps:
            step.logits()
        self._device.record().synchronize()
