"""Shows that no value fits two branches of a `oneOf`, which is then an `anyOf`. llguidance cannot, behind a `$ref`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from baton.text.schemas.keywords import types_of
from baton.text.schemas.references import resolve

Json = dict[str, Any]
_DEEPEST = 8


def are_disjoint(union: Json, source: Json, definitions: Mapping[str, Any]) -> bool:
    """A discriminator is made a required property, as OpenAPI says that it is. Pydantic's may have a default."""
    by_type: dict[str, list[tuple[int, Json]]] = defaultdict(list)
    for index, branch in enumerate(union["oneOf"]):
        for option in _options(branch, definitions):
            for kind in _kinds(option) & _kinds(union):
                by_type[kind].append((index, option))
    for kind, options in by_type.items():
        if len({index for index, _ in options}) == 1 or _differ(options):
            continue
        if kind != "object":
            return False
        required = set.intersection(*({*option.get("required", ())} for _, option in options))
        discriminator = resolve(source, "#/discriminator/propertyName")
        tags = sorted(required) + [discriminator] * isinstance(discriminator, str)
        tag = next((tag for tag in tags if _differ(_of_property(options, tag, definitions))), None)
        if tag is None:
            return False
        for _, option in options:
            option["required"] = list(dict.fromkeys([*option.get("required", ()), tag]))
    return True


def _kinds(schema: Json) -> set[str]:
    return {"number" if kind == "integer" else kind for kind in types_of(schema)}


def _options(schema: Any, definitions: Mapping[str, Any]) -> list[Json]:
    """Whatever fits the schema fits one of these."""
    options: list[Json] = []
    unseen, seen = [(schema, _DEEPEST)], set()
    while unseen:
        schema, depth = unseen.pop()
        if schema is False or id(schema) in seen:
            continue
        seen.add(id(schema))
        if schema is True or not depth:
            options.append({})
        elif schema.keys() & {"properties", "enum", "const"}:
            options.append(schema)
        elif "$ref" in schema:
            unseen.append((definitions[schema["$ref"]], depth - 1))
        elif inner := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]:
            unseen += [(each, depth - 1) for each in inner]
        else:
            options.append(schema)
    return options


def _of_property(options: list[tuple[int, Json]], name: Any, definitions: Mapping[str, Any]) -> list[tuple[int, Json]]:
    values = ((index, option.get("properties", {}).get(name, True)) for index, option in options)
    return [(index, option) for index, value in values for option in _options(value, definitions)]


def _differ(options: list[tuple[int, Json]]) -> bool:
    """Whether each lists its values, and no two branches list the same."""
    branch_of: dict[object, int] = {}
    for index, option in options:
        if not option.keys() & {"const", "enum"}:
            return False
        for value in option.get("enum", [option.get("const")]):
            if isinstance(value, dict | list) or branch_of.setdefault(value, index) != index:
                return False
    return True
