"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from baton.core.errors import InvalidRequest
from baton.core.packed_tokens import PackedTokens, TokenSequences, TokenSet
from baton.core.structured import StructuredOutputsParams

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
# Each choice carries its own copy of logit_bias and stop_token_ids.
MAX_LISTED_TOKENS = 1024
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 2048
MAX_BAD_WORD_LENGTH = 256

# Marks a field that is dealt with before or after the engine. Any other is a worker's, and must be on the wire.
_EDGE = {"edge": True}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields have vLLM's names and meanings; docs/api.md describes each."""

    n: int = field(default=1, metadata=_EDGE)
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = field(default=None, metadata=_EDGE)
    stop_token_ids: Sequence[int] | None = None
    allowed_token_ids: Sequence[int] | TokenSet | None = field(default=None, metadata={"packed": TokenSet})
    bad_words: Sequence[str] | None = field(default=None, metadata=_EDGE)
    bad_words_token_ids: Sequence[Sequence[int]] | TokenSequences | None = field(
        default=None, metadata={"packed": TokenSequences}
    )
    """What `bad_words` come to, once the edge has tokenized them."""
    truncate_prompt_tokens: int | None = field(default=None, metadata=_EDGE)
    skip_special_tokens: bool = field(default=True, metadata=_EDGE)
    include_stop_str_in_output: bool = field(default=False, metadata=_EDGE)
    structured_outputs: StructuredOutputsParams | None = field(default=None, metadata=_EDGE)

    def __post_init__(self) -> None:
        check_number("n", self.n, Integral, 1, MAX_CHOICES)
        check_number("temperature", self.temperature, Real, 0, 1e6)
        check_number("top_k", self.top_k, Integral, -1, 2**63 - 1)
        check_number("top_p", self.top_p, Real, 0, 1)
        check_number("min_p", self.min_p, Real, 0, 1)
        check_number("presence_penalty", self.presence_penalty, Real, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, Real, 0.001, 1000)
        _check_collection("logit_bias", self.logit_bias, Mapping, MAX_LISTED_TOKENS)
        _check_collection("stop_token_ids", self.stop_token_ids, (Sequence, Set), MAX_LISTED_TOKENS)
        _check_collection("stop", self._stops, Sequence, MAX_STOPS)
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, Real, -100, 100)
        if self.seed is not None:
            check_number("seed", self.seed, Integral, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, Integral, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            check_number("prompt_logprobs", self.prompt_logprobs, Integral, 0, MAX_LOGPROBS)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InvalidRequest("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, Integral, 1, 2**63 - 1)
        check_number("min_tokens", self.min_tokens, Integral, 0, self.max_tokens or 2**63 - 1)
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self._stops):
            raise InvalidRequest(f"stop takes strings of up to {MAX_STOP_LENGTH} characters.", "stop")
        self._check_bad_words()
        if self.truncate_prompt_tokens is not None and self.truncate_prompt_tokens != -1:
            check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, Integral, 1, 2**63 - 1)
        for name, kind in PACKED_FIELDS.items():
            if (given := getattr(self, name)) is not None:
                tokens = given if isinstance(given, kind) else kind.pack(given_as(name), given)
                object.__setattr__(self, name, tokens if tokens.packed else None)  # an empty list is as none

    def for_choice(self, seed: int) -> Self:
        """For one of the `n` choices. Unlike `replace`, it does not check every list again."""
        params = copy(self)
        vars(params).update(n=1, seed=seed)
        return params

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in self._stops if stop]

    @property
    def _stops(self) -> Sequence[str]:
        return [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop

    def _check_bad_words(self) -> None:
        words = self.bad_words
        _check_collection("bad_words", words, (list, tuple), MAX_BAD_WORDS)
        if words and not all(isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_LENGTH for word in words):
            raise InvalidRequest(f"bad_words takes strings of 1 to {MAX_BAD_WORD_LENGTH} characters.", "bad_words")


WORKER_FIELDS = tuple(each for each in fields(SamplingParams) if "edge" not in each.metadata)
PACKED_FIELDS: dict[str, type[PackedTokens]] = {
    each.name: each.metadata["packed"] for each in WORKER_FIELDS if "packed" in each.metadata
}


def given_as(name: str) -> str:
    """The field that a user set, for an error to name."""
    return "bad_words" if name == "bad_words_token_ids" else name


def check_number(name: str, value: float, kind: type, low: float, high: float) -> None:
    is_number = type(value) is int or (type(value) is float and kind is Real)  # far quicker than the general test
    is_number = is_number or (isinstance(value, kind) and not isinstance(value, bool))
    if not (is_number and low <= value <= high):  # NaN fails the comparison too
        noun = "a whole number" if kind is Integral else "a number"
        raise InvalidRequest(f"{name} must be {noun} from {low} to {high}, not {value!r:.40}.", name)


def _check_collection(name: str, items: Any, kind: type | tuple[type, ...], most: int) -> None:
    if items is not None and not (isinstance(items, kind) and len(items) <= most):  # type: ignore[arg-type]
        raise InvalidRequest(f"{name} must be a {'dict' if kind is Mapping else 'list'} of up to {most} items.", name)
