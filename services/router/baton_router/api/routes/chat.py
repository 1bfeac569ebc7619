"""/v1/chat/completions. Its body is also what the other chat APIs are translated to."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Limits, Request
from baton.core.sampling_params import MAX_LOGPROBS, SamplingParams
from baton.text.answer import Answer, Delta
from baton.text.chat import Chat, ChatPrompt
from baton.text.message import Kind, Part, Piece
from baton.text.turn import Thinking, Turn
from baton_router.api.bodies import Items, Json
from baton_router.api.choices import ChoicesWriter, StreamOptions, finite
from baton_router.api.plan import Plan, PlannedBody
from baton_router.api.shapes import ShapeFields
from baton_router.api.tools import ToolFields
from baton_router.model import ServedModel


class ChatBody(PlannedBody, ShapeFields, ToolFields):
    unsupported = {**PlannedBody.unsupported, "add_special_tokens": (False,)}  # noqa: RUF012 - a ClassVar

    messages: Items[Json]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        request, turn = self.request_and_turn(model, max_len)
        return Plan([request], ChatWriter(model, self.stream_options), turn)

    def request_and_turn(
        self, model: ServedModel, max_len: int, *, cut_max_tokens: bool = False
    ) -> tuple[Request, Turn]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        given = model.sampling_defaults | self.sampling_fields()
        given["max_tokens"] = self.max_completion_tokens or self.max_tokens
        if model.chat_stop_token_ids and not self.ignore_eos:
            given["stop_token_ids"] = [*(self.stop_token_ids or ()), *model.chat_stop_token_ids]
        params = SamplingParams(**given, logprobs=self.top_logprobs if self.logprobs else None)
        prompt, (shape, shape_field) = self.prompt(model, max_len), self.shape()
        if cut_max_tokens and len(prompt.token_ids) + (params.max_tokens or 0) > max_len:
            params = replace(params, max_tokens=None)
        request = self.request(prompt.token_ids, "messages", params, Limits(max_len, model.vocab_size), "")
        turn = Turn(thinking=prompt.thinking, reasoning=model.template.reasoning, shape=shape, shape_field=shape_field)
        turn = self.with_calls(turn, model.template.call_format)
        if shape and self.continue_final_message and turn.thinking is not Thinking.BEGUN:
            raise InvalidRequest(f"{shape_field} cannot be used to continue an assistant's message.", shape_field)
        if turn.needs_grammar and turn.thinking is Thinking.MAYBE and not model.template.thinks:
            turn = replace(turn, thinking=Thinking.NEVER)  # it would have a way out of the grammar
        return replace(request, grammar=model.grammar(turn)), turn

    def prompt(self, model: ServedModel, max_len: int) -> ChatPrompt:
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        chat = Chat(
            messages=self.messages,
            tools=self.described_tools(),
            variables=variables | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        return model.template.encode(chat, max_len)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, options: StreamOptions) -> None:
        super().__init__(model.name, options)
        self._tokenizer = model.tokenizer

    def choice(self, index: int, answer: Answer) -> Json:
        text, reasoning = (_joined(answer, kind) for kind in (Kind.TEXT, Kind.REASONING))
        calls = [_call(part, part.text) for part in answer.parts if part.kind is Kind.CALL]
        message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        extras = (_reasoning(reasoning) if reasoning else {}) | ({"tool_calls": calls} if calls else {})
        logprobs = self._logprobs(answer, range(len(answer.token_ids)))
        return {"index": index, "message": message | extras, "logprobs": logprobs, "finish_reason": _reason(answer)}

    def chunks(self, index: int, answer: Answer, delta: Delta) -> list[Json]:
        changes, logprobs = list(map(_change, delta.pieces)), self._logprobs(answer, delta.tokens)
        if not changes and (delta.finish or logprobs):
            changes.append({})
        chunks: list[Json] = [
            {"index": index, "delta": change, "logprobs": None, "finish_reason": None} for change in changes
        ]
        if delta.finish or logprobs:
            chunks[-1] |= {"logprobs": logprobs, "finish_reason": delta.finish and _reason(answer)}
        # Sent with the first token, not sooner, so that a client that times its first chunk measures something.
        if not delta.tokens.start:
            opening = {"role": "assistant", "content": ""}
            chunks.insert(0, {"index": index, "delta": opening, "logprobs": None, "finish_reason": None})
        return chunks

    def _logprobs(self, answer: Answer, tokens: range) -> Json | None:
        if not answer.logprobs:
            return None
        content = [
            self._token(answer.token_ids[i], answer.logprobs[i].logprob)
            | {"top_logprobs": [self._token(*candidate) for candidate in answer.logprobs[i].top]}
            for i in tokens
        ]
        return {"content": content, "refusal": None}

    def _token(self, token_id: int, logprob: float) -> Json:
        text, data = self._tokenizer.token_text(token_id), self._tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}


def _change(piece: Piece) -> Json:
    part, text, is_first = piece
    if part.kind is not Kind.CALL:
        return {"content": text} if part.kind is Kind.TEXT else _reasoning(text)
    return {
        "tool_calls": [{"index": part.number} | (_call(part, text) if is_first else {"function": {"arguments": text}})]
    }


def _joined(answer: Answer, kind: Kind) -> str:
    return "".join(part.text for part in answer.parts if part.kind is kind)


def _reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # clients know one name or the other


def _call(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _reason(answer: Answer) -> str | None:
    return "tool_calls" if answer.finish is Finish.STOP and answer.has_calls else answer.finish
