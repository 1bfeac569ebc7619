"""The formats in which a call is a JSON object with its name: Hermes, Nemotron, Llama 3 and Mistral."""

import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import xxhash
from pydantic_core import from_json

from baton.text.grammar import GrammarWriter, literal
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner
from baton.text.tools.interface import Call, CallFormat, Tool, to_json

_AFTER_NAME = re.compile(r"[\[{\s]")


class Hermes(CallFormat):
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>`, which Qwen2.5 and Qwen3 write too."""

    def __init__(self, tag: str = "tool_call", *, as_list: bool = False) -> None:
        """A list inside one tag, as SmolLM2 writes it, is always read. With `as_list` a model is held to that form."""
        self.opener, self.closer = self.tags = f"<{tag}>", f"</{tag}>"
        self.as_list = as_list

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        yield from _read_calls(text, message)
        yield from text.accept(self.closer)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        call, closer = _call_grammar(writer, tools, "arguments"), writer.tag(self.closer)
        if self.as_list:
            more = f'("," (" " | "\\n") {call})*' if parallel else ""
            return f'"[" "\\n"? {call} {more} "\\n"? "]" {closer}'
        call = writer.rule(f'"\\n" {call} "\\n" {closer}')
        return f'{call} ("\\n" {writer.tag(self.opener)} {call})*' if parallel else call

    def write(self, calls: Sequence[Call]) -> str:
        if self.as_list:
            return f"{self.opener}{to_json(calls)}{self.closer}"
        return "\n".join(f"{self.opener}\n{to_json(call)}\n{self.closer}" for call in calls)


class Llama3(CallFormat):
    """`{"name": …, "parameters": {…}}`. With no tag around it, it is a call only if it names a tool."""

    opener, tags, bare_start = "<|python_tag|>", ("<|python_tag|>",), "{"

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        yield from _read_calls(text, message, tools)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        return _call_grammar(writer, tools, "parameters")  # its template refuses a past turn with two calls

    def write(self, calls: Sequence[Call]) -> str:
        objects = (to_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls)
        return self.opener + "; ".join(objects)


class Mistral(CallFormat):
    """`[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`, or in newer models `[TOOL_CALLS]name[ARGS]{…}`."""

    opener, tags = "[TOOL_CALLS]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, *, names_first: bool) -> None:
        self.names_first = names_first

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        if (yield from text.comes("[")):
            yield from _read_calls(text, message)
            return
        name: list[str] = []
        yield from text.up_to(_AFTER_NAME, name.append)
        if (yield from text.accept("[CALL_ID]")):
            yield from text.up_to(_AFTER_NAME, len)
        yield from text.accept("[ARGS]")
        if any(name) and (yield from text.comes("{")):
            _begin(text, message, "".join(name))
            yield from text.json_value(message.add_arguments)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        if self.names_first:
            each = (f"{literal(tool.name)} {writer.tag('[ARGS]')} {json_arguments(writer, tool)}" for tool in tools)
            call = writer.rule(" | ".join(each))
            return f"{call} ({writer.tag(self.opener)} {call})*" if parallel else call
        call = _call_grammar(writer, tools, "arguments")
        more = f'(", " {call})*' if parallel else ""
        return f'("[" | " [") {call} {more} "]"'

    def write(self, calls: Sequence[Call]) -> str:
        if self.names_first:
            return "".join(f"{self.opener}{call['name']}[ARGS]{to_json(call['arguments'])}" for call in calls)
        return self.opener + to_json(calls)

    def call_id(self, given: str) -> str:
        return given if re.fullmatch("[A-Za-z0-9]{9}", given) else xxhash.xxh3_64_hexdigest(given.encode())[:9]


def _call_grammar(writer: GrammarWriter, tools: Sequence[Tool], key: str) -> str:
    heads = (literal(f'{{"name": {literal(tool.name)}, "{key}": ') for tool in tools)
    calls = (f'{head} {json_arguments(writer, tool)} "}}"' for head, tool in zip(heads, tools, strict=True))
    return writer.rule(" | ".join(calls))


def json_arguments(writer: GrammarWriter, tool: Tool) -> str:
    return writer.schema(tool.schema, tool.field, strict=tool.strict, otherwise={"type": "object"})


def _read_calls(text: Scanner, message: Message, only: Container[str] | None = None) -> Reading[None]:
    """One call, or several, in brackets or not."""
    is_list = yield from text.accept("[")
    if is_list and (yield from text.comes("]")):  # how some models say that they need no tool
        text.taken = None
    while (yield from _read_call(text, message, only)):
        if not (yield from text.accept(",")):
            yield from text.accept(";")
        if not (yield from text.comes("{")):
            break
        text.taken = []
    if is_list:
        yield from text.accept("]")


def _read_call(text: Scanner, message: Message, only: Container[str] | None = None) -> Reading[bool]:
    """An object with a name and arguments, in either order. Arguments that follow the name are streamed."""
    name, arguments, begun = None, None, False
    more = yield from text.accept("{")
    while more and (yield from text.comes('"')):
        key = _parse((yield from _spelling(text)))
        if not (yield from text.accept(":")):
            return False
        is_arguments = key in ("arguments", "parameters") and not begun
        if is_arguments and name and (yield from text.comes("{")):
            begun = _begin(text, message, name)
            if not (yield from text.json_value(message.add_arguments)):
                return False
        else:
            value = _parse(spelled := (yield from _spelling(text)))
            if is_arguments:  # some models quote them
                arguments = spelled if isinstance(value, dict) else value if isinstance(value, str) else "{}"
            elif key == "name" and not begun:
                if not (isinstance(value, str) and (only is None or value in only)):
                    return False
                name = value
        more = yield from text.accept(",")
    closed: bool = yield from text.accept("}")
    if closed and name and not begun and (arguments is not None or only is None):
        begun = _begin(text, message, name)
        message.add_arguments(arguments or "{}")
    return closed and begun


def _begin(text: Scanner, message: Message, name: str) -> bool:
    message.begin_call(name)
    text.taken = None  # what has been read is a call, and will not be needed as text
    return True


def _spelling(text: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from text.json_value(pieces.append)
    return "".join(pieces)


def _parse(spelled: str) -> Any:
    with suppress(ValueError):
        return from_json(spelled)
    return None
