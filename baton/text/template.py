"""One Jinja chat template, and what it has a place for. That is found by rendering samples."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

from baton.core.errors import InvalidRequest, first_line
from baton.text.history import Turns, calls_of
from baton.text.tools.interface import to_json

ContentFormat = Literal["auto", "string", "openai"]

_ROLES = ("system", "user", "assistant", "tool")
# All that a sample says is a word that no template has of its own. An id has the nine characters that Mistral's wants.
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": f"sample_{role}"} for role in _ROLES[:3])
_NAME, _ID = "sample_function", "sampleid0"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _PARAMETERS}}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"key": "value"}}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "sample_result", "name": _NAME, "tool_call_id": _ID}


class Template:
    def __init__(
        self, pretrained: Any, source: str, content_format: ContentFormat, variables: Mapping[str, Any]
    ) -> None:
        """`pretrained` is Transformers' tokenizer, and `variables` are the defaults for every rendering."""
        self.source, self._pretrained, self._variables = source, pretrained, variables
        self._unsettled_roles = set(_ROLES) if content_format == "auto" else set()
        self._parts_roles = set(_ROLES) if content_format == "openai" else set()
        self._takes_tools, self._wants_json_text = True, False
        # Of a template that shows no sample at all, little can be known.
        self.shows_system = self.shows_later_system = self._shows_calls = self.shows_results = True
        self.shows_tools = "tools" in source
        for takes_tools, opening in product((True, False), ([_USER], [_SYSTEM, _USER])):
            self._takes_tools = takes_tools
            if self._shows(opening):
                self._find_places(opening)
                return
        self._takes_tools = True

    def render(self, turns: Turns, /, tools: Sequence[Any], **options: Any) -> str:
        turns = [
            turn | {"content": [{"type": "text", "text": turn["content"]}]}
            if turn["role"] in self._parts_roles and isinstance(turn["content"], str)
            else turn
            for turn in turns
        ]
        if self._wants_json_text:
            turns = list(map(_with_json_text, turns))
        try:
            text: str = self._pretrained.apply_chat_template(
                turns,
                tools=list(tools) if tools and self._takes_tools else None,
                chat_template=self.source,
                tokenize=False,
                **{**self._variables, **options},
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"The chat template refused messages: {first_line(error)}", "messages") from error
        return text

    def shows_tool_use(self, turns: Turns) -> bool:
        """Whether it has a place for the calls and results that this history holds."""
        return all(
            (self._shows_calls or "tool_calls" not in turn) and (self.shows_results or turn["role"] != "tool")
            for turn in turns
        )

    def _find_places(self, opening: Turns) -> None:
        self._shows([*opening, _ASSISTANT, _USER])  # for the form of the assistant's content
        self.shows_system = self._shows([_SYSTEM, _USER])
        later = _SYSTEM | {"content": "sample_reminder"}
        self.shows_later_system = self._shows([*opening, later])
        openings = [opening, [_SYSTEM, _USER]] if self.shows_system else [opening]
        self.shows_tools = all(_NAME in self._sample(each) for each in openings)
        if not self._sample([*opening, _CALLER, _RESULT]):  # DeepSeek's joins the arguments to a string
            self._wants_json_text = True
            self._wants_json_text = bool(self._sample([*opening, _CALLER, _RESULT]))
        self.shows_results = self._shows([*opening, _CALLER, _RESULT])
        without_calls = self._sample([*opening, _ASSISTANT | {"content": ""}, _RESULT])
        self._shows_calls = self._sample([*opening, _CALLER, _RESULT]) not in ("", without_calls)

    def _shows(self, turns: Turns) -> bool:
        """Whether all of their content is in the prompt. Roles for which that takes parts get parts from now on."""
        before = self._parts_roles
        roles = self._unsettled_roles & {turn["role"] for turn in turns}
        for more in (set(), *({role} for role in sorted(roles)), roles):
            self._parts_roles = before | more
            text = self._sample(turns)
            if all(turn["content"] in text for turn in turns):
                self._unsettled_roles -= roles
                return True
        self._parts_roles = before
        return False

    def _sample(self, turns: Turns) -> str:
        try:
            return self.render(turns, [_TOOL], add_generation_prompt=True)
        except InvalidRequest:
            return ""


def _with_json_text(turn: dict[str, Any]) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for call in calls_of(turn)
    ]
    return turn | {"tool_calls": calls} if calls else turn
