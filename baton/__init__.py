"""Baton serves a language model from a fleet of prefill and decode workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.core.beam_search import BeamSearchParams
    from baton.core.errors import BatonError
    from baton.core.offline import LoRARequest, PoolingParams
    from baton.core.sampling_params import SamplingParams
    from baton.core.structured import StructuredOutputsParams
    from baton.llm import LLM

__all__ = [
    "LLM",
    "BatonError",
    "BeamSearchParams",
    "LoRARequest",
    "PoolingParams",
    "SamplingParams",
    "StructuredOutputsParams",
]

_HOMES = {
    "LLM": "baton.llm",
    "BatonError": "baton.core.errors",
    "BeamSearchParams": "baton.core.beam_search",
    "LoRARequest": "baton.core.offline",
    "PoolingParams": "baton.core.offline",
    "SamplingParams": "baton.core.sampling_params",
    "StructuredOutputsParams": "baton.core.structured",
}


def __getattr__(name: str) -> Any:
    # Lazy, because the router imports this package and must not pay for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
