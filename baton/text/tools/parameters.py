"""A tool's schema as a flat list of parameters, for the formats that write them one by one."""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from baton.text.grammar import GrammarWriter, literal
from baton.text.schemas.formats import ANY_STRING
from baton.text.schemas.references import below, resolve
from baton.text.schemas.schema import Node, Schema, unenforceable
from baton.text.tools.interface import Tool

_NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}
_OF_A_PLAIN_LIST = {"type", "properties", "required", "additionalProperties"}
_LONGEST_PYTHON_VALUE, _MOST_OPTIONS, _MOST_LISTS = 10_000, 8, 64
_TYPE_NAMES = {bool: ["boolean"], int: ["integer", "number"], float: ["integer", "number"], str: ["string"]}
_TYPE_NAMES |= {list: ["array"], dict: ["object"], type(None): ["null"]}


def as_json(spelled: str, fits: Callable[[Any], bool] = lambda _: True) -> str:
    """A value in JSON or as Python prints it, which a model copies from its template. Anything else is a string."""
    for parse in (from_json, lambda text: ast.literal_eval(text[:_LONGEST_PYTHON_VALUE].strip())):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            if fits(value := parse(spelled)):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return literal(spelled)


class Value:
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
        return as_json(spelled, self._fits)

    def _fits(self, value: Any) -> bool:
        return "string" not in self._types or bool(self._types & {None, *_TYPE_NAMES[type(value)]})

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


class Parameters:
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


class Signature:
    """The parameters that a grammar offers, from a schema that has been read."""

    def __init__(self, writer: GrammarWriter, tool: Tool, key_ends: str) -> None:
        """`key_ends` are the characters that the format cannot have in a key."""
        self.schema = writer.read(tool.schema, tool.field, strict=tool.strict)
        self._parameters = parameters = Parameters(self.schema.root, self.schema.definitions)
        names = parameters.names()
        if tool.strict:
            _check_is_plain(self.schema, [name for name in names if set(name) & set(key_ends)])
        self.is_required = {
            name: name in parameters.required
            for name in names
            if name in parameters.required or any(each is not False for each in parameters.schemas(name))
        }
        taken = f" & ~({' | '.join(map(literal, names))})" if names else ""
        any_key = "/[^" + "".join(f"\\x{ord(end):02x}" for end in key_ends) + "]+/"
        self.other_keys = f"({any_key}{taken})" if parameters.takes_others() else ""
        """A terminal, if it takes parameters that it does not list."""

    def node(self, name: str | None) -> Node:
        fitting = self._parameters.schemas(name)
        return fitting[0] if len(fitting) == 1 and isinstance(fitting[0], Node) else Node("#", {"anyOf": fitting})


def _check_is_plain(schema: Schema, unfit_names: list[str]) -> None:
    node = schema.root
    if node.keys() <= {"type", "$ref"} and isinstance(target := schema.definitions.get(node.get("$ref", "")), Node):
        node = target
    unfit = [below(node.path, keyword) for keyword in node if keyword not in _OF_A_PLAIN_LIST]
    unfit += [below(f"{node.path}/properties", name) for name in unfit_names]
    if unfit:
        cause = f"at {unfit[0]:.200}, this model's calls take only a plain list of properties"
        raise unenforceable(schema.field, cause)
