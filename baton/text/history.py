"""Clients' messages, in the forms that chat templates take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from baton.core.errors import InvalidRequest

Message = Mapping[str, Any]
Turns = list[dict[str, Any]]
"""Messages that have been normalized."""
Attach = Callable[[object, str, bool], str]
"""From an image's source, its field and whether it is in a tool's result, to the text that stands for it."""

_IMAGE_KINDS = ("image_url", "image_pil", "input_image", "image")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def normalize(message: Message, field: str, call_id: Callable[[str], str], attach: Attach | None) -> dict[str, Any]:
    """The one form that templates expect: a known role, text content, and tool arguments as objects."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(f"{field}.role must be one of {', '.join(_ROLES)}.", f"{field}.role")
    turn = {key: value for key, value in message.items() if value is not None and value != []}
    content = plain_text(turn.get("content", ""), f"{field}.content", attach, is_result=role == "tool")
    turn |= {"role": _ROLES[role], "content": content}
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):  # templates differ on its name
        turn["reasoning"] = turn["reasoning_content"] = plain_text(reasoning, f"{field}.reasoning")
    if "tool_call_id" in turn:
        turn["tool_call_id"] = call_id(str(turn["tool_call_id"]))
    if isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = [_past_call(call, call_id) for call in turn["tool_calls"]]
    return turn


def plain_text(content: Any, field: str, attach: Attach | None = None, *, is_result: bool = False) -> str:
    """A string, or a list of parts that each have text, as any of the APIs spells them. With `attach`, images too.

    In a tool's result any other part becomes a placeholder. A client sends that result again in every later turn, so a
    refusal would end the conversation for good.
    """
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        raise InvalidRequest(f"{field} must be a string or a list of text parts.", field)
    texts = [_part_text(part, field, attach, is_result=is_result) for part in content]
    # A template puts nothing between an image and the text beside it.
    are_text = [not (attach and _is_image(part)) for part in content]
    return "".join(
        texts[:1] + ["\n" * all(pair) + text for pair, text in zip(pairwise(are_text), texts[1:], strict=True)]
    )


def _is_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") in _IMAGE_KINDS if "type" in part else any(key in part for key in _IMAGE_KINDS)


def _image_source(part: Mapping[str, Any]) -> object:
    """A URL or a Pillow image, if the part is sound."""
    given = next((part[key] for key in (*_IMAGE_KINDS, "source", "url") if part.get(key) is not None), None)
    if not isinstance(given, Mapping):
        return given
    return f"data:;base64,{given['data']}" if isinstance(given.get("data"), str) else given.get("url")


def _part_text(part: Mapping[str, Any], field: str, attach: Attach | None, *, is_result: bool) -> str:
    if attach and _is_image(part):
        return attach(_image_source(part), field, is_result)
    kind, source = part.get("type"), part["source"] if isinstance(part.get("source"), Mapping) else {}
    if isinstance(text := part.get("refusal") if part.get("text") is None else part["text"], str):
        return text
    if kind in ("document", "search_result"):
        body = source.get("data") if source.get("type") == "text" else (source or part).get("content")
        if isinstance(body, str | list):
            headings = [part[key] for key in ("title", "source", "context") if isinstance(part.get(key), str)]
            return "\n".join([*headings, plain_text(body, field, attach, is_result=is_result)])
    takes = f"this model takes only text{' and images' if attach else ''}"
    if is_result:
        return f"[{kind!s:.40} omitted: {takes}]"
    message = f"{field} has a part of the type {kind!r:.40}, but {takes}."
    raise InvalidRequest(message, field, "unsupported_parameter")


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


def simpler_forms(turns: Turns) -> Iterator[Turns]:
    """The same history for ever stricter templates."""
    for simplify in (with_one_system_turn, _one_by_one, _with_the_user_first):
        if (simpler := simplify(turns)) != turns:
            yield (turns := simpler)


def with_one_system_turn(turns: Turns) -> Turns:
    """Later instructions keep their place, as the user's words, so that the prompt's start stays cached."""
    count = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    first = [turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns[:count])}] if count else []
    return first + [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[count:]]


def without_system_turns(turns: Turns) -> Turns:
    """Instructions become the start of what the user says first."""
    first, *rest = turns = with_one_system_turn(turns)
    if first["role"] != "system":
        return turns
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [first | {"role": "user"}, *rest]


def with_instructions(turns: Turns, text: str) -> Turns:
    """They follow the client's own first ones."""
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _with_the_user_first(turns: Turns) -> Turns:
    """For a chat that opens with the assistant's greeting."""
    start = int(turns[0]["role"] == "system")
    is_greeting = start < len(turns) and turns[start]["role"] == "assistant"
    return turns[:start] + [{"role": "user", "content": ""}] * is_greeting + turns[start:]


def calls_of(turn: Message) -> list[Any]:
    calls = turn.get("tool_calls")
    return calls if turn["role"] == "assistant" and isinstance(calls, list) else []


def _one_by_one(turns: Turns) -> Turns:
    """For a template that wants roles to alternate, or only one call in a turn."""
    merged: Turns = []
    for turn in turns:
        before = merged[-1]["role"] if merged else None
        if before == turn["role"] == "assistant" and "tool_calls" not in merged[-1]:
            merged[-1] = turn | {"content": f"{merged[-1]['content']}\n\n{turn['content']}".lstrip("\n")}
        elif before in ("user", "tool") and turn["role"] == "user":
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn)
    return with_single_calls(merged)


def with_single_calls(turns: Turns) -> Turns:
    """Parallel calls become a turn each, with its result after it."""
    simple: Turns = []
    waiting: list[Any] = []
    for turn in turns:
        if turn["role"] != "tool":
            waiting = list(calls_of(turn))
            turn = turn | {"tool_calls": waiting[:1]} if waiting else turn
        elif waiting:  # a client may send results in any order
            ids = [call["id"] for call in waiting]
            call = waiting.pop(ids.index(turn["tool_call_id"]) if turn.get("tool_call_id") in ids else 0)
            caller = {"role": "assistant", "content": ""} if simple[-1]["role"] == "tool" else simple.pop()
            simple.append(caller | {"tool_calls": [call]})
        simple.append(turn)
    return simple
