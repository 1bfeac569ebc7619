"""JSON Schema's keywords. One that is not listed here says nothing about a value."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
"""They apply other schemas to the same value."""
ONE_SCHEMA = ("items", "additionalProperties")
LIST_OF_SCHEMAS = ("prefixItems", "allOf", "anyOf", "oneOf")
MAP_OF_SCHEMAS = ("properties", "patternProperties")
# In this order, a keyword is less likely to be at fault than those after it, and needs none of them.
ENFORCED = (
    *("type", "properties", "patternProperties", "prefixItems", "items", "required", "additionalProperties"),
    *("$ref", "anyOf", "allOf", "const", "enum", *COUNTS, "format", *BOUNDS, "pattern", "oneOf"),
)
SINCE_2019 = (
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
NEVER_ENFORCED = ("uniqueItems", "contains", "propertyNames", "dependencies", "not", "if", *SINCE_2019)
FOR_THE_REST = {"properties": "additionalProperties", "patternProperties": "additionalProperties"}
FOR_THE_REST |= {"prefixItems": "items"}
"""Without the first, the second would apply to more, so they are left out together."""
MAY_ADD_PROPERTIES = (*APPLICATORS, "if", "dependencies", "dependentSchemas", "propertyNames", "unevaluatedProperties")

_OF_TYPE = {
    "object": "properties patternProperties additionalProperties required minProperties maxProperties propertyNames "
    "dependencies dependentRequired dependentSchemas unevaluatedProperties",
    "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    "string": "pattern format minLength maxLength",
    "number": " ".join(BOUNDS),
}
_TYPE_OF = {keyword: kind for kind, keywords in _OF_TYPE.items() for keyword in keywords.split()}
_FORMS: dict[str, type] = {"enum": list, "$ref": str, "pattern": str, "format": str}
_FORMS |= dict.fromkeys(LIST_OF_SCHEMAS, list) | dict.fromkeys(MAP_OF_SCHEMAS, dict)


def types_of(schema: Mapping[str, Any]) -> list[str]:
    given = schema.get("type", TYPES)
    return [given] if isinstance(given, str) else list(given)


def applies(keyword: str, types: list[str]) -> bool:
    kind = _TYPE_OF.get(keyword)
    return kind is None or kind in types or (kind == "number" and "integer" in types)


def is_well_formed(keyword: str, value: Any) -> bool:
    if keyword in BOUNDS or keyword in COUNTS:
        if type(value) not in (int, float) or not abs(value) < math.inf:
            return False
        return bool(value >= 0 and value == int(value) if keyword in COUNTS else value or keyword != "multipleOf")
    if keyword == "type":
        return value in TYPES or (isinstance(value, list) and bool(value) and all(name in TYPES for name in value))
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    return isinstance(value, _FORMS.get(keyword, object))


def subschemas(keyword: str, value: Any) -> Iterator[Any]:
    """Of a keyword that is enforced and well formed."""
    if keyword in MAP_OF_SCHEMAS:
        yield from value.values()
    elif keyword in LIST_OF_SCHEMAS:
        yield from value
    elif keyword in ONE_SCHEMA:
        yield value
