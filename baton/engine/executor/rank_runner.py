"""A runner for one rank's share of the model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from baton.engine.executor.parallel_groups import Command, ParallelGroups
from baton.engine.runner import Runner, Shape, Step
from baton.engine.sequence import Chunk, Samples
from baton.kernels.interface import Batch, ImageRows, LayerCache, Sampling


class _CountedCaches(dict[int, LayerCache]):
    """Each layer looks up its cache, which shows the watchdog that a step is moving."""

    parallel: ParallelGroups

    def __getitem__(self, layer: int) -> LayerCache:
        self.parallel.progress += 1
        return super().__getitem__(layer)


class RankRunner(Runner):
    """At start every rank rehearses the same steps by itself. From then on, rank 0 announces each one.

    The first stage has the head as well as the embedding. So the last stage sends back a hidden state for each sample,
    which is far smaller than its logits, and tied weights are held once.
    """

    def __init__(self, parallel: ParallelGroups, *args: Any) -> None:
        super().__init__(*args)
        self._parallel, self._split = parallel, parallel.split
        self._announces = self._has_started = False
        self._caches = counted = _CountedCaches(self._caches)
        counted.parallel = parallel

    def start_announcing(self) -> None:
        self._announces = self._has_started = True

    def forward(self, chunks: list[Chunk]) -> Step:
        step = super().forward(chunks)
        if self._split.pipeline == 1:
            return step
        # Later steps will have used the buffer by the time that this one is sampled.
        return replace(step, sampling=Sampling(**{name: each.clone() for name, each in vars(step.sampling).items()}))

    def sample(self, step: Step) -> Callable[[], Samples]:
        if self._split.rank:  # in a rehearsal
            step.logits()
            self._device.record().synchronize()  # or later uploads would overwrite this one's pinned memory
            return lambda: Samples([], [])
        return super().sample(step)

    def fill_slot(self, slot: int, matrices: dict[str, Tensor]) -> None:
        self._announce(Command.FILL_SLOT, slot, matrices)
        super().fill_slot(slot, matrices)

    def set_image_rows(self, rows: ImageRows | None) -> None:
        if rows or self._image_rows:
            self._announce(Command.IMAGE_ROWS, 0, rows._asdict() if rows else {})
        super().set_image_rows(rows)

    def follow(self, command: Command, numbers: list[int], payload: Tensor) -> None:
        """Do what rank 0 has announced."""
        self._has_started = True
        if command is Command.FORWARD:
            self._inputs.upload_copy(payload)
            self._launch(Shape(*numbers))
        elif command is Command.FINISH:
            self.finish(numbers[0])
        elif command is Command.FILL_SLOT:
            self.fill_slot(numbers[0], safetensors.torch.load(payload.numpy().tobytes()))
        else:
            tensors = safetensors.torch.load(payload.numpy().tobytes())
            placed = {name: each.to(self._device.torch_device) for name, each in tensors.items()}
            self.set_image_rows(ImageRows(**placed) if placed else None)

    def finish(self, logit_rows: int) -> Tensor:
        """The logits of the oldest step in the pipeline."""
        if not self._split.is_first_stage:
            return torch.empty(0)
        if self._announces:
            self._parallel.order(range(1, self._split.tensor), Command.FINISH, (logit_rows,))
        hidden = self._parallel.recv(self._blank(max(1, logit_rows), self._model.config.hidden_size))
        return self._logits(hidden)[:logit_rows].float().contiguous()

    def _announce(self, command: Command, number: int, tensors: dict[str, Tensor]) -> None:
        if self._announces:
            payload = torch.frombuffer(bytearray(safetensors.torch.save(tensors)), dtype=torch.uint8)
            self._parallel.order(range(1, self._split.ranks), command, (number,), payload)

    def _launch(self, shape: Shape) -> tuple[Callable[[], Tensor], Tensor]:
        if self._announces:
            self._parallel.order(range(1, self._split.ranks), Command.FORWARD, shape, self._inputs.copy())
        if self._has_started and self._model.expert_parallel:
            self._model.expert_parallel.before_step(self._inputs.num_tokens(shape.sequences))
        self._parallel.progress += 1
        if self._split.pipeline == 1:
            return super()._launch(shape)
        batch = self._batch(shape)
        blank = None if self._split.is_first_stage else self._blank(shape.tokens, self._model.stream_width)
        hidden, *_ = self._forward(batch, None if blank is None else self._parallel.recv(blank))
        self._parallel.send(hidden.index_select(0, batch.logit_rows) if self._split.is_last_stage else hidden)
        return partial(self.finish, shape.logit_rows), hidden

    def _batch(self, shape: Shape) -> Batch:
        if self.unread and self._split.is_first_stage:
            self._parallel.broadcast(self.unread.values)  # only rank 0 samples and drafts
        # At least one row of logits, so that no message is empty and rank 0 hears when any step has ended.
        return super()._batch(shape._replace(logit_rows=max(1, shape.logit_rows)))

    def _blank(self, rows: int, width: int) -> Tensor:
        return self._ops.to_torch(self._ops.from_torch(torch.empty(rows, width, device=self._device.torch_device)))
