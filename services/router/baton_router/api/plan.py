"""What every API's request comes down to, and the calls by which it is made and answered."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from pydantic_core import to_json

from baton.core.errors import InvalidRequest, answer_too_long, context_length_exceeded
from baton.core.request import NOT_GENERATING_MESSAGE, Image, Limits, Request
from baton.core.sampling_params import SamplingParams
from baton.text.answer import Answer, Delta
from baton.text.prompts import with_bad_words
from baton.text.turn import Turn
from baton_router.api.parsing.bodies import Json
from baton_router.api.parsing.sampling import GenerationBody
from baton_router.model import ServedModel
from baton_router.serving.beams import BeamSettings
from baton_router.serving.generation import Generation

# Escaped, since some clients take U+2028 and its like for the end of a line.
encode_json = partial(to_json, ensure_ascii=True, inf_nan_mode="null")


class Writer(Protocol):
    """Writes one reply whole. A list with an item for each token should be an iterator."""

    @property
    def id(self) -> str: ...

    def whole(self, generation: Generation) -> Json: ...


class StreamWriter(Writer, Protocol):
    """It can also write the reply as server-sent events."""

    def events(self, index: int, answer: Answer, delta: Delta) -> bytes: ...

    def last_events(self, generation: Generation) -> bytes: ...

    def failure_events(self, error: Exception) -> bytes: ...


@dataclass(frozen=True)
class Plan:
    requests: list[Request]
    """One for each prompt."""
    writer: Writer
    turn: Turn | None = None
    repeats_prompt: bool = False
    """The reply holds the prompts' text, ids, logprobs or embeddings, so it may be large."""
    beam_search: BeamSettings | None = None
    stream: StreamWriter | None = None
    """The writer again, if the client asked for events."""


class PlannedBody(GenerationBody, ABC):
    @abstractmethod
    def plan(self, model: ServedModel, max_len: int) -> Plan:
        """It tokenizes and compiles, so it runs off the event loop."""

    @property
    def max_tokens_field(self) -> str:
        return "max_tokens"

    def sampling_params(self, model: ServedModel, defaults: Json, **own: Any) -> SamplingParams:
        """`own` are those that the route spells in a way of its own."""
        if not model.generates:
            raise InvalidRequest(NOT_GENERATING_MESSAGE, "model")
        params = SamplingParams(**defaults | self.sampling_fields() | own)
        if (most := model.capped(params.max_tokens)) != params.max_tokens:
            params = replace(params, max_tokens=most)
        return with_bad_words(params, model.tokenizer)

    def request(
        self,
        token_ids: list[int],
        field: str,
        params: SamplingParams,
        model: ServedModel,
        max_len: int,
        images: tuple[Image, ...] = (),
    ) -> Request:
        length, wanted = len(token_ids), params.max_tokens or max(params.min_tokens, 1)
        if length + wanted > max_len:
            if length < min(wanted, max_len):  # the larger of the two is blamed
                raise answer_too_long(
                    max_len, length, wanted, self.max_tokens_field if params.max_tokens else "min_tokens"
                )
            raise context_length_exceeded(max_len, f"it has {length} tokens, and the answer needs {wanted}", field)
        if params.max_tokens is None and model.max_new_tokens and length + model.max_new_tokens < max_len:
            params = replace(params, max_tokens=model.max_new_tokens)
        request = Request(
            id=0,  # each leg gets its own
            token_ids=token_ids,
            prompt_len=length,
            params=params,
            priority=self.priority,
            cache_salt=self.cache_salt,
            images=images,
        )
        Limits(max_len, model.vocab_size).check(request)
        return request
