"""What completions and chat completions share: a list of choices in an envelope."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from baton.core.beam_search import check_beam_params, check_length_penalty, not_with_beam_search
from baton.core.errors import InvalidRequest
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.text.answer import Answer, Delta
from baton.text.prompts import Side
from baton.text.turn import Turn
from baton_router.api.errors import error_body
from baton_router.api.logprobs import TokenWriter
from baton_router.api.parsing.bodies import Json, Object
from baton_router.api.parsing.shapes import ShapeFields
from baton_router.api.plan import Plan, PlannedBody, encode_json
from baton_router.model import ServedModel
from baton_router.serving.beams import BeamSettings
from baton_router.serving.generation import Generation

# The router holds them all until the reply is written, at over 100 bytes each.
MAX_PROMPT_LOGPROBS = 2**22
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(PlannedBody, ShapeFields):
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncation_side: Side = "left"
    use_beam_search: bool = False
    length_penalty: float = 1.0

    def params_with_logprobs(
        self, model: ServedModel, logprobs: int | None, echoed: int | None, **own: Any
    ) -> SamplingParams:
        """`echoed` is how many alternatives an echo needs for each of the prompt's tokens, if it needs any."""
        # A model's defaults are for sampling, and its repetition penalty would have every beam search refused.
        defaults = {} if self.use_beam_search else model.sampling_defaults
        params = self.sampling_params(model, defaults, logprobs=logprobs, prompt_logprobs=self.prompt_logprobs, **own)
        if self.stream and self.prompt_logprobs:
            raise InvalidRequest("prompt_logprobs cannot be streamed; leave out one of the two.", "prompt_logprobs")
        if self.use_beam_search:
            check_length_penalty(self.length_penalty)
            check_beam_params(params, model.eos_token_ids)
            if echoed is not None:
                raise not_with_beam_search("echo", "echo with logprobs")
        widths = [width for width in (echoed, None if self.stream else self.prompt_logprobs) if width is not None]
        return replace(params, prompt_logprobs=max(widths, default=None))

    def make_plan(self, model: ServedModel, writer: "ChoicesWriter", turn: Turn | None = None) -> Plan:
        if self.use_beam_search and writer.requests[0].grammar:
            raise not_with_beam_search(field := self.shape()[1] or "tools", f"The grammar that {field} asks for")
        self._check_prompt_logprobs(writer.requests)
        beams = BeamSettings(model.eos_token_ids, self.length_penalty) if self.use_beam_search else None
        repeats_prompt = self.echo or self.return_token_ids or self.prompt_logprobs is not None
        return Plan(writer.requests, writer, turn, repeats_prompt, beams, stream=writer if self.stream else None)

    def _check_prompt_logprobs(self, requests: list[Request]) -> None:
        if (width := requests[0].params.prompt_logprobs) is None:
            return
        if (count := sum(each.prompt_len * each.params.n for each in requests) * (1 + width)) > MAX_PROMPT_LOGPROBS:
            field = "echo" if self.prompt_logprobs is None else "prompt_logprobs"
            message = f"{field} asks for {count} logprobs over all choices, and the most is {MAX_PROMPT_LOGPROBS}."
            raise InvalidRequest(message, field)


class ChoicesWriter(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, model: ServedModel, requests: list[Request]) -> None:
        self.id, options = f"{self.id_prefix}-{uuid.uuid4().hex}", body.stream_options
        self.requests = requests
        self._envelope = {"id": self.id, "object": self.chunk_object, "created": int(time.time()), "model": model.name}
        self._tokens = TokenWriter(model.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._include_usage, self._returns_ids = options.include_usage, body.return_token_ids
        self._usage_in_chunks = options.include_usage and options.continuous_usage_stats
        self._prompt_logprobs = body.prompt_logprobs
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
        events, after = b"", self._ending(index, delta.tokens.stop) if self._usage_in_chunks else self._after
        for chunk in self.chunks(index, answer, delta):
            events += self._before + encode_json(chunk) + after
        return events

    def last_events(self, generation: Generation) -> bytes:
        usage = self._envelope | {"choices": [], "usage": self.usage(generation)}
        return _event(usage) * self._include_usage + _DONE

    def failure_events(self, error: Exception) -> bytes:
        return _event(error_body(error)) + _DONE  # clients raise on it

    def usage(self, generation: Generation) -> Json:
        return self._counts(generation.prompt_tokens, generation.completion_tokens) | {
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        }

    def _counts(self, prompt_tokens: int, completion_tokens: int) -> Json:
        total = prompt_tokens + completion_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}

    def _ending(self, index: int, tokens: int) -> bytes:
        """What follows the choice in a chunk. Usage there is that of the choice alone."""
        if not self._usage_in_chunks:
            return self._after
        return b'],"usage":%b}\n\n' % encode_json(self._counts(self._request(index).prompt_len, tokens))

    def _request(self, index: int) -> Request:
        return self.requests[index // self.requests[0].params.n]

    def _about_prompt(self, index: int, answer: Answer) -> Json:
        request, entries = self._request(index), None
        if (computed := request.params.prompt_logprobs) is not None:
            width = computed if self._prompt_logprobs is None else self._prompt_logprobs
            entries = self._tokens.prompt_entries(request.token_ids, answer.prompt_logprobs, width)
        return {"prompt_logprobs": entries, "prompt_token_ids": request.token_ids if self._returns_ids else None}


def _event(content: Json) -> bytes:
    return b"data: " + encode_json(content) + b"\n\n"
