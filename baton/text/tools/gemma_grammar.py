"""A tool's JSON schema as a grammar in Gemma 4's notation.

llguidance enforces schemas only on JSON. So objects, arrays and strings are spelled out here, and it is given what is
spelled alike in both, such as numbers, and whatever else a schema asks for, which is then written as JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from baton.text.grammar import GrammarWriter, literal
from baton.text.schemas.keywords import APPLICATORS, BOUNDS, types_of
from baton.text.schemas.schema import Node, unenforceable
from baton.text.tools.bare_strings import BareStrings
from baton.text.tools.interface import Tool

QUOTE = '<|"|>'
JSON_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_BARE_KEY = r'[^\s:,{}<"\x00-\x1f\x7f]+'
_SCALARS = {"number": f"/{JSON_NUMBER}/", "integer": "/-?(0|[1-9][0-9]*)/", "boolean": "/true|false/", "null": '"null"'}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {"object": (dict,), "array": (list,), "string": (str,)}
_PYTHON_TYPES |= {"number": (int, float), "integer": (int,), "boolean": (bool,), "null": (type(None),)}
_ONLY_IN_JSON = {"prefixItems", "patternProperties", "minProperties", "maxProperties", "oneOf"}


class ArgumentsGrammar:
    """Each method returns a Lark expression."""

    def __init__(self, writer: GrammarWriter) -> None:
        self._writer, self._strings = writer, BareStrings(writer, QUOTE)
        self._string = self._quoted(self._strings.any)
        self._any = writer.rule("")
        self._any_object = self._object({})
        writer.define(self._any, " | ".join([self._any_object, self._array({}), self._string, *_SCALARS.values()]))

    def of(self, tool: Tool) -> str:
        self._schema = self._writer.read(tool.schema, tool.field, strict=tool.strict)
        self._references: dict[str, str] = {}
        self._unwritten: list[str] = []
        root = self._schema.root
        if root.keys() & APPLICATORS and root.keys() <= {*APPLICATORS, "type"}:
            # `only` holds each branch to this type.
            root = Node(root.path, {key: value for key, value in root.items() if key != "type"})
        start = self._value(root, only="object")
        while self._unwritten:
            pointer = self._unwritten.pop()
            self._writer.define(self._references[pointer], self._value(self._schema.definitions[pointer]))
        return start

    def _value(self, node: Node | bool, only: str | None = None) -> str:
        anything = self._any_object if only else self._any
        if isinstance(node, bool):
            return anything if node else self._impossible("one of its parts", anything)
        if not node:
            return anything
        if not self._is_exact(node):
            return self._json(node, only)
        if "$ref" in node:
            if not only:
                return self._reference(node["$ref"])
            target = self._schema.definitions[node["$ref"]]
            is_plain = isinstance(target, bool) or not target.keys() & APPLICATORS
            return self._value(target, only) if is_plain else self._json(node, only)
        if node.keys() & APPLICATORS:
            branches = node["anyOf" if "anyOf" in node else "allOf"]
            options = [self._value(branch, only) for branch in branches if branch is not False]
        else:
            kinds = ["object"] if "properties" in node and "type" not in node else types_of(node)
            options = [self._typed(kind, node) for kind in kinds if only in (None, kind)]
        if not any(options):
            return self._impossible(node.path, anything)
        return self._writer.rule(" | ".join(filter(None, options)))

    def _is_exact(self, node: Node) -> bool:
        """Whether all that is written for it here is sure to fit it."""
        keys = node.keys()
        if keys & _ONLY_IN_JSON or (self._schema.strict and keys & {"pattern", "format"}):
            return False
        if keys & APPLICATORS:
            return len(keys) == 1 and len(node.get("allOf", [True])) == 1
        if (listed := _listed(node)) is None:
            return True
        return len(keys - {"type"}) == 1 and not any(isinstance(value, dict | list) for value in listed)

    def _impossible(self, place: str, instead: str) -> str:
        if self._schema.strict:
            raise unenforceable(self._schema.field, f"at {place:.200}, no value fits")
        return instead

    def _typed(self, kind: str, node: Node) -> str:
        """Empty if no value of that type fits."""
        if (listed := _listed(node)) is not None:
            values = [value for value in listed if type(value) in _PYTHON_TYPES[kind]]
            return " | ".join(filter(None, self._choices(values)))
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return self._array(node)
        if kind == "string":
            text = self._strings.fitting(self._schema, node)
            return self._string if text == self._strings.any else text and self._quoted(text)
        if kind in ("number", "integer") and (bounds := {key: node[key] for key in BOUNDS if key in node}):
            return self._json(Node(node.path, bounds), kind)
        return _SCALARS[kind]

    def _choices(self, values: list[Any]) -> tuple[str, str]:
        """Terminals, since a rule with thousands of alternatives is too much for the parser."""
        plain = [literal(value) for value in values if _can_be_quoted(value)]
        others = [literal(json.dumps(value, ensure_ascii=False)) for value in values if not _can_be_quoted(value)]
        return (
            self._quoted(" | ".join(plain)) if plain else "",
            self._writer.terminal(" | ".join(others)) if others else "",
        )

    def _array(self, schema: Mapping[str, Any]) -> str:
        least = schema.get("minItems", 0)
        most = 0 if schema.get("items") is False else schema.get("maxItems")
        if most is not None and most < max(least, 1):
            return "" if least else '"[" "]"'
        item = self._value(schema["items"]) if "items" in schema else self._any
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Mapping[str, Any]) -> str:
        listed, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        # Where some keys are listed, no function would take others unless it says so.
        other = schema.get("additionalProperties", not listed)
        properties = dict.fromkeys(required, schema.get("additionalProperties", True)) | dict(listed)
        # The template sorts keys, so the model does. In any other order it would skip optional ones for good.
        names = [
            name for name in sorted(properties, key=str.lower) if properties[name] is not False or name in required
        ]
        members = [(f"{self._key(name)} {self._value(properties[name])}", name in required) for name in names]
        if other is not False:
            taken = f" & ~({' | '.join(map(literal, properties))})" if properties else ""
            key = self._writer.terminal(f'(/{_BARE_KEY}/{taken}) ":"')
            member = f"{key} {self._any if other is True else self._value(other)}"
            members.append((f'{member} ("," {member})*', False))
        return f'"{{" {self._writer.some_of(members, ",")} "}}"'

    def _key(self, name: str) -> str:
        if name == name.strip() and re.fullmatch(_BARE_KEY, name.replace(" ", "")):
            return literal(f"{name}:")
        return f'({" | ".join(filter(None, self._choices([name])))}) ":"'

    def _quoted(self, terminal: str) -> str:
        return self._writer.enclosed(QUOTE, f"({terminal})", QUOTE)

    def _reference(self, pointer: str) -> str:
        if pointer not in self._references:
            self._references[pointer] = self._writer.rule("")
            self._unwritten.append(pointer)
        return self._references[pointer]

    def _json(self, node: Node, only: str | None) -> str:
        return self._writer.json(self._schema, Node(node.path, {"type": only} | node) if only else node)


def _listed(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _can_be_quoted(value: Any) -> bool:
    return isinstance(value, str) and QUOTE not in value
