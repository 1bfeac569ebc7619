"""Parsing reasoning and tool calls, and the grammars that force them."""

# ruff: noqa: RUF001 - DeepSeek's tags have the wide bar

import json
import random
from copy import deepcopy
from dataclasses import replace
from typing import get_args

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import SamplingParams, StructuredOutputsParams
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.grammar import GrammarCompiler
from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Output
from baton.text.answer import Answer
from baton.text.grammar import GrammarWriter
from baton.text.message import Kind
from baton.text.parsers import ReasoningParser, ToolParser
from baton.text.reasoning import THINK_TAGS, THOUGHT_CHANNEL, choose_reasoning
from baton.text.tokenizer import Tokenizer
from baton.text.tools import choose_format
from baton.text.tools.interface import Tool
from baton.text.turn import Thinking, Turn, TurnReader
from tests.support.tiny import EOS
from tests.support.turns import CALLS, WEATHER
from tests.text.formats import FORMATS, with_tag_tokens

TOOLS = {"weather": Tool("weather", WEATHER), "now": Tool("now", {})}


def format_of(name):
    return choose_format(FORMATS[name][0], "pythonic" if name == "pythonic" else None)


def turn_in(format, **options):
    return Turn(call_format=format_of(format), **{"tools": TOOLS} | options)


def read(turn, pieces):
    reader, streamed = TurnReader(turn), []
    for piece in pieces:
        if not reader.is_over:
            reader.feed(piece)
        streamed += reader.take_events()
    reader.end("")
    streamed += reader.take_events()
    parts = reader.message.parts
    assert [part for part, _, is_first in streamed if is_first] == parts
    assert ["".join(text for each, text, _ in streamed if each is part) for part in parts] == [p.text for p in parts]
    return [(part.name or part.kind, part.text) for part in parts]


@pytest.mark.parametrize("format", FORMATS)
def test_calls_after_reasoning_and_text_split_at_any_character(format):
    text = f"<think>\nHm.\n\nSo.\n</think>\n\nOne moment.\n{FORMATS[format][1]}\n"
    whole = read(turn_in(format), [text])
    assert whole[:2] == [(Kind.REASONING, "Hm.\n\nSo."), (Kind.TEXT, "One moment.")]
    assert [(name, json.loads(arguments)) for name, arguments in whole[2:]] == CALLS
    assert read(turn_in(format), text) == whole
    for cut in range(len(text)):
        assert read(turn_in(format), [text[:cut], text[cut:]]) == whole


FRAGMENTS = [*'{}[]",:;\\ \n<x', "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "now"]
FRAGMENTS += ['{"name": "now"', ', "arguments": ', "<function=weather>", "<parameter=city>", "<parameter=days>"]
FRAGMENTS += ["</parameter>", "</function>", "<|python_tag|>", *(answer for _, answer in FORMATS.values())]
FRAGMENTS += ["<|tool_call>call:now", "<tool_call|>", '<|"|>', "{a:", "1", "<|channel>", "thought", "<channel|>"]
FRAGMENTS += ["<|tool_call_start|>[now(", "a='", "'", ")", "=", "\\u00", "e9", "<arg_key>a</arg_key>", "<arg_value>"]
FRAGMENTS += [
    half for _, answer in FORMATS.values() for half in (answer[: len(answer) // 2], answer[len(answer) // 2 :])
]


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from([*FORMATS]), st.sampled_from(Thinking), st.booleans(), st.lists(st.sampled_from(FRAGMENTS)))
def test_any_jumble_is_parsed_alike_whole_and_by_character(format, thinking, parallel, fragments):
    reasoning = THOUGHT_CHANNEL if format == "gemma 4" else THINK_TAGS
    turn, text = turn_in(format, thinking=thinking, reasoning=reasoning, parallel_calls=parallel), "".join(fragments)
    assert read(turn, text) == read(turn, [text]) == read(turn, fragments)


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "now"}</tool_call>', [("now", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}</tool_call>', [("now", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>\nDone.\n', [("now", "{}"), (Kind.TEXT, "Done.\n")]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "b', [("now", '{"a": "b')]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": 1</tool_call>', [("now", '{"a": 1')]),
        ("hermes", "Write <tool_call> or </tool_call>, <tool", None),
        ("hermes", ' <tool_call>{"name": 5}</tool_call> a <think>b</think> ', None),
        ("llama 3", '{"type": "function", "name": "now", "parameters": {}}', [("now", "{}")]),
        ("llama 3", ' {"name": "Ada", "parameters": {}}', None),
        ("llama 3", '{"name": "now", "age": 3}', None),
        ("mistral", "[TOOL_CALLS] no", None),
        ("glm 4.5", "Write <tool_call> or </tool_call>, <tool_call>a b<arg_key>", None),
        ("glm 4.5", "<tool_call>f<arg_key>a</arg_key><arg_value>[1, ", [("f", '{"a": [1, ')]),
        ("glm 4.7", "<tool_call> now \n</tool_call>", [("now", "{}")]),
        ("glm 4.7", "<tool_call>now<arg_key>never closed", [("now", "{}"), (Kind.TEXT, "<arg_key>never closed")]),
        ("minimax", "<minimax:tool_call>\nno</minimax:tool_call>", None),
        (
            "minimax",
            '<minimax:tool_call><invoke name="now"></invoke><invoke it',
            [("now", "{}"), (Kind.TEXT, "<invoke it")],
        ),
        (
            "deepseek 3.2",
            '<｜DSML｜function_calls><｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="true">1'
            '</｜DSML｜parameter><｜DSML｜parameter name="b" string="false">1</｜DSML｜parameter>',
            [("f", '{"a": "1", "b": 1}')],
        ),
        (
            "kimi",
            "<|tool_calls_section_begin|> <|tool_call_begin|> a.b:c:12 <|tool_call_argument_begin|> <|tool_call_end|>",
            [("a.b:c", "{}")],
        ),
        ("lfm2", "<|tool_call_start|>[]<|tool_call_end|>", None),
        ("lfm2", "<|tool_call_start|>[now(1, 2)]", [("now", ""), (Kind.TEXT, "1, 2)]")]),
        ("pythonic", "[len(a), 2]", None),
        ("pythonic", "[now(), len(a)]", [("now", "{}"), (Kind.TEXT, " len(a)]")]),
        (
            "qwen xml",
            "<tool_call><function=weather><parameter=city>12</parameter><parameter=days>few</parameter></function>",
            [("weather", '{"city": "12", "days": "few"}')],
        ),
    ],
)
def test_odd_calls_are_read_and_what_is_no_call_stays_text(format, text, expected):
    assert read(turn_in(format), text) == (expected or [(Kind.TEXT, text)])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string", "minLength": 1}, '"exact phrase"', '"exact phrase"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
    ],
    ids=str,
)
@pytest.mark.parametrize("ending", ["\n</parameter>\n", "\n"], ids=["closed", "left open"])
def test_an_xml_value_takes_its_type_from_the_schema(schema, written, expected, ending):
    tool = Tool("f", {"properties": {"a": schema, "b": schema}, "$defs": {"digit": {"type": "string", "enum": ["1"]}}})
    values = "".join(f"<parameter={key}>\n{written}{ending}" for key in "ab")
    for opener in ("<tool_call>\n", ""):
        [(_, arguments)] = read(
            turn_in("qwen xml", tools={"f": tool}), f"{opener}<function=f>\n{values}</function>\n</tool_call>"
        )
        assert json.loads(arguments) == {"a": expected, "b": expected}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a='it's (\"so\"), 'b', c'", {"a": "it's (\"so\"), 'b', c"}),
        (r"a='\'\x41\u00e9\U0001F642\n\d\U99999999\x4'", {"a": "'Aé🙂\n\\d\\U99999999\\x4"}),
        ("a = (1, 'b)', None), from={'c': [True]} ,", {"a": [1, "b)", None], "from": {"c": [True]}}),
        ('a={"b": "\\"<", "c": null}, d=-1e3', {"a": {"b": '"<', "c": None}, "d": -1000}),
        ("a=__import__('os').getpid(), b=07", {"a": "__import__('os').getpid()", "b": "07"}),
    ],
    ids=["unescaped quotes", "escapes", "literals", "JSON", "no literals"],
)
def test_python_values_become_json_however_they_are_split(written, expected):
    text, turn = f"<|tool_call_start|>[f({written})]<|tool_call_end|>", turn_in("lfm2")
    [(_, arguments)] = whole = read(turn, [text])
    assert json.loads(arguments) == expected
    assert all(read(turn, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_string_streams_and_nothing_of_a_call_that_is_cut_off_is_lost(format):
    text, turn = FORMATS[format][1], turn_in(format)
    reader = TurnReader(turn)
    reader.feed(text[: text.index("rich")])
    assert [(part.name, piece) for part, piece, _ in reader.take_events()] == [("weather", '{"city": "Zü')]
    for cut in range(len(text)):
        kept = "".join(f"{name}{piece}" for name, piece in read(turn, [text[:cut]]))
        assert all(word in kept for word in ("weather", "Zürich", "now") if word in text[:cut])


def test_every_parser_has_a_format():
    assert all(choose_format("", name) for name in get_args(ToolParser))
    assert all(choose_reasoning("", name) for name in get_args(ReasoningParser))


def test_reasoning_may_stay_in_the_text():
    turn = turn_in("minimax", thinking=Thinking.BEGUN, reasoning=choose_reasoning("", "minimax_m2_append_think"))
    text, *calls = read(turn, "Hm.\n</think>\n\nSo.\n" + FORMATS["minimax"][1])
    assert (text, len(calls)) == ((Kind.TEXT, "<think>Hm.\n</think>\n\nSo."), 2)


def test_an_xml_call_ends_the_reasoning_but_a_mention_of_its_tag_does_not():
    text = "Use <tool_call> now.\n<tool_call>\n<function=now>\n</function>\n</tool_call>\n</think>"
    turn = turn_in("qwen xml", thinking=Thinking.BEGUN)
    assert read(turn, text) == read(turn, [text]) == [(Kind.REASONING, "Use <tool_call> now."), ("now", "{}")]
    assert [kind for kind, _ in read(replace(turn, must_call=True), text)] == [Kind.REASONING]


def test_a_prompt_may_open_the_reasoning_and_a_shaped_text_may_quote_a_tag():
    assert read(Turn(thinking=Thinking.BEGUN), "a</think>b") == [(Kind.REASONING, "a"), (Kind.TEXT, "b")]
    text = json.dumps(["<tool_call>", {"name": "now"}]).replace('", ', "")
    assert read(turn_in("hermes", shape=StructuredOutputsParams(regex=".*")), text) == [(Kind.TEXT, text)]


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_call_ends_a_turn_that_may_have_only_one(format):
    assert [name for name, _ in read(turn_in(format, parallel_calls=False), FORMATS[format][1])] == ["weather"]


class Vocabulary:
    def __init__(self, folder):
        checkpoint = open_checkpoint(str(folder), weights=False)
        self.tokenizer, self.compiler = Tokenizer(checkpoint), GrammarCompiler(checkpoint)

    def matcher(self, turn):
        return self.compiler.start(turn.grammar(GrammarWriter(self.tokenizer, self.compiler)))

    def allows(self, turn, text):
        tokens = [*self.tokenizer.encode(text, 999, add_special_tokens=False), EOS]
        matcher = self.matcher(turn)
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def wander(self, turn, seed):
        """The parts of a random answer that the grammar allows."""
        rng, matcher, answer = random.Random(seed), self.matcher(turn), Answer(self.tokenizer, SamplingParams(), turn)
        while not answer.finish:
            token = int(rng.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]))
            assert matcher.consume_token(token)
            answer.push(Output(0, [token], finish=Finish.STOP if token == EOS else None))
        return answer.parts


@pytest.fixture(scope="module", params=["tags as text", "tags as tokens"])
def vocabulary(request, tiny_model, tmp_path_factory):
    tagged = request.param == "tags as tokens"
    return Vocabulary(with_tag_tokens(tiny_model, tmp_path_factory.mktemp("tags")) if tagged else tiny_model)


BOUNDED = {
    "type": "object",
    "$defs": {"point": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}},
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"type": "string", "enum": ["1", "true", "°C"]},
        "at": {"$ref": "#/$defs/point"},
        "level": {"anyOf": [{"type": "string", "enum": ["2", "None"]}, {"type": "null"}]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["code", "unit"],
}


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_a_forcing_grammar_allows_is_read_as_valid_calls(vocabulary, format):
    tools = {"a.b": Tool("a.b", BOUNDED, strict=True), "a": Tool("a", {})}
    turn, names = turn_in(format, tools=tools, must_call=True, thinking=Thinking.NEVER), set()
    for seed in range(12):
        parts = vocabulary.wander(replace(turn, parallel_calls=seed > 5), seed)
        assert len(parts) == 1 or (parts and seed > 5)
        for part in parts:
            jsonschema.validate(json.loads(part.text), tools[part.name].schema)
            names.add(part.name)
    assert names == tools.keys()


@pytest.mark.parametrize("format", FORMATS)
def test_what_each_kind_of_turn_allows(vocabulary, format):
    written = FORMATS[format][1].replace("True", "true").replace("[CALL_ID]a1b2c3d4e", "").split("; ")[0]
    wrong, thought = written.replace("2", "0"), "<think>\nHm.\n</think>\n\n"
    strict = turn_in(format, tools=TOOLS | {"weather": Tool("weather", WEATHER, strict=True)})
    shaped, forced = replace(strict, shape=StructuredOutputsParams(choice=["yes"])), replace(strict, must_call=True)
    texts = written, wrong, "yes", "Hello", thought + written, thought + "yes"
    allowed = {
        "strict": [vocabulary.allows(strict, text) for text in texts],
        "shaped": [vocabulary.allows(shaped, text) for text in texts],
        "forced": [vocabulary.allows(forced, text) for text in texts],
    }
    assert allowed == {
        "strict": [True, False, True, True, True, True],
        "shaped": [True, False, True, False, True, True],
        "forced": [True, False, False, False, True, False],
    }
    assert vocabulary.allows(replace(forced, thinking=Thinking.BEGUN), "Hm.</think>" + written)
    assert not vocabulary.allows(replace(forced, thinking=Thinking.NEVER), thought + written)


def test_a_grammar_lets_glm_think_on_a_new_line(vocabulary):
    turn = turn_in("glm 4.5", reasoning=choose_reasoning("", "glm45"), must_call=True)
    for each in (turn, replace(turn, must_call=False, is_narrowed=True)):
        assert vocabulary.allows(each, "\n<think>Hm.</think>\n" + FORMATS["glm 4.5"][1])


@pytest.mark.parametrize("format", ["glm 4.7", "deepseek 3.2", "lfm2"])
def test_a_tool_may_take_parameters_that_it_does_not_list(vocabulary, format):
    schema = {"properties": {"a": {"type": ["string", "null"]}}, "additionalProperties": {"type": "integer"}}
    turn = turn_in(format, tools={"f": Tool("f", schema, strict=True)}, must_call=True)
    cases = [{}, {"a": None}, {"a": "", "ab": 1, "c": 2}, {"c": 2}, {"c": "x"}, {"c": 2, "a": "x"}]
    texts = [turn.call_format.write([{"name": "f", "arguments": each}]).replace("None", "null") for each in cases]
    assert [vocabulary.allows(turn, text) for text in texts] == [True] * 4 + [False] * 2
    assert [json.loads(read(turn, text)[0][1]) for text in texts[:4]] == cases[:4]


@pytest.mark.parametrize("format", ["hermes", "qwen xml", "gemma 4", "lfm2"])
@pytest.mark.parametrize("hard", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?=a)"}])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(vocabulary, format, hard):
    tool = Tool("f", {"properties": {"x": hard}}, field="tools[3]")
    vocabulary.matcher(turn_in(format, tools={"f": tool}, must_call=True))
    with pytest.raises(InvalidRequest, match=r"tools\[3\] cannot be enforced.*(uniqueItems|look-around)"):
        vocabulary.matcher(turn_in(format, tools={"f": replace(tool, strict=True)}))


@pytest.mark.parametrize("format", ["hermes", "qwen xml", "gemma 4"])
def test_a_chain_of_references_too_long_for_llguidance_is_not_compiled(vocabulary, format):
    links = [{"properties": {"x": {"$ref": f"#/$defs/{number}"}}} for number in range(1001)]
    tool = Tool("f", links[0] | {"$defs": {str(number): link for number, link in enumerate([*links[1:], {}])}})
    vocabulary.matcher(turn_in(format, tools={"f": tool}, must_call=True))
    with pytest.raises(InvalidRequest, match="400 levels deep"):
        vocabulary.matcher(turn_in(format, tools={"f": replace(tool, strict=True)}))


@pytest.mark.parametrize(("spaces", "kinds"), [(256, [Kind.REASONING, Kind.TEXT]), (257, [Kind.TEXT])])
def test_a_tag_is_not_awaited_behind_endless_whitespace(spaces, kinds):
    text = " " * spaces + "<think>a</think>b"
    assert read(Turn(), text) == read(Turn(), [text])
    assert [kind for kind, _ in read(Turn(), text)] == kinds


@pytest.mark.parametrize("format", FORMATS)
def test_reading_a_call_walks_no_schema(format):
    """It runs on the router's event loop, for every choice."""
    turn = turn_in(format, tools=(tools := deepcopy(TOOLS)))
    tools["weather"].parameters.clear()
    assert [(name, json.loads(arguments)) for name, arguments in read(turn, FORMATS[format][1])] == CALLS
