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

from baton.text.grammar import GrammarWriter, literal
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner
from baton.text.schemas.formats import ANY_STRING
from baton.text.schemas.references import below, resolve
from baton.text.schemas.schema import Node, Schema, unenforceable
from baton.text.tools.bare_strings import BareStrings
from baton.text.tools.interface import CallFormat, Tool

_AFTER_NAME = re.compile(r"[<>\n]")
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
# A model sometimes forgets to end a value.
_NEXT_THINGS = ("\n<parameter=", "\n</function>\n</tool_call>")
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}
_OF_A_PLAIN_LIST = {"type", "properties", "required", "additionalProperties"}
_LONGEST_PYTHON_VALUE, _MOST_OPTIONS, _MOST_LISTS = 10_000, 8, 64
_TYPE_NAMES = {bool: ["boolean"], int: ["integer", "number"], float: ["integer", "number"], str: ["string"]}
_TYPE_NAMES |= {list: ["array"], dict: ["object"], type(None): ["null"]}


class QwenXml(CallFormat):
    opener, closer = tags = ("<tool_call>", "</tool_call>")
    inner_opener = after_opener = "<function="

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        if not (name := (yield from _read_name(text, "<function="))):
            return
        message.begin_call(name)
        text.taken = None
        values, before = tools.get(name) or self.outline(Tool(name, {})), "{"
        while key := (yield from _read_name(text, "<parameter=")):
            message.add_arguments(f"{before}{literal(key)}: ")
            if not (yield from _read_value(text, message, values.get(key, values[None]))):
                return
            before = ", "
        message.add_arguments("{}" if before == "{" else "}")
        yield from text.accept("</function>")
        yield from text.accept(self.closer)

    def outline(self, tool: Tool) -> "dict[str | None, _Value]":
        parameters = _Parameters(tool.parameters)
        names = {name: None for properties in parameters.properties for name in properties}
        return {name: _Value(parameters.schemas(name), tool) for name in (None, *names)}

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        strings = BareStrings(writer, _VALUE_ENDS[1])
        function = writer.rule(" | ".join(_function_grammar(writer, strings, tool) for tool in tools))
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

    def __init__(self, schemas: list[Any], tool: Tool) -> None:
        options = [option for schema in schemas[:_MOST_OPTIONS] for option in _options(schema, tool.parameters)]
        strings = [option for option in options if option.get("type") != "null"]
        self.is_nullable, self.is_strict = len(strings) < len(options), tool.strict
        self.is_bare = bool(strings) and all(self._is_plain_string(option) for option in strings)
        self._types = {kind for option in options if isinstance(kind := option.get("type"), str | None)}
        has_lists = self.is_bare and all("enum" in option for option in strings)
        self._nulls = {"null", "None"}.difference(*(option["enum"] for option in strings if has_lists))

    def as_json(self, spelled: str) -> str:
        if self.is_bare:
            return "null" if spelled in self._nulls else literal(spelled)
        # The template prints past values as Python does, and the model copies that.
        for parse in (from_json, lambda text: ast.literal_eval(text[:_LONGEST_PYTHON_VALUE].strip())):
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                value = parse(spelled)
                if "string" not in self._types or self._types & {None, *_TYPE_NAMES[type(value)]}:
                    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        return literal(spelled)

    def _is_plain_string(self, option: Mapping[str, Any]) -> bool:
        choices = option.get("enum", [""])
        is_list = isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)
        said = option.keys() - _NOTES - ({"format"} if option.get("format") in ANY_STRING else set())
        is_free = not self.is_strict or said <= {"type", "enum"}
        return option.get("type") == "string" and bool(is_list) and is_free


def _options(schema: Any, root: Mapping[str, Any], depth: int = 4) -> list[Mapping[str, Any]]:
    """The schemas of which a value must fit one, each with a single type."""
    if not (isinstance(schema, Mapping) and depth):
        return [{}]
    match [key for key in schema if key not in _NOTES], schema.get("type"):
        case ["$ref"], _:
            return _options(resolve(root, str(schema["$ref"])), root, depth - 1)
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


class _Parameters:
    """A call is one flat list, so the lists behind a schema's `$ref`, `allOf`, `anyOf` and `oneOf` are joined."""

    def __init__(self, root: Mapping[str, Any], definitions: Mapping[str, Any] | None = None) -> None:
        """`root` is a client's own schema, or with its `definitions` one that has been read."""
        self.lists: list[Mapping[str, Any]] = []
        self.required: dict[str, None] = {}
        unseen = [(root, True)]
        while unseen and len(self.lists) < _MOST_LISTS:
            schema, is_binding = unseen.pop(0)
            if not isinstance(schema, Mapping) or any(schema is seen for seen in self.lists):
                continue
            self.lists.append(schema)
            if definitions is not None and is_binding:
                self.required |= dict.fromkeys(schema.get("required", ()))
            if isinstance(pointer := schema.get("$ref"), str):
                unseen.append((resolve(root, pointer) if definitions is None else definitions[pointer], is_binding))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(branches := schema.get(keyword), list):
                    unseen += [(branch, is_binding and keyword == "allOf") for branch in branches[:_MOST_LISTS]]
        self.properties = [each["properties"] for each in self.lists if isinstance(each.get("properties"), Mapping)]

    def names(self) -> list[str]:
        listed = (name for each in self.lists for name in (*each.get("properties", ()), *each.get("required", ())))
        return list(dict.fromkeys(listed))

    def schemas(self, name: str | None) -> list[Any]:
        """A value fits one of them. With no name, it is of a parameter that is not listed."""
        if found := [properties[name] for properties in self.properties if name in properties]:
            return found
        if any("patternProperties" in each for each in self.lists):
            return [True]
        return [each["additionalProperties"] for each in self.lists if "additionalProperties" in each] or [True]

    def takes_others(self) -> bool:
        """Where some are listed, no function would take others unless it says so."""
        is_said = any(each.keys() & {"additionalProperties", "patternProperties"} for each in self.lists)
        return any(schema is not False for schema in self.schemas(None)) and (is_said or not self.names())


def _function_grammar(writer: GrammarWriter, strings: BareStrings, tool: Tool) -> str:
    schema = writer.read(tool.schema, tool.field, strict=tool.strict)
    parameters, as_given = _Parameters(schema.root, schema.definitions), _Parameters(tool.parameters)
    if tool.strict:
        _check_is_plain(schema, parameters)

    def value(name: str | None) -> str:
        fitting = parameters.schemas(name)
        node = fitting[0] if len(fitting) == 1 and isinstance(fitting[0], Node) else Node("#", {"anyOf": fitting})
        # The reader goes by the schema as it was given, since a call that has no grammar has no other.
        if not (written := _Value(as_given.schemas(name), tool)).is_bare:
            return f'{writer.json(schema, node)} "\\n</parameter>\\n"'
        text = strings.fitting(schema, node)
        if not text and tool.strict:
            raise unenforceable(tool.field, f"at {node.path:.200}, no value fits")
        if text in (strings.any, ""):
            return f'{writer.text_until(_VALUE_ENDS[1])} "\\n"'
        text = f'({text} | "null")' if written.is_nullable else text
        return f'{writer.terminal(f"{text} {literal(_VALUE_ENDS[0])}")} "\\n"'

    names, parts = parameters.names(), [literal(f"<function={tool.name}>\n")]
    for name in names:
        if name in parameters.required or any(each is not False for each in parameters.schemas(name)):
            head = literal(f"<parameter={name}>\n")
            parts.append(f"({head} {value(name)}){'' if name in parameters.required else '?'}")
    if parameters.takes_others():
        taken = f" & ~({' | '.join(map(literal, names))})" if names else ""
        head = writer.terminal(f'"<parameter=" (/[^<>\\n]+/{taken}) ">\\n"')
        parts.append(f"({head} {value(None)})*")
    return " ".join(parts)


def _check_is_plain(schema: Schema, parameters: _Parameters) -> None:
    node = schema.root
    if node.keys() <= {"type", "$ref"} and isinstance(target := schema.definitions.get(node.get("$ref", "")), Node):
        node = target
    unfit = [below(node.path, keyword) for keyword in node if keyword not in _OF_A_PLAIN_LIST]
    unfit += [below(f"{node.path}/properties", name) for name in filter(_AFTER_NAME.search, parameters.names())]
    if unfit:
        raise unenforceable(schema.field, f"at {unfit[0]:.200}, XML calls take only a plain list of properties")
