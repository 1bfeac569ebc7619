"""/v1/chat/completions. Its body is also what the other chat APIs are translated to."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Request
from baton.core.sampling_params import MAX_LOGPROBS
from baton.text.answer import Answer, Delta
from baton.text.chat import Chat, ChatPrompt
from baton.text.history import plain_text
from baton.text.images import Attachments
from baton.text.message import Kind, Part, Piece
from baton.text.prompts import longest_text, truncate_chat
from baton.text.turn import Thinking, Turn
from baton_router.api.choices import ChoicesBody, ChoicesWriter
from baton_router.api.parsing.bodies import Items, Json, unsupported
from baton_router.api.parsing.tools import ToolFields
from baton_router.api.plan import Plan, encode_json
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

# Any worker may have to compute an image again, so each leg carries all of its request's files.
MAX_IMAGE_BYTES_SENT = 128 * 2**20


class ChatBody(ChoicesBody, ToolFields):
    unsupported = {**ChoicesBody.unsupported, "add_special_tokens": (False,)}  # noqa: RUF012 - a ClassVar

    messages: Items[Json]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    _attachments: Attachments | None = None

    @property
    def max_tokens_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        request, turn = self.request_and_turn(model, max_len)
        self._check_images_sent(request, max_len)
        return self.make_plan(model, ChatWriter(self, model, [request]), turn)

    def request_and_turn(
        self, model: ServedModel, max_len: int, *, cut_max_tokens: bool = False
    ) -> tuple[Request, Turn]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        own: Json = {"max_tokens": self.max_completion_tokens or self.max_tokens}
        if model.chat_stop_token_ids and not self.ignore_eos:
            own["stop_token_ids"] = [*(self.stop_token_ids or ()), *model.chat_stop_token_ids]
        logprobs = self.top_logprobs if self.logprobs else None
        scores_prompt = self.echo and not self.stream and self.prompt_logprobs is None
        params = self.params_with_logprobs(model, logprobs, logprobs if scores_prompt else None, **own)
        prompt, (shape, shape_field) = self.prompt(model, max_len), self.shape()
        prompt = truncate_chat(prompt, params, max_len, self.truncation_side)
        if cut_max_tokens and len(prompt.token_ids) + (params.max_tokens or 0) > max_len:
            params = replace(params, max_tokens=None)
        request = self.request(prompt.token_ids, "messages", params, model, max_len, prompt.images)
        turn = Turn(thinking=prompt.thinking, reasoning=model.template.reasoning, shape=shape, shape_field=shape_field)
        turn = self.with_calls(turn, model.template.call_format)
        if shape and self.continue_final_message and turn.thinking is not Thinking.BEGUN:
            raise InvalidRequest(f"{shape_field} cannot be used to continue an assistant's message.", shape_field)
        if turn.needs_grammar and turn.thinking is Thinking.MAYBE and not model.template.thinks:
            turn = replace(turn, thinking=Thinking.NEVER)  # it would have a way out of the grammar
        return replace(request, grammar=model.grammar(turn)), turn

    def prompt(self, model: ServedModel, max_len: int, *, must_fit: bool = True) -> ChatPrompt:
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        chat = Chat(
            messages=self.messages,
            tools=self.described_tools(),
            variables=variables | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            attachments=self._attachments or new_attachments(model),
        )
        with longest_text(max_len, must_fit=must_fit and self.truncate_prompt_tokens is None) as longest:
            prompt = model.template.encode(chat, longest)
        if prompt.images and (self.model_extra or {}).get("mm_processor_kwargs"):
            raise unsupported("mm_processor_kwargs")
        return prompt

    def with_attachments(self, attachments: Attachments | None) -> Self:
        """For a chat that was translated, whose messages have these images' marks."""
        self._attachments = attachments
        return self

    def rough_size(self, message: Json) -> int:
        """In characters, of which a token has about four."""
        text = str(message)
        return len(text) + (4 * self._attachments.count_tokens(text) if self._attachments else 0)

    def echoed_text(self) -> str:
        """The last message's, if the answer has its role."""
        last, opens_turn = self.messages[-1], self.add_generation_prompt and not self.continue_final_message
        is_echoed = self.echo and (last.get("role") == "assistant" or not opens_turn)
        return plain_text(last.get("content") or "", "messages", lambda *_: "") if is_echoed else ""

    def _check_images_sent(self, request: Request, max_len: int) -> None:
        size, params = sum(len(image.data) for image in request.images), request.params
        legs, each, field = params.n, "choice", "n"
        if self.use_beam_search:
            legs *= params.max_tokens or max_len - request.prompt_len
            each, field = "token of each beam", self.max_tokens_field
        if size * legs > MAX_IMAGE_BYTES_SENT:
            sent = f"The images' {size} bytes go to a worker for each {each}, {legs} times in all"
            advice = f"lower {field}, or send smaller files"
            raise InvalidRequest(f"{sent}, which is over {MAX_IMAGE_BYTES_SENT >> 20} MiB; {advice}.", field)


def new_attachments(model: ServedModel) -> Attachments | None:
    return Attachments(model.images) if model.images else None


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, requests: list[Request]) -> None:
        super().__init__(body, model, requests)
        self._echo = body.echoed_text()

    def whole(self, generation: Generation) -> Json:
        return super().whole(generation) | self._about_prompt(0, generation.answers[0])

    def choice(self, index: int, answer: Answer) -> Json:
        text, reasoning = self._echo + _joined(answer, Kind.TEXT), _joined(answer, Kind.REASONING)
        calls = [_call(part, part.text) for part in answer.parts if part.kind is Kind.CALL]
        message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        extras = (_reasoning(reasoning) if reasoning else {}) | ({"tool_calls": calls} if calls else {})
        choice = {"index": index, "message": message | extras, "token_ids": None}
        return choice | self._about_tokens(answer, range(len(answer.token_ids)), is_last=True)

    def events(self, index: int, answer: Answer, delta: Delta) -> bytes:
        events = super().events(index, answer, delta)
        # Sent with the first token, not sooner, so that a client that times its first chunk measures something.
        return events if delta.tokens.start else self._opening(index) + events

    def chunks(self, index: int, answer: Answer, delta: Delta) -> list[Json]:
        chunks = [_chunk(index, _change(piece)) for piece in delta.pieces]
        if delta.finish or answer.logprobs or self._returns_ids:
            chunks = chunks or [_chunk(index, {})]
            chunks[-1] |= self._about_tokens(answer, delta.tokens, is_last=bool(delta.finish))
        return chunks

    def _opening(self, index: int) -> bytes:
        before, after = self._before, self._ending(index, 0)
        ids = b'],"prompt_token_ids":' + encode_json(self.requests[0].token_ids) if self._returns_ids else b"]"
        opening = before + encode_json(_chunk(index, {"role": "assistant", "content": ""})) + ids + after[1:]
        return opening + (before + encode_json(_chunk(index, {"content": self._echo})) + after if self._echo else b"")

    def _about_tokens(self, answer: Answer, tokens: range, *, is_last: bool) -> Json:
        logprobs = {"content": self._tokens.chat_entries(answer, tokens), "refusal": None} if answer.logprobs else None
        ids = {"token_ids": answer.token_ids[tokens.start : tokens.stop]} if self._returns_ids else {}
        ending = {"finish_reason": _reason(answer), "stop_reason": answer.stop_reason} if is_last else {}
        return {"logprobs": logprobs} | ending | ids


def _chunk(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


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
