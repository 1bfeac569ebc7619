"""Qwen3-Coder's format: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

A string stands bare, so only the tool's schema tells 12 from "12".
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from baton.core.errors import InvalidRequest
from baton.text.grammar import GrammarWriter, literal
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner
from baton.text.tools.interface import CallFormat, Tool

_AFTER_NAME = re.compile(r"[<>\n]")
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
# A model sometimes forgets to end a value.
_NEXT_THINGS = ("\n<parameter=", "\n</function>\n</tool_call>")
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_ENFORCED_KEYWORDS = _NOTES | _DEFINITIONS | {"type", "properties", "required", "additionalProperties"}
_LONGEST_PYTHON_VALUE, _MOST_OPTIONS = 10_000, 8
_TYPE_NAMES = {bool: ["boolean"], int: ["integer", "number"], float: ["integer", "number"], str: ["string"]}
_TYPE_NAMES |= {list: ["array"], dict: ["object"], type(None): ["null"]}


class QwenXml(CallFormat):
    opener, closer = tags = ("<tool_call>", "</tool_call>")
    inner_opener = after_opener = "<function="

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Tool]) -> Reading[None]:
        if not (name := (yield from _read_name(text, "<function="))):
            return
        message.begin_call(name)
        text.taken = None
        tool, before = tools.get(name, Tool(name, {})), "{"
        while key := (yield from _read_name(text, "<parameter=")):
            message.add_arguments(f"{before}{literal(key)}: ")
            if not (yield from _read_value(text, message, _Value(_properties(tool).get(key), tool))):
                return
            before = ", "
        message.add_arguments("{}" if before == "{" else "}")
        yield from text.accept("</function>")
        yield from text.accept(self.closer)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        function = writer.rule(" | ".join(_function_grammar(writer, tool) for tool in tools))
        call = writer.rule(f'"\\n" {function} "</function>\\n" {writer.tag(self.closer)}')
        return f'{call} ("\\n" {writer.tag(self.opener)} {call})*' if parallel else call


def _read_name(text: Scanner, tag: str) -> Reading[str]:
    name: list[str] = []
    if (yield from text.accept(tag)) and (yield from text.up_to(_AFTER_NAME, name.append)) == ">":
        text.take(1)
        return "".join(name)
    return ""


class _Value:
    """How one parameter is written. A string stands bare, unless only JSON's grammar can hold it to a strict schema."""

    def __init__(self, schema: Any, tool: Tool) -> None:
        self.options = _options(schema, tool.parameters)
        strings = [option for option in self.options if option.get("type") != "null"]
        self.is_nullable, self.is_strict = len(strings) < len(self.options), tool.strict
        self.is_bare = bool(strings) and all(self._is_plain_string(option) for option in strings)
        has_lists = self.is_bare and all("enum" in option for option in strings)
        self.choices: list[str] = [choice for option in strings for choice in option["enum"]] if has_lists else []

    def as_json(self, spelled: str) -> str:
        types = [option.get("type") for option in self.options]
        if self.is_bare:
            return "null" if spelled in ("null", "None") and spelled not in self.choices else literal(spelled)
        # The template prints past values as Python does, and the model copies that.
        for parse in (from_json, lambda text: ast.literal_eval(text[:_LONGEST_PYTHON_VALUE].strip())):
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                value = parse(spelled)
                if "string" not in types or any(name in types for name in _TYPE_NAMES[type(value)]):
                    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        return literal(spelled)

    def _is_plain_string(self, option: Mapping[str, Any]) -> bool:
        choices = option.get("enum", [""])
        is_list = isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)
        is_free = not self.is_strict or option.keys() <= _NOTES | {"type", "enum"}
        return option.get("type") == "string" and bool(is_list) and is_free


def _options(schema: Any, root: Mapping[str, Any], depth: int = 4) -> list[Mapping[str, Any]]:
    """The schemas of which a value must fit one, each with a single type."""
    if not (isinstance(schema, Mapping) and depth):
        return [{}]
    match [key for key in schema if key not in _NOTES], schema.get("type"):
        case ["$ref"], _:
            _, section, name = [*str(schema["$ref"]).split("/", 2), "", ""][:3]
            named = root[section].get(name) if isinstance(root.get(section), Mapping) else None
            return _options(named, root, depth - 1)
        case ["anyOf"], _ if isinstance(schema["anyOf"], list):
            return [option for each in schema["anyOf"][:_MOST_OPTIONS] for option in _options(each, root, depth - 1)]
        case _, list(types) if "enum" not in schema:
            return [{**schema, "type": each} for each in types[:_MOST_OPTIONS]]
    return [schema]


def _read_value(text: Scanner, message: Message, value: _Value) -> Reading[bool]:
    if (yield from text.peek()) == "\n":
        text.take(1)
    ends = _VALUE_ENDS if value.is_strict else _VALUE_ENDS + _NEXT_THINGS
    if value.is_bare and not value.is_nullable:  # streamed, since it may be a whole file
        message.add_arguments('"')
        end = yield from text.until(ends, lambda piece: message.add_arguments(literal(piece)[1:-1]))
        message.add_arguments('"' if end else "")
    else:
        pieces: list[str] = []
        end = yield from text.until(ends, pieces.append)
        message.add_arguments(value.as_json("".join(pieces)) if end else "")
    if end in _NEXT_THINGS:
        text.ahead = end + text.ahead
    return bool(end)


def _properties(tool: Tool) -> Mapping[str, Any]:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _function_grammar(writer: GrammarWriter, tool: Tool) -> str:
    properties, required = _properties(tool), tool.parameters.get("required")
    required = required if isinstance(required, list) else []
    unfit = [*(tool.parameters.keys() - _ENFORCED_KEYWORDS), *filter(_AFTER_NAME.search, properties)]
    unfit += [name for name in required if not (isinstance(name, str) and name in properties)]
    # Each value has a grammar of its own, in which this would mean the value.
    is_recursive = '"$ref": "#"' in json.dumps(tool.parameters) or '"$ref": "#/properties' in json.dumps(
        tool.parameters
    )
    unfit += ["$ref"] * is_recursive
    if tool.strict and unfit:
        raise InvalidRequest(f"{tool.field} cannot be enforced in XML calls, for its {unfit[0]!r:.80}.", tool.field)
    definitions = {key: tool.parameters[key] for key in _DEFINITIONS & tool.parameters.keys()}
    parts = [literal(f"<function={tool.name}>\n")]
    for key, schema in properties.items():
        if not (written := _Value(schema, tool)).is_bare:
            whole = definitions | dict(schema) if isinstance(schema, Mapping) else schema
            value = (
                f'{writer.schema(True if is_recursive else whole, tool.field, strict=tool.strict)} "\\n</parameter>"'
            )
        elif written.choices:
            choices = written.choices + ["null"] * written.is_nullable
            value = f"({' | '.join(literal(choice + _VALUE_ENDS[0]) for choice in choices)})"
        else:
            value = writer.text_until("</parameter>")
        head = literal(f"<parameter={key}>\n")
        parts.append(f'({head} {value} "\\n"){"" if key in required else "?"}')
    return " ".join(parts)
