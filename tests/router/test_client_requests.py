"""What clients send beyond a plain chat, from the body to the prompt. The template has no place for tools."""

import json
import re

import pytest

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Output
from baton.text.answer import Answer
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.responses import InputTokensBody, ResponsesBody
from baton_router.api.routes.responses_tools import Callee, Functions, custom_input
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from tests.support.tiny import EOS
from tests.support.turns import TOOLS

MAX_LEN = 2000
HELLO = {"role": "user", "content": "hello"}


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return ServedModel("tiny", tiny_checkpoint, RouterConfig())


@pytest.fixture
def prompt(model):
    return lambda body, **given: model.tokenizer.decode(body.parse(given).plan(model, MAX_LEN).requests[0].token_ids)


def offered(prompt):
    listing = re.search("<tools>(.*)</tools>", prompt)
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listing[1] if listing else "[]")}


@pytest.mark.parametrize(
    ("said", "content", "calls"),
    [
        ("Hi there.", "Hi there.", []),
        ('<tool_call>[{"name": "weather", "arguments": {"city": "Paris"}}]</tool_call>', None, ["weather"]),
        ("<tool_call>[]</tool_call>Hi there.", "Hi there.", []),
    ],
)
def test_a_chat_that_always_has_tools_as_open_webui_sends_it(model, said, content, calls):
    body = {"model": "tiny", "stream": True, "messages": [HELLO], "tools": TOOLS}
    plan = ChatBody.parse(body).plan(model, MAX_LEN)
    [request] = plan.requests
    assert list(offered(model.tokenizer.decode(request.token_ids))) == ["weather", "now"]
    answer, tokens = Answer(model.tokenizer, request.params, plan.turn), model.tokenizer.encode(said, MAX_LEN)
    answer.push(Output(0, [*tokens, EOS], finish=Finish.STOP))
    message = plan.writer.choice(0, answer)["message"]
    assert (message["content"], [call["function"]["name"] for call in message.get("tool_calls", [])]) == (
        content,
        calls,
    )


def result_in(body, parts):
    if body is ChatBody:
        return {"messages": [HELLO, {"role": "tool", "tool_call_id": "1", "content": parts}]}
    if body is ResponsesBody:
        return {"input": [HELLO, {"type": "function_call_output", "call_id": "1", "output": parts}]}
    return {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}]}


@pytest.mark.parametrize(
    ("body", "part"),
    [
        (ChatBody, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (ChatBody, {"type": "input_audio", "input_audio": {"data": "AAAA"}}),
        (ResponsesBody, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
        (ResponsesBody, {"type": "input_file", "file_data": "AAAA"}),
        (MessagesBody, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (MessagesBody, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
        (MessagesBody, {"type": "not_yet_invented", "data": "AAAA"}),
    ],
)
def test_what_is_not_text_in_a_result_becomes_a_placeholder(prompt, body, part):
    text = prompt(body, **result_in(body, [{"type": "text", "text": "before"}, part]))
    assert f"before\n[{part['type']} omitted: this model takes only text]" in text
    assert "AAAA" not in text


def test_documents_of_text_are_read_and_a_file_beside_a_result_is_a_placeholder(prompt):
    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at six."}}
    found = {"type": "search_result", "title": "Moon", "source": "moon.txt", "content": [{"text": "Full."}]}
    given = result_in(MessagesBody, [document, found])
    given["messages"][0]["content"].append({"type": "document", "source": {"type": "base64", "data": "AAAA"}})
    text = prompt(MessagesBody, **given)
    assert "Tides\nHigh at six.\nMoon\nmoon.txt\nFull." in text
    assert "[document omitted" in text


NOW, TIDE = {"name": "now"}, {"name": "get_tide", "input_schema": {"type": "object"}, "defer_loading": True}
REFERENCE = {"type": "tool_reference", "name": "get_tide"}
ADDITION, REMOVAL = ({"type": kind, "tool": REFERENCE} for kind in ("tool_addition", "tool_removal"))
DEFINITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "get_moon"}}}
FOUND = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "get_tide"}]}


@pytest.mark.parametrize(
    ("blocks", "more", "names"),
    [
        ([], {}, "now"),
        ([ADDITION], {}, "now get_tide"),
        ([FOUND], {}, "now get_tide"),
        ([ADDITION, REMOVAL], {}, "now"),
        ([DEFINITION], {}, "now get_moon"),
        ([], {"tool_choice": {"type": "tool", "name": "get_tide"}}, "now get_tide"),
        ([], {"tools": [TIDE, {"type": "tool_search_tool_regex_20251119", "name": "search"}]}, "get_tide"),
        ([], {"tools": [NOW, {"type": "web_search_20250305", "name": "web_search"}]}, "now"),
    ],
)
def test_a_deferred_tool_is_offered_once_it_is_added(prompt, blocks, more, names):
    messages = [HELLO, {"role": "user" if FOUND in blocks else "system", "content": blocks}]
    assert " ".join(offered(prompt(MessagesBody, **{"messages": messages, "tools": [NOW, TIDE]} | more))) == names


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": [{"name": n} for n in tools]}


def test_tools_of_one_name_stay_apart_by_their_namespaces(prompt):
    tools = [namespace("a", "f", "g"), namespace("b", "f"), {"name": "a__f"}]
    shown, functions = offered(prompt(ResponsesBody, input="hello", tools=tools)), Functions({"tools": tools})
    assert list(map(functions.callee, shown)) == [Callee("f", "a"), Callee("g", "a"), Callee("f", "b"), Callee("a__f")]
    assert shown["b__f"]["description"] == "About b."
    assert list(map(functions.callee, ["g", "b.f", "f"])) == [Callee("g", "a"), Callee("f", "b"), Callee("f")]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "function", "name": "g"}, ["a__g"]),
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [namespace("a", "f"), {"type": "mcp"}]}, ["a__f"]),
    ],
)
def test_a_choice_among_the_tools_of_responses(model, choice, names):
    tools = [namespace("a", "f", "g"), {"type": "custom", "name": "patch"}, {"type": "mcp"}]
    plan = ResponsesBody.parse({"input": "hello", "tools": tools, "tool_choice": choice}).plan(model, MAX_LEN)
    assert (list(plan.turn.tools), plan.turn.must_call) == (names, True)
    assert plan.requests[0].grammar


def test_a_custom_tools_grammar_is_shown_and_an_item_can_add_tools(prompt):
    custom = {"type": "custom", "name": "sum", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}}
    shown = offered(prompt(ResponsesBody, input=[{"type": "additional_tools", "tools": [custom]}, HELLO]))
    assert shown["sum"]["description"].endswith("regex grammar:\n[0-9]+")


@pytest.mark.parametrize("arguments", ['{"input": "a b"}', '{"n": 1, "text": "a b"}', '{"input": "a b', "a b"])
def test_a_custom_tool_gets_its_text_however_the_model_wrote_it(arguments):
    assert custom_input(arguments) == "a b"


def long_history(turns):
    items = []
    for index in range(turns):
        items += [
            {"role": "user", "content": f"question {index}."},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": f"result {index}."},
        ]
    return {"instructions": "Be brief.", "input": items, "truncation": "auto"}


@pytest.mark.parametrize(("turns", "answer"), [(60, 100), (60, None), (1000, 1000)])
def test_truncation_drops_the_oldest_messages(model, turns, answer):
    given = long_history(turns) | {"max_output_tokens": answer}
    [request] = ResponsesBody.parse(given).plan(model, MAX_LEN).requests
    text, room = model.tokenizer.decode(request.token_ids), MAX_LEN - (answer or MAX_LEN // 8)
    assert room / 2 < request.prompt_len <= room
    assert text.startswith("<s>system: Be brief.")
    kept = list(map(int, re.findall(r"result (\d+)", text)))
    assert kept == list(range(turns - len(kept), turns))
    assert text.count("assistant: {}") == len(kept)
    assert InputTokensBody.parse(given).answer(model, MAX_LEN)["input_tokens"] == request.prompt_len


def test_truncation_only_when_it_is_asked_for_and_needed(model, prompt):
    assert prompt(ResponsesBody, **long_history(3)) == prompt(ResponsesBody, **long_history(3) | {"truncation": None})
    too_long = long_history(60) | {"truncation": "disabled"}
    with pytest.raises(InvalidRequest, match="maximum context length"):
        prompt(ResponsesBody, **too_long)
    assert InputTokensBody.parse(too_long).answer(model, MAX_LEN)["input_tokens"] > MAX_LEN


def test_truncation_leaves_room_for_no_more_than_the_servers_cap(model, prompt, monkeypatch):
    monkeypatch.setattr(model, "max_new_tokens", 50)
    prompts = {prompt(ResponsesBody, **long_history(60), max_output_tokens=most) for most in (50, MAX_LEN - 9, 10**6)}
    assert len(prompts) == 1


def test_truncation_keeps_the_end_of_one_long_message(model):
    given = {"input": "x" * 9000 + "end", "truncation": "auto", "max_output_tokens": 1900}
    [request] = ResponsesBody.parse(given).plan(model, MAX_LEN).requests
    assert model.tokenizer.decode(request.token_ids).endswith("xend</s>assistant:")
    assert InputTokensBody.parse(given).answer(model, MAX_LEN)["input_tokens"] == request.prompt_len == 100
