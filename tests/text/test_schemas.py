"""Which keywords of a schema are enforced, left out and refused, in an answer and in each format of calls."""

import re
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, create_model

from baton.core.errors import InvalidRequest
from baton.text.schemas.schema import MAX_PROPERTIES, Schema
from tests.support.schemas import PLACES, Grammars

everywhere = pytest.mark.parametrize("place", PLACES)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
UUID = "3f2b8c1e-9d4a-4b6f-8a2c-1e5d7f9b0c3a"


@pytest.fixture(scope="module")
def grammars(tiny_model):
    return Grammars(tiny_model)


def order(cost):
    return {"type": "object", "properties": {"item": {"enum": ["tea"]}, "cost": cost}, "required": ["item", "cost"]}


def with_a(**keywords):
    return {"type": "object", "properties": {"a": INTEGER}} | keywords


@everywhere
@pytest.mark.parametrize(
    ("keyword", "cost", "good", "bad"),
    [
        ("pattern", STRING | {"pattern": "^(?!-)[0-9]{1,3}$", "maxLength": 3}, "12", "1234"),
        ("format", STRING | {"format": "money", "pattern": "^[0-9]+$"}, "12", "x"),
        ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["1"]),
        ("not", INTEGER | {"not": {"const": 3}, "minimum": 1}, 2, 0),
        ("multipleOf", INTEGER | {"multipleOf": 2**31, "minimum": 0}, 2**31, -(2**31)),
        ("oneOf", {"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 9}]}, 10, 0.5),
        ("propertyNames", with_a(propertyNames={"maxLength": 1}), {"a": 1, "b": 2}, {"a": "1"}),
        ("dependencies", with_a(dependencies={"a": {"required": ["b"]}}), {"a": 1, "b": 2}, {"a": "1"}),
        ("if", with_a(**{"if": {"required": ["a"]}, "then": {"required": ["b"]}}), {"a": 1, "b": 2}, {"a": "1"}),
        ("$ref", with_a(**{"$ref": "other.json"}), {"a": 1, "b": 2}, {"a": "1"}),
        (
            "patternProperties",
            with_a(patternProperties={"^(?=b)": INTEGER}, additionalProperties=False),
            {"a": 1, "b": 2},
            {"a": "1"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_is_left_out_on_its_own_or_refused_by_its_path(grammars, place, keyword, cost, good, bad):
    allows = grammars.checker(place, order(cost))
    assert allows({"item": "tea", "cost": good})
    for wrong in ({"item": "tea", "cost": bad}, {"item": "rum", "cost": good}, {"item": "tea"}):
        assert not allows(wrong)
    with pytest.raises(InvalidRequest, match=re.escape(f" at #/properties/cost/{keyword}, ")) as refusal:
        grammars.checker(place, order(cost), strict=True)
    assert refusal.value.param == ("response_format" if place == "answer" else "tools[0]")


@everywhere
@pytest.mark.parametrize(
    "keywords",
    [
        {"if": {"required": ["item"]}, "then": {"required": ["cups"]}},
        {"dependencies": {"item": ["cups"]}},
        {"oneOf": [{"required": ["cups"]}, {"required": ["pots"]}]},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_at_the_top_is_left_out_and_the_properties_that_it_asks_for_stay_possible(grammars, place, keywords):
    allows = grammars.checker(place, order(INTEGER) | keywords)
    assert [allows({"item": item, "cost": 1, "cups": 2}) for item in ("tea", "rum")] == [True, False]
    with pytest.raises(InvalidRequest, match=f" at #/{next(iter(keywords))}, "):
        grammars.checker(place, order(INTEGER) | keywords, strict=True)


@everywhere
def test_a_bad_keyword_in_a_definition_costs_its_users_nothing_else(grammars, place):
    code = STRING | {"pattern": "(?<!a)b", "maxLength": 2}
    link = {"type": "object", "properties": {"code": code, "next": {"$ref": "#/$defs/a~1b"}}, "required": ["code"]}
    schema = order({"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": link}}
    allows = grammars.checker(place, schema)
    values = ({"item": "tea", "cost": {"code": "b", "next": inner}} for inner in ({"code": "b"}, {"code": "bbb"}, {}))
    assert [*map(allows, values)] == [True, False, False]
    with pytest.raises(InvalidRequest, match=re.escape("#/$defs/a~1b/properties/code/pattern, ")):
        grammars.checker(place, schema, strict=True)


@everywhere
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
@pytest.mark.parametrize(
    ("cost", "good", "bad"),
    [
        (STRING | {"pattern": "^a|b$"}, "xb", "bx"),
        (STRING | {"pattern": "[0-9]/"}, "a1/b", "a/b"),
        (STRING | {"format": "date-time"}, "2024-02-29T23:59:00.5+01:00", "2024-04-31T00:00:00Z"),
        (STRING | {"format": "ipv6"}, "fe80::1", "fe80::1::2"),
        (STRING | {"format": "duration"}, "P1DT2M", "PT"),
        (STRING | {"format": "base64", "pattern": "^Y"}, "YQ==", "YQ="),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (INTEGER | {"multipleOf": 10**6}, 2 * 10**6, 10**5),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        (with_a(unevaluatedProperties=False), {"a": 1}, {"b": 1}),
        ({"$ref": "#digit", "$defs": {"d": INTEGER | {"$anchor": "digit", "maximum": 9}}}, 9, 10),
        ({"anyOf": [{"enum": [{"b": 1}, -1]}, STRING]}, -1, 1),
        ({"anyOf": [{"const": {"b": 1}}, with_a(minProperties=1, additionalProperties=False)]}, {"a": 1}, {"b": 2}),
    ],
    ids=str,
)
def test_what_is_enforced_does_not_depend_on_strict(grammars, place, strict, cost, good, bad):
    allows = grammars.checker(place, order(cost), strict=strict)
    assert [allows({"item": "tea", "cost": value}) for value in (good, bad)] == [True, False]


class Size(Enum):
    SMALL = "small"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


@everywhere
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (set[int], [1, 2], [["a"]]),
        (Path, "a/b.txt", []),
        (UUID4, UUID, [UUID.replace("-4", "-1")]),
        (bytes, "x", []),
        (Decimal, "1.50", [True]),
        (dict[Literal["a", "b"], int], {"b": 1}, [{"c": 1}, {"b": "1"}]),
        (dict[Size, int], {"small": 1}, [{"big": 1}]),
        (dict[date, int], {"2024-02-03": 1}, [{"today": 1}]),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, [{"kind": "fox"}]),
    ],
    ids=["set", "Path", "UUID4", "bytes", "Decimal", "Literal keys", "Enum keys", "date keys", "tagged union"],
)
def test_everyday_pydantic_types(grammars, place, kind, good, bad):
    model = create_model("Model", x=kind)
    model(x=good)
    for strict in (False,) if kind == set[int] else (False, True):
        allows = grammars.checker(place, model.model_json_schema(), strict=strict)
        assert allows({"x": good})
        assert not any(allows({"x": value}) for value in (*bad, [[]]))


PRIMES = {"multipleOf": 9973}, {"multipleOf": 9967}
CHOICES = [{"anyOf": [{"required": [f"{level}{name}"]} for name in "abcdef"]} for level in range(12)]


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"multipleOf": 2147483648}, "#/multipleOf"),
        (INTEGER | {"multipleOf": 2**28, "minimum": 0, "maximum": 2**40}, "#/multipleOf"),
        ({"items": {"multipleOf": 0.123456789}}, "#/items/multipleOf"),
        ({"multipleOf": 1e-300}, "#/multipleOf"),
        ({"anyOf": [{"multipleOf": 20011}, {"multipleOf": 20021}]}, "#/anyOf/1/multipleOf"),
        ({"allOf": [*PRIMES]}, "#/allOf/1"),
        ({"allOf": [{"properties": {"a": PRIMES[0]}}, {"additionalProperties": PRIMES[1]}]}, "#/allOf/1"),
        ({"allOf": CHOICES}, "#/allOf/5"),
        ({"minItems": 10**9}, "#/minItems"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_costly_keyword_is_found_with_no_compiler(grammars, schema, path):
    with pytest.raises(InvalidRequest, match=f"guided_json cannot be enforced: at {path}, "):
        Schema(schema, "guided_json", strict=True)
    allows = grammars.checker("answer", order(schema))
    assert [allows({"item": item, "cost": 0}) for item in ("tea", "rum")] == [True, False]


@pytest.mark.parametrize("place", ["qwen xml", "gemma 4"])
def test_a_bare_string_loses_only_the_keyword_that_is_too_costly_there(grammars, place):
    allows = grammars.checker(place, order(STRING | {"minLength": 10**6, "pattern": "^a+$"}))
    assert [allows({"item": "tea", "cost": value}) for value in ("a", "b")] == [True, False]


@pytest.mark.parametrize("place", PLACES[1:])
def test_a_call_may_have_as_many_optional_properties_as_the_limit_says(grammars, place):
    properties = {f"p{index:04}": STRING for index in range(MAX_PROPERTIES)}
    assert grammars.checker(place, {"properties": properties})({"p0001": "a", "p0999": "b"})
    with pytest.raises(InvalidRequest, match="an object may have 1000 properties"):
        grammars.checker(place, {"properties": properties | {"more": STRING}})
