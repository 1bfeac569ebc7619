"""Finds the keywords that keep a schema from compiling, by trying its parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from baton.text.schemas.keywords import ENFORCED
from baton.text.schemas.schema import Node, Schema

Problem = Callable[[dict[str, Any]], str]
"""Why a schema does not compile, or nothing."""


def repair(schema: Schema, start: Node, problem: Problem) -> None:
    """Loosen those keywords, or refuse the first if the schema is strict."""

    def fails(node: Node, *, stubbed: bool) -> str:
        return problem(schema.standalone(node, stubbed=stubbed))

    if not fails(start, stubbed=False):
        return
    # First each definition apart from the others, or every reference to a bad one would seem to be bad too.
    for node in (start, *schema.standalone(start).get("$defs", {}).values()):
        if isinstance(node, Node):
            _descend(schema, node, partial(fails, stubbed=True), {id(each) for each in schema.definitions.values()})
    _descend(schema, start, partial(fails, stubbed=False), set())


def _descend(schema: Schema, node: Node, fails: Callable[[Node], str], seen: set[int]) -> None:
    seen.add(id(node))
    if not fails(node):
        return
    for child in schema.children(node):
        if id(child) not in seen:
            _descend(schema, child, fails, seen)
    if not fails(node):
        return
    kept = Node(node.path)
    for keyword in ENFORCED:
        if keyword in node:
            kept[keyword] = node[keyword]
            if cause := fails(kept):
                del kept[keyword]
                schema.loosen(node, keyword, cause)
