"""Follows the references in a JSON schema."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

# llguidance recurses through a schema, and a chain of 1,000 references overflows its stack and ends the process.
MAX_DEPTH = 400


def resolve(root: Any, pointer: str) -> Any:
    """What a `$ref` within the schema leads to, or None."""
    start, *steps = unquote(pointer).split("/")
    target = root if start == "#" else None
    for step in steps:
        children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return target


def is_too_deep(root: Any) -> bool:
    """Each object, list and reference is a level. A cycle is gone round once."""
    heights: dict[int, int] = {}

    def height(node: Any, room: int) -> int:
        if not (isinstance(node, Mapping | list) and room):
            return 0
        if id(node) not in heights:
            heights[id(node)] = most = 0
            children = [*node.values()] if isinstance(node, Mapping) else node
            if isinstance(node, Mapping) and isinstance(node.get("$ref"), str):
                children.append(resolve(root, node["$ref"]))
            for child in children:
                most = max(most, height(child, room - 1))
            heights[id(node)] = most + 1
        return heights[id(node)]

    return height(root, MAX_DEPTH + 1) > MAX_DEPTH
