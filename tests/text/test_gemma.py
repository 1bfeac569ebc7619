"""Gemma's tokenizer, and Gemma 4's calls and thought channel. test_turn.py has what all formats share."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from baton import SamplingParams, StructuredOutputsParams
from baton.checkpoint.files import open_checkpoint
from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Output
from baton.text.answer import Answer
from baton.text.message import Kind
from baton.text.reasoning import THOUGHT_CHANNEL, Thinking
from baton.text.tools.interface import Tool
from baton.text.turn import Turn, TurnReader
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.responses import ResponsesBody
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from tests.support.tiny import edit_json
from tests.support.turns import CALLS, FORMATS, GEMMA_TAGS, TOOLS, WEATHER
from tests.text.test_turn import Vocabulary, read, turn_in

# Like the published one, it puts a message's text after the results of its calls, and then ends the turn.
TEMPLATE = """{% set at = namespace(open=false) %}{% for m in messages %}
{%- if m.role == "tool" %}<|tool_response>{{ m.name + "=" + m.content }}<tool_response|>
{%- else %}{% if m.role == "user" or not at.open %}<|turn>{{ m.role }} {% endif %}
{%- if m.reasoning %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}<tool_call|>{% endfor %}
{%- set at.open = m.tool_calls and not m.content %}{% if not at.open %}{{ m.content }}<turn|>{% endif %}
{%- endif %}{% endfor %}
{%- if not at.open %}<|turn>model {{ "" if enable_thinking else "<|channel>thought\\n<channel|>" }}
{%- elif enable_thinking %}{{ "<|channel>thought\\n" }}{% endif %}"""
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """SentencePiece's BPE with byte fallback. As in Gemma 3, runs of whitespace are added tokens."""
    folder, special, spaces = tmp_path_factory.mktemp("gemma"), ["<bos>", "<eos>", *GEMMA_TAGS], ["\n", "▁▁"]
    pieces = [*special, *spaces, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    merges = [("▁", "a"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(special)
    backend.add_tokens([tokenizers.AddedToken(space, normalized=False) for space in spaces])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GemmaTokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_json(shutil.copy(tiny_model / "config.json", folder / "config.json"), vocab_size=len(pieces))
    return folder


@pytest.fixture(scope="module")
def vocabulary(folder):
    return Vocabulary(folder)


@pytest.fixture(scope="module")
def model(folder):
    return ServedModel("gemma", open_checkpoint(str(folder), weights=False), RouterConfig())


def gemma(**options):
    return turn_in("gemma 4", reasoning=THOUGHT_CHANNEL, **options)


def forcing(schema, *, strict=True):
    tools = {"f": Tool("f", schema, strict=strict)}
    return gemma(tools=tools, must_call=True, parallel_calls=False, thinking=Thinking.NEVER)


def call(arguments, name="f"):
    """An apostrophe stands for the quote token."""
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("'", '<|"|>')


def test_text_streams_and_fits_a_grammar_with_its_spaces_and_fallback_bytes(vocabulary):
    tokenizer, text = vocabulary.tokenizer, " a\n  b你"
    answer = Answer(tokenizer, SamplingParams())
    streamed = [answer.push(Output(0, [token])).text for token in tokenizer.encode(text, 99)]
    assert streamed == [" a", "\n", "  ", "b", "", "", "你"]
    turn = Turn(thinking=Thinking.NEVER, shape=StructuredOutputsParams(choice=[text]))
    assert vocabulary.allows(turn, text)
    assert {part.text for seed in range(5) for part in vocabulary.wander(turn, seed)} == {text}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            "{a:{b:[1,-2.5e3,{c:'},[:'}],d:[]},e:{},f:''}",
            {"a": {"b": [1, -2500, {"c": "},[:"}], "d": []}, "e": {}, "f": ""},
        ),
        ("{ a : true , b c:None,\n'd:':null, }", {"a": True, "b c": None, "d:": None}),
        ("{a:Paris,b:007,c:'12',d:NaN}", {"a": "Paris", "b": "007", "c": "12", "d": "NaN"}),
        ('{"a": "b\\"<", "c": [1]}', {"a": 'b"<', "c": [1]}),
        ("{a:'<tool_call|> <channel|>'}", {"a": "<tool_call|> <channel|>"}),
        ("{a:[{b:1", {"a": [{"b": 1}]}),
        ("", {}),
    ],
    ids=["nested", "spaced", "bare words", "JSON", "tags in a string", "left open", "no arguments"],
)
def test_arguments_become_json_however_they_are_split(written, expected):
    text = call(written, "now")
    [(name, arguments)] = whole = read(gemma(), [text])
    assert (name, json.loads(arguments)) == ("now", expected)
    assert all(read(gemma(), [text[:cut], text[cut:]]) == whole for cut in range(len(text)))


def test_a_string_streams_and_a_call_that_is_cut_off_is_never_closed():
    reader = TurnReader(gemma())
    reader.feed('<|tool_call>call:f{a:<|"|>Once upon')
    assert [(part.name, text) for part, text, _ in reader.take_events()] == [("f", '{"a": "Once upon')]
    text = call("{a:'b',c:[12,{d:true}]}")
    [(_, whole)] = read(gemma(), [text])
    for cut in range(text.index("a:") + 3, text.rindex("}")):
        if not text[:cut].endswith(("<", "|", '"')):  # a part of a quote token is text
            [(_, arguments), *_] = read(gemma(), [text[:cut]])
            assert whole[:-1].startswith(arguments)


def test_nesting_has_no_limit():
    assert read(gemma(), [call("{a:" + "[" * 3000 + "]" * 3000 + "}")]) == [
        ("f", '{"a": ' + "[" * 3000 + "]" * 3000 + "}")
    ]


@pytest.mark.parametrize(
    "text", ["Use <|tool_call> so", call("{}", ""), call("(a=1)"), call("{no key}"), "<|tool_call>call:f{a"]
)
def test_what_is_no_call_stays_text(text):
    assert read(gemma(), text) == [(Kind.TEXT, text)]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.MAYBE, "<|channel>thought\nHm.\n<channel|>Yes.", [(Kind.REASONING, "Hm."), (Kind.TEXT, "Yes.")]),
        (Thinking.BEGUN, "thoughts<channel|>Yes.", [(Kind.REASONING, "thoughts"), (Kind.TEXT, "Yes.")]),
        (Thinking.NEVER, "<|channel>thought\n<channel|>Yes.<channel|>", [(Kind.TEXT, "Yes.")]),
        (Thinking.MAYBE, "Yes.<|channel>thought\nHm.", [(Kind.TEXT, "Yes."), (Kind.REASONING, "Hm.")]),
        (Thinking.MAYBE, "<think>a</think>", [(Kind.TEXT, "<think>a</think>")]),
    ],
)
def test_the_thought_channel(thinking, text, expected):
    for turn in (gemma(thinking=thinking), Turn(thinking=thinking, reasoning=THOUGHT_CHANNEL)):
        assert read(turn, text) == read(turn, [text]) == expected


def test_a_call_ends_the_thought():
    assert read(gemma(), "<|channel>thought\nHm." + call("{}")) == [(Kind.REASONING, "Hm."), ("f", "{}")]


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = {
    "$defs": {"node": {"properties": {"v": DIGIT, "next": {"$ref": "#/$defs/node"}}, "required": ["v"]}},
    "properties": {
        "tree": {"$ref": "#/$defs/node"},
        "Again": {"anyOf": [{"$ref": "#"}, {"type": "null"}, DIGIT]},
        "a:b": {"enum": ["x", "", '<|"|>', 1, None]},
        "list": {
            "type": "array",
            "items": {"type": ["boolean", "string"], "maxLength": 2},
            "minItems": 1,
            "maxItems": 2,
        },
        "pair": {"type": "array", "prefixItems": [{"$ref": "#/$defs/node"}, {"const": "é"}], "items": False},
        "day": {"type": "string", "format": "date"},
    },
    "required": ["list"],
}
EITHER = {"anyOf": [{"properties": {key: DIGIT}, "required": [key]} for key in "ab"]}
OPEN = {"properties": {"a": {"const": 1}}, "required": ["b"], "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize("schema", [TREE, EITHER, OPEN], ids=["tree", "either", "open"])
def test_whatever_the_grammar_allows_fits_the_schema(vocabulary, schema):
    turn, keys = forcing(schema), set()
    for seed in range(20):
        [part] = vocabulary.wander(turn, seed)
        jsonschema.validate(arguments := json.loads(part.text), turn.tools["f"].schema)
        keys |= arguments.keys()
    assert keys >= schema.get("properties", {"a": 0, "b": 0}).keys()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TREE, "{Again:{list:[true]},list:['é',false],tree:{next:{v:2},v:1}}", "{list:['abc']}"),
        (TREE, "{'a:b':'',day:\"2024-02-03\",list:['']}", "{list:[true,true,true]}"),
        (WEATHER, "{city:'a \"b\"\n',exact:true}", "{days:1}"),
        (OPEN, "{a:1,b:true,ab:false}", "{b:true,a:true}"),
        ({"properties": {"a": {}}}, "{a:[{b:'c'},null,1.5]}", "{a:word}"),
    ],
)
def test_the_grammar_takes_the_models_own_notation_with_sorted_keys(vocabulary, schema, good, bad):
    assert [vocabulary.allows(forcing(schema), call(each)) for each in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    "odd",
    [{"$ref": "#/$defs/none"}, {"enum": []}, {"type": "text"}, {"type": "string", "enum": [1]}, {"properties": 1}, 5],
    ids=str,
)
def test_a_broken_schema_is_refused_only_if_it_is_strict(vocabulary, odd):
    schema = {"properties": {"a": odd}, "required": ["a"]}
    assert vocabulary.allows(forcing(schema, strict=False), call("{a:{b:1}}"))
    with pytest.raises(InvalidRequest, match="tools"):
        vocabulary.matcher(forcing(schema))


def test_a_forced_call_may_follow_a_thought_and_ask_for_its_result(vocabulary):
    text, turn = "<|channel>thought\nHm.<channel|>" + call("{}"), forcing({})
    allowed = [vocabulary.allows(replace(turn, thinking=each), text) for each in (Thinking.MAYBE, Thinking.NEVER)]
    assert allowed == [True, False]
    assert vocabulary.allows(turn, call("{}") + "<|tool_response>")


def plan_of(model, messages, **fields):
    return ChatBody.parse({"messages": messages, **fields}).plan(model, 9999)


def test_what_was_said_before_a_call_stays_before_it_and_the_turn_stays_open(model):
    calls = [{"function": {"name": name}} for name in "fg"]
    said = {"role": "assistant", "content": "So <|tool_call>.", "reasoning": "Hm.", "tool_calls": calls}
    history = [*HELLO, said, {"role": "tool", "content": "1"}, {"role": "tool", "content": None}]
    expected = (
        "<|turn>user hi<turn|><|turn>assistant <|channel>thought Hm.<channel|>So <|tool_call>."
        "<|tool_call>call:f<tool_call|><|tool_call>call:g<tool_call|>"
        "<|tool_response>f=1<tool_response|><|tool_response>g=<tool_response|>"
    )
    tokens = plan_of(model, history).requests[0].token_ids
    assert model.tokenizer.decode(tokens) == expected
    assert tokens.count(model.tokenizer.added_token_ids["<|tool_call>"]) == 2
    later = model.tokenizer.decode(plan_of(model, history + HELLO).requests[0].token_ids)
    assert later.startswith(f"{expected}<turn|>\n<|turn>user hi")
    plans = [plan_of(model, turns, reasoning_effort=effort) for turns in (HELLO, history) for effort in ("none", "low")]
    assert [plan.turn.thinking.name for plan in plans] == ["NEVER", "MAYBE", "MAYBE", "BEGUN"]


@pytest.mark.parametrize(
    ("body", "fields", "ending"),
    [
        (ChatBody, {"messages": HELLO, "tools": TOOLS, "reasoning_effort": "low"}, "tool_calls"),
        (ResponsesBody, {"input": "hi", "tools": [{"name": "now"}], "reasoning": {"effort": "low"}}, "function_call"),
        (MessagesBody, {"messages": HELLO, "tools": [{"name": "now"}], "thinking": {"type": "enabled"}}, "tool_use"),
    ],
)
def test_each_api_reads_the_special_tokens_and_stops_where_a_result_would_begin(model, body, fields, ending):
    plan = body.parse(fields).plan(model, 9999)
    params = plan.requests[0].params
    script = f"<|channel>thought\nHm.<channel|>One moment.{FORMATS['gemma 4'][1]}<|tool_response>"
    tokens, answer = model.tokenizer.encode(script, 999), Answer(model.tokenizer, params, plan.turn)
    assert {tokens[-1], model.tokenizer.added_token_ids["<turn|>"]} == {*params.stop_token_ids}
    answer.push(Output(0, tokens, finish=Finish.STOP))
    assert [part.text for part in answer.parts[:2]] == ["Hm.", "One moment."]
    assert [(part.name, json.loads(part.text)) for part in answer.parts[2:]] == CALLS
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"), 0)
    assert f'"{ending}"' in json.dumps(plan.writer.whole(SimpleNamespace(answers=[answer], **counts)))
