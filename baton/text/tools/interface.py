"""What every format of tool calls works with."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.text.grammar import GrammarWriter
from baton.text.history import Turns
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner

Call = Mapping[str, Any]
"""A `name` and its `arguments`."""

to_json = partial(json.dumps, ensure_ascii=False, default=str)

# Keywords under which a schema may allow properties that it does not list.
_MORE_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
_MORE_PROPERTIES |= {"patternProperties", "propertyNames", "unevaluatedProperties"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool = False
    field: str = "tools"
    """Where the request has it."""

    @property
    def schema(self) -> dict[str, Any]:
        """Of its arguments. Unless they are asked for, no others are allowed, since no function would take them."""
        is_plain = not self.parameters.keys() & _MORE_PROPERTIES
        is_plain = is_plain and (not self.parameters or "properties" in self.parameters)
        listed, required = self.parameters.get("properties", {}), self.parameters.get("required", [])
        is_whole = isinstance(listed, Mapping) and isinstance(required, list)
        is_whole = is_whole and all(isinstance(name, str) and name in listed for name in required)
        return {
            "type": "object",
            **({"additionalProperties": False} if is_plain and is_whole else {}),
            **self.parameters,
        }


class CallFormat(ABC):
    opener: str
    """The tag that begins a call."""
    tags: tuple[str, ...]
    """Its markup. A special token that is part of one must reach the parser."""
    lead = ""
    """A terminal for the newlines that the model writes before its first opener."""
    inner_opener: str | None = None
    """What follows the opener, and begins a call too for a model that forgets that."""
    bare_start = ""
    """If the opener may be left out: the character with which a turn that is a call begins."""
    after_opener: str | None = None
    """For a model that may call without ending its reasoning: what tells such a call from a mention of the tag."""
    stop_tags: tuple[str, ...] = ()
    """Tokens that end a turn, though a checkpoint may not list them as EOS."""

    @abstractmethod
    def read(self, text: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[None]:
        """Read the calls that follow an opener. Give up at the first thing that does not fit.

        `tools` has each one's outline. This runs on the router's event loop, so it must not walk a schema.
        """

    def outline(self, tool: Tool) -> Any:
        """What `read` needs to know of a tool besides its name."""
        return None

    @abstractmethod
    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
        """For all that follows the first opener."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """As `read` reads them and the grammar allows them, for a template that has no place for calls."""

    def shown_tools(self, tools: list[Any]) -> list[Any]:
        """For a format whose published template fails on some schemas."""
        return tools

    def call_id(self, given: str) -> str:
        """The id of an earlier call, as the chat template wants it."""
        return given

    def render(self, turns: Turns, template: Callable[[Turns], str]) -> str:
        """The prompt, for a format whose published template needs help with a history of calls."""
        return template(turns)
