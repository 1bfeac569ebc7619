"""Paged attention, in the form that Transformers' models call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from baton.checkpoint.model_config import WHOLE_CONTEXT, ModelConfig
from baton.checkpoint.parse.long_tail_models import refusal
from baton.kernels.interface import AttentionOptions, Batch, Ops
from baton.layers.attention import Caches

_NAME = "baton"
# Any other argument that has a value may change the result, as a position bias would.
_NO_BEARING = {"dropout", "sliding_window", "position_ids", "use_cache", "cache", "output_attentions", "return_dict"}
_NO_BEARING |= {"output_hidden_states", "output_router_logits"}


class _Mask(NamedTuple):
    """Stands in for a causal mask. Models that ask for a window do not all name it to their attention."""

    window: int


class PagedAttention:
    """One model's. A layer may attend more than once, so the n-th call of a step has the n-th cache."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self._config, self._ops = config, ops

    def install(self, model: nn.Module) -> None:
        """On each module, since a layer may have a config of its own, and may not pass arguments on."""
        for module in model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation, vars(module)["paged_attention"] = _NAME, self

    @contextmanager
    def step(self, batch: Batch, caches: Caches) -> Iterator[None]:
        self._batch, self._caches, self._calls = batch, caches, 0
        try:
            yield
        finally:
            del self._batch, self._caches
        if self._calls != len(self._config.attention):
            raise refusal(self._config.architecture, "not all of its layers use Transformers' attention interface")

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """From [1, heads, tokens, width] to [1, tokens, heads, width]."""
        config, ops, index = self._config, self._ops, self._calls
        self._calls += 1
        if not isinstance(attention_mask, _Mask):
            raise refusal(config.architecture, "its attention has a mask or bias of its own")
        if unknown := [name for name, given in others.items() if given is not None and name not in _NO_BEARING]:
            raise refusal(config.architecture, f"its attention takes {unknown[0]}")
        layer, (_, heads, tokens, _) = config.attention.get(index), query.shape
        found = key.shape[1], max(key.shape[3], value.shape[3]), min(attention_mask.window, WHOLE_CONTEXT)
        if not layer or found != (layer.num_kv_heads, layer.head_dim, layer.window):
            raise refusal(config.architecture, f"the heads or window of its layer {index} are not its config's")

        def flat(x: Tensor) -> Any:
            padded = x if x.shape[3] == layer.head_dim else functional.pad(x, (0, layer.head_dim - x.shape[3]))
            return ops.from_torch(padded.transpose(1, 2).reshape(tokens, -1).contiguous())

        sinks = None if s_aux is None else ops.table(s_aux.float())
        options = AttentionOptions(heads, scaling or query.shape[3] ** -0.5, layer.window, softcap or 0.0, sinks)
        mixed = ops.attention.forward(flat(query), flat(key), flat(value), self._caches[index], self._batch, options)
        return ops.to_torch(mixed).view(1, tokens, heads, -1)[..., : value.shape[3]].contiguous()


def _attention(module: Any, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    return module.paged_attention.attend(*tensors, **options), None


def _mask(local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size or WHOLE_CONTEXT)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
