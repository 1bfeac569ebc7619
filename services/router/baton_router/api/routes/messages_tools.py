"""Which of Anthropic's tools are on offer, once a conversation has loaded, added and removed some."""

from collections.abc import Iterable, Iterator
from typing import Any

from baton_router.api.parsing.bodies import Json
from baton_router.api.parsing.tools import hosted_kind

TOOL_CHANGES = ("tool_addition", "tool_removal")


def offered_tools(declared: list[Json], blocks: Iterable[tuple[str, Json]], chosen: str) -> dict[str, Json]:
    """As a chat's tools, by their fields. `blocks` are the conversation's, each with its field."""
    # Without its hosted search, nothing would ever load a deferred tool.
    defers = not any(hosted_kind(tool.get("type")) == "tool_search" for tool in declared)
    tools = {f"tools[{index}]": tool for index, tool in enumerate(declared)}
    is_offered = {str(tool.get("name")): False for tool in declared if defers and tool.get("defer_loading")}
    fields = {str(tool.get("name")): field for field, tool in tools.items()}
    for field, block in blocks:
        if block.get("type") in TOOL_CHANGES and isinstance(tool := block.get("tool"), dict):
            if isinstance(definition := tool.get("definition"), dict):
                tool = definition
                tools.pop(fields.get(name := str(tool.get("name")), ""), None)
                tools[field], fields[name] = tool, field
            is_offered[str(tool.get("name"))] = block["type"] == "tool_addition"
        elif block.get("type") == "tool_result":
            is_offered |= dict.fromkeys(_referred_to(block.get("content")), True)
    is_offered[chosen] = True
    return {field: _as_chat_tool(tool) for field, tool in tools.items() if is_offered.get(str(tool.get("name")), True)}


def with_references_as_text(content: Any) -> Any:
    """Of a tool's result."""
    if not isinstance(content, list):
        return content
    return [{"text": f"Loaded the tool {part.get('tool_name')}."} if _is_reference(part) else part for part in content]


def _referred_to(content: Any) -> Iterator[str]:
    return (
        str(part.get("tool_name")) for part in (content if isinstance(content, list) else ()) if _is_reference(part)
    )


def _is_reference(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def _as_chat_tool(tool: Json) -> Json:
    if (kind := tool.get("type") or "custom") != "custom":
        return {"type": kind}
    return {"function": tool | {"parameters": tool.get("input_schema")}}
