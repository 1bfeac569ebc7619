"""Tools, calls and results as plain text, for a chat template that has no place for them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from baton.core.errors import InvalidRequest, first_line
from baton.text.history import Turns
from baton.text.tools.gemma import Gemma4
from baton.text.tools.interface import CallFormat
from baton.text.tools.json_calls import Hermes, Llama3, Mistral
from baton.text.tools.qwen_xml import QwenXml

Call = Mapping[str, Any]
"""A `name` and its `arguments`."""

_json = partial(json.dumps, ensure_ascii=False, default=str)
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


def describe_tools(tools: Sequence[Any], format: CallFormat) -> str:
    """With no tools, because the template lists them, it says only how to call one."""
    listing = f"You can call these tools:\n<tools>{_json(list(map(_schema, tools)))}</tools>\n\n" if tools else ""
    return (
        f"{listing}When a tool can help, call it by writing exactly this form, with its name and arguments:\n"
        f"{write_calls([_EXAMPLE], format)}\n"
        "Its result will come in the next message. When you need no tool, answer in plain words."
    )


def with_calls_as_text(turns: Turns, format: CallFormat) -> Turns:
    """Calls become the assistant's words, and each run of results one message from the user."""
    plain: Turns = []
    calls: list[Any] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            plain.append({"role": "user", "content": _write_results(list(run), calls)})
            continue
        for turn in run:
            if isinstance(turn.get("tool_calls"), list):
                calls = turn["tool_calls"]
                written = write_calls([call["function"] for call in calls], format)
                turn = turn | {"content": f"{turn['content']}\n{written}" if turn["content"] else written}
                del turn["tool_calls"]
            plain.append(turn)
    return plain


def write_calls(calls: Sequence[Call], format: CallFormat) -> str:
    """As the format's parser reads them and its grammar allows them."""
    match format:
        case Hermes(as_list=True):
            return f"<tool_call>{_json(calls)}</tool_call>"
        case Hermes():
            return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)
        case Llama3():
            objects = (_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls)
            return format.opener + "; ".join(objects)
        case Mistral(names_first=True):
            return "".join(f"[TOOL_CALLS]{call['name']}[ARGS]{_json(call['arguments'])}" for call in calls)
        case Mistral():
            return f"[TOOL_CALLS]{_json(calls)}"
        case QwenXml():
            return "\n".join(map(_xml_call, calls))
        case Gemma4():
            return "".join(f"<|tool_call>call:{call['name']}{_gemma(call['arguments'])}<tool_call|>" for call in calls)
    raise NotImplementedError(type(format))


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


def _xml_call(call: Call) -> str:
    bare = partial(re.sub, "[<>]", "")  # or the bracket after a name could complete a special token
    parameters = "".join(
        f"<parameter={bare(str(key))}>\n{value if isinstance(value, str) else _json(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"<tool_call>\n<function={bare(call['name'])}>\n{parameters}</function>\n</tool_call>"


def _gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)
