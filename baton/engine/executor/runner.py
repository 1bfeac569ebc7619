"""A runner for one rank's share of the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.engine.executor.crew import Crew
from baton.engine.executor.links import Command, Links
from baton.engine.runner import Runner, Shape, Step
from baton.engine.sequence import Chunk, Samples
from baton.kernels.interface import Batch, LayerKV, Sampling


class RankRunner(Runner):
    """At start every rank rehearses the same steps by itself. From `lead` on, rank 0 announces each one.

    The first stage has the head as well as the embedding. So the last stage sends back a hidden state for each sample,
    which is far smaller than its logits, and tied weights are held once.
    """

    def __init__(self, links: Links, *args: Any) -> None:
        super().__init__(*args)
        self._links, self._split = links, links.split
        self._crew: Crew | None = None
        self._layers = [partial(self._attend, attend) for attend in self._layers]

    def lead(self, crew: Crew) -> None:
        self._crew = crew

    def forward(self, chunks: list[Chunk]) -> Step:
        with self._waiting():
            step = super().forward(chunks)
        if self._split.pipeline == 1:
            return step
        # Later steps will have used the buffer by the time that this one is sampled.
        return replace(step, sampling=Sampling(**{name: each.clone() for name, each in vars(step.sampling).items()}))

    def sample(self, step: Step) -> Callable[[], Samples]:
        if self._split.rank:  # in a rehearsal
            step.logits()
            return lambda: Samples([], [])
        with self._waiting():
            read = super().sample(step)

        def wait() -> Samples:
            with self._waiting():
                return read()

        return wait

    def follow(self, inputs: Tensor, shape: Shape) -> None:
        self._inputs.upload_copy(inputs)
        self._launch(shape)

    def finish(self, logit_rows: int) -> Tensor:
        """The logits of the oldest step in the pipeline."""
        if not self._split.is_first_stage:
            return torch.empty(0)
        with self._waiting():
            if self._crew:
                self._links.order(range(1, self._split.tensor), Command.FINISH, (logit_rows,))
            hidden = self._links.recv(self._blank(max(1, logit_rows)))
            return self._logits(hidden)[:logit_rows].float().contiguous()

    def _launch(self, shape: Shape) -> tuple[Callable[[], Tensor], Tensor]:
        if self._crew:
            self._links.order(range(1, self._split.ranks), Command.FORWARD, shape, self._inputs.copy())
        self._links.progress += 1
        if self._split.pipeline == 1:
            return super()._launch(shape)
        batch = self._batch(shape)
        stream = None if self._split.is_first_stage else self._links.recv(self._blank(shape.tokens))
        with self._ops.running():
            hidden, _ = self._model.forward(batch, self._layers, stream=stream)
        self._links.send(hidden.index_select(0, batch.logit_rows) if self._split.is_last_stage else hidden)
        return partial(self.finish, shape.logit_rows), hidden

    def _batch(self, shape: Shape) -> Batch:
        # At least one row of logits, so that no message is empty and rank 0 hears when any step has ended.
        batch = super()._batch(shape._replace(logit_rows=max(1, shape.logit_rows)))
        if self._split.is_first_stage:
            self._links.share(batch.token_ids)  # some may be samples that only rank 0's device has
        return batch

    def _blank(self, rows: int) -> Tensor:
        blank = torch.empty(rows, self._model.config.hidden_size, device=self._device.torch_device)
        return self._ops.to_torch(self._ops.from_torch(blank))

    def _attend(self, attend: LayerKV, *args: Any) -> Any:
        self._links.progress += 1
        return attend(*args)

    def _waiting(self) -> AbstractContextManager[None]:
        return self._crew.waiting() if self._crew else nullcontext()
