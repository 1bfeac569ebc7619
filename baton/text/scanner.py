"""Reads text that arrives in pieces of any size.

A parser is a generator that yields whenever it needs more text. It never sees where a piece ended, so a streamed answer
is parsed just as a whole one is.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], object]

# It is read again at every token while a parser waits for what follows it, so a longer run counts as text.
_LONGEST_WHITESPACE = 256
_IN_STRING = re.compile(r'["\\]')
_IN_CONTAINER = re.compile(r'["{}\[\]<]')
_AFTER_SCALAR = re.compile(r"[\s,}\]<]")


def words(markup: str) -> list[str]:
    """The pieces of it between which a model may write any whitespace."""
    return re.findall(r"<[^<>\s]*>?|[^<\s]+", markup)


class Scanner:
    def __init__(self) -> None:
        self.ahead = ""
        self.ended = False
        self.taken: list[str] | None = None
        """While this is a list, all that is read is added to it."""

    def take(self, count: int) -> str:
        text, self.ahead = self.ahead[:count], self.ahead[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not (self.ahead or self.ended):
            yield
        return self.ahead[:1]

    def after_whitespace(self) -> str:
        head = self.ahead[:_LONGEST_WHITESPACE]
        return self.ahead[len(head) - len(head.lstrip()) :]

    def skip_whitespace(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.take(1)

    def comes(self, literal: str) -> Reading[bool]:
        """Whether it is next, whitespace aside."""
        while len(next_up := self.after_whitespace()) < len(literal) and literal.startswith(next_up) and not self.ended:
            yield
        return next_up.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        """Read past it, if it comes."""
        if found := (yield from self.comes(literal)):
            self.take(self.ahead.index(literal) + len(literal))
        return found

    def accept_all(self, literals: Iterable[str]) -> Reading[bool]:
        """Read past each in turn, as far as they come."""
        for literal in literals:
            if not (yield from self.accept(literal)):
                return False
        return True

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Write out the text before the first marker, and read past that marker. None if the text ends first."""
        while True:
            if found := [(start, marker) for marker in markers if (start := self.ahead.find(marker)) >= 0]:
                start, marker = min(found)
                write(self.take(start))
                return self.take(len(marker))
            starts = () if self.ended else [_start_of_partial_match(self.ahead, marker) for marker in markers]
            write(self.take(min(starts, default=len(self.ahead))))
            if self.ended:
                return None
            yield

    def up_to(self, pattern: re.Pattern[str], write: Write) -> Reading[str]:
        """Write out the text before the first character that matches, and return that one unread."""
        while not (match := pattern.search(self.ahead)):
            write(self.take(len(self.ahead)))
            if self.ended:
                return ""
            yield
        write(self.take(match.start()))
        return match[0]

    def json_value(self, write: Write) -> Reading[bool]:
        """Write out one value as it is spelled. False if the text ends, or a tag begins, before the value does."""
        yield from self.skip_whitespace()
        if self.ahead[:1] not in '"{[':
            return bool((yield from self.up_to(_AFTER_SCALAR, write)))
        depth, in_string = 0, False
        while (mark := (yield from self.up_to(_IN_STRING if in_string else _IN_CONTAINER, write))) not in "<":
            write(self.take(1))
            if mark == "\\":
                yield from self.peek()
                write(self.take(1))
            elif mark == '"':
                in_string = not in_string
            else:
                depth += 1 if mark in "{[" else -1
            if not (depth or in_string):
                return True
        return False


def _start_of_partial_match(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts; `len(text)` if there is none."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
