"""The family of every architecture that has none of its own."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder
from baton.models.causal_lm import AuxStates, CausalLM
from baton.models.transformers_backend.attention import PagedAttention
from baton.models.transformers_backend.check import check_paging
from baton.models.transformers_backend.loading import load_transformers_model


class TransformersModel(CausalLM):
    """To Transformers a step is one long sequence, with no cache. Only attention knows where its sequences end."""

    def __init__(self, build: LayerBuilder) -> None:
        # The base class would read the embedding and the head, which here are Transformers' modules.
        self.config, self.ops, self.split = build.config, build.ops, build.split
        self.stream_width, self.expert_parallel = self.config.hidden_size, build.expert_parallel
        self.generates = self.config.generates
        self._has_own_threads = not isinstance(self.ops.from_torch(torch.empty(0)), Tensor)
        whole = load_transformers_model(build)
        self._body, self._head = whole.base_model, _without_body(whole)
        self._attention = PagedAttention(self.config, self.ops)
        check_paging(self, whole, lambda: self._attention.install(whole))

    @torch.no_grad()
    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        if self._has_own_threads and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # or its idle threads would spin on the cores that the kernels need
        token_ids, positions = batch.token_ids[None], batch.positions[None]
        # Without a mask it would look for packed sequences, and wait for the GPU.
        mask = torch.ones_like(token_ids, dtype=torch.bool)
        with self._attention.step(batch, caches):
            hidden = self._body(input_ids=token_ids, position_ids=positions, attention_mask=mask, use_cache=False)[0]
        return self.ops.from_torch(hidden[0].contiguous())

    @torch.no_grad()
    def logits(self, hidden: Activations) -> Activations:
        return self.ops.from_torch(self._head(inputs_embeds=self.ops.to_torch(hidden)[None]).logits[0])


class _Outputs:
    """A body's, with nothing but the hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _NoBody(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _Outputs:
        return _Outputs(inputs_embeds)

    decoder = forward  # OPT calls this


def _without_body(model: Any) -> Any:
    """From final hidden states to logits. Models scale, cap and norm these in their own `forward`."""
    head = copy.copy(model)
    head._modules = model._modules | {model.base_model_prefix: _NoBody()}
    return head
