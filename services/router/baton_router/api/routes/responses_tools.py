"""The Responses API's tools as plain functions, which are all that a model is shown, and their calls the way back."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from baton.core.errors import InvalidRequest
from baton_router.api.parsing.bodies import Json

# A custom tool takes free text, so its function has this one parameter.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Functions:
    def __init__(self, lists: Mapping[str, Any]) -> None:
        """`lists` are the request's lists of tools, by their fields."""
        self._names: dict[tuple[str | None, str], str] = {}
        self._callees: dict[str, Callee] = {}
        found = [each for field, tools in lists.items() for each in _flatten(tools, field, {})]
        # Those outside a namespace are named first, so that they keep their names.
        for _, tool, namespace in sorted(found, key=lambda each: bool(each[2])):
            if _is_callable(tool):
                self._add(Callee(tool["name"], namespace.get("name"), tool.get("type") == "custom"))
        self.chat_tools = {field: self._as_chat_tool(tool, namespace) for field, tool, namespace in found}
        """By their fields in the request."""

    def name(self, item: Json) -> Any:
        """What the model calls the tool that a past call or a `tool_choice` names."""
        name, namespace = item.get("name"), item.get("namespace") or None
        if not (isinstance(name, str) and isinstance(namespace, str | None)):
            return name
        if (namespace, name) in self._names:
            return self._names[namespace, name]
        if namespace:
            return _joined(namespace, name)
        callee = self.callee(name)
        return self._names.get((callee.namespace, callee.name), name)

    def callee(self, written: str) -> Callee:
        """Models also leave the namespace out, or join it with a dot."""
        if written in self._callees:
            return self._callees[written]
        fitting = [each for each in self._callees.values() if written in (each.name, f"{each.namespace}.{each.name}")]
        return fitting[0] if len(fitting) == 1 else Callee(written)

    def choice(self, choice: str | Json) -> str | Json:
        """A chat's `tool_choice`."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") == "allowed_tools":
            allowed = _flatten(choice.get("tools"), "tool_choice", {})
            tools = [self._reference({"namespace": namespace.get("name")} | tool) for _, tool, namespace in allowed]
            return {"allowed_tools": choice | {"tools": tools}}
        return self._reference(choice)

    def _add(self, callee: Callee) -> None:
        key = callee.namespace, callee.name
        name = self._names.get(key) or (_joined(callee.namespace, callee.name) if callee.namespace else callee.name)
        while key not in self._names and name in self._callees:
            name += "_"
        self._names[key], self._callees[name] = name, callee

    def _reference(self, tool: Json) -> Json:
        return {"function": {"name": self.name(tool)}} if _is_callable(tool) else {"type": tool.get("type")}

    def _as_chat_tool(self, tool: Json, namespace: Json) -> Json:
        if not _is_callable(tool):
            return {"type": tool.get("type")}
        notes = [namespace.get("description"), tool.get("description")]
        if tool.get("type") == "custom":
            format = tool["format"] if isinstance(tool.get("format"), dict) else {}
            if format.get("definition"):
                notes.append(f"The input must match this {format.get('syntax')} grammar:\n{format['definition']}")
            tool = tool | {"parameters": _CUSTOM_PARAMETERS}
        name, description = self._names[namespace.get("name"), tool["name"]], "\n".join(map(str, filter(None, notes)))
        return {"function": tool | {"name": name, "description": description}}


def custom_input(arguments: str) -> str:
    """The text in a custom tool's call, even if it was cut short or the model chose another name for it."""
    with suppress(ValueError):
        values = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(values, dict):
            texts = [value for value in (values.get(CUSTOM_INPUT), *values.values()) if isinstance(value, str)]
            return texts[0] if texts else arguments * bool(values)
    return arguments


def _flatten(tools: Any, field: str, namespace: Json) -> Iterator[tuple[str, Json, Json]]:
    """Each tool with its field and its namespace."""
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InvalidRequest(f"{field} must hold a list of tools.", field)
    for index, tool in enumerate(tools):
        place = f"{field}[{index}]"
        if tool.get("type") != "namespace" or namespace:
            yield place, tool, namespace
        elif isinstance(tool.get("name"), str) and tool["name"]:
            yield from _flatten(tool.get("tools"), f"{place}.tools", tool)
        else:
            raise InvalidRequest(f"{place} needs a name for its namespace.", place)


def _is_callable(tool: Json) -> bool:
    return tool.get("type") in (None, "function", "custom") and isinstance(tool.get("name"), str)


def _joined(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}"
