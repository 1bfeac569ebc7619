"""At start, compares packed, chunked and paged steps with Transformers' own run over whole sequences.

Each layer goes on from the whole run's hidden states. Otherwise the roundings of 16 bits would add up from layer to
layer, and send tokens to other experts, until a right model looked wrong.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from baton.checkpoint.parse.long_tail_models import refusal
from baton.core.errors import BatonError, first_line
from baton.kernels.interface import LayerCache
from baton.kernels.self_check import make_batch
from baton.models.causal_lm import AuxStates, CausalLM

# For each step, the span of each of three sequences. They go on from inside a block, from its end and from past it.
_STEPS = [
    [(0, 5), (0, 16), (0, 17)],
    [(5, 7), (16, 17), (17, 19)],
    [(7, 8), (17, 19), (19, 20)],
]
_TABLES = torch.tensor([[3, 0], [1, 5], [4, 2]])
_LENGTH = 20
# Rounding moves what a layer adds by a few hundredths. A wrong position or a lost state moves it by much of its size.
_TOLERANCE = 0.15


def check_paging(model: CausalLM, whole: Any, use_paging: Callable[[], None]) -> None:
    """`whole` has the model's weights, and Transformers' own attention until `use_paging` is called."""
    architecture, comparison = model.config.architecture, _Comparison(model)
    try:
        with torch.no_grad(), model.ops.running(), ExitStack() as hooks:
            for layer in (each for each in whole.modules() if isinstance(each, GradientCheckpointingLayer)):
                hooks.enter_context(layer.register_forward_hook(comparison.after_layer, with_kwargs=True))
            expected = whole(input_ids=comparison.tokens, use_cache=False).logits
            use_paging()
            comparison.run_steps(expected)
    except (BatonError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model raises what it likes
        raise refusal(architecture, f"its code fails on a trial step ({first_line(error)})") from error
    if not (worst := comparison.worst_error()) < _TOLERANCE:
        raise refusal(architecture, f"in packed, chunked steps it is off by {worst:.0%} from its own whole run")


class _Comparison:
    def __init__(self, model: CausalLM) -> None:
        self._model, self._like = model, model.ops.to_torch(model.ops.from_torch(torch.empty(0)))
        tokens = torch.randint(model.config.vocab_size, (len(_TABLES), _LENGTH), generator=torch.Generator())
        self.tokens = tokens.to(self._like.device)
        self._expected: dict[nn.Module, Tensor] = {}
        self._errors: dict[nn.Module | None, list[Tensor]] = {}
        """For each layer and for the head, each step's error of each token."""
        self._rows: tuple[Tensor, ...] = ()
        """The sequence and the position of each of the step's tokens."""

    def after_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if not self._rows:
            self._expected[layer] = hidden.clone()
            return
        expected = self._expected[layer][self._rows].float()
        added = expected - (args[0] if args else kwargs["hidden_states"])[0]
        # A small update is rounded with the stream that it joins.
        self._note(layer, hidden[0] - expected, added.norm(dim=1) + expected.norm(dim=1) / 20)
        hidden[0] = expected

    def run_steps(self, expected_logits: Tensor) -> None:
        model, ops, caches = self._model, self._model.ops, dict[int, LayerCache]()
        for group in model.config.cache_groups:
            pool = ops.make_pool(group.spec, len(group.layers), _TABLES.numel(), self._like.dtype)
            caches |= {layer: LayerCache(pool, place, 0) for place, layer in enumerate(group.layers)}
        for spans in _STEPS:
            self._rows = torch.tensor([(n, at) for n, span in enumerate(spans) for at in range(*span)]).unbind(1)
            batch = replace(make_batch(_TABLES, spans, self._like.device), token_ids=self.tokens[self._rows])
            logits = ops.to_torch(model.logits(model.forward(batch, caches, None, AuxStates())))
            expected = expected_logits[self._rows].float()
            self._note(None, logits - expected, expected.norm(dim=1))

    def worst_error(self) -> float:
        """Of the tokens that have a past. A median, since a rounding can send one of them to another expert."""
        return float(torch.stack([torch.cat(steps[1:]).quantile(0.5) for steps in self._errors.values()]).max())

    def _note(self, part: nn.Module | None, difference: Tensor, size: Tensor) -> None:
        self._errors.setdefault(part, []).append(difference.norm(dim=1) / size.clamp(min=1e-12))
