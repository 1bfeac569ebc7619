"""Tools, calls and results as plain text, for a chat template that has no place for them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from baton.core.errors import InvalidRequest, first_line
from baton.text.history import Turns
from baton.text.tools.interface import CallFormat, to_json

_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


def describe_tools(tools: Sequence[Any], format: CallFormat) -> str:
    """With no tools, because the template lists them, it says only how to call one."""
    listing = f"You can call these tools:\n<tools>{to_json(list(map(_schema, tools)))}</tools>\n\n" if tools else ""
    return (
        f"{listing}When a tool can help, call it by writing exactly this form, with its name and arguments:\n"
        f"{format.write([_EXAMPLE])}\n"
        "Its result will come in the next message. When you need no tool, answer in plain words."
    )


def with_calls_as_text(turns: Turns, format: CallFormat, *, keep_results: bool) -> Turns:
    """Calls become the assistant's words, and each run of results that is not kept one message from the user."""
    plain: Turns = []
    calls: list[Any] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool" and not keep_results):
        if are_results:
            plain.append({"role": "user", "content": _write_results(list(run), calls)})
            continue
        for turn in run:
            if isinstance(turn.get("tool_calls"), list):
                calls = turn["tool_calls"]
                written = format.write([call["function"] for call in calls])
                turn = turn | {"content": f"{turn['content']}\n{written}" if turn["content"] else written}
                del turn["tool_calls"]
            plain.append(turn)
    return plain


def _write_results(results: Turns, calls: Sequence[Any]) -> str:
    """In plain words. After a result in tags, or with no request for an answer, SmolLM2 mostly calls again."""
    names = {call["id"]: call["function"]["name"] for call in calls if call["id"]}
    listed = (f"Result of {names.get(each.get('tool_call_id'), 'the call')}: {each['content']}\n\n" for each in results)
    return f"{''.join(listed)}If that is enough, answer me in plain sentences, using this result."


def _schema(tool: Any) -> Any:
    """Like a template, `LLM.chat` takes Python functions too."""
    match tool:
        case {"function": {"parameters": {"type": kind} as parameters} as function}:
            # Pydantic puts `properties` first, and a small model then takes that word for a parameter.
            return {**tool, "function": {**function, "parameters": {"type": kind, **parameters}}}
        case Mapping():
            return tool
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # it raises every kind
        message = f"tools must be dicts, or functions with type hints and a docstring: {first_line(error)}"
        raise InvalidRequest(message, "tools") from error
