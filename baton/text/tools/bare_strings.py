"""Holds a string to its schema in the formats of calls that write it as it is, and not as JSON."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from baton.text.grammar import ANY_TEXT, GrammarWriter, literal
from baton.text.schemas.formats import BUILT_IN
from baton.text.schemas.keywords import types_of
from baton.text.schemas.schema import Node, Schema

_DEEPEST = 8
_FLAGS = re.compile(r"(\(\?[a-z]+\))*")
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?:|.", re.DOTALL)


class BareStrings:
    """Each method returns a terminal, or nothing if no string fits."""

    def __init__(self, writer: GrammarWriter, closer: str) -> None:
        self._writer = writer
        self._unclosed = f"{ANY_TEXT} & ~({ANY_TEXT} {literal(closer)} {ANY_TEXT})"
        self.any = writer.terminal(self._unclosed)
        self._written: dict[int, tuple[Node, str]] = {}

    def fitting(self, schema: Schema, node: Node | bool, depth: int = _DEEPEST) -> str:
        if isinstance(node, bool) or not depth:
            return "" if node is False else self.any
        if id(node) not in self._written:  # which keeps the node, so that no other gets its id
            self._written[id(node)] = node, self.any
            self._written[id(node)] = node, self._join("&", [*self._conditions(schema, node, depth - 1)])
        return self._written[id(node)][1]

    def _conditions(self, schema: Schema, node: Node, depth: int) -> Iterator[str]:
        if "string" not in types_of(node) or node.get("minLength", 0) > node.get("maxLength", float("inf")):
            yield ""
            return
        spellings: list[str] = []
        for keyword in filter(node.__contains__, _SPELLERS):
            spelled = _SPELLERS[keyword](node[keyword])
            if cause := self._writer.terminal_problem(" & ".join([*spellings, spelled, self._unclosed])):
                schema.loosen(node, keyword, cause)
            else:
                spellings.append(spelled)
        if spellings:
            yield " & ".join([*spellings, self.any])
        for listed in ([node["const"]] if "const" in node else None, node.get("enum")):
            if listed is not None:
                yield " | ".join(literal(value) for value in listed if isinstance(value, str))
        inner = [schema.definitions[node["$ref"]]] if "$ref" in node else []
        yield from (self.fitting(schema, each, depth) for each in inner + node.get("allOf", []))
        if "anyOf" in node:
            yield self._join("|", [self.fitting(schema, each, depth) for each in node["anyOf"]])

    def _join(self, operator: str, terminals: list[str]) -> str:
        neutral, decisive = (self.any, "") if operator == "&" else ("", self.any)
        if decisive in terminals:
            return decisive
        kept = [f"({terminal})" for terminal in terminals if terminal != neutral]
        return self._writer.terminal(f" {operator} ".join(kept)) if kept else neutral


def _as_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    rest = _FLAGS.sub("", pattern, count=1)
    return f"/{regex_to_lark(pattern.removesuffix(rest) + _padded(_PIECE.findall(rest)), 'dw')}/"


def _padded(pieces: list[str], depth: int = _DEEPEST) -> str:
    branches: list[list[str]] = [[]]
    level = groups = 0
    for piece in pieces:
        groups += not level
        level += (piece in ("(", "(?:")) - (piece == ")")
        if piece == "|" and not level:
            branches.append([])
        else:
            branches[-1].append(piece)
    if len(branches) > 1:
        return "|".join(_padded(branch, depth) for branch in branches)
    if depth and groups == 1 and pieces[-1] == ")" and pieces[1:2] != ["?"]:
        return f"({_padded(pieces[1:-1], depth - 1)})"
    before, after = ("" if end == [anchor] else "(?s:.*)" for end, anchor in ((pieces[:1], "^"), (pieces[-1:], "$")))
    return before + "".join(pieces) + after


_SPELLERS: dict[str, Callable[[Any], str]] = {
    "maxLength": lambda most: f"/(?s:.{{0,{most}}})/",
    "minLength": lambda least: f"/(?s:.{{{least},}})/",
    "format": lambda name: f"/{regex_to_lark(BUILT_IN[name])}/",
    "pattern": _as_terminal,
}
