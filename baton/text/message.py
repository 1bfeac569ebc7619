"""An assistant's turn, as the parts that every API has: reasoning, text and tool calls."""

import secrets
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(eq=False, slots=True)
class Part:
    kind: Kind
    name: str = ""
    number: int = 0
    """How many calls came before it."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    chunks: list[str] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """For each chunk, how many tokens the answer had when it was added."""

    @property
    def text(self) -> str:
        """Of a call, the JSON of its arguments."""
        return "".join(self.chunks)


Piece = tuple[Part, str, bool]
"""A part, what was added to it, and whether that begins it. Only a call can begin with nothing."""


class SecondCall(Exception):
    """The turn may have only one."""


class Message:
    """Whitespace that only sets a tag apart belongs to no part."""

    def __init__(self, *, has_tools: bool, single_call: bool) -> None:
        self.parts: list[Part] = []
        self.unsent: list[Piece] = []
        self.calls = self.token_count = 0
        self._has_tools, self._single_call = has_tools, single_call
        self._held_space, self._after_tag = "", False

    def pass_tag(self) -> None:
        self._held_space, self._after_tag = "", True

    def add_reasoning(self, text: str) -> None:
        self._add_prose(Kind.REASONING, text, may_meet_tag=True)

    def add_text(self, text: str) -> None:
        self._add_prose(Kind.TEXT, text, may_meet_tag=self._has_tools)

    def begin_call(self, name: str) -> None:
        if self._single_call and self.calls:
            raise SecondCall
        self.pass_tag()
        self._begin(Part(Kind.CALL, name, self.calls))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self._add(text)

    def end(self) -> None:
        if self._held_space and self.parts and self.parts[-1].kind is Kind.TEXT:
            self._add(self._held_space)

    def _add_prose(self, kind: Kind, text: str, *, may_meet_tag: bool) -> None:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if may_meet_tag:
            whole = self._held_space + text
            text = whole.rstrip()
            self._held_space = whole[len(text) :]
        if text:
            if not self.parts or self.parts[-1].kind is not kind:
                self._begin(Part(kind))
            self._add(text)

    def _begin(self, part: Part) -> None:
        self.parts.append(part)
        self.unsent.append((part, "", True))

    def _add(self, text: str) -> None:
        part = self.parts[-1]
        part.chunks.append(text)
        part.ends.append(self.token_count)
        _, before, is_first = self.unsent.pop() if self.unsent else (part, "", False)
        self.unsent.append((part, before + text, is_first))
