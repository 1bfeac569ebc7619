"""Settings of the router."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.config.engine import require_range
from baton.config.sampling import SamplingConfig
from baton.config.values import as_tuple
from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK
from baton.text.parsers import ReasoningParser, ToolParser

# A private variable, with which `baton serve` names a Unix socket on which its router also answers, without TLS.
SUPERVISOR_SOCKET = "_BATON_SUPERVISOR_SOCKET"

_ENDPOINT = re.compile(r"((https?|grpc)://)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?")

MODELS_OWN = (
    *("generation_config", "override_generation_config", "tool_call_parser", "reasoning_parser"),
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
)
"""The settings that fit one model, and so never pass from the first to another."""
EACH_MODELS = ("seed", "allowed_media_domains", "routing_policy", "min_handoff_tokens", "max_queued_requests")
"""Those that a further model may change. The rest are the whole server's."""


@dataclass(frozen=True, kw_only=True)
class RouterConfig(SamplingConfig):
    host: str = LOOPBACK
    """The address to listen on. Without --api-key, whoever can reach it can use the model."""
    port: int = 8000
    """The HTTP port."""
    api_key: tuple[str, ...] = field(default=(), repr=False)
    """The keys of which clients must present one. Other users can read a flag, so prefer --config, or for one key the
    variable. VLLM_API_KEY counts too."""
    allowed_origins: tuple[str, ...] = ()
    """The origins whose pages may call the API from a browser, or `*` for all. By default, none."""
    allowed_methods: tuple[str, ...] = ("*",)
    """The methods that those pages may use."""
    allowed_headers: tuple[str, ...] = ("*",)
    """The headers that they may send."""
    allow_credentials: bool = False
    """Let them send cookies."""
    ssl_certfile: str | None = None
    """A PEM file with the router's certificate chain. With it, the router speaks HTTPS."""
    ssl_keyfile: str | None = None
    """A PEM file with its private key, unless --ssl-certfile holds that too."""
    ssl_ca_certs: str | None = None
    """A PEM file of the authorities whose client certificates are trusted."""
    ssl_cert_reqs: int = 0
    """Whether a client's certificate is ignored (0), checked if it has one (1), or required (2)."""
    ssl_ciphers: str | None = None
    """The ciphers for TLS 1.2, in OpenSSL's list format. By default, Python's."""
    root_path: str = ""
    """The path under which a proxy serves the router, such as `/llm`. Routes answer with it and without it."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of one, in place of the model's own."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets a message's content as a string or as a list of parts (openai). With auto, it gets
    the form that it can read."""
    default_chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, as JSON. A request's `chat_template_kwargs` override them."""
    tool_call_parser: ToolParser | None = None
    """How the model writes tool calls, by vLLM's name for the parser, such as hermes, deepseek_v31, glm47, kimi_k2 or
    openai. By default, the chat template tells."""
    reasoning_parser: ReasoningParser | None = None
    """How the model marks its reasoning, by vLLM's name for the parser, such as qwen3, deepseek_r1, glm45 or
    openai_gptoss. With one, a guided answer may think first. By default, the chat template tells."""
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts from which the router may fetch an image. By default none, and images come as data URLs."""
    routing_policy: Literal["prefix-aware", "least-loaded", "round-robin"] = "prefix-aware"
    """How a worker is chosen within a pool."""
    min_handoff_tokens: int = 256
    """With fewer uncached prompt tokens than this, a decode worker computes them itself. 0 always hands off."""
    max_queued_requests: int = 256
    """How many choices may be in progress beyond what the decode pool runs at once. The rest get 429."""
    otlp_traces_endpoint: str | None = None
    """The OpenTelemetry collector that gets a trace of each request, such as `http://collector:4317`. It speaks gRPC,
    unless OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is http/protobuf."""
    drain_seconds: int = 30
    """How long answers may go on after `baton router` gets SIGTERM."""
    worker_secret: str | None = field(default=None, repr=False)
    """What routers must present to workers. Prefer the variable: other users can read a flag."""

    @property
    def api_keys(self) -> tuple[str, ...]:
        return self.api_key

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "port", 1, 65535)
        require_range(self, "ssl_cert_reqs", 0, 2)
        require_range(self, "min_handoff_tokens max_queued_requests drain_seconds", 0)
        if self.otlp_traces_endpoint and not _ENDPOINT.fullmatch(self.otlp_traces_endpoint):
            raise BatonError("--otlp-traces-endpoint must be a URL with no password, such as http://collector:4317.")
        object.__setattr__(self, "api_key", as_tuple(self.api_key))
        if not all(key.strip() == key != "" and key.isprintable() for key in self.api_keys):
            raise BatonError("--api-key must be printable, not empty, and have no space or newline around it.")
