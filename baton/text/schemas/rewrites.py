"""Says the same in keywords that llguidance knows. No rewrite changes which values fit."""

from collections.abc import Callable
from typing import Any

from baton.text.schemas.formats import ANY_STRING, AS_PATTERNS, BUILT_IN
from baton.text.schemas.keywords import APPLICATORS

Json = dict[str, Any]

# Some versions of Pydantic give a Decimal this.
_WITHOUT_LOOK_AHEAD = {r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$"}
_BEYOND_ANY_ANSWER = 2**31
_IN_PLACE = {*APPLICATORS, "if", "dependentSchemas", "dependencies", "contains", "$dynamicRef", "$recursiveRef"}
_ON_STRINGS = {*_IN_PLACE, "enum", "const", "not", "pattern", "format", "minLength", "maxLength"} - {"contains"}


def rewritten(given: Json, follow: Callable[[Json], Any]) -> tuple[Json, dict[str, str]]:
    """With the first name of each keyword that has a new one. `follow` gives the target of `propertyNames`' `$ref`."""
    schema = {keyword: value for keyword, value in given.items() if not _says_nothing(keyword, value, given)}
    origins: dict[str, str] = {}

    def rename(old: str, new: str) -> None:
        if old in schema:
            schema[new], origins[new] = schema.pop(old), old

    if isinstance(schema.get("items"), list):  # as drafts before 2020 have it
        rename("items", "prefixItems")
        rename("additionalItems", "items")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True:  # draft 4
            del schema[exclusive]
            rename(bound, exclusive)
    for old, new in (("unevaluatedItems", "items"), ("unevaluatedProperties", "additionalProperties")):
        if old in schema and new in schema:
            del schema[old]
        elif old in schema and not schema.keys() & _IN_PLACE:
            rename(old, new)
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _WITHOUT_LOOK_AHEAD.get(pattern, pattern)
    if isinstance(format := schema.get("format"), str) and format in AS_PATTERNS:
        spelled = {"pattern": f"^({AS_PATTERNS[format]})$"}
        if "pattern" not in schema or "allOf" not in schema:
            del schema["format"]
            schema |= {"allOf": [spelled]} if "pattern" in schema else spelled
    if isinstance(names := schema.get("propertyNames"), dict):
        if names.keys() & _ON_STRINGS == {"$ref"}:
            names = follow(names)
        if isinstance(names, dict) and (keywords := _naming(names, schema)) is not None:
            del schema["propertyNames"]
            schema |= keywords
            origins |= dict.fromkeys(keywords.keys() & {"patternProperties"}, "propertyNames")
    return schema, origins


def _says_nothing(keyword: str, value: Any, schema: Json) -> bool:
    match keyword:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "exclusiveMinimum" | "exclusiveMaximum" | "not":
            return value is False
        case "maxLength" | "maxItems" | "maxProperties":
            return isinstance(value, int | float) and value >= _BEYOND_ANY_ANSWER
        case "format":
            return value in ANY_STRING
        case "if":
            return "then" not in schema and "else" not in schema
        case "propertyNames" | "unevaluatedItems" | "unevaluatedProperties":
            return value is True or value == {}
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value == {})
    return False


def _naming(names: Json, schema: Json) -> Json | None:
    """What says the same as `propertyNames`, if anything does."""
    said, listed = names.keys() & _ON_STRINGS, schema.get("properties", {})
    other = schema.get("additionalProperties", True)
    if names.get("type", "string") != "string":
        return None
    if not said:
        return {}
    if "patternProperties" in schema or not isinstance(listed, dict):
        return None
    if said in ({"enum"}, {"const"}):
        keys = names.get("enum", [names.get("const")])
        if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
            return None
        return {"properties": {key: listed.get(key, other) for key in keys}, "additionalProperties": False}
    pattern = names["pattern"] if said == {"pattern"} else None
    if said == {"format"} and (spelled := (BUILT_IN | AS_PATTERNS).get(str(names["format"]))):
        pattern = f"^({spelled})$"
    if isinstance(pattern, str) and not listed:
        return {"patternProperties": {pattern: other}, "additionalProperties": False}
    return None
