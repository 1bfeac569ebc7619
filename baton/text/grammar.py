"""Writes grammars in llguidance's form: one Lark grammar, with each of a client's schemas as a part of its own."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic_core import from_json

from baton.checkpoint.grammar import GrammarCompiler, GrammarError
from baton.core.errors import InvalidRequest, first_line
from baton.core.structured import StructuredOutputsParams
from baton.text.schemas import MAX_DEPTH, is_too_deep
from baton.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**19
# The time to compile an object grows with the square of this.
MAX_PROPERTIES = 1000
# And so does the time to convert GBNF, which holds the GIL.
MAX_GBNF_RULES, MAX_GBNF_BYTES = 400, 2**16
TOO_DEEP = f"it is more than {MAX_DEPTH} levels deep, with its references followed"
ANY_TEXT = "/(?s:.*)/"

# At most one space between JSON's tokens, so that no model can pad an answer for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Looking ahead for forced text has no limit in llguidance: /((a{1000}){1000}){1000}/ would take minutes.
_OPTIONS = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    """Each method returns a Lark expression. Whatever comes from a client is checked alone, so an error can name it."""

    def __init__(self, tokenizer: Tokenizer, compiler: GrammarCompiler) -> None:
        self._tokenizer, self._compiler = tokenizer, compiler
        self._rules: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._size = 0

    def is_token(self, text: str) -> bool:
        return text in self._tokenizer.added_token_ids

    def tag(self, text: str) -> str:
        """To llguidance an added token is never text, so it goes by its id."""
        token_id = self._tokenizer.added_token_ids.get(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"

    def text_until(self, tag: str) -> str:
        """Any text, and then the tag."""
        if self.is_token(tag):
            return f"{ANY_TEXT} {self.tag(tag)}"
        return self.rule(f"{ANY_TEXT} {literal(tag)}", "[lazy]")

    def rule(self, body: str, options: str = "") -> str:
        self._rules[(name := f"rule_{len(self._rules)}") + options] = body
        return name

    def define(self, name: str, body: str) -> None:
        """Give a rule its body only now, so that the body can refer to the rule."""
        self._rules[name] = body

    def terminal(self, body: str) -> str:
        self._rules[name := f"TERMINAL_{len(self._rules)}"] = body
        return name

    def schema(self, schema: Any, field: str, *, strict: bool = True, otherwise: Any = True) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over, or at worst it is `otherwise`."""
        options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
        if not isinstance(schema, Mapping) and schema is not True:
            raise InvalidRequest(f"{field} must be a JSON schema, which is an object.", field)
        schema = {} if schema is True else schema
        try:
            return self._part({"json_schema": {**schema, "x-guidance": options}}, field)
        except InvalidRequest as error:
            if strict or error.code != "invalid_grammar":
                raise
            return self.schema(otherwise, field)

    def structured(self, params: StructuredOutputsParams, field: str) -> str:
        if params.json_object:
            return self.schema({"type": "object"}, field)
        self._count(len(params.json if isinstance(params.json, str) else params.grammar or ""), field, keep=False)
        try:
            if params.json is not None:
                schema = from_json(params.json) if isinstance(params.json, str) else params.json
            elif params.regex is not None:
                lark = f"start: /{regex_to_lark(params.regex, 'dw')}/" if params.regex else 'start: ""'
            elif params.choice is not None:
                # One terminal, since a rule with thousands of alternatives is too much for the parser.
                lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}"
            else:
                lark = _as_lark(params.grammar or "")
        except Exception as error:  # the converter from GBNF raises nothing narrower
            raise InvalidRequest(f"{field} cannot be read: {first_line(error):.400}", field) from error
        return self.schema(schema, field) if params.json is not None else self._part({"lark_grammar": lark}, field)

    def finish(self, start: str, field: str) -> str:
        rules = [f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()]
        self._count(sum(map(len, rules)), field)
        grammar = _whole(rules, self._parts)
        try:
            self._compiler.start(grammar)
        except GrammarError as error:
            raise unenforceable(field, error) from error
        return grammar

    def _part(self, part: dict[str, Any], field: str) -> str:
        part["name"] = name = f"part_{len(self._parts)}"
        try:
            alone = _whole([f"start: @{name}"], [part])
            self._count(len(alone.encode()), field)
        except (TypeError, RecursionError, UnicodeError) as error:
            raise InvalidRequest(f"{field} is not plain JSON: {first_line(error)}", field) from error
        if _most_properties(part) > MAX_PROPERTIES:
            raise InvalidRequest(f"{field} is too big: an object may have {MAX_PROPERTIES} properties.", field)
        if is_too_deep(part.get("json_schema")):
            raise unenforceable(field, TOO_DEEP)
        try:
            self._compiler.compile(alone)
        except GrammarError as error:
            raise unenforceable(field, error) from error
        self._parts.append(part)
        return f"@{name}"

    def _count(self, size: int, field: str, *, keep: bool = True) -> None:
        if self._size + size > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"{field} is too big: a request's grammar may have {MAX_GRAMMAR_BYTES} bytes.", field)
        self._size += size * keep


def _as_lark(grammar: str) -> str:
    if not re.search(r"^[ \t]*root\s*::=", grammar, re.MULTILINE):
        return grammar
    if grammar.count("::=") > MAX_GBNF_RULES or len(grammar) > MAX_GBNF_BYTES:
        raise ValueError(f"it is too big for GBNF, which may have {MAX_GBNF_RULES} rules and {MAX_GBNF_BYTES} bytes")
    return gbnf_to_lark(re.sub(r"\n[ \t]*\|", " |", grammar))  # it takes no line that begins with an alternative


def _whole(rules: list[str], parts: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": "\n".join([_OPTIONS, *rules])}, *parts]}, ensure_ascii=False)


def unenforceable(field: str, cause: GrammarError | str) -> InvalidRequest:
    return InvalidRequest(f"{field} cannot be enforced: {cause}", field, "invalid_grammar")


def _most_properties(schema: Any) -> int:
    most, unseen = 0, [schema]
    while unseen:
        if isinstance(value := unseen.pop(), Mapping):
            lists = (value.get("properties"), value.get("required"))
            most = max(most, *(len(each) if isinstance(each, Mapping | list) else 0 for each in lists))
            unseen += value.values()
        elif isinstance(value, list):
            unseen += value
    return most
