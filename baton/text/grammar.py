"""Writes grammars in llguidance's form: one Lark grammar, with each of a client's schemas as a part of its own."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic_core import from_json

from baton.checkpoint.grammar import GrammarCompiler, GrammarError
from baton.core.errors import InvalidRequest, first_line
from baton.core.structured import LooseSchema, StructuredOutputsParams
from baton.text.schemas.repair import repair
from baton.text.schemas.schema import Node, Schema, unenforceable
from baton.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**19
# The time to convert GBNF, which holds the GIL, grows with the square of these.
MAX_GBNF_RULES, MAX_GBNF_BYTES = 400, 2**16
ANY_TEXT = "/(?s:.*)/"

# At most one space between JSON's tokens, so that no model can pad an answer for ever.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
# Looking ahead for forced text has no limit in llguidance: /((a{1000}){1000}){1000}/ would take minutes.
_OPTIONS = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class _JsonPart:
    schema: Schema
    node: Node

    def written(self) -> dict[str, Any]:
        return _json_part(self.schema.standalone(self.node))


class GrammarWriter:
    """Each method returns a Lark expression. Only if the whole fails are a client's parts compiled one by one."""

    def __init__(self, tokenizer: Tokenizer, compiler: GrammarCompiler) -> None:
        self._tokenizer, self._compiler = tokenizer, compiler
        self._rules: dict[str, str] = {}
        self._json_parts: dict[str, _JsonPart] = {}
        self._lark_parts: dict[str, tuple[str, str]] = {}
        self._names: dict[tuple[str, bool], str] = {}
        self._size = 0
        self._problem, self._pieces = functools.cache(self._compile), functools.cache(self._split)

    def is_token(self, text: str) -> bool:
        return text in self._tokenizer.added_token_ids

    def has_token(self, markup: str) -> bool:
        return len(self._pieces(markup)) > 1

    def tag(self, markup: str, text: str = "", after: str = "") -> str:
        """Markup, or plain text between two runs of it. To llguidance a special token is no text, so it goes by id."""
        return self._around(markup, after, lambda head, tail: (whole := head + text + tail) and literal(whole))

    def enclosed(self, before: str, terminal: str, after: str) -> str:
        """Text between two runs of markup. They share a terminal, since apart the text would run on into its end."""

        def middle(head: str, tail: str) -> str:
            return self.terminal(" ".join(filter(None, (head and literal(head), terminal, tail and literal(tail)))))

        return self._around(before, after, middle)

    def text_until(self, tag: str) -> str:
        """Any text, and then the tag."""
        if self.has_token(tag):
            return self.enclosed("", ANY_TEXT, tag)
        return self.rule(f"{ANY_TEXT} {literal(tag)}", "[lazy]")

    def some_of(self, members: list[tuple[str, bool]], separator: str) -> str:
        """In order, with all that are marked as required."""
        is_optional = not any(is_required for _, is_required in members)
        return self._one_or_more(members, literal(separator)) + "?" * is_optional if members else ""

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
        """Unless it is strict, each keyword that cannot be enforced is left out. `otherwise` has their stand-ins."""
        read = self.read(schema, field, strict=strict)
        if isinstance(otherwise, Mapping) and not strict:
            read.root.update(dict(otherwise) | read.root)
        return self.json(read, read.root)

    def read(self, schema: Any, field: str, *, strict: bool) -> Schema:
        if not isinstance(schema, Mapping) and schema is not True:
            raise InvalidRequest(f"{field} must be a JSON schema, which is an object.", field)
        try:
            spelled = json.dumps({} if schema is True else dict(schema), ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{field} is not plain JSON: {first_line(error)}", field) from error
        _check_size(len(spelled), field)
        return Schema(json.loads(spelled), field, strict=strict)

    def json(self, schema: Schema, node: Node) -> str:
        """A value in JSON that fits that part of the schema."""
        part = _JsonPart(schema, node)
        spelled = json.dumps(part.written(), ensure_ascii=False)
        if (key := (spelled, schema.strict)) not in self._names:
            self._count(len(spelled.encode()), schema.field)
            self._names[key] = name = f"json_{len(self._json_parts)}"
            self._json_parts[name] = part
        return f"@{self._names[key]}"

    def terminal_problem(self, body: str) -> str:
        """Why it does not compile, or nothing."""
        return self._problem(_alone({"lark_grammar": f"start: TEXT\nTEXT: {body}"}))

    def structured(self, params: StructuredOutputsParams, field: str) -> str:
        if params.json_object:
            return self.schema({"type": "object"}, field)
        _check_size(len(params.json if isinstance(params.json, str) else params.grammar or ""), field)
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
        if params.json is not None:
            return self.schema(schema, field, strict=not isinstance(params, LooseSchema))
        try:
            self._count(len(lark.encode()), field)
        except UnicodeError as error:
            raise InvalidRequest(f"{field} cannot be read: {first_line(error)}", field) from error
        self._lark_parts[name := f"lark_{len(self._lark_parts)}"] = lark, field
        return f"@{name}"

    def finish(self, start: str, field: str) -> str:
        rules = [f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()]
        self._count(sum(map(len, rules)), field)
        try:
            self._compiler.tokenizer  # noqa: B018 - if it cannot be had, no keyword is to blame
        except GrammarError as error:
            raise unenforceable(field, error) from error
        grammar = self._whole(rules)
        # Nearly every fault shows without the vocabulary, and far sooner.
        for problem in (functools.cache(self._compiler.problem), self._problem):
            if self._problem(grammar):
                self._repair(problem)
                grammar = self._whole(rules)
        if cause := self._problem(grammar):
            raise unenforceable(field, cause)
        return grammar

    def _around(self, before: str, after: str, middle: Callable[[str, str], str]) -> str:
        (*first, head), (tail, *last) = self._pieces(before), self._pieces(after)
        ids = self._tokenizer.added_token_ids

        def spelled(pieces: list[str]) -> list[str]:
            return [f"<[{ids[piece]}]>" if self._is_special(piece) else literal(piece) for piece in pieces if piece]

        parts = [*spelled(first), *filter(None, [middle(head, tail)]), *spelled(last)]
        return f"({' '.join(parts)})" if len(parts) > 1 else "".join(parts)

    def _split(self, markup: str) -> list[str]:
        """Text and special tokens by turns, with text at both ends."""
        tokens = [token for token in self._tokenizer.added_token_ids if token in markup and self._is_special(token)]
        pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        return re.split(f"({pattern})", markup) if tokens else [markup]

    def _is_special(self, text: str) -> bool:
        """To llguidance, which takes most added tokens in angle brackets for special too."""
        with suppress(GrammarError):  # `finish` tells of it
            token_id = self._tokenizer.added_token_ids.get(text)
            return token_id is not None and self._compiler.tokenizer.is_special_token(token_id)
        return False

    def _one_or_more(self, members: list[tuple[str, bool]], separator: str) -> str:
        """By halves, since llguidance recurses through rules."""
        if len(members) == 1:
            return self.rule(members[0][0])
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = (self._one_or_more(half, separator) for half in halves)
        needs_left, needs_right = (any(is_required for _, is_required in half) for half in halves)
        return self.rule(
            f"{left} ({separator} {right}){'' if needs_right else '?'}{'' if needs_left else f' | {right}'}"
        )

    def _repair(self, problem: Callable[[str], str]) -> None:
        for lark, field in self._lark_parts.values():
            if cause := problem(_alone({"lark_grammar": lark})):
                raise unenforceable(field, cause)
        for part in self._json_parts.values():
            repair(part.schema, part.node, lambda tried: problem(_alone(_json_part(tried))))

    def _compile(self, grammar: str) -> str:
        try:
            self._compiler.start(grammar)
        except GrammarError as error:
            return str(error)
        return ""

    def _whole(self, rules: list[str]) -> str:
        parts = [{"name": name} | part.written() for name, part in self._json_parts.items()]
        parts += [{"name": name, "lark_grammar": lark} for name, (lark, _) in self._lark_parts.items()]
        return _grammar(rules, parts)

    def _count(self, size: int, field: str) -> None:
        self._size += size
        _check_size(self._size, field)


def _check_size(size: int, field: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{field} is too big: a request's grammar may have {MAX_GRAMMAR_BYTES} bytes.", field)


def _as_lark(grammar: str) -> str:
    if not re.search(r"^[ \t]*root\s*::=", grammar, re.MULTILINE):
        return grammar
    if grammar.count("::=") > MAX_GBNF_RULES or len(grammar) > MAX_GBNF_BYTES:
        raise ValueError(f"it is too big for GBNF, which may have {MAX_GBNF_RULES} rules and {MAX_GBNF_BYTES} bytes")
    return gbnf_to_lark(re.sub(r"\n[ \t]*\|", " |", grammar))  # it takes no line that begins with an alternative


def _json_part(schema: dict[str, Any]) -> dict[str, Any]:
    return {"json_schema": schema | _SPACING}


def _alone(part: dict[str, Any]) -> str:
    return _grammar(["start: @part"], [{"name": "part"} | part])


def _grammar(rules: list[str], parts: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": "\n".join([_OPTIONS, *rules])}, *parts]}, ensure_ascii=False)
