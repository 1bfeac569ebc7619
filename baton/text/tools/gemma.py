"""Gemma 4's format: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`.

It is JSON with bare keys, and with strings that stand unescaped between two quote tokens. Plain JSON is read too.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from baton.text.grammar import GrammarWriter, literal
from baton.text.history import Turns, calls_of
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner, Write
from baton.text.tools.gemma_grammar import JSON_NUMBER, QUOTE, ArgumentsGrammar
from baton.text.tools.interface import Call, CallFormat, Tool, to_json

_CALL, _END_CALL = "<|tool_call>", "<tool_call|>"
_RESULT, _END_RESULT = "<|tool_response>", "<tool_response|>"
_TURN, _END_TURN = "<|turn>", "<turn|>"
_AFTER_NAME, _AFTER_KEY, _AFTER_WORD = re.compile(r"[{<\s]"), re.compile(r"[:,{}<]"), re.compile(r"[,}\]<]")
# The template prints a past null as Python does, and the model copies that.
_WORDS = {"true": "true", "false": "false", "null": "null", "None": "null"}


class Gemma4(CallFormat):
    opener, tags = _CALL, (_CALL, _END_CALL, QUOTE)
    after_opener = "call:"
    stop_tags = (_RESULT, _END_TURN)

    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        if not ((yield from text.accept("call:")) and (name := (yield from _read_word(text, _AFTER_NAME)))):
            return

        def write(piece: str) -> None:
            if text.taken is not None:  # until its first key, it could still have been prose
                message.begin_call(name)
                text.taken = None
            message.add_arguments(piece)

        if (yield from text.comes("{")):
            yield from _read_arguments(text, write)
        elif name in tools and (yield from text.comes(_END_CALL)):
            write("{}")
        yield from text.accept(_END_CALL)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        arguments = ArgumentsGrammar(writer)
        function = writer.rule(" | ".join(f"{literal(f'call:{tool.name}')} {arguments.of(tool)}" for tool in tools))
        call = writer.rule(f"{function} {writer.tag(_END_CALL)}")
        more = f"({writer.tag(_CALL)} {call})*" if parallel else ""
        # The model ends its calls by asking for their results. Denied that, it might rather call again than stop.
        ending = f"{writer.tag(_RESULT)}?" if writer.is_token(_RESULT) else ""
        return f"{call} {more} {ending}"

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_CALL}call:{call['name']}{_spelled(call['arguments'])}{_END_CALL}" for call in calls)

    def render(self, turns: Turns, template: Callable[[Turns], str]) -> str:
        """The published template puts what was said before a call after its result, and ends the model's turn there.

        The model then has no turn to answer in, so that text goes back to where the model wrote it.
        """
        turns = list(_with_named_results(turns))
        said = [turn["content"] * (number == 0) for turn in turns for number in range(len(calls_of(turn)))]
        start, *calls = template([turn | {"content": ""} if calls_of(turn) else turn for turn in turns]).split(_CALL)
        if len(calls) != len(said):  # some other template, which shows an example or leaves calls out
            return template(turns)
        prompt = start + "".join(text + _CALL + call for text, call in zip(said, calls, strict=True))
        # It also leaves the model's turn open when the user speaks right after a result.
        return prompt.replace(_END_RESULT + _TURN, f"{_END_RESULT}{_END_TURN}\n{_TURN}")


def _spelled(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else to_json(value)


def _with_named_results(turns: Turns) -> Iterator[dict[str, Any]]:
    """The template fails on a result that has neither a name nor a call's id, so each gets a name by its place."""
    names: Iterator[str] = iter(())
    for turn in turns:
        if turn["role"] == "tool":
            yield {"name": next(names, "unknown")} | turn
        else:
            names = (call["function"]["name"] for call in calls_of(turn))
            yield turn


def _read_arguments(text: Scanner, write: Write) -> Reading[None]:
    """Write them out as JSON, as far as they make sense. It does not recurse, since a model may nest without end."""
    closers: list[str] = []
    held = ""
    while True:
        if (is_object := (yield from text.accept("{"))) or (yield from text.accept("[")):
            closers.append("}" if is_object else "]")
            held += "{" if is_object else "["
        elif not (yield from _read_scalar(text, write)):
            return
        while True:
            has_more = (yield from text.accept(",")) or bool(held)
            # A model sometimes ends the call with a bracket still open.
            if not ((yield from text.accept(closers[-1])) or (yield from text.comes(_END_CALL))):
                break
            write(held + closers.pop())
            held = ""
            if not closers:
                return
        key = (yield from _read_key(text)) if has_more and closers[-1] == "}" else ""
        if key is None or not (has_more and (yield from text.peek())):
            return
        write((held or ", ") + key)
        held = ""


def _read_key(text: Scanner) -> Reading[str | None]:
    """As JSON, with its colon."""
    pieces: list[str] = []
    if (yield from _comes_string(text)):
        yield from _read_string(text, pieces.append)
    elif word := (yield from _read_word(text, _AFTER_KEY)):
        pieces.append(literal(word))
    return f"{''.join(pieces)}: " if pieces and (yield from text.accept(":")) else None


def _read_scalar(text: Scanner, write: Write) -> Reading[bool]:
    if (yield from _comes_string(text)):
        return (yield from _read_string(text, write))
    if word := (yield from _read_word(text, _AFTER_WORD)):
        write(word if re.fullmatch(JSON_NUMBER, word) else _WORDS.get(word) or literal(word))
    return bool(word)


def _comes_string(text: Scanner) -> Reading[bool]:
    return (yield from text.comes(QUOTE)) or (yield from text.comes('"'))


def _read_string(text: Scanner, write: Write) -> Reading[bool]:
    """Streamed, since it may be a whole file."""
    if not (yield from text.accept(QUOTE)):
        return (yield from text.json_value(write))
    write('"')
    if is_whole := bool((yield from text.until((QUOTE,), lambda piece: write(literal(piece)[1:-1])))):
        write('"')
    return is_whole


def _read_word(text: Scanner, end: re.Pattern[str]) -> Reading[str]:
    """Nothing if the text ends first, since the word may have been cut short."""
    pieces: list[str] = []
    return "".join(pieces).strip() if (yield from text.up_to(end, pieces.append)) else ""
