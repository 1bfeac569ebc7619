"""The shared parser for formats that put a call's name and arguments between tags. Each is described by its form."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from baton.text.grammar import GrammarWriter, literal
from baton.text.history import Turns, calls_of
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner, words
from baton.text.tools.interface import Call, CallFormat, Tool, to_json
from baton.text.tools.json_calls import json_arguments
from baton.text.tools.tagged_parameters import Named, TaggedParameters


class TaggedCalls(CallFormat):
    """The grammar holds a model to the form exactly. The reader takes any whitespace between its tags."""

    def __init__(
        self,
        opener: str,
        form: str,
        closer: str,
        parameters: TaggedParameters | None = None,
        *,
        between: str = "",
        is_section: bool = True,
        lead: str = "",
    ) -> None:
        """`form` is one call, with `{name}` and `{arguments}`. Those are JSON, unless they are `parameters`.

        In a section, one opener and one closer enclose all calls. Otherwise each call has its own.
        """
        before, after, self._tail = re.split(r"\{name\}|\{arguments\}", form)
        self.opener, self.closer, self.lead = opener, closer, lead
        self.tags = (opener, before, after, self._tail, closer, *(parameters.tags if parameters else ()))
        self._name, self._parameters, self._is_section = Named(before, after), parameters, is_section
        self._between = between if is_section else closer + between + opener
        self._end_of_call, self._end = words(self._tail), words(closer)
        self.after_opener = self._name.first_word or None
        self.inner_opener = None if is_section else self.after_opener

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        while name := (yield from self._read_name(text, tools)):
            message.begin_call(name)
            text.taken = None
            if self._parameters:
                if not (yield from self._parameters.read(text, message, tools.get(name))):
                    return
            elif (yield from text.comes("{")):
                yield from text.json_value(message.add_arguments)
            elif (yield from text.comes(self._end_of_call[0])):
                message.add_arguments("{}")
            yield from text.accept_all(self._end_of_call)
            if not (self._is_section and (yield from text.comes(self._name.first_word))):
                yield from text.accept_all(self._end)
                return
            text.taken = text.taken or []

    def outline(self, tool: Tool) -> Any:
        return self._parameters and self._parameters.outline(tool)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        if self._parameters:
            arguments = self._parameters.grammar(writer, list(tools))
        else:
            arguments = [json_arguments(writer, tool) for tool in tools]
        each = (f"{self._head(writer, tool.name)} {own}" for tool, own in zip(tools, arguments, strict=True))
        call = writer.rule(f"{writer.rule(' | '.join(each))} {writer.tag(self._tail)}")
        closer = writer.tag(self.closer)
        if not parallel:
            return f"{call} {closer}"
        if self._is_section:
            return f"{call} ({writer.tag(self._between)} {call})* {closer}"
        return f"{call} {closer} ({writer.tag(self._between.removeprefix(self.closer))} {call} {closer})*"

    def write(self, calls: Sequence[Call]) -> str:
        spell = self._parameters.write if self._parameters else to_json
        each = (self._name.write(call["name"]) + spell(call["arguments"]) + self._tail for call in calls)
        return self.opener + self._between.join(each) + self.closer

    def _head(self, writer: GrammarWriter, name: str) -> str:
        return writer.tag(self._name.before, name, self._name.after)

    def _read_name(self, text: Scanner, tools: Mapping[str, Any]) -> Reading[str]:
        name = (yield from self._name.read(text)).strip()
        if self._name.first_word or not self._parameters:
            return name
        # With no markup of its own, it could be a word of prose.
        is_call = (yield from text.comes(self._parameters.first_word)) and len(name.split()) == 1
        return name if is_call or (name in tools and (yield from text.comes(self.closer))) else ""


class NumberedCalls(TaggedCalls):
    """Kimi writes an id in place of the name: `functions.NAME:N`, where N counts the calls of the whole chat."""

    def write(self, calls: Sequence[Call]) -> str:
        return super().write([{**call, "name": _call_id(call["name"], number)} for number, call in enumerate(calls)])

    def render(self, turns: Turns, template: Callable[[Turns], str]) -> str:
        """The template prints past ids as they are. After any other kind, the model would leave out the name."""
        numbers, numbered = count(), []
        waiting: list[tuple[str, str]] = []
        for turn in turns:
            if calls := calls_of(turn):
                own = [call | {"id": _call_id(call["function"]["name"], next(numbers))} for call in calls]
                waiting = [(given["id"], call["id"]) for given, call in zip(calls, own, strict=True)]
                turn = turn | {"tool_calls": own}
            elif turn["role"] == "tool" and waiting:
                place = next((place for place, ids in enumerate(waiting) if ids[0] == turn.get("tool_call_id")), 0)
                turn = turn | {"tool_call_id": waiting.pop(place)[1]}
            numbered.append(turn)
        return template(numbered)

    def _head(self, writer: GrammarWriter, name: str) -> str:
        return writer.enclosed(self._name.before, f"{literal(_call_id(name, ''))} /[0-9]{{1,5}}/", self._name.after)

    def _read_name(self, text: Scanner, tools: Mapping[str, Any]) -> Reading[str]:
        call_id = yield from super()._read_name(text, tools)
        return re.sub(r":[0-9]+$", "", call_id.removeprefix("functions."))


def _call_id(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"
