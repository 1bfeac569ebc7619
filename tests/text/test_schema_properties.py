"""Random schemas, with the jsonschema package as the judge of which values fit."""

import random

import pytest
from jsonschema import Draft202012Validator

from tests.support.schemas import PLACES, Grammars

VALUES = [None, True, -1, 0, 3, 4, 1.5, "", "a", "ab", "b1", "-b", [], [0], [3, 3], ["a", 4], [[]], {}]
VALUES += [{"a": 0}, {"a": "ab"}, {"b": 3}, {"c": "a"}, {"a": 3, "b": "a"}, {"a": 4, "c": 4}, {"a": {"a": 3}}]
# For each type: keywords that are enforced, and keywords that are not.
KEYWORDS = {
    "integer": ([{"minimum": 0}, {"maximum": 3}, {"multipleOf": 2}], [{"multipleOf": 2**31}, {"not": {"const": 3}}]),
    "string": (
        [{"minLength": 1}, {"maxLength": 2}, {"pattern": "^a|1$"}, {"pattern": "b"}],
        [{"pattern": "^(?!-)"}, {"format": "colour"}, {"not": {"const": "a"}}],
    ),
    "array": ([{"minItems": 1}, {"maxItems": 1}], [{"uniqueItems": True}, {"contains": {"const": 3}}]),
    "object": (
        [{"required": ["a"]}],
        [
            {"propertyNames": {"not": {"const": "b"}}},
            {"dependentRequired": {"a": ["b"]}},
            {"if": {"required": ["a"]}, "then": {"required": ["c"]}},
            {"patternProperties": {"^(?=c)": {"type": "string"}}},
        ],
    ),
}


def random_schemas(rng, depth, definitions):
    """A schema, and the same with only what can be enforced. `definitions` has a dict for each."""
    kind = rng.choice([*KEYWORDS, "enum", *["object", "anyOf", "oneOf", "$ref"] * bool(depth)])
    if kind == "enum":
        return ({"enum": rng.sample(VALUES, 4)},) * 2
    inner = [random_schemas(rng, depth - 1, definitions) if depth else (True, True) for _ in range(2)]
    if kind == "$ref":
        name = f"d{len(definitions[0])}"
        definitions[0][name], definitions[1][name] = inner[0]
        return ({"$ref": f"#/$defs/{name}"},) * 2
    if kind not in KEYWORDS:
        return {kind: [each for each, _ in inner]}, {"anyOf": [each for _, each in inner]}
    enforced, loosened = (rng.choice([{}, *options]) for options in KEYWORDS[kind])
    is_open = rng.random() < 0.5
    whole, rest = ({"type": kind} | _around(kind, each, is_open) | enforced for each in zip(*inner, strict=True))
    if "patternProperties" in loosened:
        rest["additionalProperties"] = True
    return loosened | whole, rest


def _around(kind, inner, is_open):
    if kind == "object":
        return {"properties": dict(zip("ab", inner, strict=True)), "additionalProperties": is_open}
    return {"items": inner[0]} if kind == "array" else {}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 400), marks=pytest.mark.full)], ids=str)
def test_loosening_forbids_nothing_that_fits_and_all_the_rest_holds(tiny_model, place, seeds):
    grammars = Grammars(tiny_model)
    for seed in seeds:
        definitions = {}, {}
        schemas = random_schemas(random.Random(seed), 2, definitions)
        whole, rest = (
            {"properties": {"x": schema}, "required": ["x"], "$defs": named}
            for schema, named in zip(schemas, definitions, strict=True)
        )
        allows = grammars.checker(place, whole)
        for value in ({"x": each} for each in VALUES):
            fits_whole, fits_rest = (Draft202012Validator(schema).is_valid(value) for schema in (whole, rest))
            assert fits_whole <= allows(value) <= fits_rest, (seed, value, whole)
