"""Calls as a list in Python: `[weather(city='Paris', days=2), now()]`. Nothing is evaluated but literals."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from baton.text.grammar import GrammarWriter, literal
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner, Write
from baton.text.tools.interface import Call, CallFormat, Tool, to_json
from baton.text.tools.parameters import Signature, as_json

_KEY_ENDS = "=,()'\"<>\n"
_KEY, _NAME = f"[^{_KEY_ENDS}]", r'[^\s(<>{}\[\]"]'
_AFTER_KEY, _AFTER_NAME = re.compile(f"[{_KEY_ENDS}]"), re.compile(_NAME.replace("^", ""))
_IN_STRING = {quote: re.compile(rf"[{quote}\\]") for quote in "'\""}
_IN_VALUE = re.compile(r"""['"()\[\]{},<]""")
# LFM2's template escapes no quote, and the model copies that. So one ends a string only if the call goes on after it.
_AFTER_STRING = re.compile(rf"\s*(,\s*{_KEY}+=|(,\s*)?\)\s*((,\s*)?\]|,\s*{_NAME}+\(|<))")
_MAY_BE_AFTER_STRING = re.compile(rf"\s*(,\s*({_KEY}+)?)?(\)\s*(,\s*{_NAME}*)?)?")
_LONGEST_LOOK = 300
_ESCAPE = re.compile(r"""\\(["\\bfnrt]|u[0-9a-fA-F]{4})|\\(['\n])|\\(x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})""")
_MAY_BE_ESCAPE = re.compile(r"\\([xuU][0-9a-fA-F]{0,7})?")
_WORDS = {"true": "True", "false": "False", "null": "None"}
_IN_PYTHON = {"boolean": "/True|False/", "string": r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""}


class Pythonic(CallFormat):
    def __init__(self, opener: str, closer: str = "") -> None:
        """Without a closer the opener may be left out too, and a list is of calls only if it names a tool."""
        self.opener, self.closer = self.tags = opener, closer
        self.bare_start, self.after_opener = ("", "[") if closer else ("[", None)

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        more = yield from text.accept("[")
        while more:
            name = yield from _read_word(text, _AFTER_NAME, "(")
            if not (name in tools or (name and self.closer)):
                return
            message.begin_call(name)
            if not (yield from _read_arguments(text, message.add_arguments)):
                return
            more = (yield from text.accept(",")) and not (yield from text.comes("]"))
            text.taken = [] if more else None
        yield from text.accept_all(filter(None, ("]", self.closer)))

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        each = (f'{literal(f"{tool.name}(")} {_arguments_grammar(writer, tool)} ")"' for tool in tools)
        call = writer.rule(" | ".join(each))
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} "]" {writer.tag(self.closer)}'

    def write(self, calls: Sequence[Call]) -> str:
        def spelled(arguments: Mapping[str, Any]) -> str:
            return ", ".join(f"{key}={_WORDS.get(text := to_json(value), text)}" for key, value in arguments.items())

        listed = ", ".join(f"{call['name']}({spelled(call['arguments'])})" for call in calls)
        return f"{self.opener}[{listed}]{self.closer}" if self.closer else f"[{listed}]"


def _arguments_grammar(writer: GrammarWriter, tool: Tool) -> str:
    """Values are JSON, which llguidance can hold to a schema. Plain strings and booleans may be Python too."""
    signature = Signature(writer, tool, _KEY_ENDS)

    def value(name: str | None) -> str:
        node = signature.node(name)
        spelled = writer.json(signature.schema, node)
        own = next((terminal for kind, terminal in _IN_PYTHON.items() if node == {"type": kind}), None)
        return f"({spelled} | {own})" if own else spelled

    members = [(f"{literal(f'{name}=')} {value(name)}", needed) for name, needed in signature.is_required.items()]
    if signature.other_keys:
        key = writer.enclosed("", f"({signature.other_keys} & /[A-Za-z_][A-Za-z0-9_]{{0,99}}/)", "=")
        members.append((f'{key} {(other := value(None))} (", " {key} {other})*', False))
    return writer.some_of(members, ", ")


def _read_word(text: Scanner, end: re.Pattern[str], then: str) -> Reading[str]:
    pieces: list[str] = []
    yield from text.skip_whitespace()
    yield from text.up_to(end, pieces.append)
    return "".join(pieces).strip() if (yield from text.accept(then)) else ""


def _read_arguments(text: Scanner, write: Write) -> Reading[bool]:
    before = "{"
    while True:
        text.taken = []  # what is no keyword argument stays text
        if (yield from text.accept(")")):
            write("{}" if before == "{" else "}")
            return True
        if not (key := (yield from _read_word(text, _AFTER_KEY, "="))):
            return False
        text.taken = None
        write(f"{before}{literal(key)}: ")
        yield from text.skip_whitespace()
        is_string = (yield from text.peek()) in _IN_STRING
        if not (yield from (_read_string if is_string else _read_other)(text, write)):
            return False
        before = ", "
        yield from text.accept(",")


def _read_string(text: Scanner, write: Write) -> Reading[bool]:
    """Streamed, since it may be a whole file."""
    quote = text.take(1)
    write('"')
    while mark := (yield from text.up_to(_IN_STRING[quote], lambda piece: write(literal(piece)[1:-1]))):
        if mark == "\\":
            write((yield from _read_escape(text)))
            continue
        text.take(1)
        while (is_open := _MAY_BE_AFTER_STRING.fullmatch(text.ahead[:_LONGEST_LOOK])) and not text.ended:
            if len(text.ahead) >= _LONGEST_LOOK:
                break
            yield
        if is_open or _AFTER_STRING.match(text.ahead[:_LONGEST_LOOK]):
            write('"')
            return True
        write(literal(quote)[1:-1])
    return False


def _read_escape(text: Scanner) -> Reading[str]:
    """As JSON spells it. As in Python, a backslash that begins no escape stands for itself."""
    while not (match := _ESCAPE.match(text.ahead)) and _MAY_BE_ESCAPE.fullmatch(text.ahead) and not text.ended:
        yield
    if not match or (match[3] and not _is_character(int(match[3][1:], 16))):
        return text.take(1) * 2
    spelled = text.take(match.end())
    if match[3]:
        return literal(chr(int(match[3][1:], 16)))[1:-1]
    return match[2].strip() if match[2] else spelled


def _is_character(code: int) -> bool:
    return code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF


def _read_other(text: Scanner, write: Write) -> Reading[bool]:
    """Up to the comma or the bracket that is no part of it."""
    pieces: list[str] = []
    depth, quote = 0, ""
    while mark := (yield from text.up_to(_IN_STRING[quote] if quote else _IN_VALUE, pieces.append)):
        if mark == "<" or (not (quote or depth) and mark in ",)]}"):
            break
        pieces.append(text.take(1))
        if mark == "\\":
            yield from text.peek()
            pieces.append(text.take(1))
        elif mark in "'\"":
            quote = "" if quote else mark
        elif mark != ",":
            depth += 1 if mark in "([{" else -1
    is_whole = mark in (",", ")")
    write(as_json("".join(pieces).strip()) if is_whole else "".join(pieces))
    return is_whole
