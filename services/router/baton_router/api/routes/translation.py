"""What /v1/responses and /v1/messages share: each is a chat on the way in, and a run of typed parts on the way out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from pydantic import Field

from baton.core.errors import InvalidRequest
from baton.core.request import Request
from baton.text.answer import Answer, Delta
from baton.text.history import Attach
from baton.text.message import Part
from baton_router.api.parsing.bodies import Json, unsupported
from baton_router.api.plan import Plan, PlannedBody, StreamWriter, encode_json
from baton_router.api.routes.chat import ChatBody, new_attachments
from baton_router.model import ServedModel


class TranslatedBody(PlannedBody, ABC):
    own_names: ClassVar[Mapping[str, str]]
    """For the fields of a chat that an error may name."""
    cuts_max_tokens: ClassVar[bool] = False
    """To the room that the prompt leaves, where it would otherwise be refused."""

    chat_template_kwargs: Json = Field(default_factory=dict)

    @abstractmethod
    def chat_fields(self, attach: Attach | None) -> Json: ...

    @abstractmethod
    def chat_tools(self) -> dict[str, Json]:
        """By their fields in this body."""

    @abstractmethod
    def writer(self, model: ServedModel, request: Request) -> StreamWriter: ...

    def fitted(self, chat: ChatBody, model: ServedModel, max_len: int) -> ChatBody:
        """For an API that can shorten a chat that is too long."""
        return chat

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        with self.as_chat(model) as chat:
            chat = self.fitted(chat, model, max_len)
            request, turn = chat.request_and_turn(model, max_len, cut_max_tokens=self.cuts_max_tokens)
        writer = self.writer(model, request)
        return Plan([request], writer, turn, stream=writer if self.stream else None)

    @contextmanager
    def as_chat(self, model: ServedModel) -> Iterator[ChatBody]:
        if self.n not in (None, 1):
            raise unsupported("n")
        shared = {name: getattr(self, name) for name in ("priority", "cache_salt", "chat_template_kwargs")}
        tools, attachments = self.chat_tools(), new_attachments(model)
        fields = self.chat_fields(attachments.attach if attachments else None)
        own = {name: value for name, value in fields.items() if value is not None}
        own["tools"] = list(tools.values())
        try:
            chat = ChatBody.parse((self.model_extra or {}) | self.sampling_fields() | shared | own)
            yield chat.with_attachments(attachments)
        except InvalidRequest as error:
            names = {**self.own_names, **{f"tools[{index}]": field for index, field in enumerate(tools)}}
            if not (error.param and (name := names.get(error.param))):
                raise
            raise InvalidRequest(str(error).replace(error.param, name, 1), name, error.code) from error


def assistant_turn(messages: list[Json]) -> Json:
    """The last message if it is the assistant's, or else a new one. These APIs spread one turn over several items."""
    if not (messages and messages[-1]["role"] == "assistant"):
        messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
    return messages[-1]


def add_call(messages: list[Json], call_id: Any, name: Any, arguments: Any) -> None:
    assistant_turn(messages)["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})


class PartsWriter(ABC):
    """Each part is opened, added to and closed before the next."""

    def __init__(self) -> None:
        self._open: Part | None = None
        self._position = -1

    @abstractmethod
    def start(self, answer: Answer) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, position: int, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, position: int, part: Part, text: str, answer: Answer, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, position: int, part: Part, answer: Answer) -> Iterator[Json]: ...

    def events(self, index: int, answer: Answer, delta: Delta) -> bytes:
        return b"".join(map(self.encode, self._changes(answer, delta)))

    def encode(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_json(event))

    def _changes(self, answer: Answer, delta: Delta) -> Iterator[Json]:
        if not delta.tokens.start:
            yield from self.start(answer)
        for part, text, is_first in delta.pieces:
            if is_first:
                if self._open:
                    yield from self.close(self._position, self._open, answer)
                self._open, self._position = part, self._position + 1
                yield from self.open(self._position, part)
            if text:
                yield from self.add(self._position, part, text, answer, delta)
        if delta.finish and self._open:
            yield from self.close(self._position, self._open, answer)
