"""Settings of the benchmarks."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from baton.config.engine import flag, require_range
from baton.core.errors import BatonError
from baton_router.config import RouterConfig

MAX_TOKENS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    url: Annotated[str, Parameter(alias="--base-url")] = f"http://{RouterConfig.host}:{RouterConfig.port}"
    """The URL of any server that speaks OpenAI's API."""
    api_key: str | None = field(default=None, repr=False)
    """The server's API key, if it has one."""
    backend: Literal["auto", "openai", "openai-chat", "vllm"] = "auto"
    """Completions (openai or vllm) or chat. auto takes chat if the path says so, or if there are no completions."""
    endpoint: str | None = None
    """The path to post to, if it is not /v1/completions or /v1/chat/completions."""
    model: str | None = None
    """The model to ask for. By default, the one that the server lists."""
    served_model_name: str | None = None
    """The model's name in the API, if that is not --model."""
    tokenizer: str | None = None
    """A hub name, a folder or a tokenizer.json, for prompts of exact lengths. By default the model's, if it is on this
    machine."""
    ignore_eos: bool = True
    """Ask the server to go on past EOS, so that answers have the workload's lengths."""
    extra_body: str | None = None
    """A JSON object of more fields for each request, such as `{"temperature": 0.8}`."""
    num_warmups: int = 0
    """How many requests to send first, all at once and unmeasured."""
    max_concurrency: int | None = None
    """The most requests in flight. Others wait their turn, and are timed from when it comes. By default, no limit."""
    request_timeout: float = 600
    """A request fails when the server has been silent for this many seconds."""

    def __post_init__(self) -> None:
        require_range(self, "num_warmups", 0)
        require_range(self, "max_concurrency", 1)
        require_positive(self, "request_timeout")
        if self.api_key and not self.api_key.strip().isprintable():
            raise BatonError("--api-key must be printable.")
        if fixed := self.extra_fields.keys() & {"prompt", "messages", "max_tokens", "stream", "n"}:
            raise BatonError(f"--extra-body cannot set {min(fixed)}, which the measurement depends on.")

    @property
    def extra_fields(self) -> dict[str, Any]:
        try:
            extra = json.loads(self.extra_body or "{}")
        except (ValueError, RecursionError):
            extra = None
        if not isinstance(extra, dict):
            raise BatonError(f"--extra-body must be a JSON object, not {self.extra_body!r:.60}.")
        return extra


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    output_json: str | None = None
    """Save the result in this file, as JSON."""
    plot: str | None = None
    """Draw the result in this .png, .svg or .pdf file."""


@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    max_trials: int = 14
    """The most runs of the workload."""
    max_minutes: float = 20
    """The search ends after this long, with the best that it has found."""

    def __post_init__(self) -> None:
        require_range(self, "max_trials", 2)
        require_positive(self, "max_minutes")


@dataclass(frozen=True, kw_only=True)
class RateSweepConfig(TuneConfig):
    sweep: bool = False
    """Find the highest request rate that meets the targets, starting at --request-rate if that is given."""
    trial_seconds: float = 30
    """Without --num-prompts, each trial sends this many seconds' worth of requests, from 100 to 10,000."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "trial_seconds")
        for setting in fields(self):
            if not self.sweep and getattr(self, setting.name) != setting.default:
                raise BatonError(f"{flag(setting.name)} needs --sweep.")


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    batch_sizes: Annotated[tuple[int, ...], Parameter(consume_multiple=True, negative=(), alias="--batch-size")] = ()
    """How many streams decode together. By default the powers of two, up to 32 on a CPU and 256 on a GPU."""
    input_len: int = 128
    """The tokens that each stream has already, rounded up to whole blocks."""
    num_iters: int = 3
    """How many rounds. Each figure is their median."""
    save_profile: str | None = None
    """Fit a step's cost, and save it in this file for `baton plan --profile`. It takes some more steps."""

    def __post_init__(self) -> None:
        require_range(self, "input_len num_iters", 1)
        if any(size < 1 for size in self.batch_sizes):
            raise BatonError(f"--batch-sizes must be 1 or more, not {min(self.batch_sizes)}.")


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own raises for an unknown user


def require_positive(settings: object, name: str) -> None:
    if not 0 < (value := getattr(settings, name)) <= 1e6:
        raise BatonError(f"{flag(name)} must be above 0 and at most a million, not {value!r}.")
