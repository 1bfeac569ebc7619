"""Guided decoding. The model is random, so only the grammar can make an answer valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from baton import StructuredOutputsParams
from tests.support.fleet import serve
from tests.support.tiny import byte_tokens
from tests.support.turns import TOOLS

HELLO = [{"role": "user", "content": "Give me something that fits, and nothing else."}]
SHORT, DIGIT = {"type": "string", "maxLength": 5}, {"type": "integer", "minimum": -3, "maximum": 12}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties][:1], "additionalProperties": False}


def few(items, **more):
    return {"type": "array", "items": items, "maxItems": 3} | more


SCHEMAS = [
    closed(name=SHORT, age=DIGIT),
    closed(outer=closed(inner=few(DIGIT)), flag={"type": "boolean"}),
    closed(**{'a "b"\n': {"const": "你好🙂"}, "when": {"type": "string", "format": "date"}}),
    closed(left={"$ref": "#/$defs/leaf"}, right={"$ref": "#/$defs/leaf"}) | {"$defs": {"leaf": few({"type": "null"})}},
    few(closed(id={"type": "string", "format": "uuid"}), minItems=1),
    {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2},
    {"enum": ["red", 1.5, None, {"a": [1]}]},
    {"anyOf": [SHORT, DIGIT, few(SHORT)]},
    {"oneOf": [closed(cat={"const": 1}), {"type": "boolean"}]},
    {"allOf": [DIGIT, {"multipleOf": 3}]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4, "x-guidance": {"whitespace_flexible": True}},
]
REGEXES = [r"\d{3}-\d{4}", r"(yes|no)( please)?/[.!]", "[β-ω]{2,5}é", r"\w{1,6}@example\.(com|org)"]
SUMS = r"[0-9](\+[0-9]){0,3}"
OTHERS = [
    ({"guided_choice": ["a", "ab", "<b>", '"']}, 'a|ab|<b>|"'),
    ({"structured_outputs": {"choice": [f"n{index}" for index in range(3000)]}}, r"n[12]?\d{1,3}"),
    ({"guided_grammar": 'root ::= digit ("+" digit){0,3}\ndigit ::= [0-4]\n  | [5-9]'}, SUMS),
    ({"structured_outputs": {"grammar": '?start: "(" sum ")"\nsum: D ("+" D){0,3}\nD: /[0-9]/'}}, rf"\({SUMS}\)"),
]


def as_format(schema):
    described = {"name": "n", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def chat(fleet, **options):
    return fleet.client.chat.completions.create(model="tiny", messages=HELLO, extra_body=options).choices


def test_200_sampled_answers_under_20_grammars_end_by_themselves_and_are_valid(fleet):
    spellings = [as_format, lambda s: {"guided_json": json.dumps(s)}, lambda s: {"structured_outputs": {"json": s}}]
    cases = [(spellings[index % 3](schema), schema) for index, schema in enumerate(SCHEMAS)]
    cases += [({"guided_regex": regex}, regex) for regex in REGEXES] + OTHERS
    with fleet.counting() as growth, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda case: chat(fleet, n=10, seed=1, max_tokens=999, **case[0]), cases))
    assert sum(map(len, replies)) == 200
    assert len({choice.message.content for choices in replies for choice in choices}) > 100
    assert growth["prefill-0"]["generated_tokens"] == 200
    for (_, rule), choices in zip(cases, replies, strict=True):
        for choice in choices:
            assert choice.finish_reason == "stop"
            if isinstance(rule, str):
                assert re.fullmatch(rule, choice.message.content)
            else:
                jsonschema.validate(json.loads(choice.message.content), rule, format_checker=jsonschema.FormatChecker())


def test_a_grammar_spans_the_handoff_as_if_there_were_none(fleet, colocated):
    prompt, params = "the runner " * 20, {"n": 3, "seed": 4, "max_tokens": 200, "presence_penalty": 1}
    expected = colocated(prompt, structured_outputs=StructuredOutputsParams(json=SCHEMAS[1]), **params)
    reply = fleet.complete(prompt, guided_json=SCHEMAS[1], **params)
    assert [choice.text for choice in reply.choices] == [answer.text for answer in expected]


def test_a_model_that_would_rather_write_spaces_still_ends(fleet, tiny_tokenizer):
    bias = dict.fromkeys(byte_tokens(tiny_tokenizer, " \n\t\r"), 100)
    [choice] = chat(fleet, logit_bias=bias, max_tokens=99, **as_format(closed(a=few(DIGIT), b=DIGIT)))
    assert choice.finish_reason == "stop"


def test_min_tokens_and_ignore_eos_yield_to_a_grammars_end(fleet):
    [short] = chat(fleet, guided_choice=["a"], min_tokens=9, ignore_eos=True, max_tokens=20)
    assert (short.message.content, short.finish_reason) == ("a", "stop")
    assert all(len(choice.message.content) >= 9 for choice in chat(fleet, guided_regex="z{0,12}", min_tokens=9, n=8))


def test_a_forced_call_needs_no_template_for_tools(fleet):
    [choice] = chat(fleet, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("now", "{}")]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.full
def test_tools_on_auto_with_a_format_give_a_call_or_text_that_fits(tiny_model):
    with serve(tiny_model, "--prefill", 0, "--tool-call-parser", "hermes", "--served-model-name", "tiny") as fleet:
        choices = chat(fleet, tools=TOOLS[1:], n=64, seed=1, temperature=9, max_tokens=999, **as_format({"const": 7}))
    answers = {(c.message.content, c.message.tool_calls and c.message.tool_calls[0].function.name) for c in choices}
    assert answers == {("7", None), (None, "now")}


def nested(depth):
    return {
        "allOf": [
            {"anyOf": [closed(**{f"{i}{j}": {}}) | {"additionalProperties": {}} for j in "abcdef"]}
            for i in range(depth)
        ]
    }


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (as_format({"$ref": "#"}), "no text fits"),
        (as_format({"enum": []}), "Unsatisfiable"),
        (as_format({"type": "string", "pattern": "("}), "unclosed group"),
        (as_format({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (as_format({"$ref": "other.json"}), "other.json"),
        (as_format(closed(**{f"p{index}": DIGIT for index in range(1001)})), "too big"),
        (as_format({"enum": list(range(10**5))}), "too big"),
        (as_format(nested(8)), "too large"),
        ({"response_format": {"type": "json_schema"}}, "no schema"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"guided_json": "{"}, "cannot be read"),
        ({"guided_json": "[]"}, "must be a JSON schema"),
        ({"guided_regex": "a(?=b)"}, "look-around"),
        ({"guided_choice": []}, "one or more"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_grammar": "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(9999))}, "too big"),
        ({"guided_regex": "a", "continue_final_message": True}, "continue"),
        ({"guided_grammar": "start: start"}, "no text fits"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "together"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "exactly one"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_grammar_that_cannot_be_enforced_gets_a_400_before_any_stream(fleet, fields, words):
    status, reply = fleet.call("/v1/chat/completions", {"messages": HELLO, "stream": True} | fields)
    assert (status, reply["error"]["param"]) == (400, next(iter(fields)))
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [as_format(closed(next={"$ref": "#"})), {"guided_regex": "((a{1000}){1000}){1000}"}],
    ids=["a cycle", "a billion letters"],
)
def test_a_grammar_with_no_end_runs_to_the_limit(fleet, fields):
    assert chat(fleet, max_tokens=30, **fields)[0].finish_reason == "length"
