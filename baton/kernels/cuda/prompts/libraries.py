"""Causal attention of one sequence over contiguous keys and values, by a tuned library."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT

# What FlashInfer's documentation asks for.
_WORKSPACE_BYTES = 128 * 2**20


class Library(Protocol):
    has_narrow_values: bool
    """Otherwise a value must be as wide as a key."""

    def __init__(self, device: torch.device) -> None: ...

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        """Each is [tokens, heads, dim], with any strides but the last. The queries are those of the last keys."""


class FlashAttention:
    """Torch's own build of it. It takes pages only of 256 tokens or more, so it cannot read the pool itself."""

    has_narrow_values = False

    def __init__(self, device: torch.device) -> None:
        from torch.nn.attention.varlen import varlen_attn

        self._attend: Callable[..., Any] = varlen_attn
        # Torch 2.11 groups queries without being asked.
        self._options = dict.fromkeys(inspect.signature(varlen_attn).parameters.keys() & {"enable_gqa"}, True)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        # With one tensor for both, torch 2.16 would take cuDNN, which builds a kernel for each new length.
        bounds = [torch.arange(0, len(x) + 1, len(x), dtype=torch.int32, device=q.device) for x in (q, k)]
        options = {"scale": scale, "window_size": (_behind(window), 0), **self._options}
        result: Tensor = self._attend(q, k, v, *bounds, len(q), len(k), **options)
        return result


class FlashInfer:
    """As a batch of one, since its kernels for a single sequence are not among those that come prebuilt."""

    has_narrow_values = True

    def __init__(self, device: torch.device) -> None:
        make = importlib.import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper
        self._wrapper = make(torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device), kv_layout="NHD")
        self._planned: object = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        if (problem := (q.shape, v.shape, q.dtype, scale, window)) != self._planned:  # most layers follow one alike
            self._planned = None
            self._wrapper.plan(
                *(torch.tensor([0, len(x)], dtype=torch.int32) for x in (q, k)),
                num_qo_heads=q.shape[1],
                num_kv_heads=k.shape[1],
                head_dim_qk=q.shape[2],
                head_dim_vo=v.shape[2],
                causal=True,
                window_left=_behind(window),
                sm_scale=scale,
                q_data_type=q.dtype,
            )
            self._planned = problem
        result: Tensor = self._wrapper.run(q, k, v)
        return result


LIBRARIES: dict[str, type[Library]] = {"FLASHINFER": FlashInfer, "FLASH_ATTN": FlashAttention}


def _behind(window: int) -> int:
    """How many positions a token sees before its own, or -1 for all."""
    return window - 1 if window < WHOLE_CONTEXT else -1
