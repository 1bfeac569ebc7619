"""gpt-oss's channels: reading them, forcing a call in them, and a history of them."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import SamplingParams, StructuredOutputsParams
from baton.checkpoint.files import open_checkpoint
from baton.core.request import Finish, Output
from baton.text.answer import Answer
from baton.text.message import Kind
from baton.text.reasoning import CHANNELS, Thinking
from baton.text.tools.harmony import Harmony
from baton.text.tools.interface import Tool
from baton.text.turn import Turn
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.responses import ResponsesBody
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from tests.support.tiny import EOS, edit_json
from tests.support.turns import TOOLS, WEATHER
from tests.text.formats import with_tag_tokens
from tests.text.test_turn import BOUNDED, Vocabulary, read

# Like the published one, it shows only a turn's first call, and refuses one that has both reasoning and text.
TEMPLATE = """{{ reasoning_effort }} {{ tools | map(attribute="function.name") | join if tools }}
{%- for m in messages %}{% if m.tool_calls %}{{ raise_exception("both") if m.content and m.thinking }}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>assistant to={{ m.tool_calls[0].function.name }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
HELLO = [{"role": "user", "content": "hi"}]
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "<|end|>", "days": 2}'
PLAIN = Turn(reasoning=CHANNELS)
WITH_TOOLS = replace(PLAIN, call_format=Harmony(), tools={"weather": Tool("weather", WEATHER), "now": Tool("now", {})})


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return with_tag_tokens(tiny_model, tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def model(folder):
    return ServedModel("oss", open_checkpoint(str(folder), weights=False), RouterConfig(chat_template=TEMPLATE))


@pytest.fixture(scope="module")
def vocabulary(folder):
    return Vocabulary(folder)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.<|return|>", [(Kind.REASONING, "Hm."), (Kind.TEXT, "Yes.")]),
        (f"{PREAMBLE}{CALL}<|call|>", [(Kind.TEXT, "One moment."), ("weather", '{"city": "<|end|>", "days": 2}')]),
        (f"{THOUGHT}{THOUGHT}", [(Kind.REASONING, "Hm.\nHm.")]),
        (" to=functions.now<|channel|>commentary json<|message|><|call|>", [("now", "{}")]),
        ("<|channel|>analysis to=now code<|message|> {}", [("now", "{}")]),
        ("<|channel|>commentary to=functions.f<|channel|>commentary<|message|>a = 1", [("f", "a = 1")]),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", [(Kind.REASONING, "1 + 1")]),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", [(Kind.REASONING, "Hm."), (Kind.TEXT, "Yes.")]),
        ("<|channel|>final Yes.<|end|>", [(Kind.TEXT, "Yes.")]),
        ("No header, <|chan", [(Kind.TEXT, "No header, <|chan")]),
        ("<|channel|>commentary to=functions.wea", []),
    ],
)
def test_messages_are_read_however_they_are_split(text, expected):
    assert read(WITH_TOOLS, text) == expected
    assert all(read(WITH_TOOLS, [text[:cut], text[cut:]]) == expected for cut in range(len(text)))


FRAGMENTS = [*Harmony.tags, "analysis", "final", " to=", "functions.", "now", *' \n<{}"x', THOUGHT, PREAMBLE, CALL]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from([PLAIN, WITH_TOOLS]), st.sampled_from(Thinking), st.lists(st.sampled_from(FRAGMENTS)))
def test_any_jumble_is_parsed_alike_whole_and_by_character(turn, thinking, fragments):
    turn, text = replace(turn, thinking=thinking), "".join(fragments)
    assert read(turn, text) == read(turn, [text]) == read(turn, fragments)


def test_a_call_that_may_not_be_made_is_text():
    assert read(PLAIN, CALL.replace("<|end|>", "")) == [(Kind.TEXT, '{"city": "", "days": 2}')]


def test_stop_strings_apply_to_the_answer_and_not_to_headers_or_reasoning(vocabulary):
    answer = Answer(vocabulary.tokenizer, SamplingParams(stop=["Hm", "final", "assistant"]), PLAIN)
    answer.push(Output(0, vocabulary.tokenizer.encode(f"{THOUGHT}{PREAMBLE}{FINAL}A final word", 999)))
    assert [part.text for part in answer.parts] == ["Hm.", "One moment.\nA "]
    assert (answer.stop_string, answer.reader.reasoning_tokens > 0) == ("final", True)


def test_what_each_kind_of_turn_allows(vocabulary):
    strict = replace(WITH_TOOLS, tools={"weather": Tool("weather", WEATHER, strict=True)})
    shape, call = StructuredOutputsParams(choice=["yes"]), CALL.replace("<|end|>", "Rome")
    texts = call, f"{THOUGHT}{call}<|call|>", call.replace("2", "0"), PREAMBLE + call, f"{THOUGHT}{FINAL}yes<|return|>"
    turns = strict, replace(strict, shape=shape), replace(strict, must_call=True), replace(PLAIN, shape=shape)
    assert [[int(vocabulary.allows(turn, text)) for text in (*texts, FINAL + "no", "yes")] for turn in turns] == [
        [1, 1, 0, 1, 1, 1, 0],
        [1, 1, 0, 0, 1, 0, 0],
        [1, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 0],
    ]
    continued = replace(strict, thinking=Thinking.NEVER)
    assert [vocabulary.allows(continued, text) for text in ("so", f"so{NEXT}{call}", call)] == [True, True, False]


def test_whatever_a_forcing_grammar_allows_is_a_valid_call(vocabulary):
    tools = {"a.b": Tool("a.b", BOUNDED, strict=True), "a": Tool("a", {})}
    turn, names = replace(WITH_TOOLS, tools=tools, must_call=True, thinking=Thinking.NEVER), set()
    for seed in range(8):
        [part] = vocabulary.wander(turn, seed)
        jsonschema.validate(json.loads(part.text), tools[part.name].schema)
        names.add(part.name)
    assert names == tools.keys()


def test_a_forced_call_may_end_with_its_token_where_that_is_an_eos(folder, vocabulary, tmp_path):
    ends = [vocabulary.tokenizer.added_token_ids[tag] for tag in Harmony.stop_tags]
    edit_json(shutil.copytree(folder, tmp_path / "oss") / "config.json", eos_token_id=[EOS, *ends])
    matcher = Vocabulary(tmp_path / "oss").matcher(replace(WITH_TOOLS, must_call=True))
    for token in vocabulary.tokenizer.encode(CALL.replace("<|end|>", ""), 999, add_special_tokens=False):
        assert not matcher.compute_logit_bias()[ends[0]]
        assert matcher.consume_token(token)
    assert matcher.compute_logit_bias()[ends[0]]
    assert matcher.consume_token(ends[0])


def prompt_of(model, body, **fields):
    return model.tokenizer.decode(body.parse(fields).plan(model, 9999).requests[0].token_ids)


def test_a_history_keeps_reasoning_text_and_every_call(model):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    said = {"role": "assistant", "content": "One moment.", "reasoning": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name * 2} for name in "gf"]
    assert prompt_of(model, ChatBody, messages=[said, *results]).strip() == (
        f"<|start|>assistant{THOUGHT}{PREAMBLE} to=g<|call|><|start|>tool<|message|>gg{NEXT}"
        f" to=f<|call|><|start|>tool<|message|>ff{NEXT}"
    )


@pytest.mark.parametrize(
    ("body", "fields", "effort"),
    [
        (ChatBody, {"messages": HELLO, "reasoning_effort": "medium"}, "medium"),
        (ChatBody, {"messages": HELLO, "reasoning_effort": "none"}, "low"),
        (ResponsesBody, {"input": "hi", "reasoning": {"effort": "xhigh"}}, "high"),
        (MessagesBody, {"messages": HELLO, "thinking": {"type": "disabled"}}, "low"),
    ],
)
def test_an_effort_becomes_one_of_the_three_that_the_model_knows(model, body, fields, effort):
    assert prompt_of(model, body, **fields).startswith(f"{effort} ")


@pytest.mark.parametrize(
    ("body", "fields", "ending"),
    [
        (ChatBody, {"messages": HELLO, "tools": TOOLS}, "tool_calls"),
        (ResponsesBody, {"input": "hi", "tools": [{"name": "weather"}]}, "function_call"),
        (MessagesBody, {"messages": HELLO, "tools": [{"name": "weather"}]}, "tool_use"),
    ],
)
def test_each_api_reads_the_special_tokens_and_stops_at_a_call(model, body, fields, ending):
    plan = body.parse(fields).plan(model, 9999)
    params = plan.requests[0].params
    tokens = model.tokenizer.encode(f"{THOUGHT}{PREAMBLE}{CALL}<|call|>", 999)
    assert {tokens[-1], model.tokenizer.added_token_ids["<|return|>"]} == {*params.stop_token_ids}
    answer = Answer(model.tokenizer, params, plan.turn)
    answer.push(Output(0, tokens, finish=Finish.STOP))
    assert [part.name or part.text for part in answer.parts] == ["Hm.", "One moment.", "weather"]
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"), 0)
    assert f'"{ending}"' in json.dumps(plan.writer.whole(SimpleNamespace(answers=[answer], **counts)))


def test_a_continued_message_goes_on_as_text(model):
    plan = MessagesBody.parse({"messages": [*HELLO, {"role": "assistant", "content": "Go"}]}).plan(model, 9999)
    assert read(plan.turn, " to=day<|end|>") == [(Kind.TEXT, " to=day")]
