"""A chat's tools, and which of them its answer may or must call."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from baton.config.logs import notices
from baton.core.errors import InvalidRequest
from baton.text.tools.interface import CallFormat, Tool
from baton.text.turn import Turn
from baton_router.api.parsing.bodies import Items, Json, Object, unsupported

MAX_TOOLS = 1024
# Anything that can stand bare in each format of calls.
_NAME = re.compile(r'[^\s<>{}\[\]"]{1,256}')
# How the types of OpenAI's built-in tools and Anthropic's server tools begin. Anthropic's dated `computer` is neither.
_HOSTED = re.compile(
    "advisor|apply_patch|clock|code_execution|code_interpreter|computer(?!_[0-9]|_toolset)|file_search|image_generation"
    "|local_shell|mcp|programmatic_tool_calling|shell|tool_search|video_read|web_fetch|web_search"
)


def hosted_kind(tool_type: object) -> str | None:
    """Such as `web_search`, for the type of a tool that only its vendor can run, or of a call to one."""
    match = isinstance(tool_type, str) and _HOSTED.match(tool_type)
    return match[0] if match else None


class Function(Object):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False


class FunctionTool(Object):
    type: str = "function"
    function: Function | None = None

    def checked(self, field: str) -> Function:
        if self.type != "function":
            raise unsupported(field, f"the type {self.type!r}")
        if not (self.function and _NAME.fullmatch(self.function.name)):
            raise InvalidRequest(f"{field} needs a function's name, with no space, quote or bracket in it.", field)
        return self.function


class AllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool]


class ChosenTools(FunctionTool):
    allowed_tools: AllowedTools | None = None


class ToolFields(Object):
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True

    def described_tools(self) -> list[Json]:
        """For the chat template, with every key that one may look for."""
        return [
            {
                "type": "function",
                "function": {
                    "name": function.name,
                    "description": function.description,
                    "parameters": function.parameters or {"type": "object", "properties": {}},
                },
            }
            for function in self._functions().values()
        ]

    def with_calls(self, turn: Turn, call_format: CallFormat) -> Turn:
        tools = {
            function.name: Tool(function.name, function.parameters, function.strict, field)
            for field, function in self._functions().items()
        }
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            mode, names = choice, list(tools)
        elif choice.allowed_tools:
            mode = choice.allowed_tools.mode
            allowed = [tool for tool in choice.allowed_tools.tools if not hosted_kind(tool.type)]
            names = [tool.checked("tool_choice").name for tool in allowed]
        else:
            mode, names, parallel = "required", [choice.checked("tool_choice").name], False
        if unknown := [name for name in names if name not in tools]:
            raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not in tools.", "tool_choice")
        if mode == "required" and not names:
            raise InvalidRequest("tool_choice requires a call, but there are no tools.", "tool_choice")
        if mode == "none" or not names:
            return turn
        return replace(
            turn,
            call_format=call_format,
            tools={name: tools[name] for name in names},
            must_call=mode == "required",
            is_narrowed=len(set(names)) < len(tools),
            parallel_calls=parallel,
        )

    def _functions(self) -> dict[str, Function]:
        """By their fields. Clients offer hosted tools unasked, so a refusal would shut those clients out."""
        functions = {}
        for index, tool in enumerate(self.tools):
            if kind := hosted_kind(tool.type):
                notices.warning("Baton cannot run the hosted tool %s, so it is left out of prompts.", kind)
            else:
                functions[f"tools[{index}]"] = tool.checked(f"tools[{index}]")
        return functions
