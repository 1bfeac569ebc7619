"""Runs a step on one device. Neither `forward` nor `sample` waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.sampling_params import MAX_LOGPROBS, SamplingParams
from baton.engine.graphs import Graphs, graph_sizes
from baton.engine.inputs import Inputs, StepLimits, filler
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sampling.sampler import Sampler
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk, Samples
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import Batch, Ops, Sampling
from baton.layers.attention import Caches
from baton.models.causal_lm import AuxStates, CausalLM

# Kernels change their tiles with a step's size, but never more often than this.
_WARM_UP_SIZES = [2**power for power in range(5, 20)]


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
        self._graphs = Graphs(self._inputs, cache)

    def forward(self, chunks: list[Chunk]) -> Step:
        tokens = sum([chunk.size for chunk in chunks])
        padding = self._graphs.padding(tokens, len(chunks))
        with self._device.nvtx_range("inputs"):
            samples, scored = self._inputs.upload(chunks, padding)
        with self._device.nvtx_range("forward"):
            shape = Shape(*padding[:2] if padding else (tokens, len(chunks)), samples + scored)
            logits, features = self._launch(shape)
        return Step(chunks, tokens, logits, self._inputs.sampling(samples), features[:tokens])

    def sample(self, step: Step) -> Callable[[], Samples]:
        """Call it once the tokens of all earlier steps have been applied. Its result waits for this step's."""
        logits, sequences = step.logits(), [chunk.sequence for chunk in step.chunks if chunk.samples]
        with self._device.nvtx_range("sample"), self._ops.running():
            tokens, read = self._sampler.sample(logits, step.chunks, step.sampling)
        if len(tokens) == len(sequences):  # no step overlaps one with drafts
            self._inputs.keep_samples(tokens, sequences)
        return read

    def warm_up(self) -> None:
        """Compile every kernel now, not during a request."""
        self._rehearse([min(2, self.limits.tokens)], SamplingParams())
        self._rehearse([1], SamplingParams(presence_penalty=1))
        if isinstance(self._device, Gpu):
            for tokens in (size for size in _WARM_UP_SIZES if size < self._most_tokens):
                self._rehearse(_spread(tokens, -(-tokens // self.limits.max_len)), SamplingParams(prompt_logprobs=0))
            self.run_largest_step()

    def run_largest_step(self) -> None:
        """A step that takes as much memory as any can."""
        params = SamplingParams(logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS, presence_penalty=1)
        self._rehearse(_spread(self._most_tokens, self.limits.sequences), params)

    def capture_graphs(self, gpu: Gpu) -> None:
        self._graphs.capture(gpu, graph_sizes(self.limits), self._run_layers)

    @property
    def _most_tokens(self) -> int:
        return min(self.limits.tokens, self.limits.sequences * self.limits.max_len)

    def _rehearse(self, lengths: list[int], params: SamplingParams) -> None:
        chunks = [filler(length, self.cache, params) for length in lengths]
        scorable = 0 if params.prompt_logprobs is None else MAX_EXTRA_ROWS
        for chunk in chunks:
            chunk.scored = min(scorable, chunk.end - 1)
            scorable -= chunk.scored
        self.sample(self.forward(chunks))()

    def _launch(self, shape: Shape) -> tuple[Callable[[], Tensor], Tensor]:
        """Run what has been uploaded. Returns its logits and its features."""
        hidden, *features = self._graphs.run(self._run_layers, shape.tokens, shape.sequences)
        # At least one row, so that no message between ranks is empty.
        wanted = hidden.index_select(0, self._inputs.logit_rows(max(1, shape.logit_rows)))
        logits = self._logits(wanted)[: shape.logit_rows].float().contiguous()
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
            return self._ops.to_torch(self._model.logits(self._ops.from_torch(hidden)))[:, : self._vocab_size]

    def _batch(self, shape: Shape) -> Batch:
        return self._inputs.batch(*shape)


def _spread(tokens: int, sequences: int) -> list[int]:
    return [(tokens + row) // sequences for row in range(sequences)]
