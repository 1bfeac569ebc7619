"""Schemas with keywords that cannot be enforced, through each API to real workers."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import UUID4, BaseModel, Field

from tests.support.tiny import byte_tokens

HELLO = [{"role": "user", "content": "Hello"}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


ENFORCED = closed(
    set={"type": "array", "items": DIGIT, "maxItems": 2},
    map=closed(a=DIGIT),
    colour={"type": "string", "maxLength": 2},
    either={"anyOf": [DIGIT, DIGIT | {"minimum": 5}]},
)
HARD = closed(
    set=ENFORCED["properties"]["set"] | {"uniqueItems": True},
    map=closed(a=DIGIT | {"not": {"const": 3}}) | {"propertyNames": {"maxLength": 1}, "dependencies": {"b": ["a"]}},
    colour=ENFORCED["properties"]["colour"] | {"format": "colour"},
    either={"oneOf": ENFORCED["properties"]["either"]["anyOf"]},
)


def ask_for_text(fleet, api, **described):
    format = {"type": "json_schema", "name": "n"} | described
    fields = {
        "chat/completions": {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": format}},
        "responses": {"input": "Hello", "text": {"format": format}},
    }
    return fleet.call(f"/v1/{api}", fields[api])


@pytest.mark.parametrize(
    ("api", "field", "text_of"),
    [
        ("chat/completions", "response_format", lambda reply: reply["choices"][0]["message"]["content"]),
        ("responses", "text.format", lambda reply: reply["output"][-1]["content"][0]["text"]),
    ],
    ids=["chat", "responses"],
)
def test_a_format_is_loosened_unless_it_is_strict(fleet, api, field, text_of):
    for loose in ({}, {"strict": False}, {"strict": None}):
        status, reply = ask_for_text(fleet, api, schema=HARD, **loose)
        assert status == 200
        jsonschema.validate(json.loads(text_of(reply)), ENFORCED)
    status, reply = ask_for_text(fleet, api, schema=HARD, strict=True)
    assert status == 400
    assert reply["error"]["message"].startswith(f"{field} cannot be enforced: at #/properties/set/uniqueItems, ")
    fleet.wait_for_log("so its uniqueItems, which cannot be enforced, was left out")
    assert fleet.log.count("so its uniqueItems,") == 1


def force_call(fleet, api, schema, **more):
    function = {"name": "f", "parameters": schema} | more
    fields = {
        "chat/completions": {"messages": HELLO, "tools": [{"function": function}], "tool_choice": "required"},
        "responses": {"input": "Hello", "tools": [{"type": "function"} | function], "tool_choice": "required"},
        "messages": {
            "messages": HELLO,
            "max_tokens": 300,
            "tools": [{"name": "f", "input_schema": schema} | more],
            "tool_choice": {"type": "tool", "name": "f"},
        },
    }
    return fleet.call(f"/v1/{api}", fields[api] | {"parallel_tool_calls": False})


@pytest.mark.parametrize(
    ("api", "arguments_of"),
    [
        ("chat/completions", lambda reply: reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]),
        ("responses", lambda reply: reply["output"][-1]["arguments"]),
        ("messages", lambda reply: json.dumps(reply["content"][-1]["input"])),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_look_ahead_costs_a_forced_tool_only_its_pattern(fleet, api, arguments_of):
    cost = {"type": "string", "pattern": "^(?!-)[0-9]{1,3}$", "maxLength": 3}  # a random model needs the length
    schema = {"properties": {"item": {"enum": ["tea"]}, "cost": cost}, "required": ["item", "cost"]}
    status, reply = force_call(fleet, api, schema)
    assert status == 200
    arguments = json.loads(arguments_of(reply))
    assert ([*arguments], arguments["item"]) == (["item", "cost"], "tea")
    status, reply = force_call(fleet, api, schema, strict=True)
    assert status == 400
    assert reply["error"]["message"].startswith("tools[0] cannot be enforced: at #/properties/cost/pattern, ")


@pytest.mark.parametrize("schema", [{"uniqueItems": True}, {"multipleOf": 2147483648}], ids=str)
def test_the_fields_that_have_no_strict_refuse(fleet, schema):
    for field, value in (("guided_json", schema), ("structured_outputs", {"json": schema})):
        status, reply = fleet.call("/v1/completions", {"prompt": "Hi", field: value})
        assert (status, reply["error"]["param"], reply["error"]["code"]) == (400, field, "invalid_grammar")
        assert reply["error"]["message"].startswith(f"{field} cannot be enforced: at #/{next(iter(schema))}, ")


class Record(BaseModel):
    path: Annotated[Path, Field(json_schema_extra={"maxLength": 3})]
    id: UUID4
    data: Annotated[bytes, Field(max_length=3)]
    price: Decimal
    counts: Annotated[dict[Literal["a", "b"], int], Field(min_length=1)]


class Tagged(BaseModel):
    tags: set[int]


def test_the_openai_clients_parse(fleet, tiny_tokenizer):
    # With these, the random model writes a number wherever it may, and ends it at once.
    bias = {'"': 25, "1": 50, ",": 75, "}": 100}
    bias = {str(byte_tokens(tiny_tokenizer, text)[0]): value for text, value in bias.items()}
    parse = fleet.client.chat.completions.parse
    [choice] = parse(model="tiny", messages=HELLO, response_format=Record, logit_bias=bias, temperature=0).choices
    assert choice.message.parsed.id.version == 4
    with pytest.raises(openai.BadRequestError, match="#/properties/tags/uniqueItems"):  # parse() always sends strict
        parse(model="tiny", messages=HELLO, response_format=Tagged)


def test_1000_optional_properties_are_served(fleet, tiny_tokenizer):
    schema = closed(**{f"p{index}": {"type": "string"} for index in range(1000)}) | {"required": []}
    bias = dict.fromkeys(byte_tokens(tiny_tokenizer, '"9'), 100)
    [choice] = fleet.complete("Hi", guided_json=schema, logit_bias=bias, max_tokens=300, seed=1).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.text)
    jsonschema.validate(json.loads(choice.text), schema)
