"""What every API's request comes down to, and the calls by which it is made and answered."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from pydantic_core import to_json

from baton.core.errors import context_length_exceeded
from baton.core.request import Limits, Request
from baton.core.sampling_params import SamplingParams
from baton.text.answer import Answer, Delta
from baton.text.turn import Turn
from baton_router.api.bodies import Json
from baton_router.api.sampling import GenerationBody
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

# Escaped, since some clients take U+2028 and its like for the end of a line.
encode_json = partial(to_json, ensure_ascii=True, inf_nan_mode="null")


class Writer(Protocol):
    """Writes one reply, whole or as server-sent events."""

    def whole(self, generation: Generation) -> Json: ...

    def events(self, index: int, answer: Answer, delta: Delta) -> bytes: ...

    def last_events(self, generation: Generation) -> bytes: ...

    def failure_events(self, error: Exception) -> bytes: ...


@dataclass(frozen=True)
class Plan:
    requests: list[Request]
    """One for each prompt."""
    writer: Writer
    turn: Turn | None = None


class PlannedBody(GenerationBody, ABC):
    @abstractmethod
    def plan(self, model: ServedModel, max_len: int) -> Plan:
        """It tokenizes and compiles, so it runs off the event loop."""

    def request(
        self, token_ids: list[int], field: str, params: SamplingParams, limits: Limits, grammar: str
    ) -> Request:
        length, wanted = len(token_ids), params.max_tokens or max(params.min_tokens, 1)
        if length + wanted > limits.max_len:
            detail = f"it has {length} tokens, and the answer needs {wanted}"
            raise context_length_exceeded(limits.max_len, detail, field)
        request = Request(
            id=0,  # each leg gets its own
            token_ids=token_ids,
            prompt_len=length,
            params=params,
            priority=self.priority,
            cache_salt=self.cache_salt,
            grammar=grammar,
        )
        limits.check(request)
        return request
