"""gpt-oss's format. A turn is a run of messages, and each one's header has its channel and whom it is for:

<|channel|>analysis<|message|>…<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}<|call|>
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.text.grammar import GrammarWriter
from baton.text.history import Turns, calls_of, with_single_calls
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner
from baton.text.tools.interface import Call, CallFormat, Tool, to_json
from baton.text.tools.json_calls import json_arguments

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
ENDS = (END, _CALL, _RETURN)
HEADER_STARTS = (_START, _CHANNEL)
NEXT_MESSAGE = f"{END}{_START}assistant"
ANALYSIS, PREAMBLE, FINAL = (f"{_CHANNEL}{name}{_MESSAGE}" for name in ("analysis", "commentary", "final"))

_HEADER_WORD = re.compile(
    r"\s*(?:<\|(?:start|channel|constrain)\|>|to=(?P<recipient>[^\s<]*)|(?P<channel>analysis|commentary|final)\b"
    r"|(?:assistant|json|code)\b)"
)
# The model puts the recipient after the channel, and the template before it.
_CALL_HEADERS = (
    (f"{_CHANNEL}commentary to=functions.", f" {_CONSTRAIN}json{_MESSAGE}"),
    (" to=functions.", f"{_CHANNEL}commentary json{_MESSAGE}"),
)


@dataclass(frozen=True)
class Header:
    channel: str = "final"
    recipient: str = ""
    stray_text: str = ""
    """What the model wrote in it that belongs in no header."""

    def function(self, tools: Container[str]) -> str:
        """The one that the message calls, if any. The model calls on any channel, and may leave the prefix out."""
        name = self.recipient.removeprefix("functions.")
        return name if name != self.recipient or name in tools else ""


def read_header(text: Scanner) -> Reading[Header]:
    """Text that has none is the answer."""
    for start in (*HEADER_STARTS, _MESSAGE, "to="):
        if (yield from text.comes(start)):
            break
    else:
        return Header()
    pieces: list[str] = []
    end = yield from text.until((_MESSAGE, *ENDS), pieces.append)
    spelled, position = "".join(pieces), 0
    found: dict[str, str] = {}
    while word := _HEADER_WORD.match(spelled, position):
        found, position = {key: value for key, value in word.groupdict().items() if value} | found, word.end()
    if end != _MESSAGE:  # it has no body, so it is no call
        text.ahead = (end or "") + text.ahead
        found.pop("recipient", None)
    return Header(**found, stray_text=spelled[position:].strip())


class Harmony(CallFormat):
    """A turn has one call at most, since the token that ends a call ends the turn."""

    opener, tags = "", (*HEADER_STARTS, _CONSTRAIN, _MESSAGE, *ENDS)
    stop_tags = (_CALL, _RETURN)

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        """The body of a message whose header has begun a call."""
        if (yield from text.comes("{")):
            yield from text.json_value(message.add_arguments)
            return
        pieces: list[str] = []
        end = yield from text.until(ENDS, pieces.append)
        message.add_arguments("".join(pieces).strip() or "{}")
        text.ahead = (end or "") + text.ahead

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        def call(tool: Tool) -> str:
            headers = " | ".join(writer.tag(before, tool.name, after) for before, after in _CALL_HEADERS)
            return f"({headers}) {json_arguments(writer, tool)}"

        return f"{writer.rule(' | '.join(map(call, tools)))} {ending(writer, _CALL)}"

    def write(self, calls: Sequence[Call]) -> str:
        before, after = _CALL_HEADERS[0]
        each = (f"{before}{call['name']}{after}{to_json(call['arguments'])}{_CALL}" for call in calls)
        return f"{_START}assistant".join(each)

    def shown_tools(self, tools: list[Any]) -> list[Any]:
        """The template joins the default of an `enum` or a `oneOf` to a string, whatever its type."""

        def shown(schema: Any) -> Any:
            match schema:
                case {"default": default} if not isinstance(default, str) and schema.keys() & {"enum", "oneOf"}:
                    return {**schema, "default": to_json(default)}
            return schema

        def with_text_defaults(tool: Any) -> Any:
            match tool:
                case {"function": {"parameters": {"properties": dict(listed)} as parameters} as function}:
                    properties = {name: shown(schema) for name, schema in listed.items()}
                    return {**tool, "function": {**function, "parameters": {**parameters, "properties": properties}}}
            return tool

        return list(map(with_text_defaults, tools))

    def render(self, turns: Turns, template: Callable[[Turns], str]) -> str:
        """The template shows only a turn's first call, and refuses one that has both reasoning and text."""
        return template([_with_one_thought(turn) for turn in with_single_calls(turns)])


def ending(writer: GrammarWriter, tag: str = _RETURN) -> str:
    """A checkpoint may not list it as EOS, and then only the grammar lets the model write it."""
    return f"{writer.tag(tag)}?" if writer.is_token(tag) else ""


def _with_one_thought(turn: dict[str, Any]) -> dict[str, Any]:
    if not (calls_of(turn) and turn["content"] and turn.get("reasoning")):
        return turn
    return turn | {"content": "", "thinking": f"{turn['reasoning']}{NEXT_MESSAGE}{PREAMBLE}{turn['content']}"}
