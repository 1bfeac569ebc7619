"""The three chat APIs over a worker that replays scripted tokens, as their real clients read them."""

import json

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from baton.checkpoint.files import open_checkpoint
from baton.core.request import Finish, Output
from tests.support.replay import replaying
from tests.support.turns import CALLS, FORMATS, HERMES_TEMPLATE, TOOLS, WEATHER, with_tag_tokens

HELLO = [{"role": "user", "content": "hello"}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {"type": "object"}}]
FILES = {"type": "namespace", "name": "files", "description": "Files"}
FILES |= {"tools": [{"type": "function", "name": "list_dir"}]}
SCRIPT = "<think>\nHm.\n</think>\n\nOne moment.\n" + FORMATS["hermes"][1]


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    folder = with_tag_tokens(tiny_model, tmp_path_factory.mktemp("tags"))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": null}')
    return open_checkpoint(str(folder), weights=False)


@pytest.fixture(scope="module")
def replay(checkpoint):
    flags = "--enable-auto-tool-choice", "--trust-remote-code", "--reasoning-parser", "qwen3"
    with replaying(checkpoint, "--chat-template", HERMES_TEMPLATE, "--tool-call-parser", "hermes", *flags) as replay:
        yield replay


def by_chat(client, stream, **options):
    """Reasoning, text, calls and the reason for the end."""
    options = {"model": "", "messages": HELLO, "tools": TOOLS} | options
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
    [choice] = (state.current_completion_snapshot if stream else client.chat.completions.create(**options)).choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or ()}) == len(calls)
    return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=[pytest.mark.full] * (name not in ("hermes", "mistral"))) for name in FORMATS]
)
def test_auto_with_the_parser_that_the_template_shows(checkpoint, format):
    clue, calls = FORMATS[format]
    with replaying(checkpoint, "--chat-template", "{{ messages | tojson }}\n{{ tools }}" + clue) as replay:
        replay.say("<think>Hm.</think>One moment.\n" + calls)
        reasoning, text, made, reason = whole = by_chat(replay.openai, False)
        assert (reasoning, text, reason) == ("Hm.", "One moment.", "tool_calls")
        assert [(name, json.loads(arguments)) for name, arguments in made] == CALLS
        assert by_chat(replay.openai, True) == whole
        assert not replay.worker.submits[-1].grammar

        history = [{"role": "assistant", "tool_calls": [{"id": "call_1"}]}, {"role": "tool", "tool_call_id": "call_1"}]
        by_chat(replay.openai, False, messages=history)
        [call], result = json.loads(replay.prompt.partition("\n")[0])[0]["tool_calls"], replay.prompt
        assert result.count(call["id"]) == 2
        assert len(call["id"]) == (9 if "mistral" in format else 6)


PIECES = ["a", " ", "\n", "你", "🙂", "END", "EN", "<think>", "</think>", "<tool_call>", "<tool", FORMATS["hermes"][1]]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.sampled_from(["", "<think>"]),
    st.lists(st.sampled_from(PIECES), max_size=8),
    st.lists(st.sampled_from(["END", "\n ", "a你", "days"]), max_size=2),
    st.sampled_from([2, 9, 60, 999]),
    st.integers(1, 5),
)
def test_streamed_deltas_add_up_to_the_whole_answer_in_every_api(replay, opening, pieces, stop, limit, tokens_a_step):
    script = opening + "".join(pieces)
    replay.say(script)
    reasoning, text, calls, _ = whole = by_chat(replay.openai, False, stop=stop, max_tokens=limit)
    completion = replay.router.complete("a", stop=stop, max_tokens=limit).choices[0].text
    assert script.startswith(completion)
    replay.say(script, tokens_a_step)
    assert by_chat(replay.openai, True, stop=stop, max_tokens=limit) == whole
    chunks = replay.router.complete("a", stop=stop, max_tokens=limit, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == completion
    expected = [reasoning, text, "".join(arguments for _, arguments in calls)]

    options = {"model": "", "input": "hello", "tools": FLAT_TOOLS, "max_output_tokens": limit}
    events = list(replay.openai.responses.create(**options, stream=True, extra_body={"stop": stop}))
    kinds = [f"response.{kind}.delta" for kind in ("reasoning_text", "output_text", "function_call_arguments")]
    assert ["".join(event.delta for event in events if event.type == kind) for kind in kinds] == expected
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert replay.openai.responses.create(**options, extra_body={"stop": stop}).output_text == text

    options = {"model": "", "messages": HELLO, "tools": ANTHROPIC_TOOLS, "max_tokens": limit, "stop_sequences": stop}
    deltas = [e.delta for e in replay.anthropic.messages.create(**options, stream=True) if e.type.endswith("k_delta")]
    assert ["".join(getattr(d, key, "") for d in deltas) for key in ("thinking", "text", "partial_json")] == expected
    blocks = replay.anthropic.messages.create(**options).content
    assert ["".join(getattr(block, key, "") for block in blocks) for key in ("thinking", "text")] == expected[:2]


def test_the_limits_on_calls(replay):
    replay.say(SCRIPT)
    assert by_chat(replay.openai, False, max_tokens=75)[3] == "length"
    assert [name for name, _ in by_chat(replay.openai, False, max_tokens=75)[2]] == ["weather"]
    assert [name for name, _ in by_chat(replay.openai, True, parallel_tool_calls=False)[2]] == ["weather"]
    assert [by_chat(replay.openai, False, stop=stop)[3] for stop in ("days", "</tool_call>")] == ["stop", "tool_calls"]
    assert by_chat(replay.openai, False, tool_choice="none")[1:] == (SCRIPT.partition("\n\n")[2], [], "stop")
    assert '"name": "weather"' in replay.prompt


def test_responses_has_every_event_in_order_and_takes_its_own_output_back(replay):
    replay.say(SCRIPT)
    connection = replay.router.send("/v1/responses", {"input": "hello", "tools": FLAT_TOOLS, "stream": True})
    lines = connection.getresponse().read().decode().splitlines()
    validate = TypeAdapter(ResponseStreamEvent).validate_json
    events = [validate(line[6:]) for line in lines if line.startswith("data: ")]
    assert [f"event: {event.type}" for event in events] == lines[::3]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    prose = "output_item.added content_part.added {0}.done content_part.done output_item.done".format
    call = "output_item.added function_call_arguments.done output_item.done"
    assert " ".join(event.type[9:] for event in events if not event.type.endswith("delta")) == (
        f"created in_progress {prose('reasoning_text')} {prose('output_text')} {call} {call} completed"
    )
    with replay.openai.responses.stream(model="", input="hello", tools=FLAT_TOOLS) as stream:
        response = stream.get_final_response()
    Response.model_validate(response.to_dict())
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10

    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "ok"} for item in response.output[2:]
    ]
    replay.openai.responses.create(model="", instructions="Be brief.", input=[*HELLO, *response.output, *results])
    assert replay.prompt.startswith("<|im_start|>system\nBe brief.")
    assert f"assistant\nOne moment.\n{FORMATS['hermes'][1]}<|im_end|>" in replay.prompt
    assert replay.prompt.count("<tool_response>\nok") == 2
    cut = replay.openai.responses.create(model="", input="hello", tools=FLAT_TOOLS, max_output_tokens=75)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]


def test_namespace_custom_and_hosted_tools_in_responses(replay):
    tools = [FILES, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    calls = [{"name": "files__list_dir", "arguments": {}}, {"name": "patch", "arguments": {"input": '+ "a"\n'}}]
    replay.say(f"<tool_call>{json.dumps(calls)}</tool_call>")
    events = list(replay.openai.responses.create(model="", input="hello", tools=tools, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    listing, patch = output = events[-1].response.output
    assert (listing.type, listing.namespace, listing.name) == ("function_call", "files", "list_dir")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [patch.input]

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in output]
    options = {"model": "", "input": [*HELLO, {"type": "web_search_call"}, *output, *results], "tools": tools}
    usage = replay.openai.responses.create(**options).usage
    assert all(f"<tool_call>\n{json.dumps(call)}" in replay.prompt for call in calls)
    assert replay.prompt.count("<tool_response>\nok") == 2
    assert "web_search" not in replay.prompt
    assert replay.router.log.count("hosted tool web_search") == 1
    assert replay.openai.responses.input_tokens.count(**options).input_tokens == usage.input_tokens


@pytest.mark.parametrize("tokens_a_step", [1, 4])
@pytest.mark.parametrize(
    ("script", "text"), [(SCRIPT, "One moment."), ("<think>a</think>\n你 🙂 <tool", "你 🙂 <tool"), ("a  b ", "a  b ")]
)
def test_responses_has_the_logprobs_of_its_text(replay, script, text, tokens_a_step):
    replay.say(script, tokens_a_step)
    options = {"model": "", "input": "hello", "tools": FLAT_TOOLS}
    events = list(replay.openai.responses.create(**options, top_logprobs=2, stream=True))
    streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    for response, width in [
        (events[-1].response, 2),
        (replay.openai.responses.create(**options, include=["message.output_text.logprobs"]), 0),
    ]:
        [[content]] = [item.content for item in Response(**response.to_dict()).output if item.type == "message"]
        assert b"".join(bytes(entry.bytes) for entry in content.logprobs).decode() == content.text == text
        assert {(entry.logprob, len(entry.top_logprobs)) for entry in content.logprobs} == {(-0.5, width)}
        assert [entry.token for entry in streamed] == [entry.token for entry in content.logprobs]


def test_an_anthropic_answer_says_which_limit_cut_it(replay, monkeypatch):
    replay.say("abcdef")
    options = {"model": "", "messages": HELLO}
    assert replay.anthropic.messages.create(**options, max_tokens=3).stop_reason == "max_tokens"
    # What a worker sends at the end of its context.
    monkeypatch.setattr(replay.worker, "_next", lambda request: Output(request.id, [66], finish=Finish.LENGTH))
    with replay.anthropic.messages.stream(**options, max_tokens=10**6) as stream:
        assert stream.get_final_message().stop_reason == "model_context_window_exceeded"
    replay.worker.requests.clear()


def test_messages_has_blocks_takes_them_back_and_counts_tokens(replay):
    replay.say(SCRIPT)
    messages, options = replay.anthropic.messages, {"model": "", "tools": ANTHROPIC_TOOLS, "system": "Be brief."}
    with messages.stream(**options, messages=HELLO, max_tokens=999) as stream:
        reply = stream.get_final_message()
    anthropic.types.Message.model_validate(reply.to_dict())
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == ("Hm.", "One moment.", "tool_use")
    assert [(block.name, block.input) for block in reply.content[2:]] == CALLS
    assert messages.count_tokens(**options, messages=HELLO).input_tokens == reply.usage.input_tokens
    assert reply.usage.output_tokens == len(replay.worker.script)

    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "ok"} for block in reply.content[2:]]
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    begun = [*history, {"role": "assistant", "content": "It is"}]
    stopped = messages.create(**options, messages=begun, max_tokens=999, stop_sequences=["moment"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "moment")
    assert f"assistant\nOne moment.\n{FORMATS['hermes'][1]}<|im_end|>" in replay.prompt
    assert replay.prompt.endswith("ok\n</tool_response><|im_end|>\n<|im_start|>assistant\nIt is")


def test_claude_codes_billing_block_and_its_large_limit_do_no_harm(replay):
    replay.say("a")
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    assert replay.router.call("/v1/messages", {"system": system, "messages": HELLO, "max_tokens": 10**6})[0] == 200
    assert replay.prompt.startswith("<|im_start|>system\nBe brief.")


def test_a_stream_that_fails_raises_in_each_client(replay, monkeypatch):
    monkeypatch.setattr(replay.worker, "_next", lambda request: Output(request.id, finish=Finish.GRAMMAR_FAILED))
    with pytest.raises(openai.APIError, match="too complex"):
        list(replay.openai.responses.create(model="", input="a", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="too complex"):
        list(replay.anthropic.messages.create(model="", messages=HELLO, max_tokens=9, stream=True))
    assert replay.router.call("/v1/completions", {"prompt": "a"})[0] == 400
    replay.worker.requests.clear()


def test_defaults_come_from_the_generation_config_and_idle_flags_are_logged(replay):
    replay.say("a")
    replay.router.complete("a", top_k=3)
    params = replay.worker.submits[-1].params
    assert (params.temperature, params.top_k, params.top_p) == (0.6, 3, 1)
    idle = [
        line.partition(" has no effect")[0].split()[-1] for line in replay.router.log.splitlines() if "effect" in line
    ]
    assert idle == ["--enable-auto-tool-choice", "--trust-remote-code"]


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
UNIQUE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]|input_image"),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("responses", {"input": []}, "input must"),
        ("responses", {"tools": [{"type": "web_search"}, {"type": "no_such"}]}, "tools[1]|no_such"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice|web_"),
        ("responses", {"tools": [FILES | {"tools": [{"name": "a b"}]}]}, "tools[0].tools[0] needs"),
        ("responses", {"tools": [FILES | {"tools": 1}]}, "tools[0].tools must"),
        ("responses", {"tools": [FILES | {"name": None}]}, "tools[0] needs"),
        ("responses/input_tokens", {"input": []}, "input must"),
        ("responses", {"text": {"format": UNIQUE | {"strict": True}}}, "text.format|uniqueItems"),
        ("responses", {"n": 2}, "n is not"),
        ("messages", {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0]|image"),
        ("messages", {"output_config": {"format": UNIQUE}}, "output_config.format|uniqueItems"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice|'f'"),
        ("messages", {"thread": {}}, "'error_code': 'thread_unsupported_request'|'type': 'error'"),
        ("messages/count_tokens", {"system": [IMAGE]}, "system|image"),
    ],
)
def test_what_would_make_the_answer_wrong_is_named(replay, route, fields, words):
    status, reply = replay.router.call(f"/v1/{route}", {"input": "a", "messages": HELLO} | fields)
    assert status == 400
    assert all(word in str(reply) for word in words.split("|")), reply


def test_hints_are_accepted(replay):
    replay.say("a")
    hints = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "unknown": [1]}
    hints |= {"include": ["reasoning.encrypted_content"], "verbosity": "low", "reasoning_effort": "low", "tools": []}
    hints |= {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "thinking": {"type": "adaptive"}}
    for route in ("completions", "chat/completions", "responses", "messages"):
        asked = {"completions": {"prompt": "a"}, "responses": {"input": "a"}}.get(route, {"messages": HELLO})
        assert replay.router.call(f"/v1/{route}", hints | asked)[0] == 200
