"""What an engine is asked for, and what it sends back. Both hold token ids and no text."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from numbers import Integral

from baton.core.errors import InvalidRequest, context_length_exceeded
from baton.core.hashing import derive_seed
from baton.core.parallel import Split
from baton.core.sampling_params import PACKED_FIELDS, SamplingParams, check_number, given_as


@dataclass(frozen=True)
class Source:
    """A worker that serves the KV blocks in its pool."""

    addresses: Sequence[str]
    """Each rank's."""
    split: Split
    certificate: bytes = b""
    """The SHA-256 of its TLS certificate, if it has one."""


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. Its content names its KV, so a name that is used again never meets the old KV."""

    name: str
    digest: str
    path: str = ""
    """Its folder within --lora-dir, if it was loaded at run time. A worker that lacks it loads it from there."""


@dataclass(frozen=True)
class Image:
    """A picture in a prompt."""

    data: bytes = field(repr=False)
    """Its file. Only a worker that must compute its tokens decodes that."""
    digest: bytes
    spans: tuple[tuple[int, int], ...]
    """The start and end of each run of the prompt's tokens that take the vision tower's vectors, in order."""
    grid: tuple[int, int] = (0, 0)
    """For M-RoPE: the rows and columns of its tokens, which then are one span."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The whole state of one choice. Any engine can go on from it."""

    id: int
    token_ids: Sequence[int]
    """The prompt, then whatever has been generated already."""
    prompt_len: int
    params: SamplingParams
    priority: int = 0
    cache_salt: str = ""
    grammar: str = ""
    """In llguidance's own form. `params.structured_outputs` is for whoever writes it."""
    log_id: str = ""
    """The API request's id, for logs only."""
    hand_off: bool = False
    """Generate one token, and end once another worker can have the prompt's KV."""
    lease: bool = False
    """If it goes on elsewhere, keep its blocks for that worker to pull. Otherwise, wait until the store has them."""
    source: Source | None = None
    """Who holds its KV."""
    load_only: bool = False
    """Pull what the source has of it into the cache, and end."""
    adapter: Adapter | None = None
    images: tuple[Image, ...] = ()
    pooling: bool = False
    """It gets the prompt's embedding or score, and no token."""
    second_text: int = 0
    """Where a pair's second token type begins, or 0."""

    @property
    def hash_extras(self) -> list[tuple[int, bytes]]:
        """What its KV depends on besides its tokens, each with the position from which it does."""
        images = [(image.spans[0][0], b"image %d " % image.spans[0][0] + image.digest) for image in self.images]
        return [(0, f"adapter {self.adapter.digest}".encode()), *images] if self.adapter else images


@dataclass(frozen=True)
class Limits:
    max_len: int
    vocab_size: int
    generates: bool = True
    pools: bool = True

    def check(self, request: Request) -> None:
        length, params = len(request.token_ids), request.params
        if not (self.pools if request.pooling else self.generates):
            raise InvalidRequest(NOT_POOLING_MESSAGE if request.pooling else NOT_GENERATING_MESSAGE, "model")
        if not 0 < request.prompt_len <= length:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if request.images:
            _check_images(request)
        if length >= self.max_len + request.pooling:
            raise context_length_exceeded(self.max_len, f"it has {length} tokens, which leaves none for an answer")
        check_number("priority", request.priority, Integral, -(2**63), 2**63 - 1)
        self.check_ids("prompt", request.token_ids)
        self.check_ids("logit_bias", params.logit_bias or ())
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        for name in PACKED_FIELDS:
            if tokens := getattr(params, name):
                self.check_ids(given_as(name), [tokens.largest])

    def check_ids(self, field: str, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            if not (isinstance(token, (int, Integral)) and 0 <= token < self.vocab_size):
                message = f"{field} holds {token!r:.40}, but token ids run from 0 to {self.vocab_size - 1}."
                raise InvalidRequest(message, field)


def _check_images(request: Request) -> None:
    borders = [border for image in request.images for span in image.spans or [(0, -1)] for border in span]
    if borders != sorted(borders) or not (request.load_only or borders[-1] <= request.prompt_len):
        raise InvalidRequest("The images' tokens must lie within the prompt, in order.", "messages")
    if request.params.prompt_logprobs is not None:
        raise InvalidRequest("An image's tokens have no logprobs; leave out prompt_logprobs.", "prompt_logprobs")


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    HANDED_OFF = "handed_off"
    NOT_FINITE = "not_finite"
    GRAMMAR_FAILED = "grammar_failed"
    GRAMMAR_TOO_COSTLY = "grammar_too_costly"
    RULED_OUT = "ruled_out"
    """The request's own parameters leave no token to choose."""
    HANDED_BACK = "handed_back"
    """The worker is draining, or its router asked."""
    LOADED = "loaded"
    REFUSED = "refused"
    """The engine cannot use its adapter or an image."""


NOT_GENERATING_MESSAGE = "This model gives embeddings or scores, and generates no text."
NOT_POOLING_MESSAGE = "This model gives no embeddings or scores; serve one that does, or give it --convert embed."
NOT_FINITE_MESSAGE = "No token could be chosen: the model's logits were not finite."
RULED_OUT_MESSAGE = (
    "No token could be chosen: allowed_token_ids, bad_words, min_tokens and any grammar rule out all between them."
)
GRAMMAR_MESSAGES = {
    Finish.GRAMMAR_FAILED: "The grammar could not be followed further: it is too complex, or no text can end it.",
    Finish.GRAMMAR_TOO_COSTLY: (
        "The grammar is too complex: finding the tokens that it allows took more than its budget of CPU time. "
        "The usual cause is an ambiguous rule, such as `e: e e`, or one that recurses for each character; use + or *."
    ),
}


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float
    rank: int
    top: Sequence[tuple[int, float]]
    """The likeliest token ids with their logprobs, best first."""


@dataclass(slots=True)
class Output:
    """What one step gave one request."""

    request_id: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    finish: Finish | None = None
    cached_tokens: int = 0
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    """With the answer's first token: one for each token of the prompt but its first."""
    computed_tokens: int = 0
    """Of a handoff with a lease, before its first token: how much of the prompt can be pulled."""
    pooled: bytes = b""
    """A pooling request's vector in float32, before it is normalized or a score's sigmoid is taken."""
    refusal: str = ""
    """Why it was refused."""


@dataclass(frozen=True, slots=True)
class Start:
    """A request has been given its first step."""

    request_id: int
    queue_seconds: float
    """Since it arrived."""
    load_seconds: float
    """The part of that in which its KV was on its way."""


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    streams: int = 0
    """Those that take one token a step."""
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    prompts: int = 0
    """Requests that got their first token here."""
    prompt_seconds: float = 0
    """The time of all the steps that computed prompts."""
    prompt_tokens_computed: int = 0
    prompt_tokens_loaded: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    kv_load_failures: int = 0
    kv_save_failures: int = 0
    kernel_fallbacks: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    recomputed_after_preemption: int = 0
    recomputed_after_failed_load: int = 0
    recomputed_as_missing: int = 0
    """Tokens of whole blocks that another worker had computed, and that neither it nor the store had."""
    kv_bytes_loaded: int = 0
    kv_bytes_pulled: int = 0
    kv_bytes_saved: int = 0
    drafts: int = 0
    """How often a step has checked drafts for a sequence."""
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    queued_tokens: int = 0
    """Tokens that are waiting to be computed, less the one of each running stream."""
    loading_tokens: int = 0
    """Tokens whose KV is on its way, or waits its turn."""
    seconds_per_token: float = 0
    """To compute a prompt. Like the next three, it is 0 until it has been measured."""
    seconds_per_loaded_token: float = 0
    seconds_per_pulled_token: float = 0
    stream_seconds: float = 0
    """Of a step with its streams and no prompt."""
    store_failing: bool = False
    unreachable: Sequence[str] = ()
    """The first addresses of the sources that it is leaving alone."""
    adapters: Sequence[str] = ()
    """The digests of those that are on its device."""


def split_choices(params: SamplingParams) -> list[SamplingParams]:
    """`n` choices are `n` requests, each with a seed of its own."""
    seed = secrets.randbits(64) if params.seed is None else int(params.seed)
    return [params.for_choice(derive_seed(seed, index)) for index in range(params.n)]
