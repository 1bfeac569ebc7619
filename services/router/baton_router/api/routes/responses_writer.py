"""An answer as the items and events of the Responses API."""

import time
import uuid
from collections.abc import Iterable, Iterator

from baton.core.request import Finish
from baton.text.answer import Answer, Delta
from baton.text.message import Kind, Part
from baton.text.tokenizer import Tokenizer
from baton_router.api.errors import error_body
from baton_router.api.logprobs import TokenWriter
from baton_router.api.parsing.bodies import Json
from baton_router.api.routes.responses_tools import Functions, custom_input
from baton_router.api.routes.translation import PartsWriter
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_STREAMED_AS = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text", Kind.CALL: "function_call_arguments"}


class ResponsesWriter(PartsWriter):
    def __init__(self, model: ServedModel, functions: Functions, echoed: Json) -> None:
        """`echoed` are the request's fields that a response repeats."""
        super().__init__()
        self._tokenizer, self._functions = model.tokenizer, functions
        self._events_sent = self._next_token = 0
        self.id = f"resp_{uuid.uuid4().hex}"
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **echoed,
            "store": False,
        }

    def whole(self, generation: Generation) -> Json:
        [answer], prompt_tokens, tokens = generation.answers, generation.prompt_tokens, generation.completion_tokens
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt_tokens + tokens,
        }
        cut_short = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut_short if answer.finish is Finish.LENGTH else {"status": "completed"}
        output = [self._item(part, answer) for part in answer.parts]
        return self._response | ending | {"output": output, "usage": usage}

    def start(self, answer: Answer) -> Iterator[Json]:
        for state in ("created", "in_progress"):
            yield {"type": f"response.{state}", "response": self._response}

    def open(self, position: int, part: Part) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": position, "item": self._item(part, None)}
        if part.kind is not Kind.CALL:
            yield {"type": "response.content_part.added", **_place(position, part), "part": self._content(part, None)}

    def add(self, position: int, part: Part, text: str, answer: Answer, delta: Delta) -> Iterator[Json]:
        event = _text_event("delta", position, part) | {"delta": text}
        if part.kind is Kind.TEXT:
            tokens = _tokens(part, answer, self._tokenizer)
            start, self._next_token = max(tokens.start, self._next_token), min(tokens.stop, delta.tokens.stop)
            yield event | self._logprobs(part, answer, range(start, self._next_token))
        elif not self._is_custom(part):
            yield event

    def close(self, position: int, part: Part, answer: Answer) -> Iterator[Json]:
        place = _place(position, part)
        if self._is_custom(part):  # its text is inside JSON, so it is sent whole
            text = custom_input(part.text)
            yield {"type": "response.custom_tool_call_input.delta", **place, "delta": text}
            yield {"type": "response.custom_tool_call_input.done", **place, "input": text}
        elif part.kind is Kind.CALL:
            name = self._functions.callee(part.name).name
            yield _text_event("done", position, part) | {"name": name, "arguments": part.text}
        else:
            yield _text_event("done", position, part) | {"text": part.text} | self._logprobs(part, answer)
            yield {"type": "response.content_part.done", **place, "part": self._content(part, answer)}
        yield {"type": "response.output_item.done", "output_index": position, "item": self._item(part, answer)}

    def last_events(self, generation: Generation) -> bytes:
        response = self.whole(generation)
        return self.encode({"type": f"response.{response['status']}", "response": response})

    def failure_events(self, error: Exception) -> bytes:
        body = error_body(error)  # OpenAI's client raises on an event with its key
        failed = {"status": "failed", "error": {"code": "server_error", "message": body["error"]["message"]}}
        events = (
            body["error"] | body | {"type": "error"},
            {"type": "response.failed", "response": self._response | failed},
        )
        return b"".join(map(self.encode, events))

    def encode(self, event: Json) -> bytes:
        self._events_sent += 1
        return super().encode(event | {"sequence_number": self._events_sent - 1})

    def _item(self, part: Part, answer: Answer | None) -> Json:
        """With no answer, as it is when it begins."""
        is_cut_short = answer and answer.finish is Finish.LENGTH and part is answer.parts[-1]
        status = "incomplete" if is_cut_short else "completed" if answer else "in_progress"
        item: Json = {"id": _item_id(part), "status": status}
        if part.kind is Kind.CALL:
            return item | self._call(part, part.text if answer else "")
        is_text = part.kind is Kind.TEXT
        item |= {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
        return item | {"content": [self._content(part, answer)] if answer else []}

    def _call(self, part: Part, arguments: str) -> Json:
        callee = self._functions.callee(part.name)
        call = {"call_id": f"call_{part.id}", "name": callee.name}
        call |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.is_custom:
            return call | {"type": "custom_tool_call", "input": custom_input(arguments)}
        return call | {"type": "function_call", "arguments": arguments}

    def _is_custom(self, part: Part) -> bool:
        return part.kind is Kind.CALL and self._functions.callee(part.name).is_custom

    def _content(self, part: Part, answer: Answer | None) -> Json:
        content: Json = {"type": _STREAMED_AS[part.kind], "text": part.text if answer else ""}
        return content | ({"annotations": []} if part.kind is Kind.TEXT else {}) | self._logprobs(part, answer)

    def _logprobs(self, part: Part, answer: Answer | None, tokens: Iterable[int] | None = None) -> Json:
        """Of these tokens, or else of all of the part's. Only text has any."""
        if part.kind is not Kind.TEXT:
            return {}
        if not (answer and answer.logprobs):
            return {"logprobs": []}
        tokens = _tokens(part, answer, self._tokenizer) if tokens is None else tokens
        return {"logprobs": TokenWriter(self._tokenizer).chat_entries(answer, tokens)}


def _tokens(part: Part, answer: Answer, tokenizer: Tokenizer) -> range:
    """The indices of the tokens that spell a text part, or none if the answer has no logprobs."""
    if not answer.logprobs:
        return range(0)

    def size(index: int) -> int:
        token_id = answer.token_ids[index]
        return 0 if token_id in tokenizer.special_tokens else len(tokenizer.token_bytes(token_id))

    # Text may have been held back, so the first chunk can have begun several tokens before it came, and the last can
    # have come only with EOS.
    start, stop, missing = part.ends[0], part.ends[-1], len(part.chunks[0].encode())
    while start and missing > 0:
        start -= 1
        missing -= size(start)
    return range(start, stop - (not size(stop - 1)))


def _item_id(part: Part) -> str:
    return f"{_ID_PREFIXES[part.kind]}_{part.id}"


def _place(position: int, part: Part) -> Json:
    return {"item_id": _item_id(part), "output_index": position} | (
        {} if part.kind is Kind.CALL else {"content_index": 0}
    )


def _text_event(stage: str, position: int, part: Part) -> Json:
    return {"type": f"response.{_STREAMED_AS[part.kind]}.{stage}", **_place(position, part)}
