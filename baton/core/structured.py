"""The shape that an answer must take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.core.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one field is given. The names are vLLM's."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema, or its text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise _refusal(f"takes exactly one of {', '.join(vars(self))}")
        if not isinstance(self.json, Mapping | str | None):
            raise _refusal("takes a dict or text as json")
        if not (isinstance(self.regex, str | None) and isinstance(self.grammar, str | None)):
            raise _refusal(f"takes text as {given[0]}")
        is_list = isinstance(self.choice, list | tuple) and self.choice
        if self.choice is not None and not (is_list and all(isinstance(each, str) for each in self.choice)):
            raise _refusal("takes a list of one or more strings as choice")


@dataclass(frozen=True, kw_only=True)
class LooseSchema(StructuredOutputsParams):
    """A schema that is not strict: a keyword that cannot be enforced is left out, and not refused."""


def _refusal(problem: str) -> InvalidRequest:
    return InvalidRequest(f"structured_outputs {problem}.", "structured_outputs")
