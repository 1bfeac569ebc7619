"""Settings of the router."""

from dataclasses import dataclass, field
from typing import Literal

from baton.config.engine import require_range
from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    host: str = LOOPBACK
    """The address to listen on. Without --api-key, whoever can reach it can use the model."""
    port: int = 8000
    """The HTTP port."""
    api_key: str | None = field(default=None, repr=False)
    """The key that clients must present. Prefer the variable: other users can read a flag."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of one, in place of the model's own."""
    tool_call_parser: Literal["hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "mistral", "gemma4"] | None = None
    """How the model writes tool calls: hermes, qwen3_coder (or qwen3_xml), llama3_json, mistral or gemma4. By default,
    the chat template tells."""
    reasoning_parser: Literal["qwen3", "deepseek_r1", "gemma4"] | None = None
    """How the model marks its reasoning: qwen3 or deepseek_r1 for `<think>` tags, gemma4 for a thought channel. With
    one, a guided answer may think first. By default, the chat template tells."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """Whether sampling defaults come from the model's generation_config.json (auto) or not (vllm)."""
    routing_policy: Literal["prefix-aware", "least-loaded", "round-robin"] = "prefix-aware"
    """How a worker is chosen within a pool."""
    min_handoff_tokens: int = 256
    """With fewer uncached prompt tokens than this, a decode worker computes them itself. 0 always hands off."""
    max_queued_requests: int = 256
    """How many choices may be in progress beyond what the decode pool runs at once. The rest get 429."""
    drain_seconds: int = 30
    """How long answers may go on after `baton router` gets SIGTERM."""
    worker_secret: str | None = field(default=None, repr=False)
    """What routers must present to workers. Prefer the variable: other users can read a flag."""

    def __post_init__(self) -> None:
        require_range(self, "port", 1, 65535)
        require_range(self, "min_handoff_tokens max_queued_requests drain_seconds", 0)
        if self.api_key is not None and not (self.api_key.strip() == self.api_key != "" and self.api_key.isprintable()):
            raise BatonError("--api-key must be printable, not empty, and have no space or newline around it.")
