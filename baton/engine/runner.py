"""Runs a step on one device. Neither `forward` nor `sample` waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.sampling_params import MAX_LOGPROBS, SamplingParams
from baton.engine.inputs import Inputs, StepLimits, filler
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sampling.sampler import Sampler
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk, Samples
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import Batch, Ops, Sampling
from baton.layers.attention import Caches
from baton.models.causal_lm import AuxStates, CausalLM

# A step with more rows than this keeps the GPU busy for longer than its launches take.
_LARGEST_GRAPH = 512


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
    ) -> None:
        self._model, self._ops, self._device, self.cache, self.limits = model, ops, device, cache, limits
        self._vocab_size, self._aux_layers = vocab_size, aux_layers
        self._caches: Caches = cache.layers
        self._inputs, self._sampler = Inputs(device, limits, cache.table_specs), Sampler(ops, device, limits.sequences)
        self._padding = filler(1, cache)
        self._graphs: dict[int, Callable[[], None]] = {}
        self._graph_logits = self._graph_features = torch.empty(0)

    def forward(self, chunks: list[Chunk]) -> Step:
        tokens, rows, padding = sum([chunk.size for chunk in chunks]), len(chunks), 0
        if tokens == rows <= max(self._graphs, default=0):
            padding = min(size for size in self._graphs if size >= rows) - rows
        samples, scored = self._inputs.upload(chunks + [self._padding] * padding)
        logits, features = self._launch(Shape(tokens + padding, rows + padding, samples + scored))
        return Step(chunks, tokens, logits, self._inputs.sampling(samples), features[:tokens])

    def sample(self, step: Step) -> Callable[[], Samples]:
        """Call it once the tokens of all earlier steps have been applied. Its result waits for this step's."""
        logits, sequences = step.logits(), [chunk.sequence for chunk in step.chunks if chunk.samples]
        with self._ops.running():
            tokens, read = self._sampler.sample(logits, step.chunks, step.sampling)
        if len(tokens) == len(sequences):  # no step overlaps one with drafts
            self._inputs.keep_samples(tokens, sequences)
        return read

    def warm_up(self, row_counts: list[int]) -> None:
        """Compile every kernel now, not during a request: those for a prompt, and for decode steps of these sizes."""
        for lengths in ([min(2, self.limits.tokens)], *([1] * rows for rows in row_counts)):
            self._rehearse(lengths, SamplingParams())
        self._rehearse([1], SamplingParams(presence_penalty=1))

    def run_largest_step(self) -> None:
        """A step that takes as much memory as any can."""
        limits = self.limits
        share, extra = divmod(min(limits.tokens, limits.sequences * limits.max_len), limits.sequences)
        lengths = [share + (row < extra) for row in range(limits.sequences)]
        self._rehearse(lengths, SamplingParams(logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS, presence_penalty=1))

    def capture_graphs(self, gpu: Gpu) -> None:
        sizes = graph_sizes(self.limits.sequences)
        self._graph_logits = torch.empty(sizes[-1], self._vocab_size, device=gpu.torch_device)
        if self._aux_layers is not None:
            width = self._model.config.hidden_size * max(1, len(self._aux_layers))
            features = torch.empty(sizes[-1], width, device=gpu.torch_device)
            self._graph_features = self._ops.to_torch(self._ops.from_torch(features))
        for size in reversed(sizes):  # largest first, so that the others fit in its memory
            self._inputs.upload([self._padding] * size)
            work = partial(self._decode_into_graph_outputs, size)
            work()
            gpu.record().synchronize()
            self._graphs[size] = gpu.capture(work)

    def _rehearse(self, lengths: list[int], params: SamplingParams) -> None:
        chunks = [filler(length, self.cache, params) for length in lengths]
        scorable = 0 if params.prompt_logprobs is None else MAX_EXTRA_ROWS
        for chunk in chunks:
            chunk.scored = min(scorable, chunk.end - 1)
            scorable -= chunk.scored
        self.sample(self.forward(chunks))()

    def _launch(self, shape: Shape) -> tuple[Callable[[], Tensor], Tensor]:
        """Run what has been uploaded. Returns its logits and its features."""
        if shape.tokens == shape.sequences and shape.tokens in self._graphs:
            self._graphs[shape.tokens]()
            logits, features = self._graph_logits, self._graph_features
        else:
            logits, features = self._run_model(shape)
        logits = logits[: shape.logit_rows].float().contiguous()
        return lambda: logits, features

    def _decode_into_graph_outputs(self, rows: int) -> None:
        self._graph_logits[:rows], features = self._run_model(Shape(rows, rows, rows))
        if self._aux_layers is not None:
            self._graph_features[:rows] = features

    def _run_model(self, shape: Shape) -> tuple[Tensor, Tensor]:
        batch = self._batch(shape)
        hidden, features = self._forward(batch)
        return self._logits(hidden.index_select(0, batch.logit_rows)), features

    def _forward(self, batch: Batch, stream: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's hidden state and its features: the auxiliary layers' inputs, or with none that same state."""
        ops, aux = self._ops, AuxStates(self._aux_layers or ())
        with ops.running():
            inputs = None if stream is None else ops.from_torch(stream)
            hidden = ops.to_torch(self._model.forward(batch, self._caches, inputs, aux))
        return hidden, torch.cat([*map(ops.to_torch, aux.states)], dim=1) if aux.states else hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._ops.running():
            return self._ops.to_torch(self._model.logits(self._ops.from_torch(hidden)))[:, : self._vocab_size]

    def _batch(self, shape: Shape) -> Batch:
        return self._inputs.batch(*shape)


def graph_sizes(max_rows: int) -> list[int]:
    """Close enough together that padding costs little."""
    largest = min(max_rows, _LARGEST_GRAPH)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 16)) if size < largest] + [largest]
