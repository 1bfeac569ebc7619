"""Clients' messages, in the forms that chat templates take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from baton.core.errors import InvalidRequest

Message = Mapping[str, Any]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def normalize(message: Message, field: str, call_id: Callable[[str], str]) -> dict[str, Any]:
    """The one form that templates expect: a known role, text content, and tool arguments as objects."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(f"{field}.role must be one of {', '.join(_ROLES)}.", f"{field}.role")
    turn = {key: value for key, value in message.items() if value is not None and value != []}
    turn |= {"role": _ROLES[role], "content": plain_text(turn.get("content", ""), f"{field}.content")}
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):  # templates differ on its name
        turn["reasoning"] = turn["reasoning_content"] = plain_text(reasoning, f"{field}.reasoning")
    if "tool_call_id" in turn:
        turn["tool_call_id"] = call_id(str(turn["tool_call_id"]))
    if isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = [_past_call(call, call_id) for call in turn["tool_calls"]]
    return turn


def plain_text(content: Any, field: str) -> str:
    """A string, or a list of parts that each have text, as any of the APIs spells them."""
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        raise InvalidRequest(f"{field} must be a string or a list of text parts.", field)
    texts = [part.get("refusal") if part.get("text") is None else part["text"] for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            message = f"{field} has a part of the type {part.get('type')!r:.40}, but this model takes only text."
            raise InvalidRequest(message, field, "unsupported_parameter")
    return "\n".join(texts)


def _past_call(call: Any, call_id: Callable[[str], str]) -> dict[str, Any]:
    """Arguments that are no JSON object become an empty one, since templates loop over them."""
    call = call if isinstance(call, Mapping) else {}
    function = call["function"] if isinstance(call.get("function"), Mapping) else {}
    arguments = function.get("arguments")
    with suppress(TypeError, ValueError):
        arguments = from_json(arguments)  # type: ignore[arg-type]
    function = {
        "name": str(function.get("name") or ""),
        "arguments": arguments if isinstance(arguments, Mapping) else {},
    }
    return {"id": call_id(str(call.get("id") or "")), "type": "function", "function": function}


def simpler_forms(turns: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The same history for ever stricter templates."""
    for simplify in (_with_one_system_turn, _one_by_one, _with_the_user_first):
        if (simpler := simplify(turns)) != turns:
            yield (turns := simpler)


def _with_one_system_turn(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Later instructions keep their place, as the user's words, so that the prompt's start stays cached."""
    count = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    first = [turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns[:count])}] if count else []
    return first + [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[count:]]


def _with_the_user_first(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a chat that opens with the assistant's greeting."""
    start = int(turns[0]["role"] == "system")
    is_greeting = start < len(turns) and turns[start]["role"] == "assistant"
    return turns[:start] + [{"role": "user", "content": ""}] * is_greeting + turns[start:]


def _one_by_one(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that wants roles to alternate, or only one call in a turn."""
    merged: list[dict[str, Any]] = []
    for turn in turns:
        before = merged[-1]["role"] if merged else None
        if before == turn["role"] == "assistant" and "tool_calls" not in merged[-1]:
            merged[-1] = turn | {"content": f"{merged[-1]['content']}\n\n{turn['content']}".lstrip("\n")}
        elif before in ("user", "tool") and turn["role"] == "user":
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn)
    simple: list[dict[str, Any]] = []
    later_calls: list[Any] = []
    for turn in merged:
        if turn["role"] == "tool" and later_calls and simple[-1]["role"] == "tool":
            simple.append({"role": "assistant", "content": "", "tool_calls": [later_calls.pop(0)]})
        elif turn["role"] != "tool":
            calls = turn.get("tool_calls")
            turn, later_calls = (turn | {"tool_calls": calls[:1]}, calls[1:]) if isinstance(calls, list) else (turn, [])
        simple.append(turn)
    return simple
