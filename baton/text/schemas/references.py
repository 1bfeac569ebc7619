"""Finds what a `$ref` leads to, within one schema. Nothing is ever fetched."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

_VALUES = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}


def resolve(root: Any, pointer: str) -> Any:
    """What a pointer such as `#/$defs/name` leads to, or None."""
    start, *steps = unquote(pointer).split("/")
    target = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def below(path: str, key: str | int) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"


class References:
    """Also follows those that go by an `$id` or an `$anchor`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[tuple[str, str], tuple[Any, str]] = {("", ""): (root, "#")}
        self._bases: dict[str, str] = {}
        unseen: list[tuple[Any, str, str]] = [(root, "#", "")]
        while unseen:
            schema, path, base = unseen.pop()
            if isinstance(schema, list):
                unseen += [(each, below(path, index), base) for index, each in enumerate(schema)]
            elif isinstance(schema, dict):
                base = self._register(schema, path, base)
                for key, value in schema.items():
                    if key in _BY_NAME and isinstance(value, dict):
                        unseen += [(each, below(f"{path}/{key}", name), base) for name, each in value.items()]
                    elif key not in _VALUES and isinstance(value, dict | list):
                        unseen.append((value, below(path, key), base))

    def follow(self, reference: str, path: str) -> tuple[Any, str]:
        """The target of the reference that is at `path`, or None, and the target's own path."""
        address, fragment = _split(self._bases.get(path, ""), reference)
        if not unquote(fragment).startswith("/"):
            return self._named.get((address, fragment), (None, ""))
        document, start = self._named.get((address, ""), (None, ""))
        return resolve(document, f"#{fragment}"), start + unquote(fragment)

    def _register(self, schema: dict[str, Any], path: str, base: str) -> str:
        if isinstance(name := schema.get("$id", schema.get("id") if path == "#" else None), str):
            base, fragment = _split(base, name)
            self._named.setdefault((base, fragment), (schema, path))
        for anchor in (schema.get("$anchor"), schema.get("$dynamicAnchor")):
            if isinstance(anchor, str):
                self._named[base, anchor] = schema, path
        if base:
            self._bases[path] = base
        return base


def _split(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    with suppress(ValueError):
        address = urljoin(base, address) if address else base
    return address, fragment
