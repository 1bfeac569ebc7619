"""Runs a step on one device. Neither `forward` nor `sample` waits for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.sampling_params import MAX_LOGPROBS, SamplingParams
from baton.engine.adapters.active import ActiveAdapters
from baton.engine.graphs import Graphs, graph_sizes
from baton.engine.images import ImageEncoder
from baton.engine.inputs import Inputs, StepLimits, Unread, filler, spread, token_fields, warm_up_steps
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.pooling import AddPooled, pool
from baton.engine.sampling.sampler import Sampler
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk, Samples
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import Batch, ImageRows, Ops, Sampling
from baton.layers.attention import Caches
from baton.layers.lora import LoraSlots
from baton.models.causal_lm import AuxStates, CausalLM
from baton.models.vision.interface import VisionTower


class Shape(NamedTuple):
    tokens: int
    sequences: int
    logit_rows: int


@dataclass(frozen=True)
class Step:
    """One that has been launched."""

    chunks: list[Chunk]
    tokens: int
    logits: Callable[[], Tensor]
    """Float32, less any padding past the tokenizer's vocabulary: each sample's, then each scored token's."""
    sampling: Sampling
    features: Tensor
    """Each token's, if the runner has auxiliary layers. They last until the next step."""
    add_pooled: AddPooled | None = None
    is_typical: bool = True
    """Its time follows from its tokens, since it encoded no image and loaded no adapter."""


class Runner:
    def __init__(
        self,
        model: CausalLM,
        ops: Ops,
        device: Device,
        cache: KVCache,
        limits: StepLimits,
        vocab_size: int,
        aux_layers: tuple[int, ...] | None = None,
        lora: LoraSlots | None = None,
        tower: VisionTower | None = None,
        unread: Unread | None = None,
    ) -> None:
        """With `unread`, a step may be launched before the last one is read."""
        self._model, self._ops, self._device, self.cache, self.limits = model, ops, device, cache, limits
        self._vocab_size, self._aux_layers = vocab_size, aux_layers
        self._caches: Caches = cache.layers
        self._lora, self.adapters = lora, ActiveAdapters(lora.slots if lora else 0)
        self.images = ImageEncoder(tower, device) if tower else None
        self._image_rows: ImageRows | None = None
        self._tower_runs = 0
        self._fields = token_fields(model.config)
        if lora:
            self._fields["token_slots"] = lambda chunk, _: self.adapters.slot_of(chunk)
        self.unread, self._inputs = unread, Inputs(device, limits, cache.table_specs, self._fields, unread)
        self._sampler, self._graphs = Sampler(ops, device, limits.sequences), Graphs(self._inputs, cache)

    def forward(self, chunks: list[Chunk]) -> Step:
        tokens, is_typical = sum([chunk.size for chunk in chunks]), True
        for slot, adapter in self.adapters.place(chunks) if self._lora else ():
            self.fill_slot(slot, adapter.matrices)
            is_typical = False
        if self.images:
            self.set_image_rows(self.images.rows(chunks))
            is_typical &= self._tower_runs == self.images.runs
            self._tower_runs = self.images.runs
        padding = None if self._image_rows else self._graphs.padding(tokens, len(chunks))
        with self._device.nvtx_range("inputs"):
            samples, scored = self._inputs.upload(chunks, padding)
        with self._device.nvtx_range("forward"):
            shape = Shape(*padding[:2] if padding else (tokens, len(chunks)), samples + scored)
            logits, features = self._launch(shape)
        pooling = self._model.config.pooling
        add_pooled = pool(self._model, pooling.mode, self._device, features, chunks) if pooling else None
        features = features[:tokens] if padding else features
        return Step(chunks, tokens, logits, self._inputs.sampling(samples), features, add_pooled, is_typical)

    def fill_slot(self, slot: int, matrices: dict[str, Tensor]) -> None:
        if self._lora:
            self._lora.fill(slot, matrices)

    def set_image_rows(self, rows: ImageRows | None) -> None:
        """For the next step."""
        self._image_rows = rows

    def sample(self, step: Step) -> Callable[[], Samples]:
        """Call it once the tokens of all earlier steps have been applied. Its result waits for this step's."""
        logits = step.logits()
        with self._device.nvtx_range("sample"), self._ops.running():
            tokens, read = self._sampler.sample(logits, step.chunks, step.sampling)
            if self.unread:
                self.unread.keep_samples(tokens, step.chunks)
        add_pooled = step.add_pooled
        return (lambda: add_pooled(read())) if add_pooled else read

    def warm_up(self) -> None:
        """Compile every kernel now, not during a request."""
        self._rehearse([min(2, self.limits.tokens)], SamplingParams())
        self._rehearse([1], SamplingParams(presence_penalty=1))
        if isinstance(self._device, Gpu):
            for lengths in warm_up_steps(self.limits):
                self._rehearse(lengths, SamplingParams(prompt_logprobs=0))
            self.run_largest_step()

    def run_largest_step(self) -> None:
        """A step that takes as much memory as any can."""
        params = SamplingParams(logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS, presence_penalty=1)
        self._rehearse(spread(self.limits.most_tokens, self.limits.sequences), params)
        if self.images:
            self.images.tower.rehearse()

    def capture_graphs(self, gpu: Gpu) -> None:
        self._graphs.capture(gpu, graph_sizes(self.limits), self._run_layers)

    def _rehearse(self, lengths: list[int], params: SamplingParams) -> None:
        chunks = [filler(length, self.cache, params if self._model.generates else None) for length in lengths]
        scorable = MAX_EXTRA_ROWS if params.prompt_logprobs is not None and self._model.generates else 0
        for chunk in chunks:
            chunk.scored = min(scorable, chunk.end - 1)
            scorable -= chunk.scored
        self.sample(self.forward(chunks))()

    def _launch(self, shape: Shape) -> tuple[Callable[[], Tensor], Tensor]:
        """Run what has been uploaded. Returns its logits and its features."""
        sizes = shape.tokens, shape.sequences
        hidden, *features = self._run_layers(*sizes) if self._image_rows else self._graphs.run(self._run_layers, *sizes)
        if shape.logit_rows:
            logits = (
                self._logits(hidden.index_select(0, self._inputs.logit_rows(shape.logit_rows))).float().contiguous()
            )
        else:
            logits = hidden.new_empty(0, self._vocab_size, dtype=torch.float32)
        return lambda: logits, features[0] if features else hidden

    def _run_layers(self, tokens: int, sequences: int) -> tuple[Tensor, ...]:
        return self._forward(self._batch(Shape(tokens, sequences, 0)))

    def _forward(self, batch: Batch, stream: Tensor | None = None) -> tuple[Tensor, ...]:
        """Each token's hidden state, and then the auxiliary layers' inputs if there are any."""
        ops, aux = self._ops, AuxStates(self._aux_layers or ())
        with ops.running():
            inputs = None if stream is None else ops.from_torch(stream)
            hidden = ops.to_torch(self._model.forward(batch, self._caches, inputs, aux))
        return (hidden, torch.cat([*map(ops.to_torch, aux.states)], dim=1)) if aux.states else (hidden,)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._ops.running():
            return self._ops.to_torch(self._model.logits(self._ops.from_torch(hidden))[:, : self._vocab_size])

    def _batch(self, shape: Shape) -> Batch:
        batch = self._inputs.batch(*shape)
        if not (self._fields or self._image_rows):
            return batch
        more = self._inputs.more(shape.tokens)
        if self._lora:
            self._lora.token_slots[: shape.tokens] = more.pop("token_slots")
        if not (self._image_rows or self._model.config.family.is_encoder):
            more.pop("last_seen", None)
        return replace(batch, images=self._image_rows, **more)  # type: ignore[arg-type]
