"""Anthropic's /v1/messages."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Request
from baton.text.answer import Answer, Delta
from baton.text.history import Attach, plain_text
from baton.text.message import Kind, Part
from baton_router.api.errors import anthropic_error_body
from baton_router.api.parsing.bodies import Items, Json, Object
from baton_router.api.parsing.tools import hosted_kind
from baton_router.api.plan import StreamWriter
from baton_router.api.routes.messages_tools import TOOL_CHANGES, offered_tools, with_references_as_text
from baton_router.api.routes.translation import PartsWriter, TranslatedBody, add_call, assistant_turn
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

# Claude Code begins with a block that differs in every request, which would leave no prefix to cache.
_BILLING = "x-anthropic-billing-header:"
# Calls of hosted tools and their results, but for those whose type begins with the tool's own.
_HOSTED_BLOCKS = ("server_tool_use", "bash_code_execution_tool_result", "text_editor_code_execution_tool_result")
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class InputMessage(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] = ""

    @property
    def blocks(self) -> list[Json]:
        return [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Object):
    format: Json | None = None


class MessagesBody(TranslatedBody):
    unsupported = {**TranslatedBody.unsupported, "container": (), "mcp_servers": ([],)}  # noqa: RUF012 - a ClassVar
    own_names = {"stop": "stop_sequences", "response_format": "output_config.format"}  # noqa: RUF012

    cuts_max_tokens = True  # clients must send one, and many send their usual model's

    messages: Items[InputMessage]
    system: str | Items[Json] = ""
    stop_sequences: Items[str] | None = None
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    """Where the beta had `output_config.format`."""
    thinking: Json | None = None

    def chat_fields(self, attach: Attach | None) -> Json:
        if "thread" in (self.model_extra or {}):
            message = "thread is not supported; send the whole conversation without it."
            raise InvalidRequest(message, "thread", "thread_unsupported_request")
        blocks = [{"text": self.system}] if isinstance(self.system, str) else self.system
        blocks = [block for block in blocks if not str(block.get("text")).startswith(_BILLING)]
        system = plain_text(blocks, "system", attach)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, each in enumerate(self.messages):
            _add_message(messages, each, f"messages[{index}].content", attach)
        last, choice, format = messages[-1] if messages else {}, self.tool_choice, self.output_config.format
        format = format or self.output_format
        thinking = {"enable_thinking": self.thinking.get("type") != "disabled"} if self.thinking else {}
        is_begun = last.get("role") == "assistant" and not last["tool_calls"]
        return {
            "messages": messages[:-1] if is_begun and not last["content"] else messages,
            "continue_final_message": bool(is_begun and last["content"]),
            "stop": self.stop_sequences,
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": format and {"type": format.get("type"), "json_schema": format | {"strict": True}},
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
        }

    def chat_tools(self) -> dict[str, Json]:
        blocks = (
            (f"messages[{index}].content[{place}]", block)
            for index, message in enumerate(self.messages)
            for place, block in enumerate(message.blocks)
        )
        return offered_tools(self.tools, blocks, self.tool_choice.name)

    def writer(self, model: ServedModel, request: Request) -> StreamWriter:
        return MessagesWriter(model.name, request)


def _add_message(messages: list[Json], message: InputMessage, field: str, attach: Attach | None) -> None:
    # Clients put what a result cannot hold, such as a PDF, beside it.
    has_results = any(block.get("type") == "tool_result" for block in message.blocks)
    for kind, group in groupby(
        message.blocks, lambda block: "text" if block.get("type") == "image" else block.get("type")
    ):
        run, is_own = list(group), message.role == "assistant"
        if kind in TOOL_CHANGES or kind in _HOSTED_BLOCKS or hosted_kind(kind):
            continue
        if kind in ("thinking", "redacted_thinking") and is_own:
            assistant_turn(messages)["reasoning"] += "".join(plain_text(b.get("thinking") or "", field) for b in run)
        elif kind == "tool_use" and is_own:
            for block in run:
                add_call(messages, block.get("id"), block.get("name"), block.get("input"))
        elif kind == "tool_result":
            for block in run:
                text = plain_text(with_references_as_text(block.get("content") or ""), field, attach, is_result=True)
                text = "Error: " * bool(block.get("is_error")) + text
                messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
        elif is_own:
            assistant_turn(messages)["content"] += plain_text(run, field, attach)
        elif messages and messages[-1]["role"] == message.role:
            messages[-1]["content"] += f"\n{plain_text(run, field, attach, is_result=has_results)}"
        else:
            messages.append({"role": message.role, "content": plain_text(run, field, attach, is_result=has_results)})


class MessagesWriter(PartsWriter):
    def __init__(self, model_name: str, request: Request) -> None:
        super().__init__()
        self.id = f"msg_{uuid.uuid4().hex}"
        self._message = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._prompt_tokens = request.prompt_len
        self._limit = "max_tokens" if request.params.max_tokens else "model_context_window_exceeded"

    def whole(self, generation: Generation) -> Json:
        [answer] = generation.answers
        content = [_block(part, part.text) for part in answer.parts]
        return (
            self._message
            | self._ending(answer)
            | {"content": content, "usage": self._usage(answer, len(answer.token_ids))}
        )

    def start(self, answer: Answer) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(answer, 0)}
        yield {"type": "message_start", "message": self._message | empty}

    def open(self, position: int, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": position, "content_block": _block(part, "")}

    def add(self, position: int, part: Part, text: str, answer: Answer, delta: Delta) -> Iterator[Json]:
        kind, key = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": position, "delta": {"type": kind, key: text}}

    def close(self, position: int, part: Part, answer: Answer) -> Iterator[Json]:
        if part.kind is Kind.REASONING:  # clients drop a block that has none
            signature = {"type": "signature_delta", "signature": part.id}
            yield {"type": "content_block_delta", "index": position, "delta": signature}
        yield {"type": "content_block_stop", "index": position}

    def last_events(self, generation: Generation) -> bytes:
        [answer] = generation.answers
        change = {
            "type": "message_delta",
            "delta": self._ending(answer),
            "usage": self._usage(answer, len(answer.token_ids)),
        }
        return self.encode(change) + self.encode({"type": "message_stop"})

    def failure_events(self, error: Exception) -> bytes:
        return self.encode(anthropic_error_body(error))

    def _ending(self, answer: Answer) -> Json:
        if answer.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_string}
        reason = self._limit if answer.finish is Finish.LENGTH else "tool_use" if answer.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, answer: Answer, output_tokens: int) -> Json:
        """Here the three kinds of input add up to the prompt."""
        return {
            "input_tokens": self._prompt_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _block(part: Part, text: str) -> Json:
    if part.kind is Kind.TEXT:
        return {"type": "text", "text": text}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": part.id if text else ""}
    arguments: Any = None
    with suppress(ValueError):
        arguments = from_json(text, allow_partial=True)
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}
