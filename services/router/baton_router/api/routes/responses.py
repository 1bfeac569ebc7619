"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole history."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from baton.core.request import Request
from baton.core.sampling_params import MAX_LOGPROBS
from baton.text.history import Attach, plain_text
from baton.text.prompts import keep_tokens
from baton_router.api.parsing.bodies import Items, Json, Object, unsupported
from baton_router.api.parsing.tools import hosted_kind
from baton_router.api.plan import StreamWriter
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.responses_tools import CUSTOM_INPUT, Functions
from baton_router.api.routes.responses_writer import ResponsesWriter
from baton_router.api.routes.translation import TranslatedBody, add_call, assistant_turn
from baton_router.api.routes.truncation import truncated
from baton_router.model import ServedModel

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_logprobs", "top_p", "truncation"}
_ECHOED |= {"parallel_tool_calls", "tool_choice", "tools"}


class Text(Object):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class Reasoning(Object):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    unsupported = {  # noqa: RUF012 - a ClassVar
        **TranslatedBody.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
    }
    own_names = {  # noqa: RUF012
        "messages": "input",
        "response_format": "text.format",
        "max_completion_tokens": "max_output_tokens",
    }

    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: Any = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"

    @cached_property
    def _functions(self) -> Functions:
        items = enumerate([] if isinstance(self.input, str) else self.input)
        later = {f"input[{i}].tools": item.get("tools") for i, item in items if item.get("type") in _ITEMS_WITH_TOOLS}
        return Functions({"tools": self.tools} | later)

    def chat_fields(self, attach: Attach | None) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]", self._functions, attach)
        format = self.text.format
        return {
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
            "tool_choice": self._functions.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": None
            if format.get("type") == "text"
            else {"type": format.get("type"), "json_schema": format},
            "reasoning_effort": self.reasoning.effort,
        }

    def chat_tools(self) -> dict[str, Json]:
        return self._functions.chat_tools

    def fitted(self, chat: ChatBody, model: ServedModel, max_len: int) -> ChatBody:
        return truncated(chat, model, max_len) if self.truncation == "auto" else chat

    def writer(self, model: ServedModel, request: Request) -> StreamWriter:
        echoed = {name: getattr(self, name) for name in sorted(_ECHOED)} | {"text": {"format": self.text.format}}
        return ResponsesWriter(model, self._functions, echoed)


class InputTokensBody(ResponsesBody):
    def answer(self, model: ServedModel, max_len: int) -> Json:
        with self.as_chat(model) as chat:
            chat = self.fitted(chat, model, max_len)
            prompt = chat.prompt(model, max_len, must_fit=False)
        if (limit := chat.truncate_prompt_tokens or 0) > 0:
            prompt = keep_tokens(prompt, limit, chat.truncation_side)
        return {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}


def _add_item(messages: list[Json], item: Json, field: str, functions: Functions, attach: Attach | None) -> None:
    kind = item.get("type") or "message"
    if kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if kind == "function_call" else {CUSTOM_INPUT: item.get("input") or ""}
        add_call(messages, item.get("call_id"), functions.name(item), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        text = plain_text(item.get("output") or "", field, attach, is_result=True)
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
    elif kind == "reasoning":
        assistant_turn(messages)["reasoning"] += plain_text(item.get("content") or item.get("summary") or "", field)
    elif kind == "message":
        _add_message(messages, item.get("role"), plain_text(item.get("content") or "", field, attach), field)
    elif not (kind in _ITEMS_WITH_TOOLS or hosted_kind(kind)):  # a hosted tool's calls are left out, as the tool is
        raise unsupported(field, f"the type {kind!r}")


def _add_message(messages: list[Json], role: Any, text: str, field: str) -> None:
    if role == "assistant":
        assistant_turn(messages)["content"] += text
    elif role not in ("user", "system", "developer"):
        raise unsupported(field, f"the role {role!r}")
    elif role != "user" and messages and messages[-1]["role"] == "system":  # many templates take only one
        messages[-1]["content"] += f"\n\n{text}"
    else:
        messages.append({"role": "user" if role == "user" else "system", "content": text})
