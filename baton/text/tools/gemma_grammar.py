"""A tool's JSON schema as a grammar in Gemma 4's notation.

llguidance enforces schemas only on JSON. So objects, arrays and strings are spelled out here, and it is given what is
spelled alike in both, such as numbers, and whatever else a strict schema asks for, which is then written as JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from baton.core.errors import InvalidRequest
from baton.text.grammar import ANY_TEXT, MAX_PROPERTIES, TOO_DEEP, GrammarWriter, literal, unenforceable
from baton.text.schemas import is_too_deep, resolve
from baton.text.tools.interface import Tool

QUOTE = '<|"|>'
JSON_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_BARE_KEY = r'[^\s:,{}<"\x00-\x1f\x7f]+'
_SCALARS = {"number": f"/{JSON_NUMBER}/", "integer": "/-?(0|[1-9][0-9]*)/", "boolean": "/true|false/", "null": '"null"'}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {"object": (dict,), "array": (list,), "string": (str,)}
_PYTHON_TYPES |= {"number": (int, float), "integer": (int,), "boolean": (bool,), "null": (type(None),)}

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems"}
_FORMS: dict[str, Any] = {"type": (str, list), "enum": list, "const": object, "properties": Mapping, "required": list}
_FORMS |= dict.fromkeys(("items", "additionalProperties"), (Mapping, bool)) | dict.fromkeys(_COUNTS, int)
_BRANCHES = {"$ref", "anyOf", "oneOf", "allOf"}
_ONLY_IN_JSON = {"pattern", "format", "prefixItems", "additionalItems", "uniqueItems", "not", "if", "then", "else"}
_ONLY_IN_JSON |= {"contains", "minContains", "maxContains", "patternProperties", "propertyNames", "$dynamicRef"}
_ONLY_IN_JSON |= {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
_ONLY_IN_JSON |= {"unevaluatedItems", "unevaluatedProperties"}
_KEYWORDS = _BOUNDS | _FORMS.keys() | _BRANCHES | _ONLY_IN_JSON
_MOST_COUNTED = 2**20


class ArgumentsGrammar:
    """Each method returns a Lark expression."""

    def __init__(self, writer: GrammarWriter) -> None:
        self._writer = writer
        self._unquoted = writer.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {literal(QUOTE)} {ANY_TEXT})")
        self._string = self._quoted(self._unquoted)
        self._any = writer.rule("")
        self._any_object = self._object({})
        writer.define(self._any, " | ".join([self._any_object, self._array({}), self._string, *_SCALARS.values()]))

    def of(self, tool: Tool) -> str:
        self._tool, self._root = tool, tool.schema
        self._references: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []
        if is_too_deep(schema := self._root):
            if tool.strict:
                raise unenforceable(tool.field, TOO_DEEP)
            return self._any_object
        if schema.keys() & _BRANCHES and schema.keys() & _KEYWORDS <= _BRANCHES | {"type"}:
            # `only` holds each branch to this type.
            schema = {key: value for key, value in schema.items() if key != "type"}
        start = self._value(schema, only="object")
        while self._unwritten:
            name, target = self._unwritten.pop()
            self._writer.define(name, self._value(target))
        return start

    def _value(self, schema: Any, only: str | None = None) -> str:
        anything = self._any_object if only else self._any
        if not isinstance(schema, Mapping):
            return self._json(schema) if self._tool.strict and schema is not True else anything
        known = {key: value for key, value in schema.items() if key in _KEYWORDS and _is_well_formed(key, value)}
        if self._tool.strict and not _is_exact(schema, known):
            return self._json({"type": only, **schema} if only and "type" not in schema else schema)
        if "$ref" in known:
            if not only:
                return self._reference(known["$ref"])
            target = self._resolve(known["$ref"])
            if isinstance(target, Mapping) and not target.keys() & _BRANCHES:
                return self._value(target, only)
            return self._json({"type": only, **schema}) if self._tool.strict else anything
        branches = known.get("anyOf") or known.get("oneOf") or known.get("allOf")
        if branches and "properties" not in known and len(known.get("allOf", ())) < 2:
            return self._writer.rule(" | ".join(self._value(branch, only) for branch in branches))
        if not known:
            return anything
        options = [self._typed(kind, known) for kind in _types(known) if only in (None, kind)]
        if not any(options):
            if self._tool.strict:
                raise unenforceable(self._tool.field, "no value fits a part of it")
            return anything
        return self._writer.rule(" | ".join(filter(None, options)))

    def _typed(self, kind: str, schema: Mapping[str, Any]) -> str:
        """Empty if no value of that type fits."""
        if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
            values = [value for value in listed if type(value) in _PYTHON_TYPES[kind]]
            return " | ".join(filter(None, self._choices(values)))
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string":
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            if not least and most == "":
                return self._string
            fits = most == "" or least <= most
            return self._quoted(f"/(?s:.{{{least},{most}}})/ & {self._unquoted}") if fits else ""
        if kind in ("number", "integer") and (bounds := {key: schema[key] for key in schema if key in _BOUNDS}):
            return self._json({"type": kind} | bounds, otherwise={"type": kind})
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
        if len(properties) > MAX_PROPERTIES:
            raise InvalidRequest(
                f"{self._tool.field} is too big: an object may have {MAX_PROPERTIES} properties.", self._tool.field
            )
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
        return f'"{{" {self._some_of(members)}{"" if required else "?"} "}}"' if members else '"{" "}"'

    def _some_of(self, members: list[tuple[str, bool]]) -> str:
        """One or more, in order, with all that are required. By halves, since llguidance recurses through rules."""
        if len(members) == 1:
            return self._writer.rule(members[0][0])
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = map(self._some_of, halves)
        needs_left, needs_right = (any(is_required for _, is_required in half) for half in halves)
        return self._writer.rule(
            f'{left} ("," {right}){"" if needs_right else "?"}{"" if needs_left else f" | {right}"}'
        )

    def _key(self, name: str) -> str:
        if name == name.strip() and re.fullmatch(_BARE_KEY, name.replace(" ", "")):
            return literal(f"{name}:")
        return f'({" | ".join(filter(None, self._choices([name])))}) ":"'

    def _quoted(self, terminal: str) -> str:
        quote = self._writer.tag(QUOTE)
        if self._writer.is_token(QUOTE):
            return f"{quote} {self._writer.terminal(terminal)} {quote}"
        return self._writer.terminal(f"{quote} ({terminal}) {quote}")  # apart, the text would run on into its quote

    def _reference(self, pointer: str) -> str:
        if pointer not in self._references:
            self._references[pointer] = self._writer.rule("")
            self._unwritten.append((self._references[pointer], self._resolve(pointer)))
        return self._references[pointer]

    def _resolve(self, pointer: str) -> Any:
        target = resolve(self._root, pointer)
        if target is None and self._tool.strict:
            raise unenforceable(self._tool.field, f"its $ref {pointer!r:.80} leads nowhere")
        return target

    def _json(self, schema: Any, otherwise: Any = True) -> str:
        tool = self._tool
        if isinstance(schema, Mapping) and schema is not self._root and '"$ref": ' in (spelled := json.dumps(schema)):
            definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            # In a grammar of its own, any other reference would lead into the value and not into the arguments.
            if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', spelled + json.dumps(definitions)):
                raise unenforceable(self._tool.field, "a $ref beside other keywords must lead into $defs")
            schema = dict(schema) | definitions
        return self._writer.schema(schema, tool.field, strict=tool.strict, otherwise=otherwise)


def _is_well_formed(key: str, value: Any) -> bool:
    if key in _COUNTS:
        return type(value) is int and 0 <= value <= _MOST_COUNTED
    if key in _BRANCHES:
        return isinstance(value, str if key == "$ref" else list) and bool(value)
    if not isinstance(value, _FORMS.get(key, object)):
        return False
    if key == "type":
        return all(isinstance(name, str) and name in _PYTHON_TYPES for name in _types({key: value}))
    return all(isinstance(name, str) for name in value) if key == "required" else key != "enum" or bool(value)


def _is_exact(schema: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    """Whether all that is written for it here is sure to fit it."""
    keys = schema.keys() & _KEYWORDS
    if keys != known.keys() or keys & _ONLY_IN_JSON:
        return False
    if keys & _BRANCHES:
        return len(keys) == 1 and "oneOf" not in keys and len(known.get("allOf", ())) < 2
    return not keys & {"enum", "const"} or len(keys - {"type"}) == 1


def _types(schema: Mapping[str, Any]) -> list[str]:
    given = schema.get("type", ["object"] if "properties" in schema else [*_PYTHON_TYPES])
    return [given] if isinstance(given, str) else list(given)


def _can_be_quoted(value: Any) -> bool:
    return isinstance(value, str) and QUOTE not in value
