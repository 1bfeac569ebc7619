"""Settings of what a request leaves unsaid. The router and `LLM` both have them."""

from dataclasses import dataclass
from typing import Any

from baton.config.engine import require_range
from baton.core.errors import BatonError


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    generation_config: str = "auto"
    """Where sampling defaults come from: the model's generation_config.json (auto), none (vllm), or the one in this
    folder, whose `max_new_tokens` also caps every answer."""
    override_generation_config: dict[str, Any] | None = None
    """Sampling defaults as JSON, over the model's own: `{"temperature": 0.5}`. `max_new_tokens` caps every answer."""
    seed: int | None = None
    """Requests that have no `seed` draw theirs from this one, so the same requests in the same order get the same
    answers after a restart. By default, the draws are random."""

    def __post_init__(self) -> None:
        require_range(self, "seed", 0)
        if not (isinstance(self.generation_config, str) and self.generation_config):
            raise BatonError("--generation-config must be auto, vllm or a folder.")
        if not isinstance(self.override_generation_config, dict | None):
            raise BatonError("--override-generation-config must be a dict of sampling defaults.")
