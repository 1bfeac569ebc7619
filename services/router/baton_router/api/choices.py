"""What completions and chat completions share: a list of choices in an envelope."""

import time
import uuid
from abc import ABC, abstractmethod

from baton.text.answer import Answer, Delta
from baton_router.api.bodies import Json, Object
from baton_router.api.errors import error_body
from baton_router.api.plan import encode_json
from baton_router.serving.generation import Generation

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Object):
    include_usage: bool = False


def finite(logprob: float) -> float:
    """JSON has no minus infinity, and this is what OpenAI sends for it."""
    return logprob if logprob > -9999 else -9999.0


class ChoicesWriter(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model_name: str, options: StreamOptions) -> None:
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": identity, "object": self.chunk_object, "created": int(time.time()), "model": model_name}
        self._include_usage = options.include_usage
        # For every token's sake, the envelope is serialized once.
        self._before = b"data: " + encode_json(self._envelope)[:-1] + b',"choices":['
        self._after = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

    @abstractmethod
    def choice(self, index: int, answer: Answer) -> Json: ...

    @abstractmethod
    def chunks(self, index: int, answer: Answer, delta: Delta) -> list[Json]: ...

    def whole(self, generation: Generation) -> Json:
        choices = [self.choice(index, answer) for index, answer in enumerate(generation.answers)]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self.usage(generation)}

    def events(self, index: int, answer: Answer, delta: Delta) -> bytes:
        events = b""
        for chunk in self.chunks(index, answer, delta):
            events += self._before + encode_json(chunk) + self._after
        return events

    def last_events(self, generation: Generation) -> bytes:
        usage = self._envelope | {"choices": [], "usage": self.usage(generation)}
        return _event(usage) * self._include_usage + _DONE

    def failure_events(self, error: Exception) -> bytes:
        return _event(error_body(error)) + _DONE  # clients raise on it

    def usage(self, generation: Generation) -> Json:
        prompt_tokens, completion_tokens = generation.prompt_tokens, generation.completion_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        }


def _event(content: Json) -> bytes:
    return b"data: " + encode_json(content) + b"\n\n"
