"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole history."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from baton.core.request import Finish
from baton.text.answer import Answer
from baton.text.history import plain_text
from baton.text.message import Kind, Part
from baton_router.api.bodies import Items, Json, Object, unsupported
from baton_router.api.errors import error_body
from baton_router.api.plan import Writer
from baton_router.api.routes.translation import PartsWriter, TranslatedBody, add_call, assistant_turn
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_STREAMED_AS = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text", Kind.CALL: "function_call_arguments"}


class Text(Object):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class Reasoning(Object):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    unsupported = {  # noqa: RUF012 - a ClassVar
        **TranslatedBody.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
        "top_logprobs": (0,),
    }
    own_names = {"messages": "input", "response_format": "text.format"}  # noqa: RUF012

    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: Any = None

    def chat_fields(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]")
        format = self.text.format
        return {
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens,
            "tools": list(map(_as_chat_tool, self.tools)),
            "tool_choice": _as_chat_tool(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": None
            if format.get("type") == "text"
            else {"type": format.get("type"), "json_schema": format},
            "reasoning_effort": self.reasoning.effort,
        }

    def writer(self, model: ServedModel, prompt_tokens: int) -> Writer:
        return ResponsesWriter(self, model.name)


def _as_chat_tool(tool: Any) -> Any:
    """A tool, or a choice of tools."""
    if not isinstance(tool, dict):
        return tool
    if tool.get("type") == "allowed_tools" and isinstance(tool.get("tools"), list):
        return {"allowed_tools": tool | {"tools": list(map(_as_chat_tool, tool["tools"]))}}
    kind = tool.get("type", "function")
    return {"type": kind, "function": tool if kind == "function" else None}


def _add_item(messages: list[Json], item: Json, field: str) -> None:
    kind, role = item.get("type") or "message", item.get("role")
    text = plain_text(item.get("output" if kind == "function_call_output" else "content") or "", field)
    if kind == "function_call":
        add_call(messages, item.get("call_id"), item.get("name"), item.get("arguments"))
    elif kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
    elif kind == "reasoning":
        assistant_turn(messages)["reasoning"] += text or plain_text(item.get("summary") or "", field)
    elif kind != "message":
        raise unsupported(field, f"the type {kind!r}")
    elif role == "assistant":
        assistant_turn(messages)["content"] += text
    elif role not in ("user", "system", "developer"):
        raise unsupported(field, f"the role {role!r}")
    elif role != "user" and messages and messages[-1]["role"] == "system":  # many templates take only one
        messages[-1]["content"] += f"\n\n{text}"
    else:
        messages.append({"role": "user" if role == "user" else "system", "content": text})


class ResponsesWriter(PartsWriter):
    def __init__(self, body: ResponsesBody, model_name: str) -> None:
        super().__init__()
        self._numbers = itertools.count()
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "tool_choice", "parallel_tool_calls")
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{name: getattr(body, name) for name in (*echoed, "tools", "metadata")},
            "text": {"format": body.text.format},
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
        return self._response | ending | {"output": [_item(part, answer) for part in answer.parts], "usage": usage}

    def start(self, answer: Answer) -> Iterator[Json]:
        for state in ("created", "in_progress"):
            yield {"type": f"response.{state}", "response": self._response}

    def open(self, position: int, part: Part) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": position, "item": _item(part, None)}
        if part.kind is not Kind.CALL:
            yield {"type": "response.content_part.added", **_place(position, part), "part": _content(part, "")}

    def add(self, position: int, part: Part, text: str) -> Json:
        return _text_event("delta", position, part) | {"delta": text}

    def close(self, position: int, part: Part, answer: Answer) -> Iterator[Json]:
        if part.kind is Kind.CALL:
            yield _text_event("done", position, part) | {"name": part.name, "arguments": part.text}
        else:
            yield _text_event("done", position, part) | {"text": part.text}
            yield {"type": "response.content_part.done", **_place(position, part), "part": _content(part, part.text)}
        yield {"type": "response.output_item.done", "output_index": position, "item": _item(part, answer)}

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
        return super().encode(event | {"sequence_number": next(self._numbers)})


def _item(part: Part, answer: Answer | None) -> Json:
    """With no answer, as it is when it begins."""
    is_cut_short = answer and answer.finish is Finish.LENGTH and part is answer.parts[-1]
    item = {"id": _item_id(part), "status": "incomplete" if is_cut_short else "completed" if answer else "in_progress"}
    if part.kind is Kind.CALL:
        call = {"call_id": f"call_{part.id}", "name": part.name, "arguments": part.text if answer else ""}
        return item | {"type": "function_call"} | call
    kind: Json = (
        {"type": "message", "role": "assistant"} if part.kind is Kind.TEXT else {"type": "reasoning", "summary": []}
    )
    return item | kind | {"content": [_content(part, part.text)] if answer else []}


def _item_id(part: Part) -> str:
    return f"{_ID_PREFIXES[part.kind]}_{part.id}"


def _content(part: Part, text: str) -> Json:
    lists: Json = {"annotations": [], "logprobs": []} if part.kind is Kind.TEXT else {}
    return {"type": _STREAMED_AS[part.kind], "text": text} | lists


def _place(position: int, part: Part) -> Json:
    return {"item_id": _item_id(part), "output_index": position} | (
        {} if part.kind is Kind.CALL else {"content_index": 0}
    )


def _text_event(stage: str, position: int, part: Part) -> Json:
    event = {"type": f"response.{_STREAMED_AS[part.kind]}.{stage}", **_place(position, part)}
    return event | ({"logprobs": []} if part.kind is Kind.TEXT else {})
